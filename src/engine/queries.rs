//! Finds the plugin that can answer a query, on this node or another.

use std::fmt::Display;

use super::reasons::{Delay, QueryError};
use crate::manager::{Catalog, Purpose, Refusal, capabilities, status};
use crate::model::{
    Call, ClaimState, ExternalId, Feature, Intent, Lifecycle, MountOptions, NodeName, PluginCall, PluginName, Query,
    RecordId, SecretRefs, Volume, VolumeName,
};
use crate::node::Node;

pub enum Route {
    /// In turn with the other calls on this volume or snapshot.
    Here(Option<RecordId>, Box<PluginCall>),
    Peer(NodeName),
    Later(Delay),
}

/// A query as a call to a controller.
struct ControllerQuery<'a> {
    plugin: &'a PluginName,
    subject: Option<(RecordId, &'a Lifecycle)>,
    feature: Feature,
    purpose: Purpose,
    call: Call,
    secrets: SecretRefs,
}

pub fn route(catalog: &Catalog, node: &Node, query: &Query) -> Result<Route, QueryError> {
    let not_created = Ok(Route::Later(Delay::Creation));
    let query = match query {
        Query::Usage(name) => return route_usage(catalog, node, volume(catalog, name)?),
        Query::Volume(name) => {
            let volume = volume(catalog, name)?;
            let Some(id) = external_id(volume.external_id(), name, &volume.lifecycle)? else { return not_created };
            let query = ControllerQuery::new(
                &volume.spec.plugin,
                Feature::GetVolume,
                Purpose::GetVolume,
                Call::GetVolume { id },
            );
            ControllerQuery { subject: Some((volume.id, &volume.lifecycle)), ..query }
        }
        Query::Snapshot(name) => {
            let snapshot =
                catalog.snapshot_named(name.as_str()).ok_or_else(|| QueryError::NoSuchSnapshot(name.clone()))?;
            let Some(id) = external_id(snapshot.external_id(), name, &snapshot.lifecycle)? else { return not_created };
            let (feature, call) = match snapshot.is_group {
                true => (Feature::GroupSnapshot, Call::GetGroupSnapshot { id, members: snapshot.member_ids() }),
                false => (Feature::GetSnapshot, Call::GetSnapshot { id }),
            };
            let query = ControllerQuery::new(&snapshot.plugin, feature, Purpose::GetSnapshot, call);
            ControllerQuery {
                subject: Some((snapshot.id, &snapshot.lifecycle)),
                secrets: snapshot.secrets.clone(),
                ..query
            }
        }
        Query::Volumes { plugin, page } => {
            let call = Call::ListVolumes { page: page.clone() };
            ControllerQuery::new(plugin, Feature::ListVolumes, Purpose::ListVolumes, call)
        }
        Query::Snapshots { plugin, page, volume: name, secrets } => {
            let mut source = None;
            if let Some(name) = name {
                let Volume { spec, lifecycle, provision, .. } = volume(catalog, name)?;
                if spec.plugin != *plugin {
                    return Err(QueryError::OnOtherPlugin {
                        volume: name.clone(),
                        plugin: spec.plugin.clone(),
                        asked: plugin.clone(),
                    });
                }
                source = external_id(provision.as_ref().map(|it| &it.external_id), name, lifecycle)?;
                if source.is_none() {
                    return not_created;
                }
            }
            let call = Call::ListSnapshots { page: page.clone(), source };
            let query = ControllerQuery::new(plugin, Feature::ListSnapshots, Purpose::ListSnapshots, call);
            ControllerQuery { secrets: secrets.clone(), ..query }
        }
        Query::Capacity { plugin, params, topology } => {
            let call = Call::GetCapacity { params: params.clone(), topology: topology.clone() };
            ControllerQuery::new(plugin, Feature::GetCapacity, Purpose::Capacity, call)
        }
    };
    query.route(catalog, &node.machine().name)
}

fn route_usage(catalog: &Catalog, node: &Node, volume: &Volume) -> Result<Route, QueryError> {
    let (here, plugin) = (&node.machine().name, &volume.spec.plugin);
    let profile = capabilities::profile_for(catalog, plugin, &volume.lifecycle);
    let lacks_the_call = || Err(Refusal::PluginLacks(plugin.clone(), Feature::Stats, Purpose::Usage).into());
    if profile.is_some_and(|profile| profile.node.is_some() && !profile.node_has(Feature::Stats)) {
        return lacks_the_call();
    }
    let claims = || volume.claims.iter().filter(|claim| claim.intent != Intent::Release);
    let up =
        || claims().filter(|it| status::claim_state(catalog, volume, it) != ClaimState::Pending).map(|it| &it.node);
    let later = || {
        let waiting = status::unavailable(catalog, plugin, &volume.lifecycle, claims().map(|claim| &claim.node));
        Ok(Route::Later(waiting.map_or_else(|| Delay::Mount(volume.name.clone()), Delay::Work)))
    };
    let info = node.plugins().find(|(config, _)| config.name == *plugin).and_then(|(_, it)| it.plugin_info.as_ref());
    let has_stats = info.and_then(|info| info.node.as_ref()).is_some_and(|it| it.features.has(Feature::Stats));
    match (up().find(|on| *on == here).or_else(|| up().next()), node.stats_call(volume.id)) {
        (Some(on), _) if on != here => Ok(Route::Peer(on.clone())),
        // A plugin that is away may come back without the call.
        (Some(_), _) if info.is_none() || capabilities::plugin_info(catalog, here, plugin).is_none() => later(),
        // There is no profile while no node has the plugin's controller.
        (Some(_), _) if !has_stats => lacks_the_call(),
        (Some(_), Some(call)) => Ok(Route::Here(Some(volume.id), Box::new(call))),
        (Some(_), None) => Err(QueryError::NoWorkingMount(volume.name.clone())),
        (None, _) if claims().next().is_some() => later(),
        (None, _) => Err(QueryError::NotMounted(volume.name.clone())),
    }
}

impl<'a> ControllerQuery<'a> {
    fn new(plugin: &'a PluginName, feature: Feature, purpose: Purpose, call: Call) -> Self {
        Self { plugin, subject: None, feature, purpose, call, secrets: SecretRefs::new() }
    }

    fn route(self, catalog: &Catalog, here: &NodeName) -> Result<Route, QueryError> {
        let plugin = self.plugin;
        let lifecycle = match self.subject {
            Some((_, lifecycle)) => lifecycle,
            None => &Lifecycle::new(String::new(), capabilities::home_for(catalog, plugin, here)?),
        };
        if let Some(profile) = capabilities::profile_for(catalog, plugin, lifecycle) {
            profile.require(plugin, self.feature, self.purpose)?;
        }
        Ok(match capabilities::controller(catalog, plugin, lifecycle.home.as_ref(), Some(self.feature), here) {
            Some(node) if node == *here => {
                let (plugin, mount) = (plugin.clone(), MountOptions::default());
                let call = PluginCall { plugin, call: self.call, secrets: self.secrets, mount, send_by: None };
                Route::Here(self.subject.map(|(id, _)| id), Box::new(call))
            }
            Some(node) => Route::Peer(node),
            None => {
                Route::Later(status::unavailable(catalog, plugin, lifecycle, []).map_or(Delay::Plugin, Delay::Work))
            }
        })
    }
}

fn volume<'a>(catalog: &'a Catalog, name: &VolumeName) -> Result<&'a Volume, Refusal> {
    catalog.volume_named(name).map(|volume| &**volume).ok_or_else(|| Refusal::NoSuchVolume(name.clone()))
}

/// `None` while it is still being created.
fn external_id(
    id: Option<&ExternalId>,
    name: &impl Display,
    lifecycle: &Lifecycle,
) -> Result<Option<ExternalId>, QueryError> {
    match (id, &lifecycle.failure) {
        (None, Some(retry_status)) => Err(QueryError::NeverCreated(name.to_string(), retry_status.failure.clone())),
        (id, _) => Ok(id.cloned()),
    }
}
