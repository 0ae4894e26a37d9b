//! One machine: its disk, and an agent that starts, takes turns and dies.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use crate::engine::{Action, ClusterSetup, Engine, Event, Setup};
use crate::model::{
    Change, Id, Key, Manifest, Name, PluginConfig, Process, Record, Store, Survey, Task, Work, WorkNews,
};
use crate::mounts::{Kind, Mount, text};
use crate::plan::{CALL_TIMEOUT, Fault, NODE_TIMEOUT, Plan, SECRET, named};
use crate::plugin::Instance;
use crate::world::{Caller, Due, NEVER, World};

pub struct Machine {
    pub name: Name,
    pub boots: u32,
    pub starts: u32,
    pub agent: Option<Box<Engine>>,
    pub started: Duration,
    pub next_turn: Duration,
    /// The agent's process is stopped until then.
    pub paused_until: Duration,
    /// Turns taken at one instant.
    spins: (Duration, u32),
    pub disk: Disk,
    pub plugins: Vec<Instance>,
    pub has_secret: bool,
    /// What its `volumes_dir` declares.
    pub declared: Option<Manifest>,
    /// It stays off until somebody switches it on.
    pub off: bool,
    pub cut_off: bool,
    /// It was put out of the storage's reach, and the cluster has not taken it back yet.
    pub fenced: bool,
    pub was_fenced: bool,
    pub was_wiped: bool,
    /// Its config has lacked a plugin, so calls may be in flight that the agent no longer counts.
    pub was_misconfigured: bool,
    /// In this boot, an agent died with things that it had tried to store and could not.
    pub lost_notes: bool,
    pub covers: BTreeMap<Rc<str>, Id>,
    /// Staging and target paths that were made and not swept.
    pub directories: BTreeSet<Rc<str>>,
    /// The agent's id for each volume of the array whose mounts the host watches.
    pub watched: BTreeMap<usize, Id>,
    /// Volumes that have lost a mount, and when, by the world's serial number.
    pub unsignalled: Vec<(usize, u64)>,
    /// Consumers that a hook has started, and the volumes that they use.
    pub running: BTreeMap<Name, Vec<usize>>,
    /// The commands of `exec`, and their consumers.
    pub processes: Vec<(Process, Name)>,
}

impl Machine {
    pub fn new(plan: &Plan, node: usize) -> Self {
        Self {
            name: named(&format!("n{node}")),
            boots: 0,
            starts: 0,
            agent: None,
            started: Duration::ZERO,
            next_turn: NEVER,
            paused_until: Duration::ZERO,
            spins: (Duration::ZERO, 0),
            disk: Disk { encodes: plan.encodes, ..Disk::default() },
            plugins: plan.products.iter().map(|product| Instance::new(product, node)).collect(),
            has_secret: true,
            declared: None,
            off: false,
            cut_off: false,
            fenced: false,
            was_fenced: false,
            was_wiped: false,
            was_misconfigured: false,
            lost_notes: false,
            covers: BTreeMap::new(),
            directories: BTreeSet::new(),
            watched: BTreeMap::new(),
            unsignalled: Vec::new(),
            running: BTreeMap::new(),
            processes: Vec::new(),
        }
    }
}

#[derive(Default)]
pub struct Disk {
    pub records: BTreeMap<Key, Record>,
    pub full: bool,
    pub commits: u64,
    /// An agent has lived on after a failed commit, and none has succeeded since.
    behind: bool,
    encodes: bool,
}

/// The disk during one turn.
struct Attempt<'a> {
    disk: &'a mut Disk,
    fails: bool,
    tried: bool,
    shown: Option<String>,
}

pub fn round_trip(record: &Record) -> Record {
    let decoded = record.encode().and_then(|body| Record::decode(&record.key().to_string().parse()?, &body));
    require!(decoded.as_ref() == Ok(record), "a record does not survive its stored form: {record:?}, {decoded:?}");
    record.clone()
}

impl Store for Attempt<'_> {
    fn commit(&mut self, changes: &[Change]) -> Result<(), String> {
        require!(!std::mem::replace(&mut self.tried, true), "two commits in one turn");
        if let Some(shown) = &mut self.shown {
            *shown = crate::trace::changes(changes.iter());
        }
        if self.fails {
            return Err("no space left on device".into());
        }
        self.disk.commits += 1;
        self.disk.behind = false;
        for change in changes {
            match change {
                Change::Put(record) => {
                    let record = if self.disk.encodes { round_trip(record) } else { record.clone() };
                    self.disk.records.insert(record.key(), record)
                }
                Change::Delete(key) => self.disk.records.remove(key),
            };
        }
        Ok(())
    }
}

impl World {
    pub fn configs(&self) -> Vec<PluginConfig> {
        let config = |product: &crate::plan::Product| {
            let mount_dir = PathBuf::from(format!("/run/{}", product.name));
            PluginConfig {
                name: product.name.clone(),
                controller_socket: Some("/csi.sock".into()),
                node_socket: Some("/csi.sock".into()),
                timeout: CALL_TIMEOUT,
                probe_interval: self.plan.probe_interval,
                max_calls: product.max_calls,
                node_local: product.node_local,
                plugin_mount_dir: if product.confined { "/data".into() } else { mount_dir.clone() },
                mount_dir,
            }
        };
        self.plan.products.iter().map(config).collect()
    }

    /// Looks at the stored footprints' mounts, and watches those that are in place.
    fn survey(&mut self, node: usize) -> Survey {
        let machine = &mut self.machines[node];
        let mut survey = Survey { boot: machine.boots.to_string(), can_bind: self.plan.can_bind, ..Survey::default() };
        let mut dead = Vec::new();
        for record in machine.disk.records.values() {
            let Record::Footprint(footprint) = record else { continue };
            let targets = footprint.targets.iter().map(|target| &target.path.host);
            for path in targets.chain(footprint.binds.iter().map(|bind| &bind.path)) {
                if let Some((lun, mount)) = self.mounts.at(node, text(path)) {
                    survey.live.insert(path.clone());
                    machine.watched.insert(lun, footprint.volume);
                    dead.extend(mount.dead.then_some(lun));
                }
            }
        }
        // An agent that finds a mount gone cannot know whether its consumer was ever started.
        for (consumer, luns) in &mut machine.running {
            let is_theirs =
                |mount: &Mount| matches!(&mount.kind, Kind::Bind { consumer: holder, .. } if holder == consumer);
            luns.retain(|lun| self.mounts.on(*lun, node).any(is_theirs));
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
        let setup = Setup {
            node: None,
            host_name: self.machines[node].name.clone(),
            name_prefix: self.plan.name_prefix.then(|| "SN1-".into()),
            claims_dir: "/run/claims".into(),
            plugins: self.configs(),
            cluster: self
                .plan
                .clustered
                .then_some(ClusterSetup { has_fence_command: self.plan.fence_command, node_timeout: NODE_TIMEOUT }),
            records: self.machines[node].disk.records.values().cloned().collect(),
            survey: self.survey(node),
            seed: self.dice.0.number(),
        };
        let engine = Engine::new(setup).unwrap_or_else(|error| violated!("the agent refuses to start: {error}"));
        let machine = &mut self.machines[node];
        (machine.agent, machine.started, machine.next_turn) = (Some(Box::new(engine)), self.now, self.now);
        if let Some(manifest) = machine.declared.clone() {
            self.handle(node, Event::Declared(Ok(manifest)));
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
            machine.lost_notes |= machine.disk.behind;
            machine.watched.clear();
            machine.unsignalled.clear();
            machine.plugins.iter_mut().for_each(|instance| instance.connected = false);
            self.tally.crashes += 1;
            note!(self, node, "the agent is gone");
            self.hang_up(node);
        }
        self.schedule(away, Due::AgentStart(node));
    }

    /// The power goes, and with it every process and mount.
    pub fn cut_power(&mut self, node: usize, away: Duration) {
        note!(self, node, "the power goes");
        self.kill_agent(node, away);
        self.cut_calls_short(node, None);
        self.mounts.paths(node).iter().for_each(|path| self.mounts.remove(node, path));
        self.array.luns.iter_mut().for_each(|lun| lun.forgotten.retain(|other| *other != node));
        let machine = &mut self.machines[node];
        machine.boots += 1;
        machine.lost_notes = false;
        machine.covers.clear();
        machine.running.clear();
        machine.processes.clear();
    }

    fn crash(&mut self, node: usize) {
        let away = self.dice.span(Duration::from_secs(5));
        if self.dice.one_in(4) { self.cut_power(node, away) } else { self.kill_agent(node, away) }
    }

    pub fn handle(&mut self, node: usize, event: Event) {
        note!(self, node, "<- {}", crate::trace::event(&event));
        let late = if self.strikes(Fault::LateTurn) { Duration::from_millis(20) } else { Duration::ZERO };
        let machine = &mut self.machines[node];
        let Some(engine) = &mut machine.agent else { return };
        engine.handle(self.now - machine.started, event);
        machine.next_turn = machine.next_turn.min(self.now + late);
    }

    pub fn turn(&mut self, node: usize) {
        let crashes = self.strikes(Fault::CrashAtCommit);
        let fails = self.strikes(Fault::FailedCommit) || (crashes && self.dice.one_in(2));
        let machine = &mut self.machines[node];
        let Some(engine) = &mut machine.agent else { return };
        machine.spins = (self.now, if machine.spins.0 == self.now { machine.spins.1 + 1 } else { 0 });
        require!(machine.spins.1 < 1000 + 10 * self.plan.volumes.len() as u32, "the engine spins");
        let (fails, shown) = (fails || machine.disk.full, self.trace.is_some().then(String::new));
        let mut attempt = Attempt { disk: &mut machine.disk, fails, tried: false, shown };
        let actions = engine.turn(self.now - machine.started, &mut attempt);
        let Attempt { tried, shown, .. } = attempt;
        machine.next_turn = engine.next_deadline().map_or(NEVER, |deadline| self.now.max(machine.started + deadline));
        self.tally.turns += 1;
        if tried {
            note!(self, node, "{}{}", if fails { "fails to commit" } else { "commits" }, shown.unwrap_or_default());
            if crashes {
                return self.crash(node);
            }
            self.machines[node].disk.behind |= fails;
        }
        if self.watchful && self.dice.one_in(4) {
            self.check_reported_mounts(node);
        }
        for action in actions {
            if !matches!(action, Action::Tell(_)) && self.strikes(Fault::CrashAtAction) && self.dice.one_in(2) {
                return self.crash(node);
            }
            note!(self, node, "-> {}", crate::trace::action(&action));
            self.act(self.caller(node), action);
            if self.machines[node].agent.is_none() {
                return;
            }
        }
    }

    fn act(&mut self, caller: Caller, action: Action) {
        match action {
            Action::Run(Task { id, work: Work::Call(request) }) => self.send_call(caller, id, *request),
            Action::Run(task) => {
                let takes = match task.work {
                    Work::Hook(_) | Work::Fence(_) => self.latency(Fault::SlowHook, Duration::from_secs(30)),
                    _ => self.latency(Fault::SlowHost, Duration::from_secs(5)),
                };
                self.schedule(takes, Due::Work(caller, Box::new(task)));
            }
            Action::Answer { client, answer } => self.answered(caller.node, client, answer),
            Action::Etcd(message) => self.send_to_etcd(caller, message),
            Action::Tell(_) => self.tally.log_lines += 1,
            Action::SealedSecrets(_) => {}
            Action::CheckSecrets(mut names) => {
                names.retain(|name| name.as_str() != SECRET || !self.machines[caller.node].has_secret);
                self.post(caller, Duration::from_millis(1), Event::SecretsMissing(names));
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

    /// Does a task that is not a CSI call, and tells the agent.
    pub fn work(&mut self, caller: Caller, task: Task) {
        let node = caller.node;
        let outcome = match &task.work {
            Work::Handshake(plugin) => self.handshake(node, plugin),
            Work::Probe(plugin) => self.probe(node, plugin),
            Work::Host(work) => self.do_host_work(node, work),
            Work::Hook(hook) => self.run_hook(node, hook),
            Work::Fence(name) => self.run_fence_command(name),
            Work::Call(_) => unreachable!("calls are sent at once"),
        };
        if let Work::Host(crate::model::HostWork::Verify { volume, .. }) = &task.work {
            let Machine { unsignalled, watched, .. } = &mut self.machines[node];
            unsignalled.retain(|(lun, _)| watched.get(lun) != Some(volume));
        }
        self.deliver(caller, Event::Work(WorkNews::Finished { task: task.id, outcome }));
    }
}
