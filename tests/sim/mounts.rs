//! The mount tables of all machines.

use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;

use crate::model::{ConsumerName, Serial, VolumeId};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    Staging,
    Target,
    Bind { consumer: ConsumerName, volume: VolumeId, target: Rc<str> },
}

#[derive(Clone, Debug)]
pub struct Mount {
    pub node: usize,
    pub path: Rc<str>,
    pub kind: Kind,
    pub read_only: bool,
    /// Still in the table, but the process that served it is gone.
    pub dead: bool,
    /// Someone else has mounted something over it, or over a directory above it.
    pub hidden: bool,
    /// Files are open in it.
    pub busy: bool,
    /// Of a bind: when it was ordered, or last read as mounted. Only later requests can excuse its `umount`.
    pub since: u64,
    /// Of a bind: the serial of its claim when that last read as mounted.
    pub shown: Option<Serial>,
    /// Of a bind: when it died, was hidden, or lost its target.
    pub lost: Option<u64>,
}

impl Mount {
    pub fn new(node: usize, path: &Path, kind: Kind, read_only: bool) -> Self {
        let path = text(path).into();
        Self { node, path, kind, read_only, dead: false, hidden: false, busy: false, since: 0, shown: None, lost: None }
    }

    /// Whether its path leads to the volume.
    pub fn works(&self) -> bool {
        !self.dead && !self.hidden
    }

    /// A bind and its copies have the same.
    pub fn user(&self) -> (usize, Option<&ConsumerName>) {
        match &self.kind {
            Kind::Bind { consumer, .. } => (self.node, Some(consumer)),
            _ => (self.node, None),
        }
    }

    pub fn is_for(&self, consumer: &ConsumerName) -> bool {
        self.user().1 == Some(consumer)
    }

    pub fn is_bind(&self) -> bool {
        matches!(self.kind, Kind::Bind { .. })
    }
}

pub fn text(path: &Path) -> &str {
    path.to_str().expect("the simulator's paths are text")
}

/// Found by the array's volume, or by node and path, without a search.
pub struct Mounts {
    by_lun: Vec<Vec<Mount>>,
    by_path: Vec<BTreeMap<Rc<str>, usize>>,
    /// Copies of binds that `umount` does not see, as a container has, by the array's volume.
    pub copies: Vec<(usize, Mount)>,
}

impl Mounts {
    pub fn new(nodes: usize) -> Self {
        Self { by_lun: Vec::new(), by_path: vec![BTreeMap::new(); nodes], copies: Vec::new() }
    }

    pub fn of(&self, lun: usize) -> &[Mount] {
        self.by_lun.get(lun).map_or(&[], Vec::as_slice)
    }

    pub fn on(&self, lun: usize, node: usize) -> impl Iterator<Item = &Mount> {
        self.of(lun).iter().filter(move |mount| mount.node == node)
    }

    pub fn on_mut(&mut self, lun: usize, node: usize) -> impl Iterator<Item = &mut Mount> {
        self.by_lun.get_mut(lun).into_iter().flatten().filter(move |mount| mount.node == node)
    }

    pub fn copies_of(&self, lun: usize) -> impl Iterator<Item = &Mount> {
        self.copies.iter().filter(move |(of, _)| *of == lun).map(|(_, copy)| copy)
    }

    pub fn at(&self, node: usize, path: &str) -> Option<(usize, &Mount)> {
        let lun = *self.by_path[node].get(path)?;
        Some((lun, self.on(lun, node).find(|mount| *mount.path == *path)?))
    }

    pub fn paths(&self, node: usize) -> Vec<Rc<str>> {
        self.by_path[node].keys().cloned().collect()
    }

    pub fn add(&mut self, lun: usize, mount: Mount) {
        if self.by_lun.len() <= lun {
            self.by_lun.resize_with(lun + 1, Vec::new);
        }
        let path = mount.path.clone();
        require!(self.by_path[mount.node].insert(path, lun).is_none(), "one mount on top of another: {mount:?}");
        self.by_lun[lun].push(mount);
    }

    pub fn remove(&mut self, node: usize, path: &str) {
        if let Some(lun) = self.by_path[node].remove(path) {
            self.by_lun[lun].retain(|mount| mount.node != node || *mount.path != *path);
        }
    }
}
