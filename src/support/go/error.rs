//! Why a value does not fit its field.

use std::fmt::{self, Display};

use serde::de::{Expected, Unexpected};

#[derive(Debug)]
pub struct Error {
    /// The path of the innermost key that the error belongs to, such as `layers[2].size`.
    key: Option<String>,
    message: String,
}

impl Error {
    pub fn wrong_type(expected: &str, found: &str) -> Self {
        Self {
            key: None,
            message: format!("expected {expected}, found {found}"),
        }
    }

    /// Names the key, unless a key further in is named already.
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

    /// serde's own message shows the value, which may be a secret.
    fn invalid_type(_: Unexpected, expected: &dyn Expected) -> Self {
        Self::custom(format_args!("expected {expected}"))
    }
}
