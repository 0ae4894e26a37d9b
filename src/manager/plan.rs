//! Turns what manifests declare into the requests that bring it about. No plan deletes a volume.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::catalog::Catalog;
use super::reasons::Refusal;
use super::{capabilities, declarations, goals, pending_changes, scheduler};
use crate::model::{
    ClaimOwner, ConsumerName, DeclaredConsumer, DockerRequest, Goal, Intent, Manifest, Map, MountRequest, NodeName,
    Origin, Phase, PluginName, Request, Schedule, ScheduleName, Source, Unknown, Update, Volume, VolumeName,
    VolumeSpec,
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
    Disown(VolumeName),
    Expand(VolumeName, u64),
    Modify(VolumeName, Map),
    Update(VolumeName),
    Dequeue(ConsumerName),
    Unmount(Vec<VolumeName>, ConsumerName),
    Mount(Vec<Source>, ConsumerName),
    SetSchedule(ScheduleName),
    RemoveSchedule(ScheduleName),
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
        if catalog.volume_named(name).is_some_and(|volume| volume.is_owned_by_engine()) {
            let request = Request::Docker(DockerRequest::Disown { volume: name.clone() });
            plan.add(PlannedChange::Disown(name.clone()), request);
        }
        match catalog.volume_like(name) {
            Some(volume)
                if volume.name == *name && matches!(volume.lifecycle.phase, Phase::Creating | Phase::Ready) =>
            {
                amend(catalog, volume, manifest.declared_for(name, &volume.spec).unwrap_or(spec), &mut plan);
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
    let mut consumers = sharers_together(&manifest.consumers);
    if matches!(owner, ClaimOwner::Declared(_)) {
        let undeclared = owned_consumers(catalog, owner).into_iter().filter(|it| !manifest.consumers.contains_key(*it));
        consumers.extend(undeclared);
    }
    // Releases go first, since they may free what another consumer now declares.
    let mut mounts = Plan::default();
    for consumer in consumers {
        let (mut losses, mut gains) = (Plan::default(), Plan::default());
        let mount_request = request_for(consumer, manifest.consumers.get(consumer), node, owner);
        plan_consumer(catalog, mount_request, node, &mut losses, &mut gains);
        // Files with an error may not say what was meant, so they take nothing from anybody.
        if plan.conflicts.is_empty() || losses.requests.is_empty() {
            plan.append(losses);
            mounts.append(gains);
        }
    }
    plan.append(mounts);
    plan_schedules(catalog, manifest, owner, &mut plan);
    plan
}

/// The requests that make movable consumers what the manifest that counts for them declares. `declared` has this node's.
/// With no `consumers` given, it looks at all that any manifest has put in place.
pub fn follow_declarations(
    catalog: &Catalog,
    declared: &BTreeMap<ConsumerName, DeclaredConsumer>,
    consumers: Option<&BTreeSet<ConsumerName>>,
    node: &NodeName,
) -> Vec<Request> {
    let owner = ClaimOwner::Declared(node.clone());
    let is_wanted = |consumer: &&ConsumerName| {
        let held = catalog.claims_of(consumer);
        let mut waiting = catalog.queued_for(consumer).map(|queued| &queued.mount_request);
        held.iter().any(|(_, claim)| claim.movable && claim.intent == Intent::Hold && is_declared(&claim.owner))
            || waiting.any(|request| request.node.is_none() && is_declared(&request.owner))
    };
    let consumers = consumers.map_or_else(|| owned_consumers(catalog, &owner), |given| given.iter().collect());
    let (mut releases, mut mounts) = (Plan::default(), Plan::default());
    for consumer in consumers.into_iter().filter(is_wanted) {
        // What this node declares for itself alone is no business of this plan's.
        if catalog.claims_of(consumer).iter().any(|(_, claim)| !claim.movable && claim.owner == owner) {
            continue;
        }
        let mut gains = Plan::default();
        let mount_request = request_for(consumer, declared.get(consumer), node, &owner);
        plan_consumer(catalog, mount_request, node, &mut releases, &mut gains);
        if !gains.changes.is_empty() {
            mounts.append(gains);
        }
    }
    releases.append(mounts);
    releases.requests
}

fn is_declared(owner: &ClaimOwner) -> bool {
    matches!(owner, ClaimOwner::Declared(_))
}

/// The consumers that have or await a claim of this owner's, or a movable one of any node's manifest.
fn owned_consumers<'a>(catalog: &'a Catalog, owner: &ClaimOwner) -> BTreeSet<&'a ConsumerName> {
    let counts = |theirs: &ClaimOwner, is_movable: bool| theirs == owner || (is_movable && is_declared(theirs));
    let claims = catalog.unfinished().filter_map(|id| catalog.volume(id)).flat_map(|volume| &volume.claims);
    let holding = claims.filter(|claim| counts(&claim.owner, claim.movable)).map(|claim| &claim.consumer);
    let waiting = catalog.line(0).map(|queued| &queued.mount_request);
    holding.chain(waiting.filter(|it| counts(&it.owner, it.node.is_none())).map(|it| &it.consumer)).collect()
}

fn request_for(
    consumer: &ConsumerName,
    declared: Option<&DeclaredConsumer>,
    node: &NodeName,
    owner: &ClaimOwner,
) -> MountRequest {
    MountRequest {
        consumer: consumer.clone(),
        node: (!declared.is_some_and(|it| it.any_node)).then(|| node.clone()),
        prefer: declared.map(|it| it.prefer.clone()).unwrap_or_default(),
        moving: None,
        on_failure: declared.and_then(|it| it.on_failure),
        mount_specs: declared.map(|it| it.mount_specs.clone()).unwrap_or_default(),
        owner: owner.clone(),
        container: None,
        unknown: Unknown::new(),
    }
}

/// By name, but that each movable consumer is followed by those it shares volumes with, which then join it on its node.
fn sharers_together(consumers: &BTreeMap<ConsumerName, DeclaredConsumer>) -> Vec<&ConsumerName> {
    fn volumes(declared: &DeclaredConsumer) -> impl Iterator<Item = &VolumeName> {
        let sources = declared.mount_specs.iter().filter(|_| declared.any_node).map(|wanted| &wanted.source);
        sources.filter_map(|source| if let Source::Volume(name) = source { Some(name) } else { None })
    }
    let mut users: BTreeMap<&VolumeName, Vec<&ConsumerName>> = BTreeMap::new();
    for (name, declared) in consumers {
        volumes(declared).for_each(|volume| users.entry(volume).or_default().push(name));
    }
    let (mut ordered, mut seen) = (Vec::new(), BTreeSet::new());
    for first in consumers.keys() {
        let mut next = VecDeque::from([first]);
        while let Some(name) = next.pop_front() {
            if seen.insert(name) {
                ordered.push(name);
                next.extend(
                    consumers.get(name).into_iter().flat_map(volumes).filter_map(|it| users.remove(it)).flatten(),
                );
            }
        }
    }
    ordered
}

fn plan_schedules(catalog: &Catalog, manifest: &Manifest, owner: &ClaimOwner, plan: &mut Plan) {
    let declarer = if let ClaimOwner::Declared(node) = owner { Some(node) } else { None };
    for (name, spec) in &manifest.schedules {
        let is_known_as_declared =
            |schedule: &Schedule| declarer.is_none_or(|node| schedule.declared_by.contains(node));
        if !catalog.schedule(name).is_some_and(|schedule| schedule.spec == *spec && is_known_as_declared(schedule)) {
            let request =
                Request::SetSchedule { name: name.clone(), spec: Box::new(spec.clone()), declarer: declarer.cloned() };
            plan.add(PlannedChange::SetSchedule(name.clone()), request);
        }
    }
    let Some(node) = declarer.filter(|_| plan.conflicts.is_empty()) else { return };
    for Schedule { name, declared_by, .. } in catalog.schedules_after("").map(|schedule| &**schedule) {
        if declared_by.contains(node) && !manifest.schedules.contains_key(name) {
            let request = Request::DeleteSchedule { name: name.clone(), declarer: Some(node.clone()) };
            plan.add(PlannedChange::RemoveSchedule(name.clone()), request);
        }
    }
}

fn plan_consumer(
    catalog: &Catalog,
    mount_request: MountRequest,
    node: &NodeName,
    releases: &mut Plan,
    mounts: &mut Plan,
) {
    let (consumer, prunes) = (&mount_request.consumer, matches!(mount_request.owner, ClaimOwner::Declared(_)));
    let is_movable = mount_request.node.is_none();
    let decides = prunes && declarations::decides(catalog, consumer, node, is_movable);
    if prunes && is_movable && !decides {
        return;
    }
    let may_end = |owner: &ClaimOwner, is_movable: bool| {
        if is_movable { decides && is_declared(owner) } else { prunes && *owner == mount_request.owner }
    };
    for queued in
        catalog.queued_for(consumer).filter(|it| may_end(&it.mount_request.owner, it.mount_request.node.is_none()))
    {
        let is_still_wanted =
            |mount_spec| mount_request.mount_specs.iter().any(|declared| declared.is_like(mount_spec));
        if queued.mount_request.node != mount_request.node
            || !queued.mount_request.mount_specs.iter().all(is_still_wanted)
        {
            releases.add(PlannedChange::Dequeue(consumer.clone()), Request::Dequeue(queued.id));
        }
    }
    let held = goals::claims_seen_from(catalog, node, consumer);
    let matched = scheduler::match_specs(&mount_request.mount_specs, &held);
    let mut missing = Vec::new();
    let mut obsolete: Vec<_> = held.iter().filter(|(_, claim)| may_end(&claim.owner, claim.movable)).collect();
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

fn amend(catalog: &Catalog, volume: &Volume, spec: &VolumeSpec, plan: &mut Plan) {
    let (name, present) = (&volume.name, &volume.spec);
    if let Some(field) = present.lasting_difference(spec) {
        return plan.conflicts.push(Conflict::CannotChange(name.clone(), field));
    }
    plan.goals.push(Goal::Ready(volume.id));
    // A shortfall that cannot be made up is listed as a problem, and must not hold up the rest of the manifest.
    let is_more_than_before = spec.size.min > present.size.min;
    if spec.size.min > volume.assured_size() && (is_more_than_before || pending_changes::can_expand(catalog, volume)) {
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
