//! The node's calls that mount, grow and unmount a volume's filesystem. Block volumes and directories have none.

use std::mem;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::io::Errno;
use rustix::mount::mount;

use super::access::Access;
use super::busy::Use;
use super::fault::{Context, Result, fault};
use super::filesystem::{self, Filesystem, Superblock};
use super::image::Image;
use super::loop_device::LoopDevice;
use super::params::{Ownership, Params};
use super::plugin::{Plugin, required};
use super::publish;
use super::record::Backing;
use super::shelf::{Item, Kind};
use super::size::{Range, signed};
use super::targets::{self, Shown, Targets, absolute};
use super::tools;
use crate::model::format_size;
use crate::proto::csi::*;

pub fn stage(plugin: &Plugin, request: NodeStageVolumeRequest) -> Result<NodeStageVolumeResponse> {
    let id = required("volume_id", &request.volume_id)?;
    let staging = absolute("staging_target_path", &request.staging_target_path)?;
    let access = Access::parse(&request.volume_capability)?;
    let (mut item, _hold) = plugin.take(Kind::Volume, id, Use::Change)?;
    publish::require_allowed(plugin, &item, &access)?;

    if item.record.backing == Backing::Directory {
        admit_group(&item.place.data(), &access)?;
    } else if let Some(filesystem) = item.record.backing.filesystem().filter(|_| !access.block) {
        let device = if publish::is_mounted(staging)? {
            LoopDevice::find(&item.place.image())?
                .filter(|device| targets::shown(&item.place, Some(device), staging) == Some(Shown::Filesystem))
                .ok_or_else(|| fault!(ALREADY_EXISTS, "something else is mounted at {}", staging.display()))?
        } else {
            mount_image(&mut item, filesystem, staging, &access)?
        };
        plugin.freezer.thaw_leftover(id, &device)?;
        if !is_read_only(staging)? {
            settle_debts(&mut item, filesystem, staging, &device)?;
            admit_group(staging, &access)?;
        }
    }
    Ok(Default::default())
}

/// Attaches the image, with any holes that a crash or a resize has left filled again.
pub fn attach(item: &Item, read_only: bool) -> Result<LoopDevice> {
    let thin = Params::parse(&item.record.params)?.is_thin();
    let image = Image::open(item.place.image(), !read_only)?;
    if image.length()? < item.record.size_bytes {
        return Err(fault!(DATA_LOSS, "{} has been cut short; restore it from a copy", image.path.display()));
    }
    if !read_only {
        tolerate(item, image.grow(item.record.size_bytes, thin));
    }
    LoopDevice::attach(&image.path, read_only, thin)
}

fn mount_image(item: &mut Item, filesystem: Filesystem, staging: &Path, access: &Access) -> Result<LoopDevice> {
    let (name, image) = (item.record.backing.name(), item.place.image());
    let data = access.flags.data(filesystem.mount_option())?;
    // Writable even for readers: a journal may have to be replayed.
    let device = attach(item, false)?;
    let superblock = filesystem.superblock(&device.path)?;
    if superblock == Superblock::Unrecognised {
        return Err(fault!(
            FAILED_PRECONDITION,
            "{} no longer has an {name} superblock. It will not be formatted: repair it, or restore a snapshot",
            image.display()
        ));
    }
    if filesystem == Filesystem::Ext4 {
        prepare_ext4(item, &device, superblock == Superblock::NeedsCheck)?;
    }
    match mount(&device.path, staging, name, access.flags.generic, data.as_c_str()) {
        Err(errno @ (Errno::INVAL | Errno::UCLEAN | Errno::BADMSG)) => Err(fault!(
            FAILED_PRECONDITION,
            "the kernel refused to mount {} as {name}: {errno}. A mount flag is wrong or the filesystem needs repair; \
             dmesg says which",
            image.display()
        )),
        Err(Errno::NODEV) => Err(fault!(FAILED_PRECONDITION, "this kernel has no {name} driver")),
        mounted => mounted.context("mount the volume at", staging).map(|()| device),
    }
}

/// The work that ext4 needs done while unmounted. A missing tool puts it off, rather than keep the data from its user.
fn prepare_ext4(item: &mut Item, device: &LoopDevice, damaged: bool) -> Result<()> {
    let grow = item.record.growth_owed() && !Filesystem::Ext4.grows_mounted();
    if !(grow || damaged) || device.is_claimed() || !tolerate(item, tools::find("e2fsck").map(drop)) {
        return Ok(());
    }
    device.refresh_size()?;
    filesystem::check_ext4(&device.path, &item.place.image())?;
    if grow && tolerate(item, tools::find("resize2fs").map(drop)) {
        filesystem::grow_ext4(&device.path)?;
        device.sync()?;
        note_growth(item);
    }
    Ok(())
}

/// Does what had to wait for a writable mount.
fn settle_debts(item: &mut Item, filesystem: Filesystem, staging: &Path, device: &LoopDevice) -> Result<()> {
    if item.record.ownership_owed.is_set() {
        mem::take(&mut item.record.ownership_owed).apply(staging)?;
        note_debt_paid(item);
    }
    if item.record.growth_owed() && filesystem.grows_mounted() {
        // NodeExpandVolume reports the failure, and the volume is usable meanwhile.
        let grown = device.refresh_size().and_then(|()| grow(item, filesystem, staging));
        tolerate(item, grown);
    }
    Ok(())
}

/// Opens the top directory to the mount group. What is made below inherits the group.
fn admit_group(top: &Path, access: &Access) -> Result<()> {
    const GROUP_RWX_SETGID: u32 = 0o2070;
    let Some(group) = access.group else { return Ok(()) };
    let mode = top.metadata().context("inspect", top)?.mode() & 0o7777 | GROUP_RWX_SETGID;
    Ownership { user: None, group: Some(group), mode: Some(mode) }.apply(top)
}

fn grow(item: &mut Item, filesystem: Filesystem, point: &Path) -> Result<()> {
    filesystem.grow_mounted(point, item.record.size_bytes)?;
    note_growth(item);
    Ok(())
}

fn note_growth(item: &mut Item) {
    item.record.filesystem_bytes = item.record.size_bytes;
    note_debt_paid(item);
}

/// A full disk must not keep a preallocated volume from mounting. A debt that stays on record is only paid again.
fn note_debt_paid(item: &Item) {
    tolerate(item, item.record.save(&item.place.0));
}

/// Logs a failure that need not stop the mount. True if there was none.
fn tolerate(item: &Item, result: Result<()>) -> bool {
    result.inspect_err(|fault| log::warn!("local: volume {}: {}", item.id, fault.message)).is_ok()
}

pub fn is_read_only(point: &Path) -> Result<bool> {
    Ok(statvfs(point).context("inspect", point)?.f_flag.contains(StatVfsMountFlags::RDONLY))
}

pub fn unstage(plugin: &Plugin, request: NodeUnstageVolumeRequest) -> Result<NodeUnstageVolumeResponse> {
    let id = required("volume_id", &request.volume_id)?;
    let staging = absolute("staging_target_path", &request.staging_target_path)?;
    let Some((place, _hold)) = publish::take_for_teardown(plugin, id, staging)? else { return Ok(Default::default()) };
    let device = LoopDevice::find(&place.image())?;
    Targets::load(&place, device.as_ref()).require_none()?;
    publish::unmount_own(&place, device.as_ref(), staging)?;
    if let Some(device) = device
        && let Some(point) = publish::release(device)?
    {
        return Err(fault!(FAILED_PRECONDITION, "the volume's device is still bound at {}", point.display()));
    }
    Ok(Default::default())
}

pub fn expand(plugin: &Plugin, request: NodeExpandVolumeRequest) -> Result<NodeExpandVolumeResponse> {
    let (id, path) =
        (required("volume_id", &request.volume_id)?, required("volume_path", &request.volume_path)?.as_ref());
    let range = Range::parse(&request.capacity_range)?;
    let (mut item, _hold) = plugin.take(Kind::Volume, id, Use::Change)?;
    if !range.is_met_by(item.record.size_bytes) {
        let size = format_size(item.record.size_bytes);
        return Err(fault!(OUT_OF_RANGE, "the volume has only {size}; expand it on the controller first"));
    }

    let device = LoopDevice::find(&item.place.image())?;
    // A staged block volume or directory shows at no path, and has nothing to grow.
    let staged_bare = path == Path::new(&request.staging_target_path) && !publish::is_mounted(path)?;
    let shown = match targets::require_shown(&item, device.as_ref(), path) {
        Err(_) if staged_bare && !item.record.growth_owed() => None,
        shown => Some(shown?),
    };
    device.as_ref().map_or(Ok(()), LoopDevice::refresh_size)?;
    if let Some(filesystem) = item.record.backing.filesystem()
        && shown == Some(Shown::Filesystem)
        && item.record.growth_owed()
    {
        // A target may be read-only where the staging mount is not.
        let staging = Path::new(&request.staging_target_path);
        let point = if targets::shown(&item.place, device.as_ref(), staging) == shown { staging } else { path };
        if is_read_only(point)? {
            return Err(fault!(FAILED_PRECONDITION, "a filesystem that is mounted read-only cannot grow"));
        }
        grow(&mut item, filesystem, point)?;
    }
    Ok(NodeExpandVolumeResponse { capacity_bytes: signed(item.record.size_bytes), ..Default::default() })
}
