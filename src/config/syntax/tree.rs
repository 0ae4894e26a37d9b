//! The tree that every syntax is read into.

use crate::limits;

/// What is wrong with a file, and where.
#[derive(Debug, PartialEq, Eq)]
pub struct FileError {
    /// From 1; zero if it concerns the whole file.
    pub line: usize,
    pub cause: String,
}

impl FileError {
    pub fn new(line: usize, cause: impl Into<String>) -> Self {
        Self { line, cause: cause.into() }
    }
}

#[cfg_attr(test, derive(Clone, Debug, PartialEq))]
pub struct Node {
    /// Empty for the root and for the items of a list.
    pub key: String,
    pub line: usize,
    pub value: Value,
}

#[cfg_attr(test, derive(Clone, Debug, PartialEq))]
pub enum Value {
    Null,
    /// A string, number or boolean, as it was written. What it has to be is for the key to say.
    Text(String),
    List(Vec<Node>),
    /// HCL and JSON can repeat a key, and keep the order of the repeats.
    Table(Vec<Node>),
}

/// The depth one level further in, if that is allowed.
pub fn deeper(depth: usize, line: usize) -> Result<usize, FileError> {
    if depth < limits::NESTING {
        return Ok(depth + 1);
    }
    Err(FileError::new(
        line,
        format!("nested more than {} levels deep; is a closing bracket missing?", limits::NESTING),
    ))
}
