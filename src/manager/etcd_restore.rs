//! From records that a backup has put back to records that are true again.
//!
//! Once the operator has accepted the restore, each node that has seen a later history sends the volumes that it has
//! up. The manager takes no other step until every node has done so, or is fenced.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::catalog::Catalog;
use super::claims;
use super::journal::Journal;
use super::reasons::{self, Note, Refusal};
use crate::model::{
    Accepted, Claim, ControllerOp, Effect, EtcdRestore, Intent, Key, NodeName, NodeRecord, OpKind, Phase, Record,
    RestorePhase, Serial, Standing, Volume, VolumeId,
};

/// The nodes that may have volumes up and cannot say so: by the records, or by what any node has seen since.
pub fn silent_nodes(catalog: &Catalog) -> Vec<NodeName> {
    let Some(restore) = catalog.open_restore() else { return Vec::new() };
    let recorded = catalog.nodes().filter(|node| !node.is_shut_out()).map(|node| &node.name);
    let known: BTreeSet<&NodeName> = recorded.chain(unfenced_since(catalog)).collect();
    let is_silent = |node: &&NodeName| catalog.presence(node).is_none() && !restore.settled.contains(*node);
    known.into_iter().filter(is_silent).cloned().collect()
}

fn unfenced_since(catalog: &Catalog) -> impl Iterator<Item = &NodeName> {
    catalog.agents().filter_map(|agent| agent.lost_history.as_ref()).flat_map(|lost| &lost.unfenced)
}

/// How late a history the node has seen, if one later than the backup. Each restore has set the revisions back.
fn seen_by(catalog: &Catalog, node: &NodeName) -> Option<(u64, i64)> {
    catalog.agent(node).and_then(|agent| agent.lost_history.as_ref()).map(|lost| (lost.restores, lost.revision))
}

pub(super) fn accept(journal: &mut Journal) -> Result<Accepted, Refusal> {
    let Some(restore) = journal.catalog().open_restore() else {
        return Ok(reasons::nothing_to_do(Note::NoRestore));
    };
    let silent = silent_nodes(journal.catalog());
    if !silent.is_empty() {
        return Err(Refusal::SilentSinceRestore(silent));
    }
    put(journal, EtcdRestore { phase: RestorePhase::Accepted, ..EtcdRestore::clone(restore) });
    Ok(Accepted::default())
}

/// The operator's word that a node is off. The backup need not know the node.
pub(super) fn fence(journal: &mut Journal, name: NodeName, force: bool) -> Result<Accepted, Refusal> {
    let catalog = journal.catalog();
    if catalog.presence(&name).is_some() && !force {
        return Err(Refusal::RestoreOpen);
    }
    let mut node = match catalog.node(&name) {
        Some(node) => NodeRecord::clone(node),
        None if unfenced_since(catalog).any(|known| *known == name) => NodeRecord::new(name.clone()),
        None => return Err(Refusal::NoSuchNode(name)),
    };
    node.standing = Standing::Fenced;
    node.fence = Some(journal.new_id());
    node.awaits_teardown = false;
    journal.put(Record::Node(Arc::new(node)));
    settle(journal, name);
    Ok(Accepted::default())
}

pub(super) fn all_adopted(journal: &mut Journal, node: &NodeName) {
    // A request from before a further restore says nothing of this one.
    if journal.catalog().open_restore().is_some_and(|restore| restore.phase == RestorePhase::Accepted) {
        settle(journal, node.clone());
    }
}

/// Nothing more is to come from this node.
fn settle(journal: &mut Journal, node: NodeName) {
    if let Some(mut restore) = journal.catalog().open_restore().map(|restore| EtcdRestore::clone(restore)) {
        restore.settled.insert(node);
        put(journal, restore);
    }
}

fn put(journal: &mut Journal, restore: EtcdRestore) {
    journal.put(Record::EtcdRestore(Arc::new(restore)));
}

/// Records that `node` has a volume up. `copy` is the record as that node last knew it, with only its own part.
pub(super) fn adopt(journal: &mut Journal, node: &NodeName, mut copy: Volume) {
    let catalog = journal.catalog();
    let is_awaited = |it: &&Arc<EtcdRestore>| it.phase == RestorePhase::Accepted && !it.settled.contains(node);
    let Some(serial) = catalog.open_restore().filter(is_awaited).map(|restore| restore.serial) else { return };
    let (mut claims, mut attachments) = (std::mem::take(&mut copy.claims), std::mem::take(&mut copy.attachments));
    attachments.iter_mut().for_each(|attachment| attachment.serial = serial);
    let mut volume = merge(catalog.volume(copy.id), copy);
    volume.claims.retain(|claim| claim.node != *node);
    volume.attachments.retain(|attachment| attachment.node != *node);

    // Two nodes can have it up if one was fenced and has not learnt of it. That one has seen less.
    let is_later = |other: &NodeName| seen_by(catalog, other) > seen_by(catalog, node);
    let is_held = |other: &NodeName| volume.claims_on(other).any(|claim| claim.intent != Intent::Release);
    let mut rivals = volume.attachments.iter().filter(|it| it.serial == serial && is_held(&it.node));
    let is_single = !volume.spec.spans_nodes();
    let is_overtaken = is_single && rivals.any(|rival| is_later(&rival.node));
    let has_moved_on = |claim: &Claim| {
        catalog.claims_of(&claim.consumer).into_iter().any(|(of, other)| {
            let is_held = other.intent != Intent::Release && is_vouched_for(of, other, serial);
            claim.movable && other.movable && is_held && is_later(&other.node)
        })
    };
    let mut outdated = Vec::from_iter(claims.iter_mut().filter(|claim| is_overtaken || has_moved_on(claim)));
    outdated.iter_mut().for_each(|claim| claims::release(journal, claim));
    // A consumer that is being evicted has not let go yet, and the backup may not know the reason for its eviction.
    let held: Vec<Claim> = claims.iter().filter(|claim| claim.intent != Intent::Release).cloned().collect();
    if is_single && !held.is_empty() {
        volume.claims.iter_mut().for_each(|claim| claims::release(journal, claim));
    }
    volume.claims.append(&mut claims);
    volume.attachments.append(&mut attachments);
    requeue_displaced(journal, &volume);
    free_name(journal, &mut volume, serial);
    journal.put_volume(volume);
    for claim in &held {
        end_earlier_places(journal, claim, serial);
    }
    reopen(journal, node, held.iter().any(|claim| claim.intent == Intent::Hold));
}

/// The backup may have a fence or a drain that has ended since. A node that has a volume up is not off, in any case.
fn reopen(journal: &mut Journal, node: &NodeName, is_serving: bool) {
    let record = match journal.catalog().node(node).map(|record| NodeRecord::clone(record)) {
        Some(record) if record.standing != Standing::Active && is_serving => record.activated(),
        Some(record) if record.is_shut_out() => {
            NodeRecord { standing: Standing::Fenced, awaits_teardown: true, ..record }
        }
        _ => return,
    };
    journal.put(Record::Node(Arc::new(record)));
}

/// A movable consumer that has lost its claim by an adoption may have been waiting in line, which no node has a copy of.
fn requeue_displaced(journal: &mut Journal, adopted: &Volume) {
    let Some(recorded) = journal.catalog().volume(adopted.id).cloned() else { return };
    let stays = |claim: &&Claim| claim.intent != Intent::Release;
    for claim in recorded.claims.iter().filter(stays).filter(|claim| claim.movable) {
        if adopted.claims.iter().filter(stays).all(|other| other.consumer != claim.consumer) {
            claims::displace(journal, &recorded, claim);
        }
    }
}

/// The node's copy is as old as its last change of a mount, so either may be the later.
fn merge(recorded: Option<&Arc<Volume>>, copy: Volume) -> Volume {
    let mut volume = match recorded.map(|recorded| Volume::clone(recorded)) {
        Some(recorded)
            if recorded.lifecycle.phase == Phase::Ready
                && recorded.size() >= copy.size()
                && recorded.external_id() == copy.external_id() =>
        {
            Volume { availability: copy.availability, ..recorded }
        }
        Some(Volume { claims, attachments, .. }) => Volume { claims, attachments, ..copy },
        None => copy,
    };
    // They are given out anew if they are still wanted.
    volume.lifecycle.controller_ops.clear();
    volume
}

/// A volume may have been deleted since the backup, and another made under its name. The earlier one is renamed, and
/// not dropped, since nothing proves that its data is gone.
fn free_name(journal: &mut Journal, volume: &mut Volume, serial: Serial) {
    let Some(other) = journal.catalog().volume_like(&volume.name).filter(|other| other.id != volume.id) else { return };
    let mut other = Volume::clone(other);
    let rename = |volume: &mut Volume| {
        if let Ok(name) = format!("{:.46}-{}", volume.name.as_str(), volume.id).parse() {
            volume.name = name;
        }
    };
    if other.attachments.iter().any(|attachment| attachment.serial == serial) {
        return rename(volume);
    }
    rename(&mut other);
    other.claims.iter_mut().for_each(|claim| claims::release(journal, claim));
    journal.put_volume(other);
}

/// A movable consumer runs in one place, and no longer waits for one.
fn end_earlier_places(journal: &mut Journal, claim: &Claim, serial: Serial) {
    let catalog = journal.catalog();
    let is_earlier = |volume: &Volume, other: &Claim| {
        let has_seen_less = seen_by(catalog, &other.node) < seen_by(catalog, &claim.node);
        claim.movable
            && other.movable
            && other.node != claim.node
            && (!is_vouched_for(volume, other, serial) || has_seen_less)
    };
    let claims = catalog.claims_of(&claim.consumer).into_iter().filter(|(volume, other)| is_earlier(volume, other));
    let earlier: Vec<(VolumeId, Serial)> = claims.map(|(volume, other)| (volume.id, other.serial)).collect();
    let in_line = catalog.queued_for(&claim.consumer).filter(|it| claim.movable && it.mount_request.node.is_none());
    for queued in in_line.map(|queued| queued.id).collect::<Vec<_>>() {
        journal.delete(Key::Queued(queued));
    }
    for (id, serial) in earlier {
        let Some(mut volume) = journal.catalog().volume(id).map(|volume| Volume::clone(volume)) else { continue };
        volume.claims.iter_mut().filter(|it| it.serial == serial).for_each(|it| claims::release(journal, it));
        journal.put_volume(volume);
    }
}

/// Ends an accepted restore once every node has had its say. `unchecked` holds the volumes that are still to be looked
/// at. False if there is no step to take.
pub(super) fn step(journal: &mut Journal, unchecked: &mut Option<Vec<VolumeId>>) -> bool {
    let catalog = journal.catalog();
    let Some(restore) = catalog.open_restore().filter(|it| it.phase == RestorePhase::Accepted).cloned() else {
        return false;
    };
    if !catalog.presences().all(|it| restore.settled.contains(&it.name)) || !silent_nodes(catalog).is_empty() {
        return false;
    }
    let Some(id) = unchecked.get_or_insert_with(|| catalog.unfinished().collect()).pop() else {
        *unchecked = None;
        put(journal, EtcdRestore { phase: RestorePhase::Done, ..EtcdRestore::clone(&restore) });
        return true;
    };
    if let Some(mut volume) = catalog.volume(id).map(|volume| Volume::clone(volume)) {
        // It may have been attached or detached since the backup.
        let in_doubt = volume.attachments.iter_mut().filter(|it| it.serial != restore.serial && it.csi_node.is_some());
        in_doubt.for_each(|attachment| attachment.attach = Effect::Unknown);
        // What the ops' senders have reported is as old as the backup.
        let is_of_attachment = |op: &ControllerOp| matches!(op.op_kind, OpKind::Attach(_) | OpKind::Detach(_));
        volume.lifecycle.controller_ops.retain(|op| !is_of_attachment(op));
        journal.put_volume(volume);
    }
    true
}

/// Whether the claim's node has said, during the restore with this serial, that it has the volume up.
fn is_vouched_for(volume: &Volume, claim: &Claim, serial: Serial) -> bool {
    volume.attachment(&claim.node).is_some_and(|attachment| attachment.serial == serial)
}
