//! The node's side: it stages, publishes and binds what the records assign to it, and sends the controller calls
//! that name it.
//!
//! The node is pure. Records come in through [`Node::assign`] and outcomes through [`Node::handle`]; out come reports,
//! mount records to store, and, only once those are stored, tasks. Each volume has a [`worker`], whose mounts are in
//! [`volume`].

mod assignment;
mod attachment_check;
mod consumer;
mod consumers;
mod controller_ops;
mod guarded;
mod health;
mod machine;
mod pauses;
mod plugin_health;
mod plugins;
mod repairs;
mod retry;
mod step;
mod tasks;
mod volume;
mod work_queue;
mod worker;
mod workers;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use assignment::NodeView;
pub use assignment::Subject;
use consumer::ConsumerMount;
use consumers::{Consumers, HookRun};
use guarded::Guarded;
use health::Health;
pub use machine::{Machine, WatchdogState};
use pauses::Pauses;
use plugins::Plugins;
use repairs::Repairs;
use step::Step;
pub use volume::Transition;
use volume::{BindState, ClaimMount, VolumeMounts};
use work_queue::{InFlight, Lane, WorkQueue};
use worker::{Finished, Worker};
use workers::Workers;

use crate::limits;
use crate::model::{
    Cause, Change, Code, ConsumerName, Event, Failure, HealthConfig, Id, Key, Load, Op, Outcome, PROTOCOL, PluginCall,
    PluginConfig, PluginName, PluginStatus, Presence, Random, Record, RecordId, Report, RetryStatus, SecretName,
    Started, Survey, Task, Unknown, Volume, VolumeId, VolumeName, Work, WorkEvent,
};

/// A macro, so that the node's other fields can be changed while the view is held.
macro_rules! view {
    ($node:expr, $worker:expr) => {
        NodeView {
            machine: &$node.machine,
            plugin: $worker.plugin().and_then(|name| $node.plugins.get(name)),
            consumers: &$node.consumers,
        }
    };
}

pub struct Node {
    machine: Machine,
    random: Random,
    now: Duration,
    plugins: Plugins,
    workers: Workers,
    consumers: Consumers,
    queue: WorkQueue,
    guarded: Guarded,
    health: Health,
    repairs: Repairs,
    pauses: Pauses,
    /// Calls that touch the storage may start until then: a node whose lease has lapsed may have been fenced.
    trusted_until: Duration,
    missing_secrets: Vec<SecretName>,
    out: Outbox,
}

/// What the engine has yet to take.
#[derive(Default)]
struct Outbox {
    reports: BTreeMap<RecordId, Option<Arc<Report>>>,
    answers: Vec<(u64, Outcome)>,
    events: Vec<Event>,
    transitions: Vec<(VolumeId, Transition)>,
    presence_changed: bool,
}

impl Node {
    /// Picks up from its stored records and from what is mounted now.
    pub fn new(machine: Machine, health: HealthConfig, records: &[Record], survey: &Survey, seed: u64) -> Self {
        let mut node = Self {
            machine,
            random: Random(seed),
            now: Duration::ZERO,
            plugins: Plugins::default(),
            workers: Workers::default(),
            consumers: Consumers::default(),
            queue: WorkQueue::default(),
            guarded: Guarded::default(),
            health: Health::default(),
            repairs: Repairs::default(),
            pauses: Pauses::default(),
            trusted_until: Duration::ZERO,
            missing_secrets: Vec::new(),
            out: Outbox { presence_changed: true, ..Outbox::default() },
        };
        node.configure_health(health);
        let is_same_boot = records.iter().any(|it| matches!(it, Record::Identity(last) if last.boot == survey.boot));
        for record in records {
            let Record::Mount(record) = record else { continue };
            let mounts = VolumeMounts::restore(record, survey);
            // Short of a reboot, a consumer runs on although its mount has gone.
            for claim in mounts.claims().filter(|claim| is_same_boot || claim.state().is_with_consumer()) {
                node.consumers.may_be_running(claim.consumer());
            }
            if mounts.is_bound() {
                node.health.inherit(record.volume);
            }
            node.workers.mark_stale([record.volume]);
            node.workers.put(record.volume, Box::new(Worker::new(record.volume, Some(mounts))));
        }
        for record in records {
            let Record::Started(started) = record else { continue };
            let claim = |volume: &VolumeId| node.workers.mounts(*volume)?.claim(&started.consumer);
            let is_up = started.volumes.iter().all(|it| claim(it).is_some_and(|it| it.state() == BindState::Bound));
            node.consumers.restore(started, is_up && started.boot.as_ref().is_none_or(|boot| *boot == survey.boot));
            node.pauses.look_for_hook(&started.consumer, &node.machine);
        }
        for record in records {
            let Record::Paused(paused) = record else { continue };
            node.pauses.restore(paused, &survey.boot);
        }
        node
    }

    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    pub fn advance(&mut self, now: Duration) {
        self.now = now;
        self.workers.advance(now);
        self.consumers.advance(now);
        self.plugins.advance(now);
        self.with_health(Health::advance);
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        let timers = [self.workers.next_deadline(), self.plugins.next_deadline(), self.consumers.next_deadline()];
        timers
            .into_iter()
            .chain([self.health.next_deadline(self.now), self.pauses.next_deadline(self.trusted_until, self.now)])
            .flatten()
            .min()
    }

    fn with_health(&mut self, verb: impl FnOnce(&mut Health, &mut health::Parts)) {
        let Self { health, machine, plugins, workers, consumers, queue, random, now, .. } = self;
        verb(health, &mut health::Parts { machine, plugins, workers, consumers, queue, random, now: *now });
    }

    pub fn health(&self) -> &Health {
        &self.health
    }

    // What the node is told

    pub fn configure(&mut self, configs: Vec<PluginConfig>) {
        self.plugins.configure(configs);
        self.queue.retain_plugins(|name| self.plugins.get(name).is_some());
        self.configure_health(self.health.config());
        self.review_everything();
    }

    pub fn configure_health(&mut self, config: HealthConfig) {
        self.with_health(|health, parts| health.configure(config, parts));
    }

    /// The present record of a volume or snapshot, or `None` if it has none that concerns this node.
    pub fn assign(&mut self, id: RecordId, subject: Option<Subject>) {
        if subject.is_none() && self.workers.get(id).is_none() {
            return;
        }
        let pause = if let Some(Subject::Snapshot(snapshot)) = &subject { snapshot.pause.as_deref() } else { None };
        self.pauses.assign(id, pause, &self.machine);
        if self.workers.change_or_add(id).assign(subject, &self.machine.name, !self.machine.synced) {
            self.wake(id);
        }
        self.workers.mark_unconfirmed(id);
    }

    /// Takes over the controller calls that an earlier agent reported as done.
    pub fn inherit(&mut self, report: &Report) {
        self.workers.change(report.subject).into_iter().for_each(|worker| worker.inherit(report));
    }

    /// Every assignment has been given. Whatever else this node has up is left over.
    pub fn mark_synced(&mut self) {
        self.machine.synced = true;
        self.review_everything();
    }

    pub fn set_fence(&mut self, fence: Option<Id>) {
        if self.machine.fence != fence {
            self.machine.fence = fence;
            self.review_everything();
        }
    }

    /// From now on, no teardown waits for an engine's Unmount.
    pub fn disregard_containers(&mut self) {
        self.machine.waits_for_containers = false;
        self.review_everything();
    }

    pub fn halt(&mut self) {
        self.machine.halting = true;
        self.review_everything();
    }

    pub fn set_watchdog(&mut self, state: WatchdogState) {
        if self.machine.watchdog.replace(state) == Some(state) {
            return;
        }
        if state == WatchdogState::Expiring {
            self.guarded.demand_proof(&self.workers, &self.consumers);
            // There is no time for a stop hook or a teardown to sit out its pause.
            self.try_everything_again();
        } else {
            self.guarded.waive_proof();
        }
        self.workers.mark_all_stale();
    }

    /// Whether the watchdog must run: a volume that needs it is up, or its consumer is not known to have stopped.
    pub fn needs_watchdog(&self) -> bool {
        !self.guarded.is_empty()
    }

    pub fn stop(&mut self) {
        self.machine.stopping = true;
    }

    /// An engine has sent its last Unmount. The node acts on that even while it cannot be stored.
    pub fn container_stopped(&mut self, consumer: &ConsumerName) {
        for volume in self.consumers.get(consumer).into_iter().flat_map(|consumer| consumer.volumes()) {
            self.workers.change(volume).into_iter().for_each(|worker| worker.container_stopped(consumer));
        }
    }

    pub fn set_in_line(&mut self, consumer: &ConsumerName, waits: bool) {
        self.consumers.set_in_line(consumer, waits);
    }

    pub fn trust_records_until(&mut self, until: Duration) {
        self.trusted_until = until;
        self.workers.release_held_back();
    }

    pub fn set_missing_secrets(&mut self, names: Vec<SecretName>) {
        self.out.presence_changed |= self.missing_secrets != names;
        self.missing_secrets = names;
    }

    /// Makes a call that changes nothing, in turn with the other calls on `subject`.
    pub fn ask(&mut self, client: u64, subject: Option<RecordId>, call: PluginCall) {
        let id = subject.unwrap_or_else(|| self.random.id());
        self.workers.change_or_add(id).ask(client, call);
    }

    /// The client has stopped waiting.
    pub fn forget_question(&mut self, client: u64) {
        for id in self.ids_where(Worker::has_questions) {
            self.workers.change_or_add(id).forget_question(client);
        }
    }

    /// Something has changed that may cure any failure: every step that waits or was refused gets another try.
    pub fn try_everything_again(&mut self) {
        self.wake_those(|_| true);
    }

    fn ids_where(&self, is_meant: impl Fn(&Worker) -> bool) -> Vec<RecordId> {
        self.workers.iter().filter(|(_, worker)| is_meant(worker)).map(|(id, _)| id).collect()
    }

    fn wake_those(&mut self, is_meant: impl Fn(&Worker) -> bool) {
        self.ids_where(is_meant).into_iter().for_each(|id| self.wake(id));
    }

    fn wake(&mut self, id: RecordId) {
        let Some(worker) = self.workers.change(id) else { return };
        worker.wake();
        worker.claims().for_each(|claim| self.consumers.wake(claim.consumer()));
    }

    fn review_everything(&mut self) {
        self.workers.mark_all_stale();
        self.out.presence_changed = true;
    }

    // Deciding what to do

    /// Brings every worker and consumer up to date with what has happened.
    pub fn settle(&mut self) {
        self.guarded.collect_proof(&self.workers, &self.consumers);
        loop {
            if let Some(id) = self.workers.pop_stale() {
                self.settle_worker(id);
            } else if let Some(volumes) = self.consumers.settle_one(self.now) {
                self.workers.mark_stale(volumes);
            } else if !self.repairs.settle_one(&mut self.consumers, &mut self.workers, self.now, &mut self.out.events)
                && !self.settle_pauses()
            {
                return;
            }
        }
    }

    /// True if a snapshot's report is outdated by it.
    fn settle_pauses(&mut self) -> bool {
        let may_hold = self.now < self.trusted_until && !self.machine.stopping;
        let outdated = self.pauses.settle(&self.consumers, &self.machine, may_hold, self.now);
        self.workers.mark_stale(outdated.iter().copied());
        !outdated.is_empty()
    }

    /// Whether a worker must be looked at again although nothing more happens.
    pub fn is_unsettled(&self) -> bool {
        self.workers.has_stale()
    }

    fn settle_worker(&mut self, id: RecordId) {
        let Some(mut worker) = self.workers.take(id) else { return };
        let mut former: Vec<ConsumerName> = worker.claims().map(|claim| claim.consumer().clone()).collect();
        self.workers.mark_unsaved(id, worker.set_desired(view!(self, worker)));
        let is_up = worker.mounts().is_some_and(VolumeMounts::is_up);
        self.guarded.set(id, is_up && view!(self, worker).guards(worker.volume()));
        if let Some(mounts) = worker.mounts() {
            // Both lists are in the order of the consumers' names.
            let mut present = mounts.claims().map(ClaimMount::consumer).peekable();
            former.retain(|name| {
                while present.next_if(|other| *other < name).is_some() {}
                present.next_if_eq(&name).is_none()
            });
            let gone = former.iter().map(|name| (name, None));
            for (name, mount) in gone.chain(mounts.claims().map(|it| (it.consumer(), consumer_mount(id, mounts, it)))) {
                self.consumers.set_mount(name, id, mount);
                self.repairs.mark_stale(name, &self.consumers);
            }
        }
        self.health.set_bound(id, worker.mounts().is_some_and(VolumeMounts::is_bound), self.now);
        if !worker.is_busy() {
            self.enqueue(id, &mut worker);
        }
        if !worker.is_assigned() {
            self.workers.mark_unconfirmed(id);
        }
        self.put_back(id, worker);
    }

    /// Puts a worker in line for its next step, and sets its timer for those that are not due yet.
    fn enqueue(&mut self, id: RecordId, worker: &mut Worker) {
        let steps = worker.next_steps(view!(self, worker));
        worker.keep_retries_of(&steps);
        let next_due = steps.iter().filter_map(|step| worker.due(step)).filter(|due| *due > self.now).min();
        self.workers.set_timer(id, next_due);
        let lane = self.choose(id, worker, steps).map(|(_, work)| lane_of(&work));
        if self.queue.set_waiting(id, lane, worker.goes_first()) {
            worker.has_joined_queue();
        }
    }

    /// The first of these steps that can be taken now.
    fn choose(&mut self, id: RecordId, worker: &Worker, steps: Vec<Step>) -> Option<(Step, Work)> {
        let has_leftover = worker.volume().is_some_and(|volume| self.workers.has_leftover_of(volume));
        // Only after a restore of etcd can a volume for one node be attached to two. The other must let go first.
        let here = self.machine.name.clone();
        let has_rival = |it: &Volume| !it.spec.spans_nodes() && it.attachments.iter().any(|other| other.node != here);
        for step in steps.into_iter().filter(|step| worker.due(step).is_some_and(|due| due <= self.now)) {
            let awaits_watchdog = self.guarded.contains(id)
                && self.machine.watchdog != Some(WatchdogState::Armed)
                && matches!(step, Step::Mount(_));
            let is_elsewhere = matches!(step, Step::Mount(_)) && worker.volume().is_some_and(has_rival);
            let must_wait = awaits_watchdog
                || is_elsewhere
                || (step.needs_lease() && (self.now >= self.trusted_until || has_leftover));
            let is_taken =
                |id: &RecordId| self.queue.is_locked(*id) || self.workers.get(*id).is_some_and(Worker::is_busy);
            let is_unpaused = matches!(step, Step::Controller(_)) && self.pauses.forbid_cut(id);
            if must_wait || is_unpaused || self.queue.is_locked(id) || worker.sources(&step).iter().any(is_taken) {
                self.workers.hold_back(id);
            } else if let Some(work) = worker.work(&step, view!(self, worker)) {
                return Some((step, work));
            }
        }
        None
    }

    fn put_back(&mut self, id: RecordId, mut worker: Box<Worker>) {
        if worker.update_report(view!(self, worker), &self.pauses) {
            self.out.reports.insert(id, worker.report().cloned());
        }
        self.out.transitions.extend(worker.take_transitions().into_iter().map(|transition| (id, transition)));
        self.workers.put(id, worker);
    }

    // Starting tasks

    /// Gives every task that has a thread free for it. A worker whose mount record is not stored must wait, and so must
    /// those in `unstored`.
    pub fn dispatch(&mut self, unstored: &BTreeSet<RecordId>) -> Vec<Task> {
        let mut tasks = Vec::new();
        let lanes: Vec<_> =
            self.plugins.iter().map(|(name, plugin)| (name.clone(), plugin.config().max_calls)).collect();
        for (name, threads) in lanes {
            tasks.extend(self.plugins.begin_check(&name, &mut self.queue));
            self.start_steps(&Lane::Plugin(name), threads, unstored, &mut tasks);
        }
        self.start_steps(&Lane::Host, limits::HOST_STEPS, unstored, &mut tasks);
        while self.queue.has_room(&Lane::Hooks, limits::HOOKS)
            && let Some(hook) = self.pauses.begin_hook(self.now)
        {
            let in_flight = InFlight::SnapshotHook(hook.consumer.clone(), hook.op);
            tasks.push(self.queue.launch(in_flight, Work::Hook(hook), false));
        }
        while self.queue.has_room(&Lane::Hooks, limits::HOOKS)
            && let Some(HookRun { hook, volumes, is_retry }) = self.consumers.begin_hook(self.now)
        {
            let in_flight = InFlight::Hook { consumer: hook.consumer.clone(), op: hook.op, volumes };
            tasks.push(self.queue.launch(in_flight, Work::Hook(hook), is_retry));
        }
        self.with_health(|health, parts| health.dispatch(parts, &mut tasks));
        tasks
    }

    fn start_steps(&mut self, lane: &Lane, threads: usize, unstored: &BTreeSet<RecordId>, tasks: &mut Vec<Task>) {
        while let Some(id) = self.queue.pop(lane, threads) {
            let is_stored = !unstored.contains(&id) && !self.is_unsaved(id);
            match self.start_step(id, lane, is_stored) {
                Some(task) => tasks.push(task),
                None => self.workers.mark_stale([id]),
            }
        }
    }

    fn start_step(&mut self, id: RecordId, lane: &Lane, is_stored: bool) -> Option<Task> {
        let mut worker = self.workers.take(id)?;
        let mut steps = worker.next_steps(view!(self, worker));
        // A shutdown goes on without the state disk: the stored mount record names all that it takes down.
        steps.retain(|step| is_stored || (step.is_teardown() && view!(self, worker).must_stop(worker.volume())));
        let Some((step, mut work)) = self.choose(id, &worker, steps).filter(|(_, work)| lane_of(work) == *lane) else {
            self.workers.put(id, worker);
            return None;
        };
        if let Work::Call(call) = &mut work {
            call.send_by = step.needs_lease().then_some(self.trusted_until);
            worker.sources(&step).into_iter().chain([id]).for_each(|volume| self.health.call_begins(volume));
        } else {
            self.workers.set_timer(id, Some(self.now.saturating_add(limits::HUNG_STEP)));
        }
        let in_flight = InFlight::Step { worker: id, lane: lane.clone(), sources: worker.sources(&step) };
        let is_retry = worker.begin(step, work.op(), view!(self, worker));
        self.put_back(id, worker);
        Some(self.queue.launch(in_flight, work, is_retry))
    }

    /// A number that no other task has.
    pub fn task_id(&mut self) -> u64 {
        self.queue.task_id()
    }

    // Outcomes

    pub fn handle(&mut self, news: WorkEvent) {
        match news {
            WorkEvent::Finished { task, outcome } => match self.queue.finish(task) {
                Some(InFlight::Check(plugin)) => self.finish_check(&plugin, task, outcome),
                Some(InFlight::Step { worker, lane, .. }) => self.finish_step(worker, &lane, outcome),
                Some(InFlight::Hook { consumer, op, volumes }) => self.finish_hook(consumer, op, volumes, outcome),
                Some(InFlight::SnapshotHook(consumer, op)) => self.finish_snapshot_hook(&consumer, op, outcome),
                None => self.with_health(|health, parts| health.finish(task, outcome, parts)),
            },
            WorkEvent::Disconnected(plugin) => {
                let failure =
                    Failure::new(Op::Probe, Code::Unavailable, Cause::Disconnected, "it closed the connection");
                self.handle_plugin_failure(&plugin, &failure);
            }
            WorkEvent::Suspect(volume) => {
                self.workers.change(volume).into_iter().for_each(Worker::verify_soon);
            }
        }
    }

    fn finish_check(&mut self, name: &PluginName, task: u64, outcome: Outcome) {
        let Some(event) = self.plugins.finish_check(name, task, outcome, self.now, &mut self.random) else { return };
        if self.plugins.get(name).is_some_and(|plugin| plugin.info().is_some()) {
            self.wake_those(|worker| worker.plugin() == Some(name));
        }
        self.out.presence_changed = true;
        self.out.events.push(event);
    }

    fn handle_plugin_failure(&mut self, name: &PluginName, failure: &Failure) {
        let event = self.plugins.handle_failure(name, failure, self.now, &mut self.random);
        self.out.presence_changed |= event.is_some();
        self.out.events.extend(event);
    }

    fn finish_step(&mut self, id: RecordId, lane: &Lane, outcome: Outcome) {
        self.workers.release_held_back();
        if let (Lane::Plugin(plugin), Err(failure)) = (lane, &outcome) {
            self.handle_plugin_failure(plugin, failure);
        }
        match self.workers.change(id).and_then(|worker| worker.finish(outcome, self.now, &mut self.random)) {
            Some(Finished::Answer(client, outcome)) => self.out.answers.push((client, outcome)),
            Some(Finished::Events(mut events)) => self.out.events.append(&mut events),
            None => {}
        }
    }

    fn finish_hook(&mut self, consumer: ConsumerName, op: Op, volumes: Vec<VolumeId>, outcome: Outcome) {
        self.workers.mark_stale(self.consumers.get(&consumer).into_iter().flat_map(|consumer| consumer.volumes()));
        if op == Op::StartHook {
            self.pauses.presume_hook(&consumer, &self.machine);
        }
        let told = Started { consumer, volumes, boot: Some(self.machine.boot.clone()), unknown: Unknown::new() };
        self.out.events.extend(self.consumers.finish_hook(op, told, outcome, self.now, &mut self.random));
    }

    fn finish_snapshot_hook(&mut self, consumer: &ConsumerName, op: Op, outcome: Outcome) {
        self.workers.mark_stale(self.consumers.get(consumer).into_iter().flat_map(|consumer| consumer.volumes()));
        let (failed, event) = self.pauses.finish_hook(
            (consumer, op, outcome),
            &self.consumers,
            &self.machine,
            self.now,
            &mut self.random,
        );
        self.workers.mark_stale(failed);
        self.out.events.extend(event);
    }

    // Storing

    /// Whether anything waits for a commit.
    pub fn has_unsaved(&self) -> bool {
        self.workers.must_save_any() || self.consumers.unsaved().next().is_some() || self.pauses.has_unsaved()
    }

    pub fn is_unsaved(&self, volume: RecordId) -> bool {
        self.workers.must_save(volume)
    }

    pub fn changes(&self) -> Vec<Change> {
        let of_consumers = self.consumers.unsaved().map(|(name, started)| match started {
            Some(started) => Change::Put(Record::Started(started)),
            None => Change::Delete(Key::Started(name.clone())),
        });
        self.workers.changes().chain(of_consumers).chain(self.pauses.changes()).collect()
    }

    /// [`Self::changes`] have been stored.
    pub fn saved(&mut self) {
        self.workers.saved();
        self.consumers.saved();
        self.pauses.saved();
    }

    /// The records that were assigned are stored, so what they no longer name can be forgotten.
    pub fn prune(&mut self) {
        for id in self.workers.confirm(&self.machine.name) {
            self.queue.set_waiting(id, None, false);
        }
    }

    /// What was assigned since the last [`Self::prune`] could not be stored, and the earlier records are back.
    pub fn cancel_repairs(&mut self) {
        self.workers.cancel_repairs();
    }

    // What the node has to say

    /// The reports that have changed. `None` withdraws one.
    pub fn take_reports(&mut self) -> BTreeMap<RecordId, Option<Arc<Report>>> {
        std::mem::take(&mut self.out.reports)
    }

    pub fn take_answers(&mut self) -> Vec<(u64, Outcome)> {
        std::mem::take(&mut self.out.answers)
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.out.events)
    }

    pub fn take_pools_changed(&mut self) -> bool {
        self.health.take_pools_changed()
    }

    pub fn take_transitions(&mut self) -> Vec<(VolumeId, Transition)> {
        std::mem::take(&mut self.out.transitions)
    }

    /// What this node says about itself, if that may have changed.
    pub fn take_presence(&mut self) -> Option<Presence> {
        // Whether a fenced node is clean can change with any step.
        (std::mem::take(&mut self.out.presence_changed) || self.machine.fence.is_some()).then(|| Presence {
            name: self.machine.name.clone(),
            machine: self.machine.id,
            session: self.machine.session,
            plugins: self.plugins.iter().map(|(name, plugin)| (name.clone(), plugin.status().clone())).collect(),
            can_bind: self.machine.can_bind,
            can_pause: true,
            halting: self.machine.halting,
            cleaned: self.machine.fence.filter(|_| self.machine.synced && self.still_up().is_none()),
            missing_secrets: self.missing_secrets.clone(),
            protocol: PROTOCOL,
            rejoin: false,
            problems: Vec::new(),
            watchdog_fails: false,
        })
    }

    pub fn report(&self, subject: RecordId) -> Option<&Arc<Report>> {
        self.workers.get(subject)?.report()
    }

    pub fn reports(&self) -> impl Iterator<Item = &Arc<Report>> {
        self.workers.iter().filter_map(|(_, worker)| worker.report())
    }

    pub fn has_paused_consumers(&self) -> bool {
        self.pauses.hold_anybody()
    }

    /// The consumers whose `after` hook fails.
    pub fn unresumed(&self) -> impl Iterator<Item = (&ConsumerName, &RetryStatus)> {
        self.pauses.unresumed()
    }

    /// A volume that is still staged, published or bound here, and its name.
    pub fn still_up(&self) -> Option<(VolumeId, &VolumeName)> {
        self.workers.iter().find_map(|(id, worker)| Some((id, worker.mounts().filter(|it| it.is_up())?.name())))
    }

    /// The claim of a container that keeps this volume up.
    pub fn running_container(&self, volume: VolumeId) -> Option<&ConsumerName> {
        let mut claims = self.workers.mounts(volume)?.claims();
        claims.find(|claim| claim.waits_for_container(&self.machine)).map(|claim| claim.consumer())
    }

    /// Whether a plugin may have staged or published anything here.
    pub fn has_plugin_paths(&self) -> bool {
        self.workers.iter().any(|(_, worker)| worker.mounts().is_some_and(VolumeMounts::has_plugin_paths))
    }

    /// The attachment that a volume is staged or published under.
    pub fn attachment(&self, volume: VolumeId) -> Option<Id> {
        self.workers.mounts(volume)?.attachment()
    }

    pub fn attachments(&self) -> impl Iterator<Item = (VolumeId, Id)> {
        self.workers.iter().filter_map(|(id, worker)| Some((id, worker.mounts()?.attachment()?)))
    }

    /// Whether a consumer has the volume mounted.
    pub fn is_in_use(&self, volume: VolumeId) -> bool {
        self.workers.get(volume).is_some_and(|worker| worker.claims().any(|claim| claim.state().is_with_consumer()))
    }

    /// The record that was last assigned.
    pub fn volume(&self, volume: VolumeId) -> Option<&Arc<Volume>> {
        self.workers.get(volume)?.record()
    }

    /// The volumes whose mount record has changed since the last commit.
    pub fn unsaved_volumes(&self) -> impl Iterator<Item = VolumeId> {
        self.workers.unsaved()
    }

    /// The name that a volume had when it came up here. Its record may be gone.
    pub fn name_of(&self, volume: VolumeId) -> Option<&VolumeName> {
        self.workers.mounts(volume).map(VolumeMounts::name)
    }

    /// `None` unless the volume is published here, and its plugin is ready.
    pub fn stats_call(&self, volume: VolumeId) -> Option<PluginCall> {
        let worker = self.workers.get(volume)?;
        worker.tasks(view!(self, worker))?.stats_call()
    }

    pub fn plugins(&self) -> impl Iterator<Item = (&PluginConfig, &PluginStatus)> {
        self.plugins.iter().map(|(_, plugin)| (plugin.config(), plugin.status()))
    }

    pub fn load(&self) -> Vec<Load> {
        let mut host = self.queue.load(None, &[Lane::Host, Lane::Hooks]);
        host.queued += self.consumers.waiting();
        let of_plugin = |name: &PluginName| self.queue.load(Some(name.clone()), &[Lane::Plugin(name.clone())]);
        self.plugins.iter().map(|(name, _)| of_plugin(name)).chain([host]).collect()
    }
}

fn lane_of(work: &Work) -> Lane {
    if let Work::Call(call) = work { Lane::Plugin(call.plugin.clone()) } else { Lane::Host }
}

fn consumer_mount(volume: VolumeId, mounts: &VolumeMounts, claim: &ClaimMount) -> Option<ConsumerMount> {
    let path = claim.bind().path.clone();
    Some(ConsumerMount {
        rank: claim.rank(),
        volume,
        name: mounts.name().clone(),
        path,
        phase: claim.phase()?,
        on_failure: claim.on_failure(),
    })
}
