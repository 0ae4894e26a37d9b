//! Picks a volume's size from the range that was asked for.

use super::fault::{Result, fault};
use super::record::Backing;
use crate::limits::{LOCAL_DEFAULT_BYTES, LOCAL_MIN_EXT4_BYTES, LOCAL_MIN_XFS_BYTES, SIZE_BYTES};
use crate::model::format_size;
use crate::proto::csi::CapacityRange;

/// A filesystem block.
const UNIT: u64 = 4096;

pub struct Range {
    required: u64,
    limit: u64,
}

impl Range {
    pub fn parse(range: &CapacityRange) -> Result<Range> {
        match (u64::try_from(range.required_bytes), u64::try_from(range.limit_bytes)) {
            (Ok(required), Ok(0)) => Ok(Range { required, limit: SIZE_BYTES }),
            (Ok(required), Ok(limit)) if required <= limit => Ok(Range { required, limit }),
            _ => {
                Err(fault!(INVALID_ARGUMENT, "the capacity range is negative, or its limit is below what it requires"))
            }
        }
    }

    pub fn contains(&self, bytes: u64) -> bool {
        (self.required..=self.limit).contains(&bytes)
    }

    pub fn is_met_by(&self, bytes: u64) -> bool {
        bytes >= self.required
    }

    /// The size of a new, empty volume.
    pub fn for_new(&self, backing: Backing) -> Result<u64> {
        let default = if self.required == 0 { LOCAL_DEFAULT_BYTES.min(self.limit / UNIT * UNIT) } else { 0 };
        self.at_least(minimum(backing).max(default))
    }

    /// The smallest whole number of blocks in the range that is no less than `floor`.
    pub fn at_least(&self, floor: u64) -> Result<u64> {
        let bytes = self.required.max(floor).checked_next_multiple_of(UNIT).unwrap_or(u64::MAX);
        if bytes <= self.limit {
            return Ok(bytes);
        }
        Err(fault!(
            OUT_OF_RANGE,
            "this volume needs at least {} ({bytes} bytes, in blocks of {UNIT}), but may have at most {} bytes",
            format_size(bytes),
            self.limit
        ))
    }
}

pub fn minimum(backing: Backing) -> u64 {
    match backing {
        Backing::Directory | Backing::Raw => UNIT,
        Backing::Ext4 => LOCAL_MIN_EXT4_BYTES,
        Backing::Xfs => LOCAL_MIN_XFS_BYTES,
    }
}

/// CSI's signed form of a count.
pub fn signed(count: u64) -> i64 {
    i64::try_from(count).unwrap_or(i64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: i64 = 1 << 20;

    fn size(required_bytes: i64, limit_bytes: i64, backing: Backing) -> Option<i64> {
        let range = Range::parse(&CapacityRange { required_bytes, limit_bytes, ..Default::default() }).ok()?;
        range.for_new(backing).ok().map(signed)
    }

    #[test]
    fn sizes_round_up_within_the_range() {
        assert_eq!(size(0, 0, Backing::Ext4), Some(1024 * MIB));
        assert_eq!(size(0, 64 * MIB + 1, Backing::Ext4), Some(64 * MIB));
        assert_eq!(size(4097, 0, Backing::Raw), Some(8192));
        assert_eq!(size(64 * MIB, 0, Backing::Xfs), Some(300 * MIB));
        assert_eq!(size(64 * MIB, 64 * MIB, Backing::Ext4), Some(64 * MIB));
    }

    #[test]
    fn an_impossible_range_is_refused() {
        for (required, limit) in
            [(-1, 0), (0, -1), (2, 1), (0, 64 * MIB), (i64::MAX, 0), (400 * MIB + 1, 400 * MIB + 2)]
        {
            assert_eq!(size(required, limit, Backing::Xfs), None, "{required}..{limit}");
        }
    }
}
