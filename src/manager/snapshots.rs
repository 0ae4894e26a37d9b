//! Snapshots and group snapshots: the requests, and the steps from asked for to ready to gone.

use std::sync::Arc;

use super::catalog::Catalog;
use super::controller_ops::{self, OpResult, WantedOp};
use super::journal::Journal;
use super::reasons::{self, Dropped, Note, Purpose, Refusal, Title};
use super::senders::Senders;
use super::silent_nodes::SilentNodes;
use super::{capabilities, csi_names, lifecycle};
use crate::limits;
use crate::model::{
    Accepted, DEFAULT_NAMESPACE, Goal, Key, Lifecycle, Map, Op, OpKind, Phase, Record, RecordId, Reply, SecretRefs,
    Snapshot, SnapshotMember, SnapshotName, Unknown, Volume, VolumeName,
};

/// What a user asks for. With no `secrets`, the snapshot takes its volumes'.
pub struct NewSnapshot {
    pub name: SnapshotName,
    pub volumes: Vec<VolumeName>,
    pub is_group: bool,
    pub params: Map,
    pub secrets: SecretRefs,
}

pub fn create(journal: &mut Journal, prefix: Option<&str>, asked: NewSnapshot) -> Result<Accepted, Refusal> {
    let snapshot = match journal.catalog().snapshot_named(asked.name.as_str()) {
        None => {
            let id = journal.new_id();
            new_snapshot(journal.catalog(), prefix, id, asked)?
        }
        Some(earlier) if earlier.lifecycle.phase == Phase::Deleting || !is_same(journal.catalog(), earlier, &asked) => {
            return Err(Refusal::SnapshotNameTaken(asked.name, Arc::clone(earlier)));
        }
        Some(earlier) => {
            let mut again = Snapshot::clone(earlier);
            if again.lifecycle.phase != Phase::Ready {
                again.lifecycle.try_again();
                again.secrets = if asked.secrets.is_empty() { again.secrets } else { asked.secrets };
            }
            again
        }
    };
    let id = snapshot.id;
    put_snapshot(journal, snapshot);
    Ok(reasons::awaiting(Goal::Ready(id)))
}

/// Whether a request repeats the one that made `earlier`.
fn is_same(catalog: &Catalog, earlier: &Snapshot, asked: &NewSnapshot) -> bool {
    let is_asked_for = |member: &SnapshotMember| {
        let namesake = catalog.volume_named(&member.volume_name);
        asked.volumes.contains(&member.volume_name) && namesake.is_none_or(|volume| volume.id == member.volume)
    };
    let same_volumes = earlier.members.len() == asked.volumes.len() && earlier.members.iter().all(is_asked_for);
    same_volumes
        && earlier.name == asked.name
        && earlier.is_group == asked.is_group
        && earlier.metadata_keys().is_sent_for(&asked.params, &earlier.params)
}

fn new_snapshot(
    catalog: &Catalog,
    prefix: Option<&str>,
    id: RecordId,
    asked: NewSnapshot,
) -> Result<Snapshot, Refusal> {
    let NewSnapshot { name, volumes, is_group, params, secrets } = asked;
    if catalog.snapshot_count() >= limits::SNAPSHOTS {
        return Err(Refusal::TooManySnapshots);
    }
    let volumes = sources(catalog, &volumes, if is_group { limits::SNAPSHOT_MEMBERS } else { 1 })?;
    let first = volumes.first().ok_or(Refusal::NoMembers)?;
    if secrets.is_empty() && volumes.iter().any(|volume| volume.spec.secrets != first.spec.secrets) {
        return Err(Refusal::SecretsDiffer);
    }
    let member = |volume: &&Arc<Volume>| SnapshotMember {
        volume: volume.id,
        volume_name: volume.name.clone(),
        source: None,
        volume_size: 0,
        cut: None,
        unknown: Unknown::new(),
    };
    let mut snapshot = Snapshot {
        id,
        plugin: first.spec.plugin.clone(),
        lifecycle: Lifecycle::new(csi_names::for_snapshot(prefix, &name, id), first.lifecycle.home.clone()),
        name,
        is_group,
        members: volumes.iter().map(member).collect(),
        params,
        secrets: if secrets.is_empty() { first.spec.secrets.clone() } else { secrets },
        unknown: Unknown::new(),
    };
    let keys = snapshot.metadata_keys();
    if keys.are_referred_to(&snapshot.params) || capabilities::wants_metadata(catalog, &snapshot.plugin) {
        let namespace = first.spec.namespace.as_deref().unwrap_or(DEFAULT_NAMESPACE);
        keys.add(&mut snapshot.params, snapshot.name.as_str(), namespace, &snapshot.lifecycle.csi_name);
    }
    let mut names = snapshot.members.iter().map(|member| snapshot.member_name(member));
    if let Some(taken) = names.find(|name| catalog.snapshot_named(name).is_some()) {
        return Err(Refusal::MemberNameTaken(taken));
    }
    check_support(catalog, &snapshot)?;
    Ok(snapshot)
}

fn sources<'a>(catalog: &'a Catalog, names: &[VolumeName], most: usize) -> Result<Vec<&'a Arc<Volume>>, Refusal> {
    if names.len() > most {
        return Err(Refusal::TooManyMembers(most));
    }
    let mut volumes: Vec<&Arc<Volume>> = Vec::new();
    for name in names {
        let volume = catalog.volume_named(name).ok_or_else(|| Refusal::NoSuchVolume(name.clone()))?;
        if matches!(volume.lifecycle.phase, Phase::Failed | Phase::Deleting) {
            return Err(Refusal::MemberUnusable(name.clone(), volume.lifecycle.phase));
        }
        if volumes.iter().any(|other| other.id == volume.id) {
            return Err(Refusal::MemberTwice(name.clone()));
        }
        match volumes.first() {
            Some(first) if first.spec.plugin != volume.spec.plugin => {
                return Err(Refusal::PluginsDiffer(first.name.clone(), name.clone()));
            }
            Some(first) if first.lifecycle.home != volume.lifecycle.home => {
                return Err(Refusal::HomesDiffer(first.name.clone(), name.clone()));
            }
            _ => volumes.push(volume),
        }
    }
    Ok(volumes)
}

/// `name` is text because it may be `GROUP.VOLUME`.
pub fn delete(journal: &mut Journal, name: String, forget: bool) -> Result<Accepted, Refusal> {
    let Some(mut snapshot) = journal.catalog().snapshot_named(&name).map(|snapshot| Snapshot::clone(snapshot)) else {
        return Ok(reasons::nothing_to_do(Note::NoSuchSnapshot(name)));
    };
    if snapshot.name.as_str() != name {
        return Err(Refusal::IsGroupMember(name, snapshot.name));
    }
    lifecycle::check_no_dependents(journal.catalog(), snapshot.id)?;
    if !forget && snapshot.external_id().is_some() {
        check_support(journal.catalog(), &snapshot)?;
    }
    snapshot.lifecycle.try_again();
    snapshot.lifecycle.phase = Phase::Deleting;
    snapshot.lifecycle.forget |= forget;
    let id = snapshot.id;
    put_snapshot(journal, snapshot);
    Ok(reasons::awaiting(Goal::Gone(id)))
}

pub fn reconcile(journal: &mut Journal, silent: &mut SilentNodes, senders: &mut Senders, id: RecordId) {
    let Some(old) = journal.catalog().snapshot(id).filter(|it| !it.lifecycle.is_idle()).map(Arc::clone) else { return };
    let mut snapshot = (*old).clone();
    for result in controller_ops::collect_results(journal.catalog(), silent, id, &mut snapshot.lifecycle) {
        handle_result(&mut snapshot, result);
    }
    let is_cut = snapshot.external_id().is_some();
    let may_exist = is_cut || lifecycle::create_is_open(&snapshot.lifecycle);
    let op_kind = match snapshot.lifecycle.phase {
        Phase::Creating => match settle_sources(journal.catalog(), &mut snapshot) {
            Ok(ready) => ready.then_some(OpKind::Create),
            Err(refusal) if may_exist => {
                lifecycle::fail(&mut snapshot.lifecycle, lifecycle::refused_locally(Op::CreateSnapshot, &refusal));
                None
            }
            Err(refusal) => {
                journal.notify(id, &Dropped::NotCreated(Title::Snapshot(snapshot.name), refusal));
                return journal.delete(Key::Snapshot(id));
            }
        },
        Phase::Deleting if snapshot.lifecycle.forget || !may_exist => {
            return journal.delete(Key::Snapshot(id));
        }
        Phase::Deleting if is_cut => Some(OpKind::Delete),
        Phase::Deleting => snapshot.lifecycle.maybe_created.then_some(OpKind::Create),
        Phase::Ready | Phase::Failed => None,
    };
    let wanted: Vec<WantedOp> = op_kind.into_iter().map(|op_kind| (op_kind, Some(snapshot.feature()))).collect();
    controller_ops::reconcile(journal, senders, id, &snapshot.plugin, &mut snapshot.lifecycle, &wanted);
    if snapshot != *old {
        put_snapshot(journal, snapshot);
    }
}

/// Learns the plugin's ids for the volumes. False while one of them is still being created.
fn settle_sources(catalog: &Catalog, snapshot: &mut Snapshot) -> Result<bool, Refusal> {
    check_support(catalog, snapshot)?;
    for member in &mut snapshot.members {
        match catalog.volume(member.volume).map(|volume| (volume, volume.lifecycle.phase)) {
            Some((_, Phase::Creating)) => return Ok(false),
            Some((volume, Phase::Ready)) if member.source.is_none() => {
                member.source = volume.external_id().cloned();
                member.volume_size = volume.size();
            }
            Some((_, Phase::Ready)) => {}
            _ => return Err(Refusal::MemberGone(member.volume_name.clone())),
        }
    }
    Ok(true)
}

fn put_snapshot(journal: &mut Journal, snapshot: Snapshot) {
    journal.put(Record::Snapshot(Arc::new(snapshot)));
}

fn check_support(catalog: &Catalog, snapshot: &Snapshot) -> Result<(), Refusal> {
    let Some(profile) = capabilities::profile_for(catalog, &snapshot.plugin, &snapshot.lifecycle) else {
        return Ok(());
    };
    let purpose = if snapshot.is_group { Purpose::GroupSnapshots } else { Purpose::Snapshots };
    profile.require(&snapshot.plugin, snapshot.feature(), purpose)
}

fn handle_result(snapshot: &mut Snapshot, result: OpResult) {
    match (result.kind, result.reply) {
        (OpKind::Create, _) if snapshot.lifecycle.phase == Phase::Ready => {}
        (OpKind::Create, Some(Reply::Snapshots(infos))) => {
            if infos.iter().all(|info| info.ready) {
                lifecycle::handle_created(&mut snapshot.lifecycle);
            }
            snapshot.members.iter_mut().zip(infos).for_each(|(member, info)| member.cut = Some(info));
            snapshot.lifecycle.maybe_created = false;
        }
        (OpKind::Create, _) => lifecycle::handle_failed_create(&mut snapshot.lifecycle, result.effect, result.refusal),
        (OpKind::Delete, Some(_)) => snapshot.lifecycle.forget = true,
        _ => {}
    }
}
