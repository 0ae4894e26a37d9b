//! The agent's own connection: commits, and the disk space that keeps them possible.
//!
//! Space for the log and for the database's growth is allocated ahead. A full disk therefore refuses new records,
//! while those that exist can still be rewritten and deleted, which is all that a teardown needs.

use std::error::Error;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;

use rusqlite::{Connection, ErrorCode, params};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use super::count::Count;
use super::directory::DirectoryLock;
use super::files::{Files, PAGE_BYTES, checksum, open_private};
use super::inodes::{Displaced, Held};
use super::reading::Contents;
use super::totals::{Step, Totals};
use crate::limits::{STATE_LOG_BYTES, STATE_SPARE_BYTES};
use crate::model::{Change, CommitError, Id, Record, STATE_FORMAT, Store};

type Bodies = Vec<Vec<u8>>;

pub struct Database {
    connection: Connection,
    /// Closing any descriptor of the database drops SQLite's lock on it, so this one outlives the connection.
    file: Held,
    log: Held,
    /// `None` if the disk was too full or too ill to take a count at the start.
    count: Option<Held>,
    files: Files,
    /// As last committed. `None` until their table is.
    totals: Option<Totals>,
    machine: Option<Id>,
    /// The end of the log may hold a commit that was reported as failed.
    in_doubt: bool,
    lock: DirectoryLock,
}

impl Database {
    pub(super) fn new(
        connection: Connection,
        file: Held,
        log: Held,
        files: Files,
        lock: DirectoryLock,
        contents: &Contents,
    ) -> Self {
        let (totals, machine) = (contents.totals, contents.count().machine);
        let mut database = Self { connection, file, log, count: None, files, totals, machine, in_doubt: false, lock };
        // A loss stays on record until `supersede` has stored that it is accepted.
        if contents.loss.is_none() {
            database.begin_counting();
        }
        database.settle();
        database
    }

    /// Of all changes.
    pub fn count(&self) -> Count {
        Count { machine: self.machine, changes: self.totals.unwrap_or_default().changes }
    }

    /// Of the commits that concern the built-in plugin's data.
    pub fn local_count(&self) -> Count {
        Count { machine: self.machine, changes: self.totals.unwrap_or_default().local_changes }
    }

    /// Gives the body that it has stored for each change, which is empty for a deletion. A commit `is_local` if it
    /// concerns the built-in plugin's data.
    pub fn store(&mut self, changes: &[Change], is_local: bool) -> Result<Bodies, CommitError> {
        if changes.is_empty() {
            return Ok(Bodies::new());
        }
        self.commit_with(changes, Step { local_changes: is_local.into(), ..self.step() })
    }

    /// Stores `changes`, and makes these records newer than any that have reached the given counts.
    pub fn supersede(&mut self, changes: &[Change], count: u64, local_count: u64) -> Result<(), CommitError> {
        let step = Step {
            changes: count.saturating_sub(self.count().changes).saturating_add(1),
            local_changes: local_count.saturating_sub(self.local_count().changes).saturating_add(1),
            counted: false,
        };
        self.commit_with(changes, step)?;
        self.begin_counting();
        self.settle();
        Ok(())
    }

    /// Moves the log into `state.db`, which is then complete by itself. Nothing is lost if this is skipped or fails.
    pub fn close(mut self) {
        // Whatever has taken the files' place is not ours to write into.
        if let Err(displaced) = self.check_files() {
            return log::warn!("{}", displaced.explain());
        }
        let _unless_the_disk_fails = self.transact(&[], Step::default());
        if let Err(error) = self.connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)") {
            log::warn!("the latest changes stay in {}: {error}", self.files.log.display());
        }
        self.stock_up();
    }

    /// Makes the count durable, and only then has `state.db` itself say that there must be one. Without that mark,
    /// the loss of both the log and the count would look like a backup made after a clean stop.
    fn begin_counting(&mut self) {
        // After a failed sync, Linux keeps pages in its cache that it will never write. This writes what was read.
        self.checkpoint();
        match self.store_count() {
            Ok(count) => self.count = Some(count),
            Err(error) => log::warn!("cannot write {}: {error}", self.files.count.display()),
        }
        let _the_first_commit_tries_again = self.transact(&[], self.step());
        self.checkpoint();
    }

    fn store_count(&self) -> io::Result<Held> {
        let file = open_private(&self.files.count)?;
        self.count().write_to(&file)?;
        file.sync_data()?;
        self.lock.sync()?;
        Held::new(file, self.files.count.clone())
    }

    fn step(&self) -> Step {
        Step { counted: self.count.is_some(), ..Step::default() }
    }

    fn commit_with(&mut self, changes: &[Change], step: Step) -> Result<Bodies, CommitError> {
        if let Err(displaced) = self.check_files() {
            return Err(CommitError { reason: displaced.explain(), may_be_stored: false });
        }
        let outcome = match self.transact(changes, step) {
            Ok(bodies) => self.acknowledge().map(|()| bodies),
            Err(error) => Err(self.recover(&*error)),
        };
        self.settle();
        outcome
    }

    fn check_files(&self) -> Result<(), Displaced> {
        [&self.file, &self.log].into_iter().chain(&self.count).try_for_each(Held::check_contents)
    }

    /// The commit is durable, in files that may have been taken away meanwhile.
    fn acknowledge(&self) -> Result<(), CommitError> {
        for held in [&self.file, &self.log] {
            held.check_place().map_err(|displaced| CommitError { reason: displaced.explain(), may_be_stored: true })?;
        }
        if let Some(count) = &self.count {
            let _a_count_may_lag = self.count().write_to(&count.file);
        }
        Ok(())
    }

    /// A commit whose sync failed is whole in the log, where the next start would find it. SQLite writes the next
    /// commit over it, so once an empty one is durable, the failed one is void.
    fn recover(&mut self, error: &dyn Error) -> CommitError {
        let may_be_stored = self.in_doubt && self.transact(&[], self.step()).is_err();
        // An emptied log is reused from its start, which needs no new space.
        self.checkpoint();
        let path = self.files.database.display();
        let reason = format!("cannot write {path}: {error}. Free some space on its disk, or repair it");
        CommitError { reason, may_be_stored }
    }

    fn checkpoint(&self) {
        let _the_log_keeps_it = self.connection.execute_batch("PRAGMA wal_checkpoint(RESTART)");
    }

    /// Ends each spell of writing.
    fn settle(&mut self) {
        self.stock_up();
        self.file.note_contents();
        self.log.note_contents();
    }

    fn transact(&mut self, changes: &[Change], step: Step) -> Result<Bodies, Box<dyn Error>> {
        let written = self.write(changes, step);
        if !self.connection.is_autocommit() {
            // If this fails too, so does the next commit, which then tries again.
            let _ = self.execute("ROLLBACK", &[]);
        }
        written
    }

    fn write(&mut self, changes: &[Change], step: Step) -> Result<Bodies, Box<dyn Error>> {
        self.execute("BEGIN IMMEDIATE", &[])?;
        if self.totals.is_none() {
            Totals::install(&self.connection)?;
        }
        let (mut adds_records, mut machine, mut bodies) = (false, self.machine, Bodies::new());
        for change in changes {
            let key = change.key().to_string();
            let body = if let Change::Put(record) = change { record.encode()? } else { Vec::new() };
            match change {
                Change::Put(_) => adds_records |= self.put(&key, &body)?,
                Change::Delete(_) => _ = self.execute("DELETE FROM records WHERE key = ?1", &[&key])?,
            }
            bodies.push(body);
            if let Change::Put(Record::Identity(identity)) = change {
                machine = Some(identity.machine);
            }
        }
        let totals = Totals::advance(&self.connection, step)?;
        // Without room for what the log holds, no checkpoint could ever empty it.
        allocate(&self.file.file, self.bytes_needed(if adds_records { STATE_SPARE_BYTES } else { 0 })?)?;
        if let Err(error) = self.execute("COMMIT", &[]) {
            // On a full disk the commit's last frame was not written.
            self.in_doubt |= error.sqlite_error_code() != Some(ErrorCode::DiskFull);
            return Err(error.into());
        }
        self.in_doubt = false;
        self.totals = Some(totals);
        self.machine = machine;
        Ok(bodies)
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
        let _ = allocate(&self.log.file, STATE_LOG_BYTES);
        if let Ok(bytes) = self.bytes_needed(STATE_SPARE_BYTES) {
            let _ = allocate(&self.file.file, bytes.next_multiple_of(STATE_SPARE_BYTES));
        }
    }
}

impl Store for Database {
    fn commit(&mut self, changes: &[Change]) -> Result<(), CommitError> {
        self.store(changes, false).map(drop)
    }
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
