//! Seeded histories of commits, restarts and rollbacks, and then damage to the files.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use rusqlite::config::DbConfig;
use rusqlite::{Connection, params};
use tempfile::TempDir;

use super::files::{PAGE_BYTES, checksum};
use super::tests::{contents, open, volume, whole};
use crate::model::{Change, Key, Random, Record, RecordId, Store};

const HISTORIES: u64 = 24;
const DAMAGES_PER_HISTORY: u64 = 50;
const PAGE: usize = PAGE_BYTES as usize;

type Image = BTreeMap<PathBuf, Vec<u8>>;

struct History {
    dir: TempDir,
    random: Random,
    acknowledged: BTreeMap<Key, Record>,
    /// The files after earlier commits, as a source of stale pages.
    earlier: Vec<Image>,
}

impl History {
    fn new(seed: u64) -> Self {
        // Syncs cost nothing in memory.
        let dir = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let mut history = Self { dir, random: Random(seed), acknowledged: BTreeMap::new(), earlier: Vec::new() };
        for _ in 0..history.below(4) {
            history.run_this_release();
            if history.below(2) == 0 {
                history.run_the_first_release();
            }
        }
        history.run_this_release();
        history
    }

    fn path(&self) -> &Path {
        self.dir.path()
    }

    fn below(&mut self, bound: usize) -> usize {
        (self.random.number() % bound.max(1) as u64) as usize
    }

    fn next_commit(&mut self) -> Vec<Change> {
        let mut changes = Vec::new();
        for _ in 0..=self.below(3) {
            let number = self.below(30) as u64;
            if self.below(4) == 0 {
                self.acknowledged.remove(&Key::Volume(RecordId(number)));
                changes.push(Change::Delete(Key::Volume(RecordId(number))));
            } else {
                let record = volume(number, self.below(2500));
                self.acknowledged.insert(record.key(), record.clone());
                changes.push(Change::Put(record));
            }
        }
        changes
    }

    /// Long enough, at times, for the log to be reused. It ends in a clean stop or a kill.
    fn run_this_release(&mut self) {
        let (mut database, records) = open(self.path()).unwrap();
        assert!(self.is_all(records));
        for _ in 0..=self.below(70) {
            database.commit(&self.next_commit()).unwrap();
            if self.below(8) == 0 {
                self.earlier.push(contents(self.path()));
            }
        }
        if self.below(3) == 0 {
            database.close();
        }
    }

    /// Its statements, which know of neither the totals nor the count.
    fn run_the_first_release(&mut self) {
        let connection = Connection::open(self.path().join("state.db")).unwrap();
        connection.execute_batch("PRAGMA locking_mode = EXCLUSIVE").unwrap();
        let is_killed = self.below(2) == 0;
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, is_killed).unwrap();
        for _ in 0..self.below(10) {
            for change in self.next_commit() {
                let key = change.key().to_string();
                let Change::Put(record) = change else {
                    connection.execute("DELETE FROM records WHERE key = ?1", [key]).unwrap();
                    continue;
                };
                let body = record.encode().unwrap();
                let row = params![key, checksum(&key, 1, &body), body];
                if connection.execute("UPDATE records SET checksum = ?2, body = ?3 WHERE key = ?1", row) == Ok(0) {
                    connection.execute("INSERT INTO records VALUES (?1, 1, ?2, ?3)", row).unwrap();
                }
            }
        }
    }

    fn is_all(&self, mut records: Vec<Record>) -> bool {
        records.sort_by_key(Record::key);
        records.iter().eq(self.acknowledged.values())
    }

    fn damage(&mut self, image: &mut Image) {
        let Some(path) = image.keys().nth(self.below(image.len())).cloned() else { return };
        let bytes = image.get_mut(&path).unwrap();
        // Headers decide the most, so they get more than their share.
        let at = match self.below(4) {
            0 => self.below(bytes.len().min(140)),
            _ => self.below(bytes.len()),
        };
        let page = at / PAGE * PAGE..(at / PAGE * PAGE + PAGE).min(bytes.len());
        let pick = self.below(self.earlier.len());
        let earlier = self.earlier.get(pick).and_then(|earlier| earlier.get(&path)).cloned().unwrap_or_default();
        match self.below(9) {
            0..=2 if !bytes.is_empty() => bytes[at] ^= 1 << self.below(8),
            3 => bytes.truncate(at),
            4 => bytes.truncate(page.start),
            5 => bytes[page].fill(0),
            // An earlier count beside an earlier log is a backup, which only the rest of the machine can tell.
            6 | 7 if path.ends_with("state.db.created") => bytes.fill(0xff),
            6 if earlier.len() >= page.end => bytes[page.clone()].copy_from_slice(&earlier[page]),
            7 => *bytes = earlier,
            _ => drop(image.remove(&path)),
        }
    }

    fn put_in_place(&self, image: &Image) {
        fs::read_dir(self.path()).unwrap().for_each(|entry| fs::remove_file(entry.unwrap().path()).unwrap());
        image.iter().for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
    }
}

#[test]
fn any_damage_gives_all_that_was_acknowledged_or_a_refusal() {
    let (mut started, mut refused) = (0, 0);
    for seed in 0..HISTORIES {
        let mut history = History::new(seed);
        let sound = contents(history.path());
        for round in 0..DAMAGES_PER_HISTORY {
            let (case, mut image) = (format!("seed {seed}, round {round}"), sound.clone());
            for _ in 0..=history.below(2) {
                history.damage(&mut image);
            }
            history.put_in_place(&image);
            let checked = whole(history.path());
            let Ok((mut database, records)) = open(history.path()) else {
                assert!(checked.is_err(), "{case}: only the check passed");
                assert!(contents(history.path()) == image, "{case}: the files changed");
                refused += 1;
                continue;
            };
            assert_eq!(checked.as_ref(), Ok(&records), "{case}");
            assert!(history.is_all(records.clone()), "{case}: records were lost");
            // Damage that was let through must not show later.
            let changes = Vec::from_iter(records.iter().map(|record| Change::Delete(record.key())));
            database.commit(&changes).unwrap();
            assert_eq!(whole(history.path()), Ok(Vec::new()), "{case}");
            started += 1;
        }
    }
    println!("{started} started and {refused} were refused");
    assert!(started > 100 && refused > 100, "{started} started and {refused} were refused");
}

#[test]
fn a_torn_commit_that_was_never_acknowledged_starts_by_itself() {
    const SECTOR: usize = 512;
    let mut lost = 0;
    for seed in 0..HISTORIES {
        let mut history = History::new(seed);
        let (mut database, mut before) = open(history.path()).unwrap();
        let (log, old_count) = (history.path().join("state.db-wal"), contents(history.path()));
        // The first commit after a start begins the log anew, and later ones add to it.
        if seed % 2 == 0 {
            database.commit(&history.next_commit()).unwrap();
            before = whole(history.path()).unwrap();
        }
        let old = contents(history.path());
        database.commit(&history.next_commit()).unwrap();
        drop(database);
        let new_log = fs::read(&log).unwrap();
        for round in 0..20 {
            // The count was not synced, so it may be older still.
            let mut image = if round % 2 == 0 { old.clone() } else { old_count.clone() };
            let mut torn = new_log.clone();
            let mut old_log = old[&log].clone();
            let shortest = old_log.len();
            old_log.resize(torn.len(), 0);
            for (sector, was) in torn.chunks_mut(SECTOR).zip(old_log.chunks(SECTOR)) {
                if history.below(8) == 0 {
                    sector.copy_from_slice(was);
                }
            }
            if history.below(3) == 0 {
                torn.truncate(shortest + history.below(torn.len() - shortest));
            }
            image.insert(log.clone(), torn);
            history.put_in_place(&image);
            let (_, records) = open(history.path()).unwrap_or_else(|why| panic!("seed {seed}, round {round}: {why}"));
            lost += usize::from(records == before);
            assert!(records == before || history.is_all(records), "seed {seed}, round {round}");
        }
    }
    assert!(lost > 100, "only {lost} commits were torn");
}
