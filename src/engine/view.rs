//! The engine's state, as clients may look at it.

use std::sync::Arc;

use super::Engine;
use crate::model::{
    Activity, Claim, ClaimProgress, ClaimState, ClaimStatus, Goal, Load, Name, NodeState, NodeStatus, PluginConfig,
    PluginStatus, Problem, Queued, Snapshot, View, Volume,
};

impl Engine {
    /// A node knows of its own lost mounts before etcd does, and while etcd is away.
    fn claim_status(&self, volume: &Volume, claim: &Claim) -> ClaimStatus {
        let mut status = self.role.catalog().claim_status(volume, claim);
        if status.state == ClaimState::Mounted && claim.node == self.identity.node {
            let latest = self.node.report(volume.id).and_then(|report| report.claim(claim.serial));
            status.state = match latest.map(|report| &report.progress) {
                Some(ClaimProgress::Mounted) => ClaimState::Mounted,
                Some(ClaimProgress::Failed(_)) => ClaimState::Failed,
                _ => ClaimState::Pending,
            };
        }
        status
    }
}

impl View for &Engine {
    fn node(&self) -> &Name {
        &self.identity.node
    }

    fn volume(&self, name: &Name) -> Option<&Arc<Volume>> {
        self.role.catalog().volume_named(name)
    }

    fn volumes(&self, after: &str) -> Box<dyn Iterator<Item = &Arc<Volume>> + '_> {
        Box::new(self.role.catalog().volumes_after(after))
    }

    fn volume_activity(&self, volume: &Volume) -> Activity {
        self.role.catalog().volume_activity(volume)
    }

    fn claims(&self, volume: &Volume) -> Vec<ClaimStatus> {
        volume.claims.iter().map(|claim| self.claim_status(volume, claim)).collect()
    }

    fn claims_of_goals(&self, goals: &[Goal]) -> Vec<ClaimStatus> {
        let catalog = self.role.catalog();
        let held = goals.iter().flat_map(|goal| match goal {
            Goal::Mounted { mount_request, .. } => catalog.claims_for(mount_request).into_iter().flatten().collect(),
            Goal::ConsumerUp { consumer, node } => catalog.claims_seen_from(node, consumer),
            _ => Vec::new(),
        });
        held.map(|(volume, claim)| self.claim_status(volume, claim)).collect()
    }

    fn snapshot(&self, name: &str) -> Option<&Arc<Snapshot>> {
        self.role.catalog().snapshot_named(name)
    }

    fn snapshots(&self, after: &str) -> Box<dyn Iterator<Item = &Arc<Snapshot>> + '_> {
        Box::new(self.role.catalog().snapshots_after(after))
    }

    fn snapshot_activity(&self, snapshot: &Snapshot) -> Activity {
        self.role.catalog().snapshot_activity(snapshot)
    }

    fn queue(&self) -> Vec<&Queued> {
        self.role.catalog().line(0).map(|queued| &**queued).collect()
    }

    fn plugins(&self) -> Vec<(&PluginConfig, &PluginStatus)> {
        self.node.plugins().collect()
    }

    fn nodes(&self) -> Vec<NodeStatus> {
        let catalog = self.role.catalog();
        let nodes = catalog.nodes().map(|node| NodeStatus {
            name: node.name.clone(),
            state: match catalog.presence(&node.name) {
                _ if node.is_fenced() => NodeState::Fenced,
                Some(_) => NodeState::Ready,
                None => NodeState::Down,
            },
            standing: node.standing,
            leader: self.role.leader() == Some(&node.name),
            volumes: catalog.count_on(&node.name, None),
        });
        nodes.collect()
    }

    fn problems(&self) -> Vec<Problem> {
        self.list_problems()
    }

    fn load(&self) -> Vec<Load> {
        self.node.load()
    }

    fn secret_users(&self, secret: &Name) -> Vec<String> {
        self.role.catalog().secret_users(secret)
    }
}
