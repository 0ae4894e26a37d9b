//! Asks a FUSE or network mount whether it is alive. The mount table cannot tell.
//!
//! A child process asks. A request that a FUSE server has taken and does not answer outlasts even SIGKILL, so a
//! thread of ours would keep the agent from exiting.

use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::fs::{CWD, fstatfs, statfs};
use rustix::io::Errno;
use rustix::mount::{OpenTreeFlags, open_tree};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, set_parent_process_death_signal, waitpid};

use super::child;
use super::mount_table::Mount;
use crate::limits;

const DEATHS: [Errno; 3] = [Errno::NOTCONN, Errno::STALE, Errno::CONNABORTED];

/// Whether a mount has a server that can die under it.
pub fn is_mortal(mount: &Mount) -> bool {
    let family = mount.fs_type.split('.').next().unwrap_or_default();
    matches!(family, "fuse" | "fuseblk" | "virtiofs" | "nfs" | "nfs4" | "cifs" | "smb3" | "ceph" | "9p" | "lustre")
}

#[derive(Default)]
pub struct LivenessProbe {
    /// Children that were killed and have not ended yet, by the path they asked about.
    hung: Mutex<Vec<(CString, Pid)>>,
}

impl LivenessProbe {
    /// The error that shows the mount to be dead. One that hangs is not: its server may come back.
    pub fn death(&self, point: &Path) -> Option<Errno> {
        let point = CString::new(point.as_os_str().as_bytes()).ok()?;
        if self.reap() >= limits::HUNG_PULSES || self.hung.lock().iter().any(|(hung, _)| *hung == point) {
            return None;
        }
        let child = ask(&point)?;
        let (started, mut pause) = (Instant::now(), Duration::from_millis(2));
        while started.elapsed() < limits::LIVENESS_TIMEOUT {
            thread::sleep(pause);
            if let Some((_, status)) = waitpid(Some(child), WaitOptions::NOHANG).ok()? {
                return DEATHS.into_iter().find(|death| status.exit_status() == Some(death.raw_os_error()));
            }
            pause *= 2;
        }
        let _ = kill_process(child, Signal::KILL);
        self.hung.lock().push((point, child));
        None
    }

    /// Collects the children that have ended, and counts the rest.
    pub fn reap(&self) -> usize {
        let mut hung = self.hung.lock();
        hung.retain(|(_, child)| matches!(waitpid(Some(*child), WaitOptions::NOHANG), Ok(None)));
        hung.len()
    }
}

/// Starts a child whose exit status is the error number of a `statfs`.
fn ask(point: &CStr) -> Option<Pid> {
    // SAFETY: the child makes plain system calls and exits. It allocates nothing, takes no lock and never returns.
    match unsafe { libc::fork() } {
        0 => {
            let _ = set_parent_process_death_signal(Some(Signal::KILL));
            // SAFETY: nothing in the child uses a descriptor that it inherited. The state lock is one of them.
            unsafe { child::close_all() };
            // Waiting on a detached copy keeps no mount busy.
            let answer = match open_tree(CWD, point, OpenTreeFlags::OPEN_TREE_CLONE) {
                Ok(copy) => fstatfs(copy),
                Err(_) => statfs(point),
            };
            // SAFETY: unlike `exit`, this runs none of the parent's handlers.
            unsafe { libc::_exit(answer.err().map_or(0, Errno::raw_os_error)) }
        }
        child => Pid::from_raw(child.max(0)),
    }
}
