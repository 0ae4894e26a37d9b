//! What clients ask of the agent, and what it answers.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    Code, ConsumerName, DockerRequest, Finding, Id, Manifest, Map, MountRequest, NodeName, Query, RecordId,
    RetryStatus, Schedule, ScheduleName, ScheduleSpec, SealedSecret, SecretName, SecretRefs, Serial, SizeRange,
    Snapshot, SnapshotName, Update, Volume, VolumeId, VolumeName, VolumeSpec, is_default,
};

/// One change. It is accepted whole or refused whole, and asking twice is the same as asking once.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Creates or registers, as the spec's origin says.
    CreateVolume {
        name: VolumeName,
        spec: Box<VolumeSpec>,
    },
    DeleteVolume {
        name: VolumeName,
    },
    Deregister {
        name: VolumeName,
        force: bool,
    },
    Expand {
        name: VolumeName,
        size: SizeRange,
    },
    Modify {
        name: VolumeName,
        params: Map,
    },
    Update {
        name: VolumeName,
        update: Update,
    },
    Retry {
        name: VolumeName,
    },
    Remount {
        name: VolumeName,
    },
    Mount {
        #[serde(rename = "demand")]
        mount_request: MountRequest,
        queue: bool,
    },
    /// With no volumes, everything that the consumer has or waits for.
    Unmount {
        consumer: ConsumerName,
        node: NodeName,
        volumes: Vec<VolumeName>,
        assume_gone: bool,
    },
    /// Takes a mount request out of the line.
    Dequeue(RecordId),
    /// With no `secrets`, the snapshot takes its volumes'.
    CreateSnapshot {
        name: SnapshotName,
        volumes: Vec<VolumeName>,
        is_group: bool,
        params: Map,
        secrets: SecretRefs,
    },
    /// The same, in place of the snapshot that has the name. That one goes once the new one is ready.
    ReplaceSnapshot(NewSnapshot),
    ProtectSnapshot {
        name: String,
        protected: bool,
    },
    RestoreVolume(RestoreRequest),
    RenameVolume {
        name: VolumeName,
        new_name: VolumeName,
    },
    /// `declarer` is the node whose `volumes_dir` asks, if it is not a command.
    SetSchedule {
        name: ScheduleName,
        spec: Box<ScheduleSpec>,
        declarer: Option<NodeName>,
    },
    /// Asking twice takes two snapshots.
    RunSchedule(ScheduleName),
    DeleteSchedule {
        name: ScheduleName,
        declarer: Option<NodeName>,
    },
    /// `name` is text because it may be `GROUP.VOLUME`. With `forget`, the plugin is not asked.
    DeleteSnapshot {
        name: String,
        forget: bool,
    },
    Node {
        name: NodeName,
        verb: NodeVerb,
    },
    Docker(DockerRequest),
    PutSecret(SealedSecret),
    DeleteSecret(SecretName),
    /// With no node, to the best of the others.
    Move {
        consumer: ConsumerName,
        node: Option<NodeName>,
    },
    AcceptRestore,
    /// After an accepted restore: the asking node has this volume up, with these claims and this attachment.
    Adopt(Box<Volume>),
    /// The asking node has nothing more to be adopted.
    AllAdopted,
    Import(Imported),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeVerb {
    Drain {
        force: bool,
    },
    Activate,
    /// Waits for a node that holds its lease.
    Fence,
    ForceFence,
    /// Zero ends a maintenance.
    Maintain {
        duration_ms: u64,
    },
    Remove,
}

/// A record of a machine that ran on its own.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Imported {
    Volume(Box<Volume>),
    Snapshot(Box<Snapshot>),
    Schedule(Box<Schedule>),
}

impl Request {
    /// Whether an agent of the first release, which has no [`PROTOCOL`](super::PROTOCOL), would stop at it or carry out
    /// something else.
    pub fn is_newer_than_first_release(&self) -> bool {
        match self {
            Self::CreateVolume { spec, .. } => spec.is_protected() || !spec.node_secrets.is_empty(),
            Self::Update { update, .. } => {
                let Update { availability, force, labels, secrets, group, .. } = update.clone();
                *update != Update { availability, force, labels, secrets, group, ..Update::default() }
            }
            Self::Mount { mount_request, .. } => {
                mount_request.container.is_some() || mount_request.mount_specs.iter().any(|it| it.snapshot.is_some())
            }
            Self::Node { verb, .. } => matches!(verb, NodeVerb::ForceFence | NodeVerb::Maintain { .. }),
            Self::DeleteVolume { .. }
            | Self::Deregister { .. }
            | Self::Expand { .. }
            | Self::Modify { .. }
            | Self::Retry { .. }
            | Self::Remount { .. }
            | Self::Unmount { .. }
            | Self::Dequeue(_)
            | Self::CreateSnapshot { .. }
            | Self::DeleteSnapshot { .. }
            | Self::PutSecret(_)
            | Self::DeleteSecret(_) => false,
            _ => true,
        }
    }
}

/// What a user asks for. With no `secrets`, the snapshot takes its volumes'.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NewSnapshot {
    pub name: SnapshotName,
    pub volumes: Vec<VolumeName>,
    pub is_group: bool,
    pub params: Map,
    pub secrets: SecretRefs,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RestoreRequest {
    pub name: VolumeName,
    /// A snapshot, a member of a group, or a group that has a member of this volume.
    pub snapshot: String,
    /// The name for the data that is replaced.
    pub keep_as: Option<VolumeName>,
}

/// The state in which accepted work is done. Any node can check it against its own copy of the records.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Goal {
    /// A volume or snapshot is ready.
    Ready(RecordId),
    Gone(RecordId),
    /// The pending change with this id is carried out.
    Granted {
        volume: VolumeId,
        #[serde(rename = "wish")]
        pending: Serial,
        /// What the record must then show. A pending change that was refused is gone too, and its notice ends with the agent.
        #[serde(default, skip_serializing_if = "is_default")]
        size: u64,
        #[serde(default, skip_serializing_if = "is_default")]
        params: Map,
    },
    /// Nothing is left to do for the volume.
    Settled(RecordId),
    /// The volume has the data of this copy, which has the data that it replaced, and is up again.
    Restored {
        volume: VolumeId,
        copy: VolumeId,
    },
    Drained(RecordId),
    /// A notice about one of the batches tells why not.
    Mounted {
        #[serde(rename = "demand")]
        mount_request: MountRequest,
        batches: Vec<RecordId>,
    },
    /// Every claim that the consumer has or waits for is mounted, and there is one.
    ConsumerUp {
        consumer: ConsumerName,
        node: NodeName,
    },
    /// The same, and its start hook has succeeded.
    ConsumerStarted {
        consumer: ConsumerName,
        node: NodeName,
    },
    /// These claims are gone: each a volume and the serial of its release.
    Released(Vec<(VolumeId, Serial)>),
    NodeEmpty(NodeName),
    NodeActive(NodeName),
    NodeHalted(NodeName),
    /// No restore of etcd is open. It never passes through etcd, where it would stop an earlier release.
    RestoreDone,
}

/// Why accepted work was dropped. It reaches those who wait, since no record is left to tell them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Notice {
    /// A record, or a pending change.
    pub subject: Id,
    pub reason: String,
}

/// The manager's word on a request.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Accepted {
    /// Those that are still open.
    pub goals: Vec<Goal>,
    /// For the user to read: that nothing needed doing, or what a manifest changes.
    pub notes: Vec<String>,
}

/// Anything that a client can want from the engine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ask {
    Change(Request),
    /// With `dry_run`, the plan comes back as notes and nothing changes.
    Apply {
        manifest: Manifest,
        dry_run: bool,
    },
    /// Goes on waiting for goals that an earlier answer gave.
    Await(Vec<Goal>),
    Query(Query),
    /// Answered once the view shows the effect of every command that has returned, on any node.
    Read,
    /// Answered at once, from what this node knows.
    Glance,
    /// Answered once the manager has decided on all that `volumes_dir` declares. Refused if it has refused any of that.
    Declared,
    /// Takes this node's volumes down; the agent exits when that is done.
    Shutdown,
    /// The same, without waiting for an engine's Unmount.
    ForceShutdown,
}

/// How long a client waits, and for what.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WaitOptions {
    pub timeout: Duration,
    /// Otherwise only until the request is durable.
    pub until_done: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    Done(Accepted),
    /// Accepted and durable; the work goes on.
    Pending {
        accepted: Accepted,
        step: String,
        retry_status: Option<RetryStatus>,
    },
    Found(Finding),
    /// What failed, why, and what to do next.
    Refused(String),
    /// The call of a query has ended with this status. The text is the whole message.
    QueryFailed(Code, String),
    /// The time ran out, and it is not known whether the request will be accepted. Asking again is safe.
    Unanswered(String),
}
