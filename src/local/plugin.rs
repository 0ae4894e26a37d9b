//! The plugin's state, and what every call does first.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use parking_lot::Mutex;
use rustix::fs::{FlockOperation, flock};

use super::access::{Access, Rights};
use super::busy::{Busy, Hold, Use};
use super::directory_sizes::DirectorySizes;
use super::fault::{Context, Result, fault};
use super::freeze::Freezer;
use super::loop_device;
use super::marker::Identity;
use super::shelf::{Item, Kind, Shelf};
use crate::host::mount_table;
use crate::limits::CSI_STRING_BYTES;

pub struct Plugin {
    pub shelf: Shelf,
    pub node_id: String,
    pub busy: Busy,
    pub freezer: Freezer,
    pub directory_sizes: DirectorySizes,
    /// Why a staged ext4 did not grow before its mount, by volume. Only for the message of `NodeExpandVolume`.
    pub growth_failures: Mutex<BTreeMap<String, String>>,
    identity: Mutex<Identity>,
    /// Held for I/O, as `identity` never is: the agent's engine asks for that.
    initialising: Mutex<()>,
    /// The marker (device and inode) of the directory that has been cleaned up after a crash.
    recovered: Mutex<Option<(u64, u64)>>,
}

impl Plugin {
    pub fn new(dir: PathBuf, node_id: String, identity: Identity) -> Plugin {
        Plugin {
            freezer: Freezer::new(&dir),
            shelf: Shelf { root: dir },
            node_id,
            busy: Busy::default(),
            directory_sizes: DirectorySizes::default(),
            growth_failures: Mutex::default(),
            identity: Mutex::new(identity),
            initialising: Mutex::new(()),
            recovered: Mutex::new(None),
        }
    }

    pub fn marker(&self) -> Option<String> {
        match &*self.identity.lock() {
            Identity::Expect(token) => Some(token.clone()),
            Identity::Initialise(_) => None,
        }
    }

    pub fn verify(&self) -> Result<File> {
        let _alone = self.marker().is_none().then(|| self.initialising.lock());
        let mut identity = self.identity.lock().clone();
        let verified = identity.verify(&self.shelf.root);
        *self.identity.lock() = identity;
        verified.map_err(|why| fault!(UNAVAILABLE, "{}", why.message))
    }

    /// Checks that the data directory is the right one. While the returned marker is open, its disk cannot be
    /// unmounted and no other process sweeps it. Between calls we hold nothing there.
    pub fn enter(&self) -> Result<File> {
        let (marker, root) = (self.verify()?, &self.shelf.root);
        let this = self.identify(&marker)?;
        let mut recovered = self.recovered.lock();
        if *recovered != Some(this) && flock(&marker, FlockOperation::NonBlockingLockExclusive).is_ok() {
            *recovered = Some(this);
            self.freezer.recover(&self.shelf).and(self.shelf.sweep())?;
        }
        flock(&marker, FlockOperation::LockShared).context("lock", root)?;
        Ok(marker)
    }

    /// After a call. A lazy unmount can take the disk away in spite of the marker, and whatever the call then found
    /// missing is not gone.
    pub fn require_same_disk(&self, entered: &File) -> Result<()> {
        if self.identify(&self.verify()?)? == self.identify(entered)? {
            return Ok(());
        }
        Err(fault!(UNAVAILABLE, "the data disk changed during the call; try again"))
    }

    fn identify(&self, marker: &File) -> Result<(u64, u64)> {
        marker.metadata().map(|found| (found.dev(), found.ino())).context("inspect", &self.shelf.root)
    }

    pub fn require_allowed(&self, item: &Item, access: &Access) -> Result<()> {
        match access.objection(item.record.backing, self.rights()) {
            Some(why) => Err(fault!(FAILED_PRECONDITION, "{why}")),
            None => Ok(()),
        }
    }

    /// Asked each time, since the loop driver may be loaded after we start.
    pub fn rights(&self) -> Rights {
        match mount_table::can_mount() {
            true if loop_device::usable() => Rights::Images,
            true => Rights::Binds,
            false => Rights::None,
        }
    }

    /// Takes something that exists, for the length of a call.
    pub fn take(&self, kind: Kind, id: &str, how: Use) -> Result<(Item, Option<Hold<'_>>)> {
        let hold = self.shelf.locate(kind, id).map(|place| self.busy.hold(&place.0, how)).transpose()?;
        Ok((self.shelf.get(kind, id)?, hold))
    }
}

pub fn required<'a>(field: &str, value: &'a str) -> Result<&'a str> {
    if value.is_empty() { Err(fault!(INVALID_ARGUMENT, "{field} is required")) } else { Ok(value) }
}

pub fn required_name(name: &str) -> Result<&str> {
    if name.len() > CSI_STRING_BYTES {
        return Err(fault!(INVALID_ARGUMENT, "the name has {} bytes; at most {CSI_STRING_BYTES} fit", name.len()));
    }
    required("name", name)
}
