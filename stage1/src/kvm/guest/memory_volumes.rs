//! Provides the pod's memory emptyDirs. Each is a tmpfs that lasts as long as the guest.

use std::ffi::{CString, OsStr};
use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result};
use linux::mounts;
use linux::paths::{self, Kind};
use rustix::fs::{Mode, fstat};
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount};

use crate::kvm::messages::MemoryVolume;

const VOLUMES: &str = "/volumes";

/// Returns a detached mount of the part of a volume that an app has asked for.
pub fn open(volume: &MemoryVolume) -> Result<OwnedFd> {
    let dir = Path::new(VOLUMES).join(&volume.name);
    if !dir.exists() {
        create(&dir, &volume.options).context("create its tmpfs")?;
    }

    // Apps can put links in the volume, so the path is resolved inside it.
    let top = paths::open_dir(&dir)?;
    let sub_path = paths::clean(Path::new(OsStr::from_bytes(&volume.sub_path)));
    let part = match paths::resolve(&top, &sub_path) {
        Err(Errno::NOENT) => create_sub_path(&top, &sub_path),
        found => found,
    };
    let part = part.with_context(|| format!("find {} in it", sub_path.display()))?;
    Ok(mounts::copy_tree(part)?)
}

fn create(dir: &Path, options: &str) -> Result<()> {
    let options = CString::new(options)?;
    fs::create_dir_all(dir)?;
    if let Err(error) = mount(
        "tmpfs",
        dir,
        "tmpfs",
        MountFlags::empty(),
        options.as_c_str(),
    ) {
        // Otherwise the next app would take the bare directory for the volume.
        fs::remove_dir(dir)?;
        return Err(error.into());
    }
    Ok(())
}

/// Creates a missing `subPath` as kubelet does, which is a directory with the volume's own mode.
fn create_sub_path(top: &OwnedFd, path: &Path) -> rustix::io::Result<OwnedFd> {
    let dir = paths::ensure(top, path, Kind::Directory)?;
    let mode = Mode::from_raw_mode(fstat(top)?.st_mode);
    rustix::fs::chmod(paths::through_proc(&dir), mode)?;
    Ok(dir)
}
