//! Reading a tar stream into entries, as Go's reader does, which is what builders write for. Nothing here touches the
//! disk. The `tar` crate's own reader cuts a PAX record short at a newline in the value.

use std::ffi::OsStr;
use std::io::{self, Read};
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

/// For the long names and PAX records of one entry.
const MAX_HEADERS: u64 = 1 << 20;
const MAX_PATH: usize = 4095;
const MAX_ENTRIES: u64 = 10_000_000;
/// Of all of a layer's files and extended headers, leaving out holes.
const MAX_UNPACKED: u64 = 256 << 30;
/// Go counts nanoseconds in 64 bits, which last until the year 2262.
const MAX_SECONDS: i64 = i64::MAX / 1_000_000_000;

pub struct Entry<'a> {
    /// Relative, with no `.` or `..`. Empty for the root.
    pub path: PathBuf,
    pub attributes: Attributes,
    pub content: Content<'a>,
}

pub enum Content<'a> {
    Directory,
    /// `data` has the extents, one after another. The rest of the file is holes.
    File {
        data: &'a mut dyn Read,
        size: u64,
        extents: Vec<Extent>,
    },
    Symlink(PathBuf),
    HardLink(PathBuf),
    Node(FileType, Dev),
}

pub fn read(stream: impl Read, add: impl FnMut(Entry<'_>) -> Result<()>) -> Result<()> {
    read_at_most(MAX_ENTRIES, stream, add)
}

fn read_at_most(
    entries: u64,
    mut stream: impl Read,
    mut add: impl FnMut(Entry<'_>) -> Result<()>,
) -> Result<()> {
    let mut unpacked = 0_u64;
    for _ in 0..=entries {
        let Some((mut header, records)) =
            next_headers(&mut stream, &mut unpacked).context("read the archive")?
        else {
            return Ok(());
        };
        let name = records
            .get("GNU.sparse.name")
            .or(records.get("path"))
            .map_or_else(|| header::path(&header), Vec::from);
        ensure!(
            name.len() <= MAX_PATH,
            "an entry's path is longer than {MAX_PATH} bytes"
        );
        // How the oldest format marks a directory.
        if header.as_old().linkflag == [0] && name.ends_with(b"/") {
            header.set_entry_type(EntryType::Directory);
        }
        let mut unpack = || {
            let stored = stored_size(&header, &records)?;
            unpacked = unpacked.saturating_add(stored);
            ensure!(
                unpacked <= MAX_UNPACKED,
                "the layer is larger than {} GiB",
                MAX_UNPACKED >> 30
            );
            let old_map = sparse::in_headers(&header, &mut stream)?;
            let mut data = stream.by_ref().take(stored);
            if let Some(content) = content(&header, &records, &name, old_map, &mut data)? {
                add(Entry {
                    path: clean(&name),
                    attributes: attributes(&header, &records)?,
                    content,
                })?;
            }
            let rest = data.limit();
            skip(&mut stream, rest, stored)
        };
        unpack().with_context(|| format!("unpack /{}", clean(&name).display()))?;
    }
    bail!("the layer has more than {entries} entries")
}

/// The next entry's own header, and what those before it say about it.
fn next_headers(stream: &mut impl Read, unpacked: &mut u64) -> Result<Option<(Header, Records)>> {
    let (mut records, mut allowance) = (Records::default(), MAX_HEADERS);
    while let Some(header) = next_header(stream)? {
        let key = match header.entry_type() {
            EntryType::GNULongName => "path",
            EntryType::GNULongLink => "linkpath",
            EntryType::XHeader => "",
            _ => {
                *unpacked += MAX_HEADERS - allowance;
                return Ok(Some((header, records)));
            }
        };
        let (size, mut body) = (u64::try_from(header::number(&header, SIZE)?)?, Vec::new());
        allowance = allowance
            .checked_sub(size.max(BLOCK as u64))
            .context("an entry has more than 1 MiB of headers")?;
        stream.take(size).read_to_end(&mut body)?;
        skip(stream, size - body.len() as u64, size)?;
        if key.is_empty() {
            records.set_pax(&body)?
        } else {
            records.add_name(key, &body)
        }
    }
    Ok(None)
}

/// Some builders end an archive with neither padding nor its two empty blocks.
fn next_header(stream: &mut impl Read) -> Result<Option<Header>> {
    let mut block = Vec::with_capacity(BLOCK);
    stream.take(BLOCK as u64).read_to_end(&mut block)?;
    if block.iter().all(|byte| *byte == 0) {
        return Ok(None);
    }
    let damage = |what| io::Error::new(io::ErrorKind::InvalidData, what);
    ensure!(block.len() == BLOCK, damage("it ends within a header"));
    let header = Header::from_byte_slice(&block).clone();
    block[CHECKSUM].fill(b' ');
    // Old programs took the bytes as signed.
    let sum = |value: fn(u8) -> i64| block.iter().copied().map(value).sum::<i64>();
    let sums = [sum(i64::from), sum(|byte| byte.cast_signed().into())];
    let given = header::number(&header, CHECKSUM);
    ensure!(
        given.is_ok_and(|given| sums.contains(&given)),
        damage("a header has the wrong checksum")
    );
    Ok(Some(header))
}

/// Past the `rest` of some data of `size` bytes, and its padding.
fn skip(stream: &mut impl Read, rest: u64, size: u64) -> Result<()> {
    let wanted = rest + (size.next_multiple_of(BLOCK as u64) - size);
    let skipped = io::copy(&mut stream.take(wanted), &mut io::sink())?;
    ensure!(
        skipped >= rest,
        io::Error::from(io::ErrorKind::UnexpectedEof)
    );
    Ok(())
}

/// Only files have data, whatever size the others claim.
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

/// `None` for an entry that stands for no file.
fn content<'a>(
    header: &Header,
    records: &Records,
    name: &[u8],
    old_map: Option<sparse::Map>,
    data: &'a mut io::Take<impl Read>,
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
    let device = |kind| -> Result<_> {
        let part = |field| {
            u32::try_from(header::number(header, field)?)
                .context("its device number is out of range")
        };
        Ok(Content::Node(
            kind,
            makedev(part(DEVICE_MAJOR)?, part(DEVICE_MINOR)?),
        ))
    };
    Ok(Some(match header.entry_type() {
        EntryType::Directory => Content::Directory,
        // GNU tar takes this for a directory too.
        EntryType::Regular if name.ends_with(b"/") => Content::Directory,
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            let map =
                old_map.map_or_else(|| sparse::in_records(records, data), |map| Ok(Some(map)))?;
            let sparse::Map { size, extents } = map
                .unwrap_or_else(|| sparse::Map::dense(data.limit()))
                .checked(data.limit())?;
            Content::File {
                data,
                size,
                extents,
            }
        }
        EntryType::Symlink => Content::Symlink(OsStr::from_bytes(&link).into()),
        EntryType::Link => Content::HardLink(clean(&link)),
        EntryType::Char => device(FileType::CharacterDevice)?,
        EntryType::Block => device(FileType::BlockDevice)?,
        EntryType::Fifo => Content::Node(FileType::Fifo, 0),
        other => match other.as_byte() {
            // GNU's directory with a list of its names, the archive's own records, and GNU's label for it.
            b'D' => Content::Directory,
            b'g' | b'V' => return Ok(None),
            unknown => bail!("the entry type {:?} is not supported", char::from(unknown)),
        },
    }))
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

/// A record takes the place of the header's field.
fn number(header: &Header, field: Range<usize>, records: &Records, key: &str) -> Result<i64> {
    let Some(record) = records.get(key) else {
        return header::number(header, field);
    };
    String::from_utf8_lossy(record)
        .parse()
        .with_context(|| format!("read its {key} record"))
}

/// containerd passes the ID to chown, which reads 32 bits of it, and leaves the file to root for -1.
fn owner(id: i64) -> Result<u32> {
    let id = u32::try_from(id & 0xffff_ffff)?;
    Ok(if id == u32::MAX { 0 } else { id })
}

/// A time that Go cannot set becomes the start of 1970, as in containerd.
fn modified(header: &Header, records: &Records) -> Timespec {
    let in_header = || Timespec {
        tv_sec: header::number(header, MODIFIED).unwrap_or(0),
        tv_nsec: 0,
    };
    let time = records
        .get("mtime")
        .and_then(parse_time)
        .unwrap_or_else(in_header);
    if (0..=MAX_SECONDS).contains(&time.tv_sec) {
        time
    } else {
        Timespec::default()
    }
}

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
