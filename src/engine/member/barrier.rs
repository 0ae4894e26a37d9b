//! Holds clients back until the replica shows all that had been acknowledged, on any node, when they came.

use std::collections::BTreeSet;

use crate::engine::input::{Action, Now};
use crate::engine::updates::{Response, Updates};
use crate::limits;
use crate::model::{Random, ToEtcd};

#[derive(Default)]
pub struct Barrier {
    /// They came after the question on its way was sent, so its answer says nothing for them.
    waiting: BTreeSet<u64>,
    asked: Option<(u64, BTreeSet<u64>)>,
    passed: BTreeSet<u64>,
    /// Those of them that plan changes from what they read.
    planners: BTreeSet<u64>,
    not_before: Now,
}

impl Barrier {
    pub fn join(&mut self, client: u64, plans: bool) {
        self.planners.extend(plans.then_some(client));
        self.waiting.insert(client);
    }

    pub fn leave(&mut self, client: u64) {
        let asked = self.asked.as_mut().map(|(_, clients)| clients);
        for clients in [&mut self.waiting, &mut self.passed, &mut self.planners].into_iter().chain(asked) {
            clients.remove(&client);
        }
    }

    pub fn ask(&mut self, now: Now, random: &mut Random) -> Option<Action> {
        if self.waiting.is_empty() || self.asked.is_some() || now < self.not_before {
            return None;
        }
        let id = random.number();
        self.asked = Some((id, std::mem::take(&mut self.waiting)));
        Some(Action::Etcd(ToEtcd::CatchUp { id }))
    }

    pub fn handle(&mut self, id: u64, has_caught_up: bool, now: Now) {
        let Some((_, mut clients)) = self.asked.take_if(|(asked, _)| *asked == id) else { return };
        if has_caught_up {
            self.passed.append(&mut clients);
        } else {
            self.waiting.append(&mut clients);
            self.not_before = now.saturating_add(limits::ETCD_PAUSE_CAP);
        }
    }

    pub fn release(&mut self, may_plan: bool, updates: &mut Updates) {
        self.passed.retain(|client| {
            let waits = !may_plan && self.planners.contains(client);
            if !waits {
                self.planners.remove(client);
                updates.respond(*client, Response::CaughtUp);
            }
            waits
        });
    }

    pub fn next_deadline(&self) -> Option<Now> {
        (!self.waiting.is_empty()).then_some(self.not_before)
    }
}
