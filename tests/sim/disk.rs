//! A machine's state disk, and the ways in which a commit to it can end.

use std::collections::BTreeMap;

use crate::model::{Change, CommitError, Key, Record, Store};

pub const DISK_FAULT: &str = "no space left on device";

#[derive(Default)]
pub struct Disk {
    pub records: BTreeMap<Key, Record>,
    /// Every commit fails.
    pub full: bool,
    pub commits: u64,
    /// An agent has lived on after a failed commit, and none has succeeded since.
    pub behind: bool,
    /// A commit that was written, and whose sync failed. The next one overwrites it, but a restart may find it.
    in_doubt: Option<Vec<Change>>,
    encodes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Stored,
    Failed,
    InDoubt,
}

/// The disk during one turn.
pub struct Attempt<'a> {
    pub disk: &'a mut Disk,
    pub ending: Ending,
    /// What the engine tried to store.
    pub changes: Option<Vec<Change>>,
}

pub fn round_trip(record: &Record) -> Record {
    let decoded = record.encode().and_then(|body| Record::decode(&record.key().to_string().parse()?, &body));
    require!(decoded.as_ref() == Ok(record), "a record does not survive its stored form: {record:?}, {decoded:?}");
    record.clone()
}

impl Disk {
    pub fn new(encodes: bool) -> Self {
        Self { encodes, ..Self::default() }
    }

    pub fn is_in_doubt(&self) -> bool {
        self.in_doubt.is_some()
    }

    /// The agent is gone, and the next one finds the commit that was in doubt, or does not.
    pub fn end_doubt(&mut self, is_found: bool) {
        if let Some(changes) = self.in_doubt.take().filter(|_| is_found) {
            self.write(&changes);
        }
    }

    fn write(&mut self, changes: &[Change]) {
        self.commits += 1;
        for change in changes {
            match change {
                Change::Put(record) => {
                    let record = if self.encodes { round_trip(record) } else { record.clone() };
                    self.records.insert(record.key(), record)
                }
                Change::Delete(key) => self.records.remove(key),
            };
        }
    }
}

impl Store for Attempt<'_> {
    fn commit(&mut self, changes: &[Change]) -> Result<(), CommitError> {
        require!(self.changes.replace(changes.to_vec()).is_none(), "two commits in one turn");
        match self.ending {
            Ending::Stored => {
                self.disk.write(changes);
                self.disk.behind = false;
                self.disk.in_doubt = None;
                Ok(())
            }
            Ending::Failed => Err(CommitError { reason: DISK_FAULT.into(), may_be_stored: false }),
            Ending::InDoubt => {
                self.disk.in_doubt = Some(changes.to_vec());
                Err(CommitError { reason: "input/output error".into(), may_be_stored: true })
            }
        }
    }
}
