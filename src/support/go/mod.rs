//! Reads JSON, YAML and TOML from outside by the rules of Go's libraries, because real files have
//! only ever been tested against those.
//!
//! A struct needs only `#[derive(Deserialize)]` and the names of its keys:
//!
//! - Keys match in any case.
//! - A key that is missing or null gives the zero value: `""`, `0`, `false`, an empty list or map,
//!   or `None`.
//! - A repeated key gets a warning. The last value counts, and objects are merged.
//! - A value of the wrong type is an error that names the file and the key, and never the value,
//!   which may be a secret.
//! - A field of type `serde_json::Value` or `serde_json::Map` keeps its keys as they are written.
//!
//! Do not use serde's `default`, `alias` or `flatten`, which do not follow these rules. Put an
//! untagged enum in an `Option`, because it has no zero value.

mod decode;
mod error;
mod json;
mod node;
mod ordered;
#[cfg(test)]
mod tests;
mod toml;
mod warnings;
mod yaml;

use std::fmt::Display;
use std::path::Path;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use self::decode::{Decoder, DocumentState};
use self::node::Node;
pub use self::ordered::Ordered;
pub use self::warnings::warn_once;

/// The most warnings of each kind for one document, so that a hostile one cannot fill the journal.
const MAX_WARNINGS: usize = 16;

/// Reads JSON as `json.Unmarshal` does. `name` says in messages where the bytes are from.
pub fn json<T: DeserializeOwned>(name: impl Display, bytes: &[u8]) -> Result<T> {
    Reader::new(name).json(bytes)
}

/// Reads a file of JSON as `json.Unmarshal` does.
pub fn json_file<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let bytes = std::fs::read(path).with_context(|| format!("read {}", path.display()))?;
    json(path.display(), &bytes)
}

/// Reads one document, and logs each warning about it only the first time.
pub struct Reader {
    name: String,
    warns_of_unknown_keys: bool,
    unknown_keys: Mutex<Vec<String>>,
}

impl Reader {
    /// Creates a reader. `name` says in messages where the document is from.
    pub fn new(name: impl Display) -> Self {
        Self {
            name: name.to_string(),
            warns_of_unknown_keys: false,
            unknown_keys: Mutex::default(),
        }
    }

    /// Turns on warnings about unknown keys, which Go ignores silently. Use it for a file in which
    /// a misspelt key could be a security setting.
    pub fn warn_of_unknown_keys(mut self) -> Self {
        self.warns_of_unknown_keys = true;
        self
    }

    /// Reads JSON as `json.Unmarshal` does.
    pub fn json<T: DeserializeOwned>(&self, bytes: &[u8]) -> Result<T> {
        let text = to_text(bytes);
        self.decode(json::parse(&text))
    }

    /// Reads JSON as one call of `json.Decoder.Decode` does, ignoring what follows the first value.
    /// Blank input counts as null.
    pub fn first_json<T: DeserializeOwned>(&self, bytes: &[u8]) -> Result<T> {
        let text = to_text(bytes);
        self.decode(json::parse_first(&text))
    }

    /// Reads a struct out of JSON that was kept raw.
    pub fn json_value<T: DeserializeOwned>(&self, value: &impl serde::Serialize) -> Result<T> {
        self.json(&serde_json::to_vec(value)?)
    }

    /// Reads the first YAML document as `go.yaml.in/yaml/v3` does, with its anchors and merge keys.
    /// Any scalar can be a string, and `0660` is octal.
    pub fn yaml<T: DeserializeOwned>(&self, bytes: &[u8]) -> Result<T> {
        self.decode(yaml::parse(&to_text(bytes)))
    }

    /// Reads TOML as `pelletier/go-toml/v2` does. A map's entries come in the file's order, which
    /// [`Ordered`] keeps.
    pub fn toml<T: DeserializeOwned>(&self, bytes: &[u8]) -> Result<T> {
        // A syntax error already names the file.
        let root = toml::parse(&self.name, &to_text(bytes))?;
        self.decode(Ok(root))
    }

    /// Returns the paths of the keys that matched no field in the last document that was read.
    pub fn unknown_keys(&self) -> Vec<String> {
        self.unknown_keys.lock().clone()
    }

    /// Fills a `T` from a parsed document, and logs the warnings about its keys.
    fn decode<T: DeserializeOwned>(&self, root: Result<Node>) -> Result<T> {
        let action = || format!("read {}", self.name);
        let root = root.with_context(action)?;
        let state = DocumentState::default();
        let value = Decoder::decode(root, &state).with_context(action)?;

        for key in state.repeated_keys.take().iter().take(MAX_WARNINGS) {
            warn_once(&format!(
                "{}: the key {key} is given more than once, and the last value counts",
                self.name
            ));
        }

        let unknown_keys = state.unknown_keys.take();
        if self.warns_of_unknown_keys {
            for key in unknown_keys.iter().take(MAX_WARNINGS) {
                warn_once(&format!(
                    "{}: the key {key} is unknown, and is ignored",
                    self.name
                ));
            }
        }
        *self.unknown_keys.lock() = unknown_keys;
        Ok(value)
    }
}

/// Converts bytes to text, and drops a byte order mark. As in Go, each byte that is not UTF-8
/// becomes one U+FFFD.
fn to_text(bytes: &[u8]) -> String {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().map(|_| char::REPLACEMENT_CHARACTER));
    }
    text
}
