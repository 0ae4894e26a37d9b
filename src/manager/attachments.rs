//! The four states of a volume on a node, moved by its claims and by what the node and the plugin report.

use super::capabilities::{self, Profile};
use super::catalog::Catalog;
use super::controller_ops::{OpResult, WantedOp};
use super::journal::Journal;
use super::scheduler;
use crate::model::AttachmentState::{PendingNodeUnpublish, PendingPublish, PendingUnpublish, Published};
use crate::model::{
    Attachment, AttachmentDoubt, AttachmentState, Context, Effect, Feature, Intent, NodeName, OpKind, Phase, Reply,
    TeardownPolicy, Unknown, Volume, VolumeId,
};

pub fn handle_result(volume: &mut Volume, result: OpResult) {
    let (OpKind::Attach(node) | OpKind::Detach(node)) = &result.kind else { return };
    let Some(attachment) = volume.attachments.iter_mut().find(|attachment| attachment.node == *node) else {
        return;
    };
    match (&result.kind, result.reply) {
        (OpKind::Attach(_), Some(Reply::Attached(context))) => {
            attachment.attach = Effect::Done;
            attachment.repeat = false;
            attachment.context = context.into();
        }
        (OpKind::Attach(_), _) => attachment.attach = after_failed_attach(attachment.attach, result.effect),
        (_, Some(_)) => {
            attachment.attach = Effect::None;
            attachment.context = Context::default();
        }
        (_, None) => {}
    }
}

/// A failure never proves that the volume is attached, nor that an earlier try has left nothing behind.
fn after_failed_attach(before: Effect, of_call: Effect) -> Effect {
    match (before, of_call) {
        (Effect::Done, _) => Effect::Done,
        (_, Effect::Unknown | Effect::Done) => Effect::Unknown,
        (Effect::None, Effect::Refused) => Effect::Refused,
        (unchanged, _) => unchanged,
    }
}

pub fn reconcile(journal: &mut Journal, volume: &mut Volume, profile: Option<Profile>, wanted: &mut Vec<WantedOp>) {
    let mut attachments = std::mem::take(&mut volume.attachments);
    attachments.retain_mut(|attachment| {
        handle_doubt(journal.catalog(), volume.id, attachment, profile);
        let state = next_state(journal.catalog(), volume, attachment, profile);
        if let Some(state) = state.filter(|state| *state != attachment.state) {
            enter(journal, attachment, state);
        }
        state.is_some()
    });
    volume.attachments = attachments;
    add_attachments(journal, volume, profile);
    let attaches = profile.map(|profile| profile.controls(Feature::Attach));
    for attachment in &mut volume.attachments {
        let node = attachment.node.clone();
        if attaches == Some(true) && attachment.csi_node.is_none() {
            let service = capabilities::node_service(journal.catalog(), &node, &volume.spec.plugin);
            attachment.csi_node = service.and_then(|service| service.id.clone());
        }
        let op_kind = match attachment.state {
            // `published` too, in case the plugin has learned to attach since.
            PendingPublish | Published if attachment.attach != Effect::Done || attachment.repeat => {
                OpKind::Attach(node)
            }
            PendingUnpublish if attachment.attach != Effect::None => OpKind::Detach(node),
            _ => continue,
        };
        if attaches != Some(false) && attachment.csi_node.is_some() {
            wanted.push((op_kind, Some(Feature::Attach)));
        }
    }
}

/// Takes up what the node asks about its attachment.
fn handle_doubt(catalog: &Catalog, volume: VolumeId, attachment: &mut Attachment, profile: Option<Profile>) {
    let report = catalog.report(volume, &attachment.node).filter(|report| catalog.is_current(report));
    match report.and_then(|report| report.doubt) {
        Some(AttachmentDoubt::Repeat(request)) if attachment.last_doubt != Some(request) => {
            attachment.last_doubt = Some(request);
            attachment.repeat = true;
        }
        // The teardown detaches under the old id, and the claims then get an attachment under the new one.
        Some(AttachmentDoubt::Replace(id)) if id == attachment.id => attachment.remount = true,
        _ => {}
    }
    let no_longer_attaches = profile.is_some_and(|it| it.controller.is_some() && !it.controls(Feature::Attach));
    attachment.repeat &= attachment.state == Published && !no_longer_attaches;
}

/// `None` once it is gone.
fn next_state(
    catalog: &Catalog,
    volume: &Volume,
    attachment: &Attachment,
    profile: Option<Profile>,
) -> Option<AttachmentState> {
    let node = &attachment.node;
    let fenced = catalog.is_shut_out(node);
    let claimed = volume.claims_on(node).any(|claim| claim.intent != Intent::Release);
    let needed = claimed && !attachment.remount && !fenced && !is_halting(catalog, node);
    let torn_down = || catalog.report(volume.id, node).is_some_and(|it| it.torn_down == Some(attachment.serial));
    let has_op = |kind: OpKind| volume.lifecycle.controller_ops.iter().any(|op| op.op_kind == kind);
    // A controller that no longer attaches has nothing to attach or detach. One that is merely out of reach has.
    let never_attaches = profile.is_some_and(|profile| {
        !profile.controls(Feature::Attach) && (profile.controller.is_some() || attachment.csi_node.is_none())
    });
    Some(match attachment.state {
        PendingPublish if !needed => PendingUnpublish,
        PendingPublish if has_op(OpKind::Detach(node.clone())) => PendingPublish,
        PendingPublish if attachment.attach == Effect::Done || never_attaches => Published,
        Published if !needed => PendingNodeUnpublish,
        PendingNodeUnpublish if needed => Published,
        PendingNodeUnpublish if fenced || torn_down() => PendingUnpublish,
        PendingUnpublish if needed => PendingPublish,
        PendingUnpublish if attachment.teardown_policy == TeardownPolicy::Abandon => return None,
        PendingUnpublish if has_op(OpKind::Attach(node.clone())) => PendingUnpublish,
        PendingUnpublish if attachment.attach == Effect::None || never_attaches => return None,
        unchanged => unchanged,
    })
}

fn enter(journal: &mut Journal, attachment: &mut Attachment, state: AttachmentState) {
    if state == PendingPublish && attachment.attach == Effect::Done {
        // The detach may have landed.
        attachment.attach = Effect::Unknown;
    }
    if matches!(state, PendingPublish | Published) {
        attachment.teardown_policy = TeardownPolicy::Strict;
    }
    attachment.state = state;
    attachment.serial = journal.new_id();
}

fn add_attachments(journal: &mut Journal, volume: &mut Volume, profile: Option<Profile>) {
    let Some(profile) = profile.filter(|_| volume.lifecycle.phase == Phase::Ready) else { return };
    let expanding = volume.expansion.is_some()
        || volume
            .lifecycle
            .controller_ops
            .iter()
            .any(|controller_op| matches!(controller_op.op_kind, OpKind::Expand(_)));
    if volume.is_switching() || (expanding && profile.expands_offline_only()) {
        return;
    }
    for claim in volume.claims.iter().filter(|claim| claim.intent == Intent::Hold) {
        let node = &claim.node;
        // A single-node volume goes to a node only when no other has any of it left.
        let has_room =
            volume.attachment(node).is_none() && (volume.spec.spans_nodes() || volume.attachments.is_empty());
        let is_served = || capabilities::node_service(journal.catalog(), node, &volume.spec.plugin).is_some();
        if has_room
            && !is_halting(journal.catalog(), node)
            && is_served()
            && scheduler::check_topology(journal.catalog(), volume, node).is_ok()
        {
            volume.attachments.push(Attachment {
                id: journal.new_id(),
                node: node.clone(),
                state: PendingPublish,
                serial: journal.new_id(),
                csi_node: None,
                attach: Effect::None,
                context: Context::default(),
                teardown_policy: TeardownPolicy::Strict,
                remount: false,
                repeat: false,
                last_doubt: None,
                unknown: Unknown::new(),
            });
        }
    }
}

fn is_halting(catalog: &Catalog, node: &NodeName) -> bool {
    catalog.presence(node).is_some_and(|presence| presence.halting)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::manager::fixtures::{Rig, name, spec};
    use crate::model::OpProgress;

    fn attaching() -> Rig {
        let mut rig = Rig::new();
        rig.create("db", spec());
        rig.mount("pg", "a", "db").unwrap();
        assert_eq!(rig.ops("db"), [OpKind::Attach(name("a"))]);
        rig
    }

    #[test]
    fn a_volume_is_published_once_the_attach_is_done() {
        let mut rig = attaching();
        assert_eq!(rig.volume("db").attachments[0].state, PendingPublish);
        rig.report_op("db", OpProgress::Done(Reply::Attached(Default::default())), Effect::Done);
        assert_eq!(rig.volume("db").attachments[0].state, Published);
    }

    #[test]
    fn a_detach_waits_until_the_attach_has_stopped() {
        let mut rig = attaching();
        rig.unmount("pg", "a");
        assert_eq!(rig.ops("db"), [OpKind::Attach(name("a"))]);
        rig.report_op("db", OpProgress::Stopped, Effect::Unknown);
        assert_eq!(rig.ops("db"), [OpKind::Detach(name("a"))]);
    }

    #[test]
    fn an_attach_that_was_never_sent_needs_no_detach() {
        let mut rig = attaching();
        rig.unmount("pg", "a");
        rig.report_op("db", OpProgress::Stopped, Effect::None);
        assert_eq!((rig.ops("db"), rig.volume("db").attachments), (vec![], vec![]));
    }

    #[test]
    fn a_refusal_does_not_clear_an_earlier_doubt() {
        assert_eq!(after_failed_attach(Effect::Unknown, Effect::Refused), Effect::Unknown);
        assert_eq!(after_failed_attach(Effect::None, Effect::Done), Effect::Unknown);
    }
}
