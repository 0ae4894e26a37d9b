//! Turns the bytes of a TOML, HCL or JSON file into one kind of tree, with a line number on every node.
//!
//! No message from here quotes the file, since any line of it may hold a secret.

mod decode;
mod hcl;
mod scanner;
mod toml;
mod tree;

pub use decode::decode;
pub use hcl::read_hcl;
pub use toml::read_toml;
use tree::deeper;
pub use tree::{FileError, Node, Value};
