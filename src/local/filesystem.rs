//! The two filesystems that an image can hold, and what the kernel and e2fsprogs do to them.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{ext4_ioc_resize_fs, fstatvfs};
use rustix::io::Errno;
use rustix::mount::{FsOpenFlags, fsconfig_create, fsconfig_set_flag, fsconfig_set_string, fsopen};
use rustix::thread::{CapabilitySet, capabilities};

use super::fault::{Context, Result, fault};
use super::superblock::Superblock;
use super::tools;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Filesystem {
    Ext4,
    Xfs,
}

impl Filesystem {
    pub fn name(self) -> &'static str {
        match self {
            Filesystem::Ext4 => "ext4",
            Filesystem::Xfs => "xfs",
        }
    }

    /// Options of every mount.
    pub fn mount_option(self) -> &'static str {
        match self {
            // New inode tables already read as zeros, and zeroing them again would punch holes in the image.
            Filesystem::Ext4 => "noinit_itable",
            // A copy that could not be given a UUID has that of its source, and both may be mounted.
            Filesystem::Xfs => "nouuid",
        }
    }

    /// The options for a read-only device, whose filesystem is known to need no replay.
    pub fn read_only_options(self) -> &'static str {
        match self {
            Filesystem::Ext4 => "noinit_itable",
            Filesystem::Xfs => "nouuid,norecovery",
        }
    }

    /// `None` if the image or device does not hold this filesystem.
    pub fn superblock(self, image: &Path) -> Result<Option<Superblock>> {
        let mut start = [0; 2048];
        File::open(image).and_then(|file| file.read_exact_at(&mut start, 0)).context("read", image)?;
        Ok(match self {
            Filesystem::Ext4 => Superblock::ext4(&start),
            Filesystem::Xfs => Superblock::xfs(&start),
        })
    }

    /// Has the kernel start the filesystem and end it cleanly. There is no mount point, so a crash leaves no mount.
    pub fn replay_journal(self, device: &Path) -> rustix::io::Result<()> {
        self.start(device, "rw")
    }

    /// On a read-only device, the kernel refuses a filesystem whose journal has to be replayed.
    pub fn starts_read_only(self, device: &Path) -> bool {
        self.start(device, "ro").is_ok()
    }

    fn start(self, device: &Path, mode: &str) -> rustix::io::Result<()> {
        let context = fsopen(self.name(), FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_set_string(&context, "source", device)?;
        fsconfig_set_flag(&context, mode)?;
        fsconfig_set_flag(&context, self.mount_option())?;
        fsconfig_create(&context)
    }

    pub fn grows_mounted(self) -> bool {
        self == Filesystem::Xfs
            || capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_RESOURCE))
    }

    /// Grows the filesystem that is mounted writable at `point` to `bytes`.
    pub fn grow_mounted(self, point: &Path, bytes: u64) -> Result<()> {
        let root = File::open(point).context("open", point)?;
        match self {
            Filesystem::Xfs => tools::run("xfs_growfs", &["-d"], &[point])?,
            Filesystem::Ext4 => {
                let block = fstatvfs(&root).context("measure", point)?.f_bsize.max(1);
                match ext4_ioc_resize_fs(&root, bytes / block) {
                    Err(Errno::PERM) if !self.grows_mounted() => {
                        return Err(fault!(
                            FAILED_PRECONDITION,
                            "growing a mounted ext4 needs CAP_SYS_RESOURCE, which this process lacks"
                        ));
                    }
                    grown => grown.context("grow the filesystem at", point)?,
                }
            }
        }
        rustix::fs::syncfs(&root).context("flush", point)
    }
}

/// Makes the repairs to an unmounted ext4 that need nobody's judgement.
pub fn check_ext4(device: &Path, image: &Path) -> Result<()> {
    const REPAIRED: i32 = 3;
    tools::find("e2fsck")?;
    tools::run_allowing("e2fsck", &["-f", "-p"], &[device], REPAIRED).map_err(|failed| {
        fault!(
            FAILED_PRECONDITION,
            "the filesystem needs repair; run e2fsck on {}. {}",
            image.display(),
            failed.message
        )
    })
}

/// Grows an unmounted ext4, which has just been checked, to fill its device.
pub fn grow_ext4(device: &Path) -> Result<()> {
    // Unforced, it wants a check that is dated after the last mount, which a clock that was never set cannot give.
    tools::run("resize2fs", &["-f"], &[device])
}

/// The errors that a mounted ext4 has met since its last check.
pub fn ext4_errors(device: &Path) -> u64 {
    let counter = Path::new("/sys/fs/ext4").join(device.file_name().unwrap_or_default()).join("errors_count");
    fs::read_to_string(counter).ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0)
}
