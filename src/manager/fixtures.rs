//! A manager for unit tests, with nodes that do only what a test tells them to.

use std::time::Duration;

use super::Manager;
use super::catalog::Catalog;
use super::reasons::Refusal;
use crate::model::{
    Accepted, Change, ClaimOwner, Effect, Feature, Features, Invalid, Key, Map, MountRequest, MountSpec, NodeService,
    OpKind, OpProgress, OpReport, Record, Reply, Request, Unknown, Volume, VolumeSpec,
};

pub struct Rig {
    pub manager: Manager,
}

pub fn name<T: std::str::FromStr<Err = Invalid>>(text: &str) -> T {
    text.parse().unwrap()
}

pub fn spec() -> VolumeSpec {
    VolumeSpec::on(name("san"))
}

/// With no `node`, the scheduler chooses.
pub fn mount_request(consumer: &str, node: Option<&str>, sources: &[&str]) -> MountRequest {
    MountRequest {
        on_failure: None,
        consumer: name(consumer),
        node: node.map(name),
        prefer: Vec::new(),
        moving: None,
        mount_specs: sources.iter().map(|source| MountSpec::new(name(source), false, None)).collect(),
        owner: ClaimOwner::Command,
        container: None,
        unknown: Unknown::new(),
    }
}

impl Rig {
    /// The nodes `a` and `b`, each with the plugin `san`, which creates and attaches. The manager runs on `a`.
    pub fn new() -> Self {
        let mut rig = Self { manager: Manager::new(Catalog::new(true), name("a"), None, 1, Duration::ZERO) };
        for node in ["a", "b"] {
            let service = NodeService {
                features: Features::default(),
                id: Some(name(node)),
                max_volumes: 0,
                topology: Map::new(),
            };
            let info = serde_json::json!({
                "name": "san.example", "version": "1", "node": service,
                "plugin": Features::from_iter([Feature::ControllerService]),
                "controller": Features::from_iter([Feature::CreateVolume, Feature::Attach]),
            });
            let status = serde_json::json!({
                "state": "ready", "reason": "", "facts": info, "node_local": false, "timeout": Duration::from_secs(60),
            });
            rig.observe(
                Key::Presence(name(node)),
                serde_json::json!({
                    "name": node, "machine": "1", "session": "1", "plugins": { "san": status },
                    "can_bind": true, "halting": false, "missing_secrets": [],
                }),
            );
        }
        rig
    }

    pub fn catalog(&self) -> &Catalog {
        self.manager.catalog()
    }

    pub fn volume(&self, volume: &str) -> Volume {
        self.catalog().copy_of(&name(volume)).unwrap()
    }

    pub fn ops(&self, volume: &str) -> Vec<OpKind> {
        self.volume(volume).lifecycle.controller_ops.into_iter().map(|op| op.op_kind).collect()
    }

    pub fn request(&mut self, request: Request) -> Result<Accepted, Refusal> {
        let verdict = self.manager.handle_request(&name("a"), request);
        self.settle();
        verdict
    }

    /// Makes a volume that is ready.
    pub fn create(&mut self, volume: &str, spec: VolumeSpec) {
        self.request(Request::CreateVolume { name: name(volume), spec: Box::new(spec) }).unwrap();
        let provision = serde_json::from_value(serde_json::json!({ "external_id": volume, "size": 1024 })).unwrap();
        self.report_op(volume, OpProgress::Done(Reply::Provisioned(provision)), Effect::Done);
    }

    pub fn mount(&mut self, consumer: &str, node: &str, volume: &str) -> Result<Accepted, Refusal> {
        self.request(Request::Mount { mount_request: mount_request(consumer, Some(node), &[volume]), queue: false })
    }

    pub fn unmount(&mut self, consumer: &str, node: &str) {
        let (consumer, node) = (name(consumer), name(node));
        self.request(Request::Unmount { consumer, node, volumes: Vec::new(), assume_gone: false }).unwrap();
    }

    /// The sender of the volume's first controller op says what came of it.
    pub fn report_op(&mut self, volume: &str, progress: OpProgress, effect: Effect) {
        let Volume { id, lifecycle, .. } = self.volume(volume);
        let op = &lifecycle.controller_ops[0];
        self.observe(
            Key::Report(id, op.sender.clone()),
            serde_json::json!({
                "node": op.sender, "subject": id, "session": "1", "retries": lifecycle.retries, "claims": [],
                "orders": [OpReport { controller_op: op.id, progress, effect }],
            }),
        );
    }

    pub fn settle(&mut self) {
        while self.manager.step() {}
        self.manager.confirm();
    }

    /// Records are given as they are stored, so that a new optional field changes nothing here.
    fn observe(&mut self, key: Key, body: serde_json::Value) {
        self.manager.observe(Change::Put(Record::decode(&key, body.to_string().as_bytes()).unwrap()));
        self.settle();
    }
}
