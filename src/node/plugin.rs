//! A plugin's health: waiting until a whole handshake has succeeded, then probed, and shaken again after any doubt.

use std::sync::Arc;

use log::Level;

use super::dispatch::Lane;
use super::{Node, Timer};
use crate::limits;
use crate::model::{
    Cause, Facts, Failure, Feature, Happening, Id, Name, Outcome, PluginConfig, PluginState, PluginStatus, Reply, Work,
};
use crate::timer::backoff;

pub struct Plugin {
    pub config: PluginConfig,
    pub status: PluginStatus,
    pub lane: Lane<Id>,
    /// The handshake or probe in flight.
    pub check: Option<u64>,
    due: bool,
    /// It answered UNIMPLEMENTED, so what it advertises may have changed.
    doubted: bool,
    failures: u32,
}

impl Plugin {
    fn new(config: PluginConfig, lane: Lane<Id>) -> Self {
        let status = PluginStatus {
            state: PluginState::Waiting,
            reason: "not asked yet".into(),
            facts: None,
            node_local: config.node_local,
            timeout: config.timeout,
        };
        Self { config, status, lane, check: None, due: true, doubted: false, failures: 0 }
    }

    pub fn facts(&self) -> Option<&Facts> {
        self.status.facts.as_deref()
    }

    /// `None` while that is not known.
    pub fn node_has(&self, feature: Feature) -> Option<bool> {
        Some(self.facts()?.node.as_ref()?.features.has(feature))
    }

    pub fn controls(&self, feature: Feature) -> bool {
        self.facts().and_then(|facts| facts.controller).is_some_and(|features| features.has(feature))
    }

    pub fn check_soon(&mut self) {
        self.due = true;
    }

    pub fn doubt(&mut self) {
        (self.doubted, self.due) = (true, true);
    }

    pub fn take_check(&mut self) -> Option<Work> {
        if self.check.is_some() || !std::mem::take(&mut self.due) {
            return None;
        }
        let name = self.config.name.clone();
        Some(if std::mem::take(&mut self.doubted) || self.facts().is_none() {
            Work::Handshake(name)
        } else {
            Work::Probe(name)
        })
    }
}

impl Node {
    pub fn configure(&mut self, configs: Vec<PluginConfig>) {
        let mut old = std::mem::take(&mut self.plugins);
        for config in configs {
            let name = config.name.clone();
            let plugin = match old.remove(&name) {
                Some(plugin) if plugin.config == config => plugin,
                changed => Plugin::new(config, changed.map(|plugin| plugin.lane).unwrap_or_default()),
            };
            self.plugins.insert(name, plugin);
        }
        for site in self.sites.values_mut().filter(|site| site.plugin().is_some_and(|name| old.contains_key(name))) {
            site.queued = None;
        }
        self.review_everything();
    }

    pub(super) fn hear_of_check(&mut self, name: &Name, task: u64, outcome: Outcome) {
        let Some(plugin) = self.plugins.get_mut(name).filter(|plugin| plugin.check == Some(task)) else { return };
        plugin.check = None;
        match outcome {
            Ok(reply) => {
                plugin.failures = 0;
                self.timers.set(Timer::Plugin(name.clone()), self.now.saturating_add(plugin.config.probe_interval));
                if let Reply::Facts(facts) = reply {
                    self.learn(name, facts);
                }
            }
            Err(failure) => self.lose_plugin(name, &failure),
        }
    }

    fn learn(&mut self, name: &Name, facts: Arc<Facts>) {
        let Some(plugin) = self.plugins.get_mut(name).filter(|plugin| plugin.facts() != Some(&facts)) else { return };
        let message = format!("ready ({} {})", facts.name, facts.version);
        self.happenings.push(Happening { level: Level::Info, kind: "plugin", name: name.to_string(), message });
        (plugin.status.state, plugin.status.reason, plugin.status.facts) =
            (PluginState::Ready, String::new(), Some(facts));
        self.presence_changed = true;
        for id in self.sites.values().filter(|site| site.plugin() == Some(name)).map(|site| site.id).collect::<Vec<_>>()
        {
            self.wake(id);
        }
    }

    pub(super) fn lose_plugin(&mut self, name: &Name, failure: &Failure) {
        let Some(plugin) = self.plugins.get_mut(name) else { return };
        let (state, reason) = match failure.cause {
            Cause::Disconnected | Cause::Declined => (PluginState::Waiting, failure.message.clone()),
            _ => (PluginState::Unhealthy, failure.to_string()),
        };
        plugin.failures = plugin.failures.saturating_add(1);
        // A reason that differs with every try is shown here, but is not worth a log line or a write to etcd.
        if state != plugin.status.state || (plugin.failures <= 2 && reason != plugin.status.reason) {
            let message = format!("{state}: {reason}");
            self.happenings.push(Happening { level: Level::Warn, kind: "plugin", name: name.to_string(), message });
            self.presence_changed = true;
        }
        (plugin.status.state, plugin.status.reason, plugin.status.facts) = (state, reason, None);
        // Asking for a socket that is not there costs nothing; a probe of a sick plugin may cost it dearly.
        let cap = match state {
            PluginState::Unhealthy => plugin.config.probe_interval.min(5 * limits::HANDSHAKE_PAUSE_CAP),
            _ => limits::HANDSHAKE_PAUSE_CAP,
        };
        let pause = backoff(plugin.failures, cap, self.random.number());
        self.timers.set(Timer::Plugin(name.clone()), self.now.saturating_add(pause));
    }
}
