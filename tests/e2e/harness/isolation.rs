//! Runs a test again as a process of its own, in mount, network and process namespaces that end with it.

use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io, mem};

use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::process::geteuid;

use super::Rig;

/// Holds the test's directory, and tells the inner process that it is the inner one.
const ROOT: &str = "BERTH_E2E_ROOT";

/// Pass it a closure that is written in the test function itself, whose name it gives.
pub fn isolated<F: FnOnce(&Rig)>(test: F) {
    let Some(root) = env::var_os(ROOT) else {
        let path = std::any::type_name::<F>().trim_end_matches("::{{closure}}");
        return run_inner(path.split_once("::").unwrap().1);
    };
    // As on a systemd host. `unshare` has already cut these mounts off from the machine's.
    mount_change("/", MountPropagationFlags::SHARED | MountPropagationFlags::REC).unwrap();
    raise_loopback();
    test(&Rig::new(root.into()));
}

/// Says that a test cannot run here, which under `CI=true` is a failure. The test then returns.
pub fn cannot_run(why: &str) {
    assert!(env::var("CI").as_deref() != Ok("true"), "this test cannot run: {why}");
    announce(&format!("NOT RUN: {}: {why}", std::thread::current().name().unwrap_or_default()));
}

/// Goes past the capture of test output, and in one write, so that another test's line cannot split it.
fn announce(line: &str) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

fn unshare() -> Command {
    let mut command = Command::new("unshare");
    command.args(["--mount", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]);
    command.args((!geteuid().is_root()).then_some("--map-root-user"));
    command
}

fn run_inner(name: &str) {
    if !unshare().arg("true").output().is_ok_and(|tried| tried.status.success()) {
        return cannot_run("it needs `unshare`, and root or user namespaces");
    }
    // Short, since a socket's path ends at 107 bytes.
    let dir = tempfile::Builder::new().prefix("e").tempdir().unwrap();
    let root = dir.path().canonicalize().unwrap();
    let mut inner = unshare();
    // As process 1, the shell collects orphans.
    inner.args(["sh", "-c", "\"$@\"; exit $?", "sh"]).arg(env::current_exe().unwrap());
    let ended = inner.args(["--exact", name, "--nocapture"]).env(ROOT, &root).output().unwrap();
    // No namespace confines them.
    for device in loop_devices_of(&root) {
        let _ = Command::new("losetup").arg("-d").arg(device).output();
    }
    let said = String::from_utf8_lossy(&[ended.stdout, ended.stderr].concat()).into_owned();
    assert!(ended.status.success() && said.contains(" 1 passed"), "{said}");
    said.lines().filter(|line| line.contains("NOT RUN")).for_each(announce);
}

/// The loop devices that are attached to files of the test with this directory.
pub fn loop_devices_of(root: &Path) -> Vec<PathBuf> {
    let ours = format!("/{}/", root.file_name().unwrap().display());
    let is_ours = |device: &fs::DirEntry| {
        fs::read_to_string(device.path().join("loop/backing_file")).is_ok_and(|file| file.contains(&ours))
    };
    let devices = fs::read_dir("/sys/block").into_iter().flatten().flatten().filter(is_ours);
    devices.map(|device| Path::new("/dev").join(device.file_name())).collect()
}

/// For `make soak` and its like. A test's own output is shown only if it fails.
pub fn report(line: &str) {
    if let Some(path) = env::var_os("BERTH_E2E_REPORT") {
        writeln!(fs::File::options().append(true).create(true).open(path).unwrap(), "{line}").unwrap();
    }
}

fn raise_loopback() {
    let socket = std::os::unix::net::UnixDatagram::unbound().unwrap();
    // SAFETY: all zeros is a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
    request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
    // SAFETY: this request reads one `ifreq`.
    assert_eq!(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) }, 0);
}
