//! The engine's way to the manager: in this process on one machine, and through etcd in a cluster.

use std::collections::BTreeSet;

use super::alone::Alone;
use super::digest::Digest;
use super::{Action, Now, Setup};
use crate::manager::Catalog;
use crate::model::{
    Change, CommitError, Finding, FromEtcd, Id, Identity, Name, Problem, Query, Refusal, Request, WorkEvent,
};
use crate::node::Node;

/// A client is known by its number in [`super::clients`]. What comes of its business arrives in the digest.
///
/// The defaults are for a machine on its own, which has no peers and is never behind.
pub trait Role {
    fn catalog(&self) -> &Catalog;
    fn leader(&self) -> Option<&Name>;
    fn advance(&mut self, now: Now);
    fn next_deadline(&self) -> Option<Now>;

    /// Sees to it that the catalog shows every change that has been acknowledged anywhere.
    fn catch_up(&mut self, client: u64, digest: &mut Digest);
    fn submit(&mut self, client: u64, request: Request, node: &mut Node, digest: &mut Digest);
    /// Lets records and reports pass between the manager and the node until neither has more to say.
    fn settle(&mut self, node: &mut Node, digest: &mut Digest);

    /// What the node's own database must hold for the manager.
    fn changes(&self) -> Vec<Change>;
    fn confirm(&mut self, digest: &mut Digest);
    /// The changes were not stored. Gives the volumes and snapshots that they were about.
    fn roll_back(&mut self, error: &CommitError, node: &mut Node, digest: &mut Digest) -> BTreeSet<Id>;
    /// Passes on what the node has to report, now that the commit is over.
    fn poll_writes(&mut self, node: &mut Node, digest: &mut Digest) -> Vec<Action>;

    fn cluster(&self) -> Option<Id> {
        None
    }

    /// Why the manager cannot be reached.
    fn outage(&self) -> Option<Problem> {
        None
    }

    /// Why a node's fence command has failed.
    fn fence_failure(&self, _node: &Name) -> Option<String> {
        None
    }

    fn handle_etcd(&mut self, _news: FromEtcd, _node: &Node, _digest: &mut Digest) {}

    fn handle_work(&mut self, _news: &WorkEvent, _digest: &mut Digest) {}

    fn ask_peer(&mut self, _client: u64, _peer: Name, _query: Query) {}

    fn answer_peer(&mut self, _forwarded: Id, _finding: Result<Finding, Refusal>) {}

    /// The client has stopped waiting.
    fn forget(&mut self, _client: u64) {}
}

pub fn take_up(setup: Setup, identity: &Identity, node: &mut Node, seed: u64) -> Result<Box<dyn Role>, String> {
    match setup.cluster {
        None => Ok(Box::new(Alone::new(setup.records, setup.name_prefix, node, seed)?)),
        #[cfg(feature = "cluster")]
        Some(cluster) => Ok(Box::new(super::member::Member::new(cluster, identity, setup.name_prefix, node, seed))),
        #[cfg(not(feature = "cluster"))]
        Some(_) => Err(format!("node {} cannot join a cluster: this berth was built without one", identity.node)),
    }
}
