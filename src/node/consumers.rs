//! All consumers that have a volume on this node, and whose hook is to run next.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use log::Level;

use super::consumer::{Consumer, ConsumerMount, RepairState};
use super::retry::is_news;
use crate::model::{ConsumerName, Event, Hook, Op, Outcome, Random, Reply, Started, VolumeId};
use crate::timer::Wheel;

#[derive(Default)]
pub struct Consumers {
    all: BTreeMap<ConsumerName, Consumer>,
    /// They wait in line for more volumes, and so are not started yet.
    in_line: BTreeSet<ConsumerName>,
    /// They must be looked at again.
    stale: BTreeSet<ConsumerName>,
    /// They have a hook to run, and wait for a thread.
    ready: VecDeque<ConsumerName>,
    is_ready: BTreeSet<ConsumerName>,
    timers: Wheel<ConsumerName>,
    /// Their [`Started`] record must be written or deleted.
    unsaved: BTreeSet<ConsumerName>,
}

/// A hook that is to be run now.
pub struct HookRun {
    pub hook: Hook,
    pub volumes: Vec<VolumeId>,
    pub is_retry: bool,
}

impl Consumers {
    pub fn get(&self, name: &ConsumerName) -> Option<&Consumer> {
        self.all.get(name)
    }

    /// It has a mount from before this agent started.
    pub fn may_be_running(&mut self, name: &ConsumerName) {
        self.all.entry(name.clone()).or_default().may_be_running();
    }

    /// Takes over an earlier agent's record, or deletes it if it no longer `holds`.
    pub fn restore(&mut self, started: &Arc<Started>, holds: bool) {
        match self.all.get_mut(&started.consumer) {
            Some(consumer) if holds => consumer.restore(started),
            _ => drop(self.unsaved.insert(started.consumer.clone())),
        }
    }

    pub fn set_mount(&mut self, name: &ConsumerName, volume: VolumeId, mount: Option<ConsumerMount>) {
        let is_known = mount.is_some() || self.all.contains_key(name);
        if is_known && self.all.entry(name.clone()).or_default().set_mount(volume, mount) {
            self.stale.insert(name.clone());
        }
    }

    pub fn set_in_line(&mut self, name: &ConsumerName, waits: bool) {
        let changed = if waits { self.in_line.insert(name.clone()) } else { self.in_line.remove(name) };
        if changed {
            self.stale.insert(name.clone());
        }
    }

    /// Ends the pause after a failed hook.
    pub fn wake(&mut self, name: &ConsumerName) {
        if self.all.get_mut(name).is_some_and(Consumer::wake) {
            self.stale.insert(name.clone());
        }
    }

    pub fn advance(&mut self, now: Duration) {
        self.stale.extend(self.timers.expire(now));
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.timers.next_deadline()
    }

    /// Looks at one stale consumer, and gives the volumes whose reports that has outdated. `None` if none was stale.
    pub fn settle_one(&mut self, now: Duration) -> Option<Vec<VolumeId>> {
        let name = self.stale.pop_first()?;
        let Some(consumer) = self.all.get_mut(&name) else { return Some(Vec::new()) };
        let was_failing = consumer.retry_status().is_some();
        let was_stored = consumer.stored().is_some();
        match consumer.next(self.in_line.contains(&name)) {
            Some((_, from)) if from > now => self.timers.set(name.clone(), from),
            Some(_) if self.is_ready.insert(name.clone()) => self.ready.push_back(name.clone()),
            _ => {}
        }
        let has_recovered = was_failing && consumer.retry_status().is_none();
        let outdated =
            if consumer.review_started() || has_recovered { consumer.volumes().collect() } else { Vec::new() };
        if was_stored != (consumer.stored().is_some() && !consumer.is_finished()) {
            self.unsaved.insert(name.clone());
        }
        if consumer.is_finished() {
            self.all.remove(&name);
            self.is_ready.remove(&name);
            self.timers.cancel(&name);
        }
        Some(outdated)
    }

    /// Begins the hook that has waited longest.
    pub fn begin_hook(&mut self, now: Duration) -> Option<HookRun> {
        while let Some(name) = self.ready.pop_front() {
            self.is_ready.remove(&name);
            let Some(consumer) = self.all.get_mut(&name) else { continue };
            if let Some((op, _)) = consumer.next(self.in_line.contains(&name)).filter(|(_, from)| *from <= now) {
                let is_retry = consumer.retry_status().is_some();
                let hook = consumer.begin(&name, op);
                return Some(HookRun { hook, volumes: consumer.volumes().collect(), is_retry });
            }
        }
        None
    }

    /// `told` names the volumes that the hook was told of.
    pub fn finish_hook(
        &mut self,
        op: Op,
        told: Started,
        outcome: Outcome,
        now: Duration,
        random: &mut Random,
    ) -> Option<Event> {
        let name = told.consumer.clone();
        let consumer = self.all.get_mut(&name)?;
        let has_run = outcome == Ok(Reply::Done);
        consumer.finish(op, told, outcome, now, random);
        if consumer.stored().is_some() {
            self.unsaved.insert(name.clone());
        }
        self.stale.insert(name.clone());
        let (level, message) = match consumer.retry_status() {
            Some(retry_status) if is_news(retry_status) => (Level::Warn, format!("{retry_status}; trying again")),
            None if has_run => (Level::Info, format!("its {op} has run")),
            _ => return None,
        };
        Some(Event { level, kind: "consumer", name: name.to_string(), message })
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Those that have a check hook, and those whose failing one may have been removed.
    pub fn to_be_checked(&self, have_hook: &BTreeSet<ConsumerName>) -> Vec<ConsumerName> {
        let meant =
            self.all.iter().filter(|(name, consumer)| have_hook.contains(*name) || consumer.has_failed_checks());
        meant.map(|(name, _)| name.clone()).collect()
    }

    pub fn begin_check(&mut self, name: &ConsumerName) -> Option<Hook> {
        self.all.get_mut(name)?.begin_check(name)
    }

    /// Gives the volumes whose reports that has outdated.
    pub fn finish_check(&mut self, name: &ConsumerName, outcome: Outcome) -> Vec<VolumeId> {
        let Some(consumer) = self.all.get_mut(name) else { return Vec::new() };
        let was_failing = consumer.hook_failure().is_some();
        consumer.finish_check(outcome);
        if was_failing == consumer.hook_failure().is_some() { Vec::new() } else { consumer.volumes().collect() }
    }

    /// Gives the volumes that must be looked at again.
    pub fn set_repair(&mut self, name: &ConsumerName, repair: RepairState) -> Vec<VolumeId> {
        let Some(consumer) = self.all.get_mut(name).filter(|it| *it.repair() != repair) else { return Vec::new() };
        consumer.set_repair(repair);
        consumer.volumes().collect()
    }

    pub fn is_taken_down(&self, name: &ConsumerName) -> bool {
        self.get(name).is_some_and(|consumer| *consumer.repair() == RepairState::TakingDown)
    }

    pub fn waiting(&self) -> usize {
        self.ready.len()
    }

    /// Each record to write, or `None` for one to delete.
    pub fn unsaved(&self) -> impl Iterator<Item = (&ConsumerName, Option<Arc<Started>>)> {
        self.unsaved.iter().map(|name| (name, self.all.get(name).and_then(Consumer::stored)))
    }

    pub fn saved(&mut self) {
        self.unsaved.clear();
    }
}
