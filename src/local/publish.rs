//! The node's calls that put a volume at a target path, and take it away.

use std::fs::{self, OpenOptions};
use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use rustix::fs::statvfs;
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags, mount_bind, mount_remount, unmount};

use super::access::{Access, Rights, WHY_DIRECTORIES};
use super::busy::{Hold, Use};
use super::fault::{Context, Result, fault, if_present};
use super::loop_device::LoopDevice;
use super::plugin::{Plugin, required};
use super::record::Backing;
use super::shelf::{Item, Kind, Place};
use super::targets::{self, Shown, Targets, absolute};
use super::{files, stage};
use crate::host::mount_table;
use crate::proto::csi::*;

pub fn publish(plugin: &Plugin, request: NodePublishVolumeRequest) -> Result<NodePublishVolumeResponse> {
    let id = required("volume_id", &request.volume_id)?;
    let target = absolute("target_path", &request.target_path)?;
    let access = Access::parse(&request.volume_capability)?;
    let (item, _hold) = plugin.take(Kind::Volume, id, Use::Change)?;
    require_allowed(plugin, &item, &access)?;
    let (staging, read_only) = (Path::new(&request.staging_target_path), request.readonly || access.read_only());
    if !staging.is_absolute() {
        return Err(fault!(FAILED_PRECONDITION, "staging_target_path is required; stage the volume first"));
    }

    let device = LoopDevice::find(&item.place.image())?;
    let published = Targets::load(&item.place, device.as_ref());
    if published.contains(target) {
        return require_same(&item, device.as_ref(), target, &access, read_only).map(|()| Default::default());
    }
    if access.single_target() {
        published.require_none()?;
    }

    if targets::shown(&item.place, device.as_ref(), target).is_some() {
        // An earlier call ended between its steps.
        if read_only && is_mounted(target)? {
            make_read_only(target)?;
        }
        require_same(&item, device.as_ref(), target, &access, read_only)?;
    } else if is_mounted(target)? || target.is_symlink() {
        return Err(fault!(ALREADY_EXISTS, "something else is at {}", target.display()));
    } else if item.record.backing == Backing::Directory {
        publish_directory(&item.place.data(), target, read_only, plugin.rights())?;
    } else if access.block {
        publish_device(&item, target, read_only)?;
    } else if targets::shown(&item.place, device.as_ref(), staging) == Some(Shown::Filesystem) {
        bind(staging, target, read_only)?;
    } else {
        // A bind of the bare directory would send the consumer's data to the wrong disk.
        return Err(fault!(FAILED_PRECONDITION, "the volume is not staged at {}", staging.display()));
    }
    published.add(target);
    Ok(Default::default())
}

pub fn require_allowed(plugin: &Plugin, item: &Item, access: &Access) -> Result<()> {
    access
        .objection(item.record.backing, plugin.rights())
        .map_or(Ok(()), |why| Err(fault!(FAILED_PRECONDITION, "{why}")))
}

fn require_same(
    item: &Item,
    device: Option<&LoopDevice>,
    target: &Path,
    access: &Access,
    read_only: bool,
) -> Result<()> {
    let is_block = targets::shown(&item.place, device, target) == Some(Shown::Device);
    let is_read_only = match device {
        Some(device) if is_block => device.read_only(),
        _ => stage::is_read_only(target)?,
    };
    if (is_block, is_read_only) == (access.block, read_only) {
        return Ok(());
    }
    let how = if is_read_only { "read-only" } else { "writable" };
    Err(fault!(ALREADY_EXISTS, "the volume is at {} already, {how}, and not as asked now", target.display()))
}

fn publish_directory(data: &Path, target: &Path, read_only: bool, rights: Rights) -> Result<()> {
    // A link would be made to a missing directory too.
    data.metadata().context("find", data)?;
    match rights {
        Rights::None if read_only => Err(fault!(FAILED_PRECONDITION, "{WHY_DIRECTORIES}, with no read-only access")),
        Rights::None => remove_target(target).and_then(|()| symlink(data, target).context("create", target)),
        Rights::Images | Rights::Binds => bind(data, target, read_only),
    }
}

/// The device is attached here and not by the stage, since only now is it known whether it may be written: a
/// read-only bind would not protect it.
fn publish_device(item: &Item, target: &Path, read_only: bool) -> Result<()> {
    let mut device = stage::attach(item, read_only)?;
    if device.read_only() != read_only {
        return Err(fault!(FAILED_PRECONDITION, "a block volume cannot be read-only and writable at the same time"));
    }
    device.keep()?;
    bind(&device.path, target, read_only).or_else(|failed| release(device).and(Err(failed)))
}

fn bind(source: &Path, target: &Path, read_only: bool) -> Result<()> {
    let made = match source.is_dir() {
        true => fs::create_dir(target),
        false => OpenOptions::new().write(true).create_new(true).open(target).map(drop),
    };
    made.or_else(|error| if error.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
        .context("create", target)?;
    mount_bind(source, target).context("bind the volume at", target)?;
    if read_only { make_read_only(target) } else { Ok(()) }
}

fn make_read_only(target: &Path) -> Result<()> {
    let kept = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    let present = MountFlags::from_bits_truncate(statvfs(target).context("inspect", target)?.f_flag.bits() as u32);
    mount_remount(target, present & kept | MountFlags::BIND | MountFlags::RDONLY, "").context("protect", target)
}

pub fn unpublish(plugin: &Plugin, request: NodeUnpublishVolumeRequest) -> Result<NodeUnpublishVolumeResponse> {
    let id = required("volume_id", &request.volume_id)?;
    let target = absolute("target_path", &request.target_path)?;
    let Some((place, _hold)) = take_for_teardown(plugin, id, target)? else {
        return remove_target(target).map(|()| Default::default());
    };
    let device = LoopDevice::find(&place.image())?;
    unmount_own(&place, device.as_ref(), target)?;
    if !is_mounted(target)? {
        remove_target(target)?;
    }
    device.map(release).transpose()?;
    Ok(Default::default())
}

/// Holds a volume without reading its record, which teardown does not need. `None` if neither it nor a mount is there.
pub fn take_for_teardown<'a>(plugin: &'a Plugin, id: &str, path: &Path) -> Result<Option<(Place, Hold<'a>)>> {
    if let Some(place) = plugin.shelf.locate(Kind::Volume, id) {
        let hold = plugin.busy.hold(&place.0, Use::Change)?;
        if files::exists(&place.0)? {
            return Ok(Some((place, hold)));
        }
    }
    if is_mounted(path)? {
        return Err(fault!(NOT_FOUND, "there is no volume {id:?}, so what is mounted at {} is left", path.display()));
    }
    Ok(None)
}

/// Unmounts `path`, unless it plainly shows something other than this volume.
pub fn unmount_own(place: &Place, device: Option<&LoopDevice>, path: &Path) -> Result<()> {
    // A filesystem that has shut down answers no `stat`, and a deleted image identifies nothing.
    let can_tell = path.exists() && (place.image().exists() || place.data().exists());
    if !is_mounted(path)? || (can_tell && targets::shown(place, device, path).is_none()) {
        return Ok(());
    }
    match unmount(path, UnmountFlags::NOFOLLOW) {
        Err(Errno::BUSY) => Err(fault!(INTERNAL, "{} is busy: a process has files open there", path.display())),
        other => other.context("unmount", path),
    }
}

/// Detaches a kept device, unless its node is bound somewhere, which is then returned: with the number free again,
/// that bind would come to show another volume. Any other device goes by itself.
pub fn release(device: LoopDevice) -> Result<Option<PathBuf>> {
    if !device.is_kept() {
        return Ok(None);
    }
    let mut bound = None;
    mount_table::visit(&mut |mount| {
        if mount.root.file_name() == device.path.file_name() && mount.point != device.path {
            bound = Some(mount.point.clone());
        }
    })
    .context("find the binds of", &device.path)?;
    if bound.is_none() {
        device.detach()?;
    }
    Ok(bound)
}

/// Removes only what a publish makes: an empty directory, an empty file or a link.
fn remove_target(target: &Path) -> Result<()> {
    match if_present(target.symlink_metadata()).context("inspect", target)? {
        None => Ok(()),
        Some(found) if found.is_dir() => fs::remove_dir(target).context("remove", target),
        Some(found) if found.is_symlink() || (found.is_file() && found.len() == 0) => {
            fs::remove_file(target).context("remove", target)
        }
        Some(_) => Err(fault!(FAILED_PRECONDITION, "{} was not made by this plugin; move it away", target.display())),
    }
}

pub fn is_mounted(path: &Path) -> Result<bool> {
    mount_table::is_mount_point(path).context("look for a mount at", path)
}
