//! The error for input that cannot be used.

use std::fmt;

use crate::limits;

/// Why something that a user wrote cannot be used, and what would be right.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Invalid(pub String);

impl fmt::Display for Invalid {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for Invalid {}

/// Foreign text for use in a message: in quotes, escaped, and cut short.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(limits::NAME_BYTES + 17) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
