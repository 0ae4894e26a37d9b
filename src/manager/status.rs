//! Reads from records and reports how far things have come, and what holds them up.

use std::sync::Arc;

use super::catalog::Catalog;
use super::obstacle::Obstacle;
use super::reasons::Waiting;
use super::{capabilities, lifecycle, quiescing, scheduler};
use crate::model::{
    AttachmentState, Claim, ClaimProgress, ClaimState, ClaimStatus, ConsumerName, Intent, Lifecycle, NodeName, Op,
    OpKind, OpProgress, Phase, PluginName, Queued, RecordId, Report, RetryStatus, Snapshot, Volume, printable,
};

/// What the claim's node says of its present intent. What an agent said before it died counts only if it is final.
pub fn claim_progress<'a>(catalog: &'a Catalog, volume: &Volume, claim: &Claim) -> Option<&'a ClaimProgress> {
    let report = catalog.report(volume.id, &claim.node)?;
    let progress = &report.claim(claim.serial)?.progress;
    match progress {
        ClaimProgress::LetGo | ClaimProgress::Released => Some(progress),
        ClaimProgress::Failed(_) if report.retries != volume.lifecycle.retries => None,
        _ => catalog.is_current(report).then_some(progress),
    }
}

/// What each node that is running now says of a volume.
pub fn current_reports(catalog: &Catalog, volume: RecordId) -> impl Iterator<Item = &Arc<Report>> {
    catalog.reports(volume).iter().filter(|report| catalog.is_current(report))
}

/// Why a claim cannot be mounted until something changes.
pub fn claim_failure(catalog: &Catalog, volume: &Volume, claim: &Claim) -> Option<RetryStatus> {
    match claim_progress(catalog, volume, claim) {
        Some(ClaimProgress::Failed(retry_status)) => return Some((**retry_status).clone()),
        Some(ClaimProgress::Mounted) => return None,
        _ => {}
    }
    if volume.lifecycle.phase == Phase::Failed {
        return volume.lifecycle.failure.as_deref().cloned();
    }
    if volume.attachment(&claim.node).is_none() {
        let obstacle =
            Obstacle::Volume(Arc::new(volume.clone()), scheduler::check_topology(catalog, volume, &claim.node).err()?);
        return Some(lifecycle::refused_locally(Op::Attach, &printable(&obstacle.to_string())));
    }
    let attach = OpKind::Attach(claim.node.clone());
    let controller_op = volume
        .lifecycle
        .controller_ops
        .iter()
        .find(|controller_op| controller_op.op_kind == attach && !controller_op.withdrawn)?;
    let report =
        fresh_reports(catalog, volume.id, &volume.lifecycle).find(|report| report.node == controller_op.sender)?;
    match &report.controller_op(controller_op.id)?.progress {
        OpProgress::Refused(retry_status) => Some(retry_status.clone()),
        _ => None,
    }
}

pub fn claim_state(catalog: &Catalog, volume: &Volume, claim: &Claim) -> ClaimState {
    let is_published = || volume.attachment(&claim.node).is_some_and(|it| it.state == AttachmentState::Published);
    match (claim.intent, claim_progress(catalog, volume, claim)) {
        (Intent::Release, _) => ClaimState::Releasing,
        (Intent::Evict, _) => ClaimState::Evicted,
        (_, Some(ClaimProgress::Mounted)) if claim.proven && is_published() => ClaimState::Mounted,
        _ if claim_failure(catalog, volume, claim).is_some() => ClaimState::Failed,
        _ => ClaimState::Pending,
    }
}

pub fn claim_status(catalog: &Catalog, volume: &Volume, claim: &Claim) -> ClaimStatus {
    let reported = || catalog.report(volume.id, &claim.node)?.claim(claim.serial)?.path.clone();
    ClaimStatus {
        volume: volume.name.clone(),
        consumer: claim.consumer.clone(),
        node: claim.node.clone(),
        read_only: claim.mount_spec.read_only,
        state: claim_state(catalog, volume, claim),
        on_failure: claim.on_failure,
        path: reported().or_else(|| claim.mount_spec.at.clone()),
    }
}

/// The failure that a volume or snapshot is held up by, on any node.
pub fn failure(catalog: &Catalog, subject: RecordId) -> Option<&RetryStatus> {
    let lifecycle = catalog.lifecycle(subject)?;
    lifecycle.failure.as_deref().or_else(|| {
        fresh_reports(catalog, subject, lifecycle)
            .find_map(|it| it.retry_status.as_deref().or(it.expansion_refused.as_deref()))
    })
}

fn fresh_reports<'a>(
    catalog: &'a Catalog,
    subject: RecordId,
    lifecycle: &Lifecycle,
) -> impl Iterator<Item = &'a Arc<Report>> + use<'a> {
    let retries = lifecycle.retries;
    catalog.reports(subject).iter().filter(move |report| report.retries == retries && catalog.is_current(report))
}

/// Whether a volume is on its way somewhere. One that has failed is not.
pub fn is_busy(catalog: &Catalog, volume: &Volume) -> bool {
    let state_on = |node| volume.claims_on(node).map(|claim| claim_state(catalog, volume, claim));
    let moving = |state| !matches!(state, ClaimState::Mounted | ClaimState::Failed);
    let is_failed_on = |node| state_on(node).any(|state| state == ClaimState::Failed);
    matches!(volume.lifecycle.phase, Phase::Creating | Phase::Deleting)
        || volume.expansion.is_some()
        || volume.modification.is_some()
        || volume.restore.is_some()
        || volume.claims.iter().any(|claim| moving(claim_state(catalog, volume, claim)))
        || volume.attachments.iter().any(|it| it.state != AttachmentState::Published && !is_failed_on(&it.node))
        || (is_expanding_on_node(catalog, volume) && node_expansion_refusal(catalog, volume).is_none())
}

pub fn is_expanding_on_node(catalog: &Catalog, volume: &Volume) -> bool {
    volume.node_expansion.is_some()
        && volume.claims.iter().any(|it| claim_state(catalog, volume, it) == ClaimState::Mounted)
}

pub fn node_expansion_refusal<'a>(catalog: &'a Catalog, volume: &Volume) -> Option<&'a RetryStatus> {
    fresh_reports(catalog, volume.id, &volume.lifecycle).find_map(|report| report.expansion_refused.as_deref())
}

/// The failure that a volume, or one of its claims, is held up by.
pub fn volume_failure(catalog: &Catalog, volume: &Volume) -> Option<RetryStatus> {
    let of_claims = || volume.claims.iter().find_map(|claim| claim_failure(catalog, volume, claim));
    failure(catalog, volume.id).cloned().or_else(of_claims)
}

/// `None` when the volume has nothing to do.
pub fn volume_waiting(catalog: &Catalog, volume: &Volume) -> Option<Waiting> {
    if !is_busy(catalog, volume) {
        return None;
    }
    if let Some(restore) = volume.restore.filter(|restore| !restore.is_switching) {
        let is_copied = catalog.lifecycle(restore.copy).is_some_and(|copy| copy.phase == Phase::Ready);
        let awaited = catalog.dependents(volume.id).find(|_| is_copied).unwrap_or(restore.copy);
        return Some(Waiting::Restore(catalog.title(awaited)));
    }
    let evicted = volume.claims.iter().filter(|claim| claim.intent == Intent::Evict);
    let evicted: Vec<ConsumerName> = evicted.map(|claim| claim.consumer.clone()).collect();
    if !evicted.is_empty() && nodes_of(volume).all(|node| catalog.presence(node).is_some()) {
        return Some(Waiting::Eviction(evicted));
    }
    let source = volume.parent.filter(|_| volume.mode.is_none() && volume.lifecycle.phase == Phase::Creating);
    let cannot_delete = || {
        let profile = capabilities::profile_for(catalog, &volume.spec.plugin, &volume.lifecycle);
        let is_down = volume.claims.is_empty() && volume.attachments.is_empty();
        let is_next = volume.lifecycle.phase == Phase::Deleting && !volume.lifecycle.forget && is_down;
        is_next && profile.is_some_and(|profile| !profile.can_remove(volume))
    };
    Some(match unavailable(catalog, &volume.spec.plugin, &volume.lifecycle, nodes_of(volume)) {
        Some(waiting) => waiting,
        None if (volume.lifecycle.maybe_deleted || cannot_delete()) && volume.lifecycle.controller_ops.is_empty() => {
            Waiting::DeleteCapability(volume.spec.plugin.clone())
        }
        None => present_step(catalog, volume.id, source),
    })
}

/// `None` when the snapshot has nothing to do.
pub fn snapshot_waiting(catalog: &Catalog, snapshot: &Snapshot) -> Option<Waiting> {
    if matches!(snapshot.lifecycle.phase, Phase::Ready | Phase::Failed) {
        return None;
    }
    let source = snapshot.members.iter().find(|member| member.source.is_none()).map(|member| member.volume);
    Some(match snapshot_blocker(catalog, snapshot) {
        Some(waiting) => waiting,
        None if snapshot.pause.as_ref().is_some_and(|pause| pause.is_cut) => Waiting::Step(Op::AfterSnapshotHook),
        None if snapshot.pause.as_ref().is_some_and(|pause| !pause.is_granted) => Waiting::Step(Op::BeforeSnapshotHook),
        None if snapshot.lifecycle.phase == Phase::Creating && snapshot.external_id().is_some() => {
            Waiting::SnapshotReady
        }
        None => present_step(catalog, snapshot.id, source),
    })
}

/// The node or plugin that a snapshot needs, and that is away.
pub fn snapshot_blocker(catalog: &Catalog, snapshot: &Snapshot) -> Option<Waiting> {
    let silent = quiescing::awaited_nodes(catalog, snapshot).next().cloned().map(Waiting::NodeDown);
    silent.or_else(|| unavailable(catalog, &snapshot.plugin, &snapshot.lifecycle, []))
}

pub fn queued_waiting(catalog: &Catalog, queued: &Queued) -> Waiting {
    Waiting::InLine(scheduler::place(catalog, &queued.mount_request).err())
}

/// The nodes that claim a volume or have it attached, some of them twice.
pub fn nodes_of(volume: &Volume) -> impl Iterator<Item = &NodeName> {
    let claiming = volume.claims.iter().map(|claim| &claim.node);
    claiming.chain(volume.attachments.iter().map(|attachment| &attachment.node))
}

/// The silent node or absent plugin that a record waits for, if any. It is used on `nodes`.
pub fn unavailable<'a>(
    catalog: &Catalog,
    plugin: &PluginName,
    lifecycle: &'a Lifecycle,
    nodes: impl IntoIterator<Item = &'a NodeName>,
) -> Option<Waiting> {
    let unready = |node: &NodeName| match (catalog.presence(node), capabilities::instance(catalog, node, plugin)) {
        _ if catalog.is_fenced(node) => None,
        (None, _) => Some(Waiting::NodeDown(node.clone())),
        (_, None) => Some(Waiting::PluginMissing(plugin.clone(), node.clone())),
        (_, Some(status)) if status.plugin_info.is_some() => None,
        (_, Some(status)) => {
            Some(Waiting::PluginNotReady(plugin.clone(), node.clone(), status.state, status.reason.clone()))
        }
    };
    let senders = lifecycle.controller_ops.iter().map(|op| &op.sender);
    if let Some(waiting) = nodes.into_iter().chain(senders).chain(&lifecycle.home).find_map(unready) {
        return Some(waiting);
    }
    if capabilities::profile_for(catalog, plugin, lifecycle).is_some() {
        return None;
    }
    let configured = catalog.presences().find(|presence| presence.plugins.contains_key(plugin));
    let likeliest = configured.or(catalog.presences().next());
    likeliest.and_then(|presence| unready(&presence.name)).or_else(|| Some(Waiting::Controller(plugin.clone())))
}

fn present_step(catalog: &Catalog, subject: RecordId, source: Option<RecordId>) -> Waiting {
    let mut reports = catalog.reports(subject).iter().filter(|report| catalog.is_current(report));
    let step = reports.find_map(|report| report.step.or(report.retry_status.as_ref().map(|it| it.failure.op)));
    match (step, source) {
        (Some(op), _) => Waiting::Step(op),
        (None, Some(source)) => Waiting::Source(catalog.title(source)),
        (None, None) => Waiting::Turn,
    }
}
