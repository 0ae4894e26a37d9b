//! The empty read-only mount that lies under a bind at a path of the user's, so that no write reaches the system disk.
//!
//! A cover is known by its source in the mount table, not by its path: links change, and directories are renamed.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rustix::fs::{AtFlags, StatVfsMountFlags, StatxFlags, statvfs};
use rustix::mount::{self, MountFlags};

use super::fault::{HostError, Tried};
use super::mount_table::Mount;
use super::{mounts, paths};
use crate::model::{Bind, VolumeId};

const PREFIX: &str = "berth:";

/// A cover that is in place.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cover {
    pub point: PathBuf,
    device: (u32, u32),
}

/// Lays, finds and lifts covers.
pub struct Covers {
    /// Directories that no cover may overlap.
    reserved: Vec<PathBuf>,
    /// It spares the usual steps a reading of the mount table, which still decides whenever there is doubt.
    known: Mutex<Known>,
    /// Two claims must not both find a path free.
    laying: Mutex<()>,
}

/// Every cover that was in the table when the agent started, or that it has laid since.
#[derive(Default)]
struct Known {
    by_source: BTreeMap<String, Cover>,
    by_point: BTreeMap<PathBuf, String>,
}

impl Known {
    fn set(&mut self, source: &str, cover: Option<&Cover>) {
        if let Some(old) = self.by_source.remove(source) {
            self.by_point.remove(&old.point);
        }
        if let Some(cover) = cover {
            self.by_source.insert(source.into(), cover.clone());
            self.by_point.insert(cover.point.clone(), source.into());
        }
    }

    fn has_neighbour_of(&self, path: &Path) -> bool {
        // Paths sort by component, so whatever lies in this one comes right after it.
        let next = self.by_point.range(path.to_owned()..).next();
        next.is_some_and(|(next, _)| next.starts_with(path))
            || path.ancestors().any(|outer| self.by_point.contains_key(outer))
    }
}

pub fn source(volume: VolumeId, bind: &Bind) -> String {
    format!("{PREFIX}{volume}:{}", bind.consumer)
}

/// The consumer whose cover this is, if it is one.
pub fn consumer_of(mount: &Mount) -> Option<&str> {
    let (_, consumer) = mount.source.strip_prefix(PREFIX)?.split_once(':')?;
    (mount.fs_type == "tmpfs").then_some(consumer)
}

impl Cover {
    fn of(mount: &Mount) -> Self {
        Self { point: mount.point.clone(), device: mount.device }
    }

    /// Whether its path shows the cover itself.
    pub fn is_on_top(&self) -> bool {
        top(&self.point) == Some(self.device)
    }
}

impl Covers {
    pub fn new(reserved: Vec<PathBuf>) -> Self {
        Self { reserved, known: Mutex::default(), laying: Mutex::default() }
    }

    /// Takes note of a line of the mount table. Of several copies of a cover, the first is the one that was laid.
    pub fn remember(&self, mount: &Mount) {
        let mut known = self.known.lock();
        if consumer_of(mount).is_some() && !known.by_source.contains_key(&mount.source) {
            known.set(&mount.source, Some(&Cover::of(mount)));
        }
    }

    /// Where the cover was last seen. Nothing is asked.
    pub fn last_seen(&self, source: &str) -> Option<Cover> {
        self.known.lock().by_source.get(source).cloned()
    }

    /// Where the cover is now. That need not be where the bind's path leads.
    pub fn find(&self, volume: VolumeId, bind: &Bind) -> Tried<Option<Cover>> {
        let source = source(volume, bind);
        let Some(known) = self.last_seen(&source) else { return Ok(None) };
        let path = paths::resolve(&bind.path);
        // Device numbers are used again, so the top must also be read-only.
        let is_read_only = || statvfs(&path).is_ok_and(|top| top.f_flag.contains(StatVfsMountFlags::RDONLY));
        if known.point == path && known.is_on_top() && is_read_only() {
            return Ok(Some(known));
        }
        let mut found = None;
        mounts::visit(&mut |mount| {
            if mount.source == source && (found.is_none() || mount.point == path) {
                found = Some(Cover::of(mount));
            }
        })?;
        self.known.lock().set(&source, found.as_ref());
        Ok(found)
    }

    /// Puts the cover at the bind's path, unless it is there.
    pub fn lay(&self, volume: VolumeId, bind: &Bind) -> Tried<Cover> {
        let path = paths::resolve(&bind.path);
        match self.find(volume, bind)? {
            Some(cover) if cover.point == path => return Ok(cover),
            Some(elsewhere) => self.unmount(&source(volume, bind), &elsewhere)?,
            None => {}
        }
        if let Some(dir) = self.reserved.iter().find(|dir| overlap(&paths::resolve(dir), &path)) {
            return Err(refuse(&path, &format!("overlaps berth's own {}", dir.display())));
        }
        self.check_free(&path)?;
        paths::make_dirs(&path).map_err(|error| HostError::io("make", &path, error))?;
        if !paths::holds_nothing(&path).map_err(|error| HostError::io("look into", &path, error))? {
            return Err(refuse(&path, "is not empty, and a mount would hide what is in it"));
        }
        // The steps above can hang, so they are not under the lock.
        let _alone = self.laying.lock();
        self.check_free(&path)?;
        let source = source(volume, bind);
        let flags = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        mount::mount(&source, &path, "tmpfs", flags, c"size=4k,mode=0755")
            .map_err(|error| HostError::io("cover", &path, error))?;
        let cover = Cover { device: top(&path).unwrap_or_default(), point: path };
        self.known.lock().set(&source, Some(&cover));
        Ok(cover)
    }

    pub fn lift(&self, volume: VolumeId, bind: &Bind) -> Tried {
        self.find(volume, bind)?.map_or(Ok(()), |cover| self.unmount(&source(volume, bind), &cover))
    }

    fn unmount(&self, source: &str, cover: &Cover) -> Tried {
        if !cover.is_on_top() {
            return Err(mounts::hidden(&cover.point));
        }
        mounts::unmount(&cover.point)?;
        self.known.lock().set(source, None);
        Ok(())
    }

    fn check_free(&self, path: &Path) -> Tried {
        let has_known_neighbour = self.known.lock().has_neighbour_of(path);
        if !has_known_neighbour && !paths::is_mounted(path)? {
            return Ok(());
        }
        let mut other = None;
        mounts::visit(&mut |mount| {
            if let Some(consumer) = consumer_of(mount).filter(|_| overlap(&mount.point, path)) {
                other = Some(format!("overlaps {}, where {consumer} has a volume", mount.point.display()));
            }
        })?;
        other.map_or(Ok(()), |why| Err(refuse(path, &why)))
    }
}

/// The device of whatever `point` shows.
fn top(point: &Path) -> Option<(u32, u32)> {
    let top = paths::glance(point, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty())?;
    Some((top.stx_dev_major, top.stx_dev_minor))
}

fn refuse(path: &Path, why: &str) -> HostError {
    HostError::Lasting(format!("{} {why}; choose another directory", path.display()))
}

fn overlap(one: &Path, other: &Path) -> bool {
    one.starts_with(other) || other.starts_with(one)
}
