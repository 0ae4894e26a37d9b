//! Remembers each running hook, so that the next agent does not run another for the same consumer beside it.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags, open};
use rustix::process::{Pid, Signal, kill_process_group};

use super::fault::{HostError, Tried};
use super::process;
use crate::limits;
use crate::model::Process;

/// A file in `run_dir` with the boot id, and the hook's own line of `/proc/self/stat`.
pub struct HookNote {
    file: PathBuf,
}

impl HookNote {
    pub fn of(run_dir: &Path, file_name: &str) -> Self {
        Self { file: run_dir.join("running-hooks").join(file_name) }
    }

    /// Waits for a hook that an earlier agent started. At the time limit it is killed, as that agent would have done.
    pub fn await_earlier(&self, limit: Duration) -> Tried {
        let Some(hook) = self.read() else { return Ok(()) };
        if !ends_within(&hook, limit)? {
            let group = i32::try_from(hook.pid).ok().and_then(Pid::from_raw);
            let _ = group.map(|group| kill_process_group(group, Signal::KILL));
            if !ends_within(&hook, limits::KILL_TIMEOUT)? {
                return Err(HostError::Passing(format!(
                    "an earlier run of the hook, process {}, does not end",
                    hook.pid
                )));
            }
        }
        self.remove();
        Ok(())
    }

    /// The child writes the note itself, before it becomes the hook, so that no crash of ours can come in between.
    pub fn write_at_start(&self, command: &mut Command) -> io::Result<()> {
        if let Some(dir) = self.file.parent() {
            DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        }
        let mut file = File::create(&self.file)?;
        writeln!(file, "{}", process::boot_id().map_err(io::Error::other)?)?;
        // SAFETY: the closure makes plain system calls only, on a buffer of its own.
        unsafe {
            command.pre_exec(move || {
                let mut line = [0; 1024];
                let stat = open(c"/proc/self/stat", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
                let length = stat.and_then(|stat| rustix::io::read(stat, &mut line)).unwrap_or(0);
                let _the_hook_runs_anyway = rustix::io::write(&file, line.get(..length).unwrap_or_default());
                Ok(())
            });
        }
        Ok(())
    }

    pub fn remove(&self) {
        let _if_there_is_one = fs::remove_file(&self.file);
    }

    fn read(&self) -> Option<Process> {
        let text = fs::read(&self.file).ok()?;
        let text = String::from_utf8_lossy(&text);
        let (boot, stat) = text.split_once('\n')?;
        process::from_stat(stat, boot)
    }
}

/// It is not our child, so its end cannot be waited for.
fn ends_within(hook: &Process, limit: Duration) -> Tried<bool> {
    let started = Instant::now();
    while process::check(hook, false).map_err(HostError::Passing)? {
        if started.elapsed() >= limit {
            return Ok(false);
        }
        thread::sleep(Duration::from_millis(20));
    }
    Ok(true)
}
