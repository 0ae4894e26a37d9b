//! The steps that a node can take for one volume or snapshot, and what can come of one.

use std::time::Duration;

use crate::model::{ConsumerName, Failure, OpId};

/// A volume has at most two targets on a node: one that can be written and one that cannot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    ReadWrite,
    ReadOnly,
}

impl Mode {
    pub const BOTH: [Self; 2] = [Self::ReadWrite, Self::ReadOnly];

    pub fn of(read_only: bool) -> Self {
        if read_only { Self::ReadOnly } else { Self::ReadWrite }
    }
}

/// A path where the plugin mounts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Staging,
    Target(Mode),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// A client's question, by the client's number.
    Query(u64),
    Controller(OpId),
    /// NodeStageVolume or NodePublishVolume.
    Mount(Place),
    /// NodeUnstageVolume or NodeUnpublishVolume.
    Unmount(Place),
    /// Checks that the plugin has left nothing mounted, and removes the directory.
    RemoveDir(Place),
    /// Checks that a target is mounted, where no bind proves it yet.
    Inspect(Mode),
    NodeExpand,
    /// Checks that the binds are alive.
    Verify,
    /// A step for this consumer alone.
    For(ConsumerName, BindStep),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BindStep {
    Cover,
    Uncover,
    Bind,
    Unbind,
    CheckProcess,
    Terminate,
}

impl Step {
    pub const STAGE: Self = Self::Mount(Place::Staging);

    pub fn publish(mode: Mode) -> Self {
        Self::Mount(Place::Target(mode))
    }

    pub fn is_for(&self, consumer: &ConsumerName) -> bool {
        matches!(self, Self::For(name, _) if name == consumer)
    }

    /// Whether it touches the storage, which a node that may have been fenced must not.
    pub fn needs_lease(&self) -> bool {
        matches!(self, Self::Controller(_) | Self::Mount(_) | Self::NodeExpand)
    }

    /// Whether it only undoes what this node has done.
    pub fn is_teardown(&self) -> bool {
        match self {
            Self::Unmount(_) | Self::RemoveDir(_) | Self::Verify => true,
            Self::For(_, step) => !matches!(step, BindStep::Cover | BindStep::Bind),
            _ => false,
        }
    }

    /// Whether it concerns the staging path or a target.
    pub fn is_on_plugin_paths(&self) -> bool {
        !matches!(self, Self::Query(_) | Self::Controller(_) | Self::Verify | Self::For(..))
    }
}

/// What a step's outcome means for the next try.
pub enum StepResult {
    Done,
    /// The mount table has still to confirm it, or nothing was sent. Its count of attempts is kept.
    Undecided,
    /// It is taken again, with pauses up to this long.
    Poll(Duration),
    /// This step, which may be an earlier one than was taken, has failed.
    Failed {
        step: Step,
        failure: Failure,
        given_up: bool,
    },
    /// These consumers have lost their mounts, each for this reason.
    Lost(Vec<(ConsumerName, String)>),
}

impl StepResult {
    pub fn failed(step: Step, failure: Failure) -> Self {
        Self::Failed { step, given_up: failure.is_final(), failure }
    }
}
