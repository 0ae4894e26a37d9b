//! When each volume and pool is looked at: once in each interval, at a place in it that is its own.

use std::time::Duration;

use crate::limits::LOOK_SLOTS;

#[derive(Clone, Copy)]
pub struct Turn {
    slot: u32,
    since: Duration,
}

impl Turn {
    /// The `number`th to be given one, at the time `since`.
    pub fn new(number: u32, since: Duration) -> Self {
        Self { slot: number % LOOK_SLOTS, since }
    }

    /// What has only just come up is not asked about: most claims of `exec` end before that could tell anything.
    pub fn is_new(self, now: Duration, interval: Duration) -> bool {
        now < self.since.saturating_add(interval / 2)
    }

    pub fn next(self, now: Duration, interval: Duration) -> Duration {
        if self.is_new(now, interval) {
            return self.slot_after(self.since + interval / 2, interval).min(self.since + interval);
        }
        self.slot_after(now, interval)
    }

    fn slot_after(self, time: Duration, interval: Duration) -> Duration {
        let offset = interval / LOOK_SLOTS * self.slot;
        let past_slot = (time + interval - offset).as_nanos() % interval.as_nanos().max(1);
        time + interval - Duration::from_nanos(past_slot as u64)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn no_gap_is_longer_than_the_interval_and_the_turns_spread_over_it() {
        let (interval, start) = (Duration::from_secs(30), Duration::from_millis(4711));
        let mut places = BTreeSet::new();
        for number in 0..100 {
            let (turn, mut now) = (Turn::new(number, start), start);
            for _ in 0..4 {
                let next = turn.next(now, interval);
                assert!(now < next && next <= now + interval && !turn.is_new(next, interval));
                now = next;
            }
            places.insert(now.as_millis() % interval.as_millis());
        }
        assert_eq!(places.len(), LOOK_SLOTS as usize);
    }
}
