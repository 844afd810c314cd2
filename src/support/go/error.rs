//! The error of decoding a document.

use std::fmt::{self, Display};

use serde::de::{Expected, Unexpected};

/// Why a value does not fit its field.
#[derive(Debug)]
pub struct Error {
    /// The path of the innermost key that the error belongs to, such as `layers[2].size`.
    key: Option<String>,
    message: String,
}

impl Error {
    /// Returns an error that names two kinds of value, such as "a list" and "a string".
    pub fn wrong_type(expected: &str, found: &str) -> Self {
        Self {
            key: None,
            message: format!("expected {expected}, found {found}"),
        }
    }

    /// Adds the key's path to the error, unless it already has that of a deeper key.
    pub fn at(mut self, key: impl Display) -> Self {
        self.key.get_or_insert_with(|| key.to_string());
        self
    }
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match &self.key {
            Some(key) => write!(formatter, "{key}: {}", self.message),
            None => formatter.write_str(&self.message),
        }
    }
}

impl std::error::Error for Error {}

impl serde::de::Error for Error {
    fn custom<T: Display>(message: T) -> Self {
        Self {
            key: None,
            message: message.to_string(),
        }
    }

    /// Leaves out the value, which serde's own message shows and which may be a secret.
    fn invalid_type(_: Unexpected, expected: &dyn Expected) -> Self {
        Self::custom(format_args!("expected {expected}"))
    }
}
