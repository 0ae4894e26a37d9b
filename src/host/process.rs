//! Tells a process from any later one with the same id.

use std::fs;
use std::io::ErrorKind;

use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open, pidfd_send_signal};

use crate::model::Process;

/// The kernel's id for this boot.
pub fn boot_id() -> Result<String, String> {
    const FILE: &str = "/proc/sys/kernel/random/boot_id";
    let id = fs::read_to_string(FILE).map_err(|error| format!("cannot read {FILE}: {error}; is /proc mounted?"))?;
    Ok(id.trim().into())
}

/// The running process with this id.
pub fn process(pid: u32) -> Result<Process, String> {
    let started = start_time(pid)?.ok_or_else(|| format!("no process {pid} is running where the agent can see it"))?;
    Ok(Process { pid, started, boot: boot_id()? })
}

/// The process that had this line of `/proc/PID/stat`.
pub fn from_stat(line: &str, boot: &str) -> Option<Process> {
    let pid = line.split(' ').next()?.parse().ok()?;
    Some(Process { pid, started: parse(line)??, boot: boot.into() })
}

/// Whether it still runs. If it does and `terminate` is set, it gets SIGTERM.
pub fn check(process: &Process, terminate: bool) -> Result<bool, String> {
    let Some(pid) = i32::try_from(process.pid).ok().and_then(Pid::from_raw) else { return Ok(false) };
    // Opened before the check, it cannot come to mean a later process.
    let handle = terminate.then(|| pidfd_open(pid, PidfdFlags::empty()));
    if boot_id()? != process.boot || start_time(process.pid)? != Some(process.started) {
        return Ok(false);
    }
    let sent = match handle {
        Some(Ok(handle)) => pidfd_send_signal(handle, Signal::TERM),
        Some(Err(_)) => kill_process(pid, Signal::TERM),
        None => Ok(()),
    };
    match sent {
        Ok(()) => Ok(true),
        Err(Errno::SRCH) => Ok(false),
        Err(error) => Err(format!("cannot signal process {}: {error}; stop it yourself", process.pid)),
    }
}

/// `None` if it has ended.
fn start_time(pid: u32) -> Result<Option<u64>, String> {
    let file = format!("/proc/{pid}/stat");
    match fs::read(&file) {
        Ok(line) => parse(&String::from_utf8_lossy(&line)).ok_or_else(|| format!("{file} has an unknown form")),
        Err(error) if error.kind() == ErrorKind::NotFound || error.raw_os_error() == Some(libc::ESRCH) => Ok(None),
        Err(error) => Err(format!("cannot read {file}: {error}")),
    }
}

/// Fields 3, 20 and 22 of proc_pid_stat(5). Field 2 is a name, which can hold any character.
fn parse(line: &str) -> Option<Option<u64>> {
    let mut fields = line.rsplit_once(") ")?.1.split(' ');
    let (state, threads, started) = (fields.next()?, fields.nth(16)?, fields.nth(1)?.parse().ok()?);
    // A process whose first thread has exited reads as a zombie while the others work on.
    let ended = matches!(state, "Z" | "X") && matches!(threads, "0" | "1");
    Some((!ended).then_some(started))
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    use super::*;

    #[test]
    fn a_name_cannot_pass_for_other_fields() {
        let line = |state, threads| format!("9 (a) Z 1) {state} 1 9 9 0 -1 0 0 0 0 0 0 0 0 0 20 0 {threads} 0 4711 0");
        let parsed = [line("S", 1), line("Z", 1), line("Z", 2), "9 (a".into()].map(|line| parse(&line));
        assert_eq!(parsed, [Some(Some(4711)), Some(None), Some(Some(4711)), None]);
    }

    #[test]
    fn only_the_very_process_is_signalled() {
        let mut child = Command::new("sleep").arg("600").spawn().unwrap();
        let found = process(child.id()).unwrap();
        assert_eq!(check(&Process { started: found.started + 1, ..found.clone() }, true), Ok(false));
        assert_eq!(check(&Process { boot: "earlier".into(), ..found.clone() }, true), Ok(false));
        assert_eq!(check(&found, true), Ok(true));
        assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGTERM));
        assert_eq!(check(&found, false), Ok(false));
    }
}
