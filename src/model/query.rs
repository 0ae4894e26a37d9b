//! Questions that only a plugin can answer. They change nothing, and are asked once.

use serde::{Deserialize, Serialize};

use super::{
    Condition, ContentSource, Map, PluginName, Provision, SecretRefs, SnapshotInfo, SnapshotName, Usage, VolumeName,
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Page {
    /// Zero leaves it to the plugin.
    pub size: u32,
    pub token: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Query {
    /// NodeGetVolumeStats, on a node that has the volume mounted. Gives [`Finding::Usage`].
    Usage(VolumeName),
    /// ControllerGetVolume. Gives [`Finding::Volumes`] with one entry.
    Volume(VolumeName),
    /// GetSnapshot or GetVolumeGroupSnapshot. Gives [`Finding::Snapshots`].
    Snapshot(SnapshotName),
    Volumes {
        plugin: PluginName,
        page: Page,
    },
    Snapshots {
        plugin: PluginName,
        page: Page,
        volume: Option<VolumeName>,
        secrets: SecretRefs,
    },
    Capacity {
        plugin: PluginName,
        params: Map,
        topology: Map,
    },
}

/// A volume as its plugin lists it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListedVolume {
    pub provision: Provision,
    pub source: Option<ContentSource>,
    /// `None` unless the plugin advertises that it tells.
    pub nodes: Option<Vec<String>>,
    pub condition: Option<Condition>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Finding {
    Usage {
        bytes: Option<Usage>,
        inodes: Option<Usage>,
        condition: Option<Condition>,
    },
    /// One page, whole, even if it is longer than was asked.
    Volumes {
        entries: Vec<ListedVolume>,
        next_token: String,
    },
    Snapshots {
        entries: Vec<SnapshotInfo>,
        next_token: String,
    },
    Capacity {
        available: u64,
        largest_volume: Option<u64>,
        smallest_volume: Option<u64>,
    },
}
