//! Gives a copied filesystem a UUID of its own. NFS names an export by it, so the clients of two volumes that shared
//! one would write to each other's.
//!
//! This is done in `scratch`, so a crash leaves no volume with half a change.

use std::path::Path;

use rustix::io::Errno;

use super::fault::{Context, Result, fault};
use super::filesystem::Filesystem;
use super::loop_device::{self, LoopDevice};
use super::superblock::{Feature, Superblock};
use super::tools;

const EXT4_METADATA_CSUM: Feature = Feature::RoCompat(0x400);

/// Returns the old UUID if it has to stay. A missing program must not keep anyone from a restore, and neither must
/// damage, since a copy is the place to try a repair.
pub fn renew(filesystem: Filesystem, image: &Path, thin: bool) -> Result<Option<[u8; 16]>> {
    let Some(before) = filesystem.superblock(image)? else { return Ok(None) };
    let (program, options) = command(filesystem, &before);
    // A later replay would bring the old superblock back.
    if tools::find(program).is_err() || (before.may_need_replay && !replay(filesystem, image, thin)?) {
        return Ok(Some(before.uuid));
    }
    tools::run(program, options, &[image])?;
    // xfs_db reports success even when it has refused.
    match filesystem.superblock(image)? {
        Some(after) if after.uuid != before.uuid => Ok(None),
        _ => Err(fault!(INTERNAL, "{program} did not give the copy a UUID of its own; is the data disk full?")),
    }
}

fn command(filesystem: Filesystem, superblock: &Superblock) -> (&'static str, &'static [&'static str]) {
    match filesystem {
        // Checksums are seeded with the UUID. Storing the old seed spares a full check and a rewrite of all metadata.
        Filesystem::Ext4 if superblock.has(EXT4_METADATA_CSUM) => {
            ("tune2fs", &["-O", "metadata_csum_seed", "-U", "random"])
        }
        Filesystem::Ext4 => ("tune2fs", &["-U", "random"]),
        Filesystem::Xfs => ("xfs_db", &["-x", "-f", "-c", "uuid generate"]),
    }
}

/// False if the kernel will not have this filesystem.
fn replay(filesystem: Filesystem, image: &Path, thin: bool) -> Result<bool> {
    let device = LoopDevice::attach(image, false, thin)?;
    let replayed = filesystem.replay_journal(&device.path);
    drop(device);
    loop_device::require_detached(image)?;
    match replayed {
        Ok(()) => Ok(true),
        Err(errno @ (Errno::IO | Errno::NOSPC | Errno::NOMEM)) => Err(errno).context("replay the journal of", image),
        Err(_) => Ok(false),
    }
}

/// What is wrong and how to cure it, for as long as `image` has the UUID that `renew` had to leave.
pub fn problem(filesystem: Filesystem, image: &Path, shared: [u8; 16]) -> Option<String> {
    let superblock = filesystem.superblock(image).ok()?.filter(|superblock| superblock.uuid == shared)?;
    let cure = match filesystem {
        Filesystem::Ext4 => format!("tune2fs {}", command(filesystem, &superblock).1.join(" ")),
        Filesystem::Xfs => "xfs_admin -U generate".into(),
    };
    Some(format!(
        "this copy has the filesystem UUID of its source, so NFS would confuse the two; while it is unmounted, run \
         `{cure} {}`",
        image.display()
    ))
}
