//! Reads config and manifest files from disk, without hanging and within limits.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::{OFlags, fcntl_setfl};

use crate::limits;
use crate::model::{Invalid, format_size, printable};

/// A manifest that has been read but not parsed. No `Debug`: it can hold secrets.
#[derive(Clone, PartialEq, Eq)]
pub struct ManifestFile {
    /// Appears in errors, and its extension gives the format.
    pub name: String,
    pub bytes: Vec<u8>,
}

fn unreadable(path: &Path, error: &io::Error) -> Invalid {
    Invalid(printable(&format!("cannot read {}: {error}", path.display())))
}

/// With `pipes`, `/dev/stdin` and `<(command)` work too.
fn read_bytes(path: &Path, pipes: bool) -> io::Result<Vec<u8>> {
    // Opening a FIFO would otherwise wait for a writer.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    let kind = file.metadata()?.file_type();
    if kind.is_dir() {
        return Err(io::Error::other("it is a directory; name the files in it"));
    }
    if !(kind.is_file() || pipes && (kind.is_fifo() || kind.is_char_device())) {
        return Err(io::Error::other("it is not a regular file"));
    }
    fcntl_setfl(&file, OFlags::empty())?;
    let mut bytes = Vec::new();
    file.take(limits::FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > limits::FILE_BYTES {
        return Err(io::Error::other(too_large()));
    }
    if bytes.is_empty() && kind.is_fifo() {
        return Err(io::Error::other("nothing was written to this pipe"));
    }
    Ok(bytes)
}

pub fn too_large() -> String {
    format!("it is larger than {}; split it into several files", format_size(limits::FILE_BYTES as u64))
}

/// A file that the user named.
pub fn read_file(path: &Path) -> Result<Vec<u8>, Invalid> {
    read_bytes(path, true).map_err(|error| unreadable(path, &error))
}

pub fn read_manifest(path: &Path) -> Result<ManifestFile, Invalid> {
    Ok(ManifestFile { name: path.to_string_lossy().into(), bytes: read_file(path)? })
}

/// The manifests of a directory by name, or `None` if there is no such directory. One unreadable file fails them all,
/// since a partial list would release the claims of the rest.
pub fn read_manifest_dir(dir: &Path) -> Result<Option<Vec<ManifestFile>>, Invalid> {
    let entries = match fs::read_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        entries => entries.map_err(|error| unreadable(dir, &error))?,
    };
    let (mut files, mut bytes) = (Vec::new(), 0);
    for entry in entries {
        let entry = entry.map_err(|error| unreadable(dir, &error))?;
        if !is_manifest(&entry.file_name().to_string_lossy()) {
            continue;
        }
        let path = entry.path();
        let content = read_bytes(&path, false).map_err(|error| unreadable(&path, &error))?;
        bytes += content.len();
        files.push(ManifestFile { name: path.to_string_lossy().into(), bytes: content });
        check_total(files.len(), bytes).map_err(|invalid| invalid.within(&printable(&dir.to_string_lossy())))?;
    }
    files.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(Some(files))
}

pub fn check_total(files: usize, bytes: usize) -> Result<(), Invalid> {
    if files <= limits::MANIFEST_FILES && bytes <= limits::MANIFEST_BYTES {
        return Ok(());
    }
    let size = format_size(limits::MANIFEST_BYTES as u64);
    Err(Invalid(format!("too many manifests: the limit is {} files and {size} in all", limits::MANIFEST_FILES)))
}

/// The extension in lower case.
pub fn extension(name: &str) -> String {
    Path::new(name).extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase()
}

/// Editors and package managers mark their own files at the start of the name, or add to its end.
fn is_manifest(name: &str) -> bool {
    !name.starts_with(['.', '#', '~']) && matches!(extension(name).as_str(), "toml" | "hcl" | "json")
}
