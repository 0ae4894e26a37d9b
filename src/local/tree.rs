//! Directory trees, which hold the data where images cannot be mounted.

use std::fs::{self, Metadata, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, OFlags, accessat, unlinkat};

use super::fault::{Context, Result, fault, if_present};
use super::id::fnv1a;
use super::walk::{Entry, Visitor, walk};
use crate::host::mount_table;

#[derive(Debug, Default, PartialEq)]
pub struct Survey {
    pub bytes: u64,
    /// Changes when any entry does.
    pub fingerprint: u128,
}

/// Leaves out what is in directories that this user cannot read.
pub fn survey(root: &Path) -> Result<Survey> {
    let mut survey = Survey::default();
    walk(root, &mut survey).context("measure", root)?;
    Ok(survey)
}

impl Visitor for Survey {
    fn file(&mut self, _: Entry, found: &Metadata) -> io::Result<()> {
        let state = [found.ino(), found.size(), found.ctime().cast_unsigned(), found.ctime_nsec().cast_unsigned()];
        self.fingerprint = self.fingerprint.wrapping_add(fnv1a(state.map(u64::to_le_bytes).as_flattened()));
        self.bytes = self.bytes.saturating_add(found.blocks().saturating_mul(512));
        Ok(())
    }

    fn enter(&mut self, entry: Entry, found: &Metadata) -> io::Result<bool> {
        self.file(entry, found)?;
        Ok(accessat(entry.dir, entry.name, Access::READ_OK | Access::EXEC_OK, AtFlags::empty()).is_ok())
    }

    fn leave(&mut self, _: Entry, _: &Metadata) -> io::Result<()> {
        Ok(())
    }
}

/// Removes `root` and all that is in it, if it is there.
pub fn remove(root: &Path) -> Result<()> {
    walk(root, &mut Remover).context("remove", root)
}

struct Remover;

impl Visitor for Remover {
    fn file(&mut self, entry: Entry, _: &Metadata) -> io::Result<()> {
        unlink(entry, AtFlags::empty())
    }

    fn enter(&mut self, entry: Entry, found: &Metadata) -> io::Result<bool> {
        // An ordinary user cannot empty a directory that a consumer left read-only. If this fails, so does the rest.
        if found.mode() & 0o700 != 0o700 {
            let dir = entry.open(OFlags::PATH | OFlags::DIRECTORY)?;
            let _ = fs::set_permissions(format!("/proc/self/fd/{}", dir.as_raw_fd()), Permissions::from_mode(0o700));
        }
        Ok(true)
    }

    fn leave(&mut self, entry: Entry, _: &Metadata) -> io::Result<()> {
        unlink(entry, AtFlags::REMOVEDIR)
    }
}

fn unlink(entry: Entry, flags: AtFlags) -> io::Result<()> {
    if_present(unlinkat(entry.dir, entry.name, flags).map_err(io::Error::from)).map(drop)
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
