//! The turn: events in, one commit, actions out. Pure but for the store that it is lent.
//!
//! The engine joins a [`Node`] to a manager, which is in this process or behind etcd, and to the clients that wait.

mod alone;
mod answers;
mod assignments;
mod clients;
mod digest;
mod identity;
mod input;
mod manifests;
#[cfg(feature = "cluster")]
mod member;
mod narration;
mod problems;
mod queries;
mod queued_commands;
mod role;
mod view;

use std::collections::BTreeSet;
use std::sync::Arc;

use log::Level;

use clients::Clients;
use digest::Digest;
pub use input::*;
use manifests::Manifests;
use queued_commands::QueuedCommands;
use role::Role;

use crate::limits;
use crate::model::{Change, CommitError, Event, Id, Identity, Random, Record, Store, View};
use crate::node::{Machine, Node};
use crate::timer::backoff;

pub struct Engine {
    identity: Identity,
    identity_is_stored: bool,
    name_prefix: Option<String>,
    node: Node,
    role: Box<dyn Role>,
    clients: Clients,
    manifests: Manifests,
    queued_commands: QueuedCommands,
    config_fault: Option<String>,
    disk_fault: Option<DiskFault>,
    /// What has happened since the last turn ended.
    digest: Digest,
    random: Random,
    now: Now,
}

/// The last commit failed.
struct DiskFault {
    reason: String,
    attempts: u32,
    retry_at: Now,
}

impl Engine {
    /// Fails if the stored state does not go with the config.
    pub fn new(mut setup: Setup) -> Result<Self, String> {
        let mut random = Random(setup.seed);
        let stored = identity::stored(&setup.records);
        let identity = identity::renew(stored, &setup, &mut random)?;
        // Where nothing is mounted, a path that is still there proves nothing after a reboot.
        if !setup.survey.can_bind && stored.is_some_and(|stored| stored.boot != identity.boot) {
            setup.survey.live.clear();
        }
        let machine = Machine {
            name: identity.node.clone(),
            id: identity.machine,
            session: random.id(),
            boot: identity.boot.clone(),
            can_bind: setup.survey.can_bind,
            claims_dir: std::mem::take(&mut setup.claims_dir),
            synced: false,
            halting: false,
            fence: None,
        };
        let identity_is_stored = stored == Some(&identity);
        let mut node = Node::new(machine, &setup.records, &setup.survey, random.number());
        node.configure(std::mem::take(&mut setup.plugins));
        let name_prefix = setup.name_prefix.clone();
        let role = role::take_up(setup, &identity, &mut node, random.number())?;
        let mut queued_commands = QueuedCommands::default();
        queued_commands.reconcile(role.catalog(), role.catalog().line(0).map(|queued| queued.id), &identity.node);
        Ok(Self {
            role,
            identity,
            identity_is_stored,
            name_prefix,
            node,
            clients: Clients::default(),
            manifests: Manifests::default(),
            queued_commands,
            config_fault: None,
            disk_fault: None,
            digest: Digest { secret_refs: true, ..Digest::default() },
            random,
            now: Now::ZERO,
        })
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    pub fn view(&self) -> impl View {
        self
    }

    /// Takes note of an event. Nothing comes of it before the next turn.
    pub fn handle(&mut self, now: Now, input: Input) {
        self.advance(now);
        match input {
            Input::Ask { client, ask, wait_options } => self.clients.admit(client, ask, wait_options, now),
            Input::Work(news) => {
                self.role.handle_work(&news, &mut self.digest);
                self.queued_commands.handle_news(&news);
                self.node.handle(news);
            }
            Input::Etcd(news) => self.role.handle_etcd(news, &self.node, &mut self.digest),
            Input::Configured(Ok(plugins)) => {
                self.config_fault = None;
                self.node.configure(plugins);
                self.review_secrets();
            }
            Input::Configured(Err(fault)) => {
                self.tell(Level::Error, "config", fault.clone());
                self.config_fault = Some(fault);
            }
            Input::Declared(manifest) => self.declare(manifest),
            Input::SecretsChanged => self.review_secrets(),
            Input::SecretsMissing(mut names) => {
                names.truncate(limits::PROBLEMS);
                self.node.set_missing_secrets(names);
            }
            Input::DataMarker(marker) => {
                self.identity_is_stored &= self.identity.data_marker.as_ref() == Some(&marker);
                self.identity.data_marker = Some(marker);
            }
        }
    }

    /// Decides all that can be decided, stores it in one commit, and only then gives what is to be done.
    pub fn turn(&mut self, now: Now, store: &mut dyn Store) -> Vec<Action> {
        self.advance(now);
        self.role.settle(&mut self.node, &mut self.digest);
        self.serve_clients();
        self.role.settle(&mut self.node, &mut self.digest);
        let unstored = self.commit(store);

        // Secrets go first: the calls that follow may need them.
        let mut actions = self.share_secrets();
        actions.extend(self.node.dispatch(&unstored).into_iter().map(Action::Run));
        self.queued_commands.reconcile(self.role.catalog(), self.digest.subjects.iter().copied(), &self.identity.node);
        actions.extend(self.queued_commands.poll_check(now, || self.node.task_id()).map(Action::Run));
        let answers = self.answer_clients();
        actions.extend(self.role.poll_writes(&mut self.node, &mut self.digest));
        let events = self.node.take_events().into_iter().chain(self.digest.events.drain(..));
        actions.extend(events.map(Action::Tell));
        actions.extend(answers);
        actions
    }

    /// When to take a turn although no event has come.
    pub fn next_deadline(&self) -> Option<Now> {
        // Steps that wait for the disk would be put off again at once.
        let unsettled = (self.node.is_unsettled() && self.disk_fault.is_none()).then_some(self.now);
        let disk = self.disk_fault.as_ref().map(|fault| fault.retry_at);
        let (node, role, clients) =
            (self.node.next_deadline(), self.role.next_deadline(), self.clients.next_deadline());
        let (manifests, commands) = (self.manifests.next_deadline(), self.queued_commands.next_deadline());
        [unsettled, disk, node, role, clients, manifests, commands].into_iter().flatten().min()
    }

    fn advance(&mut self, now: Now) {
        self.now = now;
        self.node.advance(now);
        self.role.advance(now);
    }

    /// Gives the volumes and snapshots whose changes could not be stored.
    fn commit(&mut self, store: &mut dyn Store) -> BTreeSet<Id> {
        if self.identity.cluster != self.role.cluster() {
            (self.identity.cluster, self.identity_is_stored) = (self.role.cluster(), false);
        }
        let mut changes = self.role.changes();
        // With nothing else to store, the identity shows whether a failed disk works again.
        let probes = self.disk_fault.as_ref().is_some_and(|fault| fault.retry_at <= self.now);
        if probes || !self.identity_is_stored {
            changes.push(Change::Put(Record::Identity(Arc::new(self.identity.clone()))));
        }
        if !changes.is_empty() || self.node.has_unsaved() {
            changes.append(&mut self.node.changes());
            if let Err(error) = store.commit(&changes) {
                return self.roll_back(error);
            }
            self.node.saved();
            self.identity_is_stored = true;
            if self.disk_fault.take().is_some() {
                self.tell(Level::Info, "state", "it can be written again".into());
            }
        }
        self.role.confirm(&mut self.digest);
        self.node.prune();
        BTreeSet::new()
    }

    fn roll_back(&mut self, error: CommitError) -> BTreeSet<Id> {
        let reason = error.reason.clone();
        let attempts = self.disk_fault.as_ref().map_or(0, |fault| fault.attempts).saturating_add(1);
        if attempts == 1 {
            self.tell(Level::Error, "state", format!("{reason}; nothing new is begun until it can be written"));
        }
        let unstored = self.role.roll_back(&error, &mut self.node, &mut self.digest);
        let retry_at = self.now.saturating_add(backoff(attempts, limits::COMMIT_PAUSE_CAP, self.random.number()));
        self.disk_fault = Some(DiskFault { reason, attempts, retry_at });
        unstored
    }

    fn review_secrets(&mut self) {
        self.digest.secret_refs = true;
        self.node.try_everything_again();
    }

    fn share_secrets(&mut self) -> Vec<Action> {
        let mut actions = Vec::new();
        if std::mem::take(&mut self.digest.sealed_secrets) {
            actions.push(Action::SealedSecrets(self.role.catalog().sealed_secrets()));
            self.review_secrets();
        }
        if std::mem::take(&mut self.digest.secret_refs) {
            actions.push(Action::CheckSecrets(self.role.catalog().secret_names()));
        }
        actions
    }

    fn tell(&mut self, level: Level, name: &str, message: String) {
        self.digest.events.push(Event { level, kind: "agent", name: name.into(), message });
    }
}
