//! What a plugin can do, put together from its instances on all nodes.

use std::sync::Arc;

use super::Catalog;
use super::wording::{lacks, listing};
use crate::model::{
    ContentSource, Feature, Features, Lifecycle, Name, NodeRecord, NodeService, Origin, PluginInfo, PluginStatus,
    Refusal, VolumeSpec,
};

#[derive(Clone, Copy, Debug)]
pub struct Profile {
    pub plugin: Features,
    pub controller: Option<Features>,
    pub node: Option<Features>,
}

impl Profile {
    pub fn controls(&self, feature: Feature) -> bool {
        self.controller.is_some_and(|features| features.has(feature))
    }

    pub fn node_has(&self, feature: Feature) -> bool {
        self.node.is_some_and(|features| features.has(feature))
    }

    pub fn has_newer_modes(&self) -> bool {
        self.node_has(Feature::NewerModes) && (self.controller.is_none() || self.controls(Feature::NewerModes))
    }

    pub fn expands_offline_only(&self) -> bool {
        self.plugin.has(Feature::ExpandOffline) && !self.plugin.has(Feature::ExpandOnline)
    }

    pub fn require(&self, plugin: &Name, feature: Feature, needed_to: &str) -> Result<(), Refusal> {
        if self.controls(feature) { Ok(()) } else { Err(lacks(plugin, feature, needed_to)) }
    }

    /// Refuses a spec that asks for something the plugin does not advertise.
    pub fn admit(&self, spec: &VolumeSpec) -> Result<(), Refusal> {
        let plugin = &spec.plugin;
        if !spec.is_registered() {
            self.require(
                plugin,
                Feature::CreateVolume,
                "create volumes; `berth volume register` adopts one that exists",
            )?;
        }
        match spec.origin {
            Origin::Snapshot(_) | Origin::External(ContentSource::Snapshot(_)) => {
                self.require(plugin, Feature::CreateSnapshot, "restore a snapshot")?;
            }
            Origin::Volume(_) | Origin::External(ContentSource::Volume(_)) => {
                self.require(plugin, Feature::Clone, "clone a volume")?;
            }
            Origin::Empty | Origin::Registered { .. } => {}
        }
        if !spec.mutable_params.is_empty() {
            self.require(plugin, Feature::Modify, "take mutable parameters")?;
        }
        let wants_topology = !(spec.topology_required.is_empty() && spec.topology_preferred.is_empty());
        if wants_topology && !spec.is_registered() && !self.plugin.has(Feature::Topology) {
            return Err(lacks(plugin, Feature::Topology, "take a topology requirement"));
        }
        if !spec.mount.group.is_empty() && self.node.is_some() && !self.node_has(Feature::MountGroup) {
            return Err(lacks(plugin, Feature::MountGroup, "mount a volume for a group"));
        }
        let mut modes = spec.capabilities.iter().map(|capability| capability.0).chain(spec.mode);
        match modes.find(|mode| mode.is_newer()) {
            Some(mode) if !self.has_newer_modes() => Err(lacks(plugin, Feature::NewerModes, &format!("take {mode}"))),
            _ => Ok(()),
        }
    }
}

impl Catalog {
    pub fn instance(&self, node: &Name, plugin: &Name) -> Option<&PluginStatus> {
        self.presence(node)?.plugins.get(plugin)
    }

    pub fn plugin_info(&self, node: &Name, plugin: &Name) -> Option<&PluginInfo> {
        self.instance(node, plugin)?.plugin_info.as_deref()
    }

    pub fn node_service(&self, node: &Name, plugin: &Name) -> Option<&NodeService> {
        self.plugin_info(node, plugin)?.node.as_ref()
    }

    /// The ready instances that can reach a record's data, and their nodes.
    pub fn instances<'a>(
        &'a self,
        plugin: &'a Name,
        home: Option<&'a Name>,
    ) -> impl Iterator<Item = (&'a Name, &'a PluginInfo)> {
        self.presences()
            .filter(move |presence| home.is_none_or(|home| *home == presence.name) && !self.is_fenced(&presence.name))
            .filter_map(move |presence| Some((&presence.name, presence.plugins.get(plugin)?.plugin_info.as_deref()?)))
    }

    /// `None` means that it is not known yet, which never reads as a capability being absent.
    pub fn profile(&self, plugin: &Name, home: Option<&Name>) -> Option<Profile> {
        let plugin_info = || self.instances(plugin, home).map(|(_, plugin_info)| plugin_info);
        let controlling = plugin_info().find(|plugin_info| plugin_info.controller.is_some());
        let profile = Profile {
            plugin: controlling.or_else(|| plugin_info().next())?.plugin,
            controller: controlling.and_then(|plugin_info| plugin_info.controller),
            node: plugin_info().find_map(|plugin_info| plugin_info.node.as_ref()).map(|node| node.features),
        };
        let unseen = |node: &Arc<NodeRecord>| match self.presence(&node.name) {
            _ if node.controllers.contains(plugin) => true,
            _ if node.is_fenced() => false,
            Some(presence) => presence.plugins.get(plugin).is_some_and(|status| status.plugin_info.is_none()),
            None => true,
        };
        let controller_elsewhere = profile.controller.is_none()
            && profile.plugin.has(Feature::ControllerService)
            && home.is_none()
            && self.nodes().any(unseen);
        (!controller_elsewhere).then_some(profile)
    }

    pub fn profile_for(&self, plugin: &Name, lifecycle: &Lifecycle) -> Option<Profile> {
        self.profile(plugin, lifecycle.home.as_ref())
    }

    /// A node whose controller can make a call that needs `feature`: `preferred`, if it is one.
    pub fn controller(
        &self,
        plugin: &Name,
        home: Option<&Name>,
        feature: Option<Feature>,
        preferred: &Name,
    ) -> Option<Name> {
        let able = |plugin_info: &PluginInfo| {
            plugin_info.controller.is_some_and(|offered| feature.is_none_or(|one| offered.has(one)))
        };
        let nodes = || self.instances(plugin, home).filter(|(_, plugin_info)| able(plugin_info)).map(|(node, _)| node);
        nodes().find(|node| *node == preferred).or_else(|| nodes().next()).cloned()
    }

    /// Where a new record of this plugin's is pinned, when `from` asks for it. Fails if no node has the plugin.
    pub fn home_for(&self, plugin: &Name, from: &Name) -> Result<Option<Name>, Refusal> {
        let nodes = std::iter::once(from).chain(self.presences().map(|presence| &presence.name));
        match nodes.filter_map(|node| Some((node, self.instance(node, plugin)?))).next() {
            Some((node, status)) => Ok((self.clustered && status.node_local).then(|| node.clone())),
            None => {
                let known = self.presence(from).map(|presence| listing(presence.plugins.keys())).unwrap_or_default();
                let known = if known.is_empty() { "none".to_owned() } else { known };
                Err(format!("there is no plugin {plugin} (configured: {known}); add [plugins.{plugin}] to the config"))
            }
        }
    }
}
