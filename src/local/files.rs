//! File operations that hold through a power cut.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use super::fault::{Context, Result, if_present};
use crate::host::open_without_atime;

/// Flushes a file, or the entries of a directory.
pub fn sync(path: &Path) -> Result<()> {
    File::open(path).and_then(|file| file.sync_all()).context("flush", path)
}

pub fn sync_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), sync)
}

pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open_without_atime(path)?.read_to_end(&mut bytes).map(|_| bytes)
}

/// Opens an empty file that only our user can read.
pub fn create(path: &Path) -> Result<File> {
    OpenOptions::new().read(true).write(true).create(true).truncate(true).mode(0o600).open(path).context("create", path)
}

/// Leaves the old content or the new, never a mix.
pub fn replace(path: &Path, content: &[u8]) -> Result<()> {
    let draft = path.with_extension("new");
    let mut file = create(&draft)?;
    file.write_all(content).and_then(|()| file.sync_all()).context("write", &draft)?;
    fs::rename(&draft, path).context("replace", path)?;
    sync_parent(path)
}

/// Makes a private directory, unless it is there. Its parent must be, so that a missing disk is not papered over.
pub fn ensure_dir(path: &Path) -> Result<()> {
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        made => made.context("create", path).and_then(|()| sync_parent(path)),
    }
}

pub fn exists(path: &Path) -> Result<bool> {
    Ok(if_present(path.symlink_metadata()).context("look for", path)?.is_some())
}

/// The names in a directory, unordered; none if it is missing.
pub fn names(dir: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in if_present(fs::read_dir(dir)).context("list", dir)?.into_iter().flatten() {
        names.extend(entry.context("list", dir)?.file_name().into_string().ok());
    }
    Ok(names)
}
