//! Moves one volume toward what its record wants: created, then in use, then deleted.

use std::sync::Arc;

use super::capabilities::{self, Profile};
use super::catalog::Catalog;
use super::controller_ops::{self, OpResult, WantedOp};
use super::journal::Journal;
use super::reasons::{Dropped, Purpose, Refusal, Title};
use super::senders::Senders;
use super::silent_nodes::SilentNodes;
use super::{attachments, auto_grow, claims, create_request, lifecycle, pending_changes};
use crate::model::{
    Cause, Code, ContentSource, ExternalId, Failure, Feature, Key, Op, OpKind, Origin, Phase, Provision, Reply,
    RetryStatus, Unknown, Volume, VolumeId,
};

pub fn reconcile(journal: &mut Journal, silent: &mut SilentNodes, senders: &mut Senders, id: VolumeId) {
    let Some(old) = journal.catalog().volume(id).filter(|volume| !volume.is_idle()).cloned() else { return };
    let mut volume = Volume::clone(&old);
    for result in controller_ops::collect_results(journal.catalog(), silent, id, &mut volume.lifecycle) {
        handle_result(journal, &mut volume, result);
    }
    let profile = capabilities::profile_for(journal.catalog(), &volume.spec.plugin, &volume.lifecycle);
    let mut wanted = Vec::new();
    claims::reconcile(journal, &mut volume);
    attachments::reconcile(journal, &mut volume, profile, &mut wanted);
    auto_grow::reconcile(journal, &mut volume);
    pending_changes::reconcile(journal, &mut volume, profile, &mut wanted);
    match volume.lifecycle.phase {
        Phase::Creating => reconcile_creation(journal, &mut volume, profile, &mut wanted),
        Phase::Deleting if is_gone(&volume) => return journal.delete(Key::Volume(id)),
        Phase::Deleting => reconcile_deletion(journal, &mut volume, profile, &mut wanted),
        Phase::Failed => drop_if_never_shown(journal, &mut volume),
        Phase::Ready => {}
    }
    let options = capabilities::create_options(&volume);
    controller_ops::reconcile(journal, senders, id, &volume.spec.plugin, &mut volume.lifecycle, &wanted, options);
    if volume != *old {
        journal.put_volume(volume);
    }
}

fn handle_result(journal: &mut Journal, volume: &mut Volume, result: OpResult) {
    match &result.kind {
        OpKind::Create if volume.provision.is_none() => {
            handle_create_result(journal, volume, result);
            pending_changes::make_up_shortfall(journal, volume);
        }
        OpKind::Create => {}
        // With the data gone, only the record is left to remove.
        OpKind::Delete if result.reply.is_some() => {
            volume.lifecycle.phase = Phase::Deleting;
            volume.lifecycle.forget = true;
        }
        OpKind::Delete => volume.lifecycle.maybe_deleted |= lifecycle::may_have_happened(result.effect),
        OpKind::Attach(_) | OpKind::Detach(_) => attachments::handle_result(volume, result),
        OpKind::Expand(_) | OpKind::Modify(_) => pending_changes::handle_result(journal, volume, result),
    }
}

fn handle_create_result(journal: &mut Journal, volume: &mut Volume, result: OpResult) {
    if volume.spec.is_registered() {
        match (result.reply, result.refusal) {
            _ if volume.lifecycle.phase != Phase::Creating => {}
            (Some(Reply::Provisioned(found)), _) => adopt(volume, Some(found.size), false),
            (Some(_), _) => adopt(volume, None, false),
            // Kubernetes never makes this call, so the lack of it says nothing against the volume.
            (_, Some(retry_status)) if retry_status.failure.is_unimplemented() => adopt(volume, None, true),
            (_, Some(retry_status)) => drop_unmade(journal, volume, Refusal::NotValidated(retry_status.failure)),
            _ => {}
        }
        return;
    }
    let Some(Reply::Provisioned(provision)) = result.reply else {
        return lifecycle::handle_failed_create(&mut volume.lifecycle, result.effect, result.refusal);
    };
    volume.lifecycle.maybe_created = false;
    if let Some(twin) = twin_of(journal.catalog(), volume, &provision.external_id) {
        // Deleting either record's volume would take the other's data with it.
        let message = Refusal::DuplicateId(twin.name.clone()).to_string();
        let failure = Failure::new(Op::CreateVolume, Code::AlreadyExists, Cause::BadReply, message);
        return lifecycle::fail(&mut volume.lifecycle, RetryStatus::at_once(failure));
    }
    volume.provision = Some(provision);
    volume.asked_on = None;
    lifecycle::handle_created(&mut volume.lifecycle);
}

fn reconcile_creation(
    journal: &mut Journal,
    volume: &mut Volume,
    profile: Option<Profile>,
    wanted: &mut Vec<WantedOp>,
) {
    if let Some(Err(refusal)) = profile.map(|profile| profile.admit(&volume.spec)) {
        return drop_unmade(journal, volume, refusal);
    }
    // A create that is tried anew after a plain refusal may have lost its source meanwhile.
    if volume.mode.is_none() || !lifecycle::create_is_open(&volume.lifecycle) {
        let Some(profile) = profile else { return };
        let settled = match settle_source(journal.catalog(), volume) {
            Ok(true) => create_request::settle(journal.catalog(), volume, profile),
            unsettled => unsettled,
        };
        match settled {
            Ok(true) => volume.mode = Some(volume.spec.access_mode(profile.has_newer_modes())),
            Ok(false) => return,
            Err(refusal) => return drop_unmade(journal, volume, refusal),
        }
    }
    if !volume.spec.is_registered() {
        wanted.push((OpKind::Create, Some(Feature::CreateVolume)));
    } else if profile.is_some_and(|profile| profile.controller.is_none()) {
        adopt(volume, None, false);
    } else {
        wanted.push((OpKind::Create, None));
    }
}

/// Learns the plugin's id for what the volume is copied from. False while that is not ready.
fn settle_source(catalog: &Catalog, volume: &mut Volume) -> Result<bool, Refusal> {
    if let Some(parent) = volume.parent {
        if catalog.volume(parent).is_some_and(|parent| parent.is_switching()) {
            return Ok(false);
        }
        if let Some(retry_status) =
            catalog.lifecycle(parent).filter(|it| it.phase == Phase::Failed).and_then(|it| it.failure.as_ref())
        {
            return Err(Refusal::SourceFailed(retry_status.failure.clone()));
        }
    }
    let (phase, source, size) = match (&volume.spec.origin, volume.parent) {
        (Origin::External(source), _) => (Phase::Ready, Some(source.clone()), 0),
        (Origin::Volume(_), Some(id)) => catalog.volume(id).map_or((Phase::Deleting, None, 0), |parent| {
            (parent.lifecycle.phase, parent.external_id().cloned().map(ContentSource::Volume), parent.size())
        }),
        (Origin::Snapshot(name), Some(id)) => {
            let member = catalog.snapshot(id).and_then(|parent| Some((parent, parent.member_once_named(name)?)));
            member.map_or((Phase::Deleting, None, 0), |(parent, member)| {
                let info = member.cut.as_ref();
                let size = info.map_or(0, |info| info.size).max(member.volume_size);
                (parent.lifecycle.phase, info.map(|info| ContentSource::Snapshot(info.external_id.clone())), size)
            })
        }
        _ => return Ok(true),
    };
    match phase {
        Phase::Ready => {
            volume.source = source;
            volume.source_size = size;
        }
        Phase::Creating => {}
        Phase::Failed | Phase::Deleting => return Err(Refusal::SourceGone),
    }
    Ok(phase == Phase::Ready)
}

fn reconcile_deletion(
    journal: &mut Journal,
    volume: &mut Volume,
    profile: Option<Profile>,
    wanted: &mut Vec<WantedOp>,
) {
    if volume.lifecycle.forget || !volume.claims.is_empty() || !volume.attachments.is_empty() {
        return;
    }
    let op_kind = match (&volume.provision, volume.lifecycle.maybe_created) {
        (Some(_), _) => OpKind::Delete,
        // Only the same create again can tell the id of what it may have made.
        (None, true) => OpKind::Create,
        (None, false) => return,
    };
    // Such a volume has nobody to refuse, and would be removed again at once. It waits, and is listed as a problem.
    let is_removed_unasked = volume.temporary.is_some() || (volume.is_owned_by_engine() && volume.provision.is_none());
    if profile.is_none_or(|profile| profile.can_remove(volume)) {
        wanted.push((op_kind, Some(Feature::CreateVolume)));
    } else if volume.lifecycle.controller_ops.is_empty() && !volume.lifecycle.maybe_deleted && !is_removed_unasked {
        let refusal = cannot_delete(volume);
        journal.notify(volume.id, &Dropped::NotDeleted(refusal.clone()));
        volume.lifecycle.phase = if volume.provision.is_some() { Phase::Ready } else { Phase::Creating };
        if volume.provision.is_none() {
            lifecycle::fail(&mut volume.lifecycle, lifecycle::refused_locally(Op::CreateVolume, &refusal));
        }
    }
}

/// Gives up a volume that cannot be made. It leaves no record, unless a call may have made it already.
fn drop_unmade(journal: &mut Journal, volume: &mut Volume, refusal: Refusal) {
    if volume.lifecycle.phase != Phase::Creating {
        return;
    }
    if !volume.spec.is_registered() && lifecycle::create_is_open(&volume.lifecycle) {
        return lifecycle::fail(&mut volume.lifecycle, lifecycle::refused_locally(Op::CreateVolume, &refusal));
    }
    journal.notify(volume.id, &Dropped::NotCreated(Title::Volume(volume.name.clone()), refusal));
    volume.lifecycle.phase = Phase::Deleting;
    volume.lifecycle.forget = true;
}

/// A container engine is never shown a volume whose create has failed, so it would never remove it.
fn drop_if_never_shown(journal: &mut Journal, volume: &mut Volume) {
    let may_be_older = lifecycle::create_is_open(&volume.lifecycle) && volume.may_find_older_data();
    if volume.is_owned_by_engine()
        && volume.provision.is_none()
        && !may_be_older
        && let Some(status) = volume.lifecycle.failure.take()
    {
        let title = Title::Volume(volume.name.clone());
        journal.notify(volume.id, &Dropped::NotCreated(title, Refusal::CallFailed(status.failure)));
        volume.lifecycle.phase = Phase::Deleting;
    }
}

pub fn cannot_delete(volume: &Volume) -> Refusal {
    Refusal::PluginLacks(volume.spec.plugin.clone(), Feature::CreateVolume, Purpose::DeleteVolume(volume.name.clone()))
}

/// Another volume that is the same storage.
pub fn twin_of<'a>(catalog: &'a Catalog, volume: &Volume, id: &ExternalId) -> Option<&'a Arc<Volume>> {
    catalog.volumes_with_external_id(id).find(|other| volume.is_neighbour(other))
}

/// `size` is what the plugin has said, if anything.
fn adopt(volume: &mut Volume, size: Option<u64>, unchecked: bool) {
    if let Origin::Registered { external_id, context, topology } = volume.spec.origin.clone() {
        volume.provision = Some(Provision {
            external_id,
            size: size.filter(|size| *size > 0).unwrap_or(volume.spec.size.min),
            context: context.into(),
            topology,
            unchecked,
            unknown: Unknown::new(),
        });
        volume.lifecycle.phase = Phase::Ready;
    }
}

fn is_gone(volume: &Volume) -> bool {
    let never_made = volume.provision.is_none() && !lifecycle::create_is_open(&volume.lifecycle);
    volume.claims.is_empty() && volume.attachments.is_empty() && (volume.lifecycle.forget || never_made)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::manager::fixtures::{Rig, name, spec};
    use crate::model::{Effect, OpProgress, Request};

    #[test]
    fn a_create_in_doubt_is_replayed_before_its_record_goes() {
        for (effect, is_replayed) in [(Effect::Unknown, true), (Effect::None, false)] {
            let mut rig = Rig::new();
            rig.request(Request::CreateVolume { name: name("db"), spec: Box::new(spec()) }).unwrap();
            rig.request(Request::DeleteVolume { name: name("db") }).unwrap();
            rig.report_op("db", OpProgress::Stopped, effect);
            assert_eq!(rig.catalog().volume_count(), usize::from(is_replayed));
            assert!(!is_replayed || rig.ops("db") == [OpKind::Create]);
        }
    }
}
