//! Tells whether the files that the agent has open are still the ones that the next start will find.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::SystemTime;

/// An open file, and the path that must lead to it.
pub struct Held {
    pub file: File,
    path: PathBuf,
    inode: (u64, u64),
    /// Its length and time of change, as we left them.
    left: Option<(u64, SystemTime)>,
}

impl Held {
    pub fn new(file: File, path: PathBuf) -> io::Result<Self> {
        let inode = inode(&file.metadata()?);
        Ok(Self { file, path, inode, left: None })
    }

    /// Fails if the path leads elsewhere or nowhere.
    pub fn check_place(&self) -> Result<Metadata, Displaced> {
        match self.path.metadata() {
            Ok(found) if inode(&found) == self.inode => Ok(found),
            Ok(_) => Err(Displaced::Replaced(self.path.clone())),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(Displaced::Removed(self.path.clone())),
            Err(error) => Err(Displaced::Unreachable(self.path.clone(), error)),
        }
    }

    /// Also fails if it was written since [`Self::note_contents`]: `cp` over a file keeps its inode.
    pub fn check_contents(&self) -> Result<(), Displaced> {
        let found = self.check_place()?;
        if self.left.is_some() && self.left != contents(&found) {
            return Err(Displaced::Replaced(self.path.clone()));
        }
        Ok(())
    }

    pub fn note_contents(&mut self) {
        self.left = self.file.metadata().ok().as_ref().and_then(contents);
    }
}

#[derive(Debug)]
pub enum Displaced {
    Removed(PathBuf),
    Replaced(PathBuf),
    Unreachable(PathBuf, io::Error),
}

impl Displaced {
    pub fn explain(&self) -> String {
        let (path, how) = match self {
            Self::Removed(path) => (path, "removed"),
            Self::Replaced(path) => (path, "replaced or overwritten"),
            Self::Unreachable(path, error) => {
                return format!("cannot reach {}: {error}. Repair its disk", path.display());
            }
        };
        format!(
            "{} was {how} while the agent ran, so the next start would not find what is written now. Restart the \
             agent, which touches no mount",
            path.display()
        )
    }
}

fn inode(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

fn contents(metadata: &Metadata) -> Option<(u64, SystemTime)> {
    Some((metadata.len(), metadata.modified().ok()?))
}
