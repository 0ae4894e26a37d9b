//! Why a claim cannot be placed. Each reason names the holder or the rule.

use std::fmt::{self, Display, Formatter};

use super::lists::{holders, listing};
use crate::limits;
use crate::manager::{Obstacle, Obstacles, Refusal, Rule};
use crate::model::{Map, Volume};

/// One reason, or one for each node.
impl Display for Obstacles {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        match &self.0[..] {
            [] => write!(out, "no node has joined yet"),
            [(_, first), rest @ ..] if rest.iter().all(|(_, other)| other == first) => first.fmt(out),
            all => write!(out, "no node fits: {}", listing(all.iter().map(|(node, why)| format!("on {node}, {why}")))),
        }
    }
}

impl Display for Obstacle {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        match self {
            Self::NoSuchVolume(name) => Refusal::NoSuchVolume(name.clone()).fmt(out),
            Self::NoSuchNode(node) => Refusal::NoSuchNode(node.clone()).fmt(out),
            Self::NodeDown(node) => write!(out, "node {node} is down"),
            Self::NodeClosed(node, standing) => {
                write!(out, "node {node} is {standing}, until `berth node activate {node}`")
            }
            Self::NodeHalting(node) => write!(out, "node {node} is shutting down"),
            Self::Leaving(node) => write!(out, "the consumer has not left node {node} yet"),
            Self::TooManyClaims => write!(out, "a consumer can have {} claims on a node", limits::CLAIMS_PER_CONSUMER),
            Self::PathsOverlap(one, other) => {
                write!(out, "its paths {} and {} overlap; give each volume its own", one.display(), other.display())
            }
            Self::PathTaken { path, by } => {
                write!(out, "its path overlaps {}, where volume {by} is mounted", path.display())
            }
            Self::Group(group, members) if members.is_empty() => {
                write!(out, "group {group} has no volume left to give")
            }
            Self::Group(group, members) => write!(out, "no volume of group {group} is free ({})", listing(members)),
            Self::Volume(volume, rule) => {
                write!(out, "volume {} ", volume.name)?;
                explain(volume, rule, out)
            }
        }
    }
}

fn explain(volume: &Volume, rule: &Rule, out: &mut Formatter) -> fmt::Result {
    let plugin = &volume.spec.plugin;
    match rule {
        Rule::Phase(phase) => match &volume.lifecycle.failure {
            Some(retry_status) => write!(out, "was never created: {}", retry_status.failure),
            None => write!(out, "is {phase}"),
        },
        Rule::Availability(availability) => write!(out, "takes no new claim while its availability is {availability}"),
        Rule::Temporary(temporary) => temporary.fmt(out),
        Rule::Held => write!(out, "is held by {}, and its sharing is none", holders(&volume.claims)),
        Rule::HasWriter => {
            let writers = holders(volume.claims.iter().filter(|claim| !claim.mount_spec.read_only));
            write!(out, "has a writer, {writers}, and its sharing is onewriter")
        }
        Rule::OnOtherNode(node) if volume.claims.is_empty() => write!(out, "is for one node, and is still on {node}"),
        Rule::OnOtherNode(_) => write!(out, "is for one node, and is held by {}", holders(&volume.claims)),
        Rule::Pinned(node) => write!(out, "is on storage that only node {node} has"),
        Rule::ReadOnlyVolume => write!(out, "has the sharing readonly, so it needs --read-only"),
        Rule::ReadOnlyBlock => {
            write!(out, "is a block device that others may write, and a bind cannot make it read-only")
        }
        Rule::BlockAtPath => write!(out, "is a block device, and --at takes a directory"),
        Rule::NeedsBind => write!(out, "would need a bind mount for --at or --read-only, and the agent may not mount"),
        Rule::Full => write!(out, "has {} claims, which is the limit", limits::CLAIMS_PER_VOLUME),
        Rule::AskedTwice => write!(out, "is asked for twice"),
        Rule::OtherTerms => {
            write!(out, "is claimed by this consumer with another --read-only or --at, until it unmounts")
        }
        Rule::NoPlugin(node) => write!(out, "needs the node service of plugin {plugin}, which node {node} lacks"),
        Rule::PluginNotReady(node) => write!(out, "waits for plugin {plugin} on node {node}"),
        Rule::WatchdogFails(node) => write!(out, "needs the watchdog of node {node}, which does not work"),
        Rule::NodeFull(node, most) => {
            write!(out, "does not fit: max_volumes_per_node of plugin {plugin} is {most} on {node}")
        }
        Rule::Topology(node, has) => {
            let places = volume.provision.iter().flat_map(|provision| &provision.topology).map(segments);
            let has = if has.is_empty() { "no topology".to_owned() } else { segments(has) };
            write!(out, "can be reached from the topology [{}], and node {node} has {has}", listing(places))
        }
    }
}

fn segments(topology: &Map) -> String {
    topology.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
}
