//! Everything that is stuck or wrong, each with its way out.

use std::collections::BTreeSet;

use super::Engine;
use crate::limits;
use crate::manager::{Catalog, listing};
use crate::model::{Code, Intent, Name, NodeRecord, Op, Phase, PluginState, Problem, RetryStatus, Snapshot, Volume};

impl Engine {
    /// Causes come before their effects, so that the limit cuts only the latter.
    pub(super) fn list_problems(&self) -> Vec<Problem> {
        let catalog = self.role.catalog();
        let disk = self.disk_fault.iter().map(|fault| {
            Problem::new("state", &fault.reason, "free space there or mend the disk; work then goes on by itself")
        });
        let mend_files = "mend that, and send the agent SIGHUP";
        let config = self.config_fault.iter().map(|fault| Problem::new("config", fault, mend_files));
        let manifests = self.manifest_faults().map(|fault| Problem::new("manifests", fault, mend_files));
        let plugins =
            self.node.plugins().filter(|(_, status)| status.state != PluginState::Ready).map(|(config, it)| {
                let advice = "start or mend the plugin; its work then goes on by itself";
                Problem::new(format!("plugin {}", config.name), format!("{}: {}", it.state, it.reason), advice)
            });
        let problems = disk
            .chain(self.role.outage())
            .chain(config)
            .chain(plugins)
            .chain(unconfigured_plugins(catalog))
            .chain(catalog.nodes().filter_map(|node| self.node_problem(node)))
            .chain(manifests)
            .chain(catalog.volumes_after("").filter_map(|volume| volume_problem(catalog, volume)))
            .chain(catalog.snapshots_after("").filter_map(|snapshot| snapshot_problem(catalog, snapshot)))
            .chain(self.leftover_problems());
        problems.take(limits::PROBLEMS).collect()
    }

    fn node_problem(&self, node: &NodeRecord) -> Option<Problem> {
        let (catalog, name) = (self.role.catalog(), &node.name);
        let (reason, advice) = match (catalog.presence(name), catalog.count_on(name, None)) {
            (Some(_), _) if node.is_fenced() => (
                "it is fenced, and running again".to_owned(),
                format!("`berth node activate {name}` lets it back in once it has cleaned up"),
            ),
            (Some(presence), _) if !presence.missing_secrets.is_empty() => (
                format!("it lacks the secrets {}", listing(&presence.missing_secrets)),
                "store each there with `berth secret set NAME`".to_owned(),
            ),
            (Some(_), _) => return None,
            (None, _) if node.is_fenced() => return None,
            (None, 0) => ("it is down".to_owned(), format!("start its agent, or `berth node rm {name}`")),
            (None, count) => {
                let failure = self.role.fence_failure(name).map(|why| format!(" ({why})")).unwrap_or_default();
                (
                    format!("it is down, and its volumes ({count}) wait for its return or a fence{failure}"),
                    format!("start it; or, once it is off or cut from the storage, `berth node fence {name}`"),
                )
            }
        };
        Some(Problem::new(format!("node {name}"), reason, advice))
    }

    /// Teardowns here that no record speaks of any more, as after a fence.
    fn leftover_problems(&self) -> impl Iterator<Item = Problem> {
        self.node.reports().filter_map(|report| {
            let retry_status = report.retry_status.as_ref()?;
            let has_record = self.role.catalog().volume(report.subject).is_some_and(|it| it.concerns(&report.node));
            let name = self.node.name_of(report.subject).filter(|_| !has_record)?;
            let advice = "stop what still uses it, mend the plugin, or reboot; its teardown is tried again by itself";
            Some(Problem::new(format!("volume {name}"), format!("left over on this node: {retry_status}"), advice))
        })
    }
}

/// Plugins that have volumes, and that no node has in its config. A node that is down may have any.
fn unconfigured_plugins(catalog: &Catalog) -> impl Iterator<Item = Problem> {
    let all_are_up = catalog.nodes().all(|node| catalog.presence(&node.name).is_some());
    let used: BTreeSet<&Name> = catalog.volumes_after("").map(|volume| &volume.spec.plugin).collect();
    let is_missing =
        move |plugin: &&Name| all_are_up && catalog.presences().all(|node| !node.plugins.contains_key(*plugin));
    used.into_iter().filter(is_missing).map(|plugin| {
        let advice = "put it back and send the agent SIGHUP, or `berth volume deregister` them";
        Problem::new(format!("plugin {plugin}"), "it has volumes, and is not in the config", advice)
    })
}

fn volume_problem(catalog: &Catalog, volume: &Volume) -> Option<Problem> {
    if volume.is_idle() && volume.lifecycle.phase == Phase::Ready {
        return None;
    }
    let (name, activity) = (&volume.name, catalog.volume_activity(volume));
    let evicted = volume.claims.iter().find(|claim| claim.intent == Intent::Evict);
    let (reason, advice) = match (activity.retry_status, activity.step, evicted) {
        (Some(retry_status), ..) => (retry_status.to_string(), way_out(volume, &retry_status)),
        (None, Some(step), Some(claim)) => {
            (step, format!("`berth unmount {name} --for {}`, or drain again with --force", claim.consumer))
        }
        (None, Some(_), None) => {
            let claims = volume.claims.iter().map(|claim| &claim.node);
            let mut nodes = claims.chain(volume.attachments.iter().map(|attachment| &attachment.node));
            (catalog.hindrance(&volume.spec.plugin, &volume.lifecycle, &mut nodes)?, GOES_ON.to_owned())
        }
        (None, None, _) => return None,
    };
    Some(Problem::new(format!("volume {name}"), reason, advice))
}

const GOES_ON: &str = "bring that back; the work then goes on by itself";

fn way_out(volume: &Volume, retry_status: &RetryStatus) -> String {
    let name = &volume.name;
    let releasing = volume.claims.iter().find(|claim| claim.intent == Intent::Release).map(|claim| &claim.consumer);
    match (retry_status.failure.op, retry_status.failure.code, releasing) {
        _ if volume.lifecycle.phase == Phase::Failed => {
            format!("mend the cause and `berth volume retry {name}`, or `berth volume rm {name}`")
        }
        _ if volume.lifecycle.phase == Phase::Deleting => {
            format!("mend the cause; or `berth volume deregister {name} --force` forgets it, and may leave its data")
        }
        (Op::CheckMount, ..) => format!("`berth volume remount {name}` takes it down and up again"),
        (Op::NodeExpand, ..) if retry_status.given_up => {
            format!("`berth volume remount {name}` lets it finish growing")
        }
        (Op::Unbind, ..) => {
            "close the files that are open in it, or stop what has it; it is then released by itself".to_owned()
        }
        (Op::StopHook, ..) => format!("mend the hook, or `berth volume update {name} --availability drain --force`"),
        (Op::Unpublish | Op::Unstage | Op::Detach, Code::NotFound, Some(consumer)) => {
            format!("if it is gone for good, `berth unmount {name} --for {consumer} --assume-gone`")
        }
        (Op::Detach, Code::NotFound, None) if volume.claims.is_empty() => {
            format!("if it is gone for good, `berth volume deregister {name} --force`")
        }
        _ => retry_advice(name, retry_status),
    }
}

fn retry_advice(name: &Name, retry_status: &RetryStatus) -> String {
    if retry_status.given_up {
        format!("mend the cause, then `berth volume retry {name}`")
    } else {
        format!("mend the cause; it is tried again by itself, or now by `berth volume retry {name}`")
    }
}

fn snapshot_problem(catalog: &Catalog, snapshot: &Snapshot) -> Option<Problem> {
    let (name, activity) = (&snapshot.name, catalog.snapshot_activity(snapshot));
    let (reason, advice) = match (activity.retry_status, snapshot.lifecycle.phase) {
        (Some(retry_status), Phase::Deleting) => (
            retry_status.to_string(),
            format!("mend the cause; or `berth snapshot rm {name} --forget` leaves its data"),
        ),
        (Some(retry_status), _) => {
            (retry_status.to_string(), format!("mend the cause and repeat the command, or `berth snapshot rm {name}`"))
        }
        (None, _) => {
            activity.step?;
            (catalog.hindrance(&snapshot.plugin, &snapshot.lifecycle, &mut std::iter::empty())?, GOES_ON.to_owned())
        }
    };
    Some(Problem::new(format!("snapshot {name}"), reason, advice))
}
