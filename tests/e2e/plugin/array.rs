//! The storage that the plugins of all nodes share, with a record of every call and of every rule that one broke.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use protobuf::Message;

use super::rpc::{self, Rpc};
use super::{Answer, Code, Refusal};
use crate::proto::csi as pb;

pub type Strings = HashMap<String, String>;

#[derive(Clone, Debug, Default)]
pub struct Volume {
    /// Unfit for use in a path, as real ones are.
    pub id: String,
    pub name: String,
    pub size: i64,
    /// What the last NodeExpandVolume found.
    pub node_size: i64,
    /// Its files. A block volume is the file `disk` in there.
    pub data: PathBuf,
    pub context: Strings,
    pub topology: Vec<pb::Topology>,
    pub mutable: Strings,
    /// By node id: the publish context, and the staging path.
    pub attached: BTreeMap<String, Strings>,
    pub staged: BTreeMap<String, String>,
    /// By node id and target path: whether it is read-only.
    pub published: BTreeMap<(String, String), bool>,
}

impl Volume {
    pub fn targets(&self, node: &str) -> Vec<String> {
        self.published.keys().filter(|(on, _)| on == node).map(|(_, path)| path.clone()).collect()
    }

    pub fn is_idle(&self) -> bool {
        self.attached.is_empty() && self.staged.is_empty() && self.published.is_empty()
    }
}

pub struct Snapshot {
    pub shown: pb::Snapshot,
    pub data: PathBuf,
    pub delay: usize,
}

pub struct Call {
    pub name: &'static str,
    pub node: String,
    pub request: Vec<u8>,
}

#[derive(Default)]
pub struct State {
    pub volumes: BTreeMap<String, Volume>,
    pub snapshots: BTreeMap<String, Snapshot>,
    /// If there are any, each call that can carry secrets must carry exactly these.
    pub secrets: Strings,
    pub calls: Vec<Call>,
    pub breaches: Vec<String>,
    /// The volumes that have a call in progress.
    pub(super) busy: BTreeSet<String>,
    pub(super) overlaps_excused: bool,
    dir: PathBuf,
    serial: usize,
}

impl State {
    /// Notes a breach and refuses the call, unless the rule holds.
    pub fn demand(&mut self, holds: bool, rule: &str) -> Answer<()> {
        if holds {
            return Ok(());
        }
        self.breaches.push(format!("{}: {rule}", self.calls.last().map_or("", |call| call.name)));
        Err(Refusal(Code::FAILED_PRECONDITION, format!("the caller broke a rule: {rule}")))
    }

    pub fn volume(&mut self, id: &str) -> Answer<&mut Volume> {
        self.volumes.get_mut(id).ok_or_else(|| Refusal(Code::NOT_FOUND, format!("there is no volume {id}")))
    }

    pub fn next_serial(&mut self) -> usize {
        self.serial += 1;
        self.serial
    }

    /// A new directory, empty or a copy.
    pub fn allocate(&mut self, original: Option<&Path>) -> PathBuf {
        let serial = self.next_serial();
        let data = self.dir.join(serial.to_string());
        match original {
            Some(original) => {
                assert!(Command::new("cp").arg("-a").arg(original).arg(&data).status().unwrap().success())
            }
            None => fs::create_dir_all(&data).unwrap(),
        }
        data
    }

    pub fn add(&mut self, name: &str, original: Option<&Path>) -> &mut Volume {
        let data = self.allocate(original);
        let (id, context) =
            (format!("tank/../lun#{:04}", self.serial), [("lun".into(), self.serial.to_string())].into());
        let volume = Volume { id: id.clone(), name: name.into(), size: 1 << 20, data, context, ..Volume::default() };
        self.volumes.entry(id).or_insert(volume)
    }
}

#[derive(Clone)]
pub struct Array(Arc<Mutex<State>>);

impl Array {
    pub fn new(dir: PathBuf) -> Self {
        Self(Arc::new(Mutex::new(State { dir, ..State::default() })))
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }

    /// A volume that was made by somebody else.
    pub fn add(&self, name: &str) -> Volume {
        self.lock().add(name, None).clone()
    }

    /// The one volume that there is.
    #[track_caller]
    pub fn only(&self) -> Volume {
        let volumes: Vec<_> = self.lock().volumes.values().cloned().collect();
        <[Volume; 1]>::try_from(volumes).map(|[only]| only).unwrap()
    }

    pub fn expect_secret(&self, key: &str, value: &str) {
        self.lock().secrets.insert(key.into(), value.into());
    }

    /// Every request of this kind so far.
    pub fn seen<Q: Message, R>(&self, rpc: Rpc<Q, R>) -> Vec<Q> {
        let state = self.lock();
        let calls = state.calls.iter().filter(|call| call.name == rpc.name);
        calls.map(|call| Q::parse_from_bytes(&call.request).unwrap()).collect()
    }

    pub fn count<Q, R>(&self, rpc: Rpc<Q, R>) -> usize {
        self.lock().calls.iter().filter(|call| call.name == rpc.name).count()
    }

    /// The calls of [`rpc::UP`] and [`rpc::DOWN`] so far, in order.
    pub fn steps(&self) -> Vec<&'static str> {
        let is_step = |name: &&str| rpc::UP.contains(name) || rpc::DOWN.contains(name);
        self.lock().calls.iter().map(|call| call.name).filter(is_step).collect()
    }

    /// Whether a call on a volume is in progress.
    pub fn is_busy(&self) -> bool {
        !self.lock().busy.is_empty()
    }

    /// A caller that was killed, cut off or timed out cannot know that its call still runs.
    pub fn excuse_overlaps(&self) {
        self.lock().overlaps_excused = true;
    }
}
