//! What the API needs from the agent around it.

use std::sync::Arc;

use super::events::EventLog;
use crate::csi::CallMetrics;
use crate::host::Secrets;
use crate::model::{Answer, Ask, NodeName, View, WaitOptions};

/// Called once, on the engine thread, so it must be quick.
pub type Responder = Box<dyn FnOnce(Answer, &dyn View) + Send>;

/// The engine has as many requests in hand as it takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Overloaded;

/// The way to the engine. Neither method may block.
pub trait Gateway: Send + Sync {
    fn submit(&self, ask: Ask, wait_options: WaitOptions, respond: Responder) -> Result<(), Overloaded>;
    fn secrets_changed(&self);
}

/// All that the API serves from.
pub struct Backend {
    pub node: NodeName,
    pub gateway: Arc<dyn Gateway>,
    pub secrets: Arc<Secrets>,
    pub calls: Arc<CallMetrics>,
    pub events: Arc<EventLog>,
}

/// The release and the commit that it was built from.
pub const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (commit ", env!("BERTH_COMMIT"), ")");
