//! What users asked and were told, and the checks that hold the agent to its word.

use std::sync::Arc;
use std::time::Duration;

use crate::array::number;
use crate::engine::Event;
use crate::model::{
    Answer, Ask, Availability, ClaimState, Demand, ExternalId, Key, Name, NodeVerb, Patience, Phase, Record, Request,
    Source, Tenure, View, Volume,
};
use crate::mounts::{Kind, Mount, text};
use crate::plan::OWNER;
use crate::world::World;

/// Refusals of requests that had been accepted.
const OVERTAKEN: [&str; 3] = ["meanwhile", "cannot delete volumes", "is not mounted for"];

pub struct Command {
    pub node: usize,
    pub ask: Ask,
    pub answer: Option<Answer>,
    /// Its agent died before it answered.
    pub hung_up: bool,
    /// The world's serial number when it was asked, and when it could no longer be accepted.
    asked: u64,
    settled: u64,
}

impl Command {
    pub fn is_open(&self) -> bool {
        self.answer.is_none() && !self.hung_up
    }

    pub fn is_accepted(&self) -> bool {
        matches!(self.answer, Some(Answer::Done(_) | Answer::Pending { .. }))
    }

    /// The request, unless it was refused.
    pub fn request(&self) -> Option<&Request> {
        match (&self.ask, &self.answer) {
            (Ask::Change(request), None | Some(Answer::Done(_) | Answer::Pending { .. } | Answer::Unanswered(_))) => {
                Some(request)
            }
            (Ask::Change(request), Some(Answer::Refused(reason))) if OVERTAKEN.iter().any(|it| reason.contains(it)) => {
                Some(request)
            }
            _ => None,
        }
    }
}

#[derive(Clone, Debug)]
pub enum Promised {
    Volume { name: Name, lun: usize },
    Size { name: Name, lun: usize, bytes: u64 },
    Snapshot { name: Name, shot: usize },
    Claim { consumer: Name, node: Name, volume: Name },
}

#[derive(Default)]
pub struct Ledger {
    /// A client's number is its place here.
    pub commands: Vec<Command>,
    /// Each with the time of the command that was told so.
    promises: Vec<(u64, Promised)>,
    /// Consumers of `exec`.
    execs: Vec<Name>,
}

fn position(id: Option<&ExternalId>) -> Option<usize> {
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
    pub fn ask(&mut self, node: usize, ask: Ask, patience: Patience) -> usize {
        let (client, asked) = (self.ledger.commands.len(), self.serial());
        let hung_up = self.machines[node].agent.is_none();
        self.ledger.commands.push(Command { node, ask: ask.clone(), answer: None, hung_up, asked, settled: u64::MAX });
        if hung_up {
            self.ledger.commands[client].answer = Some(Answer::Refused("no agent answers".into()));
        }
        self.tally.commands += 1;
        self.deliver(self.caller(node), Event::Ask { client: client as u64, ask, patience });
        client
    }

    pub fn hang_up(&mut self, node: usize) {
        // A letter that is in etcd outlives its sender.
        let settled = if self.plan.clustered { u64::MAX } else { self.serial() };
        for command in self.ledger.commands.iter_mut().filter(|command| command.node == node && command.is_open()) {
            (command.hung_up, command.settled) = (true, settled);
        }
    }

    pub fn answered(&mut self, node: usize, client: u64, answer: Answer) {
        let now = self.serial();
        let command = self.ledger.commands.get_mut(client as usize).filter(|command| command.node == node);
        let Some(command) = command.filter(|command| command.is_open()) else {
            violated!("an answer that nobody waits for: {answer:?}")
        };
        if !matches!(answer, Answer::Unanswered(_)) {
            command.settled = now;
        }
        let done = matches!(&answer, Answer::Done(_));
        command.answer = Some(answer);
        if !self.watchful || !command.is_accepted() {
            return;
        }
        let (asked, Some(request)) = (command.asked, command.request().cloned()) else { return };
        self.check_durable(node);
        if done {
            self.check_reported_mounts(node);
            self.check_done(node, asked, &request);
            for promise in self.promises_of(node, &request) {
                if self.stands(asked, &promise, false) {
                    self.check_promise_now(asked, &promise);
                    self.ledger.promises.push((asked, promise));
                }
            }
        }
    }

    fn check_durable(&self, node: usize) {
        if !self.plan.clustered {
            for volume in self.view(node).volumes("") {
                let stored = self.machines[node].disk.records.get(&Key::Volume(volume.id));
                let same =
                    matches!(stored, Some(Record::Volume(stored)) if Arc::ptr_eq(stored, volume) || stored == volume);
                require!(same, "a request is acknowledged while volume {} is not durable", volume.name);
            }
        }
    }

    /// What a command says that it has taken away or changed is so, unless another has raced it.
    fn check_done(&self, node: usize, asked: u64, request: &Request) {
        let is_alone = self.ledger.commands.iter().filter(|command| command.settled > asked).count() == 1;
        if !is_alone || self.machines.iter().any(|machine| machine.declared.is_some()) {
            return;
        }
        let view = self.view(node);
        let lun = |name: &Name| view.volume(name).and_then(|volume| lun_of(volume));
        let sound = |lun: &usize| *lun < self.array.luns.len() && !self.is_moot(*lun);
        let mounts = |lun: usize| self.mounts.of(lun).iter().filter(|mount| !self.machines[mount.node].fenced);
        match request {
            Request::Unmount { consumer, node, volumes, .. } if volumes.is_empty() => {
                let theirs = |mount: &Mount| {
                    self.machines[mount.node].name == *node
                        && matches!(&mount.kind, Kind::Bind { consumer: holder, .. } if holder == consumer)
                };
                let left = (0..self.array.luns.len()).filter(sound).flat_map(mounts).find(|mount| theirs(mount));
                require!(left.is_none(), "an unmount is done that is not: {left:?}");
            }
            Request::Update { name, update } if update.availability == Some(Availability::Drain) => {
                let is_up = |lun| mounts(lun).next().is_some() || !self.array.luns[lun].attached.is_empty();
                require!(!lun(name).filter(sound).is_some_and(is_up), "a drain is done that is not: {name}");
            }
            Request::Modify { name, params } => {
                let has =
                    |lun: usize| params.iter().all(|(key, value)| self.array.luns[lun].params.get(key) == Some(value));
                require!(lun(name).filter(sound).is_none_or(has), "a modification is done that is not: {name}");
            }
            _ => {}
        }
    }

    fn promises_of(&self, node: usize, request: &Request) -> Vec<Promised> {
        let view = self.view(node);
        let lun = |name: &Name| view.volume(name).and_then(|volume| lun_of(volume)).unwrap_or(usize::MAX);
        match request {
            Request::CreateVolume { name, .. } => vec![Promised::Volume { name: name.clone(), lun: lun(name) }],
            Request::Expand { name, size } => {
                vec![Promised::Size { name: name.clone(), lun: lun(name), bytes: size.min }]
            }
            Request::CreateSnapshot { name, .. } => {
                let shot = view.snapshot(name.as_str()).and_then(|snapshot| position(snapshot.external_id()));
                vec![Promised::Snapshot { name: name.clone(), shot: shot.unwrap_or(usize::MAX) }]
            }
            Request::Mount { demand: Demand { consumer, node, wants, .. }, .. } => {
                let promise = |source: &Source| {
                    let fits = |volume: &&Arc<Volume>| match source {
                        Source::Volume(name) => volume.name == *name,
                        Source::Group(group) => volume.spec.group.as_ref() == Some(group),
                    };
                    let mut claims = view.volumes("").filter(fits).flat_map(|volume| view.claims(volume));
                    let claim = claims.find(|claim| {
                        (&claim.consumer, claim.state) == (consumer, ClaimState::Mounted)
                            && node.as_ref().is_none_or(|node| *node == claim.node)
                    })?;
                    Some(Promised::Claim { consumer: claim.consumer, node: claim.node, volume: claim.volume })
                };
                wants.iter().filter_map(|want| promise(&want.source)).collect()
            }
            _ => Vec::new(),
        }
    }

    pub fn has_deregistered(&self) -> bool {
        self.requests_since(0).any(|request| matches!(request, Request::Deregister { .. }))
    }

    pub fn has_abandoned(&self) -> bool {
        self.requests_since(0).any(|request| matches!(request, Request::Deregister { force: true, .. }))
    }

    /// Whether nothing is demanded of the calls on this volume any more: it was destroyed, or given up by force.
    pub fn is_moot(&self, lun: usize) -> bool {
        let lun = &self.array.luns[lun];
        let ours = &self.plan.volumes[lun.owner].0;
        let abandons = |request: &Request| matches!(request, Request::Deregister { name, force: true } if name == ours);
        lun.destroyed || (self.watchful && self.requests_since(0).any(abandons))
    }

    /// Whether a user was told that it is ready, and nobody has asked to delete it since.
    pub fn is_precious(&self, lun: usize) -> bool {
        let lun = &self.array.luns[lun];
        let ours = &self.plan.volumes[lun.owner].0;
        let deletes = |request: &Request| matches!(request, Request::DeleteVolume { name } if name == ours);
        lun.promised.is_some_and(|since| !self.requests_since(since).any(deletes))
    }

    /// The requests that may have been accepted after `time`.
    fn requests_since(&self, time: u64) -> impl Iterator<Item = &Request> {
        self.ledger.commands.iter().filter(move |command| command.settled > time).filter_map(Command::request)
    }

    /// Whether nobody has asked for anything that would rightly end the promise. A drain ends a claim without a
    /// word from its consumer only if the mount has gone by itself.
    fn stands(&self, since: u64, promise: &Promised, is_mounted: bool) -> bool {
        let ends = |request: &Request| match (promise, request) {
            (
                Promised::Volume { name: ours, .. } | Promised::Size { name: ours, .. },
                Request::DeleteVolume { name } | Request::Deregister { name, .. },
            ) => name == ours,
            (Promised::Snapshot { name: ours, .. }, Request::DeleteSnapshot { name, .. }) => name == ours.as_str(),
            (Promised::Claim { consumer: ours, volume, .. }, Request::Unmount { consumer, volumes, .. }) => {
                consumer == ours && (volumes.is_empty() || volumes.contains(volume))
            }
            (Promised::Claim { volume, .. }, Request::Deregister { name, force: true }) => name == volume,
            (Promised::Claim { consumer, volume, .. }, Request::Update { name, update }) => {
                let drains = name == volume && update.availability == Some(Availability::Drain);
                drains && (update.force || self.has_hook(consumer) || !is_mounted)
            }
            (Promised::Claim { node, .. }, Request::Node { name, verb }) => name == node && *verb != NodeVerb::Activate,
            _ => false,
        };
        let gone = match promise {
            Promised::Claim { consumer, node, .. } => {
                let machine = &self.machines[self.node_named(node)];
                let runs = |consumer| machine.processes.iter().any(|(_, name)| name == consumer);
                // A manifest that names the consumer may change the terms of its claims.
                let redeclares = |command: &Command| {
                    command.settled > since
                        && matches!(&command.ask, Ask::Apply { manifest, .. } if manifest.consumers.contains_key(consumer))
                };
                (self.plan.fence_command && machine.was_fenced)
                    || (self.ledger.execs.contains(consumer) && !runs(consumer))
                    || self.ledger.commands.iter().any(redeclares)
            }
            _ => false,
        };
        !gone && !self.requests_since(since).any(ends)
    }

    pub fn node_named(&self, name: &Name) -> usize {
        name.as_str()[1..].parse().unwrap_or_else(|_| violated!("there is no node {name}"))
    }

    fn check_promise_now(&mut self, asked: u64, promise: &Promised) {
        match promise {
            Promised::Volume { lun, .. } => {
                let found = self.array.luns.get_mut(*lun).filter(|lun| lun.exists || lun.destroyed);
                found.unwrap_or_else(|| violated!("a volume is ready that the array lacks: {promise:?}")).promised =
                    Some(asked);
            }
            Promised::Size { lun, bytes, .. } => {
                let product = |lun: &crate::array::Lun| &self.plan.products[lun.product];
                let grown = |lun: &crate::array::Lun| {
                    lun.size >= *bytes || !product(lun).controls(crate::model::Feature::Expand)
                };
                require!(self.array.luns.get(*lun).is_some_and(grown), "an expansion is done that is not: {promise:?}");
            }
            Promised::Snapshot { shot, .. } => {
                let ready = self.array.shots.get(*shot).is_some_and(|shot| shot.exists && shot.cuts[0].ready);
                require!(ready, "a snapshot is ready that the array lacks: {promise:?}");
            }
            Promised::Claim { .. } => {}
        }
    }

    /// All that was acknowledged, and not taken back, is in the durable records.
    pub fn check_promises(&self) {
        let volumes = self.stored_volumes();
        let volume = |name: &Name| volumes.iter().find(|volume| volume.name == *name);
        for (_, promise) in self.ledger.promises.iter().filter(|(since, promise)| self.stands(*since, promise, false)) {
            let kept =
                match promise {
                    Promised::Volume { name, lun } => volume(name)
                        .is_some_and(|volume| volume.life.phase == Phase::Ready && lun_of(volume) == Some(*lun)),
                    Promised::Size { name, bytes, .. } => {
                        volume(name).is_some_and(|volume| volume.size().max(volume.spec.size.min) >= *bytes)
                    }
                    Promised::Snapshot { name, shot } => {
                        let listed =
                            |record: &Record| matches!(record, Record::Snapshot(snapshot) if snapshot.name == *name);
                        self.array.shots[*shot].exists && self.stored().any(listed)
                    }
                    Promised::Claim { consumer, node, volume: name } => volume(name)
                        .is_some_and(|volume| volume.claims_on(node).any(|claim| claim.consumer == *consumer)),
                };
            require!(kept, "something acknowledged is lost: {promise:?}");
        }
    }

    /// What this node shows as mounted on itself is.
    pub fn check_reported_mounts(&self, node: usize) {
        let view = self.view(node);
        for volume in view.volumes("").filter(|volume| volume.claims_on(view.node()).next().is_some()) {
            let claims = view.claims(volume);
            for claim in claims.iter().filter(|claim| claim.node == *view.node() && claim.state == ClaimState::Mounted)
            {
                let lun = lun_of(volume).unwrap_or_else(|| violated!("a volume is mounted before it exists"));
                let mount = claim.path.as_ref().and_then(|path| self.mounts.at(node, text(path)));
                let sound = mount.is_some_and(|(found, mount)| {
                    let shows = match &mount.kind {
                        Kind::Bind { consumer, .. } => *consumer == claim.consumer,
                        kind => *kind == Kind::Target && !self.plan.can_bind,
                    };
                    found == lun && shows && !mount.dead && mount.read_only == claim.read_only
                });
                require!(
                    sound || self.is_in_doubt(node, lun),
                    "reported as mounted, and it is not: {claim:?}, {mount:?}"
                );
                let owner = volume.spec.params.get(OWNER).and_then(|owner| owner.parse().ok());
                require!(owner == Some(self.array.luns[lun].owner), "a consumer is given another volume's data");
            }
        }
    }

    /// Called as a sound bind is about to be unmounted.
    pub fn check_let_go(&self, bind: &Mount, lun: usize, consumer: &Name) {
        let (node, machine) = (bind.node, &self.machines[bind.node]);
        if !self.watchful || machine.fenced || self.is_moot(lun) {
            return;
        }
        let volume = &self.plan.volumes[self.array.luns[lun].owner].0;
        let forced = self.requests_since(0).any(|request| match request {
            Request::Update { name, update } => name == volume && update.force,
            Request::Node { name, verb } => *name == machine.name && *verb == NodeVerb::Drain { force: true },
            _ => false,
        });
        let runs = machine.running.get(consumer).is_some_and(|luns| luns.contains(&lun));
        require!(forced || !runs, "umount under a consumer whose stop hook has not succeeded: {consumer}");
        let interrupted =
            self.ledger.commands.iter().any(|command| command.node == node && command.ask == Ask::Shutdown)
                || self.requests_since(0).any(|request| matches!(request, Request::Remount { name } if name == volume));
        let held = |(since, promise): &(u64, Promised)| {
            matches!(promise, Promised::Claim { consumer: holder, node, volume: name }
                if (holder, node, name) == (consumer, &machine.name, volume))
                && self.stands(*since, promise, true)
        };
        require!(
            interrupted || bind.orphaned || !self.ledger.promises.iter().any(held),
            "umount under a consumer that has not let go: {consumer}"
        );
    }

    /// Notes that this consumer's claims last only as long as its command.
    pub fn start_process(&mut self, node: usize, consumer: Name) -> Tenure {
        let (pid, boot) = (self.serial() as u32, self.machines[node].boots.to_string());
        let process = crate::model::Process { pid, started: 1, boot };
        self.machines[node].processes.push((process.clone(), consumer.clone()));
        self.ledger.execs.push(consumer);
        let lasts = self.dice.span(Duration::from_secs(10));
        self.schedule(lasts, crate::world::Due::ProcessEnd(node, pid));
        Tenure::Process(process)
    }
}
