//! A snapshot's record. A group snapshot is one record with several members.

use serde::{Deserialize, Serialize};

use super::{
    ExternalId, Feature, GROUP_SNAPSHOT_METADATA, Lifecycle, Map, MetadataKeys, PluginName, RecordId,
    SNAPSHOT_METADATA, SecretRefs, SnapshotName, Unknown, VolumeId, VolumeName, is_default,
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
    #[serde(flatten)]
    pub unknown: Unknown,
}

impl Snapshot {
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

    /// The name that restores from a member.
    pub fn member_name(&self, member: &SnapshotMember) -> String {
        if self.is_group { format!("{}.{}", self.name, member.volume_name) } else { self.name.to_string() }
    }
}
