//! Asks a FUSE or network mount whether it is alive, and how full. The mount table cannot tell.
//!
//! A child process asks. A request that a FUSE server has taken and does not answer outlasts even SIGKILL, so a
//! thread of ours would keep the agent from exiting.

use std::ffi::{CStr, CString};
use std::io::{self, PipeReader, Read};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::fs::{CWD, StatVfs, StatVfsMountFlags, fstatvfs, statvfs};
use rustix::io::Errno;
use rustix::mount::{OpenTreeFlags, open_tree};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, set_parent_process_death_signal, waitpid};

use super::child;
use super::mount_table::Mount;
use crate::limits;
use crate::model::Usage;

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

/// What `statfs` says.
#[derive(Clone, Copy)]
pub struct Figures {
    pub bytes: Usage,
    pub inodes: Usage,
    pub read_only: bool,
}

impl Figures {
    pub fn of(found: &StatVfs) -> Self {
        Self::from_numbers(numbers(found))
    }

    fn from_numbers([block, blocks, free, available, files, free_files, flags]: Numbers) -> Self {
        let [total, free, available] = [blocks, free, available].map(|count| count.saturating_mul(block));
        Self {
            bytes: Usage { total, used: total.saturating_sub(free), available },
            inodes: Usage { total: files, used: files.saturating_sub(free_files), available: free_files },
            read_only: flags & StatVfsMountFlags::RDONLY.bits() != 0,
        }
    }
}

/// The figures on their way from the child.
type Numbers = [u64; 7];

fn numbers(found: &StatVfs) -> Numbers {
    [found.f_frsize, found.f_blocks, found.f_bfree, found.f_bavail, found.f_files, found.f_ffree, found.f_flag.bits()]
}

pub enum Liveness {
    Answered(Figures),
    Dead(Errno),
    /// With an error that may pass.
    Failed(Errno),
    /// It is not dead: its server may come back.
    Silent,
    NotAsked,
}

impl LivenessProbe {
    pub fn ask(&self, point: &Path, limit: Duration) -> Liveness {
        let Ok(point) = CString::new(point.as_os_str().as_bytes()) else { return Liveness::NotAsked };
        let hung = self.reap();
        if self.hung.lock().iter().any(|(hung, _)| *hung == point) {
            return Liveness::Silent;
        }
        let Some((child, answer)) = (hung < limits::HUNG_PULSES).then(|| start_child(&point)).flatten() else {
            return Liveness::NotAsked;
        };
        let (started, mut pause) = (Instant::now(), Duration::from_millis(2));
        while started.elapsed() < limit {
            thread::sleep(pause);
            match waitpid(Some(child), WaitOptions::NOHANG) {
                Ok(Some((_, status))) => return conclude(status.exit_status(), answer),
                Ok(None) => pause = (pause * 2).min(limits::LIVENESS_TIMEOUT / 2),
                Err(_) => return Liveness::NotAsked,
            }
        }
        let _ = kill_process(child, Signal::KILL);
        self.hung.lock().push((point, child));
        Liveness::Silent
    }

    /// The error that shows the mount to be dead.
    pub fn death(&self, point: &Path) -> Option<Errno> {
        if let Liveness::Dead(error) = self.ask(point, limits::LIVENESS_TIMEOUT) { Some(error) } else { None }
    }

    /// Collects the children that have ended, and counts the rest.
    pub fn reap(&self) -> usize {
        let mut hung = self.hung.lock();
        hung.retain(|(_, child)| matches!(waitpid(Some(*child), WaitOptions::NOHANG), Ok(None)));
        hung.len()
    }
}

fn conclude(exit_status: Option<i32>, mut answer: PipeReader) -> Liveness {
    let mut bytes = [[0; 8]; 7];
    match exit_status {
        Some(0) if answer.read_exact(bytes.as_flattened_mut()).is_ok() => {
            Liveness::Answered(Figures::from_numbers(bytes.map(u64::from_ne_bytes)))
        }
        Some(number @ 1..) => match Errno::from_raw_os_error(number) {
            error if DEATHS.contains(&error) => Liveness::Dead(error),
            error => Liveness::Failed(error),
        },
        _ => Liveness::NotAsked,
    }
}

/// Starts a child that writes the figures of a `statfs` to the pipe, or exits with its error number.
fn start_child(point: &CStr) -> Option<(Pid, PipeReader)> {
    let (reader, writer) = io::pipe().ok()?;
    // SAFETY: the child makes plain system calls and exits. It allocates nothing, takes no lock and never returns.
    match unsafe { libc::fork() } {
        0 => {
            let _ = set_parent_process_death_signal(Some(Signal::KILL));
            // SAFETY: nothing in the child uses another descriptor that it inherited. The state lock is one of them.
            let answer = unsafe { child::close_all_but(writer.as_raw_fd()) };
            // Waiting on a detached copy keeps no mount busy.
            let found = match open_tree(CWD, point, OpenTreeFlags::OPEN_TREE_CLONE) {
                Ok(copy) => fstatvfs(copy),
                Err(_) => statvfs(point),
            };
            let sent =
                found.and_then(|found| rustix::io::write(answer, numbers(&found).map(u64::to_ne_bytes).as_flattened()));
            // SAFETY: unlike `exit`, this runs none of the parent's handlers.
            unsafe { libc::_exit(sent.err().map_or(0, Errno::raw_os_error)) }
        }
        child => Some((Pid::from_raw(child.max(0))?, reader)),
    }
}
