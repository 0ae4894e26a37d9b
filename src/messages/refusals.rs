//! Why the manager refuses a request, or has nothing to do for it.

use std::time::Duration;

use super::lists::{holders, listing};
use crate::limits;
use crate::manager::{Conflict, Note, Obstacle, Purpose, Refusal, Title};
use crate::model::{Temporary, VolumeName, WallTime, format_duration, format_size, format_timestamp, quoted};

display!(Title {
    Self::Volume(name) => ("volume {name}"),
    Self::Snapshot(name) => ("snapshot {name}"),
    Self::Schedule(name) => ("schedule {name}"),
    Self::Gone(id) => ("record {id}"),
});

display!(Refusal {
    Self::Invalid(invalid) => ("{invalid}"),
    Self::NoSuchPlugin(plugin, known) => (
        "there is no plugin {plugin} (configured: {}); add [plugins.{plugin}] to the config",
        if known.is_empty() { "none".to_owned() } else { listing(known) }
    ),
    Self::PluginLacks(plugin, feature, to) => ("plugin {plugin} does not advertise {feature}, so it cannot {to}"),
    Self::SecretInUse(name, users) => ("secret {name} is used by {}; remove or update them first", listing(users)),
    Self::IsSourceOf(title, copies) =>
        ("{title} is the source of {}, not finished yet; wait, or remove that first", listing(copies)),

    Self::TooManyVolumes => ("there are {} volumes, which is the limit; remove some first", limits::VOLUMES),
    Self::DiffersInCase { name, other } => ("{name} differs only in case from volume {other}; choose another name"),
    Self::BeingDeleted(name) => ("volume {name} is being deleted; `berth volume rm {name}` waits until it is gone"),
    Self::ExistsOtherwise(name, field) => (
        "volume {name} exists, with another {field}; choose another name, or see `berth volume --help` for what can \
         be changed"
    ),
    Self::ExternalIdTaken(twin) => ("that external id is volume {twin} already; use it under that name"),
    Self::CsiNameTaken(twin, sent) =>
        ("the plugin knows volume {twin} as {} already; choose another name", quoted(sent)),
    Self::CsiNameTooLong(name, bytes) => (
        "{name} with name_prefix makes a name of {bytes} bytes, and plugins take {}; choose a shorter one",
        limits::CSI_STRING_BYTES
    ),
    Self::NoSuchSnapshot(name) => ("there is no snapshot {}; `berth snapshot ls` lists them", quoted(name)),
    Self::SourceIsGroup(name, members) =>
        ("{name} is a group snapshot; restore one of its members: {}", listing(members)),
    Self::SourceOnOtherPlugin(title, plugin) =>
        ("{title} is on plugin {plugin}, which alone can copy it; add --plugin {plugin}"),
    Self::SourceUnusable(title, phase) => ("{title} is {phase}, so it cannot be copied"),
    Self::SourceGone => ("what it was to be copied from has failed or is gone"),
    Self::FailedWithClaims(name) => ("volume {name} has failed, and its claims are still being undone; ask again"),
    Self::CopySharesDirectory(key) => (
        "the volume's parameter {key} would put a copy into the same directory; make the copy yourself, with \
         `berth volume create NAME --from-snapshot SNAPSHOT` and another {key}"
    ),
    Self::TemplateTaken(other) => (
        "its parameters would give it the directory of volume {other}; name another directory, or add \
         ${{pv.metadata.name}} to this one"
    ),
    Self::SharesDirectory(name, other) => (
        "volumes {name} and {other} share one directory, since their parameters name the same, \
         and deleting one deletes both; `berth volume deregister {name}` forgets this one and keeps the data"
    ),
    Self::ContextIsPlugins(name) =>
        ("volume {name} has the context that its plugin gave it; only that of a registered volume can be changed"),
    Self::FailedButMayExist(name) => (
        "volume {name} has failed, but may exist on its plugin; `berth volume rm {name}` deletes it there, and \
         `berth volume deregister {name} --force` leaves it"
    ),
    Self::CannotRename(name) => ("{name} cannot be renamed"),
    Self::NotValidated(failure) => ("it is not registered: {failure}"),
    Self::DuplicateId(twin) => ("the plugin answered with the id of volume {twin}"),

    Self::NoSuchVolume(name) => ("there is no volume {name}; `berth volume ls` lists them"),
    Self::Claimed(name, claims) => (
        "volume {name} is claimed by {}; `berth unmount {name} --for {}` first",
        holders(claims),
        claims.first().map_or("", |claim| claim.consumer.as_str())
    ),
    Self::DeleteUnderWay(name) => ("volume {name} is being deleted; --force forgets it whether or not that succeeds"),
    Self::CreateUnderWay(name) =>
        ("volume {name} may exist under an id that is not known yet; --force forgets it anyway"),
    Self::Unchangeable(name, phase) => ("volume {name} is {phase}, so it cannot be changed"),
    Self::WrongPhase(phase) => ("it is {phase}"),
    Self::Shrinks { name, present, wanted } =>
        ("volume {name} has {}, and nothing shrinks a volume to {}", format_size(*present), format_size(*wanted)),
    Self::ExpandsOfflineOnly(plugin, name, claims) => (
        "plugin {plugin} expands only OFFLINE, and volume {name} is in use by {}; unmount or drain it first",
        holders(claims)
    ),
    Self::NoMutableParams => ("a modification needs at least one mutable parameter"),
    Self::CallFailed(failure) => ("{failure}"),

    Self::NoPlacement { obstacles, could_queue: true } if matches!(obstacles.0[..], [(_, Obstacle::NoSuchVolume(_)), ..]) =>
        ("{obstacles}; `berth volume ls` lists them, and --queue waits in line until it is created"),
    Self::NoPlacement { obstacles, could_queue: true } => ("{obstacles}; --queue waits in line"),
    Self::NoPlacement { obstacles, could_queue: false } => ("{obstacles}"),
    Self::LineFull(obstacles) =>
        ("{obstacles}; {} mounts wait in line already, which is the limit", limits::QUEUED_MOUNTS),
    Self::TooManyChanges => ("that changes more than etcd takes at once; ask for fewer volumes at a time"),

    Self::NotTheEngines(name) => (
        "berth has a volume {name} that this engine did not make; choose another name, or use that volume with the \
         option volume={name}"
    ),
    Self::AliasTaken(alias, name) => ("the engine knows volume {name} as {} already; remove that first", quoted(alias)),
    Self::TooManyAliases(name) =>
        ("engines know volume {name} by {} names, which is the limit; remove one first", limits::ALIASES_PER_VOLUME),
    Self::HasOtherAlias(name, alias, node) =>
        ("the engine on node {node} also knows volume {name} as {}; remove that first", quoted(alias)),
    Self::UsedByContainer(name, consumer) => (
        "a container is using volume {name}; stop it first, or if none runs, `berth unmount {name} --for {consumer}`"
    ),

    Self::TooManySnapshots => ("there are {} snapshots, which is the limit; remove some first", limits::SNAPSHOTS),
    Self::SnapshotNameTaken(name, by) => (
        "the name {name} is taken by snapshot {0} of {1} ({2}); choose another, or `berth snapshot rm {0}`",
        by.name,
        listing(by.members.iter().map(|member| &member.volume_name)),
        by.lifecycle.phase
    ),
    Self::MemberNameTaken(name) => ("its member would be named {name}, like another snapshot; choose another name"),
    Self::NoMembers => ("a snapshot needs a volume"),
    Self::TooManyMembers(most) => ("this snapshot can be of {most} volumes at most"),
    Self::MemberUnusable(name, phase) => ("volume {name} is {phase}, so it has no snapshot to give"),
    Self::MemberTwice(name) => ("volume {name} is named twice"),
    Self::MemberGone(name) => ("volume {name} has failed or is gone"),
    Self::NotCutInPause => ("the plugin did not cut it while its consumers were paused, in {} tries; see the plugin's log, or raise its `timeout`", limits::SNAPSHOT_RETAKES),
    Self::SecretsDiffer => ("these volumes have different secrets; give the group's with --secret"),
    Self::PluginsDiffer(one, other) => ("volumes {one} and {other} are on different plugins, {NO_GROUP}"),
    Self::HomesDiffer(one, other) => ("volumes {one} and {other} are on different nodes, {NO_GROUP}"),
    Self::IsGroupMember(name, group) =>
        ("{name} is a member of a group, which goes only as a whole: `berth snapshot rm {group}`"),

    Self::Protected(Title::Volume(name)) =>
        ("volume {name} is protected; `berth volume update {name} --no-protect` lifts that"),
    Self::Protected(Title::Snapshot(name)) =>
        ("snapshot {name} is protected; `berth snapshot update {name} --no-protect` lifts that"),
    Self::Protected(title) => ("{title} is protected"),
    Self::TooLateToProtect(title) => ("{title} is being deleted already, and cannot be protected"),
    Self::ProtectsGroup(name, group) => ("{name} is a member of a group, which is protected only as a whole; name {group}"),
    Self::BeingRead(title, claims) => (
        "{title} is being read by {}; wait for that, or `berth unmount --for {}`",
        holders(claims),
        claims.first().map_or("", |claim| claim.consumer.as_str())
    ),
    Self::BeingRestored(name, copy) =>
        ("volume {name} is being restored; wait for that, or call it off with `berth volume rm {copy}`"),
    Self::Temporary(name, temporary) => ("volume {name} {temporary}"),
    Self::VolumeNameTaken(name) => ("there is a volume {name} already; choose another name, or rename or remove that one"),
    Self::ChangeUnderWay(name) =>
        ("volume {name} has work unfinished, which `berth volume inspect {name}` shows; ask again once that is done"),
    Self::Declared(name) => (
        "a manifest in volumes_dir declares volume {name}, and would make it anew; take it out of the manifest and \
         reload, rename it, and then declare the new name"
    ),
    Self::SnapshotElsewhere(snapshot, name) => (
        "snapshot {snapshot} is on another plugin or node than volume {name}, and only that one can copy it; \
         `berth volume create NEW --from-snapshot {snapshot}` makes a volume there"
    ),
    Self::SourceFailed(failure) => ("what it was to be copied from has failed: {failure}"),
    Self::NoSuchSchedule(name) => ("there is no schedule {name}; `berth schedule ls` lists them"),
    Self::TooManySchedules => ("there are {} schedules, which is the limit; remove some first", limits::SCHEDULES),
    Self::TooManyRuns(name) => (
        "{} runs of schedule {name} are unfinished, which is the limit; `berth status` says what they wait for",
        limits::RUNS_AT_ONCE
    ),

    Self::NoSuchNode(node) => ("there is no node {node}; `berth node ls` lists them"),
    Self::NotClustered => ("a machine on its own cannot be fenced; `berth node drain` takes its volumes down"),
    Self::NodeRunning(node) => ("node {node} is running; drain it and stop its agent first"),
    Self::NodeHasVolumes(node, volumes) =>
        ("node {node} still has {}; once it is off, `berth node fence {node}` frees them", listing(volumes)),
    Self::NodeHasData(node, titles) =>
        ("only node {node} has the data of {}; remove or forget those first", listing(titles)),
    Self::NodeOutdated(node) => ("node {node} runs an earlier release, which does not know of that; upgrade it first"),

    Self::NotMovable(consumer) => ("{consumer} has no claim that was made with --any-node, and only those move"),
    Self::RunsNowhere(consumer) => ("{consumer} runs nowhere, and waits in line; `berth status` says why"),
    Self::SharedWithUnmovable(name, consumer) =>
        ("volume {name} is for one node, and {consumer} cannot move; `berth unmount {name} --for {consumer}` first"),
    Self::MovesFromSilent(node) =>
        ("it runs on node {node}, which is down; once that is off, `berth node fence {node}` moves it"),
    Self::NowhereToMove(obstacles) if obstacles.0.is_empty() => ("there is no other node to move it to"),
    Self::NowhereToMove(obstacles) => ("it stays where it is: {obstacles}"),

    Self::RestoreOpen =>
        ("etcd was restored from a backup, and nothing is changed until `berth cluster accept-restore`"),
    Self::SilentSinceRestore(nodes) => (
        "{} may have volumes up that the backup does not show, and cannot be heard; start each, or once it is off, \
         `berth node fence {}`",
        listing(nodes),
        nodes.first().map_or("", |node| node.as_str())
    ),
    Self::ImportedScheduleClashes(name) => ("the cluster has a schedule {name} already, with other settings"),
    Self::ImportClashes(title) => ("the cluster has {title} already, under the same name or for the same data"),
});

// Each follows the volume's name.
display!(Temporary {
    Self::Reader => ("only shows a snapshot to one consumer, and goes with its claim; use the snapshot itself"),
    Self::RestoreOf(_) => ("is part of a restore that has not finished; wait for that"),
});

const NO_GROUP: &str = "so they cannot be in one group; snapshot each by itself";

// Each follows "so it cannot".
display!(Purpose {
    Self::CreateVolume => ("create volumes; `berth volume register` adopts one that exists"),
    Self::DeleteVolume(name) => ("delete volumes; `berth volume deregister {name}` forgets this one"),
    Self::Restore => ("restore a snapshot"),
    Self::Clone => ("clone a volume"),
    Self::MutableParams => ("take mutable parameters"),
    Self::Topology => ("take a topology requirement"),
    Self::MountGroup => ("take a group by its name; give its number"),
    Self::Mode(mode) => ("take {mode}"),
    Self::Modify => ("modify a volume"),
    Self::Expand => ("expand a volume"),
    Self::Snapshots => ("keep snapshots"),
    Self::GroupSnapshots => ("keep group snapshots"),
    Self::Usage => ("tell how full a volume is"),
    Self::GetVolume => ("describe a volume"),
    Self::GetSnapshot => ("describe a snapshot"),
    Self::ListVolumes => ("list its volumes"),
    Self::ListSnapshots => ("list its snapshots"),
    Self::Capacity => ("tell its capacity"),
});

display!(Note {
    Self::NoSuchVolume(name) => ("there is no volume {name}"),
    Self::NoSuchSnapshot(name) => ("there is no snapshot {}", quoted(name)),
    Self::NoSuchNode(node) => ("there is no node {node}"),
    Self::NothingToRetry(name) => ("volume {name} has nothing to retry"),
    Self::NotUp(name) => ("volume {name} is not up on any node"),
    Self::LargeEnough(name, size) => ("volume {name} has {} already", format_size(*size)),
    Self::RunsThere(consumer, node) => ("{consumer} is on node {node} already"),
    Self::NoRestore => ("no node has found etcd restored, so there is nothing to accept"),
    Self::Unchecked(name) => (
        "volume {name} is registered unchecked, since its plugin cannot validate a volume; a wrong id shows at the \
         first mount"
    ),
    Self::Undersized { name, size, asked } => (
        "volume {name} has {}, which is less than the {} that was asked; see `berth status`",
        format_size(*size),
        format_size(*asked)
    ),
    Self::RemountOwed(name) =>
        ("the change holds from the next stage on; `berth volume remount {name}` takes the volume down and up now"),
    Self::SnapshotExists { name, taken, now } =>
        ("snapshot {name} exists already{}, and no new one was taken; --replace takes one", age(*taken, *now)),
    Self::NotOneInstant => ("these volumes cannot have a group snapshot, so each snapshot shows an instant of its own"),
    Self::OfAnotherVolume(snapshot, name) => ("snapshot {snapshot} was taken of another volume than {name}"),
    Self::NameFindsOldData(name, holder) => (
        "the plugin may know the data of volume {holder} by the name {name}; should berth's state be lost, creating \
         {name} anew finds that old data"
    ),
    Self::Renamed(name) => ("the volume is named {name} already"),
    Self::NoSuchSchedule(name) => ("there is no schedule {name}"),
    Self::ScheduleDeclared(name) =>
        ("a manifest declares schedule {name}, and undoes this change when it is next read; change the manifest too"),
    Self::PoolCopies(plugin) => (
        "warning: the data disk of plugin {plugin} has no reflinks, so each snapshot copies the volume's data and \
         holds its writers until that is done; limit that with --param max_pause=TIME, or use a disk with XFS"
    ),
    Self::LeftLine(consumer) => ("{consumer} no longer waits in line"),
    Self::NoClaim { consumer, volumes, elsewhere, .. } if elsewhere.is_empty() =>
        ("{consumer} has {}", no_claim_on(volumes)),
    Self::NoClaim { consumer, volumes, node, elsewhere } =>
        ("{consumer} has {} on node {node}; for {}, add --node", no_claim_on(volumes), listing(elsewhere)),
});

/// `taken` is by the plugin's clock, which may be ahead.
fn age(taken: Option<WallTime>, now: WallTime) -> String {
    let Some(taken) = taken else { return String::new() };
    let seconds = u64::try_from(now.saturating_sub(taken)).unwrap_or(0);
    let rounded = if seconds < 3600 { seconds } else { seconds - seconds % 60 };
    format!(", from {} ({} old)", format_timestamp(taken), format_duration(Duration::from_secs(rounded)))
}

fn no_claim_on(volumes: &[VolumeName]) -> String {
    if volumes.is_empty() { "no claim".to_owned() } else { format!("no claim on {}", listing(volumes)) }
}

display!(Conflict {
    Self::CannotCreate(name, refusal) => ("volume {name}: {refusal}"),
    Self::CannotChange(name, field) => ("volume {name} exists with another {field}, which cannot be changed"),
});
