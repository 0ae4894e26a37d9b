//! The controller's calls on snapshots and their groups.

use protobuf::MessageField;
use protobuf::well_known_types::timestamp::Timestamp;

use super::array::{self, State};
use super::{Answer, Code, Offer, Refusal, controller};
use crate::proto::csi::*;

/// 2001-09-09T01:46:40Z.
const CUT_AT: i64 = 1_000_000_000;

/// Makes a snapshot, or brings one a step nearer to being ready.
fn cut(state: &mut State, offer: &Offer, name: &str, source: &str, group: &str) -> Answer<Snapshot> {
    let id = format!("{source}@{name}");
    if !state.snapshots.contains_key(&id) {
        let volume = state.volume(source)?.clone();
        let shown = Snapshot {
            snapshot_id: id.clone(),
            source_volume_id: volume.id,
            size_bytes: volume.size,
            creation_time: MessageField::some(Timestamp { seconds: CUT_AT, ..Default::default() }),
            group_snapshot_id: group.into(),
            ..Default::default()
        };
        let data = state.allocate(Some(&volume.data));
        state.snapshots.insert(id.clone(), array::Snapshot { shown, data, delay: offer.snapshot_delay });
    }
    let snapshot = state.snapshots.get_mut(&id).unwrap();
    snapshot.shown.ready_to_use = snapshot.delay == 0;
    snapshot.delay = snapshot.delay.saturating_sub(1);
    Ok(snapshot.shown.clone())
}

fn matching(state: &State, is_wanted: impl Fn(&Snapshot) -> bool) -> Vec<Snapshot> {
    state.snapshots.values().map(|snapshot| snapshot.shown.clone()).filter(is_wanted).collect()
}

/// Its members come in no promised order.
fn group(state: &State, id: &str) -> MessageField<VolumeGroupSnapshot> {
    let snapshots: Vec<_> = matching(state, |snapshot| snapshot.group_snapshot_id == id).into_iter().rev().collect();
    let ready_to_use = snapshots.iter().all(|snapshot| snapshot.ready_to_use);
    MessageField::some(VolumeGroupSnapshot {
        group_snapshot_id: id.into(),
        snapshots,
        ready_to_use,
        ..Default::default()
    })
}

pub fn create(state: &mut State, offer: &Offer, request: CreateSnapshotRequest) -> Answer<CreateSnapshotResponse> {
    let snapshot = MessageField::some(cut(state, offer, &request.name, &request.source_volume_id, "")?);
    Ok(CreateSnapshotResponse { snapshot, ..Default::default() })
}

pub fn delete(state: &mut State, _: &Offer, request: DeleteSnapshotRequest) -> Answer<DeleteSnapshotResponse> {
    let removed = state.snapshots.remove(&request.snapshot_id);
    let alone = removed.is_none_or(|snapshot| snapshot.shown.group_snapshot_id.is_empty());
    state.demand(alone, "a member goes only with its group").map(|()| Default::default())
}

pub fn get(state: &mut State, _: &Offer, request: GetSnapshotRequest) -> Answer<GetSnapshotResponse> {
    let found = state.snapshots.get(&request.snapshot_id).ok_or(Refusal(Code::NOT_FOUND, "no such snapshot".into()))?;
    Ok(GetSnapshotResponse { snapshot: MessageField::some(found.shown.clone()), ..Default::default() })
}

pub fn list(state: &mut State, _: &Offer, request: ListSnapshotsRequest) -> Answer<ListSnapshotsResponse> {
    let passes = |filter: &str, value: &str| filter.is_empty() || filter == value;
    let found = matching(state, |snapshot| {
        passes(&request.snapshot_id, &snapshot.snapshot_id)
            && passes(&request.source_volume_id, &snapshot.source_volume_id)
    });
    let entry =
        |snapshot| list_snapshots_response::Entry { snapshot: MessageField::some(snapshot), ..Default::default() };
    let (entries, next_token) =
        controller::page(found.into_iter().map(entry).collect(), &request.starting_token, request.max_entries)?;
    Ok(ListSnapshotsResponse { entries, next_token, ..Default::default() })
}

pub fn group_capabilities(
    _: &mut State,
    _: &Offer,
    _: GroupControllerGetCapabilitiesRequest,
) -> Answer<GroupControllerGetCapabilitiesResponse> {
    use group_controller_service_capability::rpc::Type;
    let mut capability = GroupControllerServiceCapability::new();
    capability.mut_rpc().type_ = Type::CREATE_DELETE_GET_VOLUME_GROUP_SNAPSHOT.into();
    Ok(GroupControllerGetCapabilitiesResponse { capabilities: vec![capability], ..Default::default() })
}

pub fn create_group(
    state: &mut State,
    offer: &Offer,
    request: CreateVolumeGroupSnapshotRequest,
) -> Answer<CreateVolumeGroupSnapshotResponse> {
    let id = format!("set:{}", request.name);
    for source in &request.source_volume_ids {
        cut(state, offer, &request.name, source, &id)?;
    }
    Ok(CreateVolumeGroupSnapshotResponse { group_snapshot: group(state, &id), ..Default::default() })
}

pub fn get_group(
    state: &mut State,
    _: &Offer,
    request: GetVolumeGroupSnapshotRequest,
) -> Answer<GetVolumeGroupSnapshotResponse> {
    Ok(GetVolumeGroupSnapshotResponse {
        group_snapshot: group(state, &request.group_snapshot_id),
        ..Default::default()
    })
}

pub fn delete_group(
    state: &mut State,
    _: &Offer,
    request: DeleteVolumeGroupSnapshotRequest,
) -> Answer<DeleteVolumeGroupSnapshotResponse> {
    for member in &group(state, &request.group_snapshot_id).snapshots {
        state.demand(request.snapshot_ids.contains(&member.snapshot_id), "every member is named")?;
        state.snapshots.remove(&member.snapshot_id);
    }
    Ok(Default::default())
}
