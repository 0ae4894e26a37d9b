//! What holds a pool's space, and what has been promised of it.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::statvfs;

use super::fault::{Context, Result};
use super::record::Backing;
use super::shelf::{Item, Kind, Shelf};
use super::space::Space;
use super::tree;

/// All in bytes.
#[derive(Default)]
pub struct Account {
    pub total: u64,
    pub used: u64,
    pub free: u64,
    pub reserve: u64,
    pub volumes: u64,
    pub snapshots: u64,
    pub promised: u64,
    pub promised_unallocated: u64,
}

/// It reads every record, and walks the volumes that are plain directories, so it is only done when a user asks.
pub fn account(dir: &Path) -> std::result::Result<Account, String> {
    add_up(&Shelf { root: dir.into() }).map_err(|fault| fault.message)
}

fn add_up(shelf: &Shelf) -> Result<Account> {
    let disk = statvfs(&shelf.root).context("measure the disk of", &shelf.root)?;
    let [total, used] =
        [disk.f_blocks, disk.f_blocks.saturating_sub(disk.f_bfree)].map(|it| it.saturating_mul(disk.f_frsize));
    let space = Space::from(disk);
    let mut account = Account { total, used, free: space.free(), reserve: space.reserve(), ..Account::default() };
    // What is removed meanwhile, or has a damaged record, shows in the disk's own figures only.
    let items = |kind, ids: Vec<String>| ids.into_iter().filter_map(move |id| shelf.find(kind, &id).ok()?);
    for volume in items(Kind::Volume, shelf.ids(Kind::Volume)?).filter(|volume| !volume.place.shares_data()) {
        let held = held(&volume);
        account.volumes = account.volumes.saturating_add(held);
        if volume.record.backing == Backing::Directory || volume.record.is_thin() == Ok(true) {
            let size = volume.record.size_bytes;
            account.promised = account.promised.saturating_add(size);
            account.promised_unallocated = account.promised_unallocated.saturating_add(size.saturating_sub(held));
        }
    }
    account.snapshots = items(Kind::Snapshot, shelf.snapshot_ids()?).map(|it| held(&it)).fold(0, u64::saturating_add);
    Ok(account)
}

fn held(Item { place, record, .. }: &Item) -> u64 {
    match record.backing {
        Backing::Directory => tree::survey(&place.data()).map_or(0, |survey| survey.bytes),
        _ => place.image().metadata().map_or(0, |found| found.blocks().saturating_mul(512)),
    }
}
