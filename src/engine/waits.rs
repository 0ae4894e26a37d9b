//! Tells a client that waits whether its work is done, has failed, or is held up and by what.

use super::reasons::Delay;
use super::role::Role;
use super::state_disk::StateDisk;
use super::updates::Updates;
use crate::manager::{Progress, goals};
use crate::model::{Accepted, Answer, Goal, RecordId};
use crate::node::Node;

/// Accepted work, and how far it has come.
pub struct GoalWait {
    accepted: Accepted,
    /// The goals before this one have been reached.
    reached: usize,
    /// Only a change of this record can bring the next goal nearer.
    subject: Option<RecordId>,
}

impl GoalWait {
    pub fn new(accepted: Accepted) -> Self {
        Self { accepted, reached: 0, subject: None }
    }

    /// With `must_answer`, work that goes on is an answer too.
    pub fn poll(&mut self, role: &dyn Role, disk: &StateDisk, updates: &Updates, must_answer: bool) -> Option<Answer> {
        if !must_answer && self.subject.is_some_and(|id| !updates.may_have_changed(id)) {
            return None;
        }
        while let Some(goal) = self.accepted.goals.get(self.reached) {
            match goals::progress(role.catalog(), goal) {
                Progress::Done => self.reached += 1,
                Progress::Failed(unmet) => return Some(Answer::Refused(unmet.to_string())),
                open if must_answer => return Some(pending(role, disk, std::mem::take(&mut self.accepted), open)),
                open => {
                    self.subject = if let Progress::Pending(id) = open { Some(id) } else { None };
                    return None;
                }
            }
        }
        Some(Answer::Done(std::mem::take(&mut self.accepted)))
    }
}

/// Without etcd or the state disk nothing can be detached, and the power is about to go anyway.
pub fn has_shut_down(role: &dyn Role, node: &Node, disk: &StateDisk) -> bool {
    node.machine().halting
        && node.still_up().is_none()
        && (role.outage().is_some() || disk.is_dead() || is_detached(role, node))
}

/// The answer to a shutdown that is complete.
pub fn shutdown_done(role: &dyn Role, node: &Node, disk: &StateDisk) -> Answer {
    let fault = disk.fault().filter(|_| !is_detached(role, node));
    let note = fault.map(|fault| format!("the volumes are unmounted, but not detached: {fault}"));
    Answer::Done(Accepted { goals: Vec::new(), notes: note.into_iter().collect() })
}

/// The answer to one that is not.
pub fn shutdown_pending(role: &dyn Role, node: &Node, disk: &StateDisk) -> Answer {
    let accepted = Accepted { goals: vec![halted(node)], notes: Vec::new() };
    match node.still_up() {
        Some((id, name)) => Answer::Pending {
            accepted,
            step: match node.running_container(id) {
                Some(consumer) => Delay::Container(name.clone(), consumer.clone()).to_string(),
                None => Delay::Teardown(name.clone()).to_string(),
            },
            retry_status: node.report(id).and_then(|report| report.retry_status.as_deref().cloned()),
        },
        None => pending(role, disk, accepted, goals::progress(role.catalog(), &halted(node))),
    }
}

fn halted(node: &Node) -> Goal {
    Goal::NodeHalted(node.machine().name.clone())
}

fn is_detached(role: &dyn Role, node: &Node) -> bool {
    goals::progress(role.catalog(), &halted(node)) == Progress::Done
}

fn pending(role: &dyn Role, disk: &StateDisk, accepted: Accepted, progress: Progress) -> Answer {
    let (waiting, retry_status) = goals::describe(role.catalog(), progress);
    let delay = match (role.outage(), disk.fault()) {
        (Some(outage), _) => Some(Delay::Outage(outage)),
        (None, Some(fault)) => Some(Delay::StateDisk(fault.to_owned())),
        (None, None) => waiting.map(Delay::Work),
    };
    Answer::Pending { accepted, step: delay.map(|delay| delay.to_string()).unwrap_or_default(), retry_status }
}
