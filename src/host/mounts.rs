//! The system calls that add and remove our mounts.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::CWD;
use rustix::io::Errno;
use rustix::mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags};

use super::fault::{HostError, Tried};
use super::mount_table::{self, Mount};
use super::paths;
use crate::limits;

/// Calls `each` for every mount. This is the one step whose cost grows with their number.
pub fn visit(each: &mut dyn FnMut(&Mount)) -> Tried {
    mount_table::visit(each).map_err(|error| HostError::io("read", Path::new("/proc/self/mountinfo"), error))
}

/// Shows `source` at `path`, and nothing that is mounted below it.
///
/// The new mount is private. As a peer of the plugin's, it would pass on whatever is mounted or unmounted on it.
/// `scratch` is a path of our own, where an old kernel first makes the mount read-only.
pub fn bind(source: &Path, path: &Path, read_only: bool, scratch: &Path) -> Tried {
    let bound = match prepare(source, read_only) {
        Ok(tree) => mount::move_mount(&tree, "", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH),
        // Linux before 5.12, or a filter on system calls.
        Err(Errno::NOSYS | Errno::PERM) if read_only => return bind_by_way_of(scratch, source, path),
        Err(Errno::NOSYS | Errno::PERM) => bind_privately(source, path),
        Err(error) => Err(error),
    };
    bound.map_err(|error| cannot_bind(source, path, error))
}

fn cannot_bind(source: &Path, path: &Path, error: Errno) -> HostError {
    HostError::io(&format!("bind {} to", source.display()), path, error)
}

/// A mount that is attached nowhere yet, so that it is never seen writable.
fn prepare(source: &Path, read_only: bool) -> Result<OwnedFd, Errno> {
    const MOUNT_ATTR_RDONLY: u64 = 1;
    let tree = mount::open_tree(CWD, source, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
    // `struct mount_attr`: flags to set, flags to clear, propagation, and a user namespace.
    let attributes: [u64; 4] =
        [if read_only { MOUNT_ATTR_RDONLY } else { 0 }, 0, MountPropagationFlags::PRIVATE.bits().into(), 0];
    let (at, size) = (attributes.as_ptr(), size_of_val(&attributes));
    // SAFETY: the descriptor is open, and the kernel only reads the empty string and `size` bytes at `at`.
    match unsafe {
        libc::syscall(libc::SYS_mount_setattr, tree.as_raw_fd(), c"".as_ptr(), libc::AT_EMPTY_PATH, at, size)
    } {
        0 => Ok(tree),
        _ => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
    }
}

/// A new mount is copied to other namespaces with the flags that it has then, and a remount does not follow it there.
/// So it must be read-only before it reaches `path`.
fn bind_by_way_of(scratch: &Path, source: &Path, path: &Path) -> Tried {
    clear_scratch(scratch)?;
    let is_directory = paths::is_directory(source);
    paths::make_point(scratch, is_directory).map_err(|error| HostError::io("make", scratch, error))?;
    let bound = bind_privately(source, scratch)
        .and_then(|()| make_read_only(scratch))
        .and_then(|()| bind_privately(scratch, path));
    clear_scratch(scratch)?;
    bound.map_err(|error| cannot_bind(source, path, error))
}

/// A crash may have left it mounted.
pub fn clear_scratch(scratch: &Path) -> Tried {
    if paths::kind(scratch).is_none() {
        return Ok(());
    }
    unmount_while(scratch, &|| paths::is_mounted(scratch))?;
    paths::remove_if_empty(scratch).map(drop).map_err(|error| HostError::io("remove", scratch, error))
}

fn bind_privately(source: &Path, path: &Path) -> Result<(), Errno> {
    mount::mount_bind(source, path)?;
    mount::mount_change(path, MountPropagationFlags::PRIVATE)
        .inspect_err(|_| _ = mount::unmount(path, UnmountFlags::NOFOLLOW))
}

/// A remount clears each flag that it is not given, except those about access times, which it keeps if given none.
fn make_read_only(path: &Path) -> Result<(), Errno> {
    // `statvfs` would tell them too, but waits for the server of a FUSE or network filesystem.
    let (point, mut kept) = (paths::resolve_parent(path), None);
    mount_table::visit(&mut |mount| kept = (mount.point == point).then_some(mount.restrictions.0).or(kept))
        .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))?;
    mount::mount_remount(path, kept.ok_or(Errno::NOENT)? | MountFlags::BIND | MountFlags::RDONLY, "")
}

/// Never lazily: a file that is open must keep its volume.
pub fn unmount(path: &Path) -> Tried {
    let shown = path.display();
    mount::unmount(path, UnmountFlags::NOFOLLOW).map_err(|error| match error {
        Errno::BUSY => HostError::Passing(format!(
            "{shown} is busy: files are open there, or something is mounted below it; `fuser -vm {shown}` shows who \
             has them"
        )),
        _ => HostError::io("unmount", path, error),
    })
}

/// Unmounts at `path` for as long as `more` holds.
pub fn unmount_while(path: &Path, more: &dyn Fn() -> Tried<bool>) -> Tried {
    for _ in 0..limits::STACKED_MOUNTS {
        if !more()? {
            return Ok(());
        }
        unmount(path)?;
    }
    Err(HostError::Passing(format!("{} has mount upon mount; find what keeps mounting there", path.display())))
}

/// Says which mount keeps us from `point`: the latest one at it or above it.
pub fn why_hidden(point: &Path) -> String {
    let mut latest = None;
    let _unless_the_table_is_unreadable = visit(&mut |mount| {
        if point.starts_with(&mount.point) {
            latest = Some(format!("{} ({} from {})", mount.point.display(), mount.fs_type, mount.source));
        }
    });
    let place = latest.map(|latest| format!(", at {latest}")).unwrap_or_default();
    format!("{} is hidden by a mount that berth did not make{place}; unmount that", point.display())
}

pub fn hidden(point: &Path) -> HostError {
    HostError::Passing(why_hidden(point))
}
