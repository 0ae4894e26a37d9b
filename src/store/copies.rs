//! What `run_dir` knows of the state: its count of changes, and a copy of the records of what is up.
//!
//! It lasts as long as the mounts do. So when the state is lost or put back, it can tell, and say whose they are.
//! Nothing here is synced, and the agent works on without it.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};

use super::count::Count;
use super::files::open_private;
use crate::model::{Change, Key, Record};

pub struct Copies {
    dir: PathBuf,
}

impl Copies {
    pub fn within(run_dir: &Path) -> Self {
        Self { dir: run_dir.join("records") }
    }

    pub fn count(&self) -> Option<Count> {
        Count::read(&self.dir.join("count"))
    }

    /// Those that can be read.
    pub fn records(&self) -> Vec<Record> {
        let read = |entry: fs::DirEntry| {
            let key = entry.file_name().to_str()?.replacen('.', "/", 1).parse().ok()?;
            let bytes = fs::read(entry.path()).ok()?;
            Record::decode(&key, bytes.split(|byte| *byte == b'\n').next()?).ok()
        };
        fs::read_dir(&self.dir).into_iter().flatten().flatten().filter_map(read).collect()
    }

    /// Begins again from these records, unless it has them already.
    pub fn reset(&self, records: &[Record], count: Count) -> io::Result<()> {
        if self.count() == Some(count) {
            return Ok(());
        }
        DirBuilder::new().recursive(true).mode(0o700).create(&self.dir)?;
        for entry in fs::read_dir(&self.dir)? {
            fs::remove_file(entry?.path())?;
        }
        for record in records.iter().filter(|record| is_copied(record)) {
            self.put(&record.key(), record.encode().map_err(io::Error::other)?)?;
        }
        count.write(&self.dir.join("count"))
    }

    /// Follows a commit, which has stored these `bodies`.
    pub fn follow(&self, changes: &[Change], bodies: Vec<Vec<u8>>, count: Count) -> io::Result<()> {
        let copied = changes.iter().zip(bodies).try_for_each(|(change, body)| match change {
            Change::Put(record) if is_copied(record) => self.put(&record.key(), body),
            _ => self.remove(&change.key()),
        });
        // A new boot id alone does not outdate a backup, nor does a later revision of etcd.
        let is_news = changes.iter().any(|change| !matches!(change.key(), Key::Identity | Key::History));
        if is_news {
            count.write(&self.dir.join("count"))?;
        }
        copied
    }

    /// One write in place, so that a kill leaves the old line or the new. What follows the line is left over.
    fn put(&self, key: &Key, mut line: Vec<u8>) -> io::Result<()> {
        line.push(b'\n');
        open_private(&self.path(key))?.write_all_at(&line, 0)
    }

    fn remove(&self, key: &Key) -> io::Result<()> {
        match fs::remove_file(self.path(key)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    fn path(&self, key: &Key) -> PathBuf {
        self.dir.join(key.to_string().replace('/', "."))
    }
}

fn is_copied(record: &Record) -> bool {
    match record {
        Record::Volume(volume) => !volume.attachments.is_empty(),
        other => matches!(other, Record::Identity(_) | Record::Mount(_) | Record::Started(_) | Record::Paused(_)),
    }
}
