//! A setting that is a number of bytes.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::support::number;

/// A smaller size is surely a number whose unit was forgotten.
const SMALLEST: u64 = 1 << 10;

/// A size, which is written as a number of bytes or as text such as `64MiB`.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Size(u64);

impl Size {
    /// Returns the number of bytes of a setting, or zero if it is not set.
    pub fn or_zero(setting: Option<Self>) -> u64 {
        setting.map_or(0, |size| size.0)
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match number::parse_bytes(text.trim()) {
            Ok(bytes) if (SMALLEST..=i64::MAX.unsigned_abs()).contains(&bytes) => Ok(Self(bytes)),
            _ => Err(format!(
                "{text:?} is not a size of 1KiB or more, such as 512MiB; for no limit, leave the \
                 setting out"
            )),
        }
    }
}

impl TryFrom<toml::Value> for Size {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        match value {
            toml::Value::String(text) => text.parse(),
            other => other.to_string().parse(),
        }
    }
}
