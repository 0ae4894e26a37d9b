//! The room that volumes need to overwrite what they share with their snapshots.
//!
//! A snapshot by reflink takes no space when it is cut. It takes space later, with each block that its volume
//! overwrites, and by then nothing can refuse it.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;

use super::fault::{Result, fault};
use super::files;
use super::shelf::{Item, Kind, Place, Shelf};
use super::space::Space;
use crate::model::format_size;

/// Fails unless the reserve stays whole even if every volume overwrites all that it shares, these new copies included.
pub fn require_room(shelf: &Shelf, copies: &[(&Item, &Place)]) -> Result<()> {
    let mut shared: BTreeMap<String, u64> = BTreeMap::new();
    for id in shelf.snapshot_ids()? {
        let Ok(Some(Item { place, record, .. })) = shelf.find(Kind::Snapshot, &id) else { continue };
        let most = shared.entry(record.source_volume.unwrap_or_default()).or_default();
        *most = allocated(&place).max(*most);
    }
    shared.extend(copies.iter().map(|(source, copy)| (source.id.clone(), allocated(copy))));
    shared.retain(|id, _| shelf.locate(Kind::Volume, id).is_some_and(|place| files::exists(&place.0) != Ok(false)));

    let needed = shared.into_values().fold(0, u64::saturating_add);
    let available = Space::of(&shelf.root)?.available();
    if needed <= available {
        return Ok(());
    }
    Err(fault!(
        RESOURCE_EXHAUSTED,
        "not enough space on the data disk: volumes need {} to overwrite what they would share with snapshots, and {} \
         is available; remove volumes or snapshots, or take that risk with the param keep_reserve=false",
        format_size(needed),
        format_size(available)
    ))
}

fn allocated(place: &Place) -> u64 {
    place.image().metadata().map_or(0, |found| found.blocks().saturating_mul(512))
}
