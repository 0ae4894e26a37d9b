//! What work is planned, what it waits for, and why it has ended unfinished.

use super::lists::listing;
use crate::manager::{Dropped, PlannedChange, Unmet, Waiting};
use crate::model::{Failure, Feature, format_size};

display!(PlannedChange {
    Self::Create(name, plugin) => ("create volume {name} on plugin {plugin}"),
    Self::Register(name, plugin) => ("register volume {name} on plugin {plugin}"),
    Self::Disown(name) => ("keep volume {name} from being deleted by the container engine that made it"),
    Self::Expand(name, size) => ("expand volume {name} to {}", format_size(*size)),
    Self::Modify(name, params) => ("modify {} of volume {name}", listing(params.keys())),
    Self::Update(name) => ("update the settings of volume {name}"),
    Self::SetSchedule(name) => ("set schedule {name}"),
    Self::RemoveSchedule(name) => ("remove schedule {name}"),
    Self::Dequeue(consumer) => ("take {consumer} out of the line"),
    Self::Unmount(volumes, consumer) => ("unmount {} for {consumer}", listing(volumes)),
    Self::Mount(sources, consumer) => ("mount {} for {consumer}", listing(sources)),
});

display!(Waiting {
    Self::Step(op) => ("{op}"),
    Self::Restore(title) => ("restoring: waiting for {title}"),
    Self::Turn => ("waiting for its turn"),
    Self::Source(title) => ("waiting for {title}"),
    Self::Eviction(consumers) => ("waiting for {} to let go", listing(consumers)),
    Self::SnapshotReady => ("waiting for the plugin to finish it"),
    Self::DeleteCapability(plugin) => ("waiting for plugin {plugin} to advertise {} again", Feature::CreateVolume),
    Self::NodeDown(node) => ("waiting for node {node}, which is down"),
    Self::NodeCleanup => ("waiting for the node to run, and to tear down what it left"),
    Self::PluginMissing(plugin, node) => ("waiting for plugin {plugin}, which node {node} does not have in its config"),
    Self::PluginNotReady(plugin, node, state, reason) => ("waiting for plugin {plugin} on {node} ({state}: {reason})"),
    Self::Controller(plugin) => ("waiting for a controller of plugin {plugin}"),
    Self::StartHook => ("waiting for the consumer's start hook"),
    Self::Adoption => ("waiting for every node to record what it has up"),
    Self::FirstClaim => ("waiting for the consumer to have a claim"),
    Self::InLine(Some(obstacles)) => ("in line: {obstacles}"),
    Self::InLine(None) => ("in line: its turn has come"),
    Self::Record(title, Some(waiting)) => ("{title}: {waiting}"),
    Self::Record(title, None) => ("{title}: waiting"),
});

display!(Dropped {
    Self::NotCreated(title, refusal) => ("{title}: {refusal}"),
    Self::NotDeleted(refusal) => ("{refusal}"),
    Self::NotMounted(name, failure) => ("volume {name} was not mounted: {failure}"),
    Self::NotExpanded(name, refusal) => ("volume {name} was not expanded: {refusal}"),
    Self::NotModified(name, refusal) => ("volume {name} was not modified: {refusal}"),
    Self::ExpansionReplaced(name) => ("a later expansion of volume {name} took the place of this one"),
    Self::ModificationReplaced(name) => ("a later modification of volume {name} took this one over"),
    Self::NotRestored(title, failure) => ("{title} was not restored, and is as it was: {failure}"),
    Self::VolumeGone(name) => ("volume {name} is gone"),
    Self::Likewise(notice) => ("{notice}"),
});

display!(Unmet {
    Self::Dropped(notice) => ("{notice}"),
    Self::Removed => ("it was removed meanwhile"),
    Self::VolumeRemoved => ("the volume was removed meanwhile"),
    Self::ClaimReleased => ("the claim was released or evicted before it was mounted"),
    Self::NotCreated(title, failure) =>
        ("{title} was not created: {}; mend the cause and ask again, or remove it", if_known(failure)),
    Self::NotRestored => ("the restore has failed or was called off; `berth events` says why"),
    Self::NotDeleted => ("it could not be deleted"),
    Self::TeardownGivenUp(title, failure) => (
        "{title}: {failure}; it stays as it is until the plugin is restarted or you ask again; see `berth status`"
    ),
    Self::NotExpanded(name, size) => (
        "volume {name} was not expanded as far as was asked: by its plugin's word it has {}",
        format_size(*size)
    ),
    Self::NotModified(name) =>
        ("volume {name} was not modified, or has been modified again since; ask again to learn why"),
    Self::NotMounted(name, consumer, failure) => (
        "volume {name} is not mounted for {consumer}: {}; mend the cause, then `berth volume retry {name}` or \
         `berth volume remount {name}`",
        if_known(failure)
    ),
    Self::CannotGrowMounted(name, failure) => (
        "volume {name} cannot finish growing while it is mounted: {failure}; it grows when it is next mounted, or now \
         by `berth volume remount {name}`"
    ),
    Self::UpButNotGrown(name, failure) => ("volume {name} is up, but has not grown: {failure}"),
    Self::AvailabilityChanged(name, availability) => ("volume {name} was set to {availability} meanwhile"),
    Self::NodeActivated(node) => ("node {node} was activated meanwhile"),
    Self::NodeClosed(node, standing) => ("node {node} was {standing} meanwhile"),
});

fn if_known(failure: &Option<Failure>) -> String {
    failure.as_ref().map(Failure::to_string).unwrap_or_default()
}
