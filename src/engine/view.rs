//! The engine's state, as clients may look at it.

use std::sync::Arc;

use super::health;
use super::manifests::Manifests;
use super::problems::Problems;
use super::role::Role;
use super::state_disk::StateDisk;
use crate::limits;
use crate::manager::{Title, goals, schedule_status, status};
use crate::model::{
    Activity, Claim, ClaimProgress, ClaimState, ClaimStatus, ConsumerFailure, Goal, KeptSnapshot, Load, NodeName,
    NodeState, NodeStatus, PluginConfig, PluginName, PluginStatus, Problem, Queued, Schedule, ScheduleName,
    ScheduleStatus, SecretName, Snapshot, View, Volume, VolumeHealth, VolumeId, VolumeName,
};
use crate::node::Node;

pub struct EngineView<'a> {
    pub role: &'a dyn Role,
    pub node: &'a Node,
    pub disk: &'a StateDisk,
    pub manifests: &'a Manifests,
    pub problems: &'a Problems,
}

impl EngineView<'_> {
    /// A node knows of its own lost mounts before etcd does, and while etcd is away.
    fn claim_status(&self, volume: &Volume, claim: &Claim) -> ClaimStatus {
        let mut status = status::claim_status(self.role.catalog(), volume, claim);
        if status.state == ClaimState::Mounted && claim.node == self.node.machine().name {
            let latest = self.node.report(volume.id).and_then(|report| report.claim(claim.serial));
            status.state = match latest.map(|report| &report.progress) {
                Some(ClaimProgress::Mounted) => ClaimState::Mounted,
                Some(ClaimProgress::Failed(_)) => ClaimState::Failed,
                _ => ClaimState::Pending,
            };
        }
        let failure = health::consumer_failure(self.role.catalog(), self.node, volume, claim);
        if matches!(failure, Some(ConsumerFailure::NotRepaired(_))) {
            status.state = ClaimState::Failed;
        }
        status
    }
}

impl View for EngineView<'_> {
    fn node(&self) -> &NodeName {
        &self.node.machine().name
    }

    fn volume(&self, name: &VolumeName) -> Option<&Arc<Volume>> {
        self.role.catalog().volume_named(name)
    }

    fn aliased(&self, name: &str) -> Option<&Arc<Volume>> {
        self.role.catalog().aliased(self.node(), name)
    }

    fn volumes(&self, after: &str) -> Box<dyn Iterator<Item = &Arc<Volume>> + '_> {
        Box::new(self.role.catalog().volumes_after(after))
    }

    fn volume_activity(&self, volume: &Volume) -> Activity {
        let catalog = self.role.catalog();
        let step = status::volume_waiting(catalog, volume).map(|waiting| waiting.to_string());
        Activity { step, retry_status: status::volume_failure(catalog, volume) }
    }

    fn volume_health(&self, volume: &Volume) -> VolumeHealth {
        health::of_volume(self.role.catalog(), self.node, volume)
    }

    fn available_bytes(&self, plugin: &PluginName) -> Option<u64> {
        self.node.health().available_bytes(plugin)
    }

    fn is_remount_owed(&self, volume: &Volume) -> bool {
        self.role.catalog().reports(volume.id).iter().any(|report| report.remount_owed)
    }

    fn remarks_on(&self, goals: &[Goal]) -> Vec<String> {
        goals.iter().flat_map(|goal| goals::remarks(self.role.catalog(), goal)).map(|note| note.to_string()).collect()
    }

    fn claims(&self, volume: &Volume) -> Vec<ClaimStatus> {
        volume.claims.iter().map(|claim| self.claim_status(volume, claim)).collect()
    }

    fn claims_of_goals(&self, goals: &[Goal]) -> Vec<ClaimStatus> {
        let catalog = self.role.catalog();
        let held = goals.iter().flat_map(|goal| match goal {
            Goal::Mounted { mount_request, .. } => {
                goals::claims_for(catalog, mount_request).into_iter().flatten().collect()
            }
            Goal::ConsumerUp { consumer, node } | Goal::ConsumerStarted { consumer, node } => {
                goals::claims_seen_from(catalog, node, consumer)
            }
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
        let catalog = self.role.catalog();
        let step = status::snapshot_waiting(catalog, snapshot).map(|waiting| waiting.to_string());
        Activity { step, retry_status: status::failure(catalog, snapshot.id).cloned() }
    }

    fn volume_name(&self, id: VolumeId) -> Option<&VolumeName> {
        self.role.catalog().volume(id).map(|volume| &volume.name)
    }

    fn created_for(&self, goals: &[Goal]) -> Option<String> {
        match goals {
            [Goal::Ready(id)] => self.role.catalog().snapshot(*id).map(|snapshot| snapshot.name.to_string()),
            [Goal::Restored { copy, .. }] => self.volume_name(*copy).map(ToString::to_string),
            _ => None,
        }
    }

    fn schedule(&self, name: &ScheduleName) -> Option<&Arc<Schedule>> {
        self.role.catalog().schedule(name)
    }

    fn schedules(&self, after: &str) -> Box<dyn Iterator<Item = &Arc<Schedule>> + '_> {
        Box::new(self.role.catalog().schedules_after(after))
    }

    fn schedule_status(&self, schedule: &Schedule) -> ScheduleStatus {
        schedule_status::summary(self.role.catalog(), schedule, self.role.wall_clock().seconds())
    }

    fn kept_snapshots(&self, schedule: &Schedule) -> Vec<KeptSnapshot> {
        schedule_status::kept(self.role.catalog(), schedule, self.role.wall_clock().seconds())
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
            armed: !node.is_fenced() && catalog.agent(&node.name).is_some_and(|agent| agent.takeover_ms.is_some()),
            maintained: node.maintenance.is_some(),
            volumes: catalog.count_on(&node.name, None),
        });
        nodes.collect()
    }

    fn problems(&self) -> Vec<Problem> {
        let problems = self.problems.list(self.role, self.node, self.disk, self.manifests);
        problems.take(limits::PROBLEMS).map(Problem::from).collect()
    }

    fn load(&self) -> Vec<Load> {
        self.node.load()
    }

    fn secret_users(&self, secret: &SecretName) -> Vec<String> {
        self.role.catalog().secret_users(secret).iter().map(Title::to_string).collect()
    }
}
