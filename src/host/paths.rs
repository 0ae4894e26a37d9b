//! Makes, removes and looks at mount points, without asking the filesystems that are mounted on them.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Statx, StatxFlags, statx};

use super::fault::{HostError, Tried};
use super::mount_table;
use crate::limits;

/// Makes what is missing of `dir`, open to all whatever the umask: consumers are seldom root.
pub fn make_dirs(dir: &Path) -> io::Result<()> {
    let mut made = fs::create_dir(dir);
    if let (Err(ErrorKind::NotFound), Some(parent)) = (made.as_ref().map_err(io::Error::kind), dir.parent()) {
        make_dirs(parent)?;
        made = fs::create_dir(dir);
    }
    match made {
        Ok(()) => fs::set_permissions(dir, Permissions::from_mode(0o755)),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        Err(error) => Err(error),
    }
}

/// For what is read at each health interval: even `relatime` would write, and so wake the disk, once a day.
pub fn open_without_atime(path: &Path) -> io::Result<File> {
    // Only the file's owner may ask for that.
    File::options().read(true).custom_flags(libc::O_NOATIME).open(path).or_else(|_| File::open(path))
}

/// Makes a place to mount a directory, or else a device.
pub fn make_point(path: &Path, directory: bool) -> io::Result<()> {
    if kind(path).is_some_and(|found| (found == FileType::Directory) != directory) {
        remove_if_empty(path)?;
    }
    if directory {
        return make_dirs(path);
    }
    path.parent().map_or(Ok(()), make_dirs)?;
    File::options().append(true).create(true).open(path).map(drop)
}

/// Removes `path` unless it holds data. Whether it is gone.
pub fn remove_if_empty(path: &Path) -> io::Result<bool> {
    let removed = fs::remove_dir(path).or_else(|error| match error.kind() {
        ErrorKind::NotADirectory => match fs::symlink_metadata(path)? {
            found if found.is_file() && found.len() > 0 => Err(ErrorKind::DirectoryNotEmpty.into()),
            _ => fs::remove_file(path),
        },
        _ => Err(error),
    });
    match removed.as_ref().map_err(io::Error::kind) {
        Ok(()) | Err(ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(true),
        Err(ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists) => Ok(false),
        Err(_) => removed.map(|()| true),
    }
}

/// The same, and then its parent, which other paths may still need.
pub fn remove_with_parent(path: &Path) -> Tried<bool> {
    let gone = remove_if_empty(path).map_err(|error| HostError::io("remove", path, error))?;
    let _ = path.parent().map(fs::remove_dir);
    Ok(gone)
}

/// `path` as the mount table would spell it. Its end need not exist.
pub fn resolve(path: &Path) -> PathBuf {
    if let Ok(resolved) = path.canonicalize() {
        return resolved;
    }
    match (path.parent(), path.components().next_back()) {
        (Some(parent), Some(Component::Normal(name))) => resolve(parent).join(name),
        (Some(parent), Some(Component::ParentDir)) => resolve(parent).parent().unwrap_or(Path::new("/")).into(),
        _ => path.into(),
    }
}

/// The same for a path of our own, whose last part is neither followed nor touched.
pub fn resolve_parent(path: &Path) -> PathBuf {
    path.parent().zip(path.file_name()).map_or_else(|| path.into(), |(parent, name)| resolve(parent).join(name))
}

/// What the kernel has cached about `path`, so that a hung or dead server is not asked.
pub fn glance(path: &Path, flags: AtFlags, wanted: StatxFlags) -> Option<Statx> {
    statx(CWD, path, flags | AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC, wanted).ok()
}

pub fn kind(path: &Path) -> Option<FileType> {
    glance(path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::TYPE)
        .map(|found| FileType::from_raw_mode(found.stx_mode.into()))
}

/// A link is followed.
pub fn is_directory(path: &Path) -> bool {
    let found = glance(path, AtFlags::empty(), StatxFlags::TYPE);
    found.is_some_and(|found| FileType::from_raw_mode(found.stx_mode.into()) == FileType::Directory)
}

/// Whether a mount on `dir` would hide nothing: it holds only directories, which are as empty and are no mounts.
pub fn holds_nothing(dir: &Path) -> io::Result<bool> {
    let mut unread = vec![dir.to_owned()];
    let mut found = 0;
    while let Some(dir) = unread.pop() {
        for entry in fs::read_dir(dir)? {
            let entry = entry?;
            found += 1;
            let is_plain_directory = entry.file_type()?.is_dir() && !mount_table::is_mount_point(&entry.path())?;
            // It is what an empty disk shows, which somebody has mounted here for a reason.
            if !is_plain_directory || entry.file_name() == "lost+found" || found > limits::EMPTY_DIRECTORIES {
                return Ok(false);
            }
            unread.push(entry.path());
        }
    }
    Ok(true)
}

pub fn is_mounted(path: &Path) -> Tried<bool> {
    mount_table::is_mount_point(path).map_err(|error| HostError::io("look for a mount at", path, error))
}

/// Whether a plugin has published at `target` by other means than a mount.
pub fn is_device_or_link(target: &Path) -> bool {
    matches!(kind(target), Some(FileType::BlockDevice | FileType::Symlink))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn only_what_is_empty_is_removed() {
        let root = tempfile::tempdir().unwrap();
        let at = |name| root.path().join(name);
        make_point(&at("a/dir"), true).unwrap();
        make_point(&at("b/file"), false).unwrap();
        make_point(&at("c/dir"), true).unwrap();
        fs::write(at("c/dir/data"), "x").unwrap();
        symlink(at("c/dir"), at("c/link")).unwrap();
        let gone = ["a/dir", "b/file", "c/link", "c/dir/data", "c/dir", "d/absent"]
            .map(|name| remove_with_parent(&at(name)).unwrap());
        assert_eq!(gone, [true, true, true, false, false, true]);
        assert_eq!(["a", "b", "c/dir/data"].map(|name| at(name).exists()), [false, false, true]);
    }

    #[test]
    fn a_tree_of_empty_directories_holds_nothing() {
        let root = tempfile::tempdir().unwrap();
        make_dirs(&root.path().join("media/films")).unwrap();
        assert!(holds_nothing(root.path()).unwrap());
        fs::write(root.path().join("media/films/one"), "").unwrap();
        assert!(!holds_nothing(root.path()).unwrap());
    }

    #[test]
    fn links_are_resolved_as_far_as_the_path_exists() {
        let root = tempfile::tempdir().unwrap();
        let real = root.path().canonicalize().unwrap().join("real");
        fs::create_dir(&real).unwrap();
        symlink(&real, root.path().join("link")).unwrap();
        assert_eq!(resolve(&root.path().join("link/x/../y/z")), real.join("y/z"));
        assert_eq!(resolve_parent(&root.path().join("link")), real.with_file_name("link"));
    }
}
