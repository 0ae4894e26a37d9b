//! The system calls that add and remove our mounts.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::{CWD, StatVfsMountFlags, statvfs};
use rustix::io::Errno;
use rustix::mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags};

use super::fault::{Fault, Tried};
use super::mount_table::{self, Mount};
use crate::limits;

/// Calls `each` for every mount. This is the one step whose cost grows with their number.
pub fn visit(each: &mut dyn FnMut(&Mount)) -> Tried {
    mount_table::visit(each).map_err(|error| Fault::io("read", Path::new("/proc/self/mountinfo"), error))
}

/// Shows `source` at `path`, and nothing that is mounted below it.
///
/// The new mount is private. As a peer of the plugin's, it would pass on whatever is mounted or unmounted on it.
pub fn bind(source: &Path, path: &Path, read_only: bool) -> Tried {
    let bound = match prepare(source, read_only) {
        Ok(tree) => mount::move_mount(&tree, "", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH),
        // Linux before 5.12, or a filter on system calls.
        Err(Errno::NOSYS | Errno::PERM) => bind_in_steps(source, path, read_only),
        Err(error) => Err(error),
    };
    bound.map_err(|error| Fault::io(&format!("bind {} to", source.display()), path, error))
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

fn bind_in_steps(source: &Path, path: &Path, read_only: bool) -> Result<(), Errno> {
    // A remount clears each of these that it is not given.
    let kept = StatVfsMountFlags::NOSUID | StatVfsMountFlags::NODEV | StatVfsMountFlags::NOEXEC;
    let kept = if read_only { statvfs(source)?.f_flag & kept } else { StatVfsMountFlags::empty() };
    let flags = MountFlags::BIND | MountFlags::RDONLY | MountFlags::from_bits_truncate(kept.bits() as u32);
    mount::mount_bind(source, path)?;
    mount::mount_change(path, MountPropagationFlags::PRIVATE)
        .and_then(|()| if read_only { mount::mount_remount(path, flags, "") } else { Ok(()) })
        .inspect_err(|_| _ = mount::unmount(path, UnmountFlags::NOFOLLOW))
}

/// Unmounts at `path` for as long as `more` holds. Never lazily: a file that is open must keep its volume.
pub fn unmount_while(path: &Path, more: &dyn Fn() -> Tried<bool>) -> Tried {
    let shown = path.display();
    for _ in 0..limits::STACKED_MOUNTS {
        if !more()? {
            return Ok(());
        }
        mount::unmount(path, UnmountFlags::NOFOLLOW).map_err(|error| match error {
            Errno::BUSY => Fault::Passing(format!(
                "{shown} is busy: files are open there, or something is mounted below it; `fuser -vm {shown}` shows \
                 who has them"
            )),
            _ => Fault::io("unmount", path, error),
        })?;
    }
    Err(Fault::Passing(format!("{shown} has mount upon mount; find what keeps mounting there")))
}
