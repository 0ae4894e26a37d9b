//! Turns CSI replies into our own types, trusting nothing in them.

use std::collections::HashMap;

use protobuf::MessageField;

use super::fault::{CallError, Tried};
use super::scrub::Scrubber;
use crate::limits;
use crate::model::{
    Condition, ContentSource, ExternalId, Feature, Features, Finding, Invalid, ListedVolume, Map, NodeService,
    Provision, Reply, SizeRange, SnapshotInfo, Unknown, Usage,
};
use crate::proto::csi as pb;
use crate::proto::csi::volume_usage::Unit;

fn require(holds: bool, otherwise: &str) -> Tried<()> {
    if holds { Ok(()) } else { Err(CallError::bad_reply(otherwise)) }
}

fn required<T>(field: MessageField<T>, name: &str) -> Tried<T> {
    field.into_option().ok_or_else(|| CallError::bad_reply(format_args!("it has no {name}")))
}

fn id<T: std::str::FromStr<Err = Invalid>>(text: &str, name: &str) -> Tried<T> {
    text.parse().map_err(|invalid| CallError::bad_reply(format_args!("{name}: {invalid}")))
}

fn amount(number: i64, name: &str) -> Tried<u64> {
    u64::try_from(number).map_err(|_| CallError::bad_reply(format_args!("{name} is negative")))
}

fn within(bytes: usize, limit: usize, name: &str) -> Tried<()> {
    if bytes > limit {
        return Err(CallError::bad_reply(format_args!("{name} has {bytes} bytes, and the limit is {limit}")));
    }
    Ok(())
}

/// Each entry counts for a byte more, so that their number is bounded too.
fn weight(map: &HashMap<String, String>) -> usize {
    map.iter().map(|(key, value)| key.len() + value.len() + 1).sum()
}

pub fn context(map: HashMap<String, String>, name: &str) -> Tried<Map> {
    within(weight(&map), limits::CONTEXT_BYTES, name)?;
    Ok(map.into_iter().collect())
}

pub fn node(info: pb::NodeGetInfoResponse, features: Features, attaches: bool) -> Tried<NodeService> {
    Ok(NodeService {
        features,
        id: if attaches || !info.node_id.is_empty() { Some(id(&info.node_id, "node_id")?) } else { None },
        // The kubelet takes a negative number for no limit.
        max_volumes: u64::try_from(info.max_volumes_per_node).unwrap_or(0),
        topology: context(info.accessible_topology.unwrap_or_default().segments, "accessible_topology")?,
    })
}

pub fn provision(volume: MessageField<pb::Volume>) -> Tried<Provision> {
    let volume = required(volume, "volume")?;
    let places = volume.accessible_topology;
    within(places.iter().map(|place| weight(&place.segments) + 1).sum(), limits::CONTEXT_BYTES, "accessible_topology")?;
    Ok(Provision {
        unchecked: false,
        external_id: id(&volume.volume_id, "volume_id")?,
        size: amount(volume.capacity_bytes, "capacity_bytes")?,
        context: context(volume.volume_context, "volume_context")?.into(),
        topology: places.into_iter().map(|place| place.segments.into_iter().collect()).collect(),
        unknown: Unknown::new(),
    })
}

/// Only a no or a contradiction refuses. Kubernetes never makes this call, so plugins repeat as much of the request as
/// they like: what they leave out is no objection, but something else in its place is.
pub fn confirmation(reply: &pb::ValidateVolumeCapabilitiesResponse, asked: &[pb::VolumeCapability]) -> Tried<()> {
    let echoes = &reply.confirmed.volume_capabilities;
    let offers_other = echoes.iter().any(|echo| !asked.iter().any(|asked| agrees(asked, echo)));
    let lacking = asked.iter().find(|asked| !echoes.iter().any(|echo| agrees(asked, echo)));
    let Some(lacking) = lacking.filter(|_| reply.confirmed.is_none() || offers_other) else { return Ok(()) };
    let access = if lacking.has_block() { "block" } else { "mount" };
    let reason = match reply.message.as_str() {
        "" if offers_other => "it confirmed another mode, filesystem type or set of mount flags",
        "" => "it gave no reason",
        message => message,
    };
    Err(CallError::declined(format!("the plugin did not confirm {:?}:{access}: {reason}", lacking.access_mode.mode)))
}

fn agrees(asked: &pb::VolumeCapability, echo: &pb::VolumeCapability) -> bool {
    let (wanted, got) = (asked.mount(), echo.mount());
    let within = |some: &[String], all: &[String]| some.iter().all(|flag| all.contains(flag));
    (echo.access_mode.mode.value() == 0 || echo.access_mode.mode == asked.access_mode.mode)
        && (echo.access_type.is_none() || echo.has_block() == asked.has_block())
        && (wanted.fs_type.is_empty() || got.fs_type.is_empty() || wanted.fs_type.eq_ignore_ascii_case(&got.fs_type))
        && (within(&wanted.mount_flags, &got.mount_flags) || within(&got.mount_flags, &wanted.mount_flags))
}

/// A size of zero is one that the plugin does not know; its OK still promises what was asked.
pub fn grown(capacity_bytes: i64, asked: SizeRange) -> Tried<u64> {
    match amount(capacity_bytes, "capacity_bytes")? {
        0 => Ok(asked.min),
        size => Ok(size),
    }
}

pub fn cut(snapshot: MessageField<pb::Snapshot>) -> Tried<SnapshotInfo> {
    let snapshot = required(snapshot, "snapshot")?;
    let group = Some(&snapshot.group_snapshot_id).filter(|group| !group.is_empty());
    Ok(SnapshotInfo {
        external_id: id(&snapshot.snapshot_id, "snapshot_id")?,
        source: id(&snapshot.source_volume_id, "source_volume_id")?,
        size: amount(snapshot.size_bytes, "size_bytes")?,
        created: snapshot.creation_time.as_ref().map(|time| time.seconds),
        ready: snapshot.ready_to_use,
        group: group.map(|group| id(group, "group_snapshot_id")).transpose()?,
        unknown: Unknown::new(),
    })
}

/// Kubernetes does not read the source in this reply, so a plugin can get by without it. Another one is still wrong.
pub fn snapshot_of(mut snapshot: MessageField<pb::Snapshot>, source: &ExternalId) -> Tried<Reply> {
    if let Some(snapshot) = snapshot.as_mut().filter(|snapshot| snapshot.source_volume_id.is_empty()) {
        snapshot.source_volume_id = source.to_string();
    }
    of_sources(&[cut(snapshot)?], std::slice::from_ref(source))
}

/// The members of a group, each naming it, and none ready before the group is.
pub fn members(group: MessageField<pb::VolumeGroupSnapshot>) -> Tried<Vec<SnapshotInfo>> {
    let group = required(group, "group_snapshot")?;
    let group_id: ExternalId = id(&group.group_snapshot_id, "group_snapshot_id")?;
    require(!group.snapshots.is_empty(), "the group has no snapshots")?;
    let mut cuts = Vec::new();
    for snapshot in group.snapshots {
        let mut cut = cut(MessageField::some(snapshot))?;
        require(*cut.group.get_or_insert(group_id.clone()) == group_id, "a snapshot is of another group")?;
        cut.created = cut.created.or(group.creation_time.as_ref().map(|time| time.seconds));
        cut.ready &= group.ready_to_use;
        cuts.push(cut);
    }
    Ok(cuts)
}

/// One snapshot of each source, in their order.
pub fn of_sources(cuts: &[SnapshotInfo], sources: &[ExternalId]) -> Tried<Reply> {
    require(cuts.len() == sources.len(), "it does not have one snapshot for each volume")?;
    let mut ordered: Vec<SnapshotInfo> = Vec::new();
    for source in sources {
        let cut = cuts.iter().find(|cut| cut.source == *source);
        let cut = cut.ok_or_else(|| CallError::bad_reply("it has a snapshot of another volume than was asked"))?;
        require(ordered.iter().all(|other| other.external_id != cut.external_id), "two snapshots have one id")?;
        ordered.push(cut.clone());
    }
    Ok(Reply::Snapshots(ordered))
}

pub fn same(asked: &ExternalId, given: Option<&ExternalId>) -> Tried<()> {
    require(given == Some(asked), "it is about another id than was asked")
}

pub fn token(next_token: String) -> Tried<String> {
    within(next_token.len(), limits::EXTERNAL_ID_BYTES, "next_token").map(|()| next_token)
}

pub fn condition(condition: Option<&pb::VolumeCondition>, scrubber: &Scrubber) -> Option<Condition> {
    condition.map(|condition| Condition { abnormal: condition.abnormal, message: scrubber.line(&condition.message) })
}

pub fn listed(
    volume: MessageField<pb::Volume>,
    nodes: &[String],
    condition: Option<Condition>,
    controller: Features,
) -> Tried<ListedVolume> {
    let origin = &volume.content_source;
    let snapshot = origin.snapshot().snapshot_id.parse().map(ContentSource::Snapshot);
    let source = snapshot.or_else(|_| origin.volume().volume_id.parse().map(ContentSource::Volume)).ok();
    let nodes = controller.has(Feature::ListPublishedNodes).then(|| nodes.to_vec());
    Ok(ListedVolume { provision: provision(volume)?, source, nodes, condition })
}

pub fn usage(reply: &pb::NodeGetVolumeStatsResponse, scrubber: &Scrubber) -> Tried<Finding> {
    let measure = |unit: Unit| -> Tried<Option<Usage>> {
        let Some(usage) = reply.usage.iter().find(|usage| usage.unit == unit.into()) else { return Ok(None) };
        let (total, used) = (amount(usage.total, "total")?, amount(usage.used, "used")?);
        Ok(Some(Usage { total, used, available: amount(usage.available, "available")? }))
    };
    let condition = condition(reply.volume_condition.as_ref(), scrubber);
    Ok(Finding::Usage { bytes: measure(Unit::BYTES)?, inodes: measure(Unit::INODES)?, condition })
}

pub fn capacity(reply: &pb::GetCapacityResponse) -> Tried<Finding> {
    let (largest, smallest) = (reply.maximum_volume_size.as_ref(), reply.minimum_volume_size.as_ref());
    Ok(Finding::Capacity {
        available: amount(reply.available_capacity, "available_capacity")?,
        largest_volume: largest.map(|size| amount(size.value, "maximum_volume_size")).transpose()?,
        smallest_volume: smallest.map(|size| amount(size.value, "minimum_volume_size")).transpose()?,
    })
}

#[cfg(test)]
mod tests {
    use protobuf::EnumOrUnknown;

    use super::super::requests;
    use super::*;
    use crate::model::{AccessMode, AccessType, Capability, Cause, MountFlags, MountOptions};

    fn volume(change: fn(&mut pb::Volume)) -> Tried<Provision> {
        let mut volume = pb::Volume { volume_id: "x".repeat(300), ..Default::default() };
        change(&mut volume);
        provision(MessageField::some(volume))
    }

    fn group(members: &[(&str, &str)]) -> Tried<Reply> {
        let snapshot = |(id, source): &(&str, &str)| pb::Snapshot {
            snapshot_id: id.to_string(),
            source_volume_id: source.to_string(),
            ready_to_use: true,
            ..Default::default()
        };
        let snapshots = members.iter().map(snapshot).collect();
        let group = pb::VolumeGroupSnapshot { group_snapshot_id: "g".into(), snapshots, ..Default::default() };
        of_sources(&super::members(MessageField::some(group))?, &["a".parse().unwrap(), "b".parse().unwrap()])
    }

    #[test]
    fn a_long_id_passes_but_a_hollow_negative_or_huge_volume_does_not() {
        assert_eq!(volume(|_| {}).unwrap().external_id.as_str().len(), 300);
        for (refused, field) in [
            (provision(MessageField::none()), "no volume"),
            (volume(|volume| volume.volume_id.clear()), "volume_id"),
            (volume(|volume| volume.capacity_bytes = -1), "capacity_bytes"),
            (volume(|volume| volume.volume_context = [("k".into(), "v".repeat(1 << 20))].into()), "volume_context"),
            (volume(|volume| volume.accessible_topology = vec![Default::default(); 1 << 17]), "accessible_topology"),
        ] {
            let fault = refused.unwrap_err();
            assert!(fault.cause == Cause::BadReply && fault.text.contains(field), "{fault:?}");
        }
    }

    #[test]
    fn members_come_in_the_order_asked_and_wait_for_their_group() {
        let Ok(Reply::Snapshots(cuts)) = group(&[("2", "b"), ("1", "a")]) else { panic!("refused") };
        let seen: Vec<_> = cuts
            .iter()
            .map(|cut| (cut.external_id.as_str(), cut.group.as_ref().unwrap().as_str(), cut.ready))
            .collect();
        assert_eq!(seen, [("1", "g", false), ("2", "g", false)]);
        for wrong in [&[][..], &[("1", "a")], &[("1", "a"), ("2", "c")], &[("1", "a"), ("1", "b")]] {
            assert_eq!(group(wrong).unwrap_err().cause, Cause::BadReply, "{wrong:?}");
        }
    }

    #[test]
    fn what_kubernetes_overlooks_is_overlooked() {
        let of = |source: &str| {
            let snapshot =
                pb::Snapshot { snapshot_id: "1".into(), source_volume_id: source.into(), ..Default::default() };
            snapshot_of(MessageField::some(snapshot), &"a".parse().unwrap())
        };
        assert_eq!(of("").unwrap(), of("a").unwrap());
        assert_eq!(of("b").unwrap_err().cause, Cause::BadReply);

        let info = pb::NodeGetInfoResponse { max_volumes_per_node: -1, ..Default::default() };
        assert_eq!(node(info, Features::default(), false).unwrap().max_volumes, 0);
    }

    #[test]
    fn an_expansion_is_believed_about_the_size_if_it_gives_one() {
        let sizes = [0, 12, 9, -1].map(|bytes| grown(bytes, SizeRange { min: 10, max: 0 }).ok());
        assert_eq!(sizes, [Some(10), Some(12), Some(9), None]);
    }

    #[test]
    fn only_a_no_or_a_contradiction_refuses() {
        let all = [AccessType::Mount, AccessType::Block].map(|access| Capability(AccessMode::SingleNodeWriter, access));
        let flags = MountFlags(vec!["vers=3".into()]);
        let mount = MountOptions { fs_type: "xfs".into(), flags, ..Default::default() };
        let asked = requests::capabilities(&all, &mount, Features::default());
        let mut reply = pb::ValidateVolumeCapabilitiesResponse::new();
        assert_eq!(confirmation(&reply, &asked).unwrap_err().cause, Cause::Declined);

        let mut is_yes = |change: fn(&mut Vec<pb::VolumeCapability>)| {
            let echoes = &mut reply.confirmed.mut_or_insert_default().volume_capabilities;
            echoes.clone_from(&asked);
            change(echoes);
            confirmation(&reply, &asked).is_ok()
        };
        assert!(is_yes(|_| {}) && is_yes(Vec::clear) && is_yes(|echoes| echoes.truncate(1)));
        assert!(is_yes(|echoes| echoes[0].access_type = None));
        assert!(is_yes(|echoes| echoes[0].set_mount(Default::default())));
        assert!(is_yes(|echoes| echoes[0].mut_mount().mount_flags.push("hard".into())));
        assert!(!is_yes(|echoes| echoes[0].mut_mount().fs_type = "ext4".into()));
        assert!(!is_yes(|echoes| echoes[0].mut_mount().mount_flags = vec!["vers=4".into()]));
        assert!(!is_yes(|echoes| echoes[1].access_mode.mut_or_insert_default().mode = EnumOrUnknown::from_i32(2)));
    }
}
