//! Quiescing: consumers that their `@snapshot` hooks pause while a snapshot is cut.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{ConsumerName, Failure, NodeName, Serial, Unknown, VolumeName, is_default};

/// In a snapshot's record, the consumers that are to be paused for as long as this stands there.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pause {
    pub serial: Serial,
    pub consumers: Vec<(NodeName, ConsumerName)>,
    /// All are paused, and the create call may have been sent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_granted: bool,
    /// The plugin has answered. The nodes resume their consumers, and say whether they were still paused.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_cut: bool,
}

impl Pause {
    pub fn consumers_on<'a>(&'a self, node: &'a NodeName) -> impl Iterator<Item = &'a ConsumerName> {
        self.consumers.iter().filter(move |(on, _)| on == node).map(|(_, consumer)| consumer)
    }
}

/// What a node says of its part in a [`Pause`], once it has something to say.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PauseProgress {
    /// None of its consumers has the hook.
    NoHooks,
    Paused,
    /// They stayed paused until the node learned of the cut.
    HeldToTheEnd,
    /// They were resumed early, because the node has lost its lease or its agent is stopping.
    Interrupted,
    Failed(Box<Failure>),
}

/// A consumer that may have had its `before`, and has not had its `after`. It is stored ahead of the `before`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PausedConsumer {
    pub consumer: ConsumerName,
    /// What the hook was told.
    pub mounts: Vec<(VolumeName, PathBuf)>,
    pub boot: String,
    #[serde(flatten)]
    pub unknown: Unknown,
}
