//! Requests to create, remove and steer a volume.

use super::catalog::Catalog;
use super::journal::Journal;
use super::reasons::{self, Note, Refusal, Title};
use super::{capabilities, claims, create_request, csi_names, lifecycle, volumes};
use crate::limits;
use crate::model::{
    Accepted, Availability, Claim, Feature, Goal, Intent, Lifecycle, Map, NodeName, Origin, Phase, RecordId,
    TeardownPolicy, Update, Volume, VolumeId, VolumeName, VolumeSpec, check_map, check_whole, suffixed_name,
};

pub fn create(
    journal: &mut Journal,
    prefix: Option<&str>,
    from: &NodeName,
    name: VolumeName,
    spec: VolumeSpec,
) -> Result<Accepted, Refusal> {
    let earlier = journal.catalog().volume_like(&name).cloned();
    match &earlier {
        Some(earlier) if earlier.name != name => {
            return Err(Refusal::DiffersInCase { name, other: earlier.name.clone() });
        }
        Some(earlier) if earlier.lifecycle.phase == Phase::Deleting => return Err(Refusal::BeingDeleted(name)),
        Some(earlier) if earlier.spec.difference(&spec).is_none() && earlier.lifecycle.phase == Phase::Failed => {
            retry(journal, name)?;
            return Ok(reasons::awaiting(Goal::Ready(earlier.id)));
        }
        Some(earlier) if earlier.lifecycle.phase != Phase::Failed => {
            return match earlier.spec_as_first_asked().difference(&spec).and(earlier.spec.difference(&spec)) {
                None => Ok(reasons::awaiting(Goal::Ready(earlier.id))),
                Some(field) => Err(Refusal::ExistsOtherwise(name, field)),
            };
        }
        None if journal.catalog().volume_count() >= limits::VOLUMES => return Err(Refusal::TooManyVolumes),
        _ => {}
    }
    let id = journal.new_id();
    let volume = new_volume(journal.catalog(), prefix, from, id, name, spec)?;
    check_unique(journal.catalog(), &volume, earlier.as_ref().map(|failed| failed.id))?;
    if let Some(failed) = earlier {
        set_aside(journal, Volume::clone(&failed))?;
    }
    journal.put_volume(volume);
    Ok(reasons::awaiting(Goal::Ready(id)))
}

fn new_volume(
    catalog: &Catalog,
    prefix: Option<&str>,
    from: &NodeName,
    id: VolumeId,
    name: VolumeName,
    spec: VolumeSpec,
) -> Result<Volume, Refusal> {
    let own_home = capabilities::home_for(catalog, &spec.plugin, from)?;
    let parent = parent_of(catalog, &spec)?;
    let home = parent.map_or(own_home, |(_, lifecycle)| lifecycle.home.clone());
    let profile = capabilities::profile(catalog, &spec.plugin, home.as_ref());
    if let Some(profile) = profile {
        profile.admit(&spec)?;
    }
    let has_choice_of_nodes = catalog.is_clustered() && home.is_none() && !spec.is_registered();
    let may_take_topology = !spec.names_topology() && profile.is_none_or(|it| it.plugin.has(Feature::Topology));
    let csi_name = match &spec.csi_name {
        _ if spec.is_registered() => id.to_string(),
        Some(given) => given.clone(),
        None => csi_names::for_volume(prefix, &name, id)?,
    };
    let mut volume = Volume::new(id, name, spec, Lifecycle::new(csi_name, home));
    volume.asked_on = (has_choice_of_nodes && may_take_topology).then(|| from.clone());
    volume.parent = parent.map(|(parent, _)| parent);
    Ok(volume)
}

/// The record of a volume that berth makes of a snapshot by itself.
pub fn new_copy(
    journal: &mut Journal,
    prefix: Option<&str>,
    from: &NodeName,
    name: VolumeName,
    spec: VolumeSpec,
) -> Result<Volume, Refusal> {
    let id = journal.new_id();
    let catalog = journal.catalog();
    if let Some(other) = catalog.volume_like(&name) {
        return Err(Refusal::VolumeNameTaken(other.name.clone()));
    }
    if catalog.volume_count() >= limits::VOLUMES {
        return Err(Refusal::TooManyVolumes);
    }
    // The copy would be written over its original, and be deleted with it.
    if spec.fixed_directory().is_some() {
        return Err(Refusal::CopySharesDirectory("subDir".into()));
    }
    let mut copy = new_volume(catalog, None, from, id, name, spec)?;
    copy.lifecycle.csi_name = csi_names::for_copy(prefix, &copy.name, id);
    Ok(copy)
}

/// Refuses a second record for storage that has one.
fn check_unique(catalog: &Catalog, volume: &Volume, replaces: Option<VolumeId>) -> Result<(), Refusal> {
    if let Some(twin) = volume.spec.registered_id().and_then(|id| volumes::twin_of(catalog, volume, id)) {
        return Err(Refusal::ExternalIdTaken(twin.name.clone()));
    }
    let mut namesakes = catalog.volumes_with_csi_name(&volume.lifecycle.csi_name);
    match namesakes.find(|other| Some(other.id) != replaces && volume.is_neighbour(other)) {
        Some(twin) => Err(Refusal::CsiNameTaken(twin.name.clone(), volume.lifecycle.csi_name.clone())),
        None => Ok(()),
    }
}

/// The record that a spec is to be copied from.
fn parent_of<'a>(catalog: &'a Catalog, spec: &VolumeSpec) -> Result<Option<(RecordId, &'a Lifecycle)>, Refusal> {
    let (id, plugin, lifecycle) = match &spec.origin {
        Origin::Volume(name) => {
            let parent = catalog.volume_named(name).ok_or_else(|| Refusal::NoSuchVolume(name.clone()))?;
            if let Some(temporary) = parent.temporary {
                return Err(Refusal::Temporary(name.clone(), temporary));
            }
            (parent.id, &parent.spec.plugin, &parent.lifecycle)
        }
        Origin::Snapshot(name) => {
            let parent = catalog.snapshot_named(name).ok_or_else(|| Refusal::NoSuchSnapshot(name.clone()))?;
            if parent.member(name).is_none() {
                let members = parent.members.iter().map(|member| parent.member_name(member)).collect();
                return Err(Refusal::SourceIsGroup(name.clone(), members));
            }
            (parent.id, &parent.plugin, &parent.lifecycle)
        }
        _ => return Ok(None),
    };
    let title = catalog.title(id);
    if *plugin != spec.plugin {
        return Err(Refusal::SourceOnOtherPlugin(title, plugin.clone()));
    }
    if matches!(lifecycle.phase, Phase::Failed | Phase::Deleting) {
        return Err(Refusal::SourceUnusable(title, lifecycle.phase));
    }
    Ok(Some((id, lifecycle)))
}

/// Frees the name of a failed volume, without leaking what its create may have made.
fn set_aside(journal: &mut Journal, mut failed: Volume) -> Result<(), Refusal> {
    let name = failed.name.clone();
    if !failed.claims.iter().all(|claim| claim.owner.is_from_manifest()) {
        return Err(Refusal::FailedWithClaims(name.clone()));
    }
    let may_exist = lifecycle::create_is_open(&failed.lifecycle);
    if may_exist && failed.may_find_older_data() {
        return Err(Refusal::FailedButMayExist(name.clone()));
    }
    for claim in &failed.claims {
        claims::displace(journal, &failed, claim);
    }
    for claim in &mut failed.claims {
        claims::release(journal, claim);
    }
    failed.name = suffixed_name(name.as_str(), &format!(".{}", failed.id)).map_err(|_| Refusal::CannotRename(name))?;
    failed.lifecycle.phase = Phase::Deleting;
    journal.put_volume(failed);
    Ok(())
}

pub fn delete(journal: &mut Journal, name: VolumeName) -> Result<Accepted, Refusal> {
    let Some(mut volume) = journal.catalog().copy_of(&name) else {
        return Ok(reasons::nothing_to_do(Note::NoSuchVolume(name)));
    };
    check_unused(journal.catalog(), &volume, false)?;
    let profile = capabilities::profile_for(journal.catalog(), &volume.spec.plugin, &volume.lifecycle);
    let can_delete = profile.is_none_or(|profile| profile.controls(Feature::CreateVolume));
    if volume.provision.is_some() && !volume.lifecycle.forget && !can_delete {
        return Err(volumes::cannot_delete(&volume));
    }
    create_request::check_data_is_its_own(journal.catalog(), &volume)?;
    volume.lifecycle.forget |= volume.spec.is_registered() && volume.provision.is_none();
    start_removal(journal, volume)
}

pub fn deregister(journal: &mut Journal, name: VolumeName, force: bool) -> Result<Accepted, Refusal> {
    let Some(mut volume) = journal.catalog().copy_of(&name) else {
        return Ok(reasons::nothing_to_do(Note::NoSuchVolume(name)));
    };
    check_unused(journal.catalog(), &volume, force)?;
    let unsettled = volume.provision.is_none() && lifecycle::create_is_open(&volume.lifecycle);
    if !force && !volume.lifecycle.forget {
        if volume.lifecycle.phase == Phase::Deleting {
            return Err(Refusal::DeleteUnderWay(name));
        }
        if unsettled && !volume.spec.is_registered() {
            return Err(Refusal::CreateUnderWay(name));
        }
    }
    if force {
        volume.claims.iter_mut().for_each(|claim| claim.forced = true);
        volume.attachments.iter_mut().for_each(|attachment| attachment.teardown_policy = TeardownPolicy::Abandon);
    }
    volume.lifecycle.forget = true;
    start_removal(journal, volume)
}

fn check_unused(catalog: &Catalog, volume: &Volume, force: bool) -> Result<(), Refusal> {
    // A temporary volume only has the settings of the protected one, and none of its data.
    if volume.temporary.is_none() {
        if volume.spec.is_protected() {
            return Err(Refusal::Protected(Title::Volume(volume.name.clone())));
        }
        lifecycle::check_steady(catalog, volume)?;
    }
    let holders = volume.claims.iter().filter(|claim| !force || claim.intent != Intent::Release);
    // An engine is answered before its claim has gone, and never learns of one whose answer was lost.
    let holders: Vec<Claim> = holders.filter(|it| it.container.is_none() || it.has_container()).cloned().collect();
    if !holders.is_empty() {
        return Err(Refusal::Claimed(volume.name.clone(), holders));
    }
    lifecycle::check_no_dependents(catalog, volume.id)
}

/// Taking the volume down would stop its other consumers, and then wait for as long as the container runs.
pub fn check_no_container(volume: &Volume) -> Result<(), Refusal> {
    match volume.claims.iter().find(|claim| claim.has_container()) {
        Some(claim) => Err(Refusal::UsedByContainer(volume.name.clone(), claim.consumer.clone())),
        None => Ok(()),
    }
}

fn start_removal(journal: &mut Journal, mut volume: Volume) -> Result<Accepted, Refusal> {
    let id = volume.id;
    if volume.lifecycle.phase == Phase::Deleting {
        volume.lifecycle.try_again();
    }
    lifecycle::begin_deletion(&mut volume.lifecycle);
    journal.put_volume(volume);
    Ok(reasons::awaiting(Goal::Gone(id)))
}

pub fn update(journal: &mut Journal, name: VolumeName, update: Update) -> Result<Accepted, Refusal> {
    let mut volume = journal.catalog().copy_of(&name).ok_or_else(|| Refusal::NoSuchVolume(name.clone()))?;
    let spec = update.applied_to(&volume.spec);
    check_update(journal.catalog(), &volume, &update, &spec)?;
    let changes_mount = !spec.has_mount_settings_of(&volume.spec);
    if changes_mount || spec.secrets != volume.spec.secrets || spec.node_secrets != volume.spec.node_secrets {
        volume.lifecycle.try_again();
    }
    if let (Some(provision), Some(context)) = (&mut volume.provision, spec.mount_settings().context) {
        provision.context = context.into();
    }
    let notes = (changes_mount && !volume.attachments.is_empty()).then(|| Note::RemountOwed(name.clone()).to_string());
    if spec != volume.spec {
        *volume.amend_spec() = spec;
    }
    // Some plugins mount in order to create. With a wrong flag the create would never end, nor would its removal.
    if changes_mount
        && volume.provision.is_none()
        && let Some(sent) = &mut volume.first_spec
    {
        sent.mount = volume.spec.mount.clone();
    }
    if update.protect == Some(true) && volume.lifecycle.phase == Phase::Deleting {
        return Err(Refusal::TooLateToProtect(Title::Volume(name)));
    }
    volume.availability = update.availability.unwrap_or(volume.availability);
    let draining = update.availability == Some(Availability::Drain);
    if draining && update.force {
        volume.claims.iter_mut().for_each(|claim| claim.forced = true);
    }
    let goals = draining.then_some(Goal::Drained(volume.id)).into_iter().collect();
    journal.put_volume(volume);
    Ok(Accepted { goals, notes: Vec::from_iter(notes) })
}

/// `spec` is what the update would lead to.
fn check_update(catalog: &Catalog, volume: &Volume, update: &Update, spec: &VolumeSpec) -> Result<(), Refusal> {
    if !update.context.is_empty() && !spec.is_registered() {
        return Err(Refusal::ContextIsPlugins(volume.name.clone()));
    }
    for (what, secrets) in [("secrets", &spec.secrets), ("node secrets", &spec.node_secrets)] {
        let names: Map = secrets.iter().map(|(key, name)| (key.clone(), name.to_string())).collect();
        check_map(what, &names).map_err(Refusal::Invalid)?;
    }
    check_whole(spec).map_err(Refusal::Invalid)?;
    let profile = capabilities::profile_for(catalog, &spec.plugin, &volume.lifecycle);
    profile.filter(|_| update.mount_group.is_some()).map_or(Ok(()), |profile| profile.admit_mount_group(spec))
}

pub fn retry(journal: &mut Journal, name: VolumeName) -> Result<Accepted, Refusal> {
    let mut volume = journal.catalog().copy_of(&name).ok_or_else(|| Refusal::NoSuchVolume(name.clone()))?;
    if volume.lifecycle.phase == Phase::Ready && volume.is_idle() {
        return Ok(reasons::nothing_to_do(Note::NothingToRetry(name)));
    }
    volume.lifecycle.try_again_and_repair();
    let id = volume.id;
    journal.put_volume(volume);
    Ok(reasons::awaiting(Goal::Settled(id)))
}

pub fn remount(journal: &mut Journal, name: VolumeName) -> Result<Accepted, Refusal> {
    let mut volume = journal.catalog().copy_of(&name).ok_or_else(|| Refusal::NoSuchVolume(name.clone()))?;
    if volume.attachments.is_empty() {
        return Ok(reasons::nothing_to_do(Note::NotUp(name)));
    }
    check_no_container(&volume)?;
    take_down_and_up(journal, &mut volume);
    let id = volume.id;
    journal.put_volume(volume);
    Ok(reasons::awaiting(Goal::Settled(id)))
}

/// Its claims stay, and their consumers are stopped and started.
pub fn take_down_and_up(journal: &mut Journal, volume: &mut Volume) {
    volume.attachments.iter_mut().for_each(|attachment| attachment.remount = true);
    for claim in volume.claims.iter_mut().filter(|claim| claim.intent == Intent::Hold) {
        claim.serial = journal.new_id();
    }
    volume.lifecycle.try_again_and_repair();
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::manager::fixtures::{Rig, name, spec};
    use crate::model::{OpKind, Request};

    #[test]
    fn a_create_may_be_repeated_but_not_contradicted() {
        let mut rig = Rig::new();
        rig.create("db", spec());
        let id = rig.volume("db").id;
        let mut create = |volume, spec| rig.request(Request::CreateVolume { name: name(volume), spec: Box::new(spec) });
        assert_eq!(create("db", spec()).unwrap().goals, [Goal::Ready(id)]);
        assert_eq!(
            create("db", VolumeSpec { group: Some(name("pool")), ..spec() }),
            Err(Refusal::ExistsOtherwise(name("db"), "group"))
        );
        assert_eq!(create("DB", spec()), Err(Refusal::DiffersInCase { name: name("DB"), other: name("db") }));
    }

    #[test]
    fn a_claimed_volume_is_not_deleted() {
        let mut rig = Rig::new();
        rig.create("db", spec());
        rig.mount("pg", "a", "db").unwrap();
        assert!(matches!(rig.request(Request::DeleteVolume { name: name("db") }), Err(Refusal::Claimed(..))));
        assert!(!rig.ops("db").contains(&OpKind::Delete));
    }
}
