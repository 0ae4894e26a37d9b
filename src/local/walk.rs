//! Walks a directory tree of any depth. It uses no recursion and no long path, keeps few descriptors open, and follows
//! no link, whatever the tree's user does to it meanwhile.

use std::ffi::{CStr, CString, OsStr};
use std::fs::{File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Dir, Mode, OFlags, openat};

use super::fault::if_present;

/// Directories above this depth stay open. Deeper ones are found again through `..`, which a rename can upset.
const OPEN_DEPTH: usize = 16;

/// A name in an open directory.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub dir: &'a File,
    pub name: &'a CStr,
}

impl Entry<'_> {
    /// A short path to it, for calls that take no directory descriptor.
    pub fn path(self) -> PathBuf {
        Path::new(&format!("/proc/self/fd/{}", self.dir.as_raw_fd())).join(OsStr::from_bytes(self.name.to_bytes()))
    }

    pub fn open(self, flags: OFlags) -> io::Result<File> {
        Ok(openat(self.dir, self.name, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR)?.into())
    }
}

pub trait Visitor {
    /// Anything but a directory.
    fn file(&mut self, entry: Entry, found: &Metadata) -> io::Result<()>;
    /// A directory, before what is in it. False leaves it out.
    fn enter(&mut self, entry: Entry, found: &Metadata) -> io::Result<bool>;
    /// A directory, after what is in it.
    fn leave(&mut self, entry: Entry, found: &Metadata) -> io::Result<()>;
}

/// The present directory of a walk, and the way back up.
pub struct Cursor {
    dir: File,
    above: Vec<Parent>,
}

enum Parent {
    Open(File),
    Closed { device: u64, inode: u64 },
}

impl Cursor {
    /// A cursor in the parent of `path`, and the name that `path` has there.
    pub fn above(path: &Path) -> io::Result<(Cursor, CString)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
        Ok((Cursor { dir: File::open(parent)?, above: Vec::new() }, CString::new(name.as_bytes())?))
    }

    pub fn entry<'a>(&'a self, name: &'a CStr) -> Entry<'a> {
        Entry { dir: &self.dir, name }
    }

    pub fn descend(&mut self, name: &CStr) -> io::Result<()> {
        let below = self.entry(name).open(OFlags::DIRECTORY)?;
        let parent = std::mem::replace(&mut self.dir, below);
        if self.above.len() < OPEN_DEPTH {
            self.above.push(Parent::Open(parent));
        } else {
            let found = parent.metadata()?;
            self.above.push(Parent::Closed { device: found.dev(), inode: found.ino() });
        }
        Ok(())
    }

    pub fn ascend(&mut self) -> io::Result<()> {
        self.dir = match self.above.pop().ok_or(io::ErrorKind::InvalidInput)? {
            Parent::Open(parent) => parent,
            Parent::Closed { device, inode } => {
                let parent = self.entry(c"..").open(OFlags::DIRECTORY)?;
                let found = parent.metadata()?;
                if (found.dev(), found.ino()) != (device, inode) {
                    return Err(io::Error::other("a directory in it was moved meanwhile"));
                }
                parent
            }
        };
        Ok(())
    }

    fn names(&self) -> io::Result<Vec<CString>> {
        let mut names = Vec::new();
        for entry in Dir::new(self.dir.try_clone()?)? {
            let entry = entry?;
            if ![c".", c".."].contains(&entry.file_name()) {
                names.push(entry.file_name().to_owned());
            }
        }
        Ok(names)
    }
}

enum Step {
    Visit(CString),
    Leave(CString, Box<Metadata>),
}

/// Visits `root` and everything in it. Entries may vanish under the walk, since the tree may be in use.
pub fn walk(root: &Path, visitor: &mut dyn Visitor) -> io::Result<()> {
    let Some((mut cursor, name)) = if_present(Cursor::above(root))? else { return Ok(()) };
    let mut steps = vec![Step::Visit(name)];
    while let Some(step) = steps.pop() {
        match step {
            Step::Visit(name) => {
                let entry = cursor.entry(&name);
                let Some(handle) = if_present(entry.open(OFlags::PATH))? else { continue };
                let found = handle.metadata()?;
                if !found.is_dir() {
                    visitor.file(entry, &found)?;
                } else if visitor.enter(entry, &found)? && if_present(cursor.descend(&name))?.is_some() {
                    steps.push(Step::Leave(name, Box::new(found)));
                    steps.extend(cursor.names()?.into_iter().map(Step::Visit));
                }
            }
            Step::Leave(name, found) => {
                cursor.ascend()?;
                visitor.leave(cursor.entry(&name), &found)?;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_cursor_does_not_climb_out_through_a_directory_that_was_moved() {
        let dir = tempfile::tempdir().unwrap();
        let deep = dir.path().join("d/".repeat(OPEN_DEPTH + 1));
        fs::create_dir_all(&deep).unwrap();
        let (mut cursor, name) = Cursor::above(&dir.path().join("d")).unwrap();
        (0..=OPEN_DEPTH).for_each(|_| cursor.descend(&name).unwrap());
        fs::rename(&deep, dir.path().join("moved")).unwrap();
        assert!(cursor.ascend().unwrap_err().to_string().contains("moved"));
    }
}
