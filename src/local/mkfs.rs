//! Formats a new image, with no feature that the kernel may be unable to mount.
//!
//! The defaults of mkfs follow its own age and not the kernel's, and it refuses to turn off a feature that it has never
//! heard of. So it runs with its defaults first, and runs again only if the superblock then has a feature too many.

use std::path::Path;

use super::fault::{Result, fault};
use super::filesystem::Filesystem;
use super::superblock::Feature::{self, Compat, Incompat, RoCompat};
use super::superblock::Superblock;
use super::tools;

/// Major and minor version.
type Linux = (u32, u32);

/// Firmware gets rolled back, so a volume must mount on the oldest kernel that berth supports.
const OLDEST_LINUX: Linux = (5, 10);

/// A feature, the first kernel that has it, and the options of mkfs that turn it off.
type Recent = (Feature, Linux, [&'static str; 2]);

const RECENT_IN_EXT4: &[Recent] =
    &[(Compat(0x400), (5, 10), ["-O", "^fast_commit"]), (Compat(0x1000), (5, 15), ["-O", "^orphan_file"])];

const RECENT_IN_XFS: &[Recent] = &[
    (RoCompat(1 << 3), (5, 10), ["-m", "inobtcount=0"]),
    (Incompat(1 << 3), (5, 10), ["-m", "bigtime=0"]),
    (Incompat(1 << 5), (5, 19), ["-i", "nrext64=0"]),
    (Incompat(1 << 6), (6, 10), ["-i", "exchange=0"]),
    (Incompat(1 << 7), (6, 10), ["-n", "parent=0"]),
    (Incompat(1 << 8), (6, 13), ["-m", "metadir=0"]),
];

/// Formats a sparse image. mkfs discards it, which tells it that it reads as zeros and would undo any preallocation,
/// so that comes afterwards.
pub fn format(filesystem: Filesystem, image: &Path) -> Result<()> {
    let (program, options): (_, &[&str]) = match filesystem {
        // Blocks of 4 KiB even when small, since the volume may grow; none set aside for root. With meta_bg, growth
        // never moves what exists: without it, resize2fs can wreck a filesystem that grows over a thousandfold.
        Filesystem::Ext4 => ("mkfs.ext4", &["-q", "-F", "-b", "4096", "-m", "0", "-O", "meta_bg,^resize_inode"]),
        Filesystem::Xfs => ("mkfs.xfs", &["-q", "-f"]),
    };
    tools::run(program, options, &[image])?;
    let made = filesystem.superblock(image)?.ok_or_else(|| fault!(INTERNAL, "{program} made no filesystem"))?;
    let running = parse_release(&rustix::system::uname().release().to_string_lossy());
    let turned_off = options_against_recent_features(filesystem, &made, running.unwrap_or(OLDEST_LINUX));
    if turned_off.is_empty() {
        return Ok(());
    }
    tools::run(program, &[options, &turned_off].concat(), &[image])
}

fn options_against_recent_features(filesystem: Filesystem, made: &Superblock, running: Linux) -> Vec<&'static str> {
    let recent = match filesystem {
        Filesystem::Ext4 => RECENT_IN_EXT4,
        Filesystem::Xfs => RECENT_IN_XFS,
    };
    let mut options = Vec::new();
    for &(feature, since, turn_off) in recent {
        if made.has(feature) && (since > OLDEST_LINUX || since > running) {
            options.extend(turn_off);
        }
    }
    options
}

/// Reads the start of a release such as `5.10.0-32-amd64`.
fn parse_release(release: &str) -> Option<Linux> {
    let mut numbers = release.split(|character: char| !character.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options_for_xfs(incompat: u32, release: &str) -> String {
        let mut start = [0; 2048];
        start[..4].copy_from_slice(b"XFSB");
        start[216..220].copy_from_slice(&incompat.to_be_bytes());
        let made = Superblock::xfs(&start).unwrap();
        options_against_recent_features(Filesystem::Xfs, &made, parse_release(release).unwrap()).join(" ")
    }

    #[test]
    fn a_feature_must_suit_both_the_running_kernel_and_the_oldest() {
        const BIGTIME: u32 = 1 << 3;
        const NREXT64_AND_PARENT: u32 = 1 << 5 | 1 << 7;
        assert_eq!(options_for_xfs(BIGTIME, "5.10.0-32-amd64"), "");
        assert_eq!(options_for_xfs(BIGTIME, "5.4-rc1"), "-m bigtime=0");
        assert_eq!(options_for_xfs(BIGTIME | NREXT64_AND_PARENT, "6.18.2"), "-i nrext64=0 -n parent=0");
    }
}
