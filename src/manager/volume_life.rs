//! Moves one volume toward what its record wants: created, then in use, then deleted.

use std::sync::Arc;

use super::Manager;
use super::orders::{Tidings, Wanted};
use super::profile::Profile;
use super::wording::lacks;
use crate::model::{
    Cause, Change, Code, ContentSource, Effect, Errand, Failure, Feature, Id, Key, Life, Op, Origin, Phase, Provision,
    Refusal, Reply, Trouble, Unknown, Volume,
};

impl Manager {
    pub(super) fn reconcile_volume(&mut self, id: Id) {
        let Some(old) = self.catalog.volume(id).filter(|volume| !volume.is_idle()).map(Arc::clone) else { return };
        let mut volume = (*old).clone();
        for tidings in self.collect_orders(id, &mut volume.life) {
            self.hear(&mut volume, tidings);
        }
        let profile = self.catalog.profile_for(&volume.spec.plugin, &volume.life);
        let mut wanted = Vec::new();
        self.follow_claims(&mut volume);
        self.follow_attachments(&mut volume, profile, &mut wanted);
        self.follow_wishes(&mut volume, profile, &mut wanted);
        match volume.life.phase {
            Phase::Creating => self.follow_creation(&mut volume, profile, &mut wanted),
            Phase::Deleting if is_gone(&volume) => return self.write(Change::Delete(Key::Volume(id))),
            Phase::Deleting => self.follow_deletion(&mut volume, profile, &mut wanted),
            Phase::Ready | Phase::Failed => {}
        }
        self.place_orders(&volume.spec.plugin, &mut volume.life, &wanted);
        if volume != *old {
            self.put_volume(volume);
        }
    }

    fn hear(&mut self, volume: &mut Volume, tidings: Tidings) {
        match &tidings.errand {
            Errand::Create if volume.provision.is_none() => self.hear_of_creation(volume, tidings),
            Errand::Create => {}
            // With the data gone, only the record is left to remove.
            Errand::Delete if tidings.reply.is_some() => {
                volume.life.phase = Phase::Deleting;
                volume.life.forget = true;
            }
            Errand::Delete => volume.life.maybe_deleted |= tidings.effect >= Effect::Unknown,
            Errand::Attach(_) | Errand::Detach(_) => self.hear_of_attachment(volume, tidings),
            Errand::Expand(_) | Errand::Modify(_) => self.hear_of_wish(volume, tidings),
        }
    }

    fn hear_of_creation(&mut self, volume: &mut Volume, tidings: Tidings) {
        if volume.spec.is_registered() {
            match (tidings.reply, tidings.refusal) {
                (Some(_), _) if volume.life.phase == Phase::Creating => adopt(volume),
                (_, Some(trouble)) => self.drop_unmade(volume, format!("it is not registered: {}", trouble.failure)),
                _ => {}
            }
            return;
        }
        let Some(Reply::Provisioned(provision)) = tidings.reply else {
            return hear_of_failed_creation(&mut volume.life, tidings.effect, tidings.refusal);
        };
        volume.life.maybe_created = false;
        if let Some(twin) = self.twin_of(volume, &provision.external_id) {
            // Deleting either record's volume would take the other's data with it.
            let message = format!("the plugin answered with the id of volume {}", twin.name);
            let failure = Failure::new(Op::CreateVolume, Code::AlreadyExists, Cause::BadReply, message);
            return fail(&mut volume.life, Trouble::at_once(failure));
        }
        volume.provision = Some(provision);
        if volume.life.phase != Phase::Deleting {
            volume.life.phase = Phase::Ready;
            volume.life.failure = None;
        }
    }

    fn follow_creation(&mut self, volume: &mut Volume, profile: Option<Profile>, wanted: &mut Vec<Wanted>) {
        if let Some(Err(refusal)) = profile.map(|profile| profile.admit(&volume.spec)) {
            return self.drop_unmade(volume, refusal);
        }
        // A create that is tried anew after a plain refusal may have lost its source meanwhile.
        if volume.mode.is_none() || (!volume.life.maybe_created && volume.life.orders.is_empty()) {
            let Some(profile) = profile else { return };
            match self.settle_source(volume) {
                Ok(true) => volume.mode = Some(volume.spec.access_mode(profile.has_newer_modes())),
                Ok(false) => return,
                Err(refusal) => return self.drop_unmade(volume, refusal),
            }
        }
        if !volume.spec.is_registered() {
            wanted.push((Errand::Create, Some(Feature::CreateVolume)));
        } else if profile.is_some_and(|profile| profile.controller.is_none()) {
            adopt(volume);
        } else {
            wanted.push((Errand::Create, None));
        }
    }

    /// Learns the plugin's id for what the volume is copied from. False while that is not ready.
    fn settle_source(&self, volume: &mut Volume) -> Result<bool, Refusal> {
        let (phase, source, size) = match (&volume.spec.origin, volume.parent) {
            (Origin::External(source), _) => (Phase::Ready, Some(source.clone()), 0),
            (Origin::Volume(_), Some(id)) => self.catalog.volume(id).map_or((Phase::Deleting, None, 0), |parent| {
                (parent.life.phase, parent.external_id().cloned().map(ContentSource::Volume), parent.size())
            }),
            (Origin::Snapshot(name), Some(id)) => {
                let member = self.catalog.snapshot(id).and_then(|parent| Some((parent, parent.member(name)?)));
                member.map_or((Phase::Deleting, None, 0), |(parent, member)| {
                    let cut = member.cut.as_ref();
                    let size = cut.map_or(0, |cut| cut.size).max(member.volume_size);
                    (parent.life.phase, cut.map(|cut| ContentSource::Snapshot(cut.external_id.clone())), size)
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

    fn follow_deletion(&mut self, volume: &mut Volume, profile: Option<Profile>, wanted: &mut Vec<Wanted>) {
        if volume.life.forget || !volume.claims.is_empty() || !volume.attachments.is_empty() {
            return;
        }
        let errand = match (&volume.provision, volume.life.maybe_created) {
            (Some(_), _) => Errand::Delete,
            // Only the same create again can tell the id of what it may have made.
            (None, true) => Errand::Create,
            (None, false) => return,
        };
        if profile.is_none_or(|profile| profile.controls(Feature::CreateVolume)) {
            wanted.push((errand, Some(Feature::CreateVolume)));
        } else if volume.life.orders.is_empty() && !volume.life.maybe_deleted {
            let refusal = cannot_delete(volume);
            self.notify(volume.id, refusal.clone());
            volume.life.phase = if volume.provision.is_some() { Phase::Ready } else { Phase::Creating };
            if volume.provision.is_none() {
                fail(&mut volume.life, refused_locally(Op::CreateVolume, refusal));
            }
        }
    }

    /// Gives up a volume that cannot be made. It leaves no record, unless a call may have made it already.
    fn drop_unmade(&mut self, volume: &mut Volume, refusal: Refusal) {
        if volume.life.phase != Phase::Creating {
            return;
        }
        if !volume.spec.is_registered() && (volume.life.maybe_created || !volume.life.orders.is_empty()) {
            return fail(&mut volume.life, refused_locally(Op::CreateVolume, refusal));
        }
        self.notify(volume.id, format!("volume {}: {refusal}", volume.name));
        volume.life.phase = Phase::Deleting;
        volume.life.forget = true;
    }
}

pub fn hear_of_failed_creation(life: &mut Life, effect: Effect, refusal: Option<Trouble>) {
    life.maybe_created |= effect >= Effect::Unknown;
    if let Some(trouble) = refusal {
        fail(life, trouble);
    }
}

pub fn fail(life: &mut Life, trouble: Trouble) {
    if life.phase == Phase::Creating {
        life.phase = Phase::Failed;
        life.failure = Some(Box::new(trouble));
    }
}

pub fn refused_locally(op: Op, refusal: Refusal) -> Trouble {
    Trouble::at_once(Failure::new(op, Code::FailedPrecondition, Cause::Local, refusal))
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
        volume.life.phase = Phase::Ready;
    }
}

fn is_gone(volume: &Volume) -> bool {
    let never_made = volume.provision.is_none() && !volume.life.maybe_created && volume.life.orders.is_empty();
    volume.claims.is_empty() && volume.attachments.is_empty() && (volume.life.forget || never_made)
}
