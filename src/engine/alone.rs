//! One machine: the manager runs here, and its records share the node's commit. Reports are never stored.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::assignments::Assignments;
use super::digest::{Digest, News};
use super::role::Role;
use super::{Action, Now};
use crate::manager::{Catalog, Manager};
use crate::model::{Accepted, Change, CommitError, Id, Key, Name, NodeVerb, Record, Refusal, Request};
use crate::node::Node;

pub struct Alone {
    name: Name,
    manager: Manager,
    assignments: Assignments,
    /// They stand or fall with the next commit.
    verdicts: Vec<(u64, Result<Accepted, Refusal>)>,
}

impl Alone {
    pub fn new(records: Vec<Record>, name_prefix: Option<String>, node: &mut Node, seed: u64) -> Result<Self, String> {
        let name = node.machine().name.clone();
        let mut catalog = Catalog::new(false);
        records.into_iter().for_each(|record| drop(catalog.apply(Change::Put(record))));
        let former_names: Vec<Name> = catalog.nodes().map(|it| it.name.clone()).filter(|it| *it != name).collect();
        let mut manager = Manager::new(catalog, name.clone(), name_prefix, seed, Now::ZERO);
        for former in former_names {
            manager.request(&name, Request::Node { name: former, verb: NodeVerb::Remove })?;
        }
        let mut assignments = Assignments::default();
        assignments.hand_over_all(manager.catalog(), node);
        node.trust_records_until(Now::MAX);
        let mut alone = Self { name, manager, assignments, verdicts: Vec::new() };
        alone.exchange(node, &mut Digest::default());
        Ok(alone)
    }

    /// Records down, reports up. False if the node had nothing new to say.
    fn exchange(&mut self, node: &mut Node, digest: &mut Digest) -> bool {
        for key in self.manager.take_touched() {
            self.assignments.hand_over(self.manager.catalog(), node, &key);
        }
        node.settle();
        self.pass_up(node, digest)
    }

    fn pass_up(&mut self, node: &mut Node, digest: &mut Digest) -> bool {
        let presence = node.take_presence().map(|presence| Change::Put(Record::Presence(Arc::new(presence))));
        let reports = node.take_reports().into_iter().map(|(id, report)| match report {
            Some(report) => Change::Put(Record::Report(report)),
            None => Change::Delete(Key::Report(id, self.name.clone())),
        });
        let mut said = false;
        for change in presence.into_iter().chain(reports) {
            let key = change.key();
            let old = self.manager.catalog().get(&key);
            self.manager.observe(change);
            digest.note(self.manager.catalog(), &key, old.as_ref());
            said = true;
        }
        said
    }
}

impl Role for Alone {
    fn catalog(&self) -> &Catalog {
        self.manager.catalog()
    }

    fn leader(&self) -> Option<&Name> {
        Some(&self.name)
    }

    fn advance(&mut self, now: Now) {
        self.manager.advance(now);
    }

    fn next_deadline(&self) -> Option<Now> {
        self.manager.next_deadline()
    }

    fn catch_up(&mut self, client: u64, digest: &mut Digest) {
        digest.news.push((client, News::CaughtUp));
    }

    fn submit(&mut self, client: u64, request: Request, node: &mut Node, digest: &mut Digest) {
        self.verdicts.push((client, self.manager.request(&self.name, request)));
        // Those in line get what this request has freed before the next one can take it.
        self.settle(node, digest);
    }

    fn settle(&mut self, node: &mut Node, digest: &mut Digest) {
        loop {
            while self.manager.step() {}
            if !self.exchange(node, digest) {
                return;
            }
        }
    }

    fn changes(&self) -> Vec<Change> {
        self.manager.changes()
    }

    fn confirm(&mut self, digest: &mut Digest) {
        let (before, notices) = self.manager.confirm();
        digest.post(&notices);
        for (key, old) in &before {
            digest.note(self.manager.catalog(), key, old.as_ref());
        }
        digest.news.extend(self.verdicts.drain(..).map(|(client, verdict)| (client, News::Verdict(verdict))));
    }

    fn roll_back(&mut self, error: &CommitError, node: &mut Node, digest: &mut Digest) -> BTreeSet<Id> {
        let subject = |change: &Change| match change.key() {
            Key::Volume(id) | Key::Snapshot(id) => Some(id),
            _ => None,
        };
        let unstored = self.manager.changes().iter().filter_map(subject).collect();
        self.manager.roll_back();
        self.exchange(node, digest);
        node.cancel_repairs();
        self.exchange(node, digest);
        digest.news.extend(self.verdicts.drain(..).map(|(client, _)| (client, News::Unstored(error.clone()))));
        unstored
    }

    fn poll_writes(&mut self, node: &mut Node, digest: &mut Digest) -> Vec<Action> {
        self.pass_up(node, digest);
        Vec::new()
    }
}
