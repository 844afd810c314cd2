//! Walks a directory tree that an app or an image made. Such a tree may be of any depth and full of
//! links, so the walk keeps one descriptor, uses no recursion, and follows no link. Only
//! [`set_attribute`] enters other mounts.

mod durable;
mod in_use;

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use linux::{inode, paths};
use protocol::error::OrAbsent;
use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, ResolveFlags, SeekFrom, Stat, XattrFlags, fstat, lsetxattr,
    openat2, readlinkat, seek, statat, unlinkat,
};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

pub use self::durable::make_durable;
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

/// Returns a checksum of the names, modes, owners and contents at and below `path`. It does not
/// depend on the order in which they are listed.
pub fn fingerprint(path: &Path) -> Result<u64> {
    let (_, sum) = measure_and_fingerprint(path)?;
    Ok(sum)
}

/// Returns the space that a tree takes, in which hard links count once, and its [`fingerprint`]. It
/// is for a tree that nobody is changing. For any other, see [`measure`].
pub fn measure_and_fingerprint(path: &Path) -> Result<(Usage, u64)> {
    let mut usage = Usage::default();
    let mut sum = 0_u64;
    let mut buffer = vec![0; 128 << 10];
    let mut hard_links = HardLinks::default();
    walk_path(path, |dir, name, stat| {
        let is_first_visit = is_dir(stat) || hard_links.is_first_visit(stat);
        if is_first_visit {
            usage.add_file(stat);
        }
        let entry = fingerprint_entry(dir, name, stat, &mut buffer, is_first_visit)?;
        sum = sum.wrapping_add(entry);
        Ok(())
    })
    .with_context(|| format!("read {}", path.display()))?;
    Ok((usage, sum))
}

/// Returns the CRC of an entry's metadata in the upper half, and that of its content in the lower.
fn fingerprint_entry(
    dir: &OwnedFd,
    name: &OsStr,
    stat: &Stat,
    buffer: &mut [u8],
    is_first_visit: bool,
) -> io::Result<u64> {
    let mut metadata = flate2::Crc::new();
    metadata.update(name.as_bytes());
    let mode_and_owner = [stat.st_mode, stat.st_uid, stat.st_gid].map(u32::to_le_bytes);
    metadata.update(mode_and_owner.as_flattened());

    let mut content = flate2::Crc::new();
    match FileType::from_raw_mode(stat.st_mode) {
        FileType::Symlink => metadata.update(readlinkat(dir, name, Vec::new())?.as_bytes()),
        FileType::RegularFile if is_first_visit => {
            content.update(&stat.st_size.to_le_bytes());
            checksum(&inode::open_file(dir, name)?, buffer, &mut content)?;
        }
        _ => {}
    }
    Ok(u64::from(metadata.sum()) << 32 | u64::from(content.sum()))
}

/// Adds a file's content to `sum`. Holes are not read, and count the same as written zeros.
fn checksum(file: &File, buffer: &mut [u8], sum: &mut flate2::Crc) -> io::Result<()> {
    let window = buffer.len() as u64;
    let mut offset = 0;
    loop {
        let length = file.read_at(buffer, offset)?;
        if buffer[..length].iter().any(|byte| *byte != 0) {
            sum.update(&offset.to_le_bytes());
            sum.update(&buffer[..length]);
        }
        if length != buffer.len() {
            return Ok(());
        }

        // Skip to the next window that holds data. `NXIO` means that there is none.
        match seek(file, SeekFrom::Data(offset + window)) {
            Ok(next_data) => offset = next_data / window * window,
            Err(Errno::NXIO) => return Ok(()),
            Err(error) => return Err(error.into()),
        }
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
