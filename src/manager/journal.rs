//! The catalog with the changes that are not stored yet. Every write goes through here, so that it can be undone, and
//! so that the records it affects are looked at again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::catalog::Catalog;
use super::reasons::Dropped;
use crate::model::{
    Change, Id, Intent, Key, Notice, Random, Record, RecordId, ScheduleName, Snapshot, Source, Temporary, Volume,
};

pub struct Journal {
    catalog: Catalog,
    /// What each changed key held before.
    undo: BTreeMap<Key, Option<Record>>,
    /// Keys changed since [`Self::take_touched`].
    touched: BTreeSet<Key>,
    notices: Vec<Notice>,
    /// Volumes and snapshots that may have a step to take.
    stale: BTreeSet<RecordId>,
    stale_schedules: BTreeSet<ScheduleName>,
    /// Where in the line to look for a mount request that now fits.
    line_from: Option<u64>,
    random: Random,
}

impl Journal {
    pub fn new(catalog: Catalog, seed: u64) -> Self {
        Self {
            undo: BTreeMap::new(),
            touched: BTreeSet::new(),
            notices: Vec::new(),
            stale: catalog.unfinished().collect(),
            stale_schedules: catalog.schedules_after("").map(|schedule| schedule.name.clone()).collect(),
            line_from: Some(0),
            random: Random(seed),
            catalog,
        }
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    pub fn new_id<T: From<u64>>(&mut self) -> T {
        self.random.id()
    }

    pub fn put(&mut self, record: Record) {
        self.write(Change::Put(record));
    }

    pub fn put_volume(&mut self, volume: Volume) {
        self.put(Record::Volume(Arc::new(volume)));
    }

    pub fn put_snapshot(&mut self, snapshot: Snapshot) {
        self.put(Record::Snapshot(Arc::new(snapshot)));
    }

    pub fn delete(&mut self, key: Key) {
        self.write(Change::Delete(key));
    }

    /// Tells those who wait for `subject` why its work was dropped.
    pub fn notify(&mut self, subject: impl Into<Id>, reason: &Dropped) {
        self.notices.push(Notice { subject: subject.into(), reason: reason.to_string() });
    }

    /// The latest notice about `subject`, stored or not.
    pub fn notice(&self, subject: impl Into<Id>) -> Option<&str> {
        let subject = subject.into();
        let unstored = self.notices.iter().rfind(|notice| notice.subject == subject);
        unstored.map(|notice| notice.reason.as_str()).or(self.catalog.notice(subject))
    }

    /// Takes in a node's report or presence. That is the node's to store, so it is never undone.
    pub fn observe(&mut self, change: Change) {
        let key = change.key();
        self.catalog.apply(change);
        match key {
            Key::Report(subject, _) => self.mark_stale(subject),
            Key::Presence(_) => self.mark_all_stale(),
            _ => {}
        }
    }

    pub fn mark_stale(&mut self, id: RecordId) {
        self.stale.insert(id);
    }

    pub fn take_stale(&mut self) -> Option<RecordId> {
        self.stale.pop_first()
    }

    pub fn mark_schedule_stale(&mut self, name: ScheduleName) {
        self.stale_schedules.insert(name);
    }

    pub fn take_stale_schedule(&mut self) -> Option<ScheduleName> {
        self.stale_schedules.pop_first()
    }

    /// A mount request at this position in the line, or behind it, may fit now.
    pub fn mark_line_stale(&mut self, position: u64) {
        self.line_from = Some(self.line_from.map_or(position, |earlier| earlier.min(position)));
    }

    pub fn take_stale_line(&mut self) -> Option<u64> {
        self.line_from.take()
    }

    pub fn take_touched(&mut self) -> BTreeSet<Key> {
        std::mem::take(&mut self.touched)
    }

    pub fn changes(&self) -> Vec<Change> {
        let mut changes = Vec::new();
        for (key, old) in &self.undo {
            let new = self.catalog.get(key);
            if new != *old {
                changes.push(change_to(key, new));
            }
        }
        changes
    }

    pub fn confirm(&mut self) -> (BTreeMap<Key, Option<Record>>, Vec<Notice>) {
        self.catalog.add_notices(&self.notices);
        (std::mem::take(&mut self.undo), std::mem::take(&mut self.notices))
    }

    pub fn roll_back(&mut self) {
        for (key, old) in std::mem::take(&mut self.undo) {
            self.catalog.apply(change_to(&key, old));
            self.touched.insert(key);
        }
        self.notices.clear();
        self.stale_schedules.extend(self.catalog.schedules_after("").map(|schedule| schedule.name.clone()));
        self.mark_all_stale();
    }

    fn write(&mut self, change: Change) {
        let key = change.key();
        let old = self.catalog.apply(change);
        let new = self.catalog.get(&key);
        if old == new {
            return;
        }
        match (&key, &new) {
            (Key::Volume(id) | Key::Snapshot(id), _) => {
                self.stale.insert(*id);
                self.stale.extend(self.catalog.dependents(*id));
                if frees_something(old.as_ref(), new.as_ref()) {
                    self.mark_line_stale(0);
                }
            }
            (_, Some(Record::Queued(queued))) => self.mark_line_stale(queued.position),
            (Key::Node(_) | Key::EtcdRestore, _) => self.mark_all_stale(),
            _ => {}
        }
        if let Some(record) = old.as_ref().or(new.as_ref()) {
            self.mark_owners_stale(record);
        }
        self.undo.entry(key.clone()).or_insert(old);
        self.touched.insert(key);
    }

    /// Marks the records that may be waiting for this one to finish, or to go.
    fn mark_owners_stale(&mut self, record: &Record) {
        match record {
            Record::Volume(volume) => {
                self.stale.extend(volume.parent);
                if let Some(Temporary::RestoreOf(restored)) = volume.temporary {
                    self.stale.insert(restored);
                }
            }
            Record::Snapshot(snapshot) => {
                self.stale.extend(snapshot.members.iter().map(|member| member.volume));
                self.stale_schedules.extend(snapshot.run.as_ref().map(|run| run.schedule.clone()));
            }
            Record::Queued(queued) => {
                for mount_spec in queued.mount_request.mount_specs.iter().filter(|it| it.snapshot.is_some()) {
                    let Source::Volume(reader) = &mount_spec.source else { continue };
                    self.stale.extend(self.catalog.volume_named(reader).map(|reader| reader.id));
                }
            }
            Record::Schedule(schedule) => self.mark_schedule_stale(schedule.name.clone()),
            _ => {}
        }
    }

    fn mark_all_stale(&mut self) {
        self.stale.extend(self.catalog.unfinished());
        self.mark_line_stale(0);
    }
}

fn change_to(key: &Key, record: Option<Record>) -> Change {
    record.map_or_else(|| Change::Delete(key.clone()), Change::Put)
}

/// Whether a mount request that did not fit before this change might fit after it.
fn frees_something(old: Option<&Record>, new: Option<&Record>) -> bool {
    match (old, new) {
        (Some(Record::Volume(old)), Some(Record::Volume(new))) => {
            // Those who could not come back to a node while all its claims were leaving can once one stays.
            let leaving = |volume: &Volume| {
                volume.claims.iter().filter(|claim| claim.intent != Intent::Hold || claim.moving_to.is_some()).count()
            };
            new.claims.len() < old.claims.len()
                || leaving(new) < leaving(old)
                || new.attachments.len() < old.attachments.len()
                || new.availability != old.availability
                || new.lifecycle.phase != old.lifecycle.phase
                || new.spec.group != old.spec.group
        }
        (None, Some(Record::Volume(_))) => true,
        (Some(Record::Volume(old)), None) => !old.is_idle(),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::manager::fixtures::{Rig, spec};

    #[test]
    fn a_roll_back_restores_the_records_and_drops_the_notices() {
        let mut rig = Rig::new();
        rig.create("db", spec());
        let volume = rig.volume("db");
        let mut journal = Journal::new(rig.catalog().clone(), 1);
        journal.delete(Key::Volume(volume.id));
        journal.notify(volume.id, &Dropped::VolumeGone(volume.name.clone()));
        assert_eq!(journal.changes(), [Change::Delete(Key::Volume(volume.id))]);
        journal.roll_back();
        assert_eq!((journal.changes(), journal.notice(volume.id)), (vec![], None));
        assert_eq!(journal.catalog().copy_of(&volume.name), Some(volume));
    }
}
