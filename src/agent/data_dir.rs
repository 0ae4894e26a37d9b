//! What the built-in plugin's data directory knows of the state. Its disk may be slow, hung or absent, so it is read
//! and written on threads that nothing waits long for.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::config::Config;
use crate::host::Pool;
use crate::local;
use crate::model::{PluginName, Record};
use crate::store::Count;

const COUNT_FILE: &str = "count";

/// What is in a data directory.
#[derive(Debug, Default)]
pub struct Stored {
    pub marker: Option<String>,
    pub count: Option<Count>,
    pub volumes: BTreeSet<String>,
}

impl Stored {
    /// May hang. `None` if the directory cannot be read.
    pub fn read(dir: &Path) -> Option<Self> {
        let marker = local::Identity::found_in(dir);
        let count = Count::read(&dir.join(COUNT_FILE));
        Some(Self { marker, count, volumes: local::Identity::volumes_in(dir)?.into_iter().collect() })
    }

    /// Also `None` if the directory does not answer in time.
    pub fn read_within(dir: &Path, timeout: Duration) -> Option<Self> {
        let (sender, answer) = crossbeam_channel::bounded(1);
        let dir = dir.to_owned();
        super::spawn("data-dir", move || drop(sender.send(Self::read(&dir)))).ok()?;
        answer.recv_timeout(timeout).ok()?
    }
}

/// What the records say of the data directory.
#[derive(Debug, Default)]
pub struct Expected {
    marker: Option<String>,
    count: Count,
    volumes: BTreeSet<String>,
    name_prefix: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// This is not the directory that the records are about. The plugin waits for that one.
    Absent,
    InStep,
    /// It has seen changes that the records lack.
    Newer,
    /// It was last used with other records, and these cannot stand in for them.
    Foreign,
}

impl Expected {
    pub fn by(records: &[Record], count: Count, config: &Config) -> Self {
        let local_id = |record: &Record| match record {
            Record::Volume(volume) if volume.spec.plugin == PluginName::local() => {
                Some(volume.external_id()?.to_string())
            }
            _ => None,
        };
        Self {
            marker: records.iter().find_map(marker_in),
            count,
            volumes: records.iter().filter_map(local_id).collect(),
            name_prefix: config.name_prefix.clone(),
        }
    }

    /// Unknown volumes alone prove nothing against records that have used the directory: `deregister` leaves them.
    pub fn judge(&self, stored: &Stored) -> Verdict {
        if self.marker.is_some() && stored.marker != self.marker {
            return Verdict::Absent;
        }
        match stored.count {
            Some(count) if count.machine == self.count.machine && count.changes > self.count.changes => Verdict::Newer,
            Some(count) if count.machine == self.count.machine => Verdict::InStep,
            None if self.marker.is_some() => Verdict::InStep,
            // Another state has been here. Its volumes may all be with other plugins.
            Some(_) if self.marker.is_none() && self.name_prefix.is_none() => Verdict::Foreign,
            _ => {
                // A name with the prefix finds its old data again, so no empty volume takes its place.
                let is_found_again = |id: &String| self.name_prefix.as_ref().is_some_and(|it| id.starts_with(it));
                let is_same = self.unknown(stored).iter().all(is_found_again) && self.missing(stored).is_empty();
                if is_same { Verdict::InStep } else { Verdict::Foreign }
            }
        }
    }

    /// The volumes that are stored, and in no record.
    pub fn unknown(&self, stored: &Stored) -> Vec<String> {
        stored.volumes.difference(&self.volumes).cloned().collect()
    }

    /// The volumes that are in a record, and not stored.
    pub fn missing(&self, stored: &Stored) -> Vec<String> {
        self.volumes.difference(&stored.volumes).cloned().collect()
    }
}

pub fn marker_in(record: &Record) -> Option<String> {
    if let Record::Identity(identity) = record { identity.data_marker.clone() } else { None }
}

/// May hang. It writes only beside the right marker, and so never into a bare mount point.
pub fn write_count(dir: &Path, marker: &str, count: Count) -> std::io::Result<()> {
    if local::Identity::found_in(dir).as_deref() != Some(marker) {
        return Ok(());
    }
    count.write(&dir.join(COUNT_FILE))
}

/// Writes the latest count to a data directory, on a thread that the engine never waits for.
pub struct CountWriter {
    dir: PathBuf,
    /// What is yet to be written. While there is something, one job is queued, however long the disk hangs.
    pending: Arc<Mutex<Option<Count>>>,
    pool: Pool,
}

impl CountWriter {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir, pending: Arc::default(), pool: Pool::new("data-dir", 1) }
    }

    pub fn write(&self, marker: &str, count: Count) {
        if self.pending.lock().replace(count).is_some() {
            return;
        }
        let (dir, marker, pending) = (self.dir.clone(), marker.to_owned(), self.pending.clone());
        self.pool.run(Box::new(move || {
            let Some(count) = pending.lock().take() else { return };
            if let Err(error) = write_count(&dir, &marker, count) {
                log::debug!("cannot write the count in {}: {error}", dir.display());
            }
        }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Id;

    fn count(machine: u64, changes: u64) -> Count {
        Count { machine: Some(Id(machine)), changes }
    }

    fn stored(count: Option<Count>, volumes: &[&str]) -> Stored {
        Stored { marker: Some("m".into()), count, volumes: volumes.iter().map(|id| id.to_string()).collect() }
    }

    #[test]
    fn records_that_have_used_the_directory_are_judged_by_its_count() {
        let volumes = ["a".to_owned()].into();
        let expected = Expected { marker: Some("m".into()), count: count(1, 5), volumes, name_prefix: None };
        for (found, verdict) in [
            (stored(Some(count(1, 5)), &["a", "deregistered"]), Verdict::InStep),
            (stored(Some(count(1, 4)), &["a"]), Verdict::InStep),
            (stored(None, &["a", "deregistered"]), Verdict::InStep),
            (stored(Some(count(1, 6)), &["a"]), Verdict::Newer),
            (stored(Some(count(2, 9)), &["a"]), Verdict::InStep),
            (stored(Some(count(2, 1)), &["a", "b"]), Verdict::Foreign),
            (stored(Some(count(2, 1)), &[]), Verdict::Foreign),
            (Stored::default(), Verdict::Absent),
        ] {
            assert_eq!(expected.judge(&found), verdict, "{found:?}");
        }
    }

    #[test]
    fn empty_records_go_only_with_volumes_that_their_names_find_again() {
        let mut expected = Expected::default();
        assert_eq!(expected.judge(&Stored::default()), Verdict::InStep);
        assert_eq!(expected.judge(&stored(None, &[])), Verdict::InStep);
        assert_eq!(expected.judge(&stored(Some(count(1, 0)), &[])), Verdict::Foreign);
        assert_eq!(expected.judge(&stored(None, &["SN1-db"])), Verdict::Foreign);
        expected.name_prefix = Some("SN1-".into());
        assert_eq!(expected.judge(&stored(Some(count(1, 5)), &["SN1-db"])), Verdict::InStep);
        assert_eq!(expected.judge(&stored(None, &["SN1-db", "older"])), Verdict::Foreign);
    }
}
