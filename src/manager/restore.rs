//! Restores a volume in place, from a snapshot.
//!
//! A copy of the snapshot is made first, as a volume of its own. Then the volume is taken down as for a remount, and
//! in one commit the two records swap their storage. The volume keeps its id, name, settings and claims, which bring it
//! up again, and the other record is left with the replaced data.

use std::mem::swap;

use super::catalog::Catalog;
use super::journal::Journal;
use super::reasons::{self, Dropped, Note, Refusal};
use super::{csi_names, lifecycle, volume_requests};
use crate::model::{
    Accepted, Goal, Map, NodeName, Origin, Phase, Restore, RestoreRequest, SizeRange, Temporary, Volume, VolumeId,
    VolumeName, VolumeSpec, WallTime, compact_timestamp, suffixed_name,
};

pub fn begin(
    journal: &mut Journal,
    prefix: Option<&str>,
    from: &NodeName,
    asked: RestoreRequest,
    now: WallTime,
) -> Result<Accepted, Refusal> {
    let catalog = journal.catalog();
    let mut volume = catalog.copy_of(&asked.name).ok_or_else(|| Refusal::NoSuchVolume(asked.name.clone()))?;
    let (snapshot, of_volume, size) = source(catalog, &volume, &asked.snapshot)?;
    let goal = |copy| Goal::Restored { volume: volume.id, copy };
    let is_repeated = |copy: &Volume| {
        copy.spec.origin == Origin::Snapshot(snapshot.clone())
            && asked.keep_as.as_ref().is_none_or(|it| *it == copy.name)
    };
    if let Some(copy) = volume.restore.as_ref().and_then(|it| catalog.volume(it.copy)).filter(|it| is_repeated(it)) {
        return Ok(reasons::awaiting(goal(copy.id)));
    }
    lifecycle::check_steady(catalog, &volume)?;
    volume_requests::check_no_container(&volume)?;
    if volume.lifecycle.phase != Phase::Ready {
        return Err(Refusal::Unchangeable(asked.name, volume.lifecycle.phase));
    }
    if volume.expansion.is_some() || volume.modification.is_some() {
        return Err(Refusal::ChangeUnderWay(asked.name));
    }

    let keep_as = asked.keep_as.map_or_else(|| default_name(catalog, &volume.name, now), Ok)?;
    let copy = volume_requests::new_copy(journal, prefix, from, keep_as, copy_spec(&volume, snapshot.clone(), size))?;
    let mut accepted = reasons::awaiting(goal(copy.id));
    if of_volume != volume.id {
        accepted.notes.push(Note::OfAnotherVolume(snapshot, volume.name.clone()).to_string());
    }
    if csi_names::is_found_again(prefix, &volume) {
        accepted.notes.push(Note::NameFindsOldData(volume.name.clone(), copy.name.clone()).to_string());
    }
    volume.restore = Some(Restore { copy: copy.id, is_switching: false });
    journal.put_volume(Volume { temporary: Some(Temporary::RestoreOf(volume.id)), ..copy });
    journal.put_volume(volume);
    Ok(accepted)
}

/// The snapshot's name, the volume that it is of, and the size that it needs. A group's name means this volume's member.
fn source(catalog: &Catalog, volume: &Volume, name: &str) -> Result<(String, VolumeId, u64), Refusal> {
    let snapshot = catalog.snapshot_named(name).ok_or_else(|| Refusal::NoSuchSnapshot(name.into()))?;
    if snapshot.plugin != volume.spec.plugin || snapshot.lifecycle.home != volume.lifecycle.home {
        return Err(Refusal::SnapshotElsewhere(name.into(), volume.name.clone()));
    }
    let own = || snapshot.members.iter().find(|member| member.volume == volume.id);
    let Some(member) = snapshot.member(name).or_else(own) else {
        let members = snapshot.members.iter().map(|member| snapshot.member_name(member)).collect();
        return Err(Refusal::SourceIsGroup(name.into(), members));
    };
    let size = member.cut.as_ref().map_or(0, |cut| cut.size).max(member.volume_size);
    Ok((snapshot.member_name(member), member.volume, size))
}

fn default_name(catalog: &Catalog, name: &VolumeName, now: WallTime) -> Result<VolumeName, Refusal> {
    let mut time = now;
    loop {
        let kept =
            suffixed_name(name.as_str(), &format!("-before-{}", compact_timestamp(time))).map_err(Refusal::Invalid)?;
        if catalog.volume_like(&kept).is_none() || time > now.saturating_add(60) {
            return Ok(kept);
        }
        time += 1;
    }
}

/// As the volume is now, and no smaller: it may have grown since the snapshot.
fn copy_spec(volume: &Volume, snapshot: String, snapshot_size: u64) -> VolumeSpec {
    let min = volume.size().max(volume.spec.size.min).max(snapshot_size);
    let max = if volume.spec.size.max >= min { volume.spec.size.max } else { 0 };
    VolumeSpec {
        origin: Origin::Snapshot(snapshot),
        size: SizeRange { min, max },
        csi_name: None,
        ..unlisted(&volume.spec)
    }
}

/// Without what would have others take it for the volume itself.
fn unlisted(spec: &VolumeSpec) -> VolumeSpec {
    VolumeSpec { group: None, labels: Map::new(), auto_grow: 0, ..spec.clone() }
}

/// Takes the next step for a volume that is being restored, or for its copy.
pub fn reconcile(journal: &mut Journal, id: VolumeId) {
    let catalog = journal.catalog();
    let Some(volume) = catalog.volume(id) else { return };
    if let Some(Temporary::RestoreOf(target)) = volume.temporary {
        return reconcile_copy(journal, Volume::clone(volume), target);
    }
    let Some(Restore { copy, is_switching }) = volume.restore else { return };
    let mut volume = Volume::clone(volume);
    match catalog.volume(copy).map(|copy| (copy, copy.lifecycle.phase)) {
        None | Some((_, Phase::Deleting)) => volume.restore = None,
        Some((_, Phase::Creating | Phase::Failed)) => {}
        // A snapshot or clone that is being taken gets the data that it was asked for. Later ones wait.
        Some(_) if !is_switching && catalog.dependents(id).next().is_some() => {}
        Some(_) if !is_switching => {
            volume.restore = Some(Restore { copy, is_switching: true });
            volume_requests::take_down_and_up(journal, &mut volume);
        }
        Some((copy, _)) if volume.attachments.is_empty() && volume.lifecycle.is_idle() && copy.lifecycle.is_idle() => {
            let mut copy = Volume::clone(copy);
            swap_storage(&mut volume, &mut copy);
            journal.put_volume(copy);
        }
        // A consumer that asks anew meanwhile would turn the teardown around.
        Some(_) => volume.attachments.iter_mut().for_each(|attachment| attachment.remount = true),
    }
    journal.put_volume(volume);
}

/// A copy that cannot be made, or whose volume has gone, is removed. That ends the restore.
fn reconcile_copy(journal: &mut Journal, mut copy: Volume, target: VolumeId) {
    let is_wanted = journal.catalog().volume(target).and_then(|it| it.restore).is_some_and(|it| it.copy == copy.id);
    if let Some(retry_status) = &copy.lifecycle.failure {
        journal.notify(copy.id, &Dropped::NotRestored(journal.catalog().title(target), retry_status.failure.clone()));
    } else if is_wanted || copy.lifecycle.phase == Phase::Deleting {
        return;
    }
    lifecycle::begin_deletion(&mut copy.lifecycle);
    journal.put_volume(copy);
}

fn swap_storage(volume: &mut Volume, copy: &mut Volume) {
    swap(&mut volume.provision, &mut copy.provision);
    swap(&mut volume.lifecycle.csi_name, &mut copy.lifecycle.csi_name);
    swap(&mut volume.mode, &mut copy.mode);
    swap(&mut volume.parent, &mut copy.parent);
    swap(&mut volume.source, &mut copy.source);
    swap(&mut volume.source_size, &mut copy.source_size);
    copy.node_expansion.clone_from(&volume.node_expansion);
    // A template has placed the data of each by the name in these, and no later volume may be given that place.
    let [of_old_data, of_new_data] = [&*volume, &*copy].map(|it| it.spec_at_creation().params.clone());
    copy.spec = unlisted(&volume.spec);
    copy.first_spec = None;
    if of_old_data != of_new_data {
        volume.set_params_as_sent(of_new_data);
        copy.set_params_as_sent(of_old_data);
    }
    copy.temporary = None;
    volume.restore = None;
    volume.lifecycle.try_again();
}
