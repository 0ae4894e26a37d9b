//! Moves one volume toward what its record wants: created, then in use, then deleted.

use std::sync::Arc;

use super::Manager;
use super::controller_ops::{OpResult, Wanted};
use super::profile::Profile;
use super::wording::lacks;
use crate::model::{
    Cause, Change, Code, ContentSource, Effect, Failure, Feature, Id, Key, Lifecycle, Op, OpKind, Origin, Phase,
    Provision, Refusal, Reply, RetryStatus, Unknown, Volume,
};

impl Manager {
    pub(super) fn reconcile_volume(&mut self, id: Id) {
        let Some(old) = self.catalog.volume(id).filter(|volume| !volume.is_idle()).map(Arc::clone) else { return };
        let mut volume = (*old).clone();
        for op_result in self.collect_ops(id, &mut volume.lifecycle) {
            self.handle(&mut volume, op_result);
        }
        let profile = self.catalog.profile_for(&volume.spec.plugin, &volume.lifecycle);
        let mut wanted = Vec::new();
        self.reconcile_claims(&mut volume);
        self.reconcile_attachments(&mut volume, profile, &mut wanted);
        self.reconcile_pending_changes(&mut volume, profile, &mut wanted);
        match volume.lifecycle.phase {
            Phase::Creating => self.reconcile_creation(&mut volume, profile, &mut wanted),
            Phase::Deleting if is_gone(&volume) => return self.write(Change::Delete(Key::Volume(id))),
            Phase::Deleting => self.reconcile_deletion(&mut volume, profile, &mut wanted),
            Phase::Ready | Phase::Failed => {}
        }
        self.place_ops(&volume.spec.plugin, &mut volume.lifecycle, &wanted);
        if volume != *old {
            self.put_volume(volume);
        }
    }

    fn handle(&mut self, volume: &mut Volume, op_result: OpResult) {
        match &op_result.op_kind {
            OpKind::Create if volume.provision.is_none() => self.handle_creation(volume, op_result),
            OpKind::Create => {}
            // With the data gone, only the record is left to remove.
            OpKind::Delete if op_result.reply.is_some() => {
                volume.lifecycle.phase = Phase::Deleting;
                volume.lifecycle.forget = true;
            }
            OpKind::Delete => volume.lifecycle.maybe_deleted |= op_result.effect >= Effect::Unknown,
            OpKind::Attach(_) | OpKind::Detach(_) => self.handle_attachment_result(volume, op_result),
            OpKind::Expand(_) | OpKind::Modify(_) => self.handle_change_result(volume, op_result),
        }
    }

    fn handle_creation(&mut self, volume: &mut Volume, op_result: OpResult) {
        if volume.spec.is_registered() {
            match (op_result.reply, op_result.refusal) {
                (Some(_), _) if volume.lifecycle.phase == Phase::Creating => adopt(volume),
                (_, Some(retry_status)) => {
                    self.drop_unmade(volume, format!("it is not registered: {}", retry_status.failure))
                }
                _ => {}
            }
            return;
        }
        let Some(Reply::Provisioned(provision)) = op_result.reply else {
            return handle_failed_creation(&mut volume.lifecycle, op_result.effect, op_result.refusal);
        };
        volume.lifecycle.maybe_created = false;
        if let Some(twin) = self.twin_of(volume, &provision.external_id) {
            // Deleting either record's volume would take the other's data with it.
            let message = format!("the plugin answered with the id of volume {}", twin.name);
            let failure = Failure::new(Op::CreateVolume, Code::AlreadyExists, Cause::BadReply, message);
            return fail(&mut volume.lifecycle, RetryStatus::at_once(failure));
        }
        volume.provision = Some(provision);
        if volume.lifecycle.phase != Phase::Deleting {
            volume.lifecycle.phase = Phase::Ready;
            volume.lifecycle.failure = None;
        }
    }

    fn reconcile_creation(&mut self, volume: &mut Volume, profile: Option<Profile>, wanted: &mut Vec<Wanted>) {
        if let Some(Err(refusal)) = profile.map(|profile| profile.admit(&volume.spec)) {
            return self.drop_unmade(volume, refusal);
        }
        // A create that is tried anew after a plain refusal may have lost its source meanwhile.
        if volume.mode.is_none() || (!volume.lifecycle.maybe_created && volume.lifecycle.controller_ops.is_empty()) {
            let Some(profile) = profile else { return };
            match self.settle_source(volume) {
                Ok(true) => volume.mode = Some(volume.spec.access_mode(profile.has_newer_modes())),
                Ok(false) => return,
                Err(refusal) => return self.drop_unmade(volume, refusal),
            }
        }
        if !volume.spec.is_registered() {
            wanted.push((OpKind::Create, Some(Feature::CreateVolume)));
        } else if profile.is_some_and(|profile| profile.controller.is_none()) {
            adopt(volume);
        } else {
            wanted.push((OpKind::Create, None));
        }
    }

    /// Learns the plugin's id for what the volume is copied from. False while that is not ready.
    fn settle_source(&self, volume: &mut Volume) -> Result<bool, Refusal> {
        let (phase, source, size) = match (&volume.spec.origin, volume.parent) {
            (Origin::External(source), _) => (Phase::Ready, Some(source.clone()), 0),
            (Origin::Volume(_), Some(id)) => self.catalog.volume(id).map_or((Phase::Deleting, None, 0), |parent| {
                (parent.lifecycle.phase, parent.external_id().cloned().map(ContentSource::Volume), parent.size())
            }),
            (Origin::Snapshot(name), Some(id)) => {
                let member = self.catalog.snapshot(id).and_then(|parent| Some((parent, parent.member(name)?)));
                member.map_or((Phase::Deleting, None, 0), |(parent, member)| {
                    let cut = member.cut.as_ref();
                    let size = cut.map_or(0, |cut| cut.size).max(member.volume_size);
                    (parent.lifecycle.phase, cut.map(|cut| ContentSource::Snapshot(cut.external_id.clone())), size)
                })
            }
            _ => return Ok(true),
        };
        match phase {
            Phase::Ready => (volume.source, volume.source_size) = (source, size),
            Phase::Creating => {}
            Phase::Failed | Phase::Deleting => return Err("what it was to be copied from has failed or is gone".into()),
        }
        Ok(phase == Phase::Ready)
    }

    fn reconcile_deletion(&mut self, volume: &mut Volume, profile: Option<Profile>, wanted: &mut Vec<Wanted>) {
        if volume.lifecycle.forget || !volume.claims.is_empty() || !volume.attachments.is_empty() {
            return;
        }
        let op_kind = match (&volume.provision, volume.lifecycle.maybe_created) {
            (Some(_), _) => OpKind::Delete,
            // Only the same create again can tell the id of what it may have made.
            (None, true) => OpKind::Create,
            (None, false) => return,
        };
        if profile.is_none_or(|profile| profile.controls(Feature::CreateVolume)) {
            wanted.push((op_kind, Some(Feature::CreateVolume)));
        } else if volume.lifecycle.controller_ops.is_empty() && !volume.lifecycle.maybe_deleted {
            let refusal = cannot_delete(volume);
            self.notify(volume.id, refusal.clone());
            volume.lifecycle.phase = if volume.provision.is_some() { Phase::Ready } else { Phase::Creating };
            if volume.provision.is_none() {
                fail(&mut volume.lifecycle, refused_locally(Op::CreateVolume, refusal));
            }
        }
    }

    /// Gives up a volume that cannot be made. It leaves no record, unless a call may have made it already.
    fn drop_unmade(&mut self, volume: &mut Volume, refusal: Refusal) {
        if volume.lifecycle.phase != Phase::Creating {
            return;
        }
        if !volume.spec.is_registered()
            && (volume.lifecycle.maybe_created || !volume.lifecycle.controller_ops.is_empty())
        {
            return fail(&mut volume.lifecycle, refused_locally(Op::CreateVolume, refusal));
        }
        self.notify(volume.id, format!("volume {}: {refusal}", volume.name));
        volume.lifecycle.phase = Phase::Deleting;
        volume.lifecycle.forget = true;
    }
}

pub fn handle_failed_creation(lifecycle: &mut Lifecycle, effect: Effect, refusal: Option<RetryStatus>) {
    lifecycle.maybe_created |= effect >= Effect::Unknown;
    if let Some(retry_status) = refusal {
        fail(lifecycle, retry_status);
    }
}

pub fn fail(lifecycle: &mut Lifecycle, retry_status: RetryStatus) {
    if lifecycle.phase == Phase::Creating {
        lifecycle.phase = Phase::Failed;
        lifecycle.failure = Some(Box::new(retry_status));
    }
}

pub fn refused_locally(op: Op, refusal: Refusal) -> RetryStatus {
    RetryStatus::at_once(Failure::new(op, Code::FailedPrecondition, Cause::Local, refusal))
}

pub fn cannot_delete(volume: &Volume) -> Refusal {
    let advice = format!("delete volumes; `berth volume deregister {}` forgets this one", volume.name);
    lacks(&volume.spec.plugin, Feature::CreateVolume, &advice)
}

fn adopt(volume: &mut Volume) {
    if let Origin::Registered { external_id, context, topology } = volume.spec.origin.clone() {
        let (size, context) = (volume.spec.size.min, context.into());
        volume.provision =
            Some(Provision { external_id, size, context, secret_keys: Vec::new(), topology, unknown: Unknown::new() });
        volume.lifecycle.phase = Phase::Ready;
    }
}

fn is_gone(volume: &Volume) -> bool {
    let never_made =
        volume.provision.is_none() && !volume.lifecycle.maybe_created && volume.lifecycle.controller_ops.is_empty();
    volume.claims.is_empty() && volume.attachments.is_empty() && (volume.lifecycle.forget || never_made)
}
