//! A CSI plugin for tests: strict with its caller, real in its mounts, and as faulty as a test tells it to be.

mod array;
mod controller;
mod node;
pub mod rpc;
mod server;
mod snapshots;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

pub use array::{Array, Snapshot, Volume};
pub use grpcio::RpcStatusCode as Code;
use parking_lot::Mutex;
use protobuf::Message;

use crate::harness::until;
pub use crate::proto::csi::controller_service_capability::rpc::Type as ControllerCan;
pub use crate::proto::csi::node_service_capability::rpc::Type as NodeCan;
pub use crate::proto::csi::plugin_capability::volume_expansion::Type as Expansion;
use rpc::Rpc;

/// As a number of times: until `heal`.
pub const ALWAYS: usize = usize::MAX;

#[derive(Clone, Debug)]
pub struct Refusal(pub Code, pub String);

pub type Answer<R> = Result<R, Refusal>;

/// The messages of a reply, of which there should be one.
type Wire = Answer<Vec<Vec<u8>>>;
type Fault = Arc<dyn Fn(&[u8], &dyn Fn() -> Wire) -> Wire + Send + Sync>;

/// What one socket serves and advertises.
#[derive(Clone)]
pub struct Offer {
    pub node_id: String,
    /// `None` leaves the service out.
    pub controller: Option<Vec<ControllerCan>>,
    pub node: Option<Vec<NodeCan>>,
    pub expansion: Expansion,
    /// The node's; with any, topology is advertised.
    pub topology: BTreeMap<String, String>,
    /// For a confined plugin: a directory as it sees it, and as the host does.
    pub view: Option<(PathBuf, PathBuf)>,
    /// Zero for no limit.
    pub max_volumes: i64,
    pub ready: Option<bool>,
    /// How many times a new snapshot is reported as not ready.
    pub snapshot_delay: usize,
}

impl Default for Offer {
    fn default() -> Self {
        use ControllerCan::*;
        let controller = vec![
            CREATE_DELETE_VOLUME,
            PUBLISH_UNPUBLISH_VOLUME,
            LIST_VOLUMES,
            GET_CAPACITY,
            CREATE_DELETE_SNAPSHOT,
            LIST_SNAPSHOTS,
            CLONE_VOLUME,
            EXPAND_VOLUME,
            MODIFY_VOLUME,
        ];
        Self {
            node_id: "initiator-1".into(),
            controller: Some(controller),
            node: Some(vec![NodeCan::STAGE_UNSTAGE_VOLUME, NodeCan::GET_VOLUME_STATS, NodeCan::EXPAND_VOLUME]),
            expansion: Expansion::ONLINE,
            topology: BTreeMap::new(),
            view: None,
            max_volumes: 0,
            ready: None,
            snapshot_delay: 0,
        }
    }
}

impl Offer {
    /// The usual offer, on another node of the same array.
    pub fn on_node(number: usize) -> Self {
        Self { node_id: format!("initiator-{number}"), ..Self::default() }
    }

    /// Advertises these as well.
    pub fn and(mut self, controller: &[ControllerCan], node: &[NodeCan]) -> Self {
        self.controller.get_or_insert_default().extend(controller);
        self.node.get_or_insert_default().extend(node);
        self
    }

    fn controller_can(&self, what: ControllerCan) -> bool {
        self.controller.iter().flatten().any(|can| *can == what)
    }

    fn node_can(&self, what: NodeCan) -> bool {
        self.node.iter().flatten().any(|can| *can == what)
    }
}

struct Shared {
    array: Array,
    offer: Mutex<Offer>,
    /// The name of a call, how many more times, and what to do.
    faults: Mutex<Vec<(&'static str, usize, Fault)>>,
}

pub struct Plugin {
    pub socket: PathBuf,
    shared: Arc<Shared>,
    holds: Mutex<Vec<Hold>>,
    server: Mutex<Option<grpcio::Server>>,
}

impl Plugin {
    pub fn new(array: Array, socket: PathBuf, offer: Offer) -> Self {
        let shared = Arc::new(Shared { array, offer: Mutex::new(offer), faults: Mutex::default() });
        Self { socket, shared, holds: Mutex::default(), server: Mutex::default() }
    }

    pub fn started(self) -> Self {
        self.start();
        self
    }

    pub fn start(&self) {
        *self.server.lock() = Some(server::start(&self.shared, &self.socket));
    }

    /// Closes the socket and every connection. Held calls take effect, and mounts stay.
    pub fn stop(&self) {
        self.shared.array.excuse_overlaps();
        self.holds.lock().iter().for_each(Hold::release);
        self.server.lock().take();
        let _ = std::fs::remove_file(&self.socket);
    }

    pub fn change(&self, change: impl FnOnce(&mut Offer)) {
        change(&mut self.shared.offer.lock());
    }

    /// Lets `answer` serve the next calls. It is given the request, and a way to have it carried out.
    pub fn answer<Q: Message, R: Message>(
        &self,
        rpc: Rpc<Q, R>,
        times: usize,
        answer: impl Fn(Q, &dyn Fn() -> Answer<R>) -> Answer<R> + Send + Sync + 'static,
    ) {
        let fault = move |request: &[u8], proceed: &dyn Fn() -> Wire| {
            let proceed = || proceed().map(|reply| R::parse_from_bytes(&reply[0]).unwrap());
            answer(Q::parse_from_bytes(request).unwrap(), &proceed).map(|reply| vec![reply.write_to_bytes().unwrap()])
        };
        self.shared.faults.lock().push((rpc.name, times, Arc::new(fault)));
    }

    /// Carries out the next calls, and changes their replies.
    pub fn tamper<Q: Message, R: Message>(
        &self,
        rpc: Rpc<Q, R>,
        times: usize,
        change: impl Fn(&mut R) + Send + Sync + 'static,
    ) {
        self.answer(rpc, times, move |_, proceed| {
            let mut reply = proceed()?;
            change(&mut reply);
            Ok(reply)
        });
    }

    /// Answers OK with these messages, whatever they are.
    pub fn babble<Q, R>(&self, rpc: Rpc<Q, R>, times: usize, messages: Vec<Vec<u8>>) {
        self.shared.faults.lock().push((rpc.name, times, Arc::new(move |_, _| Ok(messages.clone()))));
    }

    /// Refuses the next calls, and does nothing.
    pub fn fail<Q: Message, R: Message>(&self, rpc: Rpc<Q, R>, times: usize, code: Code, message: &str) {
        let refusal = Refusal(code, message.into());
        self.answer(rpc, times, move |_, _| Err(refusal.clone()));
    }

    /// Carries out the next calls, and loses their replies.
    pub fn lose_reply<Q: Message, R: Message>(&self, rpc: Rpc<Q, R>, times: usize) {
        self.answer(rpc, times, |_, proceed| {
            proceed().and(Err(Refusal(Code::UNAVAILABLE, "the reply was lost".into())))
        });
    }

    /// Keeps the next call waiting. It takes effect on release, even if its caller has gone.
    pub fn hold<Q: Message, R: Message>(&self, rpc: Rpc<Q, R>) -> Hold {
        let hold = Hold::default();
        self.holds.lock().push(hold.clone());
        let held = hold.clone();
        self.answer(rpc, 1, move |_, proceed| {
            held.reached.store(true, SeqCst);
            until(|| held.released.load(SeqCst));
            proceed()
        });
        hold
    }

    pub fn heal(&self) {
        self.shared.faults.lock().clear();
    }

    pub fn heal_one<Q, R>(&self, rpc: Rpc<Q, R>) {
        self.shared.faults.lock().retain(|(name, ..)| *name != rpc.name);
    }

    /// What a power cut does to this node's stages and targets.
    pub fn lose_mounts(&self) {
        let offer = self.shared.offer.lock().clone();
        node::lose_mounts(&mut self.shared.array.lock(), &offer);
    }
}

impl Drop for Plugin {
    fn drop(&mut self) {
        self.stop();
    }
}

#[derive(Clone, Default)]
pub struct Hold {
    reached: Arc<AtomicBool>,
    released: Arc<AtomicBool>,
}

impl Hold {
    pub fn is_reached(&self) -> bool {
        self.reached.load(SeqCst)
    }

    #[track_caller]
    pub fn wait(&self) {
        until(|| self.is_reached());
    }

    pub fn release(&self) {
        self.released.store(true, SeqCst);
    }
}
