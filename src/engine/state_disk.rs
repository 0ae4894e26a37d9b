//! The one commit of each turn, and what is known of the disk that it goes to.

use std::collections::BTreeSet;
use std::sync::Arc;

use log::Level;

use super::input::Now;
use super::role::Role;
use super::updates::Updates;
use crate::limits;
use crate::model::{Change, Identity, PluginName, Random, Record, RecordId, Store};
use crate::node::Node;
use crate::timer::backoff;

pub struct StateDisk {
    identity: Identity,
    identity_is_stored: bool,
    failure: Option<CommitFailure>,
}

/// The last commit failed.
struct CommitFailure {
    reason: String,
    attempts: u32,
    retry_at: Now,
}

impl StateDisk {
    pub fn new(identity: Identity, identity_is_stored: bool) -> Self {
        Self { identity, identity_is_stored, failure: None }
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    pub fn set_data_marker(&mut self, pool: PluginName, marker: String) {
        self.identity_is_stored &= self.identity.marker_of(&pool) == Some(&marker);
        self.identity.set_marker(pool, marker);
    }

    /// Why it cannot be written.
    pub fn fault(&self) -> Option<&str> {
        self.failure.as_ref().map(|failure| failure.reason.as_str())
    }

    /// Whether it has failed so often that a shutdown waits for it no longer.
    pub fn is_dead(&self) -> bool {
        self.failure.as_ref().is_some_and(|failure| failure.attempts >= limits::COMMITS_BEFORE_SHUTDOWN)
    }

    pub fn next_deadline(&self) -> Option<Now> {
        self.failure.as_ref().map(|failure| failure.retry_at)
    }

    /// Stores what the manager and the node have decided, or rolls it back. Gives the volumes and snapshots whose
    /// changes could not be stored.
    pub fn commit(
        &mut self,
        store: &mut dyn Store,
        role: &mut dyn Role,
        node: &mut Node,
        updates: &mut Updates,
        random: &mut Random,
        now: Now,
    ) -> BTreeSet<RecordId> {
        if self.identity.cluster != role.cluster() {
            self.identity.cluster = role.cluster();
            self.identity_is_stored = false;
        }
        let mut changes = role.changes();
        // With nothing else to store, the identity shows whether a failed disk works again.
        let probes = self.next_deadline().is_some_and(|retry_at| retry_at <= now);
        if probes || !self.identity_is_stored {
            changes.push(Change::Put(Record::Identity(Arc::new(self.identity.clone()))));
        }
        if !changes.is_empty() || node.has_unsaved() {
            changes.append(&mut node.changes());
            if let Err(error) = store.commit(&changes) {
                self.handle_failure(&error.reason, updates, random, now);
                return role.roll_back(&error, node, updates);
            }
            node.saved();
            self.identity_is_stored = true;
            if self.failure.take().is_some() {
                updates.log(Level::Info, "state", "it can be written again");
            }
        }
        role.confirm(updates);
        node.prune();
        BTreeSet::new()
    }

    fn handle_failure(&mut self, reason: &str, updates: &mut Updates, random: &mut Random, now: Now) {
        let attempts = self.failure.as_ref().map_or(0, |failure| failure.attempts).saturating_add(1);
        if attempts == 1 {
            updates.log(Level::Error, "state", format!("{reason}; nothing new is begun until it can be written"));
        }
        let retry_at = now.saturating_add(backoff(attempts, limits::COMMIT_PAUSE_CAP, random.number()));
        self.failure = Some(CommitFailure { reason: reason.to_owned(), attempts, retry_at });
    }
}
