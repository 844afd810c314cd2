//! Reads text that comes from outside, and shows it safely.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;

/// Reads a text file, and drops the byte order mark that some editors add.
pub fn read(path: &Path) -> io::Result<String> {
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

/// Returns whether a character could command a terminal, break a line, or change the direction of
/// the text around it.
pub fn needs_escape(letter: char) -> bool {
    let breaks_line = matches!(letter, '\u{2028}' | '\u{2029}');
    let marks_direction = matches!(letter, '\u{61c}' | '\u{200e}' | '\u{200f}');
    let sets_direction = matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    letter.is_control() || breaks_line || marks_direction || sets_direction
}

/// Escapes the characters that could forge or reverse a line in a log, a table or a unit's
/// description.
pub fn printable(text: &str) -> String {
    let mut escaped = String::new();
    for letter in text.chars() {
        if needs_escape(letter) {
            escaped.extend(letter.escape_default());
        } else {
            escaped.push(letter);
        }
    }
    escaped
}

/// Escapes those same characters in serialised JSON, without changing its value.
///
/// JSON's own rules have escaped those below the space, so any that are left are layout. The others
/// can only be inside strings, where `\uXXXX` means the same.
pub fn printable_json(json: &str) -> String {
    let mut escaped = String::new();
    for letter in json.chars() {
        if letter > ' ' && needs_escape(letter) {
            escaped += &format!("\\u{:04x}", u32::from(letter));
        } else {
            escaped.push(letter);
        }
    }
    escaped
}

/// A writer for the daemon's log. It takes each write as one entry, and makes that one printable
/// line.
pub struct PrintableLines<W>(pub W);

impl<W: Write> Write for PrintableLines<W> {
    fn write(&mut self, entry: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(entry.strip_suffix(b"\n").unwrap_or(entry));
        self.0.write_all((printable(&text) + "\n").as_bytes())?;
        Ok(entry.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "\u{1b}\n\u{7f}\u{85}\u{9b}\u{61c}\u{200e}\u{200f}\u{2028}\u{2029}\
                           \u{202a}\u{202e}\u{2066}\u{2069}";

    #[test]
    fn control_and_direction_characters_are_escaped_and_no_others() {
        assert!(
            printable(HOSTILE)
                .bytes()
                .all(|byte| byte.is_ascii_graphic())
        );
        assert_eq!(printable("é 日本 שלום"), "é 日本 שלום");
    }

    #[test]
    fn escaped_json_keeps_its_value() {
        let value = serde_json::json!({HOSTILE: [HOSTILE, "\\\u{9b}"]});
        let escaped = printable_json(&serde_json::to_string_pretty(&value).unwrap());
        assert!(escaped.is_ascii() && !escaped.contains('\u{7f}'));
        assert_eq!(escaped.parse::<serde_json::Value>().unwrap(), value);
    }

    #[test]
    fn an_entry_of_the_log_is_one_line() {
        let mut log = PrintableLines(Vec::new());
        log.write_all("a\nb\u{200f}\n".as_bytes()).unwrap();
        assert_eq!(log.0, b"a\\nb\\u{200f}\n");
    }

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
