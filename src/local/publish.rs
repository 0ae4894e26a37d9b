//! The node's call that puts a volume at a target path.

use std::fs::{self, OpenOptions};
use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::Path;

use rustix::fs::statvfs;
use rustix::mount::{MountFlags, mount_bind, mount_remount};

use super::access::{Access, Rights, WHY_DIRECTORIES};
use super::busy::Use;
use super::devices;
use super::fault::{Context, Result, fault};
use super::loop_device::LoopDevice;
use super::plugin::{Plugin, required};
use super::record::Backing;
use super::shelf::{Item, Kind};
use super::targets::{self, Shown, Targets, absolute, is_mounted};
use crate::proto::csi::*;

pub fn publish(plugin: &Plugin, request: NodePublishVolumeRequest) -> Result<NodePublishVolumeResponse> {
    let id = required("volume_id", &request.volume_id)?;
    let target = absolute("target_path", &request.target_path)?;
    let access = Access::parse(&request.volume_capability)?;
    let (item, _hold) = plugin.take(Kind::Volume, id, Use::Change)?;
    plugin.require_allowed(&item, &access)?;
    let staging = Path::new(&request.staging_target_path);
    let read_only = request.readonly || access.read_only() || item.record.is_view()?;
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
        // Our own handle would count as a user.
        drop(device);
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
        _ => targets::is_read_only(target)?,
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
        Rights::None => targets::remove(target).and_then(|()| symlink(data, target).context("create", target)),
        Rights::Images | Rights::Binds => bind(data, target, read_only),
    }
}

/// The device is attached here and not by the stage, since only now is it known whether it may be written: a
/// read-only bind would not protect it.
fn publish_device(item: &Item, target: &Path, read_only: bool) -> Result<()> {
    let mut device = devices::attach_for_block_access(item, read_only)?;
    if device.read_only() != read_only {
        return Err(fault!(FAILED_PRECONDITION, "a block volume cannot be read-only and writable at the same time"));
    }
    device.keep()?;
    bind(&device.path, target, read_only)
        .or_else(|failed| devices::release(&item.place.image(), device).and(Err(failed)))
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
    /// `statvfs` has its own number for this flag. The kernel keeps the atime flags by itself.
    const ST_NOSYMFOLLOW: u64 = 0x2000;
    let present = statvfs(target).context("inspect", target)?.f_flag.bits();
    let mut kept =
        MountFlags::from_bits_truncate(present as u32) & (MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC);
    kept.set(MountFlags::NOSYMFOLLOW, present & ST_NOSYMFOLLOW != 0);
    mount_remount(target, kept | MountFlags::BIND | MountFlags::RDONLY, "").context("protect", target)
}
