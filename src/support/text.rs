//! Text from outside: reading it from files, and showing it safely.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;

/// Without the byte order mark that some editors add.
pub fn read(path: &Path) -> std::io::Result<String> {
    let text = std::fs::read_to_string(path)?;
    Ok(text
        .strip_prefix('\u{feff}')
        .map(String::from)
        .unwrap_or(text))
}

/// An error is one line, with the file and the line's number.
pub fn parse_toml<T: DeserializeOwned>(path: &Path, text: &str) -> Result<T> {
    toml::from_str(text).map_err(|error| {
        let before = error
            .span()
            .and_then(|span| text.get(..span.start))
            .unwrap_or_default();
        let number = before.matches('\n').count();
        let line = text.lines().nth(number).unwrap_or_default();
        // The key, and not the value, which may be a secret.
        let key = line
            .split_once('=')
            .map(|(key, _)| format!(" {}:", key.trim()))
            .unwrap_or_default();
        anyhow!(
            "{}:{}:{key} {}",
            path.display(),
            number + 1,
            error.message()
        )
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
