//! Gives the node those records that concern it.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::manager::Catalog;
use crate::model::{ConsumerName, Key, NodeName, RecordId, Standing};
use crate::node::{Node, Subject};

#[derive(Default)]
pub struct Assignments {
    /// The consumer of each queued mount request, which must still be known once its record is gone.
    in_line: BTreeMap<RecordId, ConsumerName>,
}

impl Assignments {
    /// The first reading. Whatever the node has up beyond these records is left over.
    pub fn assign_all(&mut self, catalog: &Catalog, node: &mut Node) {
        let records = catalog.unfinished().map(Key::Volume).chain(catalog.line(0).map(|it| Key::Queued(it.id)));
        for key in records.chain([Key::Node(node.machine().name.clone())]) {
            self.assign(catalog, node, &key);
        }
        node.mark_synced();
    }

    pub fn assign(&mut self, catalog: &Catalog, node: &mut Node, key: &Key) {
        let here = &node.machine().name;
        match key {
            Key::Volume(id) | Key::Snapshot(id) => node.assign(*id, subject(catalog, *id, here)),
            Key::Queued(id) => {
                let consumer = match catalog.queued(*id) {
                    Some(queued) => {
                        Some(self.in_line.entry(*id).or_insert(queued.mount_request.consumer.clone()).clone())
                    }
                    None => self.in_line.remove(id),
                };
                if let Some(consumer) = consumer {
                    let waits = catalog
                        .queued_for(&consumer)
                        .any(|it| it.mount_request.node.as_ref().is_none_or(|on| on == here));
                    node.set_in_line(&consumer, waits);
                }
            }
            Key::Node(name) if name == here => {
                node.set_fence(catalog.node(name).filter(|record| record.is_fenced()).and_then(|record| record.fence));
                // Its leftovers have failed for as long as it was cut from the storage.
                if catalog.standing(name) == Standing::Returning {
                    node.try_everything_again();
                }
            }
            _ => {}
        }
    }
}

fn subject(catalog: &Catalog, id: RecordId, node: &NodeName) -> Option<Subject> {
    match (catalog.volume(id), catalog.snapshot(id)) {
        (Some(volume), _) => volume.concerns(node).then(|| Subject::Volume(Arc::clone(volume))),
        (_, Some(snapshot)) => snapshot.concerns(node).then(|| Subject::Snapshot(Arc::clone(snapshot))),
        (None, None) => None,
    }
}
