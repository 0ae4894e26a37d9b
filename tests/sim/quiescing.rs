//! Snapshot hooks: every `before` gets its `after`, and no snapshot that is handed out was cut under a writer.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::array::{name_of, number};
use crate::ledger::position;
use crate::model::{Call, Cause, Code, ConsumerName, Failure, Hook, Op, Outcome, Phase, Record, Reply};
use crate::plan::Fault;
use crate::world::{Caller, World};

pub const HOOK_TIMEOUT: Duration = Duration::from_secs(60);

/// A consumer on a node.
type Holder = (usize, ConsumerName);

#[derive(Default)]
pub struct Quiescing {
    /// Hooks that have not ended, and the agents that ran them.
    children: BTreeMap<Holder, (Caller, Op)>,
    /// They have had a `before`, and no `after` since.
    owed: BTreeSet<Holder>,
    /// With the boot that they were paused in.
    paused: BTreeMap<Holder, u32>,
    /// When each last became a service.
    started: BTreeMap<Holder, u64>,
    /// Snapshots of the array that were cut while a writer ran.
    torn: BTreeSet<usize>,
}

pub fn is_snapshot_hook(hook: &Hook) -> bool {
    matches!(hook.op, Op::BeforeSnapshotHook | Op::AfterSnapshotHook | Op::FindSnapshotHook)
}

impl World {
    fn has_snapshot_hook(&self, consumer: &ConsumerName) -> bool {
        self.plan.protects && self.has_hook(consumer)
    }

    /// As for the other hooks, the host waits for the one of an earlier agent.
    pub fn begin_snapshot_hook(&mut self, caller: Caller, hook: &Hook) {
        if hook.op == Op::FindSnapshotHook || !self.has_snapshot_hook(&hook.consumer) {
            return;
        }
        let holder = (caller.node, hook.consumer.clone());
        if let Some((parent, _)) = self.quiescing.children.insert(holder.clone(), (caller, hook.op)) {
            require!(parent != caller, "two snapshot hooks at once for one consumer: {}", hook.consumer);
        }
        if hook.op == Op::BeforeSnapshotHook {
            self.quiescing.owed.insert(holder);
        } else {
            self.quiescing.paused.remove(&holder);
        }
    }

    pub fn end_snapshot_hook(&mut self, caller: Caller, hook: &Hook) -> Outcome {
        if !self.has_snapshot_hook(&hook.consumer) {
            return Ok(Reply::NoHook);
        }
        let holder = (caller.node, hook.consumer.clone());
        if self.quiescing.children.get(&holder) != Some(&(caller, hook.op)) {
            return Ok(Reply::Done);
        }
        self.quiescing.children.remove(&holder);
        let fails = self.strikes(Fault::HookFails);
        if hook.op == Op::AfterSnapshotHook {
            self.quiescing.owed.remove(&holder);
        } else if !fails {
            self.quiescing.paused.insert(holder, self.machines[caller.node].boots);
            self.tally.pauses += 1;
        }
        if fails { Err(Failure::new(hook.op, Code::Unknown, Cause::Local, "exit status 1")) } else { Ok(Reply::Done) }
    }

    pub fn note_started(&mut self, node: usize, consumer: &ConsumerName) {
        let now = self.last_serial();
        self.quiescing.started.insert((node, consumer.clone()), now);
    }

    /// The array has just cut its latest snapshot. A consumer that was started after that was asked for does not count.
    pub fn note_cut(&mut self, call: &Call) {
        let shot = self.array.shots.len() - 1;
        let asked = name_of(call).map_or(0, |name| self.ledger.snapshots.first_stored(name));
        let runs = |(holder, started): (&Holder, &u64)| {
            let (node, consumer) = (holder.0, &holder.1);
            let machine = &self.machines[node];
            let writes = |lun| {
                machine.hooks.uses(consumer, lun)
                    && self.mounts.on(lun, node).any(|it| it.is_for(consumer) && !it.read_only)
            };
            let mut luns = self.array.shots[shot].cuts.iter().filter_map(|cut| number(cut.source.as_str()));
            let is_paused = self.quiescing.paused.get(holder) == Some(&machine.boots);
            *started < asked && !is_paused && !machine.fenced && self.has_snapshot_hook(consumer) && luns.any(writes)
        };
        if self.quiescing.started.iter().any(runs) {
            note!(self, 0, "shot/{shot} is cut under a writer");
            self.quiescing.torn.insert(shot);
        }
    }

    pub fn check_no_snapshot_is_torn(&self) {
        for record in self.stored() {
            let Record::Snapshot(snapshot) = record else { continue };
            let is_torn = position(snapshot.external_id()).is_some_and(|shot| self.quiescing.torn.contains(&shot));
            require!(
                !is_torn || snapshot.lifecycle.phase != Phase::Ready,
                "a snapshot was cut under a writer: {}",
                snapshot.name
            );
        }
    }

    pub fn check_everybody_is_resumed(&self) {
        require!(self.quiescing.owed.is_empty(), "a `before` never gets its `after`: {:?}", self.quiescing.owed);
    }
}
