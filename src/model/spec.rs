//! What a user asks of a volume, and how that changes.

// With no `..` in a pattern either, a field that is forgotten does not compile.
#![deny(unused_variables)]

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
    #[serde(default, skip_serializing_if = "is_default")]
    pub group: Option<GroupName>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub labels: Map,
    /// If there are any, they include every preferred entry.
    #[serde(default, skip_serializing_if = "is_default")]
    pub topology_required: Vec<Map>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub topology_preferred: Vec<Map>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

impl VolumeSpec {
    /// An empty volume with every default.
    pub fn on(plugin: PluginName) -> Self {
        Self {
            plugin,
            csi_name: None,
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
            group: None,
            labels: Map::new(),
            topology_required: Vec::new(),
            topology_preferred: Vec::new(),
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

    pub fn is_registered(&self) -> bool {
        self.registered_id().is_some()
    }

    pub fn has_filesystem(&self) -> bool {
        self.access == AccessType::Mount || self.capabilities.iter().any(|capability| capability.1 == AccessType::Mount)
    }

    /// The first thing that two specs disagree on, among those that no command can change.
    pub fn lasting_difference(&self, other: &Self) -> Option<&'static str> {
        self.differences(other).find(|(_, mutability)| *mutability == Mutability::Fixed).map(|(field, _)| field)
    }

    /// The first thing that two specs disagree on.
    pub fn difference(&self, other: &Self) -> Option<&'static str> {
        self.differences(other).next().map(|(field, _)| field)
    }

    fn differences(&self, other: &Self) -> impl Iterator<Item = (&'static str, Mutability)> {
        use Mutability::{Changeable, Fixed};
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
            topology_required,
            topology_preferred,
            unknown: _,
        } = self;
        let fields = [
            ("plugin", Fixed, *plugin == other.plugin),
            ("name on its plugin", Fixed, *csi_name == other.csi_name),
            ("source", Fixed, *origin == other.origin),
            ("scope", Fixed, *scope == other.scope),
            ("sharing", Fixed, *sharing == other.sharing),
            ("access type", Fixed, *access == other.access),
            ("set of capabilities", Fixed, *mode == other.mode && *capabilities == other.capabilities),
            ("filesystem type", Fixed, mount.fs_type == other.mount.fs_type),
            ("set of mount flags", Fixed, mount.flags == other.mount.flags),
            ("mount group", Fixed, mount.group == other.mount.group),
            ("set of parameters", Fixed, *params == other.params),
            ("required topology", Fixed, *topology_required == other.topology_required),
            ("preferred topology", Fixed, *topology_preferred == other.topology_preferred),
            ("bound for auto-grow", Changeable, *auto_grow == other.auto_grow),
            ("size", Changeable, *size == other.size),
            ("set of mutable parameters", Changeable, *mutable_params == other.mutable_params),
            ("set of secrets", Changeable, *secrets == other.secrets),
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
            group: (present.group != wanted.group).then(|| wanted.group.clone()),
        }
    }

    /// `spec`, with this change made.
    pub fn applied_to(&self, spec: &VolumeSpec) -> VolumeSpec {
        let Self { labels, secrets, group, auto_grow, availability: _, force: _ } = self.clone();
        let mut spec = spec.clone();
        edit(&mut spec.labels, labels);
        edit(&mut spec.secrets, secrets);
        spec.group = group.unwrap_or(spec.group);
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

fn replacement(present: &SecretRefs, wanted: &SecretRefs) -> Vec<(String, Option<SecretName>)> {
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
