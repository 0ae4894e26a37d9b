//! Copies volumes as they are at one instant, for snapshots, groups and clones.

use std::time::Duration;

use super::fault::{Result, fault};
use super::freeze::{self, Freezer, Frozen};
use super::image::{Copied, Image};
use super::loop_device::{self, LoopDevice};
use super::pause::Pause;
use super::record::Backing;
use super::shelf::{Item, Place};
use super::space::Space;
use super::tree::{self, Survey};
use super::tree_copy;

/// What keeps a source the same during its copy, or shows afterwards that it was.
enum Stillness<'a> {
    /// It is detached, or its device is read-only.
    Unwritable,
    Frozen(Frozen<'a>),
    /// A device that cannot be frozen, and its count of writes beforehand.
    Device(LoopDevice, Option<u64>),
    Tree(Survey),
}

/// How the copies were made.
pub struct Copies {
    /// For each source.
    pub were_frozen: Vec<bool>,
    /// They share their blocks with their sources.
    pub are_reflinks: bool,
}

/// Copies the data of each source into its place, and flushes it. All copies show the same instant.
pub fn copy_all(freezer: &Freezer, pairs: &[(&Item, &Place)], max_pause: Option<Duration>) -> Result<Copies> {
    let mut holds_writers = false;
    if max_pause.is_some() {
        for (source, _) in pairs {
            holds_writers |= flush(source)?;
        }
    }
    let pause = Pause::new(max_pause.filter(|_| holds_writers));
    let proceed = || freezer.proceed().and_then(|()| pause.check());
    let thaw = || pairs.iter().for_each(|(source, _)| freezer.thaw(&source.id));
    let (images, copies) = pause.during(&thaw, &mut || copy_while_still(freezer, pairs, &proceed))?;
    // Writers need not wait for the flush.
    images.iter().try_for_each(Image::sync).map(|()| copies)
}

/// A freeze cannot be cut short while it flushes, so most of that is done before. True if the source is mounted.
fn flush(source: &Item) -> Result<bool> {
    LoopDevice::find(&source.place.image())?.map_or(Ok(false), |device| freeze::flush(&device))
}

fn copy_while_still(
    freezer: &Freezer,
    pairs: &[(&Item, &Place)],
    proceed: &dyn Fn() -> Result<()>,
) -> Result<(Vec<Image>, Copies)> {
    let mut stillness = Vec::new();
    for (source, _) in pairs {
        stillness.push(still(freezer, source)?);
        proceed()?;
    }
    let (mut images, mut at_once) = (Vec::new(), false);
    for ((source, place), stillness) in pairs.iter().zip(&stillness) {
        if let Stillness::Tree(survey) = stillness {
            Space::of(&place.0)?.require(survey.bytes)?;
            // A file that vanishes under the copy fails it; the change is the better explanation.
            tree_copy::copy(&source.place.data(), &place.data(), proceed)
                .or_else(|failed| require_unchanged(source, stillness).and(Err(failed)))?;
        } else {
            let image = Image::create(place.image())?;
            at_once = image.copy_from(&source.open_image(false)?, proceed)? == Copied::AtOnce;
            images.push(image);
        }
    }
    proceed()?;
    if !at_once || pairs.len() > 1 {
        pairs.iter().zip(&stillness).try_for_each(|((source, _), stillness)| require_unchanged(source, stillness))?;
    }
    proceed()?;
    let were_frozen = stillness.iter().map(|stillness| matches!(stillness, Stillness::Frozen(_))).collect();
    Ok((images, Copies { were_frozen, are_reflinks: at_once }))
}

fn still<'a>(freezer: &'a Freezer, source: &Item) -> Result<Stillness<'a>> {
    if source.record.backing == Backing::Directory {
        return tree::survey(&source.place.data()).map(Stillness::Tree);
    }
    let Some(device) = LoopDevice::find(&source.place.image())? else {
        loop_device::require_detached(&source.place.image())?;
        return Ok(Stillness::Unwritable);
    };
    if device.read_only() {
        return Ok(Stillness::Unwritable);
    }
    if let Some(frozen) = freezer.freeze(&source.id, &device)? {
        return Ok(Stillness::Frozen(frozen));
    }
    device.sync()?;
    let written = device.written()?;
    Ok(Stillness::Device(device, written))
}

fn require_unchanged(source: &Item, stillness: &Stillness) -> Result<()> {
    let unchanged = match stillness {
        Stillness::Unwritable => true,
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
