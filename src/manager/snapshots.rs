//! Snapshots and group snapshots: the requests, and the steps from asked for to ready to gone.

use std::sync::Arc;

use super::controller_ops::{OpResult, Wanted};
use super::profile::Profile;
use super::volume_life::{fail, handle_failed_creation, refused_locally};
use super::wording::{listing, no_such_volume, snapshot_csi_name};
use super::{Manager, awaiting, nothing_to_do};
use crate::limits;
use crate::model::{
    Accepted, Change, Feature, Goal, Id, Key, Lifecycle, Map, Name, Op, OpKind, Phase, Record, Refusal, Reply,
    SecretRefs, Snapshot, SnapshotMember, Unknown, Volume, quoted,
};

impl Manager {
    pub(super) fn create_snapshot(
        &mut self,
        name: Name,
        volumes: &[Name],
        is_group: bool,
        params: Map,
        secrets: SecretRefs,
    ) -> Result<Accepted, Refusal> {
        let snapshot = match self.catalog.snapshot_named(name.as_str()) {
            None => self.new_snapshot(name, volumes, is_group, params, secrets)?,
            Some(earlier) => {
                let same_volumes = earlier.members.len() == volumes.len()
                    && earlier.members.iter().all(|member| {
                        let now = self.catalog.volume_named(&member.volume_name);
                        volumes.contains(&member.volume_name) && now.is_none_or(|volume| volume.id == member.volume)
                    });
                let is_same =
                    same_volumes && (&earlier.name, earlier.is_group, &earlier.params) == (&name, is_group, &params);
                if !is_same || earlier.lifecycle.phase == Phase::Deleting {
                    let (title, phase) = (&earlier.name, earlier.lifecycle.phase);
                    let of = listing(earlier.members.iter().map(|member| &member.volume_name));
                    return Err(format!(
                        "the name {name} is taken by snapshot {title} of {of} ({phase}); choose another, or \
                         `berth snapshot rm {title}`"
                    ));
                }
                let mut again = (**earlier).clone();
                if again.lifecycle.phase != Phase::Ready {
                    again.lifecycle.try_again();
                    again.secrets = if secrets.is_empty() { again.secrets } else { secrets };
                }
                again
            }
        };
        let id = snapshot.id;
        self.put_snapshot(snapshot);
        awaiting(Goal::Ready(id))
    }

    fn new_snapshot(
        &mut self,
        name: Name,
        names: &[Name],
        is_group: bool,
        params: Map,
        secrets: SecretRefs,
    ) -> Result<Snapshot, Refusal> {
        let id = self.random.id();
        if self.catalog.snapshot_count() >= limits::SNAPSHOTS {
            return Err(format!("there are {} snapshots, which is the limit; remove some first", limits::SNAPSHOTS));
        }
        let volumes = self.snapshot_sources(names, if is_group { limits::SNAPSHOT_MEMBERS } else { 1 })?;
        let Some(first) = volumes.first() else { return Err("a snapshot needs a volume".into()) };
        if secrets.is_empty() && volumes.iter().any(|volume| volume.spec.secrets != first.spec.secrets) {
            return Err("these volumes have different secrets; give the group's with --secret".into());
        }
        let member = |volume: &&Arc<Volume>| SnapshotMember {
            volume: volume.id,
            volume_name: volume.name.clone(),
            source: None,
            volume_size: 0,
            cut: None,
            unknown: Unknown::new(),
        };
        let snapshot = Snapshot {
            id,
            plugin: first.spec.plugin.clone(),
            lifecycle: Lifecycle::new(
                snapshot_csi_name(self.name_prefix.as_deref(), &name, id),
                first.lifecycle.home.clone(),
            ),
            name,
            is_group,
            members: volumes.iter().map(member).collect(),
            params,
            secrets: if secrets.is_empty() { first.spec.secrets.clone() } else { secrets },
            unknown: Unknown::new(),
        };
        let mut names = snapshot.members.iter().map(|member| snapshot.member_name(member));
        if let Some(taken) = names.find(|name| self.catalog.snapshot_named(name).is_some()) {
            return Err(format!("its member would be named {taken}, like another snapshot; choose another name"));
        }
        check_support(&snapshot, self.catalog.profile_for(&snapshot.plugin, &snapshot.lifecycle))?;
        Ok(snapshot)
    }

    fn snapshot_sources(&self, names: &[Name], most: usize) -> Result<Vec<&Arc<Volume>>, Refusal> {
        if names.len() > most {
            return Err(format!("this snapshot can be of {most} volumes at most"));
        }
        let mut volumes: Vec<&Arc<Volume>> = Vec::new();
        for name in names {
            let volume = self.catalog.volume_named(name).ok_or_else(|| no_such_volume(name))?;
            if matches!(volume.lifecycle.phase, Phase::Failed | Phase::Deleting) {
                return Err(format!("volume {name} is {}, so it has no snapshot to give", volume.lifecycle.phase));
            }
            if volumes.iter().any(|other| other.id == volume.id) {
                return Err(format!("volume {name} is named twice"));
            }
            let apart = |other: &&&Arc<Volume>| {
                (&other.spec.plugin, &other.lifecycle.home) != (&volume.spec.plugin, &volume.lifecycle.home)
            };
            if let Some(other) = volumes.iter().find(apart) {
                let what = if other.spec.plugin == volume.spec.plugin { "nodes" } else { "plugins" };
                return Err(format!(
                    "volumes {} and {name} are on different {what}, so they cannot be in one group; snapshot each by itself",
                    other.name
                ));
            }
            volumes.push(volume);
        }
        Ok(volumes)
    }

    pub(super) fn delete_snapshot(&mut self, name: &str, forget: bool) -> Result<Accepted, Refusal> {
        let Some(mut snapshot) = self.catalog.snapshot_named(name).map(|snapshot| (**snapshot).clone()) else {
            return nothing_to_do(format!("there is no snapshot {}", quoted(name)));
        };
        if snapshot.name.as_str() != name {
            let group = &snapshot.name;
            return Err(format!(
                "{name} is a member of a group, which goes only as a whole: `berth snapshot rm {group}`"
            ));
        }
        self.check_no_dependents(snapshot.id)?;
        if !forget && snapshot.external_id().is_some() {
            check_support(&snapshot, self.catalog.profile_for(&snapshot.plugin, &snapshot.lifecycle))?;
        }
        snapshot.lifecycle.try_again();
        snapshot.lifecycle.phase = Phase::Deleting;
        snapshot.lifecycle.forget |= forget;
        let id = snapshot.id;
        self.put_snapshot(snapshot);
        awaiting(Goal::Gone(id))
    }

    pub(super) fn reconcile_snapshot(&mut self, id: Id) {
        let Some(old) = self.catalog.snapshot(id).filter(|it| !it.lifecycle.is_idle()).map(Arc::clone) else { return };
        let mut snapshot = (*old).clone();
        for op_result in self.collect_ops(id, &mut snapshot.lifecycle) {
            handle(&mut snapshot, op_result);
        }
        let is_cut = snapshot.external_id().is_some();
        let may_exist = is_cut || snapshot.lifecycle.maybe_created || !snapshot.lifecycle.controller_ops.is_empty();
        let op_kind = match snapshot.lifecycle.phase {
            Phase::Creating => match self.prepare_cut(&mut snapshot) {
                Ok(ready) => ready.then_some(OpKind::Create),
                Err(refusal) if may_exist => {
                    fail(&mut snapshot.lifecycle, refused_locally(Op::CreateSnapshot, refusal));
                    None
                }
                Err(refusal) => {
                    self.notify(id, format!("snapshot {}: {refusal}", snapshot.name));
                    return self.write(Change::Delete(Key::Snapshot(id)));
                }
            },
            Phase::Deleting if snapshot.lifecycle.forget || !may_exist => {
                return self.write(Change::Delete(Key::Snapshot(id)));
            }
            Phase::Deleting if is_cut => Some(OpKind::Delete),
            Phase::Deleting => snapshot.lifecycle.maybe_created.then_some(OpKind::Create),
            Phase::Ready | Phase::Failed => None,
        };
        let wanted: Vec<Wanted> = op_kind.into_iter().map(|op_kind| (op_kind, Some(snapshot.feature()))).collect();
        self.place_ops(&snapshot.plugin, &mut snapshot.lifecycle, &wanted);
        if snapshot != *old {
            self.put_snapshot(snapshot);
        }
    }

    /// Learns the plugin's ids for the volumes. False while one of them is still being created.
    fn prepare_cut(&self, snapshot: &mut Snapshot) -> Result<bool, Refusal> {
        check_support(snapshot, self.catalog.profile_for(&snapshot.plugin, &snapshot.lifecycle))?;
        for member in &mut snapshot.members {
            match self.catalog.volume(member.volume).map(|volume| (volume, volume.lifecycle.phase)) {
                Some((_, Phase::Creating)) => return Ok(false),
                Some((volume, Phase::Ready)) if member.source.is_none() => {
                    (member.source, member.volume_size) = (volume.external_id().cloned(), volume.size());
                }
                Some((_, Phase::Ready)) => {}
                _ => return Err(format!("volume {} has failed or is gone", member.volume_name)),
            }
        }
        Ok(true)
    }

    fn put_snapshot(&mut self, snapshot: Snapshot) {
        self.write(Change::Put(Record::Snapshot(Arc::new(snapshot))));
    }
}

fn check_support(snapshot: &Snapshot, profile: Option<Profile>) -> Result<(), Refusal> {
    let needed_to =
        if snapshot.feature() == Feature::GroupSnapshot { "keep group snapshots" } else { "keep snapshots" };
    profile.map_or(Ok(()), |profile| profile.require(&snapshot.plugin, snapshot.feature(), needed_to))
}

fn handle(snapshot: &mut Snapshot, op_result: OpResult) {
    match (op_result.op_kind, op_result.reply) {
        (OpKind::Create, _) if snapshot.lifecycle.phase == Phase::Ready => {}
        (OpKind::Create, Some(Reply::Snapshots(cuts))) => {
            let ready = cuts.iter().all(|cut| cut.ready);
            snapshot.members.iter_mut().zip(cuts).for_each(|(member, cut)| member.cut = Some(cut));
            snapshot.lifecycle.maybe_created = false;
            if ready && snapshot.lifecycle.phase != Phase::Deleting {
                (snapshot.lifecycle.phase, snapshot.lifecycle.failure) = (Phase::Ready, None);
            }
        }
        (OpKind::Create, _) => handle_failed_creation(&mut snapshot.lifecycle, op_result.effect, op_result.refusal),
        (OpKind::Delete, Some(_)) => snapshot.lifecycle.forget = true,
        _ => {}
    }
}
