//! JSON's syntax. serde_json checks it, and finds where each value ends.
//!
//! serde_json does not build the values, because it refuses some that Go takes: a lone surrogate, or a huge number or
//! a deep list under an unknown key.

use std::cell::Cell;

use anyhow::Result;
use serde::de::IgnoredAny;

use super::node::Node;

const WHITESPACE: [char; 4] = [' ', '\t', '\r', '\n'];

/// `text` must be exactly one value.
pub fn parse(text: &str) -> Result<Node<'_>> {
    serde_json::from_str::<IgnoredAny>(text)?;
    Ok(Node::Json(text.trim_matches(WHITESPACE)))
}

/// The first value of `text`, or null if it is blank.
pub fn parse_first(text: &str) -> Result<Node<'_>> {
    match split_first(text)? {
        Some((value, _)) => Ok(Node::Json(value)),
        None => Ok(Node::Null),
    }
}

/// The first value of `text`, and the rest.
fn split_first(text: &str) -> serde_json::Result<Option<(&str, &str)>> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    if values.next().transpose()?.is_none() {
        return Ok(None);
    }
    let (value, rest) = text.split_at(values.byte_offset());
    Ok(Some((value.trim_start_matches(WHITESPACE), rest)))
}

/// Takes the outermost level of a valid value apart. `None` if it has more than `allowance` parts, which is reduced by
/// their number.
pub fn open<'a>(text: &'a str, allowance: &Cell<usize>) -> Option<Node<'a>> {
    Some(match text.as_bytes().first() {
        Some(b'n') | None => Node::Null,
        Some(b't') => Node::Bool(true),
        Some(b'f') => Node::Bool(false),
        Some(b'"') => Node::String(unquote(text)),
        Some(b'[') => Node::List(
            parts(text, allowance)?
                .into_iter()
                .map(Node::Json)
                .collect(),
        ),
        Some(b'{') => {
            let parts = parts(text, allowance)?;
            Node::Map(
                parts
                    .chunks_exact(2)
                    .map(|pair| (unquote(pair[0]), Node::Json(pair[1])))
                    .collect(),
            )
        }
        Some(_) => Node::Number(text.to_owned()),
    })
}

/// The items of a list, or the keys and values of an object in turn.
fn parts<'a>(text: &'a str, allowance: &Cell<usize>) -> Option<Vec<&'a str>> {
    let mut parts = Vec::new();
    let mut rest = without_ends(text);
    while let Ok(Some((part, after))) = split_first(rest) {
        allowance.set(allowance.get().checked_sub(1)?);
        parts.push(part);
        rest = after
            .trim_start_matches(WHITESPACE)
            .trim_start_matches([',', ':']);
    }
    Some(parts)
}

/// Without the brackets, braces or quotes.
fn without_ends(text: &str) -> &str {
    &text[1..text.len() - 1]
}

/// An escape gives a unit of UTF-16, so the string is gathered in UTF-16. A lone surrogate then becomes U+FFFD.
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
