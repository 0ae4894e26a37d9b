//! Keeps claims in step with availability, their nodes and their consumers. This is the enforcer of a drain.

use std::sync::Arc;

use super::Manager;
use crate::model::{
    Availability, Change, Claim, ClaimProgress, Id, Intent, MountRequest, MountSpec, Phase, Queued, Record, Standing,
    TeardownPolicy, Unknown, Volume,
};

impl Manager {
    pub(super) fn reconcile_claims(&mut self, volume: &mut Volume) {
        for index in 0..volume.claims.len() {
            let mut claim = volume.claims[index].clone();
            self.reconcile_claim(volume, &mut claim);
            volume.claims[index] = claim;
        }
        let over: Vec<Id> = volume.claims.iter().filter(|it| self.is_over(volume, it)).map(|it| it.serial).collect();
        volume.claims.retain(|claim| !over.contains(&claim.serial));
        end_assume_gone(volume);
    }

    fn reconcile_claim(&mut self, volume: &Volume, claim: &mut Claim) {
        let node = self.catalog.node(&claim.node).map(Arc::clone);
        let node_is_closed = node.as_ref().is_some_and(|node| node.standing != Standing::Active);
        let must_leave = node_is_closed || volume.availability == Availability::Drain;
        claim.forced |= node.as_ref().is_some_and(|node| node.is_fenced() || (node_is_closed && node.forced));
        if claim.intent == Intent::Release {
            return;
        }
        if must_leave && (claim.owner.is_from_manifest() || (claim.movable && node_is_closed)) {
            self.displace(volume, claim);
        }
        if volume.lifecycle.phase == Phase::Deleting {
            let mut earlier = self.notices.iter().rev().filter(|notice| notice.subject == volume.id);
            let reason = earlier.next().map(|notice| notice.reason.as_str()).or(self.catalog.notice(volume.id));
            let reason = reason.map_or_else(|| format!("volume {} is gone", volume.name), str::to_owned);
            return self.undo_batch(volume.id, claim, reason);
        }
        let progress = self.catalog.claim_progress(volume, claim).cloned();
        match (claim.intent, progress) {
            (_, Some(ClaimProgress::LetGo)) => self.release(claim),
            _ if must_leave && claim.forced => self.release(claim),
            (Intent::Hold, _) if must_leave => self.intend(claim, Intent::Evict),
            (Intent::Evict, _) if !must_leave => self.intend(claim, Intent::Hold),
            (Intent::Hold, Some(ClaimProgress::Mounted)) => claim.proven = true,
            (Intent::Hold, _) if !claim.proven && !claim.owner.is_from_manifest() => {
                if let Some(retry_status) = self.catalog.claim_failure(volume, claim) {
                    let reason = format!("volume {} was not mounted: {}", volume.name, retry_status.failure);
                    self.undo_batch(volume.id, claim, reason);
                }
            }
            _ => {}
        }
    }

    /// The last claim on a node stays until the volume is down there, so that a stuck teardown has an owner.
    fn is_over(&self, volume: &Volume, claim: &Claim) -> bool {
        let is_released = |claim: &Claim| {
            claim.intent == Intent::Release
                && self.catalog.claim_progress(volume, claim) == Some(&ClaimProgress::Released)
        };
        self.catalog.is_fenced(&claim.node)
            || (is_released(claim)
                && (volume.attachment(&claim.node).is_none() || !volume.claims_on(&claim.node).all(is_released)))
    }

    pub(super) fn release(&mut self, claim: &mut Claim) {
        self.intend(claim, Intent::Release);
    }

    fn intend(&mut self, claim: &mut Claim, intent: Intent) {
        if claim.intent != intent {
            claim.intent = intent;
            claim.serial = self.random.id();
        }
    }

    /// Releases a claim that could not be had, and with it the others of its request.
    fn undo_batch(&mut self, volume: Id, claim: &mut Claim, reason: String) {
        self.notify(claim.batch, reason);
        self.release(claim);
        if claim.owner.is_from_manifest() {
            return;
        }
        let claims = self.catalog.claims_of(&claim.consumer);
        let falls = |it: &Claim| it.batch == claim.batch && !it.stands_alone && !it.owner.is_from_manifest();
        let others = claims.into_iter().filter(|(other, it)| other.id != volume && falls(it));
        for mut other in others.map(|(other, _)| (**other).clone()).collect::<Vec<_>>() {
            other.claims.iter_mut().filter(|it| falls(it)).for_each(|it| self.release(it));
            self.put_volume(other);
        }
    }

    /// Puts a consumer that loses a claim through no pending change of its own in line to get it back, here or elsewhere.
    pub(super) fn displace(&mut self, volume: &Volume, claim: &Claim) {
        let node = (!claim.movable).then(|| claim.node.clone());
        let covers = |queued: &Arc<Queued>| {
            queued.mount_request.node == node
                && queued
                    .mount_request
                    .mount_specs
                    .iter()
                    .any(|mount_spec| mount_spec.source == claim.mount_spec.source)
        };
        if self.catalog.queued_for(&claim.consumer).any(covers) {
            return;
        }
        // A group may give another member in place of a drained one. A consumer that only moves keeps its data.
        let keeps = |of: &Volume| of.lifecycle.phase == Phase::Ready && of.availability != Availability::Drain;
        let fellows = self.catalog.claims_of(&claim.consumer).into_iter().filter(|(of, other)| {
            (&other.node, other.movable, &other.owner) == (&claim.node, claim.movable, &claim.owner)
                && (other.intent != Intent::Release || of.id == volume.id)
        });
        let proven = fellows.clone().any(|(_, other)| other.proven);
        let mount_specs = fellows
            .map(|(of, other)| MountSpec { member: keeps(of).then_some(of.id), ..other.mount_spec.clone() })
            .collect();
        let (consumer, owner) = (claim.consumer.clone(), claim.owner.clone());
        self.enqueue(
            MountRequest { consumer, node, mount_specs, owner, unknown: Unknown::new() },
            proven || claim.proven,
        );
    }

    pub(super) fn enqueue(&mut self, mount_request: MountRequest, proven: bool) -> Id {
        let (id, position) = (self.random.id(), self.catalog.index.last_in_line().saturating_add(1));
        self.write(Change::Put(Record::Queued(Arc::new(Queued {
            id,
            position,
            mount_request,
            proven,
            unknown: Unknown::new(),
        }))));
        id
    }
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
