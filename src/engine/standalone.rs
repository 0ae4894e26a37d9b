//! One machine: the manager runs here, and its records share the node's commit. Reports are never stored.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::assignments::Assignments;
use super::input::{Action, Now};
use super::reasons::StartError;
use super::role::Role;
use super::updates::{Response, Updates};
use crate::manager::{Catalog, Manager, Refusal};
use crate::model::{Accepted, Change, CommitError, Key, NodeName, NodeVerb, Record, RecordId, Request, WallClock};
use crate::node::Node;

pub struct Standalone {
    name: NodeName,
    manager: Manager,
    assignments: Assignments,
    /// By client. They stand or fall with the next commit.
    verdicts: Vec<(u64, Result<Accepted, Refusal>)>,
}

impl Standalone {
    pub fn new(
        records: Vec<Record>,
        name_prefix: Option<String>,
        node: &mut Node,
        seed: u64,
    ) -> Result<Self, StartError> {
        let name = node.machine().name.clone();
        let mut catalog = Catalog::new(false);
        records.into_iter().for_each(|record| drop(catalog.apply(Change::Put(record))));
        let former_names: Vec<NodeName> = catalog.nodes().map(|it| it.name.clone()).filter(|it| *it != name).collect();
        let mut manager = Manager::new(catalog, name.clone(), name_prefix, seed, Now::ZERO);
        for former in former_names {
            manager
                .handle_request(&name, Request::Node { name: former, verb: NodeVerb::Remove })
                .map_err(StartError::FormerName)?;
            manager.take_over_aliases(&node.machine().name);
        }
        let mut assignments = Assignments::default();
        assignments.assign_all(manager.catalog(), node);
        node.trust_records_until(Now::MAX);
        let mut standalone = Self { name, manager, assignments, verdicts: Vec::new() };
        standalone.exchange(node, &mut Updates::default());
        Ok(standalone)
    }

    /// Gives the node the records that have changed, and the manager its reports. False if there were no reports.
    fn exchange(&mut self, node: &mut Node, updates: &mut Updates) -> bool {
        for key in self.manager.take_touched() {
            self.assignments.assign(self.manager.catalog(), node, &key);
        }
        node.settle();
        self.pass_reports(node, updates)
    }

    fn pass_reports(&mut self, node: &mut Node, updates: &mut Updates) -> bool {
        let presence = node.take_presence().map(|presence| Change::Put(Record::Presence(Arc::new(presence))));
        let reports = node.take_reports().into_iter().map(|(id, report)| match report {
            Some(report) => Change::Put(Record::Report(report)),
            None => Change::Delete(Key::Report(id, self.name.clone())),
        });
        let mut has_reported = false;
        for change in presence.into_iter().chain(reports) {
            let key = change.key();
            let old = self.manager.catalog().get(&key);
            self.manager.observe(change);
            updates.record_changed(self.manager.catalog(), &key, old.as_ref());
            has_reported = true;
        }
        has_reported
    }
}

impl Role for Standalone {
    fn catalog(&self) -> &Catalog {
        self.manager.catalog()
    }

    fn leader(&self) -> Option<&NodeName> {
        Some(&self.name)
    }

    fn advance(&mut self, now: Now) {
        self.manager.advance(now);
    }

    fn wall_clock(&self) -> WallClock {
        self.manager.wall_clock()
    }

    fn set_wall_clock(&mut self, clock: WallClock) {
        self.manager.set_wall_clock(clock);
    }

    fn next_deadline(&self) -> Option<Now> {
        self.manager.next_deadline()
    }

    fn catch_up(&mut self, client: u64, _: bool, updates: &mut Updates) {
        updates.respond(client, Response::CaughtUp);
    }

    fn submit(&mut self, client: u64, request: Request, node: &mut Node, updates: &mut Updates) {
        self.verdicts.push((client, self.manager.handle_request(&self.name, request)));
        // Those in line get what this request has freed before the next one can take it.
        self.settle(node, updates);
    }

    fn settle(&mut self, node: &mut Node, updates: &mut Updates) {
        loop {
            while self.manager.step() {}
            if !self.exchange(node, updates) {
                return;
            }
        }
    }

    fn changes(&self) -> Vec<Change> {
        self.manager.changes()
    }

    fn confirm(&mut self, updates: &mut Updates) {
        let (before, notices) = self.manager.confirm();
        updates.work_dropped(&notices);
        for (key, old) in &before {
            updates.record_changed(self.manager.catalog(), key, old.as_ref());
        }
        for (client, verdict) in self.verdicts.drain(..) {
            updates.respond(client, Response::Decided(verdict.map_err(|refusal| refusal.to_string())));
        }
    }

    fn roll_back(&mut self, error: &CommitError, node: &mut Node, updates: &mut Updates) -> BTreeSet<RecordId> {
        let subject = |change: &Change| match change.key() {
            Key::Volume(id) | Key::Snapshot(id) => Some(id),
            _ => None,
        };
        let unstored = self.manager.changes().iter().filter_map(subject).collect();
        self.manager.roll_back();
        self.exchange(node, updates);
        node.cancel_repairs();
        self.exchange(node, updates);
        for (client, _) in self.verdicts.drain(..) {
            updates.respond(client, Response::Unstored(error.clone()));
        }
        unstored
    }

    fn poll_writes(&mut self, node: &mut Node, updates: &mut Updates) -> Vec<Action> {
        self.pass_reports(node, updates);
        Vec::new()
    }
}
