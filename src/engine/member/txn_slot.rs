//! Writes to etcd one transaction at a time, each within etcd's limits.

use std::collections::BTreeMap;

use super::replica::Replica;
use crate::engine::input::{Action, Now};
use crate::limits;
use crate::model::{Change, Commit, Guard, Key, Lease, Random, ToEtcd, Transaction};
use crate::timer::backoff;

/// What every write goes by.
pub struct TxnContext<'a> {
    pub replica: &'a Replica,
    pub lease: Lease,
    pub now: Now,
    pub random: &'a mut Random,
}

#[derive(Default)]
pub enum TxnSlot {
    #[default]
    Free,
    Sent {
        id: u64,
        failures: u32,
    },
    /// The next transaction waits until the watch has shown this one, since it is worked out from the replica.
    Written {
        revision: i64,
        deadline: Now,
    },
    Failed {
        failures: u32,
        until: Now,
    },
}

/// Whether a transaction can be sent.
#[derive(PartialEq, Eq)]
pub enum Readiness {
    Ready,
    Busy,
    /// The watch never showed the last one, as when etcd was restored from a backup.
    Doubtful,
}

impl TxnSlot {
    pub fn readiness(&mut self, context: &TxnContext) -> Readiness {
        match *self {
            Self::Free => Readiness::Ready,
            Self::Written { revision, .. } if context.replica.revision() >= revision => {
                *self = Self::Free;
                Readiness::Ready
            }
            Self::Written { deadline, .. } if context.now >= deadline => {
                *self = Self::Free;
                Readiness::Doubtful
            }
            Self::Failed { until, .. } if context.now >= until => Readiness::Ready,
            _ => Readiness::Busy,
        }
    }

    pub fn send(&mut self, batch: Batch, random: &mut Random) -> Action {
        let (id, failures) = (random.number(), if let Self::Failed { failures, .. } = *self { failures } else { 0 });
        *self = Self::Sent { id, failures };
        let transaction = Transaction { guards: batch.guards, writes: batch.writes.into_values().collect() };
        Action::Etcd(ToEtcd::Commit { id, transaction })
    }

    /// False if the outcome is of another slot's transaction.
    pub fn handle(&mut self, id: u64, outcome: &Commit, now: Now, random: &mut Random) -> bool {
        let failures = match *self {
            Self::Sent { id: sent, failures } if sent == id => failures.saturating_add(1),
            _ => return false,
        };
        *self = match *outcome {
            Commit::Done(revision) => Self::Written { revision, deadline: now.saturating_add(limits::WATCH_TIMEOUT) },
            _ => {
                let until = now.saturating_add(backoff(failures, limits::ETCD_PAUSE_CAP, random.number()));
                Self::Failed { failures, until }
            }
        };
        true
    }

    pub fn next_deadline(&self) -> Option<Now> {
        match *self {
            Self::Written { deadline, .. } | Self::Failed { until: deadline, .. } => Some(deadline),
            Self::Free | Self::Sent { .. } => None,
        }
    }
}

/// A transaction in the making. A later change of a key takes the place of an earlier one.
#[derive(Default)]
pub struct Batch {
    guards: Vec<Guard>,
    writes: BTreeMap<Key, (Change, Option<Lease>)>,
    bytes: usize,
}

impl Batch {
    pub fn of(change: Change, lease: Option<Lease>) -> Self {
        let mut batch = Self::default();
        batch.write(change, lease);
        batch
    }

    pub fn is_empty(&self) -> bool {
        self.writes.is_empty()
    }

    pub fn is_oversized(&self) -> bool {
        self.bytes > limits::TRANSACTION_BYTES || self.writes.len() > limits::TRANSACTION_WRITES
    }

    /// Keeps the first writes that fit one transaction, and gives the rest, under the same guards.
    pub fn split_off_excess(&mut self) -> Self {
        let mut rest = Self { guards: self.guards.clone(), ..Self::default() };
        self.bytes = 0;
        for (change, lease) in std::mem::take(&mut self.writes).into_values() {
            let write = Self::of(change, lease);
            if rest.is_empty() && self.has_room_for(&write) { self.absorb(write) } else { rest.absorb(write) }
        }
        rest
    }

    /// With no revision, the key must be absent.
    pub fn guard(&mut self, key: Key, revision: Option<i64>) {
        let guard = match revision {
            Some(revision) => Guard::Unchanged(key, revision),
            None => Guard::Absent(key),
        };
        if !self.guards.contains(&guard) {
            self.guards.push(guard);
        }
    }

    pub fn write(&mut self, change: Change, lease: Option<Lease>) {
        self.weigh(&change);
        self.writes.insert(change.key(), (change, lease));
    }

    /// Counts a change that travels with this batch by other means.
    pub fn weigh(&mut self, change: &Change) {
        if let Change::Put(record) = change {
            self.bytes += record.encode().map_or(0, |body| body.len());
        }
    }

    /// An empty batch takes anything.
    pub fn has_room_for(&self, other: &Self) -> bool {
        let operations = (self.writes.len() + other.writes.len()).max(self.guards.len() + other.guards.len());
        self.is_empty()
            || (operations <= limits::TRANSACTION_WRITES && self.bytes + other.bytes <= limits::TRANSACTION_BYTES)
    }

    pub fn absorb(&mut self, mut other: Self) {
        other.guards.retain(|guard| !self.guards.contains(guard));
        self.guards.append(&mut other.guards);
        self.writes.extend(other.writes);
        self.bytes += other.bytes;
    }

    /// False, and nothing added, if there is no room.
    pub fn try_absorb(&mut self, other: Self) -> bool {
        let fits = self.has_room_for(&other);
        if fits {
            self.absorb(other);
        }
        fits
    }
}
