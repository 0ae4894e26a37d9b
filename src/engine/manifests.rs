//! Applies manifests: those of `berth apply`, all or nothing, and those of `volumes_dir`, as far as they go.

use std::collections::{BTreeMap, BTreeSet};

use log::Level;

use super::input::Now;
use super::reasons::RequestError;
use super::updates::Updates;
use crate::limits;
use crate::manager::{Catalog, Conflict, Manager, Plan, Progress, goals, plan};
use crate::model::{
    Accepted, ClaimOwner, ConsumerName, DeclaredConsumer, Goal, Manifest, NodeName, Request, VolumeName,
};

/// Where `volumes_dir` stands.
#[derive(Default)]
pub struct Manifests {
    /// Kept until the manager has decided on each of its requests.
    unapplied: Option<Manifest>,
    /// The volumes that it was last read to declare.
    declared: BTreeSet<VolumeName>,
    due: Option<Now>,
    is_under_way: bool,
    /// Why the files were last refused. What they declared before still stands.
    unreadable: Option<String>,
    refusals: Vec<String>,
    /// The volumes that were asked for. One that its plugin cannot make leaves no record to show that.
    volumes: Vec<Goal>,
    /// The consumers that may run on any node, which other nodes may declare too. `None` until the files are read.
    movable: Option<BTreeMap<ConsumerName, DeclaredConsumer>>,
    /// How often each has had its volumes changed on coming here, and when last.
    changes_on_arrival: BTreeMap<ConsumerName, (u32, Now)>,
}

impl Manifests {
    /// The directory was read.
    pub fn declare(&mut self, manifest: Result<Manifest, String>, updates: &mut Updates, now: Now) {
        self.unreadable = manifest.as_ref().err().cloned();
        match manifest {
            Ok(manifest) => {
                let movable = manifest.consumers.iter().filter(|(_, declared)| declared.any_node);
                self.movable = Some(movable.map(|(name, declared)| (name.clone(), declared.clone())).collect());
                self.declared = manifest.volumes.keys().cloned().collect();
                self.unapplied = Some(manifest);
                self.due = Some(now);
            }
            Err(fault) => updates.log(Level::Error, "manifests", fault),
        }
    }

    pub fn movable(&self) -> Option<BTreeSet<ConsumerName>> {
        Some(self.movable.as_ref()?.keys().cloned().collect())
    }

    /// What follows from a consumer's move to this node, or from a change of another node's manifests.
    pub fn follow_declarations(
        &mut self,
        catalog: &Catalog,
        here: &NodeName,
        updates: &mut Updates,
        now: Now,
    ) -> Vec<Request> {
        // Files with an error may not say what was meant.
        let is_settled = self.unapplied.is_none() && self.refusals.is_empty() && self.unreadable.is_none();
        let Some(movable) = self.movable.as_ref().filter(|_| is_settled) else { return Vec::new() };
        let (consumers, all) = updates.take_redeclared();
        if all {
            return plan::follow_declarations(catalog, movable, None, here);
        }
        self.changes_on_arrival.retain(|_, (_, last)| now < last.saturating_add(limits::REPAIR_WINDOW));
        let mut requests = Vec::new();
        for consumer in consumers {
            let mut changes = plan::follow_declarations(catalog, movable, Some(&[consumer.clone()].into()), here);
            if changes.is_empty() {
                continue;
            }
            // Each node's manifest may name volumes that only the other can mount, and so send it back there.
            let (count, last) = self.changes_on_arrival.entry(consumer.clone()).or_default();
            if *count < limits::CHANGES_ON_ARRIVAL {
                (*count, *last) = (*count + 1, now);
                requests.append(&mut changes);
            } else {
                updates.log(Level::Warn, "manifests", RequestError::SentBackAndForth(consumer));
            }
        }
        requests
    }

    pub fn declares(&self, volume: &VolumeName) -> bool {
        self.declared.contains(volume)
    }

    pub fn next_deadline(&self) -> Option<Now> {
        self.due.filter(|_| !self.is_under_way)
    }

    /// What is to be applied now. [`Self::conclude`] must follow.
    pub fn take_due(&mut self, now: Now) -> Option<Manifest> {
        self.next_deadline().filter(|due| *due <= now)?;
        self.due = None;
        self.is_under_way = self.unapplied.is_some();
        self.unapplied.clone()
    }

    pub fn conclude(
        &mut self,
        outcome: Result<(Accepted, Vec<String>), RequestError>,
        updates: &mut Updates,
        now: Now,
    ) {
        self.is_under_way = false;
        let Ok((accepted, refusals)) = outcome else {
            self.due.get_or_insert(now.saturating_add(limits::COMMIT_PAUSE_CAP));
            return;
        };
        if !refusals.is_empty() {
            updates.log(Level::Error, "manifests", RequestError::Refused(refusals.clone()));
        }
        self.refusals = refusals;
        self.volumes = accepted.goals;
        self.volumes.retain(|goal| matches!(goal, Goal::Ready(_) | Goal::Granted { .. }));
        self.volumes.shrink_to_fit();
        self.unapplied.take_if(|_| self.due.is_none());
    }

    /// What was refused of the last reading. `None` until that is decided.
    pub fn verdict(&self) -> Option<&[String]> {
        (self.due.is_none() && !self.is_under_way).then_some(&self.refusals)
    }

    /// What `volumes_dir` declares and has not got.
    pub fn faults<'a>(&'a self, catalog: &'a Catalog) -> impl Iterator<Item = &'a str> {
        let dropped = self.volumes.iter().filter_map(|goal| match (goal, goals::progress(catalog, goal)) {
            (Goal::Ready(id), Progress::Failed(_)) => catalog.notice(*id),
            (Goal::Granted { pending, .. }, Progress::Failed(_)) => catalog.notice(*pending),
            _ => None,
        });
        self.unreadable.iter().chain(&self.refusals).map(String::as_str).chain(dropped)
    }
}

/// The plan for `berth apply`, if a manager accepts all of it. `trial` runs on a copy of the records, to find out.
pub fn plan_whole(mut trial: Manager, manifest: &Manifest, here: &NodeName) -> Result<Plan, RequestError> {
    let plan = plan::plan(trial.catalog(), manifest, here, &ClaimOwner::Applied);
    let mut reasons: Vec<String> = plan.conflicts.iter().map(Conflict::to_string).collect();
    for request in &plan.requests {
        reasons.extend(trial.handle_request(here, request.clone()).err().map(|refusal| refusal.to_string()));
    }
    if reasons.is_empty() { Ok(plan) } else { Err(RequestError::NotApplied(reasons)) }
}
