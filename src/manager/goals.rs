//! Tells whether accepted work is done.

use super::catalog::Catalog;
use super::reasons::{Note, Unmet, Waiting};
use super::scheduler::{self, Held};
use super::status;
use crate::model::{
    Availability, Claim, ClaimState, ConsumerName, Goal, Id, Intent, Lifecycle, Map, MountRequest, MountSpec, NodeName,
    Phase, RecordId, RetryStatus, Serial, Standing, Volume, VolumeId,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Progress {
    Done,
    Failed(Unmet),
    /// Waits for this volume, snapshot or queued mount request.
    Pending(RecordId),
    /// Waits for something that has no record.
    Waiting(Waiting),
}

pub fn progress(catalog: &Catalog, goal: &Goal) -> Progress {
    match goal {
        Goal::Ready(id) => match catalog.lifecycle(*id) {
            Some(_) if is_making_up_shortfall(catalog, *id) => Progress::Pending(*id),
            Some(lifecycle) if lifecycle.phase == Phase::Ready => Progress::Done,
            Some(lifecycle) if lifecycle.phase == Phase::Failed => not_created(catalog, *id, lifecycle),
            Some(lifecycle) if lifecycle.phase == Phase::Creating || lifecycle.forget => Progress::Pending(*id),
            _ => dropped(catalog, &[*id], Unmet::Removed),
        },
        Goal::Gone(id) => match catalog.lifecycle(*id) {
            Some(lifecycle) if lifecycle.phase == Phase::Deleting => tearing_down(catalog, *id),
            Some(_) => dropped(catalog, &[*id], Unmet::NotDeleted),
            None => Progress::Done,
        },
        Goal::Granted { volume, pending: change, size, params } => {
            match (catalog.volume(*volume), catalog.notice(*change)) {
                (Some(volume), None) => changing(catalog, volume, *change, *size, params),
                _ => dropped(catalog, &[*change], Unmet::VolumeRemoved),
            }
        }
        Goal::Settled(id) => catalog.volume(*id).map_or(Progress::Done, |volume| settling(catalog, volume)),
        Goal::Restored { volume, copy } => restoring(catalog, *volume, *copy),
        Goal::Drained(id) => match catalog.volume(*id) {
            Some(volume) if volume.claims.is_empty() && volume.attachments.is_empty() => Progress::Done,
            Some(volume) if volume.availability == Availability::Drain => Progress::Pending(*id),
            Some(volume) => Progress::Failed(Unmet::AvailabilityChanged(volume.name.clone(), volume.availability)),
            None => Progress::Done,
        },
        Goal::Mounted { mount_request, batches } => mounting(catalog, mount_request, batches),
        Goal::ConsumerUp { consumer, node } => consumer_progress(catalog, consumer, node),
        Goal::ConsumerStarted { consumer, node } => match consumer_progress(catalog, consumer, node) {
            Progress::Done => starting(catalog, consumer, node),
            not_mounted => not_mounted,
        },
        Goal::Released(claims) => {
            let holds = |(id, serial): &&(VolumeId, Serial)| {
                catalog.volume(*id).is_some_and(|volume| volume.claims.iter().any(|claim| claim.serial == *serial))
            };
            claims.iter().find(holds).map_or(Progress::Done, |(id, _)| tearing_down(catalog, *id))
        }
        Goal::NodeEmpty(node) => match catalog.volumes_on(node).next() {
            Some(_) if catalog.standing(node) == Standing::Active => {
                Progress::Failed(Unmet::NodeActivated(node.clone()))
            }
            Some(volume) => Progress::Pending(volume.id),
            None => Progress::Done,
        },
        Goal::NodeActive(node) => match (catalog.standing(node), catalog.volumes_on(node).next()) {
            (Standing::Active, _) => Progress::Done,
            (Standing::Returning, Some(volume)) => Progress::Pending(volume.id),
            (Standing::Returning, None) => Progress::Waiting(Waiting::NodeCleanup),
            (standing, _) => Progress::Failed(Unmet::NodeClosed(node.clone(), standing)),
        },
        Goal::NodeHalted(node) => {
            // A leader of the first release hands nothing over.
            let hands_over = catalog.is_clustered() && catalog.outdated_node().is_none();
            let is_to_go = |claim: &Claim| claim.movable && (hands_over || claim.intent != Intent::Hold);
            let is_left = |volume: &Volume| {
                volume.attachment(node).is_some() || (catalog.is_clustered() && volume.claims_on(node).any(is_to_go))
            };
            catalog
                .volumes_on(node)
                .find(|volume| is_left(volume))
                .map_or(Progress::Done, |it| Progress::Pending(it.id))
        }
        Goal::RestoreDone => catalog.open_restore().map_or(Progress::Done, |_| Progress::Waiting(Waiting::Adoption)),
    }
}

/// How a volume that is ready falls short of what was asked.
pub fn remarks(catalog: &Catalog, goal: &Goal) -> Vec<Note> {
    let Goal::Ready(id) = goal else { return Vec::new() };
    let Some(volume) = catalog.volume(*id) else { return Vec::new() };
    let name = || volume.name.clone();
    let unchecked = volume.provision.as_ref().is_some_and(|provision| provision.unchecked);
    let undersized = || Note::Undersized { name: name(), size: volume.assured_size(), asked: volume.spec.size.min };
    unchecked.then(|| Note::Unchecked(name())).into_iter().chain(volume.is_undersized().then(undersized)).collect()
}

/// What an open goal waits for, and the failure that holds it up.
pub fn describe(catalog: &Catalog, progress: Progress) -> (Option<Waiting>, Option<RetryStatus>) {
    let id = match progress {
        Progress::Pending(id) => id,
        Progress::Waiting(waiting) => return (Some(waiting), None),
        Progress::Done | Progress::Failed(_) => return (None, None),
    };
    let (waiting, failure) = match (catalog.volume(id), catalog.snapshot(id)) {
        (Some(volume), _) => (status::volume_waiting(catalog, volume), status::volume_failure(catalog, volume)),
        (_, Some(snapshot)) => (status::snapshot_waiting(catalog, snapshot), status::failure(catalog, id).cloned()),
        _ => return (catalog.queued(id).map(|queued| status::queued_waiting(catalog, queued)), None),
    };
    (Some(Waiting::Record(catalog.title(id), waiting.map(Box::new))), failure)
}

/// The claims that answer a mount request, one for each of its specs.
pub fn claims_for<'a>(catalog: &'a Catalog, request: &MountRequest) -> Vec<Option<Held<'a>>> {
    let mut held = catalog.claims_of(&request.consumer);
    held.retain(|(_, claim)| request.node.as_ref().map_or(claim.movable, |node| claim.node == *node));
    scheduler::match_specs(&request.mount_specs, &held)
}

/// The claims that `node` means when it names a consumer.
pub fn claims_seen_from<'a>(catalog: &'a Catalog, node: &NodeName, consumer: &ConsumerName) -> Vec<Held<'a>> {
    let mut held = catalog.claims_of(consumer);
    held.retain(|(_, claim)| claim.intent != Intent::Release && (claim.movable || claim.node == *node));
    held
}

/// A growth that fails keeps nobody from a volume that is ready.
fn is_making_up_shortfall(catalog: &Catalog, id: RecordId) -> bool {
    let is_growing = catalog.volume(id).is_some_and(|volume| volume.is_undersized() && volume.expansion.is_some());
    is_growing && status::failure(catalog, id).is_none()
}

/// Nobody is kept waiting for a teardown that has been given up.
fn tearing_down(catalog: &Catalog, id: RecordId) -> Progress {
    match status::failure(catalog, id).filter(|it| it.given_up && it.failure.op.is_teardown()) {
        Some(given_up) => Progress::Failed(Unmet::TeardownGivenUp(catalog.title(id), given_up.failure.clone())),
        None => Progress::Pending(id),
    }
}

fn not_created(catalog: &Catalog, id: RecordId, lifecycle: &Lifecycle) -> Progress {
    Progress::Failed(Unmet::NotCreated(catalog.title(id), lifecycle.failure.as_ref().map(|it| it.failure.clone())))
}

/// A notice about one of the subjects says more than `otherwise` does.
fn dropped(catalog: &Catalog, subjects: &[impl Into<Id> + Copy], otherwise: Unmet) -> Progress {
    let notice = subjects.iter().find_map(|id| catalog.notice(*id));
    Progress::Failed(notice.map_or(otherwise, |notice| Unmet::Dropped(notice.to_owned())))
}

fn changing(catalog: &Catalog, volume: &Volume, change: Serial, size: u64, params: &Map) -> Progress {
    let has_params = params.iter().all(|(key, value)| volume.spec.mutable_params.get(key) == Some(value));
    let pending = [volume.expansion.as_ref().map(|it| it.id), volume.modification.as_ref().map(|it| it.id)];
    let owed = volume.node_expansion.as_ref().is_some_and(|owed| owed.serial == change);
    match status::node_expansion_refusal(catalog, volume) {
        _ if pending.contains(&Some(change)) => Progress::Pending(volume.id),
        _ if volume.assured_size() < size => {
            Progress::Failed(Unmet::NotExpanded(volume.name.clone(), volume.assured_size()))
        }
        _ if !has_params => Progress::Failed(Unmet::NotModified(volume.name.clone())),
        _ if !owed || !status::is_expanding_on_node(catalog, volume) => Progress::Done,
        Some(refusal) => Progress::Failed(Unmet::CannotGrowMounted(volume.name.clone(), refusal.failure.clone())),
        None => Progress::Pending(volume.id),
    }
}

fn restoring(catalog: &Catalog, id: VolumeId, copy_id: VolumeId) -> Progress {
    let (volume, copy) = (catalog.volume(id), catalog.volume(copy_id));
    let is_under_way = volume.and_then(|volume| volume.restore).is_some_and(|restore| restore.copy == copy_id);
    match (volume, copy) {
        (_, Some(copy)) if is_under_way && copy.lifecycle.phase == Phase::Creating => Progress::Pending(copy_id),
        _ if is_under_way => Progress::Pending(id),
        (Some(volume), Some(copy)) if copy.temporary.is_none() => settling(catalog, volume),
        _ => dropped(catalog, &[copy_id], Unmet::NotRestored),
    }
}

fn settling(catalog: &Catalog, volume: &Volume) -> Progress {
    let mut outcomes = volume.claims.iter().map(|claim| claim_outcome(catalog, volume, claim));
    match (outcomes.find(|it| matches!(it, Progress::Failed(_))), status::node_expansion_refusal(catalog, volume)) {
        _ if volume.lifecycle.phase == Phase::Failed => not_created(catalog, volume.id, &volume.lifecycle),
        (Some(failed), _) => failed,
        _ if status::is_busy(catalog, volume) => tearing_down(catalog, volume.id),
        (_, Some(refusal)) => Progress::Failed(Unmet::UpButNotGrown(volume.name.clone(), refusal.failure.clone())),
        _ => Progress::Done,
    }
}

fn claim_outcome(catalog: &Catalog, volume: &Volume, claim: &Claim) -> Progress {
    match status::claim_state(catalog, volume, claim) {
        ClaimState::Mounted => Progress::Done,
        // The manager is about to undo it, and will say why.
        ClaimState::Failed if !claim.proven && !claim.owner.is_from_manifest() => Progress::Pending(volume.id),
        ClaimState::Failed => {
            let failure = status::claim_failure(catalog, volume, claim).map(|it| it.failure);
            Progress::Failed(Unmet::NotMounted(volume.name.clone(), claim.consumer.clone(), failure))
        }
        _ => Progress::Pending(volume.id),
    }
}

fn mounting(catalog: &Catalog, request: &MountRequest, batches: &[RecordId]) -> Progress {
    if let Some(queued) = batches.iter().find_map(|id| catalog.queued(*id)) {
        return Progress::Pending(queued.id);
    }
    let displaced = catalog.queued_for(&request.consumer).find(|it| it.proven && it.mount_request.node == request.node);
    let claims = claims_for(catalog, request);
    let answers = |claim: &Claim, wanted: &MountSpec| {
        claim.intent == Intent::Hold && scheduler::same_terms(&claim.mount_spec, wanted)
    };
    let held =
        claims.iter().zip(&request.mount_specs).map(|(held, wanted)| held.filter(|(_, claim)| answers(claim, wanted)));
    match (held.collect::<Option<Vec<Held>>>(), displaced) {
        (Some(held), _) => all_mounted(catalog, &held),
        (None, Some(queued)) => Progress::Pending(queued.id),
        (None, None) => {
            // The answer waits for the undoing, so that the volume is free again, unless that is stuck too.
            let is_leaving = |(volume, claim): &&Held| {
                claim.intent == Intent::Release
                    && catalog.notice(claim.batch).is_some()
                    && status::failure(catalog, volume.id).is_none_or(|retry_status| retry_status.given_up)
            };
            match claims.iter().flatten().find(is_leaving) {
                Some((volume, _)) => Progress::Pending(volume.id),
                None => dropped(catalog, batches, Unmet::ClaimReleased),
            }
        }
    }
}

fn consumer_progress(catalog: &Catalog, consumer: &ConsumerName, node: &NodeName) -> Progress {
    let waiting =
        catalog.queued_for(consumer).find(|it| it.mount_request.node.as_ref().is_none_or(|wanted| wanted == node));
    match (waiting, claims_seen_from(catalog, node, consumer)) {
        (Some(queued), _) => Progress::Pending(queued.id),
        (None, held) if held.is_empty() => Progress::Waiting(Waiting::FirstClaim),
        (None, held) => all_mounted(catalog, &held),
    }
}

fn starting(catalog: &Catalog, consumer: &ConsumerName, node: &NodeName) -> Progress {
    let is_starting = |(volume, claim): &Held| {
        catalog
            .report(volume.id, &claim.node)
            .and_then(|report| report.claim(claim.serial))
            .is_some_and(|it| it.starting)
    };
    match claims_seen_from(catalog, node, consumer).into_iter().find(is_starting) {
        Some((volume, _)) if status::failure(catalog, volume.id).is_some() => Progress::Pending(volume.id),
        Some(_) => Progress::Waiting(Waiting::StartHook),
        None => Progress::Done,
    }
}

fn all_mounted(catalog: &Catalog, held: &[Held]) -> Progress {
    let outcomes = || held.iter().map(|(volume, claim)| claim_outcome(catalog, volume, claim));
    outcomes()
        .find(|it| matches!(it, Progress::Failed(_)))
        .or_else(|| outcomes().find(|it| *it != Progress::Done))
        .unwrap_or(Progress::Done)
}
