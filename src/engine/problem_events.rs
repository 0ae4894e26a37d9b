//! Gives an event when a problem comes, and one when it goes.
//!
//! It compares the list of problems with the one before, so no kind of problem can be forgotten here.

use std::collections::BTreeMap;
use std::time::Duration;

use super::input::Now;
use crate::limits;
use crate::model::{Problem, ProblemChange};

/// A problem stays the same one while its subject and its cure do. The number tells apart several at once.
type Key = (String, String, usize);

#[derive(Default)]
pub struct ProblemEvents {
    known: BTreeMap<Key, Known>,
    reviewed: Now,
    due: Option<Now>,
}

struct Known {
    reason: String,
    is_present: bool,
    /// By the last event about it.
    is_raised: bool,
    /// When it last came, went or changed.
    changed: Now,
    /// The times that it has come or changed since it was last steady.
    comings: u32,
}

impl ProblemEvents {
    /// The problems may have changed. The pause lets those pass untold that only last for a moment.
    pub fn review_within(&mut self, pause: Duration, now: Now) {
        let due = now.saturating_add(pause);
        self.due = Some(self.due.map_or(due, |earlier| earlier.min(due)));
    }

    pub fn next_deadline(&self) -> Option<Now> {
        self.due
    }

    /// Some problems come with time alone, so the list is also compared in any turn that is an `interval` later.
    pub fn is_due(&self, interval: Duration, now: Now) -> bool {
        self.due.is_some_and(|due| due <= now) || self.reviewed.saturating_add(interval) <= now
    }

    /// A problem that keeps coming and going stays raised until it has been away for `steady`.
    pub fn review(
        &mut self,
        problems: impl Iterator<Item = Problem>,
        steady: Duration,
        now: Now,
    ) -> Vec<(Problem, ProblemChange)> {
        self.reviewed = now;
        self.due = None;
        let mut present = keyed(problems);
        let mut told = Vec::new();
        let mut tell = |(subject, advice, _): &Key, reason: &str, change| {
            told.push((Problem::new(subject, reason, advice), change))
        };
        self.known.retain(|key, known| {
            let reason = present.remove(key);
            if let Some(change) = known.handle(reason, steady, now) {
                tell(key, &known.reason, change);
            }
            known.is_raised || now < known.changed.saturating_add(steady)
        });
        for (key, reason) in present {
            tell(&key, &reason, ProblemChange::Raised);
            self.known.insert(key, Known { reason, is_present: true, is_raised: true, changed: now, comings: 1 });
        }
        let held_back = self.known.values().filter(|known| known.is_raised && !known.is_present);
        self.due = held_back.map(|known| known.changed.saturating_add(steady)).min();
        told
    }
}

impl Known {
    /// `reason` is `None` if the problem is not there now.
    fn handle(&mut self, reason: Option<String>, steady: Duration, now: Now) -> Option<ProblemChange> {
        if self.changed.saturating_add(steady) <= now {
            self.comings = 0;
        }
        let was_present = std::mem::replace(&mut self.is_present, reason.is_some());
        let Some(reason) = reason else {
            if was_present {
                self.changed = now;
            }
            let is_cleared = self.is_raised && self.comings < limits::PROBLEM_COMINGS;
            self.is_raised &= !is_cleared;
            return is_cleared.then_some(ProblemChange::Cleared);
        };
        let is_news = !was_present || !gist(&reason).eq(gist(&self.reason));
        self.reason = reason;
        if !is_news {
            return None;
        }
        self.changed = now;
        self.comings = self.comings.saturating_add(1);
        let was_raised = std::mem::replace(&mut self.is_raised, true);
        (!was_raised || self.comings <= limits::PROBLEM_COMINGS).then_some(ProblemChange::Raised)
    }
}

fn keyed(problems: impl Iterator<Item = Problem>) -> BTreeMap<Key, String> {
    let mut keyed = BTreeMap::<Key, String>::new();
    for Problem { subject, reason, advice } in problems {
        let alike = keyed.range((subject.clone(), advice.clone(), 0)..=(subject.clone(), advice.clone(), usize::MAX));
        let number = alike.map(|((.., number), _)| number + 1).next_back().unwrap_or(0);
        keyed.insert((subject, advice, number), reason);
    }
    keyed
}

/// A reason without its figures and its asides, which change with each look or attempt.
fn gist(reason: &str) -> impl Iterator<Item = char> {
    reason.split(" (").next().unwrap_or_default().chars().filter(|letter| !letter.is_ascii_digit())
}

#[cfg(test)]
mod tests {
    use super::ProblemChange::{Cleared, Raised};
    use super::*;

    const STEADY: Duration = Duration::from_secs(100);

    /// The events of one problem that has these reasons, a second apart from `start` on. An empty one is none.
    fn told(events: &mut ProblemEvents, start: u64, reasons: &[&str]) -> Vec<ProblemChange> {
        let mut told = Vec::new();
        for (reason, second) in reasons.iter().zip(start..) {
            let problem = Some(Problem::new("volume db", *reason, "mend it")).filter(|_| !reason.is_empty());
            told.extend(events.review(problem.into_iter(), STEADY, Duration::from_secs(second)).iter().map(|it| it.1));
        }
        told
    }

    #[test]
    fn a_problem_is_told_when_it_comes_changes_and_goes_but_not_for_new_figures() {
        let reasons = ["91% used", "92% used", "92% used (2 attempts)", "no path", "no path", "", ""];
        assert_eq!(told(&mut ProblemEvents::default(), 0, &reasons), [Raised, Raised, Cleared]);
    }

    #[test]
    fn one_that_flaps_stays_raised_until_it_has_stayed_away() {
        let mut events = ProblemEvents::default();
        assert_eq!(told(&mut events, 0, &["down", ""].repeat(500)), [Raised, Cleared, Raised, Cleared, Raised]);
        assert_eq!(events.next_deadline(), Some(Duration::from_secs(999) + STEADY));
        assert_eq!(told(&mut events, 1099, &["", "", "down", ""]), [Cleared, Raised, Cleared]);
    }

    #[test]
    fn problems_with_one_subject_and_cure_are_each_told() {
        let problems = ["a", "b"].map(|reason| Problem::new("manifests", reason, "mend it"));
        assert_eq!(ProblemEvents::default().review(problems.into_iter(), STEADY, Now::ZERO).len(), 2);
    }
}
