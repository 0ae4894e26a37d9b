//! What the engine has to say to users, as values. `messages` puts them into words.

use crate::manager::schedule_status::ScheduleProblem;
use crate::manager::{Refusal, Title, Waiting};
use crate::model::{
    Claim, CommitError, Concern, ConsumerFailure, ConsumerName, Failure, NodeName, PluginConfig, PluginName,
    PluginStatus, PoolConcern, Problem, RetryStatus, ScheduleName, SecretName, Snapshot, SnapshotName, Volume,
    VolumeName,
};
use crate::node::Transition;

/// Why the stored state does not go with the config.
#[derive(Debug, PartialEq, Eq)]
pub enum StartError {
    Renamed {
        old: NodeName,
        new: NodeName,
    },
    /// The record of the name that this node had before cannot be removed.
    FormerName(Refusal),
    HasOwnVolumes,
    /// The cluster may have some of its volumes already.
    HalfImported,
    HasClusterVolumes,
    #[cfg_attr(feature = "cluster", allow(dead_code))]
    BuiltWithoutCluster(NodeName),
}

/// Why a client's requests were not accepted. The manager's refusals are text here, since they may come through etcd.
#[derive(Debug, PartialEq, Eq)]
pub enum RequestError {
    Refused(Vec<String>),
    /// Manifests of which no part is applied.
    NotApplied(Vec<String>),
    Unstored(CommitError),
    /// It is not known whether they were accepted.
    AnswerLost,
    /// Each node's manifest sends the consumer to another node.
    SentBackAndForth(ConsumerName),
}

#[derive(Debug, PartialEq, Eq)]
pub enum QueryError {
    Refused(Refusal),
    NoSuchSnapshot(SnapshotName),
    /// With the name of the volume or snapshot.
    NeverCreated(String, Failure),
    OnOtherPlugin {
        volume: VolumeName,
        plugin: PluginName,
        asked: PluginName,
    },
    NotMounted(VolumeName),
    NoWorkingMount(VolumeName),
    UnexpectedReply,
    TooLargeForEtcd(NodeName),
}

impl From<Refusal> for QueryError {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

/// What a client was still waiting for when its time ran out.
#[derive(Debug, PartialEq, Eq)]
pub enum Delay {
    Work(Waiting),
    Outage(Outage),
    Etcd,
    Leader,
    StateDisk(String),
    Plugin,
    PluginReply,
    Creation,
    Mount(VolumeName),
    Teardown(VolumeName),
    Container(VolumeName, ConsumerName),
    /// Another node has sent this one a query that it would have to pass on.
    Misrouted(NodeName),
}

/// Why a member of a cluster cannot reach the manager.
#[derive(Debug, PartialEq, Eq)]
pub enum Outage {
    OtherCluster,
    Unreachable(String),
    NoAnswerYet,
    /// Another machine runs under this node's name.
    NameInUse(NodeName),
    /// It did, and has fallen silent while it had volumes.
    NameWasInUse(NodeName),
    /// The node that has noticed it, and the nodes that cannot say what they have up.
    Restored(NodeName, Vec<NodeName>),
    RestoreAccepted(Vec<NodeName>),
    ImportRefused(Refusal),
    PeerImports(NodeName),
}

/// Why a silent node has not been fenced yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FenceDelay {
    /// It is not armed, and there is no fence command.
    NoMeans,
    ShutDown,
    Maintenance,
    NoSuccessor,
    Quorum,
    Watchdog,
    Command,
}

/// Something that is stuck or wrong.
pub enum ProblemKind<'a> {
    StateDisk(&'a str),
    Etcd(Outage),
    Config(&'a str),
    Manifests(&'a str),
    PluginNotReady(&'a PluginName, &'a PluginStatus),
    PluginNotConfigured(&'a PluginName),
    FencedNodeRuns(&'a NodeName),
    MissingSecrets(&'a NodeName, &'a [SecretName]),
    NodeDown {
        node: &'a NodeName,
        volumes: usize,
        delay: Option<FenceDelay>,
    },
    FencedNodeDown(&'a NodeName),
    /// It was fenced while it held its lease, and has not torn down yet.
    FencedNodeHolds(&'a NodeName),
    FenceFails(&'a NodeName, &'a Failure),
    Watchdog(&'a str),
    /// With its address, and why.
    EtcdMemberSilent(&'a str, &'a str),
    /// Another node's own problem.
    OnNode(&'a NodeName, Problem),
    Pool(&'a PluginConfig, PoolConcern),
    /// `on` is the node that has found it, in a cluster.
    Concern {
        volume: &'a Volume,
        on: Option<&'a NodeName>,
        concern: &'a Concern,
    },
    /// With one of the consumer's volumes, and its claim on that.
    ConsumerFails(&'a VolumeName, &'a Claim, &'a ConsumerFailure),
    /// Nobody is watching it wait: a manifest declares it, or it has lost its place on a node.
    ConsumerInLine(&'a ConsumerName, Waiting),
    CannotDelete(&'a VolumeName, Waiting),
    VolumeFails(&'a Volume, RetryStatus),
    Undersized(&'a Volume),
    Evicting(&'a VolumeName, &'a ConsumerName, Waiting),
    SnapshotFails(&'a Snapshot, &'a RetryStatus),
    Schedule(&'a ScheduleName, ScheduleProblem),
    /// Its work waits for a node or a plugin that is away.
    Blocked(Title, Waiting),
    /// A teardown fails here that no record speaks of any more, as after a fence.
    Leftover(&'a VolumeName, &'a RetryStatus),
    NotResumed(&'a ConsumerName, &'a RetryStatus),
    ImpossibleTransition(&'a Title, Transition),
}
