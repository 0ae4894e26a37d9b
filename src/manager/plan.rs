//! Turns what manifests declare into the requests that bring it about. No plan deletes a volume.

use std::collections::BTreeSet;

use super::catalog::Catalog;
use super::reasons::Refusal;
use super::{capabilities, goals, scheduler};
use crate::model::{
    ClaimOwner, ConsumerName, DeclaredConsumer, Goal, Intent, Manifest, Map, MountRequest, NodeName, Origin, Phase,
    PluginName, Request, Source, Unknown, Update, Volume, VolumeName, VolumeSpec,
};

#[derive(Default)]
pub struct Plan {
    pub requests: Vec<Request>,
    pub changes: Vec<PlannedChange>,
    /// Work that is under way already.
    pub goals: Vec<Goal>,
    pub conflicts: Vec<Conflict>,
}

/// One change, as the user is told of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PlannedChange {
    Create(VolumeName, PluginName),
    Register(VolumeName, PluginName),
    Expand(VolumeName, u64),
    Modify(VolumeName, Map),
    Update(VolumeName),
    Dequeue(ConsumerName),
    Unmount(Vec<VolumeName>, ConsumerName),
    Mount(Vec<Source>, ConsumerName),
}

/// What a manifest asks and no request can do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Conflict {
    CannotCreate(VolumeName, Refusal),
    /// With the field that differs.
    CannotChange(VolumeName, &'static str),
}

impl Plan {
    fn add(&mut self, change: PlannedChange, request: Request) {
        self.changes.push(change);
        self.requests.push(request);
    }

    fn append(&mut self, steps: Plan) {
        self.changes.extend(steps.changes);
        self.requests.extend(steps.requests);
    }
}

/// With [`ClaimOwner::Declared`], claims that `node` declared before and no longer does are released, unless there
/// are conflicts.
pub fn plan(catalog: &Catalog, manifest: &Manifest, node: &NodeName, owner: &ClaimOwner) -> Plan {
    let mut plan = Plan::default();
    for (name, spec) in sources_first(manifest) {
        match catalog.volume_like(name) {
            Some(volume)
                if volume.name == *name && matches!(volume.lifecycle.phase, Phase::Creating | Phase::Ready) =>
            {
                amend(volume, spec, &mut plan);
            }
            _ => match capabilities::home_for(catalog, &spec.plugin, node) {
                Ok(_) => {
                    let change = if spec.is_registered() { PlannedChange::Register } else { PlannedChange::Create };
                    let request = Request::CreateVolume { name: name.clone(), spec: Box::new(spec.clone()) };
                    plan.add(change(name.clone(), spec.plugin.clone()), request);
                }
                Err(refusal) => plan.conflicts.push(Conflict::CannotCreate(name.clone(), refusal)),
            },
        }
    }
    let mut consumers: BTreeSet<&ConsumerName> = manifest.consumers.keys().collect();
    if matches!(owner, ClaimOwner::Declared(_)) {
        let claims = catalog.unfinished().filter_map(|id| catalog.volume(id)).flat_map(|volume| &volume.claims);
        consumers.extend(claims.filter(|claim| claim.owner == *owner).map(|claim| &claim.consumer));
        let waiting = catalog.line(0).map(|queued| &queued.mount_request);
        consumers.extend(
            waiting.filter(|mount_request| mount_request.owner == *owner).map(|mount_request| &mount_request.consumer),
        );
    }
    // Releases go first, since they may free what another consumer now declares.
    let mut mounts = Plan::default();
    for consumer in consumers {
        let nothing = DeclaredConsumer { mount_specs: Vec::new(), any_node: false, on_failure: None };
        let declared = manifest.consumers.get(consumer).unwrap_or(&nothing);
        let mount_request = MountRequest {
            consumer: consumer.clone(),
            node: (!declared.any_node).then(|| node.clone()),
            mount_specs: declared.mount_specs.clone(),
            owner: owner.clone(),
            on_failure: declared.on_failure,
            unknown: Unknown::new(),
        };
        let (mut losses, mut gains) = (Plan::default(), Plan::default());
        plan_consumer(catalog, mount_request, node, &mut losses, &mut gains);
        // Files with an error may not say what was meant, so they take nothing from anybody.
        if plan.conflicts.is_empty() || losses.requests.is_empty() {
            plan.append(losses);
            mounts.append(gains);
        }
    }
    plan.append(mounts);
    plan
}

fn plan_consumer(
    catalog: &Catalog,
    mount_request: MountRequest,
    node: &NodeName,
    releases: &mut Plan,
    mounts: &mut Plan,
) {
    let (consumer, prunes) = (&mount_request.consumer, matches!(mount_request.owner, ClaimOwner::Declared(_)));
    for queued in
        catalog.queued_for(consumer).filter(|queued| prunes && queued.mount_request.owner == mount_request.owner)
    {
        let is_declared = |mount_spec| mount_request.mount_specs.iter().any(|declared| declared.is_like(mount_spec));
        if queued.mount_request.node != mount_request.node || !queued.mount_request.mount_specs.iter().all(is_declared)
        {
            releases.add(PlannedChange::Dequeue(consumer.clone()), Request::Dequeue(queued.id));
        }
    }
    let held = goals::claims_seen_from(catalog, node, consumer);
    let matched = scheduler::match_specs(&mount_request.mount_specs, &held);
    let mut missing = Vec::new();
    let mut obsolete: Vec<_> = held.iter().filter(|(_, claim)| prunes && claim.owner == mount_request.owner).collect();
    obsolete.retain(|held| !matched.contains(&Some(**held)));
    for (mount_spec, held) in mount_request.mount_specs.iter().zip(&matched) {
        match held {
            Some(held @ (_, claim)) if !scheduler::same_terms(&claim.mount_spec, mount_spec) => obsolete.push(held),
            Some((_, claim)) if claim.intent == Intent::Hold => continue,
            _ => {}
        }
        missing.push(mount_spec.source.clone());
    }
    if !obsolete.is_empty() {
        let volumes: Vec<VolumeName> = obsolete.iter().map(|(volume, _)| volume.name.clone()).collect();
        let change = PlannedChange::Unmount(volumes.clone(), consumer.clone());
        let (consumer, node) = (consumer.clone(), node.clone());
        releases.add(change, Request::Unmount { consumer, node, volumes, assume_gone: false });
    }
    if !missing.is_empty() {
        mounts.changes.push(PlannedChange::Mount(missing, consumer.clone()));
    }
    if !mount_request.mount_specs.is_empty() {
        // At boot nobody is there to ask again, and a changed claim must wait for its own release.
        let queue = prunes || !obsolete.is_empty();
        mounts.requests.push(Request::Mount { mount_request, queue });
    }
}

/// A volume comes after the one that it is cloned from.
fn sources_first(manifest: &Manifest) -> Vec<(&VolumeName, &VolumeSpec)> {
    let (mut ordered, mut seen) = (Vec::new(), BTreeSet::new());
    for volume in &manifest.volumes {
        let lineage = std::iter::successors(Some(volume), |(_, spec)| match &spec.origin {
            Origin::Volume(parent) => manifest.volumes.get_key_value(parent),
            _ => None,
        });
        let unseen: Vec<_> = lineage.take_while(|(name, _)| seen.insert(*name)).collect();
        ordered.extend(unseen.into_iter().rev());
    }
    ordered
}

fn amend(volume: &Volume, spec: &VolumeSpec, plan: &mut Plan) {
    let (name, present) = (&volume.name, &volume.spec);
    if let Some(field) = present.lasting_difference(spec) {
        return plan.conflicts.push(Conflict::CannotChange(name.clone(), field));
    }
    plan.goals.push(Goal::Ready(volume.id));
    if spec.size.min > volume.size().max(present.size.min) {
        let request = Request::Expand { name: name.clone(), size: spec.size };
        plan.add(PlannedChange::Expand(name.clone(), spec.size.min), request);
    }
    let mut params = spec.mutable_params.clone();
    params.retain(|key, value| present.mutable_params.get(key) != Some(value));
    if !params.is_empty() {
        plan.add(PlannedChange::Modify(name.clone(), params.clone()), Request::Modify { name: name.clone(), params });
    }
    let update = Update::between(present, spec);
    if update != Update::default() {
        plan.add(PlannedChange::Update(name.clone()), Request::Update { name: name.clone(), update });
    }
}
