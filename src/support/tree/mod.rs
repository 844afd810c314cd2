//! Walks a directory tree that an app or an image made. Such a tree may be of any depth and full of
//! links, so the walk keeps one descriptor, uses no recursion, and follows no link. Only
//! [`set_attribute`] enters other mounts.

mod durable;
mod fingerprint;
mod in_use;

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use linux::{inode, paths};
use protocol::error::OrAbsent;
use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, ResolveFlags, Stat, XattrFlags, fstat, lsetxattr, openat2,
    statat, unlinkat,
};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

pub use self::durable::{make_durable, sync_early};
pub use self::fingerprint::{fingerprint, measure_and_fingerprint};
pub use self::in_use::measure;

/// The disk space and the number of inodes that a tree takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub bytes: u64,
    pub inodes: u64,
}

impl Usage {
    fn add_file(&mut self, stat: &Stat) {
        self.bytes += u64::try_from(stat.st_blocks).unwrap_or(0) * 512;
        self.inodes += 1;
    }
}

impl std::iter::Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        let mut sum = Self::default();
        for usage in all {
            sum.bytes += usage.bytes;
            sum.inodes += usage.inodes;
        }
        sum
    }
}

/// Removes `path` and everything below it. It is not an error if `path` is already gone.
pub fn remove(path: &Path) -> Result<()> {
    in_parent(path, |parent, name| remove_at(parent, name))
        .with_context(|| format!("remove {}", path.display()))
}

/// Removes `name` in the directory `parent`, and everything below it.
pub fn remove_at(parent: impl AsFd, name: &OsStr) -> io::Result<()> {
    walk(parent, name, Mounts::Refuse, |dir, name, stat| {
        let flags = if is_dir(stat) {
            AtFlags::REMOVEDIR
        } else {
            AtFlags::empty()
        };
        unlinkat(dir, name, flags).or_absent()?;
        Ok(())
    })
}

/// The inodes with several names that a walk has visited.
#[derive(Default)]
struct HardLinks(HashSet<u64>);

impl HardLinks {
    /// Records a visit to a file. Returns false if it was visited before under another name.
    fn is_first_visit(&mut self, stat: &Stat) -> bool {
        stat.st_nlink < 2 || self.0.insert(stat.st_ino)
    }
}

/// Sets an extended attribute on `path` and everything below it, including symlinks and other
/// mounts. Only `path` itself must be on a filesystem that has such attributes.
pub fn set_attribute(path: &Path, key: &str, value: &[u8]) -> Result<()> {
    let set = |entry: &Path| lsetxattr(entry, key, value, XattrFlags::empty());
    set(path).or_absent()?;
    in_parent(path, |parent, name| {
        walk(parent, name, Mounts::Enter, |dir, name, _| {
            match set(&paths::through_proc(dir).join(name)) {
                Ok(()) | Err(Errno::NOENT | Errno::NOTSUP) => Ok(()),
                Err(error) => Err(error.into()),
            }
        })
    })?;
    Ok(())
}

/// Calls [`walk`] on a path, within one mount.
fn walk_path(
    path: &Path,
    visit: impl FnMut(&OwnedFd, &OsStr, &Stat) -> io::Result<()>,
) -> io::Result<()> {
    in_parent(path, |parent, name| {
        walk(parent, name, Mounts::Refuse, visit)
    })
}

/// Calls `action` with the directory that holds `path`, and the name of `path` in it. It does
/// nothing if that directory does not exist.
fn in_parent(
    path: &Path,
    action: impl FnOnce(&OwnedFd, &OsStr) -> io::Result<()>,
) -> io::Result<()> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    match paths::open_dir(parent).or_absent()? {
        Some(parent) => action(&parent, name),
        None => Ok(()),
    }
}

fn is_dir(stat: &Stat) -> bool {
    FileType::from_raw_mode(stat.st_mode).is_dir()
}

/// What a walk does at a mount point.
#[derive(Clone, Copy, PartialEq)]
enum Mounts {
    Enter,
    Refuse,
}

/// A directory that the walk has left for a subdirectory, and will come back to.
struct Ancestor {
    /// Used to check that `..` leads back to this directory.
    stat: Stat,
    subdir_name: OsString,
    subdir_stat: Stat,
    /// The entries that have not been visited yet.
    remaining: Vec<OsString>,
}

/// Visits everything at and below `name`, each directory after its contents. `visit` gets an
/// entry's directory, name and status. Entries that vanish meanwhile are skipped.
fn walk(
    parent: impl AsFd,
    name: &OsStr,
    mounts: Mounts,
    mut visit: impl FnMut(&OwnedFd, &OsStr, &Stat) -> io::Result<()>,
) -> io::Result<()> {
    let mut dir = parent.as_fd().try_clone_to_owned()?;
    let mut remaining = vec![name.to_owned()];
    let mut ancestors = Vec::new();
    loop {
        while let Some(name) = remaining.pop() {
            let Some(stat) = statat(&dir, &name, AtFlags::SYMLINK_NOFOLLOW).or_absent()? else {
                continue;
            };
            if !is_dir(&stat) {
                visit(&dir, &name, &stat)?;
            } else if let Some(subdir) = open_subdir(&dir, &name, mounts).or_absent()? {
                let contents = inode::list(&subdir).or_absent()?.unwrap_or_default();
                ancestors.push(Ancestor {
                    stat: fstat(&dir)?,
                    subdir_name: name,
                    subdir_stat: stat,
                    remaining,
                });
                dir = subdir;
                remaining = contents;
            }
        }

        // The contents of `dir` are done. Go back up, and visit `dir` itself.
        let Some(ancestor) = ancestors.pop() else {
            return Ok(());
        };
        dir = open_subdir(&dir, OsStr::new(".."), mounts)?;
        let reached = fstat(&dir)?;
        if (reached.st_dev, reached.st_ino) != (ancestor.stat.st_dev, ancestor.stat.st_ino) {
            return Err(io::Error::other("a directory was moved meanwhile"));
        }
        visit(&dir, &ancestor.subdir_name, &ancestor.subdir_stat)?;
        remaining = ancestor.remaining;
    }
}

/// Opens the directory `name` in `dir`. It fails on a symlink.
fn open_subdir(dir: &OwnedFd, name: &OsStr, mounts: Mounts) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let mut resolve = ResolveFlags::NO_SYMLINKS;
    if mounts == Mounts::Refuse {
        resolve |= ResolveFlags::NO_XDEV;
    }
    openat2(dir, name, flags, Mode::empty(), resolve)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_tree_deeper_than_any_path_is_measured_and_removed_without_following_links() {
        let scratch = tempfile::tempdir().unwrap();
        let tree = scratch.path().join("tree");
        let outside = scratch.path().join("outside");
        fs::create_dir_all(outside.join("kept")).unwrap();
        fs::create_dir(&tree).unwrap();
        std::os::unix::fs::symlink(&outside, tree.join("link")).unwrap();
        fs::write(tree.join("file"), [1; 8192]).unwrap();
        fs::hard_link(tree.join("file"), tree.join("same")).unwrap();
        let mut dir = paths::open_dir(&tree).unwrap();
        for _ in 0..5000 {
            rustix::fs::mkdirat(&dir, "d", Mode::RWXU).unwrap();
            dir = paths::open_subdir(&dir, "d").unwrap();
        }
        drop(dir);

        assert_eq!(measure(&tree).unwrap().inodes, 5003);
        assert_eq!(
            measure(&tree).unwrap(),
            measure_and_fingerprint(&tree).unwrap().0
        );
        remove(&tree).unwrap();
        remove(&tree).unwrap();
        assert!(!tree.exists() && outside.join("kept").exists());
    }
}
