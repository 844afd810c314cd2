//! Parses JSON. serde_json checks the syntax, and finds where each value ends.
//!
//! serde_json does not build the values, because it rejects some that Go accepts: a lone surrogate,
//! or a huge number or a deep list under an unknown key.

use std::cell::Cell;

use anyhow::Result;
use serde::de::IgnoredAny;

use super::node::Node;

const WHITESPACE: [char; 4] = [' ', '\t', '\r', '\n'];

/// Checks that `text` is exactly one value, and returns it as a `Node::Json`.
pub fn parse(text: &str) -> Result<Node<'_>> {
    serde_json::from_str::<IgnoredAny>(text)?;
    Ok(Node::Json(text.trim_matches(WHITESPACE)))
}

/// Returns the first value in `text`, or null if `text` is blank.
pub fn parse_first(text: &str) -> Result<Node<'_>> {
    match split_first(text)? {
        Some((value, _)) => Ok(Node::Json(value)),
        None => Ok(Node::Null),
    }
}

/// Returns the first value in `text` and the rest, or `None` if `text` is blank.
fn split_first(text: &str) -> serde_json::Result<Option<(&str, &str)>> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    match values.next() {
        Some(Ok(IgnoredAny)) => {}
        Some(Err(error)) => return Err(error),
        None => return Ok(None),
    }

    let (value, rest) = text.split_at(values.byte_offset());
    Ok(Some((value.trim_start_matches(WHITESPACE), rest)))
}

/// Parses the outermost level of a valid value, and subtracts its number of parts from
/// `parts_left`. Returns `None` if it has more parts than that.
pub fn open<'a>(text: &'a str, parts_left: &Cell<usize>) -> Option<Node<'a>> {
    let node = match text.as_bytes().first() {
        Some(b'n') | None => Node::Null,
        Some(b't') => Node::Bool(true),
        Some(b'f') => Node::Bool(false),
        Some(b'"') => Node::String(unquote(text)),
        Some(b'[') => {
            let items = split_parts(text, parts_left)?;
            Node::List(items.into_iter().map(Node::Json).collect())
        }
        Some(b'{') => {
            let parts = split_parts(text, parts_left)?;
            let entries = parts
                .chunks_exact(2)
                .map(|pair| (unquote(pair[0]), Node::Json(pair[1])));
            Node::Map(entries.collect())
        }
        Some(_) => Node::Number(text.to_owned()),
    };
    Some(node)
}

/// Returns the items of a list, or the keys and values of an object alternately.
fn split_parts<'a>(text: &'a str, parts_left: &Cell<usize>) -> Option<Vec<&'a str>> {
    let mut parts = Vec::new();
    let mut rest = without_ends(text);
    while let Ok(Some((part, after))) = split_first(rest) {
        parts_left.set(parts_left.get().checked_sub(1)?);
        parts.push(part);
        rest = after
            .trim_start_matches(WHITESPACE)
            .trim_start_matches([',', ':']);
    }
    Some(parts)
}

/// Returns `text` without its enclosing brackets, braces or quotes.
fn without_ends(text: &str) -> &str {
    &text[1..text.len() - 1]
}

/// Returns the string that a JSON literal stands for. It is gathered in UTF-16, because an escape
/// gives one unit of that. A lone surrogate then becomes U+FFFD.
fn unquote(quoted: &str) -> String {
    let mut units = Vec::new();
    let mut rest = without_ends(quoted);
    while let Some((before, escape)) = rest.split_once('\\') {
        units.extend(before.encode_utf16());
        let (unit, length) = match escape.as_bytes()[0] {
            b'b' => (0x08, 1),
            b't' => (0x09, 1),
            b'n' => (0x0a, 1),
            b'f' => (0x0c, 1),
            b'r' => (0x0d, 1),
            b'u' => (u16::from_str_radix(&escape[1..5], 16).unwrap_or(0xfffd), 5),
            itself => (itself.into(), 1),
        };
        units.push(unit);
        rest = &escape[length..];
    }
    String::from_utf16_lossy(&units) + rest
}
