//! The node's calls that take a volume away from a path. They do not read its record, which may be damaged, and they
//! succeed only when nobody has what they were to take away.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::Path;

use rustix::io::Errno;
use rustix::mount::{UnmountFlags, unmount};

use super::busy::{Hold, Use};
use super::fault::{Context, Result, fault};
use super::holders::{self, Holder};
use super::loop_device::{self, LoopDevice};
use super::plugin::{Plugin, required};
use super::remains::{self, Remains};
use super::shelf::{Kind, Place};
use super::targets::{self, Shown, Targets, absolute, is_mounted};
use super::{devices, files, freeze};
use crate::proto::csi::*;

pub fn unpublish(plugin: &Plugin, request: NodeUnpublishVolumeRequest) -> Result<NodeUnpublishVolumeResponse> {
    let id = required("volume_id", &request.volume_id)?;
    let target = absolute("target_path", &request.target_path)?;
    let Some((place, _hold)) = take(plugin, id, target)? else {
        return targets::remove(target).map(|()| Default::default());
    };
    let device = LoopDevice::find(&place.image())?;
    unmount_own(&place, device.as_ref(), target)?;
    if !is_mounted(target)? {
        targets::remove(target)?;
    }
    if let Some(device) = device {
        devices::release(&place.image(), device)?;
    }
    Ok(Default::default())
}

pub fn unstage(plugin: &Plugin, request: NodeUnstageVolumeRequest) -> Result<NodeUnstageVolumeResponse> {
    let id = required("volume_id", &request.volume_id)?;
    let staging = absolute("staging_target_path", &request.staging_target_path)?;
    let Some((place, _hold)) = take(plugin, id, staging)? else { return Ok(Default::default()) };
    let device = LoopDevice::find(&place.image())?;
    Targets::load(&place, device.as_ref()).require_none()?;
    if targets::shown(&place, device.as_ref(), staging) == Some(Shown::Filesystem) {
        freeze::thaw_before_unmount(staging);
    }
    unmount_own(&place, device.as_ref(), staging)?;
    plugin.growth_failures.lock().remove(id);
    if let Some(device) = device {
        devices::release(&place.image(), device)?;
        if place.shares_data() {
            return Ok(Default::default());
        }
        if LoopDevice::find(&place.image())?.is_some() {
            drop_inherited_copies(staging)?;
        }
        loop_device::require_detached(&place.image())?;
    }
    Ok(Default::default())
}

/// A private mount namespace gets a copy of every mount when it is made, wanted or not. Removing the mount point is
/// what takes those away. Open files, and mounts that were made on purpose, still hold the device afterwards.
fn drop_inherited_copies(staging: &Path) -> Result<()> {
    let Ok(before) = staging.symlink_metadata() else { return Ok(()) };
    if fs::remove_dir(staging).is_err() {
        return Ok(());
    }
    // The directory is the caller's.
    fs::create_dir(staging).context("create", staging)?;
    chown(staging, Some(before.uid()), Some(before.gid())).context("restore the owner of", staging)?;
    fs::set_permissions(staging, before.permissions()).context("restore the mode of", staging)
}

/// `None` if neither the volume nor a mount is there.
fn take<'a>(plugin: &'a Plugin, id: &str, path: &Path) -> Result<Option<(Place, Hold<'a>)>> {
    if let Some(place) = plugin.shelf.locate(Kind::Volume, id) {
        let hold = plugin.busy.hold(&place.0, Use::Change)?;
        if files::exists(&place.0)? || remains::at(&place, path)?.is_some() {
            return Ok(Some((place, hold)));
        }
    }
    if is_mounted(path)? {
        return Err(fault!(NOT_FOUND, "there is no volume {id:?}, so what is mounted at {} is left", path.display()));
    }
    Ok(None)
}

/// Unmounts `path` for as long as it shows this volume, and leaves any other mount.
fn unmount_own(place: &Place, device: Option<&LoopDevice>, path: &Path) -> Result<()> {
    while is_mounted(path)? {
        if targets::shown(place, device, path).is_some() {
            unmount_once(path)?;
            continue;
        }
        let Some(remains) = remains::at(place, path)? else { break };
        unmount_once(path)?;
        if let Remains::Device(numbers) = remains {
            let stale = LoopDevice::with_numbers(numbers)?;
            if !matches!(holders::of_node(&stale.path)?, Some(Holder::Mount(_))) {
                stale.detach()?;
            }
        }
    }
    Ok(())
}

fn unmount_once(path: &Path) -> Result<()> {
    match unmount(path, UnmountFlags::NOFOLLOW) {
        Err(Errno::BUSY) => Err(fault!(INTERNAL, "{} is busy: a process has files open there", path.display())),
        other => other.context("unmount", path),
    }
}
