//! A snapshot's record. A group snapshot is one record with several members.

use serde::{Deserialize, Serialize};

use super::{
    ExternalId, Feature, GROUP_SNAPSHOT_METADATA, Lifecycle, Map, MetadataKeys, NodeName, Pause, PluginName, RecordId,
    SNAPSHOT_METADATA, ScheduledRun, SecretRefs, SnapshotName, Unknown, VolumeId, VolumeName, is_default,
};

/// What the plugin said of one snapshot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotInfo {
    pub external_id: ExternalId,
    pub source: ExternalId,
    /// Zero if the plugin does not say.
    pub size: u64,
    /// Seconds since 1970, by the plugin's clock.
    pub created: Option<i64>,
    pub ready: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub group: Option<ExternalId>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

/// The part of a snapshot that is of one volume. It outlives that volume.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotMember {
    pub volume: VolumeId,
    pub volume_name: VolumeName,
    /// The plugin's id for the volume, settled before the first call.
    #[serde(default, skip_serializing_if = "is_default")]
    pub source: Option<ExternalId>,
    /// The volume's size then. The snapshot's own can be that of an archive.
    #[serde(default, skip_serializing_if = "is_default")]
    pub volume_size: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub cut: Option<SnapshotInfo>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub id: RecordId,
    pub name: SnapshotName,
    pub plugin: PluginName,
    #[serde(rename = "life")]
    pub lifecycle: Lifecycle,
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_group: bool,
    pub members: Vec<SnapshotMember>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub params: Map,
    #[serde(default, skip_serializing_if = "is_default")]
    pub secrets: SecretRefs,
    #[serde(default, skip_serializing_if = "is_default")]
    pub protected: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub run: Option<Box<ScheduledRun>>,
    /// The snapshot whose name it takes once it is ready, and that name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub replaces: Option<Box<(RecordId, SnapshotName)>>,
    /// It is deleted as soon as no volume is made from it or reads it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub temporary: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub pause: Option<Box<Pause>>,
    /// What the open call cuts, or has cut, may lie outside its pause.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_suspect: bool,
    /// How often that was so.
    #[serde(default, skip_serializing_if = "is_default")]
    pub retakes: u32,
    #[serde(flatten)]
    pub unknown: Unknown,
}

impl Snapshot {
    /// Whether nothing is left to do for it.
    pub fn is_idle(&self) -> bool {
        self.lifecycle.is_idle() && self.replaces.is_none() && !self.temporary && self.pause.is_none()
    }

    /// Whether the node has a call to send for it, or a consumer to pause.
    pub fn concerns(&self, node: &NodeName) -> bool {
        self.lifecycle.controller_ops.iter().any(|op| op.sender == *node)
            || self.pause.as_ref().is_some_and(|pause| pause.consumers_on(node).next().is_some())
    }

    /// The plugin's id for the snapshot, or for the group as a whole.
    pub fn external_id(&self) -> Option<&ExternalId> {
        let cut = self.members.first()?.cut.as_ref()?;
        if self.is_group { cut.group.as_ref() } else { Some(&cut.external_id) }
    }

    /// The capability that all calls about it need.
    pub fn feature(&self) -> Feature {
        if self.is_group { Feature::GroupSnapshot } else { Feature::CreateSnapshot }
    }

    pub fn metadata_keys(&self) -> &'static MetadataKeys {
        if self.is_group { &GROUP_SNAPSHOT_METADATA } else { &SNAPSHOT_METADATA }
    }

    /// The plugin's ids for the members that have been cut.
    pub fn member_ids(&self) -> Vec<ExternalId> {
        self.members.iter().filter_map(|member| Some(member.cut.as_ref()?.external_id.clone())).collect()
    }

    pub fn member(&self, name: &str) -> Option<&SnapshotMember> {
        self.members.iter().find(|member| self.member_name(member) == name)
    }

    /// The member that had this name when a copy of it was asked for. A snapshot that is replaced is renamed.
    pub fn member_once_named(&self, name: &str) -> Option<&SnapshotMember> {
        let fits = |member: &&SnapshotMember| !self.is_group || name.ends_with(&format!(".{}", member.volume_name));
        self.member(name).or_else(|| self.members.iter().filter(fits).max_by_key(|it| it.volume_name.as_str().len()))
    }

    /// The name that restores from a member.
    pub fn member_name(&self, member: &SnapshotMember) -> String {
        if self.is_group { format!("{}.{}", self.name, member.volume_name) } else { self.name.to_string() }
    }
}
