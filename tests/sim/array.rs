//! The storage behind every plugin: what each call does to it. `rules` says which calls may be made.

use std::collections::BTreeMap;

use crate::health::Ailment;
use crate::model::{
    Call, Capability, Code, ContentSource, CsiNodeId, ExternalId, Feature, Finding, Map, Provision, Reply,
    SnapshotInfo, Unknown,
};
use crate::mounts::{Kind, Mount, text};
use crate::plan::OWNER;
use crate::plugin::Flight;
use crate::world::World;

/// A volume as the array has it.
pub struct Lun {
    pub id: ExternalId,
    pub product: usize,
    /// The one node that has it, if the product is node-local.
    pub home: Option<usize>,
    /// Which of the plan's volumes it was made for.
    pub owner: usize,
    /// The request that made it, unless it was there from the start.
    pub request: Option<Call>,
    pub exists: bool,
    pub size: u64,
    /// The size of its filesystem.
    pub node_size: u64,
    pub topology: Vec<Map>,
    pub params: Map,
    pub attached: Vec<Attached>,
    /// Nodes whose plugin does not know of a stage that it has answered with OK.
    pub forgotten: Vec<usize>,
    /// Nodes that hold a publish context which the array has forgotten.
    pub lost_attachments: Vec<usize>,
    pub ailment: Option<Ailment>,
    /// When a user who was told that it is ready had asked.
    pub promised: Option<u64>,
    /// The node that it was last published on.
    last_node: Option<usize>,
    /// When it was made, and when it last grew.
    pub made: u64,
    pub grown: u64,
    /// No `deregister --force` before this time has left anything of it behind.
    pub clean_since: u64,
    /// It may stay when its record goes.
    pub kept: bool,
    /// It was deleted at the array's own console.
    pub destroyed: bool,
}

pub struct Attached {
    pub node: usize,
    pub capability: Capability,
    pub read_only: bool,
    /// The plugin that attached it advertised PUBLISH_READONLY.
    pub could_be_read_only: bool,
    pub context: Map,
}

impl Lun {
    pub fn context(&self) -> Map {
        Map::from([("lun".into(), self.id.to_string())])
    }

    pub fn attachment(&self, node: usize) -> Option<&Attached> {
        self.attached.iter().find(|attached| attached.node == node)
    }
}

/// One snapshot, or one group of them.
pub struct Shot {
    pub request: Call,
    pub home: Option<usize>,
    pub cuts: Vec<SnapshotInfo>,
    pub exists: bool,
    pub polls: u32,
}

#[derive(Default)]
pub struct Array {
    /// Nothing leaves these lists, so that an id is a position.
    pub luns: Vec<Lun>,
    pub shots: Vec<Shot>,
    names: BTreeMap<(Option<usize>, String), usize>,
    serial: u64,
}

/// The number in an id such as `lun/3`, `shot/2/1` or `host/0`.
pub fn number(id: &str) -> Option<usize> {
    id.split('/').nth(1)?.parse().ok()
}

pub fn host_number(id: &CsiNodeId) -> usize {
    number(&id.to_string()).unwrap_or_else(|| violated!("a node id that no plugin gave: {id}"))
}

pub fn external(id: String) -> ExternalId {
    id.parse().expect("a valid id")
}

impl Array {
    pub fn add(&mut self, product: usize, home: Option<usize>, owner: usize, size: u64, now: u64) -> &mut Lun {
        self.luns.push(Lun {
            id: external(format!("lun/{}", self.luns.len())),
            product,
            home,
            owner,
            request: None,
            exists: true,
            size,
            node_size: size,
            topology: Vec::new(),
            params: Map::new(),
            attached: Vec::new(),
            forgotten: Vec::new(),
            lost_attachments: Vec::new(),
            ailment: None,
            promised: None,
            last_node: None,
            made: now,
            grown: now,
            clean_since: now,
            kept: false,
            destroyed: false,
        });
        self.luns.last_mut().expect("just added")
    }

    /// The volume with this id, if the instance on `node` can see it.
    pub fn lun(&self, id: &ExternalId, node: usize) -> Option<usize> {
        let visible = |lun: &Lun| lun.exists && lun.home.is_none_or(|home| home == node);
        number(id.as_str()).filter(|index| self.luns.get(*index).is_some_and(visible))
    }

    pub fn lun_named(&self, name: &str, home: Option<usize>) -> Option<usize> {
        self.names.get(&(home, name.into())).copied().filter(|lun| self.luns[*lun].exists)
    }

    pub fn shot(&self, id: &ExternalId, node: usize) -> Option<usize> {
        let visible = |shot: &Shot| shot.exists && shot.home.is_none_or(|home| home == node);
        number(id.as_str()).filter(|index| self.shots.get(*index).is_some_and(visible))
    }

    pub fn shot_named(&self, name: &str, home: Option<usize>) -> Option<usize> {
        self.shots.iter().position(|shot| shot.exists && shot.home == home && name_of(&shot.request) == Some(name))
    }

    fn cut(&mut self, call: &Call, sources: &[ExternalId], node: usize, shot: Shot) -> Result<Reply, Code> {
        let index = match name_of(call).and_then(|name| self.shot_named(name, shot.home)) {
            Some(index) if self.shots[index].cuts.iter().map(|cut| &cut.source).eq(sources) => index,
            Some(_) => return Err(Code::AlreadyExists),
            None => {
                let (index, mut shot) = (self.shots.len(), shot);
                let group =
                    matches!(call, Call::CreateGroupSnapshot { .. }).then(|| external(format!("group/{index}")));
                for (member, source) in sources.iter().enumerate() {
                    shot.cuts.push(SnapshotInfo {
                        external_id: external(format!("shot/{index}/{member}")),
                        source: source.clone(),
                        size: self.luns[self.lun(source, node).ok_or(Code::NotFound)?].size,
                        created: Some(1),
                        ready: false,
                        group: group.clone(),
                        unknown: Unknown::new(),
                    });
                }
                self.shots.push(shot);
                index
            }
        };
        let shot = &mut self.shots[index];
        shot.cuts.iter_mut().for_each(|cut| cut.ready = shot.polls == 0);
        shot.polls = shot.polls.saturating_sub(1);
        Ok(Reply::Snapshots(shot.cuts.clone()))
    }
}

/// The idempotency key of a call that creates something.
pub fn name_of(call: &Call) -> Option<&str> {
    match call {
        Call::CreateVolume { name, .. }
        | Call::CreateSnapshot { name, .. }
        | Call::CreateGroupSnapshot { name, .. } => Some(name),
        _ => None,
    }
}

/// The volume that a call changes or checks.
pub fn volume_of(call: &Call) -> Option<&ExternalId> {
    use Call::*;
    match call {
        Attach { volume, .. } | Expand { volume, .. } => Some(&volume.id),
        Stage { volume, .. } | Publish { volume, .. } | NodeExpand { volume, .. } => Some(&volume.id),
        Validate { id, .. } | DeleteVolume { id } | Detach { id, .. } | Modify { id, .. } => Some(id),
        Unstage { id, .. } | Unpublish { id, .. } => Some(id),
        _ => None,
    }
}

impl World {
    pub fn home_of(&self, product: usize, node: usize) -> Option<usize> {
        self.plan.products[product].node_local.then_some(node)
    }

    pub fn attaches_read_only(&self, flight: &Flight) -> bool {
        let offered = &self.machines[flight.caller.node].plugins[flight.product].controller;
        offered.as_ref().is_some_and(|features| features.contains(&Feature::AttachReadOnly))
    }

    pub fn take_effect(&mut self, flight: &Flight) -> Result<Reply, Code> {
        let (call, node) = (&flight.call, flight.caller.node);
        if let Some(id) = volume_of(call) {
            return match self.array.lun(id, node) {
                Some(lun) => self.change_volume(flight, lun),
                None if matches!(call, Call::DeleteVolume { .. }) => Ok(Reply::Done),
                None => Err(Code::NotFound),
            };
        }
        let (home, polls) = (self.home_of(flight.product, node), self.plan.products[flight.product].snapshot_polls);
        let shot = || Shot { request: call.clone(), home, cuts: Vec::new(), exists: true, polls };
        let found = |finding| Ok(Reply::Found(Box::new(finding)));
        match call {
            Call::CreateVolume { .. } => self.create_volume(flight),
            Call::CreateSnapshot { source, .. } => self.cut(call, std::slice::from_ref(source), node, shot()),
            Call::CreateGroupSnapshot { sources, .. } => self.cut(call, sources, node, shot()),
            Call::DeleteSnapshot { id } | Call::DeleteGroupSnapshot { id, .. } => {
                if let Some(shot) = self.array.shot(id, node) {
                    self.array.shots[shot].exists = false;
                }
                Ok(Reply::Done)
            }
            Call::Stats { id, .. } => found(self.stats(id)),
            Call::GetCapacity { .. } => {
                found(Finding::Capacity { available: 1, largest_volume: None, smallest_volume: None })
            }
            Call::GetVolume { .. } | Call::ListVolumes { .. } => {
                found(Finding::Volumes { entries: Vec::new(), next_token: String::new() })
            }
            _ => found(Finding::Snapshots { entries: Vec::new(), next_token: String::new() }),
        }
    }

    fn cut(&mut self, call: &Call, sources: &[ExternalId], node: usize, shot: Shot) -> Result<Reply, Code> {
        let count = self.array.shots.len();
        let reply = self.array.cut(call, sources, node, shot);
        if self.array.shots.len() > count {
            self.note_cut(call);
        }
        reply
    }

    fn create_volume(&mut self, flight: &Flight) -> Result<Reply, Code> {
        let Call::CreateVolume { name, size, params, source, required, .. } = &flight.call else { unreachable!() };
        let (node, home) = (flight.caller.node, self.home_of(flight.product, flight.caller.node));
        let array = &mut self.array;
        let index = match array.lun_named(name, home) {
            Some(index) => index,
            None => {
                match source {
                    Some(ContentSource::Snapshot(id)) => array.shot(id, node).ok_or(Code::NotFound)?,
                    Some(ContentSource::Volume(id)) => array.lun(id, node).ok_or(Code::NotFound)?,
                    None => 0,
                };
                let owner = params.get(OWNER).and_then(|owner| owner.parse().ok());
                let owner = owner.unwrap_or_else(|| violated!("CreateVolume lacks the user's parameters"));
                array.names.insert((home, name.clone()), array.luns.len());
                let lun = array.add(flight.product, home, owner, size.min, flight.sent);
                (lun.request, lun.topology) = (Some(flight.call.clone()), required.clone());
                array.luns.len() - 1
            }
        };
        let lun = &array.luns[index];
        Ok(Reply::Provisioned(Provision {
            unchecked: false,
            external_id: lun.id.clone(),
            size: lun.size,
            context: lun.context().into(),
            topology: lun.topology.clone(),
            unknown: Unknown::new(),
        }))
    }

    fn change_volume(&mut self, flight: &Flight, index: usize) -> Result<Reply, Code> {
        let could_be_read_only = self.attaches_read_only(flight);
        let (node, lun) = (flight.caller.node, &mut self.array.luns[index]);
        let product = &self.plan.products[flight.product];
        if let Call::Stage { publish_context, .. } | Call::Publish { publish_context, .. } = &flight.call
            && lun.lost_attachments.contains(&node)
        {
            if lun.attachment(node).is_none_or(|attached| attached.context != *publish_context) {
                return Err(self.dice.pick(&[Code::NotFound, Code::FailedPrecondition, Code::Internal]));
            }
            lun.lost_attachments.retain(|other| *other != node);
        }
        match &flight.call {
            Call::DeleteVolume { .. } => {
                lun.exists = false;
                require!(!self.is_precious(index), "data lost: lun/{index} is deleted, and nobody asked for that");
            }
            Call::Attach { volume, node, read_only } => {
                let node = host_number(node);
                if lun.attachment(node).is_none() {
                    self.array.serial += 1;
                    let context = Map::from([("device".into(), self.array.serial.to_string())]);
                    let (capability, read_only) = (volume.capability, *read_only);
                    lun.attached.push(Attached { node, capability, read_only, could_be_read_only, context });
                }
                let context = lun.attachment(node).map(|attached| attached.context.clone());
                self.check_sharing(index);
                return Ok(Reply::Attached(context.unwrap_or_default()));
            }
            Call::Detach { node, .. } => lun.attached.retain(|attached| attached.node != host_number(node)),
            Call::Expand { size, .. } => {
                if size.min > lun.size {
                    lun.size = size.min;
                    lun.grown = flight.sent;
                }
                let needs_node = product.node.contains(&Feature::Expand);
                if !needs_node {
                    lun.node_size = lun.size;
                }
                return Ok(Reply::Expanded { size: lun.size, needs_node });
            }
            Call::NodeExpand { size, target, .. } => {
                self.mounts.at(node, text(&target.host)).ok_or(Code::NotFound)?;
                if !product.controls(Feature::Expand) {
                    lun.size = lun.size.max(size.min);
                }
                lun.node_size = lun.size;
            }
            Call::Modify { params, .. } => lun.params.extend(params.clone()),
            Call::Stage { staging, .. } => {
                lun.forgotten.retain(|other| *other != node);
                self.mount_once(index, Mount::new(node, &staging.host, Kind::Staging, false));
            }
            Call::Publish { staging, target, read_only, .. } => {
                if staging.is_some() && lun.forgotten.contains(&node) {
                    return Err(Code::FailedPrecondition);
                }
                self.tally.moves += u64::from(lun.last_node.replace(node).is_some_and(|last| last != node));
                let mut mount = Mount::new(node, &target.host, Kind::Target, *read_only);
                let staged = staging.as_ref().and_then(|staging| self.mounts.at(node, text(&staging.host)));
                mount.dead = staged.is_some_and(|(_, staged)| staged.dead);
                self.mount_once(index, mount);
            }
            Call::Unstage { staging: path, .. } | Call::Unpublish { target: path, .. } => {
                self.mounts.remove(node, text(&path.host));
                // With no bind to go by, a later agent takes the target for a claim's mount until the watcher speaks.
                if !self.plan.can_bind && !self.is_alive(flight.caller) {
                    self.lose(node, index);
                }
            }
            _ => {}
        }
        Ok(Reply::Done)
    }

    fn mount_once(&mut self, lun: usize, mount: Mount) {
        if self.mounts.at(mount.node, &mount.path).is_none_or(|(other, _)| other != lun) {
            self.mounts.add(lun, mount);
            self.check_sharing(lun);
        }
    }
}
