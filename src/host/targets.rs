//! The plugin's staging and target paths, held against the plugin's word.

use std::path::Path;

use log::warn;
use rustix::fs::{AtFlags, FileType, StatxFlags};

use super::fault::{HostError, Tried};
use super::{mounts, paths};
use crate::model::{AccessType, Op};

/// Whether the target is a mount, rather than a device or a link.
pub fn check(target: &Path, access: AccessType) -> Tried<bool> {
    let belied =
        |what| Err(HostError::Belied(Op::Publish, format!("the plugin answered OK, but {} {what}", target.display())));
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

pub fn sweep(path: &Path, after: Op) -> Tried {
    let belied = |point: &Path| {
        let text = format!("the plugin answered OK, but {} is still mounted; see the plugin's log", point.display());
        Err(HostError::Belied(after, text))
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
