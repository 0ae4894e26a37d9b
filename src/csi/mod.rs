//! The caller's side of CSI: threads that each make one try of a call, and say how it ended.

mod metrics;

pub use metrics::CallMetrics;
