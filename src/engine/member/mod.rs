//! A node of a cluster. It knows only what etcd's watch has shown it, and acts only on that.
//!
//! A member writes as itself through its [`NodeWriter`], and, while it leads, for the manager through its
//! [`LeaderWriter`].

mod barrier;
mod fencing;
mod forwarder;
mod leader_writer;
mod node_writer;
mod replica;
mod txn_slot;

use std::collections::BTreeSet;

use log::Level;

use crate::engine::assignments::Assignments;
use crate::engine::input::{Action, ClusterSetup, Now};
use crate::engine::reasons::Outage;
use crate::engine::role::Role;
use crate::engine::updates::Updates;
use crate::manager::Catalog;
use crate::model::{
    Answer, Change, CommitError, Content, Failure, FromEtcd, Id, Identity, Key, Lease, NodeName, Query, Random, Record,
    RecordId, Request, WorkEvent,
};
use crate::node::Node;
use barrier::Barrier;
use forwarder::Forwarder;
use leader_writer::LeaderWriter;
use node_writer::NodeWriter;
use replica::Replica;
use txn_slot::TxnContext;

pub struct Member {
    name: NodeName,
    replica: Replica,
    node_writer: NodeWriter,
    leader_writer: LeaderWriter,
    forwarder: Forwarder,
    barrier: Barrier,
    assignments: Assignments,
    /// Records that have changed and that the node has not been given yet.
    unassigned: BTreeSet<Key>,
    /// The cluster that this node's mounts belong to.
    cluster: Option<Id>,
    /// etcd holds another cluster's records, or none. Following them would take every mount down.
    is_other_cluster: bool,
    lease: Option<(Lease, Now)>,
    fault: Option<String>,
    trusted_until: Now,
    random: Random,
    now: Now,
}

impl Member {
    pub fn new(setup: ClusterSetup, identity: &Identity, name_prefix: Option<String>, node: &Node, seed: u64) -> Self {
        let name = identity.node.clone();
        Self {
            replica: Replica::new(name.clone(), node.machine().session),
            node_writer: NodeWriter::default(),
            leader_writer: LeaderWriter::new(setup, name_prefix),
            forwarder: Forwarder::default(),
            barrier: Barrier::default(),
            assignments: Assignments::default(),
            unassigned: BTreeSet::new(),
            cluster: identity.cluster,
            is_other_cluster: false,
            lease: None,
            fault: None,
            trusted_until: Now::ZERO,
            random: Random(seed),
            now: Now::ZERO,
            name,
        }
    }

    fn load(&mut self, revision: i64, records: Vec<(Record, i64)>, node: &Node, updates: &mut Updates) {
        let found =
            records.iter().find_map(|(record, _)| if let Record::Cluster(id) = record { Some(*id) } else { None });
        self.leader_writer.resign();
        if !self.may_follow(found, node, updates) {
            return;
        }
        let is_first = self.replica.revision() == 0;
        let earlier_events = if is_first { updates.take_events() } else { Vec::new() };
        let changes = self.replica.differences(records);
        self.reconcile(revision, changes, updates);
        self.forwarder.handle_gap(&self.replica, updates);
        if is_first {
            // What was there before this agent started is not logged as if it had just happened.
            updates.take_events();
            updates.add_events(earlier_events);
        }
    }

    fn may_follow(&mut self, found: Option<Id>, node: &Node, updates: &mut Updates) -> bool {
        self.is_other_cluster = self.cluster.is_some() && found != self.cluster && node.has_plugin_paths();
        if self.is_other_cluster {
            self.leader_writer.resign();
            updates.log(Level::Error, "etcd", Outage::OtherCluster);
        }
        !self.is_other_cluster
    }

    /// Each change comes with the revision that made it.
    fn reconcile(&mut self, revision: i64, changes: Vec<(Change, i64)>, updates: &mut Updates) {
        self.replica.advance(revision);
        let mut before = Vec::new();
        for (change, revision) in changes {
            let key = change.key();
            self.leader_writer.observe(&change);
            self.forwarder.observe(&change, &self.name, updates);
            match &key {
                Key::Volume(_) | Key::Snapshot(_) | Key::Queued(_) | Key::Node(_) => {
                    self.unassigned.insert(key.clone());
                }
                Key::Report(subject, node) if *node == self.name => self.node_writer.review(*subject),
                _ => {}
            }
            if let Change::Put(Record::LeaderReplies(replies)) = &change {
                updates.work_dropped(&replies.notices);
            }
            before.push((self.replica.apply(change, revision), key));
        }
        for (old, key) in before {
            updates.record_changed(self.replica.catalog(), &key, old.as_ref());
        }
    }

    /// The lease, while it is sure to last and etcd is this cluster's.
    fn valid_lease(&self) -> Option<Lease> {
        self.lease.filter(|(_, until)| self.now < *until && !self.is_other_cluster).map(|(lease, _)| lease)
    }

    /// Whether the others know of this agent, and it has seen all that happened before they did.
    fn is_registered(&self) -> bool {
        self.valid_lease().is_some_and(|lease| self.node_writer.is_registered(&self.replica, lease))
    }

    fn sync(&mut self, node: &mut Node) {
        let catalog = self.replica.catalog();
        self.unassigned.clear();
        self.assignments.assign_all(catalog, node);
        for report in catalog.all_reports().filter(|report| report.node == self.name) {
            node.inherit(report);
            self.node_writer.review(report.subject);
        }
    }
}

impl Role for Member {
    fn catalog(&self) -> &Catalog {
        self.replica.catalog()
    }

    fn leader(&self) -> Option<&NodeName> {
        self.replica.leader().map(|(leader, _)| &leader.node)
    }

    fn advance(&mut self, now: Now) {
        self.now = now;
    }

    fn next_deadline(&self) -> Option<Now> {
        // A shutdown stops waiting for the detach when the lease lapses.
        let lapse = self.lease.map(|(_, until)| until);
        let deadlines = [self.node_writer.next_deadline(), self.barrier.next_deadline(), lapse].into_iter().flatten();
        deadlines.chain(self.leader_writer.deadlines()).filter(|deadline| *deadline > self.now).min()
    }

    fn catch_up(&mut self, client: u64, _: &mut Updates) {
        self.barrier.join(client);
    }

    fn submit(&mut self, client: u64, request: Request, _: &mut Node, _: &mut Updates) {
        self.forwarder.send(client, &self.name, self.random.id(), Content::Request(request));
    }

    fn settle(&mut self, node: &mut Node, updates: &mut Updates) {
        let is_registered = self.is_registered();
        if is_registered {
            self.cluster = self.replica.cluster();
            if !node.machine().synced {
                self.sync(node);
            }
            self.barrier.release(updates);
        }
        if node.machine().synced && !self.node_writer.is_name_taken(&self.replica) {
            for key in std::mem::take(&mut self.unassigned) {
                self.assignments.assign(self.replica.catalog(), node, &key);
            }
        }
        let trusted_until = self.lease.filter(|_| is_registered).map_or(Now::ZERO, |(_, until)| until);
        if std::mem::replace(&mut self.trusted_until, trusted_until) != trusted_until {
            node.trust_records_until(trusted_until);
        }
        node.settle();
    }

    fn changes(&self) -> Vec<Change> {
        Vec::new()
    }

    fn confirm(&mut self, _: &mut Updates) {}

    fn roll_back(&mut self, _: &CommitError, _: &mut Node, _: &mut Updates) -> BTreeSet<RecordId> {
        BTreeSet::new()
    }

    fn poll_writes(&mut self, node: &mut Node, updates: &mut Updates) -> Vec<Action> {
        self.node_writer.take_reports(node, &mut self.replica);
        let (lease, is_registered) = (self.valid_lease(), self.is_registered());
        let mut actions: Vec<Action> = self.barrier.ask(self.now, &mut self.random).into_iter().collect();
        let Some(lease) = lease.filter(|_| self.replica.revision() > 0) else { return actions };
        let mut context = TxnContext { replica: &self.replica, lease, now: self.now, random: &mut self.random };
        actions.extend(self.node_writer.write(&mut context, node, &mut self.forwarder));
        actions.extend(self.leader_writer.write(&mut context, node, is_registered, updates));
        actions
    }

    fn cluster(&self) -> Option<Id> {
        self.cluster
    }

    fn outage(&self) -> Option<Outage> {
        let is_name_taken = self.node_writer.is_name_taken(&self.replica);
        Some(match &self.fault {
            _ if self.is_other_cluster => Outage::OtherCluster,
            Some(fault) => Outage::Unreachable(fault.clone()),
            None if is_name_taken && self.replica.presence().is_none() => Outage::NameWasInUse(self.name.clone()),
            None if is_name_taken => Outage::NameInUse(self.name.clone()),
            None if self.replica.revision() == 0 || self.valid_lease().is_none() => Outage::NoAnswerYet,
            None => return None,
        })
    }

    fn fence_failure(&self, node: &NodeName) -> Option<&Failure> {
        self.leader_writer.fence_failure(node)
    }

    fn handle_etcd(&mut self, event: FromEtcd, node: &Node, updates: &mut Updates) {
        match event {
            FromEtcd::Snapshot { revision, records } => self.load(revision, records, node, updates),
            FromEtcd::Changed { .. } if self.is_other_cluster => {}
            FromEtcd::Changed { revision, changes } => {
                let found = changes.iter().find(|change| change.key() == Key::Cluster).map(|change| match change {
                    Change::Put(Record::Cluster(id)) => Some(*id),
                    _ => None,
                });
                if found.is_none_or(|found| self.may_follow(found, node, updates)) {
                    self.reconcile(revision, changes.into_iter().map(|change| (change, revision)).collect(), updates);
                }
            }
            FromEtcd::Leased { lease, until } => self.lease = Some((lease, until)),
            FromEtcd::Committed { id, outcome } => {
                self.node_writer.handle(id, &outcome, self.now, &mut self.random);
                self.leader_writer.handle(id, &outcome, self.now, &mut self.random);
            }
            FromEtcd::CaughtUp { id, outcome } => self.barrier.handle(id, outcome.is_ok(), self.now),
            FromEtcd::Fault(fault) => {
                match &fault {
                    Some(fault) => updates.log(Level::Warn, "etcd", fault),
                    None => updates.log(Level::Info, "etcd", "it answers again"),
                }
                self.fault = fault;
            }
        }
    }

    fn handle_work(&mut self, event: &WorkEvent, updates: &mut Updates) {
        if let WorkEvent::Finished { task, outcome } = event {
            self.leader_writer.handle_task(*task, outcome, self.now, &mut self.random, updates);
        }
    }

    fn ask_peer(&mut self, client: u64, to: NodeName, query: Query) {
        self.forwarder.send(client, &self.name, self.random.id(), Content::Query { to, query });
    }

    fn answer_peer(&mut self, forwarded: Id, answer: Answer) {
        self.forwarder.answer(&self.name, forwarded, answer);
    }

    fn forget(&mut self, client: u64) {
        self.barrier.leave(client);
        self.forwarder.forget(client);
    }
}
