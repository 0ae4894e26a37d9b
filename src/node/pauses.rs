//! Runs the `@snapshot` hooks: `before` for the consumers that a snapshot's record names, and `after` once none does.
//!
//! Every `before` gets its `after`. That is stored first, so that the next agent knows it too. And a pause ends by this
//! node's own clock, so that it never waits for a manager or a plugin that has gone silent.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use log::Level;

use super::consumer::Consumer;
use super::consumers::Consumers;
use super::machine::Machine;
use super::retry::{Retry, is_news};
use crate::model::{
    Cause, Change, Code, ConsumerName, Event, Failure, Hook, Key, Op, Outcome, Pause, PauseProgress, PausedConsumer,
    Random, Record, RecordId, Reply, RetryStatus, Serial, Unknown, format_duration,
};

#[derive(Default)]
pub struct Pauses {
    /// By snapshot.
    rounds: BTreeMap<RecordId, Round>,
    paused: BTreeMap<ConsumerName, Paused>,
    /// Their record must be written or deleted.
    unsaved: BTreeSet<ConsumerName>,
    /// Those that had the hook when it was last looked for.
    with_hook: BTreeSet<ConsumerName>,
    to_look_for: BTreeSet<ConsumerName>,
}

/// This node's part in one [`Pause`].
struct Round {
    serial: Serial,
    is_cut: bool,
    waiting: Vec<ConsumerName>,
    /// Their present pause is for this snapshot, and perhaps for others.
    joined: Vec<ConsumerName>,
    progress: Option<PauseProgress>,
}

struct Paused {
    record: Arc<PausedConsumer>,
    state: State,
    /// Of the `after`.
    retry: Retry,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    BeforeIsDue,
    InBefore,
    HeldUntil(Duration),
    /// The machine has rebooted since the `before`, and the consumer's volumes are not up yet.
    AwaitingMounts,
    AfterIsDue,
    InAfter,
}

impl Round {
    /// Its consumers are no longer held for it.
    fn end(&mut self, why: PauseProgress) {
        self.waiting.clear();
        self.joined.clear();
        self.progress = Some(why);
    }

    fn has_ended(&self) -> bool {
        matches!(
            self.progress,
            Some(PauseProgress::HeldToTheEnd | PauseProgress::Interrupted | PauseProgress::Failed(_))
        )
    }
}

impl Pauses {
    /// Takes over the `after` that an earlier agent owes.
    pub fn restore(&mut self, record: &Arc<PausedConsumer>, boot: &str) {
        let state = if record.boot == boot { State::AfterIsDue } else { State::AwaitingMounts };
        self.paused
            .insert(record.consumer.clone(), Paused { record: Arc::clone(record), state, retry: Retry::default() });
    }

    /// What a snapshot's record asks for now.
    pub fn assign(&mut self, snapshot: RecordId, pause: Option<&Pause>, machine: &Machine) {
        let waiting: Vec<_> = pause.iter().flat_map(|pause| pause.consumers_on(&machine.name)).cloned().collect();
        let Some(pause) = pause.filter(|_| !waiting.is_empty()) else {
            self.rounds.remove(&snapshot);
            return;
        };
        if self.rounds.get(&snapshot).is_none_or(|round| round.serial != pause.serial) {
            let mut round = Round { serial: pause.serial, is_cut: false, waiting, joined: Vec::new(), progress: None };
            // It was granted on the word of an earlier agent, and has not lasted.
            if pause.is_granted {
                round.end(PauseProgress::Interrupted);
            }
            self.rounds.insert(snapshot, round);
        }
        self.rounds.entry(snapshot).and_modify(|round| round.is_cut = pause.is_cut);
    }

    pub fn progress(&self, snapshot: RecordId) -> Option<(Serial, &PauseProgress)> {
        let round = self.rounds.get(&snapshot)?;
        Some((round.serial, round.progress.as_ref()?))
    }

    /// Whether the snapshot must not be cut just now, as far as this node can tell.
    pub fn forbid_cut(&self, snapshot: RecordId) -> bool {
        self.rounds.get(&snapshot).is_some_and(|round| round.progress.is_none() || round.has_ended())
    }

    /// Brings everything up to date, and gives the snapshots whose progress has changed. Unless the node `may_hold`, it
    /// pauses nobody, and resumes those that it has paused.
    pub fn settle(&mut self, consumers: &Consumers, machine: &Machine, may_hold: bool, now: Duration) -> Vec<RecordId> {
        let mut changed = Vec::new();
        let mut rounds = std::mem::take(&mut self.rounds);
        for (snapshot, round) in rounds.iter_mut().filter(|(_, round)| !round.has_ended()) {
            let before = round.progress.clone();
            if round.is_cut {
                round.end(PauseProgress::HeldToTheEnd);
            } else if may_hold {
                self.advance(round, consumers, machine, now);
            } else if !round.joined.is_empty() {
                round.end(PauseProgress::Interrupted);
            }
            changed.extend((round.progress != before).then_some(*snapshot));
        }
        self.rounds = rounds;
        self.release_unneeded(consumers, machine);
        changed
    }

    fn advance(&mut self, round: &mut Round, consumers: &Consumers, machine: &Machine, now: Duration) {
        for name in std::mem::take(&mut round.waiting) {
            let Some(consumer) = consumers.get(&name).filter(|consumer| consumer.may_write()) else { continue };
            let list = if self.join(&name, consumer, machine, now) { &mut round.joined } else { &mut round.waiting };
            list.push(name);
        }
        let state = |name| self.paused.get(name).map(|paused| paused.state);
        if let Some(name) =
            round.joined.iter().find(|name| matches!(state(name), Some(State::HeldUntil(end)) if end <= now))
        {
            let limit = format_duration(machine.hook_timeout);
            let message =
                format!("{name} was resumed, since the snapshot was not cut within the hook_timeout of {limit}");
            let failure = Failure::new(Op::BeforeSnapshotHook, Code::FailedPrecondition, Cause::Local, message);
            round.end(PauseProgress::Failed(Box::new(failure)));
        } else if round.waiting.is_empty()
            && round.joined.iter().all(|name| matches!(state(name), Some(State::HeldUntil(_))))
        {
            round.progress = Some(if round.joined.is_empty() { PauseProgress::NoHooks } else { PauseProgress::Paused });
        }
    }

    /// Snapshots that overlap share one pause, while it has most of its time left. False if this one must wait.
    fn join(&mut self, name: &ConsumerName, consumer: &Consumer, machine: &Machine, now: Duration) -> bool {
        match self.paused.get(name).map(|paused| (paused.state, paused.retry.retry_status().is_some())) {
            Some((State::BeforeIsDue | State::InBefore, _)) => return true,
            Some((State::HeldUntil(end), _)) => return end.saturating_sub(now) > machine.hook_timeout / 2,
            // An `after` that keeps failing must not stop all further snapshots.
            None | Some((State::AfterIsDue, true)) => {}
            Some(_) => return false,
        }
        let (mounts, boot) = (consumer.paths(), machine.boot.clone());
        let record = Arc::new(PausedConsumer { consumer: name.clone(), mounts, boot, unknown: Unknown::new() });
        let retry = self.paused.remove(name).map(|paused| paused.retry).unwrap_or_default();
        self.paused.insert(name.clone(), Paused { record, state: State::BeforeIsDue, retry });
        self.unsaved.insert(name.clone());
        true
    }

    fn release_unneeded(&mut self, consumers: &Consumers, machine: &Machine) {
        self.paused.retain(|name, paused| {
            let is_needed = self.rounds.values().any(|round| round.joined.contains(name));
            let is_up_or_gone =
                || machine.synced && consumers.get(name).is_none_or(|it| it.may_write() || it.is_finished());
            match paused.state {
                State::BeforeIsDue if !is_needed && paused.retry.retry_status().is_none() => {
                    self.unsaved.insert(name.clone());
                    return false;
                }
                State::BeforeIsDue | State::HeldUntil(_) if !is_needed => paused.state = State::AfterIsDue,
                State::AwaitingMounts if is_up_or_gone() => paused.state = State::AfterIsDue,
                _ => {}
            }
            true
        });
    }

    /// The other nodes must know who has the hook, for when this one is down and cannot be asked.
    pub fn look_for_hook(&mut self, consumer: &ConsumerName, machine: &Machine) {
        self.to_look_for.extend(machine.in_cluster.then(|| consumer.clone()));
    }

    /// A consumer that has just started counts as having the hook, until it has been looked for.
    pub fn presume_hook(&mut self, consumer: &ConsumerName, machine: &Machine) {
        self.with_hook.extend(machine.in_cluster.then(|| consumer.clone()));
        self.look_for_hook(consumer, machine);
    }

    pub fn has_hook(&self, consumer: &ConsumerName) -> bool {
        self.with_hook.contains(consumer)
    }

    /// Begins a hook that is due. An `after` needs no state disk.
    pub fn begin_hook(&mut self, now: Duration) -> Option<Hook> {
        for (name, paused) in &mut self.paused {
            let (op, state) = match paused.state {
                State::AfterIsDue if paused.retry.end().is_some_and(|end| end <= now) => {
                    (Op::AfterSnapshotHook, State::InAfter)
                }
                State::BeforeIsDue if !self.unsaved.contains(name) => (Op::BeforeSnapshotHook, State::InBefore),
                _ => continue,
            };
            paused.state = state;
            return Some(Hook { consumer: name.clone(), op, mounts: paused.record.mounts.clone() });
        }
        self.to_look_for.pop_first().map(|consumer| Hook { consumer, op: Op::FindSnapshotHook, mounts: Vec::new() })
    }

    /// Gives the snapshots that have failed by it, and what there is to tell.
    pub fn finish_hook(
        &mut self,
        (name, op, outcome): (&ConsumerName, Op, Outcome),
        consumers: &Consumers,
        machine: &Machine,
        now: Duration,
        random: &mut Random,
    ) -> (Vec<RecordId>, Option<Event>) {
        let is_absent = outcome == Ok(Reply::NoHook);
        if !is_absent {
            self.with_hook.insert(name.clone());
        }
        self.with_hook.retain(|other| consumers.get(other).is_some() && !(is_absent && other == name));
        let event = |level, message| Some(Event { level, kind: "consumer", name: name.to_string(), message });
        let Some(paused) = self.paused.get_mut(name).filter(|_| op != Op::FindSnapshotHook) else {
            return (Vec::new(), None);
        };
        match (op, outcome) {
            (Op::BeforeSnapshotHook, Ok(_)) if !is_absent => {
                paused.state = State::HeldUntil(now.saturating_add(machine.hook_timeout));
                paused.retry.cut_short();
            }
            // It may have paused half of what it had to, so it gets its `after` too.
            (Op::BeforeSnapshotHook, Err(failure)) => {
                paused.state = State::AfterIsDue;
                paused.retry.cut_short();
                let mut failed = Vec::new();
                for (snapshot, round) in self.rounds.iter_mut().filter(|(_, round)| round.joined.contains(name)) {
                    round.end(PauseProgress::Failed(Box::new(failure.clone())));
                    failed.push(*snapshot);
                }
                return (failed, None);
            }
            (_, Err(failure)) if consumers.get(name).is_some() => {
                paused.state = State::AfterIsDue;
                let status = paused.retry.fail(failure, false, now, random);
                return (Vec::new(), event(Level::Warn, format!("{status}; trying again")).filter(|_| is_news(status)));
            }
            (_, outcome) => {
                self.paused.remove(name);
                self.unsaved.insert(name.clone());
                self.rounds.values_mut().for_each(|round| round.joined.retain(|other| other != name));
                return (Vec::new(), outcome.err().and_then(|failure| event(Level::Warn, failure.to_string())));
            }
        }
        (Vec::new(), None)
    }

    /// `lease_end` is when this node must stop trusting the records.
    pub fn next_deadline(&self, lease_end: Duration, now: Duration) -> Option<Duration> {
        let deadline = |paused: &Paused| match paused.state {
            State::HeldUntil(end) => Some(end.min(lease_end)),
            State::AfterIsDue => paused.retry.end(),
            _ => None,
        };
        self.paused.values().filter_map(deadline).filter(|deadline| *deadline > now).min()
    }

    /// Whether a consumer is paused that has not had a first try of its `after`.
    pub fn hold_anybody(&self) -> bool {
        self.paused
            .values()
            .any(|paused| paused.state != State::AwaitingMounts && paused.retry.retry_status().is_none())
    }

    /// The consumers whose `after` fails.
    pub fn unresumed(&self) -> impl Iterator<Item = (&ConsumerName, &RetryStatus)> {
        self.paused.iter().filter_map(|(name, paused)| Some((name, paused.retry.retry_status()?)))
    }

    pub fn has_unsaved(&self) -> bool {
        !self.unsaved.is_empty()
    }

    pub fn changes(&self) -> impl Iterator<Item = Change> {
        self.unsaved.iter().map(|name| match self.paused.get(name) {
            Some(paused) => Change::Put(Record::Paused(Arc::clone(&paused.record))),
            None => Change::Delete(Key::Paused(name.clone())),
        })
    }

    pub fn saved(&mut self) {
        self.unsaved.clear();
    }
}
