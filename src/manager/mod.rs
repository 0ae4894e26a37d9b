//! The controller's side: volumes, snapshots, claims, placement and attachments.
//!
//! The manager is pure. Requests and reports change what is wanted or known; [`Manager::step`] then moves one
//! record toward what is wanted, deciding from that record alone. Nodes read their work from the records.

mod activity;
mod attachments;
mod catalog;
mod claims;
mod controller_ops;
mod goals;
mod index;
mod mounts;
mod nodes;
mod obstacle;
mod pending_changes;
mod plan;
mod profile;
mod scheduler;
mod snapshots;
mod volume_life;
mod volume_requests;
mod wording;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

pub use catalog::Catalog;
pub use goals::Progress;
pub use wording::{lacks, listing, no_such_volume};

use crate::model::{Accepted, Change, Goal, Id, Key, Name, Notice, Random, Record, Refusal, Request, Volume};
use crate::timer::Wheel;

pub struct Manager {
    catalog: Catalog,
    /// The node that it runs on, which sends controller calls if it can.
    node: Name,
    name_prefix: Option<String>,
    random: Random,
    now: Duration,
    /// Volumes and snapshots that may have a step to take.
    stale: BTreeSet<Id>,
    /// Where in the line to look for a mount request that now fits.
    line_from: Option<u64>,
    /// Nodes whose record may be behind their presence.
    heard: BTreeSet<Name>,
    /// When each silent node was first missed.
    missed: BTreeMap<Name, Duration>,
    /// Nodes whose calls were taken to have ended because they are silent.
    presumed_silent: BTreeSet<Name>,
    /// Reports of removed nodes.
    leftovers: Vec<Key>,
    timers: Wheel<Id>,
    /// What each changed key held before.
    journal: BTreeMap<Key, Option<Record>>,
    /// Keys changed since [`Self::take_touched`].
    touched: BTreeSet<Key>,
    notices: Vec<Notice>,
}

impl Manager {
    /// Takes over, and resumes whatever the records say is unfinished.
    pub fn new(catalog: Catalog, node: Name, name_prefix: Option<String>, seed: u64, now: Duration) -> Self {
        let silent = catalog.nodes().filter(|node| catalog.presence(&node.name).is_none());
        let mut manager = Self {
            missed: silent.map(|node| (node.name.clone(), now)).collect(),
            heard: catalog.presences().map(|presence| presence.name.clone()).collect(),
            catalog,
            node,
            name_prefix,
            random: Random(seed),
            now,
            stale: BTreeSet::new(),
            line_from: None,
            presumed_silent: BTreeSet::new(),
            leftovers: Vec::new(),
            timers: Wheel::default(),
            journal: BTreeMap::new(),
            touched: BTreeSet::new(),
            notices: Vec::new(),
        };
        manager.review_everything();
        manager
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    pub fn advance(&mut self, now: Duration) {
        self.now = now;
        self.stale.extend(self.timers.expire(now));
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.timers.next_deadline()
    }

    /// Accepts a request that came to the node `from`, or refuses it and changes nothing.
    pub fn request(&mut self, from: &Name, request: Request) -> Result<Accepted, Refusal> {
        match request {
            Request::CreateVolume { name, spec } => self.create_volume(from, name, *spec),
            Request::DeleteVolume { name } => self.delete_volume(&name),
            Request::Deregister { name, force } => self.deregister(&name, force),
            Request::Expand { name, size } => self.expand(&name, size),
            Request::Modify { name, params } => self.modify(&name, params),
            Request::Update { name, update } => self.update(&name, update),
            Request::Retry { name } => self.retry(&name),
            Request::Remount { name } => self.remount(&name),
            Request::Mount { mount_request, queue } => self.mount(mount_request, queue),
            Request::Unmount { consumer, node, volumes, assume_gone } => {
                self.unmount(&consumer, &node, &volumes, assume_gone)
            }
            Request::Dequeue(id) => {
                self.write(Change::Delete(Key::Queued(id)));
                Ok(Accepted::default())
            }
            Request::CreateSnapshot { name, volumes, is_group, params, secrets } => {
                self.create_snapshot(name, &volumes, is_group, params, secrets)
            }
            Request::DeleteSnapshot { name, forget } => self.delete_snapshot(&name, forget),
            Request::Node { name, verb } => self.direct_node(&name, verb),
            Request::PutSecret(secret) => {
                self.write(Change::Put(Record::Secret(Arc::new(secret))));
                Ok(Accepted::default())
            }
            Request::DeleteSecret(name) => self.delete_secret(name),
        }
    }

    /// Takes in what a node has said: a report, or its presence.
    pub fn observe(&mut self, change: Change) {
        let key = change.key();
        self.catalog.apply(change);
        match key {
            Key::Report(subject, _) => drop(self.stale.insert(subject)),
            Key::Presence(node) => {
                if self.catalog.presence(&node).is_some() {
                    self.missed.remove(&node);
                    self.heard.insert(node);
                } else {
                    self.missed.entry(node).or_insert(self.now);
                }
                self.review_everything();
            }
            _ => {}
        }
    }

    /// Takes one step, whose changes belong in one transaction. False if there was none to take.
    pub fn step(&mut self) -> bool {
        if self.enrol_node() {
            return true;
        }
        if let Some(id) = self.stale.pop_first() {
            self.reconcile_volume(id);
            self.reconcile_snapshot(id);
            return true;
        }
        self.readmit_node() || self.serve_line() || self.sweep_report()
    }

    /// The keys that have changed since the last call.
    pub fn take_touched(&mut self) -> BTreeSet<Key> {
        std::mem::take(&mut self.touched)
    }

    /// The changes hold only if these nodes are still silent when they are stored.
    pub fn take_presumed_silent(&mut self) -> BTreeSet<Name> {
        std::mem::take(&mut self.presumed_silent)
    }

    /// What must be stored for all steps so far to last.
    pub fn changes(&self) -> Vec<Change> {
        let changed = self.journal.iter().map(|(key, old)| (key, old, self.catalog.get(key)));
        changed
            .filter(|(_, old, new)| *old != new)
            .map(|(key, _, new)| new.map_or_else(|| Change::Delete(key.clone()), Change::Put))
            .collect()
    }

    /// The changes are stored. Gives what their keys held before, and the notices that go with them.
    pub fn confirm(&mut self) -> (BTreeMap<Key, Option<Record>>, Vec<Notice>) {
        self.catalog.post(&self.notices);
        (std::mem::take(&mut self.journal), std::mem::take(&mut self.notices))
    }

    /// The changes could not be stored. Requests are forgotten; steps will be taken again.
    pub fn roll_back(&mut self) {
        for (key, old) in std::mem::take(&mut self.journal) {
            self.catalog.apply(old.map_or_else(|| Change::Delete(key.clone()), Change::Put));
            self.touched.insert(key);
        }
        self.notices.clear();
        self.heard.extend(self.catalog.presences().map(|presence| presence.name.clone()));
        self.review_everything();
    }

    fn write(&mut self, change: Change) {
        let key = change.key();
        let old = self.catalog.apply(change);
        if old == self.catalog.get(&key) {
            return;
        }
        match (&key, &old) {
            (Key::Volume(id) | Key::Snapshot(id), _) => {
                self.stale.insert(*id);
                self.stale.extend(self.catalog.dependents(*id));
                let old = match &old {
                    Some(Record::Volume(old)) => Some(&**old),
                    _ => None,
                };
                if frees_something(old, self.catalog.volume(*id).map(|new| &**new)) {
                    self.line_from = Some(0);
                }
            }
            (Key::Queued(id), _) => {
                let position = self.catalog.queued(*id).map(|queued| queued.position);
                self.line_from = self.line_from.into_iter().chain(position).min();
            }
            (Key::Node(_), _) => self.review_everything(),
            _ => {}
        }
        self.journal.entry(key.clone()).or_insert(old);
        self.touched.insert(key);
    }

    fn put_volume(&mut self, volume: Volume) {
        self.write(Change::Put(Record::Volume(Arc::new(volume))));
    }

    fn notify(&mut self, subject: Id, reason: String) {
        self.notices.push(Notice { subject, reason });
    }

    fn review_everything(&mut self) {
        self.stale.extend(self.catalog.unfinished());
        self.line_from = Some(0);
    }

    fn delete_secret(&mut self, name: Name) -> Result<Accepted, Refusal> {
        let users = self.catalog.secret_users(&name);
        if !users.is_empty() {
            return Err(format!("secret {name} is used by {}; remove or update them first", listing(users)));
        }
        self.write(Change::Delete(Key::Secret(name)));
        Ok(Accepted::default())
    }
}

/// Whether a mount request that did not fit before this change might fit after it.
fn frees_something(old: Option<&Volume>, new: Option<&Volume>) -> bool {
    let (Some(old), Some(new)) = (old, new) else { return new.is_some() || old.is_some_and(|old| !old.is_idle()) };
    new.claims.len() < old.claims.len()
        || new.attachments.len() < old.attachments.len()
        || (new.availability, new.lifecycle.phase, &new.spec.group)
            != (old.availability, old.lifecycle.phase, &old.spec.group)
}

fn awaiting(goal: Goal) -> Result<Accepted, Refusal> {
    Ok(Accepted { goals: vec![goal], notes: Vec::new() })
}

fn nothing_to_do(note: String) -> Result<Accepted, Refusal> {
    Ok(Accepted { goals: Vec::new(), notes: vec![note] })
}
