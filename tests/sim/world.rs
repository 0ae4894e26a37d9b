//! The clock, and everything that is due on it.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fmt;
use std::time::Duration;

use crate::array::Array;
use crate::disk::Ending;
use crate::engine::Input;
use crate::etcd::{Etcd, Traffic};
use crate::ledger::Ledger;
use crate::machine::Machine;
use crate::model::{Op, Outcome, Task, WorkEvent};
use crate::mounts::Mounts;
use crate::plan::{Dice, Fault, Mishap, Plan};
use crate::plugin::{Fate, Flight};
use crate::quiescing::Quiescing;
use crate::transitions::TransitionCounts;
use crate::watchdog::Tick;

pub const NEVER: Duration = Duration::MAX;

/// One run of one machine's agent. What is meant for it never reaches a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Caller {
    pub node: usize,
    pub start: u32,
}

pub enum Due {
    Input(Caller, Box<Input>),
    /// With how far its agent had followed the records when it ordered it.
    Work(Caller, Box<Task>, u64),
    /// A handshake or probe ends, and whether it has hung.
    Check(Caller, Box<Task>, bool),
    /// The threads for this plugin look at their queue.
    Queue(Caller, usize),
    Landing(u64),
    Timeout(u64),
    AgentStart(usize),
    PluginStart(usize, usize),
    ProcessEnd(usize, u32),
    /// A mishap on this node is over.
    Relief(usize, Mishap),
    Etcd(Traffic),
    Watchdog(Tick),
}

/// How much a run has exercised.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub turns: u64,
    pub calls: u64,
    pub crashes: u64,
    pub commands: u64,
    pub mounts: u64,
    /// Publishes on another node than the last.
    pub moves: u64,
    pub seeds_with_moves: u64,
    pub fences: u64,
    /// By a watchdog.
    pub resets: u64,
    pub etcd_restores: u64,
    pub pauses: u64,
    pub restores: u64,
    pub elections: u64,
    /// Transactions of a deposed leader that etcd turned away.
    pub stale_writes: u64,
    /// Calls that were not sent, because the lease ran out while they waited for a thread.
    pub late_calls: u64,
    pub log_lines: u64,
    /// One bit for each kind of call that was sent, and for each code that came back.
    pub ops: u64,
    pub codes: u32,
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.turns += other.turns;
        self.calls += other.calls;
        self.crashes += other.crashes;
        self.commands += other.commands;
        self.mounts += other.mounts;
        self.moves += other.moves;
        self.seeds_with_moves += u64::from(other.moves > 0);
        self.fences += other.fences;
        self.resets += other.resets;
        self.etcd_restores += other.etcd_restores;
        self.pauses += other.pauses;
        self.restores += other.restores;
        self.elections += other.elections;
        self.stale_writes += other.stale_writes;
        self.late_calls += other.late_calls;
        self.log_lines += other.log_lines;
        self.ops |= other.ops;
        self.codes |= other.codes;
    }
}

impl Tally {
    /// How deep a run goes.
    pub fn averages(&self, seeds: u64) -> String {
        let each = |total: u64| total as f64 / seeds.max(1) as f64;
        let [mounts, moves, calls] = [self.mounts, self.moves, self.calls].map(each);
        let moving = 100.0 * each(self.seeds_with_moves);
        format!("a seed averages {mounts:.1} mounts, {moves:.1} moves and {calls:.1} calls; {moving:.0}% move a volume")
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { commands, mounts, calls, crashes, elections, stale_writes, fences, moves, .. } = self;
        let (ops, codes) = (self.ops.count_ones(), self.codes.count_ones());
        write!(out, "{commands} commands, {mounts} mounts, {calls} calls of {ops} kinds, {codes} error codes, ")?;
        write!(out, "{} calls too late to send, ", self.late_calls)?;
        write!(out, "{} resets by a watchdog, {} restores of etcd, ", self.resets, self.etcd_restores)?;
        write!(out, "{} pauses, {} restores, ", self.pauses, self.restores)?;
        write!(
            out,
            "{crashes} crashes, {elections} elections, {stale_writes} stale writes, {fences} fences, {moves} moves"
        )
    }
}

pub struct World {
    pub plan: Plan,
    pub dice: Dice,
    pub now: Duration,
    /// By time, then in the order of scheduling; the last number is a place in `dues`.
    agenda: BinaryHeap<Reverse<(Duration, u64, usize)>>,
    dues: Vec<Option<Due>>,
    vacant: Vec<usize>,
    serial: u64,
    pub machines: Vec<Machine>,
    pub mounts: Mounts,
    pub array: Array,
    pub flights: Vec<Flight>,
    pub etcd: Etcd,
    pub ledger: Ledger,
    pub quiescing: Quiescing,
    /// Faults strike only while this is set.
    pub stormy: bool,
    /// Every call fails, in a way that is worth a retry.
    pub outage: bool,
    /// Makes the checks whose cost grows with the number of volumes.
    pub watchful: bool,
    /// What becomes of so many of the next calls of one kind.
    pub script: Vec<(Op, Fate, u64)>,
    /// How the next commits on any machine end, if a scenario says so.
    pub commit_ending: Option<Ending>,
    /// Every call that reached a plugin, if a scenario wants to know.
    pub calls: Option<Vec<(Duration, Op)>>,
    pub tally: Tally,
    pub transitions: TransitionCounts,
    pub trace: Option<Vec<String>>,
}

impl World {
    pub fn new(plan: Plan, dice: Dice) -> Self {
        let mut world = Self {
            dice,
            now: Duration::ZERO,
            agenda: BinaryHeap::new(),
            dues: Vec::new(),
            vacant: Vec::new(),
            serial: 0,
            machines: (0..plan.nodes).map(|node| Machine::new(&plan, node)).collect(),
            mounts: Mounts::new(plan.nodes),
            array: Array::default(),
            flights: Vec::new(),
            etcd: Etcd::new(plan.nodes),
            ledger: Ledger::default(),
            quiescing: Quiescing::default(),
            stormy: false,
            outage: false,
            watchful: true,
            script: Vec::new(),
            commit_ending: None,
            calls: None,
            tally: Tally::default(),
            transitions: TransitionCounts::default(),
            trace: None,
            plan,
        };
        (0..world.plan.nodes).for_each(|node| world.schedule(Duration::ZERO, Due::AgentStart(node)));
        world
    }

    pub fn serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub fn last_serial(&self) -> u64 {
        self.serial
    }

    pub fn strikes(&mut self, fault: Fault) -> bool {
        let odds = self.plan.odds[fault as usize];
        self.stormy && odds > 0 && self.dice.one_in(odds)
    }

    /// A few milliseconds, or up to `longest` if the fault strikes.
    pub fn latency(&mut self, fault: Fault, longest: Duration) -> Duration {
        if self.strikes(fault) { self.dice.span(longest) } else { Duration::from_millis(1 + self.dice.below(4) as u64) }
    }

    pub fn caller(&self, node: usize) -> Caller {
        Caller { node, start: self.machines[node].starts }
    }

    pub fn is_alive(&self, caller: Caller) -> bool {
        self.caller(caller.node) == caller && self.machines[caller.node].agent.is_some()
    }

    pub fn schedule(&mut self, after: Duration, due: Due) {
        let place = self.vacant.pop().unwrap_or_else(|| {
            self.dues.push(None);
            self.dues.len() - 1
        });
        self.dues[place] = Some(due);
        let serial = self.serial();
        self.agenda.push(Reverse((self.now + after, serial, place)));
    }

    pub fn post(&mut self, to: Caller, after: Duration, event: Input) {
        self.schedule(after, Due::Input(to, Box::new(event)));
    }

    /// How much longer the agent's process is stopped.
    pub fn pause_left(&self, node: usize) -> Option<Duration> {
        self.machines[node].paused_until.checked_sub(self.now).filter(|left| !left.is_zero())
    }

    pub fn deliver(&mut self, to: Caller, event: Input) {
        if self.is_alive(to) {
            match self.pause_left(to.node) {
                Some(left) => self.post(to, left, event),
                None => self.handle(to.node, event),
            }
        }
    }

    /// Ends a task now.
    pub fn report(&mut self, to: Caller, task: u64, outcome: Outcome) {
        self.deliver(to, Input::Work(WorkEvent::Finished { task, outcome }));
    }

    /// Ends a task in a moment.
    pub fn finish(&mut self, to: Caller, task: u64, outcome: Outcome) {
        self.post(to, Duration::from_millis(1), Input::Work(WorkEvent::Finished { task, outcome }));
    }

    pub fn run_for(&mut self, span: Duration) {
        self.run_until(span, |_| false);
    }

    /// Jumps from one thing to the next until `done` holds, or for `span`. Returns whether it holds.
    pub fn run_until(&mut self, span: Duration, done: impl Fn(&Self) -> bool) -> bool {
        let end = self.now + span;
        let busiest = self.tally.turns + (200_000 + 1000 * self.plan.volumes.len() as u64).max(span.as_secs());
        while !done(self) {
            require!(self.tally.turns < busiest, "the agents never come to rest");
            let turns = self.machines.iter().map(|machine| machine.next_turn.max(machine.paused_until));
            let (turn, node) = turns.zip(0..).min().expect("there is a machine");
            let due = self.agenda.peek().map_or(NEVER, |Reverse((time, ..))| *time);
            if turn.min(due) > end {
                self.now = end;
                return false;
            }
            self.now = self.now.max(turn.min(due));
            if turn < due {
                self.turn(node);
            } else if let Some(Reverse((_, _, place))) = self.agenda.pop() {
                self.vacant.push(place);
                let due = self.dues[place].take().expect("it was scheduled");
                self.carry_out(due);
            }
        }
        true
    }

    fn carry_out(&mut self, due: Due) {
        match due {
            Due::Input(to, event) => self.deliver(to, *event),
            Due::Work(caller, task, informed) => match self.pause_left(caller.node) {
                Some(left) => self.schedule(left, Due::Work(caller, task, informed)),
                None => self.work(caller, *task, informed),
            },
            Due::Check(caller, task, has_hung) => self.end_check(caller, *task, has_hung),
            Due::Queue(caller, product) => self.serve_queue(caller, product),
            Due::Landing(flight) => self.land(flight),
            Due::Timeout(flight) => self.time_out(flight),
            Due::AgentStart(node) => self.start_agent(node),
            Due::PluginStart(node, product) => self.machines[node].plugins[product].running = true,
            Due::ProcessEnd(node, pid) => self.end_process(node, pid),
            Due::Relief(node, mishap) => self.relieve(node, mishap),
            Due::Etcd(traffic) => self.carry(traffic),
            Due::Watchdog(tick) => self.tick(tick),
        }
    }
}
