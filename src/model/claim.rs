//! Claims, and requests for claims that wait in line.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::words::{as_text, words};
use super::{
    ConsumerName, ContainerUse, GroupName, Invalid, NodeName, OnFailure, RecordId, Serial, SnapshotSource, Unknown,
    VolumeId, VolumeName, is_default,
};
use crate::limits;

/// A volume, or any usable member of a group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Volume(VolumeName),
    Group(GroupName),
}

impl FromStr for Source {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.split_once(':') {
            Some((prefix, group)) if prefix.eq_ignore_ascii_case("group") => group.trim().parse().map(Self::Group),
            _ => text.parse().map(Self::Volume),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Volume(name) => write!(out, "{name}"),
            Self::Group(name) => write!(out, "group:{name}"),
        }
    }
}

as_text!(Source);

/// One thing that a consumer asks for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MountSpec {
    pub source: Source,
    #[serde(default, skip_serializing_if = "is_default")]
    pub read_only: bool,
    /// Absolute, and without `.` or `..`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub at: Option<PathBuf>,
    /// The member that a group gave before. A consumer that moves takes its data along.
    #[serde(default, skip_serializing_if = "is_default")]
    pub member: Option<VolumeId>,
    /// The source is a temporary volume, which is made of this snapshot for the claim.
    #[serde(default, skip_serializing_if = "is_default")]
    pub snapshot: Option<Box<SnapshotSource>>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

impl MountSpec {
    pub fn new(source: Source, read_only: bool, at: Option<PathBuf>) -> Self {
        Self { source, read_only, at, member: None, snapshot: None, unknown: Unknown::new() }
    }

    /// `source` is a volume, `group:NAME` or `snapshot:NAME`.
    pub fn parse(source: &str, consumer: &ConsumerName, read_only: bool, at: Option<PathBuf>) -> Result<Self, Invalid> {
        match SnapshotSource::parse(source)? {
            Some(snapshot) => Self::of_snapshot(snapshot, consumer, at),
            None => Ok(Self::new(source.parse()?, read_only, at)),
        }
    }

    pub fn of_snapshot(
        snapshot: SnapshotSource,
        consumer: &ConsumerName,
        at: Option<PathBuf>,
    ) -> Result<Self, Invalid> {
        let reader = Source::Volume(snapshot.reader_for(consumer)?);
        Ok(Self { snapshot: Some(Box::new(snapshot)), ..Self::new(reader, true, at) })
    }

    /// Whether a user would write the two the same way.
    pub fn is_like(&self, other: &Self) -> bool {
        (&self.source, self.read_only, &self.at) == (&other.source, other.read_only, &other.at)
    }
}

/// One process, told apart from any later one with its id.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    /// Clock ticks from boot to its start.
    pub started: u64,
    pub boot: String,
}

/// What keeps a claim.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClaimOwner {
    /// Until `unmount`.
    #[default]
    Command,
    /// Until `unmount`; it was applied from a manifest, so a failure does not undo it.
    Applied,
    /// While the `volumes_dir` of this node declares it.
    Declared(NodeName),
    /// While this process runs.
    Process(Process),
}

impl ClaimOwner {
    pub fn is_from_manifest(&self) -> bool {
        matches!(self, Self::Applied | Self::Declared(_))
    }
}

words! {
    #[derive(Default)]
    pub enum Intent {
        #[default]
        Hold = "hold",
        /// The consumer is asked to let go.
        Evict = "evict",
        Release = "release",
    }
}

/// One consumer's use of one volume on one node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub consumer: ConsumerName,
    pub node: NodeName,
    #[serde(rename = "want")]
    pub mount_spec: MountSpec,
    /// Renewed with each change of intent, so that a report about an earlier one is never taken for news.
    pub serial: Serial,
    /// The request that made it. Its claims stand or fall together.
    pub batch: RecordId,
    /// A request for less than its whole batch has asked for it too, so it does not fall with the others.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stands_alone: bool,
    /// Its place among the consumer's claims.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rank: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub intent: Intent,
    /// It is released whatever the consumer's hook says.
    #[serde(default, skip_serializing_if = "is_default")]
    pub forced: bool,
    #[serde(rename = "tenure", default, skip_serializing_if = "is_default")]
    pub owner: ClaimOwner,
    /// It follows its consumer off a node that is drained or fenced.
    #[serde(default, skip_serializing_if = "is_default")]
    pub movable: bool,
    /// The nodes to try first when it does.
    #[serde(default, skip_serializing_if = "is_default")]
    pub prefer: Vec<NodeName>,
    /// Its consumer is to leave this node for that one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub moving_to: Option<NodeName>,
    /// Its consumer has been moved as often as it may be, and fails here too.
    #[serde(default, skip_serializing_if = "is_default")]
    pub moves_spent: bool,
    /// It was mounted once, so a later failure does not undo it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub proven: bool,
    /// Its release accepts the plugin's NOT_FOUND.
    #[serde(default, skip_serializing_if = "is_default")]
    pub assume_gone: bool,
    /// Counts the times that its own consumer has asked for it anew. A change replaces its mount, if that is dead.
    #[serde(default, skip_serializing_if = "is_default")]
    pub repairs: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub container: Option<Box<ContainerUse>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_failure: OnFailure,
    #[serde(flatten)]
    pub unknown: Unknown,
}

impl Claim {
    /// Whether an engine has been given its path, and has not given it back.
    pub fn has_container(&self) -> bool {
        self.intent != Intent::Release && self.container.as_ref().is_some_and(|container| container.mounts > 0)
    }
}

/// A consumer's request for claims, granted whole or not at all.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MountRequest {
    pub consumer: ConsumerName,
    /// `None` lets the scheduler choose, now and after a drain or fence.
    #[serde(default, skip_serializing_if = "is_default")]
    pub node: Option<NodeName>,
    /// The nodes that it tries first.
    #[serde(default, skip_serializing_if = "is_default")]
    pub prefer: Vec<NodeName>,
    /// The node that the consumer is being moved from, and the one that it is meant for.
    #[serde(default, skip_serializing_if = "is_default")]
    pub moving: Option<(NodeName, NodeName)>,
    #[serde(rename = "wants")]
    pub mount_specs: Vec<MountSpec>,
    #[serde(rename = "tenure", default, skip_serializing_if = "is_default")]
    pub owner: ClaimOwner,
    /// With `None`, a command leaves the claims that the consumer has already as they are.
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_failure: Option<OnFailure>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub container: Option<Box<ContainerUse>>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

impl MountRequest {
    /// As `berth mount` asks with no further flag.
    pub fn new(consumer: ConsumerName, node: Option<NodeName>, mount_specs: Vec<MountSpec>) -> Self {
        Self {
            consumer,
            node,
            prefer: Vec::new(),
            moving: None,
            mount_specs,
            owner: ClaimOwner::Command,
            on_failure: None,
            container: None,
            unknown: Unknown::new(),
        }
    }
}

/// A mount request that waits its turn.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Queued {
    /// Becomes the batch of its claims.
    pub id: RecordId,
    /// Lower goes first.
    pub position: u64,
    #[serde(rename = "demand")]
    pub mount_request: MountRequest,
    /// Its claims were mounted before, on a node that it had to leave.
    #[serde(default, skip_serializing_if = "is_default")]
    pub proven: bool,
    /// How often other consumers have been moved to bring its volumes together.
    #[serde(default, skip_serializing_if = "is_default")]
    pub gatherings: u32,
    #[serde(flatten)]
    pub unknown: Unknown,
}

/// The nodes that a consumer prefers, as a user has named them.
pub fn check_prefer(names: &[String], any_node: bool) -> Result<Vec<NodeName>, Invalid> {
    if !names.is_empty() && !any_node {
        return Err(Invalid("only a consumer that may run on any node can prefer one".into()));
    }
    if names.len() > limits::PREFERRED_NODES {
        return Err(Invalid(format!("a consumer can prefer {} nodes at most", limits::PREFERRED_NODES)));
    }
    names.iter().map(|name| name.trim().parse()).collect()
}

pub fn check_on_failure(on_failure: Option<OnFailure>, any_node: bool) -> Result<(), Invalid> {
    if on_failure == Some(OnFailure::Move) && !any_node {
        return Err(Invalid("only a consumer that may run on any node can be moved when it fails".into()));
    }
    Ok(())
}
