//! Reads a tar stream into entries, without touching the disk.
//!
//! It follows Go's reader, since that is what image builders write for. The `tar` crate's own
//! reader cuts a PAX record short at a newline in the value.

use std::ffi::OsStr;
use std::io::{self, BufRead, Read};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use linux::inode::{self, Attributes};
use rustix::fs::{Dev, FileType, Timespec, makedev};
use tar::{EntryType, Header};

use super::header::{
    self, BLOCK, CHECKSUM, DEVICE_MAJOR, DEVICE_MINOR, GID, MODE, MODIFIED, SIZE, UID,
};
use super::records::Records;
use super::sparse::{self, Extent};

/// The size limit of one entry's long names and PAX records.
const MAX_HEADERS: u64 = 1 << 20;
const MAX_PATH: usize = 4095;
const MAX_ENTRIES: u64 = 10_000_000;
/// The size limit of all of a layer's files and extended headers. Holes do not count.
pub const MAX_UNPACKED: u64 = 256 << 30;
/// The latest time that Go can set. It counts nanoseconds in 64 bits, which last until the year
/// 2262.
const MAX_SECONDS: i64 = i64::MAX / 1_000_000_000;

/// One member of an archive.
pub struct Entry<'a> {
    /// A relative path with no `.` or `..`. It is empty for the root.
    pub path: PathBuf,
    pub attributes: Attributes,
    pub content: Content<'a>,
}

/// What kind of file an entry is, with what is needed to create it.
pub enum Content<'a> {
    Directory,
    /// A regular file. `data` has the extents, one after another, and the rest of the file is
    /// holes.
    File {
        data: &'a mut dyn BufRead,
        size: u64,
        extents: Vec<Extent>,
    },
    Symlink(PathBuf),
    HardLink(PathBuf),
    /// A device or a FIFO.
    Node(FileType, Dev),
}

/// Calls `add` for each entry of an uncompressed archive.
pub fn read(stream: impl BufRead, add: impl FnMut(Entry<'_>) -> Result<()>) -> Result<()> {
    read_at_most(MAX_ENTRIES, stream, add)
}

fn read_at_most(
    max_entries: u64,
    mut stream: impl BufRead,
    mut add: impl FnMut(Entry<'_>) -> Result<()>,
) -> Result<()> {
    let mut unpacked_bytes = 0_u64;
    for _ in 0..=max_entries {
        let next = next_headers(&mut stream, &mut unpacked_bytes).context("read the archive")?;
        let Some((mut header, records)) = next else {
            return Ok(());
        };

        let name = match records.get("GNU.sparse.name").or(records.get("path")) {
            Some(name) => name.to_vec(),
            None => header::path(&header),
        };
        ensure!(
            name.len() <= MAX_PATH,
            "an entry's path is longer than {MAX_PATH} bytes"
        );
        // The oldest format marks a directory only by a slash at the end of its name.
        if header.as_old().linkflag == [0] && name.ends_with(b"/") {
            header.set_entry_type(EntryType::Directory);
        }

        read_entry(
            &mut stream,
            &header,
            &records,
            &name,
            &mut unpacked_bytes,
            &mut add,
        )
        .with_context(|| format!("unpack /{}", clean(&name).display()))?;
    }
    bail!("the layer has more than {max_entries} entries")
}

/// Passes one entry to `add`, and then moves the stream to the end of that entry's data.
fn read_entry(
    stream: &mut impl BufRead,
    header: &Header,
    records: &Records,
    name: &[u8],
    unpacked_bytes: &mut u64,
    add: &mut impl FnMut(Entry<'_>) -> Result<()>,
) -> Result<()> {
    let stored = stored_size(header, records)?;
    *unpacked_bytes = unpacked_bytes.saturating_add(stored);
    ensure!(
        *unpacked_bytes <= MAX_UNPACKED,
        "the layer is larger than {} GiB",
        MAX_UNPACKED >> 30
    );

    let gnu_map = sparse::in_headers(header, stream)?;
    let mut data = stream.by_ref().take(stored);
    if let Some(content) = content(header, records, name, gnu_map, &mut data)? {
        add(Entry {
            path: clean(name),
            attributes: attributes(header, records)?,
            content,
        })?;
    }

    let unread = data.limit();
    skip(stream, unread, stored)
}

/// Returns the next entry's own header, with the records from the extended headers before it.
fn next_headers(
    stream: &mut impl Read,
    unpacked_bytes: &mut u64,
) -> Result<Option<(Header, Records)>> {
    let mut records = Records::default();
    let mut allowance = MAX_HEADERS;
    while let Some(header) = next_header(stream)? {
        let long_name_key = match header.entry_type() {
            EntryType::GNULongName => Some("path"),
            EntryType::GNULongLink => Some("linkpath"),
            EntryType::XHeader => None,
            _ => {
                *unpacked_bytes += MAX_HEADERS - allowance;
                return Ok(Some((header, records)));
            }
        };

        let size = u64::try_from(header::number(&header, SIZE)?)?;
        allowance = allowance
            .checked_sub(size.max(BLOCK as u64))
            .context("an entry has more than 1 MiB of headers")?;
        let mut body = Vec::new();
        stream.take(size).read_to_end(&mut body)?;
        skip(stream, size - body.len() as u64, size)?;

        match long_name_key {
            Some(key) => records.add_name(key, &body),
            None => records.set_pax(&body)?,
        }
    }
    Ok(None)
}

/// Reads one header, or returns `None` at the end of the archive. The end of the stream counts as
/// that too, since some builders write neither padding nor the two empty blocks.
fn next_header(stream: &mut impl Read) -> Result<Option<Header>> {
    let mut block = Vec::with_capacity(BLOCK);
    stream.take(BLOCK as u64).read_to_end(&mut block)?;
    if block.iter().all(|byte| *byte == 0) {
        return Ok(None);
    }

    let damage = |what| io::Error::new(io::ErrorKind::InvalidData, what);
    ensure!(block.len() == BLOCK, damage("it ends within a header"));
    let header = Header::from_byte_slice(&block).clone();
    ensure!(
        has_valid_checksum(&header),
        damage("a header has the wrong checksum")
    );
    Ok(Some(header))
}

fn has_valid_checksum(header: &Header) -> bool {
    let Ok(given) = header::number(header, CHECKSUM) else {
        return false;
    };
    let mut block = *header.as_bytes();
    block[CHECKSUM].fill(b' ');

    // Old programs summed the bytes as signed numbers.
    let unsigned: i64 = block.iter().map(|byte| i64::from(*byte)).sum();
    let signed: i64 = block.iter().map(|byte| i64::from(byte.cast_signed())).sum();
    given == unsigned || given == signed
}

/// Skips the last `unread` bytes of data that is `size` bytes long, and then its padding. The
/// padding may be missing.
fn skip(stream: &mut impl Read, unread: u64, size: u64) -> Result<()> {
    let padding = size.next_multiple_of(BLOCK as u64) - size;
    let skipped = io::copy(&mut stream.take(unread + padding), &mut io::sink())?;
    ensure!(
        skipped >= unread,
        io::Error::from(io::ErrorKind::UnexpectedEof)
    );
    Ok(())
}

/// Returns how many bytes of data follow the header. Only files have data, whatever size other
/// entries claim.
fn stored_size(header: &Header, records: &Records) -> Result<u64> {
    use EntryType::*;
    if matches!(
        header.entry_type(),
        Directory | Symlink | Link | Char | Block | Fifo
    ) {
        return Ok(0);
    }
    u64::try_from(number(header, SIZE, records, "size")?).context("its size is negative")
}

/// Returns the entry's content, or `None` if the entry stands for no file.
fn content<'a>(
    header: &Header,
    records: &Records,
    name: &[u8],
    gnu_map: Option<sparse::Map>,
    data: &'a mut io::Take<impl BufRead>,
) -> Result<Option<Content<'a>>> {
    let link = records
        .get("linkpath")
        .map(Into::into)
        .or(header.link_name_bytes())
        .unwrap_or_default();
    ensure!(
        link.len() <= MAX_PATH,
        "its target is longer than {MAX_PATH} bytes"
    );

    let content = match header.entry_type() {
        EntryType::Directory => Content::Directory,
        // GNU tar takes this for a directory too.
        EntryType::Regular if name.ends_with(b"/") => Content::Directory,
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            file_content(records, gnu_map, data)?
        }
        EntryType::Symlink => Content::Symlink(OsStr::from_bytes(&link).into()),
        EntryType::Link => Content::HardLink(clean(&link)),
        EntryType::Char => Content::Node(FileType::CharacterDevice, device_number(header)?),
        EntryType::Block => Content::Node(FileType::BlockDevice, device_number(header)?),
        EntryType::Fifo => Content::Node(FileType::Fifo, 0),
        other => match other.as_byte() {
            // GNU's type for a directory that comes with a list of its names.
            b'D' => Content::Directory,
            // PAX records for the whole archive, and GNU's label for the archive.
            b'g' | b'V' => return Ok(None),
            unknown => bail!("the entry type {:?} is not supported", char::from(unknown)),
        },
    };
    Ok(Some(content))
}

fn file_content<'a>(
    records: &Records,
    gnu_map: Option<sparse::Map>,
    data: &'a mut io::Take<impl BufRead>,
) -> Result<Content<'a>> {
    let map = if let Some(map) = gnu_map {
        map
    } else if let Some(map) = sparse::in_records(records, data)? {
        map
    } else {
        sparse::Map::dense(data.limit())
    };
    let sparse::Map { size, extents } = map.checked(data.limit())?;
    Ok(Content::File {
        data,
        size,
        extents,
    })
}

fn device_number(header: &Header) -> Result<Dev> {
    let part = |field| {
        u32::try_from(header::number(header, field)?).context("its device number is out of range")
    };
    Ok(makedev(part(DEVICE_MAJOR)?, part(DEVICE_MINOR)?))
}

fn attributes(header: &Header, records: &Records) -> Result<Attributes> {
    let extended = records
        .with_prefix("SCHILY.xattr.")
        .filter(|(name, _)| inode::belongs_to_file(name));
    Ok(Attributes {
        mode: u32::try_from(header::number(header, MODE)? & 0o7777)?,
        uid: owner(number(header, UID, records, "uid")?)?,
        gid: owner(number(header, GID, records, "gid")?)?,
        modified: modified(header, records),
        extended: extended
            .map(|(name, value)| (name.into(), value.into()))
            .collect(),
    })
}

/// Reads a number from the record `key` if there is one, and otherwise from the header's field.
fn number(header: &Header, field: Range<usize>, records: &Records, key: &str) -> Result<i64> {
    let Some(record) = records.get(key) else {
        return header::number(header, field);
    };
    String::from_utf8_lossy(record)
        .parse()
        .with_context(|| format!("read its {key} record"))
}

/// Converts a user or group ID as containerd does. containerd passes it to chown, which reads only
/// 32 bits, and which leaves the file to root if the ID is -1.
fn owner(id: i64) -> Result<u32> {
    let id = u32::try_from(id & 0xffff_ffff)?;
    Ok(if id == u32::MAX { 0 } else { id })
}

/// Returns the modification time. One that Go cannot set becomes the start of 1970, as in
/// containerd.
fn modified(header: &Header, records: &Records) -> Timespec {
    let time = match records.get("mtime").and_then(parse_time) {
        Some(time) => time,
        None => Timespec {
            tv_sec: header::number(header, MODIFIED).unwrap_or(0),
            tv_nsec: 0,
        },
    };
    if (0..=MAX_SECONDS).contains(&time.tv_sec) {
        time
    } else {
        Timespec::default()
    }
}

/// Reads a PAX time, which is in seconds with an optional fraction.
fn parse_time(text: &[u8]) -> Option<Timespec> {
    let text = str::from_utf8(text).ok()?;
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let nanos: u32 = format!("{fraction:0<9}").get(..9)?.parse().ok()?;
    Some(Timespec {
        tv_sec: seconds.parse().ok()?,
        tv_nsec: nanos.into(),
    })
}

fn clean(name: &[u8]) -> PathBuf {
    linux::paths::clean(Path::new(OsStr::from_bytes(name)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_are_counted_even_if_they_stand_for_no_file() {
        for kind in [EntryType::Regular, EntryType::XGlobalHeader] {
            let mut header = Header::new_ustar();
            header.set_path("empty").unwrap();
            header.set_entry_type(kind);
            header.set_size(0);
            header.set_cksum();
            let read =
                |count| read_at_most(3, header.as_bytes().repeat(count).as_slice(), |_| Ok(()));
            read(3).unwrap();
            assert_eq!(
                read(4).unwrap_err().to_string(),
                "the layer has more than 3 entries"
            );
        }
    }
}
