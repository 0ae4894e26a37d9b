//! All of this node's workers, and which of them wait for a look, a timer or a commit.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::volume::VolumeMounts;
use super::worker::{Persist, Worker};
use crate::model::{Change, ExternalId, Key, NodeName, Record, RecordId, Volume, VolumeId, VolumeName};
use crate::timer::Wheel;

#[derive(Default)]
pub struct Workers {
    all: BTreeMap<RecordId, Box<Worker>>,
    timers: Wheel<RecordId>,
    /// They must be looked at again.
    stale: BTreeSet<RecordId>,
    /// Their step waits for the lease, for a call on another volume, or for a leftover to go.
    held_back: BTreeSet<RecordId>,
    /// Their record has changed since the last commit, or is gone.
    unconfirmed: BTreeSet<RecordId>,
    /// Their mount record has changed since the last commit.
    unsaved: BTreeMap<VolumeId, Persist>,
    leftovers: BTreeSet<(Leftover, RecordId)>,
}

/// What a worker still has of a volume whose record has gone.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Leftover {
    /// By the plugin's id for the volume.
    PluginPaths(ExternalId),
    /// By the name that is in their paths.
    Binds(VolumeName),
}

impl Workers {
    pub fn get(&self, id: RecordId) -> Option<&Worker> {
        self.all.get(&id).map(Box::as_ref)
    }

    pub fn iter(&self) -> impl Iterator<Item = (RecordId, &Worker)> {
        self.all.iter().map(|(id, worker)| (*id, worker.as_ref()))
    }

    pub fn mounts(&self, volume: VolumeId) -> Option<&VolumeMounts> {
        self.get(volume)?.mounts()
    }

    /// A worker that is changed is looked at again.
    pub fn change(&mut self, id: RecordId) -> Option<&mut Worker> {
        let worker = self.all.get_mut(&id)?;
        self.stale.insert(id);
        Some(worker)
    }

    pub fn change_or_add(&mut self, id: RecordId) -> &mut Worker {
        self.stale.insert(id);
        self.all.entry(id).or_insert_with(|| Box::new(Worker::new(id, None)))
    }

    /// Takes a worker out, so that it can be changed while the rest of the node is read.
    pub fn take(&mut self, id: RecordId) -> Option<Box<Worker>> {
        self.all.remove(&id)
    }

    pub fn put(&mut self, id: RecordId, worker: Box<Worker>) {
        if let Some(mounts) = worker.mounts() {
            if let Some(external_id) = mounts.external_id() {
                let is_left = !worker.is_assigned() && mounts.has_plugin_paths();
                self.set_leftover(Leftover::PluginPaths(external_id.clone()), id, is_left);
            }
            let is_left = !worker.is_assigned() && mounts.claims().next().is_some();
            self.set_leftover(Leftover::Binds(mounts.name().clone()), id, is_left);
        }
        self.all.insert(id, worker);
    }

    fn set_leftover(&mut self, leftover: Leftover, id: RecordId, is_left: bool) {
        if is_left {
            self.leftovers.insert((leftover, id));
        } else if self.leftovers.remove(&(leftover, id)) {
            self.release_held_back();
        }
    }

    fn with_leftover(&self, leftover: Leftover) -> impl Iterator<Item = (RecordId, &Worker)> {
        let entries = self.leftovers.range((leftover.clone(), RecordId::MIN)..=(leftover, RecordId::MAX));
        entries.filter_map(|(_, id)| Some((*id, self.get(*id)?)))
    }

    /// Whether this volume is still up under an earlier record, as when it was registered anew while the node was away,
    /// or an earlier volume of its name has yet to be unmounted from its paths.
    pub fn has_leftover_of(&self, volume: &Volume) -> bool {
        let mut same_name = self.with_leftover(Leftover::Binds(volume.name.clone()));
        if same_name.any(|(id, other)| id != volume.id && other.claims().next().is_some()) {
            return true;
        }
        let Some(external_id) = volume.external_id() else { return false };
        let mut same_id = self.with_leftover(Leftover::PluginPaths(external_id.clone()));
        same_id.any(|(_, other)| other.plugin() == Some(&volume.spec.plugin))
    }

    pub fn mark_stale(&mut self, ids: impl IntoIterator<Item = RecordId>) {
        self.stale.extend(ids);
    }

    pub fn mark_all_stale(&mut self) {
        self.stale.extend(self.all.keys());
    }

    pub fn pop_stale(&mut self) -> Option<RecordId> {
        self.stale.pop_first()
    }

    pub fn has_stale(&self) -> bool {
        !self.stale.is_empty()
    }

    pub fn hold_back(&mut self, id: RecordId) {
        self.held_back.insert(id);
    }

    pub fn release_held_back(&mut self) {
        self.stale.append(&mut self.held_back);
    }

    pub fn set_timer(&mut self, id: RecordId, due: Option<Duration>) {
        match due {
            Some(due) => self.timers.set(id, due),
            None => self.timers.cancel(&id),
        }
    }

    pub fn advance(&mut self, now: Duration) {
        for id in self.timers.expire(now) {
            self.change(id).into_iter().for_each(Worker::handle_timer);
        }
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.timers.next_deadline()
    }

    pub fn mark_unsaved(&mut self, id: VolumeId, when: Persist) {
        if when != Persist::Unchanged && !self.must_save(id) {
            self.unsaved.insert(id, when);
        }
    }

    /// Whether its next step waits for a commit.
    pub fn must_save(&self, id: VolumeId) -> bool {
        self.unsaved.get(&id) == Some(&Persist::BeforeNextStep)
    }

    pub fn unsaved(&self) -> impl Iterator<Item = VolumeId> {
        self.unsaved.keys().copied()
    }

    pub fn must_save_any(&self) -> bool {
        self.unsaved.values().any(|when| *when == Persist::BeforeNextStep)
    }

    pub fn changes(&self) -> impl Iterator<Item = Change> {
        self.unsaved.keys().map(|id| match self.mounts(*id).and_then(VolumeMounts::record) {
            Some(record) => Change::Put(Record::Mount(Arc::new(record))),
            None => Change::Delete(Key::Mount(*id)),
        })
    }

    pub fn saved(&mut self) {
        self.unsaved.clear();
    }

    pub fn mark_unconfirmed(&mut self, id: RecordId) {
        self.unconfirmed.insert(id);
    }

    /// The assigned records are stored. Drops the workers that have nothing left, and gives their ids.
    pub fn confirm(&mut self, node: &NodeName) -> Vec<RecordId> {
        let mut dropped = Vec::new();
        for id in std::mem::take(&mut self.unconfirmed) {
            let Some(worker) = self.all.get_mut(&id) else { continue };
            if worker.confirm(node) {
                self.stale.insert(id);
            } else if worker.prune() {
                self.all.remove(&id);
                self.timers.cancel(&id);
                dropped.push(id);
            }
        }
        dropped
    }

    /// The assigned records could not be stored.
    pub fn cancel_repairs(&mut self) {
        for id in &self.unconfirmed {
            if let Some(worker) = self.all.get_mut(id) {
                worker.cancel_repairs();
                self.stale.insert(*id);
            }
        }
    }
}
