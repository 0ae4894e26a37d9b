//! What is stored for a container engine, Docker or Podman: its names for volumes, and its counts of mounts.

use serde::{Deserialize, Serialize};

use super::{ConsumerName, NodeName, Unknown, VolumeName, VolumeSpec, is_default};

/// What the engine of one node calls a volume. An engine sees no volume that it has no alias for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alias {
    pub node: NodeName,
    /// Any text, and never part of a path.
    pub name: String,
    /// The engine made the volume under this name, and no manifest has declared it since. So Remove deletes it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub owns_volume: bool,
    #[serde(flatten)]
    pub unknown: Unknown,
}

/// Marks a claim as an engine's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ContainerUse {
    /// The name of the alias that it was asked for by.
    pub alias: String,
    /// Mount calls that were answered, less Unmount calls. Zero until the first is answered.
    pub mounts: u32,
    /// No container outlasts a reboot, and no engine says so.
    pub boot: String,
    #[serde(flatten)]
    pub unknown: Unknown,
}

impl ContainerUse {
    pub fn new(alias: String, boot: String) -> Self {
        Self { alias, mounts: 0, boot, unknown: Unknown::new() }
    }

    pub fn mounts_in(&self, boot: &str) -> u32 {
        if self.boot == boot { self.mounts } else { 0 }
    }
}

/// Aliases and claims are those of the node that asks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DockerRequest {
    /// The volume is called `substitute` if it cannot be called `name`.
    Create {
        name: String,
        substitute: VolumeName,
        spec: Box<VolumeSpec>,
    },
    /// Shows the engine a volume that exists.
    Alias {
        name: String,
        volume: VolumeName,
    },
    Remove {
        name: String,
    },
    Count {
        consumer: ConsumerName,
        mounts: u32,
    },
    /// The engine's last Unmount: its container has stopped.
    Release {
        consumer: ConsumerName,
    },
    /// A manifest declares the volume, so no engine may delete it any more.
    Disown {
        volume: VolumeName,
    },
}
