//! One seed's run: a storm, a calm in which everything must converge, and a teardown that must leave nothing.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::array::number;
use crate::ledger::lun_of;
use crate::model::{
    Answer, Ask, Cause, ClaimState, Code, ContentSource, ExternalId, Feature, Goal, Manifest, NodeVerb, Op, Phase,
    Record, Request, SnapshotMember, Standing, View, Volume, WaitOptions,
};
use crate::mounts::text;
use crate::plan::{BUSY_LOOKING, BUSY_PROBING, Mishap, RARE_PROBING, zone};
use crate::plugin::Instance;
use crate::user::{PATIENT, Verb};
use crate::world::World;

/// Longer than two of the longest pauses between retries.
pub const LULL: Duration = Duration::from_secs(1500);

impl World {
    pub fn live_through_seed(&mut self) {
        if self.plan.is_pair() {
            return self.live_as_pair();
        }
        note!(self, 0, "{:?}", self.plan);
        self.storm();
        self.check_promises();
        self.calm();
        if self.plan.protects {
            self.end_protection();
        }
        self.resume_expansions(0);
        self.run_for(Duration::from_secs(1));
        if self.dice.one_in(16) {
            self.check_that_retries_write_nothing();
        }
        self.take_ways_out();
        self.check_converged();
        match self.dice.below(8) {
            0 => self.check_that_access_comes_before_expansion(),
            1 => self.check_shutdown_with_dead_disk(),
            2 => self.check_that_looks_find_faults(),
            _ => {}
        }
        self.remove_everything();
        self.check_nothing_left();
    }

    fn storm(&mut self) {
        // Most runs get their volumes in peace, so that the faults have something to work on.
        let is_rough = self.dice.one_in(3);
        // Nobody can know of a controller whose node has never joined.
        if self.plan.products.iter().any(|product| product.controllers < self.plan.nodes) {
            self.run_for(Duration::from_secs(1));
        }
        self.stormy = is_rough;
        self.run_for(Duration::from_millis(if self.plan.clustered { 60 } else { 1 }));
        for owner in 0..self.plan.volumes.len() {
            if !self.dice.one_in(6) {
                let (node, request) = (self.any_node(), self.create(owner, Verb::Create));
                self.ask(node, Ask::Change(request), PATIENT);
            }
        }
        let head_start = self.dice.pick(&[0, 100, 100]);
        self.run_for(Duration::from_millis(head_start));
        if self.dice.one_in(2) {
            self.type_command(Verb::Mount);
            self.run_for(Duration::from_millis(head_start));
        }
        self.stormy = true;
        for _ in 0..self.plan.steps {
            self.take_stock();
            // Lulls let work finish, so that later faults find something up.
            if self.dice.one_in(if self.stormy { 12 } else { 4 }) {
                self.stormy = !self.stormy;
            }
            if !self.plan.mishaps.is_empty() && self.dice.one_in(4) {
                let (node, mishap) = (self.any_node(), self.dice.pick(&self.plan.mishaps));
                self.befall(node, mishap);
            } else {
                // A command that finds no agent tests nothing.
                let answers = |world: &Self| world.machines.iter().any(|machine| machine.agent.is_some());
                self.run_until(Duration::from_secs(60), answers);
                let verb = self.dice.pick(&self.plan.verbs);
                self.type_command(verb);
            }
            if self.dice.below(8) < self.plan.patience {
                let is_answered = |world: &Self| world.ledger.commands.last().is_none_or(|command| !command.is_open());
                self.run_until(Duration::from_secs(20), is_answered);
            } else if !self.dice.one_in(6) {
                let pause = self.dice.span(self.plan.longest_pause) + Duration::from_millis(self.dice.pick(&[0, 30]));
                self.run_for(pause);
            }
        }
    }

    /// Ends the excuses that have run out, and checks what must hold between any two commands.
    fn take_stock(&mut self) {
        self.settle_commands();
        self.end_excuses();
        self.check_promises();
        for node in 0..self.plan.nodes {
            if self.machines[node].agent.is_some() && !self.machines[node].has_news {
                self.check_reported_mounts(node);
            }
        }
    }

    /// The faults stop, and what was broken outside the agent is repaired.
    fn calm(&mut self) {
        note!(self, 0, "=== the faults stop");
        (self.stormy, self.etcd.long_leases) = (false, true);
        let probes_less = self.plan.probe_interval == BUSY_PROBING;
        if probes_less {
            self.plan.probe_interval = RARE_PROBING;
        }
        for node in 0..self.plan.nodes {
            if probes_less {
                self.relieve(node, Mishap::Reload);
            }
            self.relieve(node, Mishap::Partition);
            for index in 0..self.plan.products.len() {
                let whole = Instance::new(&self.plan.products[index], node);
                if self.machines[node].plugins[index].controller != whole.controller {
                    self.stop_plugin(node, index, Duration::from_secs(1));
                    self.machines[node].plugins[index].controller = whole.controller;
                }
            }
        }
        if self.plan.health_interval == BUSY_LOOKING {
            self.run_for(LULL / 5);
            self.look_every(RARE_PROBING);
        }
        self.run_for(LULL);
        if self.plan.clustered {
            self.bring_nodes_back();
        }
        // A shutdown that is stuck ends as it does on a real machine.
        for node in 0..self.plan.nodes {
            let asked =
                |command: &crate::ledger::Command| command.to == self.caller(node) && command.ask == Ask::Shutdown;
            if self.ledger.commands.iter().any(asked) {
                self.cut_power(node, Duration::from_secs(1));
                self.run_for(LULL);
            }
        }
        let open = self.ledger.commands.iter().find(|command| command.is_open());
        require!(open.is_none(), "a command is never answered: {:?}", open.map(|command| &command.ask));
    }

    fn bring_nodes_back(&mut self) {
        // A machine that lost its state cannot tell its former self from a twin, and asks for a restart.
        for node in 0..self.plan.nodes {
            let mut problems = self.machines[node].agent.iter().flat_map(|agent| agent.view().problems());
            if self.machines[node].was_wiped && problems.any(|problem| problem.advice.ends_with("restart this agent")) {
                self.kill_agent(node, Duration::from_secs(1));
                self.run_for(LULL);
            }
        }
        // A fence command may strike a node that is just coming back, once for each other node.
        for _ in 0..self.plan.nodes + 1 {
            if self.machines.iter().any(|machine| machine.off || machine.cut_off) {
                (0..self.plan.nodes).for_each(|node| self.rejoin(node));
                self.run_for(LULL);
            }
        }
        let inactive = |record: &Record| match record {
            Record::Node(node) if node.standing != Standing::Active => Some(node.name.clone()),
            _ => None,
        };
        let names: Vec<_> = self.stored().filter_map(inactive).collect();
        self.command_all(names.into_iter().map(|name| Request::Node { name, verb: NodeVerb::Activate }).collect());
        // A node is let back in only once its teardown is done.
        if self.stored().find_map(inactive).is_some() {
            self.retry_what_was_given_up();
        }
        // A plugin does not unmount a volume that was deleted while its node was fenced. A reboot does.
        for name in self.stored().filter_map(inactive).collect::<Vec<_>>() {
            let node = self.node_named(&name);
            let is_left = |lun: usize| !self.array.luns[lun].exists && self.mounts.on(lun, node).next().is_some();
            if (0..self.array.luns.len()).any(is_left) {
                self.cut_power(node, Duration::from_secs(1));
                self.run_for(LULL);
            }
        }
        let left_out = self.stored().find_map(inactive);
        require!(left_out.is_none(), "a node is never let back in: {left_out:?}");
    }

    pub fn command_all(&mut self, requests: Vec<Request>) {
        self.take_stock();
        let anything = !requests.is_empty();
        for request in requests {
            let node = self.any_node();
            self.ask(node, Ask::Change(request), PATIENT);
        }
        if anything {
            self.run_for(LULL);
        }
    }

    pub fn writes(&self) -> u64 {
        self.etcd.writes + self.machines.iter().map(|machine| machine.disk.commits).sum::<u64>()
    }

    fn is_destroyed(&self, volume: &Volume) -> bool {
        volume.external_id().is_some_and(|id| self.is_gone(id))
    }

    fn is_gone(&self, id: &ExternalId) -> bool {
        number(id.as_str()).and_then(|lun| self.array.luns.get(lun)).is_none_or(|lun| !lun.exists)
    }

    /// Whether what it is a copy of was destroyed, or is itself a copy or snapshot of something that was.
    fn has_lost_source(&self, volume: &Volume) -> bool {
        self.stored().any(|record| match record {
            Record::Volume(parent) if Some(parent.id) == volume.parent => {
                self.is_destroyed(parent) || (parent.provision.is_none() && self.has_lost_source(parent))
            }
            Record::Snapshot(parent) if Some(parent.id) == volume.parent => {
                parent.members.iter().flat_map(|member| &member.source).any(|id| self.is_gone(id))
            }
            _ => false,
        }) || matches!(&volume.source, Some(ContentSource::Volume(id)) if self.is_gone(id))
    }

    /// Whether the call that its removal needs can only get NOT_FOUND: a replayed clone, or a fenced node's detach.
    fn is_beyond_reach(&self, volume: &Volume) -> bool {
        matches!(&volume.source, Some(ContentSource::Volume(id)) if volume.provision.is_none() && self.is_gone(id))
            || (self.is_destroyed(volume)
                && volume.attachments.iter().any(|it| self.machines[self.node_named(&it.node)].fenced_until > 0))
    }

    /// What the manual tells an operator to do about a volume that shows a failure, and nothing else.
    fn take_ways_out(&mut self) {
        note!(self, 0, "=== the operator takes the ways out");
        // An unmount can let a request in line have the volume, which is then unmounted in its turn.
        for _ in 0..=self.plan.consumers.len() * (self.plan.nodes + 1) {
            let mut requests = Vec::new();
            for volume in self.stored_volumes() {
                if self.is_destroyed(&volume) || lun_of(&volume).is_some_and(|lun| self.is_moot(lun)) {
                    requests.extend(self.unmounts(&volume, true));
                }
            }
            self.command_all(requests);
        }
        self.unmount_abandoned_binds();
        self.retry_what_was_given_up();
        let view = self.view(0);
        let failed =
            |volume: &&std::sync::Arc<_>| view.claims(volume).iter().any(|claim| claim.state == ClaimState::Failed);
        let remounts =
            view.volumes("").filter(failed).map(|volume| Request::Remount { name: volume.name.clone() }).collect();
        drop(view);
        self.command_all(remounts);
    }

    /// `deregister --force` may leave a bind where a later volume of the same name needs one. The error says to unmount it.
    fn unmount_abandoned_binds(&mut self) {
        let (view, mut found) = (self.view(0), Vec::new());
        for volume in view.volumes("") {
            if view.volume_activity(volume).retry_status.is_some_and(|it| it.failure.op == Op::Bind) {
                for claim in view.claims(volume) {
                    let (node, Some(path)) = (self.node_named(&claim.node), claim.path) else { continue };
                    let there = self.mounts.at(node, text(&path));
                    if there.is_some_and(|(lun, _)| Some(lun) != lun_of(volume) && self.is_moot(lun)) {
                        found.push((node, path, volume.name.clone()));
                    }
                }
            }
        }
        drop(view);
        found.iter().for_each(|(node, path, _)| self.mounts.remove(*node, text(path)));
        self.command_all(found.into_iter().map(|(.., name)| Request::Retry { name }).collect());
    }

    fn retry_what_was_given_up(&mut self) {
        let view = self.view(0);
        for retry_status in view.volumes("").filter_map(|volume| view.volume_activity(volume).retry_status) {
            let passes =
                [Code::Unavailable, Code::DeadlineExceeded, Code::Aborted].contains(&retry_status.failure.code);
            let is_sent = retry_status.failure.cause == Cause::Status;
            require!(!(retry_status.given_up && passes && is_sent), "a passing failure is given up: {retry_status}");
        }
        let given_up = |volume: &&std::sync::Arc<_>| {
            view.volume_activity(volume).retry_status.is_some_and(|retry_status| retry_status.given_up)
        };
        let retries =
            view.volumes("").filter(given_up).map(|volume| Request::Retry { name: volume.name.clone() }).collect();
        drop(view);
        self.command_all(retries);
    }

    fn unmounts(&self, volume: &Volume, assume_gone: bool) -> Vec<Request> {
        let unmount = |claim: &crate::model::Claim| Request::Unmount {
            consumer: claim.consumer.clone(),
            node: claim.node.clone(),
            volumes: vec![volume.name.clone()],
            assume_gone,
        };
        volume.claims.iter().map(unmount).collect()
    }

    fn check_converged(&mut self) {
        note!(self, 0, "=== all must have converged");
        self.take_stock();
        for node in 0..self.plan.nodes {
            self.machines[node].unsignalled.clear();
            self.check_reported_mounts(node);
        }
        let view = self.view(self.plan.nodes - 1);
        for volume in self.stored_volumes().iter().filter(|volume| !self.is_destroyed(volume)) {
            let activity = view.volume_activity(volume);
            let claims = view.claims(volume);
            let waits = volume.provision.is_none() && self.has_lost_source(volume);
            let settled = matches!(volume.lifecycle.phase, Phase::Ready | Phase::Failed) || waits;
            require!(settled, "a volume is stuck: {} {} {activity:?}", volume.name, volume.lifecycle.phase);
            if volume.lifecycle.phase != Phase::Ready {
                continue;
            }
            for claim in &claims {
                let waits = claim.state == ClaimState::Evicted && !self.has_hook(&claim.consumer);
                let places = volume.provision.as_ref().map_or(&[][..], |provision| &provision.topology);
                let too_far = !places.is_empty() && !places.contains(&zone(self.node_named(&claim.node)));
                let rests = claim.state == ClaimState::Mounted || (claim.state == ClaimState::Failed && too_far);
                require!(rests || waits, "a claim is stuck: {claim:?} {activity:?}");
                require!(!claim.consumer.as_str().starts_with("exec-"), "a claim outlives its command: {claim:?}");
            }
            let lun = lun_of(volume).filter(|lun| !self.is_moot(*lun)).map(|lun| &self.array.luns[lun]);
            let Some(lun) = lun else { continue };
            let claimed = |node: usize| claims.iter().any(|claim| claim.node == self.machines[node].name);
            let mounted = self.mounts.of(lun_of(volume).unwrap_or_default()).iter().map(|mount| mount.node);
            let mut nodes = mounted.chain(lun.attached.iter().map(|attached| attached.node));
            require!(nodes.all(claimed), "{} is up on a node that has no claim on it", volume.name);
            require!(volume.modification.is_none(), "a modification is stuck: {} {activity:?}", volume.name);
            let online = self.plan.products[lun.product].plugin.contains(&Feature::ExpandOnline);
            let may_wait = !online && !claims.is_empty();
            require!(volume.expansion.is_none() || may_wait, "an expansion is stuck: {} {activity:?}", volume.name);
            let mounted = claims.iter().any(|claim| claim.state == ClaimState::Mounted && !claim.read_only);
            let owed = lun.node_size < volume.size() && !self.was_deregistered(lun.owner, lun.grown);
            require!(!mounted || !owed, "a node expansion is forgotten: {}", volume.name);
        }
        drop(view);
        (0..self.plan.nodes).for_each(|node| self.check_hooks_and_covers(node));
        self.check_line();
        if self.dice.one_in(4) {
            let before = self.writes();
            self.run_for(LULL * 3);
            require!(self.writes() == before, "idle time writes to disk or etcd");
        }
    }

    /// A consumer that has all that it asked for is running, and each path of a user's has something on it.
    fn check_hooks_and_covers(&self, node: usize) {
        let (view, machine) = (self.view(node), &self.machines[node]);
        let claims: Vec<_> = view.volumes("").flat_map(|volume| view.claims(volume)).collect();
        let claims = || claims.iter().filter(|claim| claim.node == machine.name);
        for claim in claims() {
            let (name, path) = (&claim.consumer, claim.path.as_deref().map_or("", crate::mounts::text));
            require!(
                !path.starts_with("/srv/") || machine.covers.contains_key(path) || claim.state == ClaimState::Releasing,
                "a path is not covered: {claim:?}"
            );
            let is_whole = claims().all(|other| other.consumer != *name || other.state == ClaimState::Mounted)
                && view.queue().iter().all(|queued| queued.mount_request.consumer != *name);
            let runs = machine.hooks.services.contains_key(name) || machine.hooks.misremembered.contains(name);
            require!(runs || !is_whole || !self.has_hook(name), "a consumer is never started: {claim:?}");
        }
    }

    /// Whoever is still in line has a reason to be.
    fn check_line(&mut self) {
        for record in self.stored() {
            if let Record::Queued(queued) = record {
                let has_ended = self.ledger.execs.contains(&queued.mount_request.consumer);
                require!(!has_ended, "an exec stays in line after its process has ended: {queued:?}");
            }
        }
        let waits = |record: &Record| match record {
            Record::Queued(queued) => {
                Some(Goal::Mounted { mount_request: queued.mount_request.clone(), batches: vec![queued.id] })
            }
            _ => None,
        };
        for goal in self.stored().filter_map(waits).collect::<Vec<_>>() {
            let client = self.ask(0, Ask::Await(vec![goal]), WaitOptions { until_done: false, ..PATIENT });
            self.run_for(Duration::from_secs(1));
            let answer = &self.ledger.commands[client].answer;
            let has_reason = matches!(answer, Some(Answer::Pending { step, .. }) if !step.contains("turn has come"));
            require!(has_reason, "a demand that fits is left in line: {answer:?}");
        }
    }

    fn remove_everything(&mut self) {
        note!(self, 0, "=== the operator removes everything");
        for node in 0..self.plan.nodes {
            if self.machines[node].declared.is_some() {
                self.declare(node, Manifest::default());
            }
        }
        let mut holders = BTreeSet::new();
        for record in self.stored() {
            if let Record::Queued(queued) = record {
                let node = queued.mount_request.node.as_ref().unwrap_or(&self.machines[0].name);
                holders.insert((queued.mount_request.consumer.clone(), node.clone()));
            }
        }
        self.command_all(
            holders.into_iter().map(|(consumer, node)| crate::user::unmount_all(consumer, node)).collect(),
        );
        let volumes = self.stored_volumes();
        self.command_all(volumes.iter().flat_map(|volume| self.unmounts(volume, self.is_destroyed(volume))).collect());
        // A copy holds its source, so there may be rounds for each volume.
        for _ in 0..2 * self.plan.volumes.len() + 2 {
            let removal = |record: &Record| match record {
                Record::Snapshot(snapshot) => {
                    // A create whose source was destroyed cannot be replayed, and `--forget` is the way out.
                    let is_lost = |member: &SnapshotMember| member.source.as_ref().is_some_and(|id| self.is_gone(id));
                    let is_stuck = snapshot.lifecycle.phase == Phase::Deleting && snapshot.members.iter().any(is_lost);
                    Some(Request::DeleteSnapshot { name: snapshot.name.to_string(), forget: is_stuck })
                }
                Record::Volume(volume) if volume.lifecycle.phase == Phase::Deleting && self.is_beyond_reach(volume) => {
                    Some(Request::Deregister { name: volume.name.clone(), force: true })
                }
                Record::Volume(volume) if self.can_delete(volume) => {
                    Some(Request::DeleteVolume { name: volume.name.clone() })
                }
                Record::Volume(volume) => Some(Request::Deregister { name: volume.name.clone(), force: false }),
                _ => None,
            };
            self.command_all(self.stored().filter_map(removal).collect());
        }
    }

    fn can_delete(&self, volume: &Volume) -> bool {
        self.plan.products.iter().any(|product| product.name == volume.spec.plugin && product.controller.is_some())
    }

    pub fn check_nothing_left(&self) {
        for record in self.stored() {
            let lasting = matches!(
                record,
                Record::Identity(_)
                    | Record::History(_)
                    | Record::Agent(_)
                    | Record::Declarations(_)
                    | Record::Node(_)
                    | Record::Cluster(_)
                    | Record::Leader(_)
                    | Record::LeaderReplies(_)
                    | Record::Presence(_)
                    | Record::Finding(_)
            );
            require!(lasting, "a record is left: {record:?}");
        }
        for (index, lun) in self.array.luns.iter().enumerate() {
            let may_stay = lun.kept || self.was_deregistered(lun.owner, lun.made);
            require!(!lun.exists || may_stay, "a volume is left on the array: {}", lun.id);
            let excused =
                |mount: &&crate::mounts::Mount| self.is_abandoned(index) || (lun.destroyed && !mount.is_bind());
            let left = self.mounts.of(index).iter().find(|mount| !excused(mount));
            require!(left.is_none(), "a mount is left: {left:?}");
            require!(lun.attached.is_empty() || self.is_moot(index), "an attachment is left on the array: {}", lun.id);
        }
        require!(!self.array.shots.iter().any(|shot| shot.exists), "a snapshot is left on the array");
        for (node, machine) in self.machines.iter().enumerate() {
            // A cover stays under a bind that was abandoned with files open.
            let is_buried = |path: &str| self.mounts.at(node, path).is_some_and(|(lun, _)| self.is_abandoned(lun));
            require!(machine.covers.keys().all(|path| is_buried(path)), "a cover is left: {:?}", machine.covers);
            let is_swept = machine.directories.values().all(|lun| lun.is_some_and(|lun| self.is_abandoned(lun)));
            require!(is_swept, "a directory is left: {:?}", machine.directories);
        }
        require!(!self.ledger.commands.iter().any(|command| command.is_open()), "a command is never answered");
    }
}
