//! The 64 hex digits that name pods, apps and content.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::ops::Bound;

use anyhow::{Context, Result};
use protocol::bail_with_code;
use rustix::rand::{GetRandomFlags, getrandom};

pub fn random() -> Result<String> {
    let mut bytes = [0; 32];
    // The kernel never cuts a request this small short.
    getrandom(&mut bytes, GetRandomFlags::empty()).context("get random bytes")?;
    Ok(hex(&bytes))
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold(String::new(), |mut text, byte| {
        let _ = write!(text, "{byte:02x}");
        text
    })
}

pub fn is_hex(text: &str) -> bool {
    text.bytes()
        .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

pub fn is_valid(text: &str) -> bool {
    text.len() == 64 && is_hex(text)
}

/// The one entry whose key begins with `prefix`.
pub fn find<'a, T>(entries: &'a BTreeMap<String, T>, prefix: &str) -> Result<Option<&'a T>> {
    let onwards = entries.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
    let mut matches = onwards.take_while(|(id, _)| !prefix.is_empty() && id.starts_with(prefix));
    match (matches.next(), matches.next()) {
        (Some((first, _)), Some((second, _))) => {
            bail_with_code!(
                InvalidArgument,
                "the ID {prefix} could be {first} or {second}"
            )
        }
        (found, _) => Ok(found.map(|(_, entry)| entry)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_must_be_unique_and_not_empty() {
        let entries = BTreeMap::from([
            ("ab1".to_owned(), 1),
            ("ab2".to_owned(), 2),
            ("c".to_owned(), 3),
        ]);
        assert_eq!(find(&entries, "ab2").unwrap(), Some(&2));
        assert_eq!(find(&entries, "b").unwrap(), None);
        assert_eq!(find(&entries, "").unwrap(), None);
        assert_eq!(
            find(&entries, "a").unwrap_err().to_string(),
            "the ID a could be ab1 or ab2"
        );
    }
}
