//! A child process, and what /proc says it costs.

use std::fs::{self, File};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::Result;
use crate::report::MIB;

pub const PATIENCE: Duration = Duration::from_secs(300);

/// The unit of times in /proc, on every architecture that berth runs on.
const TICKS_PER_SECOND: f64 = 100.0;

/// Killed when dropped.
pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn spawn(command: &mut Command, log: &Path) -> Result<Self> {
        let file = File::options().create(true).append(true).open(log)?;
        let child = command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file).spawn();
        Ok(Self { child: child.map_err(|error| format!("cannot run {command:?}: {error}"))?, log: log.into() })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Polls until the condition holds, as long as the process lives.
    pub fn until(&mut self, pause: Duration, mut condition: impl FnMut() -> bool) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        while !condition() {
            if self.child.try_wait()?.is_some() || Instant::now() > deadline {
                return Err(format!("a process did not get ready: see {}", self.log.display()).into());
            }
            thread::sleep(pause);
        }
        Ok(())
    }

    pub fn until_listening(&mut self, socket: &Path) -> Result<()> {
        self.until(Duration::from_micros(250), || UnixStream::connect(socket).is_ok())
    }

    pub fn stop(&mut self, signal: Signal) -> Result<()> {
        kill_process(Pid::from_child(&self.child), signal)?;
        self.child.wait()?;
        Ok(())
    }

    pub fn resident_mib(&self) -> Result<f64> {
        Ok(self.status("VmRSS:")? * 1024.0 / MIB)
    }

    pub fn status(&self, key: &str) -> Result<f64> {
        field(Path::new(&format!("/proc/{}/status", self.id())), key)
    }

    /// Bytes that it has caused to be sent to a disk.
    pub fn written(&self) -> Result<f64> {
        field(Path::new(&format!("/proc/{}/io", self.id())), "write_bytes:")
    }

    /// In user and kernel mode, with threads that have ended and children that it has collected.
    pub fn cpu_seconds(&self) -> Result<f64> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.id()))?;
        let after_name = stat.rsplit(')').next().unwrap_or_default();
        let ticks: std::result::Result<f64, _> =
            after_name.split_whitespace().skip(11).take(4).map(str::parse::<f64>).sum();
        Ok(ticks? / TICKS_PER_SECOND)
    }

    /// One line of the status of each thread.
    pub fn by_thread(&self, key: &str) -> Result<Vec<f64>> {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.id()))?;
        Ok(tasks.flatten().filter_map(|task| field(&task.path().join("status"), key).ok()).collect())
    }

    pub fn context_switches(&self) -> Result<f64> {
        Ok(self
            .by_thread("voluntary_ctxt_switches:")?
            .iter()
            .chain(&self.by_thread("nonvoluntary_ctxt_switches:")?)
            .sum())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn field(file: &Path, key: &str) -> Result<f64> {
    let text = fs::read_to_string(file)?;
    let value = text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next());
    Ok(value.ok_or_else(|| format!("{} has no {key}", file.display()))?.parse()?)
}
