//! The engine's way to the manager: in this process on one machine, and through etcd in a cluster.

use std::collections::BTreeSet;

use super::input::{Action, Now};
use super::reasons::{FenceDelay, Outage, ProblemKind};
use super::updates::Updates;
use crate::manager::Catalog;
use crate::model::{
    AgentState, Answer, Change, CommitError, ConsumerName, FromEtcd, FromWatchdog, Id, NodeName, Problem, Query,
    RecordId, Request, WallClock, WorkEvent,
};
use crate::node::Node;

/// A client is known by its number among the clients.
/// What it is owed comes as a response in the [`Updates`].
///
/// The defaults are for a machine on its own, which has no peers and is never behind.
pub trait Role {
    fn catalog(&self) -> &Catalog;
    fn leader(&self) -> Option<&NodeName>;
    fn advance(&mut self, now: Now);
    /// As it was last set, and advanced since.
    fn wall_clock(&self) -> WallClock;
    fn set_wall_clock(&mut self, clock: WallClock);
    fn next_deadline(&self) -> Option<Now>;

    /// Sees to it that the catalog shows every change that has been acknowledged anywhere. A client that `plans`
    /// changes from it also waits until this node has its part in them.
    fn catch_up(&mut self, client: u64, plans: bool, updates: &mut Updates);
    fn submit(&mut self, client: u64, request: Request, node: &mut Node, updates: &mut Updates);
    /// Lets records and reports pass between the manager and the node until neither has more to say.
    fn settle(&mut self, node: &mut Node, updates: &mut Updates);

    /// What the node's own database must hold for the manager.
    fn changes(&self) -> Vec<Change>;
    fn confirm(&mut self, updates: &mut Updates);
    /// The changes were not stored. Gives the volumes and snapshots that they were about.
    fn roll_back(&mut self, error: &CommitError, node: &mut Node, updates: &mut Updates) -> BTreeSet<RecordId>;
    /// Passes on what the node has to report, now that the commit is over.
    fn poll_writes(&mut self, node: &mut Node, updates: &mut Updates) -> Vec<Action>;

    fn cluster(&self) -> Option<Id> {
        None
    }

    /// Why the manager cannot be reached.
    fn outage(&self) -> Option<Outage> {
        None
    }

    /// What is wrong with this node's part in the cluster, short of an outage.
    fn problems(&self) -> Vec<ProblemKind<'_>> {
        Vec::new()
    }

    fn share_problems(&mut self, _problems: Vec<Problem>) {}

    /// The movable consumers of this node's `volumes_dir`.
    fn declare(&mut self, _consumers: BTreeSet<ConsumerName>) {}

    fn fence_delay(&self, _node: &NodeName) -> Option<FenceDelay> {
        None
    }

    /// The agent is about to end in this way. True once it may.
    fn leave(&mut self, _state: AgentState, _node: &Node) -> bool {
        true
    }

    fn handle_watchdog(&mut self, _event: FromWatchdog, _updates: &mut Updates) {}

    fn handle_etcd(&mut self, _event: FromEtcd, _node: &Node, _digest: &mut Updates) {}

    fn handle_work(&mut self, _event: &WorkEvent, _digest: &mut Updates) {}

    fn ask_peer(&mut self, _client: u64, _peer: NodeName, _query: Query) {}

    fn answer_peer(&mut self, _forwarded: Id, _answer: Answer) {}

    /// The client has stopped waiting.
    fn forget(&mut self, _client: u64) {}
}
