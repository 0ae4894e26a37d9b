//! The records that failover rests on. Each has a key of its own, which the first release skips.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::words::words;
use super::{ConsumerName, Id, NodeName, Serial, Unknown, is_default};

words! {
    #[derive(Default)]
    pub enum AgentState {
        /// Or it has crashed, or lost its machine or its way to etcd.
        #[default]
        Running = "running",
        /// By a signal. Its volumes are up, and its consumers go on.
        Stopped = "stopped",
        /// It has taken every volume down.
        ShutDown = "shut-down",
    }
}

/// What others must know of a node's agent once it has fallen silent. It goes with each of that agent's transactions.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AgentRecord {
    pub name: NodeName,
    pub session: Id,
    pub boot: String,
    /// Counts the node's transactions. No other node writes it, so only a restore of etcd can set it back.
    pub sequence: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub state: AgentState,
    /// The node is armed: this long after its lease has ended, it writes to no volume that needs a watchdog.
    #[serde(default, skip_serializing_if = "is_default")]
    pub takeover_ms: Option<u64>,
    /// The member of etcd that runs on its machine.
    #[serde(default, skip_serializing_if = "is_default")]
    pub etcd_member: Option<String>,
    /// While a restore is open: the later history that this node has seen.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lost_history: Option<Box<HistoryMark>>,
    /// It has volumes of its own that etcd does not have yet.
    #[serde(default, skip_serializing_if = "is_default")]
    pub importing: bool,
}

/// How far a node has seen its cluster's history. It is kept on the node's own disk.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HistoryMark {
    /// The cluster and the node's name in it. Under any others the mark says nothing.
    pub member: Option<(Id, NodeName)>,
    pub revision: i64,
    /// That of its [`AgentRecord`].
    pub sequence: u64,
    /// The number of the last [`EtcdRestore`].
    pub restores: u64,
    /// The nodes that may have had volumes up.
    pub unfenced: BTreeSet<NodeName>,
    /// While a restore is open, the mark as it was before. A further restore must not make this node forget that.
    #[serde(default, skip_serializing_if = "is_default")]
    pub before_restore: Option<Box<HistoryMark>>,
}

words! {
    pub enum RestorePhase {
        /// Nothing is done until the operator accepts the restore.
        Noticed = "noticed",
        /// The nodes are recording what they have up.
        Accepted = "accepted",
        Done = "done",
    }
}

/// The last time that etcd was found restored from a backup. It stays, for the nodes that were away.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EtcdRestore {
    /// Higher than that of any restore before it.
    pub number: u64,
    /// Marks the attachments that a node has vouched for.
    pub serial: Serial,
    pub noticed_by: NodeName,
    /// A request of this revision or an earlier one may be from the backup, and so is no answer to this restore.
    #[serde(default, skip_serializing_if = "is_default")]
    pub noticed_at: i64,
    pub phase: RestorePhase,
    /// The nodes that have recorded what they have up, or have been fenced since.
    #[serde(default, skip_serializing_if = "is_default")]
    pub settled: BTreeSet<NodeName>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

/// The movable consumers that a node's `volumes_dir` declares.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Declarations {
    pub node: NodeName,
    pub consumers: BTreeSet<ConsumerName>,
}

/// A time in which a node is not fenced automatically. Each agent counts it from when it first sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Maintenance {
    pub serial: Serial,
    pub duration_ms: u64,
}
