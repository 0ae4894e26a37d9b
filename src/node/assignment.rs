//! What a worker decides from: its record, and a look at the rest of the node.

use std::sync::Arc;

use super::consumers::Consumers;
use super::machine::{Machine, WatchdogState};
use super::plugin_health::PluginHealth;
use crate::model::{Feature, Lifecycle, Snapshot, Volume};

/// An assignment is the record itself: whatever in it names this node is this node's to do.
#[derive(Clone)]
pub enum Subject {
    Volume(Arc<Volume>),
    Snapshot(Arc<Snapshot>),
}

impl Subject {
    pub fn lifecycle(&self) -> &Lifecycle {
        match self {
            Self::Volume(volume) => &volume.lifecycle,
            Self::Snapshot(snapshot) => &snapshot.lifecycle,
        }
    }

    pub fn volume(&self) -> Option<&Volume> {
        match self {
            Self::Volume(volume) => Some(volume),
            Self::Snapshot(_) => None,
        }
    }
}

#[derive(Clone, Copy)]
pub struct NodeView<'a> {
    pub machine: &'a Machine,
    /// The worker's plugin, if the config has it.
    pub plugin: Option<&'a PluginHealth>,
    pub consumers: &'a Consumers,
}

impl NodeView<'_> {
    /// Whether the watchdog must be armed for the worker's volume. Without its record, any shared storage counts.
    pub fn guards(&self, volume: Option<&Volume>) -> bool {
        let is_shared = || self.plugin.is_none_or(|plugin| !plugin.config().node_local);
        self.machine.watchdog.is_some() && volume.map_or_else(is_shared, Volume::needs_watchdog)
    }

    /// Whether the volume must go down although its claims stand.
    pub fn must_stop(&self, volume: Option<&Volume>) -> bool {
        self.machine.halting || (self.machine.watchdog == Some(WatchdogState::Expiring) && self.guards(volume))
    }

    /// Whether the plugin's node service advertises this. `None` while that is not known.
    pub fn node_has(&self, feature: Feature) -> Option<bool> {
        self.plugin?.node_has(feature)
    }

    /// Whether the volume is attached under another id than the plugin gives this node now.
    pub fn has_other_id(&self, volume: &Volume) -> bool {
        let present = self.plugin.and_then(|plugin| plugin.info()?.node.as_ref()?.id.as_ref());
        let attached = volume.attachment(&self.machine.name).and_then(|attachment| attachment.csi_node.as_ref());
        present.zip(attached).is_some_and(|(present, attached)| present != attached)
    }
}
