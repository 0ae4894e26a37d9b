//! What the API needs from the agent around it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::events::EventLog;
use crate::csi::CallMetrics;
use crate::host::Secrets;
use crate::model::{Answer, Ask, NodeName, View, WaitOptions};

/// Called once, on the engine thread, so it must be quick.
pub type Responder = Box<dyn FnOnce(Answer, &dyn View) + Send>;

/// The engine has as many requests in hand as it takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Overloaded;

/// Counts the clients that wait for an answer.
#[derive(Clone, Default)]
pub struct Places(Arc<AtomicUsize>);

/// It is free again once it is dropped.
pub struct Place(Arc<AtomicUsize>);

impl Places {
    /// Fails if `most` are taken.
    pub fn take(&self, most: usize) -> Result<Place, Overloaded> {
        let ahead = self.0.fetch_add(1, Ordering::Relaxed);
        let place = Place(self.0.clone());
        if ahead < most { Ok(place) } else { Err(Overloaded) }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Why a reading of the config and the manifests has not had its whole effect.
pub enum ReloadError {
    WrongFile(String),
    NeedsRestart(String),
}

/// Called once, when what was read is on its way to the engine.
pub type Reloaded = Box<dyn FnOnce(Result<(), ReloadError>) + Send>;

/// The way to the engine. No method may block.
pub trait Gateway: Send + Sync {
    fn submit(&self, ask: Ask, wait_options: WaitOptions, respond: Responder) -> Result<(), Overloaded>;
    fn reload(&self, then: Reloaded) -> Result<(), Overloaded>;
    fn secrets_changed(&self);
}

/// All that the API serves from.
#[derive(Clone)]
pub struct Backend {
    pub node: NodeName,
    pub gateway: Arc<dyn Gateway>,
    pub secrets: Arc<Secrets>,
    pub calls: Arc<CallMetrics>,
    pub events: Arc<EventLog>,
}

/// The release and the commit that it was built from.
pub const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (commit ", env!("BERTH_COMMIT"), ")");
