//! Placement: a pure function from the records and a mount request to a node and volumes, or to a reason for each node.

use std::sync::Arc;

use super::capabilities;
use super::catalog::Catalog;
use super::obstacle::{Obstacle, Obstacles, Rule};
use crate::limits;
use crate::model::{
    AccessType, Availability, Claim, Feature, Intent, Map, MountRequest, MountSpec, NodeName, Phase, Sharing, Source,
    Standing, Volume,
};

pub struct Placement {
    pub node: NodeName,
    /// One for each mount spec, in their order.
    pub volumes: Vec<Arc<Volume>>,
}

/// A claim, and the volume that it is on.
pub type Held<'a> = (&'a Arc<Volume>, &'a Claim);

/// For each mount spec, the claim among `held` that answers it. No claim answers two.
pub fn match_specs<'a>(mount_specs: &[MountSpec], held: &[Held<'a>]) -> Vec<Option<Held<'a>>> {
    let mut left = held.to_vec();
    let mut matched = vec![None; mount_specs.len()];
    // Specs that name their volume choose first, so that a group cannot take it from them.
    let named = |wanted: &MountSpec, (volume, _): &Held| match &wanted.source {
        Source::Volume(name) => volume.name == *name,
        Source::Group(_) => wanted.member == Some(volume.id),
    };
    let alike = |wanted: &MountSpec, (_, claim): &Held| wanted.member.is_none() && claim.mount_spec.is_like(wanted);
    let same_group =
        |wanted: &MountSpec, (_, claim): &Held| wanted.member.is_none() && claim.mount_spec.source == wanted.source;
    for answers in [&named as &dyn Fn(&MountSpec, &Held) -> bool, &alike, &same_group] {
        for (wanted, slot) in mount_specs.iter().zip(&mut matched).filter(|(_, slot)| slot.is_none()) {
            *slot = left.iter().position(|held| answers(wanted, held)).map(|index| left.remove(index));
        }
    }
    matched
}

/// Whether a claim that was made for one of the two would serve the other.
pub fn same_terms(one: &MountSpec, other: &MountSpec) -> bool {
    one.read_only == other.read_only && one.at == other.at
}

pub fn place(catalog: &Catalog, request: &MountRequest) -> Result<Placement, Obstacles> {
    let held = catalog.claims_of(&request.consumer);
    let mut obstacles = Vec::new();
    for node in candidates(catalog, request, &held)? {
        let here: Vec<Held> = held.iter().copied().filter(|(_, claim)| claim.node == node).collect();
        match place_on(catalog, &node, request, &here) {
            Ok(volumes) => return Ok(Placement { node, volumes }),
            Err(obstacle) => obstacles.push((node, obstacle)),
        }
    }
    Err(Obstacles(obstacles))
}

/// The nodes to try, best first.
fn candidates(catalog: &Catalog, request: &MountRequest, held: &[Held]) -> Result<Vec<NodeName>, Obstacles> {
    if let Some(node) = &request.node {
        return Ok(vec![node.clone()]);
    }
    // A consumer runs in one place: it stays where it is, and starts elsewhere only once it has left.
    if let Some((_, claim)) = held.iter().find(|(_, claim)| claim.movable) {
        return match catalog.standing(&claim.node) {
            Standing::Active if claim.moving_to.is_none() => Ok(vec![claim.node.clone()]),
            _ => Err(Obstacles(vec![(claim.node.clone(), Obstacle::Leaving(claim.node.clone()))])),
        };
    }
    let Some((from, to)) = &request.moving else { return Ok(rank_nodes(catalog, &request.prefer)) };
    let mut nodes = rank_nodes(catalog, std::iter::once(to).chain(&request.prefer));
    nodes.retain(|node| node != from);
    // Back is better than nowhere, but not while the others of its party are still on their way out.
    let is_leaving = |volume: &Arc<Volume>| {
        let stays = |claim: &Claim| claim.intent == Intent::Hold && claim.moving_to.is_none();
        let is_there = volume.attachment(from).is_some() || volume.claims_on(from).next().is_some();
        is_there && !volume.claims_on(from).any(stays)
    };
    if !request.mount_specs.iter().filter_map(|wanted| named_by(catalog, wanted)).any(is_leaving) {
        nodes.push(from.clone());
    }
    Ok(nodes)
}

/// All nodes: the preferred ones in their order, and then those with the fewest volumes.
pub fn rank_nodes<'a>(catalog: &Catalog, preferred: impl IntoIterator<Item = &'a NodeName>) -> Vec<NodeName> {
    let preferred: Vec<&NodeName> = preferred.into_iter().collect();
    let place = |node: &NodeName| preferred.iter().position(|it| *it == node).unwrap_or(usize::MAX);
    let mut nodes: Vec<_> =
        catalog.nodes().map(|it| (place(&it.name), catalog.count_on(&it.name, None), &it.name)).collect();
    nodes.sort_unstable();
    nodes.into_iter().map(|(.., name)| name.clone()).collect()
}

fn place_on(
    catalog: &Catalog,
    node: &NodeName,
    request: &MountRequest,
    held: &[Held],
) -> Result<Vec<Arc<Volume>>, Obstacle> {
    check_paths(&request.mount_specs)?;
    let matched = match_specs(&request.mount_specs, held);
    let is_kept = |held: &Option<Held>| held.is_some_and(|(_, claim)| claim.intent == Intent::Hold);
    if !matched.iter().all(is_kept) {
        check_node(catalog, node)?;
    }
    if held.len() + matched.iter().filter(|held| held.is_none()).count() > limits::CLAIMS_PER_CONSUMER {
        return Err(Obstacle::TooManyClaims);
    }
    let mut chosen: Vec<Option<&Arc<Volume>>> = matched.iter().map(|held| held.map(|(volume, _)| volume)).collect();
    let is_movable = |(wanted, held): (&MountSpec, &Option<Held>)| held.is_none() && takes_any_member(catalog, wanted);
    let movable: Vec<bool> = request.mount_specs.iter().zip(&matched).map(is_movable).collect();
    let named_first = [true, false].into_iter().flat_map(|named| {
        request.mount_specs.iter().enumerate().filter(move |(_, wanted)| takes_any_member(catalog, wanted) != named)
    });
    for (index, wanted) in named_first {
        let trial = Trial { catalog, node, request, wanted, held, chosen: &chosen };
        match matched[index] {
            Some((volume, claim)) => trial.keep(volume, claim)?,
            None => assign_volume(catalog, node, request, held, index, &mut chosen, &mut movable.clone())?,
        }
    }
    Ok(chosen.into_iter().flatten().cloned().collect())
}

/// Finds a volume for one mount spec. A spec on other terms gives up its member of a group, if another will do for it.
fn assign_volume<'a>(
    catalog: &'a Catalog,
    node: &NodeName,
    request: &MountRequest,
    held: &[Held],
    index: usize,
    chosen: &mut [Option<&'a Arc<Volume>>],
    movable: &mut [bool],
) -> Result<(), Obstacle> {
    let wanted = &request.mount_specs[index];
    let obstacle = match (Trial { catalog, node, request, wanted, held, chosen }).choose() {
        Err(obstacle @ Obstacle::Group(..)) => obstacle,
        choice => return choice.map(|volume| chosen[index] = Some(volume)),
    };
    let terms = |wanted: &MountSpec| (wanted.read_only, wanted.at.is_some());
    let is_rival = |(_, other): &(usize, &MountSpec)| other.source == wanted.source && terms(other) != terms(wanted);
    for (rival, _) in request.mount_specs.iter().enumerate().filter(is_rival) {
        let Some(volume) = chosen[rival].take_if(|_| movable[rival]) else { continue };
        if (Trial { catalog, node, request, wanted, held, chosen }).check(volume).is_ok() {
            chosen[index] = Some(volume);
            movable[rival] = false;
            if assign_volume(catalog, node, request, held, rival, chosen, movable).is_ok() {
                return Ok(());
            }
        }
        chosen[index] = None;
        chosen[rival] = Some(volume);
    }
    Err(obstacle)
}

/// The one volume that a spec asks for, if that exists.
pub fn named_by<'a>(catalog: &'a Catalog, wanted: &MountSpec) -> Option<&'a Arc<Volume>> {
    match &wanted.source {
        Source::Volume(name) => catalog.volume_named(name),
        Source::Group(_) => catalog.volume(wanted.member?),
    }
}

fn takes_any_member(catalog: &Catalog, wanted: &MountSpec) -> bool {
    matches!(wanted.source, Source::Group(_)) && named_by(catalog, wanted).is_none()
}

pub fn check_node(catalog: &Catalog, node: &NodeName) -> Result<(), Obstacle> {
    match (catalog.presence(node), catalog.standing(node)) {
        (None, _) if catalog.node(node).is_none() => Err(Obstacle::NoSuchNode(node.clone())),
        (Some(presence), Standing::Active) if presence.halting => Err(Obstacle::NodeHalting(node.clone())),
        (Some(_), Standing::Active) => Ok(()),
        (None, Standing::Active) => Err(Obstacle::NodeDown(node.clone())),
        (_, standing) => Err(Obstacle::NodeClosed(node.clone(), standing)),
    }
}

/// Passes while the volume's or the node's topology is not known yet; it is checked again before the attach.
pub fn check_topology(catalog: &Catalog, volume: &Volume, node: &NodeName) -> Result<(), Rule> {
    let info =
        capabilities::plugin_info(catalog, node, &volume.spec.plugin).filter(|info| info.plugin.has(Feature::Topology));
    let (Some(provision), Some(service)) = (&volume.provision, info.and_then(|info| info.node.as_ref())) else {
        return Ok(());
    };
    if provision.topology.is_empty() || provision.topology.iter().any(|place| is_within(place, &service.topology)) {
        return Ok(());
    }
    Err(Rule::Topology(node.clone(), service.topology.clone()))
}

pub fn check_watchdog(catalog: &Catalog, volume: &Volume, node: &NodeName) -> Result<(), Rule> {
    let fails = catalog.presence(node).is_some_and(|presence| presence.watchdog_fails);
    if fails && volume.needs_watchdog() { Err(Rule::WatchdogFails(node.clone())) } else { Ok(()) }
}

fn check_paths(mount_specs: &[MountSpec]) -> Result<(), Obstacle> {
    let mut paths: Vec<_> = mount_specs.iter().filter_map(|wanted| wanted.at.as_ref()).collect();
    // Paths sort by component, so whatever lies in one comes right after it.
    paths.sort_unstable();
    let overlap = paths.windows(2).find(|pair| pair[1].starts_with(pair[0]));
    overlap.map_or(Ok(()), |pair| Err(Obstacle::PathsOverlap(pair[0].clone(), pair[1].clone())))
}

/// Whether a node has every segment of a place. CSI compares keys without case.
fn is_within(place: &Map, node: &Map) -> bool {
    place.iter().all(|(key, value)| node.iter().any(|(has, is)| has.eq_ignore_ascii_case(key) && is == value))
}

/// One mount spec on one node, given what the rest of its request has taken.
struct Trial<'a, 'b> {
    catalog: &'a Catalog,
    node: &'b NodeName,
    request: &'b MountRequest,
    wanted: &'b MountSpec,
    held: &'b [Held<'b>],
    chosen: &'b [Option<&'b Arc<Volume>>],
}

impl<'a> Trial<'a, '_> {
    fn keep(&self, volume: &Arc<Volume>, claim: &Claim) -> Result<(), Obstacle> {
        let is_rival = |other: &&Claim| other.node != *self.node && other.intent != Intent::Release;
        let verdict = if !same_terms(&claim.mount_spec, self.wanted) {
            Err(Rule::OtherTerms)
        } else if claim.intent == Intent::Hold {
            Ok(())
        } else if let Some(rival) = volume.claims.iter().find(is_rival).filter(|_| !volume.spec.spans_nodes()) {
            // After a restore of etcd, a claim can still be releasing here while the volume is in use elsewhere.
            Err(Rule::OnOtherNode(rival.node.clone()))
        } else {
            self.check_open(volume)
        };
        verdict.map_err(|rule| Obstacle::Volume(Arc::clone(volume), rule))
    }

    fn choose(&self) -> Result<&'a Arc<Volume>, Obstacle> {
        let catalog = self.catalog;
        if let Some((path, volume)) = self.wanted.at.as_ref().and_then(|at| catalog.overlapping_path(self.node, at)) {
            return Err(Obstacle::PathTaken { path, by: volume.name.clone() });
        }
        let check =
            |volume: &Arc<Volume>| self.check(volume).map_err(|rule| Obstacle::Volume(Arc::clone(volume), rule));
        let group = match (named_by(catalog, self.wanted), &self.wanted.source) {
            (Some(volume), _) => return check(volume).map(|()| volume),
            (None, Source::Volume(name)) => return Err(Obstacle::NoSuchVolume(name.clone())),
            (None, Source::Group(group)) => group,
        };
        let mut reasons = Vec::new();
        for (volume, is_open) in catalog.group_members(group) {
            let has_said_enough = reasons.len() >= limits::NAMED_IN_MESSAGE;
            if !is_open && has_said_enough {
                break;
            }
            match check(volume) {
                Ok(()) if is_open => return Ok(volume),
                Ok(()) | Err(Obstacle::Volume(_, Rule::AskedTwice)) => {}
                Err(obstacle) => reasons.extend((!has_said_enough).then_some(obstacle)),
            }
        }
        Err(Obstacle::Group(group.clone(), reasons))
    }

    /// Rules that no waiting can change come first.
    fn check(&self, volume: &Volume) -> Result<(), Rule> {
        let mut taken = self.chosen.iter().flatten().copied().chain(self.held.iter().map(|(volume, _)| *volume));
        if taken.any(|other| other.id == volume.id) {
            return Err(Rule::AskedTwice);
        }
        self.check_terms(volume)?;
        self.check_open(volume)?;
        self.check_sharing(volume)?;
        check_watchdog(self.catalog, volume, self.node)?;
        self.check_plugin(volume)
    }

    fn check_terms(&self, volume: &Volume) -> Result<(), Rule> {
        let (spec, wanted) = (&volume.spec, self.wanted);
        if let Some(temporary) = volume.temporary.filter(|_| wanted.snapshot.is_none()) {
            return Err(Rule::Temporary(temporary));
        }
        let only_a_bind_protects = wanted.read_only && !spec.read_only_target(true);
        let can_bind = self.catalog.presence(self.node).is_none_or(|presence| presence.can_bind);
        match (spec.access, &volume.lifecycle.home) {
            _ if spec.sharing == Sharing::ReadOnly && !wanted.read_only => Err(Rule::ReadOnlyVolume),
            (AccessType::Block, _) if wanted.at.is_some() => Err(Rule::BlockAtPath),
            (AccessType::Block, _) if only_a_bind_protects => Err(Rule::ReadOnlyBlock),
            _ if !can_bind && (only_a_bind_protects || wanted.at.is_some()) => Err(Rule::NeedsBind),
            (_, Some(home)) if home != self.node => Err(Rule::Pinned(home.clone())),
            _ => Ok(()),
        }
    }

    fn check_open(&self, volume: &Volume) -> Result<(), Rule> {
        match (volume.lifecycle.phase, volume.availability) {
            // A manifest's claim stays through a failure, and covers its path meanwhile.
            (Phase::Failed, _) if !self.request.owner.is_from_manifest() => Err(Rule::Phase(Phase::Failed)),
            (Phase::Deleting, _) => Err(Rule::Phase(Phase::Deleting)),
            (_, Availability::Active) => Ok(()),
            (_, availability) => Err(Rule::Availability(availability)),
        }
    }

    /// Claims that are still releasing count: their consumers may have files open.
    fn check_sharing(&self, volume: &Volume) -> Result<(), Rule> {
        let nodes = volume.claims.iter().map(|claim| &claim.node);
        let elsewhere = nodes.chain(volume.attachments.iter().map(|it| &it.node)).find(|node| *node != self.node);
        let has_writer = || volume.claims.iter().any(|claim| !claim.mount_spec.read_only);
        match (volume.spec.sharing, elsewhere) {
            (Sharing::None, _) if !volume.claims.is_empty() => Err(Rule::Held),
            (_, Some(other)) if !volume.spec.spans_nodes() => Err(Rule::OnOtherNode(other.clone())),
            (Sharing::OneWriter, _) if !self.wanted.read_only && has_writer() => Err(Rule::HasWriter),
            _ if volume.claims.len() >= limits::CLAIMS_PER_VOLUME => Err(Rule::Full),
            _ => Ok(()),
        }
    }

    fn check_plugin(&self, volume: &Volume) -> Result<(), Rule> {
        let (node, plugin) = (self.node, &volume.spec.plugin);
        let status = capabilities::instance(self.catalog, node, plugin).ok_or_else(|| Rule::NoPlugin(node.clone()))?;
        // Where the node is given, the claim can wait there. Where it is chosen, the choice needs the handshake.
        let is_chosen = self.request.node.is_none();
        let Some(info) = &status.plugin_info else {
            return if is_chosen { Err(Rule::PluginNotReady(node.clone())) } else { Ok(()) };
        };
        if is_chosen && volume.lifecycle.phase == Phase::Creating && info.plugin.has(Feature::Topology) {
            return Err(Rule::PluginNotReady(node.clone()));
        }
        let service = info.node.as_ref().ok_or_else(|| Rule::NoPlugin(node.clone()))?;
        let is_new = |volume: &Volume| {
            volume.spec.plugin == *plugin
                && volume.claims_on(node).next().is_none()
                && volume.attachment(node).is_none()
        };
        let coming = self.chosen.iter().flatten().filter(|other| is_new(other)).count();
        let count = (self.catalog.count_on(node, Some(plugin)) + coming) as u64;
        if service.max_volumes > 0 && count >= service.max_volumes && is_new(volume) {
            return Err(Rule::NodeFull(node.clone(), service.max_volumes));
        }
        check_topology(self.catalog, volume, node)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::manager::fixtures::{Rig, mount_request, name, spec};
    use crate::model::VolumeSpec;

    fn broken_rule(rig: &Rig, request: &MountRequest) -> Option<Rule> {
        match place(rig.catalog(), request).err()?.0.remove(0) {
            (_, Obstacle::Volume(_, rule)) => Some(rule),
            (_, other) => panic!("{other}"),
        }
    }

    #[test]
    fn scope_and_sharing_decide_on_a_second_consumer() {
        use crate::model::Scope::{Multi, Single};
        for (scope, sharing, node, rule) in [
            (Single, Sharing::None, "a", Some(Rule::Held)),
            (Single, Sharing::All, "a", None),
            (Single, Sharing::All, "b", Some(Rule::OnOtherNode(name("a")))),
            (Multi, Sharing::OneWriter, "b", Some(Rule::HasWriter)),
            (Multi, Sharing::All, "b", None),
        ] {
            let mut rig = Rig::new();
            rig.create("db", VolumeSpec { scope, sharing, ..spec() });
            rig.mount("first", "a", "db").unwrap();
            assert_eq!(broken_rule(&rig, &mount_request("second", Some(node), &["db"])), rule);
        }
    }

    #[test]
    fn a_group_gives_a_free_member_on_the_node_with_fewest_volumes() {
        let mut rig = Rig::new();
        for volume in ["one", "two"] {
            rig.create(volume, VolumeSpec { group: Some(name("pool")), ..spec() });
        }
        rig.mount("first", "a", "one").unwrap();
        let placement = place(rig.catalog(), &mount_request("second", None, &["group:pool"])).unwrap();
        assert_eq!((placement.node.as_str(), placement.volumes[0].name.as_str()), ("b", "two"));
    }
}
