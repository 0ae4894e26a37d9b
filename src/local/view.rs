//! Read-only volumes that show a snapshot's own data, so that reading a snapshot copies nothing.
//!
//! The image of a view is a hard link to the snapshot's, and its data directory a symbolic link. All views of one image
//! share a read-only loop device.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use super::fault::{Context, Result};
use super::filesystem::Filesystem;
use super::loop_device::LoopDevice;
use super::record::Backing;
use super::shelf::{Item, Place};

/// Puts a link to the snapshot's data in `draft`. False if only a copy will do.
pub fn link(snapshot: &Item, root: &Path, draft: &Place) -> Result<bool> {
    if snapshot.record.backing == Backing::Directory {
        // Relative, since the data directory may be mounted elsewhere one day. Drafts lie as deep as volumes do.
        let data = snapshot.place.data();
        let target = Path::new("../..").join(data.strip_prefix(root).unwrap_or(&data));
        return symlink(target, draft.data()).context("link to", &data).map(|()| true);
    }
    snapshot.open_image(false)?;
    Ok(is_clean(snapshot)? && fs::hard_link(snapshot.place.image(), draft.image()).is_ok())
}

/// Whether the image can be read without a replay of its journal, which would write to it.
fn is_clean(snapshot: &Item) -> Result<bool> {
    let image = snapshot.place.image();
    Ok(match snapshot.record.backing.filesystem() {
        None => true,
        Some(Filesystem::Ext4) => Filesystem::Ext4.superblock(&image)?.is_some_and(|found| !found.may_need_replay),
        // A freeze writes everything to its place, and leaves the log marked as dirty all the same.
        Some(Filesystem::Xfs) if snapshot.record.was_frozen => true,
        Some(Filesystem::Xfs) => Filesystem::Xfs.starts_read_only(&LoopDevice::attach(&image, true, true)?.path),
    })
}
