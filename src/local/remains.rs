//! Knows a volume's mount when it no longer matches the data directory: its filesystem has shut down, the data disk
//! was unplugged and came back as another device, or the image was removed.
//!
//! Such a mount answers no `stat`, or gives numbers that nothing on the disk has. But the kernel still knows which
//! file is behind it, and that file's directory is named after the volume.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use rustix::fs::makedev;

use super::fault::{Context, Result};
use super::loop_device;
use super::shelf::Place;
use super::targets::Targets;
use crate::host::mount_table::{self, Mount};

pub const PROBLEM: &str = "the volume's filesystem has shut down, or the disk or image under it has gone; mount it \
                           again with `berth volume remount`";

pub enum Remains {
    Mount,
    /// A bind of this loop device, which has to be detached too.
    Device(u64),
}

/// What is left at `path` of the volume at `place`; `None` if what is mounted there is something else.
pub fn at(place: &Place, path: &Path) -> Result<Option<Remains>> {
    let Some(mount) = topmost_mount(path)? else { return Ok(None) };
    let is_our_image = |device| loop_device::backing_path(device).is_some_and(|file| place.once_held(&file));

    let is_loop_node = mount.root.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"loop"));
    if is_loop_node
        && let Ok(node) = path.metadata()
        && node.file_type().is_block_device()
    {
        if is_our_image(node.rdev()) {
            return Ok(Some(Remains::Device(node.rdev())));
        }
        // Somebody has detached the device under our bind.
        return Ok(Targets::noted(place).contains(path).then_some(Remains::Mount));
    }

    let device = makedev(mount.device.0, mount.device.1);
    let image_was_moved = place.0.exists() && !place.image().exists() && !place.data().exists();
    // The table adds `//deleted` to a directory that has been removed.
    let is_our_directory = mount.root.ancestors().take(2).any(|dir| place.once_held(dir));
    let is_ours =
        is_our_image(device) || is_our_directory || (image_was_moved && loop_device::backing_path(device).is_some());
    Ok(is_ours.then_some(Remains::Mount))
}

fn topmost_mount(path: &Path) -> Result<Option<Mount>> {
    // The table spells paths without links. Only the parent is resolved, since `path` itself may not answer.
    let (Some(Ok(parent)), Some(name)) = (path.parent().map(Path::canonicalize), path.file_name()) else {
        return Ok(None);
    };
    let point = parent.join(name);
    let mut topmost = None;
    mount_table::visit(&mut |mount| {
        if mount.point == point {
            topmost = Some(mount.clone());
        }
    })
    .context("look for a mount at", path)?;
    Ok(topmost)
}
