//! Reads the mounts of this process's namespace from `/proc/self/mountinfo`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use anyhow::{Context, Result};

/// One line of the mount table.
#[derive(Debug, PartialEq)]
pub struct Entry {
    /// The kernel's ID for the mount.
    pub id: u64,
    /// The filesystem's device number, such as `8:1`.
    pub device: String,
    /// The path in the filesystem of what is mounted.
    pub root: PathBuf,
    /// Where it is mounted, as seen from this process's root.
    pub point: PathBuf,
    /// The filesystem's type, such as `ext4`.
    pub filesystem: String,
    /// The propagation tags, such as `shared:1` and `master:2`.
    pub propagation: Vec<String>,
}

/// Returns this process's mounts, in the kernel's order.
pub fn read() -> Result<Vec<Entry>> {
    let table = std::fs::read("/proc/self/mountinfo").context("read the mount table")?;
    Ok(parse_all(&table))
}

/// Parses the text of a `mountinfo` file, and skips lines that are malformed.
pub fn parse_all(table: &[u8]) -> Vec<Entry> {
    table
        .split(|byte| *byte == b'\n')
        .filter_map(parse)
        .collect()
}

fn parse(line: &[u8]) -> Option<Entry> {
    let text = |field: &[u8]| String::from_utf8_lossy(field).into_owned();
    let mut fields = line.split(|byte| *byte == b' ');
    let id = text(fields.next()?).parse().ok()?;
    let device = text(fields.nth(1)?);
    let root = unescape(fields.next()?);
    let point = unescape(fields.next()?);
    let propagation = fields
        .by_ref()
        .skip(1)
        .take_while(|field| *field != b"-")
        .map(text)
        .collect();
    Some(Entry {
        id,
        device,
        root,
        point,
        propagation,
        filesystem: text(fields.next()?),
    })
}

/// Decodes a path. The kernel writes white space and backslashes as a backslash and three octal
/// digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|byte| *byte == b'\\');
    let mut bytes = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        bytes.push(digits.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        bytes.extend_from_slice(rest);
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_point_is_read_as_it_is_named() {
        let entry =
            parse(br"36 35 98:0 / /my\040disk/a\134b rw shared:1 master:2 - ext4 /dev/vda rw")
                .unwrap();
        let propagation = vec!["shared:1".into(), "master:2".into()];
        assert_eq!(
            entry,
            Entry {
                id: 36,
                device: "98:0".into(),
                root: "/".into(),
                point: r"/my disk/a\b".into(),
                filesystem: "ext4".into(),
                propagation
            }
        );
        assert!(
            parse(b"7 1 0:5 / /proc rw - proc proc rw")
                .unwrap()
                .propagation
                .is_empty()
        );
        assert_eq!(parse(b""), None);
    }
}
