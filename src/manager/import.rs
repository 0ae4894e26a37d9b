//! Takes in a record from a machine that ran on its own, as it is.

use std::sync::Arc;

use super::catalog::Catalog;
use super::journal::Journal;
use super::reasons::{Refusal, Title};
use crate::limits;
use crate::model::{Accepted, Imported, Record};

/// A schedule has no id, so one of the same name and settings counts as the same.
pub fn is_there(catalog: &Catalog, record: &Imported) -> bool {
    match record {
        Imported::Volume(volume) => catalog.volume(volume.id).is_some(),
        Imported::Snapshot(snapshot) => catalog.snapshot(snapshot.id).is_some(),
        Imported::Schedule(schedule) => catalog.schedule(&schedule.name).is_some_and(|it| it.spec == schedule.spec),
    }
}

/// A record that is there already passes, so that an import can be repeated.
pub fn check(catalog: &Catalog, record: &Imported) -> Result<(), Refusal> {
    if is_there(catalog, record) {
        return Ok(());
    }
    let rival = match record {
        Imported::Volume(_) if catalog.volume_count() >= limits::VOLUMES => return Err(Refusal::TooManyVolumes),
        Imported::Snapshot(_) if catalog.snapshot_count() >= limits::SNAPSHOTS => {
            return Err(Refusal::TooManySnapshots);
        }
        Imported::Schedule(_) if catalog.schedules_after("").count() >= limits::SCHEDULES => {
            return Err(Refusal::TooManySchedules);
        }
        Imported::Schedule(schedule) if catalog.schedule(&schedule.name).is_some() => {
            return Err(Refusal::ImportedScheduleClashes(schedule.name.clone()));
        }
        Imported::Schedule(_) => None,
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
    if !is_there(journal.catalog(), &record) {
        match record {
            Imported::Volume(volume) => journal.put_volume(*volume),
            Imported::Snapshot(snapshot) => journal.put(Record::Snapshot(Arc::from(snapshot))),
            Imported::Schedule(schedule) => journal.put(Record::Schedule(Arc::from(schedule))),
        }
    }
    Ok(Accepted::default())
}
