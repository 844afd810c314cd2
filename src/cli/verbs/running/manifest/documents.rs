//! Reads the YAML or JSON documents in a file.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use yaml_serde::Value;

use super::field::{Field, Notes};

const UTF16_MARK: [u8; 2] = [0xff, 0xfe];

/// One object of Kubernetes'.
pub struct Document {
    /// Its file, and its number there if there are several.
    origin: String,
    value: Value,
}

impl Document {
    /// Returns the document as a field.
    pub fn root<'a>(&'a self, notes: &'a Notes) -> Field<'a> {
        Field::root(&self.value, &self.origin, notes)
    }
}

/// Reads a file, or standard input for `-`.
pub fn read(path: &Path) -> Result<Vec<Document>> {
    if path != Path::new("-") {
        let bytes = std::fs::read(path).with_context(|| format!("read {}", path.display()))?;
        return parse(&path.to_string_lossy(), &bytes);
    }
    let mut bytes = Vec::new();
    std::io::stdin()
        .read_to_end(&mut bytes)
        .context("read standard input")?;
    parse("standard input", &bytes)
}

/// Parses the content of the file `name`. Empty documents are left out.
pub fn parse(name: &str, bytes: &[u8]) -> Result<Vec<Document>> {
    let action = || format!("read {name}");
    let text = decode(bytes).with_context(action)?;

    let mut values = Vec::new();
    for document in yaml_serde::Deserializer::from_str(&text) {
        let mut value = Value::deserialize(document).with_context(action)?;
        value.apply_merge().with_context(action)?;
        if !value.is_null() {
            values.push(value);
        }
    }

    let has_several = values.len() > 1;
    let mut documents = Vec::new();
    for (index, value) in values.into_iter().enumerate() {
        let mut origin = name.to_owned();
        if has_several {
            origin += &format!(", document {}", index + 1);
        }
        documents.push(Document { origin, value });
    }
    Ok(documents)
}

/// Returns the text without its byte order marks, of which joined files have several. PowerShell
/// writes UTF-16.
fn decode(bytes: &[u8]) -> Result<String> {
    let text = match bytes.strip_prefix(&UTF16_MARK) {
        Some(rest) => {
            let (pairs, []) = rest.as_chunks() else {
                bail!("it ends in the middle of a character");
            };
            let units: Vec<_> = pairs.iter().map(|pair| u16::from_le_bytes(*pair)).collect();
            String::from_utf16(&units)?
        }
        None => str::from_utf8(bytes)?.to_owned(),
    };
    Ok(text
        .trim_start_matches('\u{feff}')
        .replace("\n\u{feff}", "\n"))
}
