//! Reads text that comes from outside, and shows it safely.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;

/// Reads a text file, and drops the byte order mark that some editors add.
pub fn read(path: &Path) -> std::io::Result<String> {
    let text = std::fs::read_to_string(path)?;
    match text.strip_prefix('\u{feff}') {
        Some(rest) => Ok(rest.to_owned()),
        None => Ok(text),
    }
}

/// Parses `text`, which was read from `path`. An error is one line that names the file and the line
/// number.
pub fn parse_toml<T: DeserializeOwned>(path: &Path, text: &str) -> Result<T> {
    toml::from_str(text).map_err(|error| describe_toml_error(path, text, &error))
}

fn describe_toml_error(path: &Path, text: &str, error: &toml::de::Error) -> anyhow::Error {
    let before = error
        .span()
        .and_then(|span| text.get(..span.start))
        .unwrap_or_default();
    let line_index = before.matches('\n').count();
    let line = text.lines().nth(line_index).unwrap_or_default();

    // Show the key but not the value, which may be a secret. In a mistyped line the first `=` can
    // be part of the value, so what precedes it is shown only if it looks like a key.
    let key = match line.split_once('=') {
        Some((key, _)) if is_bare_key(key.trim()) => format!(" {}:", key.trim()),
        _ => String::new(),
    };
    anyhow!(
        "{}:{}:{key} {}",
        path.display(),
        line_index + 1,
        error.message()
    )
}

fn is_bare_key(text: &str) -> bool {
    text.chars()
        .all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
}

/// Reads a JSON file by serde's rules. For Go's rules, see [`super::go::json_file`].
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let action = || format!("read {}", path.display());
    let text = read(path).with_context(action)?;
    serde_json::from_str(&text).with_context(action)
}

/// Escapes the characters that could forge or reverse a line in a log, a table or a unit's
/// description.
pub fn printable(text: &str) -> String {
    let mut escaped = String::new();
    for letter in text.chars() {
        let sets_direction = matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if letter.is_control() || sets_direction {
            escaped.extend(letter.escape_default());
        } else {
            escaped.push(letter);
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error_in(text: &str) -> String {
        let parsed = parse_toml::<toml::Table>(Path::new("hosts.toml"), text);
        parsed.unwrap_err().to_string()
    }

    #[test]
    fn a_syntax_error_names_the_key_and_never_the_secret() {
        let unquoted = error_in("authorization = Basic dXNlcjpwdw==");
        assert!(
            unquoted.starts_with("hosts.toml:1: authorization: "),
            "{unquoted}"
        );
        assert!(!unquoted.contains("dXNlcjpwdw"), "{unquoted}");

        let like_yaml = error_in("authorization: \"Basic dXNlcjpwdw==\"");
        assert!(like_yaml.starts_with("hosts.toml:1: "), "{like_yaml}");
        assert!(!like_yaml.contains("dXNlcjpwdw"), "{like_yaml}");
    }
}
