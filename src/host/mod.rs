//! What berth does to the machine itself: mounts, hooks and secrets, on threads that are allowed to hang.

pub mod mount_table;
mod secrets;

use std::sync::Arc;

pub use secrets::{Resolved, Seal, Secrets};

use crate::model::WorkNews;

/// Where threads deliver their news. It must not block.
pub type Sink = Arc<dyn Fn(WorkNews) + Send + Sync>;
