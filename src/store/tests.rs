//! The store against real files.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rusqlite::{Connection, params};
use serde_json::Value;
use tempfile::{TempDir, tempdir};

use super::files::checksum;
use super::{Contents, Database, Locked, Loss, check};
use crate::model::{Change, Key, Lifecycle, PluginName, Record, RecordId, Store, Volume, VolumeSpec};

pub fn volume(number: u64, padding: usize) -> Record {
    let (name, lifecycle) = (format!("v{number}").parse().unwrap(), Lifecycle::new("x".repeat(padding), None));
    Record::Volume(Arc::new(Volume::new(RecordId(number), name, VolumeSpec::on(PluginName::local()), lifecycle)))
}

fn volumes(count: u64) -> Vec<Record> {
    (0..count).map(|number| volume(number, 600)).collect()
}

fn refuse_loss(contents: &Contents) -> Result<(), String> {
    contents.loss.map_or(Ok(()), |loss| Err(format!("state.db has lost commits: {loss:?}")))
}

/// As the agent starts.
pub fn open(dir: &Path) -> Result<(Database, Vec<Record>), String> {
    let locked = Locked::take(dir)?;
    refuse_loss(locked.contents())?;
    locked.open()
}

/// As `berth check` reads.
pub fn whole(dir: &Path) -> Result<Vec<Record>, String> {
    let contents = check(dir)?;
    refuse_loss(&contents).map(|()| contents.records)
}

fn put(database: &mut Database, records: &[Record]) {
    database.commit(&records.iter().cloned().map(Change::Put).collect::<Vec<_>>()).unwrap();
}

/// Twenty volumes in `state.db`; after a crash, one more in the log.
fn state(crashed: bool) -> TempDir {
    let dir = tempdir().unwrap();
    let (mut database, _) = open(dir.path()).unwrap();
    put(&mut database, &volumes(20));
    database.close();
    if crashed {
        put(&mut open(dir.path()).unwrap().0, &[volume(20, 600)]);
    }
    dir
}

pub fn contents(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

fn assert_refused(dir: &Path, reason: &str) {
    let before = contents(dir);
    for message in [whole(dir).unwrap_err(), open(dir).err().expect("it was opened")] {
        assert!(message.contains("state.db") && message.contains(reason), "{message}");
    }
    assert!(contents(dir) == before, "files changed");
}

fn sql(dir: &Path) -> Connection {
    Connection::open(dir.join("state.db")).unwrap()
}

fn insert_row(dir: &Path, key: &str, version: u32, body: &[u8]) {
    let row = params![key, version, checksum(key, version, body), body];
    sql(dir).execute("INSERT OR REPLACE INTO records VALUES (?1, ?2, ?3, ?4)", row).unwrap();
}

fn body_of(dir: &Path, key: &str) -> Vec<u8> {
    sql(dir).query_row("SELECT body FROM records WHERE key = ?1", [key], |row| row.get(0)).unwrap()
}

#[test]
fn commits_outlast_a_crash() {
    let dir = state(true);
    let (mut database, records) = open(dir.path()).unwrap();
    assert_eq!(records, volumes(21));
    let mut changes: Vec<_> = (1..30).map(|number| Change::Delete(Key::Volume(RecordId(number)))).collect();
    changes.push(Change::Put(volume(0, 5000)));
    database.commit(&changes).unwrap();
    drop(database);
    assert_eq!(open(dir.path()).unwrap().1, [volume(0, 5000)]);
}

#[test]
fn after_a_clean_stop_the_one_file_is_a_backup() {
    let (dir, restored) = (state(false), tempdir().unwrap());
    fs::copy(dir.path().join("state.db"), restored.path().join("state.db")).unwrap();
    assert_eq!(open(restored.path()).unwrap().1, volumes(20));
}

#[test]
fn state_is_private_under_any_path() {
    let root = tempdir().unwrap();
    let dir = root.path().join("a b?mode=ro#%41/state");
    put(&mut open(&dir).unwrap().0, &volumes(1));
    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!(mode(&dir), 0o700);
    assert_eq!(contents(&dir).keys().map(|path| mode(path)).collect::<Vec<_>>(), [0o600; 3]);
    assert_eq!(whole(&dir), Ok(volumes(1)));
}

#[test]
fn a_second_agent_is_refused_and_a_check_is_not() {
    let dir = state(true);
    let (mut database, _) = open(dir.path()).unwrap();
    assert!(open(dir.path()).err().unwrap().contains("state.db is locked"));
    put(&mut database, &[volume(21, 600)]);
    let before = contents(dir.path());
    assert_eq!(whole(dir.path()), Ok(volumes(22)));
    assert!(contents(dir.path()) == before);
}

#[test]
fn a_lock_held_by_another_program_is_named() {
    let dir = state(false);
    let other = sql(dir.path());
    other.execute_batch("BEGIN EXCLUSIVE").unwrap();
    assert!(open(dir.path()).err().unwrap().contains("state.db is locked"));
}

#[test]
fn a_check_before_the_first_start_makes_nothing() {
    let root = tempdir().unwrap();
    assert_eq!(check(&root.path().join("state")), Ok(Contents::default()));
    assert!(contents(root.path()).is_empty());
}

#[test]
fn an_interrupted_first_start_is_begun_again() {
    let dir = tempdir().unwrap();
    fs::write(dir.path().join("state.db.new"), "half of a").unwrap();
    assert_eq!(open(dir.path()).unwrap().1, []);
}

#[test]
fn damage_is_refused_untouched() {
    fn replace(bytes: &mut [u8], old: &[u8], new: u8) {
        let places: Vec<_> = (0..bytes.len()).filter(|at| bytes[*at..].starts_with(old)).collect();
        places.into_iter().for_each(|at| bytes[at] = new);
    }
    type Damage = fn(&mut Vec<u8>);
    let cases: [(Damage, &str); 8] = [
        (Vec::clear, "is empty"),
        (|bytes| bytes.fill(b'x'), "not a database"),
        (|bytes| bytes.truncate(bytes.len() - 1), "middle of a page"),
        (|bytes| bytes.truncate(4096), "damaged"),
        (|bytes| bytes[68] = 0, "not berth's"),
        (|bytes| bytes[5120..6144].fill(0), "damaged"),
        (|bytes| replace(bytes, b"v7\"", b'w'), "checksum"),
        (|bytes| replace(bytes, b"volume/0000000000000007", b'w'), "checksum"),
    ];
    for crashed in [false, true] {
        let dir = state(crashed);
        let path = dir.path().join("state.db");
        let sound = fs::read(&path).unwrap();
        for (damage, reason) in cases {
            let mut bytes = sound.clone();
            damage(&mut bytes);
            fs::write(&path, bytes).unwrap();
            assert_refused(dir.path(), reason);
        }
    }
}

#[test]
fn no_damaged_page_header_hides_a_record() {
    let dir = state(false);
    let path = dir.path().join("state.db");
    let sound = fs::read(&path).unwrap();
    for at in (0..sound.len()).filter(|at| at % 1024 < 12) {
        let mut bytes = sound.clone();
        bytes[at] ^= 1;
        fs::write(&path, bytes).unwrap();
        assert!(whole(dir.path()).ok().is_none_or(|records| records == volumes(20)), "byte {at}");
    }
}

#[test]
fn a_vanished_database_is_not_a_first_start() {
    for also_gone in ["state.db-wal", "state.db.created"] {
        let dir = state(true);
        for name in ["state.db", also_gone] {
            fs::remove_file(dir.path().join(name)).unwrap();
        }
        assert_refused(dir.path(), "is missing");
    }
}

#[test]
fn a_log_cut_anywhere_is_refused() {
    let dir = state(true);
    let path = dir.path().join("state.db-wal");
    let log = fs::read(&path).unwrap();
    for length in (0..log.len()).step_by(97) {
        fs::write(&path, &log[..length]).unwrap();
        assert_refused(dir.path(), "Behind");
    }
}

#[test]
fn after_a_crash_the_one_file_is_not_taken_for_a_backup() {
    let dir = state(true);
    for name in ["state.db-wal", "state.db.created"] {
        fs::remove_file(dir.path().join(name)).unwrap();
    }
    assert_refused(dir.path(), "Uncounted");
}

#[test]
fn a_loss_ends_only_once_the_records_supersede_it() {
    let dir = state(true);
    fs::remove_file(dir.path().join("state.db-wal")).unwrap();
    drop(Locked::take(dir.path()).unwrap().open().unwrap());
    let Some(Loss::Behind(beside)) = check(dir.path()).unwrap().loss else { panic!("the loss is forgotten") };
    let (mut database, _) = Locked::take(dir.path()).unwrap().open().unwrap();
    database.supersede(&[], beside.changes, 7).unwrap();
    assert_eq!((database.count().changes, database.local_count().changes), (beside.changes + 1, 8));
    assert_eq!(whole(dir.path()), Ok(volumes(20)));
}

#[test]
fn no_commit_goes_into_a_file_that_was_removed_replaced_or_overwritten() {
    type Mishap = fn(&Path);
    let mishaps: [Mishap; 3] = [
        |path| fs::remove_file(path).unwrap(),
        |path| {
            fs::copy(path, path.with_extension("copy")).unwrap();
            fs::rename(path.with_extension("copy"), path).unwrap();
        },
        |path| fs::write(path, "older").unwrap(),
    ];
    for name in ["state.db", "state.db-wal", "state.db.created"] {
        // The count is written whole after each commit, so overwriting it does no harm.
        for mishap in &mishaps[..if name == "state.db.created" { 2 } else { 3 }] {
            let dir = state(true);
            let (mut database, _) = open(dir.path()).unwrap();
            mishap(&dir.path().join(name));
            let before = contents(dir.path());
            let error = database.commit(&[Change::Put(volume(99, 1))]).unwrap_err();
            assert!(error.reason.contains(name) && !error.may_be_stored, "{}", error.reason);
            database.close();
            assert!(contents(dir.path()) == before, "{name}: files changed");
        }
    }
}

#[test]
fn a_newer_format_is_refused_before_its_body_is_read() {
    let dir = state(false);
    insert_row(dir.path(), "identity", 2, b"\xff no longer JSON");
    assert_refused(dir.path(), "format 2");
    sql(dir.path()).execute_batch("DROP TABLE records; PRAGMA user_version = 3").unwrap();
    assert_refused(dir.path(), "format 3");
}

#[test]
fn records_of_a_later_release_are_left_alone() {
    let dir = state(false);
    insert_row(dir.path(), "quota/media", 1, b"anything");
    let (mut database, records) = open(dir.path()).unwrap();
    assert_eq!(records, volumes(20));
    database.commit(&records.iter().map(|record| Change::Delete(record.key())).collect::<Vec<_>>()).unwrap();
    database.close();
    assert_eq!(body_of(dir.path(), "quota/media"), b"anything");
}

/// The key and body of each record that the first release of format 1 wrote.
fn format_1() -> Vec<(Key, Value)> {
    let dir = tempdir().unwrap();
    fs::write(dir.path().join("state.db"), include_bytes!("../../tests/fixtures/format-1/state.db")).unwrap();
    let keys = Vec::from_iter(whole(dir.path()).unwrap().iter().map(Record::key));
    assert_eq!(sql(dir.path()).query_row("SELECT count(*) FROM records", [], |row| row.get(0)), Ok(keys.len()));
    let body = |key: &Key| serde_json::from_slice(&body_of(dir.path(), &key.to_string())).unwrap();
    keys.into_iter().map(|key| (key.clone(), body(&key))).collect()
}

fn rewritten(key: &Key, body: &Value) -> Option<Value> {
    let record = Record::decode(key, body.to_string().as_bytes()).ok()?;
    Some(serde_json::from_slice(&record.encode().unwrap()).unwrap())
}

/// The JSON pointer of each object within `value`.
fn objects(value: &Value, place: &str) -> Vec<String> {
    let fields = value.as_object().into_iter().flatten().map(|(key, inner)| (key.clone(), inner));
    let items = value.as_array().into_iter().flatten().enumerate().map(|(at, inner)| (at.to_string(), inner));
    let within = fields.chain(items).flat_map(|(step, inner)| objects(inner, &format!("{place}/{step}")));
    within.chain(value.is_object().then(|| place.to_owned())).collect()
}

#[test]
fn every_field_of_format_1_is_still_understood() {
    for (key, body) in format_1() {
        assert_eq!(rewritten(&key, &body).as_ref(), Some(&body), "{key}");
        // A field that was renamed would pass for one of a later release.
        let record = format!("{:?}", Record::decode(&key, body.to_string().as_bytes()));
        assert!(!record.contains("unknown: {\""), "{record}");
    }
}

#[test]
fn a_field_of_a_later_release_survives_wherever_it_is() {
    // Choices among fixed forms, and CSI's pair of bounds. A later release puts its fields beside these, not in them.
    let is_closed = |place: &str| {
        ["/origin", "/source", "/tenure", "/errand", "/size", "/expansion/value"].iter().any(|it| place.contains(it))
    };
    for (key, body) in format_1() {
        for place in objects(&body, "").into_iter().filter(|place| !is_closed(place)) {
            let mut later = body.clone();
            later.pointer_mut(&place).unwrap()["later"] = "kept".into();
            assert_eq!(rewritten(&key, &later), Some(later), "{key}{place}");
        }
    }
}
