//! Grows a volume's filesystem to the size of its image. A failure here is reported by `NodeExpandVolume`, and never
//! keeps the volume from mounting at its old size.

use std::path::Path;

use super::busy::Use;
use super::fault::{Result, fault};
use super::filesystem::{self, Filesystem};
use super::loop_device::LoopDevice;
use super::plugin::{Plugin, required};
use super::shelf::{Item, Kind};
use super::size::{Range, signed};
use super::space::Space;
use super::targets::{self, Shown};
use super::tools;
use crate::model::format_size;
use crate::proto::csi::*;

pub fn expand(plugin: &Plugin, request: NodeExpandVolumeRequest) -> Result<NodeExpandVolumeResponse> {
    let id = required("volume_id", &request.volume_id)?;
    let path = Path::new(required("volume_path", &request.volume_path)?);
    let range = Range::parse(&request.capacity_range)?;
    let (mut item, _hold) = plugin.take(Kind::Volume, id, Use::Change)?;
    if !range.is_met_by(item.record.size_bytes) {
        let size = format_size(item.record.size_bytes);
        return Err(fault!(OUT_OF_RANGE, "the volume has only {size}; expand it on the controller first"));
    }

    let device = LoopDevice::find(&item.place.image())?;
    let staging = Path::new(&request.staging_target_path);
    // A staged block volume or directory shows at no path, and has nothing to grow.
    let staged_bare = path == staging && !targets::is_mounted(path)?;
    let shown = match targets::require_shown(&item, device.as_ref(), path) {
        Err(_) if staged_bare && !item.record.growth_owed() => None,
        shown => Some(shown?),
    };
    device.as_ref().map_or(Ok(()), LoopDevice::refresh_size)?;
    if let Some(filesystem) = item.record.backing.filesystem()
        && let Some(device) = &device
        && shown == Some(Shown::Filesystem)
        && item.record.growth_owed()
    {
        if let Some(why) = plugin.growth_failures.lock().get(id) {
            return Err(fault!(
                FAILED_PRECONDITION,
                "the filesystem is mounted at its old size, and is tried again at its next mount: {why}"
            ));
        }
        // A target may be read-only where the staging mount is not.
        let point = if targets::shown(&item.place, Some(device), staging) == shown { staging } else { path };
        if targets::is_read_only(point)? {
            return Err(fault!(FAILED_PRECONDITION, "a filesystem that is mounted read-only cannot grow"));
        }
        grow_mounted(&mut item, filesystem, point, device)?;
    }
    Ok(NodeExpandVolumeResponse { capacity_bytes: signed(item.record.size_bytes), ..Default::default() })
}

pub fn grow_mounted(item: &mut Item, filesystem: Filesystem, point: &Path, device: &LoopDevice) -> Result<()> {
    require_room(item, filesystem)?;
    device.refresh_size()?;
    filesystem.grow_mounted(point, item.record.size_bytes)?;
    note_growth(item);
    Ok(())
}

/// For an ext4 that the kernel may not grow for us. This is not journalled.
pub fn grow_unmounted(item: &mut Item, device: &LoopDevice) -> Result<()> {
    tools::find("resize2fs")?;
    require_room(item, Filesystem::Ext4)?;
    device.refresh_size()?;
    filesystem::check_ext4(&device.path, &item.place.image())?;
    if let Err(failed) = filesystem::grow_ext4(&device.path).and_then(|()| device.sync()) {
        item.tolerate(filesystem::check_ext4(&device.path, &item.place.image()));
        return Err(failed);
    }
    note_growth(item);
    // resize2fs zeroes blocks by punching holes.
    item.tolerate(item.open_image(true).and_then(|image| image.grow(item.record.size_bytes, item.record.is_thin()?)));
    Ok(())
}

/// A resize that runs out of space halfway damages an unmounted filesystem, and shuts a mounted one down.
fn require_room(item: &Item, filesystem: Filesystem) -> Result<()> {
    let image = item.open_image(false)?;
    if image.writes_need_no_space()? {
        return Ok(());
    }
    let group_bytes = filesystem.superblock(&image.path)?.map_or(0, |superblock| superblock.group_bytes);
    let added_bytes = item.record.size_bytes.saturating_sub(item.record.filesystem_bytes);
    Space::of(&image.path)?.require(metadata_bytes(added_bytes, group_bytes))
}

/// More than growth writes: a few blocks for each new group, and changes to what is there.
fn metadata_bytes(added_bytes: u64, group_bytes: u64) -> u64 {
    const FOR_EACH_GROUP: u64 = 32 << 10;
    const FOR_THE_REST: u64 = 4 << 20;
    added_bytes.div_ceil(group_bytes.max(FOR_EACH_GROUP)).saturating_mul(FOR_EACH_GROUP).saturating_add(FOR_THE_REST)
}

fn note_growth(item: &mut Item) {
    item.record.filesystem_bytes = item.record.size_bytes;
    item.note_debt_paid();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_room_for_growth_follows_the_number_of_new_groups() {
        assert_eq!(metadata_bytes(128 << 30, 128 << 20), 36 << 20);
        assert_eq!(metadata_bytes(u64::MAX, 0), u64::MAX);
    }
}
