//! When a volume gets its loop device, and when it gives it up.

use std::path::Path;

use grpcio::RpcStatusCode;

use super::fault::{PluginError, Result, fault};
use super::holders::{self, Holder};
use super::loop_device::{self, LoopDevice};
use super::shelf::Item;

/// Attaches the image, with any holes that a crash or a resize has left filled again.
pub fn attach(item: &Item, read_only: bool) -> Result<LoopDevice> {
    let thin = item.record.is_thin()?;
    let image = item.open_image(!read_only)?;
    if !read_only {
        item.tolerate(image.grow(item.record.size_bytes, thin));
    }
    drop(image);
    LoopDevice::attach(&item.place.image(), read_only, thin)
}

/// The device for a new block target: the one that the other targets show, or else one that nobody has.
pub fn attach_for_block_access(item: &Item, read_only: bool) -> Result<LoopDevice> {
    let image = item.place.image();
    let free = match LoopDevice::find(&image)? {
        Some(device) if device.is_kept() => release(&image, device),
        Some(device) => {
            drop(device);
            loop_device::require_detached(&image)
        }
        None => Ok(()),
    };
    // The last user will let go, so the caller should try again.
    free.map_err(|in_use| PluginError { code: RpcStatusCode::ABORTED, ..in_use })?;
    attach(item, read_only)
}

/// Detaches a kept device unless a target still shows it, and fails while anybody else has it. A device that is not
/// kept goes by itself.
pub fn release(image: &Path, device: LoopDevice) -> Result<()> {
    if !device.is_kept() {
        return Ok(());
    }
    // With the number free again, a bind of the node would come to show another volume.
    match holders::of_node(&device.path)? {
        Some(Holder::Mount(_)) => return Ok(()),
        Some(holder) => return Err(fault!(FAILED_PRECONDITION, "{} is still in use: {holder}", device.path.display())),
        None => device.detach()?,
    }
    let detached = loop_device::require_detached(image);
    // Kept again, so that the next call does not take it for the device of a staged filesystem.
    if detached.is_err()
        && let Some(mut device) = LoopDevice::find(image)?
    {
        device.keep()?;
    }
    detached
}
