//! What the looks find, and the rules for them and for repairs.

use std::path::Path;
use std::time::Duration;

use crate::array::number;
use crate::engine::Input;
use crate::ledger::lun_of;
use crate::limits::{REPAIR_WINDOW, REPAIRS};
use crate::model::{
    Cause, ClaimState, Code, Condition, ConsumerName, Event, ExternalId, Failure, Feature, Finding, HealthConfig, Hook,
    Op, Outcome, Reply, Usage, View,
};
use crate::mounts::{Mount, text};
use crate::plan::{Fault, Mishap, RARE_PROBING};
use crate::run::LULL;
use crate::stage::SECOND;
use crate::world::World;

/// What is wrong with a volume, although every call on it succeeds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ailment {
    Full,
    /// Only its plugin knows.
    Abnormal,
}

/// A repair that an agent has announced.
pub struct Repair {
    consumer: ConsumerName,
    start: u32,
    time: Duration,
    /// Binds that have read as mounted since then are not its business.
    informed: u64,
}

fn abnormal(message: &str) -> Option<Condition> {
    Some(Condition { abnormal: true, message: message.into() })
}

impl World {
    pub fn health_config(&self) -> HealthConfig {
        HealthConfig { interval: self.plan.health_interval, ..HealthConfig::default() }
    }

    pub fn look_every(&mut self, interval: Duration) {
        self.plan.health_interval = interval;
        for node in 0..self.plan.nodes {
            self.deliver(self.caller(node), Input::HealthConfigured(self.health_config()));
        }
    }

    fn usage(&self, lun: usize) -> Option<Usage> {
        let lun = &self.array.luns[lun];
        let used = if lun.ailment == Some(Ailment::Full) { lun.node_size } else { 0 };
        Some(Usage { total: lun.node_size, used, available: lun.node_size - used })
    }

    pub fn ask_kernel(&self, node: usize, target: &Path) -> Outcome {
        let (bytes, condition) = match self.mounts.at(node, text(target)) {
            Some((_, mount)) if mount.dead => (None, abnormal("the filesystem has shut down")),
            found => (found.and_then(|(lun, _)| self.usage(lun)), None),
        };
        Ok(Reply::Found(Box::new(Finding::Usage { bytes, inodes: None, condition })))
    }

    /// As many plugins do, it does not notice a dead filesystem.
    pub fn stats(&self, id: &ExternalId) -> Finding {
        let lun = number(id.as_str()).filter(|lun| *lun < self.array.luns.len());
        let is_abnormal = lun.is_some_and(|lun| self.array.luns[lun].ailment == Some(Ailment::Abnormal));
        let condition = if is_abnormal { abnormal("a path is down") } else { None };
        Finding::Usage { bytes: lun.and_then(|lun| self.usage(lun)), inodes: None, condition }
    }

    pub fn find_checks(&self) -> Outcome {
        Ok(Reply::Checks(self.plan.consumers.iter().filter(|it| it.has_hook).map(|it| it.name.clone()).collect()))
    }

    pub fn end_check_hook(&mut self, node: usize, hook: &Hook) -> Outcome {
        if self.machines[node].hooks.is_sick(&hook.consumer) || self.strikes(Fault::HookFails) {
            return Err(Failure::new(Op::CheckHook, Code::Unknown, Cause::Local, "exit status 1"));
        }
        Ok(Reply::Done)
    }

    /// The array comes back from a power cut that it has shared with the node, and has lost its table of attachments.
    pub fn forget_attachments(&mut self, node: usize) {
        for lun in self.array.luns.iter_mut().filter(|lun| lun.attachment(node).is_some()) {
            lun.attached.retain(|attached| attached.node != node);
            lun.lost_attachments.push(node);
        }
    }

    /// Only a consumer that has asked is repaired, and no more often than the bound allows.
    pub fn note_event(&mut self, node: usize, event: &Event) {
        if !event.message.contains("taking it down and up again") {
            return;
        }
        let consumer = self.plan.consumers.iter().find(|it| it.name.as_str() == event.name && it.asks_for_repair);
        let Some(consumer) = consumer else { violated!("a consumer is repaired unasked: {}", event.name) };
        let (consumer, start) = (consumer.name.clone(), self.machines[node].starts);
        let is_recent =
            |it: &&Repair| (&it.consumer, it.start) == (&consumer, start) && self.now < it.time + REPAIR_WINDOW;
        require!(self.machines[node].repairs.iter().filter(is_recent).count() < REPAIRS, "a repair beyond its bound");
        // A new leader that lags sets `informed` back, and the repair is still about the binds that are there.
        let binds = (0..self.array.luns.len()).flat_map(|lun| self.mounts.on(lun, node));
        let informed = binds.filter(|it| it.is_for(&consumer)).map(|it| it.since).fold(self.informed(node), u64::max);
        let repair = Repair { consumer, start, time: self.now, informed };
        self.machines[node].repairs.push(repair);
    }

    pub fn is_under_repair(&self, bind: &Mount) -> bool {
        self.machines[bind.node].repairs.iter().any(|it| bind.is_for(&it.consumer) && bind.since <= it.informed)
    }

    /// A mounted volume that dies, fills up or is found abnormal is listed within one interval, and looks write nothing.
    pub fn check_that_looks_find_faults(&mut self) {
        let node = self.any_node();
        let view = self.view(node);
        let is_mounted_here = |volume: &&std::sync::Arc<_>| {
            view.claims(volume).iter().any(|claim| claim.node == *view.node() && claim.state == ClaimState::Mounted)
        };
        let found = view.volumes("").filter(is_mounted_here).find_map(|it| Some((it.name.clone(), lun_of(it)?)));
        drop(view);
        let Some((name, lun)) = found.filter(|(_, lun)| !self.is_moot(*lun)) else { return };
        let subject = format!("volume {name}");
        let is_listed = |world: &Self| world.view(node).problems().iter().any(|problem| problem.subject == subject);
        if is_listed(self) {
            return;
        }
        note!(self, node, "=== the looks must find what befalls {name}");
        let interval = HealthConfig::default().interval;
        self.look_every(interval);
        // The first looks clear what the faults have left, which is news to other nodes.
        self.run_for(interval * 2);
        let before = self.writes();
        self.run_for(interval * 3);
        require!(self.writes() == before, "looks write to disk or etcd");

        let has_stats = self.plan.products[self.array.luns[lun].product].node.contains(&Feature::Stats);
        let ailment = self.dice.pick(&[None, Some(Ailment::Full), Some(Ailment::Abnormal).filter(|_| has_stats)]);
        self.array.luns[lun].ailment = ailment;
        let repairs = self.machines[node].repairs.len();
        if ailment.is_none() {
            self.shut_down_filesystem(node, lun);
        }
        let is_noticed = |world: &Self| is_listed(world) || world.machines[node].repairs.len() > repairs;
        require!(self.run_until(interval + SECOND, is_noticed), "{ailment:?} is not listed within an interval: {name}");
        self.array.luns[lun].ailment = None;
        self.run_for(interval + SECOND);
        require!(ailment.is_none() || !is_listed(self), "{ailment:?} is listed after it has passed: {name}");
        self.look_every(RARE_PROBING);
        if ailment.is_none() {
            self.befall(node, Mishap::Reboot);
        }
        self.run_for(LULL);
    }

    /// The mount table does not change, so the watcher notices nothing.
    pub fn shut_down_filesystem(&mut self, node: usize, lun: usize) {
        self.mounts.on_mut(lun, node).for_each(|mount| mount.dead = true);
        self.lose_unnoticed(node, lun);
    }
}
