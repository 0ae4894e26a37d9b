//! Reads and verifies the state without writing a byte, so that whatever is refused stays as it was found.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags, Row};

use super::files::{APPLICATION_ID, Files, PAGE_BYTES, checksum};
use crate::limits::{STATE_CACHE_KIB, STATE_CHECK_TRIES};
use crate::model::{Key, Record, STATE_FORMAT, quoted};

/// Why the state cannot be used.
pub enum Flaw {
    Vanished,
    Damaged(String),
    TooNew(u32),
    Unreadable(String),
}

impl Flaw {
    pub fn explain(&self, files: &Files) -> String {
        let path = files.database.display();
        let way_out = format!(
            "Move {path}* aside and put a backup in its place. With no backup, berth then starts with no volumes; their \
             data stays with the plugins, where `berth volume register` finds it"
        );
        match self {
            Self::Vanished => format!("{path} is missing, but the files beside it show that there was one. {way_out}"),
            Self::Damaged(how) => format!("{path} is damaged: {how}. It was left untouched. {way_out}"),
            Self::TooNew(format) => format!(
                "{path} holds state format {format}, and this berth reads up to {STATE_FORMAT}. It was left untouched. \
                 Run the newer berth that wrote it, or restore a backup from before the upgrade"
            ),
            Self::Unreadable(why) => format!("cannot read {path}: {why}. Check its disk and its permissions"),
        }
    }
}

impl From<io::Error> for Flaw {
    fn from(error: io::Error) -> Self {
        Self::Unreadable(error.to_string())
    }
}

impl From<rusqlite::Error> for Flaw {
    fn from(error: rusqlite::Error) -> Self {
        use ErrorCode::{CannotOpen, OutOfMemory, PermissionDenied, SystemIoFailure};
        match error.sqlite_error_code() {
            Some(CannotOpen | OutOfMemory | PermissionDenied | SystemIoFailure) => Self::Unreadable(error.to_string()),
            _ => Self::Damaged(quoted(&error.to_string())),
        }
    }
}

/// The records that this binary can read, or `None` before the first start. An agent may be running.
pub fn check(state_dir: &Path) -> Result<Option<Vec<Record>>, String> {
    let files = Files::within(state_dir);
    let stamps = || [&files.database, &files.log].map(|path| fs::metadata(path).and_then(|file| file.modified()).ok());
    for _ in 0..STATE_CHECK_TRIES {
        let before = stamps();
        match read(&files) {
            // No lock is taken, so an agent's checkpoint can look like damage.
            Err(_) if stamps() != before => {}
            outcome => return outcome.map_err(|flaw| flaw.explain(&files)),
        }
    }
    Err(format!("{} kept changing while it was read: try again when the agent is less busy", files.database.display()))
}

pub fn read(files: &Files) -> Result<Option<Vec<Record>>, Flaw> {
    if !files.database.try_exists()? {
        return if files.log.try_exists()? || files.witness.try_exists()? { Err(Flaw::Vanished) } else { Ok(None) };
    }
    inspect_header(&files.database)?;
    let connection = connect(files)?;
    refuse_newer(connection.pragma_query_value(None, "user_version", |row| row.get(0))?)?;
    // Checksums show a row that has changed; this shows one that the tree has lost.
    let verdict: String = connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
    if verdict != "ok" {
        return Err(Flaw::Damaged(format!("SQLite reports {}", quoted(verdict.lines().last().unwrap_or_default()))));
    }
    let mut statement = connection.prepare("SELECT key, version, checksum, body FROM records")?;
    let mut rows = statement.query([])?;
    let mut records = Vec::new();
    while let Some(row) = rows.next()? {
        records.extend(decode(row)?);
    }
    Ok(Some(records))
}

/// SQLite takes an empty file for a new database, and deletes the log beside it.
fn inspect_header(path: &Path) -> Result<(), Flaw> {
    let damaged = |how: &str| Err(Flaw::Damaged(how.to_owned()));
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() {
        return damaged("it is not a regular file");
    }
    let mut header = Vec::new();
    File::open(path)?.take(100).read_to_end(&mut header)?;
    if header.is_empty() {
        damaged("it is empty")
    } else if !header.starts_with(b"SQLite format 3\0") {
        damaged("it is not a database")
    } else if metadata.len() % PAGE_BYTES != 0 {
        damaged("it ends in the middle of a page")
    } else if header.get(68..72) != Some(&APPLICATION_ID.to_be_bytes()) {
        damaged("it is not berth's database")
    } else {
        Ok(())
    }
}

/// An ordinary read-only connection would create a log and an index file. Without a log, `immutable` keeps it from
/// that. With one, exclusive mode keeps the index in memory, and the `unix-none` VFS makes its lock a no-op.
fn connect(files: &Files) -> rusqlite::Result<Connection> {
    let has_log = fs::metadata(&files.log).is_ok_and(|log| log.len() > 0);
    let path: String = files.database.as_os_str().as_bytes().iter().map(|byte| format!("%{byte:02x}")).collect();
    let uri = format!("file:{path}?{}", if has_log { "vfs=unix-none" } else { "immutable=1" });
    let connection = Connection::open_with_flags(uri, OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI)?;
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    connection.execute_batch(&format!("PRAGMA locking_mode = EXCLUSIVE; PRAGMA cache_size = -{STATE_CACHE_KIB}"))?;
    Ok(connection)
}

fn refuse_newer(format: u32) -> Result<(), Flaw> {
    if format > STATE_FORMAT { Err(Flaw::TooNew(format)) } else { Ok(()) }
}

/// Gives `None` for a kind of record that a later release added.
fn decode(row: &Row) -> Result<Option<Record>, Flaw> {
    let version = row.get(1)?;
    refuse_newer(version)?;
    let (key, stored): (String, u32) = (row.get(0)?, row.get(2)?);
    let body = row.get_ref(3)?.as_bytes().unwrap_or_default();
    if stored != checksum(&key, version, body) {
        return Err(Flaw::Damaged(format!("record {} fails its checksum", quoted(&key))));
    }
    let Ok(key) = key.parse::<Key>() else { return Ok(None) };
    Record::decode(&key, body).map(Some).map_err(|invalid| Flaw::Damaged(invalid.0))
}
