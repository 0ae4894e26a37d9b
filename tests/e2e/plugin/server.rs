//! The socket, the way of each call through faults and checks, and the Identity service.

use std::io::Read;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::thread;

use futures_util::SinkExt;
use grpcio::{
    Environment, Marshaller, Method, MethodType, RpcStatus, Server, ServerBuilder, ServerCredentials,
    ServerStreamingSink, ServiceBuilder, WriteFlags,
};
use protobuf::well_known_types::wrappers::BoolValue;

use super::array::{Call, State};
use super::rpc::{ROUTES, Route};
use super::{Answer, Code, Offer, Refusal, Shared, Wire};
use crate::proto::csi as pb;
use crate::proto::csi::plugin_capability::service::Type as Service;

static ENVIRONMENT: LazyLock<Arc<Environment>> = LazyLock::new(|| Arc::new(Environment::new(1)));

pub fn start(shared: &Arc<Shared>, socket: &Path) -> Server {
    let offer = shared.offer.lock().clone();
    let is_served = |route: &&Route| match route.service {
        "Identity" => true,
        "Node" => offer.node.is_some(),
        _ => offer.controller.is_some(),
    };
    let mut service = ServiceBuilder::new();
    for route in ROUTES.iter().filter(is_served) {
        // As a stream, a reply can have no message or several.
        let method = Method { ty: MethodType::ServerStreaming, name: route.path, req_mar: as_is(), resp_mar: as_is() };
        let shared = shared.clone();
        service = service.add_server_streaming_handler(&method, move |context, request: Vec<u8>, sink| {
            let _ = shared.array.lock().demand(context.host() == b"localhost", "the authority is localhost");
            let shared = shared.clone();
            thread::spawn(move || futures_executor::block_on(reply(sink, handle(&shared, route, &request))));
        });
    }
    let mut server = ServerBuilder::new(ENVIRONMENT.clone()).register_service(service.build()).build().unwrap();
    server.add_listening_port(format!("unix:{}", socket.display()), ServerCredentials::insecure()).unwrap();
    server.start();
    server
}

fn as_is() -> Marshaller<Vec<u8>> {
    Marshaller {
        ser: |bytes, slice| {
            *slice = bytes.as_slice().into();
            Ok(())
        },
        de: |mut reader| {
            let mut bytes = Vec::new();
            reader.read_to_end(&mut bytes).unwrap();
            Ok(bytes)
        },
    }
}

async fn reply(mut sink: ServerStreamingSink<Vec<u8>>, answer: Wire) -> grpcio::Result<()> {
    match answer {
        Ok(messages) => {
            for message in messages {
                sink.send((message, WriteFlags::default())).await?;
            }
            sink.close().await
        }
        Err(Refusal(code, message)) => sink.fail(RpcStatus::with_message(code, message)).await,
    }
}

fn handle(shared: &Shared, route: &Route, request: &[u8]) -> Wire {
    let offer = shared.offer.lock().clone();
    // Two nodes cannot know of each other's calls.
    let subject = (route.subject)(request).map(|volume| format!("{volume} from {}", offer.node_id));
    {
        let mut state = shared.array.lock();
        state.calls.push(Call { name: route.name, node: offer.node_id.clone(), request: request.into() });
        state.demand((route.is_advertised)(&offer), "only what is advertised is called")?;
        if subject.clone().is_some_and(|subject| !state.busy.insert(subject)) {
            let excused = state.overlaps_excused;
            let _ = state.demand(excused, "a volume has one call at a time");
            return Err(Refusal(Code::ABORTED, "another call is at work on this volume".into()));
        }
    }
    let fault = shared.faults.lock().iter_mut().find(|(name, times, _)| *name == route.name && *times > 0).map(
        |(_, times, fault)| {
            *times -= 1;
            fault.clone()
        },
    );
    let proceed = || (route.serve)(&mut shared.array.lock(), &offer, request);
    let answer = catch_unwind(AssertUnwindSafe(|| fault.map_or_else(proceed, |fault| fault(request, &proceed))));
    let mut state = shared.array.lock();
    subject.map(|subject| state.busy.remove(&subject));
    // The agent would retry past a bug of the test's own.
    state.demand(answer.is_ok(), "the test plugin does not panic")?;
    answer.unwrap()
}

pub fn info(_: &mut State, _: &Offer, _: pb::GetPluginInfoRequest) -> Answer<pb::GetPluginInfoResponse> {
    Ok(pb::GetPluginInfoResponse {
        name: "strict.berth.test".into(),
        vendor_version: "1.0".into(),
        ..Default::default()
    })
}

pub fn capabilities(
    _: &mut State,
    offer: &Offer,
    _: pb::GetPluginCapabilitiesRequest,
) -> Answer<pb::GetPluginCapabilitiesResponse> {
    let mut reply = pb::GetPluginCapabilitiesResponse::new();
    for (service, offered) in [
        (Service::CONTROLLER_SERVICE, offer.controller.is_some()),
        (Service::GROUP_CONTROLLER_SERVICE, offer.controller.is_some()),
        (Service::VOLUME_ACCESSIBILITY_CONSTRAINTS, !offer.topology.is_empty()),
    ] {
        let mut capability = pb::PluginCapability::new();
        capability.mut_service().type_ = service.into();
        reply.capabilities.extend(offered.then_some(capability));
    }
    let mut capability = pb::PluginCapability::new();
    capability.mut_volume_expansion().type_ = offer.expansion.into();
    reply.capabilities.push(capability);
    Ok(reply)
}

pub fn probe(_: &mut State, offer: &Offer, _: pb::ProbeRequest) -> Answer<pb::ProbeResponse> {
    let ready = offer.ready.map(|value| BoolValue { value, ..Default::default() });
    Ok(pb::ProbeResponse { ready: ready.into(), ..Default::default() })
}
