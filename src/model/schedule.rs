//! Schedules: which volumes get a snapshot how often, and which of those snapshots are kept.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::words::words;
use super::{
    Invalid, Map, NodeName, ScheduleName, SecretRefs, SnapshotName, Unknown, VolumeName, check_map, check_secret_refs,
    is_default,
};
use crate::limits;

/// Seconds since 1970, in UTC, by a clock that may be wrong.
pub type WallTime = i64;

/// How many snapshots each rule keeps. A snapshot stays if any rule keeps it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Keep {
    pub last: u32,
    pub hourly: u32,
    pub daily: u32,
    pub weekly: u32,
    pub monthly: u32,
}

impl Keep {
    pub fn rules(self) -> [(KeepReason, u32); 5] {
        use KeepReason::*;
        [(Last, self.last), (Hourly, self.hourly), (Daily, self.daily), (Weekly, self.weekly), (Monthly, self.monthly)]
    }

    /// The count of one rule, as a user writes it.
    pub fn parse_count(text: &str) -> Result<u32, Invalid> {
        let limit = limits::KEPT_SNAPSHOTS;
        text.trim().parse().map_err(|_| Invalid(format!("expected a whole number from 0 to {limit}")))
    }
}

words! {
    /// Why a scheduled snapshot is not pruned.
    pub enum KeepReason {
        Newest = "newest",
        Last = "last",
        Hourly = "hourly",
        Daily = "daily",
        Weekly = "weekly",
        Monthly = "monthly",
        /// The oldest of all stays for as long as a rule has a place to spare.
        Oldest = "oldest",
        Future = "dated in the future",
        Protected = "protected",
        InUse = "in use",
        OtherVolume = "of a volume that is not in the schedule",
    }
}

/// A schedule as asked for, already checked against every limit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ScheduleSpec {
    /// Several make one group snapshot.
    pub volumes: Vec<VolumeName>,
    pub every_seconds: u32,
    pub keep: Keep,
    #[serde(default, skip_serializing_if = "is_default")]
    pub params: Map,
    /// With none, each snapshot takes its volumes'.
    #[serde(default, skip_serializing_if = "is_default")]
    pub secrets: SecretRefs,
    #[serde(flatten)]
    pub unknown: Unknown,
}

impl ScheduleSpec {
    pub fn check(volumes: &[String], every: Duration, keep: Keep, params: Map, secrets: &Map) -> Result<Self, Invalid> {
        let kept: u64 = keep.rules().iter().map(|(_, count)| u64::from(*count)).sum();
        if kept == 0 {
            return Err(Invalid("a schedule must keep something: give at least one keep rule a count above 0".into()));
        }
        if kept > limits::KEPT_SNAPSHOTS {
            return Err(Invalid(format!("the keep rules add up to {kept}; the limit is {}", limits::KEPT_SNAPSHOTS)));
        }
        let is_valid = (Duration::from_secs(1)..=limits::DURATION).contains(&every) && every.subsec_nanos() == 0;
        let Some(every_seconds) = u32::try_from(every.as_secs()).ok().filter(|_| is_valid) else {
            return Err(Invalid("every: give whole seconds, from 1s to 3650d, as in 15m or 1d".into()));
        };
        check_map("params", &params)?;
        let (volumes, secrets) = (check_volumes(volumes)?, check_secret_refs(secrets)?);
        Ok(Self { volumes, every_seconds, keep, params, secrets, unknown: Unknown::new() })
    }

    /// The latest multiple of `every` that is not after `time`.
    pub fn slot_of(&self, time: WallTime) -> WallTime {
        time.saturating_sub(time.rem_euclid(self.every()))
    }

    pub fn slot_after(&self, time: WallTime) -> WallTime {
        self.slot_of(time).saturating_add(self.every())
    }

    /// In seconds. A stored zero is damage, and must not divide.
    pub fn every(&self) -> i64 {
        self.every_seconds.max(1).into()
    }
}

fn check_volumes(texts: &[String]) -> Result<Vec<VolumeName>, Invalid> {
    if !(1..=limits::SNAPSHOT_MEMBERS).contains(&texts.len()) {
        return Err(Invalid(format!("a schedule is of 1 to {} volumes", limits::SNAPSHOT_MEMBERS)));
    }
    let mut volumes = Vec::new();
    for text in texts {
        let volume: VolumeName = text.trim().parse().map_err(|invalid: Invalid| invalid.within("volume"))?;
        if volumes.contains(&volume) {
            return Err(Invalid(format!("volume {volume} is named twice")));
        }
        volumes.push(volume);
    }
    Ok(volumes)
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schedule {
    pub name: ScheduleName,
    pub spec: ScheduleSpec,
    /// The nodes whose `volumes_dir` declares it. It goes when the last of them no longer does.
    #[serde(default, skip_serializing_if = "is_default")]
    pub declared_by: BTreeSet<NodeName>,
    /// When its latest run began, or else when it was set. It is stored with that run's snapshot, so no restart or new
    /// leader runs it again.
    pub last_due: WallTime,
    /// The number of the latest run whose end has been dealt with.
    #[serde(default, skip_serializing_if = "is_default")]
    pub last_ended: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub last_result: Option<RunResult>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunResult {
    pub time: WallTime,
    /// The snapshot that it made, or why it made none.
    pub outcome: Result<SnapshotName, String>,
}

/// The run that a snapshot was taken by.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ScheduledRun {
    pub schedule: ScheduleName,
    /// Orders a schedule's snapshots, whatever the clock has done.
    pub number: u64,
    pub time: WallTime,
}

/// Where a schedule stands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ScheduleStatus {
    /// In the past if it is overdue.
    pub next_run: WallTime,
    pub running: Option<SnapshotName>,
    /// How many of its snapshots are ready.
    pub snapshots: usize,
}

/// A schedule's snapshot that is ready. With no reason to keep it, it goes after the next run that succeeds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeptSnapshot {
    pub name: SnapshotName,
    pub time: WallTime,
    pub reasons: BTreeSet<KeepReason>,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(volumes: &[&str], milliseconds: u64, last: u32) -> Result<ScheduleSpec, Invalid> {
        let volumes: Vec<String> = volumes.iter().map(|name| name.to_string()).collect();
        let keep = Keep { last, ..Keep::default() };
        ScheduleSpec::check(&volumes, Duration::from_millis(milliseconds), keep, Map::new(), &Map::new())
    }

    #[test]
    fn a_bad_schedule_is_refused_with_its_reason() {
        for (refused, reason) in [
            (check(&["db"], 1000, 0), "at least one keep"),
            (check(&["db"], 1000, u32::MAX), "the limit"),
            (check(&["db"], 999, 1), "from 1s"),
            (check(&["db"], 1500, 1), "whole seconds"),
            (check(&[], 1000, 1), "1 to 64 volumes"),
            (check(&["db", " db"], 1000, 1), "twice"),
        ] {
            assert!(refused.unwrap_err().0.contains(reason), "{reason}");
        }
    }

    #[test]
    fn runs_fall_on_multiples_of_every() {
        let hourly = check(&["db"], 3_600_000, 1).unwrap();
        assert_eq!([-1, 0, 3599, 3600].map(|time| hourly.slot_after(time)), [0, 3600, 3600, 7200]);
    }
}
