//! A consumer's hook: `start` once all its volumes are up, `stop` before any goes down.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::retry::Retry;
use crate::model::{ConsumerName, Hook, Op, Outcome, Random, Reply, RetryStatus, Started, VolumeId, VolumeName};

/// Where one of a consumer's volumes stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MountPhase {
    Pending,
    Up,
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
        Hook {
            consumer: consumer.clone(),
            op,
            mounts: self.mounts.iter().map(|it| (it.name.clone(), it.path.clone())).collect(),
        }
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
}
