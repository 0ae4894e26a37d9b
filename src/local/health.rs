//! How full a volume is, and whether anything is wrong with it.

use rustix::fs::{StatVfsMountFlags, statvfs};

use super::fault::{Context, Result};
use super::loop_device::LoopDevice;
use super::plugin::{Plugin, required};
use super::record::Backing;
use super::shelf::{Item, Kind};
use super::size::signed;
use super::space::Space;
use super::targets::{self, Shown};
use super::{filesystem, remains, uuid};
use crate::model::format_size;
use crate::proto::csi::volume_usage::Unit;
use crate::proto::csi::*;

pub fn stats(plugin: &Plugin, request: NodeGetVolumeStatsRequest) -> Result<NodeGetVolumeStatsResponse> {
    let (id, path) =
        (required("volume_id", &request.volume_id)?, required("volume_path", &request.volume_path)?.as_ref());
    let item = plugin.shelf.get(Kind::Volume, id)?;
    let device = LoopDevice::find(&item.place.image())?;
    if targets::shown(&item.place, device.as_ref(), path).is_none() && remains::at(&item.place, path)?.is_some() {
        let cause = problem(&item, None).map_or(String::new(), |cause| format!("{cause}, and "));
        let condition = abnormal(format!("{cause}{}", remains::PROBLEM));
        return Ok(NodeGetVolumeStatsResponse { volume_condition: Some(condition).into(), ..Default::default() });
    }
    let (size, mut condition) = (item.record.size_bytes, condition(&item, device.as_ref()));
    let usage = match targets::require_shown(&item, device.as_ref(), path)? {
        Shown::Device => vec![usage(Unit::BYTES, size, 0, 0)],
        Shown::Filesystem => {
            let found = statvfs(path).context("measure", path)?;
            let [total, free, available] =
                [found.f_blocks, found.f_bfree, found.f_bavail].map(|blocks| blocks.saturating_mul(found.f_frsize));
            vec![
                usage(Unit::BYTES, total, total.saturating_sub(free), available),
                usage(Unit::INODES, found.f_files, found.f_files.saturating_sub(found.f_ffree), found.f_ffree),
            ]
        }
        Shown::Directory => {
            let used = plugin.directory_sizes.of(id, &item.place.data())?;
            if used > size {
                condition = abnormal(format!("the directory holds {}, more than its size", format_size(used)));
            }
            vec![usage(Unit::BYTES, size, used, size.saturating_sub(used).min(Space::of(&item.place.0)?.available()))]
        }
    };
    Ok(NodeGetVolumeStatsResponse { usage, volume_condition: Some(condition).into(), ..Default::default() })
}

fn usage(unit: Unit, total: u64, used: u64, available: u64) -> VolumeUsage {
    let [total, used, available] = [total, used, available].map(signed);
    VolumeUsage { unit: unit.into(), total, used, available, ..Default::default() }
}

pub fn abnormal(message: String) -> VolumeCondition {
    VolumeCondition { abnormal: true, message, ..Default::default() }
}

pub fn condition(item: &Item, device: Option<&LoopDevice>) -> VolumeCondition {
    let message = match item.record.backing {
        Backing::Directory => "a plain directory; its size is not enforced",
        _ if item.record.growth_owed() => "the filesystem has yet to grow to the volume's size",
        _ => "healthy",
    };
    problem(item, device).map_or_else(|| VolumeCondition { message: message.into(), ..Default::default() }, abnormal)
}

fn problem(Item { place, record, .. }: &Item, device: Option<&LoopDevice>) -> Option<String> {
    let is_image = record.backing != Backing::Directory;
    let path = if is_image { place.image() } else { place.data() };
    match path.metadata().context("find", &path) {
        Err(fault) => return Some(fault.message),
        Ok(found) if is_image && found.len() < record.size_bytes => {
            return Some(format!("{} has been cut short", path.display()));
        }
        Ok(_) => {}
    }
    if let errors @ 1.. = device.map_or(0, |device| filesystem::ext4_errors(&device.path)) {
        return Some(format!("ext4 has met {errors} errors; it is checked when the volume is next mounted"));
    }
    if statvfs(&place.0).is_ok_and(|disk| disk.f_flag.contains(StatVfsMountFlags::RDONLY)) {
        return Some("the data disk is read-only".into());
    }
    let needs_room = !is_image || record.is_thin() == Ok(true);
    if needs_room && Space::of(&place.0).is_ok_and(|space| space.available() == 0) {
        return Some("the data disk is down to its reserve, and this volume's space is not preallocated".into());
    }
    uuid::problem(record.backing.filesystem()?, &path, record.shared_uuid?)
}
