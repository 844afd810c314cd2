//! Reading files that people write.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;

/// Without the byte order mark that some editors add.
pub fn read(path: &Path) -> std::io::Result<String> {
    let text = std::fs::read_to_string(path)?;
    Ok(text.strip_prefix('\u{feff}').map(String::from).unwrap_or(text))
}

/// An error is one line, with the file and the line's number.
pub fn parse_toml<T: DeserializeOwned>(path: &Path, text: &str) -> Result<T> {
    toml::from_str(text).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        let number = before.matches('\n').count();
        let line = text.lines().nth(number).unwrap_or_default();
        // The key, and not the value, which may be a secret.
        let key = line.split_once('=').map(|(key, _)| format!(" {}:", key.trim())).unwrap_or_default();
        anyhow!("{}:{}:{key} {}", path.display(), number + 1, error.message())
    })
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let parse = || Ok::<_, anyhow::Error>(serde_json::from_str(&read(path)?)?);
    parse().with_context(|| format!("read {}", path.display()))
}

/// For a log, a table or a unit's description, where a control character could forge a line or reverse one.
pub fn printable(text: &str) -> String {
    text.chars()
        .flat_map(|it| {
            if it.is_control() || matches!(it, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
                it.escape_default().collect()
            } else {
                vec![it]
            }
        })
        .collect()
}

/// The first two numbers of a kernel's release.
pub fn version(release: &str) -> Vec<u32> {
    release.split(['.', '-']).take(2).map(|part| part.parse().unwrap_or(0)).collect()
}

/// A number such as `1.5`, times `scale`, rounded down.
pub fn scale_decimal(number: &str, scale: u128) -> Option<u64> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    (digits.checked_mul(scale)? / 10_u128.checked_pow(fraction.len().try_into().ok()?)?).try_into().ok()
}
