//! What is true of the whole node.

use std::path::PathBuf;
use std::time::Duration;

use crate::model::{Id, NodeName};

pub struct Machine {
    pub name: NodeName,
    pub id: Id,
    pub session: Id,
    pub boot: String,
    pub can_bind: bool,
    pub claims_dir: PathBuf,
    pub hook_timeout: Duration,
    pub in_cluster: bool,
    /// Until it has read its assignments, a node neither brings up nor takes down.
    pub synced: bool,
    pub halting: bool,
    /// The agent is about to end, and leaves its mounts up.
    pub stopping: bool,
    /// False once a shutdown is forced.
    pub waits_for_containers: bool,
    pub fence: Option<Id>,
    /// `None` if it has no watchdog.
    pub watchdog: Option<WatchdogState>,
}

/// What may be done with the volumes that need a watchdog.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WatchdogState {
    /// They stay as they are, and none comes up.
    Unarmed,
    Armed,
    /// The lease has run out. They are taken down, or the machine resets.
    Expiring,
}
