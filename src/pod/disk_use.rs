//! Measures all the disk space that a pod takes, wherever it has put it.

use std::collections::{BTreeSet, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use linux::cgroup::Cgroup;
use nix::sys::statfs::{HUGETLBFS_MAGIC, TMPFS_MAGIC, statfs};
use protocol::bundle;

use super::Pod;
use crate::support::{disk, tree};

/// The directory, in kubelet's for a pod, that has the pod's emptyDir volumes.
const EMPTY_DIRS: &str = "kubernetes.io~empty-dir";

/// A pod's bytes on disk, by kind.
#[derive(Default)]
pub struct DiskUse {
    pub writable_layers: u64,
    /// The directories that images declare with `VOLUME`.
    pub image_volumes: u64,
    pub empty_dirs: u64,
    pub logs: u64,
    /// Files that have been deleted, and that a process keeps open. `du` does not see these.
    pub deleted_files: u64,
    /// The rest of the pod's directory, which is mostly nacelle's records.
    pub records: u64,
}

impl Pod {
    /// Walks the pod's files. It blocks.
    pub fn measure_disk_use(&self) -> Result<DiskUse> {
        let mut used = DiskUse::default();
        let mut empty_dirs = BTreeSet::new();
        let mut deleted_inodes = HashSet::new();
        let log_dir = Path::new(&self.config.log_directory);
        if log_dir.is_absolute() {
            used.logs = tree::measure(log_dir)?.bytes;
        }

        used.records = own_size(&self.dir) + own_size(&self.apps_dir());
        for path in disk::list(&self.dir)? {
            if path == self.kept_volumes_dir() {
                used.image_volumes += size(&path)?;
            } else if path == self.volumes_dir() {
                empty_dirs.insert(path);
            } else if path != self.apps_dir() && path != log_dir {
                used.records += size(&path)?;
            }
        }
        for app in self.apps() {
            used.add_bundle(&app.bundle())?;
            for volume in &app.config.volumes {
                empty_dirs.extend(empty_dirs_beside(Path::new(&volume.host_path)));
            }
            if app.is_running() {
                used.deleted_files += deleted_but_open(&app.cgroup(), &mut deleted_inodes);
            }
        }

        for parent in empty_dirs {
            for dir in disk::list(&parent)? {
                if !is_in_memory(&dir) {
                    used.empty_dirs += size(&dir)?;
                }
            }
        }
        Ok(used)
    }
}

impl DiskUse {
    fn add_bundle(&mut self, dir: &Path) -> Result<()> {
        self.records += own_size(dir);
        for path in disk::list(dir)? {
            let total = match disk::name(&path) {
                bundle::UPPER => &mut self.writable_layers,
                name if name.starts_with("volume-") => &mut self.image_volumes,
                _ => &mut self.records,
            };
            *total += size(&path)?;
        }
        Ok(())
    }
}

fn size(path: &Path) -> Result<u64> {
    match path.symlink_metadata() {
        Ok(metadata) if metadata.is_dir() => Ok(tree::measure(path)?.bytes),
        _ => Ok(own_size(path)),
    }
}

/// Returns the space of one file, or of a directory without its content. One that has gone has none.
fn own_size(path: &Path) -> u64 {
    path.symlink_metadata()
        .map_or(0, |metadata| metadata.blocks() * 512)
}

/// Returns the directory of a pod's emptyDirs, given the source of any mount that kubelet has made
/// for it. Those are all below `pods/UID`. An emptyDir may be mounted only through a subPath.
fn empty_dirs_beside(source: &Path) -> Option<PathBuf> {
    let is_in_pods = |dir: &&Path| dir.parent().is_some_and(|parent| parent.ends_with("pods"));
    let candidates = source.ancestors().filter(is_in_pods);
    candidates
        .map(|pod_dir| pod_dir.join("volumes").join(EMPTY_DIRS))
        .find(|dir| dir.is_dir())
}

fn is_in_memory(path: &Path) -> bool {
    statfs(path).is_ok_and(|filesystem| {
        [TMPFS_MAGIC, HUGETLBFS_MAGIC].contains(&filesystem.filesystem_type())
    })
}

/// Returns the space of the deleted files on disks that a cgroup's processes have open. Processes
/// and their descriptors may go at any time, so errors are skipped.
fn deleted_but_open(cgroup: &Cgroup, seen: &mut HashSet<(u64, u64)>) -> u64 {
    let mut bytes = 0;
    for pid in cgroup.members().unwrap_or_default() {
        for link in disk::list(Path::new(&format!("/proc/{pid}/fd"))).unwrap_or_default() {
            // The name is checked first, since a file on a dead server would hang anything else.
            let is_deleted = link
                .read_link()
                .is_ok_and(|name| name.to_string_lossy().ends_with(" (deleted)"));
            if is_deleted
                && !is_in_memory(&link)
                && let Ok(file) = link.metadata()
                && file.is_file()
                && file.nlink() == 0
                && seen.insert((file.dev(), file.ino()))
            {
                bytes += file.blocks() * 512;
            }
        }
    }
    bytes
}
