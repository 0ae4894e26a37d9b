//! Tells whether accepted work is done.

use super::Catalog;
use super::mounts::explain;
use super::scheduler::{Held, match_mount_specs};
use crate::model::{
    Activity, Availability, Claim, ClaimState, Goal, Id, Intent, Lifecycle, Map, MountRequest, MountSpec, Name, Phase,
    Refusal, Standing, Volume,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Progress {
    Done,
    Failed(Refusal),
    /// Waits for this volume, snapshot or queued mount request.
    Pending(Id),
    /// Waits for something that has no record.
    Waiting(&'static str),
}

use Progress::{Done, Failed, Pending, Waiting};

impl Catalog {
    pub fn progress(&self, goal: &Goal) -> Progress {
        match goal {
            Goal::Ready(id) => match self.lifecycle(*id) {
                Some(lifecycle) if lifecycle.phase == Phase::Ready => Done,
                Some(lifecycle) if lifecycle.phase == Phase::Failed => self.failed(*id, lifecycle),
                Some(lifecycle) if lifecycle.phase == Phase::Creating || lifecycle.forget => Pending(*id),
                _ => self.dropped(&[*id], "it was removed meanwhile"),
            },
            Goal::Gone(id) => match self.lifecycle(*id) {
                Some(lifecycle) if lifecycle.phase == Phase::Deleting => Pending(*id),
                Some(_) => self.dropped(&[*id], "it could not be deleted"),
                None => Done,
            },
            Goal::Granted { volume, pending, size, params } => match (self.volume(*volume), self.notice(*pending)) {
                (Some(volume), None) => self.change_progress(volume, *pending, *size, params),
                _ => self.dropped(&[*pending], "the volume was removed meanwhile"),
            },
            Goal::Settled(id) => self.volume(*id).map_or(Done, |volume| self.settling(volume)),
            Goal::Drained(id) => match self.volume(*id) {
                Some(volume) if volume.claims.is_empty() && volume.attachments.is_empty() => Done,
                Some(volume) if volume.availability == Availability::Drain => Pending(*id),
                Some(volume) => Failed(format!("volume {} was set to {} meanwhile", volume.name, volume.availability)),
                None => Done,
            },
            Goal::Mounted { mount_request, batches } => self.mounting(mount_request, batches),
            Goal::ConsumerUp { consumer, node } => self.consumer_progress(consumer, node),
            Goal::Released(claims) => {
                let holds = |(id, serial): &&(Id, Id)| {
                    self.volume(*id).is_some_and(|volume| volume.claims.iter().any(|claim| claim.serial == *serial))
                };
                claims.iter().find(holds).map_or(Done, |(id, _)| Pending(*id))
            }
            Goal::NodeEmpty(node) => match self.volumes_on(node).next() {
                Some(_) if self.standing(node) == Standing::Active => {
                    Failed(format!("node {node} was activated meanwhile"))
                }
                Some(volume) => Pending(volume.id),
                None => Done,
            },
            Goal::NodeActive(node) => match (self.standing(node), self.volumes_on(node).next()) {
                (Standing::Active, _) => Done,
                (Standing::Returning, Some(volume)) => Pending(volume.id),
                (Standing::Returning, None) => Waiting("waiting for the node to run, and to tear down what it left"),
                (standing, _) => Failed(format!("node {node} was {standing} meanwhile")),
            },
            Goal::NodeHalted(node) => {
                let attached = self.volumes_on(node).find(|volume| volume.attachment(node).is_some());
                attached.map_or(Done, |volume| Pending(volume.id))
            }
        }
    }

    /// What a goal that is still open waits for, in words.
    pub fn describe(&self, progress: &Progress) -> Activity {
        let (id, mut activity) = match progress {
            Pending(id) => match (self.volume(*id), self.snapshot(*id), self.queued(*id)) {
                (Some(volume), ..) => (*id, self.volume_activity(volume)),
                (_, Some(snapshot), _) => (*id, self.snapshot_activity(snapshot)),
                (.., Some(queued)) => {
                    return Activity {
                        step: Some(format!("in line: {}", self.why_queued(&queued.mount_request))),
                        retry_status: None,
                    };
                }
                _ => return Activity::default(),
            },
            Waiting(what) => return Activity { step: Some((*what).to_owned()), retry_status: None },
            Done | Failed(_) => return Activity::default(),
        };
        activity.step = Some(format!("{}: {}", self.title(id), activity.step.as_deref().unwrap_or("waiting")));
        activity
    }

    pub fn why_queued(&self, mount_request: &MountRequest) -> String {
        self.place(mount_request).map_or_else(|obstacles| explain(&obstacles), |_| "its turn has come".to_owned())
    }

    /// The claims that answer a mount request, one for each want.
    pub fn claims_for(&self, mount_request: &MountRequest) -> Vec<Option<Held<'_>>> {
        let mut held = self.claims_of(&mount_request.consumer);
        held.retain(|(_, claim)| mount_request.node.as_ref().map_or(claim.movable, |node| claim.node == *node));
        match_mount_specs(&mount_request.mount_specs, &held)
    }

    /// The claims that `node` means when it names a consumer.
    pub fn claims_seen_from(&self, node: &Name, consumer: &Name) -> Vec<Held<'_>> {
        let mut held = self.claims_of(consumer);
        held.retain(|(_, claim)| claim.intent != Intent::Release && (claim.movable || claim.node == *node));
        held
    }

    fn lifecycle(&self, id: Id) -> Option<&Lifecycle> {
        self.volume(id)
            .map(|volume| &volume.lifecycle)
            .or_else(|| self.snapshot(id).map(|snapshot| &snapshot.lifecycle))
    }

    fn failed(&self, id: Id, lifecycle: &Lifecycle) -> Progress {
        let why = lifecycle.failure.as_ref().map(|retry_status| retry_status.failure.to_string()).unwrap_or_default();
        Failed(format!("{} was not created: {why}; mend the cause and ask again, or remove it", self.title(id)))
    }

    fn dropped(&self, subjects: &[Id], otherwise: &str) -> Progress {
        Failed(subjects.iter().find_map(|id| self.notice(*id)).unwrap_or(otherwise).to_owned())
    }

    fn change_progress(&self, volume: &Volume, pending: Id, size: u64, params: &Map) -> Progress {
        let has_params = params.iter().all(|(key, value)| volume.spec.mutable_params.get(key) == Some(value));
        let not_done = |verb| Failed(format!("volume {} was not {verb}; ask again to learn why", volume.name));
        let pending_changes = [volume.expansion.as_ref().map(|it| it.id), volume.modification.as_ref().map(|it| it.id)];
        let owed = volume.node_expansion.as_ref().is_some_and(|owed| owed.serial == pending);
        match self.node_expansion_refusal(volume) {
            _ if pending_changes.contains(&Some(pending)) => Pending(volume.id),
            _ if volume.size().max(volume.spec.size.min) < size => not_done("expanded"),
            _ if !has_params => not_done("modified, or has been modified again since"),
            _ if !owed || !self.is_expanding_on_node(volume) => Done,
            Some(retry_status) => Failed(format!(
                "volume {name} cannot finish growing while it is mounted: {}; it grows when it is next mounted, \
                 or now by `berth volume remount {name}`",
                retry_status.failure,
                name = volume.name
            )),
            None => Pending(volume.id),
        }
    }

    fn settling(&self, volume: &Volume) -> Progress {
        let failed =
            volume.claims.iter().map(|claim| self.claim_outcome(volume, claim)).find(|it| matches!(it, Failed(_)));
        match (failed, self.node_expansion_refusal(volume)) {
            _ if volume.lifecycle.phase == Phase::Failed => self.failed(volume.id, &volume.lifecycle),
            (Some(failed), _) => failed,
            _ if self.is_busy(volume) => Pending(volume.id),
            (_, Some(retry_status)) => {
                Failed(format!("volume {} is up, but has not grown: {}", volume.name, retry_status.failure))
            }
            _ => Done,
        }
    }

    fn claim_outcome(&self, volume: &Volume, claim: &Claim) -> Progress {
        match self.claim_state(volume, claim) {
            ClaimState::Mounted => Done,
            // The manager is about to undo it, and will say why.
            ClaimState::Failed if !claim.proven && !claim.owner.is_from_manifest() => Pending(volume.id),
            ClaimState::Failed => {
                let why = self.claim_failure(volume, claim).map(|it| it.failure.to_string()).unwrap_or_default();
                Failed(format!(
                    "volume {name} is not mounted for {}: {why}; mend the cause, then `berth volume retry {name}` or \
                     `berth volume remount {name}`",
                    claim.consumer,
                    name = volume.name
                ))
            }
            _ => Pending(volume.id),
        }
    }

    fn mounting(&self, mount_request: &MountRequest, batches: &[Id]) -> Progress {
        if let Some(queued) = batches.iter().find_map(|id| self.queued(*id)) {
            return Pending(queued.id);
        }
        let displaced = self
            .queued_for(&mount_request.consumer)
            .find(|it| it.proven && it.mount_request.node == mount_request.node);
        let claims = self.claims_for(mount_request);
        let answers = |claim: &Claim, mount_spec: &MountSpec| {
            claim.intent == Intent::Hold
                && (claim.mount_spec.read_only, &claim.mount_spec.at) == (mount_spec.read_only, &mount_spec.at)
        };
        let held = claims
            .iter()
            .zip(&mount_request.mount_specs)
            .map(|(held, mount_spec)| held.filter(|(_, claim)| answers(claim, mount_spec)));
        match (held.collect::<Option<Vec<Held>>>(), displaced) {
            (Some(held), _) => self.all_mounted(&held),
            (None, Some(queued)) => Pending(queued.id),
            (None, None) => {
                // The answer waits for the undoing, so that the volume is free again, unless that is stuck too.
                let is_leaving = |(volume, claim): &&Held| {
                    claim.intent == Intent::Release
                        && self.notice(claim.batch).is_some()
                        && self.retry_status(volume.id).is_none_or(|retry_status| retry_status.given_up)
                };
                match claims.iter().flatten().find(is_leaving) {
                    Some((volume, _)) => Pending(volume.id),
                    None => self.dropped(batches, "the claim was released or evicted before it was mounted"),
                }
            }
        }
    }

    fn consumer_progress(&self, consumer: &Name, node: &Name) -> Progress {
        let waiting =
            self.queued_for(consumer).find(|it| it.mount_request.node.as_ref().is_none_or(|wanted| wanted == node));
        match (waiting, self.claims_seen_from(node, consumer)) {
            (Some(queued), _) => Pending(queued.id),
            (None, held) if held.is_empty() => Waiting("waiting for the consumer to have a claim"),
            (None, held) => self.all_mounted(&held),
        }
    }

    fn all_mounted(&self, held: &[Held]) -> Progress {
        let outcomes = || held.iter().map(|(volume, claim)| self.claim_outcome(volume, claim));
        outcomes().find(|it| matches!(it, Failed(_))).or_else(|| outcomes().find(|it| *it != Done)).unwrap_or(Done)
    }
}
