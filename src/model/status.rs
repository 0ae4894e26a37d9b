//! What the agent shows of itself.

use std::path::PathBuf;
use std::sync::Arc;

use super::words::words;
use super::{
    ConsumerName, Goal, KeptSnapshot, NodeName, OnFailure, PluginConfig, PluginName, PluginStatus, Problem, Queued,
    RetryStatus, Schedule, ScheduleName, ScheduleStatus, SecretName, Snapshot, Standing, Volume, VolumeHealth,
    VolumeId, VolumeName,
};

words! {
    pub enum ClaimState {
        Pending = "pending",
        Mounted = "mounted",
        Evicted = "evicted",
        Releasing = "releasing",
        Failed = "failed",
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClaimStatus {
    pub volume: VolumeName,
    pub consumer: ConsumerName,
    pub node: NodeName,
    pub read_only: bool,
    pub state: ClaimState,
    pub on_failure: OnFailure,
    /// Where it is or will be mounted, once its node has said.
    pub path: Option<PathBuf>,
}

/// What a volume or snapshot is busy with.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Activity {
    /// The present step, or what it waits for. `None` when there is nothing to do.
    pub step: Option<String>,
    pub retry_status: Option<RetryStatus>,
}

words! {
    pub enum NodeState {
        Ready = "ready",
        Down = "down",
        Fenced = "fenced",
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeStatus {
    pub name: NodeName,
    pub state: NodeState,
    pub standing: Standing,
    pub leader: bool,
    /// Others take over from it by time.
    pub armed: bool,
    pub maintained: bool,
    /// Volumes that are attached to it.
    pub volumes: usize,
}

words! {
    pub enum ProblemChange {
        Raised = "raised",
        Cleared = "cleared",
    }
}

/// Figures for metrics.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub plugin: Option<PluginName>,
    /// Steps that are ready and wait for a thread.
    pub queued: usize,
    pub in_flight: usize,
    /// Steps that were repeated after a failure, since the start.
    pub retries: u64,
}

/// Something that happened, for the log and for `berth events`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub level: log::Level,
    /// `volume`, `snapshot`, `schedule`, `consumer`, `plugin`, `node` or `agent`.
    pub kind: &'static str,
    pub name: String,
    pub message: String,
}

impl Event {
    pub fn of_problem(problem: &Problem, change: ProblemChange) -> Self {
        let (first, name) = problem.subject.split_once(' ').unwrap_or_default();
        let kinds = ["volume", "snapshot", "schedule", "consumer", "plugin", "node"];
        let (kind, name) =
            kinds.into_iter().find(|kind| *kind == first).map_or(("agent", &*problem.subject), |kind| (kind, name));
        let (level, message) = match change {
            ProblemChange::Raised => (log::Level::Warn, format!("problem: {}", problem.reason)),
            ProblemChange::Cleared => (log::Level::Info, format!("no longer a problem (it was: {})", problem.reason)),
        };
        Self { level, kind, name: name.into(), message }
    }
}

/// A look at the engine's state, lent to a client's handler on the engine thread.
pub trait View {
    /// This node.
    fn node(&self) -> &NodeName;
    fn volume(&self, name: &VolumeName) -> Option<&Arc<Volume>>;
    /// The volume that this node's container engine calls so.
    fn aliased(&self, name: &str) -> Option<&Arc<Volume>>;
    /// In the order of their names, ignoring case, and only those after `after`.
    fn volumes(&self, after: &str) -> Box<dyn Iterator<Item = &Arc<Volume>> + '_>;
    fn volume_activity(&self, volume: &Volume) -> Activity;
    /// Usage is known only on a node that has the volume mounted.
    fn volume_health(&self, volume: &Volume) -> VolumeHealth;
    /// What the plugin last answered to GetCapacity.
    fn available_bytes(&self, plugin: &PluginName) -> Option<u64>;
    /// Whether some node has it mounted with settings that it no longer has.
    fn is_remount_owed(&self, volume: &Volume) -> bool;
    /// What the user should know about how these goals were reached.
    fn remarks_on(&self, goals: &[Goal]) -> Vec<String>;
    fn claims(&self, volume: &Volume) -> Vec<ClaimStatus>;
    /// The claims that these goals are about, in the order of their sources.
    fn claims_of_goals(&self, goals: &[Goal]) -> Vec<ClaimStatus>;
    /// The snapshot with this name, or the group that has a member of this name.
    fn snapshot(&self, name: &str) -> Option<&Arc<Snapshot>>;
    /// In the order of their names, and only those after `after`.
    fn snapshots(&self, after: &str) -> Box<dyn Iterator<Item = &Arc<Snapshot>> + '_>;
    fn snapshot_activity(&self, snapshot: &Snapshot) -> Activity;
    /// The name that a volume has now.
    fn volume_name(&self, id: VolumeId) -> Option<&VolumeName>;
    /// The snapshot that these goals wait for, or the volume that is left with what a restore replaces.
    fn created_for(&self, goals: &[Goal]) -> Option<String>;
    fn schedule(&self, name: &ScheduleName) -> Option<&Arc<Schedule>>;
    /// In the order of their names, and only those after `after`.
    fn schedules(&self, after: &str) -> Box<dyn Iterator<Item = &Arc<Schedule>> + '_>;
    fn schedule_status(&self, schedule: &Schedule) -> ScheduleStatus;
    /// The newest first.
    fn kept_snapshots(&self, schedule: &Schedule) -> Vec<KeptSnapshot>;
    /// Mount requests that wait in line, first to last.
    fn queue(&self) -> Vec<&Queued>;
    /// This node's plugins.
    fn plugins(&self) -> Vec<(&PluginConfig, &PluginStatus)>;
    fn nodes(&self) -> Vec<NodeStatus>;
    fn problems(&self) -> Vec<Problem>;
    /// One entry for each plugin, and one without a plugin for mounts and hooks.
    fn load(&self) -> Vec<Load>;
    /// The records that refer to a secret, such as `volume db`.
    fn secret_users(&self, secret: &SecretName) -> Vec<String>;
}
