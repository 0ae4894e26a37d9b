//! The node's side: it stages, publishes and binds what the records assign to it, and sends the controller calls
//! that name it.
//!
//! The node is pure. Records come in through [`Node::assign`] and outcomes through [`Node::hear`]; out come reports,
//! footprints to store, and, only once those are stored, tasks.

mod consumer;
mod dispatch;
mod errands;
mod holder;
mod mounts;
mod news;
mod outcomes;
mod pauses;
mod plugin;
mod report;
mod site;
mod step;
mod steps;
mod tasks;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use consumer::Consumer;
use dispatch::{Flight, Lane};
use mounts::Mounts;
use plugin::Plugin;
use site::Site;
pub use site::Subject;

use crate::model::{
    Change, Happening, Id, Key, Load, Name, OrderProgress, OrderReport, Outcome, PluginConfig, PluginStatus, Presence,
    Random, Record, Report, Survey,
};
use crate::timer::Wheel;

/// What is true of the whole node.
pub struct Machine {
    pub name: Name,
    pub id: Id,
    pub session: Id,
    pub boot: String,
    pub can_bind: bool,
    pub claims_dir: PathBuf,
    /// Until it has read its assignments, a node neither brings up nor takes down.
    pub synced: bool,
    pub halting: bool,
    pub fence: Option<Id>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Site(Id),
    Consumer(Name),
    Plugin(Name),
}

pub struct Node {
    machine: Machine,
    random: Random,
    now: Duration,
    plugins: BTreeMap<Name, Plugin>,
    /// Each volume and snapshot that this node has anything to do with.
    sites: BTreeMap<Id, Box<Site>>,
    consumers: BTreeMap<Name, Consumer>,
    /// Consumers that wait in line for more, and so are not started yet.
    in_line: BTreeSet<Name>,
    timers: Wheel<Timer>,
    stale_sites: BTreeSet<Id>,
    stale_consumers: BTreeSet<Name>,
    /// Sites that may hold things that the records no longer name. They are cleared once that is durable.
    to_prune: BTreeSet<Id>,
    host: Lane<Id>,
    hooks: Lane<Name>,
    flights: BTreeMap<u64, Flight>,
    last_task: u64,
    /// Volumes that a snapshot or clone call is reading.
    locked: BTreeSet<Id>,
    /// Sites whose step waits for such a lock, or for the lease.
    held_back: BTreeSet<Id>,
    /// Calls that touch the storage may start until then: a node whose lease has lapsed may have been fenced.
    trusted_until: Duration,
    /// Records that must be stored before their site goes on.
    unsaved: BTreeSet<Key>,
    /// Records that have only shrunk. They wait for a commit that happens anyway.
    outdated: BTreeSet<Key>,
    reports: BTreeMap<Id, Option<Arc<Report>>>,
    answers: Vec<(u64, Outcome)>,
    happenings: Vec<Happening>,
    missing_secrets: Vec<Name>,
    presence_changed: bool,
}

impl Node {
    /// Picks up from its stored records and from what is mounted now.
    pub fn new(machine: Machine, records: &[Record], survey: &Survey, seed: u64) -> Self {
        let mut node = Self {
            machine,
            random: Random(seed),
            now: Duration::ZERO,
            plugins: BTreeMap::new(),
            sites: BTreeMap::new(),
            consumers: BTreeMap::new(),
            in_line: BTreeSet::new(),
            timers: Wheel::default(),
            stale_sites: BTreeSet::new(),
            stale_consumers: BTreeSet::new(),
            to_prune: BTreeSet::new(),
            host: Lane::default(),
            hooks: Lane::default(),
            flights: BTreeMap::new(),
            last_task: 0,
            locked: BTreeSet::new(),
            held_back: BTreeSet::new(),
            trusted_until: Duration::ZERO,
            unsaved: BTreeSet::new(),
            outdated: BTreeSet::new(),
            reports: BTreeMap::new(),
            answers: Vec::new(),
            happenings: Vec::new(),
            missing_secrets: Vec::new(),
            presence_changed: true,
        };
        let is_same_boot = records.iter().any(|it| matches!(it, Record::Identity(last) if last.boot == survey.boot));
        for record in records {
            if let Record::Footprint(footprint) = record {
                let mounts = Mounts::restore(footprint, survey);
                // Short of a reboot, a consumer runs on although its mount has gone.
                for holder in mounts.holders.iter().filter(|holder| is_same_boot || holder.is_bound()) {
                    node.consumers.entry(holder.bind.consumer.clone()).or_default().may_be_running();
                }
                node.site(footprint.volume).mounts = Some(mounts);
            }
        }
        for record in records {
            if let Record::Started(started) = record {
                let is_up = |id| node.sites.get(id).is_some_and(|site| site.is_mounted_for(&started.consumer));
                let still_holds =
                    started.volumes.iter().all(is_up) && started.boot.as_ref().is_none_or(|boot| *boot == survey.boot);
                match node.consumers.get_mut(&started.consumer) {
                    Some(consumer) if still_holds => consumer.restore(started),
                    _ => drop(node.unsaved.insert(record.key())),
                }
            }
        }
        node
    }

    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    pub fn advance(&mut self, now: Duration) {
        self.now = now;
        for timer in self.timers.expire(now) {
            match timer {
                Timer::Site(id) => drop(self.stale_sites.insert(id)),
                Timer::Consumer(name) => drop(self.stale_consumers.insert(name)),
                Timer::Plugin(name) => self.plugins.get_mut(&name).into_iter().for_each(Plugin::check_soon),
            }
        }
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.timers.next_deadline()
    }

    /// The present record of a volume or snapshot, or `None` if it has none that concerns this node.
    pub fn assign(&mut self, id: Id, subject: Option<Subject>) {
        if subject.is_some() || self.sites.contains_key(&id) {
            let (name, inherited) = (self.machine.name.clone(), !self.machine.synced);
            if self.site(id).assign(subject, &name, inherited) {
                self.wake(id);
            }
            self.to_prune.insert(id);
        }
    }

    /// Takes over the calls that an earlier agent reported as done. The manager may be acting on that report, so
    /// they must not be repeated.
    pub fn inherit(&mut self, report: &Report) {
        for run in self.sites.get_mut(&report.subject).into_iter().flat_map(|site| &mut site.runs) {
            if let Some(OrderReport { progress: OrderProgress::Done(reply), effect, .. }) = report.order(run.order) {
                (run.effect, run.reply) = (*effect, Some(reply.clone()));
            }
        }
    }

    /// Every assignment has been given. Whatever else this node has up is left over.
    pub fn mark_synced(&mut self) {
        self.machine.synced = true;
        self.review_everything();
    }

    pub fn set_fence(&mut self, fence: Option<Id>) {
        if std::mem::replace(&mut self.machine.fence, fence) != fence {
            self.review_everything();
        }
    }

    pub fn halt(&mut self) {
        self.machine.halting = true;
        self.review_everything();
    }

    pub fn set_in_line(&mut self, consumer: &Name, waits: bool) {
        let changed = if waits { self.in_line.insert(consumer.clone()) } else { self.in_line.remove(consumer) };
        if changed {
            self.stale_consumers.insert(consumer.clone());
        }
    }

    pub fn trust_records_until(&mut self, until: Duration) {
        self.trusted_until = until;
        self.stale_sites.append(&mut self.held_back);
    }

    pub fn set_missing_secrets(&mut self, names: Vec<Name>) {
        self.presence_changed |= self.missing_secrets != names;
        self.missing_secrets = names;
    }

    /// Something has changed that may cure any failure: every step that waits or was refused gets another try.
    pub fn try_everything_again(&mut self) {
        for id in self.sites.keys().copied().collect::<Vec<_>>() {
            self.wake(id);
        }
    }

    fn wake(&mut self, id: Id) {
        let Some(site) = self.sites.get_mut(&id) else { return };
        site.wake();
        self.stale_sites.insert(id);
        for name in site.mounts.iter().flat_map(|mounts| &mounts.holders).map(|holder| &holder.bind.consumer) {
            if self.consumers.get_mut(name).is_some_and(Consumer::wake) {
                self.stale_consumers.insert(name.clone());
            }
        }
    }

    fn review_everything(&mut self) {
        self.stale_sites.extend(self.sites.keys());
        self.presence_changed = true;
    }

    fn site(&mut self, id: Id) -> &mut Site {
        self.stale_sites.insert(id);
        self.sites.entry(id).or_insert_with(|| Box::new(Site::new(id)))
    }

    /// The reports that have changed. `None` withdraws one.
    pub fn take_reports(&mut self) -> BTreeMap<Id, Option<Arc<Report>>> {
        std::mem::take(&mut self.reports)
    }

    pub fn report(&self, subject: Id) -> Option<&Arc<Report>> {
        self.sites.get(&subject)?.report.as_ref()
    }

    pub fn reports(&self) -> impl Iterator<Item = &Arc<Report>> {
        self.sites.values().filter_map(|site| site.report.as_ref())
    }

    /// What this node says about itself, if that may have changed.
    pub fn take_presence(&mut self) -> Option<Presence> {
        // Whether a fenced node is clean can change with any step.
        (std::mem::take(&mut self.presence_changed) || self.machine.fence.is_some()).then(|| Presence {
            name: self.machine.name.clone(),
            machine: self.machine.id,
            session: self.machine.session,
            plugins: self.plugins.iter().map(|(name, plugin)| (name.clone(), plugin.status.clone())).collect(),
            can_bind: self.machine.can_bind,
            halting: self.machine.halting,
            cleaned: self.machine.fence.filter(|_| self.machine.synced && self.still_up().is_none()),
            missing_secrets: self.missing_secrets.clone(),
        })
    }

    /// A volume that is still staged, published or bound here, and its name.
    pub fn still_up(&self) -> Option<(Id, &Name)> {
        self.sites
            .values()
            .find_map(|site| Some((site.id, &site.mounts.as_ref().filter(|mounts| mounts.is_up())?.name)))
    }

    /// Whether a plugin may have staged or published anything here.
    pub fn has_plugin_paths(&self) -> bool {
        self.sites.values().any(|site| site.mounts.as_ref().is_some_and(Mounts::has_plugin_paths))
    }

    /// The name that a volume had when it came up here. Its record may be gone.
    pub fn name_of(&self, volume: Id) -> Option<&Name> {
        Some(&self.sites.get(&volume)?.mounts.as_ref()?.name)
    }

    /// Whether anything waits for a commit.
    pub fn has_unsaved(&self) -> bool {
        !self.unsaved.is_empty()
    }

    pub fn is_unsaved(&self, volume: Id) -> bool {
        self.unsaved.contains(&Key::Footprint(volume))
    }

    pub fn changes(&self) -> Vec<Change> {
        let record = |key: &Key| match key {
            Key::Footprint(id) => {
                Some(Record::Footprint(Arc::new(self.sites.get(id)?.mounts.as_ref()?.footprint(*id)?)))
            }
            Key::Started(name) => self.consumers.get(name)?.stored().map(Record::Started),
            _ => None,
        };
        let keys = self.unsaved.union(&self.outdated);
        keys.map(|key| record(key).map_or_else(|| Change::Delete(key.clone()), Change::Put)).collect()
    }

    /// [`Self::changes`] have been stored.
    pub fn saved(&mut self) {
        self.unsaved.clear();
        self.outdated.clear();
    }

    /// The records that were assigned are durable, so what they no longer name can be forgotten.
    pub fn prune(&mut self) {
        for id in std::mem::take(&mut self.to_prune) {
            let Some(site) = self.sites.get_mut(&id) else { continue };
            if site.confirm(&self.machine.name) {
                self.stale_sites.insert(id);
            } else if site.prune() {
                self.sites.remove(&id);
                self.timers.cancel(&Timer::Site(id));
            }
        }
    }

    /// What was assigned since the last [`Self::prune`] could not be stored, and the earlier records are back.
    pub fn cancel_repairs(&mut self) {
        for id in &self.to_prune {
            if let Some(site) = self.sites.get_mut(id) {
                site.cancel_repairs();
                self.stale_sites.insert(*id);
            }
        }
    }

    pub fn take_happenings(&mut self) -> Vec<Happening> {
        std::mem::take(&mut self.happenings)
    }

    pub fn plugins(&self) -> impl Iterator<Item = (&PluginConfig, &PluginStatus)> {
        self.plugins.values().map(|plugin| (&plugin.config, &plugin.status))
    }

    pub fn load(&self) -> Vec<Load> {
        let mut host = self.host.load(None);
        let hooks = self.hooks.load(None);
        (host.queued, host.in_flight) = (host.queued + hooks.queued, host.in_flight + hooks.in_flight);
        host.retries += hooks.retries;
        self.plugins.iter().map(|(name, plugin)| plugin.lane.load(Some(name.clone()))).chain([host]).collect()
    }
}
