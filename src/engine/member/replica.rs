//! This node's copy of what etcd holds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::manager::Catalog;
use crate::model::{AgentRecord, Change, ForwardedRequest, Id, Key, Leader, NodeName, Presence, Record, Report};

/// Records that transactions are guarded by come with the revision of their last write.
pub struct Replica {
    name: NodeName,
    session: Id,
    catalog: Catalog,
    /// Zero until the first snapshot.
    revision: i64,
    cluster: Option<Id>,
    leader: Option<(Leader, i64)>,
    /// What stands under this node's name, whichever agent wrote it.
    presence: Option<(Arc<Presence>, i64)>,
    forwarded_requests: BTreeMap<Id, (Arc<ForwardedRequest>, i64)>,
    /// The revisions of the agent records and of the restore's.
    revisions: BTreeMap<Key, i64>,
    /// The revision of each node's latest presence or report, and the session that wrote it.
    last_writes: BTreeMap<NodeName, (i64, Id)>,
}

impl Replica {
    pub fn new(name: NodeName, session: Id) -> Self {
        let catalog = Catalog::new(true);
        Self {
            name,
            session,
            catalog,
            revision: 0,
            cluster: None,
            leader: None,
            presence: None,
            forwarded_requests: BTreeMap::new(),
            revisions: BTreeMap::new(),
            last_writes: BTreeMap::new(),
        }
    }

    pub fn name(&self) -> &NodeName {
        &self.name
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    pub fn revision(&self) -> i64 {
        self.revision
    }

    pub fn cluster(&self) -> Option<Id> {
        self.cluster
    }

    pub fn leader(&self) -> Option<&(Leader, i64)> {
        self.leader.as_ref()
    }

    pub fn presence(&self) -> Option<&(Arc<Presence>, i64)> {
        self.presence.as_ref()
    }

    pub fn forwarded_requests(&self) -> &BTreeMap<Id, (Arc<ForwardedRequest>, i64)> {
        &self.forwarded_requests
    }

    pub fn agent_revision(&self, node: &NodeName) -> Option<i64> {
        self.revisions.get(&Key::Agent(node.clone())).copied()
    }

    pub fn restore_revision(&self) -> Option<i64> {
        self.revisions.get(&Key::EtcdRestore).copied()
    }

    /// The node's agent record, unless an agent of the first release, which writes none, has run there since.
    pub fn last_agent(&self, node: &NodeName) -> Option<&Arc<AgentRecord>> {
        let (agent, written) = self.catalog.agent(node).zip(self.agent_revision(node))?;
        let is_outdated = |(revision, session): &(i64, Id)| *revision > written && *session != agent.session;
        (!self.last_writes.get(node).is_some_and(is_outdated)).then_some(agent)
    }

    /// This node's agent record, if this agent wrote it.
    pub fn own_agent(&self) -> Option<&Arc<AgentRecord>> {
        self.catalog.agent(&self.name).filter(|agent| agent.session == self.session)
    }

    /// A snapshot follows, whose revisions may be those of another history.
    pub fn start_over(&mut self) {
        self.last_writes.clear();
    }

    fn note_revision(&mut self, change: &Change, revision: i64) {
        let (node, session) = match change {
            Change::Put(record @ (Record::Agent(_) | Record::EtcdRestore(_))) => {
                self.revisions.insert(record.key(), revision);
                return;
            }
            Change::Delete(key) => {
                self.revisions.remove(key);
                return;
            }
            Change::Put(Record::Presence(presence)) => (&presence.name, presence.session),
            Change::Put(Record::Report(report)) => (&report.node, report.session),
            Change::Put(_) => return,
        };
        let last = self.last_writes.entry(node.clone()).or_default();
        if revision >= last.0 {
            *last = (revision, session);
        }
    }

    pub fn advance(&mut self, revision: i64) {
        self.revision = revision;
    }

    /// Shows a report of this node's that is not worth a write to etcd.
    pub fn show_unwritten(&mut self, report: Arc<Report>) {
        self.catalog.apply(Change::Put(Record::Report(report)));
    }

    /// Gives what the catalog held under the key.
    pub fn apply(&mut self, change: Change, revision: i64) -> Option<Record> {
        self.note_revision(&change, revision);
        match &change {
            Change::Put(Record::Cluster(id)) => self.cluster = Some(*id),
            Change::Delete(Key::Cluster) => self.cluster = None,
            Change::Put(Record::Leader(leader)) => self.leader = Some((leader.clone(), revision)),
            Change::Delete(Key::Leader) => self.leader = None,
            Change::Put(Record::ForwardedRequest(forwarded)) => {
                drop(self.forwarded_requests.insert(forwarded.id, (Arc::clone(forwarded), revision)))
            }
            Change::Delete(Key::ForwardedRequest(id)) => drop(self.forwarded_requests.remove(id)),
            Change::Put(Record::LeaderReplies(replies)) => self.catalog.add_notices(&replies.notices),
            Change::Put(Record::Presence(presence)) if presence.name == self.name => {
                self.presence = Some((Arc::clone(presence), revision));
                // What an earlier agent reported as mounted may have gone with a reboot.
                if presence.session != self.session {
                    return self.catalog.apply(Change::Delete(change.key()));
                }
            }
            Change::Delete(Key::Presence(name)) if *name == self.name => self.presence = None,
            _ => {}
        }
        self.catalog.apply(change)
    }

    /// The changes that make this copy equal to a snapshot.
    pub fn differences(&self, records: Vec<(Record, i64)>) -> Vec<(Change, i64)> {
        let present: BTreeSet<Key> = records.iter().map(|(record, _)| record.key()).collect();
        let own = [Key::Cluster, Key::Leader, Key::Presence(self.name.clone())];
        let known =
            self.catalog.keys().chain(self.forwarded_requests.keys().copied().map(Key::ForwardedRequest)).chain(own);
        let gone: BTreeSet<Key> = known.filter(|key| !present.contains(key)).collect();
        let puts = records.into_iter().map(|(record, revision)| (Change::Put(record), revision));
        gone.into_iter().map(|key| (Change::Delete(key), 0)).chain(puts).collect()
    }
}
