//! Why the agent does not start, and why a client's answer is late or is no.

use super::lists::lines;
use crate::engine::{Delay, FenceDelay, Outage, QueryError, RequestError, StartError};
use crate::model::CommitError;

display!(StartError {
    Self::Renamed { old, new } => (
        "the config names this node {new}, but its claims were made as {old}; set node = \"{old}\", or start it so \
         and unmount everything before you rename it"
    ),
    Self::FormerName(refusal) => ("{refusal}"),
    Self::HasOwnVolumes => (
        "this machine has volumes of its own, which a cluster would not know; set import_volumes = true under \
         [cluster] to bring them in, or start it without [cluster]"
    ),
    Self::HalfImported => (
        "this machine has begun to import its volumes into a cluster; put [cluster] back, with import_volumes = true"
    ),
    Self::HasClusterVolumes => (
        "this machine has a cluster's volumes up, and its config has no [cluster]; put that back, and `berth node \
         drain` the node before it leaves"
    ),
    Self::BuiltWithoutCluster(node) => ("node {node} cannot join a cluster: this berth was built without one"),
});

display!(RequestError {
    Self::Refused(reasons) => ("{}", lines(reasons)),
    Self::NotApplied(reasons) => ("{}\nNothing was changed.", lines(reasons)),
    Self::Unstored(CommitError { reason, may_be_stored: false }) => ("{reason}; nothing was changed. {MEND_DISK}"),
    Self::Unstored(CommitError { reason, may_be_stored: true }) => (
        "{reason}; the request is dropped, but may still be carried out if the agent is restarted before the disk \
         works again. {MEND_DISK}"
    ),
    Self::AnswerLost => ("the connection to etcd broke before the leader's answer came"),
    Self::SentBackAndForth(consumer) => (
        "the nodes' manifests keep sending {consumer} to each other, so it stays here with the volumes that another \
         node declares; give every node the same manifest, then `berth reload`"
    ),
});

const MEND_DISK: &str = "Free space there or mend the disk, and ask again";

display!(QueryError {
    Self::Refused(refusal) => ("{refusal}"),
    Self::NoSuchSnapshot(name) => ("there is no snapshot {name}; `berth snapshot ls` lists them"),
    Self::NeverCreated(name, failure) => ("{name} was never created: {failure}"),
    Self::OnOtherPlugin { volume, plugin, asked } => ("volume {volume} is on plugin {plugin}, not on {asked}"),
    Self::NotMounted(name) => ("volume {name} is not mounted, and only a mount can be measured; mount it first"),
    Self::NoWorkingMount(name) => ("volume {name} has no working mount; `berth status` says why"),
    Self::UnexpectedReply => ("the plugin's answer does not fit the question"),
    Self::TooLargeForEtcd(node) => ("the answer is too large to pass through etcd; use --page-size, or ask on {node}"),
});

display!(Delay {
    Self::Work(waiting) => ("{waiting}"),
    Self::Outage(outage) => ("waiting for etcd: {outage}"),
    Self::Etcd => ("waiting for etcd"),
    Self::Leader => ("waiting for the cluster's leader"),
    Self::StateDisk(reason) => ("waiting for the state disk: {reason}"),
    Self::Plugin => ("waiting for the plugin"),
    Self::PluginReply => ("the plugin has not answered"),
    Self::Creation => ("waiting for it to be created"),
    Self::Mount(name) => ("waiting for volume {name} to be mounted"),
    Self::Container(name, consumer) => (
        "volume {name} is still up for {consumer}; stop that container, or add --force if its engine has stopped"
    ),
    Self::Teardown(name) => ("volume {name} is still up"),
    Self::Misrouted(node) => ("node {node} can no longer answer that"),
});

display!(Outage {
    Self::OtherCluster =>
        ("etcd does not hold the cluster that this node's mounts belong to: it was emptied, or is another"),
    Self::Unreachable(reason) => ("{reason}"),
    Self::NoAnswerYet => ("etcd has not answered yet"),
    Self::NameInUse(node) => ("another agent is running as node {node}"),
    Self::NameWasInUse(node) =>
        ("an agent with another state_dir ran as node {node}, and may still be writing to its volumes"),
    Self::Restored(node, _) => (
        "etcd was restored from a backup, or emptied: node {node} has seen later records, so nothing is changed"
    ),
    Self::RestoreAccepted(_) => ("its restore is accepted, and the nodes are recording what they have up"),
    Self::PeerImports(node) => ("node {node} has not finished importing its volumes, so no manifest is applied"),
    Self::ImportRefused(refusal) => ("this machine's volumes cannot be imported: {refusal}"),
});

// Each follows "wait for its return or a fence".
display!(FenceDelay {
    Self::NoMeans => (""),
    Self::ShutDown => ("; it has shut down, and is not fenced automatically"),
    Self::Maintenance => ("; it is under maintenance, and is not fenced automatically"),
    Self::NoSuccessor => ("; it is not fenced automatically, since no other node could take over"),
    Self::Quorum => ("; it is not fenced automatically, since etcd would lose its quorum with it"),
    Self::Watchdog => (", which comes by itself once its watchdog must have stopped it"),
    Self::Command => (", which comes by itself"),
});
