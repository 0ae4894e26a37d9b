//! Applies manifests: those of `berth apply`, all or nothing, and those of `volumes_dir`, as far as they go.

use log::Level;

use super::answers::lines;
use super::clients::{Asker, Stage, Tally};
use super::{Engine, Now};
use crate::limits;
use crate::manager::{Manager, Progress};
use crate::model::{Accepted, Answer, Ask, ClaimOwner, Goal, Manifest, Refusal, Request};

/// Where `volumes_dir` stands.
#[derive(Default)]
pub struct Manifests {
    /// Kept until each of its requests has been judged.
    unapplied: Option<Manifest>,
    due: Option<Now>,
    is_under_way: bool,
    /// Why the files were last refused. What they declared before still stands.
    unreadable: Option<String>,
    refusals: Vec<Refusal>,
    /// The volumes that were asked for. One that its plugin cannot make leaves no record to show that.
    volumes: Vec<Goal>,
}

impl Manifests {
    pub fn next_deadline(&self) -> Option<Now> {
        self.due.filter(|_| !self.is_under_way)
    }
}

impl Engine {
    pub(super) fn declare(&mut self, manifest: Result<Manifest, String>) {
        self.manifests.unreadable = manifest.as_ref().err().cloned();
        match manifest {
            Ok(manifest) => (self.manifests.unapplied, self.manifests.due) = (Some(manifest), Some(self.now)),
            Err(fault) => self.tell(Level::Error, "manifests", fault),
        }
    }

    pub(super) fn reconcile_manifests(&mut self) {
        if self.manifests.next_deadline().is_some_and(|due| due <= self.now) {
            self.manifests.due = None;
            if let Some(manifest) = self.manifests.unapplied.clone() {
                self.manifests.is_under_way = true;
                self.clients.arrive(Asker::Manifests, Ask::Apply { manifest, dry_run: false }, None, self.now);
            }
        }
    }

    pub(super) fn apply_declared(&mut self, number: u64, manifest: &Manifest) -> Stage {
        let node = &self.identity.node;
        let plan = self.role.catalog().plan(manifest, node, &ClaimOwner::Declared(node.clone()));
        self.submit(number, plan.requests, Tally { refusals: plan.conflicts, ..Tally::default() })
    }

    pub(super) fn conclude_declared(&mut self, mut tally: Tally) -> Stage {
        self.manifests.is_under_way = false;
        if tally.mishap.is_some() {
            self.manifests.due.get_or_insert(self.now.saturating_add(limits::COMMIT_PAUSE_CAP));
        } else {
            if !tally.refusals.is_empty() {
                self.tell(Level::Error, "manifests", lines(&tally.refusals));
            }
            tally.accepted.goals.retain(|goal| matches!(goal, Goal::Ready(_) | Goal::Granted { .. }));
            tally.accepted.goals.shrink_to_fit();
            (self.manifests.refusals, self.manifests.volumes) = (tally.refusals, tally.accepted.goals);
            self.manifests.unapplied.take_if(|_| self.manifests.due.is_none());
        }
        Stage::finished(Answer::Done(Accepted::default()))
    }

    /// What `volumes_dir` declares and has not got.
    pub(super) fn manifest_faults(&self) -> impl Iterator<Item = String> {
        let catalog = self.role.catalog();
        let dropped = self.manifests.volumes.iter().filter_map(move |goal| match (goal, catalog.progress(goal)) {
            (Goal::Ready(id) | Goal::Granted { pending: id, .. }, Progress::Failed(_)) => catalog.notice(*id),
            _ => None,
        });
        self.manifests.unreadable.iter().chain(&self.manifests.refusals).cloned().chain(dropped.map(str::to_owned))
    }

    pub(super) fn apply(&mut self, number: u64, manifest: &Manifest, dry_run: bool) -> Stage {
        let mut plan = self.role.catalog().plan(manifest, &self.identity.node, &ClaimOwner::Applied);
        plan.conflicts.append(&mut self.rehearse(&plan.requests));
        if !plan.conflicts.is_empty() {
            return Stage::finished(Answer::Refused(format!("{}\nNothing was changed.", lines(&plan.conflicts))));
        }
        if dry_run {
            return Stage::finished(Answer::Done(Accepted { goals: Vec::new(), notes: plan.changes }));
        }
        let accepted = Accepted { goals: plan.goals, notes: plan.changes };
        self.submit(number, plan.requests, Tally { accepted, ..Tally::default() })
    }

    /// What a manager would refuse, found out on a copy of the records.
    fn rehearse(&mut self, requests: &[Request]) -> Vec<Refusal> {
        let (node, catalog) = (&self.identity.node, self.role.catalog().clone());
        let mut manager = Manager::new(catalog, node.clone(), self.name_prefix.clone(), self.random.number(), self.now);
        requests.iter().filter_map(|request| manager.request(node, request.clone()).err()).collect()
    }
}
