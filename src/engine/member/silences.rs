//! Since when each other node has been silent or under maintenance, by this agent's clock.
//!
//! Every agent keeps this, so that a change of leader starts no wait anew.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::fence_decision::{self, Silence};
use super::replica::Replica;
use crate::engine::input::Now;
use crate::manager::successors;
use crate::model::{AgentState, NodeName, Serial, Voter};

#[derive(Default)]
pub struct Silences {
    /// With the revision of the node's agent record. If that has changed, the node was back in between.
    since: BTreeMap<NodeName, (Now, Option<i64>)>,
    seen_up: BTreeSet<NodeName>,
    maintenance_ends: BTreeMap<NodeName, (Serial, Now)>,
}

impl Silences {
    /// A record about this node has changed.
    pub fn review(&mut self, node: &NodeName, replica: &Replica, now: Now) {
        let catalog = replica.catalog();
        let record = catalog.node(node);
        match record.and_then(|record| record.maintenance) {
            Some(new) if self.maintenance_ends.get(node).is_some_and(|(serial, _)| *serial == new.serial) => {}
            Some(new) => {
                let end = now.saturating_add(Duration::from_millis(new.duration_ms));
                self.maintenance_ends.insert(node.clone(), (new.serial, end));
            }
            None => drop(self.maintenance_ends.remove(node)),
        }
        let is_up = catalog.presence(node).is_some();
        if is_up {
            self.seen_up.insert(node.clone());
        }
        let revision = replica.agent_revision(node);
        if is_up || record.is_none_or(|record| record.is_shut_out()) || node == replica.name() {
            self.since.remove(node);
        } else if self.since.get(node).is_none_or(|(_, known)| *known != revision) {
            self.since.insert(node.clone(), (now, revision));
        }
    }

    /// Part of history was missed, or was another.
    pub fn start_over(&mut self) {
        self.since.clear();
    }

    /// The silent nodes whose volumes are still theirs.
    pub fn nodes(&self) -> impl Iterator<Item = &NodeName> {
        self.since.keys()
    }

    pub fn maintenance_ends(&self) -> impl Iterator<Item = (&NodeName, Now)> {
        self.maintenance_ends.iter().map(|(node, (_, end))| (node, *end))
    }

    pub fn describe(&self, node: &NodeName, replica: &Replica, voters: &[Voter], now: Now) -> Option<Silence> {
        let (since, _) = *self.since.get(node)?;
        let (catalog, agent) = (replica.catalog(), replica.last_agent(node));
        let promise = agent.and_then(|agent| agent.takeover_ms).map(Duration::from_millis);
        Some(Silence {
            since,
            was_seen_up: self.seen_up.contains(node),
            state: agent.map_or(AgentState::Running, |agent| agent.state),
            is_maintained: self.maintenance_ends.get(node).is_some_and(|(_, end)| now < *end),
            is_ordered: catalog.is_fenced(node),
            takeover_wait: promise.filter(|_| catalog.volumes_on(node).any(|volume| volume.needs_watchdog())),
            holds_quorum: fence_decision::holds_quorum(voters, node, agent.and_then(|it| it.etcd_member.as_deref())),
            has_successor: successors::exists_for(catalog, node),
        })
    }
}
