//! What a node writes as itself: its presence, its agent record, its reports and the requests that it forwards.
//!
//! Every transaction is guarded by the revision of the presence. Writing the presence anew therefore voids any that
//! may still be on its way, from this agent or from the one before it.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::forwarder::Forwarder;
use super::replica::Replica;
use super::txn_slot::{Batch, Readiness, TxnContext, TxnSlot};
use crate::engine::input::{Action, Now};
use crate::limits;
use crate::model::{
    AgentRecord, Change, Commit, ConsumerName, Declarations, EtcdRestore, Key, Lease, Presence, Problem, Random,
    Record, RecordId,
};
use crate::node::Node;

/// What the member has to say besides the node's presence and reports.
pub struct Statement {
    pub agent: AgentRecord,
    pub alarm: Option<EtcdRestore>,
    /// Reports about the records that the node last had would mislead a manager that has others.
    pub may_report: bool,
    /// The agent record is to be written even if it is the same, since its sequence is behind.
    pub is_behind: bool,
}

#[derive(Default)]
pub struct NodeWriter {
    rejoin: bool,
    problems: Vec<Problem>,
    watchdog_fails: bool,
    /// `None` until `volumes_dir` has been read.
    declared: Option<BTreeSet<ConsumerName>>,
    /// etcd may have other declarations of this node's.
    must_declare: bool,
    txn_slot: TxnSlot,
    presence: Option<Arc<Presence>>,
    /// The lease and the revision that this agent last wrote its presence with.
    registration: Option<(Lease, i64)>,
    was_registered: bool,
    /// The last presence under this node's name was another machine's.
    has_namesake: bool,
    /// The lease of a presence that is in the transaction on its way.
    registering: Option<Lease>,
    /// Subjects whose report in etcd may not be the node's latest.
    unreported: BTreeSet<RecordId>,
    /// Those of them that are in the last transaction.
    reporting: Vec<RecordId>,
}

impl NodeWriter {
    pub fn new(rejoin: bool) -> Self {
        Self { rejoin, ..Self::default() }
    }

    pub fn set_problems(&mut self, problems: Vec<Problem>) {
        self.problems = problems;
        self.amend_again();
    }

    pub fn set_watchdog_fails(&mut self, fails: bool) {
        if std::mem::replace(&mut self.watchdog_fails, fails) != fails {
            self.amend_again();
        }
    }

    fn amend_again(&mut self) {
        self.presence = self.presence.as_deref().cloned().map(|presence| self.amend(presence));
    }

    fn amend(&self, presence: Presence) -> Arc<Presence> {
        let (rejoin, watchdog_fails) = (self.rejoin, self.watchdog_fails);
        Arc::new(Presence { rejoin, problems: self.problems.clone(), watchdog_fails, ..presence })
    }

    pub fn declare(&mut self, consumers: BTreeSet<ConsumerName>) {
        self.declared = Some(consumers);
        self.review_declarations();
    }

    pub fn review_declarations(&mut self) {
        self.must_declare = true;
    }

    fn declarations(&mut self, replica: &Replica) -> Option<Change> {
        let consumers = self.declared.as_ref().filter(|_| self.must_declare)?;
        let (node, written) = (replica.name().clone(), replica.catalog().declarations_of(replica.name()));
        // With no list, others go by what this node owns, as they do for the first release.
        let change = match written {
            _ if consumers.len() > limits::DECLARED_CONSUMERS => {
                written.map(|_| Change::Delete(Key::Declarations(node)))
            }
            Some(written) if written.consumers == *consumers => None,
            None if consumers.is_empty() => None,
            _ => Some(Change::Put(Record::Declarations(Arc::new(Declarations { node, consumers: consumers.clone() })))),
        };
        self.must_declare = change.is_some();
        change
    }

    pub fn is_registered(&self, replica: &Replica, lease: Lease) -> bool {
        self.registration.is_some() && self.registration == replica.presence().map(|(_, revision)| (lease, *revision))
    }

    /// An agent takes over from its own predecessor, once, and from nobody else. A namesake that has fallen silent
    /// may still be writing to its volumes.
    pub fn is_name_taken(&self, replica: &Replica) -> bool {
        let (catalog, name) = (replica.catalog(), replica.name());
        match replica.presence().zip(self.presence.as_ref()) {
            Some(((theirs, _), ours)) => {
                theirs.session != ours.session && (theirs.machine != ours.machine || self.was_registered)
            }
            None => self.has_namesake && catalog.count_on(name, None) > 0 && !catalog.is_fenced(name),
        }
    }

    /// A backup can put back the presence of an earlier agent of this machine, which is then taken over again.
    pub fn handle_restore(&mut self) {
        self.was_registered = false;
    }

    pub fn register_again(&mut self) {
        (self.registration, self.registering) = (None, None);
    }

    pub fn review(&mut self, subject: RecordId) {
        self.unreported.insert(subject);
    }

    /// A report that differs from etcd's by no more than a retry is shown on this node, and not written.
    pub fn take_reports(&mut self, node: &mut Node, replica: &mut Replica) {
        self.presence = node.take_presence().map(|presence| self.amend(presence)).or(self.presence.take());
        if let Some((theirs, _)) = replica.presence() {
            self.has_namesake = theirs.machine != node.machine().id;
        }
        for (subject, report) in node.take_reports() {
            let written = replica.catalog().report(subject, replica.name());
            match report.filter(|report| written.is_some_and(|written| written.is_like(report))) {
                Some(report) => replica.show_unwritten(report),
                None => self.review(subject),
            }
        }
    }

    pub fn write(
        &mut self,
        context: &mut TxnContext,
        node: &Node,
        forwarder: &mut Forwarder,
        statement: Statement,
    ) -> Option<Action> {
        match self.txn_slot.readiness(context) {
            Readiness::Busy => return None,
            Readiness::Doubtful => self.registration = None,
            Readiness::Ready => {}
        }
        self.unreported.extend(self.reporting.drain(..));
        let (replica, lease) = (context.replica, context.lease);
        let presence = self.presence.clone().filter(|_| !self.is_name_taken(replica))?;
        let is_registered = self.is_registered(replica, lease);
        let mut batch = Batch::default();
        batch.guard(Key::Presence(replica.name().clone()), replica.presence().map(|(_, revision)| *revision));
        self.registering = None;
        if !is_registered || replica.presence().is_some_and(|(written, _)| *written != presence) {
            batch.write(Change::Put(Record::Presence(presence)), Some(lease));
            self.registering = Some(lease);
        }
        if replica.cluster().is_none() {
            batch.guard(Key::Cluster, None);
            batch.write(Change::Put(Record::Cluster(context.random.id())), None);
        }
        let Statement { agent, alarm, may_report, is_behind } = statement;
        if let Some(restore) = alarm {
            batch.write(Change::Put(Record::EtcdRestore(Arc::new(restore))), None);
        }
        if is_registered {
            self.declarations(replica).into_iter().for_each(|change| batch.write(change, None));
            forwarder.fill(&mut batch, replica, lease);
        }
        if is_registered && may_report {
            self.add_reports(&mut batch, replica, node);
        }
        let is_as_written =
            |written: &Arc<AgentRecord>| AgentRecord { sequence: written.sequence, ..agent.clone() } == **written;
        if batch.is_empty() && !is_behind && replica.own_agent().is_some_and(is_as_written) {
            return None;
        }
        // These also void a transaction that was made for a later history than etcd has when it arrives.
        batch.guard(Key::Agent(agent.name.clone()), replica.agent_revision(&agent.name));
        if !may_report {
            batch.guard(Key::EtcdRestore, replica.restore_revision());
        }
        batch.write(Change::Put(Record::Agent(Arc::new(agent))), None);
        Some(self.txn_slot.send(batch, context.random))
    }

    fn add_reports(&mut self, batch: &mut Batch, replica: &Replica, node: &Node) {
        let mut unsaved = Vec::new();
        while let Some(subject) = self.unreported.pop_first() {
            let change = match (node.report(subject), replica.catalog().report(subject, replica.name())) {
                (Some(latest), Some(written)) if latest.is_like(written) => continue,
                (None, None) => continue,
                // The manager may act on a report, so it must still be true after a power cut.
                _ if node.is_unsaved(subject) => {
                    unsaved.push(subject);
                    continue;
                }
                (Some(latest), _) => Change::Put(Record::Report(Arc::clone(latest))),
                (None, Some(_)) => Change::Delete(Key::Report(subject, replica.name().clone())),
            };
            self.reporting.push(subject);
            if !batch.try_absorb(Batch::of(change, None)) {
                break;
            }
        }
        self.unreported.extend(unsaved);
    }

    pub fn handle(&mut self, id: u64, outcome: &Commit, now: Now, random: &mut Random) {
        if self.txn_slot.handle(id, outcome, now, random) {
            match (outcome, self.registering) {
                (Commit::Done(revision), Some(lease)) => {
                    self.registration = Some((lease, *revision));
                    self.was_registered = true;
                }
                (Commit::Done(_), None) => {}
                _ => self.registration = None,
            }
        }
    }

    pub fn next_deadline(&self) -> Option<Now> {
        self.txn_slot.next_deadline()
    }
}
