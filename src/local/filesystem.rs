//! Making, checking and growing the filesystem in an image.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{ext4_ioc_resize_fs, fstatvfs};
use rustix::io::Errno;
use rustix::thread::{CapabilitySet, capabilities};

use super::fault::{Context, Result, fault};
use super::tools;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Filesystem {
    Ext4,
    Xfs,
}

/// What the superblock says before a mount.
#[derive(Debug, PartialEq)]
pub enum Superblock {
    Sound,
    /// The kernel has met errors, or a resize was cut short.
    NeedsCheck,
    Unrecognised,
}

impl Filesystem {
    /// Formats a sparse image. mkfs discards it, which tells it that it reads as zeros and would undo any
    /// preallocation, so that comes afterwards.
    pub fn make(self, image: &Path) -> Result<()> {
        match self {
            // Blocks of 4 KiB even when small, since the volume may grow; none set aside for root. With meta_bg, growth
            // never moves what exists: without it, resize2fs can wreck a filesystem that grows over a thousandfold.
            Filesystem::Ext4 => {
                let options = ["-q", "-F", "-b", "4096", "-m", "0", "-O", "meta_bg,^resize_inode"];
                tools::run("mkfs.ext4", &options, &[image])
            }
            Filesystem::Xfs => tools::run("mkfs.xfs", &["-q"], &[image]),
        }
    }

    /// Options of every mount.
    pub fn mount_option(self) -> &'static str {
        match self {
            // New inode tables already read as zeros, and zeroing them again would punch holes in the image.
            Filesystem::Ext4 => "noinit_itable",
            // A clone has the UUID of its source, and both may be mounted.
            Filesystem::Xfs => "nouuid",
        }
    }

    pub fn superblock(self, device: &Path) -> Result<Superblock> {
        let mut start = [0; 2048];
        File::open(device).and_then(|file| file.read_exact_at(&mut start, 0)).context("read", device)?;
        Ok(self.judge(&start))
    }

    fn judge(self, start: &[u8; 2048]) -> Superblock {
        const EXT4_MAGIC_AT: usize = 1024 + 0x38;
        const EXT4_HAS_ERRORS: u8 = 2;
        match (self, start, &start[EXT4_MAGIC_AT..]) {
            (Filesystem::Ext4, _, [0x53, 0xef, state, ..]) if state & EXT4_HAS_ERRORS != 0 => Superblock::NeedsCheck,
            (Filesystem::Ext4, _, [0x53, 0xef, ..]) => Superblock::Sound,
            (Filesystem::Xfs, [b'X', b'F', b'S', b'B', ..], _) => Superblock::Sound,
            _ => Superblock::Unrecognised,
        }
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

/// Grows an unmounted, checked ext4 to fill its device.
pub fn grow_ext4(device: &Path) -> Result<()> {
    tools::run("resize2fs", &[], &[device])
}

/// The errors that a mounted ext4 has met since its last check.
pub fn ext4_errors(device: &Path) -> u64 {
    let counter = Path::new("/sys/fs/ext4").join(device.file_name().unwrap_or_default()).join("errors_count");
    fs::read_to_string(counter).ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn superblocks_are_told_apart() {
        let mut start = [0; 2048];
        assert_eq!(Filesystem::Ext4.judge(&start), Superblock::Unrecognised);
        start[1080..1083].copy_from_slice(&[0x53, 0xef, 1]);
        assert_eq!(Filesystem::Ext4.judge(&start), Superblock::Sound);
        assert_eq!(Filesystem::Xfs.judge(&start), Superblock::Unrecognised);
        start[1082] = 3;
        assert_eq!(Filesystem::Ext4.judge(&start), Superblock::NeedsCheck);
        start[..4].copy_from_slice(b"XFSB");
        assert_eq!(Filesystem::Xfs.judge(&start), Superblock::Sound);
    }
}
