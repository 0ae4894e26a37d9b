//! Fences silent nodes: once their watchdog must have stopped them, or by the fence command.
//!
//! It outlasts a term of leadership, since a command that has succeeded must be recorded whoever leads by then.

use std::collections::BTreeMap;

use log::Level;

use super::fence_decision::{self, Schedule};
use super::replica::Replica;
use super::silences::Silences;
use crate::engine::input::{Action, ClusterSetup, Now};
use crate::engine::reasons::FenceDelay;
use crate::limits;
use crate::manager::Catalog;
use crate::model::{Event, Failure, NodeName, NodeVerb, Outcome, Random, Request, Task, Voter, Work};
use crate::node::Node;
use crate::timer::backoff;

pub struct Fencing {
    setup: ClusterSetup,
    silences: Silences,
    voters: Vec<Voter>,
    /// As of the last [`Self::plan`].
    schedules: BTreeMap<NodeName, Schedule>,
    commands: BTreeMap<NodeName, Command>,
}

/// The runs of the fence command in one silence of one node.
#[derive(Default)]
struct Command {
    state: State,
    /// The boot that the node was in when the last run began.
    boot: Option<String>,
    attempts: u32,
    not_before: Now,
    failure: Option<Failure>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Idle,
    /// A transaction is on its way, to show that etcd would take the result.
    Proving,
    Running(u64),
    Succeeded,
}

impl Fencing {
    pub fn new(setup: ClusterSetup) -> Self {
        let (schedules, commands) = (BTreeMap::new(), BTreeMap::new());
        Self { setup, silences: Silences::default(), voters: Vec::new(), schedules, commands }
    }

    pub fn set_voters(&mut self, voters: Vec<Voter>) {
        self.voters = voters;
    }

    /// A record about this node has changed.
    pub fn review(&mut self, node: &NodeName, replica: &Replica, now: Now) {
        self.silences.review(node, replica, now);
        let catalog = replica.catalog();
        let is_over = |command: &Command| match command.state {
            State::Running(_) => false,
            State::Succeeded => catalog.node(node).is_none_or(|record| record.is_shut_out()),
            State::Idle | State::Proving => catalog.presence(node).is_some() || catalog.is_fenced(node),
        };
        if self.commands.get(node).is_some_and(is_over) {
            self.commands.remove(node);
        }
    }

    pub fn start_over(&mut self) {
        self.silences.start_over();
    }

    /// This node's term has ended, perhaps because its last transaction failed.
    pub fn resign(&mut self) {
        self.schedules.clear();
        self.commands.values_mut().filter(|it| it.state == State::Proving).for_each(|it| it.state = State::Idle);
    }

    fn decide(&self, node: &NodeName, replica: &Replica, now: Now) -> Option<Result<Schedule, FenceDelay>> {
        let silence = self.silences.describe(node, replica, &self.voters, now)?;
        Some(fence_decision::decide(silence, &self.setup))
    }

    pub fn plan(&mut self, replica: &Replica, now: Now) {
        let nodes = self.silences.nodes().filter(|_| replica.catalog().open_restore().is_none());
        let schedule = |node: &NodeName| Some((node.clone(), self.decide(node, replica, now)?.ok()?));
        self.schedules = nodes.filter_map(schedule).collect();
    }

    /// A request that is due and that the manager's `catalog` does not show yet. It holds only while the node's agent
    /// record is as the replica has it.
    pub fn due_request(&self, catalog: &Catalog, replica: &Replica, now: Now) -> Option<(NodeName, NodeVerb)> {
        if catalog.open_restore().is_some() {
            return None;
        }
        let is_open = |node: &NodeName| catalog.node(node).is_some_and(|record| !record.is_shut_out());
        for (node, command) in self.commands.iter().filter(|(_, it)| it.state == State::Succeeded) {
            // A node that has rebooted since may be using its volumes again, and must take them down first.
            let is_same_boot = command.boot.is_some() && command.boot == boot_of(node, replica);
            let is_due = if is_same_boot { is_open(node) } else { is_open(node) && !catalog.is_fenced(node) };
            if is_due {
                return Some((node.clone(), if is_same_boot { NodeVerb::ForceFence } else { NodeVerb::Fence }));
            }
        }
        let has_stopped = |schedule: &Schedule| schedule.by_watchdog.is_some_and(|at| at <= now);
        if let Some((node, _)) = self.schedules.iter().find(|(node, it)| has_stopped(it) && is_open(node)) {
            return Some((node.clone(), NodeVerb::Fence));
        }
        let is_maintained = |node| catalog.node(node).and_then(|it| it.maintenance);
        let is_as_seen = |node| is_maintained(node) == replica.catalog().node(node).and_then(|it| it.maintenance);
        let mut ended = self.silences.maintenance_ends().filter(|(_, end)| *end <= now).map(|(node, _)| node);
        let node = ended.find(|node| is_as_seen(node))?;
        Some((node.clone(), NodeVerb::Maintain { duration_ms: 0 }))
    }

    /// For a node that no longer leads: the fence of a node whose command has succeeded.
    pub fn take_unrecorded(&mut self) -> Option<Request> {
        let name = self.commands.iter().find(|(_, command)| command.state == State::Succeeded)?.0.clone();
        self.commands.remove(&name);
        Some(Request::Node { name, verb: NodeVerb::Fence })
    }

    /// Starts the commands that are due. The leader's last transaction must have succeeded. True if it must write again
    /// before one can start.
    pub fn start_commands(&mut self, replica: &Replica, now: Now, node: &mut Node, actions: &mut Vec<Action>) -> bool {
        let is_due = |schedule: &Schedule| schedule.by_command.is_some_and(|at| at <= now);
        for name in self.schedules.iter().filter(|(_, schedule)| is_due(schedule)).map(|(name, _)| name) {
            self.commands.entry(name.clone()).or_default();
        }
        let mut needs_write = false;
        for (name, command) in &mut self.commands {
            let is_due = self.schedules.get(name).is_some_and(is_due) && command.not_before <= now;
            match command.state {
                State::Idle if is_due => {
                    command.state = State::Proving;
                    needs_write = true;
                }
                State::Proving if is_due => {
                    let id = node.task_id();
                    command.state = State::Running(id);
                    command.boot = boot_of(name, replica);
                    actions.push(Action::Run(Task { id, work: Work::Fence(name.clone()) }));
                }
                State::Proving => command.state = State::Idle,
                State::Idle | State::Running(_) | State::Succeeded => {}
            }
        }
        needs_write
    }

    pub fn handle(&mut self, task: u64, outcome: &Outcome, now: Now, random: &mut Random) -> Option<Event> {
        let (name, command) = self.commands.iter_mut().find(|(_, command)| command.state == State::Running(task))?;
        command.attempts = command.attempts.saturating_add(1);
        command.failure = outcome.as_ref().err().cloned();
        command.state = if outcome.is_ok() { State::Succeeded } else { State::Idle };
        let pause = backoff(command.attempts.saturating_add(3), limits::FENCE_PAUSE_CAP, random.number());
        command.not_before = now.saturating_add(pause);
        let (level, message) = match outcome {
            Ok(_) => (Level::Info, "its fence command has succeeded".to_owned()),
            Err(failure) if command.attempts.is_power_of_two() => (Level::Error, format!("{failure}; trying again")),
            Err(_) => return None,
        };
        Some(Event { level, kind: "node", name: name.to_string(), message })
    }

    /// Why a silent node has not been fenced yet.
    pub fn delay(&self, node: &NodeName, replica: &Replica, now: Now) -> Option<FenceDelay> {
        Some(match self.decide(node, replica, now)? {
            Err(delay) => delay,
            Ok(Schedule { by_command: None, .. }) => FenceDelay::Watchdog,
            Ok(_) => FenceDelay::Command,
        })
    }

    pub fn failures(&self) -> impl Iterator<Item = (&NodeName, &Failure)> {
        self.commands.iter().filter_map(|(node, command)| Some((node, command.failure.as_ref()?)))
    }

    pub fn deadlines(&self) -> impl Iterator<Item = Now> {
        let scheduled = self.schedules.values().flat_map(|it| [it.by_watchdog, it.by_command]).flatten();
        let retries = self.commands.values().map(|command| command.not_before);
        scheduled.chain(retries).chain(self.silences.maintenance_ends().map(|(_, end)| end))
    }
}

fn boot_of(node: &NodeName, replica: &Replica) -> Option<String> {
    replica.last_agent(node).map(|agent| agent.boot.clone())
}
