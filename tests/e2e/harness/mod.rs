//! What every test needs: namespaces, agents, plugins, and ways to wait and to look.

mod agent;
mod fuse;
mod isolation;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CString;
use std::fmt::Debug;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

pub use agent::{Agent, BERTH, Running};
pub use fuse::Fuse;
pub use isolation::{cannot_run, isolated, loop_devices_of, report};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
pub use serde_json::{Value, json};

pub use crate::plugin::{ALWAYS, Array, Code, ControllerCan, Expansion, NodeCan, Offer, Plugin, Refusal, Volume, rpc};
pub use crate::proto::csi as pb;

/// How long anything may take. It is reached only by a test that fails.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// One test's world. A breach of CSI's rules that its array has noted fails the test at its end.
pub struct Rig {
    pub root: PathBuf,
    pub array: Array,
    sockets: Cell<usize>,
    logs: RefCell<BTreeSet<PathBuf>>,
}

impl Rig {
    fn new(root: PathBuf) -> Self {
        Self { array: Array::new(root.join("array")), root, sockets: Cell::new(0), logs: RefCell::default() }
    }

    /// A plugin on the rig's array, not started yet.
    pub fn plugin(&self, offer: Offer) -> Plugin {
        let number = self.sockets.replace(self.sockets.get() + 1);
        Plugin::new(self.array.clone(), self.root.join(format!("csi{number}.sock")), offer)
    }

    /// An agent with no plugin but the built-in one, not started yet.
    pub fn agent(&self, node: &str) -> Agent {
        self.agent_in(&self.root.join(node))
    }

    /// The same, named after a directory that is not the rig's.
    pub fn agent_in(&self, dir: &Path) -> Agent {
        let agent = Agent::new(dir.into(), dir.file_name().unwrap().to_str().unwrap(), self.array.clone());
        self.logs.borrow_mut().insert(agent.dir.join("log"));
        agent
    }

    /// A running agent, and the running plugin that it knows as `san`.
    pub fn start(&self, offer: Offer) -> (Agent, Plugin) {
        let san = self.plugin(offer).started();
        (self.agent("n1").with_plugin("san", &san).started(), san)
    }

    /// The same with the usual plugin.
    pub fn usual(&self) -> (Agent, Plugin) {
        self.start(Offer::default())
    }

    /// Asserts that no mount and no volume is left.
    #[track_caller]
    pub fn assert_clean(&self) {
        assert_eq!(mounts_under(&self.root), [] as [PathBuf; 0]);
        assert_eq!(self.array.lock().volumes.keys().collect::<Vec<_>>(), [] as [&String; 0]);
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        let breaches = self.array.lock().breaches.clone();
        if thread::panicking() || !breaches.is_empty() {
            for log in self.logs.borrow().iter() {
                let text = fs::read_to_string(log).unwrap_or_default();
                let lines: Vec<_> = text.lines().collect();
                eprintln!("--- end of {}\n{}", log.display(), lines[lines.len().saturating_sub(40)..].join("\n"));
            }
            eprintln!("--- the caller's breaches of CSI: {breaches:#?}");
        }
        assert!(thread::panicking() || breaches.is_empty(), "the agent broke the rules of CSI");
    }
}

/// A linear congruential generator. Its seed decides requests and pauses, but not how races go.
pub struct Dice(pub u64);

impl Dice {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) as usize % bound
    }
}

/// Waits until `condition` holds.
#[track_caller]
pub fn until(mut condition: impl FnMut() -> bool) {
    until_equal(&mut condition, true);
}

/// Waits until `look` gives `wanted`, and shows what it last gave if it never does.
#[track_caller]
pub fn until_equal<T: PartialEq<W> + Debug, W: Debug>(mut look: impl FnMut() -> T, wanted: W) {
    let (started, mut pause) = (Instant::now(), Duration::from_millis(2));
    loop {
        let seen = look();
        if seen == wanted {
            return;
        }
        assert!(started.elapsed() < PATIENCE, "waited in vain for {wanted:?}; it is still {seen:?}");
        thread::sleep(pause);
        pause = (pause * 3 / 2).min(Duration::from_millis(100));
    }
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in: {text}");
}

#[track_caller]
pub fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.as_ref().display()))
}

#[track_caller]
pub fn write(path: impl AsRef<Path>, text: &str) {
    fs::write(&path, text).unwrap_or_else(|error| panic!("{}: {error}", path.as_ref().display()));
}

/// The contents of the files at any depth in `dir`.
pub fn files_in(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = BTreeMap::new();
    for path in fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            files.append(&mut files_in(&path));
        } else if path.is_file() {
            files.insert(path.clone(), fs::read(path).unwrap());
        }
    }
    files
}

#[track_caller]
pub fn assert_read_only(dir: &Path) {
    assert_eq!(fs::write(dir.join("stray"), "").map_err(|error| error.kind()), Err(ErrorKind::ReadOnlyFilesystem));
}

/// Puts an empty filesystem of this size on `dir`, which is made if it is absent.
pub fn mount_tmpfs(dir: &Path, size: &str) {
    fs::create_dir_all(dir).unwrap();
    let options = CString::new(format!("size={size},mode=0755")).unwrap();
    mount("test", dir, "tmpfs", MountFlags::empty(), &*options).unwrap();
}

/// Has every process find this file's contents as the kernel's boot id.
pub fn set_boot_id(file: &Path) {
    const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
    rustix::mount::mount_bind(file, BOOT_ID).unwrap();
    // Or the next one would also land on this file.
    rustix::mount::mount_change(BOOT_ID, rustix::mount::MountPropagationFlags::PRIVATE).unwrap();
}

/// The mount points at or below `dir`, oldest first.
pub fn mounts_under(dir: &Path) -> Vec<PathBuf> {
    let table = read("/proc/self/mountinfo");
    let points = table.lines().map(|line| PathBuf::from(line.split(' ').nth(4).unwrap().replace("\\040", " ")));
    points.filter(|point| point.starts_with(dir)).collect()
}

/// Takes away every mount at or below `dir`, in use or not.
pub fn drop_mounts(dir: &Path) {
    for point in mounts_under(dir).iter().rev() {
        // Propagation may have taken it with an earlier one.
        let _ = unmount(point, UnmountFlags::DETACH);
    }
}
