//! Space that a thin volume sets aside, so that it can be mounted after it has filled the data disk.
//!
//! A mount replays the journal and a delete writes metadata, and both may land in holes of the image. With no room for
//! that, the files that fill the disk could never be removed.

use super::fault::Result;
use super::files;
use super::image::Image;
use super::shelf::Item;
use super::space::Space;

/// Covers the 2 MiB of log that XFS writes at a mount, and as much again.
const SPARE_MIN_BYTES: u64 = 8 << 20;
/// More would be waste when there are many thin volumes.
const SPARE_MAX_BYTES: u64 = 64 << 20;

/// Before a mount: sets the space aside if the disk has room, and gives some back if the disk is full.
pub fn adjust(item: &Item) -> Result<()> {
    let path = item.place.spare();
    let wanted = (item.record.size_bytes / 64).clamp(SPARE_MIN_BYTES, SPARE_MAX_BYTES);
    let space = Space::of(&item.place.0)?;
    let spare = if files::exists(&path)? { Some(Image::open(path.clone(), true)?) } else { None };
    match spare {
        // Only half, since the volume's user may fill the disk again before anybody has cleaned up.
        Some(spare) if space.free() < wanted / 2 => spare.shorten(spare.length()? / 2),
        _ if space.available() < wanted => Ok(()),
        Some(spare) => spare.grow(wanted, false),
        None => Image::create(path)?.grow(wanted, false),
    }
}
