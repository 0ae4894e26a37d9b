//! Gives the creates that a plugin did not implement another go when it returns, perhaps as a later version.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::catalog::Catalog;
use super::journal::Journal;
use crate::model::{Lifecycle, PluginName, Presence, Record, RecordId, Snapshot, Volume};

#[derive(Default)]
pub struct Unimplemented {
    due: BTreeSet<RecordId>,
}

impl Unimplemented {
    /// Takes a node's presence before the catalog does.
    pub fn handle_presence(&mut self, catalog: &Catalog, new: &Presence) {
        let old = catalog.presence(&new.name).filter(|old| old.session == new.session);
        let info = |presence: &Presence, plugin| presence.plugins.get(plugin)?.plugin_info.clone();
        let has_returned =
            |plugin| info(new, plugin).is_some() && info(new, plugin) != old.and_then(|it| info(it, plugin));
        let returned: Vec<&PluginName> = new.plugins.keys().filter(|plugin| has_returned(*plugin)).collect();
        if returned.is_empty() {
            return;
        }
        let volumes = catalog.volumes_after("").map(|it| (it.id, &it.spec.plugin, &it.lifecycle));
        let snapshots = catalog.snapshots_after("").map(|it| (it.id, &it.plugin, &it.lifecycle));
        let waiting = volumes.chain(snapshots).filter(|(_, plugin, it)| awaits_return(it) && returned.contains(plugin));
        self.due.extend(waiting.map(|(id, ..)| id));
    }

    /// False if there was none.
    pub fn retry_one(&mut self, journal: &mut Journal) -> bool {
        let Some(id) = self.due.pop_first() else { return false };
        let catalog = journal.catalog();
        if let Some(volume) = catalog.volume(id).filter(|volume| awaits_return(&volume.lifecycle)) {
            let mut volume = Volume::clone(volume);
            volume.lifecycle.try_again();
            journal.put_volume(volume);
        } else if let Some(snapshot) = catalog.snapshot(id).filter(|snapshot| awaits_return(&snapshot.lifecycle)) {
            let mut snapshot = Snapshot::clone(snapshot);
            snapshot.lifecycle.try_again();
            journal.put(Record::Snapshot(Arc::new(snapshot)));
        }
        true
    }
}

fn awaits_return(lifecycle: &Lifecycle) -> bool {
    lifecycle.failure.as_ref().is_some_and(|it| it.failure.is_unimplemented())
}
