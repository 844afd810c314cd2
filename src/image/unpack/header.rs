//! The fields of one tar header, as Go's `archive/tar` reads them.

use std::ops::Range;

use anyhow::{Context, Result};
use tar::Header;

/// A tar archive is made of blocks of this size, and a header fills one.
pub const BLOCK: usize = 512;

// Where each numeric field lies in a header.
pub const MODE: Range<usize> = 100..108;
pub const UID: Range<usize> = 108..116;
pub const GID: Range<usize> = 116..124;
pub const SIZE: Range<usize> = 124..136;
pub const MODIFIED: Range<usize> = 136..148;
pub const CHECKSUM: Range<usize> = 148..156;
pub const DEVICE_MAJOR: Range<usize> = 329..337;
pub const DEVICE_MINOR: Range<usize> = 337..345;

const NAME: Range<usize> = 0..100;
const MAGIC: Range<usize> = 257..265;
const PREFIX: Range<usize> = 345..500;
const STAR_PREFIX: Range<usize> = 345..476;
const STAR_TRAILER: Range<usize> = 508..512;
/// GNU's format has two times where the other formats have the prefix.
const GNU_TIMES: [Range<usize>; 2] = [345..357, 357..369];

/// Reads a numeric field. If its first bit is 1, the rest is a signed binary number. Otherwise it
/// is in octal, with any spaces and NULs around it.
pub fn number(header: &Header, field: Range<usize>) -> Result<i64> {
    let bytes = &header.as_bytes()[field];
    let parsed = if bytes[0] & 0x80 == 0 {
        octal(bytes)
    } else {
        binary(bytes)
    };
    parsed.context("a number in its header is malformed")
}

fn octal(bytes: &[u8]) -> Option<i64> {
    let digits = str::from_utf8(bytes).ok()?.trim_matches([' ', '\0']);
    let digits = digits.split('\0').next()?;
    if digits.is_empty() {
        Some(0)
    } else {
        u64::from_str_radix(digits, 8).ok()?.try_into().ok()
    }
}

fn binary(bytes: &[u8]) -> Option<i64> {
    // The second bit is the sign.
    let mut number = i128::from((bytes[0] << 1).cast_signed() >> 1);
    for byte in &bytes[1..] {
        number = number << 8 | i128::from(*byte);
    }
    number.try_into().ok()
}

/// Returns the entry's name, joined to the prefix that some formats have.
pub fn path(header: &Header) -> Vec<u8> {
    let name = text(header, NAME);
    let prefix = prefix(header);
    if prefix.is_empty() {
        name.into()
    } else {
        [prefix, b"/", name].concat()
    }
}

fn prefix(header: &Header) -> &[u8] {
    let bytes = header.as_bytes();
    let magic = &bytes[MAGIC];
    if magic.starts_with(b"ustar\0") {
        let is_star = &bytes[STAR_TRAILER] == b"tar\0";
        return text(header, if is_star { STAR_PREFIX } else { PREFIX });
    }

    // Before version 1.8, Go wrote a prefix into GNU's format too, in place of the times.
    if magic == b"ustar  \0" && has_malformed_gnu_time(header) && text(header, PREFIX).is_ascii() {
        return text(header, PREFIX);
    }
    &[]
}

fn has_malformed_gnu_time(header: &Header) -> bool {
    GNU_TIMES
        .into_iter()
        .any(|field| header.as_bytes()[field.start] != 0 && number(header, field).is_err())
}

/// Returns a field's bytes up to its first NUL.
fn text(header: &Header, field: Range<usize>) -> &[u8] {
    let bytes = &header.as_bytes()[field];
    bytes.split(|byte| *byte == 0).next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_read_in_every_spelling() {
        let uid = |field: &[u8; 8]| {
            let mut header = Header::new_gnu();
            header.as_old_mut().uid = *field;
            number(&header, UID).ok()
        };
        assert_eq!(
            [b"0000017\0", b"\0\0  17 \0", b"        "].map(uid),
            [Some(15), Some(15), Some(0)]
        );
        assert_eq!(
            [b"\x80\0\0\0\0\0\x01\0", b"\xff\xff\xff\xff\xff\xff\xff\xfe"].map(uid),
            [Some(256), Some(-2)]
        );
        assert_eq!([b"-000017\0", b"0000018\0"].map(uid), [None, None]);
    }

    #[test]
    fn a_prefix_is_told_from_gnus_times() {
        let path_with = |mut header: Header, prefix: &[u8]| {
            header.as_mut_bytes()[0] = b'f';
            header.as_mut_bytes()[PREFIX][..prefix.len()].copy_from_slice(prefix);
            path(&header)
        };
        assert_eq!(path_with(Header::new_ustar(), b"17"), b"17/f");
        assert_eq!(path_with(Header::new_gnu(), b"17"), b"f");
        assert_eq!(path_with(Header::new_gnu(), b"usr/lib"), b"usr/lib/f");
        assert_eq!(path_with(Header::new_old(), b"usr/lib"), b"f");
    }
}
