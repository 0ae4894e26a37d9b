//! Brings the records of a machine that ran on its own into the cluster, with their ids, so that no mount is disturbed.
//!
//! The records leave the node's own database only once etcd has all of them. Until then the node takes nothing up or
//! down, and an agent that has crashed sends what is still missing.

use std::sync::Arc;

use crate::manager::{Catalog, Refusal, import};
use crate::model::{Change, Imported, Key, Lifecycle, Phase, PluginName, Record, Request};
use crate::node::Node;

pub struct Import {
    /// The sources of copies and snapshots come first, and schedules last.
    records: Vec<Imported>,
    /// The mount requests that waited in line, in their order.
    line: Vec<Request>,
    keys: Vec<Key>,
}

impl Import {
    /// `None` if there is nothing to import.
    pub fn new(stored: &[Record], node: &Node) -> Option<Self> {
        let pin = |lifecycle: &mut Lifecycle, plugin: &PluginName| {
            // The data of a plugin that is no longer configured can only be looked for here.
            let is_shared = node.plugins().any(|(config, _)| config.name == *plugin && !config.node_local);
            lifecycle.home = (!is_shared).then(|| node.machine().name.clone());
        };
        let (mut records, mut schedules, mut line, mut keys) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for record in stored {
            match record {
                Record::Volume(volume) => {
                    let mut volume = Arc::unwrap_or_clone(Arc::clone(volume));
                    pin(&mut volume.lifecycle, &volume.spec.plugin);
                    records.push((volume.lifecycle.phase != Phase::Ready, Imported::Volume(Box::new(volume))));
                }
                Record::Snapshot(snapshot) => {
                    let mut snapshot = Arc::unwrap_or_clone(Arc::clone(snapshot));
                    pin(&mut snapshot.lifecycle, &snapshot.plugin);
                    records.push((snapshot.lifecycle.phase != Phase::Ready, Imported::Snapshot(Box::new(snapshot))));
                }
                Record::Schedule(schedule) => schedules.push(Imported::Schedule(Box::new((**schedule).clone()))),
                Record::Queued(queued) => line.push(queued),
                Record::Node(_) => {}
                _ => continue,
            }
            keys.push(record.key());
        }
        records.sort_by_key(|(is_unfinished, _)| *is_unfinished);
        line.sort_by_key(|queued| queued.position);
        let line = line.iter().map(|it| Request::Mount { mount_request: it.mount_request.clone(), queue: true });
        let import = Self {
            records: records.into_iter().map(|(_, it)| it).chain(schedules).collect(),
            line: line.collect(),
            keys,
        };
        (!import.records.is_empty() || !import.line.is_empty()).then_some(import)
    }

    /// Nothing is sent while any record would be refused, so that the machine can still go back to being on its own.
    pub fn obstacle(&self, catalog: &Catalog) -> Option<Refusal> {
        let outdated = catalog.outdated_node().cloned().map(Refusal::NodeOutdated);
        outdated.or_else(|| self.records.iter().find_map(|record| import::check(catalog, record).err()))
    }

    /// What to send once all earlier requests have been answered. Empty when the import is complete.
    pub fn next_requests(&mut self, catalog: &Catalog) -> Vec<Request> {
        self.records.retain(|record| !import::is_there(catalog, record));
        if self.records.is_empty() {
            return std::mem::take(&mut self.line);
        }
        self.records.iter().cloned().map(Request::Import).collect()
    }

    pub fn deletions(&self) -> impl Iterator<Item = Change> {
        self.keys.iter().cloned().map(Change::Delete)
    }
}
