//! Every setting of a volume, as users spell it. Flags, `--help`, manifest keys and the lines of `inspect` follow from
//! the two tables here.
//!
//! A new setting goes in four files: `proto/berth.proto`, this one, `volume_spec.rs` and `model/spec.rs`. Each names
//! every field of the one before it, so the compiler finds a field that one of them lacks. `docs/architecture.md` lists
//! what it cannot find.

#![deny(unused_variables)]

use crate::model::{Invalid, Map, format_size, parse_bound, parse_size};
use crate::proto::berth as pb;

/// The commands that have a flag.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Commands {
    All,
    Create,
    Register,
}

#[derive(Clone, Copy)]
pub struct Key {
    /// In a manifest.
    pub name: &'static str,
    pub flag: &'static str,
    pub placeholder: &'static str,
    pub help: &'static str,
    pub commands: Commands,
    /// In `inspect`. Without one, `inspect` shows the setting with the volume's state, or not at all.
    pub label: Option<&'static str>,
}

const fn key(name: &'static str, flag: &'static str, placeholder: &'static str, help: &'static str) -> Key {
    Key { name, flag, placeholder, help, commands: Commands::All, label: None }
}

impl Key {
    const fn only(self, commands: Commands) -> Self {
        Self { commands, ..self }
    }

    const fn shown(self, label: &'static str) -> Self {
        Self { label: Some(label), ..self }
    }
}

pub const PLUGIN: Key = key("plugin", "plugin", "PLUGIN", "The plugin that provides it [default: local]");
pub const EXTERNAL_ID: Key = key("external_id", "external-id", "ID", "The plugin's id for it").only(Commands::Register);
const CONTEXT: Key = key("context", "context", "KEY=VALUE", "What the plugin needs to find it");
const TOPOLOGY: Key = key("topology", "topology", "K=V,K=V", "A place from which it can be reached");
pub const SIZE: Key = key("size", "size", "SIZE", "The least size, such as 64MiB or 10GB");
pub const MAX_SIZE: Key = key("max_size", "max-size", "SIZE", "The most that the plugin may round up to");
const AUTO_GROW: Key =
    key("auto_grow", "auto-grow", "MAX", "Expand it by a quarter whenever it is full, up to MAX; 0 for never");
const SCOPE: Key = key("scope", "scope", "SCOPE", "On how many nodes it may be up: single or multi [default: single]");
const SHARING: Key =
    key("sharing", "sharing", "SHARING", "Who may use it at once: none, readonly, onewriter or all [default: none]");
const BLOCK: Key = key("block", "block", "", "Give consumers a device instead of a filesystem");
const FS_TYPE: Key = key("fs_type", "fs-type", "TYPE", "The filesystem, such as ext4 or xfs");
const MOUNT_FLAGS: Key = key("mount_flags", "mount-flag", "FLAG", "A mount option; never shown again");
const MOUNT_GROUP: Key = key("mount_group", "mount-group", "GID", "The group that is given its top directory");
const CAPABILITIES: Key =
    key("capabilities", "capability", "MODE:TYPE", "A further CSI access mode, with mount or block");
pub const PARAMS: Key = key("params", "param", "KEY=VALUE", "A parameter for the plugin");
pub const MUTABLE_PARAMS: Key =
    key("mutable_params", "mutable-param", "KEY=VALUE", "A parameter that `volume modify` can change");
pub const SECRETS: Key = key("secrets", "secret", "KEY=NAME", "Send the secret NAME to the plugin as KEY");
const NODE_SECRETS: Key =
    key("node_secrets", "node-secret", "KEY=NAME", "The same for staging and publishing, in place of --secret");
const EXTERNAL_NAME: Key = key("external_name", "external-name", "TEXT", "The name that the plugin is sent, as it is");
const GROUP: Key = key("group", "group", "GROUP", "Let group:GROUP stand for this volume");
const LABELS: Key = key("labels", "label", "KEY=VALUE", "A label for your own use");
const PROTECT: Key = key("protect", "protect", "", "Refuse `volume rm` and `volume deregister`");
const REQUIRED: Key = key("topology_required", "topology-required", "K=V,K=V", "A place where it may be made");
const PREFERRED: Key = key("topology_preferred", "topology-preferred", "K=V,K=V", "A place to try first");
const FROM_SNAPSHOT: Key = key("from_snapshot", "from-snapshot", "SNAPSHOT", "Start from a snapshot's contents");
const FROM_VOLUME: Key = key("from_volume", "from-volume", "VOLUME", "Start as a copy of a volume");

/// The settings of `volume create`, `volume register` and a manifest's `[volumes.NAME]`.
pub fn of_spec(spec: &mut pb::VolumeSpec) -> Vec<(Key, Field<'_>)> {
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
    } = spec;
    vec![
        (PLUGIN, Field::Text(plugin)),
        (EXTERNAL_ID, Field::Text(external_id)),
        (CONTEXT.only(Commands::Register), Field::Pairs(context)),
        (TOPOLOGY.only(Commands::Register), Field::Topologies(topology)),
        (SIZE, Field::NonZeroSize(size_bytes)),
        (MAX_SIZE, Field::NonZeroSize(max_size_bytes)),
        (AUTO_GROW.shown("Grows up to"), Field::Size(auto_grow_bytes)),
        (SCOPE.shown("Scope"), Field::Text(scope)),
        (SHARING.shown("Sharing"), Field::Text(sharing)),
        (BLOCK, Field::Switch(block)),
        (FS_TYPE.shown("Filesystem"), Field::Text(fs_type)),
        (MOUNT_FLAGS, Field::List(mount_flags)),
        (MOUNT_GROUP.shown("Mount group"), Field::Text(mount_group)),
        (CAPABILITIES.shown("Also capable of"), Field::List(capabilities)),
        (PARAMS.shown("Params"), Field::Pairs(params)),
        (MUTABLE_PARAMS.shown("Mutable params"), Field::Pairs(mutable_params)),
        (SECRETS.shown("Secrets"), Field::Pairs(secrets)),
        (NODE_SECRETS.shown("Node secrets"), Field::Pairs(node_secrets)),
        (GROUP.shown("Group"), Field::Text(group)),
        (LABELS.shown("Labels"), Field::Pairs(labels)),
        (EXTERNAL_NAME.only(Commands::Create).shown("External name"), Field::Text(external_name)),
        (PROTECT.shown("Protected"), Field::OptionalSwitch(protect)),
        (REQUIRED.only(Commands::Create).shown("Required in"), Field::Topologies(topology_required)),
        (PREFERRED.only(Commands::Create).shown("Preferred in"), Field::Topologies(topology_preferred)),
        (FROM_SNAPSHOT.only(Commands::Create).shown("From snapshot"), Field::Text(from_snapshot)),
        (FROM_VOLUME.only(Commands::Create).shown("From volume"), Field::Text(from_volume)),
    ]
}

/// The flags of `volume update`.
pub fn of_update(update: &mut pb::UpdateVolumeRequest) -> Vec<(Key, Field<'_>)> {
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
    } = update;
    let flag = |flag, placeholder, help| key(flag, flag, placeholder, help);
    vec![
        (
            flag("availability", "STATE", "active, pause (no new claims) or drain (evict all)"),
            Field::Text(availability),
        ),
        (flag("force", "", "Drain without waiting for consumers to let go"), Field::Switch(force)),
        (LABELS, Field::Pairs(labels)),
        (flag("remove-label", "KEY", "A label to remove"), Field::List(remove_labels)),
        (SECRETS, Field::Pairs(secrets)),
        (flag("remove-secret", "KEY", "A secret to stop sending"), Field::List(remove_secrets)),
        (NODE_SECRETS, Field::Pairs(node_secrets)),
        (flag("remove-node-secret", "KEY", "A node secret to stop sending"), Field::List(remove_node_secrets)),
        (GROUP, Field::Text(group)),
        (
            Key { help: "A mount option; together they replace the present ones", ..MOUNT_FLAGS },
            Field::List(mount_flags),
        ),
        (flag("no-mount-flags", "", "Remove all mount options"), Field::Switch(no_mount_flags)),
        (MOUNT_GROUP, Field::Text(mount_group)),
        (Key { help: "A key to set in a registered volume's context", ..CONTEXT }, Field::Pairs(context)),
        (flag("remove-context", "KEY", "A key to remove from it"), Field::List(remove_context)),
        (PROTECT, Field::Switch(protect)),
        (flag("no-protect", "", "Allow those again"), Field::Switch(no_protect)),
        (AUTO_GROW, Field::Size(auto_grow_bytes)),
    ]
}

/// A field of a request, by the kind of value that users give it.
pub enum Field<'a> {
    Switch(&'a mut bool),
    /// A switch that a manifest can also turn off.
    OptionalSwitch(&'a mut Option<bool>),
    Text(&'a mut Option<String>),
    NonZeroSize(&'a mut Option<u64>),
    Size(&'a mut Option<u64>),
    List(&'a mut Vec<String>),
    Pairs(&'a mut Map),
    Topologies(&'a mut Vec<pb::Topology>),
}

/// Where users give settings: a command line, or a table of a manifest. A key that is absent reads as empty.
pub trait Given {
    type Error;

    fn switch(&self, key: &Key) -> Result<bool, Self::Error>;
    fn text(&self, key: &Key) -> Result<Option<String>, Self::Error>;
    fn list(&self, key: &Key) -> Result<Vec<String>, Self::Error>;
    fn pairs(&self, key: &Key) -> Result<Map, Self::Error>;
    fn topologies(&self, key: &Key) -> Result<Vec<Map>, Self::Error>;
    fn blame(&self, key: &Key, invalid: Invalid) -> Self::Error;
}

/// Fills each field of a table with what was given for it.
pub fn read<G: Given>(table: Vec<(Key, Field)>, given: &G) -> Result<(), G::Error> {
    for (key, field) in table {
        match field {
            Field::Switch(field) => *field = given.switch(&key)?,
            Field::OptionalSwitch(field) if given.switch(&key)? => *field = Some(true),
            Field::OptionalSwitch(field) => *field = given.text(&key)?.map(|_| false),
            Field::Text(field) => *field = given.text(&key)?,
            Field::NonZeroSize(field) => *field = bound(&key, given)?,
            Field::Size(field) => {
                let bytes = given.text(&key)?.as_deref().map(parse_size).transpose();
                *field = bytes.map_err(|invalid| given.blame(&key, invalid.within(&key.name.replace('_', " "))))?;
            }
            Field::List(field) => *field = given.list(&key)?,
            Field::Pairs(field) => *field = given.pairs(&key)?,
            Field::Topologies(field) => *field = topologies(given.topologies(&key)?),
        }
    }
    Ok(())
}

pub fn bound<G: Given>(key: &Key, given: &G) -> Result<Option<u64>, G::Error> {
    let bytes = given.text(key)?.as_deref().map(parse_bound).transpose();
    bytes.map_err(|invalid| given.blame(key, invalid.within(&key.name.replace('_', " "))))
}

pub fn topologies(list: impl IntoIterator<Item = Map>) -> Vec<pb::Topology> {
    list.into_iter().map(|segments| pb::Topology { segments, ..Default::default() }).collect()
}

impl Field<'_> {
    pub fn repeats(&self) -> bool {
        matches!(self, Self::List(_) | Self::Pairs(_) | Self::Topologies(_))
    }

    /// For people to read. Empty if it is not set.
    pub fn show(&self) -> String {
        match self {
            Self::Switch(on) => if **on { "yes" } else { "" }.into(),
            Self::OptionalSwitch(on) => if **on == Some(true) { "yes" } else { "" }.into(),
            Self::Text(text) => text.as_deref().unwrap_or_default().into(),
            Self::NonZeroSize(bytes) | Self::Size(bytes) => bytes.map(format_size).unwrap_or_default(),
            Self::List(list) => list.join(", "),
            Self::Pairs(map) => show_pairs(map),
            Self::Topologies(list) => show_topologies(list),
        }
    }
}

pub fn show_pairs(map: &Map) -> String {
    map.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(", ")
}

pub fn show_topologies(list: &[pb::Topology]) -> String {
    list.iter().map(|topology| show_pairs(&topology.segments)).collect::<Vec<_>>().join("; ")
}
