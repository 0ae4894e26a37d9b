//! Nodes: joining, draining, fencing, returning and leaving.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::catalog::Catalog;
use super::journal::Journal;
use super::reasons::{self, Note, Refusal, Title};
use super::silent_nodes::SilentNodes;
use crate::limits;
use crate::model::{Accepted, Goal, Key, Maintenance, NodeName, NodeRecord, NodeVerb, Record, Standing, VolumeName};

/// Keeps the nodes' records.
#[derive(Default)]
pub struct Roster {
    /// Nodes whose record may be behind their presence.
    unreviewed: BTreeSet<NodeName>,
    /// Reports of removed nodes.
    leftovers: Vec<Key>,
}

impl Roster {
    pub fn review(&mut self, node: NodeName) {
        self.unreviewed.insert(node);
    }

    pub fn review_all(&mut self, catalog: &Catalog) {
        self.unreviewed.extend(catalog.presences().map(|presence| presence.name.clone()));
    }

    pub fn handle_request(
        &mut self,
        journal: &mut Journal,
        silent: &mut SilentNodes,
        name: NodeName,
        verb: NodeVerb,
    ) -> Result<Accepted, Refusal> {
        let mut node = match (journal.catalog().node(&name), verb) {
            (Some(node), _) => NodeRecord::clone(node),
            (None, NodeVerb::Remove) if is_importing(journal.catalog(), &name) => NodeRecord::new(name.clone()),
            (None, NodeVerb::Remove) => return Ok(reasons::nothing_to_do(Note::NoSuchNode(name))),
            (None, _) => return Err(Refusal::NoSuchNode(name)),
        };
        match verb {
            NodeVerb::Drain { .. } if node.is_fenced() => {}
            NodeVerb::Drain { force } => {
                node.standing = Standing::Drained;
                node.forced |= force;
            }
            NodeVerb::Activate => {
                node.standing = if node.is_fenced() { Standing::Returning } else { Standing::Active };
                node.forced = false;
                node.maintenance = None;
            }
            NodeVerb::Fence | NodeVerb::ForceFence | NodeVerb::Maintain { .. } if !journal.catalog().is_clustered() => {
                return Err(Refusal::NotClustered);
            }
            NodeVerb::Fence | NodeVerb::ForceFence => {
                let catalog = journal.catalog();
                let is_up = catalog.presence(&name).is_some();
                let may_be_writing = is_up && catalog.count_on(&name, None) > 0 && !node.is_shut_out();
                node.awaits_teardown = may_be_writing && verb == NodeVerb::Fence;
                if node.standing != Standing::Fenced {
                    node.fence = Some(journal.new_id());
                }
                node.standing = Standing::Fenced;
                if !is_up {
                    silent.presume(name.clone());
                }
            }
            NodeVerb::Maintain { duration_ms } => {
                node.maintenance = (duration_ms > 0).then(|| Maintenance { serial: journal.new_id(), duration_ms });
                journal.put(Record::Node(Arc::new(node)));
                return Ok(Accepted::default());
            }
            NodeVerb::Remove => {
                check_removable(journal.catalog(), &name)?;
                silent.forget(&name);
                self.remove(journal, name);
                return Ok(Accepted::default());
            }
        }
        journal.put(Record::Node(Arc::new(node)));
        Ok(reasons::awaiting(if verb == NodeVerb::Activate { Goal::NodeActive(name) } else { Goal::NodeEmpty(name) }))
    }

    fn remove(&mut self, journal: &mut Journal, name: NodeName) {
        // A node that found the cluster full may fit now.
        self.review_all(journal.catalog());
        let reports = journal.catalog().all_reports().filter(|report| report.node == name);
        self.leftovers.extend(reports.map(|report| Key::Report(report.subject, name.clone())));
        // Any other agent record stays: should the machine return, its absence would pass for a restore of etcd.
        if is_importing(journal.catalog(), &name) {
            journal.delete(Key::Agent(name.clone()));
        }
        journal.delete(Key::Declarations(name.clone()));
        journal.delete(Key::Node(name));
    }

    /// Gives one running node a record, and notes its controllers there. False if none is left to review.
    pub fn enrol_one(&mut self, journal: &mut Journal) -> bool {
        let catalog = journal.catalog();
        let Some(name) = self.unreviewed.pop_first() else { return false };
        let Some(presence) = catalog.presence(&name) else { return true };
        let mut node = match catalog.node(&name) {
            Some(node) => NodeRecord::clone(node),
            None if catalog.nodes().count() >= limits::NODES => return true,
            None => NodeRecord::new(name),
        };
        for (plugin, status) in presence.plugins.iter().filter(|_| catalog.is_clustered()) {
            match &status.plugin_info {
                Some(info) if info.controller.is_some() && !status.node_local => {
                    node.controllers.insert(plugin.clone())
                }
                Some(_) => node.controllers.remove(plugin),
                None => continue,
            };
        }
        journal.put(Record::Node(Arc::new(node)));
        true
    }

    /// A node that was removed cannot delete its own reports, so the manager does, one in each step.
    pub fn delete_one_leftover(&mut self, journal: &mut Journal) -> bool {
        let Some(report) = self.leftovers.pop() else { return false };
        journal.delete(report);
        true
    }
}

/// It may have fallen silent before it was given a node record.
fn is_importing(catalog: &Catalog, name: &NodeName) -> bool {
    catalog.agent(name).is_some_and(|agent| agent.importing)
}

fn check_removable(catalog: &Catalog, name: &NodeName) -> Result<(), Refusal> {
    if catalog.presence(name).is_some() {
        return Err(Refusal::NodeRunning(name.clone()));
    }
    let attached: Vec<VolumeName> = catalog.volumes_on(name).map(|volume| volume.name.clone()).collect();
    if !attached.is_empty() {
        return Err(Refusal::NodeHasVolumes(name.clone(), attached));
    }
    let volumes = catalog.volumes_after("").map(|volume| (volume.id, &volume.lifecycle));
    let snapshots = catalog.snapshots_after("").map(|snapshot| (snapshot.id, &snapshot.lifecycle));
    let pinned = volumes.chain(snapshots).filter(|(_, lifecycle)| lifecycle.home.as_ref() == Some(name));
    let pinned: Vec<Title> = pinned.map(|(id, _)| catalog.title(id)).collect();
    if pinned.is_empty() { Ok(()) } else { Err(Refusal::NodeHasData(name.clone(), pinned)) }
}

/// Takes note of one fenced node that has cleaned up: its volumes are free, and it may have asked to rejoin. False if
/// there is none.
pub fn end_one_fence(journal: &mut Journal) -> bool {
    let catalog = journal.catalog();
    let changed = catalog.presences().find_map(|presence| {
        let node = catalog
            .node(&presence.name)
            .filter(|it| it.standing == Standing::Fenced && it.fence == presence.cleaned)?;
        if node.awaits_teardown {
            return Some(NodeRecord { awaits_teardown: false, ..NodeRecord::clone(node) });
        }
        // Its volumes go first, unless it alone could detach them.
        let is_alone = || catalog.presences().all(|other| catalog.is_fenced(&other.name));
        let rejoins = presence.rejoin && (catalog.count_on(&node.name, None) == 0 || is_alone());
        rejoins.then(|| NodeRecord::clone(node).activated())
    });
    changed.map(|node| journal.put(Record::Node(Arc::new(node)))).is_some()
}

/// Lets in one node that has cleaned up after its fence. False if there is none.
pub fn readmit_one(journal: &mut Journal) -> bool {
    let catalog = journal.catalog();
    // A detach that is still owed does not keep it out: it may have the only controller that can send it.
    let cleaned = catalog.presences().find_map(|presence| {
        let node = catalog.node(&presence.name)?;
        (node.standing == Standing::Returning && node.fence == presence.cleaned).then(|| NodeRecord::clone(node))
    });
    let Some(node) = cleaned else { return false };
    journal.put(Record::Node(Arc::new(node.activated())));
    true
}
