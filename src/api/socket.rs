//! Puts the control socket in place, closed to other users from its first instant.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt, chown};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use crate::host::make_dirs;

/// What the clients of a socket may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Full,
    ReadOnly,
}

/// Removes the socket when it is dropped, unless another has taken its place.
pub struct SocketFile {
    path: PathBuf,
    inode: u64,
}

impl SocketFile {
    /// Takes charge of a socket that has just been bound.
    pub fn at(path: &Path) -> io::Result<Self> {
        Ok(Self { path: path.to_owned(), inode: fs::symlink_metadata(path)?.ino() })
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if fs::symlink_metadata(&self.path).is_ok_and(|found| found.ino() == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// Starts `server` on `path`. A read-only socket is open to its `group`.
pub fn listen(
    server: &mut grpcio::Server,
    path: &Path,
    access: Access,
    group: Option<u32>,
) -> Result<SocketFile, String> {
    clear_socket(path)
        .and_then(|()| bind(server, path, access, group))
        .map_err(|error| format!("cannot listen on {}: {error}", path.display()))
}

/// Removes the socket of an agent that was killed, and nothing else.
pub fn clear_socket(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
        Ok(found) if !found.file_type().is_socket() => Err(io::Error::other("it is not a socket; move it away")),
        Ok(_) => match UnixStream::connect(path) {
            Ok(_) => Err(io::Error::other(
                "another agent answers there; stop it, or give this one its own run_dir and sockets",
            )),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => fs::remove_file(path),
            Err(error) => Err(error),
        },
    }
}

/// gRPC leaves the mode to the umask, which all threads share. So it binds where only we can reach, and we move it.
fn bind(server: &mut grpcio::Server, path: &Path, access: Access, group: Option<u32>) -> io::Result<SocketFile> {
    path.parent().map_or(Ok(()), make_dirs)?;
    let private = path.with_file_name(".bind");
    let unborn = private.join("sock");
    let _ = fs::remove_file(&unborn);
    let _ = fs::remove_dir(&private);
    DirBuilder::new().mode(0o700).create(&private)?;
    let bound = server
        .add_listening_port(address(&unborn), grpcio::ServerCredentials::insecure())
        .map_err(|_| io::Error::other("gRPC cannot bind a unix socket in that directory"))
        .and_then(|_| {
            server.start();
            if group.is_some() {
                chown(&unborn, None, group)
                    .map_err(|error| io::Error::other(format!("it cannot be given to read_only_group: {error}")))?;
            }
            fs::set_permissions(&unborn, Permissions::from_mode(if access == Access::Full { 0o600 } else { 0o660 }))?;
            let inode = fs::symlink_metadata(&unborn)?.ino();
            fs::rename(&unborn, path)?;
            Ok(SocketFile { path: path.to_owned(), inode })
        });
    let _ = fs::remove_dir(&private);
    bound
}

/// gRPC decodes percent signs in an address, so they can carry any byte of a path.
fn address(path: &Path) -> String {
    path.as_os_str().as_bytes().iter().fold("unix:".to_owned(), |address, byte| address + &format!("%{byte:02X}"))
}
