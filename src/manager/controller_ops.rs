//! Gives controller calls to nodes, takes them back, and reads what came of them.

use std::time::Duration;

use super::Manager;
use crate::model::{
    ControllerOp, Effect, Feature, Id, Lifecycle, Name, OpKind, OpProgress, Reply, RetryStatus, Unknown,
};

/// What a sender has said about an order, or what must be assumed of one that has fallen silent.
pub struct OpResult {
    pub op_kind: OpKind,
    pub effect: Effect,
    pub reply: Option<Reply>,
    pub refusal: Option<RetryStatus>,
}

/// A call that should be made, and the capability that its sender's controller needs for it.
pub type Wanted = (OpKind, Option<Feature>);

impl Manager {
    /// Removes the orders whose senders will make no further call.
    pub(super) fn collect_ops(&mut self, subject: Id, lifecycle: &mut Lifecycle) -> Vec<OpResult> {
        let (mut op_result, retries) = (Vec::new(), lifecycle.retries);
        lifecycle.controller_ops.retain(|controller_op| {
            let report = self.catalog.report(subject, &controller_op.sender).cloned();
            let is_news = report.as_ref().is_some_and(|report| report.retries == retries);
            let said = report.as_ref().and_then(|report| report.controller_op(controller_op.id));
            let mut news = OpResult {
                op_kind: controller_op.op_kind.clone(),
                effect: said.map_or(Effect::None, |said| said.effect),
                reply: None,
                refusal: None,
            };
            let mut ended = match said.map(|said| &said.progress) {
                Some(OpProgress::Done(reply)) => {
                    news.reply = Some(reply.clone());
                    reply.is_final()
                }
                Some(OpProgress::Refused(retry_status)) => {
                    news.refusal = (is_news && !controller_op.withdrawn).then(|| retry_status.clone());
                    false
                }
                Some(OpProgress::Stopped) => true,
                None => false,
            };
            if !ended && self.has_lapsed(subject, controller_op) {
                news.effect = Effect::Unknown;
                ended = true;
            }
            op_result.push(news);
            !ended
        });
        op_result
    }

    /// Whether a sender that has not said so can be taken to have stopped.
    fn has_lapsed(&mut self, subject: Id, controller_op: &ControllerOp) -> bool {
        let is_removed = self.catalog.node(&controller_op.sender).is_none()
            && self.catalog.presence(&controller_op.sender).is_none();
        if is_removed || self.catalog.is_fenced(&controller_op.sender) {
            return true;
        }
        let Some(missed) = self.missed.get(&controller_op.sender).filter(|_| controller_op.withdrawn) else {
            return false;
        };
        // A node starts no call once its lease may have lapsed, so its last one ends within the timeout.
        let over = missed.saturating_add(Duration::from_millis(controller_op.timeout_ms));
        if self.now < over {
            self.timers.set(subject, over);
        } else {
            self.presumed_silent.insert(controller_op.sender.clone());
        }
        self.now >= over
    }

    /// Makes the orders match the calls that are wanted, as far as that is safe yet.
    pub(super) fn place_ops(&mut self, plugin: &Name, lifecycle: &mut Lifecycle, wanted: &[Wanted]) {
        let home = lifecycle.home.as_ref();
        for controller_op in lifecycle.controller_ops.iter_mut().filter(|controller_op| !controller_op.withdrawn) {
            controller_op.withdrawn = match wanted.iter().find(|(op_kind, _)| *op_kind == controller_op.op_kind) {
                Some((_, feature)) => {
                    let best = self.catalog.controller(plugin, home, *feature, &controller_op.sender);
                    best.is_some_and(|best| best != controller_op.sender)
                }
                None => true,
            };
        }
        for (op_kind, feature) in wanted {
            // The same call may be repeated behind a silent sender's back. The opposite one may not.
            let in_the_way = |controller_op: &ControllerOp| {
                let is_active = !controller_op.withdrawn || self.catalog.presence(&controller_op.sender).is_some();
                controller_op.op_kind.conflicts_with(op_kind) || (controller_op.op_kind == *op_kind && is_active)
            };
            if lifecycle.controller_ops.iter().any(in_the_way) {
                continue;
            }
            let Some(sender) = self.catalog.controller(plugin, home, *feature, &self.node) else { continue };
            let timeout = self.catalog.instance(&sender, plugin).map_or(Duration::ZERO, |status| status.timeout);
            lifecycle.controller_ops.push(ControllerOp {
                id: self.random.id(),
                op_kind: op_kind.clone(),
                sender,
                timeout_ms: u64::try_from(timeout.as_millis()).unwrap_or(u64::MAX),
                withdrawn: false,
                unknown: Unknown::new(),
            });
        }
    }
}
