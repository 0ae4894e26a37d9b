//! A node's own records, in one SQLite file: a row for each key, with its format version and a checksum.

mod copies;
mod count;
mod database;
mod directory;
mod files;
mod flaw;
mod inodes;
mod opening;
#[cfg(test)]
mod properties;
mod reading;
#[cfg(test)]
mod tests;
mod totals;

pub use copies::Copies;
pub use count::Count;
pub use database::Database;
pub use directory::DirectoryLock;
pub use opening::Locked;
pub use reading::{Contents, Loss, check};
