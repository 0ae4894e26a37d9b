//! Runs a program for a limited time, apart from the agent, and keeps the end of what it complains of.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStderr, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Resource, Signal, getrlimit, kill_process_group, pidfd_open};

use super::pool;
use crate::limits;

/// Leaves room in a message for what is said around it.
const TAIL_BYTES: usize = limits::MESSAGE_BYTES / 2;
/// How often to look for the child's end on a kernel that cannot announce it.
const GLANCE: Duration = Duration::from_millis(20);

pub struct Ending {
    /// `None` if it was killed at the time limit.
    pub status: Option<ExitStatus>,
    pub last_words: String,
}

pub fn run(command: &mut Command, limit: Duration) -> io::Result<Ending> {
    let mut child = isolate(command).stdin(Stdio::null()).stderr(Stdio::piped()).spawn()?;
    let mut errors = Errors { pipe: child.stderr.take(), tail: Vec::new() };
    let status = wait(&mut child, &mut errors, limit);
    if !matches!(status, Ok(Some(_))) {
        let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
        if !matches!(wait(&mut child, &mut errors, limits::KILL_TIMEOUT), Ok(Some(_))) {
            let _ = pool::spawn("reaper", Box::new(move || drop(child.wait())));
        }
    }
    Ok(Ending { status: status?, last_words: errors.finish() })
}

fn isolate(command: &mut Command) -> &mut Command {
    for name in ["NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID", "CREDENTIALS_DIRECTORY"] {
        command.env_remove(name);
    }
    command.current_dir("/").process_group(0).stdout(Stdio::null());
    // SAFETY: the closure makes plain system calls only, and the descriptors stay open until the exec.
    unsafe {
        command.pre_exec(|| {
            close_from(3, libc::CLOSE_RANGE_CLOEXEC);
            Ok(())
        })
    }
}

/// Closes every descriptor but `kept`, which it gives under a new number.
///
/// # Safety
/// Only for a forked child that uses none of them afterwards.
pub unsafe fn close_all_but(kept: RawFd) -> BorrowedFd<'static> {
    // SAFETY: by this function's own contract, and nothing closes descriptor 0 afterwards.
    unsafe {
        libc::dup2(kept, 0);
        close_from(1, 0);
        BorrowedFd::borrow_raw(0)
    }
}

/// # Safety
/// Without `CLOSE_RANGE_CLOEXEC`, nothing may use these descriptors afterwards.
unsafe fn close_from(first: libc::c_int, flags: libc::c_uint) {
    // SAFETY: these calls take numbers only.
    unsafe {
        if libc::syscall(libc::SYS_close_range, first, libc::c_uint::MAX, flags) == 0 {
            return;
        }
        // Linux before 5.11. Numbers are handed out lowest first, so none of ours is near the cap.
        let end = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(1 << 16) as libc::c_int;
        for descriptor in first..end {
            if flags == 0 {
                libc::close(descriptor)
            } else {
                libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC)
            };
        }
    }
}

/// Waits for the child itself, not for the end of its output, which a daemon may hold open.
fn wait(child: &mut Child, errors: &mut Errors, limit: Duration) -> io::Result<Option<ExitStatus>> {
    let (started, handle) = (Instant::now(), pidfd_open(Pid::from_child(child), PidfdFlags::empty()).ok());
    loop {
        let (status, left) = (child.try_wait()?, limit.saturating_sub(started.elapsed()));
        if status.is_some() || left.is_zero() {
            return Ok(status);
        }
        let sources = [handle.as_ref().map(AsFd::as_fd), errors.pipe.as_ref().map(AsFd::as_fd)];
        let mut sources: Vec<_> = sources.iter().flatten().map(|source| PollFd::new(source, PollFlags::IN)).collect();
        let pause = Timespec::try_from(if handle.is_some() { left } else { left.min(GLANCE) }).ok();
        let _ = poll(&mut sources, pause.as_ref());
        errors.read_some();
    }
}

struct Errors {
    /// `None` once every writer has closed it.
    pipe: Option<ChildStderr>,
    tail: Vec<u8>,
}

impl Errors {
    /// Never waits. Whether there may be more.
    fn read_some(&mut self) -> bool {
        let Some(pipe) = &mut self.pipe else { return false };
        if poll(&mut [PollFd::new(pipe, PollFlags::IN)], Some(&Timespec::default())) != Ok(1) {
            return false;
        }
        let mut buffer = [0; 4096];
        match pipe.read(&mut buffer).ok().and_then(|count| buffer.get(..count)) {
            Some([]) | None => self.pipe = None,
            Some(bytes) => self.tail.extend(bytes),
        }
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
        true
    }

    fn finish(mut self) -> String {
        // What a full pipe holds, and its end; a daemon could write for ever.
        let _ = (0..=16).all(|_| self.read_some());
        if let Some(pipe) = self.pipe {
            // A daemon still has it, and would die of SIGPIPE. This reader lasts as long as it does, even past us.
            let mut reader = Command::new("/bin/sh");
            let _ =
                isolate(&mut reader).args(["-c", "exec 3<&0; cat <&3 &"]).stdin(pipe).stderr(Stdio::null()).status();
        }
        String::from_utf8_lossy(&self.tail).trim().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const AMPLE: Duration = Duration::from_secs(120);

    fn shell(script: &str, limit: Duration) -> Ending {
        run(Command::new("sh").args(["-c", script]), limit).unwrap()
    }

    #[test]
    fn keeps_the_end_of_a_flood() {
        let ending = shell("head -c 1000000 /dev/zero >&2; echo the reason >&2; exit 3", AMPLE);
        assert_eq!(ending.status.and_then(|status| status.code()), Some(3));
        assert!(ending.last_words.ends_with("the reason") && ending.last_words.len() <= TAIL_BYTES);
    }

    #[test]
    fn ends_at_the_time_limit() {
        assert_eq!(shell("sleep 600", Duration::from_millis(50)).status, None);
    }

    #[test]
    fn inherits_no_descriptor() {
        let leaky = rustix::io::dup(io::stdin()).unwrap();
        let script = format!("[ ! -e /proc/$$/fd/{} ]", std::os::fd::AsRawFd::as_raw_fd(&leaky));
        assert!(shell(&script, AMPLE).status.unwrap().success());
    }

    #[test]
    fn a_daemon_is_not_waited_for_and_can_still_write() {
        let dir = tempfile::tempdir().unwrap();
        let [go, done] = ["go", "done"].map(|name| dir.path().join(name));
        let daemon =
            format!("until [ -e {go:?} ]; do sleep 0.05; done; head -c 200000 /dev/zero >&2 && touch {done:?}");
        assert!(shell(&format!("({daemon}) &"), AMPLE).status.unwrap().success());
        std::fs::write(go, "").unwrap();
        assert!(shell(&format!("until [ -e {done:?} ]; do sleep 0.05; done"), AMPLE).status.is_some());
    }
}
