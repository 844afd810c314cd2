//! What is where under `--root` and `--state`, and the claim that one daemon has on them.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use protocol::error::OrAbsent;

use crate::support::{disk, tree};

/// Of everything under the root. A release that changes the format migrates older ones, and raises this.
const FORMAT: u32 = 1;
/// In the root, to the last daemon's state directory. One with another would take every pod for dead, and kill it.
const STATE_LINK: &str = "last-state";

pub struct Directories {
    root: PathBuf,
    state: PathBuf,
    _locks: Vec<File>,
}

impl Directories {
    pub fn claim(root: &Path, state: &Path) -> Result<Self> {
        // Before anything is touched.
        let format_file = root.join("format");
        let format = fs::read_to_string(&format_file)
            .or_absent()
            .with_context(|| format!("read {}", format_file.display()))?;
        if let Some(format) = format.as_deref().map(str::trim) {
            ensure!(
                format == FORMAT.to_string(),
                "{} has the format {format:?}, and this nacelle knows only {FORMAT}",
                root.display()
            );
        }

        let earlier = fs::read_link(root.join(STATE_LINK))
            .ok()
            .filter(|earlier| fs::canonicalize(earlier).ok() != fs::canonicalize(state).ok());
        if let Some(earlier) = earlier.filter(|earlier| {
            disk::list(&Self::unclaimed(root, earlier).sockets()).is_ok_and(|it| !it.is_empty())
        }) {
            bail!(
                "pods are running with the state directory {}; remove them before you change it",
                earlier.display()
            );
        }
        let distinct = if root == state {
            vec![root]
        } else {
            vec![root, state]
        };
        Ok(Self {
            root: root.into(),
            state: state.into(),
            _locks: distinct.into_iter().map(lock).collect::<Result<_>>()?,
        })
    }

    /// Without root, this must wait for the user namespace: litter may belong to subordinate IDs.
    pub fn prepare(&self) -> Result<()> {
        // Emptied rather than made anew, which a full disk would not allow.
        disk::list(&self.tmp())?
            .iter()
            .try_for_each(|draft| tree::remove(draft))?;
        for dir in [
            self.tmp(),
            self.damaged(),
            self.pods(),
            self.sockets(),
            self.binaries(),
        ] {
            disk::private_dir(&dir)?;
        }
        let link = self.root.join(STATE_LINK);
        if fs::read_link(&link).ok().as_ref() != Some(&self.state) {
            disk::remove_file(&link)?;
            std::os::unix::fs::symlink(&self.state, &link)
                .with_context(|| format!("create {}", link.display()))?;
        }
        let format_file = self.root.join("format");
        if format_file.exists() {
            Ok(())
        } else {
            disk::save(&format_file, &FORMAT)
        }
    }

    /// For reading alone, beside a daemon or without one.
    pub fn unclaimed(root: &Path, state: &Path) -> Self {
        Self {
            root: root.into(),
            state: state.into(),
            _locks: Vec::new(),
        }
    }

    pub fn for_pods(&self) -> crate::pod::Directories {
        crate::pod::Directories {
            pods: self.pods(),
            sockets: self.sockets(),
            damaged: self.damaged(),
        }
    }

    pub fn pods(&self) -> PathBuf {
        self.root.join("pods")
    }

    /// Layers being unpacked or deleted. It is emptied at each start.
    pub fn tmp(&self) -> PathBuf {
        self.root.join("drafts")
    }

    pub fn damaged(&self) -> PathBuf {
        self.root.join("damaged")
    }

    pub fn pod_cidr_file(&self) -> PathBuf {
        self.root.join("pod-cidr.json")
    }

    pub fn sockets(&self) -> PathBuf {
        self.state.join("supervisors")
    }

    pub fn binaries(&self) -> PathBuf {
        self.state.join("stage1")
    }
}

/// Our own subdirectories are private, so the mode of a directory that the operator made is left alone.
fn lock(dir: &Path) -> Result<File> {
    if !dir.is_dir() {
        disk::private_dir(dir)?;
    }
    let handle = File::open(dir).with_context(|| format!("open {}", dir.display()))?;
    // A daemon that has just been killed may need a moment to be gone.
    for _ in 0..100 {
        match handle.try_lock() {
            Ok(()) => return Ok(handle),
            Err(TryLockError::WouldBlock) => {
                std::thread::sleep(std::time::Duration::from_millis(20))
            }
            Err(TryLockError::Error(cause)) => {
                return Err(cause).with_context(|| format!("lock {}", dir.display()));
            }
        }
    }
    bail!("another daemon is using {}", dir.display())
}
