//! Handlers of the calls that put a question to a plugin.

use std::time::Instant;

use super::call::{Call, Outcome, RpcError, finding};
use super::requests::{name, optional_name};
use super::rpc::Timed;
use super::{replies, secrets};
use crate::csi::Scrubber;
use crate::limits;
use crate::model::{
    Answer, Ask, Code, Condition, Feature, Finding, Invalid, Page, PluginName, Query, View, VolumeName, check_map,
    check_secret_refs,
};
use crate::proto::berth as pb;

type Listing = Call<pb::ExternalPage>;

fn page_of(call: &Listing, request: &pb::ListRequest) -> Result<(PluginName, Page), Invalid> {
    let plugin = optional_name("plugin", &request.plugin)?;
    let plugin = plugin.ok_or_else(|| Invalid("name the plugin whose list you want".into()))?;
    if i32::try_from(request.page_size).is_err() {
        return Err(Invalid(format!("a page size is at most {}", i32::MAX)));
    }
    if request.page_token.len() > limits::EXTERNAL_ID_BYTES {
        return Err(Invalid(format!("a page token has at most {} bytes", limits::EXTERNAL_ID_BYTES)));
    }
    Ok((plugin, Page { size: request.page_size, token: call.page_tokens().restore(&request.page_token)? }))
}

fn list(call: Listing, query: Query, can_restart: bool, wait: &pb::Wait) -> Outcome {
    call.ask(Ask::Query(query), wait, move |call, answer, view| {
        // CSI's word for a token that the list has outgrown.
        if can_restart && matches!(answer, Answer::QueryFailed(Code::Aborted, _)) {
            return call.reply(&pb::ExternalPage { restart: true, ..Default::default() });
        }
        let scrubber =
            Scrubber::current().with_passwords(view.volumes("").flat_map(|volume| &volume.spec.mount.flags.0));
        let found = finding(answer)?;
        // A plugin's list may have megabytes to scrub.
        call.aside(move |call| {
            let mut page = replies::external_page(found, &scrubber).ok_or_else(RpcError::mismatch)?;
            page.next_page_token = call.page_tokens().show(page.next_page_token, &scrubber);
            call.reply(&page)
        })
    })
}

pub fn external_volumes(call: Listing, request: pb::ListRequest) -> Outcome {
    let (plugin, page) = page_of(&call, &request)?;
    list(call, Query::Volumes { plugin, page }, request.can_restart, &request.wait)
}

pub fn external_snapshots(call: Listing, request: pb::ListRequest) -> Outcome {
    let (plugin, page) = page_of(&call, &request)?;
    let secrets = check_secret_refs(&request.secrets)?;
    let needed = secrets.values().cloned().collect();
    let query = Query::Snapshots { plugin, page, volume: optional_name("volume", &request.volume)?, secrets };
    secrets::once_present(call, needed, &request.wait, move |call, wait| list(call, query, request.can_restart, wait))
}

pub fn external_snapshot(call: Listing, request: pb::NameRequest) -> Outcome {
    list(call, Query::Snapshot(name("snapshot", &request.name)?), false, &request.wait)
}

pub fn capacity(call: Call<pb::Capacity>, request: pb::CapacityRequest) -> Outcome {
    check_map("params", &request.params)?;
    check_map("topology", &request.topology)?;
    let (plugin, params, topology) = (name("plugin", &request.plugin)?, request.params, request.topology);
    call.query(Query::Capacity { plugin, params, topology }, &request.wait, |found| {
        let Finding::Capacity { available, largest_volume, smallest_volume } = found else { return None };
        Some(pb::Capacity {
            available_bytes: available,
            max_volume_bytes: largest_volume,
            min_volume_bytes: smallest_volume,
            ..Default::default()
        })
    })
}

/// Asks the node, and then the controller if it has an opinion.
pub fn stats(call: Call<pb::VolumeStats>, request: pb::NameRequest) -> Outcome {
    let name: VolumeName = name("volume", &request.name)?;
    let (started, mut wait) = (Instant::now(), request.wait.get_or_default().clone());
    call.ask(Ask::Query(Query::Usage(name.clone())), &request.wait, move |call, answer, view| {
        let usage = finding(answer).and_then(|found| replies::stats(found).ok_or_else(RpcError::mismatch));
        if !controller_has_opinion(&name, view) {
            return call.reply(&usage?);
        }
        if wait.timeout_ms > 0 {
            wait.allow(std::time::Duration::from_millis(wait.timeout_ms).saturating_sub(started.elapsed()), false);
        }
        call.ask(Ask::Query(Query::Volume(name)), &wait, |call, answer, _| {
            call.reply(&worse_of(usage, condition(answer))?)
        })
    })
}

fn controller_has_opinion(volume: &VolumeName, view: &dyn View) -> bool {
    let plugin = view.volume(volume).map(|volume| &volume.spec.plugin);
    let status = view.plugins().into_iter().find(|(config, _)| Some(&config.name) == plugin);
    status.and_then(|(_, status)| status.plugin_info.as_ref()).is_some_and(|plugin_info| match plugin_info.controller {
        Some(features) => features.has(Feature::GetVolume),
        None => plugin_info.plugin.has(Feature::ControllerService) && view.nodes().len() > 1,
    })
}

fn condition(answer: Answer) -> Option<Condition> {
    let is_gone = matches!(answer, Answer::QueryFailed(Code::NotFound, _));
    match finding(answer) {
        Ok(Finding::Volumes { entries, .. }) => entries.into_iter().next()?.condition,
        Ok(_) => None,
        Err(RpcError(_, message)) => Some(Condition { abnormal: is_gone, message }),
    }
}

/// Bad news from the controller is told even where the node has no figures to give.
fn worse_of(usage: Outcome<pb::VolumeStats>, controller: Option<Condition>) -> Outcome<pb::VolumeStats> {
    let Some(Condition { abnormal, message }) = controller else { return usage };
    let mut stats = match usage {
        Err(RpcError(_, why)) if abnormal => pb::VolumeStats { abnormal, condition: Some(why), ..Default::default() },
        usage => usage?,
    };
    stats.condition = match (stats.abnormal, abnormal, stats.condition.take()) {
        (true, true, Some(node)) if node != message => Some(format!("{message}; {node}")),
        (true, false, node) | (false, false, node @ Some(_)) => node,
        _ => Some(message).filter(|message| !message.is_empty()),
    };
    stats.abnormal |= abnormal;
    Ok(stats)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_worse_condition_is_believed() {
        let combine = |node: Option<bool>, abnormal| {
            let stats = |abnormal| pb::VolumeStats { abnormal, condition: Some("node".into()), ..Default::default() };
            let usage = node.map(stats).ok_or_else(|| RpcError::refused("not mounted".into()));
            let stats = worse_of(usage, Some(Condition { abnormal, message: "array".into() })).ok()?;
            Some((stats.abnormal, stats.condition?))
        };
        assert_eq!(combine(Some(false), false), Some((false, "node".into())));
        assert_eq!(combine(Some(false), true), Some((true, "array".into())));
        assert_eq!(combine(Some(true), false), Some((true, "node".into())));
        assert_eq!(combine(Some(true), true), Some((true, "array; node".into())));
        assert_eq!(combine(None, true), Some((true, "array; not mounted".into())));
        assert_eq!(combine(None, false), None);
    }
}
