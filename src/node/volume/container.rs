//! What a node knows of the container behind an engine's claim.

use crate::model::{Claim, Intent, Serial};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Container {
    /// The claim is not an engine's, or the engine has not been given the path yet.
    #[default]
    Absent,
    /// Each has the serial of the claim that it was learned under.
    Running(Serial),
    Stopped(Option<Serial>),
}

impl Container {
    pub fn follow(&mut self, claim: &Claim, boot: &str) {
        // The record lags behind an Unmount while etcd or the state disk is away.
        if claim.intent == Intent::Release || *self == Self::Stopped(Some(claim.serial)) {
            return;
        }
        *self = match &claim.container {
            Some(container) if container.boot != boot => Self::Stopped(Some(claim.serial)),
            Some(container) if container.mounts > 0 => Self::Running(claim.serial),
            _ => Self::Absent,
        };
    }

    /// The engine has sent its last Unmount.
    pub fn stop(&mut self) {
        match *self {
            Self::Absent => *self = Self::Stopped(None),
            Self::Running(serial) => *self = Self::Stopped(Some(serial)),
            Self::Stopped(_) => {}
        }
    }

    pub fn is_running(self) -> bool {
        matches!(self, Self::Running(_))
    }

    pub fn has_stopped(self) -> bool {
        matches!(self, Self::Stopped(_))
    }
}
