//! Lays out the directories below `--root` and `--state`, and claims them for one daemon.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use protocol::error::OrAbsent;

use crate::support::{disk, tree};

/// The version of everything below the root. A release that changes the format migrates older ones,
/// and raises this.
const FORMAT: u32 = 1;
/// A link in the root to the last daemon's state directory. A daemon with another state directory
/// would take every pod for dead, and kill it.
const STATE_LINK: &str = "last-state";

/// The daemon's root and state directories. If they were claimed, they stay locked until this is
/// dropped.
pub struct Directories {
    root: PathBuf,
    state: PathBuf,
    _locks: Vec<File>,
}

impl Directories {
    /// Checks that this daemon can use the directories, and locks them against other daemons.
    pub fn claim(root: &Path, state: &Path) -> Result<Self> {
        // Check first, since locking may create a directory.
        check_format(root)?;
        check_state_change(root, state)?;

        let mut locks = vec![lock(root)?];
        if state != root {
            locks.push(lock(state)?);
        }
        Ok(Self {
            root: root.into(),
            state: state.into(),
            _locks: locks,
        })
    }

    /// Removes leftover drafts, and makes what is missing. Without root, this must be called in the
    /// user namespace, because leftover files may belong to subordinate IDs.
    pub fn prepare(&self) -> Result<()> {
        // Empty the directory rather than make it anew, which a full disk would not allow.
        for draft in disk::list(&self.drafts())? {
            tree::remove(&draft)?;
        }
        for dir in [
            self.drafts(),
            self.damaged(),
            self.pods(),
            self.sockets(),
            self.binaries(),
        ] {
            disk::create_private_dir(&dir)?;
        }

        let link = self.root.join(STATE_LINK);
        let is_up_to_date = fs::read_link(&link).is_ok_and(|target| target == self.state);
        if !is_up_to_date {
            disk::remove_file(&link)?;
            std::os::unix::fs::symlink(&self.state, &link)
                .with_context(|| format!("create {}", link.display()))?;
        }

        let format_file = self.root.join("format");
        if !format_file.exists() {
            disk::save(&format_file, &FORMAT)?;
        }
        Ok(())
    }

    /// Returns the directories without locking them. They may only be read, since a daemon may be
    /// using them.
    pub fn unclaimed(root: &Path, state: &Path) -> Self {
        Self {
            root: root.into(),
            state: state.into(),
            _locks: Vec::new(),
        }
    }

    /// Returns the directories that the `pod` module uses.
    pub fn for_pods(&self) -> crate::pod::Directories {
        crate::pod::Directories {
            pods: self.pods(),
            sockets: self.sockets(),
            damaged: self.damaged(),
        }
    }

    /// Returns the directory that has a subdirectory for each pod.
    pub fn pods(&self) -> PathBuf {
        self.root.join("pods")
    }

    /// Returns the directory of layers that are being unpacked or deleted. It is emptied at each
    /// start.
    pub fn drafts(&self) -> PathBuf {
        self.root.join("drafts")
    }

    /// Returns the directory in which whatever is damaged is set aside.
    pub fn damaged(&self) -> PathBuf {
        self.root.join("damaged")
    }

    /// Returns the file that keeps the node's range of pod addresses.
    pub fn pod_cidr_file(&self) -> PathBuf {
        self.root.join("pod-cidr.json")
    }

    /// Returns the directory of the supervisors' sockets.
    pub fn sockets(&self) -> PathBuf {
        self.state.join("supervisors")
    }

    /// Returns the directory for the copy of the stage1 program that supervisors run.
    pub fn binaries(&self) -> PathBuf {
        self.state.join("stage1")
    }
}

/// Fails if the root has a format that this build does not know. A new root has none yet.
fn check_format(root: &Path) -> Result<()> {
    let path = root.join("format");
    let content = fs::read_to_string(&path)
        .or_absent()
        .with_context(|| format!("read {}", path.display()))?;
    let Some(content) = content else {
        return Ok(());
    };

    let format = content.trim();
    ensure!(
        format == FORMAT.to_string(),
        "{} has the format {format:?}, and this nacelle knows only {FORMAT}",
        root.display()
    );
    Ok(())
}

/// Fails if the last daemon used another state directory, and supervisors' sockets are still there.
fn check_state_change(root: &Path, state: &Path) -> Result<()> {
    let link = root.join(STATE_LINK);
    let earlier = match fs::read_link(&link) {
        Ok(earlier) => earlier,
        // A copy of the root may have turned the link into something else.
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidInput) => {
            return Ok(());
        }
        Err(error) => return Err(error).with_context(|| format!("read {}", link.display())),
    };
    if real_path(&earlier)? == real_path(state)? {
        return Ok(());
    }

    let sockets_dir = Directories::unclaimed(root, &earlier).sockets();
    if !disk::list(&sockets_dir)?.is_empty() {
        bail!(
            "pods are running with the state directory {}; remove them before you change it",
            earlier.display()
        );
    }
    Ok(())
}

/// Returns the path without its links, or `None` if nothing is there.
fn real_path(path: &Path) -> Result<Option<PathBuf>> {
    fs::canonicalize(path)
        .or_absent()
        .with_context(|| format!("resolve {}", path.display()))
}

/// Locks a directory, which is made if need be.
fn lock(dir: &Path) -> Result<File> {
    // A directory that the operator made keeps its mode, since our subdirectories are private.
    if !dir.is_dir() {
        disk::create_private_dir(dir)?;
    }
    let handle = File::open(dir).with_context(|| format!("open {}", dir.display()))?;

    // Keep trying, since a daemon that has just been killed may need a moment to be gone.
    for _ in 0..100 {
        match handle.try_lock() {
            Ok(()) => return Ok(handle),
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(20)),
            Err(TryLockError::Error(cause)) => {
                return Err(cause).with_context(|| format!("lock {}", dir.display()));
            }
        }
    }
    bail!("another daemon is using {}", dir.display())
}
