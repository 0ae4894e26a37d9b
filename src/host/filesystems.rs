//! The kernel's own word on a mounted filesystem: whether it has shut down, turned read-only, or lost its disk.
//!
//! Every question here is answered from memory, so none writes or wakes a disk.

use std::collections::BTreeSet;
use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rustix::fs::{AtFlags, CWD, FileType, StatVfsMountFlags, StatxFlags, getxattr, statvfs, statx};
use rustix::io::Errno;

use super::{mount_table, paths};

type Device = (u32, u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    ShutDown,
    DiskGone(Device),
    TurnedReadOnly,
}

impl fmt::Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::ShutDown => write!(out, "the filesystem has shut down; `dmesg` says why"),
            Self::DiskGone((major, minor)) => write!(out, "its disk (device {major}:{minor}) has gone"),
            Self::TurnedReadOnly => write!(out, "the filesystem has turned read-only; `dmesg` says why"),
        }
    }
}

/// Who answers for a mount.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Served {
    ByKernel,
    /// FUSE and network filesystems. A question to the server may never return, so none is asked here.
    ByServer,
}

#[derive(Default)]
pub struct Filesystems {
    /// Only a disk that sysfs has shown can be missed there: a sandbox may hide all of them.
    disks_seen: Mutex<BTreeSet<Device>>,
}

impl Filesystems {
    /// What is wrong with the filesystem or device at `path`. Being read-only counts only if it should be `writable`.
    pub fn fault(&self, path: &Path, served: Served, writable: bool) -> Option<Fault> {
        let found = match statx(CWD, path, AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE) {
            Ok(found) => found,
            // XFS answers nothing once it has shut down.
            Err(error) => return (error == Errno::IO && served == Served::ByKernel).then_some(Fault::ShutDown),
        };
        let kind = FileType::from_raw_mode(found.stx_mode.into());
        let device = match kind {
            FileType::BlockDevice => (found.stx_rdev_major, found.stx_rdev_minor),
            _ => (found.stx_dev_major, found.stx_dev_minor),
        };
        let disk = match self.disk_name(device) {
            Ok(disk) => disk,
            Err(gone) => return Some(gone),
        };
        if let Some(fault) = disk.as_deref().and_then(|disk| self.fault_under_loop(disk, writable)) {
            return Some(fault);
        }
        if kind != FileType::Directory || served == Served::ByServer {
            return None;
        }
        fault_of_directory(path, disk.as_deref(), writable)
    }

    /// A loop device outlives the disk of its image, and the filesystem on it may learn of that only much later.
    fn fault_under_loop(&self, disk: &Path, writable: bool) -> Option<Fault> {
        let name = disk.to_str().filter(|name| name.starts_with("loop"))?;
        let image = fs::read_to_string(format!("/sys/block/{name}/loop/backing_file")).ok()?;
        let dir = Path::new(image.trim_end()).parent()?;
        let found = statx(CWD, image.trim_end(), AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE);
        match found.map(|found| (found.stx_dev_major, found.stx_dev_minor)) {
            Err(error) => (error == Errno::IO).then_some(Fault::ShutDown),
            Ok(device) => match self.disk_name(device) {
                Err(gone) => Some(gone),
                Ok(under) => under.and_then(|under| fault_of_directory(dir, Some(&under), writable)),
            },
        }
    }

    /// The kernel's name for a disk, such as `sda1`. `None` for a filesystem that has none.
    fn disk_name(&self, device: Device) -> Result<Option<PathBuf>, Fault> {
        let (major @ 1.., minor) = device else { return Ok(None) };
        match fs::read_link(format!("/sys/dev/block/{major}:{minor}")) {
            Ok(link) => {
                self.disks_seen.lock().insert(device);
                Ok(link.file_name().map(PathBuf::from))
            }
            Err(error) if error.kind() == std::io::ErrorKind::NotFound && self.disks_seen.lock().contains(&device) => {
                Err(Fault::DiskGone(device))
            }
            Err(_) => Ok(None),
        }
    }
}

fn fault_of_directory(path: &Path, disk: Option<&Path>, writable: bool) -> Option<Fault> {
    // ext4 still answers `stat` and `statfs`, but checks for a shutdown before it looks for an attribute.
    if getxattr(path, "user.berth", &mut [0_u8; 0]) == Err(Errno::IO) {
        return Some(Fault::ShutDown);
    }
    let says_read_only = || statvfs(path).is_ok_and(|found| found.f_flag.contains(StatVfsMountFlags::RDONLY));
    let has_turned = || disk.is_some_and(ext4_refuses_writes) || (says_read_only() && has_turned_read_only(path));
    (writable && has_turned()).then_some(Fault::TurnedReadOnly)
}

/// Newer kernels leave ext4 mounted `rw` after an error, and show only this option.
fn ext4_refuses_writes(disk: &Path) -> bool {
    let options = fs::read_to_string(Path::new("/proc/fs/ext4").join(disk).join("options"));
    options.is_ok_and(|options| options.lines().any(|option| option == "emergency_ro"))
}

/// Tells a filesystem that has turned read-only from one that was mounted so: only the first is left under a mount
/// that is itself writable. That needs no memory, so it also holds after a restart of the agent.
pub fn has_turned_read_only(path: &Path) -> bool {
    let point = paths::resolve_parent(path);
    let (mut ours, mut turned) = (None, BTreeSet::new());
    let read = mount_table::visit(&mut |mount| {
        if mount.point == point {
            ours = Some(mount.device);
        }
        let never_writes = matches!(mount.fs_type.as_str(), "squashfs" | "erofs" | "iso9660" | "cramfs" | "romfs");
        if mount.read_only && mount.mounted_writable && !never_writes {
            turned.insert(mount.device);
        }
    });
    read.is_ok() && ours.is_some_and(|device| turned.contains(&device))
}

/// Whether `bind` refuses writes although `target`, which it shows, takes them.
pub fn was_remounted_read_only(bind: &Path, target: &Path) -> bool {
    let target = paths::resolve_parent(target);
    let (mut bind_refuses, mut target_takes) = (false, false);
    let read = mount_table::visit(&mut |mount| {
        if mount.point == bind {
            bind_refuses = mount.read_only;
        } else if mount.point == target {
            target_takes = !mount.read_only;
        }
    });
    read.is_ok() && bind_refuses && target_takes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sound_or_absent_directory_has_no_fault() {
        let (dir, filesystems) = (tempfile::tempdir().unwrap(), Filesystems::default());
        assert_eq!(filesystems.fault(dir.path(), Served::ByKernel, true), None);
        assert_eq!(filesystems.fault(&dir.path().join("absent"), Served::ByKernel, true), None);
    }

    #[test]
    fn only_a_disk_that_was_seen_can_have_gone() {
        let (filesystems, device) = (Filesystems::default(), (4000, 1));
        assert_eq!(filesystems.disk_name(device), Ok(None));
        filesystems.disks_seen.lock().insert(device);
        assert_eq!(filesystems.disk_name(device), Err(Fault::DiskGone(device)));
    }
}
