//! Takes a consumer that has failed down and up again, if it has asked for that, and a bounded number of times.
//!
//! A repair is this node's own business: it changes no record, and touches no other consumer's claim.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use log::Level;

use super::consumer::{Consumer, RepairState};
use super::consumers::Consumers;
use super::workers::Workers;
use crate::limits;
use crate::model::{ConsumerName, Event, Failure, OnFailure};

#[derive(Default)]
pub struct Repairs {
    /// When each recent repair began. It outlasts the consumer's claims.
    recent: BTreeMap<ConsumerName, Vec<Duration>>,
    /// They must be looked at again.
    stale: BTreeSet<ConsumerName>,
}

impl Repairs {
    /// Something about the consumer, or one of its volumes, has changed.
    pub fn mark_stale(&mut self, name: &ConsumerName, consumers: &Consumers) {
        let has_asked = |it: &Consumer| it.on_failure() != OnFailure::Report || *it.repair() != RepairState::None;
        if consumers.get(name).is_some_and(has_asked) {
            self.stale.insert(name.clone());
        }
    }

    /// Looks at one stale consumer. False if there was none.
    pub fn settle_one(
        &mut self,
        consumers: &mut Consumers,
        workers: &mut Workers,
        now: Duration,
        events: &mut Vec<Event>,
    ) -> bool {
        let Some(name) = self.stale.pop_first() else { return false };
        let Some(consumer) = consumers.get(&name) else { return true };
        let its_workers = || consumer.volumes().filter_map(|volume| workers.get(volume));
        let failure = its_workers().find_map(|worker| worker.failure_of(&name)).or(consumer.hook_failure());
        let next = match (consumer.repair(), consumer.on_failure(), failure) {
            (RepairState::TakingDown, ..) if its_workers().all(|worker| worker.is_down_for_repair(consumers)) => {
                RepairState::None
            }
            (RepairState::TakingDown, ..) | (RepairState::GivenUp(_), OnFailure::Remount, Some(_)) => return true,
            (_, OnFailure::Report, _) | (_, _, None) => RepairState::None,
            (RepairState::AwaitsMove(_), OnFailure::Move, Some(_)) => return true,
            (_, OnFailure::Move, Some(failure)) => RepairState::AwaitsMove(failure.to_string()),
            (_, OnFailure::Remount, Some(failure)) => match self.count(&name, now) {
                Some(number) => {
                    events.push(announce(&name, number, failure));
                    RepairState::TakingDown
                }
                None => RepairState::GivenUp(failure.to_string()),
            },
        };
        workers.mark_stale(consumers.set_repair(&name, next));
        true
    }

    /// Counts a repair, and gives its number. `None` if the consumer has had all that it may have.
    fn count(&mut self, name: &ConsumerName, now: Duration) -> Option<usize> {
        self.recent.retain(|_, times| {
            times.retain(|time| now < time.saturating_add(limits::REPAIR_WINDOW));
            !times.is_empty()
        });
        let times = self.recent.entry(name.clone()).or_default();
        (times.len() < limits::REPAIRS).then(|| {
            times.push(now);
            times.len()
        })
    }
}

fn announce(consumer: &ConsumerName, number: usize, failure: &Failure) -> Event {
    let message = format!("{failure}; taking it down and up again (repair {number} of {})", limits::REPAIRS);
    Event { level: Level::Warn, kind: "consumer", name: consumer.to_string(), message }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_consumer_has_three_repairs_in_any_ten_minutes() {
        let (mut repairs, app) = (Repairs::default(), "app".parse().unwrap());
        let numbers = [0, 1, 9, 9, 10, 10].map(|minutes| repairs.count(&app, Duration::from_secs(60 * minutes)));
        assert_eq!(numbers, [Some(1), Some(2), Some(3), None, Some(3), None]);
        assert_eq!(repairs.count(&"other".parse().unwrap(), Duration::from_secs(600)), Some(1));
    }
}
