//! What a consumer may count on: a claim that reads `mounted` is, and its mount is not taken away unasked.

use crate::ledger::lun_of;
use crate::model::{Ask, ClaimState, ConsumerName, Intent, NodeVerb, Request, Serial, View, VolumeName};
use crate::mounts::{Kind, Mount, text};
use crate::plan::OWNER;
use crate::promises::Promised;
use crate::world::World;

impl World {
    /// What this node shows as mounted on itself is. From then on, no earlier request excuses an `umount` of it.
    pub fn check_reported_mounts(&mut self, node: usize) {
        let informed = self.informed(node);
        for (lun, consumer, serial) in self.reported_mounts(node) {
            for bind in self.mounts.on_mut(lun, node).filter(|mount| mount.is_for(&consumer)) {
                bind.since = bind.since.max(informed);
                bind.shown = Some(serial);
            }
        }
    }

    /// The array's volume, the consumer and the claim's serial of each that is sound.
    fn reported_mounts(&self, node: usize) -> Vec<(usize, ConsumerName, Serial)> {
        let view = self.view(node);
        let mut found = Vec::new();
        for volume in view.volumes("").filter(|volume| volume.claims_on(view.node()).next().is_some()) {
            let claims = view.claims(volume);
            for claim in claims.iter().filter(|claim| claim.node == *view.node() && claim.state == ClaimState::Mounted)
            {
                let lun = lun_of(volume).unwrap_or_else(|| violated!("a volume is mounted before it exists"));
                let mount = claim.path.as_ref().and_then(|path| self.mounts.at(node, text(path)));
                let is_sound = mount.is_some_and(|(found, mount)| {
                    let shows = mount.is_for(&claim.consumer) || (mount.kind == Kind::Target && !self.plan.can_bind);
                    found == lun && shows && mount.works() && mount.read_only == claim.read_only
                });
                require!(
                    is_sound || self.is_in_doubt(node, lun),
                    "reported as mounted, and it is not: {claim:?}, {mount:?}"
                );
                let owner = volume.spec.params.get(OWNER).and_then(|owner| owner.parse().ok());
                require!(owner == Some(self.array.luns[lun].owner), "a consumer is given another volume's data");
                let record = volume.claims_on(view.node()).find(|record| record.consumer == claim.consumer);
                if let Some(record) = record.filter(|_| is_sound) {
                    found.push((lun, claim.consumer.clone(), record.serial));
                }
            }
        }
        found
    }

    /// Called as a bind is about to be unmounted, whether it works or not.
    pub fn check_let_go(&self, bind: &Mount, lun: usize, consumer: &ConsumerName) {
        let machine = &self.machines[bind.node];
        if !self.watchful || machine.fenced || self.is_abandoned(lun) {
            return;
        }
        let volume = &self.plan.volumes[self.array.luns[lun].owner].0;
        require!(!machine.hooks.is_starting(consumer, &bind.path), "umount under a start hook that runs: {consumer}");
        require!(
            !machine.hooks.uses(consumer, lun) || self.is_forced(bind, volume),
            "umount under a consumer whose stop hook has not succeeded: {consumer}"
        );
        // A bind that has never read as mounted was promised to nobody.
        let Some(serial) = bind.shown else { return };
        if self.is_interrupted(bind, volume) || self.is_being_restored(volume) || self.is_under_repair(bind) {
            return;
        }
        let is_promised = |(since, promise): &(u64, Promised)| {
            matches!(promise, Promised::Claim { consumer: holder, node, volume: name }
                if (holder, node, name) == (consumer, &machine.name, volume))
                && self.stands(*since, promise, true)
                && !self.ledger.was_moved(*since, consumer, &machine.name)
        };
        let volumes = self.stored_volumes();
        let mut claims = volumes.iter().flat_map(|volume| &volume.claims);
        let is_unchanged = claims.any(|claim| claim.serial == serial && claim.intent == Intent::Hold);
        if is_unchanged || self.ledger.promises.iter().any(is_promised) {
            let Some(lost) = bind.lost else { violated!("umount under a consumer that has not let go: {consumer}") };
            let repairs = |request: &Request| match request {
                Request::Retry { name } => name == volume,
                Request::Mount { mount_request, .. } => mount_request.consumer == *consumer,
                _ => false,
            };
            require!(self.requests_since(lost).any(repairs), "a dead mount is taken away unasked: {consumer}");
        }
    }

    /// Whether a drain with `--force` has reached this bind.
    fn is_forced(&self, bind: &Mount, volume: &VolumeName) -> bool {
        self.requests_since(bind.since).any(|request| match request {
            Request::Update { name, update } => name == volume && update.force,
            Request::Node { name, verb: NodeVerb::Drain { force } } => *force && self.node_named(name) == bind.node,
            _ => false,
        })
    }

    /// Whether a `remount` or a `shutdown` has reached this bind.
    fn is_interrupted(&self, bind: &Mount, volume: &VolumeName) -> bool {
        self.commands_since(bind.since).any(|command| match command.request() {
            Some(Request::Remount { name }) => name == volume,
            _ => command.ask == Ask::Shutdown && command.to.node == bind.node,
        })
    }
}
