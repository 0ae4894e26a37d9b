//! The calls that list volumes and snapshots. A page token is the last id given, so pages survive changes.

use std::collections::BTreeSet;

use super::fault::{Result, fault};
use super::plugin::{Plugin, required};
use super::shelf::Kind;
use super::{health, snapshots, volumes};
use crate::limits::LOCAL_PAGE_ENTRIES;
use crate::proto::csi::*;

const TOKEN_PREFIX: &str = "at:";

pub fn volumes(plugin: &Plugin, request: ListVolumesRequest) -> Result<ListVolumesResponse> {
    let mut entries = Vec::new();
    let next_token = page(plugin.shelf.ids(Kind::Volume)?, &request.starting_token, request.max_entries, &mut |id| {
        let (volume, condition) = match plugin.shelf.find(Kind::Volume, id) {
            Ok(Some(item)) => (volumes::describe(id, &item.record), health::condition(&item, None)),
            Ok(None) => return false,
            // One damaged record must not hide the other volumes, nor its own.
            Err(fault) => (Volume { volume_id: id.to_owned(), ..Volume::new() }, health::abnormal(fault.message)),
        };
        let mut entry = list_volumes_response::Entry { volume: Some(volume).into(), ..Default::default() };
        entry.status.mut_or_insert_default().volume_condition = Some(condition).into();
        entries.push(entry);
        true
    })?;
    Ok(ListVolumesResponse { entries, next_token, ..Default::default() })
}

pub fn volume(plugin: &Plugin, request: ControllerGetVolumeRequest) -> Result<ControllerGetVolumeResponse> {
    let item = plugin.shelf.get(Kind::Volume, required("volume_id", &request.volume_id)?)?;
    let mut response = ControllerGetVolumeResponse::new();
    response.volume = Some(volumes::describe(&item.id, &item.record)).into();
    response.status.mut_or_insert_default().volume_condition = Some(health::condition(&item, None)).into();
    Ok(response)
}

pub fn snapshots(plugin: &Plugin, request: ListSnapshotsRequest) -> Result<ListSnapshotsResponse> {
    let ids = if request.snapshot_id.is_empty() { plugin.shelf.snapshot_ids()? } else { vec![request.snapshot_id] };
    let mut entries = Vec::new();
    let next_token = page(ids, &request.starting_token, request.max_entries, &mut |id| {
        let found = plugin.shelf.find(Kind::Snapshot, id).inspect_err(|fault| log::warn!("local: {}", fault.message));
        let Some(snapshot) = found.ok().flatten().as_ref().map(snapshots::describe) else { return false };
        let wanted = request.source_volume_id.is_empty() || request.source_volume_id == snapshot.source_volume_id;
        if wanted {
            entries.push(list_snapshots_response::Entry { snapshot: Some(snapshot).into(), ..Default::default() });
        }
        wanted
    })?;
    Ok(ListSnapshotsResponse { entries, next_token, ..Default::default() })
}

/// Offers the ids after `token` to `take`, in order, until it has taken a page. Returns the next token, if any.
fn page(ids: Vec<String>, token: &str, max_entries: i32, take: &mut dyn FnMut(&str) -> bool) -> Result<String> {
    let mut room = match usize::try_from(max_entries) {
        Ok(0) => LOCAL_PAGE_ENTRIES,
        Ok(entries) => entries.min(LOCAL_PAGE_ENTRIES),
        Err(_) => return Err(fault!(INVALID_ARGUMENT, "max_entries is negative")),
    };
    let Some(after) = token.strip_prefix(TOKEN_PREFIX).or(token.is_empty().then_some("")) else {
        return Err(fault!(ABORTED, "that page token is not from this plugin; start again without one"));
    };
    let mut remaining = BTreeSet::new();
    remaining.extend(ids.into_iter().filter(|id| id.as_str() > after));
    while let Some(id) = remaining.pop_first() {
        room -= usize::from(take(&id));
        if room == 0 && !remaining.is_empty() {
            return Ok(format!("{TOKEN_PREFIX}{id}"));
        }
    }
    Ok(String::new())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list(ids: &str, token: &str, max_entries: i32) -> Result<(String, String)> {
        let mut taken = String::new();
        let next = page(ids.chars().map(String::from).collect(), token, max_entries, &mut |id| {
            taken += id;
            true
        })?;
        Ok((taken, next))
    }

    #[test]
    fn pages_miss_nothing_when_entries_go_between_them() {
        let (first, token) = list("dbca", "", 2).unwrap();
        assert_eq!(first, "ab");
        assert_eq!(list("dc", &token, 2), Ok(("cd".into(), String::new())));
        assert_eq!(list("dbca", "", 0), Ok(("abcd".into(), String::new())));
    }

    #[test]
    fn a_foreign_token_or_negative_size_is_refused() {
        assert_eq!(list("a", "3", 0).unwrap_err().code, grpcio::RpcStatusCode::ABORTED);
        assert_eq!(list("a", "", -1).unwrap_err().code, grpcio::RpcStatusCode::INVALID_ARGUMENT);
    }
}
