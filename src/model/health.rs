//! What the looks at volumes and pools find, and what a consumer may ask to have done about a failure.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::words::words;
use super::{Id, Op, Serial, Unknown, is_default};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Condition {
    pub abnormal: bool,
    pub message: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub total: u64,
    pub used: u64,
    pub available: u64,
}

/// The `[health]` table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HealthConfig {
    pub interval: Duration,
    pub full_percent: u8,
}

impl Default for HealthConfig {
    fn default() -> Self {
        Self { interval: Duration::from_secs(30), full_percent: 90 }
    }
}

words! {
    /// What is done when a consumer's mount dies, or its stage, start hook or check hook keeps failing.
    #[derive(Default)]
    pub enum OnFailure {
        #[default]
        Report = "report",
        Remount = "remount",
        Move = "move",
    }
}

impl Usage {
    /// As `df` has it: space that is reserved for root counts as neither used nor available. CSI lets a plugin leave
    /// `available` out, so a zero there says nothing.
    pub fn percent(self) -> u8 {
        let whole = if self.available == 0 { self.total } else { self.used.saturating_add(self.available) };
        let percent = (u128::from(self.used) * 100).checked_div(whole.into()).unwrap_or(0);
        percent.min(100) as u8
    }
}

words! {
    pub enum UsageUnit {
        Bytes = "bytes",
        Inodes = "inodes",
    }
}

/// A volume or pool is at or above `full_percent`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Full {
    pub unit: UsageUnit,
    pub percent: u8,
    pub total_bytes: u64,
}

impl Full {
    pub fn of(bytes: Option<Usage>, inodes: Option<Usage>, full_percent: u8) -> Option<Self> {
        let total_bytes = bytes.map_or(0, |bytes| bytes.total);
        let full = |unit, usage: Option<Usage>| {
            Some(Self { unit, percent: usage?.percent(), total_bytes }).filter(|full| full.percent >= full_percent)
        };
        full(UsageUnit::Bytes, bytes).or_else(|| full(UsageUnit::Inodes, inodes))
    }
}

/// Something that is wrong with a volume on one node, although no step has failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Concern {
    /// In the words of the kernel or the plugin.
    Abnormal(String),
    LookFailed(String),
    LookHangs(Op),
    /// A step on the host, which has no time limit.
    StepHangs(Op),
    Full(Full),
    /// It is in use, and attached under an id that the plugin no longer gives this node.
    NodeIdChanged,
}

impl Concern {
    /// Whether two differ only as one look does from the next, which is not worth a write.
    pub fn is_like(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Abnormal(_), Self::Abnormal(_)) | (Self::LookFailed(_), Self::LookFailed(_)) => true,
            // The size of a ZFS dataset moves a little all the time.
            (Self::Full(ours), Self::Full(theirs)) => {
                ours.unit == theirs.unit && ours.total_bytes.abs_diff(theirs.total_bytes) <= ours.total_bytes / 100
            }
            _ => self == other,
        }
    }
}

/// What a node asks the manager to do about its attachment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AttachmentDoubt {
    /// Repeat the attach. The id tells this request from earlier ones.
    Repeat(Id),
    /// Undo the attachment with this id and make another: the node's id has changed, and nobody has the volume.
    Replace(Id),
}

/// Why a consumer counts as failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ConsumerFailure {
    CheckFails(String),
    /// It has had as many repairs as it may have.
    NotRepaired(String),
    /// It asks the manager to be moved.
    AwaitsMove(String),
}

/// The last step that auto-grow has taken.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GrowthStep {
    pub change: Serial,
    /// The step shows once the volume's usage has this total.
    pub awaited_total: u64,
    /// The record's count of retries at the time. A step that was refused is taken again after the next retry.
    #[serde(default, skip_serializing_if = "is_default")]
    pub retries: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub refusal: Option<String>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

/// What is known of a mounted volume.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct VolumeHealth {
    pub usage: Option<Usage>,
    pub condition: Option<Condition>,
}

/// Something that is wrong with a plugin's storage as a whole.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PoolConcern {
    Full(Full),
    /// What the kernel says of the filesystem that holds it.
    Broken(String),
    /// GetCapacity says that nothing is left.
    Exhausted,
    LookFailed(String),
    LookHangs(Op),
}

#[cfg(test)]
mod tests {
    use super::*;

    fn usage(total: u64, used: u64, available: u64) -> Option<Usage> {
        Some(Usage { total, used, available })
    }

    #[test]
    fn full_is_at_or_above_the_bound_in_bytes_or_inodes() {
        let unit = |bytes, inodes| Full::of(bytes, inodes, 90).map(|full| full.unit);
        assert_eq!(unit(usage(1000, 899, 101), None), None);
        assert_eq!(unit(usage(1000, 900, 100), None), Some(UsageUnit::Bytes));
        assert_eq!(unit(usage(1000, 1, 999), usage(10, 10, 0)), Some(UsageUnit::Inodes));
        assert_eq!(unit(usage(1000, 860, 90), None), Some(UsageUnit::Bytes), "root's reserve is not available");
    }

    #[test]
    fn figures_that_are_missing_or_absurd_make_nothing_full() {
        assert_eq!(Full::of(usage(1000, 10, 0), usage(0, 0, 0), 90), None);
        assert_eq!(usage(1, u64::MAX, 0).unwrap().percent(), 100);
    }
}
