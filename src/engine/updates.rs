//! What has happened since the last turn, gathered so that each turn looks at that alone.

use std::collections::BTreeSet;
use std::fmt::Display;

use log::Level;

use super::record_events;
use crate::manager::Catalog;
use crate::model::{
    Accepted, Answer, Claim, ClaimOwner, CommitError, ConsumerName, Event, Id, Key, Notice, Query, Record, RecordId,
    SecretName,
};

/// What the manager, or another node, has to say to a client.
pub enum Response {
    /// The catalog shows all that had been acknowledged when the client came.
    CaughtUp,
    Decided(Result<Accepted, String>),
    /// The request could not be stored, and this agent has forgotten it.
    Unstored(CommitError),
    /// It is not known whether the request was accepted.
    Lost,
    /// Another node's answer to a query.
    Answered(Answer),
}

#[derive(Default)]
pub struct Updates {
    responses: Vec<(u64, Response)>,
    /// Queries from other nodes, by the id of their forwarded request.
    peer_queries: Vec<(Id, Query)>,
    events: Vec<Event>,
    /// The volumes, snapshots and queued mount requests whose records or reports have changed.
    changed: BTreeSet<RecordId>,
    /// A node or plugin has changed, or work was dropped, which can end any wait.
    all_changed: bool,
    /// Records may refer to other secrets than before.
    secret_refs_changed: bool,
    sealed_secrets_changed: bool,
    /// Movable consumers of manifests that have been given a claim.
    placed: BTreeSet<ConsumerName>,
    declarations_changed: bool,
}

impl Updates {
    /// The catalog has just changed at `key`, which held `old`.
    pub fn record_changed(&mut self, catalog: &Catalog, key: &Key, old: Option<&Record>) {
        let new = catalog.get(key);
        if new.as_ref() == old {
            return;
        }
        match key {
            Key::Volume(id) | Key::Snapshot(id) | Key::Queued(id) | Key::Report(id, _) => {
                self.changed.insert(*id);
            }
            Key::Secret(_) => self.sealed_secrets_changed = true,
            Key::Agent(_) => {}
            Key::Declarations(_) => self.declarations_changed = true,
            _ => self.all_changed = true,
        }
        if let (true, Some(Record::Volume(new))) = (catalog.is_clustered(), &new) {
            let is_old = |claim: &Claim| matches!(old, Some(Record::Volume(old)) if old.claims.iter().any(|it| it.serial == claim.serial));
            let declared = new.claims.iter().filter(|it| it.movable && matches!(it.owner, ClaimOwner::Declared(_)));
            self.placed.extend(declared.filter(|claim| !is_old(claim)).map(|claim| claim.consumer.clone()));
        }
        self.secret_refs_changed |= secret_names(old) != secret_names(new.as_ref());
        record_events::describe(catalog, old, new.as_ref(), &mut self.events);
    }

    /// Its client may not be waiting, so the log says why.
    pub fn work_dropped(&mut self, notices: &[Notice]) {
        for notice in notices {
            self.all_changed = true;
            self.log(Level::Warn, "request", &notice.reason);
        }
    }

    pub fn changed(&self) -> impl Iterator<Item = RecordId> {
        self.changed.iter().copied()
    }

    pub fn may_have_changed(&self, id: RecordId) -> bool {
        self.all_changed || self.changed.contains(&id)
    }

    pub fn is_empty(&self) -> bool {
        !self.all_changed && self.changed.is_empty() && self.events.is_empty()
    }

    pub fn clear_changed(&mut self) {
        self.changed.clear();
        self.all_changed = false;
    }

    /// The consumers for which another node's manifest may count now, and whether that goes for all.
    pub fn take_redeclared(&mut self) -> (BTreeSet<ConsumerName>, bool) {
        (std::mem::take(&mut self.placed), std::mem::take(&mut self.declarations_changed))
    }

    pub fn recheck_secrets(&mut self) {
        self.secret_refs_changed = true;
    }

    pub fn take_secret_refs_changed(&mut self) -> bool {
        std::mem::take(&mut self.secret_refs_changed)
    }

    pub fn take_sealed_secrets_changed(&mut self) -> bool {
        std::mem::take(&mut self.sealed_secrets_changed)
    }

    pub fn respond(&mut self, client: u64, response: Response) {
        self.responses.push((client, response));
    }

    pub fn take_responses(&mut self) -> Vec<(u64, Response)> {
        std::mem::take(&mut self.responses)
    }

    pub fn add_peer_query(&mut self, forwarded: Id, query: Query) {
        self.peer_queries.push((forwarded, query));
    }

    pub fn take_peer_queries(&mut self) -> Vec<(Id, Query)> {
        std::mem::take(&mut self.peer_queries)
    }

    /// An event about a part of the agent itself, such as `config`.
    pub fn log(&mut self, level: Level, part: &str, message: impl Display) {
        self.events.push(Event { level, kind: "agent", name: part.into(), message: message.to_string() });
    }

    pub fn add_events(&mut self, events: impl IntoIterator<Item = Event>) {
        self.events.extend(events);
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }
}

fn secret_names(record: Option<&Record>) -> Vec<&SecretName> {
    match record {
        Some(Record::Volume(volume)) => volume.spec.secret_names().collect(),
        Some(Record::Snapshot(snapshot)) => snapshot.secrets.values().collect(),
        Some(Record::Schedule(schedule)) => schedule.spec.secrets.values().collect(),
        _ => Vec::new(),
    }
}
