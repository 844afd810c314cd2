//! Errors are `anyhow` chains. One that is not simply our own fault has a [`Failure`] in it, whose code says whose.

use std::fmt;

pub use crate::{Code, Failure};

/// An error with a code: `error_with_code!(NotFound, "no app {id}")`.
#[macro_export]
macro_rules! error_with_code {
    ($code:ident, $($message:tt)+) => {
        ::anyhow::Error::new($crate::error::Failure::new($crate::error::Code::$code, format!($($message)+)))
    };
}

/// Returns a [`error_with_code!`].
#[macro_export]
macro_rules! bail_with_code {
    ($($failure:tt)+) => {
        return Err($crate::error_with_code!($($failure)+))
    };
}

impl Failure {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self {
            code: code.into(),
            message: message.into(),
        }
    }

    /// The whole chain as one message, under the outermost code in it.
    pub fn from_error(error: &anyhow::Error) -> Self {
        Self::new(code_of(error), format!("{error:#}"))
    }
}

pub fn code_of(error: &anyhow::Error) -> Code {
    error
        .downcast_ref::<Failure>()
        .map(Failure::code)
        .filter(|code| *code != Code::Unspecified)
        .unwrap_or(Code::Unknown)
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}

/// Like `anyhow::Context`, with a code.
pub trait ContextWithCode<T> {
    fn context_with_code(self, code: Code, action: impl FnOnce() -> String) -> anyhow::Result<T>;
}

impl<T, E: Into<anyhow::Error>> ContextWithCode<T> for Result<T, E> {
    fn context_with_code(self, code: Code, action: impl FnOnce() -> String) -> anyhow::Result<T> {
        self.map_err(|cause| cause.into().context(Failure::new(code, action())))
    }
}

/// Lets an undo be repeated: what is already gone is no error.
pub trait OrAbsent<T> {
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

/// Says what went wrong on standard error, which is the journal. If nobody listens there, so be it.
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
