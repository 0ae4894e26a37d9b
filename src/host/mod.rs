//! What berth does to the machine itself: mounts, hooks and secrets, on threads that are allowed to hang.

mod binds;
mod child;
mod covers;
mod fault;
mod hooks;
pub mod mount_table;
mod mounts;
mod paths;
mod pool;
mod process;
mod pulse;
mod secrets;
mod steps;
mod watcher;

use std::sync::Arc;

pub use hooks::path_variables;
pub use paths::make_dirs;
pub use pool::Pool;
pub use process::process;
pub use secrets::{Resolved, Seal, Secrets, text as check_secret};
pub use steps::{Host, HostOptions};

use crate::model::WorkNews;

/// Where threads deliver their news. It must not block.
pub type Sink = Arc<dyn Fn(WorkNews) + Send + Sync>;
