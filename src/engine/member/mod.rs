//! A node of a cluster. It knows only what etcd's watch has shown it, and acts only on that.
//!
//! A member writes as itself through its [`NodeWriter`], and, while it leads, for the manager through its [`LeaderWriter`].

mod barrier;
mod fencing;
mod forwarder;
mod leader_writer;
mod node_writer;
mod replica;
mod txn_slot;

use std::collections::BTreeSet;

use barrier::Barrier;
use forwarder::Forwarder;
use leader_writer::LeaderWriter;
use node_writer::NodeWriter;
use replica::Replica;
use txn_slot::Context;

use super::assignments::Assignments;
use super::digest::Digest;
use super::role::Role;
use super::{Action, ClusterSetup, Now};
use crate::manager::Catalog;
use crate::model::{
    Change, CommitError, Content, Event, Finding, FromEtcd, Id, Identity, Key, Lease, Name, Problem, Query, Random,
    Record, Refusal, Request, WorkEvent,
};
use crate::node::Node;

pub struct Member {
    name: Name,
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
    is_estranged: bool,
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
            is_estranged: false,
            lease: None,
            fault: None,
            trusted_until: Now::ZERO,
            random: Random(seed),
            now: Now::ZERO,
            name,
        }
    }

    fn load(&mut self, revision: i64, records: Vec<(Record, i64)>, node: &Node, digest: &mut Digest) {
        let found =
            records.iter().find_map(|(record, _)| if let Record::Cluster(id) = record { Some(*id) } else { None });
        self.leader_writer.resign();
        if !self.may_follow(found, node, digest) {
            return;
        }
        // What was there before this agent is no news.
        let (is_first, told) = (self.replica.revision == 0, digest.events.len());
        let changes = self.replica.differences(records);
        self.reconcile(revision, changes, digest);
        self.forwarder.write_off(&self.replica, digest);
        if is_first {
            digest.events.truncate(told);
        }
    }

    fn may_follow(&mut self, found: Option<Id>, node: &Node, digest: &mut Digest) -> bool {
        self.is_estranged = self.cluster.is_some() && found != self.cluster && node.has_plugin_paths();
        if let Some(problem) = self.outage().filter(|_| self.is_estranged) {
            self.leader_writer.resign();
            digest.events.push(etcd_event(log::Level::Error, problem.reason));
        }
        !self.is_estranged
    }

    /// Each change comes with the revision that made it.
    fn reconcile(&mut self, revision: i64, changes: Vec<(Change, i64)>, digest: &mut Digest) {
        self.replica.revision = revision;
        let mut before = Vec::new();
        for (change, revision) in changes {
            let key = change.key();
            self.leader_writer.observe(&change);
            self.forwarder.observe(&change, &self.name, digest);
            match &key {
                Key::Volume(_) | Key::Snapshot(_) | Key::Queued(_) | Key::Node(_) => {
                    self.unassigned.insert(key.clone());
                }
                Key::Report(subject, node) if *node == self.name => self.node_writer.review(*subject),
                _ => {}
            }
            if let Change::Put(Record::Bulletin(bulletin)) = &change {
                digest.post(&bulletin.notices);
            }
            before.push((self.replica.apply(change, revision), key));
        }
        for (old, key) in before {
            digest.note(&self.replica.catalog, &key, old.as_ref());
        }
    }

    /// The lease, while it is sure to last and etcd is this cluster's.
    fn valid_lease(&self) -> Option<Lease> {
        self.lease.filter(|(_, until)| self.now < *until && !self.is_estranged).map(|(lease, _)| lease)
    }

    /// Whether the others know of this agent, and it has seen all that happened before they did.
    fn is_seated(&self) -> bool {
        self.valid_lease().is_some_and(|lease| self.node_writer.is_seated(&self.replica, lease))
    }

    fn sync(&mut self, node: &mut Node) {
        let catalog = &self.replica.catalog;
        self.unassigned.clear();
        self.assignments.hand_over_all(catalog, node);
        for report in catalog.all_reports().filter(|report| report.node == self.name) {
            node.inherit(report);
            self.node_writer.review(report.subject);
        }
    }
}

fn etcd_event(level: log::Level, message: String) -> Event {
    Event { level, kind: "agent", name: "etcd".into(), message }
}

impl Role for Member {
    fn catalog(&self) -> &Catalog {
        &self.replica.catalog
    }

    fn leader(&self) -> Option<&Name> {
        self.replica.leader.as_ref().map(|(leader, _)| &leader.node)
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

    fn catch_up(&mut self, client: u64, _: &mut Digest) {
        self.barrier.join(client);
    }

    fn submit(&mut self, client: u64, request: Request, _: &mut Node, _: &mut Digest) {
        self.forwarder.write(client, &self.name, self.random.id(), Content::Request(request));
    }

    fn settle(&mut self, node: &mut Node, digest: &mut Digest) {
        let is_seated = self.is_seated();
        if is_seated {
            self.cluster = self.replica.cluster;
            if !node.machine().synced {
                self.sync(node);
            }
            self.barrier.release(digest);
        }
        if node.machine().synced && !self.node_writer.is_usurped(&self.replica) {
            for key in std::mem::take(&mut self.unassigned) {
                self.assignments.hand_over(&self.replica.catalog, node, &key);
            }
        }
        let trusted_until = self.lease.filter(|_| is_seated).map_or(Now::ZERO, |(_, until)| until);
        if std::mem::replace(&mut self.trusted_until, trusted_until) != trusted_until {
            node.trust_records_until(trusted_until);
        }
        node.settle();
    }

    fn changes(&self) -> Vec<Change> {
        Vec::new()
    }

    fn confirm(&mut self, _: &mut Digest) {}

    fn roll_back(&mut self, _: &CommitError, _: &mut Node, _: &mut Digest) -> BTreeSet<Id> {
        BTreeSet::new()
    }

    fn poll_writes(&mut self, node: &mut Node, digest: &mut Digest) -> Vec<Action> {
        self.node_writer.listen(node, &mut self.replica);
        let (lease, is_seated) = (self.valid_lease(), self.is_seated());
        let mut actions: Vec<Action> = self.barrier.ask(self.now, &mut self.random).into_iter().collect();
        let Some(lease) = lease.filter(|_| self.replica.revision > 0) else { return actions };
        let mut context = Context { replica: &self.replica, lease, now: self.now, random: &mut self.random };
        actions.extend(self.node_writer.write(&mut context, node, &mut self.forwarder));
        actions.extend(self.leader_writer.write(&mut context, node, is_seated, digest));
        actions
    }

    fn cluster(&self) -> Option<Id> {
        self.cluster
    }

    fn outage(&self) -> Option<Problem> {
        let name = &self.name;
        let (reason, advice) = match &self.fault {
            _ if self.is_estranged => (
                "etcd does not hold the cluster that this node's mounts belong to: it was emptied, or is another"
                    .into(),
                "restore etcd or mend [cluster], and restart the agent; or `berth shutdown` to start afresh",
            ),
            Some(fault) => (fault.clone(), "bring etcd back; mounts stay as they are, and work then goes on by itself"),
            None if self.node_writer.is_usurped(&self.replica) && self.replica.presence.is_none() => (
                format!("an agent with another state_dir ran as node {name}, and may still be writing to its volumes"),
                "if that machine is off, or was this one before it lost its state, restart this agent",
            ),
            None if self.node_writer.is_usurped(&self.replica) => (
                format!("another agent is running as node {name}"),
                "give each machine its own `node` and state_dir; or stop that one for good, and restart this one",
            ),
            None if self.replica.revision == 0 || self.valid_lease().is_none() => {
                ("etcd has not answered yet".into(), "see that etcd runs, and that this node can reach it")
            }
            None => return None,
        };
        Some(Problem::new("etcd", reason, advice))
    }

    fn fence_failure(&self, node: &Name) -> Option<String> {
        self.leader_writer.fence_failure(node)
    }

    fn handle_etcd(&mut self, news: FromEtcd, node: &Node, digest: &mut Digest) {
        match news {
            FromEtcd::Snapshot { revision, records } => self.load(revision, records, node, digest),
            FromEtcd::Changed { .. } if self.is_estranged => {}
            FromEtcd::Changed { revision, changes } => {
                let found = changes.iter().find(|change| change.key() == Key::Cluster).map(|change| match change {
                    Change::Put(Record::Cluster(id)) => Some(*id),
                    _ => None,
                });
                if found.is_none_or(|found| self.may_follow(found, node, digest)) {
                    self.reconcile(revision, changes.into_iter().map(|change| (change, revision)).collect(), digest);
                }
            }
            FromEtcd::Leased { lease, until } => self.lease = Some((lease, until)),
            FromEtcd::Committed { id, outcome } => {
                self.node_writer.handle(id, &outcome, self.now, &mut self.random);
                self.leader_writer.handle(id, &outcome, self.now, &mut self.random);
            }
            FromEtcd::CaughtUp { id, outcome } => self.barrier.handle(id, outcome.is_ok(), self.now),
            FromEtcd::Fault(fault) => {
                digest.events.push(match &fault {
                    Some(fault) => etcd_event(log::Level::Warn, fault.clone()),
                    None => etcd_event(log::Level::Info, "it answers again".into()),
                });
                self.fault = fault;
            }
        }
    }

    fn handle_work(&mut self, news: &WorkEvent, digest: &mut Digest) {
        if let WorkEvent::Finished { task, outcome } = news {
            self.leader_writer.handle_task(*task, outcome, self.now, &mut self.random, digest);
        }
    }

    fn ask_peer(&mut self, client: u64, to: Name, query: Query) {
        self.forwarder.write(client, &self.name, self.random.id(), Content::Query { to, query });
    }

    fn answer_peer(&mut self, forwarded: Id, finding: Result<Finding, Refusal>) {
        self.forwarder.answer(&self.name, forwarded, finding);
    }

    fn forget(&mut self, client: u64) {
        self.barrier.leave(client);
        self.forwarder.forget(client);
    }
}
