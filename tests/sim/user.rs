//! Users who type commands without waiting for each other.

use std::time::Duration;

use crate::array::external;
use crate::engine::Input;
use crate::model::{
    Ask, Availability, ClaimOwner, ConsumerName, DeclaredConsumer, Manifest, Map, MountRequest, MountSpec, NodeName,
    NodeVerb, OnFailure, Origin, Page, Phase, Query, Request, SecretRefs, Sharing, SizeRange, Source, Update, View,
    VolumeName, VolumeSpec, WaitOptions,
};
use crate::plan::named;
use crate::world::World;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Create,
    Register,
    Restore,
    Clone,
    Remove,
    Deregister,
    Mount,
    Exec,
    Unmount,
    /// A consumer lets go, and the next one, mostly on another node, waits in line for the same volume.
    HandOver,
    /// Undoes what keeps volumes from being mounted, so that a run does not end in refusals.
    Restock,
    AssumeGone,
    Wait,
    /// Goes on waiting for an expansion that was answered as pending.
    Resume,
    Availability,
    Retry,
    Remount,
    Expand,
    Modify,
    Snapshot,
    RemoveSnapshot,
    Apply,
    Declare,
    /// One of the commands of `protection.rs`.
    Protect,
    Look,
    Shutdown,
    DrainNode,
    FenceNode,
    ActivateNode,
    RemoveNode,
}

impl Verb {
    pub const ON_ONE_MACHINE: &[Self] = {
        use Verb::*;
        &[
            Register,
            Restore,
            Clone,
            Remove,
            Remove,
            Deregister,
            Exec,
            Unmount,
            AssumeGone,
            Wait,
            Availability,
            Availability,
            Retry,
            Remount,
            Expand,
            Expand,
            Resume,
            Modify,
            Snapshot,
            Snapshot,
            RemoveSnapshot,
            Apply,
            Declare,
            Look,
            Shutdown,
        ]
    };
    pub const ON_NODES: &[Self] =
        &[Self::DrainNode, Self::FenceNode, Self::FenceNode, Self::ActivateNode, Self::RemoveNode];
}

pub const PATIENT: WaitOptions = WaitOptions { timeout: Duration::from_secs(300), until_done: true };
pub const SNAPSHOTS: [&str; 2] = ["nightly", "all"];

pub fn mount_request(consumer: ConsumerName, node: Option<NodeName>, mount_specs: Vec<MountSpec>) -> MountRequest {
    MountRequest::new(consumer, node, mount_specs)
}

pub fn unmount_all(consumer: ConsumerName, node: NodeName) -> Request {
    Request::Unmount { consumer, node, volumes: Vec::new(), assume_gone: false }
}

pub fn availability(name: VolumeName, availability: Availability, force: bool) -> Request {
    Request::Update { name, update: Update { availability: Some(availability), force, ..Update::default() } }
}

impl World {
    fn any_volume(&mut self) -> VolumeName {
        self.plan.volumes[self.dice.below(self.plan.volumes.len())].0.clone()
    }

    fn any_mount_request(&mut self, node: Option<NodeName>, mount_specs: Vec<MountSpec>) -> MountRequest {
        let consumer = self.dice.pick(&self.plan.consumers);
        let on_failure = consumer.asks_for_repair.then_some(OnFailure::Remount);
        MountRequest { on_failure, ..mount_request(consumer.name, node, mount_specs) }
    }

    fn any_consumer(&mut self) -> ConsumerName {
        self.plan.consumers[self.dice.below(self.plan.consumers.len())].name.clone()
    }

    pub fn any_node(&mut self) -> usize {
        self.dice.below(self.plan.nodes)
    }

    fn any_node_name(&mut self) -> NodeName {
        let node = self.any_node();
        self.machines[node].name.clone()
    }

    /// Mostly a consumer that has a claim, and its node: commands that miss test little.
    fn any_holder(&mut self) -> Option<(ConsumerName, NodeName)> {
        let volumes = self.stored_volumes();
        let claims =
            volumes.iter().flat_map(|volume| &volume.claims).filter(|claim| claim.owner == ClaimOwner::Command);
        let holders: Vec<_> = claims.map(|claim| (claim.consumer.clone(), claim.node.clone())).collect();
        (!holders.is_empty() && !self.dice.one_in(4)).then(|| self.dice.pick(&holders))
    }

    /// Mostly a node that has a claim.
    fn busy_node(&mut self) -> usize {
        self.any_holder().map(|(_, node)| self.node_named(&node)).unwrap_or_else(|| self.any_node())
    }

    fn mount_specs(&mut self) -> Vec<MountSpec> {
        let count = self.dice.pick(&[1, 1, 1, 2]).min(self.plan.volumes.len());
        let first = self.dice.below(self.plan.volumes.len());
        let mount_spec = |offset: usize| {
            let (name, spec) = &self.plan.volumes[(first + offset) % self.plan.volumes.len()];
            let group = spec.group.clone().filter(|_| self.dice.one_in(3));
            let read_only = self.dice.one_in(6) != (spec.sharing == Sharing::ReadOnly);
            let at = self.dice.one_in(5).then(|| self.dice.pick(&["/srv/a", "/srv/b", "/srv/c", "/srv/a/in"]).into());
            MountSpec::new(group.map_or_else(|| Source::Volume(name.clone()), Source::Group), read_only, at)
        };
        (0..count).map(mount_spec).collect()
    }

    /// A plugin without a controller cannot create, so its volumes are always registered.
    pub fn spec(&mut self, owner: usize, verb: Verb) -> VolumeSpec {
        let mut spec = self.plan.volumes[owner].1.clone();
        let product = self.plan.products.iter().position(|product| product.name == spec.plugin).expect("it is planned");
        let can_create = self.plan.products[product].controller.is_some();
        spec.origin = match verb {
            Verb::Restore if self.dice.one_in(2) => Origin::Snapshot(SNAPSHOTS[0].into()),
            Verb::Restore => Origin::Snapshot(format!("{}.{}", SNAPSHOTS[1], self.any_volume())),
            Verb::Clone => Origin::Volume(self.any_volume()),
            Verb::Register if can_create && self.dice.one_in(5) => Origin::Registered {
                external_id: external("lun/999".into()),
                context: Map::new(),
                topology: Vec::new(),
            },
            Verb::Create if can_create => Origin::Empty,
            _ if self.plan.products[product].node_local => Origin::Empty,
            _ => {
                let now = self.serial();
                let spare = self.array.luns.iter().position(|lun| lun.owner == owner && lun.kept && lun.exists);
                let lun = match spare {
                    Some(lun) => &mut self.array.luns[lun],
                    None => self.array.add(product, None, owner, spec.size.min, now),
                };
                lun.kept = true;
                Origin::Registered {
                    external_id: lun.id.clone(),
                    context: lun.context(),
                    topology: lun.topology.clone(),
                }
            }
        };
        spec
    }

    pub fn create(&mut self, owner: usize, verb: Verb) -> Request {
        Request::CreateVolume { name: self.plan.volumes[owner].0.clone(), spec: Box::new(self.spec(owner, verb)) }
    }

    fn manifest(&mut self, consumer: ConsumerName) -> Manifest {
        let mut manifest = Manifest::default();
        for owner in 0..self.plan.volumes.len() {
            if self.dice.one_in(2) {
                manifest.volumes.insert(self.plan.volumes[owner].0.clone(), self.spec(owner, Verb::Create));
            }
        }
        if !self.dice.one_in(4) {
            let any_node = self.plan.clustered && self.dice.one_in(3);
            manifest.consumers.insert(
                consumer,
                DeclaredConsumer { prefer: Vec::new(), mount_specs: self.mount_specs(), any_node, on_failure: None },
            );
        }
        manifest
    }

    fn query(&mut self) -> Ask {
        let plugin = self.plan.products[0].name.clone();
        match self.dice.below(8) {
            0 => Ask::Read,
            1 => Ask::Glance,
            2 => Ask::Query(Query::Usage(self.any_volume())),
            3 => Ask::Query(Query::Volume(self.any_volume())),
            4 => Ask::Query(Query::Volumes { plugin, page: Page::default() }),
            5 => Ask::Query(Query::Snapshot(named(self.dice.pick(&SNAPSHOTS)))),
            6 => {
                let (volume, secrets) = (Some(self.any_volume()), SecretRefs::new());
                Ask::Query(Query::Snapshots { plugin, page: Page::default(), volume, secrets })
            }
            _ => Ask::Query(Query::Capacity { plugin, params: Map::new(), topology: Map::new() }),
        }
    }

    /// Whatever `status` lists has a reason and a way out.
    fn look_at_status(&self, node: usize) {
        for problem in self.machines[node].agent.iter().flat_map(|agent| agent.view().problems()) {
            require!(
                !problem.reason.is_empty() && !problem.advice.is_empty(),
                "a problem is not explained: {problem:?}"
            );
        }
    }

    pub fn declare(&mut self, node: usize, manifest: Manifest) {
        self.machines[node].declared = Some(manifest.clone());
        self.deliver(self.caller(node), Input::Declared(Ok(manifest)));
    }

    /// Types one command on some node.
    pub fn type_command(&mut self, verb: Verb) {
        let first = self.any_node();
        let mut nodes = (first..self.plan.nodes).chain(0..first);
        let node = nodes.find(|node| self.machines[*node].agent.is_some()).unwrap_or(first);
        let ask = match verb {
            Verb::Declare => {
                let manifest = self.manifest(named("nfs"));
                return self.declare(node, manifest);
            }
            Verb::Protect => return self.type_protection_command(node),
            Verb::HandOver => return self.hand_over(node),
            Verb::Restock => return self.restock(node),
            Verb::Resume => return self.resume_expansions(node),
            Verb::Apply => {
                let consumer = self.any_consumer();
                Ask::Apply { manifest: self.manifest(consumer), dry_run: self.dice.one_in(8) }
            }
            Verb::Wait => {
                let goal = crate::model::Goal::ConsumerUp { consumer: self.any_consumer(), node: self.any_node_name() };
                Ask::Await(vec![goal])
            }
            Verb::Look => {
                self.look_at_status(node);
                self.query()
            }
            Verb::Shutdown => Ask::Shutdown,
            _ => match self.request(node, verb) {
                Some(request) => Ask::Change(request),
                None => return,
            },
        };
        let timeout = Duration::from_secs(self.dice.pick(&[1, 300, 300]));
        let until_done = !self.dice.one_in(5);
        self.ask(node, ask, WaitOptions { timeout, until_done });
    }

    fn hand_over(&mut self, node: usize) {
        let mut volumes = self.stored_volumes();
        volumes.retain(|volume| self.plan.volumes.iter().any(|(name, _)| *name == volume.name));
        if volumes.is_empty() {
            return self.restock(node);
        }
        let volume = self.dice.pick(&volumes);
        let mut next_node = self.any_node();
        for claim in &volume.claims {
            let (consumer, volumes) = (claim.consumer.clone(), vec![volume.name.clone()]);
            let assume_gone = self.plan.verbs.contains(&Verb::AssumeGone) && self.dice.one_in(4);
            let unmount = Request::Unmount { consumer, node: claim.node.clone(), volumes, assume_gone };
            self.ask(node, Ask::Change(unmount), PATIENT);
            if !self.dice.one_in(4) {
                next_node = (self.node_named(&claim.node) + 1) % self.plan.nodes;
            }
        }
        let pause = self.dice.span(Duration::from_millis(100));
        self.run_for(pause);
        let mount_spec =
            MountSpec::new(Source::Volume(volume.name.clone()), volume.spec.sharing == Sharing::ReadOnly, None);
        let mount_request = self.any_mount_request(Some(self.machines[next_node].name.clone()), vec![mount_spec]);
        self.ask(node, Ask::Change(Request::Mount { mount_request, queue: true }), PATIENT);
    }

    fn restock(&mut self, node: usize) {
        let volumes = self.stored_volumes();
        for owner in 0..self.plan.volumes.len() {
            let name = self.plan.volumes[owner].0.clone();
            let request = match volumes.iter().find(|volume| volume.name == name) {
                Some(volume) if volume.availability != Availability::Active => {
                    availability(name, Availability::Active, false)
                }
                Some(volume) if volume.lifecycle.phase != Phase::Failed => continue,
                _ => self.create(owner, Verb::Create),
            };
            self.ask(node, Ask::Change(request), PATIENT);
        }
        if self.plan.clustered {
            self.type_command(Verb::ActivateNode);
        }
    }

    pub fn resume_expansions(&mut self, node: usize) {
        for client in 0..self.ledger.commands.len() {
            if matches!(self.ledger.commands[client].request(), Some(Request::Expand { .. })) {
                self.resume(node, client, WaitOptions { until_done: false, ..PATIENT });
            }
        }
    }

    fn request(&mut self, node: usize, verb: Verb) -> Option<Request> {
        let owner = self.dice.below(self.plan.volumes.len());
        let name = self.plan.volumes[owner].0.clone();
        Some(match verb {
            Verb::Create | Verb::Register | Verb::Restore | Verb::Clone => self.create(owner, verb),
            Verb::Remove => Request::DeleteVolume { name },
            Verb::Deregister => Request::Deregister { name, force: self.dice.one_in(4) },
            Verb::Mount => {
                let on = (!self.plan.clustered || self.dice.one_in(2)).then(|| self.any_node_name());
                Request::Mount {
                    mount_request: {
                        let mount_specs = self.mount_specs();
                        self.any_mount_request(on, mount_specs)
                    },
                    queue: self.dice.one_in(2),
                }
            }
            Verb::Exec if !self.machines[node].off => {
                let consumer: ConsumerName = named(&format!("exec-{}", self.ledger.commands.len()));
                let mut mount_request =
                    mount_request(consumer.clone(), Some(self.machines[node].name.clone()), self.mount_specs());
                mount_request.owner = self.start_process(node, consumer);
                Request::Mount { mount_request, queue: self.dice.one_in(4) }
            }
            Verb::Unmount | Verb::AssumeGone => {
                let (consumer, node) = self.any_holder().unwrap_or_else(|| (self.any_consumer(), self.any_node_name()));
                let volumes = if self.dice.one_in(3) { vec![name] } else { Vec::new() };
                Request::Unmount { consumer, node, volumes, assume_gone: verb == Verb::AssumeGone }
            }
            Verb::Availability => {
                let wanted = self.dice.pick(Availability::ALL);
                availability(name, wanted, wanted == Availability::Drain && self.dice.one_in(3))
            }
            Verb::Retry => Request::Retry { name },
            Verb::Remount => Request::Remount { name },
            Verb::Expand => Request::Expand { name, size: SizeRange { min: self.dice.pick(&[50, 200, 300]), max: 0 } },
            Verb::Modify => {
                Request::Modify { name, params: Map::from([("iops".into(), self.dice.below(3).to_string())]) }
            }
            Verb::Snapshot => {
                let is_group = self.dice.one_in(3);
                let all = || self.plan.volumes.iter().map(|(name, _)| name.clone()).collect();
                Request::CreateSnapshot {
                    name: named(SNAPSHOTS[usize::from(is_group)]),
                    volumes: if is_group { all() } else { vec![name] },
                    is_group,
                    params: Map::new(),
                    secrets: SecretRefs::new(),
                }
            }
            Verb::RemoveSnapshot => Request::DeleteSnapshot { name: self.dice.pick(&SNAPSHOTS).into(), forget: false },
            Verb::DrainNode => {
                let node = self.busy_node();
                Request::Node {
                    name: self.machines[node].name.clone(),
                    verb: NodeVerb::Drain { force: self.dice.one_in(3) },
                }
            }
            Verb::FenceNode => {
                let victim = Some(self.busy_node()).filter(|victim| *victim != node)?;
                let by_power = self.dice.one_in(2);
                self.isolate(victim, by_power);
                Request::Node { name: self.machines[victim].name.clone(), verb: NodeVerb::Fence }
            }
            Verb::RemoveNode => {
                // Nobody can know of a controller whose node has been removed.
                let is_spare = |node: usize| {
                    self.plan.products.iter().all(|it| it.controllers >= self.plan.nodes || node >= it.controllers)
                };
                let off = (0..self.plan.nodes).find(|node| self.machines[*node].off && is_spare(*node))?;
                Request::Node { name: self.machines[off].name.clone(), verb: NodeVerb::Remove }
            }
            Verb::ActivateNode => {
                let patient = self.any_node();
                if !self.may_rejoin(patient) {
                    return None;
                }
                self.rejoin(patient);
                Request::Node { name: self.machines[patient].name.clone(), verb: NodeVerb::Activate }
            }
            _ => return None,
        })
    }

    /// The command of an `exec` ends. Unless it is killed too, its client then releases the claims.
    pub fn end_process(&mut self, node: usize, pid: u32) {
        let processes = &mut self.machines[node].processes;
        if let Some(index) = processes.iter().position(|(process, _)| process.pid == pid) {
            let (_, consumer) = processes.swap_remove(index);
            note!(self, node, "the command of {consumer} ends");
            if self.dice.one_in(2) {
                self.ask(node, Ask::Change(unmount_all(consumer, self.machines[node].name.clone())), PATIENT);
            }
        }
    }
}
