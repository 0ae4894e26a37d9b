//! The leader's side: the election, and the manager's work as transactions that the leader's key guards.
//!
//! The manager runs ahead of etcd on a copy of the replica. When a transaction's fate is in doubt the leader resigns
//! and stands again. The new term voids that transaction if it has not landed, and starts from what has.

use std::sync::Arc;

use super::fencing::Fencing;
use super::pen::{Batch, Context, Pen, Readiness};
use super::replica::Replica;
use crate::engine::digest::Digest;
use crate::engine::{Action, ClusterSetup, Now};
use crate::manager::Manager;
use crate::model::{
    Bulletin, Change, Commit, Content, Happening, Id, Key, Leader, Letter, Name, NodeVerb, Outcome, Random, Record,
    Request,
};
use crate::node::Node;

pub struct Office {
    setup: ClusterSetup,
    name_prefix: Option<String>,
    pen: Pen,
    /// The term that this node stands for or holds.
    term: Option<Id>,
    reign: Option<Box<Reign>>,
}

struct Reign {
    manager: Manager,
    fencing: Fencing,
    /// Decided, and too much for the last transaction.
    carried: Option<Decision>,
}

/// One request or step of the manager's. It is split only if it is a step that no transaction can hold.
#[derive(Default)]
struct Decision {
    batch: Batch,
    bulletin: Bulletin,
}

impl Office {
    pub fn new(setup: ClusterSetup, name_prefix: Option<String>) -> Self {
        Self { setup, name_prefix, pen: Pen::default(), term: None, reign: None }
    }

    pub fn resign(&mut self) {
        (self.term, self.reign) = (None, None);
    }

    pub fn observe(&mut self, change: &Change) {
        let Some(reign) = &mut self.reign else { return };
        match change.key() {
            Key::Report(..) | Key::Presence(_) => reign.manager.observe(change.clone()),
            Key::Leader => self.resign(),
            _ => {}
        }
    }

    pub fn hear(&mut self, id: u64, outcome: &Commit, now: Now, random: &mut Random) {
        if self.pen.hear(id, outcome, now, random) && !matches!(outcome, Commit::Done(_)) {
            self.resign();
        }
    }

    pub fn hear_of_task(&mut self, task: u64, outcome: &Outcome, now: Now, random: &mut Random, digest: &mut Digest) {
        if let Some(reign) = &mut self.reign {
            digest.happenings.extend(reign.fencing.hear(task, outcome, now, random));
        }
    }

    pub fn fence_failure(&self, node: &Name) -> Option<String> {
        self.reign.as_ref()?.fencing.failure(node)
    }

    pub fn deadlines(&self) -> impl Iterator<Item = Now> {
        let of_reign = self.reign.iter().flat_map(|it| it.fencing.deadlines().chain(it.manager.next_deadline()));
        of_reign.chain(self.pen.next_deadline())
    }

    pub fn write(
        &mut self,
        context: &mut Context,
        node: &mut Node,
        is_seated: bool,
        digest: &mut Digest,
    ) -> Vec<Action> {
        match self.pen.readiness(context) {
            Readiness::Busy => return Vec::new(),
            Readiness::Doubtful => self.resign(),
            Readiness::Ready => {}
        }
        let (replica, now) = (context.replica, context.now);
        let held = replica.leader.as_ref().filter(|(leader, _)| Some(leader.term) == self.term);
        let Some((_, revision)) = held else {
            return is_seated.then(|| self.stand(context)).flatten().into_iter().collect();
        };
        let reign = self.reign.get_or_insert_with(|| {
            let (name, message) = (replica.name.to_string(), "leads the cluster".into());
            digest.happenings.push(Happening { level: log::Level::Info, kind: "node", name, message });
            let (catalog, prefix, seed) = (replica.catalog.clone(), self.name_prefix.clone(), context.random.number());
            let manager = Manager::new(catalog, replica.name.clone(), prefix, seed, now);
            Box::new(Reign { manager, fencing: Fencing::default(), carried: None })
        });
        reign.manager.advance(now);
        let mut batch = reign.next_batch(replica);
        let mut actions = Vec::new();
        if self.setup.has_fence_command {
            actions.extend(reign.fencing.follow(&reign.manager, self.setup.node_timeout, now, node));
        }
        if !batch.is_empty() {
            batch.guard(Key::Leader, Some(*revision));
            actions.push(self.pen.send(batch, context.random));
        }
        actions
    }

    /// A node stands when nobody leads, or when an earlier term of its own still does.
    fn stand(&mut self, context: &mut Context) -> Option<Action> {
        self.resign();
        let replica = context.replica;
        if replica.leader.as_ref().is_some_and(|(leader, _)| leader.node != replica.name) {
            return None;
        }
        let leader = Leader { node: replica.name.clone(), term: *self.term.insert(context.random.id()) };
        let mut batch = Batch::of(Change::Put(Record::Leader(leader)), Some(context.lease));
        batch.guard(Key::Leader, replica.leader.as_ref().map(|(_, revision)| *revision));
        Some(self.pen.send(batch, context.random))
    }
}

impl Reign {
    fn next_batch(&mut self, replica: &Replica) -> Batch {
        let Decision { mut batch, mut bulletin } = self.carried.take().unwrap_or_default();
        let is_open = |(letter, _): &&(Arc<Letter>, i64)| bulletin.verdicts.iter().all(|(id, _)| *id != letter.id);
        let mut letters: Vec<_> = replica.letters.values().filter(is_open).collect();
        letters.sort_unstable_by_key(|(letter, revision)| (*revision, letter.number));
        let mut letters = letters.into_iter();
        while !batch.is_oversized()
            && let Some(mut decision) = self.decide(&replica.name, &mut letters)
        {
            if !batch.has_room_for(&decision.batch) {
                self.carried = Some(decision);
                break;
            }
            batch.absorb(decision.batch);
            bulletin.verdicts.append(&mut decision.bulletin.verdicts);
            bulletin.notices.append(&mut decision.bulletin.notices);
        }
        // A step cannot be refused. Volumes are written before the line, so a successor would take it again.
        if batch.is_oversized() && bulletin.verdicts.is_empty() {
            self.carried = Some(Decision { batch: batch.split_off_excess(), bulletin });
        } else if bulletin != Bulletin::default() {
            batch.write(Change::Put(Record::Bulletin(Arc::new(bulletin))), None);
        }
        batch
    }

    /// Steps come before requests, so that those in line get what is freed before a newcomer can take it.
    fn decide(&mut self, here: &Name, letters: &mut dyn Iterator<Item = &(Arc<Letter>, i64)>) -> Option<Decision> {
        let mut decision = Decision::default();
        if let Some(name) = self.fencing.take_fenced(&self.manager) {
            // A node that has come back since its command ran is using its volumes again.
            decision.batch.guard(Key::Presence(name.clone()), None);
            self.manager.request(here, Request::Node { name, verb: NodeVerb::Fence }).ok();
        } else if !self.manager.step() {
            let (letter, revision, request) = loop {
                let (letter, revision) = letters.next()?;
                if let Content::Request(request) = &letter.content {
                    break (letter, *revision, request.clone());
                }
            };
            let mut verdict = self.manager.request(&letter.from, request);
            if self.changes().is_oversized() {
                self.manager.roll_back();
                verdict = Err("that changes more than etcd takes at once; ask for fewer volumes at a time".into());
            }
            decision.bulletin.verdicts.push((letter.id, verdict));
            decision.batch.guard(Key::Letter(letter.id), Some(revision));
            decision.batch.write(Change::Delete(Key::Letter(letter.id)), None);
        }
        decision.batch.absorb(self.changes());
        for silent in self.manager.take_presumed_silent() {
            decision.batch.guard(Key::Presence(silent), None);
        }
        self.manager.take_touched();
        (_, decision.bulletin.notices) = self.manager.confirm();
        if decision.bulletin != Bulletin::default() {
            decision.batch.weigh(&Change::Put(Record::Bulletin(Arc::new(decision.bulletin.clone()))));
        }
        Some(decision)
    }

    fn changes(&self) -> Batch {
        let mut batch = Batch::default();
        self.manager.changes().into_iter().for_each(|change| batch.write(change, None));
        batch
    }
}
