//! How the engine of a cluster member talks to etcd and to its watchdog: the few operations it needs, as messages.

use std::time::Duration;

use super::{Change, Key, Record};

/// An etcd lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease(pub i64);

/// A condition of a transaction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Guard {
    Absent(Key),
    /// The key was last written at this revision.
    Unchanged(Key, i64),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transaction {
    pub guards: Vec<Guard>,
    /// No key twice. A put is tied to the lease, if one is given.
    pub writes: Vec<(Change, Option<Lease>)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ToEtcd {
    /// Sent once, never repeated, and answered by [`FromEtcd::Committed`].
    Commit { id: u64, transaction: Transaction },
    /// Answered by [`FromEtcd::CaughtUp`], after every transaction that had ended before this was sent.
    CatchUp { id: u64 },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Commit {
    /// At this revision.
    Done(i64),
    /// A guard did not hold, or the lease is gone. Nothing was written.
    Rejected,
    /// It may have been written, or may still be.
    Unknown(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FromEtcd {
    /// Every record and the revision of its last write, at first and whenever the watch could not be resumed.
    Snapshot {
        revision: i64,
        records: Vec<(Record, i64)>,
    },
    /// One whole transaction.
    Changed {
        revision: i64,
        changes: Vec<Change>,
    },
    /// This lease cannot lapse before `until`, a time since the agent's start.
    Leased {
        lease: Lease,
        until: Duration,
    },
    Committed {
        id: u64,
        outcome: Commit,
    },
    CaughtUp {
        id: u64,
        outcome: Result<(), String>,
    },
    /// Why etcd cannot be used, or `None` once it can again.
    Fault(Option<String>),
    Health(EtcdHealth),
}

/// How etcd's members look from this node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EtcdHealth {
    /// The configured addresses that do not answer, and why.
    pub silent: Vec<(String, String)>,
    pub voters: Vec<Voter>,
}

/// A member of etcd that counts toward its quorum.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Voter {
    pub name: String,
    pub answers: bool,
    /// It has an address of this machine.
    pub is_here: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToWatchdog {
    /// Arms it if need be, and feeds it until this time since the agent's start. Does nothing once that has passed.
    FeedUntil(Duration),
    /// Stops it, whichever agent armed it.
    Disarm,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FromWatchdog {
    Armed,
    Disarmed,
    /// It is no longer fed, and nothing can be relied on.
    Failed(String),
}
