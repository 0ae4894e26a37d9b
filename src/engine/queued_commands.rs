//! Notices an `exec` command that has ended while it waited in line. Once it has claims, the node watches it.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::limits;
use crate::manager::Catalog;
use crate::model::{ClaimOwner, HostWork, NodeName, Process, RecordId, Reply, Task, Work, WorkEvent};

/// Checks one process at a time, round after round.
#[derive(Default)]
pub struct QueuedCommands {
    /// By the id of the queued request.
    processes: BTreeMap<RecordId, Process>,
    /// Those that this round has yet to check.
    round: Vec<RecordId>,
    next_round: Duration,
    /// The task in flight, and the request that it is about.
    check: Option<(u64, RecordId)>,
    ended: Vec<RecordId>,
}

impl QueuedCommands {
    /// The records with these ids have changed.
    pub fn reconcile(&mut self, catalog: &Catalog, changed: impl Iterator<Item = RecordId>, here: &NodeName) {
        for id in changed {
            let request = catalog.queued(id).map(|queued| &queued.mount_request);
            match request.filter(|request| request.node.as_ref() == Some(here)).map(|request| &request.owner) {
                Some(ClaimOwner::Process(process)) => self.processes.insert(id, process.clone()),
                _ => self.processes.remove(&id),
            };
        }
    }

    pub fn poll_check(&mut self, now: Duration, task_id: impl FnOnce() -> u64) -> Option<Task> {
        if self.check.is_some() {
            return None;
        }
        self.round.retain(|id| self.processes.contains_key(id));
        if self.round.is_empty() && now >= self.next_round {
            self.round.extend(self.processes.keys());
            self.next_round = now.saturating_add(limits::QUEUED_PROCESS_CHECK_PAUSE);
        }
        let queued = self.round.pop()?;
        let process = self.processes.get(&queued)?.clone();
        let task = Task { id: task_id(), work: Work::Host(HostWork::CheckProcess { process, terminate: false }) };
        self.check = Some((task.id, queued));
        Some(task)
    }

    pub fn handle_work(&mut self, event: &WorkEvent) {
        if let WorkEvent::Finished { task, outcome } = event
            && let Some((_, queued)) = self.check.take_if(|(check, _)| check == task)
            && *outcome == Ok(Reply::Ended)
        {
            self.ended.push(queued);
        }
    }

    /// The requests to take out of the line. One that stays in it is found again in the next round.
    pub fn take_ended(&mut self) -> Vec<RecordId> {
        std::mem::take(&mut self.ended)
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        (self.check.is_none() && !self.processes.is_empty()).then_some(self.next_round)
    }
}
