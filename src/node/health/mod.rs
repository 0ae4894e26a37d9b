//! Keeps looking at what is up: each mounted volume, each pool, and each consumer that has a check hook.
//!
//! A look is not a step. It runs beside the workers, which never wait for it, and nothing that it finds is stored.
//! What is wrong goes into the volume's report, and a fault that the kernel shows has the worker verify its binds.

mod looks;
mod readings;
mod schedule;

use std::collections::BTreeMap;
use std::time::Duration;

use looks::{Look, LookLane, Looks, Source};
use readings::{PoolReadings, VolumeReadings};
use schedule::Turn;

use super::assignment::NodeView;
use super::consumers::Consumers;
use super::machine::Machine;
use super::plugin_health::PluginHealth;
use super::plugins::Plugins;
use super::work_queue::{Lane, WorkQueue};
use super::workers::Workers;
use crate::limits;
use crate::model::{
    Call, Feature, Finding, HealthConfig, HostWork, Map, Outcome, PluginCall, PluginName, PluginState, PoolConcern,
    Random, Reply, Task, VolumeHealth, VolumeId, Work,
};
use crate::timer::Wheel;

/// The rest of the node.
pub struct Parts<'a> {
    pub machine: &'a Machine,
    pub plugins: &'a Plugins,
    pub workers: &'a mut Workers,
    pub consumers: &'a mut Consumers,
    pub queue: &'a mut WorkQueue,
    pub random: &'a mut Random,
    pub now: Duration,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Volume(VolumeId),
    Pool(PluginName),
    Checks,
}

#[derive(Default)]
pub struct Health {
    config: HealthConfig,
    timers: Wheel<Timer>,
    turns_given: u32,
    looks: Looks,
    volumes: BTreeMap<VolumeId, Watched<VolumeReadings>>,
    pools: BTreeMap<PluginName, Watched<PoolReadings>>,
    pools_changed: bool,
}

struct Watched<Readings> {
    turn: Turn,
    readings: Box<Readings>,
}

impl Health {
    pub fn configure(&mut self, config: HealthConfig, parts: &mut Parts) {
        let now = parts.now;
        if std::mem::replace(&mut self.config, config) != config {
            let volumes = self.volumes.iter().map(|(id, watched)| (Timer::Volume(*id), watched.turn));
            let pools = self.pools.iter().map(|(name, watched)| (Timer::Pool(name.clone()), watched.turn));
            volumes.chain(pools).for_each(|(timer, turn)| self.timers.set(timer, turn.next(now, config.interval)));
        }
        self.timers.set(Timer::Checks, now + config.interval);
        self.pools.retain(|name, _| parts.plugins.get(name).is_some());
        for (name, _) in parts.plugins.iter() {
            if !self.pools.contains_key(name) {
                let watched = self.watch(Timer::Pool(name.clone()), now);
                self.pools.insert(name.clone(), watched);
            }
        }
    }

    pub fn config(&self) -> HealthConfig {
        self.config
    }

    fn watch<Readings: Default>(&mut self, timer: Timer, now: Duration) -> Watched<Readings> {
        self.turns_given = self.turns_given.wrapping_add(1);
        let turn = Turn::new(self.turns_given, now);
        self.timers.set(timer, turn.next(now, self.config.interval));
        Watched { turn, readings: Box::default() }
    }

    /// A volume is looked at for as long as a consumer has a working bind of it.
    pub fn set_bound(&mut self, volume: VolumeId, is_bound: bool, now: Duration) {
        if is_bound && !self.volumes.contains_key(&volume) {
            let watched = self.watch(Timer::Volume(volume), now);
            self.volumes.insert(volume, watched);
        } else if !is_bound && self.volumes.remove(&volume).is_some() {
            self.timers.cancel(&Timer::Volume(volume));
            self.looks.disown(volume, &[Source::Kernel, Source::Node, Source::Controller]);
        }
    }

    /// An earlier agent mounted it, and it may have died since that one's last look.
    pub fn inherit(&mut self, volume: VolumeId) {
        self.set_bound(volume, true, Duration::ZERO);
        self.timers.set(Timer::Volume(volume), limits::FIRST_LOOK.min(self.config.interval));
    }

    /// A call is about to change the volume, so what the plugin answers to an earlier question may mislead.
    pub fn call_begins(&mut self, volume: VolumeId) {
        self.looks.disown(volume, &[Source::Node, Source::Controller]);
    }

    fn patience(&self) -> Duration {
        self.config.interval.clamp(limits::LOOK_OVERDUE.start, limits::LOOK_OVERDUE.end)
    }

    pub fn next_deadline(&self, now: Duration) -> Option<Duration> {
        self.timers.next_deadline().into_iter().chain(self.looks.next_deadline(now, self.patience())).min()
    }

    pub fn advance(&mut self, parts: &mut Parts) {
        for timer in self.timers.expire(parts.now) {
            let next = match &timer {
                Timer::Volume(volume) => self.queue_volume(*volume, parts),
                Timer::Pool(plugin) => self.queue_pool(plugin, parts.now),
                Timer::Checks => {
                    self.looks.add(LookLane::Hooks, Look::FindChecks);
                    Some(parts.now + self.config.interval)
                }
            };
            next.into_iter().for_each(|next| self.timers.set(timer.clone(), next));
        }
        for look in self.looks.take_overdue(parts.now, self.patience()) {
            match look {
                Look::Volume(volume, source) => self.update_volume(volume, parts, |readings| readings.hangs(source)),
                Look::Capacity(plugin) => self.update_pool(&plugin, PoolReadings::capacity_hangs),
                Look::PoolDisk(plugin) => self.update_pool(&plugin, PoolReadings::disk_hangs),
                // A hook has a time limit of its own.
                Look::FindChecks | Look::Check(_) => {}
            }
        }
    }

    /// Gives the time of its next turn.
    fn queue_volume(&mut self, volume: VolumeId, parts: &Parts) -> Option<Duration> {
        let Watched { turn, readings } = self.volumes.get_mut(&volume)?;
        let plugin = parts.workers.mounts(volume)?.plugin();
        if parts.plugins.get(plugin).is_some_and(|it| it.node_has(Feature::Stats) == Some(false)) {
            readings.let_kernel_measure();
        }
        self.looks.add(LookLane::Kernel(plugin.clone()), Look::Volume(volume, Source::Kernel));
        if !turn.is_new(parts.now, self.config.interval) {
            self.looks.add(LookLane::Plugin(plugin.clone()), Look::Volume(volume, Source::Node));
        }
        Some(turn.next(parts.now, self.config.interval))
    }

    fn queue_pool(&mut self, plugin: &PluginName, now: Duration) -> Option<Duration> {
        let turn = self.pools.get(plugin)?.turn;
        self.looks.add(LookLane::Plugin(plugin.clone()), Look::Capacity(plugin.clone()));
        self.looks.add(LookLane::Kernel(plugin.clone()), Look::PoolDisk(plugin.clone()));
        Some(turn.next(now, self.config.interval))
    }

    /// Begins the looks that have a thread free for them. It comes after the steps, which go first.
    pub fn dispatch(&mut self, parts: &mut Parts, tasks: &mut Vec<Task>) {
        while let Some((lane, look)) = self.looks.pop(parts.now, |lane| most_out(lane, parts)) {
            if parts.machine.halting || is_in_use(&look, parts) {
                continue;
            }
            match work(&look, parts) {
                Some(work) => {
                    let id = parts.queue.task_id();
                    self.looks.begin(id, lane, look, parts.now);
                    tasks.push(Task { id, work });
                }
                // What was known is out of date by now.
                None => self.handle(look, Ok(Reply::Done), parts),
            }
        }
    }

    pub fn finish(&mut self, task: u64, outcome: Outcome, parts: &mut Parts) {
        if let Some(look) = self.looks.finish(task) {
            self.handle(look, outcome, parts);
        }
    }

    fn handle(&mut self, look: Look, outcome: Outcome, parts: &mut Parts) {
        match look {
            Look::Volume(volume, source) => self.handle_volume(volume, source, outcome, parts),
            Look::Capacity(plugin) => {
                let mut volumes = parts.workers.iter().filter_map(|(_, worker)| worker.volume());
                let takes_params = volumes.any(|it| it.spec.plugin == plugin && !it.spec.params.is_empty());
                self.update_pool(&plugin, |readings| readings.handle_capacity(outcome, takes_params));
            }
            Look::PoolDisk(plugin) => self.update_pool(&plugin, |readings| readings.handle_disk(outcome)),
            Look::FindChecks => {
                let Ok(Reply::Checks(found)) = outcome else { return };
                for consumer in parts.consumers.to_be_checked(&found) {
                    self.looks.add(LookLane::Hooks, Look::Check(consumer));
                }
            }
            Look::Check(consumer) => parts.workers.mark_stale(parts.consumers.finish_check(&consumer, outcome)),
        }
    }

    fn handle_volume(&mut self, volume: VolumeId, source: Source, outcome: Outcome, parts: &mut Parts) {
        if let Ok(Reply::Found(finding)) = &outcome
            && let Finding::Volumes { entries, .. } = &**finding
            && let Some(nodes) = entries.first().and_then(|entry| entry.nodes.as_ref())
        {
            parts
                .workers
                .change(volume)
                .into_iter()
                .for_each(|it| it.handle_published_nodes(nodes, parts.machine, parts.random));
        }
        self.update_volume(volume, parts, |readings| readings.handle(source, outcome));
        let Some((watched, mounts)) = self.volumes.get(&volume).zip(parts.workers.mounts(volume)) else { return };
        match source {
            Source::Kernel if watched.readings.kernel_finds_fault() => {
                parts.workers.change(volume).into_iter().for_each(|worker| worker.verify_soon());
            }
            // CSI wants one call at a time for each volume.
            Source::Node => {
                self.looks.add(LookLane::Plugin(mounts.plugin().clone()), Look::Volume(volume, Source::Controller))
            }
            Source::Kernel | Source::Controller => {}
        }
    }

    fn update_volume(&mut self, volume: VolumeId, parts: &mut Parts, update: impl FnOnce(&mut VolumeReadings)) {
        let Some(Watched { readings, .. }) = self.volumes.get_mut(&volume) else { return };
        update(readings);
        let concerns = readings.concerns(self.config.full_percent);
        if parts.workers.get(volume).is_some_and(|worker| worker.concerns() != concerns) {
            parts.workers.change_or_add(volume).set_concerns(concerns);
        }
    }

    fn update_pool(&mut self, plugin: &PluginName, update: impl FnOnce(&mut PoolReadings)) {
        let Some(Watched { readings, .. }) = self.pools.get_mut(plugin) else { return };
        let before = readings.concern(self.config.full_percent);
        update(readings);
        self.pools_changed |= before != readings.concern(self.config.full_percent);
    }

    pub fn volume(&self, volume: VolumeId) -> VolumeHealth {
        self.volumes.get(&volume).map(|watched| watched.readings.health()).unwrap_or_default()
    }

    pub fn available_bytes(&self, plugin: &PluginName) -> Option<u64> {
        self.pools.get(plugin)?.readings.available()
    }

    pub fn pool_concern(&self, plugin: &PluginName) -> Option<PoolConcern> {
        self.pools.get(plugin)?.readings.concern(self.config.full_percent)
    }

    pub fn take_pools_changed(&mut self) -> bool {
        std::mem::take(&mut self.pools_changed)
    }
}

/// No look is begun at a plugin that has as many calls as it takes.
fn most_out(lane: &LookLane, parts: &Parts) -> usize {
    let LookLane::Plugin(name) = lane else { return limits::LOOKS_OUT };
    let Some(plugin) = parts.plugins.get(name) else { return limits::LOOKS_OUT };
    let room = plugin.config().max_calls.saturating_sub(parts.queue.in_flight(&Lane::Plugin(name.clone())));
    room.min(limits::LOOKS_OUT)
}

/// Whether the plugin is working on the volume, and must not be asked about it.
fn is_in_use(look: &Look, parts: &Parts) -> bool {
    let Look::Volume(volume, Source::Node | Source::Controller) = look else { return false };
    parts.queue.is_locked(*volume) || parts.workers.get(*volume).is_some_and(|worker| worker.is_calling())
}

/// `None` if there is nobody to ask, or nothing to ask about.
fn work(look: &Look, parts: &mut Parts) -> Option<Work> {
    let ready = |name| parts.plugins.get(name).filter(|plugin| plugin.info().is_some());
    match look {
        Look::Volume(volume, source) => volume_work(*volume, *source, parts),
        Look::Capacity(name) => {
            let info = ready(name).filter(|plugin| plugin.controls(Feature::GetCapacity))?.info()?;
            let node = info.node.as_ref().filter(|_| info.plugin.has(Feature::Topology));
            let call = Call::GetCapacity {
                params: Map::new(),
                topology: node.map(|it| it.topology.clone()).unwrap_or_default(),
            };
            Some(Work::Call(Box::new(PluginCall::about(name, None, call))))
        }
        Look::PoolDisk(name) => {
            // A disk that has died makes its plugin unhealthy, and the look says why.
            let unhealthy = || parts.plugins.get(name).filter(|it| it.status().state == PluginState::Unhealthy);
            Some(Work::Host(HostWork::Measure { dir: ready(name).or_else(unhealthy)?.config().local_dir.clone()? }))
        }
        Look::FindChecks => (!parts.consumers.is_empty()).then_some(Work::Host(HostWork::FindChecks)),
        Look::Check(consumer) => parts.consumers.begin_check(consumer).map(Work::Hook),
    }
}

fn volume_work(volume: VolumeId, source: Source, parts: &Parts) -> Option<Work> {
    let worker = parts.workers.get(volume)?;
    let plugin = parts.plugins.get(worker.plugin()?);
    let tasks = worker.tasks(NodeView { machine: parts.machine, plugin, consumers: parts.consumers })?;
    let has_stats =
        |it: &PluginHealth| [Feature::Stats, Feature::Condition].iter().any(|can| it.node_has(*can) == Some(true));
    // The built-in plugin's controller knows nothing that its node does not.
    let has_opinion = |it: &PluginHealth| it.controls(Feature::GetVolume) && it.config().local_dir.is_none();
    let call = match source {
        Source::Kernel => return tasks.kernel_look().map(Work::Host),
        Source::Node if plugin.is_some_and(has_stats) => tasks.stats_call(),
        Source::Controller if plugin.is_some_and(has_opinion) => tasks.get_volume_call(),
        Source::Node | Source::Controller => None,
    };
    Some(Work::Call(Box::new(call?)))
}
