//! Consumers' hooks: child processes that start and stop a service, and that outlive the agent that ran them.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use crate::model::{Cause, Code, ConsumerName, Failure, Hook, Op, Outcome, Reply};
use crate::mounts::text;
use crate::plan::Fault;
use crate::quiescing::is_snapshot_hook;
use crate::world::{Caller, World};

/// One machine's, in one boot.
#[derive(Default)]
pub struct Hooks {
    /// Hooks that have not ended, and the agents that ran them.
    children: BTreeMap<ConsumerName, (Caller, Hook)>,
    /// Consumers that a hook has started, and the volumes that they use.
    pub services: BTreeMap<ConsumerName, Vec<usize>>,
    /// Consumers that a failing disk still had as started when their agent died. That lasts until a later agent
    /// runs a hook of theirs.
    pub misremembered: BTreeSet<ConsumerName>,
    /// Volumes that a consumer without a hook was robbed of while its node had no lease. Nothing has stopped it.
    pub unstopped: BTreeSet<usize>,
    /// Paths whose mount has vanished by itself, until they are bound again.
    pub vanished: BTreeSet<Rc<str>>,
    /// Consumers whose check hook fails, whatever is done about it.
    pub sick: BTreeSet<ConsumerName>,
}

impl Hooks {
    pub fn uses(&self, consumer: &ConsumerName, lun: usize) -> bool {
        self.services.get(consumer).is_some_and(|luns| luns.contains(&lun))
    }

    pub fn is_sick(&self, consumer: &ConsumerName) -> bool {
        self.sick.contains(consumer)
    }

    pub fn is_starting(&self, consumer: &ConsumerName, path: &str) -> bool {
        self.children.get(consumer).is_some_and(|(_, hook)| {
            hook.op == Op::StartHook && hook.mounts.iter().any(|(_, given)| text(given) == path)
        })
    }
}

impl World {
    pub fn has_hook(&self, consumer: &ConsumerName) -> bool {
        self.plan.consumers.iter().any(|known| known.name == *consumer && known.has_hook)
    }

    /// The host lets no hook begin before an earlier agent's hook for the same consumer has ended.
    pub fn begin_hook(&mut self, caller: Caller, hook: &Hook) {
        if is_snapshot_hook(hook) {
            return self.begin_snapshot_hook(caller, hook);
        }
        if !self.has_hook(&hook.consumer) {
            return;
        }
        let hooks = &mut self.machines[caller.node].hooks;
        if hook.op == Op::CheckHook {
            let is_busy = hooks.children.get(&hook.consumer).is_some_and(|(parent, _)| *parent == caller);
            require!(!is_busy, "a check hook begins during a start or stop: {}", hook.consumer);
            return;
        }
        hooks.misremembered.remove(&hook.consumer);
        if let Some((parent, earlier)) = hooks.children.insert(hook.consumer.clone(), (caller, hook.clone())) {
            require!(parent != caller, "two hooks at once for one consumer: {}", hook.consumer);
            if self.dice.one_in(2) {
                self.apply_hook(caller.node, &earlier);
            }
        }
    }

    /// `caller` may have died since it ran the hook.
    pub fn end_hook(&mut self, caller: Caller, hook: &Hook) -> Outcome {
        if is_snapshot_hook(hook) {
            return self.end_snapshot_hook(caller, hook);
        }
        if hook.op == Op::CheckHook {
            return self.end_check_hook(caller.node, hook);
        }
        let children = &mut self.machines[caller.node].hooks.children;
        if children.get(&hook.consumer).is_none_or(|(parent, _)| *parent != caller) {
            return Ok(Reply::NoHook);
        }
        children.remove(&hook.consumer);
        // A hook that fails may have done its job first.
        let fails = self.strikes(Fault::HookFails);
        if !fails || self.dice.one_in(2) {
            self.apply_hook(caller.node, hook);
        }
        if fails { Err(Failure::new(hook.op, Code::Unknown, Cause::Local, "exit status 1")) } else { Ok(Reply::Done) }
    }

    fn apply_hook(&mut self, node: usize, hook: &Hook) {
        note!(self, node, "the {} of {} does its job", hook.op, hook.consumer);
        let hooks = &mut self.machines[node].hooks;
        if hook.op == Op::StopHook {
            hooks.services.remove(&hook.consumer);
            return;
        }
        let mut luns = Vec::new();
        for (_, path) in &hook.mounts {
            let mount = self.mounts.at(node, text(path));
            let may_be_missing = hooks.vanished.contains(text(path));
            require!(mount.is_some() || may_be_missing, "a consumer is started without its volume: {path:?}");
            luns.extend(mount.map(|(lun, _)| lun));
        }
        hooks.services.insert(hook.consumer.clone(), luns);
        self.note_started(node, &hook.consumer);
    }
}
