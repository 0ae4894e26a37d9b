//! Each CSI call: its name, its types, the capability that unlocks it, and the function that serves it.

use std::marker::PhantomData;

use protobuf::Message;

use super::array::State;
use super::{Answer, ControllerCan as C, NodeCan as N, Offer, Wire, controller, node, snapshots};
use crate::proto::csi::*;

pub const UP: [&str; 4] = [CREATE.name, ATTACH.name, STAGE.name, PUBLISH.name];
pub const DOWN: [&str; 4] = [UNPUBLISH.name, UNSTAGE.name, DETACH.name, DELETE.name];

pub struct Rpc<Q, R> {
    pub name: &'static str,
    types: PhantomData<fn(Q) -> R>,
}

impl<Q, R> Clone for Rpc<Q, R> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<Q, R> Copy for Rpc<Q, R> {}

pub(super) struct Route {
    pub service: &'static str,
    pub name: &'static str,
    pub path: &'static str,
    pub is_advertised: fn(&Offer) -> bool,
    /// The volume that no other call may work on meanwhile.
    pub subject: fn(&[u8]) -> Option<String>,
    pub serve: fn(&mut State, &Offer, &[u8]) -> Wire,
}

fn decode<Q: Message>(request: &[u8]) -> Q {
    Q::parse_from_bytes(request).unwrap()
}

fn encode<R: Message>(reply: Answer<R>) -> Wire {
    Ok(vec![reply?.write_to_bytes().unwrap()])
}

macro_rules! calls {
    ($($constant:ident = $service:ident.$name:ident($request:ty) -> $reply:ty
        { $serve:path $(, if $can:ident($what:expr))? $(, on $subject:ident)? $(, with $secrets:ident)? })+) => {
        $(pub const $constant: Rpc<$request, $reply> = Rpc { name: stringify!($name), types: PhantomData };)+

        pub(super) const ROUTES: &[Route] = &[$(Route {
            service: stringify!($service),
            name: $constant.name,
            path: concat!("/csi.v1.", stringify!($service), "/", stringify!($name)),
            is_advertised: |_offer| true $(&& _offer.$can($what))?,
            subject: |_request| None $(.or(Some(decode::<$request>(_request).$subject)))?,
            serve: |state, offer, request| {
                let request: $request = decode(request);
                $(state.demand(state.secrets.is_empty() || state.secrets == request.$secrets, "it has the secrets")?;)?
                encode::<$reply>($serve(state, offer, request))
            },
        }),+];
    };
}

calls! {
    PLUGIN_INFO = Identity.GetPluginInfo(GetPluginInfoRequest) -> GetPluginInfoResponse
        { super::server::info }
    PLUGIN_CAPABILITIES = Identity.GetPluginCapabilities(GetPluginCapabilitiesRequest) -> GetPluginCapabilitiesResponse
        { super::server::capabilities }
    PROBE = Identity.Probe(ProbeRequest) -> ProbeResponse
        { super::server::probe }

    CONTROLLER_CAPABILITIES = Controller.ControllerGetCapabilities(ControllerGetCapabilitiesRequest)
        -> ControllerGetCapabilitiesResponse { controller::capabilities }
    CREATE = Controller.CreateVolume(CreateVolumeRequest) -> CreateVolumeResponse
        { controller::create, if controller_can(C::CREATE_DELETE_VOLUME), on name, with secrets }
    DELETE = Controller.DeleteVolume(DeleteVolumeRequest) -> DeleteVolumeResponse
        { controller::delete, if controller_can(C::CREATE_DELETE_VOLUME), on volume_id, with secrets }
    ATTACH = Controller.ControllerPublishVolume(ControllerPublishVolumeRequest) -> ControllerPublishVolumeResponse
        { controller::attach, if controller_can(C::PUBLISH_UNPUBLISH_VOLUME), on volume_id, with secrets }
    DETACH = Controller.ControllerUnpublishVolume(ControllerUnpublishVolumeRequest) -> ControllerUnpublishVolumeResponse
        { controller::detach, if controller_can(C::PUBLISH_UNPUBLISH_VOLUME), on volume_id, with secrets }
    VALIDATE = Controller.ValidateVolumeCapabilities(ValidateVolumeCapabilitiesRequest)
        -> ValidateVolumeCapabilitiesResponse { controller::validate, with secrets }
    EXPAND = Controller.ControllerExpandVolume(ControllerExpandVolumeRequest) -> ControllerExpandVolumeResponse
        { controller::expand, if controller_can(C::EXPAND_VOLUME), on volume_id, with secrets }
    MODIFY = Controller.ControllerModifyVolume(ControllerModifyVolumeRequest) -> ControllerModifyVolumeResponse
        { controller::modify, if controller_can(C::MODIFY_VOLUME), on volume_id, with secrets }
    GET_VOLUME = Controller.ControllerGetVolume(ControllerGetVolumeRequest) -> ControllerGetVolumeResponse
        { controller::get, if controller_can(C::GET_VOLUME) }
    LIST_VOLUMES = Controller.ListVolumes(ListVolumesRequest) -> ListVolumesResponse
        { controller::list, if controller_can(C::LIST_VOLUMES) }
    CAPACITY = Controller.GetCapacity(GetCapacityRequest) -> GetCapacityResponse
        { controller::capacity, if controller_can(C::GET_CAPACITY) }

    CREATE_SNAPSHOT = Controller.CreateSnapshot(CreateSnapshotRequest) -> CreateSnapshotResponse
        { snapshots::create, if controller_can(C::CREATE_DELETE_SNAPSHOT), on source_volume_id, with secrets }
    DELETE_SNAPSHOT = Controller.DeleteSnapshot(DeleteSnapshotRequest) -> DeleteSnapshotResponse
        { snapshots::delete, if controller_can(C::CREATE_DELETE_SNAPSHOT), on snapshot_id, with secrets }
    GET_SNAPSHOT = Controller.GetSnapshot(GetSnapshotRequest) -> GetSnapshotResponse
        { snapshots::get, if controller_can(C::GET_SNAPSHOT), with secrets }
    LIST_SNAPSHOTS = Controller.ListSnapshots(ListSnapshotsRequest) -> ListSnapshotsResponse
        { snapshots::list, if controller_can(C::LIST_SNAPSHOTS), with secrets }
    GROUP_CAPABILITIES = GroupController.GroupControllerGetCapabilities(GroupControllerGetCapabilitiesRequest)
        -> GroupControllerGetCapabilitiesResponse { snapshots::group_capabilities }
    CREATE_GROUP = GroupController.CreateVolumeGroupSnapshot(CreateVolumeGroupSnapshotRequest)
        -> CreateVolumeGroupSnapshotResponse { snapshots::create_group, on name, with secrets }
    DELETE_GROUP = GroupController.DeleteVolumeGroupSnapshot(DeleteVolumeGroupSnapshotRequest)
        -> DeleteVolumeGroupSnapshotResponse { snapshots::delete_group, on group_snapshot_id, with secrets }
    GET_GROUP = GroupController.GetVolumeGroupSnapshot(GetVolumeGroupSnapshotRequest)
        -> GetVolumeGroupSnapshotResponse { snapshots::get_group, with secrets }

    NODE_CAPABILITIES = Node.NodeGetCapabilities(NodeGetCapabilitiesRequest) -> NodeGetCapabilitiesResponse
        { node::capabilities }
    NODE_INFO = Node.NodeGetInfo(NodeGetInfoRequest) -> NodeGetInfoResponse
        { node::info }
    STAGE = Node.NodeStageVolume(NodeStageVolumeRequest) -> NodeStageVolumeResponse
        { node::stage, if node_can(N::STAGE_UNSTAGE_VOLUME), on volume_id, with secrets }
    UNSTAGE = Node.NodeUnstageVolume(NodeUnstageVolumeRequest) -> NodeUnstageVolumeResponse
        { node::unstage, if node_can(N::STAGE_UNSTAGE_VOLUME), on volume_id }
    PUBLISH = Node.NodePublishVolume(NodePublishVolumeRequest) -> NodePublishVolumeResponse
        { node::publish, on volume_id, with secrets }
    UNPUBLISH = Node.NodeUnpublishVolume(NodeUnpublishVolumeRequest) -> NodeUnpublishVolumeResponse
        { node::unpublish, on volume_id }
    NODE_EXPAND = Node.NodeExpandVolume(NodeExpandVolumeRequest) -> NodeExpandVolumeResponse
        { node::expand, if node_can(N::EXPAND_VOLUME), on volume_id, with secrets }
    STATS = Node.NodeGetVolumeStats(NodeGetVolumeStatsRequest) -> NodeGetVolumeStatsResponse
        { node::stats, if node_can(N::GET_VOLUME_STATS) }
}
