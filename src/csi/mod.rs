//! The caller's side of CSI: threads that each make one try of a call, and say how it ended.

mod calls;
mod connection;
mod fault;
mod handshake;
mod metrics;
mod plugins;
mod replies;
mod requests;
mod scrub;

pub use metrics::CallMetrics;
pub use plugins::Plugins;
