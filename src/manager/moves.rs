//! Moves a consumer to another node, with those that share its single-node volumes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::catalog::Catalog;
use super::journal::Journal;
use super::obstacle::Obstacles;
use super::reasons::{self, Note, Refusal};
use super::{claims, scheduler, successors};
use crate::limits;
use crate::model::{
    Accepted, Availability, Claim, ConsumerName, Goal, Intent, MountRequest, NodeName, Queued, Record, Sharing, Volume,
    VolumeId,
};

/// The consumers that can only move together, and their volumes.
struct Party {
    node: NodeName,
    consumers: BTreeSet<ConsumerName>,
    volumes: BTreeMap<VolumeId, Arc<Volume>>,
}

impl Party {
    fn of(catalog: &Catalog, consumer: &ConsumerName) -> Result<Self, Refusal> {
        let stays = |claim: &Claim| claim.intent != Intent::Release || claim.moving_to.is_some();
        let held = catalog.claims_of(consumer);
        let Some((_, first)) = held.iter().find(|(_, claim)| claim.movable && stays(claim)) else {
            let is_waiting = held.is_empty() && catalog.queued_for(consumer).next().is_some();
            return Err(if is_waiting { Refusal::RunsNowhere } else { Refusal::NotMovable }(consumer.clone()));
        };
        let mut party =
            Self { node: first.node.clone(), consumers: [consumer.clone()].into(), volumes: BTreeMap::new() };
        let mut unvisited = vec![consumer.clone()];
        while let Some(next) = unvisited.pop() {
            for (volume, _) in catalog.claims_of(&next).into_iter().filter(|(_, it)| it.movable && stays(it)) {
                if party.volumes.insert(volume.id, Arc::clone(volume)).is_some() || volume.spec.spans_nodes() {
                    continue;
                }
                for sharer in volume.claims_on(&party.node).filter(|claim| stays(claim)) {
                    if !sharer.movable {
                        return Err(Refusal::SharedWithUnmovable(volume.name.clone(), sharer.consumer.clone()));
                    }
                    if party.consumers.insert(sharer.consumer.clone()) {
                        unvisited.push(sharer.consumer.clone());
                    }
                }
            }
        }
        Ok(party)
    }

    /// The first of these nodes that could serve the whole party.
    fn choose(&self, catalog: &Catalog, nodes: Vec<NodeName>) -> Result<NodeName, Refusal> {
        let mut obstacles = Vec::new();
        for node in nodes.into_iter().filter(|node| *node != self.node) {
            match self.volumes.values().try_for_each(|volume| successors::check(catalog, volume, &node)) {
                Ok(()) => return Ok(node),
                Err(obstacle) => obstacles.push((node, obstacle)),
            }
        }
        Err(Refusal::NowhereToMove(Obstacles(obstacles)))
    }

    /// Sends the party to a node, or with `None` lets it stay. Gives the goal of each of its consumers.
    fn send(&self, journal: &mut Journal, to: Option<&NodeName>) -> Vec<Goal> {
        let is_member = |it: &Claim| it.movable && it.node == self.node && self.consumers.contains(&it.consumer);
        for volume in self.volumes.values() {
            let mut volume = Volume::clone(volume);
            volume.claims.iter_mut().filter(|it| is_member(it)).for_each(|it| it.moving_to = to.cloned());
            for claim in volume.claims.iter().filter(|it| is_member(it) && it.intent != Intent::Release && to.is_some())
            {
                claims::displace(journal, &volume, claim);
            }
            journal.put_volume(volume);
        }
        let in_line = self.consumers.iter().flat_map(|consumer| journal.catalog().queued_for(consumer));
        let in_line: Vec<Queued> =
            in_line.filter(|it| it.mount_request.node.is_none()).map(|it| Queued::clone(it)).collect();
        let mut goals = Vec::new();
        for mut queued in in_line {
            queued.mount_request.moving = to.map(|to| (self.node.clone(), to.clone()));
            goals.push(Goal::Mounted { mount_request: queued.mount_request.clone(), batches: vec![queued.id] });
            journal.put(Record::Queued(Arc::new(queued)));
        }
        goals
    }
}

/// With no node, the consumer goes to the best of the others. Naming the node that it is leaving calls its move off.
pub fn request(journal: &mut Journal, consumer: ConsumerName, to: Option<NodeName>) -> Result<Accepted, Refusal> {
    let catalog = journal.catalog();
    let party = Party::of(catalog, &consumer)?;
    let held = catalog.claims_of(&consumer);
    let under_way = held.iter().find_map(|(_, claim)| claim.moving_to.clone());
    let to = match to {
        Some(to) if to == party.node && under_way.is_none() => {
            return Ok(reasons::nothing_to_do(Note::RunsThere(consumer, to)));
        }
        Some(to) if to == party.node => None,
        _ if catalog.presence(&party.node).is_none() => return Err(Refusal::MovesFromSilent(party.node)),
        Some(to) => Some(party.choose(catalog, vec![to])?),
        None => {
            let preferred = held.iter().flat_map(|(_, claim)| &claim.prefer);
            Some(party.choose(catalog, scheduler::rank_nodes(catalog, under_way.iter().chain(preferred)))?)
        }
    };
    Ok(Accepted { goals: party.send(journal, to.as_ref()), notes: Vec::new() })
}

/// A consumer that has nowhere to go is taken down and up again where it is, by itself.
pub fn after_failure(journal: &mut Journal, claim: &Claim) {
    if request(journal, claim.consumer.clone(), None).is_err() {
        let held = journal.catalog().claims_of(&claim.consumer).into_iter();
        let volumes = held.map(|(volume, _)| (volume.id, Arc::clone(volume))).collect();
        let alone = Party { node: claim.node.clone(), consumers: [claim.consumer.clone()].into(), volumes };
        alone.send(journal, Some(&claim.node));
    }
}

/// The parties to move, and where to, so that a request can have single-node volumes that are on different nodes now.
fn plan_gathering(catalog: &Catalog, request: &MountRequest) -> Option<(Vec<Party>, NodeName)> {
    let is_running = catalog.claims_of(&request.consumer).iter().any(|(_, claim)| claim.intent != Intent::Hold);
    if request.node.is_some() || is_running {
        return None;
    }
    let (mut wanted, mut holders) = (Vec::new(), Vec::new());
    for mount_spec in &request.mount_specs {
        let Some(volume) = scheduler::named_by(catalog, mount_spec) else { continue };
        let others = || volume.claims.iter().filter(|claim| claim.consumer != request.consumer);
        let is_taken = match volume.spec.sharing {
            Sharing::None => others().next().is_some(),
            Sharing::OneWriter => !mount_spec.read_only && others().any(|claim| !claim.mount_spec.read_only),
            Sharing::ReadOnly | Sharing::All => false,
        };
        let is_changing = volume.claims.iter().any(|claim| claim.intent != Intent::Hold || claim.moving_to.is_some());
        if is_taken || is_changing || volume.availability != Availability::Active {
            return None;
        }
        wanted.push(volume);
        holders.extend(volume.claims.first().filter(|_| !volume.spec.spans_nodes()));
    }
    holders.extend(catalog.claims_of(&request.consumer).iter().map(|(_, it)| *it).find(|claim| claim.movable));
    let nodes: BTreeSet<&NodeName> = holders.iter().map(|claim| &claim.node).collect();
    if nodes.len() < 2 || nodes.iter().any(|node| catalog.presence(node).is_none()) {
        return None;
    }
    let plan_for = |to: &NodeName| {
        wanted.iter().try_for_each(|volume| successors::check(catalog, volume, to)).ok()?;
        let mut parties: Vec<Party> = Vec::new();
        for holder in holders.iter().filter(|holder| holder.node != *to) {
            if parties.iter().all(|party| !party.consumers.contains(&holder.consumer)) {
                let party = Party::of(catalog, &holder.consumer).ok().filter(|_| holder.movable)?;
                party.choose(catalog, vec![to.clone()]).ok()?;
                parties.push(party);
            }
        }
        Some((parties, to.clone()))
    };
    let disturbed = |parties: &[Party]| parties.iter().map(|party| party.consumers.len()).sum::<usize>();
    nodes.into_iter().filter_map(plan_for).min_by_key(|(parties, _)| disturbed(parties))
}

pub fn could_gather(catalog: &Catalog, request: &MountRequest) -> bool {
    plan_gathering(catalog, request).is_some()
}

/// Brings together the volumes of one request in line. Its tries are few, so that nothing moves back and forth.
pub fn gather_one(journal: &mut Journal) -> bool {
    let catalog = journal.catalog();
    let plan = |queued: &Arc<Queued>| Some((Queued::clone(queued), plan_gathering(catalog, &queued.mount_request)?));
    let Some((queued, (parties, to))) = catalog.line(0).filter(|it| it.gatherings < limits::GATHERINGS).find_map(plan)
    else {
        return false;
    };
    journal.put(Record::Queued(Arc::new(Queued { gatherings: queued.gatherings + 1, ..queued })));
    for party in parties {
        party.send(journal, Some(&to));
    }
    true
}

/// Gives one more try to a request that has had all of its own. False if there was none.
pub fn allow_another_gathering(journal: &mut Journal) -> bool {
    let Some(spent) = journal.catalog().line(0).find(|it| it.gatherings >= limits::GATHERINGS) else { return false };
    journal.put(Record::Queued(Arc::new(Queued { gatherings: limits::GATHERINGS - 1, ..Queued::clone(spent) })));
    journal.mark_line_stale(0);
    true
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::manager::fixtures::{Rig, mount_request, name, spec};
    use crate::model::{Change, Request, VolumeSpec};

    /// `afp` has `home` on `a`, and `dlna` has `media` on `b`.
    fn apart() -> Rig {
        let mut rig = Rig::new();
        for (consumer, volume) in [("afp", "home"), ("dlna", "media")] {
            rig.create(volume, VolumeSpec { sharing: Sharing::All, ..spec() });
            mount_anywhere(&mut rig, consumer, &[volume]);
        }
        rig
    }

    fn mount_anywhere(rig: &mut Rig, consumer: &str, volumes: &[&str]) {
        rig.request(Request::Mount { mount_request: mount_request(consumer, None, volumes), queue: false }).unwrap();
    }

    fn move_to(rig: &mut Rig, consumer: &str, node: Option<&str>) -> Result<Accepted, Refusal> {
        rig.request(Request::Move { consumer: name(consumer), node: node.map(name) })
    }

    fn evicted(rig: &Rig) -> Vec<String> {
        let claims = ["home", "media"].into_iter().flat_map(|volume| rig.volume(volume).claims);
        claims.filter(|claim| claim.intent == Intent::Evict).map(|claim| claim.consumer.to_string()).collect()
    }

    #[test]
    fn those_who_share_a_volume_move_along_and_a_move_can_be_called_off() {
        let mut rig = apart();
        mount_anywhere(&mut rig, "smb", &["home"]);
        assert_eq!(move_to(&mut rig, "afp", None).unwrap().goals.len(), 2);
        assert_eq!(evicted(&rig), ["afp", "smb"]);
        move_to(&mut rig, "smb", Some("a")).unwrap();
        assert_eq!((evicted(&rig).len(), rig.catalog().line_length()), (0, 0));
    }

    #[test]
    fn a_move_that_could_not_end_stops_nothing() {
        let mut rig = apart();
        assert!(matches!(move_to(&mut rig, "afp", Some("c")), Err(Refusal::NowhereToMove(_))));
        rig.mount("backup", "a", "home").unwrap();
        assert_eq!(move_to(&mut rig, "afp", None), Err(Refusal::SharedWithUnmovable(name("home"), name("backup"))));
        assert_eq!(move_to(&mut rig, "backup", None), Err(Refusal::NotMovable(name("backup"))));
        assert!(evicted(&rig).is_empty());
    }

    #[test]
    fn a_consumer_of_volumes_that_are_apart_has_the_smaller_party_moved() {
        let mut rig = apart();
        mount_anywhere(&mut rig, "upnp", &["media"]);
        mount_anywhere(&mut rig, "nfs", &["home", "media"]);
        assert_eq!(evicted(&rig), ["afp"]);
    }

    #[test]
    fn volumes_that_keep_coming_apart_are_gathered_again_only_once_a_node_returns() {
        let mut rig = apart();
        mount_anywhere(&mut rig, "upnp", &["media"]);
        mount_anywhere(&mut rig, "nfs", &["home", "media"]);
        (0..limits::GATHERINGS).for_each(|_| drop(move_to(&mut rig, "afp", Some("a")).unwrap()));
        assert!(evicted(&rig).is_empty());
        let presence = Record::Presence(Arc::clone(rig.catalog().presence(&name("b")).unwrap()));
        rig.manager.observe(Change::Delete(presence.key()));
        rig.manager.observe(Change::Put(presence));
        rig.settle();
        assert_eq!(evicted(&rig), ["afp"]);
    }
}
