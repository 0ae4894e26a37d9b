//! Checks request messages and turns them into the engine's terms. The command line checks with these too.

use std::collections::BTreeSet;
use std::str::FromStr;

use crate::config::volume_spec;
use crate::limits;
use crate::model::{
    Goal, Invalid, MountRequest, MountSpec, NewSnapshot, NodeName, OnFailure, Request, RestoreRequest, SizeRange,
    SnapshotSource, VolumeName, check_at, check_map, check_mount_specs, check_on_failure, check_prefer,
    check_secret_refs, check_size_range, check_snapshot_name,
};
use crate::proto::berth as pb;

type Checked<T> = Result<T, Invalid>;

fn invalid<T>(complaint: &str) -> Checked<T> {
    Err(Invalid(complaint.into()))
}

pub fn name<T: FromStr<Err = Invalid>>(what: &str, text: &str) -> Checked<T> {
    text.parse().map_err(|invalid: Invalid| invalid.within(what))
}

pub fn optional_name<T: FromStr<Err = Invalid>>(what: &str, text: &Option<String>) -> Checked<Option<T>> {
    text.as_deref().map(|text| name(what, text)).transpose()
}

fn volume_names(texts: &[String], limit: usize) -> Checked<Vec<VolumeName>> {
    if texts.len() > limit {
        return Err(Invalid(format!("name at most {limit} volumes, not {}", texts.len())));
    }
    texts.iter().map(|text| name("volume", text)).collect()
}

pub fn create_volume(request: &pb::CreateVolumeRequest) -> Checked<Request> {
    let name = name("volume", &request.name)?;
    Ok(Request::CreateVolume { name, spec: Box::new(volume_spec::check(request.spec.get_or_default().clone())?) })
}

pub fn expand(request: &pb::ExpandVolumeRequest) -> Checked<Request> {
    match check_size_range(request.size_bytes, request.max_size_bytes)? {
        SizeRange { min: 0, .. } => invalid("give the size to expand to"),
        size => Ok(Request::Expand { name: name("volume", &request.name)?, size }),
    }
}

pub fn modify(request: &pb::ModifyVolumeRequest) -> Checked<Request> {
    if request.mutable_params.is_empty() {
        return invalid("give at least one mutable param");
    }
    check_map("mutable params", &request.mutable_params)?;
    Ok(Request::Modify { name: name("volume", &request.name)?, params: request.mutable_params.clone() })
}

pub fn update(request: &pb::UpdateVolumeRequest) -> Checked<Request> {
    Ok(Request::Update { name: name("volume", &request.name)?, update: volume_spec::check_update(request.clone())? })
}

/// Held until `unmount`, and for the node that the request names or else `here`.
pub fn mount_request(request: &pb::MountRequest, here: &NodeName) -> Checked<MountRequest> {
    let consumer = name("consumer", &request.consumer)?;
    let mount_spec = |source: &pb::Source| {
        let at = source.at.as_deref().map(check_at).transpose()?;
        match source.snapshot {
            true => MountSpec::of_snapshot(SnapshotSource::NewOf(name("volume", &source.name)?), &consumer, at),
            false => MountSpec::parse(&source.name, &consumer, source.read_only, at).map_err(|it| it.within("source")),
        }
    };
    let mount_specs = request.sources.iter().map(mount_spec).collect::<Checked<Vec<_>>>()?;
    check_mount_specs(&mount_specs)?;
    let node = match (optional_name("node", &request.node)?, request.any_node) {
        (Some(_), true) => return invalid("ask for one node or for any node, not both"),
        (None, true) => None,
        (named, false) => Some(named.unwrap_or_else(|| here.clone())),
    };
    let on_failure = request.on_failure.as_deref().map(str::parse).transpose();
    let on_failure = on_failure.map_err(|invalid: Invalid| invalid.within("on failure"))?;
    if request.process.is_some() && on_failure.is_some_and(|it| it != OnFailure::Report) {
        return invalid("a process cannot be started again, so its claims cannot ask for a repair");
    }
    check_on_failure(on_failure, request.any_node)?;
    let prefer = check_prefer(&request.prefer, request.any_node)?;
    Ok(MountRequest { on_failure, prefer, ..MountRequest::new(consumer, node, mount_specs) })
}

pub fn unmount(request: &pb::UnmountRequest, here: &NodeName) -> Checked<Request> {
    let consumer = name("consumer", &request.consumer)?;
    let volume = |text: &String| match SnapshotSource::parse(text)? {
        Some(snapshot) => snapshot.reader_for(&consumer).map(|reader| reader.to_string()),
        None => Ok(text.clone()),
    };
    let volumes = request.volumes.iter().map(volume).collect::<Checked<Vec<_>>>()?;
    Ok(Request::Unmount {
        consumer,
        node: optional_name("node", &request.node)?.unwrap_or_else(|| here.clone()),
        volumes: volume_names(&volumes, limits::CLAIMS_PER_CONSUMER)?,
        assume_gone: request.assume_gone,
    })
}

pub fn create_snapshot(request: &pb::CreateSnapshotRequest) -> Checked<Request> {
    let volumes = volume_names(&request.volumes, limits::SNAPSHOT_MEMBERS)?;
    if volumes.is_empty() || (volumes.len() > 1 && !request.group) {
        return invalid("a snapshot is of one volume, and a group snapshot of one or more");
    }
    let mut seen = BTreeSet::new();
    if let Some(twice) = volumes.iter().find(|volume| !seen.insert(*volume)) {
        return Err(Invalid(format!("volume {twice} is named twice")));
    }
    check_map("params", &request.params)?;
    let name = name("snapshot", &request.name)?;
    let (is_group, params, secrets) = (request.group, request.params.clone(), check_secret_refs(&request.secrets)?);
    Ok(match request.replace {
        true => Request::ReplaceSnapshot(NewSnapshot { name, volumes, is_group, params, secrets }),
        false => Request::CreateSnapshot { name, volumes, is_group, params, secrets },
    })
}

pub fn update_snapshot(request: &pb::UpdateSnapshotRequest) -> Checked<Request> {
    check_snapshot_name(&request.name)?;
    let Some(protected) = request.protect else { return invalid("nothing to update: say whether to protect it") };
    Ok(Request::ProtectSnapshot { name: request.name.clone(), protected })
}

pub fn restore(request: &pb::RestoreVolumeRequest) -> Checked<Request> {
    check_snapshot_name(&request.from_snapshot)?;
    Ok(Request::RestoreVolume(RestoreRequest {
        name: name("volume", &request.name)?,
        snapshot: request.from_snapshot.clone(),
        keep_as: optional_name("the name to keep it as", &request.keep_as)?,
    }))
}

pub fn rename(request: &pb::RenameVolumeRequest) -> Checked<Request> {
    Ok(Request::RenameVolume { name: name("volume", &request.name)?, new_name: name("new name", &request.new_name)? })
}

pub fn delete_snapshot(request: &pb::NameRequest, forget: bool) -> Checked<Request> {
    check_snapshot_name(&request.name)?;
    Ok(Request::DeleteSnapshot { name: request.name.clone(), forget })
}

/// An operation's token holds its goals, so the agent keeps nothing for a client between calls.
pub fn token(goals: &[Goal]) -> Vec<u8> {
    serde_json::to_vec(goals).unwrap_or_default()
}

pub fn goals(token: &[u8]) -> Checked<Vec<Goal>> {
    serde_json::from_slice(token).or_else(|_| invalid("the token is not one that an Operation gave"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Update;

    #[test]
    fn an_update_sets_removes_and_leaves_alone() {
        let mut request = pb::UpdateVolumeRequest { name: "db".into(), ..Default::default() };
        assert!(update(&request).unwrap_err().0.starts_with("nothing to update"));
        request.labels.insert("tier".into(), "gold".into());
        request.remove_labels.push("owner".into());
        request.group = Some(String::new());
        let labels = vec![("tier".into(), Some("gold".into())), ("owner".into(), None)];
        let expected = Update { labels, group: Some(None), ..Update::default() };
        assert_eq!(update(&request), Ok(Request::Update { name: "db".parse().unwrap(), update: expected }));
        request.remove_labels.push("tier".into());
        assert!(update(&request).unwrap_err().0.contains("both set and removed"));
    }

    #[test]
    fn a_demand_is_for_the_asked_node_unless_it_says_otherwise() {
        let node_of = |node: Option<&str>, any_node| {
            let sources = vec![pb::Source { name: "db".into(), ..Default::default() }];
            let (consumer, node) = ("app".into(), node.map(Into::into));
            let request = pb::MountRequest { consumer, sources, node, any_node, ..Default::default() };
            mount_request(&request, &"here".parse().unwrap())
                .map(|mount_request| mount_request.node.map(|node| node.to_string()))
                .ok()
        };
        assert_eq!(node_of(None, false), Some(Some("here".into())));
        assert_eq!(node_of(Some("n2"), false), Some(Some("n2".into())));
        assert_eq!(node_of(None, true), Some(None));
        assert_eq!(node_of(Some("n2"), true), None);
    }
}
