//! etcd, and each agent's link to it: revisions, guards, leases, watches, and a network that loses things.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::disk::round_trip;
use crate::engine::Input;
use crate::model::{Change, Commit, FromEtcd, Guard, Key, Lease, Record, ToEtcd, Transaction};
use crate::plan::{Fault, NODE_TIMEOUT};
use crate::world::{Caller, Due, World};

/// etcd's default limit on the operations of one transaction.
const OPERATIONS: usize = 128;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

pub enum Traffic {
    /// A transaction reaches etcd. Without an id, its sender has stopped waiting.
    Commit(Caller, Option<u64>, Box<Transaction>),
    CatchUp(Caller, u64),
    /// The agent reads what its watch has for it.
    Watch(Caller),
    Renew(Caller),
    Expiry(Lease),
}

#[derive(Default)]
pub struct Link {
    pub partitioned: bool,
    /// The watch is broken, and starts again from a snapshot.
    pub stale: bool,
    faulted: bool,
    pub lease: Option<Lease>,
    /// The latest revision that the agent has read.
    revision: i64,
    /// In order, and not yet read by the agent.
    backlog: VecDeque<FromEtcd>,
    /// A read of the backlog is scheduled.
    reading: bool,
}

#[derive(Default)]
pub struct Etcd {
    pub records: BTreeMap<Key, (Record, i64, Option<Lease>)>,
    pub revision: i64,
    /// The world's serial number at each revision.
    written: BTreeMap<i64, u64>,
    /// Transactions that have yet to reach etcd.
    under_way: usize,
    /// When a transaction was last sent.
    last_sent: Duration,
    /// When each lease lapses.
    leases: BTreeMap<i64, Duration>,
    pub links: Vec<Link>,
    /// Leases last so long that an idle hour costs nothing to simulate.
    pub long_leases: bool,
    pub writes: u64,
    backup: Option<Backup>,
}

#[derive(Clone)]
struct Backup {
    records: BTreeMap<Key, (Record, i64, Option<Lease>)>,
    revision: i64,
    leases: Vec<i64>,
}

impl Etcd {
    pub fn new(nodes: usize) -> Self {
        Self { revision: 1, links: (0..nodes).map(|_| Link::default()).collect(), ..Self::default() }
    }

    pub fn get(&self, key: &Key) -> Option<&Record> {
        self.records.get(key).map(|(record, ..)| record)
    }

    pub fn is_live(&self, lease: Lease, now: Duration) -> bool {
        self.leases.get(&lease.0).is_some_and(|end| *end >= now)
    }

    pub fn end_of(&self, lease: Lease) -> Option<Duration> {
        self.leases.get(&lease.0).copied()
    }

    pub fn backup_revision(&self) -> i64 {
        self.backup.as_ref().map_or(i64::MAX, |backup| backup.revision)
    }

    fn holds(&self, guard: &Guard) -> bool {
        match guard {
            Guard::Absent(key) => !self.records.contains_key(key),
            Guard::Unchanged(key, revision) => self.records.get(key).map_or(0, |entry| entry.1) == *revision,
        }
    }

    fn admits(&self, transaction: &Transaction) -> bool {
        let mut leases = transaction.writes.iter().filter_map(|(_, lease)| *lease);
        transaction.guards.iter().all(|guard| self.holds(guard))
            && leases.all(|lease| self.leases.contains_key(&lease.0))
    }
}

impl World {
    pub fn leader(&self) -> Option<usize> {
        match self.etcd.get(&Key::Leader)? {
            Record::Leader(leader) => Some(self.node_named(&leader.node)),
            _ => None,
        }
    }

    /// The time up to which this node, and the leader that it follows, have read the records.
    pub fn informed(&self, node: usize) -> u64 {
        let first_unread = |node: usize| self.etcd.written.range(self.etcd.links[node].revision + 1..).next();
        let unread = [Some(node), self.leader()].into_iter().flatten().filter_map(first_unread);
        unread.map(|(_, time)| *time).min().unwrap_or(self.last_serial())
    }

    /// Whether no request is on its way to the records, and every agent has acted on them.
    pub fn is_cluster_at_rest(&self) -> bool {
        let is_current = |node: usize| {
            let (machine, link) = (&self.machines[node], &self.etcd.links[node]);
            let is_reached = !link.partitioned && !link.faulted && self.pause_left(node).is_none();
            machine.agent.is_none() || (is_reached && link.revision == self.etcd.revision && !machine.has_news)
        };
        let asks_for_work = |(record, ..): &(Record, _, _)| match record {
            Record::Presence(presence) => presence.halting,
            record => matches!(record, Record::ForwardedRequest(_)),
        };
        self.etcd.under_way == 0
            && self.now > self.etcd.last_sent + REQUEST_TIMEOUT * 2
            && self.leader().is_some_and(|leader| self.machines[leader].agent.is_some())
            && (0..self.plan.nodes).all(is_current)
            && !self.etcd.records.values().any(asks_for_work)
    }

    pub fn connect_to_etcd(&mut self, node: usize) {
        let link = &mut self.etcd.links[node];
        *link = Link { partitioned: link.partitioned, stale: true, ..Link::default() };
        self.schedule(Duration::from_millis(1), Due::Etcd(Traffic::Renew(self.caller(node))));
        self.wake_watch(node);
    }

    /// Whether the node is partitioned, and its lease has lapsed.
    pub fn is_cut_off_for_good(&self, node: usize) -> bool {
        let link = &self.etcd.links[node];
        link.partitioned && link.lease.is_some_and(|lease| !self.etcd.is_live(lease, self.now))
    }

    pub fn back_up_etcd(&mut self) {
        let Etcd { records, revision, leases, .. } = &self.etcd;
        let leases = leases.keys().copied().collect();
        self.etcd.backup = Some(Backup { records: records.clone(), revision: *revision, leases });
    }

    /// The leases in a backup start their time anew, and transactions that are on their way still arrive.
    pub fn restore_etcd(&mut self) {
        let Some(Backup { records, revision, leases }) = self.etcd.backup.clone() else { return };
        note!(self, 0, "etcd is restored to revision {revision}");
        self.tally.etcd_restores += 1;
        (self.etcd.records, self.etcd.revision) = (records, revision);
        self.etcd.written.retain(|written, _| *written <= revision);
        self.etcd.leases = leases.iter().map(|lease| (*lease, self.now + NODE_TIMEOUT)).collect();
        leases.into_iter().for_each(|lease| self.schedule(NODE_TIMEOUT, Due::Etcd(Traffic::Expiry(Lease(lease)))));
        for node in 0..self.plan.nodes {
            self.machines[node].closed_at = None;
            self.etcd.links[node].stale = true;
            if self.machines[node].agent.is_some() {
                self.wake_watch(node);
                self.extend_lease(self.caller(node));
            }
        }
    }

    /// Lets the leases of a node that is gone lapse now, instead of in their own time.
    pub fn revoke_leases(&mut self, node: usize) {
        let leases: Vec<_> =
            self.etcd.leases.keys().copied().filter(|id| *id as usize % self.plan.nodes == node).collect();
        for lease in leases {
            self.etcd.leases.insert(lease, self.now);
            self.carry(Traffic::Expiry(Lease(lease)));
        }
    }

    pub fn send_to_etcd(&mut self, caller: Caller, message: ToEtcd) {
        let takes = self.latency(Fault::SlowEtcd, REQUEST_TIMEOUT);
        let traffic = match message {
            ToEtcd::CatchUp { id } => Traffic::CatchUp(caller, id),
            ToEtcd::Commit { id, transaction } => {
                let mut keys: Vec<Key> = transaction.writes.iter().map(|(change, _)| change.key()).collect();
                keys.sort();
                require!(keys.windows(2).all(|pair| pair[0] != pair[1]), "a transaction writes one key twice");
                require!(keys.len().max(transaction.guards.len()) <= OPERATIONS, "a transaction is too big for etcd");
                self.etcd.last_sent = self.now;
                let partitioned = self.etcd.links[caller.node].partitioned;
                if partitioned || self.strikes(Fault::UnknownCommit) {
                    let outcome = Commit::Unknown("no answer".into());
                    let gives_up = self.dice.span(REQUEST_TIMEOUT);
                    self.post(caller, gives_up, Input::Etcd(FromEtcd::Committed { id, outcome }));
                    if !partitioned && !self.dice.one_in(3) {
                        self.etcd.under_way += 1;
                        let lands = self.dice.span(REQUEST_TIMEOUT * 4);
                        self.schedule(lands, Due::Etcd(Traffic::Commit(caller, None, Box::new(transaction))));
                    }
                    return;
                }
                self.etcd.under_way += 1;
                Traffic::Commit(caller, Some(id), Box::new(transaction))
            }
        };
        self.schedule(takes, Due::Etcd(traffic));
    }

    pub fn carry(&mut self, traffic: Traffic) {
        match traffic {
            Traffic::Commit(caller, id, transaction) => {
                self.etcd.under_way -= 1;
                let outcome = if self.etcd.admits(&transaction) {
                    self.write(caller.node, transaction.writes);
                    Commit::Done(self.etcd.revision)
                } else {
                    let is_deposed =
                        |guard: &Guard| matches!(guard, Guard::Unchanged(Key::Leader, _)) && !self.etcd.holds(guard);
                    self.tally.stale_writes += u64::from(transaction.guards.iter().any(is_deposed));
                    Commit::Rejected
                };
                // The answer and the watch race each other.
                if let Some(id) = id {
                    let takes = self.latency(Fault::SlowEtcd, REQUEST_TIMEOUT);
                    self.post(caller, takes, Input::Etcd(FromEtcd::Committed { id, outcome }));
                }
            }
            Traffic::CatchUp(caller, id) if self.is_alive(caller) => {
                let link = &mut self.etcd.links[caller.node];
                if link.partitioned {
                    let news = FromEtcd::CaughtUp { id, outcome: Err("no answer".into()) };
                    return self.post(caller, REQUEST_TIMEOUT, Input::Etcd(news));
                }
                link.backlog.push_back(FromEtcd::CaughtUp { id, outcome: Ok(()) });
                self.wake_watch(caller.node);
            }
            Traffic::Watch(caller) if self.is_alive(caller) => self.read_watch(caller),
            Traffic::Renew(caller) if self.is_alive(caller) => self.renew(caller),
            Traffic::Expiry(lease) if self.etcd.leases.get(&lease.0).is_some_and(|end| *end <= self.now) => {
                self.etcd.leases.remove(&lease.0);
                let tied = self.etcd.records.iter().filter(|(_, entry)| entry.2 == Some(lease));
                let writes = tied.map(|(key, _)| (Change::Delete(key.clone()), None)).collect();
                self.write(lease.0 as usize % self.plan.nodes, writes);
            }
            _ => {}
        }
    }

    fn write(&mut self, author: usize, writes: Vec<(Change, Option<Lease>)>) {
        let revision = self.etcd.revision + 1;
        let mut changes = Vec::new();
        for (change, lease) in writes {
            match &change {
                Change::Put(record) => {
                    let record = if self.plan.encodes { round_trip(record) } else { record.clone() };
                    match &record {
                        Record::Node(node) => self.note_standing(node),
                        // Once the node is back, berth takes an `umount` for a stop again, as it does everywhere.
                        Record::Agent(_) => {
                            self.machines[author].last_written = self.now;
                            self.machines[author].hooks.unstopped.clear();
                        }
                        Record::Leader(_) => self.tally.elections += 1,
                        _ => {}
                    }
                    self.etcd.records.insert(record.key(), (record, revision, lease));
                }
                Change::Delete(key) if self.etcd.records.remove(key).is_none() => continue,
                Change::Delete(_) => {}
            }
            changes.push(change);
        }
        if changes.is_empty() {
            return;
        }
        note!(self, author, "etcd revision {revision}{}", crate::trace::changes(changes.iter()));
        let now = self.serial();
        changes.iter().for_each(|change| self.ledger.note_stored(change, now));
        self.etcd.written.insert(revision, now);
        self.etcd.revision = revision;
        self.etcd.writes += changes.len() as u64;
        for node in 0..self.plan.nodes {
            if self.machines[node].agent.is_some() && !self.etcd.links[node].stale {
                self.etcd.links[node].backlog.push_back(FromEtcd::Changed { revision, changes: changes.clone() });
                self.wake_watch(node);
            }
        }
    }

    pub fn wake_watch(&mut self, node: usize) {
        if !std::mem::replace(&mut self.etcd.links[node].reading, true) {
            let takes = self.latency(Fault::SlowEtcd, NODE_TIMEOUT);
            self.schedule(takes, Due::Etcd(Traffic::Watch(self.caller(node))));
        }
    }

    fn read_watch(&mut self, caller: Caller) {
        if let Some(left) = self.pause_left(caller.node) {
            return self.schedule(left, Due::Etcd(Traffic::Watch(caller)));
        }
        let link = &mut self.etcd.links[caller.node];
        link.reading = false;
        if link.partitioned {
            return;
        }
        if std::mem::take(&mut link.stale) {
            link.backlog.retain(|news| !matches!(news, FromEtcd::Changed { .. }));
            let records = self.etcd.records.values().map(|(record, revision, _)| (record.clone(), *revision)).collect();
            link.backlog.push_front(FromEtcd::Snapshot { revision: self.etcd.revision, records });
        }
        while let Some(news) = self.etcd.links[caller.node].backlog.pop_front() {
            if let FromEtcd::Snapshot { revision, .. } | FromEtcd::Changed { revision, .. } = news {
                self.etcd.links[caller.node].revision = revision;
            }
            self.handle(caller.node, Input::Etcd(news));
            if self.strikes(Fault::SlowEtcd) {
                return self.wake_watch(caller.node);
            }
        }
    }

    fn renew(&mut self, caller: Caller) {
        if let Some(left) = self.pause_left(caller.node) {
            return self.schedule(left, Due::Etcd(Traffic::Renew(caller)));
        }
        let lasts = self.extend_lease(caller);
        self.schedule(lasts / 2, Due::Etcd(Traffic::Renew(caller)));
    }

    /// Gives the time that a lease lasts.
    fn extend_lease(&mut self, caller: Caller) -> Duration {
        if self.pause_left(caller.node).is_some() {
            return NODE_TIMEOUT;
        }
        let fresh = Lease((self.serial() as usize * self.plan.nodes + caller.node) as i64);
        let link = &mut self.etcd.links[caller.node];
        let (cut, was_cut) = (link.partitioned, std::mem::replace(&mut link.faulted, link.partitioned));
        let lasts = if self.etcd.long_leases && !cut { NODE_TIMEOUT * 1000 } else { NODE_TIMEOUT };
        if !cut {
            let lease = link.lease.filter(|lease| self.etcd.leases.contains_key(&lease.0)).unwrap_or(fresh);
            link.lease = Some(lease);
            self.etcd.leases.insert(lease.0, self.now + lasts);
            self.schedule(lasts, Due::Etcd(Traffic::Expiry(lease)));
            let until = self.agent_time(caller.node) + lasts;
            self.handle(caller.node, Input::Etcd(FromEtcd::Leased { lease, until }));
        }
        if cut != was_cut {
            self.handle(caller.node, Input::Etcd(FromEtcd::Fault(cut.then(|| "no answer".into()))));
        }
        lasts
    }
}
