//! Work that the pure core hands to threads, and what comes back. A task holds all that it needs.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    AccessType, Bind, Capability, ConsumerName, ContentSource, CsiNodeId, ExternalId, Failure, Finding, Map,
    MountOptions, NodeName, Op, Page, PluginInfo, PluginName, Process, Provision, SecretRefs, SharedPath, SizeRange,
    SnapshotInfo, Volume, VolumeId, VolumeName,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Task {
    pub id: u64,
    pub work: Work,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Work {
    /// Connects afresh and asks everything. Gives [`Reply::PluginInfo`].
    Handshake(PluginName),
    Probe(PluginName),
    Call(Box<PluginCall>),
    Host(HostWork),
    Hook(Hook),
    /// Runs the fence command for this node.
    Fence(NodeName),
}

impl Work {
    pub fn op(&self) -> Op {
        match self {
            Self::Handshake(_) | Self::Probe(_) => Op::Probe,
            Self::Call(call) => call.call.op(),
            Self::Host(HostWork::Cover { .. }) => Op::Cover,
            Self::Host(HostWork::Uncover { .. }) => Op::Uncover,
            Self::Host(HostWork::Bind { .. }) => Op::Bind,
            Self::Host(HostWork::Unbind { .. }) => Op::Unbind,
            Self::Host(HostWork::Inspect { .. } | HostWork::RemoveDir { .. } | HostWork::Verify { .. }) => {
                Op::CheckMount
            }
            Self::Host(HostWork::Look { .. } | HostWork::Measure { .. }) => Op::CheckMount,
            Self::Host(HostWork::FindChecks) => Op::CheckHook,
            Self::Host(HostWork::CheckProcess { .. }) => Op::CheckProcess,
            Self::Hook(hook) => hook.op,
            Self::Fence(_) => Op::Fence,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PluginCall {
    pub plugin: PluginName,
    pub call: Call,
    /// Resolved just before the call; sent if the call takes secrets, and scrubbed from any error.
    pub secrets: SecretRefs,
    /// Goes into each capability of type `mount`; its flags are scrubbed from any error.
    pub mount: MountOptions,
    /// From this time since the agent's start, the node's lease may have lapsed and the call must not be sent.
    pub send_by: Option<Duration>,
}

impl PluginCall {
    /// A call with the volume's secrets and mount options. A teardown may outlast the volume's record.
    pub fn about(plugin: &PluginName, volume: Option<&Volume>, call: Call) -> Self {
        let is_for_node = matches!(call.op(), Op::Stage | Op::Publish | Op::NodeExpand);
        let secrets = match volume.map(|volume| &volume.spec) {
            Some(spec) if is_for_node && !spec.node_secrets.is_empty() => spec.node_secrets.clone(),
            Some(spec) => spec.secrets.clone(),
            None => SecretRefs::new(),
        };
        let mount = match volume {
            Some(volume) if matches!(call.op(), Op::CreateVolume | Op::Validate) => {
                volume.spec_at_creation().mount.clone()
            }
            Some(volume) => volume.spec.mount.clone(),
            None => MountOptions::default(),
        };
        Self { plugin: plugin.clone(), call, secrets, mount, send_by: None }
    }
}

/// A volume, as most calls describe it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Handle {
    pub id: ExternalId,
    pub context: Map,
    pub capability: Capability,
}

impl Handle {
    /// `None` until the plugin has made the volume.
    pub fn of(volume: &Volume) -> Option<Self> {
        let provision = volume.provision.as_ref()?;
        let id = provision.external_id.clone();
        Some(Self { id, context: provision.context.to_map(), capability: volume.capability() })
    }
}

/// One CSI request, already gated by capability. Each gives [`Reply::Done`] unless it says otherwise.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Call {
    /// Gives [`Reply::Provisioned`].
    CreateVolume {
        name: String,
        size: SizeRange,
        capabilities: Vec<Capability>,
        params: Map,
        mutable_params: Map,
        source: Option<ContentSource>,
        required: Vec<Map>,
        preferred: Vec<Map>,
    },
    /// Is declined if the plugin says no, or confirms something else.
    Validate {
        /// Then gives [`Reply::Provisioned`], if the plugin can describe the volume.
        wants_size: bool,
        id: ExternalId,
        context: Map,
        capabilities: Vec<Capability>,
        params: Map,
        mutable_params: Map,
    },
    DeleteVolume {
        id: ExternalId,
    },
    /// Gives [`Reply::Attached`].
    Attach {
        volume: Handle,
        node: CsiNodeId,
        read_only: bool,
    },
    Detach {
        id: ExternalId,
        node: CsiNodeId,
    },
    /// Gives [`Reply::Expanded`].
    Expand {
        volume: Handle,
        size: SizeRange,
    },
    Modify {
        id: ExternalId,
        params: Map,
    },
    /// The staging directory is made first.
    Stage {
        volume: Handle,
        publish_context: Map,
        staging: SharedPath,
    },
    Unstage {
        id: ExternalId,
        staging: SharedPath,
    },
    /// The target's parent is made first.
    Publish {
        volume: Handle,
        publish_context: Map,
        staging: Option<SharedPath>,
        target: SharedPath,
        read_only: bool,
    },
    Unpublish {
        id: ExternalId,
        target: SharedPath,
    },
    NodeExpand {
        volume: Handle,
        size: SizeRange,
        staging: Option<SharedPath>,
        target: SharedPath,
    },
    /// Gives [`Reply::Snapshots`], with one entry.
    CreateSnapshot {
        name: String,
        source: ExternalId,
        params: Map,
    },
    DeleteSnapshot {
        id: ExternalId,
    },
    /// Gives [`Reply::Snapshots`], with one entry for each source, in their order, each naming the group.
    CreateGroupSnapshot {
        name: String,
        sources: Vec<ExternalId>,
        params: Map,
    },
    DeleteGroupSnapshot {
        id: ExternalId,
        members: Vec<ExternalId>,
    },
    // The rest change nothing, and give [`Reply::Found`].
    Stats {
        id: ExternalId,
        staging: Option<SharedPath>,
        target: SharedPath,
    },
    GetVolume {
        id: ExternalId,
    },
    GetSnapshot {
        id: ExternalId,
    },
    GetGroupSnapshot {
        id: ExternalId,
        members: Vec<ExternalId>,
    },
    ListVolumes {
        page: Page,
    },
    ListSnapshots {
        page: Page,
        source: Option<ExternalId>,
    },
    GetCapacity {
        params: Map,
        topology: Map,
    },
}

impl Call {
    pub fn op(&self) -> Op {
        match self {
            Self::CreateVolume { .. } => Op::CreateVolume,
            Self::Validate { .. } => Op::Validate,
            Self::DeleteVolume { .. } => Op::DeleteVolume,
            Self::Attach { .. } => Op::Attach,
            Self::Detach { .. } => Op::Detach,
            Self::Expand { .. } => Op::Expand,
            Self::Modify { .. } => Op::Modify,
            Self::Stage { .. } => Op::Stage,
            Self::Unstage { .. } => Op::Unstage,
            Self::Publish { .. } => Op::Publish,
            Self::Unpublish { .. } => Op::Unpublish,
            Self::NodeExpand { .. } => Op::NodeExpand,
            Self::CreateSnapshot { .. } => Op::CreateSnapshot,
            Self::DeleteSnapshot { .. } => Op::DeleteSnapshot,
            Self::CreateGroupSnapshot { .. } => Op::CreateGroupSnapshot,
            Self::DeleteGroupSnapshot { .. } => Op::DeleteGroupSnapshot,
            Self::Stats { .. } => Op::Stats,
            Self::GetVolume { .. } => Op::GetVolume,
            Self::GetSnapshot { .. } => Op::GetSnapshot,
            Self::GetGroupSnapshot { .. } => Op::GetGroupSnapshot,
            Self::ListVolumes { .. } => Op::ListVolumes,
            Self::ListSnapshots { .. } => Op::ListSnapshots,
            Self::GetCapacity { .. } => Op::GetCapacity,
        }
    }
}

/// Steps that touch paths, and so may hang. Each is idempotent, and gives [`Reply::Done`] unless it says otherwise.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HostWork {
    /// Lays an empty read-only mount over the bind's path, which must be empty or absent.
    Cover { volume: VolumeId, bind: Bind },
    /// Removes this bind's cover, and nothing else that is mounted there.
    Uncover { volume: VolumeId, bind: Bind },
    /// Shows `target` at the bind's path, in place of any stale bind, and watches both from then on.
    /// Fails as a [`Cause::BadReply`](super::Cause) of the publish if the plugin has put nothing at `target`.
    /// With a `group`, it first opens the top directory to that group.
    Bind { volume: VolumeId, bind: Bind, target: PathBuf, access: AccessType, group: Option<u32> },
    /// Fails as [`Self::Bind`] would if the plugin has put nothing at `target`.
    Inspect { target: PathBuf, access: AccessType },
    /// A plain `umount`, which fails while the consumer has files open. The cover stays.
    /// With `check`, it then gives [`Reply::InUse`] if the kernel shows that somebody has the volume in another way.
    Unbind { volume: VolumeId, bind: Bind, check: Option<UseCheck> },
    /// Removes a target or staging path, and its parent, if they are empty. Fails as a bad reply of `after` if
    /// something is still mounted at or under it.
    RemoveDir { path: PathBuf, after: Op },
    /// Gives [`Reply::Lost`] with the consumers whose bind or target has vanished or died.
    Verify { volume: VolumeId, binds: Vec<(Bind, PathBuf)> },
    /// Gives [`Reply::Ended`] if the process is gone or a zombie. Otherwise sends it SIGTERM, if asked to.
    CheckProcess { process: Process, terminate: bool },
    /// Gives [`Finding::Usage`] by the kernel's word. Its condition is abnormal if the filesystem no longer works.
    Look { target: PathBuf, writable: bool },
    /// Gives [`Finding::Usage`] for the disk of a pool.
    Measure { dir: PathBuf },
    /// Gives [`Reply::Checks`].
    FindChecks,
}

impl HostWork {
    /// Whether it is done at each health interval, apart from the steps that a user may wait for.
    pub fn is_look(&self) -> bool {
        matches!(self, Self::Look { .. } | Self::Measure { .. } | Self::FindChecks)
    }
}

/// A look for users of a volume that `umount` does not see, such as a container's copy of the mount.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UseCheck {
    pub target: PathBuf,
    /// Readers still have claims, so only a writer can be the consumer that leaves.
    pub writers_only: bool,
}

/// One run of a consumer's hook. Gives [`Reply::NoHook`] if it has none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hook {
    pub consumer: ConsumerName,
    /// Which hook it is.
    pub op: Op,
    /// The consumer's volumes and their paths, in the order it asked for them.
    pub mounts: Vec<(VolumeName, PathBuf)>,
}

pub const CHECK_SUFFIX: &str = "@check";

impl Hook {
    /// Its file in `hooks_dir`. Each kind but start and stop has its own, since many hooks take any word for one of those.
    pub fn file_name(&self) -> String {
        let suffix = match self.op {
            Op::CheckHook => CHECK_SUFFIX,
            Op::BeforeSnapshotHook | Op::AfterSnapshotHook | Op::FindSnapshotHook => "@snapshot",
            _ => "",
        };
        format!("{}{suffix}", self.consumer)
    }

    pub fn argument(&self) -> &'static str {
        match self.op {
            Op::StartHook => "start",
            Op::CheckHook => "check",
            Op::BeforeSnapshotHook => "before",
            Op::AfterSnapshotHook => "after",
            _ => "stop",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Done,
    Provisioned(Provision),
    Attached(Map),
    Expanded {
        size: u64,
        needs_node: bool,
    },
    #[serde(rename = "cut")]
    Snapshots(Vec<SnapshotInfo>),
    #[serde(skip)]
    #[serde(rename = "facts")]
    PluginInfo(Arc<PluginInfo>),
    #[serde(skip)]
    Found(Box<Finding>),
    #[serde(skip)]
    Lost(Vec<(ConsumerName, String)>),
    /// The bind is gone, and the volume is still in use. It says by whom.
    #[serde(skip)]
    InUse(String),
    #[serde(skip)]
    Ended,
    #[serde(skip)]
    NoHook,
    /// The consumers that have a check hook.
    #[serde(skip)]
    Checks(BTreeSet<ConsumerName>),
}

impl Reply {
    /// Whether it ends its order. A snapshot that is cut but not ready is asked for again.
    pub fn is_final(&self) -> bool {
        !matches!(self, Self::Snapshots(cuts) if cuts.iter().any(|cut| !cut.ready))
    }
}

pub type Outcome = Result<Reply, Failure>;

/// What the threads tell the engine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WorkEvent {
    /// Exactly once for each task.
    Finished { task: u64, outcome: Outcome },
    /// The connection that the last handshake checked has closed.
    Disconnected(PluginName),
    /// A watched mount of this volume may have vanished or died.
    Suspect(VolumeId),
}

/// What the machine looks like when the agent starts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Survey {
    /// The kernel's boot id.
    pub boot: String,
    pub can_bind: bool,
    /// Those targets and binds of the stored mount records that are in place. A cover alone does not count.
    pub live: BTreeSet<PathBuf>,
}
