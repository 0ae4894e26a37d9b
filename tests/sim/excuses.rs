//! When a rule does not apply to a volume, because an operator has overruled it or the array has lost the volume.
//!
//! An excuse covers one volume of the array, and says what ends it. Those that cover one bind are in `claims.rs`.

use crate::array::{number, volume_of};
use crate::ledger::{lun_of, position};
use crate::model::{
    Attachment, ConsumerName, Intent, Phase, Record, Request, TeardownPolicy, View, Volume, VolumeName,
};
use crate::world::World;

impl World {
    fn name_of(&self, lun: usize) -> &VolumeName {
        &self.plan.volumes[self.array.luns[lun].owner].0
    }

    /// Whether nothing is demanded of the calls on this volume.
    pub fn is_moot(&self, lun: usize) -> bool {
        self.array.luns[lun].destroyed || self.is_abandoned(lun)
    }

    /// Whether `deregister --force` has given it up. That lasts until nothing is left of it on any node.
    pub fn is_abandoned(&self, lun: usize) -> bool {
        let ours = self.name_of(lun);
        let abandons = |request: &Request| matches!(request, Request::Deregister { name, force: true } if name == ours);
        self.watchful && self.requests_since(self.array.luns[lun].clean_since).any(abandons)
    }

    /// Whether the record of one of the plan's volumes may have been forgotten after `time`, and with it all that the
    /// agent knew.
    pub fn was_deregistered(&self, owner: usize, time: u64) -> bool {
        let ours = &self.plan.volumes[owner].0;
        self.requests_since(time).any(|request| matches!(request, Request::Deregister { name, .. } if name == ours))
    }

    /// Ends the excuse of each abandoned volume that has nothing left but empty directories, which are written off.
    pub fn end_excuses(&mut self) {
        let informed = (0..self.plan.nodes).map(|node| self.informed(node)).min().unwrap_or_default();
        for lun in 0..self.array.luns.len() {
            if self.is_abandoned(lun) && !self.has_traces(lun) {
                self.array.luns[lun].clean_since = self.array.luns[lun].clean_since.max(informed);
                self.machines.iter_mut().for_each(|machine| machine.directories.retain(|_, of| *of != Some(lun)));
            }
        }
    }

    fn has_traces(&self, lun: usize) -> bool {
        let is_in_flight =
            self.flights.iter().any(|flight| volume_of(&flight.call).and_then(|id| number(id.as_str())) == Some(lun));
        let is_recorded = self.stored().any(|record| match record {
            Record::Mount(mount_record) => position(mount_record.external_id.as_ref()) == Some(lun),
            Record::Volume(volume) => volume.lifecycle.phase == Phase::Deleting && lun_of(volume) == Some(lun),
            _ => false,
        });
        let is_queued = self.machines.iter().flat_map(|machine| &machine.threads).any(|threads| threads.has_queue());
        let is_up = !self.mounts.of(lun).is_empty() || !self.array.luns[lun].attached.is_empty();
        is_up || is_in_flight || is_recorded || is_queued
    }

    /// Whether `unmount --assume-gone` vouches for a NOT_FOUND about this volume. It does until the claims that it
    /// released are gone, from the records and from what `node` knows of them.
    pub fn is_assumed_gone(&self, lun: usize, node: usize) -> bool {
        let ours = self.name_of(lun);
        let vouches = |consumer: Option<&ConsumerName>, since: u64| {
            self.requests_since(since).any(|request| {
                matches!(request, Request::Unmount { consumer: named, volumes, assume_gone: true, .. }
                    if consumer.is_none_or(|it| it == named) && (volumes.is_empty() || volumes.contains(ours)))
            })
        };
        let has_such_claim = |volume: &Volume| {
            let mut released = volume.claims.iter().filter(|claim| claim.intent == Intent::Release);
            released.any(|claim| vouches(Some(&claim.consumer), self.ledger.released(claim.serial)))
        };
        // A fence drops the claim at once, and leaves the detach of the same teardown to be done.
        let has_such_detach = |volume: &Volume| {
            let is_left = |it: &&Attachment| volume.claims_on(&it.node).next().is_none();
            let mut left = volume.attachments.iter().filter(is_left);
            left.any(|it| it.teardown_policy == TeardownPolicy::AssumeGone) && vouches(None, 0)
        };
        let is_covered = |volume: &Volume| has_such_claim(volume) || has_such_detach(volume);
        let is_stored = self.stored_volumes().iter().any(|volume| volume.name == *ours && is_covered(volume));
        let is_known = self.machines[node].agent.is_some()
            && self.view(node).volume(ours).is_some_and(|volume| has_such_claim(volume));
        is_stored || is_known || vouches(None, self.informed(node))
    }
}
