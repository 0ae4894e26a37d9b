//! Which of one volume's scheduled snapshots to keep. The rules mean what they do in restic's `forget`, in UTC.
//!
//! Rules count snapshots and never measure their age, so a month switched off or a leap of the clock expires nothing.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use crate::limits;
use crate::model::{Keep, KeepReason, WallTime, civil_date};

/// A snapshot that is ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Taken {
    /// Higher is later, whatever `time` says.
    pub number: u64,
    pub time: WallTime,
}

/// The reasons to keep each of `snapshots`, in their order. One that has none is to be pruned.
pub fn reasons_to_keep(keep: Keep, snapshots: &[Taken], now: WallTime) -> Vec<BTreeSet<KeepReason>> {
    let mut reasons = vec![BTreeSet::new(); snapshots.len()];
    // Either such a date or the clock is wrong, and nothing tells which. It stays, and takes no other's place.
    let (future, mut dated): (Vec<usize>, Vec<usize>) =
        (0..snapshots.len()).partition(|index| is_in_future(snapshots[*index].time, now));
    for index in future {
        reasons[index].insert(KeepReason::Future);
    }
    if let Some(newest) = (0..snapshots.len()).max_by_key(|index| snapshots[*index].number) {
        reasons[newest].insert(KeepReason::Newest);
    }
    // With a sound clock the two orders are one. With a wrong one, whatever either would keep stays.
    let by_number = |taken: Taken| (0, taken.number);
    let by_time = |taken: Taken| (taken.time, taken.number);
    for order in [by_number, by_time] {
        dated.sort_unstable_by_key(|index| Reverse(order(snapshots[*index])));
        for (rule, count) in keep.rules() {
            let periods: Vec<i64> = dated.iter().map(|index| period(rule, snapshots[*index])).collect();
            for (position, reason) in kept_by(rule, &periods).take(count as usize) {
                reasons[dated[position]].insert(reason);
            }
        }
    }
    reasons
}

pub fn is_in_future(time: WallTime, now: WallTime) -> bool {
    time > now.saturating_add(limits::CLOCK_SKEW_SECONDS)
}

/// The newest snapshot of each period, and then the oldest of all. `periods` has one entry for each, newest first.
fn kept_by(rule: KeepReason, periods: &[i64]) -> impl Iterator<Item = (usize, KeepReason)> {
    (0..periods.len()).filter_map(move |position| match position {
        _ if position == 0 || periods[position] != periods[position - 1] => Some((position, rule)),
        _ if position == periods.len() - 1 => Some((position, KeepReason::Oldest)),
        _ => None,
    })
}

/// A number that is equal for the snapshots of one hour, day, ISO week or month.
fn period(rule: KeepReason, taken: Taken) -> i64 {
    /// The first day of 1970 was a Thursday, and ISO weeks begin on Monday.
    const DAYS_SINCE_MONDAY: i64 = 3;
    let day = taken.time.div_euclid(86_400);
    match rule {
        KeepReason::Hourly => taken.time.div_euclid(3600),
        KeepReason::Daily => day,
        KeepReason::Weekly => (day + DAYS_SINCE_MONDAY).div_euclid(7),
        KeepReason::Monthly => {
            let (year, month, _) = civil_date(taken.time);
            year * 12 + month
        }
        _ => taken.number.cast_signed(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Random, format_timestamp};

    const HOUR: i64 = 3600;
    const DAY: i64 = 24 * HOUR;
    /// Thursday, 1 January 2026.
    const NEW_YEAR: WallTime = 1_767_225_600;

    fn numbered(times: impl IntoIterator<Item = WallTime>) -> Vec<Taken> {
        (1..).zip(times).map(|(number, time)| Taken { number, time }).collect()
    }

    fn prune(keep: Keep, snapshots: &[Taken], now: WallTime) -> Vec<Taken> {
        let reasons = reasons_to_keep(keep, snapshots, now);
        snapshots.iter().zip(reasons).filter(|(_, reasons)| !reasons.is_empty()).map(|(taken, _)| *taken).collect()
    }

    /// Takes a snapshot at each time, and prunes after it.
    fn live_through(keep: Keep, snapshots: &[Taken]) -> Vec<Taken> {
        snapshots.iter().fold(Vec::new(), |kept, taken| prune(keep, &[&kept[..], &[*taken]].concat(), taken.time))
    }

    fn hours(kept: &[Taken]) -> Vec<String> {
        kept.iter().map(|taken| format_timestamp(taken.time)[5..13].to_owned()).collect()
    }

    /// A policy, and the snapshots of a sound clock, with gaps from seconds to months.
    fn for_many_cases(check: impl Fn(Keep, &[Taken], &mut Random)) {
        for seed in 0..300 {
            let mut random = Random(seed);
            let [last, hourly, daily, weekly, monthly] =
                [(); 5].map(|()| (random.number() % 8).saturating_sub(3) as u32);
            let keep = Keep { last, hourly, daily: daily + u32::from(last == 0), weekly, monthly };
            let mut time = NEW_YEAR;
            let snapshots = numbered((0..=random.number() % 60).map(|_| {
                time += (random.number() % [60, 7200, 200_000, 4_000_000][random.number() as usize % 4]) as i64;
                time
            }));
            check(keep, &snapshots, &mut random);
        }
    }

    fn total(keep: Keep) -> usize {
        keep.rules().iter().map(|(_, count)| *count as usize).sum()
    }

    #[test]
    fn a_year_of_hourly_snapshots_keeps_exactly_what_the_policy_says() {
        let keep = Keep { last: 2, hourly: 3, daily: 3, weekly: 3, monthly: 3 };
        let kept = live_through(keep, &numbered((0..365 * 24).map(|hour| NEW_YEAR + hour * HOUR)));
        let months = ["10-31T23", "11-30T23"];
        let sundays = ["12-20T23", "12-27T23"];
        let days_and_hours = ["12-29T23", "12-30T23", "12-31T21", "12-31T22", "12-31T23"];
        assert_eq!(hours(&kept), [&months[..], &sundays, &days_and_hours].concat());
    }

    #[test]
    fn the_oldest_stays_only_while_a_rule_has_a_place_to_spare() {
        let snapshots = numbered([0, HOUR, DAY, DAY + HOUR].map(|time| NEW_YEAR + time));
        let daily = |daily| hours(&prune(Keep { daily, ..Keep::default() }, &snapshots, WallTime::MAX));
        assert_eq!(daily(3), ["01-01T00", "01-01T01", "01-02T01"]);
        assert_eq!(daily(2), ["01-01T01", "01-02T01"]);
    }

    #[test]
    fn time_alone_prunes_nothing() {
        for_many_cases(|keep, snapshots, random| {
            let kept = live_through(keep, snapshots);
            assert!(kept.len() <= total(keep));
            for now in [0, WallTime::MIN, WallTime::MAX, NEW_YEAR + (random.number() % 100_000_000) as i64] {
                assert_eq!(prune(keep, &kept, now), kept, "{keep:?} at {now}");
            }
        });
    }

    #[test]
    fn pruning_after_each_run_keeps_what_pruning_once_would() {
        for_many_cases(|keep, snapshots, _| {
            assert_eq!(live_through(keep, snapshots), prune(keep, snapshots, WallTime::MAX), "{keep:?}");
        });
    }

    #[test]
    fn a_higher_count_keeps_no_less() {
        for_many_cases(|keep, snapshots, _| {
            let more = prune(Keep { weekly: keep.weekly + 1, ..keep }, snapshots, WallTime::MAX);
            assert!(prune(keep, snapshots, WallTime::MAX).iter().all(|taken| more.contains(taken)), "{keep:?}");
        });
    }

    #[test]
    fn a_clock_that_starts_again_at_1970_prunes_nothing_from_before() {
        for_many_cases(|keep, snapshots, _| {
            let good = live_through(keep, snapshots);
            let lost = (1..100).map(|run| Taken { number: 1000 + run, time: run.cast_signed() * 7 * HOUR });
            let kept = live_through(keep, &[snapshots, &Vec::from_iter(lost)].concat());
            assert!(kept.starts_with(&good) && kept.len() <= good.len() + total(keep), "{keep:?}");
        });
    }

    #[test]
    fn snapshots_dated_1970_count_as_recent_and_displace_none_once_the_clock_is_set() {
        let times = [NEW_YEAR, NEW_YEAR + DAY, HOUR, DAY, NEW_YEAR + 4 * DAY];
        let kept = live_through(Keep { daily: 3, ..Keep::default() }, &numbered(times));
        assert_eq!(kept, numbered(times));
    }

    #[test]
    fn a_leap_forward_takes_one_place_from_each_rule_and_no_more() {
        for_many_cases(|keep, snapshots, _| {
            let before = live_through(keep, snapshots);
            let leap = Taken { number: 1000, time: NEW_YEAR + 30_000 * DAY };
            let kept = prune(keep, &[&before[..], &[leap]].concat(), leap.time);
            let rules = keep.rules().iter().filter(|(_, count)| *count > 0).count();
            assert!(before.iter().filter(|taken| !kept.contains(taken)).count() <= rules, "{keep:?}");
        });
    }

    #[test]
    fn with_any_clock_the_latest_runs_stay_and_the_order_of_the_list_does_not_matter() {
        for_many_cases(|keep, snapshots, random| {
            let mut any_time = || random.number().cast_signed() >> (random.number() % 64);
            let mut snapshots = numbered(snapshots.iter().map(|_| any_time()));
            let now = any_time();
            let kept = prune(keep, &snapshots, now);
            snapshots.reverse();
            assert!(snapshots.iter().take(keep.last.max(1) as usize).all(|taken| kept.contains(taken)), "{keep:?}");
            assert!(prune(keep, &snapshots, now).iter().eq(kept.iter().rev()));
        });
    }
}
