//! Shows records and answers as reply messages. Whatever came from a plugin is scrubbed on the way.

use std::path::Path;

use super::events::Entry;
use super::requests;
use crate::config::volume_keys::topologies;
use crate::config::volume_spec::{self, secret_names};
use crate::csi::{REDACTED, Scrubber};
use crate::host::Secrets;
use crate::model::{
    Answer, ClaimStatus, ContentSource, Features, Finding, ListedVolume, Map, NodeStatus, Origin, Phase, PluginConfig,
    PluginStatus, RetryStatus, Snapshot, SnapshotInfo, SnapshotMember, View, Volume, VolumeHealth, VolumeSpec,
    format_timestamp,
};
use crate::proto::berth as pb;

fn text(value: Option<&impl ToString>) -> Option<String> {
    value.map(ToString::to_string)
}

fn id(value: Option<&impl ToString>, scrubber: &Scrubber) -> Option<String> {
    value.map(|value| scrubber.text(&value.to_string()))
}

/// Our own words, which may quote a plugin's.
pub fn sentence(text: &str) -> String {
    Scrubber::current().sentence(text)
}

fn unless_empty(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| text.to_owned())
}

fn path(path: Option<&Path>) -> Option<String> {
    path.map(|path| path.to_string_lossy().into_owned())
}

fn count(number: usize) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}

fn scrubbed_topologies(list: &[Map], scrubber: &Scrubber) -> Vec<pb::Topology> {
    topologies(list.iter().map(|segments| scrubber.map(segments)))
}

/// A node that lacks one of the volume's secrets cannot find it in the context, and so shows only the keys.
fn context(context: &Map, spec: &VolumeSpec, scrubber: &Scrubber) -> Map {
    let mut shown = scrubber.map(context);
    if !spec.secret_names().all(Secrets::remembers) {
        shown.values_mut().for_each(|value| *value = REDACTED.into());
    }
    shown
}

fn error(retry_status: Option<RetryStatus>) -> protobuf::MessageField<pb::Error> {
    let show = |RetryStatus { failure, attempts, given_up, .. }| pb::Error {
        call: failure.op.to_string(),
        code: failure.code.to_string(),
        message: sentence(&failure.message),
        attempts,
        given_up,
        ..Default::default()
    };
    retry_status.map(show).into()
}

fn claims(claims: Vec<ClaimStatus>) -> Vec<pb::Claim> {
    let show = |claim: ClaimStatus| pb::Claim {
        volume: claim.volume.to_string(),
        consumer: claim.consumer.to_string(),
        node: claim.node.to_string(),
        read_only: claim.read_only,
        state: claim.state.to_string(),
        path: path(claim.path.as_deref()),
        on_failure: claim.on_failure.to_string(),
        ..Default::default()
    };
    claims.into_iter().map(show).collect()
}

/// `None` unless the answer says that a change was accepted.
pub fn operation(answer: Answer, view: &dyn View) -> Option<pb::Operation> {
    let (accepted, progress) = match answer {
        Answer::Done(accepted) => (accepted, pb::Operation { done: true, ..Default::default() }),
        Answer::Pending { accepted, step, retry_status } => {
            let (token, step) = (requests::token(&accepted.goals), unless_empty(&sentence(&step)));
            (accepted, pb::Operation { token, step, error: error(retry_status), ..Default::default() })
        }
        _ => return None,
    };
    let remarks = if progress.done { view.remarks_on(&accepted.goals) } else { Vec::new() };
    let notes = accepted.notes.iter().chain(&remarks).map(|note| sentence(note)).collect();
    let created = view.created_for(&accepted.goals);
    Some(pb::Operation { created, claims: claims(view.claims_of_goals(&accepted.goals)), notes, ..progress })
}

pub fn volume(volume: &Volume, view: &dyn View) -> pb::Volume {
    let (activity, provision) = (view.volume_activity(volume), volume.provision.as_ref());
    let flags = volume.spec.mount.flags.0.iter().chain(&volume.spec_at_creation().mount.flags.0);
    let scrubber = &Scrubber::current().with_passwords(flags);
    let attachments = volume.attachments.iter().map(|attachment| pb::Attachment {
        node: attachment.node.to_string(),
        state: attachment.state.to_string(),
        ..Default::default()
    });
    let VolumeHealth { usage, condition } = view.volume_health(volume);
    let usage = usage.map(|usage| pb::Usage {
        total_bytes: usage.total,
        used_bytes: usage.used,
        available_bytes: usage.available,
        ..Default::default()
    });
    let condition = condition.map(|it| pb::Condition {
        abnormal: it.abnormal,
        message: sentence(&it.message),
        ..Default::default()
    });
    pb::Volume {
        usage: usage.into(),
        condition: condition.into(),
        name: volume.name.to_string(),
        id: volume.id.to_string(),
        plugin: volume.spec.plugin.to_string(),
        external_id: id(volume.external_id(), scrubber),
        state: volume.lifecycle.phase.to_string(),
        size_bytes: volume.size(),
        availability: volume.availability.to_string(),
        group: text(volume.spec.group.as_ref()),
        labels: volume.spec.labels.clone(),
        claims: claims(view.claims(volume)),
        attachments: attachments.collect(),
        step: activity.step.as_deref().map(sentence),
        error: error(activity.retry_status),
        access_mode: volume.capability().0.to_string(),
        node: text(volume.lifecycle.home.as_ref()),
        context: provision.map(|it| context(&it.context.to_map(), &volume.spec, scrubber)).unwrap_or_default(),
        topology: provision.map(|it| scrubbed_topologies(&it.topology, scrubber)).unwrap_or_default(),
        remount_owed: view.is_remount_owed(volume),
        unchecked: provision.is_some_and(|provision| provision.unchecked),
        protected: volume.spec.is_protected(),
        temporary: volume.temporary.is_some(),
        restoring: volume.restore.is_some(),
        mount_flag_count: count(volume.spec.mount.flags.0.len()),
        spec: Some(spec(&volume.spec, scrubber)).into(),
        ..Default::default()
    }
}

fn spec(spec: &VolumeSpec, scrubber: &Scrubber) -> pb::VolumeSpec {
    let mut shown = volume_spec::to_proto(spec.clone());
    match &spec.origin {
        Origin::Empty | Origin::Volume(_) => {}
        Origin::Snapshot(name) => shown.from_snapshot = Some(scrubber.sentence(name)),
        Origin::External(_) => {
            shown.from_snapshot = id(shown.from_snapshot.as_ref(), scrubber);
            shown.from_volume = id(shown.from_volume.as_ref(), scrubber);
        }
        Origin::Registered { external_id, context: given, topology } => {
            shown.external_id = id(Some(external_id), scrubber);
            shown.context = context(given, spec, scrubber);
            shown.topology = scrubbed_topologies(topology, scrubber);
        }
    }
    shown
}

/// One entry, or a group and then each of its members.
pub fn snapshots(snapshot: &Snapshot, view: &dyn View) -> Vec<pb::Snapshot> {
    let activity = view.snapshot_activity(snapshot);
    let scrubber = &Scrubber::current();
    let cuts = || snapshot.members.iter().filter_map(|member| member.cut.as_ref());
    let whole = pb::Snapshot {
        name: snapshot.name.to_string(),
        id: snapshot.id.to_string(),
        plugin: snapshot.plugin.to_string(),
        external_id: id(snapshot.external_id(), scrubber),
        state: snapshot.lifecycle.phase.to_string(),
        ready: snapshot.lifecycle.phase == Phase::Ready,
        size_bytes: cuts().fold(0, |sum, cut| cut.size.saturating_add(sum)),
        created: cuts().find_map(|cut| cut.created).map(format_timestamp),
        params: snapshot.params.clone(),
        protected: snapshot.protected,
        schedule: snapshot.run.as_ref().map(|run| run.schedule.to_string()),
        secrets: secret_names(&snapshot.secrets),
        step: activity.step.as_deref().map(sentence),
        error: error(activity.retry_status),
        ..Default::default()
    };
    let member = |member: &SnapshotMember| pb::Snapshot {
        name: snapshot.member_name(member),
        volume: Some(view.volume_name(member.volume).unwrap_or(&member.volume_name).to_string()),
        external_id: id(member.cut.as_ref().map(|cut| &cut.external_id), scrubber),
        size_bytes: member.cut.as_ref().map_or(0, |cut| cut.size),
        created: member.cut.as_ref().and_then(|cut| cut.created).map(format_timestamp),
        group: snapshot.is_group.then(|| whole.name.clone()),
        ..whole.clone()
    };
    let mut shown: Vec<_> = snapshot.members.iter().map(member).collect();
    if snapshot.is_group {
        let members = shown.iter().map(|member| member.name.clone()).collect();
        shown.insert(0, pb::Snapshot { members, ..whole });
    }
    shown
}

pub fn plugins(view: &dyn View) -> Vec<pb::Plugin> {
    view.plugins().into_iter().map(|(config, status)| plugin(config, status)).collect()
}

fn plugin(config: &PluginConfig, status: &PluginStatus) -> pb::Plugin {
    let words = |features: Option<Features>| features.unwrap_or_default().iter().map(|one| one.to_string()).collect();
    let scrubber = &Scrubber::current();
    let plugin_info = status.plugin_info.as_deref();
    let node = plugin_info.and_then(|plugin_info| plugin_info.node.as_ref());
    pb::Plugin {
        name: config.name.to_string(),
        state: status.state.to_string(),
        reason: unless_empty(&sentence(&status.reason)),
        controller_socket: path(config.controller_socket.as_deref()),
        node_socket: path(config.node_socket.as_deref()),
        node_local: config.node_local,
        local_dir: path(config.local_dir.as_deref()),
        timeout_ms: config.timeout.as_millis().try_into().unwrap_or(u64::MAX),
        max_calls: count(config.max_calls),
        driver: plugin_info.map(|plugin_info| scrubber.text(&plugin_info.name)),
        version: plugin_info.map(|plugin_info| scrubber.text(&plugin_info.version)),
        plugin_capabilities: words(plugin_info.map(|plugin_info| plugin_info.plugin)),
        controller_capabilities: words(plugin_info.and_then(|plugin_info| plugin_info.controller)),
        node_capabilities: words(node.map(|node| node.features)),
        node_id: id(node.and_then(|node| node.id.as_ref()), scrubber),
        max_volumes: node.map(|node| node.max_volumes).filter(|limit| *limit > 0),
        topology: node.map(|node| scrubber.map(&node.topology)).unwrap_or_default(),
        ..Default::default()
    }
}

pub fn nodes(view: &dyn View) -> Vec<pb::Node> {
    let show = |node: NodeStatus| pb::Node {
        name: node.name.to_string(),
        state: node.state.to_string(),
        leader: node.leader,
        armed: node.armed,
        maintained: node.maintained,
        standing: node.standing.to_string(),
        volumes: count(node.volumes),
        ..Default::default()
    };
    view.nodes().into_iter().map(show).collect()
}

pub fn stats(found: Finding) -> Option<pb::VolumeStats> {
    let Finding::Usage { bytes, inodes, condition } = found else { return None };
    Some(pb::VolumeStats {
        total_bytes: bytes.map(|usage| usage.total),
        used_bytes: bytes.map(|usage| usage.used),
        available_bytes: bytes.map(|usage| usage.available),
        total_inodes: inodes.map(|usage| usage.total),
        used_inodes: inodes.map(|usage| usage.used),
        available_inodes: inodes.map(|usage| usage.available),
        abnormal: condition.as_ref().is_some_and(|condition| condition.abnormal),
        condition: condition.and_then(|condition| unless_empty(&condition.message)),
        ..Default::default()
    })
}

/// The token of the next page is as the plugin gave it.
pub fn external_page(found: Finding, scrubber: &Scrubber) -> Option<pb::ExternalPage> {
    let (entries, next_page_token) = match found {
        Finding::Volumes { entries, next_token } => {
            (entries.into_iter().map(|listed| external_volume(listed, scrubber)).collect(), next_token)
        }
        Finding::Snapshots { entries, next_token } => {
            (entries.iter().map(|cut| external_snapshot(cut, scrubber)).collect(), next_token)
        }
        _ => return None,
    };
    Some(pb::ExternalPage { entries, next_page_token, ..Default::default() })
}

fn external_volume(listed: ListedVolume, scrubber: &Scrubber) -> pb::External {
    let ListedVolume { provision, source, nodes, condition } = listed;
    let (source_volume, source_snapshot) = match &source {
        Some(ContentSource::Volume(volume)) => (id(Some(volume), scrubber), None),
        Some(ContentSource::Snapshot(snapshot)) => (None, id(Some(snapshot), scrubber)),
        None => (None, None),
    };
    pb::External {
        external_id: scrubber.text(provision.external_id.as_str()),
        size_bytes: provision.size,
        source_volume,
        source_snapshot,
        context: scrubber.map(&provision.context.to_map()),
        topology: scrubbed_topologies(&provision.topology, scrubber),
        nodes: nodes.iter().flatten().map(|node| scrubber.text(node)).collect(),
        abnormal: condition.as_ref().map(|condition| condition.abnormal),
        condition: condition.map(|condition| scrubber.text(&condition.message)),
        ..Default::default()
    }
}

fn external_snapshot(cut: &SnapshotInfo, scrubber: &Scrubber) -> pb::External {
    pb::External {
        external_id: scrubber.text(cut.external_id.as_str()),
        size_bytes: cut.size,
        source_volume: id(Some(&cut.source), scrubber),
        ready: Some(cut.ready),
        created: cut.created.map(format_timestamp),
        group_id: id(cut.group.as_ref(), scrubber),
        ..Default::default()
    }
}

pub fn event(Entry { sequence, time, event, problem }: Entry, missed: u64) -> pb::Event {
    pb::Event {
        sequence,
        time: format_timestamp(time),
        level: event.level.as_str().to_ascii_lowercase(),
        kind: event.kind.into(),
        name: event.name,
        message: sentence(&event.message),
        missed,
        problem: problem.as_ref().map(|(change, _)| change.to_string()),
        advice: problem.map(|(_, advice)| sentence(&advice)),
        ..Default::default()
    }
}
