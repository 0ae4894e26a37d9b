//! The claims of one volume on this node, in the order of their consumers' names.

use super::bind::BindState;
use super::claim_mount::{ClaimMount, Desired};
use crate::model::ConsumerName;
use crate::node::step::{Mode, Step};

#[derive(Default)]
pub struct ClaimMounts(Vec<ClaimMount>);

impl ClaimMounts {
    pub fn iter(&self) -> impl Iterator<Item = &ClaimMount> + Clone {
        self.0.iter()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut ClaimMount> {
        self.0.iter_mut()
    }

    /// Those that show this target.
    pub fn of(&self, mode: Mode) -> impl Iterator<Item = &ClaimMount> {
        self.0.iter().filter(move |claim| claim.mode() == mode)
    }

    fn position(&self, consumer: &ConsumerName) -> Result<usize, usize> {
        self.0.binary_search_by(|claim| claim.consumer().cmp(consumer))
    }

    pub fn get(&self, consumer: &ConsumerName) -> Option<&ClaimMount> {
        self.0.get(self.position(consumer).ok()?)
    }

    pub fn get_mut(&mut self, consumer: &ConsumerName) -> Option<&mut ClaimMount> {
        self.position(consumer).ok().and_then(|index| self.0.get_mut(index))
    }

    /// Does nothing if its consumer has one already.
    pub fn insert(&mut self, claim: ClaimMount) {
        if let Err(index) = self.position(claim.consumer()) {
            // Most volumes have one claim, and a list would make room for four.
            self.0.reserve_exact(usize::from(self.0.is_empty()));
            self.0.insert(index, claim);
        }
    }

    /// Drops those that have left no trace. True if one of them was in the mount record.
    pub fn drop_gone(&mut self, in_flight: Option<&Step>) -> bool {
        let mut was_recorded = false;
        self.0.retain(|claim| {
            let goes = claim.is_gone() && !in_flight.is_some_and(|step| step.is_for(claim.consumer()));
            was_recorded |= goes && claim.is_recorded();
            !goes
        });
        was_recorded
    }

    /// The targets that must stay, or come.
    pub fn needed_targets(&self) -> Vec<Mode> {
        Mode::BOTH.into_iter().filter(|mode| self.of(*mode).any(ClaimMount::needs_target)).collect()
    }

    pub fn await_bind(&self, mode: Mode) -> bool {
        self.of(mode).any(ClaimMount::awaits_bind)
    }

    pub fn have_bound(&self, mode: Mode) -> bool {
        self.of(mode).any(|claim| claim.state() == BindState::Bound)
    }

    /// How to make sure that a leaving consumer has really let go: `Some(true)` to look for writers only, and `None`
    /// if whoever is found may be another consumer.
    pub fn may_look_for_users(&self, leaving: &ClaimMount) -> Option<bool> {
        let is_repair = leaving.desired() == Desired::Mounted;
        let mut others =
            self.iter().filter(|other| other.consumer() != leaving.consumer() && other.state().holds_target());
        let has_others = others.clone().next().is_some();
        let is_only_writer = !leaving.bind().read_only && others.all(|other| other.bind().read_only);
        (!is_repair && (!has_others || is_only_writer)).then_some(has_others)
    }
}
