//! Runs the few programs that the plugin relies on.

use std::env;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use grpcio::RpcStatusCode;

use super::fault::{Context, PluginError, Result, fault};
use crate::limits::MESSAGE_BYTES;

/// Init systems and `sudo` often leave these off `PATH`.
const SYSTEM_DIRS: [&str; 6] = ["/usr/local/sbin", "/usr/sbin", "/sbin", "/usr/local/bin", "/usr/bin", "/bin"];

pub fn find(name: &str) -> Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path)
        .filter(|dir| dir.is_absolute())
        .chain(SYSTEM_DIRS.map(PathBuf::from))
        .map(|dir| dir.join(name))
        .find(|file| file.metadata().is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0))
        .ok_or_else(|| {
            let package = if name.contains("xfs") { "xfsprogs" } else { "e2fsprogs" };
            fault!(FAILED_PRECONDITION, "{name} is neither on PATH nor in an sbin directory; install {package}")
        })
}

/// `paths` are absolute, so none can pass for an option.
pub fn run(name: &str, options: &[&str], paths: &[&Path]) -> Result<()> {
    run_allowing(name, options, paths, 0)
}

/// As `run`, for a program whose exit codes up to `highest` all mean success.
pub fn run_allowing(name: &str, options: &[&str], paths: &[&Path], highest: i32) -> Result<()> {
    let program = find(name)?;
    // A process group of its own, so that Ctrl-C on the agent does not stop a resize halfway.
    let mut command = Command::new(&program);
    command.args(options).args(paths).env("LC_ALL", "C").stdin(Stdio::null()).process_group(0);
    let output = command.output().context("run", &program)?;
    if output.status.code().is_some_and(|code| code <= highest) {
        return Ok(());
    }
    let said: Vec<u8> = output.stderr.into_iter().chain(output.stdout).take(MESSAGE_BYTES / 2).collect();
    let said = String::from_utf8_lossy(&said).split_whitespace().collect::<Vec<_>>().join(" ");
    // Trying again would not help with that.
    let code =
        if said.contains("Permission denied") { RpcStatusCode::FAILED_PRECONDITION } else { RpcStatusCode::INTERNAL };
    Err(PluginError { code, message: format!("{name} failed ({}): {said}", output.status) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_carries_what_the_program_said() {
        let script = ["-c", "echo no space >&2; exit 3"];
        assert_eq!(run("sh", &script, &[]).unwrap_err().message, "sh failed (exit status: 3): no space");
        assert_eq!(run_allowing("sh", &script, &[], 3), Ok(()));
        let denied = run("sh", &["-c", "echo mkfs: x: Permission denied; exit 1"], &[]).unwrap_err();
        assert_eq!(denied.code, RpcStatusCode::FAILED_PRECONDITION);
        assert!(run("mkfs.none", &[], &[]).unwrap_err().message.contains("mkfs.none is neither on PATH"));
    }
}
