//! What has changed since the last turn, gathered so that each turn looks at that alone.

use std::collections::BTreeSet;

use super::narration::narrate;
use crate::manager::Catalog;
use crate::model::{Accepted, CommitError, Event, Finding, Id, Key, Notice, Query, Record, Refusal, SecretRefs};

#[derive(Default)]
pub struct Digest {
    pub news: Vec<(u64, News)>,
    /// Queries from other nodes, by the id of their forwarded request.
    pub questions: Vec<(Id, Query)>,
    pub events: Vec<Event>,
    /// The volumes, snapshots and queued mount requests whose records or reports have changed.
    pub subjects: BTreeSet<Id>,
    /// A node or plugin has changed, which can end any wait.
    pub everything: bool,
    /// Records may refer to other secrets than before.
    pub secret_refs: bool,
    pub sealed_secrets: bool,
}

/// What has come of a client's business.
pub enum News {
    CaughtUp,
    Verdict(Result<Accepted, Refusal>),
    /// The request could not be stored, and this agent has forgotten it.
    Unstored(CommitError),
    /// It is not known whether the request was accepted.
    Lost,
    Found(Result<Finding, Refusal>),
}

impl Digest {
    /// The catalog has just changed at `key`, which held `old`.
    pub fn note(&mut self, catalog: &Catalog, key: &Key, old: Option<&Record>) {
        let new = catalog.get(key);
        if new.as_ref() == old {
            return;
        }
        match key {
            Key::Volume(id) | Key::Snapshot(id) | Key::Queued(id) | Key::Report(id, _) => {
                self.subjects.insert(*id);
            }
            Key::Secret(_) => self.sealed_secrets = true,
            _ => self.everything = true,
        }
        self.secret_refs |= secret_refs(old) != secret_refs(new.as_ref());
        narrate(catalog, old, new.as_ref(), &mut self.events);
    }

    /// Work has been dropped. Its client may not be waiting, so the log says why.
    pub fn post(&mut self, notices: &[Notice]) {
        self.everything |= !notices.is_empty();
        self.events.extend(notices.iter().map(|notice| Event {
            level: log::Level::Warn,
            kind: "agent",
            name: "request".into(),
            message: notice.reason.clone(),
        }));
    }
}

fn secret_refs(record: Option<&Record>) -> Option<&SecretRefs> {
    let refs = match record? {
        Record::Volume(volume) => &volume.spec.secrets,
        Record::Snapshot(snapshot) => &snapshot.secrets,
        _ => return None,
    };
    Some(refs).filter(|refs| !refs.is_empty())
}
