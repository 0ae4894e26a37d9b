//! What users asked and were told, and until when each request could take effect.
//!
//! Times here are the world's serial numbers, which order things that happen at one instant.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::array::number;
use crate::engine::Input;
use crate::model::{
    Answer, Ask, Change, ClaimOwner, ConsumerName, ExternalId, Intent, NodeName, Record, Request, Serial, View, Volume,
    WaitOptions,
};
use crate::promises::Promised;
use crate::protection::SnapshotHistory;
use crate::world::{Caller, World};

/// Refusals of requests that had been accepted.
const OVERTAKEN: [&str; 6] = [
    "meanwhile",
    "cannot delete volumes",
    "is not mounted for",
    "has not grown",
    "it stays as it is until",
    "before it was mounted",
];
/// In the refusal of a request whose commit has failed, and may yet be found by the next start.
const IN_DOUBT: &str = "may still be carried out";
const UNSETTLED: u64 = u64::MAX;

pub struct Command {
    pub to: Caller,
    pub ask: Ask,
    pub answer: Option<Answer>,
    /// Its agent died before it answered.
    pub hung_up: bool,
    /// The earlier command whose goals it goes on waiting for.
    pub resumes: Option<usize>,
    pub asked: u64,
    /// From then on it could no longer be accepted.
    pub settled: u64,
}

impl Command {
    pub fn is_open(&self) -> bool {
        self.answer.is_none() && !self.hung_up
    }

    pub fn is_accepted(&self) -> bool {
        matches!(self.answer, Some(Answer::Done(_) | Answer::Pending { .. }))
    }

    /// Whether its user was told that it may or may not be carried out.
    fn is_in_doubt(&self) -> bool {
        match &self.answer {
            Some(Answer::Refused(reason)) => reason.contains(IN_DOUBT),
            answer => matches!(answer, Some(Answer::Unanswered(_))),
        }
    }

    /// The request, unless it was refused.
    pub fn request(&self) -> Option<&Request> {
        let Ask::Change(request) = &self.ask else { return None };
        match &self.answer {
            Some(Answer::Refused(reason)) => {
                (self.is_in_doubt() || OVERTAKEN.iter().any(|words| reason.contains(words))).then_some(request)
            }
            _ => Some(request),
        }
    }
}

#[derive(Default)]
pub struct Ledger {
    /// A client's number is its place here.
    pub commands: Vec<Command>,
    /// Each with the time of the command that was told so.
    pub promises: Vec<(u64, Promised)>,
    /// Consumers of `exec`.
    pub execs: Vec<ConsumerName>,
    /// When each release of a claim was first stored, by its serial.
    releases: BTreeMap<Serial, u64>,
    /// When a claim was last stored as being moved off each node.
    moves: BTreeMap<(ConsumerName, NodeName), u64>,
    pub snapshots: SnapshotHistory,
}

impl Ledger {
    pub fn note_stored(&mut self, change: &Change, now: u64) {
        self.snapshots.note_stored(change, now);
        let Change::Put(Record::Volume(volume)) = change else { return };
        for claim in volume.claims.iter().filter(|claim| claim.intent == Intent::Release) {
            self.releases.entry(claim.serial).or_insert(now);
        }
        for claim in volume.claims.iter().filter(|claim| claim.movable && claim.moving_to.is_some()) {
            self.moves.insert((claim.consumer.clone(), claim.node.clone()), now);
        }
    }

    pub fn was_moved(&self, since: u64, consumer: &ConsumerName, node: &NodeName) -> bool {
        self.moves.get(&(consumer.clone(), node.clone())).is_some_and(|at| *at > since)
    }

    pub fn released(&self, serial: Serial) -> u64 {
        self.releases.get(&serial).copied().unwrap_or_default()
    }
}

pub fn position(id: Option<&ExternalId>) -> Option<usize> {
    number(id?.as_str())
}

pub fn lun_of(volume: &Volume) -> Option<usize> {
    position(volume.external_id())
}

impl World {
    pub fn view(&self, node: usize) -> impl View + '_ {
        self.machines[node].agent.as_ref().expect("the agent runs").view()
    }

    /// The volumes that are durable: on the one machine's disk, or in etcd.
    pub fn stored_volumes(&self) -> Vec<Arc<Volume>> {
        let volume = |record: &Record| if let Record::Volume(volume) = record { Some(volume.clone()) } else { None };
        self.stored().filter_map(volume).collect()
    }

    pub fn stored(&self) -> impl Iterator<Item = &Record> {
        let disks = self.machines.iter().flat_map(|machine| machine.disk.records.values());
        disks.chain(self.etcd.records.values().map(|(record, ..)| record))
    }

    /// Returns the client's number.
    pub fn ask(&mut self, node: usize, ask: Ask, wait_options: WaitOptions) -> usize {
        let (client, asked) = (self.ledger.commands.len(), self.serial());
        let to = self.caller(node);
        let mut command =
            Command { to, ask: ask.clone(), answer: None, hung_up: false, resumes: None, asked, settled: UNSETTLED };
        if !self.is_alive(to) {
            command.answer = Some(Answer::Refused("no agent answers".into()));
            command.settled = asked;
        }
        self.ledger.commands.push(command);
        self.tally.commands += 1;
        self.deliver(to, Input::Ask { client: client as u64, ask, wait_options });
        client
    }

    /// Goes on waiting for a command that was answered as pending.
    pub fn resume(&mut self, node: usize, earlier: usize, wait_options: WaitOptions) -> Option<usize> {
        let Some(Answer::Pending { accepted, .. }) = &self.ledger.commands[earlier].answer else { return None };
        let client = self.ask(node, Ask::Await(accepted.goals.clone()), wait_options);
        self.ledger.commands[client].resumes = Some(earlier);
        Some(client)
    }

    pub fn hang_up(&mut self, node: usize) {
        for command in self.ledger.commands.iter_mut().filter(|command| command.to.node == node && command.is_open()) {
            command.hung_up = true;
        }
    }

    pub fn answered(&mut self, node: usize, client: u64, answer: Answer) {
        let now = self.serial();
        let command = self.ledger.commands.get_mut(client as usize).filter(|command| command.to.node == node);
        let Some(command) = command.filter(|command| command.is_open()) else {
            violated!("an answer that nobody waits for: {answer:?}")
        };
        command.answer = Some(answer);
        if !command.is_in_doubt() && command.ask != Ask::Shutdown {
            command.settled = now;
        }
        if self.watchful {
            self.check_answer(client as usize);
        }
    }

    /// A request that got no verdict counts until no letter, transaction or failed commit can bring it about any
    /// more. A shutdown counts for as long as its agent lives.
    pub fn settle_commands(&mut self) {
        let is_certain =
            if self.plan.clustered { self.is_cluster_at_rest() } else { !self.machines[0].disk.is_in_doubt() };
        if !is_certain {
            return;
        }
        let now = self.serial();
        for client in 0..self.ledger.commands.len() {
            let command = &self.ledger.commands[client];
            let goes_on = command.ask == Ask::Shutdown && self.is_alive(command.to);
            if command.settled == UNSETTLED && !command.is_open() && !goes_on {
                self.ledger.commands[client].settled = now;
            }
        }
    }

    /// The commands that may have been accepted after `time`, or are known to have been refused since.
    pub fn commands_since(&self, time: u64) -> impl Iterator<Item = &Command> {
        self.ledger.commands.iter().filter(move |command| command.settled > time)
    }

    /// The requests that may have been accepted after `time`.
    pub fn requests_since(&self, time: u64) -> impl Iterator<Item = &Request> {
        self.commands_since(time).filter_map(Command::request)
    }

    pub fn node_named(&self, name: &NodeName) -> usize {
        name.as_str()[1..].parse().unwrap_or_else(|_| violated!("there is no node {name}"))
    }

    /// Notes that this consumer's claims last only as long as its command.
    pub fn start_process(&mut self, node: usize, consumer: ConsumerName) -> ClaimOwner {
        let (pid, boot) = (self.serial() as u32, self.machines[node].boots.to_string());
        let process = crate::model::Process { pid, started: 1, boot };
        self.machines[node].processes.push((process.clone(), consumer.clone()));
        self.ledger.execs.push(consumer);
        let lasts = self.dice.span(Duration::from_secs(10));
        self.schedule(lasts, crate::world::Due::ProcessEnd(node, pid));
        ClaimOwner::Process(process)
    }
}
