//! Holds the agent to its word: what it answers is true, and what it has acknowledged lasts.

use std::sync::Arc;

use crate::ledger::{Command, lun_of, position};
use crate::model::{
    Answer, Ask, Availability, ClaimState, ConsumerName, Feature, Goal, Key, MountRequest, NodeName, NodeVerb, Phase,
    Record, Request, SnapshotName, Source, View, Volume, VolumeName,
};
use crate::mounts::Mount;
use crate::world::World;

#[derive(Clone, Debug)]
pub enum Promised {
    Volume { name: VolumeName, lun: usize },
    Size { name: VolumeName, lun: usize, bytes: u64 },
    Snapshot { name: SnapshotName, shot: usize },
    Claim { consumer: ConsumerName, node: NodeName, volume: VolumeName },
}

impl World {
    pub fn check_answer(&mut self, client: usize) {
        let command = &self.ledger.commands[client];
        let (node, asked) = (command.to.node, command.asked);
        let is_done = matches!(command.answer, Some(Answer::Done(_)));
        if let Some(earlier) = command.resumes.filter(|_| is_done) {
            self.check_resumed(&self.ledger.commands[earlier]);
        }
        let Some(request) = command.request().filter(|_| command.is_accepted()).cloned() else { return };
        self.check_durable(node);
        if !is_done {
            return;
        }
        self.check_reported_mounts(node);
        self.check_done(node, asked, &request);
        for promise in self.promises_of(node, &request) {
            if self.stands(asked, &promise, false) {
                self.check_promise_now(asked, &promise);
                self.ledger.promises.push((asked, promise));
            }
        }
    }

    /// An expansion that a later wait finds done is done, whatever the agent has forgotten in between.
    fn check_resumed(&self, earlier: &Command) {
        let (Some(Request::Expand { size, .. }), Some(Answer::Pending { accepted, .. })) =
            (earlier.request(), &earlier.answer)
        else {
            return;
        };
        let is_meant = |volume: &&Arc<Volume>| {
            accepted.goals.iter().any(|goal| matches!(goal, Goal::Granted { volume: id, .. } if *id == volume.id))
        };
        if let Some(volume) = self.stored_volumes().iter().find(is_meant) {
            let has_grown = lun_of(volume).is_some_and(|lun| self.has_grown(lun, size.min));
            require!(has_grown, "a wait finds an expansion done that is not: {}", volume.name);
        }
    }

    /// Without a controller that expands, a volume grows only when it is next mounted.
    fn has_grown(&self, lun: usize, bytes: u64) -> bool {
        let Some(lun) = self.array.luns.get(lun) else { return false };
        lun.size >= bytes || !self.plan.products[lun.product].controls(Feature::Expand)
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
        if self.commands_since(asked).count() > 1 {
            return;
        }
        let view = self.view(node);
        let lun = |name: &VolumeName| view.volume(name).and_then(|volume| lun_of(volume));
        let sound = |lun: &usize| *lun < self.array.luns.len() && !self.is_moot(*lun);
        let mounts = |lun: usize| self.mounts.of(lun).iter().filter(|mount| !self.machines[mount.node].fenced);
        match request {
            Request::Unmount { consumer, node, volumes, .. } if volumes.is_empty() && !self.is_declared(consumer) => {
                let theirs = |mount: &Mount| self.machines[mount.node].name == *node && mount.is_for(consumer);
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

    /// A consumer that a `volumes_dir` declares gets its claims back by itself.
    fn is_declared(&self, consumer: &ConsumerName) -> bool {
        let mut manifests = self.machines.iter().flat_map(|machine| &machine.declared);
        manifests.any(|manifest| manifest.consumers.contains_key(consumer))
    }

    fn promises_of(&self, node: usize, request: &Request) -> Vec<Promised> {
        let view = self.view(node);
        let lun = |name: &VolumeName| view.volume(name).and_then(|volume| lun_of(volume)).unwrap_or(usize::MAX);
        match request {
            Request::CreateVolume { name, .. } => vec![Promised::Volume { name: name.clone(), lun: lun(name) }],
            Request::Expand { name, size } => {
                vec![Promised::Size { name: name.clone(), lun: lun(name), bytes: size.min }]
            }
            // The repeat of a create finds the old snapshot, which a replacement that is under way has taken back.
            Request::CreateSnapshot { name, .. } if self.stored().any(|it| is_replacement_for(it, name)) => Vec::new(),
            Request::CreateSnapshot { name, .. } => {
                let shot = view.snapshot(name.as_str()).and_then(|snapshot| position(snapshot.external_id()));
                vec![Promised::Snapshot { name: name.clone(), shot: shot.unwrap_or(usize::MAX) }]
            }
            Request::Mount { mount_request: MountRequest { consumer, node, mount_specs, .. }, .. } => {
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
                mount_specs.iter().filter_map(|mount_spec| promise(&mount_spec.source)).collect()
            }
            _ => Vec::new(),
        }
    }

    /// Whether a user was told that it is ready, and nobody has asked to delete it since.
    pub fn is_precious(&self, lun: usize) -> bool {
        let lun = &self.array.luns[lun];
        let ours = &self.plan.volumes[lun.owner].0;
        let deletes = |request: &Request| matches!(request, Request::DeleteVolume { name } if name == ours);
        lun.promised.is_some_and(|since| !self.requests_since(since).any(deletes))
    }

    /// Whether nobody has asked for anything that would rightly end the promise. A drain ends a claim without a
    /// word from its consumer only if the mount has gone by itself.
    pub fn stands(&self, since: u64, promise: &Promised, is_mounted: bool) -> bool {
        let ends = |request: &Request| match (promise, request) {
            (
                Promised::Volume { name: ours, .. } | Promised::Size { name: ours, .. },
                Request::DeleteVolume { name } | Request::Deregister { name, .. },
            ) => name == ours,
            (Promised::Snapshot { name: ours, .. }, Request::ReplaceSnapshot(asked)) => asked.name == *ours,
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
                (self.plan.fence_command && machine.fenced_until > since)
                    || (self.ledger.execs.contains(consumer) && !runs(consumer))
                    || self.ledger.commands.iter().any(redeclares)
            }
            _ => false,
        };
        !gone && !self.requests_since(since).any(ends)
    }

    fn check_promise_now(&mut self, asked: u64, promise: &Promised) {
        match promise {
            Promised::Volume { lun, .. } => {
                let found = self.array.luns.get_mut(*lun).filter(|lun| lun.exists || lun.destroyed);
                found.unwrap_or_else(|| violated!("a volume is ready that the array lacks: {promise:?}")).promised =
                    Some(asked);
            }
            Promised::Size { lun, bytes, .. } => {
                require!(self.has_grown(*lun, *bytes), "an expansion is done that is not: {promise:?}");
            }
            Promised::Snapshot { shot, .. } => {
                let ready = self.array.shots.get(*shot).is_some_and(|shot| shot.exists && shot.cuts[0].ready);
                require!(ready, "a snapshot is ready that the array lacks: {promise:?}");
            }
            Promised::Claim { .. } => {}
        }
    }

    /// A shutdown, or another that needs its volumes, moves a consumer that may run anywhere.
    /// Such a one must then have a claim, or wait for one.
    fn was_handed_over(&self, since: u64, consumer: &ConsumerName, node: &NodeName) -> bool {
        let shuts_down = |command: &Command| command.ask == Ask::Shutdown && command.to.node == self.node_named(node);
        let is_wanted = |record: &Record| match record {
            Record::Volume(volume) => volume.claims.iter().any(|claim| claim.movable && claim.consumer == *consumer),
            Record::Queued(it) => it.mount_request.node.is_none() && it.mount_request.consumer == *consumer,
            _ => false,
        };
        (self.commands_since(since).any(shuts_down) || self.ledger.was_moved(since, consumer, node))
            && self.stored().any(is_wanted)
    }

    /// All that was acknowledged, and not taken back, is in the durable records.
    pub fn check_promises(&self) {
        let volumes = self.stored_volumes();
        let volume = |name: &VolumeName| volumes.iter().find(|volume| volume.name == *name);
        let is_kept = |name: &VolumeName, lun| {
            volumes
                .iter()
                .any(|old| lun_of(old) == Some(lun) && old.name.as_str().starts_with(&format!("{name}-before-")))
        };
        for (since, promise) in
            self.ledger.promises.iter().filter(|(since, promise)| self.stands(*since, promise, false))
        {
            let kept = match promise {
                Promised::Volume { name, lun } => volume(name).is_some_and(|volume| {
                    volume.lifecycle.phase == Phase::Ready && (lun_of(volume) == Some(*lun) || is_kept(name, *lun))
                }),
                Promised::Size { name, bytes, .. } => {
                    volume(name).is_some_and(|volume| volume.size().max(volume.spec.size.min) >= *bytes)
                }
                Promised::Snapshot { name, shot } => {
                    let listed =
                        |record: &Record| matches!(record, Record::Snapshot(snapshot) if snapshot.name == *name);
                    self.array.shots[*shot].exists && self.stored().any(listed)
                }
                Promised::Claim { consumer, node, volume: name } => {
                    let is_held = |volume: &Arc<Volume>| volume.claims_on(node).any(|it| it.consumer == *consumer);
                    volume(name).is_some_and(is_held) || self.was_handed_over(*since, consumer, node)
                }
            };
            require!(kept, "something acknowledged is lost: {promise:?}");
        }
    }
}

fn is_replacement_for(record: &Record, name: &SnapshotName) -> bool {
    matches!(record, Record::Snapshot(snapshot) if snapshot.replaces.as_ref().is_some_and(|it| it.1 == *name))
}
