//! The parts of CSI requests, made from our own types. A part with nothing to say is left out.

use std::collections::HashMap;

use protobuf::MessageField;

use crate::model::{
    AccessMode, AccessType, Capability, ContentSource, ExternalId, Feature, Features, Map, MountOptions, PluginInfo,
    SharedPath, SizeRange,
};
use crate::proto::csi as pb;
use crate::proto::csi::volume_capability::access_mode::Mode;

pub fn map(map: &Map) -> HashMap<String, String> {
    map.iter().map(|(key, value)| (key.clone(), value.clone())).collect()
}

pub fn ids(ids: &[ExternalId]) -> Vec<String> {
    ids.iter().map(ToString::to_string).collect()
}

/// The config is UTF-8, so every path made from it is too.
pub fn path(path: Option<&SharedPath>) -> String {
    path.map(|path| path.for_plugin().to_string_lossy().into()).unwrap_or_default()
}

pub fn range(size: SizeRange) -> MessageField<pb::CapacityRange> {
    let [required_bytes, limit_bytes] = [size.min, size.max].map(|bytes| i64::try_from(bytes).unwrap_or(i64::MAX));
    (size != SizeRange::default())
        .then(|| pb::CapacityRange { required_bytes, limit_bytes, ..Default::default() })
        .into()
}

fn topology(segments: &Map) -> Option<pb::Topology> {
    (!segments.is_empty()).then(|| pb::Topology { segments: map(segments), ..Default::default() })
}

/// Where to ask for capacity: by default where this node is, as Kubernetes does. To a plugin without accessibility
/// constraints all places are the same, and CSI forbids naming one.
pub fn place(asked: &Map, plugin: &PluginInfo) -> Option<pb::Topology> {
    let here = || topology(&plugin.node.as_ref()?.topology);
    topology(asked).or_else(here).filter(|_| plugin.plugin.has(Feature::Topology))
}

pub fn requirement(required: &[Map], preferred: &[Map]) -> MessageField<pb::TopologyRequirement> {
    let [requisite, preferred] = [required, preferred].map(|all| all.iter().filter_map(topology).collect::<Vec<_>>());
    let any = !requisite.is_empty() || !preferred.is_empty();
    any.then(|| pb::TopologyRequirement { requisite, preferred, ..Default::default() }).into()
}

pub fn source(source: Option<&ContentSource>) -> MessageField<pb::VolumeContentSource> {
    let mut sent = pb::VolumeContentSource::new();
    match source {
        Some(ContentSource::Snapshot(id)) => sent.mut_snapshot().snapshot_id = id.to_string(),
        Some(ContentSource::Volume(id)) => sent.mut_volume().volume_id = id.to_string(),
        None => return MessageField::none(),
    }
    MessageField::some(sent)
}

/// A capability in the terms that a service with these features understands.
pub fn capability(
    Capability(mode, access): Capability,
    mount: &MountOptions,
    service: Features,
) -> pb::VolumeCapability {
    let mut sent = pb::VolumeCapability::new();
    sent.access_mode.mut_or_insert_default().mode = match mode {
        mode if mode.is_newer() && !service.has(Feature::NewerModes) => Mode::SINGLE_NODE_WRITER,
        AccessMode::SingleNodeWriter => Mode::SINGLE_NODE_WRITER,
        AccessMode::SingleNodeReaderOnly => Mode::SINGLE_NODE_READER_ONLY,
        AccessMode::MultiNodeReaderOnly => Mode::MULTI_NODE_READER_ONLY,
        AccessMode::MultiNodeSingleWriter => Mode::MULTI_NODE_SINGLE_WRITER,
        AccessMode::MultiNodeMultiWriter => Mode::MULTI_NODE_MULTI_WRITER,
        AccessMode::SingleNodeSingleWriter => Mode::SINGLE_NODE_SINGLE_WRITER,
        AccessMode::SingleNodeMultiWriter => Mode::SINGLE_NODE_MULTI_WRITER,
    }
    .into();
    match access {
        AccessType::Block => sent.set_block(Default::default()),
        AccessType::Mount => sent.set_mount(pb::volume_capability::MountVolume {
            fs_type: mount.fs_type.clone(),
            mount_flags: mount.flags.0.clone(),
            volume_mount_group: if service.has(Feature::MountGroup) { mount.group.clone() } else { String::new() },
            ..Default::default()
        }),
    }
    sent
}

/// Two that differ only in a mode that the service lacks are sent once.
pub fn capabilities(all: &[Capability], mount: &MountOptions, service: Features) -> Vec<pb::VolumeCapability> {
    let mut sent = Vec::new();
    for next in all.iter().map(|each| capability(*each, mount, service)) {
        if !sent.contains(&next) {
            sent.push(next);
        }
    }
    sent
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::MountFlags;

    #[test]
    fn empty_parts_are_left_out() {
        assert!(range(SizeRange::default()).is_none() && source(None).is_none());
        assert!(requirement(&[Map::new()], &[]).is_none());
        assert_eq!(range(SizeRange { min: 0, max: 7 }).limit_bytes, 7);
        assert_eq!(requirement(&[], &[Map::from([("zone".into(), "a".into())])]).preferred.len(), 1);
    }

    #[test]
    fn a_service_gets_only_the_modes_and_fields_it_advertises() {
        let flags = MountFlags(vec!["noatime".into()]);
        let mount = MountOptions { fs_type: "xfs".into(), flags, group: "100".into(), ..Default::default() };
        let all: Vec<_> = AccessMode::ALL.iter().map(|mode| Capability(*mode, AccessType::Mount)).collect();
        let modern = capabilities(&all, &mount, Features::from_iter([Feature::NewerModes, Feature::MountGroup]));
        let modes: Vec<_> = modern.iter().map(|sent| format!("{:?}", sent.access_mode.mode)).collect();
        assert_eq!(modes, AccessMode::WORDS);
        assert_eq!(modern[0].mount().volume_mount_group, "100");

        let plain = capabilities(&all, &mount, Features::default());
        let sent = plain[0].mount();
        assert_eq!((plain.len(), &*sent.fs_type, sent.mount_flags.len(), &*sent.volume_mount_group), (5, "xfs", 1, ""));
        assert!(
            capability(Capability(AccessMode::SingleNodeWriter, AccessType::Block), &mount, Features::default())
                .has_block()
        );
    }
}
