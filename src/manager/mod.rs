//! The controller's side: volumes, snapshots, claims, placement and attachments.
//!
//! The manager is pure. Requests and reports change what is wanted or known; [`Manager::step`] then moves one
//! record toward what is wanted, deciding from that record alone. Nodes read their work from the records.
//!
//! The public modules only read a [`Catalog`], so every node can use them. The others change it, through a [`Journal`].

mod attachments;
mod auto_grow;
pub mod capabilities;
mod catalog;
mod claims;
mod controller_ops;
mod create_request;
mod csi_names;
mod declarations;
mod docker;
pub mod etcd_restore;
mod failure_moves;
#[cfg(test)]
pub mod fixtures;
pub mod goals;
pub mod import;
mod index;
mod journal;
mod lifecycle;
mod mounts;
mod moves;
mod nodes;
mod obstacle;
mod pending_changes;
pub mod plan;
mod quiescing;
mod reasons;
mod rename;
mod restore;
mod retention;
pub mod schedule_status;
pub mod scheduler;
mod schedules;
mod senders;
mod silent_nodes;
mod snapshot_readers;
mod snapshot_replacement;
mod snapshots;
pub mod status;
pub mod successors;
mod timetable;
mod unimplemented;
mod volume_requests;
mod volumes;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::model::{
    Accepted, Change, Key, NewSnapshot, NodeName, NodeVerb, Notice, Record, Request, SecretName, VolumeId, WallClock,
};
pub use catalog::Catalog;
use failure_moves::FailureMoves;
pub use goals::Progress;
use journal::Journal;
use nodes::Roster;
pub use obstacle::{Obstacle, Obstacles, Rule};
pub use plan::{Conflict, Plan, PlannedChange};
pub use reasons::{Dropped, Note, Purpose, Refusal, Title, Unmet, Waiting};
use senders::Senders;
use silent_nodes::SilentNodes;
use timetable::Timetable;
use unimplemented::Unimplemented;

pub struct Manager {
    journal: Journal,
    silent: SilentNodes,
    roster: Roster,
    timetable: Timetable,
    unimplemented: Unimplemented,
    senders: Senders,
    failure_moves: FailureMoves,
    /// The volumes that the end of a restore of etcd has yet to look at.
    unchecked: Option<Vec<VolumeId>>,
    /// A node has returned or the leader has changed, so a failover may be what has parted a consumer's volumes.
    may_gather_again: bool,
    name_prefix: Option<String>,
}

impl Manager {
    /// Takes over, and resumes whatever the records say is unfinished.
    pub fn new(catalog: Catalog, here: NodeName, name_prefix: Option<String>, seed: u64, now: Duration) -> Self {
        let silent = SilentNodes::new(&catalog, now);
        let mut roster = Roster::default();
        roster.review_all(&catalog);
        Self {
            journal: Journal::new(catalog, seed),
            silent,
            roster,
            unimplemented: Unimplemented::default(),
            timetable: Timetable::default(),
            senders: Senders::new(here, now),
            failure_moves: FailureMoves::default(),
            unchecked: None,
            may_gather_again: true,
            name_prefix,
        }
    }

    pub fn catalog(&self) -> &Catalog {
        self.journal.catalog()
    }

    pub fn advance(&mut self, now: Duration) {
        self.failure_moves.advance(now);
        for id in self.silent.advance(now).into_iter().chain(self.senders.advance(now)) {
            self.journal.mark_stale(id);
        }
    }

    pub fn wall_clock(&self) -> WallClock {
        self.timetable.clock()
    }

    /// Must come before the first step.
    pub fn set_wall_clock(&mut self, clock: WallClock) {
        for schedule in self.timetable.advance(clock) {
            self.journal.mark_schedule_stale(schedule);
        }
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        [self.silent.next_deadline(), self.senders.next_deadline(), self.timetable.next_deadline()]
            .into_iter()
            .flatten()
            .min()
    }

    /// Accepts a request that came to the node `from`, or refuses it and changes nothing.
    pub fn handle_request(&mut self, from: &NodeName, request: Request) -> Result<Accepted, Refusal> {
        let journal = &mut self.journal;
        let prefix = self.name_prefix.as_deref();
        let is_restored = journal.catalog().open_restore().is_some();
        let now = self.timetable.now();
        match request {
            Request::AcceptRestore => etcd_restore::accept(journal),
            Request::Adopt(volume) => {
                etcd_restore::adopt(journal, from, *volume);
                Ok(Accepted::default())
            }
            Request::AllAdopted => {
                etcd_restore::all_adopted(journal, from);
                Ok(Accepted::default())
            }
            Request::Node { name, verb: verb @ (NodeVerb::Fence | NodeVerb::ForceFence) } if is_restored => {
                etcd_restore::fence(journal, name, verb == NodeVerb::ForceFence)
            }
            _ if is_restored => Err(Refusal::RestoreOpen),
            Request::Import(record) => import::import(journal, record),
            Request::Move { consumer, node } => moves::request(journal, consumer, node),
            Request::CreateVolume { name, spec } => volume_requests::create(journal, prefix, from, name, *spec),
            Request::DeleteVolume { name } => volume_requests::delete(journal, name),
            Request::Deregister { name, force } => volume_requests::deregister(journal, name, force),
            Request::Expand { name, size } => pending_changes::expand(journal, name, size),
            Request::Modify { name, params } => pending_changes::modify(journal, name, params),
            Request::Update { name, update } => volume_requests::update(journal, name, update),
            Request::Retry { name } => volume_requests::retry(journal, name),
            Request::Remount { name } => volume_requests::remount(journal, name),
            Request::Mount { mount_request, queue } => {
                snapshot_readers::mount(journal, prefix, from, mount_request, queue)
            }
            Request::Unmount { consumer, node, volumes, assume_gone } => {
                Ok(mounts::unmount(journal, consumer, node, volumes, assume_gone))
            }
            Request::Dequeue(id) => {
                journal.delete(Key::Queued(id));
                Ok(Accepted::default())
            }
            Request::CreateSnapshot { name, volumes, is_group, params, secrets } => {
                snapshots::create(journal, prefix, NewSnapshot { name, volumes, is_group, params, secrets }, now)
            }
            Request::ReplaceSnapshot(asked) => snapshot_replacement::replace(journal, prefix, asked, now),
            Request::ProtectSnapshot { name, protected } => snapshots::protect(journal, name, protected),
            Request::RestoreVolume(asked) => restore::begin(journal, prefix, from, asked, now),
            Request::RenameVolume { name, new_name } => rename::rename(journal, prefix, name, new_name),
            Request::SetSchedule { name, spec, declarer } => schedules::set(journal, name, *spec, declarer, now),
            Request::RunSchedule(name) => schedules::run_now(journal, prefix, name, now),
            Request::DeleteSchedule { name, declarer } => Ok(schedules::remove(journal, name, declarer)),
            Request::DeleteSnapshot { name, forget } => snapshots::delete(journal, name, forget),
            Request::Node { name, verb } => self.roster.handle_request(journal, &mut self.silent, name, verb),
            Request::Docker(request) => docker::handle_request(journal, prefix, from, request),
            Request::PutSecret(secret) => {
                journal.put(Record::Secret(Arc::new(secret)));
                Ok(Accepted::default())
            }
            Request::DeleteSecret(name) => delete_secret(journal, name),
        }
    }

    /// For a machine on its own whose name has changed.
    pub fn take_over_aliases(&mut self, here: &NodeName) {
        docker::move_aliases_to(&mut self.journal, here);
    }

    /// Takes in what a node has said: a report, its presence, or another record of its own.
    pub fn observe(&mut self, change: Change) {
        let key = change.key();
        if let Change::Put(Record::Presence(presence)) = &change {
            self.unimplemented.handle_presence(self.journal.catalog(), presence);
            self.may_gather_again |= self.catalog().presence(&presence.name).is_none();
            self.senders.start_over().for_each(|id| self.journal.mark_stale(id));
        }
        self.journal.observe(change);
        let Key::Presence(node) = key else { return };
        if self.catalog().presence(&node).is_some() {
            self.silent.forget(&node);
            self.roster.review(node);
        } else {
            self.silent.miss(node);
        }
    }

    /// Takes one step, whose changes belong in one transaction. False if there was none to take.
    pub fn step(&mut self) -> bool {
        let journal = &mut self.journal;
        if self.roster.enrol_one(journal) || self.unimplemented.retry_one(journal) {
            return true;
        }
        if journal.catalog().open_restore().is_some() {
            return etcd_restore::step(journal, &mut self.unchecked);
        }
        if let Some(id) = journal.take_stale() {
            snapshot_readers::reconcile(journal, id);
            volumes::reconcile(journal, &mut self.silent, &mut self.senders, id);
            self.failure_moves.reconcile(journal, id);
            snapshots::reconcile(journal, &mut self.silent, &mut self.senders, id);
            snapshot_replacement::reconcile(journal, id);
            restore::reconcile(journal, id);
            return true;
        }
        if schedules::step(journal, &mut self.timetable, self.name_prefix.as_deref()) {
            return true;
        }
        self.may_gather_again = self.may_gather_again && moves::allow_another_gathering(journal);
        self.may_gather_again
            || nodes::readmit_one(journal)
            || mounts::serve_line(journal)
            || nodes::end_one_fence(journal)
            || self.roster.delete_one_leftover(journal)
    }

    /// The keys that have changed since the last call.
    pub fn take_touched(&mut self) -> BTreeSet<Key> {
        self.journal.take_touched()
    }

    /// The changes hold only if these nodes are still silent when they are stored.
    pub fn take_presumed_silent(&mut self) -> BTreeSet<NodeName> {
        self.silent.take_presumed()
    }

    /// What must be stored for all steps so far to last.
    pub fn changes(&self) -> Vec<Change> {
        self.journal.changes()
    }

    /// The changes are stored. Gives what their keys held before, and the notices that go with them.
    pub fn confirm(&mut self) -> (BTreeMap<Key, Option<Record>>, Vec<Notice>) {
        self.journal.confirm()
    }

    /// The changes could not be stored. Requests are forgotten; steps will be taken again.
    pub fn roll_back(&mut self) {
        self.journal.roll_back();
        self.roster.review_all(self.journal.catalog());
    }
}

fn delete_secret(journal: &mut Journal, name: SecretName) -> Result<Accepted, Refusal> {
    let users = journal.catalog().secret_users(&name);
    if !users.is_empty() {
        return Err(Refusal::SecretInUse(name, users));
    }
    journal.delete(Key::Secret(name));
    Ok(Accepted::default())
}
