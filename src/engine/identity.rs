//! Settles who this agent is, and refuses a config that would orphan what its state holds.

use super::input::Setup;
use super::reasons::StartError;
use crate::model::{Identity, Random, Record, Unknown};

pub fn stored(records: &[Record]) -> Option<&Identity> {
    records.iter().find_map(|record| if let Record::Identity(identity) = record { Some(&**identity) } else { None })
}

pub fn renew(stored: Option<&Identity>, setup: &Setup, random: &mut Random) -> Result<Identity, StartError> {
    let mut identity = stored.cloned().unwrap_or_else(|| Identity {
        node: setup.node.clone().unwrap_or_else(|| setup.host_name.clone()),
        machine: random.id(),
        boot: String::new(),
        data_marker: None,
        pool_markers: Default::default(),
        cluster: None,
        unknown: Unknown::new(),
    });
    let holds = |kind: fn(&Record) -> bool| setup.records.iter().any(kind);
    if let Some(name) = setup.node.as_ref().filter(|name| **name != identity.node) {
        if holds(is_claim) {
            return Err(StartError::Renamed { old: identity.node, new: name.clone() });
        }
        identity.node = name.clone();
    }
    if setup.cluster.as_ref().is_some_and(|cluster| !cluster.import_volumes) && holds(is_managed) {
        return Err(StartError::HasOwnVolumes);
    }
    if setup.cluster.is_none() && identity.cluster.is_some() && holds(is_managed) {
        return Err(StartError::HalfImported);
    }
    if setup.cluster.is_none() && identity.cluster.take().is_some() && holds(is_up) {
        return Err(StartError::HasClusterVolumes);
    }
    identity.boot.clone_from(&setup.survey.boot);
    Ok(identity)
}

fn is_claim(record: &Record) -> bool {
    match record {
        Record::Volume(volume) => !(volume.claims.is_empty() && volume.attachments.is_empty()),
        other => matches!(other, Record::Queued(_) | Record::Mount(_)),
    }
}

fn is_managed(record: &Record) -> bool {
    matches!(record, Record::Volume(_) | Record::Snapshot(_) | Record::Schedule(_) | Record::Queued(_))
}

fn is_up(record: &Record) -> bool {
    matches!(record, Record::Mount(mount_record) if mount_record.staging.is_some() || !mount_record.targets.is_empty())
}
