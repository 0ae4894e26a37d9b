//! Loop devices, at most one for each image.
//!
//! An image is locked with `flock` before it is handed to the loop driver. The driver keeps that open file, and so
//! the lock, for exactly as long as the device exists. The lock therefore answers "is it attached?" in one step,
//! across crashes, processes and namespaces.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File, OpenOptions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{io, thread};

use parking_lot::Mutex;
use rustix::fs::{CWD, FileType, FlockOperation, Mode, flock, major, makedev, minor, mknodat};
use rustix::io::Errno;

use super::fault::{Context, Result, fault, if_present};
use super::image::Image;
use super::loop_ioctl::{self, AUTOCLEAR, DIRECT_IO, READ_ONLY, Request};
use super::{files, holders};
use crate::host::mount_table;
use crate::limits::{LOCAL_ATTACH_TRIES, LOCAL_RELEASE_WAIT};

const CONTROL: &str = "/dev/loop-control";

/// The image (device and inode) last seen on each loop number. Only a hint: the device itself is asked each time.
static SEEN: Mutex<BTreeMap<(u64, u64), u32>> = Mutex::new(BTreeMap::new());
/// `LOOP_CTL_GET_FREE` reserves nothing, so our own threads take turns.
static ATTACHING: Mutex<()> = Mutex::new(());

/// An open loop device, which cannot go away or change its image while this lives.
pub struct LoopDevice {
    file: File,
    number: u32,
    flags: u32,
    pub path: PathBuf,
    pub device: u64,
}

enum State {
    /// Not attached, and locked by us.
    Free(Image),
    Attached(LoopDevice),
}

/// Whether images can be attached and mounted here. Root of a user namespace may bind, but not mount a disk.
pub fn usable() -> bool {
    let is_host_root = fs::read_to_string("/proc/self/uid_map")
        .map_or(true, |map| map.split_whitespace().eq(["0", "0", "4294967295"]));
    mount_table::can_mount() && is_host_root && open_device(Path::new(CONTROL)).is_ok()
}

impl LoopDevice {
    /// The device that `image` is attached to, if any.
    pub fn find(image: &Path) -> Result<Option<LoopDevice>> {
        if !files::exists(image)? {
            return Ok(None);
        }
        Ok(match state(image, false)? {
            State::Free(_) => None,
            State::Attached(device) => Some(device),
        })
    }

    /// The device of `image`, attached now if need be. A new one goes when its last user does, unless it is kept.
    pub fn attach(image: &Path, read_only: bool, thin: bool) -> Result<LoopDevice> {
        let image = match state(image, !read_only)? {
            State::Free(image) => image,
            State::Attached(device) => return Ok(device),
        };
        require_no_foreign_device(&image)?;
        let flags =
            AUTOCLEAR | if read_only { READ_ONLY } else { 0 } | if image.suits_direct_io() { DIRECT_IO } else { 0 };
        let device = take_free(&image, flags, thin)?;
        SEEN.lock().insert(identity(&image)?, device.number);
        // The driver turns discards into holes, which would undo preallocation. This limit stops them since Linux
        // 5.19. Older kernels take it for no limit, and `configure` has seen to those.
        if !thin
            && queue_limit(device.number, "discard_max_bytes") != Some(0)
            && let Err(error) = fs::write(sysfs(device.number, "queue/discard_max_bytes"), "0")
        {
            log::warn!("local: cannot turn off discards on {}: {error}", device.path.display());
        }
        Ok(device)
    }

    fn open(number: u32) -> io::Result<LoopDevice> {
        let path = PathBuf::from(format!("/dev/loop{number}"));
        let file = match if_present(open_device(&path))? {
            Some(file) => file,
            None => make_node(number, &path).and_then(|()| open_device(&path))?,
        };
        Ok(LoopDevice { device: file.metadata()?.rdev(), file, number, flags: 0, path })
    }

    /// The loop device that has this major and minor number.
    pub fn with_numbers(device: u64) -> Result<LoopDevice> {
        let link = sysfs_of(device);
        let name = fs::read_link(&link).context("find", &link)?;
        let number = name.file_name().and_then(OsStr::to_str).and_then(number_in);
        number.ok_or(io::ErrorKind::NotFound.into()).and_then(LoopDevice::open).context("open", &link)
    }

    fn open_if_on(number: u32, image: (u64, u64)) -> Option<LoopDevice> {
        let device = LoopDevice::open(number).ok()?;
        let status = loop_ioctl::status(&device.file).ok()?;
        ((status.device, status.inode) == image).then_some(LoopDevice { flags: status.flags, ..device })
    }

    pub fn read_only(&self) -> bool {
        self.flags & READ_ONLY != 0
    }

    /// Makes the device stay until it is detached. A bind of its node, unlike a mounted filesystem, is no user.
    pub fn keep(&mut self) -> Result<()> {
        self.flags &= !AUTOCLEAR;
        loop_ioctl::set_flags(&self.file, self.flags).context("keep", &self.path)
    }

    pub fn is_kept(&self) -> bool {
        self.flags & AUTOCLEAR == 0
    }

    /// Lets the device go once its last user has.
    pub fn detach(self) -> Result<()> {
        // A disk that has died would fail every later flush too.
        if let Err(fault) = self.sync() {
            log::warn!("local: {}", fault.message);
        }
        loop_ioctl::request(&self.file, Request::ClearFd, 0).map(drop).context("detach", &self.path)
    }

    /// Writes what the device has cached through to the image.
    pub fn sync(&self) -> Result<()> {
        if self.read_only() { Ok(()) } else { self.file.sync_all().context("flush", &self.path) }
    }

    /// Takes on the image's present length.
    pub fn refresh_size(&self) -> Result<()> {
        loop_ioctl::request(&self.file, Request::SetCapacity, 0).map(drop).context("resize", &self.path)
    }

    /// Whether a filesystem on it is mounted, in any namespace.
    pub fn is_claimed(&self) -> bool {
        OpenOptions::new().read(true).custom_flags(libc::O_EXCL).open(&self.path).is_err()
    }

    /// The sectors written and discarded so far, or `None` while a write is under way.
    pub fn written(&self) -> Result<Option<u64>> {
        let read = |name| {
            let path = sysfs(self.number, name);
            fs::read_to_string(&path).context("read", &path)
        };
        // The columns are in the kernel's Documentation/block/stat.rst.
        let column = |text: &str, index| text.split_whitespace().nth(index).and_then(|word| word.parse().ok());
        let (in_flight, totals) = (read("inflight")?, read("stat")?);
        let sectors = [6, 13].iter().filter_map(|&index| column(&totals, index)).fold(0, u64::wrapping_add);
        Ok((column(&in_flight, 1) == Some(0)).then_some(sectors))
    }
}

/// Refuses while `image` is attached, and says who has the device. One lingers a moment if udev is looking at it.
pub fn require_detached(image: &Path) -> Result<()> {
    let mut patience = Patience::new();
    while files::exists(image)? {
        // The device is closed again before the pause, since we count as a user too.
        let (path, device) = match state(image, false)? {
            State::Free(image) => return require_no_foreign_device(&image),
            State::Attached(open) => (open.path.clone(), open.device),
        };
        if !patience.pause() {
            let holder = holders::of_device(&path, device);
            return Err(fault!(FAILED_PRECONDITION, "the volume is still in use through {}: {holder}", path.display()));
        }
    }
    Ok(())
}

/// `losetup` and `mount -o loop` take no lock, and two devices on one image would corrupt its filesystem.
fn require_no_foreign_device(image: &Image) -> Result<()> {
    if image.is_open_only_here() {
        return Ok(());
    }
    let identity = identity(image)?;
    for number in attached_numbers(&|_| true) {
        if let Some(LoopDevice { path, .. }) = LoopDevice::open_if_on(number, identity) {
            let path = path.display();
            return Err(fault!(
                FAILED_PRECONDITION,
                "the volume is in use through {path}, which another program attached; unmount that, or run `losetup -d {path}`"
            ));
        }
    }
    Ok(())
}

/// Where the image of a loop device is or was, on whatever disk it had then. `None` for any other device.
pub fn backing_path(device: u64) -> Option<PathBuf> {
    let line = fs::read(sysfs_of(device).join("loop/backing_file")).ok()?;
    Some(OsStr::from_bytes(line.strip_suffix(b"\n")?).into())
}

fn state(path: &Path, writable: bool) -> Result<State> {
    let image = Image::open(path.to_owned(), writable)?;
    let (identity, mut patience) = (identity(&image)?, Patience::new());
    loop {
        match flock(&image.file, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK) => {}
            locked => {
                SEEN.lock().remove(&identity);
                return locked.context("lock", path).map(|()| State::Free(image));
            }
        }
        let hinted = || LoopDevice::open_if_on(SEEN.lock().get(&identity).copied()?, identity);
        let scanned = |wanted: &dyn Fn(&[u8]) -> bool| {
            scan(wanted);
            hinted()
        };
        // Opening other people's devices would delay their detaching, so the likely ones come first. A name is only
        // a hint: the image may have been attached under another.
        let found = hinted().or_else(|| scanned(&|path| path.ends_with(b"/image\n")));
        if let Some(device) = found.or_else(|| if patience.is_long() { scanned(&|_| true) } else { None }) {
            return Ok(State::Attached(device));
        }
        // A device on its way out, or a child between fork and exec, holds the lock for a moment.
        if !patience.pause() {
            return Err(fault!(FAILED_PRECONDITION, "another program has locked {}", path.display()));
        }
    }
}

/// Learns every attached image at once, so this is needed about once after a restart.
fn scan(wanted: &dyn Fn(&[u8]) -> bool) {
    for number in attached_numbers(wanted) {
        if let Ok(status) = LoopDevice::open(number).and_then(|device| loop_ioctl::status(&device.file)) {
            SEEN.lock().insert((status.device, status.inode), number);
        }
    }
}

/// The loop devices that have a file whose path is `wanted`.
fn attached_numbers(wanted: &dyn Fn(&[u8]) -> bool) -> Vec<u32> {
    let names = files::names(Path::new("/sys/block")).unwrap_or_default();
    let mut numbers: Vec<u32> = names.iter().filter_map(|name| number_in(name)).collect();
    numbers.retain(|&number| fs::read(sysfs(number, "loop/backing_file")).is_ok_and(|path| wanted(&path)));
    numbers
}

fn number_in(name: &str) -> Option<u32> {
    name.strip_prefix("loop")?.parse().ok()
}

fn take_free(image: &Image, flags: u32, thin: bool) -> Result<LoopDevice> {
    let control = open_device(Path::new(CONTROL)).context("open", Path::new(CONTROL))?;
    let _attaching = ATTACHING.lock();
    let attempt = || {
        let number = loop_ioctl::request(&control, Request::GetFree, 0)?;
        if thin {
            renew_if_discards_are_off(&control, number);
        }
        let device = LoopDevice::open(number)?;
        loop_ioctl::configure(&device.file, &image.file, flags, thin).map(|()| LoopDevice { flags, ..device })
    };
    let mut result = attempt();
    for _ in 1..LOCAL_ATTACH_TRIES {
        // Another program took or removed the device first.
        match result.as_ref().err().and_then(Errno::from_io_error) {
            Some(Errno::BUSY | Errno::NXIO | Errno::NOENT) => thread::sleep(Duration::from_millis(2)),
            _ => break,
        }
        result = attempt();
    }
    result.context("attach a loop device to", &image.path)
}

/// Discards stay off after a detach, and only a new device has them again. Without them a thin volume still works.
fn renew_if_discards_are_off(control: &File, number: u32) {
    let limits = ["discard_max_bytes", "discard_max_hw_bytes"].map(|name| queue_limit(number, name));
    if matches!(limits, [Some(0), Some(1..)]) && loop_ioctl::request(control, Request::Remove, number).is_ok() {
        let _ = loop_ioctl::request(control, Request::Add, number);
    }
}

/// A container's `/dev` does not gain the devices made after it started.
fn make_node(number: u32, path: &Path) -> io::Result<()> {
    let text = fs::read_to_string(sysfs(number, "dev"))?;
    let numbers = text.trim().split_once(':').and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()));
    let (major, minor) = numbers.ok_or(io::ErrorKind::InvalidData)?;
    match mknodat(CWD, path, FileType::BlockDevice, Mode::RUSR | Mode::WUSR, makedev(major, minor)) {
        Err(Errno::EXIST) => Ok(()),
        made => Ok(made?),
    }
}

fn open_device(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).write(true).open(path)
}

fn identity(image: &Image) -> Result<(u64, u64)> {
    image.file.metadata().map(|found| (found.dev(), found.ino())).context("inspect", &image.path)
}

fn sysfs(number: u32, name: &str) -> PathBuf {
    format!("/sys/block/loop{number}/{name}").into()
}

fn sysfs_of(device: u64) -> PathBuf {
    format!("/sys/dev/block/{}:{}", major(device), minor(device)).into()
}

fn queue_limit(number: u32, name: &str) -> Option<u64> {
    fs::read_to_string(sysfs(number, "queue").join(name)).ok()?.trim().parse().ok()
}

/// Doubling pauses, for a release that the kernel gives no notice of.
struct Patience {
    since: Instant,
    pause: Duration,
}

impl Patience {
    fn new() -> Patience {
        Patience { since: Instant::now(), pause: Duration::from_millis(1) }
    }

    fn is_long(&self) -> bool {
        self.since.elapsed() > LOCAL_RELEASE_WAIT / 4
    }

    fn pause(&mut self) -> bool {
        let waiting = self.since.elapsed() < LOCAL_RELEASE_WAIT;
        if waiting {
            thread::sleep(self.pause);
            self.pause *= 2;
        }
        waiting
    }
}
