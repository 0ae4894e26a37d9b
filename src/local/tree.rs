//! Directory trees, which hold the data where images cannot be mounted.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::Access;

use super::fault::{Context, Result, fault, if_present};
use super::id::fnv1a;
use super::space::Space;
use super::tools;
use crate::host::mount_table;

#[derive(Debug, Default, PartialEq)]
pub struct Survey {
    pub bytes: u64,
    /// Changes when any entry does.
    pub fingerprint: u128,
}

/// Leaves out what is in directories that this user cannot read.
pub fn survey(root: &Path) -> Result<Survey> {
    let (mut survey, mut pending) = (Survey::default(), vec![root.to_owned()]);
    // Entries may vanish under the walk, since the volume may be in use.
    while let Some(path) = pending.pop() {
        let Some(found) = if_present(path.symlink_metadata()).context("measure", &path)? else { continue };
        let state = [found.ino(), found.size(), found.ctime().cast_unsigned(), found.ctime_nsec().cast_unsigned()];
        survey.fingerprint = survey.fingerprint.wrapping_add(fnv1a(state.map(u64::to_le_bytes).as_flattened()));
        survey.bytes = survey.bytes.saturating_add(found.blocks().saturating_mul(512));
        let is_readable = || rustix::fs::access(&path, Access::READ_OK | Access::EXEC_OK).is_ok();
        if found.is_dir() && is_readable() {
            for entry in if_present(fs::read_dir(&path)).context("list", &path)?.into_iter().flatten() {
                pending.push(entry.context("list", &path)?.path());
            }
        }
    }
    Ok(survey)
}

/// Copies `source` to the new directory `copy`, with owners, modes, times and links, and flushes it.
pub fn copy(source: &Path, copy: &Path, bytes: u64) -> Result<()> {
    Space::of(source)?.require(bytes)?;
    tools::run("cp", &["-a"], &[source, copy])?;
    File::open(copy).and_then(|dir| Ok(rustix::fs::syncfs(dir)?)).context("flush", copy)
}

/// Refuses a tree with a mount inside: removing it would reach into that filesystem.
pub fn require_no_mounts(root: &Path) -> Result<()> {
    let root = root.canonicalize().context("resolve", root)?;
    let mut inside: Option<PathBuf> = None;
    mount_table::visit(&mut |mount| {
        if mount.point.starts_with(&root) {
            inside = Some(mount.point.clone());
        }
    })
    .context("check for mounts in", &root)?;
    inside.map_or(Ok(()), |point| Err(fault!(FAILED_PRECONDITION, "{} is a mount point; unmount it", point.display())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_survey_notices_a_change_and_follows_no_link() {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir(dir.path().join("sub")).unwrap();
        std::os::unix::fs::symlink("/usr", dir.path().join("link")).unwrap();
        let before = survey(dir.path()).unwrap();
        assert!(before.bytes < 1 << 20);
        assert_eq!(survey(dir.path()).unwrap(), before);
        fs::write(dir.path().join("sub/file"), "x").unwrap();
        assert_ne!(survey(dir.path()).unwrap().fingerprint, before.fingerprint);
    }
}
