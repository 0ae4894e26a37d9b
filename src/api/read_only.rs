//! What the read-only socket answers. Whatever is not listed here is refused there.

use std::sync::Arc;

use grpcio::RpcStatusCode;

use super::backend::{Gateway, Overloaded, Places, Reloaded, Responder};
use super::call::RpcError;
use super::rpc;
use crate::limits;
use crate::model::{Ask, WaitOptions};

/// The calls that only read berth's own records. A call that reaches a plugin could hold up a mount.
const READS: &[&str] = &[
    rpc::GET_STATUS.path,
    rpc::GET_METRICS.path,
    rpc::AWAIT_OPERATION.path,
    rpc::AWAIT_CONSUMER.path,
    rpc::GET_VOLUME.path,
    rpc::LIST_VOLUMES.path,
    rpc::GET_SNAPSHOT.path,
    rpc::LIST_SNAPSHOTS.path,
    rpc::GET_SCHEDULE.path,
    rpc::LIST_SCHEDULES.path,
    rpc::LIST_PLUGINS.path,
    rpc::GET_POOL_SPACE.path,
    rpc::LIST_SECRETS.path,
    rpc::LIST_NODES.path,
];

pub fn answers(path: &str) -> bool {
    READS.contains(&path)
}

pub fn refusal() -> RpcError {
    let reason = "this socket is read-only: it changes nothing and asks no plugin. Use berth.sock in the agent's \
                  run_dir, as the agent's user";
    RpcError(RpcStatusCode::PERMISSION_DENIED, reason.into())
}

/// Gives this socket's clients few places, so that they cannot crowd out those who mount.
pub struct ReadOnlyGateway {
    engine: Arc<dyn Gateway>,
    clients: Places,
}

impl ReadOnlyGateway {
    pub fn to(engine: Arc<dyn Gateway>) -> Self {
        Self { engine, clients: Places::default() }
    }
}

impl Gateway for ReadOnlyGateway {
    fn submit(&self, ask: Ask, wait_options: WaitOptions, respond: Responder) -> Result<(), Overloaded> {
        let place = self.clients.take(limits::READ_ONLY_CLIENTS)?;
        let respond: Responder = Box::new(move |answer, view| {
            drop(place);
            respond(answer, view);
        });
        self.engine.submit(ask, wait_options, respond)
    }

    fn reload(&self, _: Reloaded) -> Result<(), Overloaded> {
        Err(Overloaded)
    }

    fn secrets_changed(&self) {}
}
