//! Has a snapshot cut only while the consumers that write its volumes are paused.
//!
//! The record names the consumers, their nodes run `before` and report, and only then is the call ordered. The nodes run
//! `after` once the record says that it is cut, and confirm that the pause lasted until then. No consumer stays paused
//! for a second try of the call. If the first leaves its outcome open, whatever it has cut is deleted, and the snapshot
//! is taken again under a new pause.

use super::catalog::Catalog;
use super::journal::Journal;
use super::reasons::Refusal;
use super::{capabilities, lifecycle};
use crate::limits;
use crate::model::{
    AttachmentState, Claim, NodeName, Op, OpKind, Pause, PauseProgress, Phase, RetryStatus, Snapshot, Volume,
};

/// Ends a pause that has failed or no longer holds. It comes before the call's result is believed.
pub fn watch(catalog: &Catalog, snapshot: &mut Snapshot) {
    let Some(pause) = snapshot.pause.as_deref() else { return };
    let is_stuck = !has_controller(catalog, snapshot) || (pause.is_granted && call_has_failed(catalog, snapshot));
    let (mut is_broken, mut is_confirmed, mut failure) = (is_stuck && !pause.is_cut, pause.is_cut, None);
    for (node, _) in &pause.consumers {
        match progress(catalog, snapshot, node) {
            Some(PauseProgress::HeldToTheEnd) => {}
            Some(PauseProgress::NoHooks | PauseProgress::Paused) => is_confirmed = false,
            Some(PauseProgress::Failed(why)) => failure = Some(why.as_ref().clone()),
            Some(PauseProgress::Interrupted) => is_broken = true,
            None => is_broken |= pause.is_granted || catalog.presence(node).is_none() || catalog.is_fenced(node),
        }
    }
    if is_broken || failure.is_some() {
        snapshot.is_suspect |= pause.is_granted;
        snapshot.pause = None;
    } else if is_confirmed {
        snapshot.pause = None;
        finish_if_ready(snapshot);
    }
    if let Some(failure) = failure {
        lifecycle::fail(&mut snapshot.lifecycle, RetryStatus::at_once(failure));
    }
}

/// A snapshot is handed out only once its pause is known to have lasted.
pub fn finish_if_ready(snapshot: &mut Snapshot) {
    let is_ready = snapshot.members.iter().all(|member| member.cut.as_ref().is_some_and(|cut| cut.ready));
    if is_ready && !snapshot.is_suspect && snapshot.pause.is_none() {
        lifecycle::handle_created(&mut snapshot.lifecycle);
    }
}

/// The call that a snapshot which is being created needs now, if any.
pub fn next_call(journal: &mut Journal, snapshot: &mut Snapshot) -> Option<OpKind> {
    let is_cut = snapshot.external_id().is_some();
    snapshot.is_suspect &= is_cut || lifecycle::create_is_open(&snapshot.lifecycle);
    match snapshot.pause.as_deref() {
        Some(_) if is_cut => None,
        _ if snapshot.is_suspect && is_cut => Some(OpKind::Delete),
        _ if snapshot.is_suspect || is_cut => Some(OpKind::Create),
        Some(pause) if pause.is_granted => Some(OpKind::Create),
        Some(_) => grant(journal.catalog(), snapshot).then_some(OpKind::Create),
        None if !snapshot.lifecycle.controller_ops.is_empty() => Some(OpKind::Create),
        None => begin(journal, snapshot).then_some(OpKind::Create),
    }
}

/// Resumes the consumers as soon as there is nothing left to pause them for.
pub fn end_if_over(snapshot: &mut Snapshot, call: Option<&OpKind>) {
    let is_waiting = snapshot.pause.as_ref().is_some_and(|pause| !pause.is_granted) || call.is_some();
    let is_cut = snapshot.external_id().is_some();
    if snapshot.lifecycle.phase != Phase::Creating || !(is_waiting || is_cut) {
        snapshot.pause = None;
    }
    snapshot.pause.iter_mut().for_each(|pause| pause.is_cut = is_cut);
}

/// What was cut outside its pause has been deleted.
pub fn handle_discarded(snapshot: &mut Snapshot) {
    snapshot.members.iter_mut().for_each(|member| member.cut = None);
    snapshot.is_suspect = false;
    snapshot.retakes = snapshot.retakes.wrapping_add(1);
    // Some plugins never take the name of a deleted snapshot again.
    let name = &mut snapshot.lifecycle.csi_name;
    let stem = name.rsplit_once('-').map_or("", |(stem, _id)| stem);
    *name = format!("{stem}-{:016x}", snapshot.id.0.wrapping_add(snapshot.retakes.into()));
    if snapshot.retakes.is_multiple_of(limits::SNAPSHOT_RETAKES) {
        lifecycle::fail(
            &mut snapshot.lifecycle,
            lifecycle::refused_locally(Op::CreateSnapshot, &Refusal::NotCutInPause),
        );
    }
}

/// The nodes that are down and have a writer with the hook. The snapshot waits for their return or their fence.
pub fn awaited_nodes<'a>(catalog: &'a Catalog, snapshot: &'a Snapshot) -> impl Iterator<Item = &'a NodeName> {
    let is_uncut = snapshot.lifecycle.phase == Phase::Creating && snapshot.lifecycle.controller_ops.is_empty();
    let has_hook = |volume: &Volume, node| catalog.report(volume.id, node).is_some_and(|it| it.has_snapshot_hook);
    let silent =
        writers(catalog, snapshot).filter(move |(_, claim)| is_uncut && catalog.presence(&claim.node).is_none());
    silent.filter(move |(volume, claim)| has_hook(volume, &claim.node)).map(|(_, claim)| &claim.node)
}

/// True if nobody has to be paused.
fn begin(journal: &mut Journal, snapshot: &mut Snapshot) -> bool {
    let catalog = journal.catalog();
    if awaited_nodes(catalog, snapshot).next().is_some() {
        return false;
    }
    // An agent of an earlier release has no such hook, and would never answer.
    let can_pause = |claim: &&Claim| catalog.presence(&claim.node).is_some_and(|presence| presence.can_pause);
    let claims = writers(catalog, snapshot).map(|(_, claim)| claim).filter(can_pause);
    let mut consumers: Vec<_> = claims.map(|claim| (claim.node.clone(), claim.consumer.clone())).collect();
    consumers.sort_unstable();
    consumers.dedup();
    if consumers.is_empty() {
        return true;
    }
    if has_controller(catalog, snapshot) {
        snapshot.pause =
            Some(Box::new(Pause { serial: journal.new_id(), consumers, is_granted: false, is_cut: false }));
    }
    false
}

/// True once every node has answered.
fn grant(catalog: &Catalog, snapshot: &mut Snapshot) -> bool {
    let nodes = snapshot.pause.iter().flat_map(|pause| &pause.consumers).map(|(node, _)| node);
    let answers: Option<Vec<_>> = nodes.map(|node| progress(catalog, snapshot, node)).collect();
    let Some(answers) = answers else { return false };
    if answers.iter().all(|answer| **answer == PauseProgress::NoHooks) {
        snapshot.pause = None;
    }
    snapshot.pause.iter_mut().for_each(|pause| pause.is_granted = true);
    true
}

fn writers<'a>(catalog: &'a Catalog, snapshot: &'a Snapshot) -> impl Iterator<Item = (&'a Volume, &'a Claim)> {
    let volumes = snapshot.members.iter().filter_map(|member| catalog.volume(member.volume));
    let claims = volumes.flat_map(|volume| volume.claims.iter().map(move |claim| (&**volume, claim)));
    claims.filter(|(volume, claim)| {
        let state = volume.attachment(&claim.node).map(|attachment| attachment.state);
        let may_be_mounted = matches!(state, Some(AttachmentState::Published | AttachmentState::PendingNodeUnpublish));
        !claim.mount_spec.read_only && may_be_mounted && !catalog.is_fenced(&claim.node)
    })
}

fn progress<'a>(catalog: &'a Catalog, snapshot: &Snapshot, node: &NodeName) -> Option<&'a PauseProgress> {
    let (serial, progress) = catalog.report(snapshot.id, node).filter(|it| catalog.is_current(it))?.pause.as_ref()?;
    (*serial == snapshot.pause.as_ref()?.serial).then_some(progress)
}

fn has_controller(catalog: &Catalog, snapshot: &Snapshot) -> bool {
    let profile = capabilities::profile_for(catalog, &snapshot.plugin, &snapshot.lifecycle);
    profile.is_some_and(|profile| profile.controls(snapshot.feature()))
}

/// Whether the call has had its one try, or has lost its sender.
fn call_has_failed(catalog: &Catalog, snapshot: &Snapshot) -> bool {
    snapshot.lifecycle.controller_ops.iter().any(|op| {
        let has_failed = catalog.report(snapshot.id, &op.sender).is_some_and(|report| report.retry_status.is_some());
        op.withdrawn || has_failed || capabilities::plugin_info(catalog, &op.sender, &snapshot.plugin).is_none()
    })
}
