//! What berth does to the machine itself: mounts, hooks and secrets, on threads that are allowed to hang.

mod bind_notes;
mod binds;
mod child;
mod covers;
mod fault;
mod filesystems;
mod hook_notes;
mod hooks;
mod liveness_probe;
mod looks;
mod mount_group;
pub mod mount_table;
mod mounts;
mod options;
mod paths;
mod pool;
mod process;
mod resource_limits;
mod secrets;
mod sink;
mod steps;
mod targets;
mod users;
mod watcher;

pub use binds::is_visible;
pub use hooks::{check_fence_command, path_variables};
pub use options::HostOptions;
pub use paths::{make_dirs, open_without_atime};
pub use pool::Pool;
pub use process::process;
pub use resource_limits::ResourceLimits;
pub use secrets::{Resolved, Seal, Secrets, text as check_secret};
pub use sink::Sink;
pub use steps::Host;
