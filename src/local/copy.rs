//! Copies volumes as they are at one instant, for snapshots, groups and clones.

use super::fault::{Result, fault};
use super::freeze::{Freezer, Frozen};
use super::image::{Copied, Image};
use super::loop_device::{self, LoopDevice};
use super::record::Backing;
use super::shelf::{Item, Place};
use super::space::Space;
use super::tree::{self, Survey};
use super::tree_copy;

/// What keeps a source the same during its copy, or shows afterwards that it was.
enum Stillness<'a> {
    Detached,
    Frozen(Frozen<'a>),
    /// A device that cannot be frozen, and its count of writes beforehand.
    Device(LoopDevice, Option<u64>),
    Tree(Survey),
}

/// Copies the data of each source into its place, and flushes it. All copies show the same instant.
pub fn copy_all(freezer: &Freezer, pairs: &[(&Item, &Place)]) -> Result<()> {
    let stillness = pairs.iter().map(|(source, _)| still(freezer, source)).collect::<Result<Vec<_>>>()?;
    let (mut images, mut at_once) = (Vec::new(), false);
    for ((source, place), stillness) in pairs.iter().zip(&stillness) {
        if let Stillness::Tree(survey) = stillness {
            Space::of(&place.0)?.require(survey.bytes)?;
            // A file that vanishes under the copy fails it; the change is the better explanation.
            tree_copy::copy(&source.place.data(), &place.data(), &|| freezer.proceed())
                .or_else(|failed| require_unchanged(source, stillness).and(Err(failed)))?;
        } else {
            let image = Image::create(place.image())?;
            at_once = image.copy_from(&source.open_image(false)?, &|| freezer.proceed())? == Copied::AtOnce;
            images.push(image);
        }
    }
    freezer.proceed()?;
    if !at_once || pairs.len() > 1 {
        pairs.iter().zip(&stillness).try_for_each(|((source, _), stillness)| require_unchanged(source, stillness))?;
    }
    freezer.proceed()?;
    // Writers need not wait for the flush.
    drop(stillness);
    images.iter().try_for_each(Image::sync)
}

fn still<'a>(freezer: &'a Freezer, source: &Item) -> Result<Stillness<'a>> {
    if source.record.backing == Backing::Directory {
        return tree::survey(&source.place.data()).map(Stillness::Tree);
    }
    let Some(device) = LoopDevice::find(&source.place.image())? else {
        loop_device::require_detached(&source.place.image())?;
        return Ok(Stillness::Detached);
    };
    if let Some(frozen) = freezer.freeze(&source.id, &device)? {
        return Ok(Stillness::Frozen(frozen));
    }
    device.sync()?;
    let written = device.written()?;
    Ok(Stillness::Device(device, written))
}

fn require_unchanged(source: &Item, stillness: &Stillness) -> Result<()> {
    let unchanged = match stillness {
        Stillness::Detached => true,
        Stillness::Frozen(frozen) if frozen.has_lasted() => true,
        Stillness::Frozen(_) => return Err(fault!(ABORTED, "{} was thawed during the copy; try again", source.id)),
        Stillness::Device(device, before) => before.is_some() && device.written()? == *before,
        Stillness::Tree(before) => tree::survey(&source.place.data())?.fingerprint == before.fingerprint,
    };
    if unchanged {
        return Ok(());
    }
    Err(fault!(
        FAILED_PRECONDITION,
        "{} was written to during the copy, and only a mounted filesystem can be frozen; pause its writers and try again",
        source.id
    ))
}
