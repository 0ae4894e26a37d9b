//! Takes a state directory in two steps, so that the caller can judge the records before anything is written.

use std::error::Error;
use std::path::Path;
use std::time::Duration;

use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags};

use super::database::Database;
use super::directory::DirectoryLock;
use super::files::{Files, PAGE_BYTES, open_private};
use super::inodes::Held;
use super::reading::{self, Contents};
use crate::limits::{STATE_CACHE_KIB, STATE_LOG_BYTES};
use crate::model::Record;

/// A state directory that has been taken for this process and read. Nothing has been written or made.
pub struct Locked {
    files: Files,
    /// `None` if there is no such directory yet.
    lock: Option<DirectoryLock>,
    contents: Contents,
}

impl Locked {
    pub fn take(state_dir: &Path) -> Result<Self, String> {
        let files = Files::within(state_dir);
        if !state_dir.try_exists().map_err(|error| unusable(&files, &error))? {
            return Ok(Self { files, lock: None, contents: Contents::default() });
        }
        let lock = Some(lock(&files)?);
        let contents = reading::read(&files).map_err(|flaw| flaw.explain(&files))?;
        Ok(Self { files, lock, contents })
    }

    pub fn contents(&self) -> &Contents {
        &self.contents
    }

    /// Goes on from these contents, whatever they have lost, and gives their records.
    pub fn open(self) -> Result<(Database, Vec<Record>), String> {
        let Self { files, lock: taken, contents } = self;
        let lock = taken.map_or_else(|| lock(&files), Ok)?;
        if !contents.exists {
            if files.database.exists() {
                return Err(format!("{} appeared while the agent was starting. Start again", files.database.display()));
            }
            files.create_database().and_then(|()| lock.sync()).map_err(|error| unusable(&files, &error))?;
        }
        let connection = connect(&files.database).map_err(|error| match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseBusy) => {
                format!("{} is locked by another program. Close it and start again", files.database.display())
            }
            _ => unusable(&files, &error),
        })?;
        let hold = |path: &Path| {
            open_private(path).and_then(|file| Held::new(file, path.into())).map_err(|error| unusable(&files, &error))
        };
        let (file, log) = (hold(&files.database)?, hold(&files.log)?);
        // An agent that was killed between a write and its sync leaves a commit that we have read and will act on.
        log.file.sync_data().map_err(|error| unusable(&files, &error))?;
        let database = Database::new(connection, file, log, files, lock, &contents);
        Ok((database, contents.records))
    }
}

fn lock(files: &Files) -> Result<DirectoryLock, String> {
    DirectoryLock::take(&files.directory, 0o700).map_err(|error| unusable(files, &error))?.ok_or_else(|| {
        let path = files.database.display();
        format!("{path} is locked: another berth agent is running on it. Stop that one, or use another state_dir")
    })
}

fn unusable(files: &Files, error: &dyn Error) -> String {
    let path = files.database.display();
    format!("cannot open {path}: {error}. state_dir must be a directory that this user can write to, with free space")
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
