//! Creates an image's VOLUME, which is a directory on the node's own filesystem that starts out
//! with the image's files.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use linux::inode::{self, Attributes};
use linux::mounts;
use linux::paths::{open_subdir, resolve};
use linux::users::UserNamespace;
use protocol::error::OrAbsent;
use rustix::fs::{AtFlags, FileType, Mode, linkat, mkdirat, statat};

use super::overlay::make_dir;

/// Creates the directory `name` in the bundle as a copy of `path` in `root`, and returns it as a
/// detached mount.
pub fn directory(
    bundle: &OwnedFd,
    name: &str,
    root: &OwnedFd,
    path: &Path,
    users: Option<&UserNamespace>,
) -> Result<OwnedFd> {
    let volume = make_dir(bundle, name)?;
    if let Some(users) = users {
        users.give_to_root(&volume)?;
    }

    let original = resolve(root, path).and_then(|found| open_subdir(found, "."));
    if let Some(original) = original.or_absent()? {
        let mut copier = Copier {
            top: &volume,
            linked: BTreeMap::new(),
        };
        copier
            .copy(&original, &volume, Path::new(""))
            .context("copy the image's files")?;
    }
    Ok(mounts::copy_tree(volume)?)
}

/// Copies a tree of files, and keeps its hard links.
struct Copier<'a> {
    /// The top of the copy.
    top: &'a OwnedFd,
    /// The first copy of each file that has several names. The key is the original's device and
    /// inode, and the path is relative to `top`.
    linked: BTreeMap<(u64, u64), PathBuf>,
}

impl Copier<'_> {
    /// Copies the contents and attributes of `from` into `to`, which is at `path` below the top.
    fn copy(&mut self, from: &OwnedFd, to: &OwnedFd, path: &Path) -> io::Result<()> {
        for name in inode::list(from)? {
            let stat = statat(from, &name, AtFlags::SYMLINK_NOFOLLOW)?;
            let identity = (stat.st_dev, stat.st_ino);
            if FileType::from_raw_mode(stat.st_mode).is_dir() {
                mkdirat(to, &name, Mode::RWXU)?;
                self.copy(
                    &open_subdir(from, &name)?,
                    &open_subdir(to, &name)?,
                    &path.join(&name),
                )?;
            } else if let Some(first) = self.linked.get(&identity) {
                linkat(self.top, first, to, &name, AtFlags::empty())?;
            } else {
                inode::copy(from, to, &name)?;
                if stat.st_nlink > 1 {
                    self.linked.insert(identity, path.join(&name));
                }
            }
        }
        Attributes::of(from)?.apply(to)
    }
}
