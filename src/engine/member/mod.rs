//! A node of a cluster. It knows only what etcd's watch has shown it, and acts only on that.
//!
//! A member writes as itself through its [`NodeWriter`], and, while it leads, for the manager through its
//! [`LeaderWriter`].

mod barrier;
mod departure;
mod fence_decision;
mod fencing;
mod forwarder;
mod history;
mod import;
mod kept_volumes;
mod leader_writer;
mod node_writer;
mod own_requests;
mod replica;
mod silences;
mod txn_slot;
mod watchdog;

use std::collections::BTreeSet;
use std::time::Duration;

use log::Level;

use crate::engine::assignments::Assignments;
use crate::engine::input::{Action, ClusterSetup, Now};
use crate::engine::reasons::{FenceDelay, Outage, ProblemKind};
use crate::engine::role::Role;
use crate::engine::updates::{Response, Updates};
use crate::limits;
use crate::manager::{Catalog, Refusal, etcd_restore};
use crate::model::{
    AgentRecord, AgentState, Answer, Change, CommitError, ConsumerName, Content, EtcdHealth, FromEtcd, FromWatchdog,
    Id, Identity, Key, Lease, NodeName, Problem, Query, Random, Record, RecordId, Request, RestorePhase, WallClock,
    WorkEvent,
};
use crate::node::{Node, WatchdogState};
use barrier::Barrier;
use departure::Departure;
use fencing::Fencing;
use forwarder::Forwarder;
use history::History;
use import::Import;
use kept_volumes::KeptVolumes;
use leader_writer::LeaderWriter;
use node_writer::{NodeWriter, Statement};
use own_requests::OwnRequests;
use replica::Replica;
use txn_slot::TxnContext;
use watchdog::Watchdog;

/// The number under which the member forwards its own requests. No client gets that far.
const OWN: u64 = u64::MAX;

pub struct Member {
    name: NodeName,
    replica: Replica,
    node_writer: NodeWriter,
    leader_writer: LeaderWriter,
    forwarder: Forwarder,
    barrier: Barrier,
    assignments: Assignments,
    fencing: Fencing,
    watchdog: Option<Watchdog>,
    history: History,
    kept: KeptVolumes,
    own_requests: OwnRequests,
    departure: Option<Departure>,
    etcd_health: EtcdHealth,
    /// What this turn's commit is to store.
    unstored: Vec<Change>,
    /// The records are not acted on before this, so that another node has time to say that they were restored.
    not_before: Now,
    /// The lease that this agent's presence hangs on.
    presence_lease: Option<Lease>,
    /// Records that have changed and that the node has not been given yet.
    unassigned: BTreeSet<Key>,
    /// The cluster that this node's mounts belong to.
    cluster: Option<Id>,
    /// etcd holds another cluster's records, or none. Following them would take every mount down.
    is_other_cluster: bool,
    lease: Option<(Lease, Now)>,
    fault: Option<String>,
    trusted_until: Now,
    /// How much sooner a lease may end by etcd's clock than by this node's.
    drift: Duration,
    random: Random,
    now: Now,
}

impl Member {
    pub fn new(
        setup: ClusterSetup,
        identity: &Identity,
        stored: &[Record],
        name_prefix: Option<String>,
        node: &Node,
        seed: u64,
    ) -> Self {
        let name = identity.node.clone();
        Self {
            replica: Replica::new(name.clone(), node.machine().session),
            node_writer: NodeWriter::new(setup.rejoin),
            leader_writer: LeaderWriter::new(name_prefix),
            forwarder: Forwarder::default(),
            barrier: Barrier::default(),
            assignments: Assignments::default(),
            watchdog: setup.watchdog_timeout.map(|it| Watchdog::new(watchdog::takeover_wait(setup.node_timeout, it))),
            drift: setup.node_timeout / limits::CLOCK_DRIFT_PARTS,
            fencing: Fencing::new(setup),
            // A machine that has run alone since has left that history behind.
            history: History::new(if identity.cluster.is_some() { stored } else { &[] }),
            kept: KeptVolumes::new(stored),
            own_requests: OwnRequests::new(Import::new(stored, node)),
            departure: None,
            etcd_health: EtcdHealth::default(),
            unstored: Vec::new(),
            not_before: Now::ZERO,
            presence_lease: None,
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
        self.replica.start_over();
        self.fencing.start_over();
        self.reconcile(revision, changes, updates);
        self.forwarder.forget(OWN);
        self.node_writer.review_declarations();
        self.forwarder.handle_gap(&self.replica, updates);
        if is_first {
            // What was there before this agent started is not logged as if it had just happened.
            updates.take_events();
            updates.add_events(earlier_events);
            self.not_before =
                if self.may_be_first_after_restore(node) { self.now + limits::RESTORE_NOTICE_WAIT } else { Now::ZERO };
        }
        self.examine_history(node, updates);
    }

    fn examine_history(&mut self, node: &Node, updates: &mut Updates) {
        let has_strays = !self.own_requests.is_importing() && kept_volumes::has_strays(node, self.replica.catalog());
        if self.history.examine(&self.replica, has_strays) {
            self.node_writer.handle_restore();
            updates.log(Level::Error, "etcd", Outage::Restored(self.name.clone(), Vec::new()));
        }
    }

    /// A node that was off cannot tell a restore. The signs of one are that etcd has only just come up, or that it
    /// still has the presence from before this node's reboot.
    fn may_be_first_after_restore(&self, node: &Node) -> bool {
        let catalog = self.replica.catalog();
        let has_rebooted = catalog.agent(&self.name).is_some_and(|agent| agent.boot != node.machine().boot);
        let has_peers = catalog.nodes().any(|other| other.name != self.name);
        let has_sign = self.fault.is_some() || self.replica.presence().is_some();
        has_rebooted && has_peers && has_sign && catalog.count_on(&self.name, None) > 0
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
            if let Key::Node(node) | Key::Presence(node) | Key::Agent(node) = &key {
                self.fencing.review(node, &self.replica, self.now);
            }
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
        self.kept.synced(node);
    }

    /// Whether the records may be acted on.
    fn trusts_records(&self) -> bool {
        !self.history.is_in_doubt(&self.replica) && self.now >= self.not_before
    }

    fn send_own_requests(&mut self, node: &Node) {
        if self.history.is_alarmed() || self.forwarder.is_waiting(OWN) {
            return;
        }
        let mut requests = self.own_requests.poll(&self.replica, node, &self.kept, self.now);
        if self.leader().is_some_and(|leader| *leader != self.name) {
            requests.extend(self.fencing.take_unrecorded());
        }
        for request in requests {
            self.forwarder.send(OWN, &self.name, self.random.id(), Content::Request(request));
        }
    }

    /// A lease counts for the watchdog only while this agent's presence hangs on it: others go by that presence.
    fn tell_of_watchdog(&mut self, node: &mut Node, updates: &mut Updates) {
        if self.is_registered() {
            self.presence_lease = self.valid_lease();
        }
        let Some(watchdog) = &mut self.watchdog else { return };
        let is_present = self.replica.presence().is_some_and(|(it, _)| it.session == node.machine().session);
        if let Some((lease, until)) = self.lease
            && Some(lease) == self.presence_lease
            && is_present
            && !self.is_other_cluster
        {
            watchdog.extend(until);
        }
        let state = watchdog.state(self.now);
        if state == WatchdogState::Expiring && node.machine().watchdog != Some(state) && node.needs_watchdog() {
            updates.log(Level::Error, "watchdog", "the lease has run out: stopping consumers, or the machine resets");
        }
        node.set_watchdog(state);
        self.node_writer.set_watchdog_fails(watchdog.failure().is_some());
    }

    fn poll_watchdog(&mut self, node: &Node) -> Option<Action> {
        let is_released = self.departure.is_some_and(|departure| departure.is_recorded(&self.replica));
        self.watchdog.as_mut()?.poll(node.needs_watchdog() && !is_released, self.now).map(Action::Watchdog)
    }

    fn statement(&mut self, node: &Node) -> Statement {
        let machine = node.machine();
        let last = self.replica.last_agent(&self.name).filter(|last| last.boot == machine.boot);
        let inherited = last.and_then(|last| last.takeover_ms).map(Duration::from_millis);
        let promise = self.watchdog.as_ref().filter(|_| self.departure.is_none()).and_then(|it| it.promise(inherited));
        let agent = AgentRecord {
            name: self.name.clone(),
            session: machine.session,
            boot: machine.boot.clone(),
            sequence: self.history.next_sequence(&self.replica),
            state: self.departure.map_or(AgentState::Running, |departure| departure.state()),
            takeover_ms: promise.map(|wait| u64::try_from(wait.as_millis()).unwrap_or(u64::MAX)),
            etcd_member: self.etcd_health.voters.iter().find(|voter| voter.is_here).map(|voter| voter.name.clone()),
            lost_history: self.history.lost(&self.replica),
            importing: self.own_requests.is_importing() && self.own_requests.obstacle(self.replica.catalog()).is_none(),
        };
        let alarm = self.history.alarm(&self.replica, &mut self.random);
        let may_report = !self.history.is_in_doubt(&self.replica);
        Statement { agent, alarm, may_report, is_behind: self.history.is_alarmed() }
    }

    /// These go with any commit of the node's, and are worth one of their own only after a pause.
    fn collect_changes(&mut self, node: &Node) {
        self.kept.follow(node);
        self.unstored = self.own_requests.changes().collect();
        let is_due = self.departure.is_some() || self.history.store_by().is_some_and(|at| at <= self.now);
        if is_due || node.has_unsaved() || !self.unstored.is_empty() {
            self.unstored.extend(self.history.change().into_iter().chain(self.kept.changes(node)));
        }
    }

    /// Until it is done, a manifest here could make a second record for one of its volumes.
    fn importing_peer(&self) -> Option<&NodeName> {
        let mut agents = self.replica.catalog().agents();
        agents.find(|agent| agent.importing && agent.name != self.name).map(|agent| &agent.name)
    }

    fn restore_outage(&self) -> Option<Outage> {
        let catalog = self.replica.catalog();
        match catalog.open_restore() {
            _ if self.history.is_alarmed() => Some(Outage::Restored(self.name.clone(), Vec::new())),
            Some(open) if open.phase == RestorePhase::Noticed => {
                Some(Outage::Restored(open.noticed_by.clone(), etcd_restore::silent_nodes(catalog)))
            }
            open => open.map(|_| Outage::RestoreAccepted(etcd_restore::silent_nodes(catalog))),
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

    fn wall_clock(&self) -> WallClock {
        self.leader_writer.wall_clock()
    }

    fn set_wall_clock(&mut self, clock: WallClock) {
        self.leader_writer.set_wall_clock(clock);
    }

    fn next_deadline(&self) -> Option<Now> {
        // A shutdown stops waiting for the detach when the lease lapses.
        let lapse = self.lease.map(|(_, until)| until);
        let deadlines =
            [self.node_writer.next_deadline(), self.barrier.next_deadline(), self.history.store_by(), lapse];
        (deadlines.into_iter().flatten())
            .chain([self.not_before, self.own_requests.next_deadline()])
            .chain(self.leader_writer.deadlines())
            .chain(self.fencing.deadlines())
            .chain(self.watchdog.iter().flat_map(Watchdog::deadlines))
            .chain(self.departure.iter().flat_map(Departure::deadlines))
            .filter(|deadline| *deadline > self.now)
            .min()
    }

    fn catch_up(&mut self, client: u64, plans: bool, _: &mut Updates) {
        self.barrier.join(client, plans);
    }

    fn submit(&mut self, client: u64, request: Request, _: &mut Node, updates: &mut Updates) {
        if let Some(node) = self.replica.catalog().outdated_node().filter(|_| request.is_newer_than_first_release()) {
            return updates.respond(client, Response::Decided(Err(Refusal::NodeOutdated(node.clone()).to_string())));
        }
        self.forwarder.send(client, &self.name, self.random.id(), Content::Request(request));
    }

    fn settle(&mut self, node: &mut Node, updates: &mut Updates) {
        let is_registered = self.is_registered();
        let has_records = self.replica.revision() > 0 && !self.is_other_cluster;
        if has_records {
            self.history.follow(&self.replica, is_registered, self.now);
        }
        let trusts_records = self.trusts_records();
        if is_registered {
            self.send_own_requests(node);
            if self.own_requests.may_join() {
                self.cluster = self.replica.cluster();
            }
            if trusts_records && !node.machine().synced && !self.own_requests.is_importing() {
                self.sync(node);
            }
        }
        // An etcd that takes no writes lets nobody register, and can still be read.
        if is_registered || (has_records && self.fault.is_some()) {
            let may_plan = is_registered && trusts_records && node.machine().synced && self.importing_peer().is_none();
            self.barrier.release(may_plan, updates);
        }
        if trusts_records && node.machine().synced && !self.node_writer.is_name_taken(&self.replica) {
            for key in std::mem::take(&mut self.unassigned) {
                self.assignments.assign(self.replica.catalog(), node, &key);
            }
        }
        let lease = self.lease.filter(|_| is_registered && trusts_records);
        let trusted_until = lease.map_or(Now::ZERO, |(_, until)| until.saturating_sub(self.drift));
        if std::mem::replace(&mut self.trusted_until, trusted_until) != trusted_until {
            node.trust_records_until(trusted_until);
        }
        self.tell_of_watchdog(node, updates);
        node.settle();
        self.collect_changes(node);
    }

    fn changes(&self) -> Vec<Change> {
        self.unstored.clone()
    }

    fn confirm(&mut self, _: &mut Updates) {
        if !std::mem::take(&mut self.unstored).is_empty() {
            self.history.stored();
            self.kept.stored();
        }
        self.own_requests.stored(self.now);
    }

    fn roll_back(&mut self, _: &CommitError, _: &mut Node, _: &mut Updates) -> BTreeSet<RecordId> {
        BTreeSet::new()
    }

    fn poll_writes(&mut self, node: &mut Node, updates: &mut Updates) -> Vec<Action> {
        self.node_writer.take_reports(node, &mut self.replica);
        let (lease, is_registered) = (self.valid_lease(), self.is_registered());
        let mut actions: Vec<Action> = self.barrier.ask(self.now, &mut self.random).into_iter().collect();
        actions.extend(self.poll_watchdog(node));
        let Some(lease) = lease.filter(|_| self.replica.revision() > 0) else { return actions };
        let statement = self.statement(node);
        let mut context = TxnContext { replica: &self.replica, lease, now: self.now, random: &mut self.random };
        actions.extend(self.node_writer.write(&mut context, node, &mut self.forwarder, statement));
        let may_lead = is_registered && !self.history.is_alarmed() && self.now >= self.not_before;
        actions.extend(self.leader_writer.write(&mut context, node, &mut self.fencing, may_lead, updates));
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
            None => {
                let refusal = || self.own_requests.obstacle(self.replica.catalog());
                return (self.restore_outage())
                    .or_else(|| refusal().map(Outage::ImportRefused))
                    .or_else(|| self.importing_peer().cloned().map(Outage::PeerImports));
            }
        })
    }

    fn problems(&self) -> Vec<ProblemKind<'_>> {
        let silent = self.etcd_health.silent.iter().filter(|_| self.fault.is_none());
        (self.watchdog.as_ref().and_then(Watchdog::failure).map(ProblemKind::Watchdog).into_iter())
            .chain(silent.map(|(address, reason)| ProblemKind::EtcdMemberSilent(address, reason)))
            .chain(self.fencing.failures().map(|(node, failure)| ProblemKind::FenceFails(node, failure)))
            .collect()
    }

    fn share_problems(&mut self, problems: Vec<Problem>) {
        self.node_writer.set_problems(problems);
    }

    fn declare(&mut self, consumers: BTreeSet<ConsumerName>) {
        self.node_writer.declare(consumers);
    }

    fn fence_delay(&self, node: &NodeName) -> Option<FenceDelay> {
        self.fencing.delay(node, &self.replica, self.now)
    }

    fn leave(&mut self, state: AgentState, node: &Node) -> bool {
        let can_write =
            self.valid_lease().is_some() && self.fault.is_none() && !self.node_writer.is_name_taken(&self.replica);
        let departure = *self.departure.get_or_insert(Departure::new(state, can_write, self.now));
        let is_needed = node.needs_watchdog() && !departure.is_recorded(&self.replica);
        let is_disarming = !is_needed && self.watchdog.as_ref().is_some_and(Watchdog::may_be_running);
        departure.is_over(&self.replica, is_disarming, self.now)
    }

    fn handle_watchdog(&mut self, event: FromWatchdog, updates: &mut Updates) {
        let Some(watchdog) = &mut self.watchdog else { return };
        match &event {
            FromWatchdog::Armed => updates.log(Level::Info, "watchdog", "armed"),
            FromWatchdog::Disarmed => updates.log(Level::Info, "watchdog", "disarmed"),
            FromWatchdog::Failed(reason) if watchdog.failure() == Some(reason) => {}
            FromWatchdog::Failed(reason) => updates.log(Level::Error, "watchdog", reason),
        }
        watchdog.handle(event, self.now);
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
                    if found == Some(None) {
                        self.examine_history(node, updates);
                    }
                }
            }
            FromEtcd::Leased { lease, until } => {
                // A restore of etcd can bring back a lease that had lapsed, before the watch has shown what else it did.
                if self.lease.replace((lease, until)).is_some_and(|(_, until)| until <= self.now) {
                    self.node_writer.register_again();
                    self.presence_lease = None;
                }
            }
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
            FromEtcd::Health(health) => {
                self.fencing.set_voters(health.voters.clone());
                self.etcd_health = health;
            }
        }
    }

    fn handle_work(&mut self, event: &WorkEvent, updates: &mut Updates) {
        if let WorkEvent::Finished { task, outcome } = event {
            updates.add_events(self.fencing.handle(*task, outcome, self.now, &mut self.random));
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
