//! Requests to create, remove and steer a volume.

use std::sync::Arc;

use super::volume_life::cannot_delete;
use super::wording::{csi_name, holder, listing, no_such_volume};
use super::{Manager, awaiting, nothing_to_do};
use crate::limits;
use crate::model::{
    Accepted, Availability, ExternalId, Feature, Goal, Id, Intent, Lifecycle, Map, Name, Origin, Phase, Refusal,
    TeardownPolicy, Update, Volume, VolumeSpec, check_map, quoted,
};

impl Manager {
    pub(super) fn create_volume(&mut self, from: &Name, name: Name, spec: VolumeSpec) -> Result<Accepted, Refusal> {
        let earlier = self.catalog.volume_like(&name).map(Arc::clone);
        match &earlier {
            Some(earlier) if earlier.name != name => {
                return Err(format!("{name} differs only in case from volume {}; choose another name", earlier.name));
            }
            Some(earlier) if earlier.lifecycle.phase == Phase::Deleting => {
                return Err(format!("volume {name} is being deleted; `berth volume rm {name}` waits until it is gone"));
            }
            Some(earlier) if earlier.spec.difference(&spec).is_none() && earlier.lifecycle.phase == Phase::Failed => {
                return self.retry(&name).and(awaiting(Goal::Ready(earlier.id)));
            }
            Some(earlier) if earlier.lifecycle.phase != Phase::Failed => {
                return match earlier.spec_at_creation().difference(&spec).and(earlier.spec.difference(&spec)) {
                    None => awaiting(Goal::Ready(earlier.id)),
                    Some(field) => Err(format!(
                        "volume {name} exists, with another {field}; choose another name, or see `berth volume --help` \
                         for what can be changed"
                    )),
                };
            }
            None if self.catalog.volume_count() >= limits::VOLUMES => {
                return Err(format!("there are {} volumes, which is the limit; remove some first", limits::VOLUMES));
            }
            _ => {}
        }
        let mut volume = self.new_volume(from, name, spec, earlier.as_ref().map(|earlier| earlier.id))?;
        if let Some(failed) = earlier {
            self.take_place_of(&mut volume, (*failed).clone())?;
        }
        let id = volume.id;
        self.put_volume(volume);
        awaiting(Goal::Ready(id))
    }

    fn new_volume(
        &mut self,
        from: &Name,
        name: Name,
        spec: VolumeSpec,
        replaces: Option<Id>,
    ) -> Result<Volume, Refusal> {
        let id = self.random.id();
        let mut home = self.catalog.home_for(&spec.plugin, from)?;
        let parent = self.parent_of(&spec)?.map(|(parent, lifecycle)| {
            home = lifecycle.home.clone();
            parent
        });
        if let Some(profile) = self.catalog.profile(&spec.plugin, home.as_ref()) {
            profile.admit(&spec)?;
        }
        let csi_name = match &spec.csi_name {
            _ if spec.is_registered() => id.to_string(),
            Some(given) => given.clone(),
            None => csi_name(self.name_prefix.as_deref(), &name, id)?,
        };
        let mut volume = Volume::new(id, name, spec, Lifecycle::new(csi_name, home));
        volume.parent = parent;
        if let Some(twin) = volume.spec.registered_id().and_then(|id| self.twin_of(&volume, id)) {
            return Err(format!("that external id is volume {} already; use it under that name", twin.name));
        }
        let namesakes =
            self.catalog.index.fixed_csi_names.get(&volume.lifecycle.csi_name).filter(|id| Some(*id) != replaces);
        if let Some(twin) = self.on_same_storage(&volume, namesakes) {
            let sent = quoted(&volume.lifecycle.csi_name);
            return Err(format!("the plugin knows volume {} as {sent} already; choose another name", twin.name));
        }
        Ok(volume)
    }

    /// The record that a spec is to be copied from.
    fn parent_of(&self, spec: &VolumeSpec) -> Result<Option<(Id, &Lifecycle)>, Refusal> {
        let (id, plugin, lifecycle) = match &spec.origin {
            Origin::Volume(name) => {
                let parent = self.catalog.volume_named(name).ok_or_else(|| no_such_volume(name))?;
                (parent.id, &parent.spec.plugin, &parent.lifecycle)
            }
            Origin::Snapshot(name) => {
                let missing = || format!("there is no snapshot {}; `berth snapshot ls` lists them", quoted(name));
                let parent = self.catalog.snapshot_named(name).ok_or_else(missing)?;
                if parent.member(name).is_none() {
                    let members = listing(parent.members.iter().map(|member| parent.member_name(member)));
                    return Err(format!("{name} is a group snapshot; restore one of its members: {members}"));
                }
                (parent.id, &parent.plugin, &parent.lifecycle)
            }
            _ => return Ok(None),
        };
        let title = self.catalog.title(id);
        if *plugin != spec.plugin {
            return Err(format!("{title} is on plugin {plugin}, which alone can copy it; add --plugin {plugin}"));
        }
        if matches!(lifecycle.phase, Phase::Failed | Phase::Deleting) {
            return Err(format!("{title} is {}, so it cannot be copied", lifecycle.phase));
        }
        Ok(Some((id, lifecycle)))
    }

    /// Replaces a failed volume without leaking what its create may have made.
    fn take_place_of(&mut self, volume: &mut Volume, mut failed: Volume) -> Result<(), Refusal> {
        let name = &volume.name;
        if !failed.claims.is_empty() && !failed.claims.iter().all(|claim| claim.owner.is_from_manifest()) {
            return Err(format!("volume {name} has failed, and its claims are still being undone; ask again"));
        }
        let may_exist = failed.lifecycle.maybe_created || !failed.lifecycle.controller_ops.is_empty();
        // A name without our id can find data that was there before, which only `rm` may delete.
        if may_exist && !failed.lifecycle.csi_name.ends_with(&failed.id.to_string()) {
            return Err(format!(
                "volume {name} has failed, but may exist on its plugin; `berth volume rm {name}` deletes it there, and \
                 `berth volume deregister {name} --force` leaves it"
            ));
        }
        for claim in &failed.claims {
            self.displace(&failed, claim);
        }
        for claim in &mut failed.claims {
            self.release(claim);
        }
        let stem: String = name.as_str().chars().take(limits::NAME_BYTES - 17).collect();
        failed.name = format!("{stem}.{}", failed.id).parse().map_err(|_| format!("{name} cannot be renamed"))?;
        failed.lifecycle.phase = Phase::Deleting;
        self.put_volume(failed);
        Ok(())
    }

    /// Another volume that is the same storage.
    pub(super) fn twin_of(&self, volume: &Volume, id: &ExternalId) -> Option<&Arc<Volume>> {
        self.on_same_storage(volume, self.catalog.index.external_ids.get(id))
    }

    fn on_same_storage(&self, volume: &Volume, others: impl Iterator<Item = Id>) -> Option<&Arc<Volume>> {
        let mut others = others.filter(|id| *id != volume.id).filter_map(|id| self.catalog.volume(id));
        others.find(|other| other.spec.plugin == volume.spec.plugin && other.lifecycle.home == volume.lifecycle.home)
    }

    pub(super) fn delete_volume(&mut self, name: &Name) -> Result<Accepted, Refusal> {
        let Some(mut volume) = self.editable(name) else { return nothing_to_do(format!("there is no volume {name}")) };
        self.check_unused(&volume, false)?;
        let profile = self.catalog.profile_for(&volume.spec.plugin, &volume.lifecycle);
        let can_delete = profile.is_none_or(|profile| profile.controls(Feature::CreateVolume));
        if volume.provision.is_some() && !volume.lifecycle.forget && !can_delete {
            return Err(cannot_delete(&volume));
        }
        volume.lifecycle.forget |= volume.spec.is_registered() && volume.provision.is_none();
        self.start_removal(volume)
    }

    pub(super) fn deregister(&mut self, name: &Name, force: bool) -> Result<Accepted, Refusal> {
        let Some(mut volume) = self.editable(name) else { return nothing_to_do(format!("there is no volume {name}")) };
        self.check_unused(&volume, force)?;
        let unsettled = volume.provision.is_none()
            && (volume.lifecycle.maybe_created || !volume.lifecycle.controller_ops.is_empty());
        if !force && !volume.lifecycle.forget {
            if volume.lifecycle.phase == Phase::Deleting {
                return Err(format!("volume {name} is being deleted; --force forgets it whether or not that succeeds"));
            }
            if unsettled && !volume.spec.is_registered() {
                return Err(format!(
                    "volume {name} may exist under an id that is not known yet; --force forgets it anyway"
                ));
            }
        }
        if force {
            volume.claims.iter_mut().for_each(|claim| claim.forced = true);
            volume.attachments.iter_mut().for_each(|attachment| attachment.teardown_policy = TeardownPolicy::Abandon);
        }
        volume.lifecycle.forget = true;
        self.start_removal(volume)
    }

    fn check_unused(&self, volume: &Volume, force: bool) -> Result<(), Refusal> {
        let name = &volume.name;
        let holders: Vec<_> = volume.claims.iter().filter(|claim| !force || claim.intent != Intent::Release).collect();
        if let Some(first) = holders.first() {
            let (holders, consumer) = (listing(holders.iter().map(|claim| holder(claim))), &first.consumer);
            return Err(format!(
                "volume {name} is claimed by {holders}; `berth unmount {name} --for {consumer}` first"
            ));
        }
        self.check_no_dependents(volume.id)
    }

    pub(super) fn check_no_dependents(&self, id: Id) -> Result<(), Refusal> {
        let dependents = listing(self.catalog.dependents(id).map(|id| self.catalog.title(id)));
        if dependents.is_empty() {
            return Ok(());
        }
        Err(format!(
            "{} is the source of {dependents}, not finished yet; wait, or remove that first",
            self.catalog.title(id)
        ))
    }

    fn start_removal(&mut self, mut volume: Volume) -> Result<Accepted, Refusal> {
        let id = volume.id;
        if volume.lifecycle.phase == Phase::Deleting {
            volume.lifecycle.try_again();
        }
        volume.lifecycle.phase = Phase::Deleting;
        volume.lifecycle.failure = None;
        self.put_volume(volume);
        awaiting(Goal::Gone(id))
    }

    pub(super) fn update(&mut self, name: &Name, update: Update) -> Result<Accepted, Refusal> {
        let mut volume = self.editable(name).ok_or_else(|| no_such_volume(name))?;
        let mut spec = volume.spec.clone();
        for (key, value) in update.labels {
            match value {
                Some(value) => spec.labels.insert(key, value),
                None => spec.labels.remove(&key),
            };
        }
        for (key, secret) in update.secrets {
            match secret {
                Some(secret) => spec.secrets.insert(key, secret),
                None => spec.secrets.remove(&key),
            };
        }
        spec.group = update.group.unwrap_or(spec.group);
        let secrets: Map = spec.secrets.iter().map(|(key, name)| (key.clone(), name.to_string())).collect();
        check_map("labels", &spec.labels).and(check_map("secrets", &secrets)).map_err(|invalid| invalid.0)?;
        if spec.secrets != volume.spec.secrets {
            volume.lifecycle.try_again();
        }
        if spec != volume.spec {
            *volume.amend_spec() = spec;
        }
        volume.availability = update.availability.unwrap_or(volume.availability);
        let draining = update.availability == Some(Availability::Drain);
        if draining && update.force {
            volume.claims.iter_mut().for_each(|claim| claim.forced = true);
        }
        let goals = draining.then_some(Goal::Drained(volume.id)).into_iter().collect();
        self.put_volume(volume);
        Ok(Accepted { goals, notes: Vec::new() })
    }

    pub(super) fn retry(&mut self, name: &Name) -> Result<Accepted, Refusal> {
        let mut volume = self.editable(name).ok_or_else(|| no_such_volume(name))?;
        if volume.lifecycle.phase == Phase::Ready && volume.is_idle() {
            return nothing_to_do(format!("volume {name} has nothing to retry"));
        }
        volume.lifecycle.try_again_and_repair();
        let id = volume.id;
        self.put_volume(volume);
        awaiting(Goal::Settled(id))
    }

    pub(super) fn remount(&mut self, name: &Name) -> Result<Accepted, Refusal> {
        let mut volume = self.editable(name).ok_or_else(|| no_such_volume(name))?;
        if volume.attachments.is_empty() {
            return nothing_to_do(format!("volume {name} is not up on any node"));
        }
        volume.attachments.iter_mut().for_each(|attachment| attachment.remount = true);
        for claim in volume.claims.iter_mut().filter(|claim| claim.intent == Intent::Hold) {
            claim.serial = self.random.id();
        }
        volume.lifecycle.try_again_and_repair();
        let id = volume.id;
        self.put_volume(volume);
        awaiting(Goal::Settled(id))
    }

    /// A copy of a volume's record, to change and put back.
    pub(super) fn editable(&self, name: &Name) -> Option<Volume> {
        self.catalog.volume_named(name).map(|volume| (**volume).clone())
    }
}
