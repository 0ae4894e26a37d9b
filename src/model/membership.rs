//! Who the nodes are. A machine on its own is a cluster of one.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::words::words;
use super::{Id, Maintenance, NodeName, PluginName, PluginStatus, Problem, SecretName, Unknown, is_default};

words! {
    #[derive(Default)]
    pub enum Standing {
        #[default]
        Active = "active",
        Drained = "drained",
        Fenced = "fenced",
        /// Fenced, until it has torn down what it left behind.
        Returning = "returning",
    }
}

/// What the operator has said about a node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeRecord {
    pub name: NodeName,
    #[serde(default, skip_serializing_if = "is_default")]
    pub standing: Standing,
    /// Its drain does not wait for consumers.
    #[serde(default, skip_serializing_if = "is_default")]
    pub forced: bool,
    /// Tells one fence from the next.
    #[serde(default, skip_serializing_if = "is_default")]
    pub fence: Option<Id>,
    /// It was fenced while it held its lease. Its volumes stay its own until it has torn down or fallen silent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub awaits_teardown: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub maintenance: Option<Maintenance>,
    /// The plugins whose controller it served at their last handshake. Its absence must not read as their having none.
    #[serde(default, skip_serializing_if = "is_default")]
    pub controllers: BTreeSet<PluginName>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

impl NodeRecord {
    pub fn new(name: NodeName) -> Self {
        let (controllers, unknown) = (BTreeSet::new(), Unknown::new());
        Self {
            name,
            standing: Standing::Active,
            forced: false,
            fence: None,
            awaits_teardown: false,
            maintenance: None,
            controllers,
            unknown,
        }
    }

    pub fn is_fenced(&self) -> bool {
        matches!(self.standing, Standing::Fenced | Standing::Returning)
    }

    /// Whether it is taken to be off or cut from the storage, so that its volumes are detached without it.
    pub fn is_shut_out(&self) -> bool {
        self.is_fenced() && !self.awaits_teardown
    }

    pub fn activated(self) -> Self {
        Self { standing: Standing::Active, forced: false, fence: None, awaits_teardown: false, ..self }
    }
}

/// Raised by a release that adds kinds of request. An agent stops at a request in etcd that it cannot read, so one is
/// sent only while every running node knows its kind. The first release is 0.
pub const PROTOCOL: u32 = 1;

/// What a running node says about itself. It lapses with the node's lease.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Presence {
    pub name: NodeName,
    /// Tells apart two machines that were given one name.
    pub machine: Id,
    /// New with each start of the agent. Reports from an earlier one say nothing of what is mounted now.
    pub session: Id,
    pub plugins: BTreeMap<PluginName, PluginStatus>,
    /// It has the right to mount.
    pub can_bind: bool,
    /// It is taking its volumes down for a power-off.
    pub halting: bool,
    /// The fence whose leftovers it has torn down.
    pub cleaned: Option<Id>,
    /// Secrets that records refer to and that it lacks.
    pub missing_secrets: Vec<SecretName>,
    /// The requests that it can read; see [`PROTOCOL`].
    #[serde(default, skip_serializing_if = "is_default")]
    pub protocol: u32,
    /// It asks to be activated once it has cleaned up after a fence.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rejoin: bool,
    /// What is wrong there that no record shows.
    #[serde(default, skip_serializing_if = "is_default")]
    pub problems: Vec<Problem>,
    /// It runs snapshot hooks, which earlier releases do not.
    #[serde(default, skip_serializing_if = "is_default")]
    pub can_pause: bool,
    /// It cannot arm its watchdog, and so brings up no volume that needs one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub watchdog_fails: bool,
}

/// What an agent remembers about itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub node: NodeName,
    pub machine: Id,
    /// The kernel's boot id at the last start.
    pub boot: String,
    /// The marker in the built-in plugin's data directory, once it has been seen.
    #[serde(default, skip_serializing_if = "is_default")]
    pub data_marker: Option<String>,
    /// The same for each further pool.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pool_markers: BTreeMap<PluginName, String>,
    /// The cluster that its mounts belong to.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cluster: Option<Id>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

/// A secret as it is kept in etcd.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SealedSecret {
    pub name: SecretName,
    pub sealed: String,
}

impl Identity {
    pub fn marker_of(&self, pool: &PluginName) -> Option<&String> {
        if *pool == PluginName::local() { self.data_marker.as_ref() } else { self.pool_markers.get(pool) }
    }

    pub fn set_marker(&mut self, pool: PluginName, marker: String) {
        if pool == PluginName::local() {
            self.data_marker = Some(marker);
        } else {
            self.pool_markers.insert(pool, marker);
        }
    }
}
