//! Says where the command line's pods have their volumes, and unmounts those.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use protocol::error::OrAbsent;
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, unmount};

use super::PodLifecycle;
use crate::pod::Pod;
use crate::support::disk;

impl PodLifecycle {
    /// Returns the directory of the volumes that outlive pods.
    pub fn named_volumes_dir(&self) -> PathBuf {
        self.paths.directories.pods.with_file_name("volumes")
    }
}

impl Pod {
    /// Returns the directory that is deleted with the pod.
    pub fn directory(&self) -> &Path {
        &self.dir
    }

    /// Returns the directory of the pod's own volumes, each of which may be a tmpfs.
    pub fn volumes_dir(&self) -> PathBuf {
        self.dir.join("volumes")
    }

    /// Returns the directory that keeps its images' VOLUMEs from one attempt to the next.
    pub fn kept_volumes_dir(&self) -> PathBuf {
        self.dir.join("image-volumes")
    }

    /// Returns the directory in which parts of volumes are mounted. It is outside the pod's own,
    /// so that whatever deletes that can never reach into a volume.
    pub fn sub_paths_dir(&self) -> PathBuf {
        let pods_dir = self.dir.parent().unwrap_or(&self.dir);
        pods_dir.with_file_name("sub-paths").join(&self.id)
    }

    /// Unmounts one part of a volume, and removes its mount point.
    pub fn unbind_sub_path(path: &Path) -> Result<()> {
        detach(path)?;
        if path.is_dir() {
            std::fs::remove_dir(path).with_context(|| format!("remove {}", path.display()))
        } else {
            disk::remove_file(path)
        }
    }

    pub(super) fn unbind_sub_paths(&self) -> Result<()> {
        let dir = self.sub_paths_dir();
        for path in disk::list(&dir)? {
            Self::unbind_sub_path(&path)?;
        }
        std::fs::remove_dir(&dir)
            .or_absent()
            .with_context(|| format!("remove {}", dir.display()))?;
        Ok(())
    }

    /// Unmounts all that the pod's volumes have mounted.
    pub(super) fn release_volumes(&self) -> Result<()> {
        self.unbind_sub_paths()?;
        for path in disk::list(&self.volumes_dir())? {
            detach(&path)?;
        }
        Ok(())
    }
}

fn detach(path: &Path) -> Result<()> {
    loop {
        match unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) {
            Ok(()) => {}
            Err(Errno::INVAL | Errno::NOENT) => return Ok(()),
            Err(error) => return Err(error).with_context(|| format!("unmount {}", path.display())),
        }
    }
}
