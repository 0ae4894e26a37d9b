//! How a client's request can fail.

use std::fmt;

use crate::model::Invalid;

/// What kind of failure it was. Its number is the command line's exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request was refused, or failed for good.
    Refused = 1,
    /// The request is malformed. Nothing was changed.
    Invalid = 2,
    /// No agent answers. What it had accepted, it finishes when it runs again.
    NoAgent = 3,
    /// The work was not done in time, and goes on. Asking again is safe.
    TimedOut = 4,
}

/// A failed request. Its text says what failed, why, and what to do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    pub(crate) kind: ErrorKind,
    pub(crate) message: String,
}

impl Error {
    /// What kind of failure it was.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn refused(message: String) -> Self {
        ErrorKind::Refused.because(message)
    }

    pub(crate) fn invalid(message: String) -> Self {
        ErrorKind::Invalid.because(message)
    }
}

impl ErrorKind {
    pub(crate) fn because(self, message: String) -> Error {
        Error { kind: self, message }
    }
}

#[doc(hidden)]
impl From<Invalid> for Error {
    fn from(invalid: Invalid) -> Self {
        Self::invalid(invalid.0)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
