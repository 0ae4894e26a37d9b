//! A claim's bind mount: making it, checking that its path still shows it, and removing it and nothing else.

use std::path::{Path, PathBuf};

use log::warn;

use super::bind_notes::{BindNotes, Inode};
use super::covers::{self, Cover, Covers};
use super::fault::{HostError, Tried};
use super::filesystems::{self, Fault, Filesystems, Served};
use super::mount_table::Mount;
use super::watcher::{Watched, Watcher};
use super::{looks, mounts, paths, targets};
use crate::model::{AccessType, Bind, ConsumerName, Finding, VolumeId};

pub struct Binds {
    watcher: Watcher,
    covers: Covers,
    notes: BindNotes,
    filesystems: Filesystems,
}

/// What has become of a bind.
#[derive(Debug, PartialEq, Eq)]
enum Found {
    /// It is the top mount at this point.
    Ours(PathBuf),
    /// It is mounted at this point, under or behind a mount of somebody else's.
    Hidden(PathBuf),
    /// It is gone, and somebody else has mounted at this point.
    Replaced(PathBuf),
    Gone,
}

/// How an unbind went.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unbound {
    Now,
    /// Perhaps by `umount -l`, which leaves open files open.
    Earlier,
}

impl Binds {
    pub fn new(watcher: Watcher, covers: Covers, notes: BindNotes) -> Self {
        Self { watcher, covers, notes, filesystems: Filesystems::default() }
    }

    pub fn covers(&self) -> &Covers {
        &self.covers
    }

    pub fn bind(&self, volume: VolumeId, bind: &Bind, target: &Path, access: AccessType) -> Tried {
        let is_mount = targets::check(target, access)?;
        if bind.covered && access == AccessType::Block {
            return Err(HostError::Lasting("a block volume cannot be shown at a directory; leave out --at".into()));
        }
        let (path, target_point) = (place(bind), paths::resolve_parent(target));
        self.require_sound(bind, target, &target_point)?;
        if !bind.direct && !self.is_bound(volume, bind, &path, &target_point)? {
            self.watcher.forget(volume, &bind.consumer);
            self.clear(volume, bind, &path)?;
            self.make(volume, bind, &path, target, access)?;
        }
        self.watch(volume, bind, self.cover_point(volume, bind).unwrap_or(path), is_mount.then_some(target_point))
    }

    /// A plugin answers OK to a stage and a publish over a filesystem that has died.
    fn require_sound(&self, bind: &Bind, target: &Path, point: &Path) -> Tried {
        let served = match self.watcher.is_watched(point) {
            true => looks::served(&self.watcher, point)?,
            false => looks::presumably_served(&self.watcher, point),
        };
        match self.filesystems.fault(target, served, !bind.read_only_target) {
            Some(fault) => Err(HostError::Dead(fault.to_string())),
            None if !self.watcher.is_suspect(point) => Ok(()),
            None => self.death(target, point).map_or(Ok(()), |why| Err(HostError::Dead(why))),
        }
    }

    pub fn look(&self, target: &Path, writable: bool) -> Tried<Finding> {
        looks::at_target(&self.filesystems, &self.watcher, target, writable)
    }

    pub fn look_at_pool(&self, dir: &Path) -> Tried<Finding> {
        looks::at_pool(&self.filesystems, &self.watcher, dir)
    }

    fn make(&self, volume: VolumeId, bind: &Bind, path: &Path, target: &Path, access: AccessType) -> Tried {
        let is_taken = match bind.covered {
            true => !self.covers.lay(volume, bind)?.is_on_top(),
            false => paths::is_mounted(path)?,
        };
        if is_taken {
            return Err(mounts::hidden(path));
        }
        let shown =
            Inode::at(target).ok_or_else(|| HostError::Passing(format!("{} does not answer", target.display())))?;
        self.notes.write(volume, bind, shown)?;
        paths::make_point(path, access == AccessType::Mount).map_err(|error| HostError::io("make", path, error))?;
        let bound = mounts::bind(target, path, bind.read_only, &self.notes.scratch(volume, bind));
        bound.inspect_err(|_| _ = remove_point(bind))
    }

    /// Whether the wanted bind is there already. It may be in use, so it is not made again.
    fn is_bound(&self, volume: VolumeId, bind: &Bind, path: &Path, target: &Path) -> Tried<bool> {
        if !paths::is_mounted(path)? || Inode::at(path).is_none_or(|shown| Some(shown) != Inode::at(target)) {
            return Ok(false);
        }
        if bind.covered && self.covers.find(volume, bind)?.is_none_or(|cover| cover.point != path) {
            return Ok(false);
        }
        let mut is_read_only = false;
        let mut must_be_read_only = bind.read_only;
        mounts::visit(&mut |mount| {
            if mount.point == path {
                is_read_only = mount.read_only;
            }
            must_be_read_only |= mount.point == target && mount.read_only;
        })?;
        Ok(is_read_only == must_be_read_only)
    }

    /// Only a target that is a mount can be seen to go.
    pub fn watch(&self, volume: VolumeId, bind: &Bind, point: PathBuf, target_point: Option<PathBuf>) -> Tried {
        let watched = Watched {
            bind: (!bind.direct).then(|| point.into_os_string().into()),
            covered: bind.covered,
            target: target_point.map(|point| point.into_os_string().into()),
        };
        self.watcher.watch(volume, &bind.consumer, watched)
    }

    /// Where the bind would be, by what was last seen.
    pub fn last_point(&self, volume: VolumeId, bind: &Bind) -> PathBuf {
        self.cover_point(volume, bind).unwrap_or_else(|| place(bind))
    }

    fn cover_point(&self, volume: VolumeId, bind: &Bind) -> Option<PathBuf> {
        bind.covered.then(|| self.covers.last_seen(&covers::source(volume, bind)))?.map(|cover| cover.point)
    }

    pub fn unbind(&self, volume: VolumeId, bind: &Bind) -> Tried<Unbound> {
        let watched = self.watcher.forget(volume, &bind.consumer);
        if bind.direct {
            return Ok(Unbound::Now);
        }
        let unbound = self.clear(volume, bind, &place(bind)).inspect_err(|_| {
            let _ = watched.map(|watched| self.watcher.watch(volume, &bind.consumer, watched));
        })?;
        remove_point(bind)?;
        Ok(unbound)
    }

    /// Unmounts the bind, wherever it is by now. Its cover stays, and so does whatever others have mounted.
    fn clear(&self, volume: VolumeId, bind: &Bind, path: &Path) -> Tried<Unbound> {
        mounts::clear_scratch(&self.notes.scratch(volume, bind))?;
        let unbound = match self.find(volume, bind, path.into())? {
            Found::Ours(point) => mounts::unmount(&point).map(|()| Unbound::Now)?,
            Found::Hidden(point) => return Err(mounts::hidden(&point)),
            Found::Replaced(_) | Found::Gone => Unbound::Earlier,
        };
        self.notes.remove(volume, bind);
        Ok(unbound)
    }

    /// `path` is its [`place`].
    fn find(&self, volume: VolumeId, bind: &Bind, path: PathBuf) -> Tried<Found> {
        let noted = self.notes.read(volume, bind);
        let shows_noted = |point: &Path| noted.zip(Inode::at(point)).is_some_and(|(noted, shown)| noted.is(shown));
        let is_mounted = paths::is_mounted(&path)?;
        // The usual cases need no reading of the table.
        if is_mounted && shows_noted(&path) && self.cover_point(volume, bind).is_none_or(|point| point == path) {
            return Ok(Found::Ours(path));
        }
        let point = match bind.covered {
            true => match self.covers.find(volume, bind)? {
                Some(cover) if cover.is_on_top() => return Ok(Found::Gone),
                Some(Cover { point, .. }) => point,
                // The cover may have gone with a lazy unmount, but a bind never outlasts it.
                None => return Ok(Found::Gone),
            },
            false if !is_mounted && noted.is_none() && paths::kind(&path).is_none() => return Ok(Found::Gone),
            false => path,
        };
        if shows_noted(&point) && paths::is_mounted(&point)? {
            return Ok(Found::Ours(point));
        }
        let mut pile = Pile::default();
        mounts::visit(&mut |mount| pile.note(mount, &point))?;
        let can_be_reached = paths::is_mounted(&point)? && !pile.is_behind_another;
        Ok(match pile.height {
            0 => Found::Gone,
            // A dead server may not even say what it is.
            1 if can_be_reached && (noted.is_none() || Inode::at(&point).is_none()) => Found::Ours(point),
            1 if can_be_reached => Found::Replaced(point),
            _ => Found::Hidden(point),
        })
    }

    /// The consumers that no longer have the volume, each with the reason.
    pub fn verify(&self, volume: VolumeId, binds: &[(Bind, PathBuf)]) -> Tried<Vec<(ConsumerName, String)>> {
        let mut lost = Vec::new();
        let mut targets = Vec::<(&Path, Option<String>)>::new();
        for (bind, target) in binds {
            if targets.iter().all(|(checked, _)| checked != target) {
                targets.push((target, self.target_loss(target)?));
            }
            let of_target = targets.iter().find(|(checked, _)| checked == target).and_then(|(_, why)| why.clone());
            let of_bind = if bind.direct { None } else { self.bind_loss(volume, bind, target)? };
            let why = match of_target.or(of_bind) {
                None => self.fault(volume, bind, target)?.map(|fault| fault.to_string()),
                why => why,
            };
            lost.extend(why.map(|why| (bind.consumer.clone(), why)));
        }
        Ok(lost)
    }

    /// A reader keeps a filesystem that has turned read-only.
    fn fault(&self, volume: VolumeId, bind: &Bind, target: &Path) -> Tried<Option<Fault>> {
        let served = looks::served(&self.watcher, target)?;
        let fault = self.filesystems.fault(target, served, !bind.read_only);
        let has_turned = || {
            (served == Served::ByServer && filesystems::has_turned_read_only(target))
                || (!bind.direct && filesystems::was_remounted_read_only(&self.last_point(volume, bind), target))
        };
        Ok(fault.or_else(|| (!bind.read_only && has_turned()).then_some(Fault::TurnedReadOnly)))
    }

    fn target_loss(&self, target: &Path) -> Tried<Option<String>> {
        if !paths::is_mounted(target)? && !paths::is_device_or_link(target) {
            return Ok(Some(format!("the plugin's mount at {} has vanished", target.display())));
        }
        Ok(self.death(target, &paths::resolve_parent(target)))
    }

    fn bind_loss(&self, volume: VolumeId, bind: &Bind, target: &Path) -> Tried<Option<String>> {
        let shown = bind.path.display();
        let path = place(bind);
        let loss = match self.find(volume, bind, path.clone())? {
            Found::Ours(point) if point != path => {
                format!("{shown} no longer leads to the volume, which is at {}", point.display())
            }
            // A plugin that has mounted anew leaves our bind on what it had before.
            Found::Ours(point) if Inode::at(&point) != Inode::at(target) => return Ok(self.death(&point, &point)),
            Found::Ours(_) => return Ok(None),
            Found::Hidden(point) | Found::Replaced(point) => mounts::why_hidden(&point),
            Found::Gone => {
                // Until the volume is back, a write to its path must fail.
                let _ = if bind.covered { self.covers.lay(volume, bind).map(drop) } else { remove_point(bind) };
                format!("the mount at {shown} has vanished")
            }
        };
        Ok(Some(loss))
    }

    /// Takes over a bind of an earlier agent's, and tells whether its path shows it. Nothing in the mount is asked.
    pub fn adopt(&self, volume: VolumeId, bind: &Bind, target: Option<&Path>) -> bool {
        // That agent may have been a release that keeps no notes.
        let shown =
            Inode::at(&self.last_point(volume, bind)).filter(|shown| Some(*shown) == target.and_then(Inode::at));
        if let Some(shown) = shown.filter(|shown| self.notes.read(volume, bind) != Some(*shown)) {
            let _it_is_then_known_by_its_place = self.notes.write(volume, bind, shown);
        }
        let path = place(bind);
        self.find(volume, bind, path.clone()).is_ok_and(|found| found == Found::Ours(path))
    }

    fn death(&self, shown: &Path, point: &Path) -> Option<String> {
        self.watcher.death(point).map(|error| format!("the mount at {} has died: {error}", shown.display()))
    }
}

/// The mounts at one point, above its cover if it has one.
#[derive(Default)]
struct Pile {
    height: usize,
    /// A later mount lies on a directory above the point.
    is_behind_another: bool,
}

impl Pile {
    fn note(&mut self, mount: &Mount, point: &Path) {
        if mount.point != point {
            self.is_behind_another |= self.height > 0 && point.starts_with(&mount.point);
        } else if covers::consumer_of(mount).is_some() {
            *self = Self::default();
        } else {
            self.height += 1;
        }
    }
}

/// The bind's path as the mount table spells it. A user's path may be a link; ours never is.
fn place(bind: &Bind) -> PathBuf {
    if bind.covered { paths::resolve(&bind.path) } else { paths::resolve_parent(&bind.path) }
}

fn remove_point(bind: &Bind) -> Tried {
    let is_ours = !bind.covered && !paths::is_mounted(&bind.path)?;
    if is_ours && !paths::remove_with_parent(&bind.path)? {
        warn!("{} holds files that were written while no volume was there; they are left", bind.path.display());
    }
    Ok(())
}

/// Whether this process finds a consumer's volume at `path`. In another mount namespace it may find a bare directory.
pub fn is_visible(path: &Path, consumer: &str, covered: bool) -> bool {
    if !covered {
        return paths::is_mounted(path) == Ok(true) || paths::is_device_or_link(path);
    }
    let point = paths::resolve(path);
    let mut has_cover = false;
    let mut pile = Pile::default();
    let read = mounts::visit(&mut |mount| {
        has_cover |= mount.point == point && covers::consumer_of(mount) == Some(consumer);
        pile.note(mount, &point);
    });
    read.is_ok() && has_cover && pile.height == 1 && !pile.is_behind_another
}
