//! A hierarchical timer wheel with a tick of one millisecond.
//!
//! A tick is read as digits in base 64, and there is a level for each digit. A timer sits at the level of the highest
//! digit in which its tick differs from the wheel's own, in the slot that this digit names. When time enters a slot,
//! its timers fire or drop to a finer level. Empty slots are skipped by bitmap, so a long jump costs no more than a
//! short one.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

type Tick = u64;

const DIGIT_BITS: u32 = 6;
const SLOTS: usize = 1 << DIGIT_BITS;
const LEVELS: usize = Tick::BITS.div_ceil(DIGIT_BITS) as usize;

/// At most one timer for each key.
pub struct Wheel<K> {
    now: Tick,
    deadlines: BTreeMap<K, Tick>,
    levels: [Level<K>; LEVELS],
}

struct Level<K> {
    /// One bit for each slot that holds a timer.
    occupied: u64,
    /// Allocated on first use. Slots are ordered, so that the caller sleeps until a timer is really due and is not
    /// woken just to move timers down a level.
    slots: Vec<BTreeSet<(Tick, K)>>,
}

impl<K> Default for Wheel<K> {
    fn default() -> Self {
        let levels = std::array::from_fn(|_| Level { occupied: 0, slots: Vec::new() });
        Wheel { now: 0, deadlines: BTreeMap::new(), levels }
    }
}

impl<K: Ord + Clone> Wheel<K> {
    /// Makes `key` fire at `at`, rounded up to a tick, in place of any timer it had.
    pub fn set(&mut self, key: K, at: Duration) {
        self.cancel(&key);
        let tick = saturate(at.as_nanos().div_ceil(1_000_000));
        self.deadlines.insert(key.clone(), tick);
        self.place((tick, key));
    }

    pub fn cancel(&mut self, key: &K) {
        let Some((key, tick)) = self.deadlines.remove_entry(key) else { return };
        let (level, slot) = self.position(tick);
        let level = &mut self.levels[level];
        level.slots[slot].remove(&(tick, key));
        if level.slots[slot].is_empty() {
            level.take(slot);
        }
    }

    /// Removes the timers that are due and gives their keys, ordered by deadline and then by key.
    pub fn expire(&mut self, now: Duration) -> Vec<K> {
        let now = saturate(now.as_millis());
        let mut reached = Vec::new();
        while let Some((level, slot)) =
            self.first_slot().filter(|&(level, slot)| self.start(level, slot) <= now.max(self.now))
        {
            reached.extend(self.levels[level].take(slot));
        }
        self.now = self.now.max(now);
        let mut due = Vec::new();
        for (tick, key) in reached {
            if tick <= now {
                self.deadlines.remove(&key);
                due.push(key);
            } else {
                self.place((tick, key));
            }
        }
        due
    }

    /// The earliest time at which [`Self::expire`] gives a key.
    pub fn next_deadline(&self) -> Option<Duration> {
        let (level, slot) = self.first_slot()?;
        self.levels[level].slots[slot].first().map(|(tick, _)| Duration::from_millis(*tick))
    }

    fn place(&mut self, timer: (Tick, K)) {
        let (level, slot) = self.position(timer.0);
        let level = &mut self.levels[level];
        level.slots.resize_with(SLOTS, BTreeSet::new);
        level.slots[slot].insert(timer);
        level.occupied |= 1 << slot;
    }

    /// The level and slot of a timer. Overdue ones share the slot of the present tick.
    fn position(&self, tick: Tick) -> (usize, usize) {
        let tick = tick.max(self.now);
        let level = ((tick ^ self.now) | 1).ilog2() / DIGIT_BITS;
        (level as usize, (tick >> (level * DIGIT_BITS)) as usize % SLOTS)
    }

    /// Every timer of a level is due before any of the next, so the lowest slot of the lowest level comes first.
    fn first_slot(&self) -> Option<(usize, usize)> {
        let level = self.levels.iter().position(|level| level.occupied != 0)?;
        Some((level, self.levels[level].occupied.trailing_zeros() as usize))
    }

    /// The first tick that a slot covers.
    fn start(&self, level: usize, slot: usize) -> Tick {
        let shift = level as u32 * DIGIT_BITS;
        ((self.now >> shift) & !(SLOTS as Tick - 1) | slot as Tick) << shift
    }
}

impl<K> Level<K> {
    fn take(&mut self, slot: usize) -> BTreeSet<(Tick, K)> {
        self.occupied &= !(1 << slot);
        std::mem::take(&mut self.slots[slot])
    }
}

fn saturate(millis: u128) -> Tick {
    Tick::try_from(millis).unwrap_or(Tick::MAX)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::Rng;
    use proptest::test_runner::{RngAlgorithm, TestRng};

    use super::*;

    fn held<K>(wheel: &Wheel<K>) -> usize {
        wheel.levels.iter().flat_map(|level| &level.slots).map(BTreeSet::len).sum()
    }

    #[test]
    fn agrees_with_a_sorted_list() {
        for seed in 0..=255 {
            let mut random = TestRng::from_seed(RngAlgorithm::XorShift, &[seed; 16]);
            let (mut wheel, mut model, mut now) = (Wheel::default(), BTreeMap::new(), 0u64);
            for _ in 0..300 {
                let key = random.next_u32() % 24;
                let span = random.next_u64() >> (63 - random.next_u32() % (1 + u32::from(seed) % 64));
                let either_way = if random.next_u32().is_multiple_of(8) {
                    now.saturating_sub(span)
                } else {
                    now.saturating_add(span)
                };
                match random.next_u32() % 6 {
                    0..=2 => {
                        wheel.set(key, Duration::from_millis(either_way));
                        model.insert(key, either_way);
                    }
                    3 => {
                        wheel.cancel(&key);
                        model.remove(&key);
                    }
                    step => {
                        now = model.values().min().filter(|_| step == 4).copied().unwrap_or(either_way);
                        let due: BTreeSet<_> =
                            model.iter().map(|(key, at)| (*at, *key)).filter(|(at, _)| *at <= now).collect();
                        model.retain(|_, at| *at > now);
                        let due: Vec<_> = due.into_iter().map(|(_, key)| key).collect();
                        assert_eq!(wheel.expire(Duration::from_millis(now)), due, "seed {seed}");
                    }
                }
                assert_eq!(
                    wheel.next_deadline(),
                    model.values().min().copied().map(Duration::from_millis),
                    "seed {seed}"
                );
                assert_eq!(held(&wheel), model.len(), "seed {seed}");
            }
        }
    }

    #[test]
    fn never_fires_early_within_a_tick() {
        let mut wheel = Wheel::default();
        wheel.set("a", Duration::from_micros(1500));
        assert!(wheel.expire(Duration::from_micros(1499)).is_empty());
        assert_eq!(wheel.next_deadline(), Some(Duration::from_millis(2)));
        assert_eq!(wheel.expire(Duration::from_millis(2)), ["a"]);
        assert_eq!(wheel.next_deadline(), None);
    }

    #[test]
    fn the_end_of_time_saturates() {
        let mut wheel = Wheel::default();
        wheel.set("a", Duration::MAX);
        assert!(wheel.expire(Duration::from_secs(1 << 50)).is_empty());
        assert_eq!(wheel.expire(Duration::MAX), ["a"]);
    }

    #[test]
    fn cancelled_timers_leave_nothing_behind() {
        let mut wheel = Wheel::default();
        for key in 0..10_000 {
            wheel.set(key, Duration::from_secs(key));
            wheel.set(key, Duration::from_secs(key * 7));
            wheel.cancel(&key);
        }
        assert_eq!((held(&wheel), wheel.deadlines.len(), wheel.next_deadline()), (0, 0, None));
    }
}
