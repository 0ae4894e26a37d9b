//! The time of day, as the pure core is told it.

use std::time::Duration;

use super::WallTime;

/// A reading of both clocks at one instant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WallClock {
    /// On the monotonic clock, since the agent started.
    pub at: Duration,
    pub since_1970: Duration,
}

impl WallClock {
    /// What it reads at `now`, unless it has been stepped meanwhile.
    pub fn advanced_to(self, now: Duration) -> Self {
        Self { at: now, since_1970: self.since_1970.saturating_add(now.saturating_sub(self.at)) }
    }

    pub fn seconds(self) -> WallTime {
        self.since_1970.as_secs().try_into().unwrap_or(WallTime::MAX)
    }

    /// The monotonic time at which it will read `time`, but at most `longest` from this reading.
    pub fn when(self, time: WallTime, longest: Duration) -> Duration {
        let wait = Duration::from_secs(time.try_into().unwrap_or(0)).saturating_sub(self.since_1970);
        self.at.saturating_add(wait.min(longest))
    }
}
