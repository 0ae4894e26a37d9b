//! The agent's own connection: commits, and the disk space that keeps them possible.
//!
//! Space for the log and for the database's growth is allocated ahead. A full disk therefore refuses new records,
//! while those that exist can still be rewritten and deleted, which is all that a teardown needs.

use std::error::Error;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags, params};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use super::directory::DirectoryLock;
use super::files::{Files, PAGE_BYTES, checksum, open_private};
use super::reading;
use crate::limits::{STATE_CACHE_KIB, STATE_LOG_BYTES, STATE_SPARE_BYTES};
use crate::model::{Change, Record, STATE_FORMAT, Store};

pub struct Database {
    connection: Connection,
    /// Closing any descriptor of the database drops SQLite's lock on it, so this one outlives the connection.
    file: File,
    log: File,
    files: Files,
    _lock: DirectoryLock,
}

impl Database {
    /// Takes the state directory for this process, and gives all of its records.
    pub fn open(state_dir: &Path) -> Result<(Self, Vec<Record>), String> {
        let files = Files::within(state_dir);
        let path = files.database.display().to_string();
        let unusable = |error: &dyn Error| {
            format!(
                "cannot open {path}: {error}. state_dir must be a directory that this user can write to, with free space"
            )
        };
        let lock = DirectoryLock::take(state_dir, 0o700).map_err(|error| unusable(&error))?.ok_or_else(|| {
            format!("{path} is locked: another berth agent is running on it. Stop that one, or use another state_dir")
        })?;
        let records = reading::read(&files).map_err(|flaw| flaw.explain(&files))?;
        if records.is_none() {
            files.create_database().and_then(|()| lock.sync()).map_err(|error| unusable(&error))?;
        }
        let connection = connect(&files.database).map_err(|error| match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseBusy) => format!("{path} is locked by another program. Close it and start again"),
            _ => unusable(&error),
        })?;
        let database = Self::prepare(connection, files, lock).map_err(|error| unusable(&error))?;
        Ok((database, records.unwrap_or_default()))
    }

    fn prepare(connection: Connection, files: Files, lock: DirectoryLock) -> io::Result<Self> {
        let (file, log) = (open_private(&files.database)?, open_private(&files.log)?);
        // An agent that was killed between a write and its sync leaves a commit that we have read and will act on.
        log.sync_data()?;
        let _unless_the_disk_is_full = open_private(&files.witness);
        let database = Self { connection, file, log, files, _lock: lock };
        database.stock_up();
        Ok(database)
    }

    /// Moves the log into `state.db`, which is then complete by itself. Nothing is lost if this is skipped or fails.
    pub fn close(self) {
        if let Err(error) = self.connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)") {
            log::warn!("the latest changes stay in {}: {error}", self.files.log.display());
        }
        self.stock_up();
    }

    fn write(&self, changes: &[Change]) -> Result<(), Box<dyn Error>> {
        self.execute("BEGIN IMMEDIATE", &[])?;
        let mut adds_records = false;
        for change in changes {
            let key = change.key().to_string();
            match change {
                Change::Put(record) => adds_records |= self.put(&key, &record.encode()?)?,
                Change::Delete(_) => _ = self.execute("DELETE FROM records WHERE key = ?1", &[&key])?,
            }
        }
        // Without room for what the log holds, no checkpoint could ever empty it.
        allocate(&self.file, self.bytes_needed(if adds_records { STATE_SPARE_BYTES } else { 0 })?)?;
        self.execute("COMMIT", &[])?;
        Ok(())
    }

    /// Tells whether the record is new.
    fn put(&self, key: &str, body: &[u8]) -> rusqlite::Result<bool> {
        let row = params![key, STATE_FORMAT, checksum(key, STATE_FORMAT, body), body];
        let is_new =
            self.execute("UPDATE records SET version = ?2, checksum = ?3, body = ?4 WHERE key = ?1", row)? == 0;
        if is_new {
            self.execute("INSERT INTO records (key, version, checksum, body) VALUES (?1, ?2, ?3, ?4)", row)?;
        }
        Ok(is_new)
    }

    fn execute(&self, sql: &str, values: &[&dyn rusqlite::ToSql]) -> rusqlite::Result<usize> {
        self.connection.prepare_cached(sql)?.execute(values)
    }

    /// The size at which the database has `spare` bytes unused.
    fn bytes_needed(&self, spare: u64) -> rusqlite::Result<u64> {
        let bytes = |pages| Ok(self.connection.query_row(pages, [], |row| row.get::<_, u64>(0))? * PAGE_BYTES);
        let free: rusqlite::Result<u64> = bytes("PRAGMA freelist_count");
        Ok(bytes("PRAGMA page_count")? + spare.saturating_sub(free?))
    }

    /// Allocates ahead, as far as the disk allows. Each checkpoint trims the database's share.
    fn stock_up(&self) {
        let _ = allocate(&self.log, STATE_LOG_BYTES);
        if let Ok(bytes) = self.bytes_needed(STATE_SPARE_BYTES) {
            let _ = allocate(&self.file, bytes.next_multiple_of(STATE_SPARE_BYTES));
        }
    }
}

impl Store for Database {
    fn commit(&mut self, changes: &[Change]) -> Result<(), String> {
        if changes.is_empty() {
            return Ok(());
        }
        let written = self.write(changes);
        if !self.connection.is_autocommit() {
            // If this fails too, so does the next commit, which then tries again.
            let _ = self.execute("ROLLBACK", &[]);
        }
        if written.is_err() {
            // An emptied log is reused from its start, which needs no new space.
            let _ = self.connection.execute_batch("PRAGMA wal_checkpoint(RESTART)");
        }
        self.stock_up();
        written.map_err(|error| {
            format!(
                "cannot write {}: {error}. Free some space on its disk, or repair it",
                self.files.database.display()
            )
        })
    }
}

/// Exclusive mode keeps the log's index in memory: a mapped index file could not be made on a full disk.
fn connect(path: &Path) -> rusqlite::Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags(path, flags)?;
    connection.busy_timeout(Duration::ZERO)?;
    // SQLite would also delete the log, and with it the space that it holds.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    let checkpoint_pages = STATE_LOG_BYTES / PAGE_BYTES / 2;
    connection.execute_batch(&format!(
        "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
         PRAGMA cache_size = -{STATE_CACHE_KIB}; PRAGMA temp_store = MEMORY;
         PRAGMA wal_autocheckpoint = {checkpoint_pages}; PRAGMA journal_size_limit = {STATE_LOG_BYTES};"
    ))?;
    Ok(connection)
}

/// Makes sure of space for the first `bytes` of a file, where the filesystem can, without changing its length.
fn allocate(file: &File, bytes: u64) -> io::Result<()> {
    if file.metadata()?.blocks().saturating_mul(512) >= bytes {
        return Ok(());
    }
    match rustix::io::retry_on_intr(|| fallocate(file, FallocateFlags::KEEP_SIZE, 0, bytes)) {
        Err(error @ (Errno::NOSPC | Errno::DQUOT)) => Err(error.into()),
        _ => Ok(()),
    }
}
