//! The requests that a member sends for itself: to import its records, and to have its volumes adopted after a restore.
//!
//! Each round is worked out from what the replica still lacks, so a request that was lost is simply sent again.

use super::import::Import;
use super::kept_volumes::KeptVolumes;
use super::replica::Replica;
use crate::engine::input::Now;
use crate::limits;
use crate::manager::{Catalog, Refusal};
use crate::model::{Change, Request, RestorePhase, Volume};
use crate::node::Node;

pub struct OwnRequests {
    import: Option<(Import, Stage)>,
    not_before: Now,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// The machine could still go back to being on its own.
    Unbegun,
    /// Its disk is to say that it belongs to the cluster, before the cluster has anything of it.
    Joining,
    Sending,
    /// etcd has all records, and the disk is to drop them.
    Complete,
}

impl OwnRequests {
    pub fn new(import: Option<Import>) -> Self {
        Self { import: import.map(|import| (import, Stage::Unbegun)), not_before: Now::ZERO }
    }

    pub fn is_importing(&self) -> bool {
        self.import.is_some()
    }

    pub fn may_join(&self) -> bool {
        self.import.as_ref().is_none_or(|(_, stage)| *stage != Stage::Unbegun)
    }

    pub fn obstacle(&self, catalog: &Catalog) -> Option<Refusal> {
        self.import.as_ref()?.0.obstacle(catalog)
    }

    /// The next round. All requests of the last one must have been answered.
    pub fn poll(&mut self, replica: &Replica, node: &Node, kept: &KeptVolumes, now: Now) -> Vec<Request> {
        let catalog = replica.catalog();
        if now < self.not_before || catalog.outdated_node().is_some() {
            return Vec::new();
        }
        let requests = match &mut self.import {
            _ if catalog.open_restore().is_some() => adoptions(replica, node, kept),
            Some((import, stage @ Stage::Unbegun)) if import.obstacle(catalog).is_none() => {
                *stage = Stage::Joining;
                Vec::new()
            }
            Some((import, stage @ Stage::Sending)) if import.obstacle(catalog).is_none() => {
                let requests = import.next_requests(catalog);
                *stage = if requests.is_empty() { Stage::Complete } else { Stage::Sending };
                requests
            }
            _ => Vec::new(),
        };
        if !requests.is_empty() {
            self.not_before = now.saturating_add(limits::OWN_REQUESTS_PAUSE);
        }
        requests
    }

    pub fn changes(&self) -> impl Iterator<Item = Change> {
        self.import.iter().filter(|(_, stage)| *stage == Stage::Complete).flat_map(|(import, _)| import.deletions())
    }

    /// The turn's commit has succeeded.
    pub fn stored(&mut self, now: Now) {
        match &mut self.import {
            Some((_, stage @ Stage::Joining)) => *stage = Stage::Sending,
            Some((_, Stage::Complete)) => self.import = None,
            _ => return,
        }
        // What follows needs another turn.
        self.not_before = now.saturating_add(limits::SHORTEST_TIMEOUT);
    }

    pub fn next_deadline(&self) -> Now {
        self.not_before
    }
}

fn adoptions(replica: &Replica, node: &Node, kept: &KeptVolumes) -> Vec<Request> {
    let (catalog, here) = (replica.catalog(), replica.name());
    let restore = catalog.open_restore().filter(|it| it.phase == RestorePhase::Accepted && !it.settled.contains(here));
    let Some(restore) = restore else { return Vec::new() };
    // The backup is right about a node that has seen nothing later. One that knew of its own fence has only leftovers.
    let lost = replica.own_agent().and_then(|agent| agent.lost_history.as_ref());
    let knows_better = lost.is_some_and(|lost| lost.unfenced.contains(here));
    let is_adopted = |volume: &Volume| {
        catalog.volume(volume.id).and_then(|it| it.attachment(here)).is_some_and(|it| it.serial == restore.serial)
    };
    // A node can have staged a volume just after the backup, and find etcd past that revision again.
    let is_unrecorded = |volume: &Volume| {
        let id = |volume: &Volume| volume.attachment(here).map(|attachment| attachment.id);
        node.attachment(volume.id).is_some() && catalog.volume(volume.id).is_some_and(|it| id(it) != id(volume))
    };
    let to_adopt = |volume: Volume| match lost {
        _ if is_adopted(&volume) => None,
        Some(_) => knows_better.then_some(volume),
        None => is_unrecorded(&volume).then_some(Volume { claims: Vec::new(), ..volume }),
    };
    let missing = kept.up(node, catalog).filter_map(to_adopt);
    let requests: Vec<Request> = missing.map(|volume| Request::Adopt(Box::new(volume))).collect();
    if requests.is_empty() { vec![Request::AllAdopted] } else { requests }
}
