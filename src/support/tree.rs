//! Walking a tree that an app or an image made. It may be any depth and full of links, so the walk keeps one
//! descriptor, uses no recursion, follows no link and enters no other mount.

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

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub bytes: u64,
    pub inodes: u64,
}

impl std::iter::Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, it| Self {
            bytes: sum.bytes + it.bytes,
            inodes: sum.inodes + it.inodes,
        })
    }
}

/// Removes `path` and all below it. It may be gone already.
pub fn remove(path: &Path) -> Result<()> {
    in_parent(path, |parent, name| remove_at(parent, name))
        .with_context(|| format!("remove {}", path.display()))
}

pub fn remove_at(parent: impl AsFd, name: &OsStr) -> io::Result<()> {
    walk(parent, name, |dir, name, stat| {
        let flags = if is_dir(stat) {
            AtFlags::REMOVEDIR
        } else {
            AtFlags::empty()
        };
        unlinkat(dir, name, flags).or_absent().map(drop)
    })
}

/// The space that `path` takes on disk.
pub fn measure(path: &Path) -> Result<Usage> {
    let (mut usage, mut linked) = (Usage::default(), HashSet::new());
    let mut count = |_: &OwnedFd, _: &OsStr, stat: &Stat| {
        if is_dir(stat) || stat.st_nlink < 2 || linked.insert(stat.st_ino) {
            usage.bytes += u64::try_from(stat.st_blocks).unwrap_or(0) * 512;
            usage.inodes += 1;
        }
        Ok(())
    };
    in_parent(path, |parent, name| walk(parent, name, &mut count))
        .with_context(|| format!("measure {}", path.display()))?;
    Ok(usage)
}

/// A checksum of the names, modes, owners and contents at and below `path`, in whatever order they are listed.
pub fn fingerprint(path: &Path) -> Result<u64> {
    let (mut sum, mut buffer, mut linked) = (0_u64, vec![0; 128 << 10], HashSet::new());
    let mut add = |dir: &OwnedFd, name: &OsStr, stat: &Stat| {
        let (mut about, mut content) = (flate2::Crc::new(), flate2::Crc::new());
        about.update(name.as_bytes());
        about.update(
            [stat.st_mode, stat.st_uid, stat.st_gid]
                .map(u32::to_le_bytes)
                .as_flattened(),
        );
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::Symlink => about.update(readlinkat(dir, name, Vec::new())?.as_bytes()),
            FileType::RegularFile if stat.st_nlink < 2 || linked.insert(stat.st_ino) => {
                content.update(&stat.st_size.to_le_bytes());
                checksum(&inode::open_file(dir, name)?, &mut buffer, &mut content)?;
            }
            _ => {}
        }
        sum = sum.wrapping_add(u64::from(about.sum()) << 32 | u64::from(content.sum()));
        Ok(())
    };
    in_parent(path, |parent, name| walk(parent, name, &mut add))
        .with_context(|| format!("read {}", path.display()))?;
    Ok(sum)
}

/// Holes are not read, and count the same as zeros that have been written.
fn checksum(file: &File, buffer: &mut [u8], sum: &mut flate2::Crc) -> io::Result<()> {
    let (window, mut offset) = (buffer.len() as u64, 0);
    loop {
        let length = file.read_at(buffer, offset)?;
        if buffer[..length].iter().any(|byte| *byte != 0) {
            sum.update(&offset.to_le_bytes());
            sum.update(&buffer[..length]);
        }
        offset = match (length == buffer.len()).then(|| seek(file, SeekFrom::Data(offset + window)))
        {
            None | Some(Err(Errno::NXIO)) => return Ok(()),
            Some(data) => data? / window * window,
        };
    }
}

/// Sets an extended attribute on `path` and all below it, links included.
pub fn set_attribute(path: &Path, key: &str, value: &[u8]) -> Result<()> {
    let set = |dir: &OwnedFd, name: &OsStr, _: &Stat| {
        lsetxattr(
            paths::through_proc(dir).join(name),
            key,
            value,
            XattrFlags::empty(),
        )
        .or_absent()
        .map(drop)
    };
    Ok(in_parent(path, |parent, name| walk(parent, name, set))?)
}

fn in_parent(
    path: &Path,
    action: impl FnOnce(&OwnedFd, &OsStr) -> io::Result<()>,
) -> io::Result<()> {
    let (parent, name) = path
        .parent()
        .zip(path.file_name())
        .ok_or(io::ErrorKind::InvalidInput)?;
    paths::open_dir(parent)
        .or_absent()?
        .map_or(Ok(()), |parent| action(&parent, name))
}

fn is_dir(stat: &Stat) -> bool {
    FileType::from_raw_mode(stat.st_mode).is_dir()
}

/// Visits everything at and below `name`, a directory after its contents. What vanishes meanwhile is skipped.
fn walk(
    parent: impl AsFd,
    name: &OsStr,
    mut visit: impl FnMut(&OwnedFd, &OsStr, &Stat) -> io::Result<()>,
) -> io::Result<()> {
    /// A directory that we have left for its subdirectory `entered`.
    struct Level {
        identity: Stat,
        entered: (OsString, Stat),
        remaining: Vec<OsString>,
    }
    let open = |dir: &OwnedFd, name: &OsStr| {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        openat2(
            dir,
            name,
            flags,
            Mode::empty(),
            ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV,
        )
    };

    let mut dir = parent.as_fd().try_clone_to_owned()?;
    let (mut remaining, mut above) = (vec![name.to_owned()], Vec::new());
    loop {
        while let Some(name) = remaining.pop() {
            let Some(stat) = statat(&dir, &name, AtFlags::SYMLINK_NOFOLLOW).or_absent()? else {
                continue;
            };
            if !is_dir(&stat) {
                visit(&dir, &name, &stat)?;
            } else if let Some(subdir) = open(&dir, &name).or_absent()? {
                let contents = inode::list(&subdir).or_absent()?.unwrap_or_default();
                let remaining = std::mem::replace(&mut remaining, contents);
                above.push(Level {
                    identity: fstat(&dir)?,
                    entered: (name, stat),
                    remaining,
                });
                dir = subdir;
            }
        }
        let Some(level) = above.pop() else {
            return Ok(());
        };
        dir = open(&dir, OsStr::new(".."))?;
        if fstat(&dir)?.st_ino != level.identity.st_ino {
            return Err(io::Error::other("a directory was moved meanwhile"));
        }
        visit(&dir, &level.entered.0, &level.entered.1)?;
        remaining = level.remaining;
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_tree_deeper_than_any_path_is_measured_and_removed_without_following_links() {
        let scratch = tempfile::tempdir().unwrap();
        let (tree, outside) = (scratch.path().join("tree"), scratch.path().join("outside"));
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
        remove(&tree).unwrap();
        remove(&tree).unwrap();
        assert!(!tree.exists() && outside.join("kept").exists());
    }
}
