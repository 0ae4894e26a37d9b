//! Whose manifest counts for a movable consumer that several nodes may declare.

use std::collections::BTreeSet;

use super::catalog::Catalog;
use crate::model::{ClaimOwner, ConsumerName, Intent, NodeName};

/// Whether the manifest of `here` says what the consumer has: that of the node that runs it, or else of one that
/// declares it. If none does, it is for any node to end.
pub fn decides(catalog: &Catalog, consumer: &ConsumerName, here: &NodeName, is_declared_here: bool) -> bool {
    let held = catalog.claims_of(consumer);
    let claims = || held.iter().map(|(_, claim)| *claim).filter(|claim| claim.movable);
    let in_line = || catalog.queued_for(consumer).map(|it| &it.mount_request).filter(|it| it.node.is_none());
    let owners = claims().map(|claim| &claim.owner).chain(in_line().map(|request| &request.owner)).filter_map(declarer);
    // The first release says what it declares only by what it owns.
    let unlisted = owners.filter(|node| catalog.declarations_of(node).is_none() && catalog.node(node).is_some());
    let listed = catalog.declarations().filter(|it| it.consumers.contains(consumer)).map(|it| &it.node);
    let others: BTreeSet<&NodeName> = listed.chain(unlisted).filter(|node| *node != here).collect();
    if !is_declared_here {
        return others.is_empty();
    }
    match claims().find(|claim| claim.intent == Intent::Hold).map(|claim| &claim.node) {
        Some(runner) if runner == here => true,
        Some(runner) if others.contains(runner) => false,
        Some(_) => others.iter().all(|other| here < *other || catalog.presence(other).is_none()),
        None => in_line().filter_map(|request| declarer(&request.owner)).all(|owner| !others.contains(owner)),
    }
}

fn declarer(owner: &ClaimOwner) -> Option<&NodeName> {
    if let ClaimOwner::Declared(node) = owner { Some(node) } else { None }
}
