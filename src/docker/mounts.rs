//! Mount and Unmount: one claim for each name and id, which counts the mounts that the engine knows of.
//!
//! A claim is made with a count of zero, and the count goes up only when the answer is about to leave. So after a
//! crash, a claim at zero is one that no container has. Counts are stored as totals, so storing one twice is harmless.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::agent::{Agent, Caller};
use super::error::Error;
use super::ledger::{Entry, Ledger, Owed};
use super::{names, volumes};
use crate::limits;
use crate::model::{
    Claim, ClaimState, ConsumerName, ContainerUse, DockerRequest, Goal, Intent, MountRequest, MountSpec, NodeName,
    Request, Sharing, Source, View, Volume,
};

pub struct Mounts {
    agent: Agent,
    node: NodeName,
    boot: String,
    ledger: Ledger,
}

impl Mounts {
    pub fn new(agent: Agent, node: NodeName, boot: String) -> Self {
        Self { agent, node, boot, ledger: Ledger::default() }
    }

    /// Finds the mounts that an earlier agent never answered. It must succeed before the first call is served.
    pub fn recover(&self) -> Result<(), Error> {
        for consumer in self.agent.read(unanswered)? {
            self.ledger.take(consumer).owe(Owed::Undo, limits::DOCKER_UNDO_AFTER);
        }
        Ok(())
    }

    /// Stores what is owed as it falls due, for ever.
    pub fn settle_debts(&self) {
        loop {
            let mut entry = self.ledger.take_due();
            if entry.owed() == Some(Owed::Undo) {
                log::info!(
                    "docker: undoing the mount for {}, which the engine has not asked for again",
                    entry.consumer()
                );
                entry.owe(Owed::Release, Duration::ZERO);
            }
            let _owed_again = self.settle(&mut entry, &Caller::for_at_most(limits::READ_TIMEOUT));
        }
    }

    pub fn mount(&self, name: &str, id: &str, caller: &Caller) -> Result<PathBuf, Error> {
        let mut entry = self.ledger.take(names::consumer(name, id)?);
        self.settle(&mut entry, caller)?;
        let sought = name.to_owned();
        let volume = self.agent.read(move |view| volumes::find(view, &sought).cloned())??;
        let before = self.count(&entry, &volume);
        if before == 0 {
            self.claim(&mut entry, &volume, name, caller)?;
        } else {
            self.await_claim(entry.consumer(), &volume, caller)?;
        }
        self.count_up(&mut entry, &volume, name, before, caller).inspect_err(|_| self.count_back(&mut entry, before))
    }

    /// The engine has not read the answer to a Mount.
    pub fn take_back(&self, name: &str, id: &str) -> Result<(), Error> {
        let mut entry = self.ledger.take(names::consumer(name, id)?);
        let volume = self.volume(name)?;
        if let Some(left) = volume.and_then(|volume| self.count(&entry, &volume).checked_sub(1)) {
            self.count_back(&mut entry, left);
        }
        Ok(())
    }

    /// Neither engine repeats an Unmount that has failed. So it succeeds, and what cannot be stored now stays owed.
    pub fn unmount(&self, name: &str, id: &str) -> Result<(), Error> {
        let mut entry = self.ledger.take(names::consumer(name, id)?);
        let caller = Caller::for_at_most(limits::DOCKER_TEARDOWN_WAIT);
        let volume = self.volume(name)?;
        let is_known =
            entry.owed().is_some() || volume.as_ref().is_some_and(|it| self.claim_on(it, entry.consumer()).is_some());
        let left = volume.map_or(0, |volume| self.count(&entry, &volume)).saturating_sub(1);
        // A claim that a fence has ended is released too, since that tells the node that its container has stopped.
        entry.owe(if left == 0 { Owed::Release } else { Owed::Count(left) }, Duration::ZERO);
        let goals = self.settle(&mut entry, &caller).unwrap_or_default();
        if !is_known {
            entry.clear();
        }
        drop(entry);
        let _the_teardown_goes_on = self.agent.await_goals(goals, &caller);
        Ok(())
    }

    /// Makes the claim, or picks up one that an earlier Mount has left, and waits until it is mounted.
    fn claim(&self, entry: &mut Entry, volume: &Volume, name: &str, caller: &Caller) -> Result<(), Error> {
        if volume.spec.sharing != Sharing::All {
            // Unmount is answered before a slow teardown ends, and until then the last container's claim is in the way.
            let leaving = volume.claims_on(&self.node).filter(|claim| claim.intent == Intent::Release);
            let released = leaving.map(|claim| (volume.id, claim.serial)).collect();
            self.agent.await_goals(vec![Goal::Released(released)], caller)?;
        }
        let read_only = volume.spec.sharing == Sharing::ReadOnly;
        let mount_specs = vec![MountSpec::new(Source::Volume(volume.name.clone()), read_only, None)];
        let mount_request = MountRequest {
            container: Some(Box::new(ContainerUse::new(name.into(), self.boot.clone()))),
            ..MountRequest::new(entry.consumer().clone(), Some(self.node.clone()), mount_specs)
        };
        let goals = self.agent.submit(Request::Mount { mount_request, queue: false }, caller);
        if matches!(goals, Err(Error::Refused(_))) {
            return goals.map(drop);
        }
        let outcome = goals.and_then(|goals| self.agent.await_goals(goals, caller));
        match outcome {
            Err(Error::Refused(_)) => entry.owe(Owed::Release, Duration::ZERO),
            _ => entry.owe(Owed::Undo, limits::DOCKER_UNDO_AFTER),
        }
        outcome
    }

    /// Asking anew would replace a dead mount, and a container has this one.
    fn await_claim(&self, consumer: &ConsumerName, volume: &Volume, caller: &Caller) -> Result<(), Error> {
        if self.claim_on(volume, consumer).is_some_and(|claim| claim.intent == Intent::Evict) {
            return Err(Error::Evicted(volume.name.clone()));
        }
        self.agent.await_goals(vec![Goal::ConsumerUp { consumer: consumer.clone(), node: self.node.clone() }], caller)
    }

    fn count_up(
        &self,
        entry: &mut Entry,
        volume: &Volume,
        name: &str,
        before: u32,
        caller: &Caller,
    ) -> Result<PathBuf, Error> {
        if (caller.has_hung_up)() {
            return Err(Error::HungUp);
        }
        entry.owe(Owed::Count(before.saturating_add(1)), Duration::ZERO);
        self.settle(entry, &Caller::for_at_most(limits::READ_TIMEOUT))?;
        let (name, consumer) = (name.to_owned(), entry.consumer().clone());
        let path = self.agent.glance(move |view| {
            let mut claims = view.claims(view.aliased(&name)?).into_iter();
            claims
                .find(|it| it.consumer == consumer && it.node == *view.node() && it.state == ClaimState::Mounted)?
                .path
        })?;
        path.ok_or_else(|| Error::TakenAway(volume.name.clone()))
    }

    fn count_back(&self, entry: &mut Entry, mounts: u32) {
        entry.owe(Owed::Count(mounts), Duration::ZERO);
        let _owed_again = self.settle(entry, &Caller::for_at_most(limits::DOCKER_TEARDOWN_WAIT));
        if mounts == 0 {
            entry.owe(Owed::Undo, limits::DOCKER_UNDO_AFTER);
        }
    }

    /// Stores what is owed, but for an undo. If that fails, it falls due again after a pause.
    fn settle(&self, entry: &mut Entry, caller: &Caller) -> Result<Vec<Goal>, Error> {
        let consumer = entry.consumer().clone();
        let (owed, request) = match entry.owed() {
            Some(owed @ Owed::Count(mounts)) => (owed, DockerRequest::Count { consumer, mounts }),
            Some(owed @ Owed::Release) => (owed, DockerRequest::Release { consumer }),
            Some(Owed::Undo) | None => return Ok(Vec::new()),
        };
        let goals = self.agent.submit(Request::Docker(request), caller);
        match goals {
            Ok(_) => entry.clear(),
            Err(_) => entry.owe(owed, limits::COMMIT_PAUSE_CAP),
        }
        goals
    }

    fn volume(&self, name: &str) -> Result<Option<Arc<Volume>>, Error> {
        let name = name.to_owned();
        self.agent.glance(move |view| view.aliased(&name).cloned())
    }

    fn claim_on<'a>(&'a self, volume: &'a Volume, consumer: &ConsumerName) -> Option<&'a Claim> {
        volume.claims_on(&self.node).find(|claim| claim.consumer == *consumer && claim.intent != Intent::Release)
    }

    /// How many mounts the engine has, as far as it has said.
    fn count(&self, entry: &Entry, volume: &Volume) -> u32 {
        let container = self.claim_on(volume, entry.consumer()).and_then(|claim| claim.container.as_deref());
        entry.owed().map_or_else(|| container.map_or(0, |it| it.mounts_in(&self.boot)), Owed::mounts)
    }
}

fn unanswered(view: &dyn View) -> Vec<ConsumerName> {
    let claims = view.volumes("").flat_map(|volume| volume.claims_on(view.node()));
    let at_zero = claims.filter(|claim| claim.container.as_ref().is_some_and(|container| container.mounts == 0));
    let in_line = view.queue().into_iter().map(|queued| &queued.mount_request);
    let in_line = in_line.filter(|request| request.container.is_some() && request.node.as_ref() == Some(view.node()));
    at_zero.map(|claim| claim.consumer.clone()).chain(in_line.map(|request| request.consumer.clone())).collect()
}
