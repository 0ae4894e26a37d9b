//! The volumes that keep the watchdog armed, and the consumers that must be shown to have stopped before it is not.

use std::collections::BTreeSet;

use super::consumers::Consumers;
use super::workers::Workers;
use crate::model::{ConsumerName, VolumeId};

#[derive(Default)]
pub struct Guarded {
    /// They are up, or about to be.
    volumes: BTreeSet<VolumeId>,
    /// They were at work when the lease ran out. A `umount` that succeeds does not show that they no longer are.
    unproven: BTreeSet<(VolumeId, ConsumerName)>,
}

impl Guarded {
    pub fn set(&mut self, volume: VolumeId, is_guarded: bool) {
        if is_guarded {
            self.volumes.insert(volume)
        } else {
            self.volumes.remove(&volume)
        };
    }

    pub fn contains(&self, volume: VolumeId) -> bool {
        self.volumes.contains(&volume)
    }

    pub fn is_empty(&self) -> bool {
        self.volumes.is_empty() && self.unproven.is_empty()
    }

    /// The lease has run out.
    pub fn demand_proof(&mut self, workers: &Workers, consumers: &Consumers) {
        for volume in &self.volumes {
            let may_be_running = |name| consumers.get(name).is_some_and(|consumer| !consumer.has_let_go(false));
            let claims = workers.get(*volume).into_iter().flat_map(|worker| worker.claims());
            let at_work = claims.filter(|claim| claim.state().is_with_consumer() || may_be_running(claim.consumer()));
            self.unproven.extend(at_work.map(|claim| (*volume, claim.consumer().clone())));
        }
    }

    pub fn collect_proof(&mut self, workers: &Workers, consumers: &Consumers) {
        self.unproven.retain(|(volume, consumer)| {
            let claim = workers.mounts(*volume).and_then(|mounts| mounts.claim(consumer));
            !claim.is_some_and(|claim| claim.has_stopped(consumers.get(consumer)))
        });
    }

    /// There is a lease again, and so nobody takes over by time.
    pub fn waive_proof(&mut self) {
        self.unproven.clear();
    }
}
