//! A node's own records, in one SQLite file: a row for each key, with its format version and a checksum.

mod database;
mod directory;
mod files;
mod reading;
#[cfg(test)]
mod tests;

pub use database::Database;
pub use directory::DirectoryLock;
pub use reading::check;
