//! The calls that make and remove snapshots and groups of them.

use std::collections::HashMap;

use grpcio::RpcStatusCode;

use super::busy::Use;
use super::fault::{PluginError, Result, fault};
use super::id::Id;
use super::params::SnapshotParams;
use super::plugin::{Plugin, required, required_name};
use super::record::Record;
use super::shelf::{Item, Kind, MEMBER_SEPARATOR, Place};
use super::size::signed;
use super::space::Space;
use super::{copy, files, params, rewrites};
use crate::limits::SNAPSHOT_MEMBERS;
use crate::proto::csi::*;

pub fn create(plugin: &Plugin, request: CreateSnapshotRequest) -> Result<CreateSnapshotResponse> {
    let volume = required("source_volume_id", &request.source_volume_id)?.to_owned();
    let made = ensure(plugin, Kind::Snapshot, &request.name, &[volume], request.parameters)?;
    Ok(CreateSnapshotResponse { snapshot: made.first().map(describe).into(), ..Default::default() })
}

pub fn create_group(
    plugin: &Plugin,
    request: CreateVolumeGroupSnapshotRequest,
) -> Result<CreateVolumeGroupSnapshotResponse> {
    let volumes = &request.source_volume_ids;
    if !(1..=SNAPSHOT_MEMBERS).contains(&volumes.len()) || has_repeats(volumes) {
        return Err(fault!(INVALID_ARGUMENT, "a group snapshot takes 1 to {SNAPSHOT_MEMBERS} different volumes"));
    }
    let made = ensure(plugin, Kind::Group, &request.name, volumes, request.parameters)?;
    Ok(CreateVolumeGroupSnapshotResponse { group_snapshot: describe_group(&made).into(), ..Default::default() })
}

/// The snapshots of `volumes` that go by `name`, cut now unless an earlier call did.
fn ensure(
    plugin: &Plugin,
    kind: Kind,
    name: &str,
    volumes: &[String],
    params: HashMap<String, String>,
) -> Result<Vec<Item>> {
    let id = Id::for_name(required_name(name)?);
    let params = SnapshotParams::parse(&params::ordered(params))?;
    let place = plugin.shelf.place(kind, &id);
    let _hold = plugin.busy.hold(&place.0, Use::Change)?;
    if files::exists(&place.0)? {
        plugin.shelf.settle(kind)?;
    } else {
        cut(plugin, kind, &id, name, volumes, &params).map_err(|fault| match fault.code {
            // CSI's code for a snapshot that does not fit.
            RpcStatusCode::OUT_OF_RANGE => PluginError { code: RpcStatusCode::RESOURCE_EXHAUSTED, ..fault },
            _ => fault,
        })?;
    }

    let made = match kind {
        Kind::Group => members(plugin, id.as_str())?,
        _ => vec![plugin.shelf.get(kind, id.as_str())?],
    };
    let as_asked = |Item { record, .. }: &Item| {
        record.name == name && record.source_volume.as_ref().is_some_and(|source| volumes.contains(source))
    };
    if made.len() == volumes.len() && made.iter().all(as_asked) {
        return Ok(made);
    }
    Err(fault!(ALREADY_EXISTS, "a {} named {name:?} exists, but has another source", kind.noun()))
}

fn cut(plugin: &Plugin, kind: Kind, id: &Id, name: &str, volumes: &[String], asked: &SnapshotParams) -> Result<()> {
    let taken = volumes.iter().map(|id| plugin.take(Kind::Volume, id, Use::Change)).collect::<Result<Vec<_>>>()?;
    taken.iter().try_for_each(|(source, _hold)| source.refuse_view("have a snapshot"))?;
    Space::of(&plugin.shelf.root)?.require(0)?;
    let blank = Record::new(name);
    plugin.shelf.build(kind, id, &mut |draft| {
        let place = |number: usize| match kind {
            Kind::Group => Place(draft.0.join(number.to_string())),
            _ => Place(draft.0.clone()),
        };
        let places: Vec<Place> = (0..taken.len()).map(place).collect();
        places.iter().try_for_each(|place| files::ensure_dir(&place.0))?;
        let pairs: Vec<(&Item, &Place)> = taken.iter().map(|(source, _hold)| source).zip(&places).collect();
        let copies = copy::copy_all(&plugin.freezer, &pairs, asked.max_pause)?;
        if asked.keep_reserve && copies.are_reflinks {
            rewrites::require_room(&plugin.shelf, &pairs)?;
        }
        pairs.iter().zip(copies.were_frozen).try_for_each(|((source, place), was_frozen)| {
            let Record { backing, size_bytes, filesystem_bytes, ownership_owed, .. } = source.record;
            let source_volume = Some(source.id.clone());
            let params = [(params::THIN.into(), source.record.is_thin()?.to_string())].into();
            let of_source = Record { backing, size_bytes, filesystem_bytes, ownership_owed, ..blank.clone() };
            Record { source_volume, params, was_frozen, ..of_source }.save(&place.0)
        })
    })
}

pub fn get(plugin: &Plugin, request: GetSnapshotRequest) -> Result<GetSnapshotResponse> {
    let item = plugin.shelf.get(Kind::Snapshot, required("snapshot_id", &request.snapshot_id)?)?;
    Ok(GetSnapshotResponse { snapshot: Some(describe(&item)).into(), ..Default::default() })
}

pub fn get_group(plugin: &Plugin, request: GetVolumeGroupSnapshotRequest) -> Result<GetVolumeGroupSnapshotResponse> {
    let id = required("group_snapshot_id", &request.group_snapshot_id)?;
    let group = describe_group(&members(plugin, id)?).ok_or_else(|| fault!(NOT_FOUND, "there is no group {id:?}"))?;
    require_same_members(&plugin.shelf.members(id)?, &request.snapshot_ids)?;
    Ok(GetVolumeGroupSnapshotResponse { group_snapshot: Some(group).into(), ..Default::default() })
}

pub fn delete(plugin: &Plugin, request: DeleteSnapshotRequest) -> Result<DeleteSnapshotResponse> {
    let id = required("snapshot_id", &request.snapshot_id)?;
    if let Some(id) = Id::parse(id) {
        remove(plugin, Kind::Snapshot, &id)?;
    } else if plugin.shelf.find(Kind::Snapshot, id)?.is_some() {
        return Err(fault!(INVALID_ARGUMENT, "the snapshot {id} is part of a group; remove the group"));
    }
    Ok(Default::default())
}

pub fn delete_group(
    plugin: &Plugin,
    request: DeleteVolumeGroupSnapshotRequest,
) -> Result<DeleteVolumeGroupSnapshotResponse> {
    if let Some(id) = Id::parse(required("group_snapshot_id", &request.group_snapshot_id)?) {
        let members = plugin.shelf.members(id.as_str())?;
        require_same_members(&members, &request.snapshot_ids)?;
        // A restore holds the member that it reads.
        let places = members.iter().filter_map(|member| plugin.shelf.locate(Kind::Snapshot, member));
        let _holds = places.map(|place| plugin.busy.hold(&place.0, Use::Change)).collect::<Result<Vec<_>>>()?;
        remove(plugin, Kind::Group, &id)?;
    }
    Ok(Default::default())
}

fn remove(plugin: &Plugin, kind: Kind, id: &Id) -> Result<()> {
    let _hold = plugin.busy.hold(&plugin.shelf.place(kind, id).0, Use::Change)?;
    plugin.shelf.remove(kind, id)
}

fn members(plugin: &Plugin, group: &str) -> Result<Vec<Item>> {
    plugin.shelf.members(group)?.iter().map(|id| plugin.shelf.get(Kind::Snapshot, id)).collect()
}

fn require_same_members(members: &[String], given: &[String]) -> Result<()> {
    if members.is_empty() || (members.len() == given.len() && members.iter().all(|member| given.contains(member))) {
        return Ok(());
    }
    Err(fault!(INVALID_ARGUMENT, "snapshot_ids must be exactly the {} members of the group", members.len()))
}

fn has_repeats(ids: &[String]) -> bool {
    ids.iter().enumerate().any(|(index, id)| ids.iter().take(index).any(|earlier| earlier == id))
}

pub fn describe(Item { id, record, .. }: &Item) -> Snapshot {
    let mut snapshot = Snapshot {
        snapshot_id: id.clone(),
        size_bytes: signed(record.size_bytes),
        source_volume_id: record.source_volume.clone().unwrap_or_default(),
        group_snapshot_id: id.split_once(MEMBER_SEPARATOR).map_or("", |(group, _)| group).to_owned(),
        ready_to_use: true,
        ..Snapshot::new()
    };
    snapshot.creation_time.mut_or_insert_default().seconds = signed(record.created);
    snapshot
}

fn describe_group(members: &[Item]) -> Option<VolumeGroupSnapshot> {
    let Snapshot { group_snapshot_id, creation_time, .. } = describe(members.first()?);
    let snapshots = members.iter().map(describe).collect();
    Some(VolumeGroupSnapshot { group_snapshot_id, creation_time, snapshots, ready_to_use: true, ..Default::default() })
}
