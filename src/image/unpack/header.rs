//! The fields of one tar header, as Go's `archive/tar` reads them.

use std::ops::Range;

use anyhow::{Context, Result};
use tar::Header;

/// A tar archive is made of blocks of this size, and a header fills one.
pub const BLOCK: usize = 512;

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
/// GNU's format has these two where the others have the prefix.
const GNU_TIMES: [Range<usize>; 2] = [345..357, 357..369];

/// A field is in octal, with any spaces and NULs around it, or is a signed binary number after a first bit of 1.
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

/// The entry's name, after the prefix that some formats have.
pub fn path(header: &Header) -> Vec<u8> {
    let bytes = header.as_bytes();
    let text = |field: Range<usize>| {
        bytes[field]
            .split(|byte| *byte == 0)
            .next()
            .unwrap_or_default()
    };
    let is_no_time =
        |field: &Range<usize>| bytes[field.start] != 0 && number(header, field.clone()).is_err();
    let prefix = match &bytes[MAGIC] {
        [b'u', b's', b't', b'a', b'r', 0, ..] if &bytes[STAR_TRAILER] == b"tar\0" => {
            text(STAR_PREFIX)
        }
        [b'u', b's', b't', b'a', b'r', 0, ..] => text(PREFIX),
        // Before version 1.8, Go wrote a prefix into GNU's format too.
        b"ustar  \0" if GNU_TIMES.iter().any(is_no_time) && text(PREFIX).is_ascii() => text(PREFIX),
        _ => &[],
    };
    if prefix.is_empty() {
        text(NAME).into()
    } else {
        [prefix, b"/", text(NAME)].concat()
    }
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
