//! Copies a directory tree with its owners, modes, times, holes, hard links, special files and extended attributes,
//! which include ACLs. No `cp` is relied on, since BusyBox's drops the attributes and fills the holes.

use std::ffi::{CStr, CString};
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Mode, OFlags, Timespec, Timestamps, XattrFlags};
use rustix::fs::{chmodat, lgetxattr, linkat, llistxattr, lsetxattr, mkdirat, mknodat, readlinkat, symlinkat};
use rustix::fs::{syncfs, utimensat};
use rustix::io::Errno;

use super::fault::{Context, PluginError, Result, if_present};
use super::files;
use super::image::Image;
use super::walk::{Cursor, Entry, Visitor, walk};

/// The kernel's limit for the value of an attribute, and for a list of their names.
const XATTR_BYTES: usize = 64 << 10;

/// Copies `source` to the new directory `copy`, which has the same name, and flushes it. `proceed` can end a long copy.
pub fn copy(source: &Path, copy: &Path, proceed: &dyn Fn() -> Result<()>) -> Result<()> {
    let links = copy.with_file_name("links");
    files::ensure_dir(&links)?;
    let mut copier = Copier {
        to: Cursor::above(copy).context("create", copy)?.0,
        links: File::open(&links).context("open", &links)?,
        source: source.to_owned(),
        proceed,
        names: vec![0; XATTR_BYTES],
        value: vec![0; XATTR_BYTES],
        fault: None,
    };
    let walked = walk(source, &mut copier).context("copy", source);
    copier.fault.map_or(walked, Err)?;
    // A walk takes a missing source for one that has just vanished.
    copy.symlink_metadata().context("find", source)?;
    fs::remove_dir_all(&links).context("remove", &links)?;
    syncfs(&copier.links).context("flush", copy)
}

struct Copier<'a> {
    to: Cursor,
    /// A further name for each copied file that has several, by the source's inode. A deep file has no usable path.
    links: File,
    source: PathBuf,
    proceed: &'a dyn Fn() -> Result<()>,
    names: Vec<u8>,
    value: Vec<u8>,
    /// Why the walk was ended, if that was no system error.
    fault: Option<PluginError>,
}

impl Visitor for Copier<'_> {
    fn file(&mut self, entry: Entry, found: &Metadata) -> io::Result<()> {
        if found.nlink() == 1 {
            return self.copy_file(entry, found);
        }
        let link = CString::new(format!("{}-{}", found.dev(), found.ino()))?;
        let linked = linkat(&self.links, &link, self.to.entry(entry.name).dir, entry.name, AtFlags::empty());
        if if_present(linked.map_err(io::Error::from))?.is_none() {
            self.copy_file(entry, found)?;
            linkat(self.to.entry(entry.name).dir, entry.name, &self.links, &link, AtFlags::empty())?;
        }
        Ok(())
    }

    fn enter(&mut self, entry: Entry, _: &Metadata) -> io::Result<bool> {
        self.end_on((self.proceed)())?;
        mkdirat(self.to.entry(entry.name).dir, entry.name, Mode::RWXU)?;
        self.to.descend(entry.name)?;
        Ok(true)
    }

    /// Only now, since the mode may forbid writing and a default ACL would be inherited.
    fn leave(&mut self, entry: Entry, found: &Metadata) -> io::Result<()> {
        self.to.ascend()?;
        self.copy_attributes(entry, found)
    }
}

impl Copier<'_> {
    fn end_on(&mut self, result: Result<()>) -> io::Result<()> {
        self.fault = result.err();
        if self.fault.is_some() { Err(io::ErrorKind::Other.into()) } else { Ok(()) }
    }

    fn copy_file(&mut self, from: Entry, found: &Metadata) -> io::Result<()> {
        let to = self.to.entry(from.name);
        match FileType::from_raw_mode(found.mode()) {
            FileType::RegularFile => {
                // Without waiting, in case a FIFO has taken the file's place.
                let source = Image { file: from.open(OFlags::NONBLOCK)?, path: self.source.clone() };
                let file = to.open(OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
                let copy = Image { file, path: self.source.clone() };
                self.end_on(copy.copy_from(&source, self.proceed).map(drop))?;
            }
            FileType::Symlink => symlinkat(readlinkat(from.dir, from.name, Vec::new())?, to.dir, to.name)?,
            special => mknodat(to.dir, to.name, special, Mode::RUSR | Mode::WUSR, found.rdev())?,
        }
        self.copy_attributes(from, found)
    }

    /// The owner comes first, since changing it clears set-id bits and capabilities.
    fn copy_attributes(&mut self, from: Entry, found: &Metadata) -> io::Result<()> {
        let to = self.to.entry(from.name);
        let mut mode = Mode::from_raw_mode(found.mode());
        match lchown(to.path(), Some(found.uid()), Some(found.gid())) {
            // An ordinary user cannot give files away, and must not gain a set-id program by keeping one.
            Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::PERM | Errno::INVAL)) => {
                mode.remove(Mode::SUID | Mode::SGID);
            }
            other => other?,
        }
        copy_xattrs(&from.path(), &to.path(), &mut self.names, &mut self.value)?;
        if !found.is_symlink() {
            chmodat(to.dir, to.name, mode, AtFlags::empty())?;
        }
        let times = Timestamps {
            last_access: Timespec { tv_sec: found.atime(), tv_nsec: found.atime_nsec() as _ },
            last_modification: Timespec { tv_sec: found.mtime(), tv_nsec: found.mtime_nsec() as _ },
        };
        Ok(utimensat(to.dir, to.name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }
}

fn copy_xattrs(from: &Path, to: &Path, names: &mut [u8], value: &mut [u8]) -> io::Result<()> {
    let listed = match llistxattr(from, &mut *names) {
        Err(Errno::NOTSUP) => 0,
        listed => listed?,
    };
    let names = names[..listed].split_inclusive(|&byte| byte == 0).flat_map(CStr::from_bytes_with_nul);
    let mut names: Vec<&CStr> = names.collect();
    // An ACL sets the mode too, which may forbid writing the others.
    names.sort_by_key(|name| name.to_bytes().starts_with(b"system."));
    for name in names {
        let length = lgetxattr(from, name, &mut *value)?;
        match lsetxattr(to, name, &value[..length], XattrFlags::empty()) {
            // Labels and capabilities are not an ordinary user's to set.
            Err(Errno::PERM | Errno::ACCESS | Errno::NOTSUP) if name.to_bytes().starts_with(b"security.") => {}
            set => set?,
        }
    }
    Ok(())
}
