//! The seeds of an HA pair: consumers that write and may run anywhere, watchdogs, drifting clocks and restores of etcd.
//!
//! Nobody makes a fence true beforehand here, and most plugins have no attach step, so only berth keeps writers apart.

use std::time::Duration;

use crate::engine::Input;
use crate::model::{
    AgentState, Ask, ClaimState, Feature, Key, MountSpec, NodeRecord, NodeVerb, Record, Request, RestorePhase, Scope,
    Sharing, Source, Standing, View, WaitOptions,
};
use crate::plan::{Consumer, Dice, Fault, Mishap, NODE_TIMEOUT, Plan, RESTART_GRACE, WATCHDOG_TIMEOUT, named};
use crate::run::LULL;
use crate::user::{PATIENT, Verb, mount_request};
use crate::watchdog::PARTS;
use crate::world::{Due, World};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Befall(Mishap),
    /// The agent is frozen, and killed just before its watchdog would reset the machine.
    FreezeAndKill,
    CrashLoop,
    Restart,
    Shutdown,
    Move,
    Drain,
    Maintain,
    /// The operator fences a node that is plainly alive.
    FenceLive,
    Activate,
    BackUp,
    Restore,
    AcceptRestore,
}

const SECOND: Duration = Duration::from_secs(1);
const BRIEF: WaitOptions = WaitOptions { timeout: Duration::from_secs(60), until_done: false };

impl Plan {
    pub fn pair(dice: &mut Dice) -> Self {
        use Event::*;
        let mut plan = Self::quiet(dice.pick(&[2, 2, 3]));
        plan.fence_command = dice.one_in(3);
        plan.rejoin = dice.one_in(2);
        plan.encodes = dice.one_in(32);
        plan.watchdogs = (0..plan.nodes).map(|_| !dice.one_in(5)).collect();
        // The manual allows two clocks to differ by 3%.
        plan.clock_rates = (0..plan.nodes).map(|_| PARTS - 15 + dice.pick(&[0, 15, 30])).collect();
        let has_restores = dice.one_in(3);
        if !dice.one_in(3) || has_restores {
            plan.products[0].controller.iter_mut().for_each(|features| features.retain(|it| *it != Feature::Attach));
        }
        for name in &["home", "media"][..1 + dice.below(2)] {
            plan.add_volume(name, Scope::Single, Sharing::All);
        }
        for name in &["afp", "dlna", "nfs"][..1 + dice.below(3)] {
            plan.consumers.push(Consumer { name: named(name), has_hook: !dice.one_in(4), asks_for_repair: false });
        }
        for fault in [Fault::CrashAtCommit, Fault::CrashAtAction, Fault::HookFails, Fault::SlowHook, Fault::SlowCall] {
            plan.odds[fault as usize] = dice.pick(&[0, 0, 10, 30]);
        }
        for fault in [Fault::ErrorAfterEffect, Fault::UnknownCommit, Fault::SlowEtcd, Fault::FailedCommit] {
            plan.odds[fault as usize] = dice.pick(&[0, 0, 0, 30]);
        }
        plan.odds[Fault::PauseBeforeCall as usize] = dice.pick(&[0, 2, 30]);
        let mishaps = [Mishap::Partition, Mishap::Pause, Mishap::Death, Mishap::Crash, Mishap::WatchBreaks].map(Befall);
        let others = [FreezeAndKill, CrashLoop, Restart, Shutdown, Move, Move, Drain, Maintain, FenceLive];
        plan.events = mishaps.into_iter().chain(others).filter(|_| dice.one_in(2)).collect();
        plan.events.extend([Befall(Mishap::Partition), Activate, Activate]);
        if has_restores {
            plan.events.extend([BackUp, Move, Restore, Restore, AcceptRestore, AcceptRestore]);
        }
        plan.steps = 8 + dice.below(16);
        plan
    }
}

impl World {
    pub fn live_as_pair(&mut self) {
        note!(self, 0, "{:?}", self.plan);
        self.start_services();
        self.back_up_etcd();
        self.stormy = true;
        for _ in 0..self.plan.steps {
            let event = self.dice.pick(&self.plan.events);
            self.happen(event);
            let pause = if self.dice.one_in(2) { NODE_TIMEOUT * 3 } else { self.dice.span(NODE_TIMEOUT * 2) };
            self.run_for(pause);
        }
        self.calm_pair();
        self.check_services_run();
    }

    /// The third consumer shares the volumes of the other two.
    pub fn start_services(&mut self) {
        self.watchful = false;
        self.run_for(SECOND);
        for owner in 0..self.plan.volumes.len() {
            let request = self.create(owner, Verb::Create);
            self.succeed(request);
        }
        for (number, consumer) in self.plan.consumers.clone().into_iter().enumerate() {
            let volumes = self.plan.volumes.iter().enumerate();
            let its = volumes.filter(|(index, _)| number == 2 || *index == number % self.plan.volumes.len());
            let specs = its.map(|(_, (name, _))| MountSpec::new(Source::Volume(name.clone()), false, None)).collect();
            let request = Request::Mount { mount_request: mount_request(consumer.name, None, specs), queue: true };
            self.ask(0, Ask::Change(request), PATIENT);
            self.run_for(SECOND);
        }
    }

    fn tell(&mut self, request: Request) {
        let reaches_etcd = |node: &usize| self.machines[*node].agent.is_some() && !self.etcd.links[*node].partitioned;
        if let Some(node) = (0..self.plan.nodes).find(reaches_etcd) {
            self.ask(node, Ask::Change(request), BRIEF);
        }
    }

    fn tell_of(&mut self, node: usize, verb: NodeVerb) {
        self.tell(Request::Node { name: self.machines[node].name.clone(), verb });
    }

    pub fn happen(&mut self, event: Event) {
        let serving = (0..self.plan.nodes).find(|node| self.writes_to_any(*node));
        let node = serving.filter(|_| !self.dice.one_in(3)).unwrap_or_else(|| self.any_node());
        note!(self, node, "event: {event:?}");
        match event {
            Event::Befall(Mishap::Partition) => {
                self.etcd.links[node].partitioned = true;
                let lasts = NODE_TIMEOUT * self.dice.pick(&[1, 2, 4, 8]) + self.dice.span(NODE_TIMEOUT);
                self.schedule(lasts, Due::Relief(node, Mishap::Partition));
            }
            Event::Befall(mishap) => self.befall(node, mishap),
            Event::FreezeAndKill => self.freeze_and_kill(node),
            Event::CrashLoop => {
                for _ in 0..2 + self.dice.below(20) {
                    self.kill_agent(node, SECOND);
                    let lives = self.dice.span(WATCHDOG_TIMEOUT);
                    self.run_for(SECOND + lives);
                }
            }
            Event::Restart => self.stop_agent(node),
            Event::Shutdown => drop(self.ask(node, Ask::Shutdown, BRIEF)),
            Event::Move => {
                let consumer = self.dice.pick(&self.plan.consumers).name;
                self.tell(Request::Move { consumer, node: None });
            }
            Event::Drain => self.tell_of(node, NodeVerb::Drain { force: false }),
            Event::Maintain => self.tell_of(node, NodeVerb::Maintain { duration_ms: 200_000 }),
            Event::FenceLive => self.fence_live(node),
            Event::Activate => self.activate_all(),
            Event::BackUp => self.back_up_etcd(),
            Event::Restore => self.restore_if_noticed(),
            Event::AcceptRestore => self.tell(Request::AcceptRestore),
        }
    }

    /// SIGTERM.
    pub fn stop_agent(&mut self, node: usize) {
        if self.machines[node].agent.is_some() {
            self.machines[node].is_stopping = true;
            self.deliver(self.caller(node), Input::Stop);
        }
    }

    /// Cut off, its last feeds come as late as they can, and it never gets to stop a consumer.
    fn freeze_and_kill(&mut self, node: usize) {
        self.etcd.links[node].partitioned = true;
        self.schedule(NODE_TIMEOUT * 8, Due::Relief(node, Mishap::Partition));
        let caller = self.caller(node);
        let lease_end = self.etcd.links[node].lease.and_then(|lease| self.etcd.end_of(lease));
        self.run_for(lease_end.unwrap_or_default().saturating_sub(self.now + SECOND / 200));
        if !self.is_alive(caller) {
            return;
        }
        if let Some(left) = self.pause_left(node) {
            self.run_for(left);
        }
        self.machines[node].paused_until = self.now + NODE_TIMEOUT * 2;
        self.run_for(self.reset_time(node).unwrap_or_default().saturating_sub(self.now + SECOND / 10));
        if self.is_alive(caller) {
            self.kill_agent(node, NODE_TIMEOUT);
        }
    }

    /// The fence is the operator's word if the node falls silent, so nothing else happens until it has taken effect.
    fn fence_live(&mut self, node: usize) {
        self.stormy = false;
        self.run_for(NODE_TIMEOUT);
        let machine = &self.machines[node];
        let is_leaving = machine.is_stopping || self.is_shutting_down(node);
        let is_present = self.etcd.get(&Key::Presence(machine.name.clone())).is_some();
        let is_calm = self.is_cluster_at_rest() && self.open_restore().is_none();
        if machine.agent.is_some() && is_present && !is_leaving && is_calm {
            self.tell_of(node, NodeVerb::Fence);
            self.run_for(NODE_TIMEOUT * 3);
        }
        self.stormy = true;
    }

    fn is_shutting_down(&self, node: usize) -> bool {
        self.ledger.commands.iter().any(|command| command.to == self.caller(node) && command.ask == Ask::Shutdown)
    }

    fn activate_all(&mut self) {
        for node in 0..self.plan.nodes {
            self.rejoin(node);
            if self.node_record(node).is_some_and(|it| it.standing != Standing::Active || it.maintenance.is_some()) {
                self.tell_of(node, NodeVerb::Activate);
            }
        }
    }

    fn node_record(&self, node: usize) -> Option<&NodeRecord> {
        match self.etcd.get(&Key::Node(self.machines[node].name.clone()))? {
            Record::Node(record) => Some(record),
            _ => None,
        }
    }

    pub fn open_restore(&self) -> Option<RestorePhase> {
        match self.etcd.get(&Key::EtcdRestore)? {
            Record::EtcdRestore(restore) => Some(restore.phase).filter(|phase| *phase != RestorePhase::Done),
            _ => None,
        }
    }

    /// A restore that no reachable node can tell is the stated limit, and the only one that is left out. A node can if
    /// its own disk has seen a later revision; its agent need not have been running.
    fn restore_if_noticed(&mut self) {
        self.stormy = false;
        self.run_for(NODE_TIMEOUT);
        let can_tell = |node: &usize| {
            let machine = &self.machines[*node];
            let has_seen_more = matches!(machine.disk.records.get(&Key::History),
                Some(Record::History(mark)) if mark.revision > self.etcd.backup_revision());
            let is_staying = !machine.is_stopping && !self.is_shutting_down(*node);
            let is_reached = !self.etcd.links[*node].partitioned && self.pause_left(*node).is_none();
            has_seen_more && is_reached && is_staying && machine.agent.is_some()
        };
        if let Some(witness) = (0..self.plan.nodes).find(can_tell) {
            if self.dice.one_in(3) {
                self.kill_agent(witness, Duration::ZERO);
            }
            self.restore_etcd();
            self.run_for(SECOND);
            require!(self.open_restore().is_some(), "a restore goes unnoticed");
        }
        self.stormy = true;
    }

    fn calm_pair(&mut self) {
        note!(self, 0, "=== the faults stop");
        self.stormy = false;
        (0..self.plan.nodes).for_each(|node| self.relieve(node, Mishap::Partition));
        for _ in 0..3 {
            self.run_for(NODE_TIMEOUT * 10);
            for node in 0..self.plan.nodes {
                if self.is_shutting_down(node) {
                    self.cut_power(node, SECOND);
                }
                self.rejoin(node);
            }
            self.run_for(NODE_TIMEOUT);
            self.tell(Request::AcceptRestore);
            self.run_for(SECOND * 5);
            self.activate_all();
            self.end_hookless_consumers();
            if self.run_until(LULL / 2, |world| world.services_run().is_ok() && world.is_cluster_at_rest()) {
                return;
            }
        }
    }

    /// A consumer without a hook holds up a move or a drain until it lets go, as it does at a reboot.
    fn end_hookless_consumers(&mut self) {
        let volumes = self.stored_volumes();
        let claims = volumes.iter().flat_map(|volume| &volume.claims);
        for claim in
            claims.filter(|claim| claim.moving_to.is_some() && !self.has_hook(&claim.consumer)).collect::<Vec<_>>()
        {
            self.cut_power(self.node_named(&claim.node), SECOND);
        }
    }

    fn check_services_run(&self) {
        self.services_run().unwrap_or_else(|what| violated!("{what}"));
    }

    fn services_run(&self) -> Result<(), String> {
        if self.machines.iter().any(|machine| machine.agent.is_none()) || self.open_restore().is_some() {
            return Err("the cluster does not come back".into());
        }
        let view = self.view(0);
        let claims: Vec<_> = view.volumes("").flat_map(|volume| view.claims(volume)).collect();
        for Consumer { name, has_hook, .. } in &self.plan.consumers {
            let mut its = claims.iter().filter(|claim| claim.consumer == *name).peekable();
            let running = self.machines.iter().filter(|machine| machine.hooks.services.contains_key(name)).count();
            let is_misremembered = self.machines.iter().any(|machine| machine.hooks.misremembered.contains(name));
            let is_started = running == usize::from(*has_hook) || is_misremembered;
            if its.peek().is_none() || !its.all(|claim| claim.state == ClaimState::Mounted) || !is_started {
                return Err(format!("a service does not run in one place: {name} {:?}", view.problems()));
            }
        }
        Ok(())
    }

    // The rules

    /// A consumer with a hook writes from its start to its stop. One without writes while it has its bind, and goes on
    /// if that is taken from it for want of a lease.
    pub fn writes_to(&self, node: usize, lun: usize) -> bool {
        let machine = &self.machines[node];
        let is_hookless = |mount: &crate::mounts::Mount| mount.user().1.is_some_and(|it| !self.has_hook(it));
        machine.hooks.services.values().any(|luns| luns.contains(&lun))
            || machine.hooks.unstopped.contains(&lun)
            || self.mounts.on(lun, node).any(is_hookless)
    }

    fn writes_to_any(&self, node: usize) -> bool {
        (0..self.array.luns.len()).any(|lun| self.writes_to(node, lun))
    }

    pub fn check_writers(&self) {
        for lun in 0..self.array.luns.len() {
            let writers = (0..self.plan.nodes).filter(|node| self.writes_to(*node, lun)).count();
            require!(writers <= 1, "a single-node volume has two writers: {}", self.array.luns[lun].id);
        }
    }

    /// Called for each write of a node's record.
    pub fn check_takeover(&mut self, record: &NodeRecord) {
        let node = self.node_named(&record.name);
        if record.standing == Standing::Active {
            self.machines[node].closed_at = None;
        } else {
            self.machines[node].closed_at.get_or_insert(self.now);
        }
        // A fence that a backup has put back is no decision.
        if record.is_shut_out() && !self.node_record(node).is_some_and(NodeRecord::is_shut_out) {
            self.tally.fences += 1;
            let has_volumes = self.stored_volumes().iter().any(|volume| volume.attachment(&record.name).is_some());
            require!(
                !has_volumes || !self.writes_to_any(node),
                "a node is taken over while it writes: {}",
                record.name
            );
        }
    }

    /// Called as the fence command starts. The leader's view may be as old as a slow watch makes it.
    pub fn check_fence_helps(&self, victim: usize) {
        let was_active = |node: usize| self.machines[node].closed_at.is_none_or(|at| self.now < at + NODE_TIMEOUT);
        let has_successor = (0..self.plan.nodes).any(|node| node != victim && was_active(node));
        require!(has_successor, "a fence command powers off the only node that can serve");
        let name = self.machines[victim].name.clone();
        let Some(Record::Agent(agent)) = self.etcd.get(&Key::Agent(name)) else { return };
        let silent_for = self.now - self.machines[victim].last_written;
        // A node that has only just said so was silent before, and the leader has not heard yet.
        let is_known = silent_for > NODE_TIMEOUT;
        require!(!is_known || agent.state != AgentState::ShutDown, "a node that has shut down is powered off");
        let is_restarting = agent.state == AgentState::Stopped && silent_for < RESTART_GRACE * 9 / 10;
        require!(!is_known || !is_restarting, "a node is powered off for a restart of its agent");
    }
}
