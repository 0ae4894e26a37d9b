//! `berth state accept`: makes records that are older than the machine the ones to go on with.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use serde::Serialize;

use super::data_dir::{self, Expected, Verdict};
use super::live_mounts::LiveMounts;
use super::opening::lock_run_dir;
use super::process;
use super::staleness::{DATA_WAIT_OFFLINE, Evidence, Sign};
use crate::config::Config;
use crate::model::{Change, Id, Identity, Key, Phase, Record, Unknown, Volume, VolumeId};
use crate::store::{Copies, Locked, Loss};

type Records = BTreeMap<Key, Record>;

/// What was accepted, and what has become of the volumes.
#[derive(Default, Serialize)]
pub struct Acceptance {
    /// Why the records were refused. If this is empty, nothing was changed.
    pub reasons: Vec<String>,
    /// The names of volumes that are mounted, and whose latest records were taken from `run_dir`.
    pub mounted: Vec<String>,
    /// Older records that had the name or the storage of one of those, or were about to delete their data.
    pub dropped: Vec<String>,
    /// The external ids of the built-in plugin's volumes that no record knows.
    pub unknown: Vec<String>,
    /// The external ids of those that have a record and no data.
    pub missing: Vec<String>,
}

pub fn accept_state(config: &Config) -> Result<Acceptance, String> {
    let locked = Locked::take(&config.state_dir)?;
    let _run_lock = lock_run_dir(&config.run_dir)?;
    let evidence = Evidence::gather(config, DATA_WAIT_OFFLINE)?;
    let contents = locked.contents();
    let expected = Expected::by(&contents.records, contents.local_count(), config);
    let signs = evidence.signs(contents, &expected);
    if signs.is_empty() {
        return Ok(Acceptance::default());
    }

    let before: Records = contents.records.iter().map(|record| (record.key(), record.clone())).collect();
    let mut records = before.clone();
    let copies = Copies::within(&config.run_dir);
    let adopted = adopt(&mut records, &copies.records(), &evidence.mounts);
    let dropped = drop_harmful(&mut records, &adopted);
    let data = evidence.data.as_ref().filter(|(_, stored)| expected.judge(stored) != Verdict::Absent);
    let marker = data.and_then(|(_, stored)| stored.marker.clone());
    let after: Vec<Record> = records.values().cloned().collect();
    refuse_unknown(&evidence.mounts.unknown_to(&after))?;
    settle_identity(&mut records, marker.clone(), config)?;

    let beside = if let Some(Loss::Behind(count)) = contents.loss { Some(count) } else { None };
    let highest = beside.iter().chain(&evidence.run_count).map(|count| count.changes).max().unwrap_or(0);
    let highest_local = data.and_then(|(_, stored)| stored.count).map_or(0, |count| count.changes);
    let (mut database, _) = locked.open()?;
    database.supersede(&changes(&before, &records), highest, highest_local).map_err(|error| error.reason)?;
    let (count, local_count) = (database.count(), database.local_count());
    database.close();

    let after: Vec<Record> = records.into_values().collect();
    copies.reset(&after, count).map_err(|error| format!("cannot write in {}: {error}", config.run_dir.display()))?;
    let reasons = signs.iter().map(Sign::describe).collect();
    let mounted = adopted.iter().map(|volume| volume.name.to_string()).collect();
    let mut acceptance = Acceptance { reasons, mounted, dropped, ..Acceptance::default() };
    if let Some((dir, stored)) = data {
        let expected = Expected::by(&after, local_count, config);
        acceptance.unknown = expected.unknown(stored);
        acceptance.missing = expected.missing(stored);
        if let Some(marker) = &marker {
            data_dir::write_count(dir, marker, local_count).map_err(|error| {
                format!("cannot write in {}: {error}. Repair that disk, and run this again", dir.display())
            })?;
        }
    }
    Ok(acceptance)
}

fn changes(before: &Records, after: &Records) -> Vec<Change> {
    let gone = before.keys().filter(|key| !after.contains_key(key)).cloned().map(Change::Delete);
    let new = after.values().filter(|record| before.get(&record.key()) != Some(record)).cloned().map(Change::Put);
    gone.chain(new).collect()
}

/// Takes the latest records of every mounted volume from `copies`, so that its consumers keep their claims. Gives
/// those volumes.
fn adopt(records: &mut Records, copies: &[Record], mounts: &LiveMounts) -> Vec<Arc<Volume>> {
    let mounted = |copy: &Record| match copy {
        Record::Mount(mount_record) if mounts.shows(mount_record) => Some(mount_record.volume),
        _ => None,
    };
    let adopted: BTreeSet<VolumeId> = copies.iter().filter_map(mounted).collect();
    let mut volumes = Vec::new();
    for copy in copies {
        if let Record::Volume(volume) = copy
            && adopted.contains(&volume.id)
        {
            volumes.push(volume.clone());
            records.insert(copy.key(), copy.clone());
        }
    }
    for copy in copies {
        let belongs = match copy {
            Record::Mount(mount_record) => adopted.contains(&mount_record.volume),
            Record::Started(started) => started.volumes.iter().all(|volume| adopted.contains(volume)),
            // The claims name the node.
            Record::Identity(_) => true,
            Record::Paused(_) => true,
            _ => false,
        };
        if belongs && !adopted.is_empty() {
            records.insert(copy.key(), copy.clone());
        }
    }
    volumes.sort_by(|one, other| one.name.cmp(&other.name));
    volumes
}

/// Drops the old records that could hide or delete later data, and gives the name and external id of each. One may
/// have the name or the storage of an adopted volume. Another may be deleting what has been made again since.
fn drop_harmful(records: &mut Records, adopted: &[Arc<Volume>]) -> Vec<String> {
    let name = |volume: &Volume| volume.name.as_str().to_ascii_lowercase();
    let storage = |volume: &Volume| Some((volume.spec.plugin.clone(), volume.external_id()?.clone()));
    let ids: BTreeSet<_> = adopted.iter().map(|volume| volume.id).collect();
    let names: BTreeSet<_> = adopted.iter().map(|volume| name(volume)).collect();
    let storages: BTreeSet<_> = adopted.iter().filter_map(|volume| storage(volume)).collect();
    let mut dropped = BTreeMap::new();
    for record in records.values() {
        let Record::Volume(old) = record else { continue };
        let clashes = names.contains(&name(old)) || storage(old).is_some_and(|it| storages.contains(&it));
        let deletes = old.lifecycle.phase == Phase::Deleting && !old.lifecycle.forget;
        if (clashes || deletes) && !ids.contains(&old.id) {
            let external_id = old.external_id().map_or("no external id".into(), ToString::to_string);
            dropped.insert(old.id, format!("{} ({external_id})", old.name));
        }
    }
    for id in dropped.keys() {
        records.remove(&Key::Volume(*id));
        records.remove(&Key::Mount(*id));
    }
    dropped.into_values().collect()
}

/// With no record of a mount, berth could detach or delete the volume under its user.
fn refuse_unknown(points: &[PathBuf]) -> Result<(), String> {
    if points.is_empty() {
        return Ok(());
    }
    let commands: String = points.iter().map(|point| format!("\n  umount {}", point.display())).collect();
    Err(format!(
        "some volumes are mounted that neither the state nor run_dir has a record of, so berth could not keep them \
         from being deleted. Nothing was changed. Stop their users, reboot or unmount them, and run this again:{commands}"
    ))
}

/// Records that name the data directory's marker have taken that directory up.
fn settle_identity(records: &mut Records, marker: Option<String>, config: &Config) -> Result<(), String> {
    let mut identity = match records.get(&Key::Identity) {
        Some(Record::Identity(identity)) => Identity::clone(identity),
        _ => Identity {
            node: config.node.clone().map_or_else(process::host_name, Ok)?,
            machine: Id(process::random()?),
            boot: String::new(),
            data_marker: None,
            pool_markers: Default::default(),
            cluster: None,
            unknown: Unknown::new(),
        },
    };
    identity.data_marker = identity.data_marker.or(marker);
    records.insert(Key::Identity, Record::Identity(Arc::new(identity)));
    Ok(())
}
