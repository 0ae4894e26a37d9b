//! The empty read-only mount that lies under a bind at a path of the user's, so that no write reaches the system disk.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rustix::fs::{AtFlags, StatVfsMountFlags, StatxFlags, statvfs};
use rustix::mount::{self, MountFlags};

use super::fault::{Fault, Tried};
use super::mount_table::Mount;
use super::{mounts, paths};
use crate::model::{Bind, Id};

const PREFIX: &str = "berth:";

type Device = (u32, u32);

/// The source and device of each cover that has been seen, by path. It spares the usual steps a reading of the mount
/// table, which still decides whenever there is doubt.
static KNOWN: Mutex<BTreeMap<PathBuf, (String, Device)>> = Mutex::new(BTreeMap::new());
/// Two claims must not both find a path free.
static LAYING: Mutex<()> = Mutex::new(());

/// One bind's cover, whether or not it is in place. The mount table tells whose it is, so no record has to.
pub struct Cover {
    path: PathBuf,
    source: String,
}

pub fn source(volume: Id, bind: &Bind) -> String {
    format!("{PREFIX}{volume}:{}", bind.consumer)
}

pub fn is_cover(mount: &Mount) -> bool {
    mount.fs_type == "tmpfs" && mount.source.starts_with(PREFIX)
}

pub fn remember(cover: &Mount) {
    KNOWN.lock().insert(cover.point.clone(), (cover.source.clone(), cover.device));
}

impl Cover {
    pub fn of(volume: Id, bind: &Bind) -> Self {
        Self { path: paths::resolve(&bind.path), source: source(volume, bind) }
    }

    /// Its device number, if it is in place.
    pub fn find(&self) -> Tried<Option<Device>> {
        if !paths::is_mounted(&self.path)? {
            return Ok(None);
        }
        let known = KNOWN.lock().get(&self.path).filter(|(source, _)| *source == self.source).map(|known| known.1);
        // Device numbers are used again, so the top must also be read-only.
        let is_read_only = || statvfs(&self.path).is_ok_and(|top| top.f_flag.contains(StatVfsMountFlags::RDONLY));
        let mut device = known.filter(|device| !self.is_buried(*device) && is_read_only());
        if device.is_none() {
            mounts::visit(&mut |mount| device = device.or(self.is(mount).then_some(mount.device)))?;
        }
        Ok(device)
    }

    /// Whether something lies on the cover with this device number. Whatever does is ours.
    pub fn is_buried(&self, device: Device) -> bool {
        self.top() != Some(device)
    }

    /// Puts it in place, unless it is. `reserved` are directories that it may not overlap.
    pub fn lay(&self, reserved: &[PathBuf]) -> Tried {
        let path = &self.path;
        if self.find()?.is_some() {
            return Ok(());
        }
        if let Some(dir) = reserved.iter().find(|dir| overlap(&paths::resolve(dir), path)) {
            return Err(self.refuse(&format!("overlaps berth's own {}", dir.display())));
        }
        self.check_free()?;
        paths::make_dirs(path).map_err(|error| Fault::io("make", path, error))?;
        if fs::read_dir(path).map_err(|error| Fault::io("look into", path, error))?.next().is_some() {
            return Err(self.refuse("is not empty, and a mount would hide what is in it"));
        }
        // The steps above can hang, so they are not under the lock.
        let _alone = LAYING.lock();
        self.check_free()?;
        let flags = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        mount::mount(&self.source, path, "tmpfs", flags, c"size=4k,mode=0755")
            .map_err(|error| Fault::io("cover", path, error))?;
        let device = self.top().unwrap_or_default();
        KNOWN.lock().insert(path.clone(), (self.source.clone(), device));
        Ok(())
    }

    /// Unmounts what lies on it.
    pub fn clear(&self) -> Tried {
        self.find()?.map_or(Ok(()), |device| mounts::unmount_while(&self.path, &|| Ok(self.is_buried(device))))
    }

    pub fn lift(&self) -> Tried {
        mounts::unmount_while(&self.path, &|| Ok(self.find()?.is_some()))?;
        let mut known = KNOWN.lock();
        if known.get(&self.path).is_some_and(|(source, _)| *source == self.source) {
            known.remove(&self.path);
        }
        Ok(())
    }

    fn top(&self) -> Option<Device> {
        let top = paths::glance(&self.path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty())?;
        Some((top.stx_dev_major, top.stx_dev_minor))
    }

    fn is(&self, mount: &Mount) -> bool {
        mount.source == self.source && mount.point == self.path
    }

    fn has_known_neighbour(&self) -> bool {
        let known = KNOWN.lock();
        // Paths sort by component, so whatever lies in ours comes right after it.
        known.range(self.path.clone()..).next().is_some_and(|(next, _)| next.starts_with(&self.path))
            || self.path.ancestors().any(|outer| known.contains_key(outer))
    }

    fn check_free(&self) -> Tried {
        if !self.has_known_neighbour() && !paths::is_mounted(&self.path)? {
            return Ok(());
        }
        let mut other = None;
        mounts::visit(&mut |mount| {
            if is_cover(mount) && !self.is(mount) && overlap(&mount.point, &self.path) {
                let consumer = mount.source.rsplit(':').next().unwrap_or_default();
                other = Some(format!("overlaps {}, where {consumer} has a volume", mount.point.display()));
            }
        })?;
        other.map_or(Ok(()), |why| Err(self.refuse(&why)))
    }

    fn refuse(&self, why: &str) -> Fault {
        Fault::Lasting(format!("{} {why}; choose another directory", self.path.display()))
    }
}

fn overlap(one: &Path, other: &Path) -> bool {
    one.starts_with(other) || other.starts_with(one)
}
