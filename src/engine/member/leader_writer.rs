//! The leader's side: the election, and the manager's work as transactions that the leader's key guards.
//!
//! The manager runs ahead of etcd on a copy of the replica. When a transaction's fate is in doubt the leader resigns
//! and campaigns again. The new term voids that transaction if it has not landed, and starts from what has.

use std::sync::Arc;

use super::fencing::Fencing;
use super::replica::Replica;
use super::txn_slot::{Batch, Readiness, TxnContext, TxnSlot};
use crate::engine::input::{Action, Now};
use crate::engine::updates::Updates;
use crate::manager::{Manager, Refusal};
use crate::model::{
    Change, Commit, Content, Event, ForwardedRequest, Id, Key, Leader, LeaderReplies, Random, Record, Request,
    WallClock,
};
use crate::node::Node;

pub struct LeaderWriter {
    name_prefix: Option<String>,
    txn_slot: TxnSlot,
    wall_clock: WallClock,
    /// The term that this node campaigns for or holds.
    term: Option<Id>,
    leadership: Option<Box<Leadership>>,
}

struct Leadership {
    manager: Manager,
    /// Decided, and too much for the last transaction.
    carried: Option<Decision>,
}

/// One request or step of the manager's. It is split only if it is a step that no transaction can hold.
#[derive(Default)]
struct Decision {
    batch: Batch,
    replies: LeaderReplies,
}

impl LeaderWriter {
    pub fn new(name_prefix: Option<String>) -> Self {
        Self {
            name_prefix,
            txn_slot: TxnSlot::default(),
            wall_clock: WallClock::default(),
            term: None,
            leadership: None,
        }
    }

    pub fn wall_clock(&self) -> WallClock {
        self.wall_clock
    }

    pub fn set_wall_clock(&mut self, clock: WallClock) {
        self.wall_clock = clock;
    }

    pub fn resign(&mut self) {
        self.term = None;
        self.leadership = None;
    }

    pub fn observe(&mut self, change: &Change) {
        let Some(leadership) = &mut self.leadership else { return };
        match change.key() {
            Key::Report(..) | Key::Presence(_) | Key::Agent(_) | Key::Declarations(_) => {
                leadership.manager.observe(change.clone());
            }
            // A node has raised the alarm. The manager's own changes of the record keep its serial.
            Key::EtcdRestore => {
                let known = leadership.manager.catalog().etcd_restore().map(|restore| restore.serial);
                if !matches!(change, Change::Put(Record::EtcdRestore(restore)) if Some(restore.serial) == known) {
                    self.resign();
                }
            }
            Key::Leader => self.resign(),
            _ => {}
        }
    }

    pub fn handle(&mut self, id: u64, outcome: &Commit, now: Now, random: &mut Random) {
        if self.txn_slot.handle(id, outcome, now, random) && !matches!(outcome, Commit::Done(_)) {
            self.resign();
        }
    }

    pub fn deadlines(&self) -> impl Iterator<Item = Now> {
        let of_manager = self.leadership.as_ref().and_then(|leadership| leadership.manager.next_deadline());
        of_manager.into_iter().chain(self.txn_slot.next_deadline())
    }

    pub fn write(
        &mut self,
        context: &mut TxnContext,
        node: &mut Node,
        fencing: &mut Fencing,
        is_registered: bool,
        updates: &mut Updates,
    ) -> Vec<Action> {
        match self.txn_slot.readiness(context) {
            Readiness::Busy => return Vec::new(),
            Readiness::Doubtful => self.resign(),
            Readiness::Ready => {}
        }
        let (replica, now) = (context.replica, context.now);
        let held = replica.leader().filter(|(leader, _)| Some(leader.term) == self.term);
        let Some((_, revision)) = held else {
            fencing.resign();
            return is_registered.then(|| self.campaign(context)).flatten().into_iter().collect();
        };
        let leadership = self.leadership.get_or_insert_with(|| {
            let (name, message) = (replica.name().to_string(), "leads the cluster".into());
            updates.add_events([Event { level: log::Level::Info, kind: "node", name, message }]);
            let (catalog, prefix, seed) =
                (replica.catalog().clone(), self.name_prefix.clone(), context.random.number());
            let manager = Manager::new(catalog, replica.name().clone(), prefix, seed, now);
            Box::new(Leadership { manager, carried: None })
        });
        leadership.manager.advance(now);
        leadership.manager.set_wall_clock(self.wall_clock);
        fencing.plan(replica, now);
        let mut batch = leadership.next_batch(replica, fencing, now);
        let mut actions = Vec::new();
        if fencing.start_commands(replica, now, node, &mut actions) && batch.is_empty() {
            batch.write(Change::Put(Record::LeaderReplies(Arc::default())), None);
        }
        if !batch.is_empty() {
            batch.guard(Key::EtcdRestore, replica.restore_revision());
            batch.guard(Key::Leader, Some(*revision));
            actions.push(self.txn_slot.send(batch, context.random));
        }
        actions
    }

    /// A node campaigns when nobody leads, or when an earlier term of its own still does.
    fn campaign(&mut self, context: &mut TxnContext) -> Option<Action> {
        self.resign();
        let replica = context.replica;
        if replica.leader().is_some_and(|(leader, _)| leader.node != *replica.name()) {
            return None;
        }
        let leader = Leader { node: replica.name().clone(), term: *self.term.insert(context.random.id()) };
        let mut batch = Batch::of(Change::Put(Record::Leader(leader)), Some(context.lease));
        batch.guard(Key::Leader, replica.leader().map(|(_, revision)| *revision));
        Some(self.txn_slot.send(batch, context.random))
    }
}

impl Leadership {
    fn next_batch(&mut self, replica: &Replica, fencing: &Fencing, now: Now) -> Batch {
        let Decision { mut batch, mut replies } = self.carried.take().unwrap_or_default();
        let is_open =
            |(forwarded, _): &&(Arc<ForwardedRequest>, i64)| replies.verdicts.iter().all(|(id, _)| *id != forwarded.id);
        let mut requests: Vec<_> = replica.forwarded_requests().values().filter(is_open).collect();
        requests.sort_unstable_by_key(|(forwarded, revision)| (*revision, forwarded.number));
        let mut requests = requests.into_iter();
        while !batch.is_oversized()
            && let Some(mut decision) = self.decide(replica, fencing, now, &mut requests)
        {
            if !batch.has_room_for(&decision.batch) {
                self.carried = Some(decision);
                break;
            }
            batch.absorb(decision.batch);
            replies.verdicts.append(&mut decision.replies.verdicts);
            replies.notices.append(&mut decision.replies.notices);
        }
        // A step cannot be refused. Volumes are written before the line, so a successor would take it again.
        if batch.is_oversized() && replies.verdicts.is_empty() {
            self.carried = Some(Decision { batch: batch.split_off_excess(), replies });
        } else if replies != LeaderReplies::default() {
            batch.write(Change::Put(Record::LeaderReplies(Arc::new(replies))), None);
        }
        batch
    }

    /// Steps come before requests, so that those in line get what is freed before a newcomer can take it.
    fn decide(
        &mut self,
        replica: &Replica,
        fencing: &Fencing,
        now: Now,
        requests: &mut dyn Iterator<Item = &(Arc<ForwardedRequest>, i64)>,
    ) -> Option<Decision> {
        let mut decision = Decision::default();
        if let Some((name, verb)) = fencing.due_request(self.manager.catalog(), replica, now) {
            // A node that has been back since, however briefly, has written this.
            decision.batch.guard(Key::Agent(name.clone()), replica.agent_revision(&name));
            self.manager.handle_request(replica.name(), Request::Node { name, verb }).ok()?;
        } else if !self.manager.step() {
            let (forwarded, revision, request) = loop {
                let (forwarded, revision) = requests.next()?;
                if let Content::Request(request) = &forwarded.content {
                    break (forwarded, *revision, request.clone());
                }
            };
            let mut verdict = match self.manager.catalog().open_restore() {
                Some(restore) if revision <= restore.noticed_at => Err(Refusal::RestoreOpen),
                _ => self.manager.handle_request(&forwarded.from, request),
            };
            if self.changes().is_oversized() {
                self.manager.roll_back();
                verdict = Err(Refusal::TooManyChanges);
            }
            decision.replies.verdicts.push((forwarded.id, verdict.map_err(|refusal| refusal.to_string())));
            decision.batch.guard(Key::ForwardedRequest(forwarded.id), Some(revision));
            decision.batch.write(Change::Delete(Key::ForwardedRequest(forwarded.id)), None);
        }
        decision.batch.absorb(self.changes());
        for silent in self.manager.take_presumed_silent() {
            decision.batch.guard(Key::Presence(silent), None);
        }
        self.manager.take_touched();
        (_, decision.replies.notices) = self.manager.confirm();
        if decision.replies != LeaderReplies::default() {
            decision.batch.weigh(&Change::Put(Record::LeaderReplies(Arc::new(decision.replies.clone()))));
        }
        Some(decision)
    }

    fn changes(&self) -> Batch {
        let mut batch = Batch::default();
        self.manager.changes().into_iter().for_each(|change| batch.write(change, None));
        batch
    }
}
