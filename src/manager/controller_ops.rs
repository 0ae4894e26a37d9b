//! Assigns controller calls to nodes, withdraws them, and reads what came of them.

use std::time::Duration;

use super::capabilities;
use super::catalog::Catalog;
use super::journal::Journal;
use super::senders::{Senders, Subject};
use super::silent_nodes::SilentNodes;
use crate::model::{
    ControllerOp, Effect, Feature, Features, Lifecycle, NodeName, OpKind, OpProgress, PluginName, RecordId, Reply,
    RetryStatus, Unknown,
};

/// What a sender has reported about an op, or what must be assumed of one that has fallen silent.
pub struct OpResult {
    pub kind: OpKind,
    pub effect: Effect,
    pub reply: Option<Reply>,
    pub refusal: Option<RetryStatus>,
}

/// A call that should be made, and the capability that its sender's controller needs for it.
pub type WantedOp = (OpKind, Option<Feature>);

/// Gives a result for each op, and removes those whose senders will make no further call.
pub fn collect_results(
    catalog: &Catalog,
    silent: &mut SilentNodes,
    subject: RecordId,
    lifecycle: &mut Lifecycle,
) -> Vec<OpResult> {
    let mut results = Vec::new();
    lifecycle.controller_ops.retain(|op| {
        let report = catalog.report(subject, &op.sender);
        let is_since_last_retry = report.is_some_and(|report| report.retries == lifecycle.retries);
        let reported = report.and_then(|report| report.controller_op(op.id));
        let effect = reported.map_or(Effect::None, |reported| reported.effect);
        let mut result = OpResult { kind: op.op_kind.clone(), effect, reply: None, refusal: None };
        let mut ended = match reported.map(|reported| &reported.progress) {
            Some(OpProgress::Done(reply)) => {
                result.reply = Some(reply.clone());
                reply.is_final()
            }
            Some(OpProgress::Refused(refusal)) => {
                result.refusal = (is_since_last_retry && !op.withdrawn).then(|| refusal.clone());
                false
            }
            Some(OpProgress::Stopped) => true,
            None => false,
        };
        if !ended && (is_shut_out(catalog, &op.sender) || (op.withdrawn && silent.has_timed_out(subject, op))) {
            result.effect = Effect::Unknown;
            ended = true;
        }
        results.push(result);
        !ended
    });
    results
}

/// A node that is removed or fenced sends nothing any more.
fn is_shut_out(catalog: &Catalog, node: &NodeName) -> bool {
    let is_removed = catalog.node(node).is_none() && catalog.presence(node).is_none();
    is_removed || catalog.is_shut_out(node)
}

/// Makes a record's ops match the calls that are wanted, as far as that is safe yet.
pub fn reconcile(
    journal: &mut Journal,
    senders: &mut Senders,
    id: RecordId,
    plugin: &PluginName,
    lifecycle: &mut Lifecycle,
    wanted: &[WantedOp],
    options: Features,
) {
    if wanted.is_empty() {
        senders.forget(id);
    }
    let subject = Subject { id, plugin, home: lifecycle.home.as_ref(), options };
    for op in lifecycle.controller_ops.iter_mut().filter(|op| !op.withdrawn) {
        op.withdrawn = match wanted.iter().find(|(kind, _)| *kind == op.op_kind) {
            Some((_, feature)) => senders.should_replace(journal.catalog(), subject, op, *feature),
            None => true,
        };
    }
    for (kind, feature) in wanted {
        let catalog = journal.catalog();
        // The same call may be repeated behind a silent sender's back. The opposite one may not.
        let is_in_the_way = |op: &ControllerOp| {
            let is_active = !op.withdrawn || catalog.presence(&op.sender).is_some();
            op.op_kind.conflicts_with(kind) || (op.op_kind == *kind && is_active)
        };
        if lifecycle.controller_ops.iter().any(is_in_the_way) {
            continue;
        }
        let Some(sender) = senders.choose(catalog, subject, *feature) else { continue };
        let timeout = capabilities::instance(catalog, &sender, plugin).map_or(Duration::ZERO, |status| status.timeout);
        lifecycle.controller_ops.push(ControllerOp {
            id: journal.new_id(),
            op_kind: kind.clone(),
            sender,
            timeout_ms: u64::try_from(timeout.as_millis()).unwrap_or(u64::MAX),
            withdrawn: false,
            unknown: Unknown::new(),
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::manager::fixtures::{Rig, name, spec};
    use crate::model::{Change, Key};

    #[test]
    fn the_opposite_of_a_silent_senders_call_waits_for_its_timeout() {
        let mut rig = Rig::new();
        rig.create("db", spec());
        rig.mount("pg", "b", "db").unwrap();
        rig.unmount("pg", "b");
        rig.manager.observe(Change::Delete(Key::Presence(name("a"))));
        for (seconds, op) in [(59, OpKind::Attach(name("b"))), (60, OpKind::Detach(name("b")))] {
            rig.manager.advance(Duration::from_secs(seconds));
            rig.settle();
            assert_eq!(rig.ops("db"), [op]);
        }
        assert_eq!(rig.manager.take_presumed_silent(), [name("a")].into());
    }
}
