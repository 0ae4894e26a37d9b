//! The node's calls, which make real bind mounts, and the rules for each.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::mount::{MountFlags, UnmountFlags, mount_bind, mount_remount, unmount};

use super::array::{State, Strings, Volume};
use super::controller::{mode, spans_nodes};
use super::{Answer, Code, ControllerCan, NodeCan, Offer, Refusal};
use crate::harness::{drop_mounts, mounts_under};
use crate::proto::csi::volume_capability::access_mode::Mode;
use crate::proto::csi::*;

/// Where the host has a path that the plugin was given.
fn on_host(offer: &Offer, path: &str) -> Option<PathBuf> {
    let (seen, real) = offer.view.clone().unwrap_or(("/".into(), "/".into()));
    Some(real.join(Path::new(path).strip_prefix(seen).ok()?))
}

fn locate(state: &mut State, offer: &Offer, path: &str) -> Answer<PathBuf> {
    let found = on_host(offer, path);
    state.demand(found.is_some(), "a path is absolute, as the plugin sees it").map(|()| found.unwrap())
}

/// Like a real plugin, it cannot unmount what is busy.
fn release(path: &Path) -> Answer<()> {
    if mounts_under(path).is_empty() {
        return Ok(());
    }
    unmount(path, UnmountFlags::empty()).map_err(|error| Refusal(Code::INTERNAL, format!("umount: {error}")))
}

/// The checks that Stage and Publish share.
fn admit(
    state: &mut State,
    offer: &Offer,
    id: &str,
    contexts: [&Strings; 2],
    capability: &VolumeCapability,
) -> Answer<(Volume, Mode)> {
    let volume = state.volume(id)?.clone();
    let attachment = volume.attached.get(&offer.node_id);
    let attaches = offer.controller_can(ControllerCan::PUBLISH_UNPUBLISH_VOLUME);
    state.demand(attachment.is_some() || !attaches, "the attach comes first")?;
    state.demand(*contexts[0] == volume.context, "the volume context comes back unchanged")?;
    state
        .demand(*contexts[1] == attachment.cloned().unwrap_or_default(), "the publish context comes back unchanged")?;
    let grouped = !capability.mount().volume_mount_group.is_empty();
    state.demand(!grouped || offer.node_can(NodeCan::VOLUME_MOUNT_GROUP), "a mount group is advertised")?;
    Ok((volume, mode(state, capability, offer.node_can(NodeCan::SINGLE_NODE_MULTI_WRITER))?))
}

pub fn lose_mounts(state: &mut State, offer: &Offer) {
    for volume in state.volumes.values_mut() {
        for path in volume.targets(&offer.node_id).into_iter().chain(volume.staged.remove(&offer.node_id)) {
            drop_mounts(&on_host(offer, &path).unwrap());
        }
        volume.published.retain(|(node, _), _| *node != offer.node_id);
    }
}

pub fn capabilities(
    _: &mut State,
    offer: &Offer,
    _: NodeGetCapabilitiesRequest,
) -> Answer<NodeGetCapabilitiesResponse> {
    let capability = |can: &NodeCan| {
        let mut capability = NodeServiceCapability::new();
        capability.mut_rpc().type_ = (*can).into();
        capability
    };
    Ok(NodeGetCapabilitiesResponse {
        capabilities: offer.node.iter().flatten().map(capability).collect(),
        ..Default::default()
    })
}

pub fn info(_: &mut State, offer: &Offer, _: NodeGetInfoRequest) -> Answer<NodeGetInfoResponse> {
    let mut reply = NodeGetInfoResponse { node_id: offer.node_id.clone(), ..Default::default() };
    reply.max_volumes_per_node = offer.max_volumes;
    if !offer.topology.is_empty() {
        reply.accessible_topology.mut_or_insert_default().segments.extend(offer.topology.clone());
    }
    Ok(reply)
}

pub fn stage(state: &mut State, offer: &Offer, request: NodeStageVolumeRequest) -> Answer<NodeStageVolumeResponse> {
    let contexts = [&request.volume_context, &request.publish_context];
    let (volume, _) = admit(state, offer, &request.volume_id, contexts, &request.volume_capability)?;
    let path = locate(state, offer, &request.staging_target_path)?;
    match volume.staged.get(&offer.node_id) {
        Some(staged) => state.demand(*staged == request.staging_target_path, "a volume has one staging path")?,
        None => {
            state.demand(path.is_dir() && mounts_under(&path).is_empty(), "the staging path is a free directory")?;
            mount_bind(&volume.data, &path).unwrap();
            state.volume(&volume.id)?.staged.insert(offer.node_id.clone(), request.staging_target_path);
        }
    }
    Ok(Default::default())
}

pub fn unstage(
    state: &mut State,
    offer: &Offer,
    request: NodeUnstageVolumeRequest,
) -> Answer<NodeUnstageVolumeResponse> {
    let volume = state.volume(&request.volume_id)?.clone();
    state.demand(volume.targets(&offer.node_id).is_empty(), "every unpublish comes first")?;
    if let Some(staged) = volume.staged.get(&offer.node_id) {
        state.demand(*staged == request.staging_target_path, "the path that was staged is unstaged")?;
        release(&locate(state, offer, staged)?)?;
        state.volume(&volume.id)?.staged.remove(&offer.node_id);
    }
    Ok(Default::default())
}

pub fn publish(
    state: &mut State,
    offer: &Offer,
    request: NodePublishVolumeRequest,
) -> Answer<NodePublishVolumeResponse> {
    let contexts = [&request.volume_context, &request.publish_context];
    let (volume, mode) = admit(state, offer, &request.volume_id, contexts, &request.volume_capability)?;
    let (node, path) = (&offer.node_id, locate(state, offer, &request.target_path)?);
    let staged = if offer.node_can(NodeCan::STAGE_UNSTAGE_VOLUME) {
        volume.staged.get(node).map(|path| &**path)
    } else {
        Some("")
    };
    state.demand(staged == Some(&request.staging_target_path), "the stage comes first, and its path is given")?;
    let key = (node.clone(), request.target_path);
    if let Some(read_only) = volume.published.get(&key) {
        state.demand(*read_only == request.readonly, "a repeat has the same arguments")?;
        return Ok(Default::default());
    }
    let many_targets = spans_nodes(mode) || mode == Mode::SINGLE_NODE_MULTI_WRITER;
    state.demand(many_targets || volume.targets(node).is_empty(), "this mode has one target")?;
    let other_writer = volume.published.iter().any(|((on, _), read_only)| on != node && !read_only);
    state.demand(mode != Mode::MULTI_NODE_SINGLE_WRITER || request.readonly || !other_writer, "one node writes")?;
    state.demand(
        path.parent().unwrap().is_dir() && mounts_under(&path).is_empty(),
        "the target is free, in a directory",
    )?;
    let mut source = volume.data;
    if request.volume_capability.has_block() {
        state.demand(!path.is_dir(), "the plugin makes the target")?;
        source.push("disk");
        for file in [&source, &path] {
            File::options().append(true).create(true).open(file).unwrap();
        }
    } else {
        fs::create_dir_all(&path).unwrap();
    }
    mount_bind(&source, &path).unwrap();
    if request.readonly {
        // A user namespace may not clear these.
        let locked = StatVfsMountFlags::NOSUID | StatVfsMountFlags::NODEV | StatVfsMountFlags::NOEXEC;
        let kept = MountFlags::from_bits_truncate((statvfs(&source).unwrap().f_flag & locked).bits() as u32);
        mount_remount(&path, MountFlags::BIND | MountFlags::RDONLY | kept, "").unwrap();
    }
    state.volume(&volume.id)?.published.insert(key, request.readonly);
    Ok(Default::default())
}

pub fn unpublish(
    state: &mut State,
    offer: &Offer,
    request: NodeUnpublishVolumeRequest,
) -> Answer<NodeUnpublishVolumeResponse> {
    let path = locate(state, offer, &request.target_path)?;
    let (volume, key) = (state.volume(&request.volume_id)?, (offer.node_id.clone(), request.target_path));
    if volume.published.contains_key(&key) {
        release(&path)?;
        let _ = fs::remove_dir(&path).or_else(|_| fs::remove_file(&path));
        volume.published.remove(&key);
    }
    Ok(Default::default())
}

fn in_use<'a>(state: &'a mut State, offer: &Offer, id: &str, path: &String, staging: &str) -> Answer<&'a mut Volume> {
    let volume = state.volume(id)?.clone();
    if !volume.targets(&offer.node_id).contains(path) {
        return Err(Refusal(Code::NOT_FOUND, "the volume is not published there".into()));
    }
    state.demand(volume.staged.get(&offer.node_id).map_or("", |path| path) == staging, "the staging path is given")?;
    state.volume(id)
}

pub fn expand(state: &mut State, offer: &Offer, request: NodeExpandVolumeRequest) -> Answer<NodeExpandVolumeResponse> {
    let volume = in_use(state, offer, &request.volume_id, &request.volume_path, &request.staging_target_path)?;
    volume.node_size = volume.size.max(request.capacity_range.required_bytes);
    Ok(NodeExpandVolumeResponse { capacity_bytes: volume.node_size, ..Default::default() })
}

pub fn stats(
    state: &mut State,
    offer: &Offer,
    request: NodeGetVolumeStatsRequest,
) -> Answer<NodeGetVolumeStatsResponse> {
    let size = in_use(state, offer, &request.volume_id, &request.volume_path, &request.staging_target_path)?.size;
    let usage =
        [(volume_usage::Unit::INODES, 500, 20), (volume_usage::Unit::BYTES, size, 8192)].map(|(unit, total, used)| {
            VolumeUsage { unit: unit.into(), total, used, available: total - used, ..Default::default() }
        });
    Ok(NodeGetVolumeStatsResponse { usage: usage.into(), ..Default::default() })
}
