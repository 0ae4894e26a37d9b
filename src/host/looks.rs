//! What the kernel says of a volume's target or of a pool, when asked at each health interval.

use std::path::Path;

use rustix::fs::{AtFlags, StatxFlags, statvfs};

use super::fault::{HostError, Tried};
use super::filesystems::{self, Fault, Filesystems, Served};
use super::liveness_probe::{self, Figures, Liveness};
use super::watcher::Watcher;
use super::{mounts, paths};
use crate::limits;
use crate::model::{Condition, Finding};

/// A filesystem that the kernel serves is asked through its own mount. A detached copy of the mount would let a
/// plugin's `umount` return, and the disk be detached, before the filesystem has been written out.
pub fn at_target(filesystems: &Filesystems, watcher: &Watcher, target: &Path, writable: bool) -> Tried<Finding> {
    let served = served(watcher, target)?;
    if let Some(fault) = filesystems.fault(target, served, writable) {
        return Ok(finding(None, Some(fault.to_string())));
    }
    if !paths::is_directory(target) {
        return Ok(finding(None, None));
    }
    if served == Served::ByKernel {
        return measure(target);
    }
    match watcher.liveness_probe().ask(target, limits::LOOK_AT_SERVER) {
        Liveness::Answered(figures) if writable && figures.read_only && filesystems::has_turned_read_only(target) => {
            Ok(finding(Some(figures), Some(Fault::TurnedReadOnly.to_string())))
        }
        Liveness::Answered(figures) => Ok(finding(Some(figures), None)),
        Liveness::Dead(error) => Ok(finding(None, Some(format!("the mount has died: {error}")))),
        Liveness::Failed(error) => {
            Err(HostError::Passing(format!("the mount's server answers with an error: {error}")))
        }
        Liveness::Silent => Err(HostError::Passing("the mount's server does not answer".into())),
        Liveness::NotAsked => Ok(finding(None, None)),
    }
}

/// The data directory of one of the built-in plugin's pools.
pub fn at_pool(filesystems: &Filesystems, watcher: &Watcher, dir: &Path) -> Tried<Finding> {
    match filesystems.fault(dir, presumably_served(watcher, &paths::resolve_parent(dir)), true) {
        Some(fault) => Ok(finding(None, Some(fault.to_string()))),
        None => measure(dir),
    }
}

fn measure(dir: &Path) -> Tried<Finding> {
    let found =
        statvfs(dir).map_err(|error| HostError::Passing(format!("cannot measure {}: {error}", dir.display())))?;
    Ok(finding(Some(Figures::of(&found)), None))
}

fn finding(figures: Option<Figures>, fault: Option<String>) -> Finding {
    Finding::Usage {
        bytes: figures.map(|figures| figures.bytes),
        inodes: figures.map(|figures| figures.inodes),
        condition: fault.map(|message| Condition { abnormal: true, message }),
    }
}

/// The watcher knows, unless the mount is new or the target is a link.
pub fn served(watcher: &Watcher, target: &Path) -> Tried<Served> {
    if let Some(served) = watcher.served(target).or_else(|| watcher.served(&paths::resolve_parent(target))) {
        return Ok(served);
    }
    let point = paths::resolve_parent(target);
    let device = device_of(target);
    let mut served = Served::ByKernel;
    mounts::visit(&mut |mount| {
        if (mount.point == point || Some(mount.device) == device) && liveness_probe::is_mortal(mount) {
            served = Served::ByServer;
        }
    })?;
    Ok(served)
}

/// The same without reading the mount table, which a volume's first bind must not wait for. A filesystem with no disk
/// may have a server.
pub fn presumably_served(watcher: &Watcher, point: &Path) -> Served {
    watcher.served(point).unwrap_or_else(|| match device_of(point) {
        Some((0, _)) => Served::ByServer,
        _ => Served::ByKernel,
    })
}

fn device_of(path: &Path) -> Option<(u32, u32)> {
    paths::glance(path, AtFlags::empty(), StatxFlags::empty()).map(|found| (found.stx_dev_major, found.stx_dev_minor))
}
