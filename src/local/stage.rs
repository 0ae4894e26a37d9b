//! The node's call that mounts a volume's filesystem. Block volumes and directories have none.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, mem};

use rustix::io::Errno;
use rustix::mount::{MountFlags, mount};

use super::access::Access;
use super::busy::Use;
use super::fault::{Context, Result, fault};
use super::filesystem::{self, Filesystem};
use super::loop_device::LoopDevice;
use super::params::Ownership;
use super::plugin::{Plugin, required};
use super::record::Backing;
use super::shelf::{Item, Kind};
use super::space::Space;
use super::superblock::Superblock;
use super::targets::{self, Shown, absolute};
use super::{devices, growth, remains, spare, tools};
use crate::proto::csi::*;

pub fn stage(plugin: &Plugin, request: NodeStageVolumeRequest) -> Result<NodeStageVolumeResponse> {
    let id = required("volume_id", &request.volume_id)?;
    let staging = absolute("staging_target_path", &request.staging_target_path)?;
    let access = Access::parse(&request.volume_capability)?;
    let (mut item, _hold) = plugin.take(Kind::Volume, id, Use::Change)?;
    plugin.require_allowed(&item, &access)?;

    if item.record.backing == Backing::Directory && !item.record.is_link {
        admit_group(&item.place.data(), &access)?;
    } else if let Some(filesystem) = item.record.backing.filesystem().filter(|_| !access.block) {
        let device = if targets::is_mounted(staging)? {
            device_of_earlier_stage(&item, staging)?
        } else {
            mount_image(plugin, &mut item, filesystem, staging, &access)?
        };
        plugin.freezer.thaw_leftover(id, &device)?;
        if !targets::is_read_only(staging)? {
            settle_debts(&mut item, filesystem, staging, &device)?;
            if filesystem == Filesystem::Ext4 {
                remove_lone_lost_and_found(staging);
            }
            admit_group(staging, &access)?;
        }
    }
    Ok(Default::default())
}

fn device_of_earlier_stage(item: &Item, staging: &Path) -> Result<LoopDevice> {
    if let Some(device) = LoopDevice::find(&item.place.image())?
        && targets::shown(&item.place, Some(&device), staging) == Some(Shown::Filesystem)
    {
        return Ok(device);
    }
    if remains::at(&item.place, staging)?.is_some() {
        return Err(fault!(FAILED_PRECONDITION, "{}", remains::PROBLEM));
    }
    Err(fault!(ALREADY_EXISTS, "something else is mounted at {}", staging.display()))
}

fn mount_image(
    plugin: &Plugin,
    item: &mut Item,
    filesystem: Filesystem,
    staging: &Path,
    access: &Access,
) -> Result<LoopDevice> {
    let (name, image) = (filesystem.name(), item.place.image());
    let is_link = item.record.is_link;
    let data = access.flags.data(if is_link { filesystem.read_only_options() } else { filesystem.mount_option() })?;
    let flags = if is_link { access.flags.generic | MountFlags::RDONLY } else { access.flags.generic };
    if item.record.is_thin()? && !is_link {
        item.tolerate(spare::adjust(item));
    }
    // Writable even for readers, since a journal may have to be replayed. Only a clean image is ever linked to.
    let device = devices::attach(item, is_link)?;
    if device.is_kept() {
        return Err(fault!(ABORTED, "the volume is in use as the block device {}", device.path.display()));
    }
    require_superblock(item, filesystem, &device)?;
    if filesystem == Filesystem::Ext4 && !is_link && !device.is_claimed() {
        prepare_ext4(plugin, item, &device)?;
    }
    match mount(&device.path, staging, name, flags, data.as_c_str()) {
        Ok(()) => Ok(device),
        Err(errno @ (Errno::IO | Errno::NOSPC)) if Space::of(&image)?.available() == 0 => {
            Err(fault!(INTERNAL, "cannot mount the volume: {errno}. The data disk is full; free some space on it"))
        }
        Err(errno @ (Errno::INVAL | Errno::UCLEAN | Errno::BADMSG)) => Err(fault!(
            FAILED_PRECONDITION,
            "the kernel refused to mount {} as {name}: {errno}. A mount flag is wrong or the filesystem needs repair; \
             dmesg says which",
            image.display()
        )),
        Err(Errno::NODEV) => Err(fault!(FAILED_PRECONDITION, "this kernel has no {name} driver")),
        Err(errno) => Err(errno).context("mount the volume at", staging),
    }
}

fn require_superblock(item: &Item, filesystem: Filesystem, device: &LoopDevice) -> Result<Superblock> {
    filesystem.superblock(&device.path)?.ok_or_else(|| {
        fault!(
            FAILED_PRECONDITION,
            "{} no longer has an {} superblock. It will not be formatted: repair it, or restore a snapshot",
            item.place.image().display(),
            filesystem.name()
        )
    })
}

/// The work that ext4 needs done while unmounted. Only damage that the check cannot repair stops the mount.
fn prepare_ext4(plugin: &Plugin, item: &mut Item, device: &LoopDevice) -> Result<()> {
    plugin.growth_failures.lock().remove(&item.id);
    if item.record.growth_owed()
        && !Filesystem::Ext4.grows_mounted()
        && let Err(failed) = growth::grow_unmounted(item, device)
    {
        log::warn!("local: volume {} does not grow: {}", item.id, failed.message);
        plugin.growth_failures.lock().insert(item.id.clone(), failed.message);
    }
    let needs_check = require_superblock(item, Filesystem::Ext4, device)?.needs_check;
    if needs_check && item.tolerate(tools::find("e2fsck").map(drop)) {
        filesystem::check_ext4(&device.path, &item.place.image())?;
    }
    Ok(())
}

/// Does what had to wait for a writable mount.
fn settle_debts(item: &mut Item, filesystem: Filesystem, staging: &Path, device: &LoopDevice) -> Result<()> {
    if item.record.ownership_owed.is_set() {
        mem::take(&mut item.record.ownership_owed).apply(staging)?;
        item.note_debt_paid();
    }
    if item.record.growth_owed() && filesystem.grows_mounted() {
        // NodeExpandVolume reports the failure, and the volume is usable meanwhile.
        let grown = growth::grow_mounted(item, filesystem, staging, device);
        item.tolerate(grown);
    }
    Ok(())
}

/// Container engines fill only a volume that has no entry, and some databases insist on one. e2fsck makes the directory
/// again when it checks the filesystem.
fn remove_lone_lost_and_found(top: &Path) {
    if fs::read_dir(top).is_ok_and(|entries| entries.take(2).count() == 1) {
        let _unless_it_holds_something = fs::remove_dir(top.join("lost+found"));
    }
}

/// Opens the top directory to the mount group. What is made below inherits the group.
fn admit_group(top: &Path, access: &Access) -> Result<()> {
    const GROUP_RWX_SETGID: u32 = 0o2070;
    let Some(group) = access.group else { return Ok(()) };
    let mode = top.metadata().context("inspect", top)?.mode() & 0o7777 | GROUP_RWX_SETGID;
    Ownership { user: None, group: Some(group), mode: Some(mode) }.apply(top)
}
