//! The machine changes under berth: paths move, others mount, and consumers keep what `umount` does not see.

mod paths;
mod processes;
mod read_only;
mod users;

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

/// A process in a mount namespace of its own, as a container or a sandboxed service has.
struct Sandbox(Child);

impl Sandbox {
    /// Returns once `script` has run in it.
    fn start(propagation: &str, script: &str) -> Self {
        let mut command = Command::new("unshare");
        command.args([
            "--mount",
            "--propagation",
            propagation,
            "sh",
            "-ec",
            &format!("{script}; echo ready; exec cat"),
        ]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert_eq!(line, "ready\n", "{script}");
        Self(child)
    }

    /// `path` as it sees it.
    fn at(&self, path: &Path) -> PathBuf {
        format!("/proc/{}/root{}", self.0.id(), path.display()).into()
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
