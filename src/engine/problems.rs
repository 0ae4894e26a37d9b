//! Finds everything that is stuck or wrong.

use std::collections::BTreeSet;

use super::health;
use super::manifests::Manifests;
use super::reasons::ProblemKind;
use super::role::Role;
use super::state_disk::StateDisk;
use crate::limits;
use crate::manager::{Catalog, Title, Waiting, schedule_status, status};
use crate::model::{
    Intent, NodeRecord, Phase, PluginName, PluginState, Presence, Problem, Queued, Report, Schedule, Snapshot, Volume,
};
use crate::node::{Node, Transition};

/// Keeps those problems that nothing else has a record of.
#[derive(Default)]
pub struct Problems {
    config_fault: Option<String>,
    /// The first of each volume. They are bugs, so they stay until the agent is restarted.
    impossible: Vec<(Title, Transition)>,
}

impl Problems {
    pub fn set_config_fault(&mut self, fault: Option<String>) {
        self.config_fault = fault;
    }

    pub fn handle_transition(&mut self, volume: &Title, transition: Transition) {
        let is_new = || self.impossible.iter().all(|(known, _)| known != volume);
        if !transition.is_possible() && self.impossible.len() < limits::PROBLEMS && is_new() {
            self.impossible.push((volume.clone(), transition));
        }
    }

    /// Causes come before their effects, so that a limit cuts only the latter.
    pub fn list<'a>(
        &'a self,
        role: &'a dyn Role,
        node: &'a Node,
        disk: &'a StateDisk,
        manifests: &'a Manifests,
    ) -> impl Iterator<Item = ProblemKind<'a>> {
        let catalog = role.catalog();
        let unready = node.plugins().filter(|(_, status)| status.state != PluginState::Ready);
        (self.own(role, node, disk, manifests))
            .chain(role.outage().map(ProblemKind::Etcd))
            .chain(unready.map(|(config, status)| ProblemKind::PluginNotReady(&config.name, status)))
            .chain(unconfigured_plugins(catalog).map(ProblemKind::PluginNotConfigured))
            .chain(catalog.nodes().filter_map(|record| node_problem(role, record)))
            .chain(catalog.presences().filter(|it| it.name != node.machine().name).flat_map(|it| problems_of(role, it)))
            .chain(catalog.line(0).filter_map(|queued| queued_problem(catalog, queued)))
            .chain(catalog.volumes_after("").filter_map(|volume| volume_problem(catalog, volume)))
            .chain(health::problems(catalog, node))
            .chain(catalog.volumes_after("").filter_map(|volume| shortfall(volume)))
            .chain(catalog.schedules_after("").filter_map(|schedule| schedule_problem(role, schedule)))
            .chain(catalog.snapshots_after("").filter_map(|snapshot| snapshot_problem(catalog, snapshot)))
    }

    /// Those that other nodes can learn of only from this one.
    pub fn own<'a>(
        &'a self,
        role: &'a dyn Role,
        node: &'a Node,
        disk: &'a StateDisk,
        manifests: &'a Manifests,
    ) -> impl Iterator<Item = ProblemKind<'a>> {
        let catalog = role.catalog();
        (disk.fault().map(ProblemKind::StateDisk).into_iter())
            .chain(self.config_fault.as_deref().map(ProblemKind::Config))
            .chain(role.problems())
            .chain(
                node.plugins().filter_map(|(it, _)| Some(ProblemKind::Pool(it, node.health().pool_concern(&it.name)?))),
            )
            .chain(manifests.faults(catalog).take(limits::PROBLEMS / 2).map(ProblemKind::Manifests))
            .chain(self.impossible.iter().map(|(volume, it)| ProblemKind::ImpossibleTransition(volume, *it)))
            .chain(node.unresumed().map(|(consumer, failure)| ProblemKind::NotResumed(consumer, failure)))
            .chain(node.reports().filter_map(|report| leftover(catalog, node, report)).take(limits::PROBLEMS / 4))
    }
}

/// Plugins that have volumes, and that no node has in its config. A node that is down may have any.
fn unconfigured_plugins(catalog: &Catalog) -> impl Iterator<Item = &PluginName> {
    let all_are_up = catalog.nodes().all(|node| catalog.presence(&node.name).is_some());
    let used: BTreeSet<&PluginName> = catalog.volumes_after("").map(|volume| &volume.spec.plugin).collect();
    used.into_iter().filter(move |plugin| all_are_up && catalog.presences().all(|it| !it.plugins.contains_key(*plugin)))
}

fn node_problem<'a>(role: &'a dyn Role, record: &'a NodeRecord) -> Option<ProblemKind<'a>> {
    let (catalog, node) = (role.catalog(), &record.name);
    match (catalog.presence(node), record.is_fenced()) {
        _ if record.awaits_teardown => Some(ProblemKind::FencedNodeHolds(node)),
        (Some(_), true) => Some(ProblemKind::FencedNodeRuns(node)),
        (Some(presence), false) if presence.missing_secrets.is_empty() => None,
        (Some(presence), false) => Some(ProblemKind::MissingSecrets(node, &presence.missing_secrets)),
        (None, true) => Some(ProblemKind::FencedNodeDown(node)),
        (None, false) => {
            let volumes = catalog.count_on(node, None);
            Some(ProblemKind::NodeDown { node, volumes, delay: role.fence_delay(node) })
        }
    }
}

/// Another node's, but for those that this node has word for word, as of a member of etcd that both miss.
fn problems_of<'a>(role: &'a dyn Role, presence: &'a Presence) -> impl Iterator<Item = ProblemKind<'a>> {
    let own: Vec<Problem> = role.problems().into_iter().map(Problem::from).collect();
    let unready = presence.plugins.iter().filter(|(_, status)| status.state != PluginState::Ready);
    let of_plugins = unready.map(|(name, status)| ProblemKind::PluginNotReady(name, status).into());
    let told = presence.problems.iter().filter(move |problem| !own.contains(problem)).cloned();
    of_plugins.chain(told).map(|problem| ProblemKind::OnNode(&presence.name, problem))
}

fn volume_problem<'a>(catalog: &Catalog, volume: &'a Volume) -> Option<ProblemKind<'a>> {
    if volume.is_idle() && volume.lifecycle.phase == Phase::Ready {
        return None;
    }
    if let Some(failure) = status::volume_failure(catalog, volume) {
        return Some(ProblemKind::VolumeFails(volume, failure));
    }
    let waiting = status::volume_waiting(catalog, volume)?;
    if let Some(claim) = volume.claims.iter().find(|claim| claim.intent == Intent::Evict) {
        return Some(ProblemKind::Evicting(&volume.name, &claim.consumer, waiting));
    }
    if matches!(waiting, Waiting::DeleteCapability(_)) {
        return Some(ProblemKind::CannotDelete(&volume.name, waiting));
    }
    let away = status::unavailable(catalog, &volume.spec.plugin, &volume.lifecycle, status::nodes_of(volume))?;
    Some(ProblemKind::Blocked(Title::Volume(volume.name.clone()), away))
}

fn queued_problem<'a>(catalog: &Catalog, queued: &'a Queued) -> Option<ProblemKind<'a>> {
    let request = &queued.mount_request;
    let is_unattended = queued.proven || request.owner.is_from_manifest() || request.node.is_none();
    is_unattended.then(|| ProblemKind::ConsumerInLine(&request.consumer, status::queued_waiting(catalog, queued)))
}

fn shortfall(volume: &Volume) -> Option<ProblemKind<'_>> {
    (volume.is_undersized() && volume.expansion.is_none()).then_some(ProblemKind::Undersized(volume))
}

fn schedule_problem<'a>(role: &dyn Role, schedule: &'a Schedule) -> Option<ProblemKind<'a>> {
    let problem = schedule_status::problem(role.catalog(), schedule, role.wall_clock().seconds())?;
    Some(ProblemKind::Schedule(&schedule.name, problem))
}

fn snapshot_problem<'a>(catalog: &'a Catalog, snapshot: &'a Snapshot) -> Option<ProblemKind<'a>> {
    if let Some(failure) = status::failure(catalog, snapshot.id) {
        return Some(ProblemKind::SnapshotFails(snapshot, failure));
    }
    status::snapshot_waiting(catalog, snapshot)?;
    let away = status::snapshot_blocker(catalog, snapshot)?;
    Some(ProblemKind::Blocked(Title::Snapshot(snapshot.name.clone()), away))
}

fn leftover<'a>(catalog: &Catalog, node: &'a Node, report: &'a Report) -> Option<ProblemKind<'a>> {
    let failure = report.retry_status.as_ref()?;
    let has_record = catalog.volume(report.subject).is_some_and(|volume| volume.concerns(&report.node));
    let name = node.name_of(report.subject).filter(|_| !has_record)?;
    Some(ProblemKind::Leftover(name, failure))
}
