//! Errors and their codes.
//!
//! Errors are `anyhow` chains. An error that is not simply nacelle's own fault has a [`Failure`] in
//! its chain, whose code says whose fault it is.

use std::fmt;

pub use crate::{Code, Failure};

/// Makes an error with a code, as in `error_with_code!(NotFound, "no app {id}")`.
#[macro_export]
macro_rules! error_with_code {
    ($code:ident, $($message:tt)+) => {
        ::anyhow::Error::new($crate::error::Failure::new(
            $crate::error::Code::$code,
            format!($($message)+),
        ))
    };
}

/// Returns early with an error. It takes the arguments of [`error_with_code!`].
#[macro_export]
macro_rules! bail_with_code {
    ($($failure:tt)+) => {
        return Err($crate::error_with_code!($($failure)+))
    };
}

impl Failure {
    /// Returns a failure with this code and message.
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self {
            code: code.into(),
            message: message.into(),
        }
    }

    /// Turns a whole chain into one message, with the outermost code in the chain.
    pub fn from_error(error: &anyhow::Error) -> Self {
        Self::new(code_of(error), format!("{error:#}"))
    }
}

/// Returns the outermost code in the error's chain, or `Unknown` if that is absent or unspecified.
pub fn code_of(error: &anyhow::Error) -> Code {
    match error.downcast_ref::<Failure>().map(Failure::code) {
        None | Some(Code::Unspecified) => Code::Unknown,
        Some(code) => code,
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}

/// Like `anyhow::Context`, but also sets the error's code.
pub trait ContextWithCode<T> {
    /// Adds `code` to an error, with the text of the action that failed.
    fn context_with_code(self, code: Code, action: impl FnOnce() -> String) -> anyhow::Result<T>;
}

impl<T, E: Into<anyhow::Error>> ContextWithCode<T> for Result<T, E> {
    fn context_with_code(self, code: Code, action: impl FnOnce() -> String) -> anyhow::Result<T> {
        self.map_err(|cause| cause.into().context(Failure::new(code, action())))
    }
}

/// Treats a missing file as no error, so that an undo can be repeated.
pub trait OrAbsent<T> {
    /// Turns a `NotFound` error into `Ok(None)`.
    fn or_absent(self) -> std::io::Result<Option<T>>;
}

impl<T, E: Into<std::io::Error>> OrAbsent<T> for Result<T, E> {
    fn or_absent(self) -> std::io::Result<Option<T>> {
        match self.map_err(Into::into) {
            Ok(value) => Ok(Some(value)),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }
}

/// Writes an error to standard error, which is the journal. A failed write is ignored, since nobody
/// may be reading.
pub fn warn(error: &anyhow::Error) {
    use std::io::Write;
    let _ = std::io::stderr().write_all(format!("{error:#}\n").as_bytes());
}

#[cfg(test)]
mod tests {
    use anyhow::Context;

    use super::*;

    #[test]
    fn code_survives_context_and_each_cause_is_said_once() {
        let cause: Result<(), _> = Err(std::io::Error::other("no such user"));
        let error = cause
            .context_with_code(Code::InvalidArgument, || "resolve bob".into())
            .context("create app web")
            .unwrap_err();
        let expected = Failure::new(
            Code::InvalidArgument,
            "create app web: resolve bob: no such user",
        );
        assert_eq!(Failure::from_error(&error), expected);
    }
}
