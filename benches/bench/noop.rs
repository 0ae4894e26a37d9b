//! A plugin in this process that stores nothing, so that what is left to measure is the caller.
//!
//! It does make a bind mount for each target, since the size of the mount table is part of a caller's cost.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use grpcio::{
    Environment, RpcContext, RpcStatus, RpcStatusCode, Server, ServerBuilder, ServerCredentials, UnarySink,
    UnarySinkResult,
};
use parking_lot::Mutex;
use rustix::mount::{UnmountFlags, mount_bind, unmount};

use crate::Result;
use crate::proto::csi::controller_service_capability::{self, rpc::Type as ControllerRpc};
use crate::proto::csi::*;
use crate::proto::csi_grpc::{Controller, Identity, Node, create_controller, create_identity, create_node};

/// `CreateVolume` never answers a request with this parameter.
pub const HANG: &str = "hang";

#[derive(Clone, Default)]
struct Noop {
    hung: Arc<Mutex<Vec<UnarySink<CreateVolumeResponse>>>>,
}

pub fn serve(socket: &Path) -> Result<Server> {
    let noop = Noop::default();
    let services = [create_identity(noop.clone()), create_controller(noop.clone()), create_node(noop)];
    let builder = ServerBuilder::new(Arc::new(Environment::new(1)));
    let mut server = services.into_iter().fold(builder, ServerBuilder::register_service).build()?;
    server.add_listening_port(format!("unix:{}", socket.display()), ServerCredentials::insecure())?;
    server.start();
    Ok(server)
}

/// An answer that is dropped before it has left cancels its call.
fn see_off(context: &RpcContext, answer: UnarySinkResult) {
    context.spawn(async move { drop(answer.await) });
}

/// Methods that answer with what their block makes of the request and an empty response.
macro_rules! answer {
    ($($method:ident($request:tt: $Request:ty, $response:tt: $Response:ty) $fill:block)*) => {$(
        fn $method(&mut self, context: RpcContext, $request: $Request, sink: UnarySink<$Response>) {
            let mut response = <$Response>::default();
            let fill = |$response: &mut $Response| -> Result<()> { $fill; Ok(()) };
            see_off(&context, match fill(&mut response) {
                Ok(()) => sink.success(response),
                Err(error) => sink.fail(RpcStatus::with_message(RpcStatusCode::INTERNAL, error.to_string())),
            });
        }
    )*};
}

impl Identity for Noop {
    answer! {
        probe(_: ProbeRequest, _: ProbeResponse) {}
        get_plugin_info(_: GetPluginInfoRequest, info: GetPluginInfoResponse) {
            (info.name, info.vendor_version) = ("noop.berth".into(), "1".into());
        }
        get_plugin_capabilities(_: GetPluginCapabilitiesRequest, response: GetPluginCapabilitiesResponse) {
            let mut capability = PluginCapability::new();
            capability.mut_service().type_ = plugin_capability::service::Type::CONTROLLER_SERVICE.into();
            response.capabilities.push(capability);
        }
    }
}

impl Controller for Noop {
    fn create_volume(
        &mut self,
        context: RpcContext,
        request: CreateVolumeRequest,
        sink: UnarySink<CreateVolumeResponse>,
    ) {
        if request.parameters.contains_key(HANG) {
            return self.hung.lock().push(sink);
        }
        let capacity_bytes = request.capacity_range.required_bytes;
        let volume = Volume { volume_id: request.name, capacity_bytes, ..Default::default() };
        see_off(&context, sink.success(CreateVolumeResponse { volume: Some(volume).into(), ..Default::default() }));
    }

    answer! {
        delete_volume(_: DeleteVolumeRequest, _: DeleteVolumeResponse) {}
        create_snapshot(request: CreateSnapshotRequest, response: CreateSnapshotResponse) {
            let snapshot = response.snapshot.mut_or_insert_default();
            (snapshot.snapshot_id, snapshot.source_volume_id) = (request.name, request.source_volume_id);
            snapshot.ready_to_use = true;
        }
        controller_publish_volume(_: ControllerPublishVolumeRequest, _: ControllerPublishVolumeResponse) {}
        controller_unpublish_volume(_: ControllerUnpublishVolumeRequest, _: ControllerUnpublishVolumeResponse) {}
        controller_get_capabilities(_: ControllerGetCapabilitiesRequest, response: ControllerGetCapabilitiesResponse) {
            use ControllerRpc::{CREATE_DELETE_SNAPSHOT, CREATE_DELETE_VOLUME, PUBLISH_UNPUBLISH_VOLUME};
            for rpc in [CREATE_DELETE_VOLUME, PUBLISH_UNPUBLISH_VOLUME, CREATE_DELETE_SNAPSHOT] {
                let mut capability = ControllerServiceCapability::new();
                capability.set_rpc(controller_service_capability::RPC { type_: rpc.into(), ..Default::default() });
                response.capabilities.push(capability);
            }
        }
    }
}

impl Node for Noop {
    answer! {
        node_stage_volume(_: NodeStageVolumeRequest, _: NodeStageVolumeResponse) {}
        node_unstage_volume(_: NodeUnstageVolumeRequest, _: NodeUnstageVolumeResponse) {}
        node_publish_volume(request: NodePublishVolumeRequest, _: NodePublishVolumeResponse) {
            if fs::create_dir(&request.target_path).is_ok() {
                mount_bind(&request.staging_target_path, &request.target_path)?;
            }
        }
        node_unpublish_volume(request: NodeUnpublishVolumeRequest, _: NodeUnpublishVolumeResponse) {
            if unmount(&request.target_path, UnmountFlags::empty()).is_ok() {
                fs::remove_dir(&request.target_path)?;
            }
        }
        node_get_info(_: NodeGetInfoRequest, info: NodeGetInfoResponse) {
            info.node_id = "bench".into();
        }
        node_get_capabilities(_: NodeGetCapabilitiesRequest, response: NodeGetCapabilitiesResponse) {
            use node_service_capability::rpc::Type::{GET_VOLUME_STATS, STAGE_UNSTAGE_VOLUME};
            for rpc in [STAGE_UNSTAGE_VOLUME, GET_VOLUME_STATS] {
                let mut capability = NodeServiceCapability::new();
                capability.mut_rpc().type_ = rpc.into();
                response.capabilities.push(capability);
            }
        }
        node_get_volume_stats(_: NodeGetVolumeStatsRequest, response: NodeGetVolumeStatsResponse) {
            let unit = volume_usage::Unit::BYTES.into();
            response.usage.push(VolumeUsage { unit, total: 100, used: 1, available: 99, ..Default::default() });
        }
    }
}
