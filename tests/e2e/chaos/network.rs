//! Machines as network namespaces on one switch, with cables that can be pulled.

use std::fs::File;
use std::os::fd::AsFd;
use std::process::Command;
use std::thread;

use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

/// Runs a line of `ip` commands, separated by semicolons. False if one fails.
fn ip(commands: &str) -> bool {
    let run = |line: &str| Command::new("ip").args(line.split_whitespace()).status().is_ok_and(|it| it.success());
    commands.split(';').all(run)
}

/// Makes the switch in the test's own namespace. False if this kernel has no bridges or no virtual cables.
pub fn build_switch() -> bool {
    ip("link add name switch type bridge; address add 10.0.0.254/24 dev switch; link set switch up; \
        link add name trial type veth")
}

pub struct Machine {
    pub address: String,
    port: String,
    namespace: File,
}

impl Machine {
    pub fn new(number: usize) -> Self {
        let (address, port) = (format!("10.0.0.{number}"), format!("port{number}"));
        let wiring = format!(
            "link add name eth0 type veth peer name {port} netns {}; address add {address}/24 dev eth0; \
             link set eth0 up; link set lo up",
            std::process::id()
        );
        let create = move || {
            // SAFETY: only `UnshareFlags::FILES` can leave a thread with descriptors that it must not use.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.unwrap();
            assert!(ip(&wiring));
            File::open("/proc/thread-self/ns/net").unwrap()
        };
        let machine = Self { address, port, namespace: thread::spawn(create).join().unwrap() };
        machine.plug_in();
        machine
    }

    /// The processes that `work` starts are on this machine.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            move_into_link_name_space(self.namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join().unwrap())
    }

    /// At the switch, so that the machine sees no error: its packets just vanish.
    pub fn unplug(&self) {
        assert!(ip(&format!("link set {} nomaster", self.port)));
    }

    pub fn plug_in(&self) {
        assert!(ip(&format!("link set {} master switch up", self.port)));
    }

    /// Whether this machine drops what it would send to the other.
    pub fn shun(&self, other: &Self, shuns: bool) {
        let verb = if shuns { "add" } else { "del" };
        assert!(self.run(|| ip(&format!("route {verb} blackhole {}", other.address))));
    }
}
