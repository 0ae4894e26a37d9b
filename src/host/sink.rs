//! The way back to the engine.

use std::sync::Arc;

use crate::model::WorkEvent;

/// Where threads deliver their results. It must not block.
pub type Sink = Arc<dyn Fn(WorkEvent) + Send + Sync>;
