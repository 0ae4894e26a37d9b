//! The identity marker: a token in the data directory that tells the real one from an empty mount point.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use super::fault::{Context, Result, fault, if_present};
use super::files;
use super::shelf::{Kind, Shelf};
use crate::host::open_without_atime;
use crate::limits::LOCAL_MARKER_BYTES;

const FILE: &str = "identity";

/// How to treat the data directory's marker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Identity {
    /// First use: adopt the marker that is there, or else create the directory and a marker with this token.
    Initialise(String),
    /// The directory has been seen before: create nothing, and serve only while its marker holds this token.
    Expect(String),
}

impl Identity {
    /// The token in the marker of `dir`, if there is one that can be read.
    pub fn found_in(dir: &Path) -> Option<String> {
        read(dir).ok().flatten().map(|(_, token)| token)
    }

    /// The ids of the volumes in `dir`, in order. `None` if they cannot be listed.
    pub fn volumes_in(dir: &Path) -> Option<Vec<String>> {
        let mut ids = Shelf { root: dir.into() }.ids(Kind::Volume).ok()?;
        ids.sort();
        Some(ids)
    }

    /// Opens the marker if it is the right one. `Initialise` becomes `Expect` the first time that succeeds.
    pub fn verify(&mut self, dir: &Path) -> Result<File> {
        let token = match self {
            Identity::Expect(token) => token.clone(),
            Identity::Initialise(token) => initialise(dir, token)?,
        };
        *self = Identity::Expect(token.clone());
        let problem = match read(dir)? {
            Some((file, found)) if found == token => return Ok(file),
            Some(_) => "has another identity than before: is the wrong disk mounted?",
            None => "has no identity marker: is the data disk mounted?",
        };
        Err(fault!(
            UNAVAILABLE,
            "the data directory {} {problem} Work resumes when it is back. If the disk was replaced for good, accept \
             the new one by writing {token} to {}",
            dir.display(),
            dir.join(FILE).display()
        ))
    }
}

fn initialise(dir: &Path, token: &str) -> Result<String> {
    if let Some((_, found)) = read(dir)? {
        return Ok(found);
    }
    let missing: Vec<&Path> = dir.ancestors().skip(1).take_while(|parent| !parent.exists()).collect();
    for parent in missing.into_iter().rev() {
        fs::create_dir_all(parent).context("create", parent)?;
        files::sync_parent(parent)?;
    }
    files::ensure_dir(dir)?;
    files::replace(&dir.join(FILE), format!("{token}\n").as_bytes())?;
    Ok(token.to_owned())
}

/// People write this file with `echo` or an editor, so a byte order mark and white space are let through.
fn read(dir: &Path) -> Result<Option<(File, String)>> {
    let path = dir.join(FILE);
    let Some(file) = if_present(open_without_atime(&path)).context("read", &path)? else { return Ok(None) };
    let mut bytes = Vec::new();
    (&file).take(LOCAL_MARKER_BYTES).read_to_end(&mut bytes).context("read", &path)?;
    let token = String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').trim().to_owned();
    Ok((!token.is_empty()).then_some((file, token)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_use_writes_a_marker_and_the_next_adopts_it() {
        let root = tempfile::tempdir().unwrap();
        let dir = root.path().join("new/data");
        Identity::Initialise("one".into()).verify(&dir).unwrap();
        let mut second = Identity::Initialise("two".into());
        second.verify(&dir).unwrap();
        assert_eq!(second, Identity::Expect("one".into()));
    }

    #[test]
    fn a_missing_or_foreign_marker_is_waited_for() {
        let root = tempfile::tempdir().unwrap();
        let dir = root.path().join("data");
        let mut identity = Identity::Expect("one".into());
        assert!(identity.verify(&dir).unwrap_err().message.contains("no identity marker"));
        assert!(!dir.exists());

        fs::create_dir(&dir).unwrap();
        fs::write(dir.join(FILE), "two\n").unwrap();
        assert!(identity.verify(&dir).unwrap_err().message.contains("another identity"));

        fs::write(dir.join(FILE), "\u{feff}one \r\n").unwrap();
        assert!(identity.verify(&dir).is_ok());
    }
}
