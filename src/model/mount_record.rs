//! What a node keeps on its own disk: everything that it may have done to the machine.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{ConsumerName, ExternalId, Id, MountSettings, PluginName, Unknown, VolumeId, VolumeName, is_default};

/// One place, as we see it and as the plugin does.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SharedPath {
    pub host: PathBuf,
    /// Only if it differs.
    #[serde(default, skip_serializing_if = "is_default")]
    pub confined: Option<PathBuf>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

impl SharedPath {
    pub fn for_plugin(&self) -> &PathBuf {
        self.confined.as_ref().unwrap_or(&self.host)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    pub path: SharedPath,
    #[serde(default, skip_serializing_if = "is_default")]
    pub read_only: bool,
    #[serde(flatten)]
    pub unknown: Unknown,
}

/// Where a consumer finds the volume.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bind {
    pub consumer: ConsumerName,
    pub path: PathBuf,
    #[serde(default, skip_serializing_if = "is_default")]
    pub read_only: bool,
    /// Which of the volume's targets it shows.
    #[serde(default, skip_serializing_if = "is_default")]
    pub read_only_target: bool,
    /// The path is the user's, and an empty read-only mount lies under the bind.
    #[serde(default, skip_serializing_if = "is_default")]
    pub covered: bool,
    /// There is no right to mount, so the path is the target's own.
    #[serde(default, skip_serializing_if = "is_default")]
    pub direct: bool,
    #[serde(flatten)]
    pub unknown: Unknown,
}

/// All that teardown needs. A path is stored before its first use and dropped after its last; how far each
/// has come is not stored, since after a crash only the mount table could be believed anyway.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MountRecord {
    pub volume: VolumeId,
    pub name: VolumeName,
    pub plugin: PluginName,
    #[serde(default, skip_serializing_if = "is_default")]
    pub external_id: Option<ExternalId>,
    /// The attachment that the staging and target paths were made under.
    #[serde(default, skip_serializing_if = "is_default")]
    pub attachment: Option<Id>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub staging: Option<SharedPath>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub targets: Vec<Target>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub binds: Vec<Bind>,
    /// What it was staged with, unless that is what the volume was created with.
    #[serde(default, skip_serializing_if = "is_default")]
    pub settings: Option<Box<MountSettings>>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

/// A consumer whose `start` hook has succeeded for these volumes. It is void once one of them is not mounted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Started {
    pub consumer: ConsumerName,
    pub volumes: Vec<VolumeId>,
    /// It is void in any other boot too, even if a failing disk has kept it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub boot: Option<String>,
    #[serde(flatten)]
    pub unknown: Unknown,
}
