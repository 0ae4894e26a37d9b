//! Opens a volume's top directory to its mount group, for plugins that leave that to their caller.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;

use super::fault::{HostError, Tried};

/// `g+rwxs`, so that what is made below inherits the group.
const GROUP_BITS: u32 = 0o2070;

/// Changes nothing below the directory, and nothing at all if it is as it should be.
pub fn admit(top: &Path, gid: u32) -> Tried {
    let Err(error) = change(top, gid) else { return Ok(()) };
    let text = format!("cannot give {} to group {gid}: {error}", top.display());
    match error.raw_os_error() {
        // Nobody can write there, whatever the group.
        Some(libc::EROFS) => Ok(()),
        Some(libc::EPERM | libc::EACCES | libc::EOPNOTSUPP | libc::ENOSYS | libc::EINVAL) => Err(HostError::Lasting(
            format!("{text}; allow that on the storage (NFS needs no_root_squash), or give the volume no mount group"),
        )),
        _ => Err(HostError::Passing(text)),
    }
}

fn change(top: &Path, gid: u32) -> io::Result<()> {
    let dir = File::options().read(true).custom_flags(libc::O_DIRECTORY).open(top)?;
    let found = dir.metadata()?;
    if found.gid() != gid {
        fchown(&dir, None, Some(gid))?;
    }
    if found.mode() & GROUP_BITS != GROUP_BITS {
        dir.set_permissions(Permissions::from_mode(found.mode() & 0o7777 | GROUP_BITS))?;
    }
    Ok(())
}
