//! The files in a state directory, their layout, and how they first come to be.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rusqlite::{Connection, OpenFlags};

use crate::model::STATE_FORMAT;

/// A commit logs whole pages, and most records fit one of this size.
pub const PAGE_BYTES: u64 = 1024;
/// SQLite's mark for the program that a file belongs to.
pub const APPLICATION_ID: u32 = u32::from_be_bytes(*b"brth");

/// Bodies are kept by rowid, apart from the index of keys, so that a rewrite touches only the record's own pages.
const SCHEMA: &str = "CREATE TABLE records (key TEXT NOT NULL UNIQUE, version INTEGER NOT NULL, checksum INTEGER NOT NULL, body BLOB NOT NULL)";

pub struct Files {
    pub directory: PathBuf,
    pub database: PathBuf,
    /// SQLite's write-ahead log. It holds the latest commits, until a checkpoint or a clean stop.
    pub log: PathBuf,
    /// Tells a lost database from a first start, and holds the count of its changes. Earlier releases leave it empty.
    pub count: PathBuf,
}

impl Files {
    pub fn within(directory: &Path) -> Self {
        Self {
            directory: directory.to_owned(),
            database: directory.join("state.db"),
            log: directory.join("state.db-wal"),
            count: directory.join("state.db.created"),
        }
    }

    /// Builds an empty database under another name first, so that a power cut leaves a whole one or none.
    pub fn create_database(&self) -> io::Result<()> {
        // A directory that others keep files in is not ours to close.
        let mut entries = fs::read_dir(&self.directory)?.flatten();
        if entries.all(|entry| entry.file_name() == "lost+found" || entry.file_name() == "secrets") {
            let _unless_it_is_anothers = fs::set_permissions(&self.directory, Permissions::from_mode(0o700));
        }
        let draft = self.directory.join("state.db.new");
        let file = open_private(&draft)?;
        file.set_len(0)?;
        lay_out(&draft).map_err(io::Error::other)?;
        file.sync_all()?;
        fs::rename(draft, &self.database)
    }
}

fn lay_out(path: &Path) -> rusqlite::Result<()> {
    let connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    connection.execute_batch(&format!(
        "PRAGMA locking_mode = EXCLUSIVE; PRAGMA page_size = {PAGE_BYTES}; PRAGMA journal_mode = OFF;
         PRAGMA synchronous = OFF; PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {STATE_FORMAT};
         {SCHEMA}; PRAGMA journal_mode = WAL;"
    ))?;
    connection.close().map_err(|(_, error)| error)
}

/// Opens a file for writing, and makes it, for its owner alone, if it is absent.
pub fn open_private(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(path)
}

/// Covers the key too: a damaged one would otherwise pass for that of a later release.
pub fn checksum(key: &str, version: u32, body: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    for part in [key.as_bytes(), &version.to_be_bytes(), body] {
        hasher.update(part);
    }
    hasher.finalize()
}
