//! Reads where a sparse file has its data, in each of GNU tar's four formats.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use tar::{GnuExtSparseHeader, GnuSparseHeader, Header};

use super::header::BLOCK;
use super::records::{Records, decimal};

const MAX_EXTENTS: usize = 100_000;

/// A run of data in a file, as an offset and a length.
pub type Extent = (u64, u64);

/// Where a file has its data.
pub struct Map {
    /// The size of the file, including its holes.
    pub size: u64,
    pub extents: Vec<Extent>,
}

impl Map {
    /// Returns the map of a file that has no holes.
    pub fn dense(size: u64) -> Self {
        Self {
            size,
            extents: vec![(0, size)],
        }
    }

    /// Checks that the extents are in order and within the file, and that they add up to `stored`,
    /// which is how much data the archive has for the file.
    pub fn checked(self, stored: u64) -> Result<Self> {
        ensure!(self.fits(stored), "its map of holes does not fit it");
        Ok(self)
    }

    fn fits(&self, stored: u64) -> bool {
        let mut previous_end = 0;
        let mut total = 0;
        for &(offset, length) in &self.extents {
            match offset.checked_add(length) {
                Some(end) if offset >= previous_end => previous_end = end,
                _ => return false,
            }
            total += length;
        }
        previous_end <= self.size && total == stored
    }
}

/// Reads a map in GNU's own format. It starts in the header, and may continue in blocks between the
/// header and the data.
pub fn in_headers(header: &Header, stream: &mut impl Read) -> Result<Option<Map>> {
    if !header.entry_type().is_gnu_sparse() {
        return Ok(None);
    }
    let header = header
        .as_gnu()
        .context("it is sparse, but not in GNU's format")?;

    let mut extents = decode_slots(&header.sparse)?;
    let mut has_more = header.is_extended();
    while has_more {
        let mut block = GnuExtSparseHeader::new();
        stream.read_exact(block.as_mut_bytes())?;
        extents.extend(decode_slots(block.sparse())?);
        check_extent_count(extents.len())?;
        has_more = block.is_extended();
    }
    Ok(Some(Map {
        size: header.real_size()?,
        extents,
    }))
}

fn decode_slots(slots: &[GnuSparseHeader]) -> Result<Vec<Extent>> {
    slots
        .iter()
        .filter(|slot| !slot.is_empty())
        .map(|slot| Ok((slot.offset()?, slot.length()?)))
        .collect()
}

/// Reads a map in one of the three PAX formats. Returns `None` if the file is not sparse.
pub fn in_records(records: &Records, data: &mut impl Read) -> Result<Option<Map>> {
    let Some(size) = records
        .get("GNU.sparse.realsize")
        .or(records.get("GNU.sparse.size"))
    else {
        return Ok(None);
    };

    let numbers: Vec<u64> = if records.get("GNU.sparse.major") == Some(b"1") {
        // Version 1.0 has the numbers at the front of the data.
        in_data(data)?
    } else if let Some(list) = records.get("GNU.sparse.map") {
        // Version 0.1 has them all in one record.
        list.split(|byte| *byte == b',')
            .map(decimal)
            .collect::<Result<_>>()?
    } else {
        // Version 0.0 has a record for each.
        records
            .with_prefix("GNU.sparse.")
            .filter(|(key, _)| matches!(*key, b"offset" | b"numbytes"))
            .map(|(_, value)| decimal(value))
            .collect::<Result<_>>()?
    };

    let (pairs, _) = numbers.as_chunks();
    Ok(Some(Map {
        size: decimal(size)?,
        extents: pairs
            .iter()
            .map(|&[offset, length]| (offset, length))
            .collect(),
    }))
}

/// Reads the numbers at the front of a file's data. The first line has the count of extents, each
/// further line has one number, and the whole is padded to full blocks.
fn in_data(data: &mut impl Read) -> Result<Vec<u64>> {
    let mut numbers = Vec::new();
    let mut digits = Vec::new();
    let mut block = [0; BLOCK];
    loop {
        data.read_exact(&mut block)?;
        for byte in block {
            if byte != b'\n' {
                digits.push(byte);
                ensure!(digits.len() <= 20, "its map of holes is malformed");
                continue;
            }
            numbers.push(decimal(&std::mem::take(&mut digits))?);

            let extent_count = usize::try_from(numbers[0])?;
            check_extent_count(extent_count)?;
            if numbers.len() == 1 + 2 * extent_count {
                return Ok(numbers.split_off(1));
            }
        }
    }
}

fn check_extent_count(count: usize) -> Result<()> {
    ensure!(count <= MAX_EXTENTS, "it has more than {MAX_EXTENTS} holes");
    Ok(())
}
