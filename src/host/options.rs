//! What work on the host takes from the config.

use std::path::{Path, PathBuf};
use std::time::Duration;

#[derive(Clone, Debug)]
pub struct HostOptions {
    /// Directories that berth or a plugin removes things from. No claim's path may overlap one.
    pub reserved: Vec<PathBuf>,
    pub hooks_dir: PathBuf,
    /// For the fence command too.
    pub hook_timeout: Duration,
    pub fence_command: Vec<String>,
    /// The agent's socket, which hooks are told.
    pub socket: PathBuf,
}

impl HostOptions {
    pub fn run_dir(&self) -> &Path {
        self.socket.parent().unwrap_or(Path::new("/"))
    }
}
