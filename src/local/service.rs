//! Routes each RPC to its function, on a thread that lives as long as the call.
//!
//! gRPC sees only bytes here. The generated service traits would compile its whole dispatch once for each RPC.

use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use futures_util::FutureExt;
use grpcio::{GrpcSlice, Marshaller, MessageReader, Method, MethodType, RpcContext, RpcStatus, RpcStatusCode};
use grpcio::{Service, ServiceBuilder, UnarySink};
use protobuf::Message;

use super::fault::{PluginError, Result, fault};
use super::plugin::Plugin;
use super::{about, growth, health, listing, publish, snapshots, stage, teardown, volumes};
use crate::limits::{LOCAL_CALLS, MESSAGE_BYTES, WORKER_STACK_BYTES};
use crate::model::clip;

type Handler = fn(&Plugin, &[u8]) -> Result<Vec<u8>>;

macro_rules! routes {
    ($($name:literal => $function:path,)+) => {
        &[$((concat!("/csi.v1.", $name), |plugin, request| call(plugin, request, $function))),+]
    };
}

/// Answered even while the data disk is away.
const ABOUT: &[(&str, Handler)] = routes![
    "Identity/GetPluginInfo" => about::info,
    "Identity/GetPluginCapabilities" => about::plugin_capabilities,
    "Identity/Probe" => about::probe,
    "Controller/ControllerGetCapabilities" => about::controller_capabilities,
    "GroupController/GroupControllerGetCapabilities" => about::group_capabilities,
    "Node/NodeGetCapabilities" => about::node_capabilities,
    "Node/NodeGetInfo" => about::node_info,
];

const ON_DATA: &[(&str, Handler)] = routes![
    "Controller/CreateVolume" => volumes::create,
    "Controller/DeleteVolume" => volumes::delete,
    "Controller/ValidateVolumeCapabilities" => volumes::validate,
    "Controller/ControllerExpandVolume" => volumes::expand,
    "Controller/GetCapacity" => volumes::capacity,
    "Controller/ListVolumes" => listing::volumes,
    "Controller/ControllerGetVolume" => listing::volume,
    "Controller/ListSnapshots" => listing::snapshots,
    "Controller/CreateSnapshot" => snapshots::create,
    "Controller/GetSnapshot" => snapshots::get,
    "Controller/DeleteSnapshot" => snapshots::delete,
    "GroupController/CreateVolumeGroupSnapshot" => snapshots::create_group,
    "GroupController/GetVolumeGroupSnapshot" => snapshots::get_group,
    "GroupController/DeleteVolumeGroupSnapshot" => snapshots::delete_group,
    "Node/NodeStageVolume" => stage::stage,
    "Node/NodeUnstageVolume" => teardown::unstage,
    "Node/NodeExpandVolume" => growth::expand,
    "Node/NodePublishVolume" => publish::publish,
    "Node/NodeUnpublishVolume" => teardown::unpublish,
    "Node/NodeGetVolumeStats" => health::stats,
];

/// gRPC itself answers UNIMPLEMENTED to the RPCs that are not routed.
pub fn build(plugin: &Arc<Plugin>) -> Service {
    let mut service = ServiceBuilder::new();
    for (table, on_data) in [(ABOUT, false), (ON_DATA, true)] {
        for &(name, handler) in table {
            let route = Route { plugin: Arc::clone(plugin), handler, on_data };
            let bytes = || Marshaller { ser: write, de: read };
            let method = Method { ty: MethodType::Unary, name, req_mar: bytes(), resp_mar: bytes() };
            service =
                service.add_unary_handler(&method, move |context, request, sink| route.start(&context, request, sink));
        }
    }
    service.build()
}

#[derive(Clone)]
struct Route {
    plugin: Arc<Plugin>,
    handler: Handler,
    on_data: bool,
}

impl Route {
    /// Runs on the completion-queue thread, which every other call of the process needs too.
    fn start(&self, context: &RpcContext, request: Vec<u8>, sink: UnarySink<Vec<u8>>) {
        let Some(slot) = Slot::take() else {
            let busy = format!("{LOCAL_CALLS} calls are in flight; try again later");
            return context.spawn(sink.fail(RpcStatus::with_message(RpcStatusCode::UNAVAILABLE, busy)).map(drop));
        };
        let route = self.clone();
        let started = thread::Builder::new().name("local".into()).stack_size(WORKER_STACK_BYTES).spawn(move || {
            let sent = match route.answer(&request) {
                Ok(response) => sink.success(response),
                // A message may quote a huge request, and gRPC drops a status that is too long, code and all.
                Err(fault) => sink.fail(RpcStatus::with_message(fault.code, clip(&fault.message, MESSAGE_BYTES))),
            };
            // A caller that has given up repeats the call.
            let _ = futures_executor::block_on(sent);
            drop(slot);
        });
        if let Err(error) = started {
            log::warn!("local: cannot start a thread, so a call is cancelled: {error}");
        }
    }

    fn answer(&self, request: &[u8]) -> Result<Vec<u8>> {
        if !self.on_data {
            return (self.handler)(&self.plugin, request);
        }
        let marker = self.plugin.enter()?;
        let answer = (self.handler)(&self.plugin, request);
        self.plugin.require_same_disk(&marker).and(answer)
    }
}

/// One of the `LOCAL_CALLS` places for a call in flight.
struct Slot;

static SLOTS_TAKEN: AtomicUsize = AtomicUsize::new(0);

impl Slot {
    fn take() -> Option<Slot> {
        let (slot, taken) = (Slot, SLOTS_TAKEN.fetch_add(1, Ordering::Relaxed));
        (taken < LOCAL_CALLS).then_some(slot)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        SLOTS_TAKEN.fetch_sub(1, Ordering::Relaxed);
    }
}

fn call<Q: Message, R: Message>(
    plugin: &Plugin,
    request: &[u8],
    function: fn(&Plugin, Q) -> Result<R>,
) -> Result<Vec<u8>> {
    let request = Q::parse_from_bytes(request).map_err(|error| unreadable(&error))?;
    function(plugin, request)?.write_to_bytes().map_err(|error| unreadable(&error))
}

fn unreadable(error: &protobuf::Error) -> PluginError {
    fault!(INVALID_ARGUMENT, "malformed message: {error}")
}

fn read(mut reader: MessageReader) -> grpcio::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(reader.len());
    reader.read_to_end(&mut bytes).map_err(|error| grpcio::Error::Codec(error.into()))?;
    Ok(bytes)
}

fn write(bytes: &Vec<u8>, slice: &mut GrpcSlice) -> grpcio::Result<()> {
    *slice = bytes.as_slice().into();
    Ok(())
}
