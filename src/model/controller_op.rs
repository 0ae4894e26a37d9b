//! Controller calls as assignments: the manager writes one into a record, and the node it names makes it.

use serde::{Deserialize, Serialize};

use super::{NodeName, OpId, Serial, Unknown, is_default};

/// Which call to make. The rest of the request is in the record that holds the order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OpKind {
    /// Creates a volume or snapshot, or validates a volume that is being registered.
    Create,
    Delete,
    Attach(NodeName),
    Detach(NodeName),
    /// Carries out the pending change with this id.
    Expand(Serial),
    Modify(Serial),
}

impl OpKind {
    /// Whether the outcome would depend on which of the two reaches the plugin last.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        match (self, other) {
            _ if self == other => false,
            (Self::Delete, _) | (_, Self::Delete) | (Self::Modify(_), Self::Modify(_)) => true,
            (Self::Attach(up), Self::Detach(down)) | (Self::Detach(down), Self::Attach(up)) => up == down,
            _ => false,
        }
    }
}

/// The sender repeats the call by itself until it is done, refused or withdrawn, so retries write nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ControllerOp {
    pub id: OpId,
    #[serde(rename = "errand")]
    pub op_kind: OpKind,
    pub sender: NodeName,
    /// For how many milliseconds a call can still be under way after its sender has fallen silent.
    pub timeout_ms: u64,
    /// No longer wanted. It stays, and holds back any opposite call, until its sender is known to have stopped.
    #[serde(default, skip_serializing_if = "is_default")]
    pub withdrawn: bool,
    #[serde(flatten)]
    pub unknown: Unknown,
}
