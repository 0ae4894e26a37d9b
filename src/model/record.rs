//! Everything that is stored, by key: in SQLite on one machine, and in etcd for a cluster.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{
    Accepted, AgentRecord, Answer, Code, ConsumerName, Declarations, EtcdRestore, Finding, HistoryMark, Id, Identity,
    Invalid, MountRecord, NodeName, NodeRecord, Notice, PausedConsumer, Presence, Query, Queued, RecordId, Report,
    Request, Schedule, ScheduleName, SealedSecret, SecretName, Snapshot, Started, Volume, VolumeId, quoted,
};

/// The format of record bodies. New optional fields and new kinds of key do not change it.
pub const STATE_FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    // In the node's own database.
    Identity,
    Mount(VolumeId),
    Started(ConsumerName),
    History,
    KeptVolume(VolumeId),
    Paused(ConsumerName),
    // The manager's: in that database too, or in etcd.
    Volume(VolumeId),
    Snapshot(RecordId),
    Queued(RecordId),
    Node(NodeName),
    Schedule(ScheduleName),
    // In etcd only.
    Secret(SecretName),
    Cluster,
    Leader,
    LeaderReplies,
    Presence(NodeName),
    Report(RecordId, NodeName),
    ForwardedRequest(Id),
    Finding(NodeName),
    Agent(NodeName),
    Declarations(NodeName),
    EtcdRestore,
}

/// The holder of the leader's key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Leader {
    pub node: NodeName,
    /// New with each election. Every write of the leader's is guarded by it.
    pub term: Id,
}

/// What the leader's latest transaction has to say besides its records.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeaderReplies {
    /// By the id of the forwarded request. Refusals travel as text, which every release can show.
    pub verdicts: Vec<(Id, Result<Accepted, String>)>,
    pub notices: Vec<Notice>,
}

/// A client's request or query, on its way to the node that can answer it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ForwardedRequest {
    pub id: Id,
    pub from: NodeName,
    /// Orders the forwarded requests of one sender.
    pub number: u64,
    pub content: Content,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    /// For the leader.
    Request(Request),
    Query {
        to: NodeName,
        query: Query,
    },
}

/// A node's answer to the latest query that was sent to it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Found {
    pub node: NodeName,
    #[serde(rename = "letter")]
    pub forwarded: Id,
    pub finding: Result<Finding, String>,
    /// The status that the plugin failed the call with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub code: Option<Code>,
}

impl Found {
    /// `None` for an answer that no query has.
    pub fn new(node: NodeName, forwarded: Id, answer: Answer) -> Option<Self> {
        let (finding, code) = match answer {
            Answer::Found(finding) => (Ok(finding), None),
            Answer::QueryFailed(code, why) => (Err(why), Some(code)),
            Answer::Refused(why) | Answer::Unanswered(why) => (Err(why), None),
            Answer::Done(_) | Answer::Pending { .. } => return None,
        };
        Some(Self { node, forwarded, finding, code })
    }

    pub fn answer(&self) -> Answer {
        match (self.finding.clone(), self.code) {
            (Ok(finding), _) => Answer::Found(finding),
            (Err(why), Some(code)) => Answer::QueryFailed(code, why),
            (Err(why), None) => Answer::Refused(why),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Record {
    Identity(Arc<Identity>),
    Mount(Arc<MountRecord>),
    Started(Arc<Started>),
    Paused(Arc<PausedConsumer>),
    Volume(Arc<Volume>),
    Snapshot(Arc<Snapshot>),
    Queued(Arc<Queued>),
    Node(Arc<NodeRecord>),
    Schedule(Arc<Schedule>),
    Secret(Arc<SealedSecret>),
    /// Written once, by the first leader. It tells this cluster from an emptied or foreign etcd.
    Cluster(Id),
    Leader(Leader),
    LeaderReplies(Arc<LeaderReplies>),
    Presence(Arc<Presence>),
    Report(Arc<Report>),
    ForwardedRequest(Arc<ForwardedRequest>),
    Finding(Arc<Found>),
    History(Arc<HistoryMark>),
    KeptVolume(Arc<Volume>),
    EtcdRestore(Arc<EtcdRestore>),
    Agent(Arc<AgentRecord>),
    Declarations(Arc<Declarations>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Put(Record),
    Delete(Key),
}

impl Change {
    pub fn key(&self) -> Key {
        match self {
            Self::Put(record) => record.key(),
            Self::Delete(key) => key.clone(),
        }
    }
}

/// Why a commit has failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CommitError {
    pub reason: String,
    /// The changes may be on the disk all the same, and be found there by the next start. A later commit that
    /// succeeds voids them.
    pub may_be_stored: bool,
}

/// Where a node's records become durable.
pub trait Store {
    /// Stores all of the changes or none, and returns once they would survive a power cut.
    fn commit(&mut self, changes: &[Change]) -> Result<(), CommitError>;
}

impl Record {
    pub fn key(&self) -> Key {
        match self {
            Self::Identity(_) => Key::Identity,
            Self::Mount(mount_record) => Key::Mount(mount_record.volume),
            Self::Started(started) => Key::Started(started.consumer.clone()),
            Self::Paused(paused) => Key::Paused(paused.consumer.clone()),
            Self::Volume(volume) => Key::Volume(volume.id),
            Self::Snapshot(snapshot) => Key::Snapshot(snapshot.id),
            Self::Queued(queued) => Key::Queued(queued.id),
            Self::Schedule(schedule) => Key::Schedule(schedule.name.clone()),
            Self::Node(node) => Key::Node(node.name.clone()),
            Self::Secret(secret) => Key::Secret(secret.name.clone()),
            Self::Cluster(_) => Key::Cluster,
            Self::Leader(_) => Key::Leader,
            Self::LeaderReplies(_) => Key::LeaderReplies,
            Self::Presence(presence) => Key::Presence(presence.name.clone()),
            Self::Report(report) => Key::Report(report.subject, report.node.clone()),
            Self::ForwardedRequest(forwarded) => Key::ForwardedRequest(forwarded.id),
            Self::Finding(found) => Key::Finding(found.node.clone()),
            Self::History(_) => Key::History,
            Self::KeptVolume(body) => Key::KeptVolume(body.id),
            Self::EtcdRestore(_) => Key::EtcdRestore,
            Self::Agent(body) => Key::Agent(body.name.clone()),
            Self::Declarations(body) => Key::Declarations(body.node.clone()),
        }
    }

    /// The record's body, as JSON.
    pub fn encode(&self) -> Result<Vec<u8>, Invalid> {
        let body = match self {
            Self::Identity(body) => serde_json::to_vec(body),
            Self::Mount(body) => serde_json::to_vec(body),
            Self::Started(body) => serde_json::to_vec(body),
            Self::Paused(body) => serde_json::to_vec(body),
            Self::Volume(body) => serde_json::to_vec(body),
            Self::Snapshot(body) => serde_json::to_vec(body),
            Self::Queued(body) => serde_json::to_vec(body),
            Self::Schedule(body) => serde_json::to_vec(body),
            Self::Node(body) => serde_json::to_vec(body),
            Self::Secret(body) => serde_json::to_vec(body),
            Self::Cluster(body) => serde_json::to_vec(body),
            Self::Leader(body) => serde_json::to_vec(body),
            Self::LeaderReplies(body) => serde_json::to_vec(body),
            Self::Presence(body) => serde_json::to_vec(body),
            Self::Report(body) => serde_json::to_vec(body),
            Self::ForwardedRequest(body) => serde_json::to_vec(body),
            Self::Finding(body) => serde_json::to_vec(body),
            Self::History(body) => serde_json::to_vec(body),
            Self::KeptVolume(body) => serde_json::to_vec(body),
            Self::EtcdRestore(body) => serde_json::to_vec(body),
            Self::Agent(body) => serde_json::to_vec(body),
            Self::Declarations(body) => serde_json::to_vec(body),
        };
        body.map_err(|error| Invalid(format!("record {} cannot be encoded: {error}", self.key())))
    }

    pub fn decode(key: &Key, body: &[u8]) -> Result<Self, Invalid> {
        fn read<T: DeserializeOwned>(body: &[u8]) -> serde_json::Result<T> {
            serde_json::from_slice(body)
        }
        let record = match key {
            Key::Identity => read(body).map(Self::Identity),
            Key::Mount(_) => read(body).map(Self::Mount),
            Key::Started(_) => read(body).map(Self::Started),
            Key::Paused(_) => read(body).map(Self::Paused),
            Key::Volume(_) => read(body).map(Self::Volume),
            Key::Snapshot(_) => read(body).map(Self::Snapshot),
            Key::Queued(_) => read(body).map(Self::Queued),
            Key::Schedule(_) => read(body).map(Self::Schedule),
            Key::Node(_) => read(body).map(Self::Node),
            Key::Secret(_) => read(body).map(Self::Secret),
            Key::Cluster => read(body).map(Self::Cluster),
            Key::Leader => read(body).map(Self::Leader),
            Key::LeaderReplies => read(body).map(Self::LeaderReplies),
            Key::Presence(_) => read(body).map(Self::Presence),
            Key::Report(..) => read(body).map(Self::Report),
            Key::ForwardedRequest(_) => read(body).map(Self::ForwardedRequest),
            Key::Finding(_) => read(body).map(Self::Finding),
            Key::History => read(body).map(Self::History),
            Key::KeptVolume(_) => read(body).map(Self::KeptVolume),
            Key::EtcdRestore => read(body).map(Self::EtcdRestore),
            Key::Agent(_) => read(body).map(Self::Agent),
            Key::Declarations(_) => read(body).map(Self::Declarations),
        };
        match record {
            Ok(record) if record.key() == *key => Ok(record),
            Ok(record) => Err(Invalid(format!("record {key} holds {}", record.key()))),
            // The parser's own message may quote the body, and with it a mount flag.
            Err(error) => Err(Invalid(format!("record {key} cannot be read past byte {}", error.column()))),
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Identity => write!(out, "identity"),
            Self::Mount(id) => write!(out, "footprint/{id}"),
            Self::Started(name) => write!(out, "started/{name}"),
            Self::Paused(name) => write!(out, "paused/{name}"),
            Self::Volume(id) => write!(out, "volume/{id}"),
            Self::Snapshot(id) => write!(out, "snapshot/{id}"),
            Self::Queued(id) => write!(out, "queued/{id}"),
            Self::Schedule(name) => write!(out, "schedule/{name}"),
            Self::Node(name) => write!(out, "node/{name}"),
            Self::Secret(name) => write!(out, "secret/{name}"),
            Self::Cluster => write!(out, "cluster"),
            Self::Leader => write!(out, "leader"),
            Self::LeaderReplies => write!(out, "bulletin"),
            Self::Presence(name) => write!(out, "presence/{name}"),
            Self::Report(id, name) => write!(out, "report/{id}/{name}"),
            Self::ForwardedRequest(id) => write!(out, "letter/{id}"),
            Self::Finding(name) => write!(out, "finding/{name}"),
            Self::History => write!(out, "history"),
            Self::KeptVolume(id) => write!(out, "kept/{id}"),
            Self::EtcdRestore => write!(out, "etcd-restore"),
            Self::Agent(name) => write!(out, "agent/{name}"),
            Self::Declarations(name) => write!(out, "declarations/{name}"),
        }
    }
}

impl FromStr for Key {
    type Err = Invalid;

    /// Fails for the keys of a later release, whose records are then left as they are.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        Ok(match text.split('/').collect::<Vec<_>>()[..] {
            ["identity"] => Self::Identity,
            ["footprint", id] => Self::Mount(id.parse()?),
            ["started", name] => Self::Started(name.parse()?),
            ["paused", name] => Self::Paused(name.parse()?),
            ["volume", id] => Self::Volume(id.parse()?),
            ["snapshot", id] => Self::Snapshot(id.parse()?),
            ["queued", id] => Self::Queued(id.parse()?),
            ["schedule", name] => Self::Schedule(name.parse()?),
            ["node", name] => Self::Node(name.parse()?),
            ["secret", name] => Self::Secret(name.parse()?),
            ["cluster"] => Self::Cluster,
            ["leader"] => Self::Leader,
            ["bulletin"] => Self::LeaderReplies,
            ["presence", name] => Self::Presence(name.parse()?),
            ["report", id, name] => Self::Report(id.parse()?, name.parse()?),
            ["letter", id] => Self::ForwardedRequest(id.parse()?),
            ["finding", name] => Self::Finding(name.parse()?),
            ["history"] => Self::History,
            ["kept", id] => Self::KeptVolume(id.parse()?),
            ["etcd-restore"] => Self::EtcdRestore,
            ["agent", name] => Self::Agent(name.parse()?),
            ["declarations", name] => Self::Declarations(name.parse()?),
            _ => return Err(Invalid(format!("{} is not a key", quoted(text)))),
        })
    }
}
