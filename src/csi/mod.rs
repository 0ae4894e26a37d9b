//! The caller's side of CSI: threads that each make one try of a call, and say how it ended.

mod advice;
mod calls;
mod clock;
mod connection;
mod encodings;
mod fault;
mod handshake;
mod metrics;
mod plugins;
mod replies;
mod requests;
mod scrub;

pub use clock::start_of_time;
pub use metrics::CallMetrics;
pub use plugins::Plugins;
pub use scrub::{REDACTED, Scrubber, names_a_secret};
