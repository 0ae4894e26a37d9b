//! The steps that a node can take for one volume or snapshot.

use crate::model::{Id, Name};

/// A volume has at most two targets on a node: one that can be written and one that cannot.
pub type ReadOnly = bool;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// A client's question, by the client's number.
    Query(u64),
    /// A controller call, by the id of its order.
    Order(Id),
    Stage,
    Unstage,
    SweepStage,
    Publish(ReadOnly),
    Unpublish(ReadOnly),
    SweepTarget(ReadOnly),
    /// Checks a target that no bind vouches for yet.
    Inspect(ReadOnly),
    NodeExpand,
    /// Checks that the binds are alive.
    Verify,
    /// A step for this consumer alone.
    For(Name, Chore),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chore {
    Cover,
    Uncover,
    Bind,
    Unbind,
    CheckProcess,
    Terminate,
}

impl Step {
    pub fn is_for(&self, consumer: &Name) -> bool {
        matches!(self, Self::For(name, _) if name == consumer)
    }

    /// Whether it touches the storage, which a node that may have been fenced must not.
    pub fn needs_lease(&self) -> bool {
        matches!(self, Self::Order(_) | Self::Stage | Self::Publish(_) | Self::NodeExpand)
    }

    /// Whether it only undoes what this node has done.
    pub fn is_teardown(&self) -> bool {
        match self {
            Self::Unstage | Self::SweepStage | Self::Unpublish(_) | Self::SweepTarget(_) | Self::Verify => true,
            Self::For(_, chore) => !matches!(chore, Chore::Cover | Chore::Bind),
            _ => false,
        }
    }

    /// Whether it concerns the staging path or a target.
    pub fn is_on_plugin_paths(&self) -> bool {
        !matches!(self, Self::Query(_) | Self::Order(_) | Self::Verify | Self::For(..))
    }
}
