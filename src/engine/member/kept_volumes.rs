//! A copy, on this node's disk, of the record of each volume that it has up.
//!
//! After a restore of etcd, the copy may be all that is left of a volume that was made or moved since the backup.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::manager::Catalog;
use crate::model::{Attachment, AttachmentState, Change, Key, Record, Volume, VolumeId};
use crate::node::Node;

pub struct KeptVolumes {
    /// The last agent's copies, until the node has its assignments.
    inherited: BTreeMap<VolumeId, Arc<Volume>>,
    /// Volumes whose mount record has changed since the last commit.
    unstored: BTreeSet<VolumeId>,
}

impl KeptVolumes {
    pub fn new(records: &[Record]) -> Self {
        let copy = |it: &Record| if let Record::KeptVolume(it) = it { Some((it.id, Arc::clone(it))) } else { None };
        Self { inherited: records.iter().filter_map(copy).collect(), unstored: BTreeSet::new() }
    }

    /// The node has been given its assignments.
    pub fn synced(&mut self, node: &Node) {
        let inherited = std::mem::take(&mut self.inherited);
        let up = node.attachments().map(|(volume, _)| volume);
        self.unstored.extend(up.chain(inherited.keys().copied()).filter(|id| inherited.get(id) != node.volume(*id)));
    }

    pub fn follow(&mut self, node: &Node) {
        self.unstored.extend(node.unsaved_volumes());
    }

    pub fn changes(&self, node: &Node) -> impl Iterator<Item = Change> {
        self.unstored.iter().filter_map(|id| match node.attachment(*id) {
            Some(_) => Some(Change::Put(Record::KeptVolume(Arc::clone(node.volume(*id)?)))),
            None => Some(Change::Delete(Key::KeptVolume(*id))),
        })
    }

    pub fn stored(&mut self) {
        self.unstored.clear();
    }

    /// The volumes that the node has up, each with only this node's claims and attachment.
    pub fn up<'a>(&'a self, node: &'a Node, catalog: &'a Catalog) -> impl Iterator<Item = Volume> {
        let here = &node.machine().name;
        // The array may have attached one that is not staged yet, or no longer.
        let assigned = node.reports().filter_map(|report| node.volume(report.subject));
        let unstaged = assigned.filter(|volume| node.attachment(volume.id).is_none());
        let attached = unstaged.filter_map(move |volume| Some((volume.id, volume.attachment(here)?.id)));
        node.attachments().chain(attached).filter_map(move |(id, attachment)| {
            let is_as_mounted = |it: &&Arc<Volume>| it.attachment(here).is_some_and(|it| it.id == attachment);
            let copy = node.volume(id).or(self.inherited.get(&id)).filter(is_as_mounted);
            let mut volume = Volume::clone(copy.or(catalog.volume(id))?);
            volume.claims.retain(|claim| claim.node == *here && copy.is_some());
            if copy.is_some() {
                volume.attachments.retain(|attachment| attachment.node == *here);
            } else {
                // Nothing says what it is up for. It is taken down, and until then it goes to no other node.
                let leaving = AttachmentState::PendingNodeUnpublish;
                volume.attachments = vec![Attachment::unknown(attachment, here.clone(), leaving)];
            }
            Some(volume)
        })
    }
}

/// Whether the node has a volume up under an attachment that the records do not have.
pub fn has_strays(node: &Node, catalog: &Catalog) -> bool {
    let here = &node.machine().name;
    node.attachments().any(|(id, attachment)| {
        // A volume that has no record at all may have been abandoned by the operator.
        let is_stray = |volume: &Arc<Volume>| volume.attachment(here).is_none_or(|it| it.id != attachment);
        catalog.volume(id).is_some_and(is_stray) && node.is_in_use(id)
    })
}
