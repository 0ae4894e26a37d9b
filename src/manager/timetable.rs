//! The wall clock, and the times at which schedules are to be looked at.

use std::collections::BTreeMap;
use std::time::Duration;

use super::retention::is_in_future;
use super::schedule_status;
use crate::limits;
use crate::model::{Schedule, ScheduleName, WallClock, WallTime};

#[derive(Default)]
pub struct Timetable {
    clock: WallClock,
    due: BTreeMap<ScheduleName, WallTime>,
    /// No schedule falls due between now and this time.
    earliest: Option<WallTime>,
}

impl Timetable {
    pub fn clock(&self) -> WallClock {
        self.clock
    }

    pub fn now(&self) -> WallTime {
        self.clock.seconds()
    }

    /// Takes a new reading, and gives the schedules that have to be looked at because of it.
    pub fn advance(&mut self, clock: WallClock) -> Vec<ScheduleName> {
        let now = clock.seconds();
        let before = std::mem::replace(&mut self.clock, clock).seconds();
        if now < before {
            self.earliest = None;
            return std::mem::take(&mut self.due).into_keys().collect();
        }
        if self.earliest.is_none_or(|earliest| now < earliest) {
            return Vec::new();
        }
        self.earliest = self.due.values().copied().filter(|due| *due > now).min();
        self.due.iter().filter(|(_, due)| (before..=now).contains(due)).map(|(name, _)| name.clone()).collect()
    }

    /// Whether the schedule is to run now. If not, [`Self::advance`] gives it when its time has come.
    pub fn is_due(&mut self, schedule: &Schedule, now: WallTime) -> bool {
        // While the clock is behind the record, only this table knows which run is awaited.
        let awaited = self.due.get(&schedule.name).copied().filter(|_| is_in_future(schedule.last_due, now));
        let due = awaited.unwrap_or_else(|| schedule_status::next_run(schedule, now));
        self.due.insert(schedule.name.clone(), due);
        if due > now {
            self.earliest = Some(self.earliest.map_or(due, |earliest| earliest.min(due)));
        }
        due <= now
    }

    pub fn forget(&mut self, name: &ScheduleName) {
        self.due.remove(name);
    }

    /// On the monotonic clock, which sees neither a step of the wall clock nor a suspend, so no wait is long.
    pub fn next_deadline(&self) -> Option<Duration> {
        Some(self.clock.when(self.earliest?, limits::CLOCK_CHECK_PAUSE))
    }
}
