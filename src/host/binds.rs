//! A claim's bind mount, from its making to the sweeping of the plugin's paths.

use std::path::{Path, PathBuf};

use log::warn;
use rustix::fs::{AtFlags, FileType, StatxFlags};

use super::covers::Cover;
use super::fault::{Fault, Tried};
use super::watcher::{Watched, Watcher};
use super::{mounts, paths};
use crate::model::{AccessType, Bind, Id, Name, Op};

pub struct Binds {
    pub watcher: Watcher,
    pub reserved: Vec<PathBuf>,
}

impl Binds {
    pub fn cover(&self, volume: Id, bind: &Bind) -> Tried {
        Cover::of(volume, bind).lay(&self.reserved)
    }

    pub fn bind(&self, volume: Id, bind: &Bind, target: &Path, access: AccessType) -> Tried {
        let is_mount = check_target(target, access)?;
        if !bind.direct {
            if bind.covered && access == AccessType::Block {
                return Err(Fault::Lasting("a block volume cannot be shown at a directory; leave out --at".into()));
            }
            if bind.covered {
                self.cover(volume, bind)?;
            }
            let path = place(bind);
            if !is_bound(bind, &path, target)? {
                self.watcher.forget(volume, &bind.consumer);
                clear(volume, bind)?;
                paths::make_point(&path, access == AccessType::Mount)
                    .map_err(|error| Fault::io("make", &path, error))?;
                mounts::bind(target, &path, bind.read_only).inspect_err(|_| _ = remove_point(bind))?;
            }
        }
        self.watcher.watch(volume, &bind.consumer, watched(bind, is_mount.then_some(target)))
    }

    pub fn unbind(&self, volume: Id, bind: &Bind) -> Tried {
        let watched = self.watcher.forget(volume, &bind.consumer);
        if bind.direct {
            return Ok(());
        }
        clear(volume, bind).inspect_err(|_| {
            let _ = watched.map(|watched| self.watcher.watch(volume, &bind.consumer, watched));
        })?;
        remove_point(bind)
    }

    /// The consumers that no longer have the volume, each with the reason.
    pub fn verify(&self, volume: Id, binds: &[(Bind, PathBuf)]) -> Tried<Vec<(Name, String)>> {
        let (mut lost, mut targets) = (Vec::new(), Vec::<(&Path, Option<String>)>::new());
        for (bind, target) in binds {
            if targets.iter().all(|(checked, _)| checked != target) {
                targets.push((target, self.target_loss(target)?));
            }
            let of_target = targets.iter().find(|(checked, _)| checked == target).and_then(|(_, why)| why.clone());
            let of_bind = if bind.direct { None } else { self.bind_loss(volume, bind, target)? };
            lost.extend(of_target.or(of_bind).map(|why| (bind.consumer.clone(), why)));
        }
        Ok(lost)
    }

    fn target_loss(&self, target: &Path) -> Tried<Option<String>> {
        if !paths::is_mounted(target)? && !paths::is_device_or_link(target) {
            return Ok(Some(format!("the plugin's mount at {} has vanished", target.display())));
        }
        Ok(self.death(target, &paths::resolve_parent(target)))
    }

    fn bind_loss(&self, volume: Id, bind: &Bind, target: &Path) -> Tried<Option<String>> {
        let path = place(bind);
        let in_place = if bind.covered {
            let cover = Cover::of(volume, bind);
            cover.find()?.is_some_and(|device| cover.is_buried(device))
        } else {
            paths::is_mounted(&path)?
        };
        if in_place {
            // A plugin that has mounted anew leaves our bind on what it had before.
            return Ok(if identity(&path) == identity(target) { None } else { self.death(&path, &path) });
        }
        // Until the volume is back, a write to its path must fail.
        let _ = if bind.covered { self.cover(volume, bind) } else { remove_point(bind) };
        Ok(Some(format!("the mount at {} has vanished", bind.path.display())))
    }

    fn death(&self, shown: &Path, point: &Path) -> Option<String> {
        self.watcher.death(point).map(|error| format!("the mount at {} has died: {error}", shown.display()))
    }
}

/// What to watch for a bind. Only a target that is a mount can be seen to go.
pub fn watched(bind: &Bind, mounted_target: Option<&Path>) -> Watched {
    Watched {
        bind: (!bind.direct).then(|| place(bind).into_os_string().into()),
        covered: bind.covered,
        target: mounted_target.map(|target| paths::resolve_parent(target).into_os_string().into()),
    }
}

pub fn sweep(path: &Path, after: Op) -> Tried {
    let belied = |point: &Path| {
        let text = format!("the plugin answered OK, but {} is still mounted; see the plugin's log", point.display());
        Err(Fault::Belied(after, text))
    };
    if paths::is_mounted(path)? {
        return belied(path);
    }
    if paths::remove_with_parent(path)? {
        return Ok(());
    }
    let (resolved, mut below) = (paths::resolve_parent(path), None);
    mounts::visit(&mut |mount| {
        if mount.point.starts_with(&resolved) {
            below = Some(mount.point.clone());
        }
    })?;
    if let Some(point) = below {
        return belied(&point);
    }
    warn!(
        "{} is not empty after {after}, so it is left as it is; remove it if nothing in it is needed",
        path.display()
    );
    Ok(())
}

/// The bind's path as the mount table spells it. A user's path may be a link; ours never is.
fn place(bind: &Bind) -> PathBuf {
    if bind.covered { paths::resolve(&bind.path) } else { paths::resolve_parent(&bind.path) }
}

/// Whether the target is a mount, rather than a device or a link.
pub fn check_target(target: &Path, access: AccessType) -> Tried<bool> {
    let belied =
        |what| Err(Fault::Belied(Op::Publish, format!("the plugin answered OK, but {} {what}", target.display())));
    let is_mount = paths::is_mounted(target)?;
    if !is_mount && !paths::is_device_or_link(target) {
        return belied("is not mounted; a plugin in a container needs that directory shared both ways (rshared)");
    }
    let followed = paths::glance(target, AtFlags::empty(), StatxFlags::TYPE);
    match (followed.map(|found| FileType::from_raw_mode(found.stx_mode.into()) == FileType::Directory), access) {
        (Some(true), AccessType::Block) => belied("is a directory, not a device"),
        (Some(false), AccessType::Mount) => belied("is not a directory"),
        (None, _) if !is_mount => belied("is a link to nothing"),
        _ => Ok(is_mount),
    }
}

fn identity(path: &Path) -> Option<(u32, u32, u64)> {
    // FUSE gives a stranger the device number alone.
    let found = paths::glance(path, AtFlags::empty(), StatxFlags::INO);
    let found = found.or_else(|| paths::glance(path, AtFlags::empty(), StatxFlags::empty()))?;
    Some((found.stx_dev_major, found.stx_dev_minor, found.stx_ino))
}

/// Whether the wanted bind is there already. It may be in use, so it is not made again.
fn is_bound(bind: &Bind, path: &Path, target: &Path) -> Tried<bool> {
    if !paths::is_mounted(path)? || identity(path).is_none_or(|shown| Some(shown) != identity(target)) {
        return Ok(false);
    }
    let (target, mut read_only, mut wanted) = (paths::resolve_parent(target), false, bind.read_only);
    mounts::visit(&mut |mount| {
        if mount.point == path {
            read_only = mount.read_only;
        }
        wanted |= mount.point == target && mount.read_only;
    })?;
    Ok(read_only == wanted)
}

/// Unmounts all that is ours at the bind's path, except a cover.
fn clear(volume: Id, bind: &Bind) -> Tried {
    if bind.covered {
        return Cover::of(volume, bind).clear();
    }
    mounts::unmount_while(&bind.path, &|| paths::is_mounted(&bind.path))
}

fn remove_point(bind: &Bind) -> Tried {
    if !bind.covered && !paths::remove_with_parent(&bind.path)? {
        warn!("{} holds files that were written while no volume was there; they are left", bind.path.display());
    }
    Ok(())
}
