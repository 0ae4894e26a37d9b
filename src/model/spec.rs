//! What a user asks of a volume, and how that changes.

// Patterns here name every field and an unused one is an error, so a field that is forgotten does not compile.
#![deny(unused_variables)]

mod directory;

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::words::words;
use super::{ExternalId, GroupName, Map, PluginName, SecretName, Unknown, VolumeName, is_default};

words! {
    /// On how many nodes a volume may be up at once.
    #[derive(Default)]
    pub enum Scope {
        #[default]
        Single = "single",
        Multi = "multi",
    }
}

words! {
    /// Which consumers may use a volume at once.
    #[derive(Default)]
    pub enum Sharing {
        #[default]
        None = "none",
        ReadOnly = "readonly",
        OneWriter = "onewriter",
        All = "all",
    }
}

words! {
    /// CSI's access modes.
    pub enum AccessMode {
        SingleNodeWriter = "SINGLE_NODE_WRITER",
        SingleNodeReaderOnly = "SINGLE_NODE_READER_ONLY",
        MultiNodeReaderOnly = "MULTI_NODE_READER_ONLY",
        MultiNodeSingleWriter = "MULTI_NODE_SINGLE_WRITER",
        MultiNodeMultiWriter = "MULTI_NODE_MULTI_WRITER",
        SingleNodeSingleWriter = "SINGLE_NODE_SINGLE_WRITER",
        SingleNodeMultiWriter = "SINGLE_NODE_MULTI_WRITER",
    }
}

impl AccessMode {
    /// Whether a plugin takes this mode only if it advertises SINGLE_NODE_MULTI_WRITER.
    pub fn is_newer(self) -> bool {
        matches!(self, Self::SingleNodeSingleWriter | Self::SingleNodeMultiWriter)
    }
}

words! {
    /// Whether a consumer gets a directory or a device.
    #[derive(Default)]
    pub enum AccessType {
        #[default]
        Mount = "mount",
        Block = "block",
    }
}

words! {
    /// Whether a volume takes claims.
    #[derive(Default)]
    pub enum Availability {
        #[default]
        Active = "active",
        Pause = "pause",
        Drain = "drain",
    }
}

/// Mount flags can hold passwords, so they have no `Display`, and `Debug` only counts them.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MountFlags(pub Vec<String>);

impl fmt::Debug for MountFlags {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "<{} mount flags>", self.0.len())
    }
}

/// How a filesystem is mounted. It applies to every capability of type `mount`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct MountOptions {
    #[serde(skip_serializing_if = "is_default")]
    pub fs_type: String,
    #[serde(skip_serializing_if = "is_default")]
    pub flags: MountFlags,
    #[serde(skip_serializing_if = "is_default")]
    pub group: String,
    #[serde(flatten)]
    pub unknown: Unknown,
}

impl MountOptions {
    /// The group, if it is a number that Linux takes for one.
    pub fn gid(&self) -> Option<u32> {
        self.group.parse().ok().filter(|gid| *gid != u32::MAX)
    }
}

/// What a stage is sent that can change over a volume's life. Each publish must repeat what its stage was sent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MountSettings {
    pub mount: MountOptions,
    /// Of a registered volume. Any other keeps the context that its plugin gave it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub context: Option<Map>,
}

/// One way of using a volume. With the volume's [`MountOptions`] it makes a CSI `VolumeCapability`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capability(pub AccessMode, pub AccessType);

/// Bounds in bytes. Zero leaves a bound open, as in CSI.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SizeRange {
    pub min: u64,
    pub max: u64,
}

/// The name of the secret to send under each CSI key. Values never enter a record.
pub type SecretRefs = BTreeMap<String, SecretName>;

/// Where a volume's first contents come from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    #[default]
    Empty,
    /// A snapshot, or `GROUP.VOLUME` for a member of a group snapshot.
    Snapshot(String),
    Volume(VolumeName),
    /// A snapshot or volume that only the plugin knows, as Nomad's volume files name them.
    External(ContentSource),
    /// The volume exists already; it is validated instead of created.
    Registered {
        external_id: ExternalId,
        context: Map,
        topology: Vec<Map>,
    },
}

impl Origin {
    fn context(&self) -> Option<&Map> {
        match self {
            Self::Registered { context, .. } => Some(context),
            _ => None,
        }
    }

    fn is_same_but_for_context(&self, other: &Self) -> bool {
        match (self, other) {
            (
                Self::Registered { external_id, topology, .. },
                Self::Registered { external_id: other_id, topology: other_topology, .. },
            ) => external_id == other_id && topology == other_topology,
            _ => self == other,
        }
    }
}

/// What CreateVolume is told to copy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ContentSource {
    Snapshot(ExternalId),
    Volume(ExternalId),
}

/// A volume as asked for, already checked against every limit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolumeSpec {
    pub plugin: PluginName,
    /// Sent to the plugin as it is, in place of a name of our making.
    #[serde(default, skip_serializing_if = "is_default")]
    pub csi_name: Option<String>,
    /// Nomad's, unless it is the default one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub namespace: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub origin: Origin,
    #[serde(default, skip_serializing_if = "is_default")]
    pub size: SizeRange,
    /// The size up to which it is expanded whenever it is full. Zero for never.
    #[serde(default, skip_serializing_if = "is_default")]
    pub auto_grow: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub scope: Scope,
    #[serde(default, skip_serializing_if = "is_default")]
    pub sharing: Sharing,
    /// The mode that claims use, where it is not to follow from `scope` and `sharing`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub mode: Option<AccessMode>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub access: AccessType,
    #[serde(default, skip_serializing_if = "is_default")]
    pub mount: MountOptions,
    /// Further capabilities to create or validate the volume with.
    #[serde(default, skip_serializing_if = "is_default")]
    pub capabilities: Vec<Capability>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub params: Map,
    #[serde(default, skip_serializing_if = "is_default")]
    pub mutable_params: Map,
    #[serde(default, skip_serializing_if = "is_default")]
    pub secrets: SecretRefs,
    /// If there are any, the node's calls get these and not `secrets`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub node_secrets: SecretRefs,
    #[serde(default, skip_serializing_if = "is_default")]
    pub group: Option<GroupName>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub labels: Map,
    #[serde(default, skip_serializing_if = "is_default")]
    pub topology_required: Vec<Map>,
    /// As asked. Only [`Self::usable_preferred`] are sent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub topology_preferred: Vec<Map>,
    /// `None` is not protected either, but a manifest that says nothing leaves alone what a command has protected.
    #[serde(default, skip_serializing_if = "is_default")]
    pub protect: Option<bool>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

impl VolumeSpec {
    /// An empty volume with every default.
    pub fn on(plugin: PluginName) -> Self {
        Self {
            plugin,
            csi_name: None,
            namespace: None,
            origin: Origin::Empty,
            size: SizeRange::default(),
            auto_grow: 0,
            scope: Scope::Single,
            sharing: Sharing::None,
            mode: None,
            access: AccessType::Mount,
            mount: MountOptions::default(),
            capabilities: Vec::new(),
            params: Map::new(),
            mutable_params: Map::new(),
            secrets: SecretRefs::new(),
            node_secrets: SecretRefs::new(),
            group: None,
            labels: Map::new(),
            topology_required: Vec::new(),
            topology_preferred: Vec::new(),
            protect: None,
            unknown: Unknown::new(),
        }
    }

    /// The mode that claims use, on a plugin that does or does not know the two newer ones.
    pub fn access_mode(&self, newer_modes: bool) -> AccessMode {
        self.mode.unwrap_or(match (self.scope, self.sharing) {
            (Scope::Multi, Sharing::ReadOnly) => AccessMode::MultiNodeReaderOnly,
            (Scope::Multi, Sharing::OneWriter) => AccessMode::MultiNodeSingleWriter,
            (Scope::Multi, Sharing::All) => AccessMode::MultiNodeMultiWriter,
            (Scope::Single, Sharing::ReadOnly) => AccessMode::SingleNodeReaderOnly,
            (_, Sharing::None) if newer_modes => AccessMode::SingleNodeSingleWriter,
            _ if newer_modes => AccessMode::SingleNodeMultiWriter,
            _ => AccessMode::SingleNodeWriter,
        })
    }

    /// Whether a second node may have the volume while the first still does.
    pub fn spans_nodes(&self) -> bool {
        self.scope == Scope::Multi && self.sharing != Sharing::None
    }

    /// Whether a claim is served by a read-only target. Otherwise only its bind keeps it from writing.
    pub fn read_only_target(&self, read_only_claim: bool) -> bool {
        match self.sharing {
            Sharing::ReadOnly => true,
            Sharing::None => read_only_claim,
            Sharing::OneWriter => read_only_claim && self.scope == Scope::Multi,
            Sharing::All => false,
        }
    }

    pub fn registered_id(&self) -> Option<&ExternalId> {
        match &self.origin {
            Origin::Registered { external_id, .. } => Some(external_id),
            _ => None,
        }
    }

    pub fn is_protected(&self) -> bool {
        self.protect == Some(true)
    }

    pub fn is_registered(&self) -> bool {
        self.registered_id().is_some()
    }

    pub fn has_filesystem(&self) -> bool {
        self.access == AccessType::Mount || self.capabilities.iter().any(|capability| capability.1 == AccessType::Mount)
    }

    pub fn secret_names(&self) -> impl Iterator<Item = &SecretName> {
        self.secrets.values().chain(self.node_secrets.values())
    }

    pub fn mount_settings(&self) -> MountSettings {
        MountSettings { mount: self.mount.clone(), context: self.origin.context().cloned() }
    }

    pub fn has_mount_settings_of(&self, other: &Self) -> bool {
        self.mount == other.mount && self.origin.context() == other.origin.context()
    }

    pub fn names_topology(&self) -> bool {
        !self.topology_required.is_empty() || !self.topology_preferred.is_empty()
    }

    /// CSI wants every preferred entry among the required ones, if there are any.
    pub fn usable_preferred(&self) -> Vec<Map> {
        let is_usable = |entry: &&Map| self.topology_required.is_empty() || self.topology_required.contains(entry);
        self.topology_preferred.iter().filter(is_usable).cloned().collect()
    }

    /// An earlier release stored the preferred entries among the required ones.
    fn has_required_topology_of(&self, asked: &Self) -> bool {
        let added = asked.topology_preferred.iter().filter(|entry| !asked.topology_required.contains(entry));
        self.topology_required == asked.topology_required
            || (!asked.topology_required.is_empty()
                && self.topology_required.iter().eq(asked.topology_required.iter().chain(added)))
    }

    /// The first thing that a manifest declares otherwise, among those that no command can change. One that names no
    /// source, or no name for the plugin, accepts any.
    pub fn lasting_difference(&self, other: &Self) -> Option<&'static str> {
        self.differences(other).find(|(_, mutability)| *mutability == Mutability::Fixed).map(|(field, _)| field)
    }

    /// The first thing that two specs disagree on.
    pub fn difference(&self, other: &Self) -> Option<&'static str> {
        self.differences(other).next().map(|(field, _)| field)
    }

    fn differences(&self, other: &Self) -> impl Iterator<Item = (&'static str, Mutability)> {
        use Mutability::{Changeable, Fixed};
        let if_named = |is_named| if is_named { Fixed } else { Mutability::NotNamed };
        let Self {
            plugin,
            csi_name,
            origin,
            size,
            auto_grow,
            scope,
            sharing,
            mode,
            access,
            mount,
            capabilities,
            params,
            mutable_params,
            secrets,
            group,
            labels,
            node_secrets,
            topology_preferred,
            topology_required: _,
            // It is part of the volume's name.
            namespace: _,
            protect,
            unknown: _,
        } = self;
        let fields = [
            ("plugin", Fixed, *plugin == other.plugin),
            ("name on its plugin", if_named(other.csi_name.is_some()), *csi_name == other.csi_name),
            ("source", if_named(other.origin != Origin::Empty), origin.is_same_but_for_context(&other.origin)),
            ("context", Changeable, origin.context() == other.origin.context()),
            ("scope", Fixed, *scope == other.scope),
            ("sharing", Fixed, *sharing == other.sharing),
            ("access type", Fixed, *access == other.access),
            ("set of capabilities", Fixed, *mode == other.mode && *capabilities == other.capabilities),
            ("filesystem type", Fixed, mount.fs_type == other.mount.fs_type),
            ("set of mount flags", Changeable, mount.flags == other.mount.flags),
            ("mount group", Changeable, mount.group == other.mount.group),
            ("set of parameters", Fixed, *params == other.params),
            ("required topology", Fixed, self.has_required_topology_of(other)),
            ("preferred topology", Fixed, *topology_preferred == other.topology_preferred),
            ("bound for auto-grow", Changeable, *auto_grow == other.auto_grow),
            ("size", Changeable, *size == other.size),
            ("set of mutable parameters", Changeable, *mutable_params == other.mutable_params),
            ("set of secrets", Changeable, *secrets == other.secrets),
            ("set of node secrets", Changeable, *node_secrets == other.node_secrets),
            ("protection", Changeable, other.protect.is_none_or(|wanted| wanted == protect.unwrap_or(false))),
            ("group", Changeable, *group == other.group),
            ("set of labels", Changeable, *labels == other.labels),
        ];
        fields.into_iter().filter(|(.., equal)| !equal).map(|(field, mutability, _)| (field, mutability))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mutability {
    Fixed,
    Changeable,
    /// It is fixed, but the other spec leaves it open.
    NotNamed,
}

/// A change that needs no call to the plugin. What is `None` or empty stays as it is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Update {
    pub availability: Option<Availability>,
    pub force: bool,
    /// `None` removes the label, or the reference.
    pub labels: Vec<(String, Option<String>)>,
    pub secrets: Vec<(String, Option<SecretName>)>,
    pub group: Option<Option<GroupName>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub node_secrets: Vec<(String, Option<SecretName>)>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub mount_flags: Option<MountFlags>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub mount_group: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub context: Vec<(String, Option<String>)>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub protect: Option<bool>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub auto_grow: Option<u64>,
}

impl Update {
    /// What a manifest that declares `wanted` changes.
    pub fn between(present: &VolumeSpec, wanted: &VolumeSpec) -> Self {
        Self {
            availability: None,
            force: false,
            auto_grow: (present.auto_grow != wanted.auto_grow).then_some(wanted.auto_grow),
            // Labels that a command added stay. Secrets are replaced whole, since a stray key can fail every call.
            labels: additions(&present.labels, &wanted.labels).collect(),
            secrets: replacement(&present.secrets, &wanted.secrets),
            node_secrets: replacement(&present.node_secrets, &wanted.node_secrets),
            mount_flags: (present.mount.flags != wanted.mount.flags).then(|| wanted.mount.flags.clone()),
            mount_group: (present.mount.group != wanted.mount.group).then(|| wanted.mount.group.clone()),
            context: match (present.origin.context(), wanted.origin.context()) {
                (Some(present), Some(wanted)) => replacement(present, wanted),
                _ => Vec::new(),
            },
            protect: wanted.protect.filter(|protect| *protect != present.is_protected()),
            group: (present.group != wanted.group).then(|| wanted.group.clone()),
        }
    }

    /// `spec`, with this change made.
    pub fn applied_to(&self, spec: &VolumeSpec) -> VolumeSpec {
        let Self {
            labels,
            secrets,
            group,
            auto_grow,
            protect,
            node_secrets,
            mount_flags,
            mount_group,
            context,
            availability: _,
            force: _,
        } = self.clone();
        let mut spec = spec.clone();
        edit(&mut spec.labels, labels);
        edit(&mut spec.secrets, secrets);
        edit(&mut spec.node_secrets, node_secrets);
        spec.mount.flags = mount_flags.unwrap_or(spec.mount.flags);
        spec.mount.group = mount_group.unwrap_or(spec.mount.group);
        if let Origin::Registered { context: present, .. } = &mut spec.origin {
            edit(present, context);
        }
        spec.group = group.unwrap_or(spec.group);
        spec.protect = protect.or(spec.protect);
        spec.auto_grow = auto_grow.unwrap_or(spec.auto_grow);
        spec
    }
}

fn additions<T: Clone + PartialEq>(
    present: &BTreeMap<String, T>,
    wanted: &BTreeMap<String, T>,
) -> impl Iterator<Item = (String, Option<T>)> {
    let changed = wanted.iter().filter(|(key, value)| present.get(*key) != Some(value));
    changed.map(|(key, value)| (key.clone(), Some(value.clone())))
}

fn replacement<T: Clone + PartialEq>(
    present: &BTreeMap<String, T>,
    wanted: &BTreeMap<String, T>,
) -> Vec<(String, Option<T>)> {
    let removals = present.keys().filter(|key| !wanted.contains_key(*key)).map(|key| (key.clone(), None));
    additions(present, wanted).chain(removals).collect()
}

fn edit<T>(map: &mut BTreeMap<String, T>, edits: Vec<(String, Option<T>)>) {
    for (key, value) in edits {
        match value {
            Some(value) => map.insert(key, value),
            None => map.remove(&key),
        };
    }
}
