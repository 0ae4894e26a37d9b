//! The secrets that files in `volumes_dir` hold. That directory is applied as far as it goes, so each secret is stored
//! only once the records show that its own volume was accepted.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::bounded;
use zeroize::Zeroizing;

use crate::api::{Gateway, Proposal};
use crate::host::Secrets;
use crate::limits;
use crate::model::{Ask, Manifest, Phase, SecretName, View, VolumeName, VolumeSpec, WaitOptions};

/// Those that differ from what is stored, and wait for a verdict.
#[derive(Default)]
pub struct InlineSecrets(Vec<(Proposal, Declared)>);

/// A secret, and the volume that it was declared with.
#[derive(Clone)]
struct Declared {
    secret: SecretName,
    volume: VolumeName,
    manifest: Arc<Manifest>,
}

#[derive(Clone, Copy)]
enum Verdict {
    Accepted,
    Refused,
    /// There is no such volume, and it may yet be accepted.
    Open,
    /// The same, but a snapshot of an earlier volume of this name uses the secret, and its calls must not wait.
    OpenAndInUse,
}

impl InlineSecrets {
    pub fn propose(
        secrets: &Arc<Secrets>,
        manifest: &Manifest,
        values: Vec<(SecretName, Zeroizing<String>)>,
    ) -> Result<Self, String> {
        let mut values = BTreeMap::from_iter(values);
        let (mut waiting, mut shared) = (Vec::new(), None);
        for (volume, spec) in &manifest.volumes {
            for (secret, value) in spec.secrets.values().filter_map(|name| values.remove_entry(name)) {
                if let Some(proposal) = Proposal::new(secrets, secret.clone(), value)? {
                    let manifest = Arc::clone(shared.get_or_insert_with(|| Arc::new(manifest.clone())));
                    waiting.push((proposal, Declared { secret, volume: volume.clone(), manifest }));
                }
            }
        }
        Ok(Self(waiting))
    }

    /// Stores the secrets of accepted volumes, and forgets those of refused ones.
    pub fn settle(&mut self, engine: &dyn Gateway) -> Result<(), String> {
        if self.0.is_empty() {
            return Ok(());
        }
        let Some(verdicts) = self.verdicts(engine) else { return Ok(()) };
        let mut outcome = Ok(());
        for ((proposal, declared), verdict) in std::mem::take(&mut self.0).into_iter().zip(&verdicts) {
            match verdict {
                Verdict::Accepted => outcome = outcome.and(proposal.store()),
                Verdict::Refused => drop(proposal),
                Verdict::Open => self.0.push((proposal, declared)),
                Verdict::OpenAndInUse => self.0.push((proposal.without_hold(), declared)),
            }
        }
        if verdicts.iter().any(|verdict| matches!(verdict, Verdict::Accepted | Verdict::Refused)) {
            engine.secrets_changed();
        }
        outcome
    }

    /// `None` if the agent is stopping.
    fn verdicts(&self, engine: &dyn Gateway) -> Option<Vec<Verdict>> {
        loop {
            let all: Vec<_> = self.0.iter().map(|(_, declared)| declared.clone()).collect();
            let (tell, told) = bounded(1);
            let look = move |_, view: &dyn View| drop(tell.send(all.iter().map(|one| one.verdict(view)).collect()));
            let wait_options = WaitOptions { timeout: Duration::ZERO, until_done: true };
            if engine.submit(Ask::Glance, wait_options, Box::new(look)).is_ok() {
                return told.recv().ok();
            }
            std::thread::sleep(limits::OVERLOAD_PAUSE);
        }
    }
}

impl Declared {
    fn fits(&self, present: &VolumeSpec) -> bool {
        self.manifest.declared_for(&self.volume, present).is_some_and(|spec| present.lasting_difference(spec).is_none())
    }

    fn verdict(&self, view: &dyn View) -> Verdict {
        match view.volume(&self.volume) {
            None if view.secret_users(&self.secret).is_empty() => Verdict::Open,
            None => Verdict::OpenAndInUse,
            // A volume that could not be made is made anew from the manifest, whatever it was before.
            Some(volume) if volume.lifecycle.phase == Phase::Failed => Verdict::Accepted,
            Some(volume) if volume.lifecycle.phase == Phase::Deleting => Verdict::Refused,
            Some(volume) if self.fits(&volume.spec) => Verdict::Accepted,
            Some(_) => Verdict::Refused,
        }
    }
}
