//! Where a sparse file has its data, in each of the four ways that GNU tar has of saying so.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use tar::{GnuExtSparseHeader, GnuSparseHeader, Header};

use super::header::BLOCK;
use super::records::{Records, decimal};

const MAX_EXTENTS: usize = 100_000;

/// An offset and a length.
pub type Extent = (u64, u64);

pub struct Map {
    pub size: u64,
    pub extents: Vec<Extent>,
}

impl Map {
    pub fn dense(size: u64) -> Self {
        Self {
            size,
            extents: vec![(0, size)],
        }
    }

    /// `stored` is how much data the archive has for it.
    pub fn checked(self, stored: u64) -> Result<Self> {
        let end = self.extents.iter().try_fold(0, |end, &(offset, length)| {
            offset.checked_add(length).filter(|_| offset >= end)
        });
        let total = || self.extents.iter().map(|(_, length)| length).sum::<u64>();
        ensure!(
            end.is_some_and(|end| end <= self.size) && total() == stored,
            "its map of holes does not fit it"
        );
        Ok(self)
    }
}

/// GNU's own format: in the header, and in blocks between that and the data.
pub fn in_headers(header: &Header, stream: &mut impl Read) -> Result<Option<Map>> {
    if !header.entry_type().is_gnu_sparse() {
        return Ok(None);
    }
    let header = header
        .as_gnu()
        .context("it is sparse, but not in GNU's format")?;
    let decode = |slots: &[GnuSparseHeader]| -> Result<Vec<Extent>> {
        slots
            .iter()
            .filter(|slot| !slot.is_empty())
            .map(|slot| Ok((slot.offset()?, slot.length()?)))
            .collect()
    };
    let (mut extents, mut goes_on) = (decode(&header.sparse)?, header.is_extended());
    while goes_on {
        let mut block = GnuExtSparseHeader::new();
        stream.read_exact(block.as_mut_bytes())?;
        extents.extend(decode(block.sparse())?);
        expect_few(extents.len())?;
        goes_on = block.is_extended();
    }
    Ok(Some(Map {
        size: header.real_size()?,
        extents,
    }))
}

/// PAX: as a record for each number in version 0.0, as one record in 0.1, and at the front of the data in 1.0.
pub fn in_records(records: &Records, data: &mut impl Read) -> Result<Option<Map>> {
    let Some(size) = records
        .get("GNU.sparse.realsize")
        .or(records.get("GNU.sparse.size"))
    else {
        return Ok(None);
    };
    let numbers: Vec<u64> = match (
        records.get("GNU.sparse.major"),
        records.get("GNU.sparse.map"),
    ) {
        (Some(b"1"), _) => in_data(data)?,
        (_, Some(list)) => list
            .split(|byte| *byte == b',')
            .map(decimal)
            .collect::<Result<_>>()?,
        _ => {
            let parts = records
                .with_prefix("GNU.sparse.")
                .filter(|(key, _)| matches!(*key, b"offset" | b"numbytes"));
            parts
                .map(|(_, value)| decimal(value))
                .collect::<Result<_>>()?
        }
    };
    Ok(Some(Map {
        size: decimal(size)?,
        extents: numbers
            .as_chunks()
            .0
            .iter()
            .map(|&pair| pair.into())
            .collect(),
    }))
}

/// A line for the count and one for each number, padded to whole blocks.
fn in_data(data: &mut impl Read) -> Result<Vec<u64>> {
    let (mut numbers, mut digits, mut block) = (Vec::new(), Vec::new(), [0; BLOCK]);
    loop {
        data.read_exact(&mut block)?;
        for byte in block {
            if byte != b'\n' {
                digits.push(byte);
                ensure!(digits.len() <= 20, "its map of holes is malformed");
                continue;
            }
            numbers.push(decimal(&std::mem::take(&mut digits))?);
            if numbers.len() == 1 + 2 * expect_few(numbers[0].try_into()?)? {
                return Ok(numbers.split_off(1));
            }
        }
    }
}

fn expect_few(count: usize) -> Result<usize> {
    ensure!(count <= MAX_EXTENTS, "it has more than {MAX_EXTENTS} holes");
    Ok(count)
}
