//! What the manager has to say to users, as values. `messages` puts them into words.

use std::sync::Arc;

use super::obstacle::Obstacles;
use crate::model::{
    Accepted, AccessMode, Availability, Claim, ConsumerName, Failure, Feature, Goal, Invalid, NodeName, Op, Phase,
    PluginName, PluginState, RecordId, ScheduleName, SecretName, Snapshot, SnapshotName, Standing, Temporary,
    VolumeName, WallTime,
};

/// How a message names a record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Title {
    Volume(VolumeName),
    Snapshot(SnapshotName),
    Schedule(ScheduleName),
    Gone(RecordId),
}

/// Why a request is refused, or why accepted work turns out to be impossible.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    Invalid(Invalid),
    /// With the plugins that the asking node has.
    NoSuchPlugin(PluginName, Vec<PluginName>),
    PluginLacks(PluginName, Feature, Purpose),
    SecretInUse(SecretName, Vec<Title>),
    /// These records are still to be copied or cut from it.
    IsSourceOf(Title, Vec<Title>),

    // Creating a volume.
    TooManyVolumes,
    DiffersInCase {
        name: VolumeName,
        other: VolumeName,
    },
    BeingDeleted(VolumeName),
    /// With the field that differs.
    ExistsOtherwise(VolumeName, &'static str),
    ExternalIdTaken(VolumeName),
    CsiNameTaken(VolumeName, String),
    /// With the length in bytes that it would have.
    CsiNameTooLong(VolumeName, usize),
    NoSuchSnapshot(String),
    /// With the names of its members.
    SourceIsGroup(String, Vec<String>),
    SourceOnOtherPlugin(Title, PluginName),
    SourceUnusable(Title, Phase),
    SourceGone,
    FailedWithClaims(VolumeName),
    FailedButMayExist(VolumeName),
    CannotRename(VolumeName),
    /// A template in the parameters would give it the directory of this other volume.
    TemplateTaken(VolumeName),
    /// With the parameter that fixes the directory.
    CopySharesDirectory(String),
    NotValidated(Failure),
    /// The plugin has answered a create with the id of this other volume.
    DuplicateId(VolumeName),

    // Changing and removing a volume.
    NoSuchVolume(VolumeName),
    Claimed(VolumeName, Vec<Claim>),
    /// A fixed `subDir`, or a template that was never filled in, has given both volumes one directory.
    SharesDirectory(VolumeName, VolumeName),
    ContextIsPlugins(VolumeName),
    DeleteUnderWay(VolumeName),
    CreateUnderWay(VolumeName),
    Unchangeable(VolumeName, Phase),
    /// A pending change has met a volume that is failed or being deleted.
    WrongPhase(Phase),
    Shrinks {
        name: VolumeName,
        present: u64,
        wanted: u64,
    },
    ExpandsOfflineOnly(PluginName, VolumeName, Vec<Claim>),
    NoMutableParams,
    CallFailed(Failure),

    // Mounting.
    NoPlacement {
        obstacles: Obstacles,
        could_queue: bool,
    },
    LineFull(Obstacles),
    /// It changes more records than one transaction of etcd holds.
    TooManyChanges,

    // A container engine's requests, and its claims. Each `String` is an alias.
    NotTheEngines(VolumeName),
    AliasTaken(String, VolumeName),
    TooManyAliases(VolumeName),
    HasOtherAlias(VolumeName, String, NodeName),
    UsedByContainer(VolumeName, ConsumerName),

    // Snapshots.
    TooManySnapshots,
    SnapshotNameTaken(SnapshotName, Arc<Snapshot>),
    MemberNameTaken(String),
    NoMembers,
    TooManyMembers(usize),
    MemberUnusable(VolumeName, Phase),
    MemberTwice(VolumeName),
    MemberGone(VolumeName),
    SecretsDiffer,
    NotCutInPause,
    PluginsDiffer(VolumeName, VolumeName),
    HomesDiffer(VolumeName, VolumeName),
    IsGroupMember(String, SnapshotName),

    // Guards, restores and schedules.
    Protected(Title),
    TooLateToProtect(Title),
    /// With the member that was named, and its group.
    ProtectsGroup(String, SnapshotName),
    BeingRead(Title, Vec<Claim>),
    /// With the name of the copy.
    BeingRestored(VolumeName, VolumeName),
    Temporary(VolumeName, Temporary),
    VolumeNameTaken(VolumeName),
    ChangeUnderWay(VolumeName),
    Declared(VolumeName),
    SnapshotElsewhere(String, VolumeName),
    SourceFailed(Failure),
    NoSuchSchedule(ScheduleName),
    TooManySchedules,
    TooManyRuns(ScheduleName),

    // Nodes.
    NoSuchNode(NodeName),
    NotClustered,
    NodeRunning(NodeName),
    NodeHasVolumes(NodeName, Vec<VolumeName>),
    NodeHasData(NodeName, Vec<Title>),
    /// It runs a release that could not read the request.
    NodeOutdated(NodeName),

    // Moving a consumer.
    NotMovable(ConsumerName),
    RunsNowhere(ConsumerName),
    SharedWithUnmovable(VolumeName, ConsumerName),
    MovesFromSilent(NodeName),
    NowhereToMove(Obstacles),

    // The cluster's records.
    RestoreOpen,
    SilentSinceRestore(Vec<NodeName>),
    /// The cluster has this record under the same name, or for the same data.
    ImportClashes(Title),
    ImportedScheduleClashes(ScheduleName),
}

/// What a plugin's capability is needed for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Purpose {
    CreateVolume,
    DeleteVolume(VolumeName),
    Restore,
    Clone,
    MutableParams,
    Topology,
    MountGroup,
    Mode(AccessMode),
    Modify,
    Expand,
    Snapshots,
    GroupSnapshots,
    Usage,
    GetVolume,
    GetSnapshot,
    ListVolumes,
    ListSnapshots,
    Capacity,
}

/// Why an accepted request has changed nothing, or less than the user may expect.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Note {
    NoSuchVolume(VolumeName),
    NoSuchSnapshot(String),
    NoSuchNode(NodeName),
    NothingToRetry(VolumeName),
    NotUp(VolumeName),
    LargeEnough(VolumeName, u64),
    Unchecked(VolumeName),
    Undersized {
        name: VolumeName,
        size: u64,
        asked: u64,
    },
    RemountOwed(VolumeName),
    LeftLine(ConsumerName),
    RunsThere(ConsumerName, NodeName),
    NoRestore,
    NoClaim {
        consumer: ConsumerName,
        volumes: Vec<VolumeName>,
        node: NodeName,
        elsewhere: Vec<NodeName>,
    },
    SnapshotExists {
        name: SnapshotName,
        taken: Option<WallTime>,
        now: WallTime,
    },
    NotOneInstant,
    /// A restore is from a snapshot that is not of this volume.
    OfAnotherVolume(String, VolumeName),
    /// After a loss of state, the first name would find the data that the second has now.
    NameFindsOldData(VolumeName, VolumeName),
    Renamed(VolumeName),
    NoSuchSchedule(ScheduleName),
    ScheduleDeclared(ScheduleName),
    PoolCopies(PluginName),
}

/// Why the manager has given up work that it had accepted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dropped {
    NotCreated(Title, Refusal),
    NotDeleted(Refusal),
    NotMounted(VolumeName, Failure),
    NotExpanded(VolumeName, Refusal),
    NotModified(VolumeName, Refusal),
    ExpansionReplaced(VolumeName),
    ModificationReplaced(VolumeName),
    VolumeGone(VolumeName),
    /// For the reason that an earlier notice gives.
    Likewise(String),
    NotRestored(Title, Failure),
}

/// Why a goal will not be reached.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unmet {
    /// The text of the notice that a [`Dropped`] became, perhaps on another node.
    Dropped(String),
    Removed,
    VolumeRemoved,
    ClaimReleased,
    NotCreated(Title, Option<Failure>),
    NotDeleted,
    TeardownGivenUp(Title, Failure),
    /// With the size that it has.
    NotExpanded(VolumeName, u64),
    NotModified(VolumeName),
    NotMounted(VolumeName, ConsumerName, Option<Failure>),
    CannotGrowMounted(VolumeName, Failure),
    UpButNotGrown(VolumeName, Failure),
    AvailabilityChanged(VolumeName, Availability),
    NodeActivated(NodeName),
    NodeClosed(NodeName, Standing),
    NotRestored,
}

/// What unfinished work is waiting for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Waiting {
    /// A step that is in flight, or between two tries.
    Step(Op),
    Turn,
    Source(Title),
    Eviction(Vec<ConsumerName>),
    SnapshotReady,
    /// The plugin no longer advertises that it deletes volumes.
    DeleteCapability(PluginName),
    NodeDown(NodeName),
    NodeCleanup,
    Adoption,
    PluginMissing(PluginName, NodeName),
    PluginNotReady(PluginName, NodeName, PluginState, String),
    Controller(PluginName),
    FirstClaim,
    StartHook,
    /// `None` when its turn has come.
    InLine(Option<Obstacles>),
    /// What one record of a goal waits for, if that is known.
    Record(Title, Option<Box<Waiting>>),
    /// Its restore waits for the copy, or for what is still being taken of the present data.
    Restore(Title),
}

/// Accepts a request, which is done once `goal` is reached.
pub fn awaiting(goal: Goal) -> Accepted {
    Accepted { goals: vec![goal], notes: Vec::new() }
}

pub fn nothing_to_do(note: Note) -> Accepted {
    Accepted { goals: Vec::new(), notes: vec![note.to_string()] }
}
