//! Placement: a pure function from the records and a mount request to a node and volumes, or to a reason for each node.

use std::sync::Arc;

use super::Catalog;
use super::index::CLOSED;
use super::obstacle::{Obstacle, Rule};
use crate::limits;
use crate::model::{
    AccessType, Availability, Claim, Feature, Intent, Map, MountRequest, MountSpec, Name, Phase, Sharing, Source,
    Standing, Volume,
};

pub struct Placement {
    pub node: Name,
    /// One for each want, in their order.
    pub volumes: Vec<Arc<Volume>>,
}

/// A claim, and the volume that it is on.
pub type Held<'a> = (&'a Arc<Volume>, &'a Claim);

/// For each want, the claim among `held` that answers it. No claim answers two.
pub fn match_mount_specs<'a>(mount_specs: &[MountSpec], held: &[Held<'a>]) -> Vec<Option<Held<'a>>> {
    let mut left = held.to_vec();
    let mut matched = vec![None; mount_specs.len()];
    // Wants that name their volume choose first, so that a group cannot take it from them.
    let named = |mount_spec: &MountSpec, (volume, _): &Held| match &mount_spec.source {
        Source::Volume(name) => volume.name == *name,
        Source::Group(_) => mount_spec.member == Some(volume.id),
    };
    let alike =
        |mount_spec: &MountSpec, (_, claim): &Held| mount_spec.member.is_none() && claim.mount_spec.is_like(mount_spec);
    let same_group = |mount_spec: &MountSpec, (_, claim): &Held| {
        mount_spec.member.is_none() && claim.mount_spec.source == mount_spec.source
    };
    for answers in [&named as &dyn Fn(&MountSpec, &Held) -> bool, &alike, &same_group] {
        for (mount_spec, slot) in mount_specs.iter().zip(&mut matched).filter(|(_, slot)| slot.is_none()) {
            *slot = left.iter().position(|held| answers(mount_spec, held)).map(|index| left.remove(index));
        }
    }
    matched
}

impl Catalog {
    pub fn place(&self, mount_request: &MountRequest) -> Result<Placement, Vec<(Name, Obstacle)>> {
        let held = self.claims_of(&mount_request.consumer);
        let mut obstacles = Vec::new();
        for node in self.candidates(mount_request, &held)? {
            let here: Vec<Held> = held.iter().copied().filter(|(_, claim)| claim.node == node).collect();
            match self.place_on(&node, mount_request, &here) {
                Ok(volumes) => return Ok(Placement { node, volumes }),
                Err(obstacle) => obstacles.push((node, obstacle)),
            }
        }
        Err(obstacles)
    }

    /// The nodes to try, best first.
    fn candidates(&self, mount_request: &MountRequest, held: &[Held]) -> Result<Vec<Name>, Vec<(Name, Obstacle)>> {
        if let Some(node) = &mount_request.node {
            return Ok(vec![node.clone()]);
        }
        // A consumer runs in one place: it stays where it is, and starts elsewhere only once it has left.
        if let Some((_, claim)) = held.iter().find(|(_, claim)| claim.movable) {
            return match self.standing(&claim.node) {
                Standing::Active => Ok(vec![claim.node.clone()]),
                _ => Err(vec![(claim.node.clone(), Obstacle::Leaving(claim.node.clone()))]),
            };
        }
        let mut nodes: Vec<(usize, Name)> =
            self.nodes().map(|it| (self.count_on(&it.name, None), it.name.clone())).collect();
        nodes.sort_unstable();
        Ok(nodes.into_iter().map(|(_, name)| name).collect())
    }

    fn place_on(&self, node: &Name, mount_request: &MountRequest, held: &[Held]) -> Result<Vec<Arc<Volume>>, Obstacle> {
        check_paths(&mount_request.mount_specs)?;
        let matched = match_mount_specs(&mount_request.mount_specs, held);
        let is_kept = |held: &Option<Held>| held.is_some_and(|(_, claim)| claim.intent == Intent::Hold);
        if !matched.iter().all(is_kept) {
            self.check_node(node)?;
        }
        if held.len() + matched.iter().filter(|held| held.is_none()).count() > limits::CLAIMS_PER_CONSUMER {
            return Err(Obstacle::TooManyClaims);
        }
        let mut chosen: Vec<Option<&Arc<Volume>>> = matched.iter().map(|held| held.map(|(volume, _)| volume)).collect();
        let is_movable =
            |(mount_spec, held): (&MountSpec, &Option<Held>)| held.is_none() && self.named_by(mount_spec).is_none();
        let movable: Vec<bool> = mount_request.mount_specs.iter().zip(&matched).map(is_movable).collect();
        let named_first = [true, false].into_iter().flat_map(|named| {
            mount_request
                .mount_specs
                .iter()
                .enumerate()
                .filter(move |(_, mount_spec)| self.named_by(mount_spec).is_some() == named)
        });
        for (index, mount_spec) in named_first {
            let trial = Trial { catalog: self, node, mount_request, mount_spec, held, chosen: &chosen };
            match matched[index] {
                Some((volume, claim)) => trial.keep(volume, claim)?,
                None => self.seat(node, mount_request, held, index, &mut chosen, &mut movable.clone())?,
            }
        }
        Ok(chosen.into_iter().flatten().cloned().collect())
    }

    /// Finds a volume for one want. A want on other terms gives up its member of a group, if another will do for it.
    fn seat<'a>(
        &'a self,
        node: &Name,
        mount_request: &MountRequest,
        held: &[Held],
        index: usize,
        chosen: &mut [Option<&'a Arc<Volume>>],
        movable: &mut [bool],
    ) -> Result<(), Obstacle> {
        let mount_spec = &mount_request.mount_specs[index];
        let obstacle = match (Trial { catalog: self, node, mount_request, mount_spec, held, chosen }).choose() {
            Err(obstacle @ Obstacle::Group(..)) => obstacle,
            choice => return choice.map(|volume| chosen[index] = Some(volume)),
        };
        let terms = |mount_spec: &MountSpec| (mount_spec.read_only, mount_spec.at.is_some());
        let is_rival =
            |(_, other): &(usize, &MountSpec)| other.source == mount_spec.source && terms(other) != terms(mount_spec);
        for (rival, _) in mount_request.mount_specs.iter().enumerate().filter(is_rival) {
            let Some(volume) = chosen[rival].take_if(|_| movable[rival]) else { continue };
            if (Trial { catalog: self, node, mount_request, mount_spec, held, chosen }).check(volume).is_ok() {
                (chosen[index], movable[rival]) = (Some(volume), false);
                if self.seat(node, mount_request, held, rival, chosen, movable).is_ok() {
                    return Ok(());
                }
            }
            (chosen[index], chosen[rival]) = (None, Some(volume));
        }
        Err(obstacle)
    }

    /// `None` if any member of a group will do.
    fn named_by(&self, mount_spec: &MountSpec) -> Option<Result<&Arc<Volume>, Obstacle>> {
        match &mount_spec.source {
            Source::Volume(name) => Some(self.volume_named(name).ok_or_else(|| Obstacle::NoSuchVolume(name.clone()))),
            Source::Group(_) => self.volume(mount_spec.member?).map(Ok),
        }
    }

    fn check_node(&self, node: &Name) -> Result<(), Obstacle> {
        match (self.presence(node), self.standing(node)) {
            (None, _) if self.node(node).is_none() => Err(Obstacle::NoSuchNode(node.clone())),
            (Some(presence), Standing::Active) if presence.halting => Err(Obstacle::NodeHalting(node.clone())),
            (Some(_), Standing::Active) => Ok(()),
            (None, Standing::Active) => Err(Obstacle::NodeDown(node.clone())),
            (_, standing) => Err(Obstacle::NodeClosed(node.clone(), standing)),
        }
    }

    /// Passes while the volume's or the node's topology is not known yet; it is checked again before the attach.
    pub fn check_topology(&self, volume: &Volume, node: &Name) -> Result<(), Rule> {
        let plugin_info =
            self.plugin_info(node, &volume.spec.plugin).filter(|plugin_info| plugin_info.plugin.has(Feature::Topology));
        let (Some(provision), Some(service)) =
            (&volume.provision, plugin_info.and_then(|plugin_info| plugin_info.node.as_ref()))
        else {
            return Ok(());
        };
        if provision.topology.is_empty() || provision.topology.iter().any(|place| is_within(place, &service.topology)) {
            return Ok(());
        }
        Err(Rule::Topology(node.clone(), service.topology.clone()))
    }
}

fn check_paths(mount_specs: &[MountSpec]) -> Result<(), Obstacle> {
    let mut paths: Vec<_> = mount_specs.iter().filter_map(|mount_spec| mount_spec.at.as_ref()).collect();
    // Paths sort by component, so whatever lies in one comes right after it.
    paths.sort_unstable();
    let overlap = paths.windows(2).find(|pair| pair[1].starts_with(pair[0]));
    overlap.map_or(Ok(()), |pair| Err(Obstacle::PathsOverlap(pair[0].clone(), pair[1].clone())))
}

/// Whether a node has every segment of a place. CSI compares keys without case.
fn is_within(place: &Map, node: &Map) -> bool {
    place.iter().all(|(key, value)| node.iter().any(|(has, is)| has.eq_ignore_ascii_case(key) && is == value))
}

/// One want on one node, given what the rest of its mount request has taken.
struct Trial<'a, 'b> {
    catalog: &'a Catalog,
    node: &'b Name,
    mount_request: &'b MountRequest,
    mount_spec: &'b MountSpec,
    held: &'b [Held<'b>],
    chosen: &'b [Option<&'b Arc<Volume>>],
}

impl<'a> Trial<'a, '_> {
    fn keep(&self, volume: &Arc<Volume>, claim: &Claim) -> Result<(), Obstacle> {
        let verdict =
            if (claim.mount_spec.read_only, &claim.mount_spec.at) != (self.mount_spec.read_only, &self.mount_spec.at) {
                Err(Rule::OtherTerms)
            } else if claim.intent == Intent::Hold {
                Ok(())
            } else {
                self.check_open(volume)
            };
        verdict.map_err(|rule| Obstacle::Volume(Arc::clone(volume), rule))
    }

    fn choose(&self) -> Result<&'a Arc<Volume>, Obstacle> {
        let catalog = self.catalog;
        if let Some((path, by)) = self.mount_spec.at.as_ref().and_then(|at| catalog.index.overlap(self.node, at))
            && let Some(volume) = catalog.volume(by)
        {
            return Err(Obstacle::PathTaken { path, by: volume.name.clone() });
        }
        let check =
            |volume: &Arc<Volume>| self.check(volume).map_err(|rule| Obstacle::Volume(Arc::clone(volume), rule));
        let (Source::Group(group) | Source::Volume(group)) = &self.mount_spec.source;
        if let Some(named) = catalog.named_by(self.mount_spec) {
            return named.and_then(|volume| check(volume).map(|()| volume));
        }
        let members = catalog.index.groups.from((group.clone(), 0)).take_while(|((of, _), _)| of == group);
        let mut reasons = Vec::new();
        for ((_, load), id) in members {
            let has_said_enough = reasons.len() >= limits::NAMED_IN_MESSAGE;
            if *load == CLOSED && has_said_enough {
                break;
            }
            let Some(volume) = catalog.volume(*id) else { continue };
            match check(volume) {
                Ok(()) if *load != CLOSED => return Ok(volume),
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
        self.check_plugin(volume)
    }

    fn check_terms(&self, volume: &Volume) -> Result<(), Rule> {
        let (spec, mount_spec) = (&volume.spec, self.mount_spec);
        let only_a_bind_protects = mount_spec.read_only && !spec.read_only_target(true);
        let can_bind = self.catalog.presence(self.node).is_none_or(|presence| presence.can_bind);
        match (spec.access, &volume.lifecycle.home) {
            _ if spec.sharing == Sharing::ReadOnly && !mount_spec.read_only => Err(Rule::ReadOnlyVolume),
            (AccessType::Block, _) if mount_spec.at.is_some() => Err(Rule::BlockAtPath),
            (AccessType::Block, _) if only_a_bind_protects => Err(Rule::ReadOnlyBlock),
            _ if !can_bind && (only_a_bind_protects || mount_spec.at.is_some()) => Err(Rule::NeedsBind),
            (_, Some(home)) if home != self.node => Err(Rule::Pinned(home.clone())),
            _ => Ok(()),
        }
    }

    fn check_open(&self, volume: &Volume) -> Result<(), Rule> {
        match (volume.lifecycle.phase, volume.availability) {
            // A manifest's claim stays through a failure, and covers its path meanwhile.
            (Phase::Failed, _) if !self.mount_request.owner.is_from_manifest() => Err(Rule::Phase(Phase::Failed)),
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
            (Sharing::OneWriter, _) if !self.mount_spec.read_only && has_writer() => Err(Rule::HasWriter),
            _ if volume.claims.len() >= limits::CLAIMS_PER_VOLUME => Err(Rule::Full),
            _ => Ok(()),
        }
    }

    fn check_plugin(&self, volume: &Volume) -> Result<(), Rule> {
        let (node, plugin) = (self.node, &volume.spec.plugin);
        let status = self.catalog.instance(node, plugin).ok_or_else(|| Rule::NoPlugin(node.clone()))?;
        // Where the node is given, the claim can wait there. Where it is chosen, the choice needs the facts.
        let is_chosen = self.mount_request.node.is_none();
        let Some(plugin_info) = &status.plugin_info else {
            return if is_chosen { Err(Rule::PluginNotReady(node.clone())) } else { Ok(()) };
        };
        if is_chosen && volume.lifecycle.phase == Phase::Creating && plugin_info.plugin.has(Feature::Topology) {
            return Err(Rule::PluginNotReady(node.clone()));
        }
        let service = plugin_info.node.as_ref().ok_or_else(|| Rule::NoPlugin(node.clone()))?;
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
        self.catalog.check_topology(volume, node)
    }
}
