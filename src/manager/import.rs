//! Takes in a record from a machine that ran on its own, as it is.

use std::sync::Arc;

use super::catalog::Catalog;
use super::journal::Journal;
use super::reasons::{Refusal, Title};
use crate::limits;
use crate::model::{Accepted, Imported, Record};

/// A record that is there already passes, so that an import can be repeated.
pub fn check(catalog: &Catalog, record: &Imported) -> Result<(), Refusal> {
    if catalog.lifecycle(record.id()).is_some() {
        return Ok(());
    }
    let rival = match record {
        Imported::Volume(_) if catalog.volume_count() >= limits::VOLUMES => return Err(Refusal::TooManyVolumes),
        Imported::Snapshot(_) if catalog.snapshot_count() >= limits::SNAPSHOTS => {
            return Err(Refusal::TooManySnapshots);
        }
        Imported::Volume(volume) => {
            let mut same_id = volume.external_id().into_iter().flat_map(|id| catalog.volumes_with_external_id(id));
            let same_data = same_id
                .find(|other| other.spec.plugin == volume.spec.plugin && other.lifecycle.home == volume.lifecycle.home);
            catalog.volume_like(&volume.name).or(same_data).map(|other| Title::Volume(other.name.clone()))
        }
        Imported::Snapshot(snapshot) => {
            let members = snapshot.members.iter().map(|member| snapshot.member_name(member));
            let mut names = members.chain([snapshot.name.to_string()]);
            names.find_map(|name| catalog.snapshot_named(&name)).map(|other| Title::Snapshot(other.name.clone()))
        }
    };
    rival.map_or(Ok(()), |rival| Err(Refusal::ImportClashes(rival)))
}

pub(super) fn import(journal: &mut Journal, record: Imported) -> Result<Accepted, Refusal> {
    check(journal.catalog(), &record)?;
    if journal.catalog().lifecycle(record.id()).is_none() {
        match record {
            Imported::Volume(volume) => journal.put_volume(*volume),
            Imported::Snapshot(snapshot) => journal.put(Record::Snapshot(Arc::from(snapshot))),
        }
    }
    Ok(Accepted::default())
}
