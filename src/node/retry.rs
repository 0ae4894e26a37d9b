//! Backoff, step by step: a consumer that will not let go holds up no other.

use std::time::Duration;

use crate::limits;
use crate::model::{Failure, Op, Random, RetryStatus, Unknown};
use crate::timer::backoff;

/// Why and how long one step waits.
#[derive(Clone, Debug, Default)]
pub struct Retry {
    /// `None` while it only polls.
    retry_status: Option<RetryStatus>,
    polls: u32,
    until: Duration,
}

impl Retry {
    pub fn fail(&mut self, failure: Failure, given_up: bool, now: Duration, random: &mut Random) -> &RetryStatus {
        let attempts = self.retry_status.as_ref().map_or(0, |retry_status| retry_status.attempts).saturating_add(1);
        let cap = if failure.op == Op::Unbind { limits::UNBIND_PAUSE_CAP } else { limits::BACKOFF_CAP };
        self.until = now.saturating_add(backoff(attempts, cap, random.number()));
        self.retry_status.insert(RetryStatus { failure, attempts, given_up, unknown: Unknown::new() })
    }

    /// The step worked, and is to be taken again.
    pub fn poll(&mut self, cap: Duration, now: Duration, random: &mut Random) {
        self.polls = self.polls.saturating_add(1);
        self.until = now.saturating_add(backoff(self.polls, cap, random.number()));
        self.retry_status = None;
    }

    pub fn retry_status(&self) -> Option<&RetryStatus> {
        self.retry_status.as_ref()
    }

    pub fn refusal(&self) -> Option<&RetryStatus> {
        self.retry_status.as_ref().filter(|retry_status| retry_status.given_up)
    }

    /// When the step may be taken. `None` if it was refused for good.
    pub fn end(&self) -> Option<Duration> {
        self.refusal().is_none().then_some(self.until)
    }

    /// Ends the wait. The count goes on, so a failure that lasts is soon slow again.
    pub fn cut_short(&mut self) {
        self.until = Duration::ZERO;
        self.retry_status.take_if(|retry_status| retry_status.given_up);
    }
}

/// Whether a failure is worth a line in the log. Endless failure gets ever fewer.
pub fn is_news(retry_status: &RetryStatus) -> bool {
    retry_status.given_up
        || retry_status.attempts == 1
        || (retry_status.attempts >= 8 && retry_status.attempts.is_power_of_two())
}

/// The retries of a worker's steps, in the order of their first failure.
///
/// A repeat keeps its place: two steps that fail in turn would otherwise change the report, and write it, each time.
pub struct Retries<K>(Vec<(K, Retry)>);

impl<K> Default for Retries<K> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<K: PartialEq> Retries<K> {
    pub fn get(&self, step: &K) -> Option<&Retry> {
        self.0.iter().find(|(key, _)| key == step).map(|(_, retry)| retry)
    }

    pub fn refusal(&self, step: &K) -> Option<&RetryStatus> {
        self.get(step)?.refusal()
    }

    pub fn has_failed(&self, step: &K) -> bool {
        self.get(step).is_some_and(|retry| retry.retry_status.is_some())
    }

    /// From when a step may be taken. `None` if it was refused for good.
    pub fn end(&self, step: &K) -> Option<Duration> {
        self.get(step).map_or(Some(Duration::ZERO), Retry::end)
    }

    pub fn renew(&mut self, step: K) -> &mut Retry {
        let index = self.0.iter().position(|(key, _)| *key == step).unwrap_or_else(|| {
            self.0.push((step, Retry::default()));
            self.0.len() - 1
        });
        &mut self.0[index].1
    }

    pub fn remove(&mut self, step: &K) -> Option<Retry> {
        self.0.iter().position(|(key, _)| key == step).map(|index| self.0.remove(index).1)
    }

    pub fn retain(&mut self, keep: impl Fn(&K) -> bool) {
        self.0.retain(|(step, _)| keep(step));
    }

    pub fn cut_short(&mut self) {
        self.0.iter_mut().for_each(|(_, retry)| retry.cut_short());
    }

    /// The latest first.
    pub fn retry_statuses(&self) -> impl Iterator<Item = &RetryStatus> {
        self.0.iter().rev().filter_map(|(_, retry)| retry.retry_status.as_ref())
    }
}
