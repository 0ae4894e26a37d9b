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

struct Recent {
    feature: Feature,
    /// The first kernel that mounts it.
    since: Linux,
    /// The options of mkfs that leave it out.
    turn_off: [&'static str; 2],
}

/// What the oldest kernel has of the recent features, it may call experimental. This one no longer does.
const SETTLED_LINUX: Linux = (5, 15);

const RECENT_IN_EXT4: &[Recent] = &[
    Recent { feature: Compat(0x400), since: (5, 10), turn_off: ["-O", "^fast_commit"] },
    Recent { feature: Compat(0x1000), since: (5, 15), turn_off: ["-O", "^orphan_file"] },
];

const RECENT_IN_XFS: &[Recent] = &[
    Recent { feature: RoCompat(1 << 3), since: (5, 10), turn_off: ["-m", "inobtcount=0"] },
    Recent { feature: Incompat(1 << 3), since: (5, 10), turn_off: ["-m", "bigtime=0"] },
    Recent { feature: Incompat(1 << 5), since: (5, 19), turn_off: ["-i", "nrext64=0"] },
    Recent { feature: Incompat(1 << 6), since: (6, 10), turn_off: ["-i", "exchange=0"] },
    Recent { feature: Incompat(1 << 7), since: (6, 10), turn_off: ["-n", "parent=0"] },
    Recent { feature: Incompat(1 << 8), since: (6, 13), turn_off: ["-m", "metadir=0"] },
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
    for &Recent { feature, since, turn_off } in recent {
        if made.has(feature) && (since > OLDEST_LINUX || running < SETTLED_LINUX) {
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
        assert_eq!(options_for_xfs(BIGTIME, "5.15-rc1"), "");
        assert_eq!(options_for_xfs(BIGTIME, "5.10.0-32-amd64"), "-m bigtime=0");
        assert_eq!(options_for_xfs(BIGTIME | NREXT64_AND_PARENT, "6.18.2"), "-i nrext64=0 -n parent=0");
    }
}
