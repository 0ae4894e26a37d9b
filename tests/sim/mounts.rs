//! The mount tables of all machines.

use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;

use crate::model::{Id, Name};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    Staging,
    Target,
    Bind { consumer: Name, volume: Id, target: Rc<str> },
}

#[derive(Clone, Debug)]
pub struct Mount {
    pub node: usize,
    pub path: Rc<str>,
    pub kind: Kind,
    pub read_only: bool,
    /// Still in the table, but the process that served it is gone.
    pub dead: bool,
    /// A bind that works, but whose claim has failed with its target, or ended while it was made.
    pub orphaned: bool,
    /// Files are open in it.
    pub busy: bool,
}

impl Mount {
    pub fn new(node: usize, path: &Path, kind: Kind, read_only: bool) -> Self {
        Self { node, path: text(path).into(), kind, read_only, dead: false, orphaned: false, busy: false }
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
}

impl Mounts {
    pub fn new(nodes: usize) -> Self {
        Self { by_lun: Vec::new(), by_path: vec![BTreeMap::new(); nodes] }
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
