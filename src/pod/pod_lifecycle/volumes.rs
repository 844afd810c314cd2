//! Says where the command line's pods have their volumes, and unmounts those.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use protocol::error::OrAbsent;
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, unmount};
use serde::{Deserialize, Serialize};

use super::PodLifecycle;
use crate::image::Digest;
use crate::pod::Pod;
use crate::support::{disk, text};

/// A part of a volume. It is noted in the pod's directory, and mounted before each start.
#[derive(Serialize, Deserialize)]
pub struct SubPath {
    /// The volume's path on the host.
    pub volume: String,
    pub path: String,
}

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

    /// Notes a part of a volume, and returns the path at which it will be mounted.
    pub fn note_sub_path(&self, part: &SubPath) -> Result<PathBuf> {
        let key = Digest::of(&serde_json::to_vec(part)?);
        disk::save(&self.sub_path_note(key.hex()), part)?;
        Ok(self.sub_paths_dir().join(key.hex()))
    }

    /// Returns the part of a volume that the source of an app's mount stands for, if it is one.
    pub fn sub_path_at(&self, source: &Path) -> Result<Option<SubPath>> {
        if !source.starts_with(self.sub_paths_dir()) {
            return Ok(None);
        }
        text::read_json(&self.sub_path_note(disk::name(source))).map(Some)
    }

    fn sub_path_note(&self, key: &str) -> PathBuf {
        self.dir.join(format!("sub-path-{key}.json"))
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
