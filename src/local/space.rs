//! How much room the data disk has, keeping a reserve.

use std::fs::File;
use std::path::Path;

use rustix::fs::{StatVfs, fstatvfs, statvfs};

use super::fault::{Context, Result, fault};
use crate::limits::{LOCAL_RESERVE_MAX_BYTES, LOCAL_RESERVE_MIN_BYTES};
use crate::model::format_size;

pub struct Space {
    free: u64,
    reserve: u64,
}

impl From<StatVfs> for Space {
    fn from(disk: StatVfs) -> Space {
        Space::new(disk.f_blocks.saturating_mul(disk.f_frsize), disk.f_bavail.saturating_mul(disk.f_frsize))
    }
}

impl Space {
    pub fn of(dir: &Path) -> Result<Space> {
        statvfs(dir).map(Space::from).context("measure the disk of", dir)
    }

    pub fn of_open(file: &File, path: &Path) -> Result<Space> {
        fstatvfs(file).map(Space::from).context("measure the disk of", path)
    }

    fn new(total: u64, free: u64) -> Space {
        Space { free, reserve: (total / 20).clamp(LOCAL_RESERVE_MIN_BYTES, LOCAL_RESERVE_MAX_BYTES) }
    }

    /// With the reserve.
    pub fn free(&self) -> u64 {
        self.free
    }

    pub fn reserve(&self) -> u64 {
        self.reserve
    }

    pub fn available(&self) -> u64 {
        self.free.saturating_sub(self.reserve)
    }

    /// In whole mebibytes, with one left for the volume's directory and record.
    pub fn largest_volume(&self) -> u64 {
        (self.available() >> 20).saturating_sub(1) << 20
    }

    /// With `bytes` zero, this asks only that the reserve be whole.
    pub fn require(&self, bytes: u64) -> Result<()> {
        if self.free >= self.reserve.saturating_add(bytes) {
            return Ok(());
        }
        let needed = if bytes == 0 { String::new() } else { format!("{} needed, ", format_size(bytes)) };
        Err(fault!(
            OUT_OF_RANGE,
            "not enough space on the data disk: {needed}{} available ({} free, {} kept in reserve); ask for less, or \
             remove volumes or snapshots",
            format_size(self.available()),
            format_size(self.free),
            format_size(self.reserve)
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn the_reserve_is_a_twentieth_within_bounds() {
        for (total, reserve) in [(100 * MIB, 16 * MIB), (2000 * MIB, 100 * MIB), (u64::MAX, 1024 * MIB)] {
            assert_eq!(Space::new(total, total).available(), total - reserve);
        }
    }

    #[test]
    fn a_refusal_gives_the_figures() {
        let space = Space::new(2000 * MIB, 300 * MIB + MIB / 2);
        assert_eq!(space.require(200 * MIB), Ok(()));
        let message = space.require(201 * MIB).unwrap_err().message;
        assert!(message.contains("201MiB needed, 200.5MiB available (300.5MiB free, 100MiB kept"), "{message}");
        assert!(space.require(u64::MAX).is_err());
        assert!(Space::new(2000 * MIB, 99 * MIB).require(0).is_err());
    }
}
