//! The controller's calls on volumes, and the rules for each.

use std::fs;

use super::array::{State, Volume};
use super::{Answer, Code, ControllerCan, Expansion, NodeCan, Offer, Refusal};
use crate::proto::csi::volume_capability::access_mode::Mode;
use crate::proto::csi::*;

/// It pages whether or not it is asked to, as some plugins do.
const PAGE: usize = 3;

/// The mode of a capability that is whole, and fit for a service that does or does not know the newer modes.
pub fn mode(state: &mut State, capability: &VolumeCapability, newer_modes: bool) -> Answer<Mode> {
    let mode = capability.access_mode.mode.enum_value_or_default();
    state.demand(mode != Mode::UNKNOWN && capability.access_type.is_some(), "a capability has a mode and a type")?;
    let is_newer = matches!(mode, Mode::SINGLE_NODE_SINGLE_WRITER | Mode::SINGLE_NODE_MULTI_WRITER);
    state.demand(newer_modes || !is_newer, "the newer modes go only where they are advertised")?;
    Ok(mode)
}

pub fn spans_nodes(mode: Mode) -> bool {
    matches!(mode, Mode::MULTI_NODE_READER_ONLY | Mode::MULTI_NODE_SINGLE_WRITER | Mode::MULTI_NODE_MULTI_WRITER)
}

fn check_capabilities(state: &mut State, offer: &Offer, all: &[VolumeCapability]) -> Answer<()> {
    state.demand(!all.is_empty(), "there is a capability")?;
    let newer_modes = offer.controller_can(ControllerCan::SINGLE_NODE_MULTI_WRITER);
    all.iter().try_for_each(|capability| mode(state, capability, newer_modes).map(drop))
}

/// One page of `all`, and the token for the next.
pub fn page<T>(all: Vec<T>, token: &str, most: i32) -> Answer<(Vec<T>, String)> {
    let start = if token.is_empty() { Ok(0) } else { token.trim_start_matches("from-").parse() };
    let start: usize = start.map_err(|_| Refusal(Code::ABORTED, "that token is not one of mine".into()))?;
    let count = if most > 0 { PAGE.min(most as usize) } else { PAGE };
    let next = if start + count < all.len() { format!("from-{}", start + count) } else { String::new() };
    Ok((all.into_iter().skip(start).take(count).collect(), next))
}

fn show(volume: &Volume) -> protobuf::MessageField<crate::proto::csi::Volume> {
    protobuf::MessageField::some(crate::proto::csi::Volume {
        volume_id: volume.id.clone(),
        capacity_bytes: volume.size,
        volume_context: volume.context.clone(),
        accessible_topology: volume.topology.clone(),
        ..Default::default()
    })
}

pub fn capabilities(
    _: &mut State,
    offer: &Offer,
    _: ControllerGetCapabilitiesRequest,
) -> Answer<ControllerGetCapabilitiesResponse> {
    let mut reply = ControllerGetCapabilitiesResponse::new();
    for can in offer.controller.iter().flatten() {
        let mut capability = ControllerServiceCapability::new();
        capability.mut_rpc().type_ = (*can).into();
        reply.capabilities.push(capability);
    }
    Ok(reply)
}

pub fn create(state: &mut State, offer: &Offer, request: CreateVolumeRequest) -> Answer<CreateVolumeResponse> {
    let (range, places) = (&request.capacity_range, &request.accessibility_requirements);
    let size = if range.required_bytes > 0 { range.required_bytes } else { range.limit_bytes };
    let place = places.preferred.first().or(places.requisite.first());
    check_capabilities(state, offer, &request.volume_capabilities)?;
    state.demand((1..=128).contains(&request.name.len()), "a name has 1 to 128 bytes")?;
    state.demand(range.is_none() || size > 0, "a capacity range has a bound")?;
    state.demand(places.is_none() || place.is_some(), "a topology requirement is not empty")?;
    state.demand(places.is_none() || !offer.topology.is_empty(), "topology goes only where it is advertised")?;
    let may_modify = offer.controller_can(ControllerCan::MODIFY_VOLUME);
    state.demand(may_modify || request.mutable_parameters.is_empty(), "mutable parameters need MODIFY_VOLUME")?;
    if let Some(known) = state.volumes.values().find(|volume| volume.name == request.name) {
        return Ok(CreateVolumeResponse { volume: show(known), ..Default::default() });
    }
    let original = match request.volume_content_source.as_ref() {
        None => None,
        Some(source) if source.has_volume() => {
            state.demand(offer.controller_can(ControllerCan::CLONE_VOLUME), "a clone needs CLONE_VOLUME")?;
            Some(state.volume(&source.volume().volume_id)?.data.clone())
        }
        Some(source) => {
            let ready = state.snapshots.get(&source.snapshot().snapshot_id).filter(|found| found.shown.ready_to_use);
            let data = ready.map(|snapshot| snapshot.data.clone());
            state.demand(data.is_some(), "a source is a volume, or a snapshot that is ready")?;
            data
        }
    };
    let volume = state.add(&request.name, original.as_deref());
    volume.size = if size > 0 { size } else { volume.size };
    volume.topology.extend(place.cloned());
    volume.mutable = request.mutable_parameters;
    Ok(CreateVolumeResponse { volume: show(volume), ..Default::default() })
}

pub fn delete(state: &mut State, _: &Offer, request: DeleteVolumeRequest) -> Answer<DeleteVolumeResponse> {
    state
        .demand(state.volumes.get(&request.volume_id).is_none_or(Volume::is_idle), "a volume in use is not deleted")?;
    if let Some(volume) = state.volumes.remove(&request.volume_id) {
        fs::remove_dir_all(volume.data).unwrap();
    }
    Ok(Default::default())
}

pub fn attach(
    state: &mut State,
    offer: &Offer,
    request: ControllerPublishVolumeRequest,
) -> Answer<ControllerPublishVolumeResponse> {
    let volume = state.volume(&request.volume_id)?.clone();
    let newer_modes = offer.controller_can(ControllerCan::SINGLE_NODE_MULTI_WRITER);
    let shared = spans_nodes(mode(state, &request.volume_capability, newer_modes)?);
    state.demand(request.volume_context == volume.context, "the volume context comes back unchanged")?;
    state.demand(request.node_id.starts_with("initiator-"), "the node id is that of NodeGetInfo")?;
    state
        .demand(!request.readonly || offer.controller_can(ControllerCan::PUBLISH_READONLY), "readonly is advertised")?;
    state.demand(shared || volume.attached.keys().all(|node| *node == request.node_id), "one node has the volume")?;
    let fresh = [("session".into(), state.next_serial().to_string())].into();
    let publish_context = state.volume(&volume.id)?.attached.entry(request.node_id).or_insert(fresh).clone();
    Ok(ControllerPublishVolumeResponse { publish_context, ..Default::default() })
}

pub fn detach(
    state: &mut State,
    _: &Offer,
    request: ControllerUnpublishVolumeRequest,
) -> Answer<ControllerUnpublishVolumeResponse> {
    let node = &request.node_id;
    state.demand(!node.is_empty(), "a detach names its node")?;
    let in_use = |volume: &Volume| volume.staged.contains_key(node) || !volume.targets(node).is_empty();
    state.demand(!state.volumes.get(&request.volume_id).is_some_and(in_use), "the node has let go before a detach")?;
    state.volumes.get_mut(&request.volume_id).map(|volume| volume.attached.remove(node));
    Ok(Default::default())
}

pub fn validate(
    state: &mut State,
    offer: &Offer,
    request: ValidateVolumeCapabilitiesRequest,
) -> Answer<ValidateVolumeCapabilitiesResponse> {
    check_capabilities(state, offer, &request.volume_capabilities)?;
    state.volume(&request.volume_id)?;
    let mut reply = ValidateVolumeCapabilitiesResponse::new();
    let echo = reply.confirmed.mut_or_insert_default();
    (echo.volume_capabilities, echo.volume_context) = (request.volume_capabilities, request.volume_context);
    (echo.parameters, echo.mutable_parameters) = (request.parameters, request.mutable_parameters);
    Ok(reply)
}

pub fn expand(
    state: &mut State,
    offer: &Offer,
    request: ControllerExpandVolumeRequest,
) -> Answer<ControllerExpandVolumeResponse> {
    let idle = state.volume(&request.volume_id)?.is_idle();
    state.demand(idle || offer.expansion == Expansion::ONLINE, "a volume in use grows only if ONLINE is advertised")?;
    state.demand(request.capacity_range.required_bytes > 0, "an expansion has a size")?;
    let volume = state.volume(&request.volume_id)?;
    volume.size = volume.size.max(request.capacity_range.required_bytes);
    let node_expansion_required = offer.node_can(NodeCan::EXPAND_VOLUME);
    Ok(ControllerExpandVolumeResponse { capacity_bytes: volume.size, node_expansion_required, ..Default::default() })
}

pub fn modify(
    state: &mut State,
    _: &Offer,
    request: ControllerModifyVolumeRequest,
) -> Answer<ControllerModifyVolumeResponse> {
    state.demand(!request.mutable_parameters.is_empty(), "there is something to modify")?;
    state.volume(&request.volume_id)?.mutable.extend(request.mutable_parameters);
    Ok(Default::default())
}

pub fn get(state: &mut State, _: &Offer, request: ControllerGetVolumeRequest) -> Answer<ControllerGetVolumeResponse> {
    let volume = state.volume(&request.volume_id)?;
    let mut reply = ControllerGetVolumeResponse { volume: show(volume), ..Default::default() };
    reply.status.mut_or_insert_default().published_node_ids = volume.attached.keys().cloned().collect();
    Ok(reply)
}

pub fn list(state: &mut State, _: &Offer, request: ListVolumesRequest) -> Answer<ListVolumesResponse> {
    let entry = |volume| list_volumes_response::Entry { volume: show(volume), ..Default::default() };
    let all = state.volumes.values().map(entry).collect();
    let (entries, next_token) = page(all, &request.starting_token, request.max_entries)?;
    Ok(ListVolumesResponse { entries, next_token, ..Default::default() })
}

pub fn capacity(_: &mut State, _: &Offer, _: GetCapacityRequest) -> Answer<GetCapacityResponse> {
    Ok(GetCapacityResponse { available_capacity: 3 << 40, ..Default::default() })
}
