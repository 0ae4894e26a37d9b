//! How often each transition of the two state machines is taken.

use std::fmt;

use crate::node::Transition;

#[derive(Default)]
pub struct TransitionCounts(Vec<(Transition, u64)>);

impl TransitionCounts {
    pub fn add(&mut self, transition: Transition, times: u64) {
        require!(transition.is_possible(), "an impossible transition: {transition}");
        match self.0.iter_mut().find(|(known, _)| *known == transition) {
            Some((_, count)) => *count += times,
            None => self.0.push((transition, times)),
        }
    }

    pub fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(transition, times)| self.add(*transition, *times));
    }

    pub fn of(&self, transition: Transition) -> u64 {
        self.0.iter().find(|(known, _)| *known == transition).map_or(0, |(_, count)| *count)
    }
}

/// One line for each transition that there is, also those that were never taken.
impl fmt::Display for TransitionCounts {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        Transition::all()
            .into_iter()
            .try_for_each(|transition| writeln!(out, "{:10} {transition}", self.of(transition)))
    }
}
