//! IDs: the 64 hex digits that name pods, apps and content.

use std::collections::BTreeMap;
use std::ops::Bound;

use anyhow::{Context, Result};
use protocol::bail_with_code;
use rustix::rand::{GetRandomFlags, getrandom};

/// Returns a new ID from the kernel's random number generator.
pub fn random() -> Result<String> {
    let mut bytes = [0; 32];
    // The kernel never cuts a request this small short.
    getrandom(&mut bytes, GetRandomFlags::empty()).context("get random bytes")?;
    Ok(hex::encode(bytes))
}

/// Returns the first twelve digits of an ID, by which people and systemd know a pod.
pub fn short(id: &str) -> &str {
    id.get(..12).unwrap_or(id)
}

/// Returns whether `text` has only lower-case hex digits. An empty string passes.
pub fn is_hex(text: &str) -> bool {
    text.bytes()
        .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Returns whether `text` is a whole ID, and not just a prefix of one.
pub fn is_valid(text: &str) -> bool {
    text.len() == 64 && is_hex(text)
}

/// Returns the entry whose key begins with `prefix`, and fails if there are several. An empty
/// prefix matches nothing.
pub fn find<'a, T>(entries: &'a BTreeMap<String, T>, prefix: &str) -> Result<Option<&'a T>> {
    if prefix.is_empty() {
        return Ok(None);
    }

    let mut matches = entries
        .range::<str, _>((Bound::Included(prefix), Bound::Unbounded))
        .take_while(|(id, _)| id.starts_with(prefix));
    let Some((first, entry)) = matches.next() else {
        return Ok(None);
    };
    if let Some((second, _)) = matches.next() {
        bail_with_code!(
            InvalidArgument,
            "the ID {prefix} could be {first} or {second}"
        );
    }
    Ok(Some(entry))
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
