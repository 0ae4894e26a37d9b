//! A plugin's health. It waits until a whole handshake has succeeded, is then probed, and gets a new handshake after
//! any doubt.

use std::sync::Arc;
use std::time::Duration;

use log::Level;

use crate::limits;
use crate::model::{
    Cause, Event, Failure, Feature, Outcome, PluginConfig, PluginInfo, PluginState, PluginStatus, Random, Reply, Task,
    Work,
};
use crate::timer::backoff;

pub struct PluginHealth {
    config: PluginConfig,
    status: PluginStatus,
    /// The task of the handshake or probe in flight.
    check: Option<u64>,
    is_check_due: bool,
    /// It answered UNIMPLEMENTED, so what it advertises may have changed.
    needs_handshake: bool,
    failures: u32,
}

/// What has come of a check or a lost connection.
pub struct HealthChange {
    pub next_check: Duration,
    /// Only if others must hear of it.
    pub event: Option<Event>,
}

impl PluginHealth {
    pub fn new(config: PluginConfig) -> Self {
        let status = PluginStatus {
            state: PluginState::Waiting,
            reason: "not asked yet".into(),
            plugin_info: None,
            node_local: config.node_local,
            extra_create_metadata: config.extra_create_metadata,
            timeout: config.timeout,
        };
        Self { config, status, check: None, is_check_due: true, needs_handshake: false, failures: 0 }
    }

    pub fn config(&self) -> &PluginConfig {
        &self.config
    }

    pub fn status(&self) -> &PluginStatus {
        &self.status
    }

    /// `Some` exactly while it is ready.
    pub fn info(&self) -> Option<&PluginInfo> {
        self.status.plugin_info.as_deref()
    }

    /// `None` while that is not known.
    pub fn node_has(&self, feature: Feature) -> Option<bool> {
        Some(self.info()?.node.as_ref()?.features.has(feature))
    }

    pub fn controls(&self, feature: Feature) -> bool {
        self.info().and_then(|info| info.controller).is_some_and(|features| features.has(feature))
    }

    pub fn check_soon(&mut self) {
        self.is_check_due = true;
    }

    pub fn handshake_soon(&mut self) {
        self.needs_handshake = true;
        self.is_check_due = true;
    }

    /// Begins the check that is due, as the task that `launch` makes of it.
    pub fn begin_check(&mut self, launch: impl FnOnce(Work) -> Task) -> Option<Task> {
        if self.check.is_some() || !std::mem::take(&mut self.is_check_due) {
            return None;
        }
        let name = self.config.name.clone();
        let needs_handshake = std::mem::take(&mut self.needs_handshake) || self.info().is_none();
        let task = launch(if needs_handshake { Work::Handshake(name) } else { Work::Probe(name) });
        self.check = Some(task.id);
        Some(task)
    }

    /// `None` for the check of an earlier config.
    pub fn finish_check(
        &mut self,
        task: u64,
        outcome: Outcome,
        now: Duration,
        random: &mut Random,
    ) -> Option<HealthChange> {
        self.check.take_if(|check| *check == task)?;
        let event = match outcome {
            Err(failure) => return Some(self.lose(&failure, now, random)),
            Ok(Reply::PluginInfo(info)) if self.info() != Some(&info) => Some(self.become_ready(info)),
            Ok(_) => None,
        };
        self.failures = 0;
        Some(HealthChange { next_check: now.saturating_add(self.config.probe_interval), event })
    }

    fn become_ready(&mut self, info: Arc<PluginInfo>) -> Event {
        let event = self.event(Level::Info, format!("ready ({} {})", info.name, info.version));
        self.status.state = PluginState::Ready;
        self.status.reason.clear();
        self.status.plugin_info = Some(info);
        event
    }

    pub fn lose(&mut self, failure: &Failure, now: Duration, random: &mut Random) -> HealthChange {
        let (state, reason) = match failure.cause {
            Cause::Disconnected | Cause::Declined => (PluginState::Waiting, failure.message.clone()),
            _ => (PluginState::Unhealthy, failure.to_string()),
        };
        self.failures = self.failures.saturating_add(1);
        // A reason that differs with every try is shown here, but is not worth a log line or a write to etcd.
        let is_news = state != self.status.state || (self.failures <= 2 && reason != self.status.reason);
        let event = is_news.then(|| self.event(Level::Warn, format!("{state}: {reason}")));
        self.status.state = state;
        self.status.reason = reason;
        self.status.plugin_info = None;
        // Asking for a socket that is not there costs nothing; a probe of a sick plugin may cost it dearly.
        let cap = match state {
            PluginState::Unhealthy => self.config.probe_interval.min(5 * limits::HANDSHAKE_PAUSE_CAP),
            _ => limits::HANDSHAKE_PAUSE_CAP,
        };
        HealthChange { next_check: now.saturating_add(backoff(self.failures, cap, random.number())), event }
    }

    fn event(&self, level: Level, message: String) -> Event {
        Event { level, kind: "plugin", name: self.config.name.to_string(), message }
    }
}
