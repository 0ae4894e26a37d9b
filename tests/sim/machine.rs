//! One machine: its disk, and an agent that starts, takes turns and dies.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use crate::disk::{Attempt, Disk, Ending};
use crate::engine::{Action, ClusterSetup, Engine, Input, Setup};
use crate::health::Repair;
use crate::hooks::Hooks;
use crate::model::{
    ConsumerName, HostWork, Manifest, NodeName, PluginConfig, Process, Record, Survey, Task, VolumeId, Work, WorkEvent,
};
use crate::mounts::text;
use crate::plan::{CALL_TIMEOUT, Fault, NODE_TIMEOUT, Plan, RESTART_GRACE, SECRET, named};
use crate::plugin::Instance;
use crate::protection::EPOCH;
use crate::quiescing::HOOK_TIMEOUT;
use crate::threads::Threads;
use crate::watchdog::{Tick, Watchdog};
use crate::world::{Caller, Due, NEVER, World};

pub struct Machine {
    pub name: NodeName,
    pub boots: u32,
    pub starts: u32,
    pub agent: Option<Box<Engine>>,
    pub started: Duration,
    pub clock_rate: u128,
    pub watchdog: Watchdog,
    /// Its agent has been sent SIGTERM.
    pub is_stopping: bool,
    /// Since when its record has not been active, and when its agent last wrote to etcd.
    pub closed_at: Option<Duration>,
    pub last_written: Duration,
    pub next_turn: Duration,
    /// When it was last set, and to what.
    pub wall_clock: (Duration, Duration),
    /// The agent's process is stopped until then.
    pub paused_until: Duration,
    /// The agent has been told something since its last turn.
    pub has_news: bool,
    /// Turns taken at one instant.
    spins: (Duration, u32),
    pub disk: Disk,
    pub plugins: Vec<Instance>,
    /// The agent's threads for each plugin.
    pub threads: Vec<Threads>,
    pub has_secret: bool,
    /// What its `volumes_dir` declares.
    pub declared: Option<Manifest>,
    /// It stays off until somebody switches it on.
    pub off: bool,
    pub cut_off: bool,
    /// It was put out of the storage's reach, and the cluster has not taken it back yet.
    pub fenced: bool,
    /// When the cluster last took it back: zero if it was never fenced.
    pub fenced_until: u64,
    pub was_wiped: bool,
    pub covers: BTreeMap<Rc<str>, VolumeId>,
    /// Staging and target paths that were made and not swept, and the array's volume that each was for.
    pub directories: BTreeMap<Rc<str>, Option<usize>>,
    /// The agent's id for each volume of the array whose mounts the host watches.
    pub watched: BTreeMap<usize, VolumeId>,
    /// Volumes that have lost a mount, and that no check has told the agent of.
    pub unsignalled: Vec<usize>,
    pub hooks: Hooks,
    pub repairs: Vec<Repair>,
    /// The commands of `exec`, and their consumers.
    pub processes: Vec<(Process, ConsumerName)>,
}

impl Machine {
    pub fn new(plan: &Plan, node: usize) -> Self {
        Self {
            name: named(&format!("n{node}")),
            boots: 0,
            starts: 0,
            agent: None,
            started: Duration::ZERO,
            clock_rate: plan.clock_rates[node],
            watchdog: Watchdog::default(),
            is_stopping: false,
            closed_at: None,
            last_written: Duration::ZERO,
            next_turn: NEVER,
            wall_clock: (Duration::ZERO, EPOCH),
            paused_until: Duration::ZERO,
            spins: (Duration::ZERO, 0),
            disk: Disk::new(plan.encodes),
            has_news: false,
            threads: Vec::new(),
            plugins: plan.products.iter().map(|product| Instance::new(product, node)).collect(),
            has_secret: true,
            declared: None,
            off: false,
            cut_off: false,
            fenced: false,
            fenced_until: 0,
            was_wiped: false,
            covers: BTreeMap::new(),
            directories: BTreeMap::new(),
            watched: BTreeMap::new(),
            unsignalled: Vec::new(),
            hooks: Hooks::default(),
            repairs: Vec::new(),
            processes: Vec::new(),
        }
    }
}

impl World {
    pub fn configs(&self) -> Vec<PluginConfig> {
        let config = |product: &crate::plan::Product| {
            let mount_dir = PathBuf::from(format!("/run/{}", product.name));
            PluginConfig {
                local_dir: None,
                name: product.name.clone(),
                controller_socket: Some("/csi.sock".into()),
                node_socket: Some("/csi.sock".into()),
                timeout: CALL_TIMEOUT,
                probe_interval: self.plan.probe_interval,
                max_calls: product.max_calls,
                node_local: product.node_local,
                extra_create_metadata: false,
                plugin_mount_dir: if product.confined { "/data".into() } else { mount_dir.clone() },
                mount_dir,
            }
        };
        self.plan.products.iter().map(config).collect()
    }

    /// Looks at the stored mount records' mounts, and watches those that are in place.
    fn survey(&mut self, node: usize) -> Survey {
        let machine = &mut self.machines[node];
        let mut survey = Survey { boot: machine.boots.to_string(), can_bind: self.plan.can_bind, ..Survey::default() };
        let mut dead = Vec::new();
        for record in machine.disk.records.values() {
            let Record::Mount(mount_record) = record else { continue };
            let targets = mount_record.targets.iter().map(|target| &target.path.host);
            for path in targets.chain(mount_record.binds.iter().map(|bind| &bind.path)) {
                if let Some((lun, mount)) = self.mounts.at(node, text(path)) {
                    survey.live.insert(path.clone());
                    machine.watched.insert(lun, mount_record.volume);
                    dead.extend((!mount.works()).then_some(lun));
                }
            }
        }
        // An agent that finds a mount gone cannot know whether its consumer was ever started.
        for (consumer, luns) in &mut machine.hooks.services {
            luns.retain(|lun| self.mounts.on(*lun, node).any(|mount| mount.is_for(consumer)));
        }
        dead.into_iter().for_each(|lun| self.lose(node, lun));
        survey
    }

    pub fn start_agent(&mut self, node: usize) {
        if self.machines[node].agent.is_some() || self.machines[node].off {
            return;
        }
        note!(self, node, "the agent starts");
        self.machines[node].starts += 1;
        self.machines[node].threads = self.configs().into_iter().map(Threads::new).collect();
        let setup = Setup {
            hook_timeout: HOOK_TIMEOUT,
            health: self.health_config(),
            node: None,
            host_name: self.machines[node].name.clone(),
            name_prefix: self.plan.name_prefix.then(|| "SN1-".into()),
            claims_dir: "/run/claims".into(),
            plugins: self.configs(),
            cluster: self.plan.clustered.then_some(ClusterSetup {
                has_fence_command: self.plan.fence_command,
                node_timeout: NODE_TIMEOUT,
                watchdog_timeout: self.plan.watchdogs[node].then_some(self.plan.told_timeout),
                restart_grace: RESTART_GRACE,
                rejoin: self.plan.rejoin,
                import_volumes: true,
            }),
            records: self.machines[node].disk.records.values().cloned().collect(),
            survey: self.survey(node),
            seed: self.dice.0.number(),
        };
        let engine = Engine::new(setup).unwrap_or_else(|error| violated!("the agent refuses to start: {error}"));
        let machine = &mut self.machines[node];
        (machine.agent, machine.started, machine.next_turn) = (Some(Box::new(engine)), self.now, self.now);
        machine.has_news = true;
        if let Some(manifest) = machine.declared.clone() {
            self.handle(node, Input::Declared(Ok(manifest)));
        }
        if self.plan.clustered {
            self.connect_to_etcd(node);
        }
    }

    /// The process ends. Init starts another after `away`.
    pub fn kill_agent(&mut self, node: usize, away: Duration) {
        let machine = &mut self.machines[node];
        if machine.agent.take().is_some() {
            (machine.next_turn, machine.paused_until) = (NEVER, Duration::ZERO);
            machine.starts += 1;
            machine.is_stopping = false;
            machine.disk.end_doubt(self.dice.one_in(2));
            for record in machine.disk.records.values().filter(|_| machine.disk.behind) {
                if let Record::Started(started) = record {
                    machine.hooks.misremembered.insert(started.consumer.clone());
                }
            }
            machine.threads.clear();
            machine.watched.clear();
            machine.unsignalled.clear();
            machine.plugins.iter_mut().for_each(|instance| instance.connected = false);
            self.tally.crashes += 1;
            note!(self, node, "the agent is gone");
            self.close_watchdog(node);
            self.hang_up(node);
            self.settle_commands();
        }
        self.schedule(away, Due::AgentStart(node));
    }

    /// The power goes, and with it every process and mount.
    pub fn cut_power(&mut self, node: usize, away: Duration) {
        note!(self, node, "the power goes");
        self.kill_agent(node, away);
        self.cut_calls_short(node, None);
        self.mounts.paths(node).iter().for_each(|path| self.mounts.remove(node, path));
        self.mounts.copies.retain(|(_, copy)| copy.node != node);
        self.array.luns.iter_mut().for_each(|lun| lun.forgotten.retain(|other| *other != node));
        let machine = &mut self.machines[node];
        machine.boots += 1;
        machine.watchdog = Watchdog::default();
        machine.covers.clear();
        machine.hooks = Hooks::default();
        machine.processes.clear();
    }

    fn crash(&mut self, node: usize) {
        let away = self.dice.span(Duration::from_secs(5));
        if self.dice.one_in(4) { self.cut_power(node, away) } else { self.kill_agent(node, away) }
    }

    pub fn handle(&mut self, node: usize, event: Input) {
        note!(self, node, "<- {}", crate::trace::event(&event));
        let late = if self.strikes(Fault::LateTurn) { Duration::from_millis(20) } else { Duration::ZERO };
        if let Input::Configured(Ok(configs)) = &event {
            self.configure_threads(node, configs);
        }
        let now = self.agent_time(node);
        let machine = &mut self.machines[node];
        let Some(engine) = &mut machine.agent else { return };
        if let Input::Work(WorkEvent::Finished { task, .. }) = &event {
            machine.threads.iter_mut().for_each(|threads| threads.note_reported(*task));
        }
        machine.has_news = true;
        engine.handle(now, event);
        machine.next_turn = machine.next_turn.min(self.now + late);
    }

    pub fn turn(&mut self, node: usize) {
        let crashes = self.strikes(Fault::CrashAtCommit);
        let ending = self.ending_of_commit(node, crashes);
        let now = self.agent_time(node);
        let wall_clock = self.wall_clock(node);
        let machine = &mut self.machines[node];
        let Some(engine) = &mut machine.agent else { return };
        machine.spins = (self.now, if machine.spins.0 == self.now { machine.spins.1 + 1 } else { 0 });
        require!(machine.spins.1 < 1000 + 10 * self.plan.volumes.len() as u32, "the engine spins");
        machine.has_news = false;
        let mut attempt = Attempt { disk: &mut machine.disk, ending, changes: None };
        engine.handle(self.now - machine.started, Input::WallClock(wall_clock));
        let actions = engine.turn(now, &mut attempt);
        let changes = attempt.changes;
        let (deadline, started) = (engine.next_deadline(), machine.started);
        self.machines[node].next_turn = deadline.map_or(NEVER, |at| self.now.max(started + self.real_span(node, at)));
        self.tally.turns += 1;
        if let Some(changes) = changes {
            note!(self, node, "commit: {ending:?}{}", crate::trace::changes(changes.iter()));
            if ending != Ending::Failed {
                let now = self.serial();
                changes.iter().for_each(|change| self.ledger.note_stored(change, now));
            }
            if crashes {
                return self.crash(node);
            }
            self.machines[node].disk.behind |= ending != Ending::Stored;
        }
        for action in &actions {
            if let Action::Tell(event) = action {
                self.note_event(node, event);
            }
        }
        if self.watchful && self.dice.one_in(4) {
            self.check_reported_mounts(node);
        }
        for action in actions {
            if !matches!(action, Action::Tell(_) | Action::TellProblem(..) | Action::Transition(..))
                && self.strikes(Fault::CrashAtAction)
                && self.dice.one_in(2)
            {
                return self.crash(node);
            }
            note!(self, node, "-> {}", crate::trace::action(&action));
            self.act(self.caller(node), action);
            if self.machines[node].agent.is_none() {
                return;
            }
        }
    }

    fn ending_of_commit(&mut self, node: usize, crashes: bool) -> Ending {
        if let Some(ending) = self.commit_ending {
            ending
        } else if self.machines[node].disk.full || self.strikes(Fault::FailedCommit) || (crashes && self.dice.one_in(2))
        {
            Ending::Failed
        } else if self.strikes(Fault::FailedSync) {
            Ending::InDoubt
        } else {
            Ending::Stored
        }
    }

    fn begin_task(&mut self, caller: Caller, task: Task) {
        let takes = match &task.work {
            Work::Call(_) | Work::Handshake(_) | Work::Probe(_) => return self.enqueue(caller, task),
            Work::Hook(hook) => {
                self.begin_hook(caller, hook);
                self.latency(Fault::SlowHook, Duration::from_secs(30))
            }
            Work::Fence(name) => {
                if self.plan.is_pair() {
                    self.check_fence_helps(self.node_named(name));
                }
                self.latency(Fault::SlowHook, Duration::from_secs(30))
            }
            Work::Host(_) => self.latency(Fault::SlowHost, Duration::from_secs(5)),
        };
        self.schedule(takes, Due::Work(caller, Box::new(task), self.informed(caller.node)));
    }

    fn act(&mut self, caller: Caller, action: Action) {
        match action {
            Action::Run(task) => self.begin_task(caller, task),
            Action::Answer { client, answer } => self.answered(caller.node, client, answer),
            Action::Etcd(message) => self.send_to_etcd(caller, message),
            Action::Tell(_) | Action::TellProblem(..) => self.tally.log_lines += 1,
            Action::SealedSecrets(_) => {}
            Action::CheckSecrets(mut names) => {
                names.retain(|name| name.as_str() != SECRET || !self.machines[caller.node].has_secret);
                self.post(caller, Duration::from_millis(1), Input::SecretsMissing(names));
            }
            Action::Transition(_, transition) => self.transitions.add(transition, 1),
            Action::Watchdog(order) => self.schedule(Duration::ZERO, Due::Watchdog(Tick::Order(caller, order))),
            Action::Exit if self.machines[caller.node].is_stopping => {
                let away = self.dice.span(RESTART_GRACE * 2);
                self.kill_agent(caller.node, away);
                if !self.etcd.links[caller.node].partitioned {
                    self.revoke_leases(caller.node);
                }
            }
            Action::Exit => {
                let left = self.mounts.paths(caller.node);
                let counts =
                    |path: &Rc<str>| self.mounts.at(caller.node, path).is_some_and(|(lun, _)| !self.is_moot(lun));
                require!(!left.iter().any(counts), "a shutdown is complete with mounts left: {left:?}");
                let away = self.dice.span(Duration::from_secs(60));
                self.cut_power(caller.node, away);
            }
        }
    }

    /// Does a task that needs no plugin, and tells the agent. Of a dead agent's tasks, only its hooks go on.
    pub fn work(&mut self, caller: Caller, task: Task, informed: u64) {
        let node = caller.node;
        let outcome = match &task.work {
            Work::Hook(hook) => self.end_hook(caller, hook),
            _ if !self.is_alive(caller) => return,
            Work::Host(work) => self.do_host_work(node, work, informed),
            Work::Fence(name) => self.run_fence_command(name),
            Work::Call(_) | Work::Handshake(_) | Work::Probe(_) => unreachable!("a plugin's threads do these"),
        };
        if let Work::Host(HostWork::Verify { volume, .. }) = &task.work {
            let Machine { unsignalled, watched, .. } = &mut self.machines[node];
            unsignalled.retain(|lun| watched.get(lun) != Some(volume));
        }
        if self.plan.is_pair() {
            self.check_writers();
        }
        self.report(caller, task.id, outcome);
    }
}
