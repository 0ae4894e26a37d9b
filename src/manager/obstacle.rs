//! Why a claim cannot be placed. Each reason names the holder or the rule.

use std::path::PathBuf;
use std::sync::Arc;

use crate::model::{Availability, GroupName, Map, NodeName, Phase, Standing, Temporary, Volume, VolumeName};

/// One for each node that was tried.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Obstacles(pub Vec<(NodeName, Obstacle)>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Obstacle {
    NoSuchVolume(VolumeName),
    NoSuchNode(NodeName),
    NodeDown(NodeName),
    NodeClosed(NodeName, Standing),
    NodeHalting(NodeName),
    /// The consumer still has claims on the node that it must leave.
    Leaving(NodeName),
    TooManyClaims,
    /// Two mounts of one request.
    PathsOverlap(PathBuf, PathBuf),
    PathTaken {
        path: PathBuf,
        by: VolumeName,
    },
    /// With the reasons of its first few members.
    Group(GroupName, Vec<Obstacle>),
    Volume(Arc<Volume>, Rule),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Rule {
    Phase(Phase),
    Availability(Availability),
    Temporary(Temporary),
    /// Sharing lets in no second consumer.
    Held,
    HasWriter,
    OnOtherNode(NodeName),
    Pinned(NodeName),
    ReadOnlyVolume,
    ReadOnlyBlock,
    BlockAtPath,
    NeedsBind,
    Full,
    AskedTwice,
    /// The consumer has the volume already, in another way.
    OtherTerms,
    NoPlugin(NodeName),
    PluginNotReady(NodeName),
    WatchdogFails(NodeName),
    NodeFull(NodeName, u64),
    Topology(NodeName, Map),
}

impl Obstacle {
    /// Whether waiting in line could not help.
    pub fn is_permanent(&self) -> bool {
        use Rule::*;
        match self {
            Self::NoSuchNode(_) | Self::TooManyClaims | Self::PathsOverlap(..) => true,
            Self::Volume(_, rule) => {
                matches!(rule, ReadOnlyVolume | ReadOnlyBlock | BlockAtPath | NeedsBind | AskedTwice | Pinned(_))
            }
            _ => false,
        }
    }

    /// Whether a command waits for it to pass, even without `--queue`.
    pub fn is_passing(&self) -> bool {
        match self {
            Self::Volume(_, Rule::PluginNotReady(_) | Rule::WatchdogFails(_)) => true,
            Self::Group(_, members) => members.iter().any(Self::is_passing),
            _ => false,
        }
    }
}
