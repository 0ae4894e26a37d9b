//! How long to pause before trying again.

use std::time::Duration;

use crate::limits::BACKOFF_FIRST;

/// The pause after failure number `attempt`, counted from 1.
///
/// It doubles up to `cap`, and `random` picks a point between half and all of it, so that volumes which failed
/// together do not come back together.
pub fn backoff(attempt: u32, cap: Duration, random: u64) -> Duration {
    let factor = 2u32.saturating_pow(attempt.saturating_sub(1));
    let full = BACKOFF_FIRST.saturating_mul(factor).min(cap);
    let spread = u64::try_from(full.as_millis() / 2).unwrap_or(u64::MAX);
    full.saturating_sub(Duration::from_millis(random % spread.saturating_add(1)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limits::BACKOFF_CAP;

    #[test]
    fn doubles_from_the_first_pause() {
        let pauses = [1, 2, 3, 4].map(|attempt| backoff(attempt, BACKOFF_CAP, 0).as_millis());
        assert_eq!(pauses, [100, 200, 400, 800]);
    }

    #[test]
    fn stays_at_the_cap_however_long_the_fault_lasts() {
        for attempt in [14, 32, 33, 64, 65, 10_000, u32::MAX] {
            assert_eq!(backoff(attempt, BACKOFF_CAP, 0), BACKOFF_CAP);
            assert!((BACKOFF_CAP / 2..=BACKOFF_CAP).contains(&backoff(attempt, BACKOFF_CAP, u64::MAX)));
        }
    }

    #[test]
    fn jitter_covers_half_to_all_of_the_pause() {
        let pauses = || (0..1000).map(|random| backoff(2, BACKOFF_CAP, random).as_millis());
        assert_eq!((pauses().min(), pauses().max()), (Some(100), Some(200)));
    }

    #[test]
    fn extreme_arguments_saturate() {
        assert_eq!(backoff(0, BACKOFF_CAP, 0), BACKOFF_FIRST);
        assert_eq!(backoff(5, Duration::ZERO, u64::MAX), Duration::ZERO);
        assert!(backoff(u32::MAX, Duration::MAX, u64::MAX) > BACKOFF_CAP);
    }
}
