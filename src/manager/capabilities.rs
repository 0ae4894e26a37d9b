//! What a plugin can do, put together from its instances on all nodes.

use std::sync::Arc;

use super::catalog::Catalog;
use super::reasons::{Purpose, Refusal};
use crate::model::{
    ContentSource, Feature, Features, Lifecycle, NodeName, NodeRecord, NodeService, Origin, PluginInfo, PluginName,
    PluginStatus, Volume, VolumeSpec,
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

    pub fn require(&self, plugin: &PluginName, feature: Feature, purpose: Purpose) -> Result<(), Refusal> {
        if self.controls(feature) { Ok(()) } else { Err(Refusal::PluginLacks(plugin.clone(), feature, purpose)) }
    }

    /// A volume whose create may have landed is removed by first sending that create again.
    pub fn can_remove(&self, volume: &Volume) -> bool {
        self.controls(Feature::CreateVolume) && create_options(volume).iter().all(|option| self.controls(option))
    }

    /// Where the plugin leaves the group to berth, it must be a number.
    pub fn admit_mount_group(&self, spec: &VolumeSpec) -> Result<(), Refusal> {
        let is_named = !spec.mount.group.is_empty() && spec.mount.gid().is_none();
        if is_named && self.node.is_some() && !self.node_has(Feature::MountGroup) {
            return Err(Refusal::PluginLacks(spec.plugin.clone(), Feature::MountGroup, Purpose::MountGroup));
        }
        Ok(())
    }

    /// Refuses a spec that asks for something the plugin does not advertise.
    pub fn admit(&self, spec: &VolumeSpec) -> Result<(), Refusal> {
        let plugin = &spec.plugin;
        if !spec.is_registered() {
            self.require(plugin, Feature::CreateVolume, Purpose::CreateVolume)?;
        }
        match spec.origin {
            Origin::Snapshot(_) | Origin::External(ContentSource::Snapshot(_)) => {
                self.require(plugin, Feature::CreateSnapshot, Purpose::Restore)?;
            }
            Origin::Volume(_) | Origin::External(ContentSource::Volume(_)) => {
                self.require(plugin, Feature::Clone, Purpose::Clone)?;
            }
            Origin::Empty | Origin::Registered { .. } => {}
        }
        if !spec.mutable_params.is_empty() {
            self.require(plugin, Feature::Modify, Purpose::MutableParams)?;
        }
        if spec.names_topology() && !spec.is_registered() && !self.plugin.has(Feature::Topology) {
            return Err(Refusal::PluginLacks(plugin.clone(), Feature::Topology, Purpose::Topology));
        }
        self.admit_mount_group(spec)?;
        let mut modes = spec.capabilities.iter().map(|capability| capability.0).chain(spec.mode);
        match modes.find(|mode| mode.is_newer()) {
            Some(mode) if !self.has_newer_modes() => {
                Err(Refusal::PluginLacks(plugin.clone(), Feature::NewerModes, Purpose::Mode(mode)))
            }
            _ => Ok(()),
        }
    }
}

pub fn instance<'a>(catalog: &'a Catalog, node: &NodeName, plugin: &PluginName) -> Option<&'a PluginStatus> {
    catalog.presence(node)?.plugins.get(plugin)
}

pub fn plugin_info<'a>(catalog: &'a Catalog, node: &NodeName, plugin: &PluginName) -> Option<&'a PluginInfo> {
    instance(catalog, node, plugin)?.plugin_info.as_deref()
}

pub fn node_service<'a>(catalog: &'a Catalog, node: &NodeName, plugin: &PluginName) -> Option<&'a NodeService> {
    plugin_info(catalog, node, plugin)?.node.as_ref()
}

/// Whether some node's config has `extra_create_metadata` for the plugin.
pub fn wants_metadata(catalog: &Catalog, plugin: &PluginName) -> bool {
    catalog.presences().filter_map(|presence| presence.plugins.get(plugin)).any(|status| status.extra_create_metadata)
}

/// What its create asks for besides a volume.
pub fn create_options(volume: &Volume) -> Features {
    let to_copy = volume.source.as_ref().map(|source| match source {
        ContentSource::Snapshot(_) => Feature::CreateSnapshot,
        ContentSource::Volume(_) => Feature::Clone,
    });
    let to_modify = (!volume.spec_at_creation().mutable_params.is_empty()).then_some(Feature::Modify);
    to_copy.into_iter().chain(to_modify).filter(|_| volume.provision.is_none()).collect()
}

/// The ready instances that can reach a record's data, and their nodes.
pub fn instances<'a>(
    catalog: &'a Catalog,
    plugin: &'a PluginName,
    home: Option<&'a NodeName>,
) -> impl Iterator<Item = (&'a NodeName, &'a PluginInfo)> {
    catalog
        .presences()
        .filter(move |presence| home.is_none_or(|home| *home == presence.name) && !catalog.is_fenced(&presence.name))
        .filter_map(move |presence| Some((&presence.name, presence.plugins.get(plugin)?.plugin_info.as_deref()?)))
}

/// `None` means that it is not known yet, which never reads as a capability being absent.
pub fn profile(catalog: &Catalog, plugin: &PluginName, home: Option<&NodeName>) -> Option<Profile> {
    let infos = || instances(catalog, plugin, home).map(|(_, info)| info);
    let controlling = infos().find(|info| info.controller.is_some());
    let profile = Profile {
        plugin: controlling.or_else(|| infos().next())?.plugin,
        controller: controlling.and_then(|info| info.controller),
        node: infos().find_map(|info| info.node.as_ref()).map(|node| node.features),
    };
    let unseen = |node: &Arc<NodeRecord>| match catalog.presence(&node.name) {
        _ if node.controllers.contains(plugin) => true,
        _ if node.is_fenced() => false,
        Some(presence) => presence.plugins.get(plugin).is_some_and(|status| status.plugin_info.is_none()),
        None => true,
    };
    let controller_elsewhere = profile.controller.is_none()
        && profile.plugin.has(Feature::ControllerService)
        && home.is_none()
        && catalog.nodes().any(unseen);
    (!controller_elsewhere).then_some(profile)
}

pub fn profile_for(catalog: &Catalog, plugin: &PluginName, lifecycle: &Lifecycle) -> Option<Profile> {
    profile(catalog, plugin, lifecycle.home.as_ref())
}

/// A node whose controller can make a call that needs `feature`: `preferred`, if it is one.
pub fn controller(
    catalog: &Catalog,
    plugin: &PluginName,
    home: Option<&NodeName>,
    feature: Option<Feature>,
    preferred: &NodeName,
) -> Option<NodeName> {
    let nodes = || controllers(catalog, plugin, home, feature);
    nodes().find(|node| *node == preferred).or_else(|| nodes().next()).cloned()
}

/// All such nodes.
pub fn controllers<'a>(
    catalog: &'a Catalog,
    plugin: &'a PluginName,
    home: Option<&'a NodeName>,
    feature: Option<Feature>,
) -> impl Iterator<Item = &'a NodeName> {
    let able = move |info: &PluginInfo| info.controller.is_some_and(|has| feature.is_none_or(|one| has.has(one)));
    instances(catalog, plugin, home).filter(move |(_, info)| able(info)).map(|(node, _)| node)
}

/// Where a new record of this plugin's is pinned, when `from` asks for it. Fails if no node has the plugin.
pub fn home_for(catalog: &Catalog, plugin: &PluginName, from: &NodeName) -> Result<Option<NodeName>, Refusal> {
    let nodes = std::iter::once(from).chain(catalog.presences().map(|presence| &presence.name));
    match nodes.filter_map(|node| Some((node, instance(catalog, node, plugin)?))).next() {
        Some((node, status)) => Ok((catalog.is_clustered() && status.node_local).then(|| node.clone())),
        None => {
            let configured = catalog.presence(from).into_iter().flat_map(|presence| presence.plugins.keys());
            Err(Refusal::NoSuchPlugin(plugin.clone(), configured.cloned().collect()))
        }
    }
}
