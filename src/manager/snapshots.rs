//! Snapshots and group snapshots: the requests, and the steps from asked for to ready to gone.

use std::sync::Arc;

use super::catalog::Catalog;
use super::controller_ops::{self, OpResult, WantedOp};
use super::journal::Journal;
use super::reasons::{self, Dropped, Note, Purpose, Refusal, Title};
use super::senders::Senders;
use super::silent_nodes::SilentNodes;
use super::{capabilities, csi_names, lifecycle, quiescing};
use crate::limits;
use crate::model::{
    Accepted, DEFAULT_NAMESPACE, Feature, Features, Goal, KEEP_RESERVE_PARAM, Key, Lifecycle, NewSnapshot, Op, OpKind,
    Phase, RecordId, Reply, Snapshot, SnapshotMember, SnapshotName, Unknown, Volume, VolumeName, WallTime,
};

pub fn create(
    journal: &mut Journal,
    prefix: Option<&str>,
    asked: NewSnapshot,
    now: WallTime,
) -> Result<Accepted, Refusal> {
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
    let mut accepted = reasons::awaiting(Goal::Ready(snapshot.id));
    if let Some(cut) = snapshot.members.first().and_then(|member| member.cut.as_ref()) {
        accepted.notes.push(Note::SnapshotExists { name: snapshot.name.clone(), taken: cut.created, now }.to_string());
    }
    journal.put_snapshot(snapshot);
    Ok(accepted)
}

/// Whether a request repeats the one that made `earlier`.
fn is_same(catalog: &Catalog, earlier: &Snapshot, asked: &NewSnapshot) -> bool {
    let is_of_namesake = |member: &SnapshotMember| {
        catalog.volume_named(&present_name(catalog, member)).is_some_and(|volume| volume.id != member.volume)
    };
    is_of_same_volumes(catalog, earlier, asked)
        && !earlier.members.iter().any(is_of_namesake)
        && earlier.name == asked.name
        && earlier.metadata_keys().is_sent_for(&asked.params, &earlier.params)
}

/// By their names, so a volume that was made anew counts as the same.
pub fn is_of_same_volumes(catalog: &Catalog, earlier: &Snapshot, asked: &NewSnapshot) -> bool {
    earlier.is_group == asked.is_group
        && earlier.members.len() == asked.volumes.len()
        && earlier.members.iter().all(|member| asked.volumes.contains(&present_name(catalog, member)))
}

fn present_name(catalog: &Catalog, member: &SnapshotMember) -> VolumeName {
    catalog.volume(member.volume).map_or(&member.volume_name, |volume| &volume.name).clone()
}

/// What would be taken, if nothing but the number of snapshots stood in the way.
pub fn check(catalog: &Catalog, asked: NewSnapshot) -> Result<Snapshot, Refusal> {
    record(catalog, None, RecordId::MIN, asked)
}

pub fn new_snapshot(
    catalog: &Catalog,
    prefix: Option<&str>,
    id: RecordId,
    asked: NewSnapshot,
) -> Result<Snapshot, Refusal> {
    if catalog.snapshot_count() >= limits::SNAPSHOTS {
        return Err(Refusal::TooManySnapshots);
    }
    record(catalog, prefix, id, asked)
}

fn record(catalog: &Catalog, prefix: Option<&str>, id: RecordId, asked: NewSnapshot) -> Result<Snapshot, Refusal> {
    let NewSnapshot { name, volumes, is_group, params, secrets } = asked;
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
        protected: false,
        run: None,
        replaces: None,
        temporary: false,
        pause: None,
        is_suspect: false,
        retakes: 0,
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
        if let Some(temporary) = volume.temporary {
            return Err(Refusal::Temporary(name.clone(), temporary));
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
    if snapshot.protected {
        return Err(Refusal::Protected(Title::Snapshot(snapshot.name)));
    }
    lifecycle::check_no_dependents(journal.catalog(), snapshot.id)?;
    if !forget && snapshot.external_id().is_some() {
        check_support(journal.catalog(), &snapshot)?;
    }
    snapshot.lifecycle.try_again();
    snapshot.lifecycle.phase = Phase::Deleting;
    snapshot.lifecycle.forget |= forget;
    let id = snapshot.id;
    journal.put_snapshot(snapshot);
    Ok(reasons::awaiting(Goal::Gone(id)))
}

pub fn protect(journal: &mut Journal, name: String, protected: bool) -> Result<Accepted, Refusal> {
    let snapshot = journal.catalog().snapshot_named(&name).ok_or_else(|| Refusal::NoSuchSnapshot(name.clone()))?;
    if snapshot.name.as_str() != name {
        return Err(Refusal::ProtectsGroup(name, snapshot.name.clone()));
    }
    if protected && snapshot.lifecycle.phase == Phase::Deleting {
        return Err(Refusal::TooLateToProtect(Title::Snapshot(snapshot.name.clone())));
    }
    journal.put_snapshot(Snapshot { protected, ..Snapshot::clone(snapshot) });
    Ok(Accepted::default())
}

/// Removes a failed snapshot, and tells whoever waits for it, by the name that they know, why it has failed.
pub fn discard_failed(journal: &mut Journal, mut snapshot: Snapshot, name: SnapshotName) {
    // It has never been ready, so there is nothing to protect.
    snapshot.protected = false;
    if let Some(retry_status) = &snapshot.lifecycle.failure {
        let refusal = Refusal::CallFailed(retry_status.failure.clone());
        journal.notify(snapshot.id, &Dropped::NotCreated(Title::Snapshot(name), refusal));
    }
    snapshot.lifecycle.try_again();
    lifecycle::begin_deletion(&mut snapshot.lifecycle);
    journal.put_snapshot(snapshot);
}

pub fn reconcile(journal: &mut Journal, silent: &mut SilentNodes, senders: &mut Senders, id: RecordId) {
    let Some(old) = journal.catalog().snapshot(id).filter(|it| !it.is_idle()).map(Arc::clone) else { return };
    let mut snapshot = (*old).clone();
    quiescing::watch(journal.catalog(), &mut snapshot);
    for result in controller_ops::collect_results(journal.catalog(), silent, id, &mut snapshot.lifecycle) {
        handle_result(&mut snapshot, result);
    }
    let is_cut = snapshot.external_id().is_some();
    let may_exist = is_cut || lifecycle::create_is_open(&snapshot.lifecycle);
    let op_kind = match snapshot.lifecycle.phase {
        Phase::Creating => match settle_sources(journal.catalog(), &mut snapshot) {
            Ok(true) => quiescing::next_call(journal, &mut snapshot),
            Ok(false) => {
                snapshot.pause = None;
                None
            }
            Err(refusal) if may_exist || snapshot.run.is_some() || snapshot.temporary => {
                lifecycle::fail(&mut snapshot.lifecycle, lifecycle::refused_locally(Op::CreateSnapshot, &refusal));
                None
            }
            Err(refusal) => {
                journal.notify(id, &Dropped::NotCreated(Title::Snapshot(snapshot.name), refusal));
                return journal.delete(Key::Snapshot(id));
            }
        },
        Phase::Deleting if !snapshot.lifecycle.forget && lifecycle::readers(journal.catalog(), id).next().is_some() => {
            None
        }
        Phase::Deleting if snapshot.lifecycle.forget || !may_exist => {
            return journal.delete(Key::Snapshot(id));
        }
        Phase::Deleting if is_cut => Some(OpKind::Delete),
        Phase::Deleting => snapshot.lifecycle.maybe_created.then_some(OpKind::Create),
        Phase::Ready | Phase::Failed => None,
    };
    quiescing::end_if_over(&mut snapshot, op_kind.as_ref());
    let wanted: Vec<WantedOp> = op_kind.into_iter().map(|op_kind| (op_kind, Some(snapshot.feature()))).collect();
    controller_ops::reconcile(
        journal,
        senders,
        id,
        &snapshot.plugin,
        &mut snapshot.lifecycle,
        &wanted,
        Features::default(),
    );
    if snapshot != *old {
        journal.put_snapshot(snapshot);
    }
}

/// Learns the plugin's ids for the volumes. False while one of them is still being created, or is being restored.
fn settle_sources(catalog: &Catalog, snapshot: &mut Snapshot) -> Result<bool, Refusal> {
    check_support(catalog, snapshot)?;
    let profile = capabilities::profile_for(catalog, &snapshot.plugin, &snapshot.lifecycle);
    let shares_blocks = profile.is_some_and(|profile| profile.plugin.has(Feature::ReflinkSnapshots));
    let is_first_try = !lifecycle::create_is_open(&snapshot.lifecycle) && snapshot.external_id().is_none();
    if snapshot.run.is_some() && shares_blocks && is_first_try {
        snapshot.params.entry(KEEP_RESERVE_PARAM.into()).or_insert_with(|| "true".into());
    }
    for member in &mut snapshot.members {
        match catalog.volume(member.volume).map(|volume| (volume, volume.lifecycle.phase)) {
            Some((_, Phase::Creating)) => return Ok(false),
            Some((volume, _)) if volume.is_switching() && is_first_try => return Ok(false),
            Some((volume, Phase::Ready)) if member.source.is_none() || is_first_try => {
                member.source = volume.external_id().cloned();
                member.volume_size = volume.size();
            }
            Some((_, Phase::Ready)) => {}
            _ => return Err(Refusal::MemberGone(member.volume_name.clone())),
        }
    }
    Ok(true)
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
            snapshot.members.iter_mut().zip(infos).for_each(|(member, info)| member.cut = Some(info));
            snapshot.lifecycle.maybe_created = false;
            quiescing::finish_if_ready(snapshot);
        }
        (OpKind::Create, _) => lifecycle::handle_failed_create(&mut snapshot.lifecycle, result.effect, result.refusal),
        (OpKind::Delete, Some(_)) if snapshot.lifecycle.phase != Phase::Deleting => {
            quiescing::handle_discarded(snapshot)
        }
        (OpKind::Delete, Some(_)) => snapshot.lifecycle.forget = true,
        // A cut that cannot be discarded cannot be taken again, and must not hold up its schedule.
        (OpKind::Delete, None) => {
            result.refusal.into_iter().for_each(|why| lifecycle::fail(&mut snapshot.lifecycle, why))
        }
        _ => {}
    }
}
