//! Reads and verifies the state without writing a byte, so that whatever is refused stays as it was found.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rusqlite::config::DbConfig;
use rusqlite::{Connection, OpenFlags, Row};

use super::count::Count;
use super::files::{APPLICATION_ID, Files, PAGE_BYTES, checksum};
use super::flaw::Flaw;
use super::totals::Totals;
use crate::limits::{STATE_CACHE_KIB, STATE_CHECK_TRIES};
use crate::model::{Identity, Key, Record, STATE_FORMAT, quoted};

/// What a sound database holds. Before the first start, that is nothing.
#[derive(Debug, Default, PartialEq)]
pub struct Contents {
    /// Those that this binary can read.
    pub records: Vec<Record>,
    /// Set if the database is sound, and yet not all that was committed to it.
    pub loss: Option<Loss>,
    pub(super) exists: bool,
    pub(super) totals: Option<Totals>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// The count beside the database is higher than its own, or is of another database.
    Behind(Count),
    /// The last agent did not close the database, and its count is gone.
    Uncounted,
}

impl Contents {
    pub fn exists(&self) -> bool {
        self.exists
    }

    pub fn identity(&self) -> Option<&Identity> {
        self.records.iter().find_map(|record| if let Record::Identity(it) = record { Some(&**it) } else { None })
    }

    /// Of all changes.
    pub fn count(&self) -> Count {
        Count { machine: self.identity().map(|it| it.machine), changes: self.totals.unwrap_or_default().changes }
    }

    /// Of those that the built-in plugin's data directory counts.
    pub fn local_count(&self) -> Count {
        Count { changes: self.totals.unwrap_or_default().local_changes, ..self.count() }
    }

    fn loss_by(&self, beside: Option<Count>) -> Option<Loss> {
        let Some(beside) = beside else {
            return self.totals.is_some_and(|totals| totals.counted).then_some(Loss::Uncounted);
        };
        let own = self.count();
        let is_of_another = beside.machine.is_some() && beside.machine != own.machine;
        (beside.changes > own.changes || is_of_another).then_some(Loss::Behind(beside))
    }
}

/// An agent may be running.
pub fn check(state_dir: &Path) -> Result<Contents, String> {
    let files = Files::within(state_dir);
    let stamps = || [&files.database, &files.log].map(|path| fs::metadata(path).and_then(|file| file.modified()).ok());
    for _ in 0..STATE_CHECK_TRIES {
        let before = stamps();
        match read(&files) {
            // No lock is taken, so an agent's checkpoint can look like damage.
            Err(_) | Ok(Contents { loss: Some(_), .. }) if stamps() != before => {}
            outcome => return outcome.map_err(|flaw| flaw.explain(&files)),
        }
    }
    Err(format!("{} kept changing while it was read: try again when the agent is less busy", files.database.display()))
}

pub fn read(files: &Files) -> Result<Contents, Flaw> {
    if !files.database.try_exists()? {
        let had_one = files.log.try_exists()? || files.count.try_exists()?;
        return if had_one { Err(Flaw::Vanished) } else { Ok(Contents::default()) };
    }
    // First, since a running agent writes it last.
    let beside = Count::read(&files.count);
    inspect_header(&files.database)?;
    for path in [&files.log, &files.count] {
        if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
            return Err(Flaw::Damaged(format!("{} is not a regular file", path.display())));
        }
    }
    let connection = connect(files)?;
    refuse_newer(connection.pragma_query_value(None, "user_version", |row| row.get(0))?)?;
    let (records, checksums) = read_records(&connection)?;
    // Checksums show a row that has changed; this shows one that the tree or the index of keys has lost.
    let verdict: String = connection.query_row("PRAGMA integrity_check(1)", [], |row| row.get(0))?;
    if verdict != "ok" {
        return Err(Flaw::Damaged(format!("SQLite reports {}", quoted(verdict.lines().last().unwrap_or_default()))));
    }
    let totals = Totals::verified(&connection)?;
    if totals.is_some_and(|totals| totals.checksums != checksums) {
        return Err(Flaw::Damaged("its pages are not all of the same commit".into()));
    }
    let mut contents = Contents { records, loss: None, exists: true, totals };
    contents.loss = contents.loss_by(beside);
    Ok(contents)
}

/// Also gives the sum of the checksums of all rows.
fn read_records(connection: &Connection) -> Result<(Vec<Record>, u64), Flaw> {
    let mut statement = connection.prepare("SELECT key, version, checksum, body FROM records")?;
    let mut rows = statement.query([])?;
    let (mut records, mut checksums) = (Vec::new(), 0);
    while let Some(row) = rows.next()? {
        records.extend(decode(row)?);
        checksums += u64::from(row.get::<_, u32>(2)?);
    }
    Ok((records, checksums))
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
    } else if !matches!(header.get(18), Some(1 | 2)) {
        // SQLite would read such a file, and refuse to write it.
        damaged("its header names an unknown write version")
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
