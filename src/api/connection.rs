//! A client's connection to the agent, and single calls on it.

use std::io;
use std::os::fd::IntoRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use grpcio::{CallOption, ChannelBuilder, Environment, MethodType, RpcStatusCode};
use protobuf::Message;

use super::error::{Error, ErrorKind};
use super::rpc::{self, Bytes, Paged, Rpc, Timed};
use crate::limits;
use crate::model::format_duration;
use crate::proto::berth as pb;

/// It is never made again: an agent that has restarted needs a new one.
pub struct Connection {
    grpc: grpcio::Client,
    socket: PathBuf,
}

/// Why a call gave no reply.
pub enum Miss {
    /// The agent said that the time ran out.
    Unanswered(String),
    /// The agent said nothing at all.
    Silence,
    Overloaded(String),
    Failed(Error),
}

impl Connection {
    /// Connects by itself, since gRPC would keep trying and not say what is wrong.
    pub fn open(socket: &Path) -> Result<Self, Error> {
        let stream = UnixStream::connect(socket).and_then(|stream| stream.set_nonblocking(true).map(|()| stream));
        let stream = stream.map_err(|error| {
            let why = match error.kind() {
                io::ErrorKind::NotFound => "it does not exist; start `berth run`, or point BERTH_SOCKET at its socket",
                io::ErrorKind::ConnectionRefused => "nothing listens there; start `berth run`",
                io::ErrorKind::PermissionDenied => "permission denied; only the user that runs the agent may use it, and for a read-only socket its group",
                _ => &error.to_string(),
            };
            no_agent(socket, why)
        })?;
        let settings = ChannelBuilder::new(Arc::new(Environment::new(1)))
            .default_authority("localhost")
            .max_receive_message_len(-1)
            .http2_bdp_probe(false);
        // SAFETY: the stream is connected, and is given up here, so nothing else uses or closes it.
        let channel = unsafe { settings.connect_from_fd("berth", stream.into_raw_fd()) };
        Ok(Self { grpc: grpcio::Client::new(channel), socket: socket.to_owned() })
    }

    /// One call that changes nothing.
    pub fn get<Q: Timed, R: Message>(&self, rpc: Rpc<Q, R>, request: &mut Q, timeout: Duration) -> Result<R, Error> {
        request.allow(timeout, false);
        let reply = self.send(rpc.path, &rpc::encode(request), timeout).map_err(|miss| self.explain(miss, timeout))?;
        decode(&reply)
    }

    /// Every page of one of the agent's own lists.
    pub fn pages<R: Paged>(
        &self,
        rpc: Rpc<pb::ListRequest, R>,
        request: pb::ListRequest,
        timeout: Duration,
    ) -> impl Iterator<Item = Result<R, Error>> {
        let mut next = Some(request);
        std::iter::from_fn(move || {
            let mut request = next.take()?;
            Some(self.get(rpc, &mut request, timeout).inspect(|page| {
                request.page_token = page.next_token().into();
                next = Some(request).filter(|request| !request.page_token.is_empty());
            }))
        })
    }

    /// `timeout` applies unless the request follows.
    pub fn events(
        &self,
        request: &pb::WatchEventsRequest,
        timeout: Duration,
    ) -> Result<impl Iterator<Item = Result<pb::Event, Error>>, Error> {
        let failed = move |error| match self.miss(error) {
            // The agent never ends this call for lack of time, so the deadline was ours.
            Miss::Unanswered(_) => self.explain(Miss::Silence, timeout),
            miss => self.explain(miss, timeout),
        };
        let endless = CallOption::default();
        let options = if request.follow { endless } else { endless.timeout(timeout + limits::ANSWER_GRACE) };
        let method = rpc::method(MethodType::ServerStreaming, rpc::WATCH_EVENTS.path);
        let stream = self.grpc.server_streaming(&method, &rpc::encode(request), options).map_err(failed)?;
        Ok(futures_executor::block_on_stream(stream).map(move |event| decode(&event.map_err(failed)?)))
    }

    pub(super) fn send(&self, path: &'static str, request: &Bytes, timeout: Duration) -> Result<Bytes, Miss> {
        if request.len() > limits::REQUEST_BYTES {
            let (bytes, limit) = (request.len(), limits::REQUEST_BYTES);
            let complaint = format!("the request has {bytes} bytes and the agent takes {limit}; send it in parts");
            return Err(Miss::Failed(Error::invalid(complaint)));
        }
        let deadline = Instant::now() + timeout + limits::ANSWER_GRACE;
        let sent = self.grpc.unary_call_async(&rpc::method(MethodType::Unary, path), request, CallOption::default());
        let mut call = sent.map_err(|error| self.miss(error))?;
        let Some(reply) = block_until(&mut call, deadline) else {
            call.cancel();
            return Err(Miss::Silence);
        };
        reply.map_err(|error| self.miss(error))
    }

    fn miss(&self, error: grpcio::Error) -> Miss {
        let (code, message) = match error {
            grpcio::Error::RpcFailure(status) => (status.code(), status.message().to_owned()),
            error => (RpcStatusCode::UNAVAILABLE, error.to_string()),
        };
        Miss::Failed(match code {
            RpcStatusCode::DEADLINE_EXCEEDED => return Miss::Unanswered(message),
            RpcStatusCode::RESOURCE_EXHAUSTED => return Miss::Overloaded(message),
            RpcStatusCode::INVALID_ARGUMENT => Error::invalid(message),
            RpcStatusCode::UNIMPLEMENTED => {
                no_agent(&self.socket, "what listens there is not berth, or is older than this command")
            }
            RpcStatusCode::UNAVAILABLE | RpcStatusCode::CANCELLED => {
                no_agent(&self.socket, "it closed the connection; work that it had accepted goes on when it runs again")
            }
            _ => Error::refused(message),
        })
    }

    fn explain(&self, miss: Miss, timeout: Duration) -> Error {
        let timeout = format_duration(timeout);
        match miss {
            Miss::Unanswered(why) => ErrorKind::TimedOut.because(format!("no answer within {timeout}: {why}")),
            Miss::Silence => no_agent(&self.socket, &format!("it has said nothing for {timeout}; is it stopped?")),
            Miss::Overloaded(why) => Error::refused(why),
            Miss::Failed(error) => error,
        }
    }
}

/// Waits on the monotonic clock. In another program than ours, gRPC's own deadlines stop when the clock is set back.
fn block_until<F: Future + Unpin>(future: &mut F, deadline: Instant) -> Option<F::Output> {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    loop {
        if let Poll::Ready(output) = Pin::new(&mut *future).poll(&mut Context::from_waker(&waker)) {
            return Some(output);
        }
        thread::park_timeout(deadline.checked_duration_since(Instant::now())?);
    }
}

fn no_agent(socket: &Path, why: &str) -> Error {
    ErrorKind::NoAgent.because(format!("no agent answers at {}: {why}", socket.display()))
}

pub(super) fn decode<R: Message>(reply: &[u8]) -> Result<R, Error> {
    R::parse_from_bytes(reply).map_err(|_| Error::refused(format!("the agent's reply is not a valid {}", R::NAME)))
}
