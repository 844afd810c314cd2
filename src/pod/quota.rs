//! Limits the disk space of each app, with a project quota of the filesystem that its bundle is on.
//!
//! Only the directories that the app writes to are in its project. Its record and its status file
//! are not, so they can still be written when the app has used up its quota.

use std::fs::{self, File};
use std::ops::Range;
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use linux::sys::quota;
use parking_lot::Mutex;
use protocol::{bundle, source};

use crate::support::tree::Usage;

/// The IDs of the apps' projects. They are far above kubelet's, which begin at 1,048,577.
const PROJECTS: Range<u32> = 1_500_000_000..1_501_000_000;

/// Gives each new app a project with the operator's limit.
pub struct Quotas {
    bytes: u64,
    /// This is held from the search for a free project until that project has a directory.
    choosing: Mutex<()>,
}

impl Quotas {
    /// Fails unless the filesystem of `root` enforces project quotas.
    pub fn new(root: &Path, bytes: u64) -> Result<Self> {
        check_filesystem(root).with_context(|| {
            format!(
                "writable-layer-quota needs root, Linux 5.14, and {} on XFS or ext4 with the \
                 mount option prjquota",
                root.display()
            )
        })?;
        Ok(Self {
            bytes,
            choosing: Mutex::default(),
        })
    }

    /// Creates the directories that an app writes to, in a project of their own, and returns its
    /// ID. The app's stage1 then finds them in the bundle.
    pub(super) fn assign(&self, bundle_dir: &Path, app: &protocol::App) -> Result<u32> {
        let mut names = vec![bundle::UPPER, bundle::WORK];
        for source in app.sources.values() {
            if let Some(source::Kind::SeededDirectory(name)) = &source.kind {
                names.push(name);
            }
        }

        let filesystem = File::open(bundle_dir)?;
        let _choosing = self.choosing.lock();
        let project = free_project(&filesystem)?;
        quota::set_limit(filesystem.as_fd(), project, self.bytes)?;
        for name in names {
            let dir = bundle_dir.join(name);
            fs::create_dir(&dir)?;
            quota::set_project(File::open(&dir)?.as_fd(), project)?;
        }
        Ok(project)
    }
}

fn check_filesystem(root: &Path) -> Result<()> {
    let dir = File::open(root)?;
    ensure!(
        quota::is_enforced(dir.as_fd())?,
        "project quotas are not enforced there"
    );
    // Only root may ask for this.
    quota::used(dir.as_fd(), PROJECTS.start)?;
    Ok(())
}

/// Returns a project that has no files. The filesystem is the only list of projects, so none can be
/// lost in a crash.
fn free_project(filesystem: &File) -> Result<u32> {
    for project in PROJECTS {
        if quota::used(filesystem.as_fd(), project)?.inodes == 0 {
            return Ok(project);
        }
    }
    anyhow::bail!("no project ID is free")
}

/// Returns what an app's project takes up, including files that are deleted but still open.
pub(super) fn usage(bundle_dir: &Path, project: u32) -> Result<Usage> {
    let used = File::open(bundle_dir)
        .and_then(|filesystem| quota::used(filesystem.as_fd(), project))
        .with_context(|| format!("read the quota of {}", bundle_dir.display()))?;
    Ok(Usage {
        bytes: used.bytes,
        inodes: used.inodes,
    })
}

/// Lifts the limit of an app that is being removed, so that quota reports no longer list it.
pub(super) fn release(bundle_dir: &Path, project: u32) {
    // Once its directories are gone, the project may be another app's.
    let upper = File::open(bundle_dir.join(bundle::UPPER));
    if let Ok(upper) = upper
        && let Err(error) = quota::set_limit(upper.as_fd(), project, 0)
    {
        tracing::warn!("lift the quota of {}: {error}", bundle_dir.display());
    }
}
