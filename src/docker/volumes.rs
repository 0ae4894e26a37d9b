//! Create, Get, List and Remove: the volumes that this node's engine has a name for.

use std::sync::Arc;

use super::agent::{Agent, Caller};
use super::error::Error;
use super::names;
use super::protocol::{ShownVolume, VolumeStatus};
use crate::config::{self, EngineVolume};
use crate::host::Secrets;
use crate::limits;
use crate::model::{Alias, ClaimState, DockerRequest, Goal, Map, Phase, Request, View, Volume, VolumeSpec};

pub struct Volumes {
    agent: Agent,
    secrets: Arc<Secrets>,
}

impl Volumes {
    pub fn new(agent: Agent, secrets: Arc<Secrets>) -> Self {
        Self { agent, secrets }
    }

    pub fn get(&self, name: String) -> Result<ShownVolume, Error> {
        self.agent.glance(move |view| Ok(show(view, find(view, &name)?, &name)))?
    }

    pub fn list(&self) -> Result<Vec<ShownVolume>, Error> {
        self.agent.glance(|view| {
            let mut shown = Vec::new();
            for volume in view.volumes("") {
                let ours = volume.aliases.iter().filter(|alias| alias.node == *view.node() && is_shown(volume, alias));
                shown.extend(ours.map(|alias| show(view, volume, &alias.name)));
            }
            shown
        })
    }

    pub fn create(&self, name: String, options: &Map, caller: &Caller) -> Result<(), Error> {
        let wanted = config::engine_volume(options)?;
        let sought = name.clone();
        let (exists, deletion) = self.agent.read(move |view| {
            let deleting = view.aliased(&sought).filter(|volume| volume.lifecycle.phase == Phase::Deleting);
            (find(view, &sought).is_ok(), deleting.map(|volume| Goal::Gone(volume.id)))
        })?;
        if exists && options.is_empty() {
            return Ok(());
        }
        self.agent.await_goals(Vec::from_iter(deletion), caller)?;
        let request = match wanted {
            EngineVolume::Existing(volume) => DockerRequest::Alias { name, volume },
            EngineVolume::New(spec) => {
                self.require_secrets(&spec)?;
                DockerRequest::Create { substitute: names::substitute(&name)?, name, spec }
            }
        };
        let goals = self.agent.submit(Request::Docker(request), caller)?;
        self.agent.await_goals(goals, caller)
    }

    /// A slow deletion counts as done: it is durable, and Get no longer shows the volume.
    pub fn remove(&self, name: String, caller: &Caller) -> Result<(), Error> {
        let goals = self.agent.submit(Request::Docker(DockerRequest::Remove { name: name.clone() }), caller)?;
        match self.agent.await_goals(goals, &Caller::for_at_most(limits::DOCKER_TEARDOWN_WAIT)) {
            Err(Error::StillWorking(_) | Error::Unavailable) => self.refusal_to_delete(name).map_or(Ok(()), Err),
            outcome => outcome,
        }
    }

    fn refusal_to_delete(&self, name: String) -> Option<Error> {
        let status = self.agent.glance(move |view| view.volume_activity(view.aliased(&name)?).retry_status).ok()??;
        status.given_up.then(|| Error::Refused(format!("{}; `berth status` says what to do", status.failure)))
    }

    fn require_secrets(&self, spec: &VolumeSpec) -> Result<(), Error> {
        let missing = self.secrets.missing(&mut spec.secret_names());
        if missing.is_empty() { Ok(()) } else { Err(Error::MissingSecrets(missing)) }
    }
}

/// The volume that the engine knows by this name.
pub fn find<'a>(view: &'a dyn View, name: &str) -> Result<&'a Arc<Volume>, Error> {
    let is_known = |volume: &&Arc<Volume>| volume.alias(view.node(), name).is_some_and(|it| is_shown(volume, it));
    view.aliased(name).filter(is_known).ok_or_else(|| Error::NoSuchVolume(name.into()))
}

/// An engine sends no Create for a name that Get finds, so it would never learn that its create has failed.
fn is_shown(volume: &Volume, alias: &Alias) -> bool {
    volume.lifecycle.phase != Phase::Deleting && (volume.provision.is_some() || !alias.owns_volume)
}

fn show(view: &dyn View, volume: &Volume, name: &str) -> ShownVolume {
    let mut claims = volume.claims.iter().zip(view.claims(volume));
    let mounted = claims.find(|(claim, status)| {
        let is_up = matches!(status.state, ClaimState::Mounted | ClaimState::Evicted);
        is_up && claim.node == *view.node() && claim.container.is_some()
    });
    ShownVolume {
        name: name.into(),
        mountpoint: mounted.and_then(|(_, status)| status.path),
        status: VolumeStatus { volume: volume.name.clone(), plugin: volume.spec.plugin.clone() },
    }
}
