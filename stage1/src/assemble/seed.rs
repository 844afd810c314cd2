//! An image's VOLUME: a directory on the node's own filesystem that starts out with the image's files.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{Mode, mkdirat};
use rustix::io::Errno;

use super::overlay::make_dir;
use crate::error::OrAbsent;
use crate::inode::{self, Attributes};
use crate::mounts;
use crate::paths::{open_subdir, resolve};
use crate::users::UserNamespace;

/// Makes `name` in the bundle from `path` in `root`, and returns it as a detached mount.
pub fn directory(
    bundle: &OwnedFd,
    name: &str,
    root: &OwnedFd,
    path: &Path,
    users: Option<&UserNamespace>,
) -> Result<OwnedFd> {
    let volume = make_dir(bundle, name)?;
    users.map(|users| users.hand_over(&volume)).transpose()?;
    if let Some(original) = resolve(root, path).and_then(|found| open_subdir(found, ".")).or_absent()? {
        copy_tree(&original, &volume).context("copy the image's files")?;
    }
    Ok(mounts::copy_tree(volume)?)
}

fn copy_tree(from: &OwnedFd, to: &OwnedFd) -> io::Result<()> {
    for name in inode::list(from)? {
        match open_subdir(from, &name) {
            Ok(subdir) => {
                mkdirat(to, &name, Mode::RWXU)?;
                copy_tree(&subdir, &open_subdir(to, &name)?)?;
            }
            Err(Errno::NOTDIR | Errno::LOOP) => inode::copy(from, to, &name)?,
            Err(error) => return Err(error.into()),
        }
    }
    Attributes::of(from)?.apply(to)
}
