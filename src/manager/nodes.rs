//! Nodes: joining, draining, fencing, returning and leaving.

use std::sync::Arc;
use std::time::Duration;

use super::wording::listing;
use super::{Manager, awaiting, nothing_to_do};
use crate::limits;
use crate::model::{Accepted, Change, Goal, Key, Name, NodeRecord, NodeVerb, Presence, Record, Refusal, Standing};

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
        let volumes = self.catalog.volumes_after("").map(|volume| (volume.id, &volume.lifecycle));
        let records =
            volumes.chain(self.catalog.snapshots_after("").map(|snapshot| (snapshot.id, &snapshot.lifecycle)));
        let pinned = records
            .filter(|(_, lifecycle)| lifecycle.home.as_ref() == Some(name))
            .map(|(id, _)| self.catalog.title(id));
        let pinned = listing(pinned);
        if !pinned.is_empty() {
            return Err(format!("only node {name} has the data of {pinned}; remove or forget those first"));
        }
        self.missed.remove(name);
        // One that found the cluster full may fit now.
        self.heard.extend(self.catalog.presences().map(|presence| presence.name.clone()));
        let reports = self.catalog.all_reports().filter(|report| report.node == *name);
        self.leftovers.extend(reports.map(|report| Key::Report(report.subject, name.clone())));
        self.write(Change::Delete(Key::Node(name.clone())));
        Ok(Accepted::default())
    }

    /// Lets in one node that has cleaned up after its fence. False if there is none.
    pub(super) fn readmit_node(&mut self) -> bool {
        let catalog = &self.catalog;
        // A detach that is still owed does not keep it out: it may have the only controller that can send it.
        let has_cleaned = |presence: &Presence| {
            catalog
                .node(&presence.name)
                .is_some_and(|it| (it.standing, it.fence) == (Standing::Returning, presence.cleaned))
        };
        let Some(presence) = catalog.presences().find(|presence| has_cleaned(presence)) else { return false };
        let Some(node) = catalog.node(&presence.name) else { return false };
        self.put_node(NodeRecord { standing: Standing::Active, forced: false, fence: None, ..(**node).clone() });
        true
    }

    /// Gives a node that has spoken a record, and notes its controllers there. False if none has spoken.
    pub(super) fn enrol_node(&mut self) -> bool {
        let Some(name) = self.heard.pop_first() else { return false };
        let Some(presence) = self.catalog.presence(&name) else { return true };
        let mut node = match self.catalog.node(&name) {
            Some(node) => (**node).clone(),
            None if self.catalog.nodes().count() >= limits::NODES => return true,
            None => NodeRecord::new(name),
        };
        for (plugin, status) in presence.plugins.iter().filter(|_| self.catalog.clustered) {
            match &status.plugin_info {
                Some(plugin_info) if plugin_info.controller.is_some() && !status.node_local => {
                    node.controllers.insert(plugin.clone())
                }
                Some(_) => node.controllers.remove(plugin),
                None => continue,
            };
        }
        self.put_node(node);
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
