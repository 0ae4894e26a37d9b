//! How far the watch has come, in a form that can be checked against etcd with one small read.

use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::etcd::{self, EtcdMember};
use super::keyspace::Keyspace;
use crate::proto::etcd::event::Kind;
use crate::proto::etcd::{Event, KeyValue, RangeRequest, RequestOp, TxnRequest};

/// Stands for the state of all our keys: a transaction changes the pulse, and a lapsed lease the count.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mark {
    /// Its revision and its value, which is random, so that two histories do not agree by chance.
    liveness_probe: (i64, Vec<u8>),
    keys: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Position {
    pub revision: i64,
    pub mark: Mark,
}

impl Position {
    /// Reads the position at a revision, or with `None` the present one. Only a member with a quorum answers.
    pub fn read(member: &EtcdMember, keyspace: &Keyspace, at: Option<i64>, timeout: Duration) -> etcd::Result<Self> {
        let revision = at.unwrap_or(0);
        let (key, range_end) = keyspace.range();
        let reads = [
            RangeRequest { key: keyspace.liveness_probe(), revision, ..Default::default() },
            RangeRequest { key, range_end, revision, count_only: true, ..Default::default() },
        ];
        let success = reads.map(|read| RequestOp { range: Some(read).into(), ..Default::default() }).into();
        let answer = member.txn(&TxnRequest { success, ..Default::default() }, timeout)?;
        let [liveness_probe, all] = &answer.responses[..] else {
            return Err(etcd::Error::unreachable("two reads did not get two answers"));
        };
        let liveness_probe = liveness_probe.range.kvs.first().map(liveness_probe_of).unwrap_or_default();
        Ok(Self {
            revision: at.unwrap_or(answer.header.revision),
            mark: Mark { liveness_probe, keys: all.range.count },
        })
    }

    pub fn pass(&mut self, event: &Event, keyspace: &Keyspace) {
        let is_deletion = event.kind == Kind::DELETE.into();
        self.revision = event.kv.mod_revision;
        self.mark.keys = self.mark.keys.saturating_add(if is_deletion { -1 } else { (event.kv.version == 1).into() });
        if keyspace.is_liveness_probe(&event.kv.key) {
            self.mark.liveness_probe = if is_deletion { Default::default() } else { liveness_probe_of(&event.kv) };
        }
    }
}

fn liveness_probe_of(entry: &KeyValue) -> (i64, Vec<u8>) {
    (entry.mod_revision, entry.value.clone())
}

#[derive(Clone, Default)]
pub enum Stage {
    /// Connecting, or reading every record.
    #[default]
    Loading,
    /// The engine has been given everything up to here.
    Following(Position),
    /// At a record that cannot be read.
    Halted(String),
}

#[derive(Default)]
pub struct Progress {
    stage: Mutex<Stage>,
    changed: Condvar,
}

impl Progress {
    pub fn set(&self, stage: Stage) {
        *self.stage.lock() = stage;
        self.changed.notify_all();
    }

    pub fn position(&self) -> Option<Position> {
        match &*self.stage.lock() {
            Stage::Following(position) => Some(position.clone()),
            Stage::Loading | Stage::Halted(_) => None,
        }
    }

    /// Waits until the engine has been given this revision, and returns the stage that ended the wait.
    pub fn reach(&self, revision: i64, deadline: Instant) -> Stage {
        let is_behind = |stage: &mut Stage| match stage {
            Stage::Loading => true,
            Stage::Following(position) => position.revision < revision,
            Stage::Halted(_) => false,
        };
        let mut stage = self.stage.lock();
        self.changed.wait_while_until(&mut stage, is_behind, deadline);
        stage.clone()
    }
}
