//! A consumer's hook: `start` once all its volumes are up, `stop` before any goes down.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::retry::Retry;
use crate::limits;
use crate::model::{
    ConsumerFailure, ConsumerName, Failure, Hook, OnFailure, Op, Outcome, Random, Reply, RetryStatus, Started,
    VolumeId, VolumeName,
};

/// Where one of a consumer's volumes stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MountPhase {
    Pending,
    Up,
    /// It no longer counts as mounted, and the consumer may still have files open in it.
    Lost,
    /// Mounted, and the consumer is asked to let go.
    Evicted,
    /// Mounted, and about to be taken down.
    Leaving,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConsumerMount {
    pub rank: u32,
    pub volume: VolumeId,
    pub name: VolumeName,
    pub path: PathBuf,
    pub phase: MountPhase,
    pub on_failure: OnFailure,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub enum RepairState {
    #[default]
    None,
    /// Its claims are taken down. Once they all are, they come up again.
    TakingDown,
    /// It has had its repairs, and still fails for this reason. That lasts for as long as the failure does.
    GivenUp(String),
    /// It fails for this reason, and only the manager can move it.
    AwaitsMove(String),
}

/// The check hook, since the last start.
#[derive(Default)]
struct Checks {
    is_running: bool,
    failures: u32,
    /// The failure that made it too many in a row.
    failure: Option<Box<Failure>>,
}

#[derive(Default)]
enum State {
    /// `start` has not been run.
    #[default]
    Idle,
    /// `start` has been run, with whatever outcome.
    Running,
    /// `start` has succeeded for these volumes. Nothing is stored for a consumer that has no hook.
    Started {
        record: Arc<Started>,
        has_hook: bool,
    },
    Stopped {
        has_hook: bool,
    },
}

#[derive(Default)]
pub struct Consumer {
    /// In the order that it asked for them.
    mounts: Vec<ConsumerMount>,
    state: State,
    retry: Option<Box<Retry>>,
    /// A hook is to be run, so a later agent must not take it for started.
    is_due: bool,
    /// A hook is running.
    busy: bool,
    /// As its claims' reports have it.
    was_started: bool,
    checks: Checks,
    repair: RepairState,
}

impl Consumer {
    /// It has a mount from before this agent started.
    pub fn may_be_running(&mut self) {
        self.state = State::Running;
    }

    pub fn restore(&mut self, started: &Arc<Started>) {
        self.state = State::Started { record: Arc::clone(started), has_hook: true };
    }

    pub fn stored(&self) -> Option<Arc<Started>> {
        match &self.state {
            State::Started { record, has_hook: true } if !self.is_due => Some(Arc::clone(record)),
            _ => None,
        }
    }

    /// True if that changed anything.
    pub fn set_mount(&mut self, volume: VolumeId, new: Option<ConsumerMount>) -> bool {
        let position = self.mounts.iter().position(|it| it.volume == volume);
        if position.and_then(|index| self.mounts.get(index)) == new.as_ref() {
            return false;
        }
        self.mounts.retain(|it| it.volume != volume);
        if let Some(new) = new {
            let index = self.mounts.partition_point(|it| (it.rank, it.volume) < (new.rank, new.volume));
            self.mounts.reserve_exact(1);
            self.mounts.insert(index, new);
        }
        true
    }

    pub fn volumes(&self) -> impl Iterator<Item = VolumeId> {
        self.mounts.iter().map(|it| it.volume)
    }

    pub fn paths(&self) -> Vec<(VolumeName, PathBuf)> {
        self.mounts.iter().map(|it| (it.name.clone(), it.path.clone())).collect()
    }

    /// Whether it has a mount, and no hook has stopped it.
    pub fn may_write(&self) -> bool {
        self.mounts.iter().any(|it| it.phase != MountPhase::Pending) && !self.was_stopped_by_hook()
    }

    pub fn is_finished(&self) -> bool {
        self.mounts.is_empty() && !self.busy
    }

    /// Whether a mount may be taken from it. With `forced`, one failed `stop` is enough.
    pub fn has_let_go(&self, forced: bool) -> bool {
        let stop_failed = self.retry_status().is_some_and(|retry_status| retry_status.failure.op == Op::StopHook);
        (!self.busy && matches!(self.state, State::Idle | State::Stopped { .. })) || (forced && stop_failed)
    }

    pub fn was_stopped_by_hook(&self) -> bool {
        matches!(self.state, State::Stopped { has_hook: true })
    }

    pub fn retry_status(&self) -> Option<&RetryStatus> {
        self.retry.as_ref()?.retry_status()
    }

    /// True if it was pausing.
    pub fn wake(&mut self) -> bool {
        self.retry.as_mut().map(|retry| retry.cut_short()).is_some()
    }

    /// The hook to run, and from when. `in_line` is whether it waits for further volumes.
    pub fn next(&mut self, in_line: bool) -> Option<(Op, Duration)> {
        let any = |phase| self.mounts.iter().any(|it| it.phase == phase);
        let is_complete =
            !in_line && !self.mounts.is_empty() && self.mounts.iter().all(|it| it.phase == MountPhase::Up);
        let op = match &self.state {
            _ if self.busy => return None,
            State::Running | State::Started { .. } if any(MountPhase::Leaving) => Some(Op::StopHook),
            State::Idle | State::Running | State::Started { .. } if any(MountPhase::Evicted) => Some(Op::StopHook),
            State::Started { record, .. } if record.volumes.iter().copied().eq(self.volumes()) => None,
            _ => is_complete.then_some(Op::StartHook),
        };
        self.is_due = op.is_some();
        if self.retry_status().is_some_and(|retry_status| Some(retry_status.failure.op) != op) {
            self.retry = None;
        }
        Some((op?, self.retry.as_ref().and_then(|retry| retry.end()).unwrap_or_default()))
    }

    pub fn begin(&mut self, consumer: &ConsumerName, op: Op) -> Hook {
        self.busy = true;
        self.state = State::Running;
        self.checks = Checks::default();
        self.hook(consumer, op)
    }

    fn hook(&self, consumer: &ConsumerName, op: Op) -> Hook {
        Hook { consumer: consumer.clone(), op, mounts: self.paths() }
    }

    /// `record` names the volumes that the hook was told of.
    pub fn finish(&mut self, op: Op, record: Started, outcome: Outcome, now: Duration, random: &mut Random) {
        self.busy = false;
        self.is_due = false;
        match outcome {
            Ok(reply) => {
                let has_hook = reply != Reply::NoHook;
                self.state = if op == Op::StopHook {
                    State::Stopped { has_hook }
                } else {
                    State::Started { record: Arc::new(record), has_hook }
                };
                self.retry = None;
            }
            Err(failure) => drop(self.retry.get_or_insert_default().fail(failure, false, now, random)),
        }
    }

    /// Whether `start` has succeeded for all the volumes that it has now, and they are up.
    pub fn is_started(&self) -> bool {
        let has_started =
            matches!(&self.state, State::Started { record, .. } if record.volumes.iter().copied().eq(self.volumes()));
        has_started && !self.is_due && self.mounts.iter().all(|it| it.phase == MountPhase::Up)
    }

    /// True if it has become started, or ceased to be, since the last call.
    pub fn review_started(&mut self) -> bool {
        let is_started = self.is_started();
        std::mem::replace(&mut self.was_started, is_started) != is_started
    }

    /// `None` unless it is started.
    pub fn begin_check(&mut self, consumer: &ConsumerName) -> Option<Hook> {
        self.checks.is_running = self.is_started();
        self.checks.is_running.then(|| self.hook(consumer, Op::CheckHook))
    }

    /// The outcome of a check that a start or stop has overtaken is dropped.
    pub fn finish_check(&mut self, outcome: Outcome) {
        match outcome {
            _ if !std::mem::take(&mut self.checks.is_running) => {}
            Ok(_) => self.checks = Checks::default(),
            Err(failure) => {
                self.checks.failures = self.checks.failures.saturating_add(1);
                if self.checks.failures == limits::FAILURES_IN_A_ROW {
                    self.checks.failure = Some(Box::new(failure));
                }
            }
        }
    }

    pub fn has_failed_checks(&self) -> bool {
        self.checks.failures > 0
    }

    /// Of its start hook or its check hook, once that has failed often enough to count.
    pub fn hook_failure(&self) -> Option<&Failure> {
        let of_start =
            self.retry_status().filter(|it| it.failure.op == Op::StartHook && it.attempts >= limits::FAILURES_IN_A_ROW);
        of_start.map(|retry_status| &retry_status.failure).or(self.checks.failure.as_deref())
    }

    /// For its claims' reports. A start hook that fails is in those as a step that is repeated.
    pub fn failure(&self) -> Option<ConsumerFailure> {
        match (&self.repair, &self.checks.failure) {
            (RepairState::GivenUp(reason), _) => Some(ConsumerFailure::NotRepaired(reason.clone())),
            (RepairState::AwaitsMove(reason), _) => Some(ConsumerFailure::AwaitsMove(reason.clone())),
            (_, failure) => failure.as_ref().map(|failure| ConsumerFailure::CheckFails(failure.message.clone())),
        }
    }

    /// What any one of its claims asks holds for the consumer as a whole.
    pub fn on_failure(&self) -> OnFailure {
        self.mounts.iter().map(|it| it.on_failure).max().unwrap_or_default()
    }

    pub fn repair(&self) -> &RepairState {
        &self.repair
    }

    pub fn set_repair(&mut self, repair: RepairState) {
        self.repair = repair;
    }
}
