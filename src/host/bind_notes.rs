//! Remembers what each bind shows, so that a later agent can tell it from a mount that somebody else made there.
//!
//! The notes are in `run_dir`, since they mean nothing in another boot.

use std::fmt;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, StatxFlags};

use super::fault::{HostError, Tried};
use super::paths;
use crate::model::{Bind, VolumeId};

/// The file or directory that a path shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Inode {
    device: (u32, u32),
    /// Zero on FUSE, which gives a stranger the device number alone.
    number: u64,
}

impl Inode {
    pub fn at(path: &Path) -> Option<Self> {
        let found = paths::glance(path, AtFlags::empty(), StatxFlags::INO);
        let found = found.or_else(|| paths::glance(path, AtFlags::empty(), StatxFlags::empty()))?;
        Some(Self { device: (found.stx_dev_major, found.stx_dev_minor), number: found.stx_ino })
    }

    /// FUSE may learn the number of its root only later.
    pub fn is(self, other: Self) -> bool {
        let is_provisional = |inode: Self| inode.number <= 1;
        self.device == other.device && (self.number == other.number || is_provisional(self) || is_provisional(other))
    }

    fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.split(':');
        let device = (numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?);
        Some(Self { device, number: numbers.next()?.parse().ok()? })
    }
}

impl fmt::Display for Inode {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}:{}:{}", self.device.0, self.device.1, self.number)
    }
}

/// Each note is a symbolic link, which is written whole or not at all, and takes no block.
pub struct BindNotes {
    dir: PathBuf,
}

impl BindNotes {
    pub fn within(run_dir: &Path) -> Self {
        Self { dir: run_dir.join("binds") }
    }

    /// Comes before the bind is made.
    pub fn write(&self, volume: VolumeId, bind: &Bind, shown: Inode) -> Tried {
        self.remove(volume, bind);
        let note = self.path(volume, bind);
        let mut written = symlink(shown.to_string(), &note);
        if written.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
            written = DirBuilder::new().recursive(true).mode(0o700).create(&self.dir);
            written = written.and_then(|()| symlink(shown.to_string(), &note));
        }
        written.map_err(|error| HostError::io("make", &note, error))
    }

    /// `None` also for a bind that a release without notes has made.
    pub fn read(&self, volume: VolumeId, bind: &Bind) -> Option<Inode> {
        Inode::parse(fs::read_link(self.path(volume, bind)).ok()?.to_str()?)
    }

    pub fn remove(&self, volume: VolumeId, bind: &Bind) {
        let _if_there_is_one = fs::remove_file(self.path(volume, bind));
    }

    /// A path beside the note, which no other user can reach.
    pub fn scratch(&self, volume: VolumeId, bind: &Bind) -> PathBuf {
        self.dir.join(format!("{volume}:{}:scratch", bind.consumer))
    }

    fn path(&self, volume: VolumeId, bind: &Bind) -> PathBuf {
        self.dir.join(format!("{volume}:{}", bind.consumer))
    }
}
