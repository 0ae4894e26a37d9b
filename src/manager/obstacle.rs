//! Why a claim cannot be placed. Each reason names the holder or the rule.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use super::wording::{holder, listing, no_such_volume, segments};
use crate::limits;
use crate::model::{Availability, Map, Name, Phase, Standing, Volume};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Obstacle {
    NoSuchVolume(Name),
    NoSuchNode(Name),
    NodeDown(Name),
    NodeClosed(Name, Standing),
    NodeHalting(Name),
    /// The consumer still has claims on the node that it must leave.
    Leaving(Name),
    TooManyClaims,
    /// Two wants of one mount request.
    PathsOverlap(PathBuf, PathBuf),
    PathTaken {
        path: PathBuf,
        by: Name,
    },
    /// With the reasons of its first few members.
    Group(Name, Vec<Obstacle>),
    Volume(Arc<Volume>, Rule),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Rule {
    Phase(Phase),
    Availability(Availability),
    /// Sharing lets in no second consumer.
    Held,
    HasWriter,
    OnOtherNode(Name),
    Pinned(Name),
    ReadOnlyVolume,
    ReadOnlyBlock,
    BlockAtPath,
    NeedsBind,
    Full,
    AskedTwice,
    /// The consumer has the volume already, in another way.
    OtherTerms,
    NoPlugin(Name),
    PluginNotReady(Name),
    NodeFull(Name, u64),
    Topology(Name, Map),
}

impl Obstacle {
    /// Whether waiting in line could not help.
    pub fn is_permanent(&self) -> bool {
        use Rule::*;
        match self {
            Self::NoSuchNode(_) | Self::TooManyClaims | Self::PathsOverlap(..) => true,
            Self::Volume(_, rule) => {
                matches!(rule, ReadOnlyVolume | ReadOnlyBlock | BlockAtPath | NeedsBind | AskedTwice | Pinned(_))
            }
            _ => false,
        }
    }

    /// Whether a command waits for it to pass, even without `--queue`.
    pub fn is_passing(&self) -> bool {
        match self {
            Self::Volume(_, Rule::PluginNotReady(_)) => true,
            Self::Group(_, members) => members.iter().any(Self::is_passing),
            _ => false,
        }
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::NoSuchVolume(name) => out.write_str(&no_such_volume(name)),
            Self::NoSuchNode(node) => write!(out, "there is no node {node}; `berth node ls` lists them"),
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

fn explain(volume: &Volume, rule: &Rule, out: &mut fmt::Formatter) -> fmt::Result {
    let (plugin, holders) = (&volume.spec.plugin, || listing(volume.claims.iter().map(holder)));
    match rule {
        Rule::Phase(phase) => match &volume.lifecycle.failure {
            Some(retry_status) => write!(out, "was never created: {}", retry_status.failure),
            None => write!(out, "is {phase}"),
        },
        Rule::Availability(availability) => write!(out, "takes no new claim while its availability is {availability}"),
        Rule::Held => write!(out, "is held by {}, and its sharing is none", holders()),
        Rule::HasWriter => {
            let writers = listing(volume.claims.iter().filter(|claim| !claim.mount_spec.read_only).map(holder));
            write!(out, "has a writer, {writers}, and its sharing is onewriter")
        }
        Rule::OnOtherNode(node) if volume.claims.is_empty() => write!(out, "is for one node, and is still on {node}"),
        Rule::OnOtherNode(_) => write!(out, "is for one node, and is held by {}", holders()),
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
