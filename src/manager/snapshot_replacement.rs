//! Replaces a snapshot by a new one. The new one has a name of its own until it is ready, and then the two swap.

use super::journal::Journal;
use super::reasons::{self, Refusal};
use super::{csi_names, snapshots};
use crate::model::{Accepted, Goal, NewSnapshot, Phase, RecordId, Snapshot, SnapshotName, WallTime, suffixed_name};

pub fn replace(
    journal: &mut Journal,
    prefix: Option<&str>,
    asked: NewSnapshot,
    now: WallTime,
) -> Result<Accepted, Refusal> {
    let Some(old) = journal.catalog().snapshot_named(asked.name.as_str()).cloned() else {
        return snapshots::create(journal, prefix, asked, now);
    };
    if old.protected {
        return Err(Refusal::Protected(journal.catalog().title(old.id)));
    }
    // A slip of the name must not cost another volume its snapshot.
    if old.name != asked.name || !snapshots::is_of_same_volumes(journal.catalog(), &old, &asked) {
        return Err(Refusal::SnapshotNameTaken(asked.name, old));
    }
    let id = journal.new_id();
    let catalog = journal.catalog();
    if let Some(under_way) = catalog.dependents(old.id).find_map(|id| catalog.snapshot(id)) {
        return match under_way.params == asked.params {
            true => Ok(reasons::awaiting(Goal::Ready(under_way.id))),
            false => Err(Refusal::IsSourceOf(catalog.title(old.id), vec![catalog.title(under_way.id)])),
        };
    }
    let name = aside(&asked.name, id)?;
    let mut new = snapshots::new_snapshot(catalog, prefix, id, NewSnapshot { name, ..asked })?;
    new.lifecycle.csi_name = csi_names::for_snapshot(prefix, &old.name, id);
    new.replaces = Some(Box::new((old.id, old.name.clone())));
    journal.put_snapshot(new);
    Ok(reasons::awaiting(Goal::Ready(id)))
}

fn aside(name: &SnapshotName, id: RecordId) -> Result<SnapshotName, Refusal> {
    suffixed_name(name.as_str(), &format!(".{id}")).map_err(Refusal::Invalid)
}

pub fn reconcile(journal: &mut Journal, id: RecordId) {
    let Some(new) = journal.catalog().snapshot(id).filter(|it| it.lifecycle.phase != Phase::Creating) else { return };
    let Some((old, name)) = new.replaces.as_deref().cloned() else { return };
    let mut new = Snapshot { replaces: None, ..Snapshot::clone(new) };
    match new.lifecycle.phase {
        Phase::Failed => return snapshots::discard_failed(journal, new, name),
        Phase::Ready => {
            set_aside(journal, old);
            if journal.catalog().snapshot_named(name.as_str()).is_none() {
                new.name = name;
            }
        }
        Phase::Creating | Phase::Deleting => {}
    }
    journal.put_snapshot(new);
}

/// Frees its name. It goes once nobody reads it.
fn set_aside(journal: &mut Journal, id: RecordId) {
    let Some(old) = journal.catalog().snapshot(id) else { return };
    if let Ok(name) = aside(&old.name, id) {
        journal.put_snapshot(Snapshot { name, temporary: !old.protected, run: None, ..Snapshot::clone(old) });
    }
}
