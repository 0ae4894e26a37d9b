//! The flags that describe a volume, shared by `volume create`, `volume register` and others.

use super::Invocation;
use super::grammar::Param;
use crate::model::{Invalid, SizeRange, check_size_range, parse_segments};
use crate::proto::berth as pb;

pub const PLUGIN: Param = Param::value("plugin", "PLUGIN", "The plugin that provides it [default: local]");
pub const SIZE: Param = Param::value("size", "SIZE", "The least size, such as 64MiB or 10GB");
pub const MAX_SIZE: Param = Param::value("max-size", "SIZE", "The most that the plugin may round up to");
const SCOPE: Param =
    Param::value("scope", "SCOPE", "On how many nodes it may be up: single or multi [default: single]");
const SHARING: Param =
    Param::value("sharing", "SHARING", "Who may use it at once: none, readonly, onewriter or all [default: none]");
const BLOCK: Param = Param::switch("block", "Give consumers a device instead of a filesystem");
const FS_TYPE: Param = Param::value("fs-type", "TYPE", "The filesystem, such as ext4 or xfs");
const MOUNT_FLAG: Param = Param::value("mount-flag", "FLAG", "A mount option; never shown again").many();
const MOUNT_GROUP: Param = Param::value("mount-group", "GID", "The group that the plugin gives its files");
const CAPABILITY: Param =
    Param::value("capability", "MODE:TYPE", "A further CSI access mode, with mount or block").many();
pub const PARAM: Param = Param::value("param", "KEY=VALUE", "A parameter for the plugin").many();
pub const MUTABLE_PARAM: Param =
    Param::value("mutable-param", "KEY=VALUE", "A parameter that `volume modify` can change").many();
pub const SECRET: Param = Param::value("secret", "KEY=NAME", "Send the secret NAME to the plugin as KEY").many();
pub const GROUP: Param = Param::value("group", "GROUP", "Let group:GROUP stand for this volume");
pub const LABEL: Param = Param::value("label", "KEY=VALUE", "A label for your own use").many();

const TOPOLOGY_REQUIRED: Param = Param::value("topology-required", "K=V,K=V", "A place where it may be made").many();
const TOPOLOGY_PREFERRED: Param = Param::value("topology-preferred", "K=V,K=V", "A place to try first").many();
const FROM_SNAPSHOT: Param = Param::value("from-snapshot", "SNAPSHOT", "Start from a snapshot's contents");
const FROM_VOLUME: Param = Param::value("from-volume", "VOLUME", "Start as a copy of a volume");

const EXTERNAL_ID: Param = Param::value("external-id", "ID", "The plugin's id for it").required(true);
const CONTEXT: Param = Param::value("context", "KEY=VALUE", "What the plugin needs to find it").many();
const TOPOLOGY: Param = Param::value("topology", "K=V,K=V", "A place from which it can be reached").many();

pub const COMMON: &[Param] = &[
    SIZE,
    MAX_SIZE,
    SCOPE,
    SHARING,
    BLOCK,
    FS_TYPE,
    MOUNT_FLAG,
    MOUNT_GROUP,
    CAPABILITY,
    PARAM,
    MUTABLE_PARAM,
    SECRET,
    GROUP,
    LABEL,
];
pub const OF_NEW: &[Param] = &[TOPOLOGY_REQUIRED, TOPOLOGY_PREFERRED, FROM_SNAPSHOT, FROM_VOLUME];
pub const OF_EXISTING: &[Param] =
    &[Param::value(PLUGIN.id, "PLUGIN", "The plugin that has it").required(true), EXTERNAL_ID, CONTEXT, TOPOLOGY];

pub fn size_range(given: &Invocation) -> Result<SizeRange, Invalid> {
    check_size_range(given.text(&SIZE)?.as_deref(), given.text(&MAX_SIZE)?.as_deref())
}

pub fn read(given: &Invocation) -> Result<pb::VolumeSpec, Invalid> {
    let topologies = |param| {
        let list = given.parsed(param, parse_segments)?.into_iter();
        Ok::<_, Invalid>(list.map(|segments| pb::Topology { segments, ..Default::default() }).collect())
    };
    let size = size_range(given)?;
    Ok(pb::VolumeSpec {
        plugin: given.text(&PLUGIN)?,
        size_bytes: Some(size.min),
        max_size_bytes: Some(size.max),
        scope: given.text(&SCOPE)?,
        sharing: given.text(&SHARING)?,
        block: given.has(&BLOCK),
        fs_type: given.text(&FS_TYPE)?,
        mount_flags: given.texts(&MOUNT_FLAG)?,
        mount_group: given.text(&MOUNT_GROUP)?,
        capabilities: given.texts(&CAPABILITY)?,
        params: given.pairs(&PARAM)?,
        mutable_params: given.pairs(&MUTABLE_PARAM)?,
        secrets: given.pairs(&SECRET)?,
        group: given.text(&GROUP)?,
        labels: given.pairs(&LABEL)?,
        topology_required: topologies(&TOPOLOGY_REQUIRED)?,
        topology_preferred: topologies(&TOPOLOGY_PREFERRED)?,
        from_snapshot: given.text(&FROM_SNAPSHOT)?,
        from_volume: given.text(&FROM_VOLUME)?,
        external_id: given.text(&EXTERNAL_ID)?,
        context: given.pairs(&CONTEXT)?,
        topology: topologies(&TOPOLOGY)?,
        ..Default::default()
    })
}
