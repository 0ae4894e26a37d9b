//! The problems that `berth status` lists: what is wrong, and the command that cures it.

use super::health;
use super::lists::listing;
use crate::engine::{Outage, ProblemKind};
use crate::manager::schedule_status::ScheduleProblem;
use crate::model::{
    Code, Intent, Op, Phase, Problem, RetryStatus, ScheduleName, Snapshot, Volume, format_size, format_timestamp,
};

impl From<ProblemKind<'_>> for Problem {
    fn from(kind: ProblemKind) -> Self {
        match kind {
            ProblemKind::StateDisk(reason) => {
                Self::new("state", reason, "free space there or mend the disk; work then goes on by itself")
            }
            ProblemKind::Etcd(outage) => Self::new("etcd", outage.to_string(), etcd_advice(&outage)),
            ProblemKind::Config(reason) => {
                Self::new("config", reason, "correct the file and `berth reload`, or restart the agent")
            }
            ProblemKind::Manifests(reason) => Self::new("manifests", reason, "correct the file, then `berth reload`"),
            ProblemKind::PluginNotReady(plugin, status) => Self::new(
                format!("plugin {plugin}"),
                format!("{}: {}", status.state, status.reason),
                "start or mend the plugin; its work then goes on by itself",
            ),
            ProblemKind::PluginNotConfigured(plugin) => Self::new(
                format!("plugin {plugin}"),
                "it has volumes, and is not in the config",
                "put it back and `berth reload`, or `berth volume deregister` them",
            ),
            ProblemKind::FencedNodeRuns(node) => Self::new(
                format!("node {node}"),
                "it is fenced, and running again",
                format!("`berth node activate {node}` lets it back in once it has cleaned up"),
            ),
            ProblemKind::MissingSecrets(node, secrets) => Self::new(
                format!("node {node}"),
                format!("it lacks the secrets {}", listing(secrets)),
                "store each there with `berth secret set NAME`",
            ),
            ProblemKind::NodeDown { node, volumes: 0, .. } => {
                Self::new(format!("node {node}"), "it is down", format!("start its agent, or `berth node rm {node}`"))
            }
            ProblemKind::NodeDown { node, volumes, delay } => {
                let delay = delay.map(|delay| delay.to_string()).unwrap_or_default();
                Self::new(
                    format!("node {node}"),
                    format!("it is down, and its volumes ({volumes}) wait for its return or a fence{delay}"),
                    format!("start it; or, once it is off or cut from the storage, `berth node fence {node}`"),
                )
            }
            ProblemKind::Pool(config, concern) => health::of_pool(config, &concern),
            ProblemKind::Concern { volume, on, concern } => health::of_volume(volume, on, concern),
            ProblemKind::ConsumerFails(volume, claim, failure) => health::of_consumer(volume, claim, failure),
            ProblemKind::ConsumerInLine(consumer, waiting) => Self::new(
                format!("consumer {consumer}"),
                waiting.to_string(),
                format!("it comes up by itself once that has changed; or `berth unmount --for {consumer}` gives it up"),
            ),
            ProblemKind::CannotDelete(name, waiting) => Self::new(
                format!("volume {name}"),
                waiting.to_string(),
                format!("bring back a plugin that does; or `berth volume deregister {name} --force` leaves its data"),
            ),
            ProblemKind::FencedNodeDown(node) => Self::new(
                format!("node {node}"),
                "it is fenced and down, so nothing can fail over to it",
                format!("start it and `berth node activate {node}`; if it is gone for good, `berth node rm {node}`"),
            ),
            ProblemKind::FencedNodeHolds(node) => Self::new(
                format!("node {node}"),
                "it was fenced while it ran, and keeps its volumes until it has torn them down or fallen silent",
                format!("once it is off or cut from the storage, `berth node fence {node} --force`"),
            ),
            ProblemKind::FenceFails(node, failure) => Self::new(
                format!("node {node}"),
                failure.to_string(),
                format!("mend fence_command; or, once the node is off, `berth node fence {node}`"),
            ),
            ProblemKind::Watchdog(reason) => Self::new(
                "watchdog",
                reason,
                "mend that; until then this node brings up no volume that needs it, and is not taken over by time",
            ),
            ProblemKind::EtcdMemberSilent(address, reason) => Self::new(
                format!("etcd member {address}"),
                format!("it does not answer ({reason}), so etcd may not outlast another failure"),
                "bring it back, or replace it with `etcdctl member`",
            ),
            ProblemKind::OnNode(node, problem) => Self::new(
                format!("node {node}"),
                format!("{}: {}", problem.subject, problem.reason),
                format!("on {node}: {}", problem.advice),
            ),
            ProblemKind::VolumeFails(volume, failure) => {
                Self::new(format!("volume {}", volume.name), failure.to_string(), volume_advice(volume, &failure))
            }
            ProblemKind::Undersized(volume) => {
                let (name, size, asked) = (&volume.name, volume.assured_size(), volume.spec.size.min);
                Self::new(
                    format!("volume {name}"),
                    format!("it is smaller than was asked: {} of {}", format_size(size), format_size(asked)),
                    format!(
                        "`berth volume expand {name} --size {asked}` grows it, and `--size {size}` accepts it as it is"
                    ),
                )
            }
            ProblemKind::Evicting(name, consumer, waiting) => Self::new(
                format!("volume {name}"),
                waiting.to_string(),
                format!("`berth unmount {name} --for {consumer}`, or drain again with --force"),
            ),
            ProblemKind::SnapshotFails(Snapshot { name, lifecycle, .. }, failure) => {
                let advice = match lifecycle.phase {
                    Phase::Deleting => {
                        format!("mend the cause; or `berth snapshot rm {name} --forget` leaves its data")
                    }
                    _ => format!("mend the cause and repeat the command, or `berth snapshot rm {name}`"),
                };
                Self::new(format!("snapshot {name}"), failure.to_string(), advice)
            }
            ProblemKind::Schedule(name, problem) => schedule_problem(name, problem),
            ProblemKind::Blocked(title, waiting) => {
                Self::new(title.to_string(), waiting.to_string(), "bring that back; the work then goes on by itself")
            }
            ProblemKind::NotResumed(consumer, failure) => Self::new(
                format!("consumer {consumer}"),
                format!("it may still be paused for a snapshot: {failure}"),
                format!("mend the hook {consumer}@snapshot, which is tried again by itself"),
            ),
            ProblemKind::Leftover(name, failure) => Self::new(
                format!("volume {name}"),
                format!("left over on this node: {failure}"),
                "stop what still uses it, mend the plugin, or reboot; its teardown is tried again by itself",
            ),
            ProblemKind::ImpossibleTransition(title, transition) => Self::new(
                title.to_string(),
                format!("its state machine met an event that it has no transition for ({transition})"),
                "restart the agent, which leaves mounts up and reads them anew; and report this as a bug in berth",
            ),
        }
    }
}

fn schedule_problem(name: &ScheduleName, problem: ScheduleProblem) -> Problem {
    let (reason, advice) = match problem {
        ScheduleProblem::VolumeGone(volume) => (
            format!("it takes no snapshot: there is no volume {volume}"),
            format!("give it other volumes with `berth schedule set {name}`, or `berth schedule rm {name}`"),
        ),
        ScheduleProblem::Failing(reason) => (
            format!("it takes no snapshot: {reason}"),
            format!("mend the cause; `berth schedule run {name}` then takes one without waiting for the next run"),
        ),
        ScheduleProblem::Late(due, Some(earlier)) => (
            format!("it is late: the run of {} waits for snapshot {earlier}", format_timestamp(due)),
            format!(
                "`berth snapshot inspect {earlier}` says what that waits for; or give the schedule a longer --every"
            ),
        ),
        ScheduleProblem::Late(due, None) => (
            format!("it is late: the run of {} has not begun", format_timestamp(due)),
            "see that the state can be written, and that the nodes' clocks agree; it is then made up once".into(),
        ),
        ScheduleProblem::ClockBehind(latest) => (
            format!(
                "it has a run dated {}, which is in the future; snapshots so dated are not pruned",
                format_timestamp(latest)
            ),
            format!(
                "set the clock; if it is right, `berth snapshot rm` those that `berth schedule inspect {name}` marks"
            ),
        ),
    };
    Problem::new(format!("schedule {name}"), reason, advice)
}

fn etcd_advice(outage: &Outage) -> String {
    let advice = match outage {
        Outage::Restored(_, silent) | Outage::RestoreAccepted(silent) if !silent.is_empty() => {
            let silent = listing(silent);
            return format!(
                "start {silent}, or once it is off `berth node fence` it; then `berth cluster accept-restore`"
            );
        }
        Outage::PeerImports(node) => {
            return format!("see that its agent runs; if the machine is gone for good, `berth node rm {node}`");
        }
        Outage::Restored(..) => {
            "`berth cluster accept-restore` keeps what the nodes have up, and follows the backup in all else"
        }
        Outage::RestoreAccepted(_) => "wait for that; a node of an earlier release must be upgraded or stopped",
        Outage::ImportRefused(_) => {
            "mend that in the cluster, and the import goes on by itself; mounts stay as they are"
        }
        Outage::OtherCluster => {
            "restore etcd or mend [cluster], and restart the agent; or `berth shutdown` to start afresh"
        }
        Outage::Unreachable(_) => {
            "bring etcd back, and work goes on by itself; mounts stay as they are, unless a watchdog guards them"
        }
        Outage::NoAnswerYet => "see that etcd runs, and that this node can reach it",
        Outage::NameInUse(_) => {
            "give each machine its own `node` and state_dir; or stop that one for good, and restart this one"
        }
        Outage::NameWasInUse(_) => {
            "if that machine is off, or was this one before it lost its state, restart this agent"
        }
    };
    advice.into()
}

fn volume_advice(volume: &Volume, retry_status: &RetryStatus) -> String {
    let name = &volume.name;
    let releasing = volume.claims.iter().find(|claim| claim.intent == Intent::Release).map(|claim| &claim.consumer);
    match (retry_status.failure.op, retry_status.failure.code, releasing) {
        _ if volume.lifecycle.phase == Phase::Failed => {
            format!("mend the cause and `berth volume retry {name}`, or `berth volume rm {name}`")
        }
        _ if volume.lifecycle.phase == Phase::Deleting => {
            format!("mend the cause; or `berth volume deregister {name} --force` forgets it, and may leave its data")
        }
        (Op::CheckMount, ..) => {
            format!("once its storage is sound, `berth volume remount {name}` takes it down and up again")
        }
        (Op::NodeExpand, ..) if retry_status.given_up => {
            format!("`berth volume remount {name}` lets it finish growing")
        }
        (Op::Unbind, ..) => {
            "close the files that are open in it, or stop what has it; it is then released by itself".to_owned()
        }
        (Op::StartHook, ..) => {
            format!("mend the hook or its service; it is run again by itself, or now by `berth volume retry {name}`")
        }
        (Op::StopHook, ..) => format!("mend the hook, or `berth volume update {name} --availability drain --force`"),
        (Op::Unpublish | Op::Unstage | Op::Detach, Code::NotFound, Some(consumer)) => {
            format!("if it is gone for good, `berth unmount {name} --for {consumer} --assume-gone`")
        }
        (Op::Detach, Code::NotFound, None) if volume.claims.is_empty() => {
            format!("if it is gone for good, `berth volume deregister {name} --force`")
        }
        (Op::Unpublish | Op::Unstage | Op::Detach, Code::NotFound, None) if !volume.claims.is_empty() => {
            format!("if that is gone for good, `berth unmount {name} --for CONSUMER --assume-gone`, and mount it again")
        }
        (Op::Publish, ..) if volume.claims.iter().any(|claim| claim.proven) => format!(
            "mend the cause, then `berth volume retry {name}`; if what is left of a dead mount is in the way, \
             `berth volume remount {name}`"
        ),
        _ if retry_status.given_up => format!("mend the cause, then `berth volume retry {name}`"),
        _ => format!("mend the cause; it is tried again by itself, or now by `berth volume retry {name}`"),
    }
}
