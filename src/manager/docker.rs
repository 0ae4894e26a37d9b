//! What a container engine asks: its aliases for volumes, and the counts in its claims.
//!
//! An alias is part of its volume's record. So it is stored with the create, goes with the delete, and follows a rename.

use super::catalog::Catalog;
use super::journal::Journal;
use super::reasons::Refusal;
use super::{mounts, volume_requests};
use crate::limits;
use crate::model::{
    Accepted, Alias, Claim, ConsumerName, DockerRequest, NodeName, Phase, Unknown, Volume, VolumeName, VolumeSpec,
};

pub fn handle_request(
    journal: &mut Journal,
    prefix: Option<&str>,
    from: &NodeName,
    request: DockerRequest,
) -> Result<Accepted, Refusal> {
    match request {
        DockerRequest::Create { name, substitute, spec } => create(journal, prefix, from, name, substitute, *spec),
        DockerRequest::Alias { name, volume } => add_alias(journal, from, name, volume),
        DockerRequest::Remove { name } => remove(journal, from, &name),
        DockerRequest::Count { consumer, mounts } => Ok(count(journal, from, &consumer, mounts)),
        DockerRequest::Release { consumer } => Ok(mounts::unmount(journal, consumer, from.clone(), Vec::new(), false)),
        DockerRequest::Disown { volume } => {
            if let Some(mut volume) = journal.catalog().copy_of(&volume) {
                volume.aliases.iter_mut().for_each(|alias| alias.owns_volume = false);
                journal.put_volume(volume);
            }
            Ok(Accepted::default())
        }
    }
}

fn create(
    journal: &mut Journal,
    prefix: Option<&str>,
    from: &NodeName,
    name: String,
    substitute: VolumeName,
    spec: VolumeSpec,
) -> Result<Accepted, Refusal> {
    let catalog = journal.catalog();
    let volume_name = match catalog.aliased(from, &name) {
        Some(volume) if volume.alias(from, &name).is_some_and(|alias| alias.owns_volume) => volume.name.clone(),
        Some(volume) => return Err(Refusal::AliasTaken(name, volume.name.clone())),
        None => free_name(catalog, &name, substitute)?,
    };
    let accepted = volume_requests::create(journal, prefix, from, volume_name.clone(), spec)?;
    if let Some(mut volume) = journal.catalog().copy_of(&volume_name).filter(|it| it.alias(from, &name).is_none()) {
        volume.aliases.push(Alias { node: from.clone(), name, owns_volume: true, unknown: Unknown::new() });
        journal.put_volume(volume);
    }
    Ok(accepted)
}

/// Creating a volume that exists would succeed, and give the engine the right to delete it.
fn free_name(catalog: &Catalog, name: &str, substitute: VolumeName) -> Result<VolumeName, Refusal> {
    let differs_only_in_case = |own: &VolumeName| catalog.volume_like(own).is_some_and(|other| other.name != *own);
    let chosen = name.parse().ok().filter(|own| !differs_only_in_case(own)).unwrap_or(substitute);
    match catalog.volume_like(&chosen) {
        Some(other) if other.lifecycle.phase == Phase::Deleting => Err(Refusal::BeingDeleted(other.name.clone())),
        Some(other) => Err(Refusal::NotTheEngines(other.name.clone())),
        None => Ok(chosen),
    }
}

fn add_alias(journal: &mut Journal, from: &NodeName, name: String, target: VolumeName) -> Result<Accepted, Refusal> {
    match journal.catalog().aliased(from, &name) {
        Some(volume) if volume.name == target => return Ok(Accepted::default()),
        Some(volume) => return Err(Refusal::AliasTaken(name, volume.name.clone())),
        None => {}
    }
    let mut volume = journal.catalog().copy_of(&target).ok_or_else(|| Refusal::NoSuchVolume(target.clone()))?;
    if matches!(volume.lifecycle.phase, Phase::Failed | Phase::Deleting) {
        return Err(Refusal::Unchangeable(target, volume.lifecycle.phase));
    }
    if volume.aliases.len() >= limits::ALIASES_PER_VOLUME {
        return Err(Refusal::TooManyAliases(target));
    }
    volume.aliases.push(Alias { node: from.clone(), name, owns_volume: false, unknown: Unknown::new() });
    journal.put_volume(volume);
    Ok(Accepted::default())
}

fn remove(journal: &mut Journal, from: &NodeName, name: &str) -> Result<Accepted, Refusal> {
    let catalog = journal.catalog();
    let Some(mut volume) = catalog.aliased(from, name).map(|volume| Volume::clone(volume)) else {
        return Ok(Accepted::default());
    };
    let is_this = |alias: &Alias| alias.node == *from && alias.name == name;
    if volume.aliases.iter().any(|alias| is_this(alias) && alias.owns_volume) {
        // The engine of a node that was removed can never give up its alias.
        let mut others = volume.aliases.iter().filter(|alias| !is_this(alias) && catalog.node(&alias.node).is_some());
        return match others.next() {
            Some(other) => Err(Refusal::HasOtherAlias(volume.name.clone(), other.name.clone(), other.node.clone())),
            None => volume_requests::delete(journal, volume.name),
        };
    }
    let uses_it = |claim: &&Claim| claim.has_container() && claim.container.as_ref().is_some_and(|it| it.alias == name);
    let users: Vec<Claim> = volume.claims_on(from).filter(uses_it).cloned().collect();
    if !users.is_empty() {
        return Err(Refusal::Claimed(volume.name, users));
    }
    volume.aliases.retain(|alias| !is_this(alias));
    journal.put_volume(volume);
    Ok(Accepted::default())
}

fn count(journal: &mut Journal, from: &NodeName, consumer: &ConsumerName, mounts: u32) -> Accepted {
    let held = journal.catalog().claims_of(consumer).into_iter().find(|(_, claim)| claim.node == *from);
    if let Some(mut volume) = held.map(|(volume, _)| Volume::clone(volume)) {
        let ours = volume.claims.iter_mut().filter(|claim| claim.consumer == *consumer && claim.node == *from);
        ours.filter_map(|claim| claim.container.as_mut()).for_each(|container| container.mounts = mounts);
        journal.put_volume(volume);
    }
    Accepted::default()
}

/// For a machine on its own that has a new name. Its engine is the same.
pub fn move_aliases_to(journal: &mut Journal, here: &NodeName) {
    let outdated = journal.catalog().volumes_after("").filter(|it| it.aliases.iter().any(|alias| alias.node != *here));
    for mut volume in outdated.map(|volume| Volume::clone(volume)).collect::<Vec<_>>() {
        volume.aliases.iter_mut().for_each(|alias| alias.node = here.clone());
        journal.put_volume(volume);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::manager::fixtures::{Rig, name, spec};
    use crate::model::{Goal, Request};

    fn ask(rig: &mut Rig, node: &str, request: DockerRequest) -> Result<Accepted, Refusal> {
        rig.manager.handle_request(&name(node), Request::Docker(request))
    }

    fn create(alias: &str) -> DockerRequest {
        DockerRequest::Create { name: alias.into(), substitute: name("substitute"), spec: Box::new(spec()) }
    }

    fn remove(alias: &str) -> DockerRequest {
        DockerRequest::Remove { name: alias.into() }
    }

    #[test]
    fn a_create_never_takes_over_a_volume_however_alike() {
        let mut rig = Rig::new();
        rig.create("share", spec());
        assert_eq!(ask(&mut rig, "a", create("share")), Err(Refusal::NotTheEngines(name("share"))));
        let first = ask(&mut rig, "a", create("Share")).unwrap();
        assert_eq!(first.goals, [Goal::Ready(rig.volume("substitute").id)]);
        assert_eq!(ask(&mut rig, "a", create("Share")), Ok(first));
        assert_eq!(ask(&mut rig, "b", create("Share")), Err(Refusal::NotTheEngines(name("substitute"))));
    }

    #[test]
    fn only_its_maker_deletes_a_volume_and_only_as_its_last_name() {
        let mut rig = Rig::new();
        ask(&mut rig, "a", create("data")).unwrap();
        ask(&mut rig, "b", DockerRequest::Alias { name: "data".into(), volume: name("data") }).unwrap();
        assert!(matches!(ask(&mut rig, "a", remove("data")), Err(Refusal::HasOtherAlias(..))));
        for _ in 0..2 {
            ask(&mut rig, "b", remove("data")).unwrap();
        }
        assert_eq!(rig.volume("data").lifecycle.phase, Phase::Creating);
        ask(&mut rig, "a", remove("data")).unwrap();
        assert_eq!(rig.volume("data").lifecycle.phase, Phase::Deleting);
    }
}
