//! This node's plugins, and when each is to be checked.

use std::collections::BTreeMap;
use std::time::Duration;

use super::plugin_health::{HealthChange, PluginHealth};
use super::work_queue::{InFlight, WorkQueue};
use crate::model::{Cause, Event, Failure, Outcome, PluginConfig, PluginName, Random, Task};
use crate::timer::Wheel;

#[derive(Default)]
pub struct Plugins {
    all: BTreeMap<PluginName, PluginHealth>,
    timers: Wheel<PluginName>,
}

impl Plugins {
    /// A plugin whose config has changed starts afresh.
    pub fn configure(&mut self, configs: Vec<PluginConfig>) {
        let mut old = std::mem::take(&mut self.all);
        for config in configs {
            let unchanged = old.remove(&config.name).filter(|plugin| *plugin.config() == config);
            self.all.insert(config.name.clone(), unchanged.unwrap_or_else(|| PluginHealth::new(config)));
        }
    }

    pub fn get(&self, name: &PluginName) -> Option<&PluginHealth> {
        self.all.get(name)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&PluginName, &PluginHealth)> {
        self.all.iter()
    }

    pub fn advance(&mut self, now: Duration) {
        for name in self.timers.expire(now) {
            self.all.entry(name).and_modify(PluginHealth::check_soon);
        }
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.timers.next_deadline()
    }

    /// Begins the plugin's handshake or probe, if one is due.
    pub fn begin_check(&mut self, name: &PluginName, queue: &mut WorkQueue) -> Option<Task> {
        self.all.get_mut(name)?.begin_check(|work| queue.launch(InFlight::Check(name.clone()), work, false))
    }

    /// Gives an event if the plugin's status has changed.
    pub fn finish_check(
        &mut self,
        name: &PluginName,
        task: u64,
        outcome: Outcome,
        now: Duration,
        random: &mut Random,
    ) -> Option<Event> {
        let change = self.all.get_mut(name)?.finish_check(task, outcome, now, random)?;
        self.schedule(name, change)
    }

    /// Draws from a failed call what it says about the plugin. Gives an event if its status has changed.
    pub fn handle_failure(
        &mut self,
        name: &PluginName,
        failure: &Failure,
        now: Duration,
        random: &mut Random,
    ) -> Option<Event> {
        let plugin = self.all.get_mut(name).filter(|plugin| plugin.info().is_some())?;
        if failure.is_unimplemented() {
            plugin.handshake_soon();
        }
        let change = (failure.cause == Cause::Disconnected).then(|| plugin.lose(failure, now, random))?;
        self.schedule(name, change)
    }

    fn schedule(&mut self, name: &PluginName, change: HealthChange) -> Option<Event> {
        self.timers.set(name.clone(), change.next_check);
        change.event
    }
}
