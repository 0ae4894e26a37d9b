//! How much the volumes that are plain directories hold. Only a walk can tell, and the agent asks at each health
//! interval, so the last answer stands while it must still be right, or while walking again would keep the disk busy.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Instant;

use parking_lot::Mutex;

use super::fault::Result;
use super::space::Space;
use super::tree;
use crate::limits::{LOCAL_QUICK_WALK, LOCAL_WALK_PAUSE_RATIO};

/// By volume id.
#[derive(Default)]
pub struct DirectorySizes(Mutex<BTreeMap<String, Measured>>);

#[derive(Clone, Copy)]
struct Measured {
    bytes: u64,
    /// While the disk has exactly this much free, nothing is being written and it may be asleep.
    disk_free: u64,
    next_walk: Instant,
}

impl DirectorySizes {
    pub fn of(&self, volume: &str, dir: &Path) -> Result<u64> {
        let (disk_free, started) = (Space::of(dir)?.free(), Instant::now());
        let last = self.0.lock().get(volume).copied();
        if let Some(last) = last.filter(|last| last.disk_free == disk_free || started < last.next_walk) {
            return Ok(last.bytes);
        }
        let bytes = tree::survey(dir)?.bytes;
        let took = started.elapsed();
        let next_walk = if took < LOCAL_QUICK_WALK { started } else { started + took * LOCAL_WALK_PAUSE_RATIO };
        self.0.lock().insert(volume.into(), Measured { bytes, disk_free, next_walk });
        Ok(bytes)
    }

    pub fn forget(&self, volume: &str) {
        self.0.lock().remove(volume);
    }
}
