//! Directories that belong to one agent at a time.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use std::time::Instant;

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;

use crate::limits::LOCK_WAIT;

/// Held until it is dropped or the process ends. The lock is on the directory itself, so it needs no disk space and
/// there is no file whose removal would let a second agent in.
pub struct DirectoryLock(File);

impl DirectoryLock {
    /// Makes the directory with `mode` if it is absent, and locks it. `None` if another process has it.
    pub fn take(path: &Path, mode: u32) -> io::Result<Option<Self>> {
        create_durably(path, mode)?;
        let directory = File::open(path)?;
        let started = Instant::now();
        loop {
            match flock(&directory, FlockOperation::NonBlockingLockExclusive) {
                Ok(()) => return Ok(Some(Self(directory))),
                Err(Errno::WOULDBLOCK) if started.elapsed() < LOCK_WAIT => std::thread::sleep(LOCK_WAIT / 50),
                Err(Errno::WOULDBLOCK) => return Ok(None),
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Makes the directory's entries survive a power cut.
    pub fn sync(&self) -> io::Result<()> {
        self.0.sync_all()
    }
}

fn create_durably(path: &Path, mode: u32) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    let parent = path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
    if parent != path {
        create_durably(parent, 0o755)?;
    }
    match DirBuilder::new().mode(mode).create(path) {
        Err(_) if path.is_dir() => return Ok(()),
        created => created?,
    }
    // The umask must not keep consumers from their mounts.
    fs::set_permissions(path, Permissions::from_mode(mode))?;
    File::open(parent)?.sync_all()
}
