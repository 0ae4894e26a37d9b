//! Nodes: joining, draining, fencing, returning and leaving.

use std::sync::Arc;
use std::time::Duration;

use super::wording::listing;
use super::{Manager, awaiting, nothing_to_do};
use crate::limits;
use crate::model::{
    Accepted, Change, Goal, Key, Name, NodeRecord, NodeVerb, Presence, Record, Refusal, Standing, Unknown,
};

impl Manager {
    pub(super) fn direct_node(&mut self, name: &Name, verb: NodeVerb) -> Result<Accepted, Refusal> {
        let mut node = match (self.catalog.node(name), verb) {
            (Some(node), _) => (**node).clone(),
            (None, NodeVerb::Remove) => return nothing_to_do(format!("there is no node {name}")),
            (None, _) => return Err(format!("there is no node {name}; `berth node ls` lists them")),
        };
        let mut goal = Goal::NodeEmpty(name.clone());
        match verb {
            NodeVerb::Drain { .. } if node.is_fenced() => {}
            NodeVerb::Drain { force } => (node.standing, node.forced) = (Standing::Drained, node.forced || force),
            NodeVerb::Activate => {
                node.standing = if node.is_fenced() { Standing::Returning } else { Standing::Active };
                node.forced = false;
                goal = Goal::NodeActive(name.clone());
            }
            NodeVerb::Fence if !self.catalog.clustered => {
                return Err("a machine on its own cannot be fenced; `berth node drain` takes its volumes down".into());
            }
            NodeVerb::Fence if node.standing == Standing::Fenced => {}
            NodeVerb::Fence => (node.standing, node.fence) = (Standing::Fenced, Some(self.random.id())),
            NodeVerb::Remove => return self.remove_node(name),
        }
        self.put_node(node);
        awaiting(goal)
    }

    fn remove_node(&mut self, name: &Name) -> Result<Accepted, Refusal> {
        if self.catalog.presence(name).is_some() {
            return Err(format!("node {name} is running; drain it and stop its agent first"));
        }
        let attached = listing(self.catalog.volumes_on(name).map(|volume| &volume.name));
        if !attached.is_empty() {
            return Err(format!(
                "node {name} still has {attached}; once it is off, `berth node fence {name}` frees them"
            ));
        }
        let volumes = self.catalog.volumes_after("").map(|volume| (volume.id, &volume.life));
        let records = volumes.chain(self.catalog.snapshots_after("").map(|snapshot| (snapshot.id, &snapshot.life)));
        let pinned = records.filter(|(_, life)| life.home.as_ref() == Some(name)).map(|(id, _)| self.catalog.title(id));
        let pinned = listing(pinned);
        if !pinned.is_empty() {
            return Err(format!("only node {name} has the data of {pinned}; remove or forget those first"));
        }
        self.missed.remove(name);
        let reports = self.catalog.all_reports().filter(|report| report.node == *name);
        self.leftovers.extend(reports.map(|report| Key::Report(report.subject, name.clone())));
        self.write(Change::Delete(Key::Node(name.clone())));
        Ok(Accepted::default())
    }

    /// Lets in one node that is new, or that has cleaned up after its fence. False if there is none.
    pub(super) fn reconcile_nodes(&mut self) -> bool {
        let catalog = &self.catalog;
        let is_due = |presence: &&Arc<Presence>| match catalog.node(&presence.name) {
            Some(node) => {
                (node.standing, node.fence) == (Standing::Returning, presence.cleaned)
                    && catalog.count_on(&node.name, None) == 0
            }
            None => catalog.nodes().count() < limits::NODES,
        };
        let Some(name) = catalog.presences().find(is_due).map(|presence| presence.name.clone()) else { return false };
        let unknown = catalog.node(&name).map_or_else(Unknown::new, |node| node.unknown.clone());
        self.put_node(NodeRecord { name, standing: Standing::Active, forced: false, fence: None, unknown });
        true
    }

    /// A node that was removed cannot take back its reports, so they go one step at a time.
    pub(super) fn sweep_report(&mut self) -> bool {
        self.leftovers.pop().map(|key| self.write(Change::Delete(key))).is_some()
    }

    /// Silent nodes that keep volumes from others, and since when they have been missed.
    pub fn fence_candidates(&self) -> impl Iterator<Item = (&Name, Duration)> {
        let holds_volumes = |name: &Name| !self.catalog.is_fenced(name) && self.catalog.count_on(name, None) > 0;
        self.missed.iter().filter(move |(name, _)| holds_volumes(name)).map(|(name, since)| (name, *since))
    }

    fn put_node(&mut self, node: NodeRecord) {
        self.write(Change::Put(Record::Node(Arc::new(node))));
    }
}
