//! Moves a consumer that has failed, if it has asked for that, and a bounded number of times.

use std::collections::BTreeMap;
use std::time::Duration;

use super::journal::Journal;
use super::{moves, status};
use crate::limits;
use crate::model::{Claim, ConsumerFailure, ConsumerName, Intent, OnFailure, Volume, VolumeId};

#[derive(Default)]
pub struct FailureMoves {
    /// When each recent one began. A new leader counts afresh.
    recent: BTreeMap<ConsumerName, Vec<Duration>>,
    now: Duration,
}

impl FailureMoves {
    pub fn advance(&mut self, now: Duration) {
        self.now = now;
    }

    pub fn reconcile(&mut self, journal: &mut Journal, id: VolumeId) {
        let catalog = journal.catalog();
        let Some(volume) = catalog.volume(id) else { return };
        let fails = |claim: &Claim| {
            let report = status::current_reports(catalog, id).find_map(|report| report.claim(claim.serial));
            matches!(report.and_then(|it| it.failure.as_deref()), Some(ConsumerFailure::AwaitsMove(_)))
        };
        let has_asked = |it: &Claim| it.on_failure == OnFailure::Move && it.movable && it.intent == Intent::Hold;
        let is_news =
            |claim: &Claim| has_asked(claim) && claim.moving_to.is_none() && fails(claim) != claim.moves_spent;
        let Some(index) = volume.claims.iter().position(is_news) else { return };
        let claim = volume.claims[index].clone();
        if !claim.moves_spent && self.count(&claim.consumer) {
            return moves::after_failure(journal, &claim);
        }
        let mut volume = Volume::clone(volume);
        volume.claims[index].moves_spent = !claim.moves_spent;
        journal.put_volume(volume);
    }

    /// False if the consumer has had all the moves that it may have.
    fn count(&mut self, consumer: &ConsumerName) -> bool {
        self.recent.retain(|_, times| {
            times.retain(|time| self.now < time.saturating_add(limits::REPAIR_WINDOW));
            !times.is_empty()
        });
        let times = self.recent.entry(consumer.clone()).or_default();
        let is_allowed = times.len() < limits::REPAIRS;
        times.extend(is_allowed.then_some(self.now));
        is_allowed
    }
}
