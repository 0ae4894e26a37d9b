//! An empty FUSE filesystem whose server can be made to hang or to die.

use std::ffi::CString;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::{self, JoinHandle};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::mount::{MountFlags, mount};

// Operations, from <linux/fuse.h>.
const GETATTR: u32 = 3;
const STATFS: u32 = 17;
const INIT: u32 = 26;

#[derive(Default)]
struct Switches {
    hung: AtomicBool,
    dead: AtomicBool,
    swallowed: AtomicUsize,
}

/// Dropping it kills the server, and leaves the mount.
pub struct Fuse {
    switches: Arc<Switches>,
    server: Option<JoinHandle<()>>,
}

impl Fuse {
    /// If this is false, it has said that the test cannot run.
    pub fn is_available() -> bool {
        let opened = File::options().read(true).write(true).open("/dev/fuse");
        opened.inspect_err(|error| super::cannot_run(&format!("/dev/fuse: {error}"))).is_ok()
    }

    pub fn mount(at: &Path) -> Self {
        let device = File::options().read(true).write(true).open("/dev/fuse").unwrap();
        let options = CString::new(format!("fd={},rootmode=40000,user_id=0,group_id=0", device.as_raw_fd())).unwrap();
        mount("test", at, "fuse.test", MountFlags::empty(), &*options).unwrap();
        let switches = Arc::new(Switches::default());
        let shared = switches.clone();
        Self { switches, server: Some(thread::spawn(move || serve(device, &shared))) }
    }

    /// From now on requests are taken and never answered, which not even SIGKILL gets their sender out of.
    pub fn hang(&self) {
        self.switches.hung.store(true, SeqCst);
    }

    /// How many requests are waiting in vain.
    pub fn swallowed(&self) -> usize {
        self.switches.swallowed.load(SeqCst)
    }
}

impl Drop for Fuse {
    fn drop(&mut self) {
        self.switches.dead.store(true, SeqCst);
        let _ = self.server.take().map(JoinHandle::join);
    }
}

fn serve(mut device: File, switches: &Switches) {
    let mut request = vec![0; 1 << 20];
    while !switches.dead.load(SeqCst) {
        let pause = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
        if poll(&mut [PollFd::new(&device, PollFlags::IN)], Some(&pause)) != Ok(1) {
            continue;
        }
        if device.read(&mut request).is_err() {
            return;
        }
        let operation = u32::from_ne_bytes(request[4..8].try_into().unwrap());
        let mut words = [0_u32; 26];
        let (error, count) = match operation {
            INIT => {
                words[..2].copy_from_slice(&[7, 22]);
                (0, 6)
            }
            _ if switches.hung.load(SeqCst) => {
                switches.swallowed.fetch_add(1, SeqCst);
                continue;
            }
            GETATTR => {
                // The inode number, the mode and the link count.
                (words[4], words[19], words[20]) = (1, 0o40755, 2);
                (0, 26)
            }
            STATFS => (0, 20),
            _ => (-libc::ENOSYS, 0),
        };
        let mut reply = [(16 + 4 * count as u32).to_ne_bytes(), error.to_ne_bytes()].concat();
        reply.extend(&request[8..16]);
        reply.extend(words[..count].iter().flat_map(|word| word.to_ne_bytes()));
        // Some operations take no reply.
        let _ = device.write(&reply);
    }
}
