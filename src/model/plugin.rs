//! What is known of a plugin: how it is configured, and what its handshake said.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::words::words;
use super::{CsiNodeId, Map, PluginName, is_default};

/// The name that the built-in plugin gives itself.
pub const BUILT_IN_DRIVER: &str = "local.berth";
/// Its volume parameter for a read-only view of a snapshot, which copies nothing.
pub const VIEW_PARAM: &str = "view";
/// Its snapshot parameter for leaving volumes the room to overwrite what they share with snapshots.
pub const KEEP_RESERVE_PARAM: &str = "keep_reserve";

words! {
    /// A CSI capability. Both the controller and the node can advertise some of them, so those exist twice.
    pub enum Feature {
        ControllerService = "CONTROLLER_SERVICE",
        Topology = "VOLUME_ACCESSIBILITY_CONSTRAINTS",
        GroupControllerService = "GROUP_CONTROLLER_SERVICE",
        ExpandOnline = "ONLINE",
        ExpandOffline = "OFFLINE",
        CreateVolume = "CREATE_DELETE_VOLUME",
        Attach = "PUBLISH_UNPUBLISH_VOLUME",
        AttachReadOnly = "PUBLISH_READONLY",
        ListVolumes = "LIST_VOLUMES",
        ListPublishedNodes = "LIST_VOLUMES_PUBLISHED_NODES",
        GetCapacity = "GET_CAPACITY",
        CreateSnapshot = "CREATE_DELETE_SNAPSHOT",
        ListSnapshots = "LIST_SNAPSHOTS",
        GetSnapshot = "GET_SNAPSHOT",
        Clone = "CLONE_VOLUME",
        Expand = "EXPAND_VOLUME",
        Condition = "VOLUME_CONDITION",
        GetVolume = "GET_VOLUME",
        NewerModes = "SINGLE_NODE_MULTI_WRITER",
        Modify = "MODIFY_VOLUME",
        GroupSnapshot = "CREATE_DELETE_GET_VOLUME_GROUP_SNAPSHOT",
        Stage = "STAGE_UNSTAGE_VOLUME",
        Stats = "GET_VOLUME_STATS",
        MountGroup = "VOLUME_MOUNT_GROUP",
        /// Not of CSI: a pool of the built-in plugin, whose snapshots share their blocks with their volumes.
        ReflinkSnapshots = "SNAPSHOTS_BY_REFLINK",
        /// Not of CSI: a pool of the built-in plugin, which holds a volume's writers while it copies the data.
        CopySnapshots = "SNAPSHOTS_BY_COPY",
    }
}

/// The capabilities that one service advertises.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Features(u64);

impl Features {
    pub fn has(self, feature: Feature) -> bool {
        self.0 & (1 << feature as u32) != 0
    }

    pub fn iter(self) -> impl Iterator<Item = Feature> {
        Feature::ALL.iter().copied().filter(move |feature| self.has(*feature))
    }
}

impl FromIterator<Feature> for Features {
    fn from_iter<I: IntoIterator<Item = Feature>>(features: I) -> Self {
        Self(features.into_iter().fold(0, |bits, feature| bits | (1 << feature as u32)))
    }
}

/// A plugin's node service, as it describes itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeService {
    pub features: Features,
    /// NodeGetInfo is only promised by plugins that attach.
    pub id: Option<CsiNodeId>,
    /// Zero for no limit.
    pub max_volumes: u64,
    pub topology: Map,
}

/// The result of one whole handshake. Where there is none, capabilities are unknown, not absent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PluginInfo {
    pub name: String,
    pub version: String,
    /// Describes the product, which may have a controller on another node only.
    pub plugin: Features,
    /// With those of the group controller. `None` if no controller is served here.
    pub controller: Option<Features>,
    pub node: Option<NodeService>,
}

words! {
    pub enum PluginState {
        Waiting = "waiting",
        Ready = "ready",
        Unhealthy = "unhealthy",
    }
}

/// One node's instance of a plugin.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PluginStatus {
    pub state: PluginState,
    /// Why it is not ready.
    pub reason: String,
    /// `Some` exactly while it is ready.
    #[serde(rename = "facts")]
    pub plugin_info: Option<Arc<PluginInfo>>,
    pub node_local: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub extra_create_metadata: bool,
    pub timeout: Duration,
}

/// One `[plugins.NAME]` table, checked and with its defaults filled in. It has at least one socket.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PluginConfig {
    pub name: PluginName,
    pub controller_socket: Option<PathBuf>,
    pub node_socket: Option<PathBuf>,
    /// For each try of each call.
    pub timeout: Duration,
    pub probe_interval: Duration,
    pub max_calls: usize,
    pub node_local: bool,
    /// Adds Kubernetes' names to the parameters of every create call.
    pub extra_create_metadata: bool,
    /// Holds a directory for each volume that is up, with its staging and target paths.
    pub mount_dir: PathBuf,
    /// The same directory as the plugin sees it.
    pub plugin_mount_dir: PathBuf,
    /// Where the data is, if this is a pool of the built-in plugin.
    pub local_dir: Option<PathBuf>,
}
