//! The agent's threads for one plugin. Handshakes, probes and calls share them, so a call can wait in the queue
//! behind a probe that hangs, and leave long after the engine released it.

use std::collections::VecDeque;
use std::time::Duration;

use crate::model::{Cause, Code, Failure, Lease, Op, Outcome, PluginCall, PluginConfig, PluginName, Task, Work};
use crate::plan::{CALL_TIMEOUT, Fault, NODE_TIMEOUT};
use crate::plugin::is_query;
use crate::world::{Caller, Due, World};

pub struct Threads {
    /// `None` while the plugin is not in the config.
    config: Option<PluginConfig>,
    queue: VecDeque<Job>,
    /// The tasks that have a thread.
    running: Vec<u64>,
    /// The calls that the engine has released and not heard of since.
    calls: Vec<u64>,
    /// The plugin has left the config with calls out, so the engine has lost count of them until none is out.
    miscounted: bool,
}

struct Job {
    task: Task,
    /// The node's lease when the engine released it.
    lease: Option<Lease>,
}

impl Threads {
    pub fn new(config: PluginConfig) -> Self {
        let queue = VecDeque::new();
        Self { config: Some(config), queue, running: Vec::new(), calls: Vec::new(), miscounted: false }
    }

    /// The engine is told that a task has ended.
    pub fn note_reported(&mut self, task: u64) {
        self.calls.retain(|other| *other != task);
        self.miscounted &= !self.calls.is_empty();
    }

    pub fn has_queue(&self) -> bool {
        !self.queue.is_empty()
    }
}

fn plugin_of(work: &Work) -> &PluginName {
    match work {
        Work::Call(request) => &request.plugin,
        Work::Handshake(plugin) | Work::Probe(plugin) => plugin,
        _ => unreachable!("other work needs no plugin"),
    }
}

/// A node that may have been fenced may still take down what it has, and ask questions.
fn needs_lease(op: Op) -> bool {
    !matches!(op, Op::Unpublish | Op::Unstage) && !is_query(op)
}

impl World {
    /// A plugin whose settings have changed gets new threads and no connection.
    pub fn configure_threads(&mut self, node: usize, configs: &[PluginConfig]) {
        for product in 0..self.machines[node].threads.len() {
            let config = configs.iter().find(|config| config.name == self.plan.products[product].name);
            let machine = &mut self.machines[node];
            let threads = &mut machine.threads[product];
            if threads.config.as_ref() == config {
                continue;
            }
            threads.config = config.cloned();
            threads.miscounted |= config.is_none() && !threads.calls.is_empty();
            threads.running.clear();
            machine.plugins[product].connected = false;
            for Job { task, .. } in std::mem::take(&mut threads.queue) {
                let failure = Failure::new(task.work.op(), Code::Unavailable, Cause::Disconnected, "closed");
                self.fail_at_once(self.caller(node), product, task.id, failure);
            }
        }
    }

    pub fn enqueue(&mut self, caller: Caller, task: Task) {
        let product = self.product(plugin_of(&task.work));
        let lease = self.etcd.links[caller.node].lease;
        // Looks have threads of their own.
        if let Work::Call(request) = &task.work
            && matches!(request.call.op(), Op::Stats | Op::GetVolume | Op::GetCapacity)
        {
            if let Err(failure) = self.take_call(caller, task.id, (**request).clone(), lease) {
                self.finish(caller, task.id, Err(failure));
            }
            return;
        }
        let is_call = matches!(task.work, Work::Call(_));
        if is_call && self.plan.clustered && self.strikes(Fault::PauseBeforeCall) && self.dice.one_in(2) {
            note!(self, caller.node, "the agent is stopped before its thread takes the call");
            self.machines[caller.node].paused_until = self.now + NODE_TIMEOUT / 2 + self.dice.span(NODE_TIMEOUT * 4);
        }
        let threads = &mut self.machines[caller.node].threads[product];
        if is_call {
            threads.calls.push(task.id);
            let has_room = threads.calls.len() <= self.plan.products[product].max_calls;
            require!(has_room || threads.miscounted, "more calls in flight than max_calls");
        }
        threads.queue.push_back(Job { task, lease });
        self.serve_queue(caller, product);
    }

    pub fn serve_queue(&mut self, caller: Caller, product: usize) {
        if !self.is_alive(caller) {
            return;
        }
        if let Some(left) = self.pause_left(caller.node) {
            return self.schedule(left, Due::Queue(caller, product));
        }
        while self.machines[caller.node].threads[product].running.len() < self.plan.products[product].max_calls {
            let threads = &mut self.machines[caller.node].threads[product];
            let Some(Job { task, lease }) = threads.queue.pop_front() else { return };
            threads.running.push(task.id);
            match task.work {
                Work::Call(request) => {
                    if let Err(failure) = self.take_call(caller, task.id, *request, lease) {
                        self.fail_at_once(caller, product, task.id, failure);
                    }
                }
                _ => self.begin_check(caller, task),
            }
        }
    }

    fn take_call(
        &mut self,
        caller: Caller,
        task: u64,
        request: PluginCall,
        lease: Option<Lease>,
    ) -> Result<(), Failure> {
        let op = request.call.op();
        if request.send_by.is_some_and(|time| self.agent_time(caller.node) >= time) {
            self.tally.late_calls += 1;
            return Err(Failure::too_late(op));
        }
        if self.plan.clustered && needs_lease(op) {
            let is_live = lease.is_some_and(|lease| self.etcd.is_live(lease, self.now));
            require!(is_live, "a call leaves after the lease has lapsed: {op}");
        }
        self.send_call(caller, task, request)
    }

    fn begin_check(&mut self, caller: Caller, task: Task) {
        let hangs = self.strikes(Fault::HungProbe);
        let takes = if hangs { CALL_TIMEOUT } else { self.latency(Fault::SlowCall, CALL_TIMEOUT / 4) };
        self.schedule(takes, Due::Check(caller, Box::new(task), hangs));
    }

    /// A check that has hung either times out, or is answered at the last moment.
    pub fn end_check(&mut self, caller: Caller, task: Task, has_hung: bool) {
        if !self.is_alive(caller) {
            return;
        }
        let plugin = plugin_of(&task.work);
        let outcome = match task.work {
            _ if has_hung && self.dice.one_in(2) => {
                Err(Failure::new(Op::Probe, Code::DeadlineExceeded, Cause::Status, "no answer"))
            }
            Work::Handshake(_) => self.handshake(caller.node, plugin),
            _ => self.probe(caller.node, plugin),
        };
        self.end_job(caller, self.product(plugin), task.id, outcome);
    }

    /// Tells the agent, and gives the thread to the next in the queue.
    pub fn end_job(&mut self, caller: Caller, product: usize, task: u64, outcome: Outcome) {
        if self.is_alive(caller) {
            self.free_thread(caller, product, task);
            self.report(caller, task, outcome);
            // A plugin that is going down takes no further call at this instant.
            if self.machines[caller.node].threads[product].has_queue() {
                self.schedule(Duration::ZERO, Due::Queue(caller, product));
            }
        }
    }

    fn fail_at_once(&mut self, caller: Caller, product: usize, task: u64, failure: Failure) {
        self.free_thread(caller, product, task);
        self.finish(caller, task, Err(failure));
    }

    fn free_thread(&mut self, caller: Caller, product: usize, task: u64) {
        self.machines[caller.node].threads[product].running.retain(|other| *other != task);
    }
}
