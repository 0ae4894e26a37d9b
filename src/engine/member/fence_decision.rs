//! Whether and when a silent node is fenced without the operator.

use std::time::Duration;

use crate::engine::input::{ClusterSetup, Now};
use crate::engine::reasons::FenceDelay;
use crate::model::{AgentState, NodeName, Voter};

/// What is known of a node that has fallen silent.
#[derive(Clone, Copy)]
pub struct Silence {
    pub since: Now,
    /// This agent has seen it with a lease.
    pub was_seen_up: bool,
    pub state: AgentState,
    pub is_maintained: bool,
    /// The operator fenced it while it was up, and it fell silent before it had torn down.
    pub is_ordered: bool,
    /// Its watchdog's promise, if it is armed and has a volume that it armed for.
    pub takeover_wait: Option<Duration>,
    /// Powering it off would leave etcd without a quorum, so that the fence could not be recorded.
    pub holds_quorum: bool,
    /// Another node could serve a consumer that it holds up.
    pub has_successor: bool,
}

/// When each way of fencing may be taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Schedule {
    pub by_watchdog: Option<Now>,
    pub by_command: Option<Now>,
}

pub fn decide(silence: Silence, setup: &ClusterSetup) -> Result<Schedule, FenceDelay> {
    if silence.is_ordered {
        let stopped_by = silence.since.saturating_add(silence.takeover_wait.unwrap_or_default());
        return Ok(Schedule { by_watchdog: Some(stopped_by), by_command: None });
    }
    if !setup.has_fence_command && silence.takeover_wait.is_none() {
        return Err(FenceDelay::NoMeans);
    }
    let not_before = match silence.state {
        AgentState::ShutDown => return Err(FenceDelay::ShutDown),
        _ if silence.is_maintained => return Err(FenceDelay::Maintenance),
        _ if !silence.has_successor => return Err(FenceDelay::NoSuccessor),
        AgentState::Stopped => silence.since.saturating_add(setup.restart_grace),
        // After a power cut the heads come up one after the other.
        AgentState::Running if !silence.was_seen_up => setup.restart_grace,
        AgentState::Running => Now::ZERO,
    };
    let after = |wait| silence.since.saturating_add(wait).max(not_before);
    let by_watchdog = silence.takeover_wait.map(after);
    let by_command = (setup.has_fence_command && !silence.holds_quorum).then(|| after(setup.node_timeout));
    by_watchdog.or(by_command).ok_or(FenceDelay::Quorum)?;
    Ok(Schedule { by_watchdog, by_command })
}

/// A member is on a node if that node's agent has said so, or if it has the node's name.
pub fn holds_quorum(voters: &[Voter], node: &NodeName, its_member: Option<&str>) -> bool {
    let is_on_node = |voter: &Voter| Some(voter.name.as_str()) == its_member || voter.name == node.as_str();
    let left = voters.iter().filter(|voter| voter.answers && !is_on_node(voter)).count();
    voters.iter().any(|voter| voter.answers && is_on_node(voter)) && left <= voters.len() / 2
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn at(seconds: u64) -> Now {
        Duration::from_secs(seconds)
    }

    const SETUP: ClusterSetup = ClusterSetup {
        has_fence_command: true,
        node_timeout: at(10),
        watchdog_timeout: None,
        restart_grace: at(60),
        rejoin: false,
        import_volumes: false,
    };

    const CRASH: Silence = Silence {
        since: at(5),
        was_seen_up: true,
        state: AgentState::Running,
        is_maintained: false,
        is_ordered: false,
        takeover_wait: None,
        holds_quorum: false,
        has_successor: true,
    };

    #[test]
    fn a_stop_and_a_node_that_was_never_seen_get_the_grace() {
        let by_command = |silence| decide(silence, &SETUP).unwrap().by_command;
        assert_eq!(by_command(CRASH), Some(at(15)));
        assert_eq!(by_command(Silence { state: AgentState::Stopped, ..CRASH }), Some(at(65)));
        assert_eq!(by_command(Silence { was_seen_up: false, ..CRASH }), Some(at(60)));
    }

    #[test]
    fn a_fence_that_would_not_help_is_not_tried() {
        for (silence, delay) in [
            (Silence { state: AgentState::ShutDown, ..CRASH }, FenceDelay::ShutDown),
            (Silence { is_maintained: true, takeover_wait: Some(at(30)), ..CRASH }, FenceDelay::Maintenance),
            (Silence { has_successor: false, ..CRASH }, FenceDelay::NoSuccessor),
            (Silence { holds_quorum: true, ..CRASH }, FenceDelay::Quorum),
        ] {
            assert_eq!(decide(silence, &SETUP), Err(delay));
        }
    }

    #[test]
    fn only_an_armed_node_is_taken_over_by_time() {
        let setup = ClusterSetup { has_fence_command: false, ..SETUP };
        assert_eq!(decide(CRASH, &setup), Err(FenceDelay::NoMeans));
        let armed = Silence { takeover_wait: Some(at(30)), ..CRASH };
        assert_eq!(decide(armed, &setup), Ok(Schedule { by_watchdog: Some(at(35)), by_command: None }));
    }

    #[test]
    fn a_node_holds_the_quorum_only_with_a_member_that_still_answers() {
        let holds = |down: &str, member| {
            let voter = |name: &str| Voter { name: name.into(), answers: name != down, is_here: false };
            holds_quorum(&["m1", "m2", "m3"].map(voter), &"nas".parse().unwrap(), member)
        };
        assert!(holds("m3", Some("m1")));
        assert!(!holds("m1", Some("m1")) && !holds("", Some("m1")) && !holds("m3", None));
    }
}
