//! Keeps claims in step with availability, their nodes and their consumers. This is the enforcer of a drain.

use std::sync::Arc;

use super::catalog::Catalog;
use super::journal::Journal;
use super::reasons::Dropped;
use super::status;
use crate::model::{
    Availability, Claim, ClaimProgress, Intent, MountRequest, MountSpec, OnFailure, Phase, Queued, Record, RecordId,
    Serial, Standing, TeardownPolicy, Unknown, Volume, VolumeId,
};

pub fn reconcile(journal: &mut Journal, volume: &mut Volume) {
    for index in 0..volume.claims.len() {
        let mut claim = volume.claims[index].clone();
        reconcile_claim(journal, volume, &mut claim);
        volume.claims[index] = claim;
    }
    let over: Vec<Serial> =
        volume.claims.iter().filter(|it| is_over(journal.catalog(), volume, it)).map(|it| it.serial).collect();
    volume.claims.retain(|claim| !over.contains(&claim.serial));
    end_assume_gone(volume);
}

fn reconcile_claim(journal: &mut Journal, volume: &Volume, claim: &mut Claim) {
    let node = journal.catalog().node(&claim.node).map(Arc::clone);
    let node_is_closed = node.as_ref().is_some_and(|node| node.standing != Standing::Active);
    let is_handed_over = journal.catalog().is_clustered()
        && journal.catalog().presence(&claim.node).is_some_and(|presence| presence.halting);
    let moves = claim.movable && (node_is_closed || is_handed_over || claim.moving_to.is_some());
    let must_leave = moves || node_is_closed || volume.availability == Availability::Drain;
    claim.forced |= node.as_ref().is_some_and(|node| node.is_shut_out() || (node_is_closed && node.forced));
    if claim.intent == Intent::Release {
        return;
    }
    if must_leave && (claim.owner.is_from_manifest() || moves) {
        displace(journal, volume, claim);
    }
    if volume.lifecycle.phase == Phase::Deleting {
        let reason = match journal.notice(volume.id) {
            Some(notice) => Dropped::Likewise(notice.to_owned()),
            None => Dropped::VolumeGone(volume.name.clone()),
        };
        return undo_batch(journal, volume.id, claim, reason);
    }
    let progress = status::claim_progress(journal.catalog(), volume, claim).cloned();
    match (claim.intent, progress) {
        (_, Some(ClaimProgress::LetGo)) => release(journal, claim),
        _ if must_leave && claim.forced => release(journal, claim),
        (Intent::Hold, _) if must_leave => set_intent(journal, claim, Intent::Evict),
        (Intent::Evict, _) if !must_leave => set_intent(journal, claim, Intent::Hold),
        (Intent::Hold, Some(ClaimProgress::Mounted)) => claim.proven = true,
        (Intent::Hold, _) if !claim.proven && !claim.owner.is_from_manifest() => {
            if let Some(retry_status) = status::claim_failure(journal.catalog(), volume, claim) {
                let reason = Dropped::NotMounted(volume.name.clone(), retry_status.failure);
                undo_batch(journal, volume.id, claim, reason);
            }
        }
        _ => {}
    }
}

/// The last claim on a node stays until the volume is down there, so that a stuck teardown has an owner.
fn is_over(catalog: &Catalog, volume: &Volume, claim: &Claim) -> bool {
    let is_released = |claim: &Claim| {
        claim.intent == Intent::Release
            && status::claim_progress(catalog, volume, claim) == Some(&ClaimProgress::Released)
    };
    catalog.is_shut_out(&claim.node)
        || (is_released(claim)
            && (volume.attachment(&claim.node).is_none() || !volume.claims_on(&claim.node).all(is_released)))
}

pub fn release(journal: &mut Journal, claim: &mut Claim) {
    set_intent(journal, claim, Intent::Release);
}

fn set_intent(journal: &mut Journal, claim: &mut Claim, intent: Intent) {
    if claim.intent != intent {
        claim.intent = intent;
        claim.serial = journal.new_id();
    }
}

/// Releases a claim that could not be had, and with it the others of its request.
fn undo_batch(journal: &mut Journal, volume: VolumeId, claim: &mut Claim, reason: Dropped) {
    journal.notify(claim.batch, &reason);
    release(journal, claim);
    if claim.owner.is_from_manifest() {
        return;
    }
    let claims = journal.catalog().claims_of(&claim.consumer);
    let falls = |it: &Claim| it.batch == claim.batch && !it.stands_alone && !it.owner.is_from_manifest();
    let others = claims.into_iter().filter(|(other, it)| other.id != volume && falls(it));
    for mut other in others.map(|(other, _)| Volume::clone(other)).collect::<Vec<_>>() {
        other.claims.iter_mut().filter(|it| falls(it)).for_each(|it| release(journal, it));
        journal.put_volume(other);
    }
}

/// Puts a consumer that loses a claim against its will in line to get it back, here or elsewhere.
pub fn displace(journal: &mut Journal, volume: &Volume, claim: &Claim) {
    let node = (!claim.movable).then(|| claim.node.clone());
    let covers = |queued: &Arc<Queued>| {
        queued.mount_request.node == node
            && queued.mount_request.mount_specs.iter().any(|mount_spec| mount_spec.source == claim.mount_spec.source)
    };
    let covering = journal.catalog().queued_for(&claim.consumer).find(|queued| covers(queued)).cloned();
    if let Some(queued) = covering {
        // That request now stands for a claim that the consumer had, which must outlast an unmount of its other volumes.
        if claim.proven && !queued.proven {
            journal.put(Record::Queued(Arc::new(Queued { proven: true, ..Queued::clone(&queued) })));
        }
        return;
    }
    // A group may give another member in place of a drained one. A consumer that only moves keeps its data.
    let keeps = |of: &Volume| of.lifecycle.phase == Phase::Ready && of.availability != Availability::Drain;
    let fellows = journal.catalog().claims_of(&claim.consumer).into_iter().filter(|(of, other)| {
        (&other.node, other.movable, &other.owner) == (&claim.node, claim.movable, &claim.owner)
            && (other.intent != Intent::Release || of.id == volume.id)
    });
    let proven = fellows.clone().any(|(_, other)| other.proven);
    let on_failure = fellows.clone().map(|(_, other)| other.on_failure).max().filter(|it| *it != OnFailure::Report);
    let mount_specs = fellows
        .map(|(of, other)| MountSpec { member: keeps(of).then_some(of.id), ..other.mount_spec.clone() })
        .collect();
    let (consumer, owner) = (claim.consumer.clone(), claim.owner.clone());
    let (prefer, moving) = (claim.prefer.clone(), claim.moving_to.clone().map(|to| (claim.node.clone(), to)));
    enqueue(
        journal,
        MountRequest {
            consumer,
            node,
            prefer,
            moving,
            mount_specs,
            owner,
            on_failure,
            container: None,
            unknown: Unknown::new(),
        },
        proven || claim.proven,
    );
}

pub fn enqueue(journal: &mut Journal, mount_request: MountRequest, proven: bool) -> RecordId {
    let id = journal.new_id();
    let position = journal.catalog().last_in_line().saturating_add(1);
    journal.put(Record::Queued(Arc::new(Queued {
        id,
        position,
        mount_request,
        proven,
        gatherings: 0,
        unknown: Unknown::new(),
    })));
    id
}

/// The operator's word that a volume is gone is for one release. It does not pass to the claims that outlast that.
fn end_assume_gone(volume: &mut Volume) {
    for attachment in volume.attachments.iter_mut().filter(|it| it.teardown_policy == TeardownPolicy::AssumeGone) {
        let mut claims = volume.claims.iter().filter(|claim| claim.node == attachment.node).peekable();
        if claims.peek().is_some() && !claims.any(|claim| claim.assume_gone && claim.intent == Intent::Release) {
            attachment.teardown_policy = TeardownPolicy::Strict;
        }
    }
}
