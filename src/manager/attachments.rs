//! The four states of a volume on a node, moved by its claims and by what the node and the plugin report.

use super::Manager;
use super::controller_ops::{OpResult, Wanted};
use super::profile::Profile;
use crate::model::AttachmentState::{PendingNodeUnpublish, PendingPublish, PendingUnpublish, Published};
use crate::model::{
    Attachment, AttachmentState, Context, Effect, Feature, Intent, Name, OpKind, Phase, Reply, TeardownPolicy, Unknown,
    Volume,
};

impl Manager {
    pub(super) fn handle_attachment_result(&mut self, volume: &mut Volume, op_result: OpResult) {
        let (OpKind::Attach(node) | OpKind::Detach(node)) = &op_result.op_kind else { return };
        let Some(attachment) = volume.attachments.iter_mut().find(|attachment| attachment.node == *node) else {
            return;
        };
        match (&op_result.op_kind, op_result.reply) {
            (OpKind::Attach(_), Some(Reply::Attached(context))) => {
                (attachment.attach, attachment.context) = (Effect::Done, context.into());
            }
            (OpKind::Attach(_), _) => attachment.attach = attachment.attach.max(op_result.effect.min(Effect::Unknown)),
            (_, Some(_)) => (attachment.attach, attachment.context) = (Effect::None, Context::default()),
            (_, None) => {}
        }
    }

    pub(super) fn reconcile_attachments(
        &mut self,
        volume: &mut Volume,
        profile: Option<Profile>,
        wanted: &mut Vec<Wanted>,
    ) {
        let mut attachments = std::mem::take(&mut volume.attachments);
        attachments.retain_mut(|attachment| {
            let state = self.next_state(volume, attachment, profile);
            if let Some(state) = state.filter(|state| *state != attachment.state) {
                self.enter(attachment, state);
            }
            state.is_some()
        });
        volume.attachments = attachments;
        self.add_attachments(volume, profile);
        let attaches = profile.map(|profile| profile.controls(Feature::Attach));
        for attachment in &mut volume.attachments {
            let node = attachment.node.clone();
            if attaches == Some(true) && attachment.csi_node.is_none() {
                let service = self.catalog.node_service(&node, &volume.spec.plugin);
                attachment.csi_node = service.and_then(|service| service.id.clone());
            }
            let op_kind = match attachment.state {
                // `published` too, in case the plugin has learned to attach since.
                PendingPublish | Published if attachment.attach != Effect::Done => OpKind::Attach(node),
                PendingUnpublish if attachment.attach != Effect::None => OpKind::Detach(node),
                _ => continue,
            };
            if attaches != Some(false) && attachment.csi_node.is_some() {
                wanted.push((op_kind, Some(Feature::Attach)));
            }
        }
    }

    /// `None` once it is gone.
    fn next_state(
        &self,
        volume: &Volume,
        attachment: &Attachment,
        profile: Option<Profile>,
    ) -> Option<AttachmentState> {
        let node = &attachment.node;
        let fenced = self.catalog.is_fenced(node);
        let claimed = volume.claims_on(node).any(|claim| claim.intent != Intent::Release);
        let needed = claimed && !attachment.remount && !fenced && !self.is_halting(node);
        let torn_down =
            || self.catalog.report(volume.id, node).is_some_and(|it| it.torn_down == Some(attachment.serial));
        let ordered = |op_kind: OpKind| {
            volume.lifecycle.controller_ops.iter().any(|controller_op| controller_op.op_kind == op_kind)
        };
        // A controller that no longer attaches has nothing to attach or detach. One that is merely out of reach has.
        let never_attaches = profile.is_some_and(|profile| {
            !profile.controls(Feature::Attach) && (profile.controller.is_some() || attachment.csi_node.is_none())
        });
        Some(match attachment.state {
            PendingPublish if !needed => PendingUnpublish,
            PendingPublish if ordered(OpKind::Detach(node.clone())) => PendingPublish,
            PendingPublish if attachment.attach == Effect::Done || never_attaches => Published,
            Published if !needed => PendingNodeUnpublish,
            PendingNodeUnpublish if needed => Published,
            PendingNodeUnpublish if fenced || torn_down() => PendingUnpublish,
            PendingUnpublish if needed => PendingPublish,
            PendingUnpublish if attachment.teardown_policy == TeardownPolicy::Abandon => return None,
            PendingUnpublish if ordered(OpKind::Attach(node.clone())) => PendingUnpublish,
            PendingUnpublish if attachment.attach == Effect::None || never_attaches => return None,
            unchanged => unchanged,
        })
    }

    fn enter(&mut self, attachment: &mut Attachment, state: AttachmentState) {
        if state == PendingPublish {
            // The detach may have landed.
            attachment.attach = attachment.attach.min(Effect::Unknown);
        }
        if matches!(state, PendingPublish | Published) {
            attachment.teardown_policy = TeardownPolicy::Strict;
        }
        attachment.state = state;
        attachment.serial = self.random.id();
    }

    fn add_attachments(&mut self, volume: &mut Volume, profile: Option<Profile>) {
        let Some(profile) = profile.filter(|_| volume.lifecycle.phase == Phase::Ready) else { return };
        let expanding = volume.expansion.is_some()
            || volume
                .lifecycle
                .controller_ops
                .iter()
                .any(|controller_op| matches!(controller_op.op_kind, OpKind::Expand(_)));
        if expanding && profile.expands_offline_only() {
            return;
        }
        for claim in volume.claims.iter().filter(|claim| claim.intent == Intent::Hold) {
            let node = &claim.node;
            // A single-node volume goes to a node only when no other has any of it left.
            let has_room =
                volume.attachment(node).is_none() && (volume.spec.spans_nodes() || volume.attachments.is_empty());
            let is_served = || self.catalog.node_service(node, &volume.spec.plugin).is_some();
            if has_room && !self.is_halting(node) && is_served() && self.catalog.check_topology(volume, node).is_ok() {
                volume.attachments.push(Attachment {
                    id: self.random.id(),
                    node: node.clone(),
                    state: PendingPublish,
                    serial: self.random.id(),
                    csi_node: None,
                    attach: Effect::None,
                    context: Context::default(),
                    teardown_policy: TeardownPolicy::Strict,
                    remount: false,
                    unknown: Unknown::new(),
                });
            }
        }
    }

    fn is_halting(&self, node: &Name) -> bool {
        self.catalog.presence(node).is_some_and(|presence| presence.halting)
    }
}
