//! Chooses the node whose controller makes a call: one that is near the volume, and whose calls have not been failing.

use std::collections::BTreeMap;
use std::time::Duration;

use super::catalog::Catalog;
use super::{capabilities, scheduler};
use crate::limits;
use crate::model::{Code, ControllerOp, Feature, Features, NodeName, Op, OpKind, PluginName, RecordId};
use crate::timer::Wheel;

pub struct Senders {
    /// The manager's own node, which needs no round trip through another agent.
    here: NodeName,
    /// When each controller was last seen to fail.
    failed_at: BTreeMap<(PluginName, NodeName), Duration>,
    /// How often each record's calls have changed nodes for a failure, and its count of retries then.
    turns: BTreeMap<RecordId, (u32, u32)>,
    /// Records whose call fails, and may go to another node by then.
    timers: Wheel<RecordId>,
    now: Duration,
}

/// The volume or snapshot that a call is about.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub id: RecordId,
    pub plugin: &'a PluginName,
    pub home: Option<&'a NodeName>,
    /// What its call uses besides the call itself.
    pub options: Features,
}

impl<'a> Subject<'a> {
    /// While a plugin is being upgraded, only some controllers may offer the options. If none does, any may refuse them.
    fn controllers(self, catalog: &'a Catalog, feature: Option<Feature>) -> impl Iterator<Item = &'a NodeName> {
        let all = move || capabilities::controllers(catalog, self.plugin, self.home, feature);
        let has_options = move |node: &&NodeName| {
            let offered = capabilities::plugin_info(catalog, node, self.plugin).and_then(|info| info.controller);
            self.options.iter().all(|option| offered.is_some_and(|offered| offered.has(option)))
        };
        let none_has = !all().any(|node| has_options(&node));
        all().filter(move |node| none_has || has_options(node))
    }
}

impl Senders {
    pub fn new(here: NodeName, now: Duration) -> Self {
        Self { here, failed_at: BTreeMap::new(), turns: BTreeMap::new(), timers: Wheel::default(), now }
    }

    /// Gives the records whose wait is over.
    pub fn advance(&mut self, now: Duration) -> impl IntoIterator<Item = RecordId> + use<> {
        self.now = now;
        self.failed_at.retain(|_, at| now < at.saturating_add(limits::SENDER_MEMORY));
        self.timers.expire(now)
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.timers.next_deadline()
    }

    pub fn choose(&self, catalog: &Catalog, subject: Subject, feature: Option<Feature>) -> Option<NodeName> {
        let able = subject.controllers(catalog, feature);
        let rank =
            |node: &&NodeName| (self.failure(subject, node), !is_near(catalog, subject.id, node), **node != self.here);
        able.min_by_key(rank).cloned()
    }

    /// Whether an op is better given to another node.
    pub fn should_replace(
        &mut self,
        catalog: &Catalog,
        subject: Subject,
        op: &ControllerOp,
        feature: Option<Feature>,
    ) -> bool {
        let able = || subject.controllers(catalog, feature);
        if able().all(|node| *node == op.sender) {
            return false;
        }
        if able().all(|node| *node != op.sender) {
            return true;
        }
        if !is_failing(catalog, subject.id, op) {
            return false;
        }
        self.failed_at.insert((subject.plugin.clone(), op.sender.clone()), self.now);
        // While all of them fail, they take turns. Each turn is a write, so in the end the call stays where it is.
        let retries = catalog.lifecycle(subject.id).map_or(0, |lifecycle| lifecycle.retries);
        let taken = self.turns.get(&subject.id).filter(|(_, then)| *then == retries).map_or(0, |(taken, _)| *taken);
        if taken >= limits::SENDER_TURNS {
            return false;
        }
        let turn = |node| self.failure(subject, node).map_or(Duration::ZERO, |at| at + limits::SENDER_TURN);
        let next_turn = able().filter(|node| **node != op.sender).map(turn).min().unwrap_or_default();
        if self.now < next_turn {
            self.timers.set(subject.id, next_turn);
            return false;
        }
        self.turns.insert(subject.id, (taken + 1, retries));
        true
    }

    /// The record has no call left to make.
    pub fn forget(&mut self, id: RecordId) {
        self.turns.remove(&id);
    }

    /// A node's plugins or problems have changed, so its controller may work again. Gives the records that may try it.
    pub fn start_over(&mut self) -> impl Iterator<Item = RecordId> + use<> {
        std::mem::take(&mut self.turns).into_keys()
    }

    fn failure(&self, subject: Subject, node: &NodeName) -> Option<Duration> {
        self.failed_at.get(&(subject.plugin.clone(), node.clone())).copied()
    }
}

fn is_near(catalog: &Catalog, subject: RecordId, node: &NodeName) -> bool {
    let source = || catalog.volume(catalog.snapshot(subject)?.members.first()?.volume);
    catalog
        .volume(subject)
        .or_else(source)
        .is_none_or(|volume| scheduler::check_topology(catalog, volume, node).is_ok())
}

/// Whether its sender's call fails in a way that may be that one controller's fault.
fn is_failing(catalog: &Catalog, subject: RecordId, op: &ControllerOp) -> bool {
    let report = catalog.report(subject, &op.sender).filter(|report| catalog.is_current(report));
    let Some(status) = report.and_then(|report| report.retry_status.as_ref()) else { return false };
    let is_of_op = match op.op_kind {
        OpKind::Create => {
            matches!(status.failure.op, Op::CreateVolume | Op::Validate | Op::CreateSnapshot | Op::CreateGroupSnapshot)
        }
        OpKind::Delete => matches!(status.failure.op, Op::DeleteVolume | Op::DeleteSnapshot | Op::DeleteGroupSnapshot),
        OpKind::Attach(_) => status.failure.op == Op::Attach,
        OpKind::Detach(_) => status.failure.op == Op::Detach,
        OpKind::Expand(_) => status.failure.op == Op::Expand,
        OpKind::Modify(_) => status.failure.op == Op::Modify,
    };
    is_of_op
        && matches!(status.failure.code, Code::Unavailable | Code::DeadlineExceeded | Code::Internal | Code::Unknown)
}
