//! Decides whose turn it is.
//!
//! Queues carry ids only. A step is chosen when a thread is free for it, from the record as it is then.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use super::consumer::Use;
use super::mounts::Growth;
use super::site::{Site, Surroundings};
use super::step::Step;
use super::{Node, Timer};
use crate::limits;
use crate::model::{Id, Key, Load, Name, Op, Task, Work};

/// Those who have a step ready for one set of threads.
pub struct Lane<T> {
    ready: VecDeque<T>,
    in_flight: usize,
    retries: u64,
}

impl<T> Default for Lane<T> {
    fn default() -> Self {
        Self { ready: VecDeque::new(), in_flight: 0, retries: 0 }
    }
}

impl<T> Lane<T> {
    fn next(&mut self, threads: usize) -> Option<T> {
        if self.in_flight < threads { self.ready.pop_front() } else { None }
    }

    fn take_off(&mut self, is_retry: bool) {
        self.in_flight += 1;
        self.retries += u64::from(is_retry);
    }

    pub fn land(&mut self) {
        self.in_flight = self.in_flight.saturating_sub(1);
    }

    pub fn load(&self, plugin: Option<Name>) -> Load {
        Load { plugin, queued: self.ready.len(), in_flight: self.in_flight, retries: self.retries }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    Plugin,
    Host,
}

pub enum Flight {
    Check(Name),
    Step { site: Id, plugin: Option<Name>, locks: Vec<Id>, expansion: Option<Id> },
    Hook { consumer: Name, op: Op, volumes: Vec<Id> },
}

impl Node {
    /// Brings every site and consumer up to date with what has happened. False if nothing had.
    pub fn settle(&mut self) -> bool {
        let had_work = !(self.stale_sites.is_empty() && self.stale_consumers.is_empty());
        loop {
            if let Some(id) = self.stale_sites.pop_first() {
                self.settle_site(id);
            } else if let Some(name) = self.stale_consumers.pop_first() {
                self.settle_consumer(&name);
            } else {
                return had_work;
            }
        }
    }

    pub(super) fn surroundings(&self, site: &Site) -> Surroundings<'_> {
        let plugin = site.plugin().and_then(|name| self.plugins.get(name));
        Surroundings { machine: &self.machine, plugin, consumers: &self.consumers }
    }

    fn settle_site(&mut self, id: Id) {
        let Some(mut site) = self.sites.remove(&id) else { return };
        let consumers = |site: &Site| -> Vec<Name> {
            site.mounts.iter().flat_map(|mounts| &mounts.holders).map(|holder| holder.bind.consumer.clone()).collect()
        };
        let mut concerned = consumers(&site);
        match site.plan(&self.machine, site.plugin().and_then(|name| self.plugins.get(name))) {
            Growth::Grown => drop(self.unsaved.insert(Key::Footprint(id))),
            Growth::Shrunk => drop(self.outdated.insert(Key::Footprint(id))),
            Growth::Same => {}
        }
        concerned.append(&mut consumers(&site));
        for consumer in concerned {
            self.tell_consumer(&site, consumer);
        }
        if site.busy.is_none() {
            self.line_up(&mut site);
        }
        self.update_report(&mut site);
        if site.subject.is_none() {
            self.to_prune.insert(id);
        }
        self.sites.insert(id, site);
    }

    fn tell_consumer(&mut self, site: &Site, name: Name) {
        let new = site.mounts.as_ref().and_then(|mounts| {
            let holder = mounts.holder(&name)?;
            let (name, path) = (mounts.name.clone(), holder.bind.path.clone());
            Some(Use { rank: holder.rank, volume: site.id, name, path, stance: holder.stance()? })
        });
        if (new.is_some() || self.consumers.contains_key(&name))
            && self.consumers.entry(name.clone()).or_default().set_use(site.id, new)
        {
            self.stale_consumers.insert(name);
        }
    }

    fn line_up(&mut self, site: &mut Site) {
        let steps = site.steps(&self.surroundings(site));
        let mut pauses = std::mem::take(&mut site.pauses);
        pauses.retain(|step| steps.contains(step) || site.is_between_tries(step));
        site.pauses = pauses;
        let ends = steps.iter().filter_map(|step| site.due(step));
        match ends.filter(|end| *end > self.now).min() {
            Some(end) => self.timers.set(Timer::Site(site.id), end),
            None => self.timers.cancel(&Timer::Site(site.id)),
        }
        let queue = self.choose(site, steps).map(|(_, work)| queue_of(&work));
        if queue == std::mem::replace(&mut site.queued, queue) {
            return;
        }
        let lane = match queue {
            Some(Queue::Host) => Some(&mut self.host),
            Some(Queue::Plugin) => {
                site.plugin().and_then(|name| self.plugins.get_mut(name)).map(|plugin| &mut plugin.lane)
            }
            None => None,
        };
        if let Some(lane) = lane {
            // A volume that is under way goes on first, so that after a reboot they come up one by one, not all last.
            if std::mem::take(&mut site.advancing) {
                lane.ready.push_front(site.id)
            } else {
                lane.ready.push_back(site.id)
            }
        }
    }

    /// The first of these steps that can be taken now.
    fn choose(&mut self, site: &Site, steps: Vec<Step>) -> Option<(Step, Work)> {
        let around = self.surroundings(site);
        let is_taken =
            |id: &Id| self.locked.contains(id) || self.sites.get(id).is_some_and(|other| other.busy.is_some());
        let must_wait = |step: &Step| match step {
            _ if self.locked.contains(&site.id) => true,
            _ if step.needs_lease() && self.now >= self.trusted_until => true,
            Step::Order(order) => site.sources(*order).iter().any(is_taken),
            _ => false,
        };
        let is_due = |step: &Step| site.due(step).is_some_and(|due| due <= self.now);
        let mut held_back = false;
        let chosen = steps.into_iter().filter(is_due).find_map(|step| {
            let waits = must_wait(&step);
            held_back |= waits;
            site.work(&step, &around).filter(|_| !waits).map(|work| (step, work))
        });
        if held_back {
            self.held_back.insert(site.id);
        }
        chosen
    }

    fn update_report(&mut self, site: &mut Site) {
        let report = site.sum_up(&self.surroundings(site));
        if report.as_ref() != site.report.as_deref() {
            site.report = report.map(Arc::new);
            self.reports.insert(site.id, site.report.clone());
        }
    }

    fn settle_consumer(&mut self, name: &Name) {
        let Some(consumer) = self.consumers.get_mut(name) else { return };
        let (had_trouble, was_stored) = (consumer.trouble().is_some(), consumer.stored().is_some());
        match consumer.next(self.in_line.contains(name)) {
            Some((_, from)) if from > self.now => self.timers.set(Timer::Consumer(name.clone()), from),
            Some(_) if !std::mem::replace(&mut consumer.queued, true) => self.hooks.ready.push_back(name.clone()),
            _ => {}
        }
        if had_trouble && consumer.trouble().is_none() {
            self.stale_sites.extend(consumer.volumes());
        }
        if was_stored != (consumer.stored().is_some() && !consumer.is_spent()) {
            self.unsaved.insert(Key::Started(name.clone()));
        }
        if consumer.is_spent() {
            self.consumers.remove(name);
            self.timers.cancel(&Timer::Consumer(name.clone()));
        }
    }

    /// Gives every task that has a thread free for it, but none for a site whose footprint is not stored or that is
    /// among `unstored`.
    pub fn dispatch(&mut self, unstored: &BTreeSet<Id>) -> Vec<Task> {
        let mut tasks = Vec::new();
        let mut postponed = Vec::new();
        for name in self.plugins.keys().cloned().collect::<Vec<_>>() {
            if let Some(work) = self.plugins.get_mut(&name).and_then(|plugin| plugin.take_check()) {
                let task = self.launch(Flight::Check(name.clone()), work);
                self.plugins.entry(name.clone()).and_modify(|plugin| plugin.check = Some(task.id));
                tasks.push(task);
            }
            while let Some(id) =
                self.plugins.get_mut(&name).and_then(|plugin| plugin.lane.next(plugin.config.max_calls))
            {
                tasks.extend(self.start_step(id, Queue::Plugin, unstored, &mut postponed));
            }
        }
        while let Some(id) = self.host.next(limits::HOST_STEPS) {
            tasks.extend(self.start_step(id, Queue::Host, unstored, &mut postponed));
        }
        while let Some(name) = self.hooks.next(limits::HOOKS) {
            tasks.extend(self.start_hook(name));
        }
        self.stale_sites.extend(postponed);
        tasks
    }

    fn start_step(&mut self, id: Id, queue: Queue, unstored: &BTreeSet<Id>, postponed: &mut Vec<Id>) -> Option<Task> {
        self.sites.get_mut(&id)?.queued.take_if(|queued| *queued == queue)?;
        let is_stored = !unstored.contains(&id) && !self.unsaved.contains(&Key::Footprint(id));
        if !is_stored && !self.machine.halting {
            postponed.push(id);
            return None;
        }
        let mut site = self.sites.remove(&id)?;
        let mut steps = site.steps(&self.surroundings(&site));
        // A shutdown goes on without the state disk: the stored footprint names all that it takes down.
        steps.retain(|step| is_stored || step.is_teardown());
        let task = match self.choose(&site, steps) {
            Some((step, work)) if queue_of(&work) == queue => Some(self.begin_step(&mut site, step, work)),
            _ => {
                postponed.push(id);
                None
            }
        };
        self.sites.insert(id, site);
        task
    }

    fn begin_step(&mut self, site: &mut Site, step: Step, mut work: Work) -> Task {
        if let Work::Call(call) = &mut work
            && step.needs_lease()
        {
            call.send_by = Some(self.trusted_until);
        }
        let plugin = site.plugin().filter(|_| queue_of(&work) == Queue::Plugin).cloned();
        let expansion = site.owed_expansion(&self.surroundings(site));
        let is_retry = site.pauses.get(&step).is_some_and(|pause| pause.trouble.is_some());
        if let Some(lane) = self.lane(plugin.as_ref()) {
            lane.take_off(is_retry);
        }
        let locks = if let Step::Order(order) = step { site.sources(order) } else { Vec::new() };
        self.locked.extend(&locks);
        site.begin(&step);
        site.busy = Some((step, work.op()));
        self.update_report(site);
        self.launch(Flight::Step { site: site.id, plugin, locks, expansion }, work)
    }

    fn start_hook(&mut self, name: Name) -> Option<Task> {
        let consumer = self.consumers.get_mut(&name)?;
        consumer.queued = false;
        let (op, _) = consumer.next(self.in_line.contains(&name)).filter(|(_, from)| *from <= self.now)?;
        self.hooks.take_off(consumer.trouble().is_some());
        let (work, volumes) = (Work::Hook(consumer.begin(&name, op)), consumer.volumes().collect());
        Some(self.launch(Flight::Hook { consumer: name, op, volumes }, work))
    }

    pub(super) fn lane(&mut self, plugin: Option<&Name>) -> Option<&mut Lane<Id>> {
        match plugin {
            Some(name) => self.plugins.get_mut(name).map(|plugin| &mut plugin.lane),
            None => Some(&mut self.host),
        }
    }

    fn launch(&mut self, flight: Flight, work: Work) -> Task {
        let id = self.task_id();
        self.flights.insert(id, flight);
        Task { id, work }
    }

    /// Whether a site must be looked at again although nothing more happens.
    pub fn is_unsettled(&self) -> bool {
        !self.stale_sites.is_empty()
    }

    /// A number that no other task has.
    pub fn task_id(&mut self) -> u64 {
        self.last_task += 1;
        self.last_task
    }
}

fn queue_of(work: &Work) -> Queue {
    if matches!(work, Work::Call(_)) { Queue::Plugin } else { Queue::Host }
}
