//! Gives a volume another name. Its plugin is not told: only berth knows it by that name.

use std::sync::Arc;

use super::journal::Journal;
use super::reasons::{self, Note, Refusal};
use super::{csi_names, lifecycle};
use crate::model::{Accepted, Phase, Record, Schedule, VolumeName};

pub fn rename(
    journal: &mut Journal,
    prefix: Option<&str>,
    name: VolumeName,
    new: VolumeName,
) -> Result<Accepted, Refusal> {
    let catalog = journal.catalog();
    let Some(mut volume) = catalog.copy_of(&name) else {
        return match catalog.volume_named(&new) {
            Some(renamed) if renamed.renamed_from.as_ref() == Some(&name) => {
                Ok(reasons::nothing_to_do(Note::Renamed(new)))
            }
            _ => Err(Refusal::NoSuchVolume(name)),
        };
    };
    if name == new {
        return Ok(reasons::nothing_to_do(Note::Renamed(new)));
    }
    if let Some(other) = catalog.volume_like(&new).filter(|other| other.id != volume.id) {
        return Err(Refusal::VolumeNameTaken(other.name.clone()));
    }
    if !volume.claims.is_empty() {
        return Err(Refusal::Claimed(name, volume.claims));
    }
    lifecycle::check_steady(catalog, &volume)?;
    if volume.lifecycle.phase != Phase::Ready {
        return Err(Refusal::Unchangeable(name, volume.lifecycle.phase));
    }
    if !volume.attachments.is_empty() {
        return Err(Refusal::ChangeUnderWay(name));
    }
    let schedules = catalog.schedules_after("").filter(|schedule| schedule.spec.volumes.contains(&name));
    let schedules: Vec<Schedule> = schedules.map(|schedule| Schedule::clone(schedule)).collect();
    if schedules.iter().any(|schedule| !schedule.declared_by.is_empty()) {
        return Err(Refusal::Declared(name));
    }

    for mut schedule in schedules {
        schedule.spec.volumes.retain(|volume| *volume != new);
        schedule.spec.volumes.iter_mut().filter(|volume| **volume == name).for_each(|volume| *volume = new.clone());
        journal.put(Record::Schedule(Arc::new(schedule)));
    }
    let note = csi_names::is_found_again(prefix, &volume).then(|| Note::NameFindsOldData(name.clone(), new.clone()));
    volume.name = new;
    volume.renamed_from = Some(name);
    journal.put_volume(volume);
    Ok(note.map(reasons::nothing_to_do).unwrap_or_default())
}
