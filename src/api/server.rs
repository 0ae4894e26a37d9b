//! Binds each call to its handler, and serves them.

use std::path::Path;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::SinkExt;
use grpcio::{ChannelBuilder, Environment, MethodType, RpcContext, ServerBuilder, ServerStreamingSink, ServiceBuilder};
use protobuf::Message;

use super::backend::{Backend, Overloaded};
use super::call::{Call, Exchange, Outcome, RpcError, Service};
use super::events::{EventLog, Reader};
use super::read_only::{self, ReadOnlyGateway};
use super::rpc::{self, Bytes, Rpc};
use super::socket::{self, Access, SocketFile};
use super::{apply, changes, metrics, pool_space, queries, reads, reload, replies, requests, schedules, secrets};
use crate::config::ReadOnlySocket;
use crate::limits;
use crate::model::{Ask, Invalid, NodeVerb, Request};
use crate::proto::berth as pb;

/// Serves until it is dropped. Drop it before exiting: that sends the last answers and removes the socket.
pub struct Server {
    service: Arc<Service>,
    _socket: SocketFile,
    _grpc: grpcio::Server,
}

impl Drop for Server {
    fn drop(&mut self) {
        self.service.await_last_answers();
    }
}

pub fn serve(env: Arc<Environment>, socket: &Path, backend: Backend) -> Result<Server, String> {
    listen(env, socket, Access::Full, None, backend)
}

pub fn serve_read_only(env: Arc<Environment>, socket: &ReadOnlySocket, backend: Backend) -> Result<Server, String> {
    let gateway = Arc::new(ReadOnlyGateway::to(backend.gateway.clone()));
    listen(env, &socket.path, Access::ReadOnly, socket.group, Backend { gateway, ..backend })
}

fn listen(
    env: Arc<Environment>,
    socket: &Path,
    access: Access,
    group: Option<u32>,
    backend: Backend,
) -> Result<Server, String> {
    let events = backend.events.clone();
    let service = Arc::new(Service::new(backend));
    let watch = rpc::method(MethodType::ServerStreaming, rpc::WATCH_EVENTS.path);
    let routes = ServiceBuilder::new().add_server_streaming_handler(&watch, move |context, request, sink| {
        watch_events(&events, access, &context, &request, sink)
    });
    let routes = unary_routes(Routes(routes, service.clone(), access)).0.build();
    let request_bytes = if access == Access::Full { limits::REQUEST_BYTES } else { limits::READ_ONLY_REQUEST_BYTES };
    let request_bytes = i32::try_from(request_bytes).unwrap_or(i32::MAX);
    let settings = ChannelBuilder::new(env.clone()).max_receive_message_len(request_bytes).http2_bdp_probe(false);
    let builder = ServerBuilder::new(env).channel_args(settings.build_args()).requests_slot_per_cq(limits::API_SLOTS);
    let mut grpc = builder.register_service(routes).build().map_err(|error| format!("cannot start gRPC: {error}"))?;
    let socket = socket::listen(&mut grpc, socket, access, group)?;
    Ok(Server { service, _socket: socket, _grpc: grpc })
}

fn unary_routes(routes: Routes) -> Routes {
    use changes::{by_name, to_node};
    routes
        .add(rpc::GET_STATUS, reads::status)
        .add(rpc::GET_METRICS, metrics::metrics)
        .add(rpc::RELOAD, reload::reload)
        .add(rpc::SHUTDOWN, |call, wait| call.operate(Ask::Shutdown, &wait))
        .add(rpc::FORCE_SHUTDOWN, |call, wait| call.operate(Ask::ForceShutdown, &wait))
        .add(rpc::AWAIT_OPERATION, |call, q| call.operate(Ask::Await(requests::goals(&q.token)?), &q.wait))
        .add(rpc::APPLY, apply::apply)
        .add(rpc::CREATE_VOLUME, |call, q| changes::change(call, requests::create_volume(&q)?, &q.wait))
        .add(rpc::GET_VOLUME, reads::volume)
        .add(rpc::LIST_VOLUMES, reads::volumes)
        .add(rpc::LIST_EXTERNAL_VOLUMES, queries::external_volumes)
        .add(rpc::GET_VOLUME_STATS, queries::stats)
        .add(rpc::EXPAND_VOLUME, |call, q| changes::change(call, requests::expand(&q)?, &q.wait))
        .add(rpc::MODIFY_VOLUME, |call, q| changes::change(call, requests::modify(&q)?, &q.wait))
        .add(rpc::UPDATE_VOLUME, |call, q| changes::change(call, requests::update(&q)?, &q.wait))
        .add(rpc::RETRY_VOLUME, |call, q| by_name(call, &q, &|name| Request::Retry { name }))
        .add(rpc::REMOUNT_VOLUME, |call, q| by_name(call, &q, &|name| Request::Remount { name }))
        .add(rpc::RESTORE_VOLUME, |call, q| changes::change(call, requests::restore(&q)?, &q.wait))
        .add(rpc::RENAME_VOLUME, |call, q| changes::change(call, requests::rename(&q)?, &q.wait))
        .add(rpc::DELETE_VOLUME, |call, q| by_name(call, &q, &|name| Request::DeleteVolume { name }))
        .add(rpc::DEREGISTER_VOLUME, |call, q| by_name(call, &q, &|name| Request::Deregister { name, force: q.force }))
        .add(rpc::MOUNT, changes::mount)
        .add(rpc::UNMOUNT, changes::unmount)
        .add(rpc::AWAIT_CONSUMER, changes::await_consumer)
        .add(rpc::CREATE_SNAPSHOT, |call, q| changes::change(call, requests::create_snapshot(&q)?, &q.wait))
        .add(rpc::GET_SNAPSHOT, reads::snapshot)
        .add(rpc::GET_EXTERNAL_SNAPSHOT, queries::external_snapshot)
        .add(rpc::LIST_SNAPSHOTS, reads::snapshots)
        .add(rpc::LIST_EXTERNAL_SNAPSHOTS, queries::external_snapshots)
        .add(rpc::UPDATE_SNAPSHOT, |call, q| changes::change(call, requests::update_snapshot(&q)?, &q.wait))
        .add(rpc::DELETE_SNAPSHOT, |call, q| changes::change(call, requests::delete_snapshot(&q, false)?, &q.wait))
        .add(rpc::FORGET_SNAPSHOT, |call, q| changes::change(call, requests::delete_snapshot(&q, true)?, &q.wait))
        .add(rpc::SET_SCHEDULE, |call, q| changes::change(call, schedules::set_request(&q)?, &q.wait))
        .add(rpc::GET_SCHEDULE, reads::schedule)
        .add(rpc::LIST_SCHEDULES, reads::schedules)
        .add(rpc::RUN_SCHEDULE, |call, q| changes::change(call, Request::RunSchedule(q.name.parse()?), &q.wait))
        .add(rpc::DELETE_SCHEDULE, |call, q| {
            changes::change(call, Request::DeleteSchedule { name: q.name.parse()?, declarer: None }, &q.wait)
        })
        .add(rpc::LIST_PLUGINS, reads::plugins)
        .add(rpc::GET_POOL_SPACE, pool_space::pool_space)
        .add(rpc::GET_CAPACITY, queries::capacity)
        .add(rpc::SET_SECRET, secrets::set)
        .add(rpc::LIST_SECRETS, secrets::list)
        .add(rpc::DELETE_SECRET, secrets::delete)
        .add(rpc::LIST_NODES, reads::nodes)
        .add(rpc::DRAIN_NODE, |call, q| to_node(call, &q, NodeVerb::Drain { force: q.force }))
        .add(rpc::ACTIVATE_NODE, |call, q| to_node(call, &q, NodeVerb::Activate))
        .add(rpc::FENCE_NODE, |call, q| to_node(call, &q, if q.force { NodeVerb::ForceFence } else { NodeVerb::Fence }))
        .add(rpc::MAINTAIN_NODE, changes::maintain)
        .add(rpc::MOVE_CONSUMER, changes::move_consumer)
        .add(rpc::ACCEPT_RESTORE, |call, wait| changes::change(call, Request::AcceptRestore, &wait))
        .add(rpc::REMOVE_NODE, |call, q| to_node(call, &q, NodeVerb::Remove))
}

struct Routes(ServiceBuilder, Arc<Service>, Access);

type Handler = Arc<dyn Fn(Arc<Exchange>, &[u8]) -> Outcome + Send + Sync>;

impl Routes {
    fn add<Q: Message, R: Message>(self, rpc: Rpc<Q, R>, handle: fn(Call<R>, Q) -> Outcome) -> Self {
        self.add_untyped(rpc.path, Arc::new(move |exchange, request| handle(Call::new(exchange), decode(request)?)))
    }

    fn add_untyped(self, path: &'static str, handle: Handler) -> Self {
        let service = self.1.clone();
        let is_allowed = self.2 == Access::Full || read_only::answers(path);
        let routes = self.0.add_unary_handler(&rpc::method(MethodType::Unary, path), move |context, request, sink| {
            let exchange = Exchange::open(service.clone(), &context, sink);
            exchange.settle(if is_allowed { handle(exchange.clone(), &request) } else { Err(read_only::refusal()) });
        });
        Self(routes, self.1, self.2)
    }
}

fn decode<Q: Message>(request: &[u8]) -> Outcome<Q> {
    Q::parse_from_bytes(request).map_err(|_| Invalid(format!("the request is not a valid {}", Q::NAME)).into())
}

fn watch_events(
    events: &Arc<EventLog>,
    access: Access,
    context: &RpcContext,
    request: &[u8],
    mut sink: ServerStreamingSink<Bytes>,
) {
    let reader = decode(request).and_then(|request: pb::WatchEventsRequest| {
        events.read(access, request.after, request.follow).ok_or_else(|| RpcError::from(Overloaded))
    });
    context.spawn(async move {
        // A client that has left is not an error.
        let _ = match reader {
            Ok(mut reader) => std::future::poll_fn(|context| pump(&mut reader, &mut sink, context)).await,
            Err(fault) => sink.fail(fault.into()).await,
        };
    });
}

/// Takes an event only when the client has room for it, so a slow one is buffered nowhere but in the ring.
fn pump(reader: &mut Reader, sink: &mut ServerStreamingSink<Bytes>, context: &mut Context) -> Poll<grpcio::Result<()>> {
    loop {
        if reader.has_ended() {
            return sink.poll_close_unpin(context);
        }
        // This also wakes us when the client leaves.
        ready!(sink.poll_ready_unpin(context))?;
        let (entry, missed) = ready!(reader.poll_next(context.waker()));
        sink.start_send_unpin((rpc::encode(&replies::event(entry, missed)), grpcio::WriteFlags::default()))?;
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::PermissionsExt;
    use std::os::unix::net::UnixListener;

    use super::*;
    use crate::api::{Client, ErrorKind, Gateway, Reloaded, Responder};
    use crate::host::Secrets;
    use crate::model::WaitOptions;

    /// Has no room for changes, and stops before it answers anything else.
    struct Failing;

    impl Gateway for Failing {
        fn submit(&self, ask: Ask, _: WaitOptions, _: Responder) -> Result<(), Overloaded> {
            if matches!(ask, Ask::Change(_)) { Err(Overloaded) } else { Ok(()) }
        }

        fn reload(&self, _: Reloaded) -> Result<(), Overloaded> {
            Err(Overloaded)
        }

        fn secrets_changed(&self) {}
    }

    fn start(socket: &Path) -> Result<Server, String> {
        let backend = Backend {
            node: "n".parse().unwrap(),
            gateway: Arc::new(Failing),
            secrets: Arc::new(Secrets::new(socket.with_file_name("secrets"), None)),
            calls: Arc::default(),
            events: Arc::default(),
        };
        serve(Arc::new(Environment::new(1)), socket, backend)
    }

    #[test]
    fn each_way_of_failing_reaches_the_client_as_its_own_kind() {
        let dir = tempfile::Builder::new().prefix("odd %41?#").tempdir().unwrap();
        let _server = start(&dir.path().join("berth.sock")).unwrap();
        let client = Client::connect(dir.path().join("berth.sock")).unwrap();
        let overloaded = client.remove_volume("db").unwrap_err();
        assert!(overloaded.kind() == ErrorKind::Refused && overloaded.to_string().contains("overloaded"));
        assert_eq!(client.remove_volume("../db").unwrap_err().kind(), ErrorKind::Invalid);
        assert_eq!(client.volumes().unwrap_err().kind(), ErrorKind::NoAgent);
    }

    #[test]
    fn the_socket_is_private_and_replaces_only_a_dead_one() {
        let dir = tempfile::tempdir().unwrap();
        let socket = dir.path().join("berth.sock");
        fs::write(&socket, "precious").unwrap();
        assert!(start(&socket).err().unwrap().contains("not a socket"));
        fs::remove_file(&socket).unwrap();
        drop(UnixListener::bind(&socket).unwrap());
        let server = start(&socket).unwrap();
        assert_eq!(socket.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert!(start(&socket).err().unwrap().contains("another agent"));
        drop(server);
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
    }
}
