//! Plugin processes: handshakes, calls in flight, and all that befalls a call.

use std::sync::Arc;
use std::time::Duration;

use crate::array::{host_number, name_of, number, volume_of};
use crate::engine::Input;
use crate::model::{
    Call, Cause, Code, Failure, Feature, NodeService, Op, Outcome, PluginCall, PluginInfo, PluginName, Reply, WorkEvent,
};
use crate::mounts::{Kind, text};
use crate::plan::{CALL_TIMEOUT, Fault, OWNER, Product, features, zone};
use crate::world::{Caller, Due, World};

/// One node's plugin process.
pub struct Instance {
    pub running: bool,
    /// Its Probe says that it is ready.
    pub well: bool,
    /// The running agent has shaken hands with this very process.
    pub connected: bool,
    pub controller: Option<Vec<Feature>>,
    pub node: Vec<Feature>,
}

impl Instance {
    pub fn new(product: &Product, node: usize) -> Self {
        let controller = product.controller.clone().filter(|_| node < product.controllers);
        Self { running: true, well: true, connected: false, controller, node: product.node.clone() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Works,
    Fails(Code),
    WorksButSays(Code),
    Hollow,
    OkWithoutEffect,
}

/// A call that is inside the plugin.
pub struct Flight {
    pub id: u64,
    pub caller: Caller,
    pub task: u64,
    pub product: usize,
    pub call: Call,
    /// How far its caller had followed the records when it sent it.
    pub sent: u64,
    fate: Fate,
    /// Its caller has neither given up nor died.
    awaited: bool,
}

pub fn is_for_node(op: Op) -> bool {
    matches!(op, Op::Stage | Op::Unstage | Op::Publish | Op::Unpublish | Op::NodeExpand | Op::Stats)
}

/// Whether it changes nothing, and only answers a client's question.
pub fn is_query(op: Op) -> bool {
    use Op::*;
    matches!(op, Stats | GetVolume | GetSnapshot | GetGroupSnapshot | ListVolumes | ListSnapshots | GetCapacity)
}

impl Flight {
    /// The one node that the call is about, if it is not about the volume as a whole.
    fn place(&self) -> Option<usize> {
        match &self.call {
            Call::Attach { node, .. } | Call::Detach { node, .. } => Some(host_number(node)),
            call => is_for_node(call.op()).then_some(self.caller.node),
        }
    }

    fn subject(&self) -> Option<&str> {
        match &self.call {
            Call::DeleteSnapshot { id } | Call::DeleteGroupSnapshot { id, .. } => Some(id.as_str()),
            Call::Validate { .. } => None,
            call => volume_of(call).map(|id| id.as_str()).or(name_of(call)),
        }
    }

    /// Whether the plugin would hold one lock for both. Its controller and node services share none.
    fn overlaps(&self, other: &Self) -> bool {
        self.subject().is_some()
            && self.subject() == other.subject()
            && is_for_node(self.call.op()) == is_for_node(other.call.op())
            && (self.place() == other.place() || self.place().is_none() || other.place().is_none())
    }
}

fn status<T>(op: Op, code: Code) -> Result<T, Failure> {
    Err(Failure::new(op, code, Cause::Status, "simulated"))
}

impl World {
    pub fn product(&self, plugin: &PluginName) -> usize {
        let found = self.plan.products.iter().position(|product| product.name == *plugin);
        found.unwrap_or_else(|| violated!("work for a plugin that is not configured: {plugin}"))
    }

    pub fn handshake(&mut self, node: usize, plugin: &PluginName) -> Outcome {
        let index = self.product(plugin);
        let instance = &mut self.machines[node].plugins[index];
        instance.connected = instance.running;
        if !instance.running {
            return Err(Failure::new(Op::GetPluginInfo, Code::Unavailable, Cause::Disconnected, "no socket"));
        }
        if let Err(failure) = self.probe(node, plugin) {
            self.machines[node].plugins[index].connected = false;
            return Err(failure);
        }
        let (product, instance) = (&self.plan.products[index], &self.machines[node].plugins[index]);
        Ok(Reply::PluginInfo(Arc::new(PluginInfo {
            name: "sim".into(),
            version: "1".into(),
            plugin: features(&product.plugin),
            controller: instance.controller.as_deref().map(features),
            node: Some(NodeService {
                features: features(&instance.node),
                id: format!("host/{node}").parse().ok(),
                max_volumes: product.max_volumes,
                topology: if product.plugin.contains(&Feature::Topology) { zone(node) } else { Default::default() },
            }),
        })))
    }

    pub fn probe(&mut self, node: usize, plugin: &PluginName) -> Outcome {
        match self.machines[node].plugins[self.product(plugin)] {
            Instance { connected: false, .. } => {
                Err(Failure::new(Op::Probe, Code::Unavailable, Cause::Disconnected, ""))
            }
            Instance { well: true, .. } => Ok(Reply::Done),
            _ if self.dice.one_in(2) => status(Op::Probe, Code::FailedPrecondition),
            _ => Err(Failure::new(Op::Probe, Code::Ok, Cause::Declined, "not ready")),
        }
    }

    /// Fails if the call ends without getting to work in the plugin.
    pub fn send_call(&mut self, caller: Caller, task: u64, request: PluginCall) -> Result<(), Failure> {
        let (product, op) = (self.product(&request.plugin), request.call.op());
        let machine = &mut self.machines[caller.node];
        if !machine.plugins[product].connected {
            return Err(Failure::new(op, Code::Unavailable, Cause::Disconnected, "closed"));
        }
        let takes_secrets = !matches!(op, Op::Unstage | Op::Unpublish | Op::Stats);
        if takes_secrets && !request.secrets.is_empty() && !machine.has_secret {
            return Err(Failure::new(op, Code::FailedPrecondition, Cause::Local, "no secret"));
        }
        if let Call::Stage { staging: path, volume, .. } | Call::Publish { target: path, volume, .. } = &request.call {
            machine.directories.insert(text(&path.host).into(), number(volume.id.as_str()));
        }
        if machine.cut_off {
            return status(op, Code::Unavailable);
        }
        if let Some(lun) = volume_of(&request.call).and_then(|id| self.array.lun(id, caller.node)) {
            let wanted = &self.plan.volumes[self.array.luns[lun].owner].1.secrets;
            require!(!takes_secrets || request.secrets == *wanted, "{op} lacks the volume's secrets");
        }
        self.tally.calls += 1;
        self.tally.ops |= 1 << op as u32;
        if let Some(calls) = &mut self.calls {
            calls.push((self.now, op));
        }
        let (id, sent) = (self.serial(), self.informed(caller.node));
        let mut flight =
            Flight { id, caller, task, product, call: request.call, sent, fate: Fate::Works, awaited: true };
        self.judge(&flight);
        if self.is_locked(&flight) {
            return status(op, Code::Aborted);
        }
        flight.fate = self.fate_of(op);
        let mut takes = self.latency(Fault::SlowCall, CALL_TIMEOUT / 2);
        if self.strikes(Fault::CallOutlivesTimeout) {
            takes = CALL_TIMEOUT + self.dice.span(CALL_TIMEOUT * 4);
            self.schedule(CALL_TIMEOUT, Due::Timeout(flight.id));
        }
        self.schedule(takes, Due::Landing(flight.id));
        self.flights.push(flight);
        Ok(())
    }

    fn is_locked(&self, flight: &Flight) -> bool {
        let is_twin = |other: &&Flight| {
            other.awaited
                && other.caller == flight.caller
                && other.subject().is_some_and(|it| Some(it) == flight.subject())
        };
        for twin in self.flights.iter().filter(is_twin) {
            // A record that is forgotten leaves its call behind, and a later one may be of the same volume.
            let is_left_behind = self.owner_of(&twin.call).is_some_and(|owner| self.was_deregistered(owner, twin.sent));
            require!(is_left_behind, "two calls in flight for one volume");
        }
        let deleted = match &flight.call {
            Call::DeleteSnapshot { id } | Call::DeleteGroupSnapshot { id, .. } => {
                self.array.shot(id, flight.caller.node)
            }
            _ => None,
        };
        let polls = |other: &Flight| deleted.is_some_and(|shot| self.array.shots[shot].request == other.call);
        let found = match &flight.call {
            Call::CreateVolume { name, .. } => {
                self.array.lun_named(name, self.home_of(flight.product, flight.caller.node))
            }
            _ => None,
        };
        let deletes_found = |other: &Flight| {
            found.is_some_and(|lun| matches!(&other.call, Call::DeleteVolume { id } if *id == self.array.luns[lun].id))
        };
        self.flights.iter().any(|other| other.overlaps(flight) || polls(other) || deletes_found(other))
    }

    /// Which of the plan's volumes a call is about.
    fn owner_of(&self, call: &Call) -> Option<usize> {
        match call {
            Call::CreateVolume { params, .. } => params.get(OWNER)?.parse().ok(),
            call => Some(self.array.luns.get(number(volume_of(call)?.as_str())?)?.owner),
        }
    }

    /// The operator who says `--assume-gone` vouches for a NOT_FOUND, so it is no lie while that word holds.
    fn is_vouched_for(&self, flight: &Flight) -> bool {
        let node = flight.caller.node;
        let lun = volume_of(&flight.call).and_then(|id| self.array.lun(id, node));
        // A stopped agent reads the answer later, when that word may have been given.
        self.pause_left(node).is_some() || lun.is_some_and(|lun| self.is_assumed_gone(lun, node))
    }

    fn fate_of(&mut self, op: Op) -> Fate {
        use Code::*;
        if let Some((_, fate, times)) =
            self.script.iter_mut().find(|(scripted, _, times)| *scripted == op && *times > 0)
        {
            *times -= 1;
            return *fate;
        }
        if self.outage {
            Fate::Fails(Unavailable)
        } else if self.strikes(Fault::ErrorBeforeEffect) {
            let tempts = op == Op::Detach && self.dice.one_in(2);
            Fate::Fails(if tempts { NotFound } else { self.dice.pick(&Code::ALL[1..]) })
        } else if self.strikes(Fault::ErrorAfterEffect) {
            Fate::WorksButSays(self.dice.pick(&[Cancelled, Unknown, DeadlineExceeded, Internal, Unavailable, DataLoss]))
        } else if matches!(op, Op::CreateVolume | Op::CreateSnapshot | Op::CreateGroupSnapshot | Op::Expand) {
            if self.strikes(Fault::HollowReply) { Fate::Hollow } else { Fate::Works }
        } else if matches!(op, Op::Stage | Op::Publish | Op::Unpublish | Op::Unstage) {
            // Only these lies can be found out, by the mount table or by the next call.
            if self.strikes(Fault::OkWithoutEffect) { Fate::OkWithoutEffect } else { Fate::Works }
        } else {
            Fate::Works
        }
    }

    pub fn time_out(&mut self, id: u64) {
        if let Some(flight) = self.flights.iter_mut().find(|flight| flight.id == id && flight.awaited) {
            flight.awaited = false;
            let Flight { caller, product, task, .. } = *flight;
            let outcome = status(flight.call.op(), Code::DeadlineExceeded);
            self.end_job(caller, product, task, outcome);
        }
    }

    pub fn land(&mut self, id: u64) {
        let Some(index) = self.flights.iter().position(|flight| flight.id == id) else { return };
        let flight = self.flights.swap_remove(index);
        let (op, node) = (flight.call.op(), flight.caller.node);
        let effect = match flight.fate {
            Fate::Fails(Code::NotFound) if op.is_teardown() && self.is_vouched_for(&flight) => Err(Code::Internal),
            Fate::Fails(code) => Err(code),
            Fate::OkWithoutEffect => {
                let lun = volume_of(&flight.call).and_then(|id| self.array.lun(id, node));
                if let Some(lun) =
                    lun.filter(|lun| op == Op::Stage && !self.mounts.on(*lun, node).any(|m| m.kind == Kind::Staging))
                {
                    self.array.luns[lun].forgotten.push(node);
                }
                Ok(Reply::Done)
            }
            _ => self.take_effect(&flight),
        };
        if flight.fate != Fate::Works || !flight.awaited {
            note!(self, node, "{op} of task {} lands: {:?}, {effect:?}", flight.task, flight.fate);
        }
        let outcome = match (flight.fate, effect) {
            (Fate::WorksButSays(code), _) | (_, Err(code)) => {
                self.tally.codes |= 1 << code as u32;
                status(op, code)
            }
            (Fate::Hollow, _) => Err(Failure::new(op, Code::Ok, Cause::BadReply, "hollow")),
            (_, Ok(reply)) => Ok(reply),
        };
        if flight.awaited {
            self.end_job(flight.caller, flight.product, flight.task, outcome);
        }
    }

    /// Each call inside these processes either has its effect now or never has it.
    pub fn cut_calls_short(&mut self, node: usize, product: Option<usize>) {
        let ends = |flight: &Flight| flight.caller.node == node && product.is_none_or(|index| index == flight.product);
        while let Some(flight) = self.flights.iter_mut().find(|flight| ends(flight)) {
            let lands = flight.fate == Fate::Works && self.dice.one_in(2);
            flight.fate = if lands { Fate::WorksButSays(Code::Unavailable) } else { Fate::Fails(Code::Unavailable) };
            let id = flight.id;
            self.land(id);
        }
    }

    pub fn stop_plugin(&mut self, node: usize, product: usize, away: Duration) {
        self.cut_calls_short(node, Some(product));
        let instance = &mut self.machines[node].plugins[product];
        instance.running = false;
        if std::mem::take(&mut instance.connected) {
            let news = WorkEvent::Disconnected(self.plan.products[product].name.clone());
            self.post(self.caller(node), Duration::ZERO, Input::Work(news));
        }
        self.schedule(away, Due::PluginStart(node, product));
    }

    /// The next process may know less than this one did, and offer something else.
    pub fn restart_plugin(&mut self, node: usize, product: usize) {
        let away = self.dice.span(Duration::from_secs(60));
        self.stop_plugin(node, product, away);
        if self.dice.one_in(2) {
            note!(self, node, "the plugin forgets what it has staged");
            self.array.luns.iter_mut().filter(|lun| lun.product == product).for_each(|lun| lun.forgotten.push(node));
        }
        if self.dice.one_in(3) {
            use Feature::*;
            let lost =
                self.dice.pick(&[CreateVolume, CreateSnapshot, GroupSnapshot, Clone, Expand, Modify, AttachReadOnly]);
            // With the node's half left, it would claim that the array need not grow.
            if lost == Expand && self.plan.products[product].node.contains(&Expand) {
                return;
            }
            note!(self, node, "the plugin comes back without {lost}");
            let instance = &mut self.machines[node].plugins[product];
            instance.controller.iter_mut().for_each(|offered| offered.retain(|feature| *feature != lost));
        }
    }
}
