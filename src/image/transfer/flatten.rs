//! Writes a stack of layers as a single tar archive.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use linux::inode::{self, Attributes};
use rustix::fs::{AtFlags, FileType, Stat, fstat, fstatvfs, major, minor, readlinkat, statat};
use tar::{Builder, EntryType, Header};

use crate::image::view::{Merged, Node};

/// Writes everything that shows below `root` to `output`. `first_ids` are the user and the group
/// that stand for root in an app's writable layer.
pub fn flatten(root: Merged, first_ids: (u32, u32), output: File) -> Result<()> {
    let disk = fstatvfs(&output).context("measure the free space")?;
    let mut flattener = Flattener {
        tar: Builder::new(BufWriter::new(output)),
        room: disk.f_bavail.saturating_mul(disk.f_frsize),
        first_paths: HashMap::new(),
        first_ids,
    };
    flattener.add_all(root)?;
    flattener.tar.into_inner()?.flush()?;
    Ok(())
}

struct Flattener {
    tar: Builder<BufWriter<File>>,
    /// The bytes that are left on the output's disk.
    room: u64,
    /// The first path of each file that has several, by its inode number.
    first_paths: HashMap<u64, PathBuf>,
    first_ids: (u32, u32),
}

impl Flattener {
    fn add_all(&mut self, root: Merged) -> Result<()> {
        // The directories being walked, innermost last, each with its remaining names.
        let mut pending = vec![(PathBuf::from("."), root.names()?.into_iter(), root)];
        while let Some((dir, names, merged)) = pending.last_mut() {
            let Some(name) = names.next() else {
                pending.pop();
                continue;
            };
            let path = dir.join(&name);
            let action = || format!("read {}", &path.to_string_lossy()[1..]);
            match merged.child(&name).with_context(action)? {
                Some(Node::Directory(child)) => {
                    if let Some(top) = child.top() {
                        self.add_open(top, &path, EntryType::Directory, io::empty())
                            .with_context(action)?;
                    }
                    pending.push((path, child.names()?.into_iter(), child));
                }
                Some(Node::Leaf { parent, kind }) => self
                    .add_leaf(&parent, &name, kind, &path)
                    .with_context(action)?,
                None => {}
            }
        }
        Ok(())
    }

    fn add_leaf(
        &mut self,
        parent: &OwnedFd,
        name: &OsStr,
        kind: FileType,
        path: &Path,
    ) -> io::Result<()> {
        let stat = statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let earlier_path = self.earlier_path(&stat, path);
        let (entry_type, target) = match (kind, earlier_path) {
            (FileType::Socket | FileType::Unknown | FileType::Directory, _) => return Ok(()),
            (_, Some(first)) => (EntryType::Link, Some(first)),
            (FileType::RegularFile, _) => {
                self.reserve(stat.st_size.unsigned_abs())?;
                let file = inode::open_file(parent, name)?;
                return self.add_open(&file.try_clone()?.into(), path, EntryType::Regular, file);
            }
            (FileType::Symlink, _) => {
                let target = readlinkat(parent, name, Vec::new())?;
                (
                    EntryType::Symlink,
                    Some(OsStr::from_bytes(target.as_bytes()).into()),
                )
            }
            (FileType::Fifo, _) => (EntryType::Fifo, None),
            (FileType::CharacterDevice, _) => (EntryType::Char, None),
            (FileType::BlockDevice, _) => (EntryType::Block, None),
        };

        let mut header = self.header(&stat, entry_type)?;
        match target {
            Some(target) => self.tar.append_link(&mut header, path, target),
            None => self.tar.append_data(&mut header, path, io::empty()),
        }
    }

    /// Fails if a file would fill the disk. A sparse one is written in full, and can be huge.
    fn reserve(&mut self, size: u64) -> io::Result<()> {
        if size > self.room {
            let problem = format!("its {size} bytes do not fit on the disk of nacelle's store");
            return Err(io::Error::new(io::ErrorKind::StorageFull, problem));
        }
        self.room -= size;
        Ok(())
    }

    /// Returns the path at which the same file was added before. Otherwise it remembers `path`.
    fn earlier_path(&mut self, stat: &Stat, path: &Path) -> Option<PathBuf> {
        if stat.st_nlink <= 1 {
            return None;
        }
        let first = self
            .first_paths
            .entry(stat.st_ino)
            .or_insert_with(|| path.into());
        if first.as_path() == path {
            return None;
        }
        Some(first.clone())
    }

    /// Adds an open file or directory, with its extended attributes.
    fn add_open(
        &mut self,
        fd: &OwnedFd,
        path: &Path,
        kind: EntryType,
        content: impl Read,
    ) -> io::Result<()> {
        let mut records = Vec::new();
        for (name, value) in Attributes::of(fd)?.extended {
            let key = format!("SCHILY.xattr.{}", String::from_utf8_lossy(&name));
            records.push((key, value));
        }
        let records = records
            .iter()
            .map(|(key, value)| (key.as_str(), value.as_slice()));
        self.tar.append_pax_extensions(records)?;

        let mut header = self.header(&fstat(fd)?, kind)?;
        self.tar.append_data(&mut header, path, content)
    }

    fn header(&self, stat: &Stat, kind: EntryType) -> io::Result<Header> {
        // Only the writable layer has shifted IDs. The image's own are lower, and stay as they are.
        let unshift = |id: u32, first: u32| u64::from(id.checked_sub(first).unwrap_or(id));
        let (first_uid, first_gid) = self.first_ids;
        let size = if kind.is_file() { stat.st_size } else { 0 };

        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(stat.st_mode & 0o7777);
        header.set_uid(unshift(stat.st_uid, first_uid));
        header.set_gid(unshift(stat.st_gid, first_gid));
        header.set_mtime(stat.st_mtime.try_into().unwrap_or(0));
        header.set_size(size.try_into().unwrap_or(0));
        header.set_device_major(major(stat.st_rdev))?;
        header.set_device_minor(minor(stat.st_rdev))?;
        Ok(header)
    }
}
