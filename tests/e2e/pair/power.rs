//! What can cut a head's power: the test, its watchdog, and its BMC, which acts on the file `off`.

use std::fs;
use std::io::Read;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};

use crate::harness::*;

pub struct Power(Arc<Mutex<State>>);

struct State {
    dir: PathBuf,
    plugin: Arc<Plugin>,
    agent: Option<Pid>,
    reset_at: Option<Instant>,
    is_off: bool,
}

impl Power {
    pub fn new(dir: &Path, plugin: Arc<Plugin>) -> Self {
        let state = Arc::new(Mutex::new(State { dir: dir.into(), plugin, agent: None, reset_at: None, is_off: false }));
        let (watched, order) = (Arc::downgrade(&state), dir.join("off"));
        thread::spawn(move || {
            while let Some(state) = watched.upgrade() {
                let (mut state, is_ordered) = (state.lock(), order.exists());
                if is_ordered || state.reset_at.is_some_and(|at| at < Instant::now()) {
                    state.cut();
                }
                if is_ordered {
                    fs::remove_file(&order).unwrap();
                }
                drop(state);
                thread::sleep(Duration::from_millis(10));
            }
        });
        Self(state)
    }

    /// Gives the socket of a multiplexer. Any byte feeds it, and a last `V` disarms it.
    pub fn add_watchdog(&self, timeout: Duration) -> PathBuf {
        let path = self.0.lock().dir.join("watchdog");
        let (listener, state) = (UnixListener::bind(&path).unwrap(), Arc::downgrade(&self.0));
        thread::spawn(move || {
            let mut bytes = [0; 64];
            for mut client in listener.incoming().flatten() {
                while let (Ok(count @ 1..), Some(state)) = (client.read(&mut bytes), state.upgrade()) {
                    state.lock().reset_at = (bytes[count - 1] != b'V').then(|| Instant::now() + timeout);
                }
            }
        });
        path
    }

    pub fn set_bmc(&self, works: bool) {
        let file = self.0.lock().dir.join("bmc");
        if works { write(file, "") } else { drop(fs::remove_file(file)) }
    }

    pub(super) fn supply(&self, agent: Option<Pid>) {
        self.0.lock().agent = agent;
    }

    pub(super) fn restore(&self) {
        let mut state = self.0.lock();
        (state.is_off, state.reset_at) = (false, None);
    }

    pub fn cut(&self) {
        self.0.lock().cut();
    }

    pub fn is_off(&self) -> bool {
        self.0.lock().is_off
    }

    pub fn watchdog_runs(&self) -> bool {
        self.0.lock().reset_at.is_some()
    }
}

impl State {
    fn cut(&mut self) {
        let pid_file = self.dir.join("writer.pid");
        let writer = fs::read_to_string(&pid_file).ok().and_then(|text| Pid::from_raw(text.trim().parse().ok()?));
        for process in self.agent.take().into_iter().chain(writer) {
            let _ = kill_process(process, Signal::KILL);
        }
        let _ = fs::remove_file(pid_file);
        self.plugin.lose_mounts();
        drop_mounts(&self.dir.join("run"));
        (self.is_off, self.reset_at) = (true, None);
    }
}
