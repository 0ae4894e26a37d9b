//! Handlers of the calls that change volumes, claims, snapshots and nodes.

use super::call::{Change, Outcome, RpcError};
use super::{requests, secrets};
use crate::host;
use crate::model::{Ask, ClaimOwner, Goal, Invalid, NodeVerb, Request, VolumeName};
use crate::proto::berth as pb;

/// Submits a request once every secret that it refers to is known to exist.
pub fn change(call: Change, request: Request, wait: &pb::Wait) -> Outcome {
    let needed = match &request {
        Request::CreateVolume { spec, .. } => spec.secret_names().cloned().collect(),
        Request::ReplaceSnapshot(asked) => asked.secrets.values().cloned().collect(),
        Request::SetSchedule { spec, .. } => spec.secrets.values().cloned().collect(),
        Request::CreateSnapshot { secrets, .. } => secrets.values().cloned().collect(),
        Request::Update { update, .. } => {
            update.secrets.iter().chain(&update.node_secrets).filter_map(|(_, name)| name.clone()).collect()
        }
        _ => Vec::new(),
    };
    secrets::once_present(call, needed, wait, |call, wait| call.operate(Ask::Change(request), wait))
}

pub fn by_name(call: Change, request: &pb::NameRequest, verb: &dyn Fn(VolumeName) -> Request) -> Outcome {
    change(call, verb(request.name.parse()?), &request.wait)
}

pub fn to_node(call: Change, request: &pb::NameRequest, verb: NodeVerb) -> Outcome {
    change(call, Request::Node { name: request.name.parse()?, verb }, &request.wait)
}

pub fn mount(call: Change, request: pb::MountRequest) -> Outcome {
    let here = &call.backend().node;
    let mut mount_request = requests::mount_request(&request, here)?;
    if let Some(claimed) = request.process.as_ref() {
        if mount_request.node.as_ref() != Some(here) {
            return Err(Invalid("a process can hold claims only on the node that it runs on".into()).into());
        }
        let process = host::process(claimed.pid).ok().filter(|found| found.started == claimed.start_ticks);
        mount_request.owner = ClaimOwner::Process(process.ok_or_else(|| {
            RpcError::refused(format!(
                "the agent cannot see process {}: it has ended, or is in another PID namespace; from a container, \
                 use `berth mount` and `berth unmount`",
                claimed.pid
            ))
        })?);
    }
    change(call, Request::Mount { mount_request, queue: request.queue }, &request.wait)
}

pub fn unmount(call: Change, request: pb::UnmountRequest) -> Outcome {
    let unmount = requests::unmount(&request, &call.backend().node)?;
    change(call, unmount, &request.wait)
}

pub fn await_consumer(call: Change, request: pb::MountRequest) -> Outcome {
    let consumer = requests::name("consumer", &request.consumer)?;
    let node = requests::optional_name("node", &request.node)?.unwrap_or_else(|| call.backend().node.clone());
    let goal =
        if request.started { Goal::ConsumerStarted { consumer, node } } else { Goal::ConsumerUp { consumer, node } };
    call.operate(Ask::Await(vec![goal]), &request.wait)
}

pub fn move_consumer(call: Change, request: pb::MountRequest) -> Outcome {
    let consumer = requests::name("consumer", &request.consumer)?;
    change(call, Request::Move { consumer, node: requests::optional_name("node", &request.node)? }, &request.wait)
}

pub fn maintain(call: Change, request: pb::MaintainNodeRequest) -> Outcome {
    if request.duration_ms == 0 {
        return Err(Invalid("a maintenance needs a time above zero; activating the node ends one".into()).into());
    }
    let verb = NodeVerb::Maintain { duration_ms: request.duration_ms };
    change(call, Request::Node { name: requests::name("node", &request.name)?, verb }, &request.wait)
}
