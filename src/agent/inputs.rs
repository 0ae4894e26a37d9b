//! Reads the config, the manifests and the secrets, on a thread that may wait for a disk.

mod inline_secrets;

use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender, bounded, unbounded};

use self::inline_secrets::InlineSecrets;
use super::inbox::{Inbox, Message};
use super::notify::Notifier;
use crate::api::{ReloadError, Reloaded};
use crate::config::{self, Config, Parsed};
use crate::engine::Input;
use crate::host::Secrets;
use crate::limits::{FIRST_READ_WAIT, PROBLEMS};
use crate::model::{Manifest, PluginConfig, PluginName, SecretName};

enum Job {
    /// With the client that waits for it, unless a signal asked.
    Reload(Option<Reloaded>),
    SecretsChanged,
    CheckSecrets(Vec<SecretName>),
}

#[derive(Clone)]
pub struct Inputs(Sender<Job>);

/// Keeps the jobs that come before the thread may start, such as an early SIGHUP.
pub struct Unstarted(Receiver<Job>);

impl Inputs {
    pub fn new() -> (Self, Unstarted) {
        let (sender, receiver) = unbounded();
        (Self(sender), Unstarted(receiver))
    }

    pub fn reload(&self, then: Option<Reloaded>) {
        let _ = self.0.send(Job::Reload(then));
    }

    pub fn secrets_changed(&self) {
        let _ = self.0.send(Job::SecretsChanged);
    }

    /// Answered by [`Input::SecretsMissing`].
    pub fn check_secrets(&self, names: Vec<SecretName>) {
        let _ = self.0.send(Job::CheckSecrets(names));
    }
}

impl Unstarted {
    /// Returns once the manifests are on their way to the engine, unless reading them hangs.
    pub fn start(
        self,
        config: Config,
        inbox: Inbox,
        secrets: Arc<Secrets>,
        notifier: Arc<Notifier>,
    ) -> Result<(), String> {
        let (first_read, done) = bounded::<()>(0);
        let inline_secrets = InlineSecrets::default();
        let mut reader = Reader { config, inbox, secrets, notifier, awaits_secrets: false, inline_secrets };
        super::spawn("inputs", move || {
            reader.secrets.remember_all();
            let _status_shows_it = reader.read_manifests();
            drop(first_read);
            reader.store_accepted_secrets();
            reader.run(&self.0);
        })?;
        let _ = done.recv_timeout(FIRST_READ_WAIT);
        Ok(())
    }
}

struct Reader {
    /// What the agent runs on, whatever the file has come to say.
    config: Config,
    inbox: Inbox,
    secrets: Arc<Secrets>,
    notifier: Arc<Notifier>,
    /// The manifests were refused only for want of a secret, so setting one is worth another reading.
    awaits_secrets: bool,
    inline_secrets: InlineSecrets,
}

impl Reader {
    fn run(&mut self, jobs: &Receiver<Job>) {
        for first in jobs {
            let mut batch: Vec<_> = [first].into_iter().chain(jobs.try_iter()).collect();
            batch.dedup_by(|later, earlier| {
                matches!(
                    (earlier, later),
                    (Job::Reload(_), Job::Reload(None)) | (Job::SecretsChanged, Job::SecretsChanged)
                )
            });
            batch.into_iter().for_each(|job| self.perform(job));
        }
    }

    fn perform(&mut self, job: Job) {
        match job {
            Job::Reload(then) => {
                let read = self.reload();
                if let Some(then) = then {
                    then(read);
                }
            }
            Job::SecretsChanged if self.awaits_secrets => {
                let _status_shows_it = self.read_manifests();
                self.store_accepted_secrets();
            }
            Job::SecretsChanged => {}
            Job::CheckSecrets(names) => {
                // The records refer to other secrets than before, so a declared volume may have been accepted.
                self.store_accepted_secrets();
                self.secrets.remember_new(&names);
                self.inbox.tell(Input::SecretsMissing(self.secrets.missing(&mut names.iter())));
            }
        }
    }

    fn reload(&mut self) -> Result<(), ReloadError> {
        log::info!("reading the config and the manifests again");
        self.notifier.reloading();
        self.secrets.remember_all();
        let config = self.read_config();
        let manifests = self.read_manifests();
        self.store_accepted_secrets();
        self.notifier.ready();
        match (config, manifests) {
            (config, Ok(())) => config,
            (Ok(()), Err(why)) => Err(ReloadError::WrongFile(why)),
            (Err(ReloadError::WrongFile(first) | ReloadError::NeedsRestart(first)), Err(second)) => {
                Err(ReloadError::WrongFile(format!("{first}\n{second}")))
            }
        }
    }

    fn store_accepted_secrets(&mut self) {
        if let Err(why) = self.inline_secrets.settle(&self.inbox) {
            self.inbox.tell(Input::Declared(Err(why)));
        }
    }

    fn read_config(&mut self) -> Result<(), ReloadError> {
        let new = match config::load(self.config.file.as_deref()) {
            Ok(new) => new,
            Err(invalid) => {
                self.inbox.tell(Input::Configured(Err(invalid.0.clone())));
                return Err(ReloadError::WrongFile(invalid.0));
            }
        };
        let fixed = needing_restart(&self.config, &new);
        // The paths of plugins follow from these.
        if !["run_dir", "[local] dir", "local_dir"].iter().any(|setting| fixed.contains(setting)) {
            self.config.local = new.local.clone().or(self.config.local.take());
            // A pool that has left the config still runs, on the directory that it had.
            self.config
                .plugins
                .retain(|old| old.local_dir.is_some() && new.plugins.iter().all(|it| it.name != old.name));
            self.config.plugins.extend(new.plugins.iter().cloned());
            self.inbox.send(Message::Configured(new.plugins));
        }
        self.config.volumes_dir = new.volumes_dir;
        self.inbox.tell(Input::HealthConfigured(new.health));
        if !fixed.is_empty() {
            let message = format!("the change of {} takes effect only when the agent is restarted", fixed.join(", "));
            self.inbox.tell(Input::Configured(Err(message.clone())));
            return Err(ReloadError::NeedsRestart(message));
        }
        Ok(())
    }

    fn read_manifests(&mut self) -> Result<(), String> {
        self.awaits_secrets = false;
        let files = config::read_manifest_dir(&self.config.volumes_dir);
        let parsed = files.and_then(|files| files.map(|files| config::parse_manifests(&files)).transpose());
        let declared = parsed
            .map_err(|invalid| invalid.0)
            .and_then(|parsed| parsed.map(|parsed| self.furnish(parsed)).transpose());
        let read = declared.as_ref().map(drop).map_err(String::clone);
        if let Some(declared) = declared.transpose() {
            self.inbox.tell(Input::Declared(declared));
        }
        read
    }

    /// Sees to it that every secret which the manifests refer to is there, or will be.
    fn furnish(&mut self, Parsed { manifest, inline_secrets, remarks, .. }: Parsed) -> Result<Manifest, String> {
        remarks.iter().take(PROBLEMS).for_each(|remark| log::warn!("{remark}"));
        let named = manifest.secret_names();
        let inline: std::collections::BTreeSet<_> = inline_secrets.iter().map(|(name, _)| name).collect();
        let missing = self.secrets.missing(&mut named.filter(|name| !inline.contains(name)));
        if !missing.is_empty() {
            self.awaits_secrets = true;
            let names = missing.iter().map(SecretName::as_str).collect::<Vec<_>>().join(", ");
            return Err(format!("missing secrets: {names}; store each with `berth secret set NAME`"));
        }
        self.inline_secrets = InlineSecrets::propose(&self.secrets, &manifest, inline_secrets)?;
        Ok(manifest)
    }
}

/// The settings that differ, of those that a running agent cannot change.
fn needing_restart(old: &Config, new: &Config) -> Vec<&'static str> {
    let local = old.local.as_ref().zip(new.local.as_ref());
    let has_moved = |old: &PluginConfig| {
        let is_further_pool = old.local_dir.is_some() && old.name != PluginName::local();
        is_further_pool && new.plugins.iter().any(|new| new.name == old.name && new.local_dir != old.local_dir)
    };
    let settings = [
        ("node", old.node != new.node),
        ("state_dir", old.state_dir != new.state_dir),
        ("run_dir", old.run_dir != new.run_dir),
        ("secrets_dir", old.secrets_dir != new.secrets_dir),
        ("hooks_dir", old.hooks_dir != new.hooks_dir),
        ("hook_timeout", old.hook_timeout != new.hook_timeout),
        ("name_prefix", old.name_prefix != new.name_prefix),
        ("[local] dir", local.is_some_and(|(old, new)| old.dir != new.dir)),
        ("local_dir", old.plugins.iter().any(has_moved)),
        ("[api]", old.read_only_socket != new.read_only_socket),
        ("[cluster]", old.cluster != new.cluster),
        ("[docker]", old.docker_socket != new.docker_socket),
    ];
    settings.into_iter().filter_map(|(name, changed)| changed.then_some(name)).collect()
}
