//! Runs the fence command for nodes that stay silent while they hold volumes.

use std::collections::BTreeMap;

use log::Level;

use crate::engine::input::{Action, Now};
use crate::limits;
use crate::manager::Manager;
use crate::model::{Event, Failure, NodeName, Outcome, Random, Task, Work};
use crate::node::Node;
use crate::timer::backoff;

#[derive(Default)]
pub struct Fencing(BTreeMap<NodeName, Silence>);

/// One silence of one node.
struct Silence {
    since: Now,
    state: State,
    attempts: u32,
    failure: Option<Failure>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Due(Now),
    Running(u64),
    Done,
}

impl Fencing {
    /// A node gets `grace` to come back, as after a restart of its agent or of etcd.
    pub fn reconcile(&mut self, manager: &Manager, grace: Now, now: Now, node: &mut Node) -> Vec<Action> {
        self.drop_returned(manager);
        let mut actions = Vec::new();
        for (name, since) in manager.fence_candidates() {
            let state = State::Due(since.saturating_add(grace));
            let silence = self.0.entry(name.clone()).or_insert(Silence { since, state, attempts: 0, failure: None });
            if matches!(silence.state, State::Due(due) if due <= now) {
                let id = node.task_id();
                silence.state = State::Running(id);
                actions.push(Action::Run(Task { id, work: Work::Fence(name.clone()) }));
            }
        }
        actions
    }

    pub fn handle(&mut self, task: u64, outcome: &Outcome, now: Now, random: &mut Random) -> Option<Event> {
        let (name, silence) = self.0.iter_mut().find(|(_, silence)| silence.state == State::Running(task))?;
        silence.attempts = silence.attempts.saturating_add(1);
        silence.failure = outcome.as_ref().err().cloned();
        let pause = backoff(silence.attempts.saturating_add(3), limits::FENCE_PAUSE_CAP, random.number());
        silence.state = if outcome.is_ok() { State::Done } else { State::Due(now.saturating_add(pause)) };
        let (level, message) = match outcome {
            Ok(_) => (Level::Info, "its fence command has succeeded".to_owned()),
            Err(failure) if silence.attempts.is_power_of_two() => (Level::Error, format!("{failure}; trying again")),
            Err(_) => return None,
        };
        Some(Event { level, kind: "node", name: name.to_string(), message })
    }

    /// A node whose command has succeeded, and that has not been heard of since before it was run.
    pub fn take_fenced(&mut self, manager: &Manager) -> Option<NodeName> {
        self.0.values().find(|silence| silence.state == State::Done)?;
        self.drop_returned(manager);
        let name = self.0.iter().find(|(_, silence)| silence.state == State::Done)?.0.clone();
        self.0.remove(&name);
        Some(name)
    }

    pub fn failure(&self, node: &NodeName) -> Option<&Failure> {
        self.0.get(node)?.failure.as_ref()
    }

    pub fn deadlines(&self) -> impl Iterator<Item = Now> {
        self.0.values().filter_map(|silence| if let State::Due(due) = silence.state { Some(due) } else { None })
    }

    fn drop_returned(&mut self, manager: &Manager) {
        self.0.retain(|name, silence| manager.fence_candidates().any(|candidate| candidate == (name, silence.since)));
    }
}
