//! The agent's state: the database, and what each commit leaves outside it to tell an older state by.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::data_dir::{CountWriter, marker_in};
use crate::config::Config;
use crate::model::{Change, CommitError, PluginName, Record, Store};
use crate::store::{Copies, Count, Database};

pub struct State {
    database: Database,
    copies: Copies,
    /// Set once the data directory has been found in step. Until then its count and ours stand still, so that no
    /// amount of other work lets old records catch up with it.
    data_dir: Option<CountWriter>,
    data_marker: Option<String>,
    /// Changes to every pool are counted in the directory of the first.
    pools: BTreeSet<PluginName>,
}

impl State {
    pub fn new(database: Database, records: &[Record], config: &Config) -> Self {
        let copies = Copies::within(&config.run_dir);
        if let Err(error) = copies.reset(records, database.count()) {
            log::warn!("cannot write in {}: {error}; an older state may go unnoticed", config.run_dir.display());
        }
        let pools = [PluginName::local()].into_iter().chain(records.iter().flat_map(pools_in)).collect();
        Self { database, copies, data_dir: None, data_marker: records.iter().find_map(marker_in), pools }
    }

    /// The data directory, which holds this count, has been found in step.
    pub fn count_in(&mut self, data_dir: PathBuf, found: Option<Count>) {
        self.data_dir.get_or_insert_with(|| CountWriter::new(data_dir));
        if found != Some(self.database.local_count()) {
            self.write_local_count();
        }
    }

    fn write_local_count(&self) {
        if let (Some(writer), Some(marker)) = (&self.data_dir, &self.data_marker) {
            writer.write(marker, self.database.local_count());
        }
    }

    pub fn close(self) {
        self.database.close();
    }
}

impl Store for State {
    fn commit(&mut self, changes: &[Change]) -> Result<(), CommitError> {
        let put = || changes.iter().filter_map(|it| if let Change::Put(record) = it { Some(record) } else { None });
        self.pools.extend(put().flat_map(pools_in));
        let is_local = self.data_dir.is_some() && put().filter_map(plugin_of).any(|it| self.pools.contains(it));
        let bodies = self.database.store(changes, is_local)?;
        if let Err(error) = self.copies.follow(changes, bodies, self.database.count()) {
            log::debug!("cannot copy a commit to run_dir: {error}");
        }
        // Records that take up a data directory put their own count in place of any other's.
        let takes_up = self.data_marker.is_none() && put().any(|record| marker_in(record).is_some());
        if takes_up {
            self.data_marker = put().find_map(marker_in);
        }
        if is_local || takes_up {
            self.write_local_count();
        }
        Ok(())
    }
}

fn pools_in(record: &Record) -> Vec<PluginName> {
    if let Record::Identity(identity) = record { identity.pool_markers.keys().cloned().collect() } else { Vec::new() }
}

fn plugin_of(record: &Record) -> Option<&PluginName> {
    match record {
        Record::Volume(volume) => Some(&volume.spec.plugin),
        Record::Snapshot(snapshot) => Some(&snapshot.plugin),
        _ => None,
    }
}
