//! Where a volume is published, and whether a path shows it.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{StatVfsMountFlags, statvfs};

use super::fault::{Context, Result, fault, if_present};
use super::loop_device::LoopDevice;
use super::plugin::required;
use super::shelf::{Item, Place};
use crate::host::mount_table;

#[derive(Clone, Copy, PartialEq)]
pub enum Shown {
    Filesystem,
    Device,
    Directory,
}

/// How `path` shows the volume at `place`, whose image is on `device`; `None` if it does not.
pub fn shown(place: &Place, device: Option<&LoopDevice>, path: &Path) -> Option<Shown> {
    let found = path.metadata().ok()?;
    match device {
        Some(on) if found.file_type().is_block_device() => (found.rdev() == on.device).then_some(Shown::Device),
        Some(on) => (found.dev() == on.device).then_some(Shown::Filesystem),
        None => {
            let data = place.data().metadata().ok()?;
            ((found.dev(), found.ino()) == (data.dev(), data.ino())).then_some(Shown::Directory)
        }
    }
}

pub fn require_shown(item: &Item, device: Option<&LoopDevice>, path: &Path) -> Result<Shown> {
    shown(&item.place, device, path).ok_or_else(|| fault!(NOT_FOUND, "the volume {} is not at {path:?}", item.id))
}

pub fn absolute<'a>(field: &str, text: &'a str) -> Result<&'a Path> {
    let path = Path::new(required(field, text)?);
    if path.is_absolute() && !text.contains('\0') {
        return Ok(path);
    }
    Err(fault!(INVALID_ARGUMENT, "{field} must be an absolute path, not {text:?}"))
}

/// Removes only what a publish makes: an empty directory, an empty file or a link.
pub fn remove(target: &Path) -> Result<()> {
    match if_present(target.symlink_metadata()).context("inspect", target)? {
        None => Ok(()),
        Some(found) if found.is_dir() => fs::remove_dir(target).context("remove", target),
        Some(found) if found.is_symlink() || (found.is_file() && found.len() == 0) => {
            fs::remove_file(target).context("remove", target)
        }
        Some(_) => Err(fault!(FAILED_PRECONDITION, "{} was not made by this plugin; move it away", target.display())),
    }
}

pub fn is_mounted(path: &Path) -> Result<bool> {
    mount_table::is_mount_point(path).context("look for a mount at", path)
}

pub fn is_read_only(point: &Path) -> Result<bool> {
    Ok(statvfs(point).context("inspect", point)?.f_flag.contains(StatVfsMountFlags::RDONLY))
}

/// The paths at which a volume is published.
///
/// A note beside the volume lists the candidates, which spares reading the mount table; each counts only if it
/// still shows the volume. So the note needs no flush, and a full or read-only disk does not stop a mount.
pub struct Targets {
    note: PathBuf,
    pub paths: Vec<PathBuf>,
}

impl Targets {
    pub fn load(place: &Place, device: Option<&LoopDevice>) -> Targets {
        let mut targets = Targets::noted(place);
        targets.paths.retain(|path| shown(place, device, path).is_some());
        targets
    }

    /// The candidates, whatever they show now.
    pub fn noted(place: &Place) -> Targets {
        let note = place.0.join("targets");
        let listed = fs::read(&note).unwrap_or_default();
        let paths = listed.split(|&byte| byte == 0).map(|path| PathBuf::from(OsStr::from_bytes(path)));
        Targets { paths: paths.collect(), note }
    }

    pub fn contains(&self, target: &Path) -> bool {
        self.paths.iter().any(|path| path == target)
    }

    pub fn add(mut self, target: &Path) {
        self.paths.push(target.to_owned());
        let listed: Vec<&[u8]> = self.paths.iter().map(|path| path.as_os_str().as_bytes()).collect();
        if let Err(error) = fs::write(&self.note, listed.join(&0)) {
            log::debug!("local: cannot write {}: {error}", self.note.display());
        }
    }

    pub fn require_none(&self) -> Result<()> {
        match self.paths.first() {
            Some(path) => Err(fault!(FAILED_PRECONDITION, "the volume is published at {}", path.display())),
            None => Ok(()),
        }
    }
}
