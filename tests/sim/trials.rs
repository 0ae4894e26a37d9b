//! Faults that last, tried on whatever a seed has built up once it has come to rest.

use crate::disk::DISK_FAULT;
use crate::ledger::lun_of;
use crate::model::{Answer, Ask, ClaimState, ClaimStatus, Code, Feature, Op, Request, SizeRange, View};
use crate::plugin::Fate;
use crate::run::LULL;
use crate::stage::SECOND;
use crate::user::PATIENT;
use crate::world::World;

impl World {
    pub fn check_that_retries_write_nothing(&mut self) {
        note!(self, 0, "=== every call fails");
        self.outage = true;
        let names = self.stored_volumes().into_iter().map(|volume| volume.name.clone());
        self.command_all(names.map(|name| Request::Remount { name }).collect());
        self.run_for(LULL * 2);
        let before = self.writes();
        note!(self, 0, "=== nothing may be written");
        self.run_for(LULL * 2);
        require!(self.writes() == before, "retries write to disk or etcd");
        self.outage = false;
        self.run_for(LULL);
    }

    fn mounted_claims(&self) -> Vec<ClaimStatus> {
        let view = self.view(0);
        let claims = view.volumes("").flat_map(|volume| view.claims(volume));
        claims.filter(|claim| claim.state == ClaimState::Mounted).collect()
    }

    /// A node expansion that always fails is listed as a problem, and keeps no volume from being mounted again.
    pub fn check_that_access_comes_before_expansion(&mut self) {
        let before = self.mounted_claims();
        let code = self.dice.pick(&[Code::Internal, Code::Unavailable, Code::NotFound, Code::OutOfRange]);
        note!(self, 0, "=== every node expansion fails with {code}");
        self.script = vec![(Op::NodeExpand, Fate::Fails(code), u64::MAX)];
        let names = || before.iter().map(|claim| claim.volume.clone());
        let size = SizeRange { min: 1000, max: 0 };
        self.command_all(names().map(|name| Request::Expand { name, size }).collect());
        self.command_all(names().map(|name| Request::Remount { name }).collect());
        let (after, problems) = (self.mounted_claims(), self.view(0).problems());
        let lost = before.iter().find(|claim| !after.contains(claim));
        require!(lost.is_none(), "a failing node expansion keeps a volume from mounting: {lost:?}");
        for volume in self.stored_volumes().iter().filter(|volume| names().any(|name| name == volume.name)) {
            let Some(lun) = lun_of(volume).map(|lun| &self.array.luns[lun]) else { continue };
            let is_owed =
                self.plan.products[lun.product].node.contains(&Feature::Expand) && volume.spec.size.min > lun.node_size;
            let is_listed = problems.iter().any(|problem| problem.subject == format!("volume {}", volume.name));
            require!(is_listed || !is_owed, "a failing node expansion is not listed as a problem: {}", volume.name);
        }
        self.script.clear();
    }

    /// A shutdown takes the volumes down without its state disk, or says that the disk is why it cannot.
    pub fn check_shutdown_with_dead_disk(&mut self) {
        let node = self.any_node();
        note!(self, node, "=== the state disk dies, and the machine is shut down");
        self.machines[node].disk.full = true;
        let client = self.ask(node, Ask::Shutdown, PATIENT);
        self.run_until(PATIENT.timeout + SECOND, |world| !world.ledger.commands[client].is_open());
        let answer = &self.ledger.commands[client].answer;
        let is_explained = match answer {
            Some(Answer::Done(_)) => true,
            // A volume that the array has lost cannot be taken down with a sound disk either.
            Some(Answer::Pending { retry_status: Some(retry_status), .. })
                if retry_status.failure.code == Code::NotFound =>
            {
                self.array.luns.iter().any(|lun| lun.destroyed)
            }
            Some(Answer::Pending { step: reason, .. } | Answer::Refused(reason)) => reason.contains(DISK_FAULT),
            _ => false,
        };
        require!(is_explained, "a shutdown with a dead state disk only times out: {answer:?}");
        self.machines[node].disk.full = false;
        self.cut_power(node, SECOND);
        self.run_for(LULL);
    }
}
