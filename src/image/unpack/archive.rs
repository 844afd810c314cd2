//! Reading a tar stream into entries. The `tar` crate only parses; nothing here touches the disk.

use std::cell::Cell;
use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{Dev, FileType, Timespec, makedev};
use stage1::inode::{self, Attributes};
use tar::EntryType;

/// For all the headers of one entry: long names, PAX records and the map of a sparse file.
const MAX_HEADERS: u64 = 1 << 20;

pub struct Entry<'a> {
    /// Relative, with no `.` or `..`. Empty for the root.
    pub path: PathBuf,
    pub attributes: Attributes,
    pub content: Content<'a>,
}

pub enum Content<'a> {
    Directory,
    File { data: &'a mut dyn Read, size: u64, sparse: bool },
    Symlink(PathBuf),
    HardLink(PathBuf),
    Node(FileType, Dev),
}

pub fn read(stream: impl Read, mut add: impl FnMut(Entry<'_>) -> Result<()>) -> Result<()> {
    let allowance = Cell::new(MAX_HEADERS);
    let mut archive = tar::Archive::new(Rationed { stream, allowance: &allowance });
    for raw in archive.entries()? {
        let mut raw = raw.context("read the archive")?;
        allowance.set(u64::MAX);
        let path = clean(&raw.path_bytes());
        let added = interpret(&mut raw, path.clone()).and_then(|entry| entry.map_or(Ok(()), &mut add));
        added.with_context(|| format!("unpack /{}", path.display()))?;
        io::copy(&mut raw, &mut io::sink())?;
        allowance.set(MAX_HEADERS);
    }
    Ok(())
}

fn interpret<'a>(raw: &'a mut tar::Entry<'_, impl Read>, path: PathBuf) -> Result<Option<Entry<'a>>> {
    let kind = raw.header().entry_type();
    if kind == EntryType::XGlobalHeader {
        return Ok(None);
    }
    let attributes = attributes(raw)?;
    let link = raw.link_name_bytes().unwrap_or_default().into_owned();
    let device = |kind| -> Result<_> {
        let header = raw.header();
        Ok(Content::Node(kind, makedev(header.device_major()?.unwrap_or(0), header.device_minor()?.unwrap_or(0))))
    };
    let content = match kind {
        EntryType::Directory => Content::Directory,
        // How the oldest format marks a directory.
        EntryType::Regular if raw.path_bytes().ends_with(b"/") => Content::Directory,
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            Content::File { size: raw.size(), sparse: kind == EntryType::GNUSparse, data: raw }
        }
        EntryType::Symlink => Content::Symlink(OsStr::from_bytes(&link).into()),
        EntryType::Link => Content::HardLink(clean(&link)),
        EntryType::Char => device(FileType::CharacterDevice)?,
        EntryType::Block => device(FileType::BlockDevice)?,
        EntryType::Fifo => Content::Node(FileType::Fifo, 0),
        other => bail!("the entry type {:?} is not supported", char::from(other.as_byte())),
    };
    Ok(Some(Entry { path, attributes, content }))
}

fn attributes(raw: &mut tar::Entry<'_, impl Read>) -> Result<Attributes> {
    let header = raw.header();
    // Some writers leave fields blank, which means zero.
    let number = |field: &[u8], parsed: io::Result<u64>| {
        if field.iter().all(|byte| b"\0 ".contains(byte)) { Ok(0) } else { parsed }
    };
    let id = |id: u64| {
        u32::try_from(id).ok().filter(|id| *id != u32::MAX).with_context(|| format!("the owner {id} is out of range"))
    };
    let fields = header.as_old();
    let mut attributes = Attributes {
        mode: u32::try_from(number(&fields.mode, header.mode().map(u64::from))? & 0o7777)?,
        uid: id(number(&fields.uid, header.uid())?)?,
        gid: id(number(&fields.gid, header.gid())?)?,
        modified: Timespec { tv_sec: header.mtime().unwrap_or(0).cast_signed(), tv_nsec: 0 },
        extended: Vec::new(),
    };
    for record in raw.pax_extensions()?.into_iter().flatten() {
        let record = record?;
        let (key, value) = (record.key_bytes(), record.value_bytes());
        ensure!(!key.starts_with(b"GNU.sparse."), "sparse files in the PAX format are not supported");
        if let Some(name) = key.strip_prefix(b"SCHILY.xattr.").filter(|name| inode::belongs_to_file(name)) {
            attributes.extended.push((name.to_vec(), value.to_vec()));
        } else if key == b"mtime" {
            attributes.modified = str::from_utf8(value).ok().and_then(parse_time).unwrap_or(attributes.modified);
        }
    }
    Ok(attributes)
}

fn parse_time(text: &str) -> Option<Timespec> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let nanos: u32 = format!("{fraction:0<9}").get(..9)?.parse().ok()?;
    Some(Timespec { tv_sec: seconds.parse().ok()?, tv_nsec: nanos.into() })
}

fn clean(name: &[u8]) -> PathBuf {
    stage1::paths::clean(Path::new(OsStr::from_bytes(name)))
}

/// The parser reads extended headers into memory, whatever their size. This stops it.
struct Rationed<'a, R> {
    stream: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.stream.read(buffer)?;
        let left = self.allowance.get().checked_sub(length as u64);
        self.allowance.set(left.ok_or_else(|| io::Error::other("an entry has more than 1 MiB of headers"))?);
        Ok(length)
    }
}
