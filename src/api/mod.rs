//! The control API: a gRPC service on a unix socket that checks requests and hands them to the engine.

mod events;
mod socket;

use std::path::Path;
use std::sync::Arc;

pub use events::EventLog;

use crate::csi::CallMetrics;
use crate::host::Secrets;
use crate::model::{Answer, Ask, Name, Patience, View};

/// Called once, on the engine thread, so it must be quick.
pub type Responder = Box<dyn FnOnce(Answer, &dyn View) + Send>;

/// The engine has as many requests in hand as it takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Overloaded;

/// The way to the engine. Neither method may block.
pub trait Gateway: Send + Sync {
    fn submit(&self, ask: Ask, patience: Patience, respond: Responder) -> Result<(), Overloaded>;
    fn secrets_changed(&self);
}

/// All that the API serves from.
pub struct Backend {
    pub node: Name,
    pub gateway: Arc<dyn Gateway>,
    pub secrets: Arc<Secrets>,
    pub calls: Arc<CallMetrics>,
    pub events: Arc<EventLog>,
}

/// Serves until it is dropped. Drop it before exiting: that sends the last answers and removes the socket.
pub struct Server {
    _socket: socket::SocketFile,
    _grpc: grpcio::Server,
}

pub fn serve(env: Arc<grpcio::Environment>, socket: &Path, _backend: Backend) -> Result<Server, String> {
    let mut grpc = grpcio::ServerBuilder::new(env).build().map_err(|error| error.to_string())?;
    let socket = socket::listen(&mut grpc, socket)?;
    Ok(Server { _socket: socket, _grpc: grpc })
}
