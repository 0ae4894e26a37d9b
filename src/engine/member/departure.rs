//! The end of an agent, which waits a moment for etcd to record it. Others must not take a stop for a crash.

use super::replica::Replica;
use crate::engine::input::Now;
use crate::limits;
use crate::model::AgentState;

#[derive(Clone, Copy)]
pub struct Departure {
    state: AgentState,
    give_up_at: Now,
}

impl Departure {
    /// With no lease, nothing can be recorded.
    pub fn new(state: AgentState, has_lease: bool, now: Now) -> Self {
        Self { state, give_up_at: if has_lease { now.saturating_add(limits::LEAVE_WAIT) } else { now } }
    }

    pub fn state(&self) -> AgentState {
        self.state
    }

    pub fn is_recorded(&self, replica: &Replica) -> bool {
        replica.own_agent().is_some_and(|agent| agent.state == self.state)
    }

    pub fn is_over(&self, replica: &Replica, is_disarming: bool, now: Now) -> bool {
        let [recorded_by, disarmed_by] = self.deadlines();
        if is_disarming { now >= disarmed_by } else { now >= recorded_by || self.is_recorded(replica) }
    }

    pub fn deadlines(&self) -> [Now; 2] {
        [self.give_up_at, self.give_up_at.saturating_add(limits::LEAVE_WAIT / 3)]
    }
}
