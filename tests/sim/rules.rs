//! What CSI mount requests of a caller, and what sharing allows. Judged by the array and the mount tables alone.

use crate::array::{host_number, name_of, number, volume_of};
use crate::model::{AccessMode, Call, Capability, ContentSource, Feature, Handle, Key, Map, Op, SharedPath, Sharing};
use crate::mounts::{Kind, Mount, text};
use crate::plugin::{Flight, is_for_node};
use crate::world::World;

/// The capability without which a call may not be made.
fn gate(op: Op) -> Option<Feature> {
    Some(match op {
        Op::CreateVolume | Op::DeleteVolume => Feature::CreateVolume,
        Op::Attach | Op::Detach => Feature::Attach,
        Op::Expand | Op::NodeExpand => Feature::Expand,
        Op::Modify => Feature::Modify,
        Op::GetVolume => Feature::GetVolume,
        Op::ListVolumes => Feature::ListVolumes,
        Op::GetCapacity => Feature::GetCapacity,
        Op::CreateSnapshot | Op::DeleteSnapshot => Feature::CreateSnapshot,
        Op::GetSnapshot => Feature::GetSnapshot,
        Op::ListSnapshots => Feature::ListSnapshots,
        Op::CreateGroupSnapshot | Op::DeleteGroupSnapshot | Op::GetGroupSnapshot => Feature::GroupSnapshot,
        Op::Stage | Op::Unstage => Feature::Stage,
        Op::Stats => Feature::Stats,
        _ => return None,
    })
}

fn allows_second_target(Capability(mode, _): Capability) -> bool {
    use AccessMode::*;
    !matches!(mode, SingleNodeWriter | SingleNodeReaderOnly | SingleNodeSingleWriter)
}

fn differ<T: PartialEq>(mut items: impl Iterator<Item = T>) -> bool {
    items.next().is_some_and(|first| items.any(|item| item != first))
}

impl World {
    /// Judges a call as it arrives, whatever then becomes of it.
    pub fn judge(&self, flight: &Flight) {
        self.judge_capabilities(flight);
        self.judge_pruning(&flight.call);
        let (call, node) = (&flight.call, flight.caller.node);
        let home = self.home_of(flight.product, node);
        match call {
            Call::CreateVolume { name, source, .. } => {
                if let Some(lun) = self.array.lun_named(name, home).map(|lun| &self.array.luns[lun]) {
                    // With a prefix, a later volume of the same name is meant to find the earlier one's data.
                    let is_heir = self.plan.name_prefix && self.was_deregistered(lun.owner, lun.made);
                    let earlier = lun.request.as_ref();
                    require!(is_heir || earlier == Some(call), "a repeat differs from the first try: {earlier:?}");
                }
                if let Some(ContentSource::Snapshot(id)) = source
                    && let Some(shot) = self.array.shot(id, node)
                {
                    require!(self.array.shots[shot].cuts[0].ready, "restore from a snapshot that is not ready");
                }
            }
            Call::CreateSnapshot { name, .. } | Call::CreateGroupSnapshot { name, .. } => {
                let earlier = self.array.shot_named(name, home).map(|shot| &self.array.shots[shot].request);
                require!(
                    earlier.is_none_or(|earlier| earlier == call),
                    "a repeat differs from the first try: {earlier:?}"
                );
            }
            Call::DeleteSnapshot { id } => {
                let shot = self.array.shot(id, node).map(|shot| &self.array.shots[shot]);
                require!(shot.is_none_or(|shot| shot.cuts[0].group.is_none()), "delete of one member of a group");
            }
            Call::DeleteGroupSnapshot { id, members } => {
                if let Some(shot) = self.array.shot(id, node) {
                    let cuts = &self.array.shots[shot].cuts;
                    let whole =
                        cuts.len() == members.len() && cuts.iter().all(|cut| members.contains(&cut.external_id));
                    require!(whole, "delete of a group with the wrong members");
                }
            }
            _ => {}
        }
        let lun = volume_of(call).and_then(|id| self.array.lun(id, node));
        if let Some(lun) = lun.filter(|lun| !self.is_moot(*lun)) {
            self.judge_op(flight, lun);
        }
    }

    fn judge_capabilities(&self, flight: &Flight) {
        let (call, op) = (&flight.call, flight.call.op());
        let instance = &self.machines[flight.caller.node].plugins[flight.product];
        let offered = if is_for_node(op) { Some(&instance.node) } else { instance.controller.as_ref() };
        let Some(offered) = offered else { violated!("{op} is sent where no controller is served") };
        let need =
            |feature: Feature| require!(offered.contains(&feature), "{op} needs {feature}, which is not advertised");
        // CSI has a plugin with either capability serve NodeGetVolumeStats.
        let is_opened_otherwise = |gate: &Feature| *gate == Feature::Stats && offered.contains(&Feature::Condition);
        gate(op).into_iter().filter(|gate| !is_opened_otherwise(gate)).for_each(need);
        let need_mode = |Capability(mode, _): &Capability| mode.is_newer().then(|| need(Feature::NewerModes));
        match call {
            Call::CreateVolume { capabilities, source, mutable_params, required, preferred, .. } => {
                require!(!capabilities.is_empty(), "CreateVolume has no capability");
                capabilities.iter().for_each(|capability| _ = need_mode(capability));
                match source {
                    Some(ContentSource::Snapshot(_)) => need(Feature::CreateSnapshot),
                    Some(ContentSource::Volume(_)) => need(Feature::Clone),
                    None => {}
                }
                if !mutable_params.is_empty() {
                    need(Feature::Modify);
                }
                let zoned = self.plan.products[flight.product].plugin.contains(&Feature::Topology);
                require!(zoned || required.len() + preferred.len() == 0, "topology is sent but not advertised");
            }
            Call::Attach { volume, read_only, .. } => {
                need_mode(&volume.capability);
                if *read_only {
                    need(Feature::AttachReadOnly);
                }
            }
            Call::Stage { volume, .. } => _ = need_mode(&volume.capability),
            Call::Publish { volume, staging, .. } => {
                need_mode(&volume.capability);
                require!(
                    staging.is_some() == offered.contains(&Feature::Stage),
                    "publish with the wrong idea of staging"
                );
            }
            _ => {}
        }
        if let Some(name) = name_of(call) {
            let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
            require!(plain && (1..=128).contains(&name.len()), "a name that some plugins refuse: {name}");
        }
    }

    /// Whether a call that would do `op` for this volume on this node has yet to land.
    fn is_pending(&self, op: Op, lun: usize, node: usize) -> bool {
        self.flights.iter().any(|flight| {
            (flight.call.op(), flight.caller.node) == (op, node)
                && volume_of(&flight.call).and_then(|id| number(id.as_str())) == Some(lun)
        })
    }

    fn has(&self, kind: Kind, lun: usize, node: usize) -> bool {
        let op = if kind == Kind::Staging { Op::Stage } else { Op::Publish };
        self.mounts.on(lun, node).any(|mount| mount.kind == kind) || self.is_pending(op, lun, node)
    }

    fn is_up(&self, lun: usize, node: usize) -> bool {
        !self.machines[node].fenced && (self.has(Kind::Staging, lun, node) || self.has(Kind::Target, lun, node))
    }

    fn is_copied(&self, lun: usize, node: usize) -> bool {
        !self.machines[node].fenced && self.mounts.copies_of(lun).any(|copy| copy.node == node)
    }

    fn judge_op(&self, flight: &Flight, index: usize) {
        let (node, lun) = (flight.caller.node, &self.array.luns[index]);
        let product = &self.plan.products[flight.product];
        let in_use = || !lun.attached.is_empty() || (0..self.plan.nodes).any(|node| self.is_up(index, node));
        match &flight.call {
            Call::DeleteVolume { .. } => require!(!in_use(), "delete of a volume that is in use"),
            Call::Attach { volume, node, read_only } => {
                self.judge_handle(volume, index);
                let node = host_number(node);
                if let Some(earlier) = lun.attachment(node) {
                    // A plugin that has stopped advertising PUBLISH_READONLY must be sent false.
                    let may_differ = earlier.could_be_read_only != self.attaches_read_only(flight);
                    let same =
                        earlier.capability == volume.capability && (earlier.read_only == *read_only || may_differ);
                    require!(same, "a repeated attach differs from the first");
                }
                let reaches = lun.topology.is_empty() || lun.topology.contains(&crate::plan::zone(node));
                require!(reaches, "attach to a node that cannot reach the volume");
            }
            Call::Detach { node, .. } => {
                require!(!self.is_up(index, host_number(node)), "detach while mounted");
                require!(!self.is_copied(index, host_number(node)), "detach under a consumer's copy of its mount");
            }
            Call::Expand { .. } if !product.plugin.contains(&Feature::ExpandOnline) => {
                let offline = if product.controls(Feature::Attach) { lun.attached.is_empty() } else { !in_use() };
                require!(offline, "expansion in use, of a plugin that only expands offline");
            }
            Call::Stage { volume, publish_context, staging } => {
                self.judge_node_call(flight, volume, publish_context, staging, index);
                let other = |mount: &Mount| mount.kind == Kind::Staging && *mount.path != *text(&staging.host);
                require!(!self.mounts.on(index, node).any(other), "a second staging path");
            }
            Call::Publish { volume, publish_context, staging, target, read_only } => {
                self.judge_node_call(flight, volume, publish_context, target, index);
                if let Some(staging) = staging {
                    let staged = self.mounts.at(node, text(&staging.host)).is_some_and(|(lun, _)| lun == index);
                    require!(staged || lun.forgotten.contains(&node), "publish without its stage");
                }
                for mount in self.mounts.on(index, node).filter(|mount| mount.kind == Kind::Target) {
                    if *mount.path == *text(&target.host) {
                        require!(mount.read_only == *read_only, "a target path is used again with other arguments");
                    } else {
                        require!(allows_second_target(volume.capability), "a second target in {:?}", volume.capability);
                    }
                }
                let reads_only = self.plan.volumes[lun.owner].1.sharing == Sharing::ReadOnly;
                require!(*read_only || !reads_only, "a read-only volume is published for writing");
            }
            Call::Unstage { .. } => {
                require!(!self.has(Kind::Target, index, node), "unstage while published");
                require!(!self.is_copied(index, node), "unstage under a consumer's copy of its mount");
            }
            Call::Unpublish { target, .. } => {
                let path = text(&target.host);
                let shows = |mount: &Mount| matches!(&mount.kind, Kind::Bind { target, .. } if **target == *path);
                require!(!self.mounts.on(index, node).any(shows), "unpublish under a bind mount");
            }
            Call::NodeExpand { .. } => {
                require!(self.is_up(index, node) || self.is_in_doubt(node, index), "node expansion while not mounted");
            }
            _ => {}
        }
    }

    fn judge_handle(&self, volume: &Handle, index: usize) {
        let lun = &self.array.luns[index];
        require!(volume.context == lun.context(), "the volume context has changed");
        require!(volume.capability.1 == self.plan.volumes[lun.owner].1.access, "the access type has changed");
        if let Some(Call::CreateVolume { capabilities, .. }) = &lun.request {
            require!(capabilities.contains(&volume.capability), "a capability that the volume was not created with");
        }
    }

    fn judge_node_call(&self, flight: &Flight, volume: &Handle, context: &Map, path: &SharedPath, index: usize) {
        let presence = Key::Presence(self.machines[flight.caller.node].name.clone());
        require!(!self.plan.clustered || self.etcd.get(&presence).is_some(), "a node that is down brings a volume up");
        self.judge_handle(volume, index);
        let product = &self.plan.products[flight.product];
        match self.array.luns[index].attachment(flight.caller.node) {
            _ if self.array.luns[index].lost_attachments.contains(&flight.caller.node) => {}
            Some(attached) => require!(attached.context == *context, "the publish context has changed"),
            None => require!(!product.controls(Feature::Attach) && context.is_empty(), "node call before attach"),
        }
        let root = if product.confined { "/data/" } else { "/run/" };
        require!(text(path.for_plugin()).starts_with(root), "a path that the plugin cannot see");
    }

    /// Holds for every volume at every moment.
    pub fn check_sharing(&self, index: usize) {
        let lun = &self.array.luns[index];
        if self.is_moot(index) {
            return;
        }
        let spec = &self.plan.volumes[lun.owner].1;
        let counts = |node: &usize| !self.machines[*node].fenced;
        let mounts = || self.mounts.of(index).iter().chain(self.mounts.copies_of(index)).filter(|it| counts(&it.node));
        let binds = || mounts().filter(|mount| mount.is_bind());

        if !spec.spans_nodes() {
            let attached = lun.attached.iter().map(|attached| attached.node).filter(counts);
            let nodes = mounts().map(|mount| mount.node).chain(attached);
            require!(!differ(nodes), "a single-node volume is on two unfenced nodes: {}", lun.id);
        }
        let writers = || binds().filter(|bind| !bind.read_only);
        match spec.sharing {
            Sharing::None => {
                require!(!differ(binds().map(Mount::user)), "an unshared volume has two consumers");
            }
            Sharing::ReadOnly => require!(writers().next().is_none(), "a read-only volume has a writer"),
            Sharing::OneWriter => {
                require!(!differ(writers().map(Mount::user)), "a volume for one writer has two");
                let writable = mounts().filter(|mount| mount.kind == Kind::Target && !mount.read_only);
                require!(!differ(writable.map(|mount| mount.node)), "a volume for one writer has two writing nodes");
            }
            Sharing::All => {}
        }
    }
}
