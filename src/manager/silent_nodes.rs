//! Tracks the nodes that have fallen silent, to tell when their last controller call must have ended.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::catalog::Catalog;
use crate::model::{ControllerOp, NodeName, RecordId};
use crate::timer::Wheel;

pub struct SilentNodes {
    /// When each was first missed.
    since: BTreeMap<NodeName, Duration>,
    /// Nodes whose calls were taken to have ended because they are silent.
    presumed: BTreeSet<NodeName>,
    /// Records that wait for such a call to time out.
    timers: Wheel<RecordId>,
    now: Duration,
}

impl SilentNodes {
    pub fn new(catalog: &Catalog, now: Duration) -> Self {
        let silent = catalog.nodes().filter(|node| catalog.presence(&node.name).is_none());
        let since = silent.map(|node| (node.name.clone(), now)).collect();
        Self { since, presumed: BTreeSet::new(), timers: Wheel::default(), now }
    }

    /// Gives the records whose wait is over.
    pub fn advance(&mut self, now: Duration) -> impl IntoIterator<Item = RecordId> + use<> {
        self.now = now;
        self.timers.expire(now)
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.timers.next_deadline()
    }

    pub fn miss(&mut self, node: NodeName) {
        self.since.entry(node).or_insert(self.now);
    }

    pub fn forget(&mut self, node: &NodeName) {
        self.since.remove(node);
    }

    /// What is being decided holds only while this node is silent.
    pub fn presume(&mut self, node: NodeName) {
        self.presumed.insert(node);
    }

    /// Whether the sender of `op` has been silent for longer than its call can last. If it is silent, but not for that
    /// long yet, [`Self::advance`] gives `subject` when the time has come.
    pub fn has_timed_out(&mut self, subject: RecordId, op: &ControllerOp) -> bool {
        let Some(since) = self.since.get(&op.sender) else { return false };
        // A node starts no call once its lease may have lapsed, so its last one ends within the timeout.
        let end = since.saturating_add(Duration::from_millis(op.timeout_ms));
        if self.now < end {
            self.timers.set(subject, end);
            return false;
        }
        self.presumed.insert(op.sender.clone());
        true
    }

    pub fn take_presumed(&mut self) -> BTreeSet<NodeName> {
        std::mem::take(&mut self.presumed)
    }
}
