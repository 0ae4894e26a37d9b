//! The calls by which the plugin says who it is and what it can do.

use super::access::Rights;
use super::fault::{Result, fault};
use super::image;
use super::plugin::Plugin;
use crate::model::BUILT_IN_DRIVER;
use crate::proto::csi::*;

pub fn info(plugin: &Plugin, _: GetPluginInfoRequest) -> Result<GetPluginInfoResponse> {
    let (name, vendor_version) = (BUILT_IN_DRIVER.into(), env!("CARGO_PKG_VERSION").into());
    let mut response = GetPluginInfoResponse { name, vendor_version, ..Default::default() };
    let volumes = if plugin.rights() == Rights::Images { "images" } else { "directories" };
    response.manifest.insert("volumes".into(), volumes.into());
    let snapshots = if image::has_reflinks(&plugin.shelf.root) { "reflinks" } else { "copies" };
    response.manifest.insert("snapshots".into(), snapshots.into());
    Ok(response)
}

pub fn probe(plugin: &Plugin, _: ProbeRequest) -> Result<ProbeResponse> {
    plugin.verify().map_err(|why| fault!(FAILED_PRECONDITION, "{}", why.message))?;
    let mut response = ProbeResponse::new();
    response.ready.mut_or_insert_default().value = true;
    Ok(response)
}

pub fn node_info(plugin: &Plugin, _: NodeGetInfoRequest) -> Result<NodeGetInfoResponse> {
    Ok(NodeGetInfoResponse { node_id: plugin.node_id.clone(), ..Default::default() })
}

pub fn plugin_capabilities(_: &Plugin, _: GetPluginCapabilitiesRequest) -> Result<GetPluginCapabilitiesResponse> {
    use plugin_capability::{service, volume_expansion};
    let [mut controller, mut groups, mut expansion] = std::array::from_fn(|_| PluginCapability::new());
    controller.mut_service().type_ = service::Type::CONTROLLER_SERVICE.into();
    groups.mut_service().type_ = service::Type::GROUP_CONTROLLER_SERVICE.into();
    expansion.mut_volume_expansion().type_ = volume_expansion::Type::ONLINE.into();
    Ok(GetPluginCapabilitiesResponse { capabilities: vec![controller, groups, expansion], ..Default::default() })
}

/// The three services have alike but unrelated types for their capabilities.
macro_rules! capabilities {
    ($response:ident, $capability:ident, $module:ident: $($name:ident),+) => {{
        let capabilities = [$($module::rpc::Type::$name),+].iter().map(|&rpc| {
            let mut capability = $capability::new();
            capability.mut_rpc().type_ = rpc.into();
            capability
        });
        Ok($response { capabilities: capabilities.collect(), ..Default::default() })
    }};
}

pub fn controller_capabilities(
    _: &Plugin,
    _: ControllerGetCapabilitiesRequest,
) -> Result<ControllerGetCapabilitiesResponse> {
    capabilities!(ControllerGetCapabilitiesResponse, ControllerServiceCapability, controller_service_capability:
        CREATE_DELETE_VOLUME, LIST_VOLUMES, GET_CAPACITY, CREATE_DELETE_SNAPSHOT, LIST_SNAPSHOTS, CLONE_VOLUME,
        EXPAND_VOLUME, VOLUME_CONDITION, GET_VOLUME, SINGLE_NODE_MULTI_WRITER, GET_SNAPSHOT)
}

pub fn group_capabilities(
    _: &Plugin,
    _: GroupControllerGetCapabilitiesRequest,
) -> Result<GroupControllerGetCapabilitiesResponse> {
    capabilities!(GroupControllerGetCapabilitiesResponse, GroupControllerServiceCapability,
        group_controller_service_capability: CREATE_DELETE_GET_VOLUME_GROUP_SNAPSHOT)
}

pub fn node_capabilities(_: &Plugin, _: NodeGetCapabilitiesRequest) -> Result<NodeGetCapabilitiesResponse> {
    capabilities!(NodeGetCapabilitiesResponse, NodeServiceCapability, node_service_capability:
        STAGE_UNSTAGE_VOLUME, GET_VOLUME_STATS, EXPAND_VOLUME, VOLUME_CONDITION, SINGLE_NODE_MULTI_WRITER,
        VOLUME_MOUNT_GROUP)
}
