//! Requests to mount and unmount, and the line of mount requests that wait.

use std::sync::Arc;

use super::obstacle::Obstacle;
use super::scheduler::Placement;
use super::wording::listing;
use super::{Manager, awaiting};
use crate::limits;
use crate::model::{
    Accepted, Change, Claim, ClaimOwner, Goal, Id, Intent, Key, MountRequest, MountSpec, Name, Queued, Record, Refusal,
    Source, TeardownPolicy, Unknown, Volume,
};

impl Manager {
    pub(super) fn mount(&mut self, mount_request: MountRequest, queue: bool) -> Result<Accepted, Refusal> {
        let is_same = |queued: &&Arc<Queued>| {
            let (theirs, ours) = (&queued.mount_request.mount_specs, &mount_request.mount_specs);
            queued.mount_request.node == mount_request.node
                && theirs.len() == ours.len()
                && theirs.iter().zip(ours).all(|(theirs, ours)| theirs.is_like(ours))
        };
        let waiting = self.catalog.queued_for(&mount_request.consumer).find(is_same).map(Arc::clone);
        let obstacles =
            match self.catalog.place(waiting.as_ref().map_or(&mount_request, |queued| &queued.mount_request)) {
                Ok(placement) if waiting.is_none() => {
                    let batch = self.random.id();
                    let batches = self.grant(&mount_request, placement, batch, None);
                    return awaiting(Goal::Mounted { mount_request, batches });
                }
                Ok(_) => Vec::new(),
                Err(obstacles) => obstacles,
            };
        let reasons = || obstacles.iter().map(|(_, obstacle)| obstacle);
        // The line is served in this same turn, so an empty list means that the mount request is about to be granted.
        let can_wait = (obstacles.is_empty() && waiting.is_some()) || !reasons().all(Obstacle::is_permanent);
        if !can_wait || !(queue || obstacles.is_empty() || reasons().any(Obstacle::is_passing)) {
            let advice =
                if can_wait && !mount_request.owner.is_from_manifest() { "; --queue waits in line" } else { "" };
            return Err(format!("{}{advice}", explain(&obstacles)));
        }
        if waiting.is_none() && self.catalog.line_length() >= limits::QUEUED_MOUNTS {
            let most = limits::QUEUED_MOUNTS;
            return Err(format!("{}; {most} mounts wait in line already, which is the limit", explain(&obstacles)));
        }
        let id = waiting.map_or_else(|| self.enqueue(mount_request.clone(), false), |queued| queued.id);
        awaiting(Goal::Mounted { mount_request, batches: vec![id] })
    }

    /// Grants the earliest mount request that fits. False if none does.
    pub(super) fn serve_line(&mut self) -> bool {
        let Some(from) = self.line_from.take() else { return false };
        let fits = |queued: &Arc<Queued>| Some((Arc::clone(queued), self.catalog.place(&queued.mount_request).ok()?));
        let Some((queued, placement)) = self.catalog.line(from).find_map(fits) else { return false };
        self.write(Change::Delete(Key::Queued(queued.id)));
        self.grant(&queued.mount_request, placement, queued.id, Some(&queued));
        self.line_from = self.line_from.or(Some(queued.position));
        true
    }

    /// Adds, revives or keeps each claim. Gives the batches that they belong to.
    fn grant(
        &mut self,
        mount_request: &MountRequest,
        placement: Placement,
        batch: Id,
        queued: Option<&Queued>,
    ) -> Vec<Id> {
        let proven = queued.is_some_and(|queued| queued.proven);
        // A manifest that is read again asks for nothing new, and a mount request in line may be older than a mount's death.
        let asks_anew = queued.is_none() && !mount_request.owner.is_from_manifest();
        let Placement { node, volumes } = placement;
        let held = self.catalog.claims_of(&mount_request.consumer);
        let first_rank = held.iter().map(|(_, claim)| claim.rank.saturating_add(1)).max().unwrap_or(0);
        let left_out = held.iter().filter(|(of, claim)| !claim.proven && volumes.iter().all(|it| it.id != of.id));
        let undecided: Vec<Id> = left_out.map(|(_, claim)| claim.batch).collect();
        let mut batches = Vec::new();
        for ((mount_spec, volume), offset) in mount_request.mount_specs.iter().zip(volumes).zip(0..) {
            let mut volume = (*volume).clone();
            let fresh = Claim {
                consumer: mount_request.consumer.clone(),
                node: node.clone(),
                mount_spec: MountSpec { member: None, ..mount_spec.clone() },
                serial: self.random.id(),
                batch,
                stands_alone: false,
                rank: first_rank.saturating_add(offset),
                intent: Intent::Hold,
                forced: false,
                owner: mount_request.owner.clone(),
                movable: mount_request.node.is_none(),
                proven,
                assume_gone: false,
                repairs: 0,
                unknown: Unknown::new(),
            };
            batches.push(self.hold(&mut volume, fresh, &undecided, asks_anew));
            self.put_volume(volume);
        }
        batches.dedup();
        batches
    }

    /// The `undecided` batches may yet fail on a volume that this request does not ask for.
    fn hold(&self, volume: &mut Volume, fresh: Claim, undecided: &[Id], asks_anew: bool) -> Id {
        let position = volume.claims.iter().position(|it| it.consumer == fresh.consumer && it.node == fresh.node);
        let Some(index) = position else {
            // A new consumer should not be failed by a refusal that an earlier one met.
            if self.catalog.retry_status(volume.id).is_some() {
                volume.lifecycle.try_again();
            }
            volume.claims.push(fresh);
            return volume.claims[volume.claims.len() - 1].batch;
        };
        let is_held = volume.claims[index].intent == Intent::Hold;
        let is_failing = self.catalog.retry_status(volume.id).is_some();
        if !is_held || is_failing {
            volume.lifecycle.try_again();
        }
        let claim = &mut volume.claims[index];
        if !is_held || (is_failing && asks_anew) {
            claim.repairs = claim.repairs.wrapping_add(1);
        }
        if is_held {
            claim.movable |= fresh.movable;
            claim.stands_alone |= undecided.contains(&claim.batch);
            if fresh.owner.is_from_manifest() && !matches!(claim.owner, ClaimOwner::Declared(_)) {
                claim.owner = fresh.owner;
            }
            return claim.batch;
        }
        volume.attachments.iter_mut().filter(|it| it.node == fresh.node).for_each(|it| it.remount = false);
        let (rank, proven, unknown) = (claim.rank, claim.proven || fresh.proven, std::mem::take(&mut claim.unknown));
        *claim = Claim { rank, proven, repairs: claim.repairs, unknown, ..fresh };
        claim.batch
    }

    pub(super) fn unmount(
        &mut self,
        consumer: &Name,
        node: &Name,
        names: &[Name],
        assume_gone: bool,
    ) -> Result<Accepted, Refusal> {
        let is_named = |volume: &Volume| names.is_empty() || names.contains(&volume.name);
        let is_meant = |claim: &Claim| claim.consumer == *consumer && (claim.movable || claim.node == *node);
        let (here, elsewhere): (Vec<_>, Vec<_>) = self
            .catalog
            .claims_of(consumer)
            .into_iter()
            .filter(|(it, _)| is_named(it))
            .partition(|(_, it)| is_meant(it));
        let elsewhere = listing(elsewhere.iter().map(|(_, claim)| &claim.node));
        let sources: Vec<Source> = here.iter().map(|(_, claim)| claim.mount_spec.source.clone()).collect();
        let mut volumes: Vec<Volume> = here.into_iter().map(|(volume, _)| (**volume).clone()).collect();
        volumes.dedup_by_key(|volume| volume.id);
        let left_line = self.leave_line(consumer, node, names, &sources);
        let mut released = Vec::new();
        for mut volume in volumes {
            for claim in volume.claims.iter_mut().filter(|claim| is_meant(claim)) {
                self.release(claim);
                claim.assume_gone |= assume_gone;
                released.push((volume.id, claim.serial));
                let attachment = volume.attachments.iter_mut().find(|it| it.node == claim.node);
                if let Some(attachment) = attachment.filter(|_| assume_gone) {
                    attachment.teardown_policy = attachment.teardown_policy.max(TeardownPolicy::AssumeGone);
                }
            }
            if self.catalog.retry_status(volume.id).is_some_and(|retry_status| !retry_status.given_up) {
                volume.lifecycle.try_again();
            }
            self.put_volume(volume);
        }
        let what = if names.is_empty() { "no claim".to_owned() } else { format!("no claim on {}", listing(names)) };
        let note = match (released.is_empty(), left_line) {
            (false, _) => None,
            (true, true) => Some(format!("{consumer} no longer waits in line")),
            (true, false) if elsewhere.is_empty() => Some(format!("{consumer} has {what}")),
            (true, false) => Some(format!("{consumer} has {what} on node {node}; for {elsewhere}, add --node")),
        };
        Ok(Accepted { goals: vec![Goal::Released(released)], notes: note.into_iter().collect() })
    }

    /// Takes the named volumes, or with no names everything, out of what a consumer waits for.
    fn leave_line(&mut self, consumer: &Name, node: &Name, names: &[Name], released: &[Source]) -> bool {
        let is_meant = |queued: &&Arc<Queued>| queued.mount_request.node.as_ref().is_none_or(|wanted| wanted == node);
        let mut left = false;
        for mut queued in
            self.catalog.queued_for(consumer).filter(is_meant).map(|it| (**it).clone()).collect::<Vec<_>>()
        {
            let before = queued.mount_request.mount_specs.len();
            queued.mount_request.mount_specs.retain(|mount_spec| {
                match self.catalog.volume(mount_spec.member.unwrap_or_default()) {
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
            self.write(if keeps_rest {
                Change::Put(Record::Queued(Arc::new(queued)))
            } else {
                Change::Delete(Key::Queued(queued.id))
            });
        }
        left
    }
}

/// One reason, or one for each node.
pub fn explain(obstacles: &[(Name, Obstacle)]) -> String {
    match obstacles {
        [] => "no node has joined yet".to_owned(),
        [(_, first), rest @ ..] if rest.iter().all(|(_, other)| other == first) => first.to_string(),
        _ => format!("no node fits: {}", listing(obstacles.iter().map(|(node, why)| format!("on {node}, {why}")))),
    }
}
