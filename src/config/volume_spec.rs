//! Between a volume's settings as the control API carries them and as they are stored. Flags and manifests fill in the
//! API's messages, so whatever a user asks of a volume is checked here.

// Patterns here name every field and an unused one is an error, so a field that is forgotten does not compile.
#![deny(unused_variables)]

use std::collections::BTreeMap;
use std::str::FromStr;

use super::volume_keys::topologies;
use crate::model::{
    AccessType, Availability, Capability, ContentSource, Invalid, Map, MountOptions, Origin, PluginName, SecretRefs,
    Unknown, Update, VolumeSpec, check_capabilities, check_csi_name, check_map, check_mount_flags, check_secret_refs,
    check_size_range, check_snapshot_name, check_topologies, check_whole, check_word, quoted, require,
};
use crate::proto::berth as pb;

pub fn check(given: pb::VolumeSpec) -> Result<VolumeSpec, Invalid> {
    let pb::VolumeSpec {
        plugin,
        external_id,
        context,
        topology,
        size_bytes,
        max_size_bytes,
        auto_grow_bytes,
        scope,
        sharing,
        block,
        fs_type,
        mount_flags,
        mount_group,
        capabilities,
        params,
        mutable_params,
        secrets,
        group,
        labels,
        topology_required,
        topology_preferred,
        from_snapshot,
        from_volume,
        node_secrets,
        external_name,
        protect,
        special_fields: _,
    } = given;
    let spec = VolumeSpec {
        csi_name: external_name
            .as_deref()
            .map(check_csi_name)
            .transpose()
            .map_err(|why| why.within("external name"))?,
        origin: origin(external_id, context, topology, from_snapshot, from_volume)?,
        size: check_size_range(size_bytes.unwrap_or(0), max_size_bytes.unwrap_or(0))?,
        auto_grow: auto_grow(auto_grow_bytes)?.unwrap_or(0),
        scope: parse("scope", scope)?.unwrap_or_default(),
        sharing: parse("sharing", sharing)?.unwrap_or_default(),
        access: if block { AccessType::Block } else { AccessType::Mount },
        mount: MountOptions {
            fs_type: check_word("filesystem type", &fs_type)?,
            flags: check_mount_flags(mount_flags)?,
            group: check_word("mount group", &mount_group)?,
            unknown: Unknown::new(),
        },
        capabilities: check_capabilities(&capabilities)?,
        params: map("params", params)?,
        mutable_params: map("mutable params", mutable_params)?,
        secrets: check_secret_refs(&secrets)?,
        node_secrets: check_secret_refs(&node_secrets).map_err(of_node)?,
        group: parse("group", group)?,
        labels: map("labels", labels)?,
        topology_required: segments("required topology", topology_required)?,
        topology_preferred: segments("preferred topology", topology_preferred)?,
        protect,
        ..VolumeSpec::on(parse("plugin", plugin)?.unwrap_or_else(PluginName::local))
    };
    check_whole(&spec).map(|()| spec)
}

/// All but the mount flags. Ids, contexts and topologies are not scrubbed yet.
pub fn to_proto(spec: VolumeSpec) -> pb::VolumeSpec {
    let preferred = spec.usable_preferred();
    let VolumeSpec {
        plugin,
        origin,
        size,
        auto_grow,
        scope,
        sharing,
        access,
        mount: MountOptions { fs_type, group: mount_group, flags: _, unknown: _ },
        capabilities,
        params,
        mutable_params,
        secrets,
        group,
        labels,
        topology_required,
        node_secrets,
        csi_name,
        topology_preferred: _,
        namespace: _,
        protect,
        mode: _,
        unknown: _,
    } = spec;
    let mut shown = pb::VolumeSpec {
        plugin: Some(plugin.to_string()),
        size_bytes: Some(size.min).filter(|bytes| *bytes > 0),
        max_size_bytes: Some(size.max).filter(|bytes| *bytes > 0),
        auto_grow_bytes: Some(auto_grow).filter(|bytes| *bytes > 0),
        scope: Some(scope.to_string()),
        sharing: Some(sharing.to_string()),
        block: access == AccessType::Block,
        fs_type: Some(fs_type).filter(|word| !word.is_empty()),
        mount_group: Some(mount_group).filter(|word| !word.is_empty()),
        capabilities: capabilities.iter().map(|Capability(mode, access)| format!("{mode}:{access}")).collect(),
        params,
        mutable_params,
        secrets: secret_names(&secrets),
        group: group.map(|group| group.to_string()),
        labels,
        topology_required: topologies(topology_required),
        topology_preferred: topologies(preferred),
        node_secrets: secret_names(&node_secrets),
        external_name: csi_name,
        protect,
        ..Default::default()
    };
    match origin {
        Origin::Empty => {}
        Origin::Snapshot(name) => shown.from_snapshot = Some(name),
        Origin::Volume(name) => shown.from_volume = Some(name.to_string()),
        Origin::External(ContentSource::Snapshot(id)) => shown.from_snapshot = Some(id.to_string()),
        Origin::External(ContentSource::Volume(id)) => shown.from_volume = Some(id.to_string()),
        Origin::Registered { external_id, context, topology } => {
            shown.external_id = Some(external_id.to_string());
            shown.context = context;
            shown.topology = topologies(topology);
        }
    }
    shown
}

pub fn check_update(given: pb::UpdateVolumeRequest) -> Result<Update, Invalid> {
    let pb::UpdateVolumeRequest {
        availability,
        force,
        labels,
        remove_labels,
        secrets,
        remove_secrets,
        auto_grow_bytes,
        group,
        node_secrets,
        remove_node_secrets,
        mount_flags,
        no_mount_flags,
        mount_group,
        context,
        remove_context,
        protect,
        no_protect,
        name: _,
        wait: _,
        special_fields: _,
    } = given;
    require(!no_mount_flags || mount_flags.is_empty(), "give mount flags or remove them all, not both")?;
    require(!(protect && no_protect), "give either protect or no-protect")?;
    let update = Update {
        protect: (protect || no_protect).then_some(protect),
        availability: parse("availability", availability)?,
        force,
        auto_grow: auto_grow(auto_grow_bytes)?,
        labels: edits("labels", map("labels", labels)?, remove_labels)?,
        secrets: edits("secrets", check_secret_refs(&secrets)?, remove_secrets)?,
        node_secrets: edits("node secrets", check_secret_refs(&node_secrets).map_err(of_node)?, remove_node_secrets)?,
        mount_flags: Some(check_mount_flags(mount_flags)?).filter(|flags| no_mount_flags || !flags.0.is_empty()),
        mount_group: mount_group.is_some().then(|| check_word("mount group", &mount_group)).transpose()?,
        context: edits("context", map("context", context)?, remove_context)?,
        group: match group.as_deref() {
            Some("") => Some(None),
            _ => parse("group", group)?.map(Some),
        },
    };
    require(!force || update.availability == Some(Availability::Drain), "force goes only with the availability drain")?;
    require(update != Update::default(), "nothing to update: give at least one setting to change")?;
    Ok(update)
}

pub fn secret_names(secrets: &SecretRefs) -> Map {
    secrets.iter().map(|(key, name)| (key.clone(), name.to_string())).collect()
}

fn of_node(invalid: Invalid) -> Invalid {
    Invalid(format!("node {invalid}"))
}

fn parse<T: FromStr<Err = Invalid>>(what: &str, text: Option<String>) -> Result<Option<T>, Invalid> {
    text.map(|text| text.trim().parse().map_err(|invalid: Invalid| invalid.within(what))).transpose()
}

fn auto_grow(bytes: Option<u64>) -> Result<Option<u64>, Invalid> {
    check_size_range(0, bytes.unwrap_or(0)).map(|_| bytes).map_err(|invalid| invalid.within("auto grow"))
}

fn map(what: &str, map: Map) -> Result<Map, Invalid> {
    check_map(what, &map).map(|()| map)
}

fn segments(what: &str, list: Vec<pb::Topology>) -> Result<Vec<Map>, Invalid> {
    check_topologies(what, &list.into_iter().map(|topology| topology.segments).collect::<Vec<_>>())
}

/// The keys to set, and then with `None` those to remove.
fn edits<T>(what: &str, set: BTreeMap<String, T>, remove: Vec<String>) -> Result<Vec<(String, Option<T>)>, Invalid> {
    if let Some(key) = remove.iter().find(|key| set.contains_key(*key)) {
        return Err(Invalid(format!("{what}: the key {} is both set and removed", quoted(key))));
    }
    let removed = map(what, remove.into_iter().map(|key| (key, String::new())).collect())?;
    let set = set.into_iter().map(|(key, value)| (key, Some(value)));
    Ok(set.chain(removed.into_keys().map(|key| (key, None))).collect())
}

fn origin(
    external_id: Option<String>,
    context: Map,
    topology: Vec<pb::Topology>,
    from_snapshot: Option<String>,
    from_volume: Option<String>,
) -> Result<Origin, Invalid> {
    if let Some(id) = external_id {
        require(
            from_snapshot.is_none() && from_volume.is_none(),
            "a volume with an external id exists already, so it cannot be made from a snapshot or volume",
        )?;
        return Ok(Origin::Registered {
            external_id: id.parse().map_err(|invalid: Invalid| invalid.within("external id"))?,
            context: map("context", context)?,
            topology: segments("topology", topology)?,
        });
    }
    require(
        context.is_empty() && topology.is_empty(),
        "context and topology describe a volume that exists already: give its external id, or leave them out",
    )?;
    match (from_snapshot, parse("source volume", from_volume)?) {
        (Some(_), Some(_)) => Err(Invalid("a volume is made from a snapshot or from a volume, not both".into())),
        (Some(snapshot), None) => {
            check_snapshot_name(snapshot.trim()).map(|()| Origin::Snapshot(snapshot.trim().into()))
        }
        (None, volume) => Ok(volume.map_or(Origin::Empty, Origin::Volume)),
    }
}
