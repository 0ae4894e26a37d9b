//! Decides when this node's own problems are passed on to the other nodes. Each time is a write to etcd.

use super::input::Now;
use crate::limits;
use crate::model::Problem;

#[derive(Default)]
pub struct SharedProblems {
    shared: Vec<Problem>,
    shared_at: Now,
    next_look: Now,
    /// A turn has gone by without a look.
    is_look_owed: bool,
}

impl SharedProblems {
    /// Gives the problems if they are news. A reason that counts its attempts is news only now and then.
    pub fn poll(&mut self, now: Now, list: impl FnOnce() -> Vec<Problem>) -> Option<Vec<Problem>> {
        self.is_look_owed = now < self.next_look;
        if self.is_look_owed {
            return None;
        }
        self.next_look = now.saturating_add(limits::SHARED_PROBLEMS_PAUSE);
        let problems = list();
        let are_others = !problems.iter().map(kind).eq(self.shared.iter().map(kind));
        let is_outdated = problems != self.shared && now >= self.shared_at.saturating_add(limits::SHARED_REASONS_PAUSE);
        (are_others || is_outdated).then(|| {
            self.shared.clone_from(&problems);
            self.shared_at = now;
            problems
        })
    }

    pub fn next_deadline(&self) -> Option<Now> {
        self.is_look_owed.then_some(self.next_look)
    }
}

fn kind(problem: &Problem) -> (&str, &str) {
    (&problem.subject, &problem.advice)
}
