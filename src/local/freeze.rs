//! Freezes filesystems for a copy, and thaws them whatever happens.
//!
//! A note in `frozen` is made before each freeze and removed after its thaw, so the next start knows what a crash left
//! frozen. It needs no flush: nothing stays frozen through a power cut.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Mutex, RwLock};
use rustix::fs::{major, minor};

use super::fault::{Context, PluginError, Result, fault, if_present};
use super::files;
use super::loop_device::LoopDevice;
use super::shelf::{Kind, Shelf};
use crate::host::mount_table;
use crate::limits::LOCAL_THAW_WAIT;

/// `_IOWR('X', 119, int)` and `_IOWR('X', 120, int)`, from `<linux/fs.h>`.
const FIFREEZE: u32 = 0xc004_5877;
const FITHAW: u32 = 0xc004_5878;

pub struct Freezer {
    notes: PathBuf,
    stopping: AtomicBool,
    /// Read-locked while a freeze takes hold, which can be slow, so that `stop` can wait for it.
    freezing: RwLock<()>,
    /// The top directory of each filesystem that we have frozen, by its note.
    frozen: Mutex<BTreeMap<PathBuf, File>>,
}

/// Thaws when dropped.
pub struct Frozen<'a> {
    freezer: &'a Freezer,
    note: PathBuf,
}

impl Freezer {
    pub fn new(dir: &Path) -> Freezer {
        Freezer {
            notes: dir.join("frozen"),
            stopping: AtomicBool::new(false),
            freezing: RwLock::default(),
            frozen: Mutex::default(),
        }
    }

    /// `None` if no filesystem on `device` is mounted here, or somebody else has frozen it and will thaw it.
    pub fn freeze(&self, id: &str, device: &LoopDevice) -> Result<Option<Frozen<'_>>> {
        let Some(root) = open_root(device)? else { return Ok(None) };
        let (_freezing, note) = (self.freezing.read(), self.notes.join(id));
        self.proceed()?;
        files::ensure_dir(&self.notes)?;
        files::create(&note)?;
        match control(&root, FIFREEZE) {
            Ok(()) => {
                self.frozen.lock().insert(note.clone(), root);
                Ok(Some(Frozen { freezer: self, note }))
            }
            Err(error) => {
                fs::remove_file(&note).context("remove", &note)?;
                let foreign = error.raw_os_error() == Some(libc::EBUSY);
                if foreign { Ok(None) } else { Err(PluginError::io("freeze the filesystem on", &device.path, &error)) }
            }
        }
    }

    /// Fails once the plugin is stopping, when nothing is frozen any more and a copy must be thrown away.
    pub fn proceed(&self) -> Result<()> {
        if self.stopping.load(Ordering::SeqCst) { Err(fault!(UNAVAILABLE, "the plugin is stopping")) } else { Ok(()) }
    }

    /// Thaws everything without waiting for its copy, which may be stuck on a slow disk.
    pub fn stop(&self) {
        self.stopping.store(true, Ordering::SeqCst);
        self.thaw_where(&|_| true);
        if self.freezing.try_write_for(LOCAL_THAW_WAIT).is_none() {
            log::warn!("local: a volume is still being frozen for a copy; the next start thaws it");
        }
        self.thaw_where(&|_| true);
    }

    /// Thaws a volume whose copy has taken too long, if we have frozen it.
    pub fn thaw(&self, id: &str) {
        self.thaw_where(&|note| note == self.notes.join(id));
    }

    fn thaw_where(&self, chosen: &dyn Fn(&Path) -> bool) {
        self.frozen.lock().retain(|note, root| {
            if chosen(note)
                && let Err(fault) = thaw(root, note)
            {
                log::error!("local: {}", fault.message);
            }
            !chosen(note)
        });
    }

    pub fn recover(&self, shelf: &Shelf) -> Result<()> {
        for id in files::names(&self.notes)? {
            let Some(place) = shelf.locate(Kind::Volume, &id) else { continue };
            let recovered = LoopDevice::find(&place.image()).and_then(|device| match device {
                Some(device) => self.thaw_leftover(&id, &device),
                None => forget(&self.notes.join(&id)),
            });
            if let Err(fault) = recovered {
                log::warn!("local: {}", fault.message);
            }
        }
        Ok(())
    }

    /// Thaws the volume if a crash left it frozen. With no mount to do that through, the note stays for the next stage.
    pub fn thaw_leftover(&self, id: &str, device: &LoopDevice) -> Result<()> {
        let note = self.notes.join(id);
        if files::exists(&note)?
            && let Some(root) = open_root(device)?
        {
            log::warn!("local: thawing {id}, whose copy was cut short");
            thaw(&root, &note)?;
        }
        Ok(())
    }
}

impl Frozen<'_> {
    /// False if somebody has thawed it. Only another freeze can tell, which the drop then undoes.
    pub fn has_lasted(&self) -> bool {
        let frozen = self.freezer.frozen.lock();
        let again = frozen.get(&self.note).map(|root| control(root, FIFREEZE));
        matches!(again, Some(Err(error)) if error.raw_os_error() == Some(libc::EBUSY))
    }
}

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        self.freezer.thaw_where(&|note| note == self.note);
    }
}

/// Writes out what the filesystem on `device` has cached. False if none is mounted here.
pub fn flush(device: &LoopDevice) -> Result<bool> {
    let Some(root) = open_root(device)? else { return Ok(false) };
    rustix::fs::syncfs(&root).context("flush the filesystem on", &device.path).map(|()| true)
}

/// A filesystem that is unmounted while frozen keeps its device, and has no path left to be thawed through.
pub fn thaw_before_unmount(point: &Path) {
    if File::open(point).and_then(|root| control(&root, FITHAW)).is_ok() {
        log::warn!("local: thawed {} in order to unmount it", point.display());
    }
}

fn thaw(root: &File, note: &Path) -> Result<()> {
    match control(root, FITHAW) {
        // EINVAL: it is not frozen.
        Err(error) if error.raw_os_error() != Some(libc::EINVAL) => Err(PluginError::io("thaw", note, &error)),
        _ => forget(note),
    }
}

fn forget(note: &Path) -> Result<()> {
    if_present(fs::remove_file(note)).map(drop).context("remove", note)
}

/// Any open directory of the filesystem on `device`. A mount may be covered by another, so each is checked.
fn open_root(device: &LoopDevice) -> Result<Option<File>> {
    let (numbers, mut root) = ((major(device.device), minor(device.device)), None);
    mount_table::visit(&mut |mount| {
        if root.is_none() && mount.device == numbers && mount.root == Path::new("/") {
            root = File::open(&mount.point).ok().filter(|dir| dir.metadata().is_ok_and(|is| is.dev() == device.device));
        }
    })
    .context("find the mounts of", &device.path)?;
    Ok(root)
}

fn control(root: &File, request: u32) -> io::Result<()> {
    // SAFETY: the descriptor is open, and the kernel ignores the argument of both requests.
    if unsafe { libc::ioctl(root.as_raw_fd(), request as _, 0) } < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
