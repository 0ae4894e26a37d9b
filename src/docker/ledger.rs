//! What the records have yet to be told about containers' claims, and whose turn it is to change one.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::model::ConsumerName;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owed {
    /// The claim has this many mounts.
    Count(u32),
    /// Its last mount has ended.
    Release,
    /// The engine never learned of its only mount. A repeat of the Mount cancels this.
    Undo,
}

impl Owed {
    pub fn mounts(self) -> u32 {
        match self {
            Self::Count(mounts) => mounts,
            Self::Release | Self::Undo => 0,
        }
    }
}

#[derive(Default)]
pub struct Ledger {
    state: Mutex<State>,
    turn_ended: Condvar,
}

#[derive(Default)]
struct State {
    /// Those whose [`Entry`] a thread has.
    taken: BTreeSet<ConsumerName>,
    owed: BTreeMap<ConsumerName, (Owed, Instant)>,
}

/// The sole right to change one claim, until it is dropped.
pub struct Entry<'a> {
    ledger: &'a Ledger,
    consumer: ConsumerName,
    owed: Option<(Owed, Instant)>,
}

impl Ledger {
    pub fn take(&self, consumer: ConsumerName) -> Entry<'_> {
        let mut state = self.state.lock();
        self.turn_ended.wait_while(&mut state, |state| state.taken.contains(&consumer));
        self.hand_out(&mut state, consumer)
    }

    /// Sleeps until something that is owed falls due.
    pub fn take_due(&self) -> Entry<'_> {
        let mut state = self.state.lock();
        loop {
            match state.owed.iter().map(|(consumer, (_, due))| (*due, consumer.clone())).min() {
                Some((due, consumer)) if due <= Instant::now() => return self.hand_out(&mut state, consumer),
                Some((due, _)) => drop(self.turn_ended.wait_until(&mut state, due)),
                None => self.turn_ended.wait(&mut state),
            }
        }
    }

    fn hand_out(&self, state: &mut State, consumer: ConsumerName) -> Entry<'_> {
        state.taken.insert(consumer.clone());
        Entry { ledger: self, owed: state.owed.remove(&consumer), consumer }
    }
}

impl Entry<'_> {
    pub fn consumer(&self) -> &ConsumerName {
        &self.consumer
    }

    pub fn owed(&self) -> Option<Owed> {
        self.owed.map(|(owed, _)| owed)
    }

    pub fn owe(&mut self, owed: Owed, after: Duration) {
        self.owed = Some((owed, Instant::now() + after));
    }

    pub fn clear(&mut self) {
        self.owed = None;
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        let mut state = self.ledger.state.lock();
        state.taken.remove(&self.consumer);
        if let Some(owed) = self.owed {
            state.owed.insert(self.consumer.clone(), owed);
        }
        self.ledger.turn_ended.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_due_and_not_taken_is_handed_out() {
        let ledger = Ledger::default();
        let take = |name: &str| ledger.take(name.parse().unwrap());
        take("later").owe(Owed::Undo, Duration::from_secs(3600));
        take("taken").owe(Owed::Undo, Duration::ZERO);
        take("due").owe(Owed::Count(2), Duration::ZERO);
        let taken = take("taken");
        let due = ledger.take_due();
        assert_eq!((due.consumer().as_str(), due.owed()), ("due", Some(Owed::Count(2))));
        drop(taken);
        assert_eq!(ledger.take_due().consumer().as_str(), "taken");
    }
}
