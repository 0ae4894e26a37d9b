//! Requests to mount and unmount, and the line of mount requests that wait.

use std::sync::Arc;

use super::catalog::Catalog;
use super::journal::Journal;
use super::obstacle::{Obstacle, Obstacles};
use super::reasons::{self, Note, Refusal};
use super::scheduler::{self, Placement};
use super::{claims, moves, status};
use crate::limits;
use crate::model::{
    Accepted, Claim, ClaimOwner, ConsumerName, Goal, Intent, Key, MountRequest, MountSpec, NodeName, Queued, Record,
    RecordId, Source, TeardownPolicy, Unknown, Volume, VolumeName,
};

pub fn mount(journal: &mut Journal, mount_request: MountRequest, queue: bool) -> Result<Accepted, Refusal> {
    let is_same = |queued: &&Arc<Queued>| {
        let (theirs, ours) = (&queued.mount_request.mount_specs, &mount_request.mount_specs);
        queued.mount_request.node == mount_request.node
            && theirs.len() == ours.len()
            && theirs.iter().zip(ours).all(|(theirs, ours)| theirs.is_like(ours))
    };
    let waiting = journal.catalog().queued_for(&mount_request.consumer).find(is_same).map(Arc::clone);
    let obstacles = match scheduler::place(
        journal.catalog(),
        waiting.as_ref().map_or(&mount_request, |queued| &queued.mount_request),
    ) {
        Ok(placement) if waiting.is_none() => {
            let batch = journal.new_id();
            let batches = grant(journal, &mount_request, placement, batch, None);
            return Ok(reasons::awaiting(Goal::Mounted { mount_request, batches }));
        }
        Ok(_) => Obstacles::default(),
        Err(obstacles) => obstacles,
    };
    let each = || obstacles.0.iter().map(|(_, obstacle)| obstacle);
    // The line is served in this same turn, so an empty list means that the request is about to be granted.
    let can_wait = (obstacles.0.is_empty() && waiting.is_some()) || !each().all(Obstacle::is_permanent);
    let will_wait = queue
        || obstacles.0.is_empty()
        || each().any(Obstacle::is_passing)
        || moves::could_gather(journal.catalog(), &mount_request);
    if !can_wait || !will_wait {
        return Err(Refusal::NoPlacement {
            obstacles,
            could_queue: can_wait && !mount_request.owner.is_from_manifest() && mount_request.container.is_none(),
        });
    }
    if waiting.is_none() && journal.catalog().line_length() >= limits::QUEUED_MOUNTS {
        return Err(Refusal::LineFull(obstacles));
    }
    let id = waiting.map_or_else(|| claims::enqueue(journal, mount_request.clone(), false), |queued| queued.id);
    Ok(reasons::awaiting(Goal::Mounted { mount_request, batches: vec![id] }))
}

/// Grants the earliest request that fits. False if none does.
pub fn serve_line(journal: &mut Journal) -> bool {
    let Some(from) = journal.take_stale_line() else { return false };
    let fits = |queued: &Arc<Queued>| {
        Some((Arc::clone(queued), scheduler::place(journal.catalog(), &queued.mount_request).ok()?))
    };
    let Some((queued, placement)) = journal.catalog().line(from).find_map(fits) else {
        // A grant may have kept apart the volumes of a request that is further ahead.
        let has_gathered = moves::gather_one(journal);
        if has_gathered {
            journal.mark_line_stale(0);
        }
        return has_gathered;
    };
    journal.delete(Key::Queued(queued.id));
    grant(journal, &queued.mount_request, placement, queued.id, Some(&queued));
    journal.mark_line_stale(queued.position);
    true
}

/// Adds, revives or keeps each claim. Gives the batches that they belong to.
fn grant(
    journal: &mut Journal,
    mount_request: &MountRequest,
    placement: Placement,
    batch: RecordId,
    queued: Option<&Queued>,
) -> Vec<RecordId> {
    let proven = queued.is_some_and(|queued| queued.proven);
    // A manifest that is read again asks for nothing new, and a request in line may be older than a mount's death.
    let asks_anew = queued.is_none() && !mount_request.owner.is_from_manifest();
    let Placement { node, volumes } = placement;
    let held = journal.catalog().claims_of(&mount_request.consumer);
    let first_rank = held.iter().map(|(_, claim)| claim.rank.saturating_add(1)).max().unwrap_or(0);
    let left_out = held.iter().filter(|(of, claim)| !claim.proven && volumes.iter().all(|it| it.id != of.id));
    let undecided: Vec<RecordId> = left_out.map(|(_, claim)| claim.batch).collect();
    let mut batches = Vec::new();
    for ((mount_spec, volume), offset) in mount_request.mount_specs.iter().zip(volumes).zip(0..) {
        let mut volume = (*volume).clone();
        // A manifest says all that it wants, and a command only what it changes.
        let earlier =
            volume.claims_on(&node).find(|it| it.consumer == mount_request.consumer && it.intent != Intent::Release);
        let kept = earlier.map(|claim| claim.on_failure).filter(|_| !mount_request.owner.is_from_manifest());
        let fresh = Claim {
            consumer: mount_request.consumer.clone(),
            node: node.clone(),
            mount_spec: MountSpec { member: None, ..mount_spec.clone() },
            serial: journal.new_id(),
            batch,
            stands_alone: false,
            rank: first_rank.saturating_add(offset),
            intent: Intent::Hold,
            forced: false,
            owner: mount_request.owner.clone(),
            movable: mount_request.node.is_none(),
            prefer: mount_request.prefer.clone(),
            moving_to: None,
            moves_spent: false,
            proven,
            assume_gone: false,
            repairs: 0,
            container: mount_request.container.clone(),
            on_failure: mount_request.on_failure.or(kept).unwrap_or_default(),
            unknown: Unknown::new(),
        };
        batches.push(hold(journal.catalog(), &mut volume, fresh, &undecided, asks_anew));
        journal.put_volume(volume);
    }
    batches.dedup();
    batches
}

/// The `undecided` batches may yet fail on a volume that this request does not ask for.
fn hold(catalog: &Catalog, volume: &mut Volume, fresh: Claim, undecided: &[RecordId], asks_anew: bool) -> RecordId {
    let position = volume.claims.iter().position(|it| it.consumer == fresh.consumer && it.node == fresh.node);
    let Some(index) = position else {
        // A new consumer should not be failed by a refusal that an earlier one met.
        if status::failure(catalog, volume.id).is_some() {
            volume.lifecycle.try_again();
        }
        let batch = fresh.batch;
        volume.claims.push(fresh);
        return batch;
    };
    // An engine asks only for a claim that no container has. What is left of an earlier boot must not be kept.
    let is_leftover = fresh.container.is_some() && fresh.container != volume.claims[index].container;
    let is_held = volume.claims[index].intent == Intent::Hold && !is_leftover;
    let has_failure = status::failure(catalog, volume.id).is_some();
    if !is_held || has_failure {
        volume.lifecycle.try_again();
    }
    let claim = &mut volume.claims[index];
    if !is_held || (has_failure && asks_anew) {
        claim.repairs = claim.repairs.wrapping_add(1);
    }
    if is_held {
        claim.movable |= fresh.movable;
        claim.on_failure = fresh.on_failure;
        claim.stands_alone |= undecided.contains(&claim.batch);
        if fresh.owner.is_from_manifest() || !fresh.prefer.is_empty() {
            claim.prefer = fresh.prefer;
        }
        // A movable consumer passes from one node's manifest to another's.
        let passes = claim.movable && matches!(fresh.owner, ClaimOwner::Declared(_));
        if passes || (fresh.owner.is_from_manifest() && !matches!(claim.owner, ClaimOwner::Declared(_))) {
            claim.owner = fresh.owner;
        }
        return claim.batch;
    }
    volume.attachments.iter_mut().filter(|it| it.node == fresh.node).for_each(|it| it.remount = false);
    let proven = claim.proven || fresh.proven;
    let unknown = std::mem::take(&mut claim.unknown);
    *claim = Claim { rank: claim.rank, proven, repairs: claim.repairs, unknown, ..fresh };
    claim.batch
}

pub fn unmount(
    journal: &mut Journal,
    consumer: ConsumerName,
    node: NodeName,
    names: Vec<VolumeName>,
    assume_gone: bool,
) -> Accepted {
    let is_named = |volume: &Volume| names.is_empty() || names.contains(&volume.name);
    let is_meant = |claim: &Claim| claim.consumer == consumer && (claim.movable || claim.node == node);
    let (here, elsewhere): (Vec<_>, Vec<_>) = journal
        .catalog()
        .claims_of(&consumer)
        .into_iter()
        .filter(|(it, _)| is_named(it))
        .partition(|(_, it)| is_meant(it));
    let elsewhere = elsewhere.iter().map(|(_, claim)| claim.node.clone()).collect();
    let sources: Vec<Source> = here.iter().map(|(_, claim)| claim.mount_spec.source.clone()).collect();
    let mut volumes: Vec<Volume> = here.into_iter().map(|(volume, _)| Volume::clone(volume)).collect();
    volumes.dedup_by_key(|volume| volume.id);
    let left_line = leave_line(journal, &consumer, &node, &names, &sources);
    let mut released = Vec::new();
    for mut volume in volumes {
        for claim in volume.claims.iter_mut().filter(|claim| is_meant(claim)) {
            claims::release(journal, claim);
            claim.assume_gone |= assume_gone;
            released.push((volume.id, claim.serial));
            let attachment = volume.attachments.iter_mut().find(|it| it.node == claim.node);
            if let Some(attachment) =
                attachment.filter(|it| assume_gone && it.teardown_policy == TeardownPolicy::Strict)
            {
                attachment.teardown_policy = TeardownPolicy::AssumeGone;
            }
        }
        let failure = status::failure(journal.catalog(), volume.id);
        if failure.is_some_and(|it| !it.given_up || it.failure.is_unimplemented()) {
            volume.lifecycle.try_again();
        }
        journal.put_volume(volume);
    }
    let note = match (released.is_empty(), left_line) {
        (false, _) => None,
        (true, true) => Some(Note::LeftLine(consumer)),
        (true, false) => Some(Note::NoClaim { consumer, volumes: names, node, elsewhere }),
    };
    Accepted { goals: vec![Goal::Released(released)], notes: note.iter().map(Note::to_string).collect() }
}

/// Takes the named volumes, or with no names everything, out of what a consumer waits for.
fn leave_line(
    journal: &mut Journal,
    consumer: &ConsumerName,
    node: &NodeName,
    names: &[VolumeName],
    released: &[Source],
) -> bool {
    let is_meant = |queued: &&Arc<Queued>| queued.mount_request.node.as_ref().is_none_or(|wanted| wanted == node);
    let mut left = false;
    for mut queued in
        journal.catalog().queued_for(consumer).filter(is_meant).map(|it| Queued::clone(it)).collect::<Vec<_>>()
    {
        let before = queued.mount_request.mount_specs.len();
        queued.mount_request.mount_specs.retain(|mount_spec| {
            match mount_spec.member.and_then(|id| journal.catalog().volume(id)) {
                _ if names.is_empty() => false,
                Some(member) => !names.contains(&member.name),
                None => {
                    !released.contains(&mount_spec.source)
                        && !names.iter().any(|it| mount_spec.source == Source::Volume(it.clone()))
                }
            }
        });
        if queued.mount_request.mount_specs.len() == before {
            continue;
        }
        left = true;
        // A request is all or nothing, but a displaced consumer still wants the rest of what it had.
        let keeps_rest = (queued.proven || queued.mount_request.owner.is_from_manifest())
            && !queued.mount_request.mount_specs.is_empty();
        if keeps_rest {
            journal.put(Record::Queued(Arc::new(queued)));
        } else {
            journal.delete(Key::Queued(queued.id));
        }
    }
    left
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::manager::fixtures::{Rig, mount_request, spec};

    #[test]
    fn a_request_is_granted_whole_or_waits_whole() {
        let mut rig = Rig::new();
        rig.create("db", spec());
        let both = |queue| crate::model::Request::Mount {
            mount_request: mount_request("pg", Some("a"), &["db", "wal"]),
            queue,
        };
        assert!(matches!(rig.request(both(false)), Err(Refusal::NoPlacement { could_queue: true, .. })));
        rig.request(both(true)).unwrap();
        assert_eq!((rig.catalog().line_length(), rig.volume("db").claims.len()), (1, 0));
        rig.create("wal", spec());
        assert_eq!((rig.catalog().line_length(), rig.volume("db").claims.len()), (0, 1));
    }
}
