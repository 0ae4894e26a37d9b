//! A watchdog device, as in Linux's `watchdog-api.rst`, or the socket of a multiplexer that has one.

use std::ffi::c_int;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::ptr;

use rustix::fs::{major, minor};

use crate::config::WatchdogConfig;

/// `struct watchdog_info`
#[repr(C)]
#[derive(Default)]
struct Info {
    options: u32,
    firmware_version: u32,
    identity: [u8; 32],
}

const GET_SUPPORT: libc::Ioctl = libc::_IOR::<Info>(b'W' as u32, 0);
const SET_TIMEOUT: libc::Ioctl = libc::_IOWR::<c_int>(b'W' as u32, 6);
const GET_TIMEOUT: libc::Ioctl = libc::_IOR::<c_int>(b'W' as u32, 7);
const MAGIC_CLOSE: u32 = 0x0100;
/// The major and minor number of `/dev/watchdog`, which is another name for `watchdog0`.
const FIRST_WATCHDOG: (u32, u32) = (10, 130);

/// It runs from its opening until [`Self::disarm`]. Dropping it does not stop it.
pub struct Device {
    file: File,
    path: PathBuf,
}

enum Kind {
    Device,
    Socket,
}

/// What can be found out without opening it, which would start it.
pub fn check(config: &WatchdogConfig) -> Result<(), String> {
    kind_of(&config.path).map(drop).map_err(|error| explain(&config.path, &error))
}

impl Device {
    pub fn open(config: &WatchdogConfig) -> Result<Self, String> {
        let path = config.path.clone();
        let file = kind_of(&path).and_then(|kind| match kind {
            Kind::Socket => connect(&path),
            Kind::Device => open_device(config),
        });
        Ok(Self { file: file.map_err(|error| explain(&path, &error))?, path })
    }

    pub fn feed(&mut self) -> Result<(), String> {
        self.file.write_all(b".").map_err(|error| explain(&self.path, &error))
    }

    pub fn disarm(mut self) -> Result<(), String> {
        self.file.write_all(b"V").map_err(|error| explain(&self.path, &error))
    }
}

fn explain(path: &Path, error: &io::Error) -> String {
    let advice = match error.kind() {
        io::ErrorKind::ResourceBusy => "; another program has it, such as systemd with RuntimeWatchdogSec",
        _ => "",
    };
    format!("cannot use the watchdog {}: {error}{advice}", path.display())
}

fn kind_of(path: &Path) -> io::Result<Kind> {
    let found = fs::metadata(path)?;
    if found.file_type().is_socket() {
        return Ok(Kind::Socket);
    }
    if !found.file_type().is_char_device() {
        return Err(io::Error::other("it is neither a character device nor a unix socket"));
    }
    let in_sysfs = match (major(found.rdev()), minor(found.rdev())) {
        FIRST_WATCHDOG => PathBuf::from("/sys/class/watchdog/watchdog0"),
        (major, minor) => PathBuf::from(format!("/sys/dev/char/{major}:{minor}")),
    };
    if fs::read_link(in_sysfs.join("subsystem")).is_ok_and(|class| !class.ends_with("watchdog")) {
        return Err(io::Error::other("it is a device of another kind"));
    }
    if fs::read_to_string(in_sysfs.join("nowayout")).is_ok_and(|flag| flag.trim() == "1") {
        return Err(io::Error::other("it could never be disarmed; load its driver with nowayout=0"));
    }
    Ok(Kind::Device)
}

fn connect(path: &Path) -> io::Result<File> {
    let stream = UnixStream::connect(path)?;
    // A multiplexer that has stopped reading is a failure, and must not hang this thread.
    stream.set_nonblocking(true)?;
    Ok(OwnedFd::from(stream).into())
}

fn open_device(config: &WatchdogConfig) -> io::Result<File> {
    let mut file = File::options().write(true).open(&config.path)?;
    let mut info = Info::default();
    // SAFETY: WDIOC_GETSUPPORT writes one `watchdog_info`, which `info` is laid out as.
    checked(unsafe { libc::ioctl(file.as_raw_fd(), GET_SUPPORT, ptr::from_mut(&mut info)) })?;
    if info.options & MAGIC_CLOSE == 0 {
        return Err(io::Error::other("its driver stops at any close, so a crash of the agent would disarm it"));
    }
    if let Err(error) = set_timeout(&file, config.timeout.as_secs()) {
        file.write_all(b"V")?;
        return Err(error);
    }
    Ok(file)
}

/// Hardware rounds a timeout, or has a fixed one, so what counts is what it says afterwards.
fn set_timeout(file: &File, wanted: u64) -> io::Result<()> {
    let mut seconds = c_int::try_from(wanted).map_err(io::Error::other)?;
    // SAFETY: WDIOC_SETTIMEOUT reads and writes one `int`.
    let _unless_it_is_fixed = unsafe { libc::ioctl(file.as_raw_fd(), SET_TIMEOUT, ptr::from_mut(&mut seconds)) };
    // SAFETY: WDIOC_GETTIMEOUT writes one `int`.
    checked(unsafe { libc::ioctl(file.as_raw_fd(), GET_TIMEOUT, ptr::from_mut(&mut seconds)) })?;
    if u64::try_from(seconds) != Ok(wanted) {
        return Err(io::Error::other(format!("it keeps {seconds}s, not {wanted}s; set watchdog_timeout to that")));
    }
    Ok(())
}

fn checked(result: c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
