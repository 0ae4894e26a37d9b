//! Backoff, step by step: a consumer that will not let go holds up no other.

use std::time::Duration;

use crate::limits;
use crate::model::{Failure, Op, Random, Trouble, Unknown};
use crate::timer::backoff;

/// Why and how long one step waits.
#[derive(Clone, Debug, Default)]
pub struct Pause {
    /// `None` while it only polls.
    pub trouble: Option<Trouble>,
    polls: u32,
    until: Duration,
}

impl Pause {
    pub fn fail(&mut self, failure: Failure, given_up: bool, now: Duration, random: &mut Random) -> &Trouble {
        let attempts = self.trouble.as_ref().map_or(0, |trouble| trouble.attempts).saturating_add(1);
        let cap = if failure.op == Op::Unbind { limits::UNBIND_PAUSE_CAP } else { limits::BACKOFF_CAP };
        self.until = now.saturating_add(backoff(attempts, cap, random.number()));
        self.trouble.insert(Trouble { failure, attempts, given_up, unknown: Unknown::new() })
    }

    /// The step worked, and is to be taken again.
    pub fn poll(&mut self, cap: Duration, now: Duration, random: &mut Random) {
        self.polls = self.polls.saturating_add(1);
        self.until = now.saturating_add(backoff(self.polls, cap, random.number()));
        self.trouble = None;
    }

    pub fn refusal(&self) -> Option<&Trouble> {
        self.trouble.as_ref().filter(|trouble| trouble.given_up)
    }

    /// When the step may be taken. `None` if it was refused for good.
    pub fn end(&self) -> Option<Duration> {
        self.refusal().is_none().then_some(self.until)
    }

    /// Ends the wait. The count goes on, so a failure that lasts is soon slow again.
    pub fn cut_short(&mut self) {
        self.until = Duration::ZERO;
        self.trouble.take_if(|trouble| trouble.given_up);
    }
}

/// Whether a failure is worth a line in the log. Endless failure gets ever fewer.
pub fn is_news(trouble: &Trouble) -> bool {
    trouble.given_up || trouble.attempts == 1 || (trouble.attempts >= 8 && trouble.attempts.is_power_of_two())
}

/// The pauses of a site's steps, in the order of their first failure.
///
/// A repeat keeps its place: two steps that fail in turn would otherwise change the report, and write it, each time.
pub struct Pauses<K>(Vec<(K, Pause)>);

impl<K> Default for Pauses<K> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<K: PartialEq> Pauses<K> {
    pub fn get(&self, step: &K) -> Option<&Pause> {
        self.0.iter().find(|(key, _)| key == step).map(|(_, pause)| pause)
    }

    pub fn refusal(&self, step: &K) -> Option<&Trouble> {
        self.get(step)?.refusal()
    }

    pub fn renew(&mut self, step: K) -> &mut Pause {
        let index = self.0.iter().position(|(key, _)| *key == step).unwrap_or_else(|| {
            self.0.push((step, Pause::default()));
            self.0.len() - 1
        });
        &mut self.0[index].1
    }

    pub fn remove(&mut self, step: &K) -> Option<Pause> {
        self.0.iter().position(|(key, _)| key == step).map(|index| self.0.remove(index).1)
    }

    pub fn retain(&mut self, keep: impl Fn(&K) -> bool) {
        self.0.retain(|(step, _)| keep(step));
    }

    pub fn cut_short(&mut self) {
        self.0.iter_mut().for_each(|(_, pause)| pause.cut_short());
    }

    /// The latest first.
    pub fn troubles(&self) -> impl Iterator<Item = &Trouble> {
        self.0.iter().rev().filter_map(|(_, pause)| pause.trouble.as_ref())
    }
}
