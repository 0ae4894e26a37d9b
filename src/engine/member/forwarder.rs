//! Forwards between nodes: requests to the leader, queries to a node that has the plugin, and their answers.
//!
//! The transaction that answers a request also deletes it. So one that is neither in etcd nor answered has not been
//! acted on, and can be posted again.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use super::replica::Replica;
use super::txn_slot::Batch;
use crate::engine::reasons::QueryError;
use crate::engine::updates::{Response, Updates};
use crate::limits;
use crate::model::{Answer, Change, Content, ForwardedRequest, Found, Id, Key, Lease, NodeName, Record};

#[derive(Default)]
pub struct Forwarder {
    /// By their numbers.
    outbox: BTreeMap<u64, Outgoing>,
    numbers: BTreeMap<Id, u64>,
    last: u64,
    /// Queries that nobody waits for any more.
    cancelled: BTreeSet<Id>,
    /// Queries for this node that it has taken up.
    taken: BTreeSet<Id>,
    findings: VecDeque<Arc<Found>>,
}

struct Outgoing {
    client: u64,
    forwarded: Arc<ForwardedRequest>,
    was_posted: bool,
}

impl Forwarder {
    pub fn send(&mut self, client: u64, from: &NodeName, id: Id, content: Content) {
        self.last += 1;
        let forwarded = Arc::new(ForwardedRequest { id, from: from.clone(), number: self.last, content });
        self.outbox.insert(self.last, Outgoing { client, forwarded, was_posted: false });
        self.numbers.insert(id, self.last);
    }

    pub fn answer(&mut self, node: &NodeName, forwarded: Id, answer: Answer) {
        let Some(mut found) = Found::new(node.clone(), forwarded, answer).map(Arc::new) else { return };
        if Batch::of(Change::Put(Record::Finding(Arc::clone(&found))), None).is_oversized() {
            Arc::make_mut(&mut found).finding = Err(QueryError::TooLargeForEtcd(node.clone()).to_string());
        }
        self.findings.push_back(found);
    }

    pub fn is_waiting(&self, client: u64) -> bool {
        self.outbox.values().any(|outgoing| outgoing.client == client)
    }

    /// A request that is in etcd already stays there, and may yet be accepted.
    pub fn forget(&mut self, client: u64) {
        let theirs = self.outbox.values().filter(|outgoing| outgoing.client == client);
        for id in theirs.map(|outgoing| outgoing.forwarded.id).collect::<Vec<_>>() {
            if self.close(id).is_some_and(|it| it.was_posted && matches!(it.forwarded.content, Content::Query { .. })) {
                self.cancelled.insert(id);
            }
        }
    }

    pub fn observe(&mut self, change: &Change, here: &NodeName, updates: &mut Updates) {
        match change {
            Change::Put(Record::LeaderReplies(replies)) => {
                for (forwarded, verdict) in &replies.verdicts {
                    self.respond(*forwarded, Response::Decided(verdict.clone()), updates);
                }
            }
            Change::Put(Record::Finding(found)) => {
                self.respond(found.forwarded, Response::Answered(found.answer()), updates);
            }
            Change::Put(Record::ForwardedRequest(forwarded)) => {
                if let Content::Query { to, query } = &forwarded.content
                    && to == here
                    && self.taken.insert(forwarded.id)
                {
                    updates.add_peer_query(forwarded.id, query.clone());
                }
            }
            Change::Delete(Key::ForwardedRequest(id)) => drop(self.taken.remove(id)),
            _ => {}
        }
    }

    /// The watch has skipped part of history, and with it perhaps the answer to a request.
    pub fn handle_gap(&mut self, replica: &Replica, updates: &mut Updates) {
        let is_lost = |it: &&Outgoing| {
            it.was_posted
                && matches!(it.forwarded.content, Content::Request(_))
                && !replica.forwarded_requests().contains_key(&it.forwarded.id)
        };
        for id in self.outbox.values().filter(is_lost).map(|outgoing| outgoing.forwarded.id).collect::<Vec<_>>() {
            self.respond(id, Response::Lost, updates);
        }
    }

    /// The replica must show the fate of every earlier transaction of this node's.
    pub fn fill(&mut self, batch: &mut Batch, replica: &Replica, lease: Lease) {
        let is_posted = |id: &Id| replica.forwarded_requests().contains_key(id);
        self.findings.retain(|found| is_posted(&found.forwarded));
        if let Some(found) = self.findings.front() {
            let mut answer = Batch::of(Change::Put(Record::Finding(Arc::clone(found))), Some(lease));
            answer.write(Change::Delete(Key::ForwardedRequest(found.forwarded)), None);
            batch.try_absorb(answer);
        }
        self.cancelled.retain(is_posted);
        for id in &self.cancelled {
            batch.try_absorb(Batch::of(Change::Delete(Key::ForwardedRequest(*id)), None));
        }
        let window = self.outbox.values_mut().take(limits::FORWARDED_IN_FLIGHT);
        for outgoing in window.filter(|outgoing| !is_posted(&outgoing.forwarded.id)) {
            if !batch.try_absorb(Batch::of(
                Change::Put(Record::ForwardedRequest(Arc::clone(&outgoing.forwarded))),
                Some(lease),
            )) {
                return;
            }
            outgoing.was_posted = true;
        }
    }

    fn respond(&mut self, forwarded: Id, response: Response, updates: &mut Updates) {
        if let Some(outgoing) = self.close(forwarded) {
            updates.respond(outgoing.client, response);
        }
    }

    fn close(&mut self, forwarded: Id) -> Option<Outgoing> {
        self.outbox.remove(&self.numbers.remove(&forwarded)?)
    }
}
