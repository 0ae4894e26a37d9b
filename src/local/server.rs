//! Starts the plugin on its socket, and stops it.

use std::fmt::Write;
use std::fs::{self, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::thread;

use grpcio::{Environment, ServerBuilder, ServerCredentials};

use super::access::{Rights, WHY_DIRECTORIES};
use super::fault::{self, Context, fault};
use super::marker::Identity;
use super::plugin::Plugin;
use super::service;
use crate::limits::SOCKET_PATH_BYTES;

/// Calls that gRPC can hand over at once; the rest wait in it. Its default of 1,024 costs memory and start-up time.
const REQUEST_SLOTS: usize = 8;

pub struct Options {
    pub endpoint: PathBuf,
    pub dir: PathBuf,
    pub node_id: String,
    pub identity: Identity,
}

/// The running plugin. Drop it before the process exits: that thaws any volume frozen for a copy. Mounts stay.
pub struct Server {
    plugin: Arc<Plugin>,
    _grpc: grpcio::Server,
}

/// Fails only over the socket. Trouble with the data directory is for `Probe` to report, and may pass.
pub fn serve(env: Arc<Environment>, options: Options) -> Result<Server, String> {
    start(env, options).map_err(|fault| fault.message)
}

fn start(env: Arc<Environment>, Options { endpoint, dir, node_id, identity }: Options) -> fault::Result<Server> {
    let plugin = Arc::new(Plugin::new(path::absolute(&dir).context("resolve", &dir)?, node_id, identity));
    let endpoint = path::absolute(&endpoint).context("resolve", &endpoint)?;
    make_way(&endpoint)?;
    let builder = ServerBuilder::new(env).requests_slot_per_cq(REQUEST_SLOTS).register_service(service::build(&plugin));
    let mut grpc = builder.build().map_err(|error| fault!(INTERNAL, "cannot start the built-in plugin: {error}"))?;
    grpc.add_listening_port(address(&endpoint), ServerCredentials::insecure())
        .map_err(|_| fault!(INTERNAL, "cannot listen on {}; is its directory writable?", endpoint.display()))?;
    fs::set_permissions(&endpoint, Permissions::from_mode(0o600)).context("protect", &endpoint)?;

    // Now, so that the caller can remember a new marker at once.
    if let Err(fault) = plugin.verify() {
        log::warn!("local: {}", fault.message);
    }
    grpc.start();
    // Thaws and sweeps after a crash. Should this fail, the first call does it.
    let recovering = Arc::clone(&plugin);
    let _ = thread::Builder::new().name("local".into()).spawn(move || {
        if recovering.rights() != Rights::Images {
            log::warn!("local: {WHY_DIRECTORIES}: sizes are not enforced, and there are no block volumes");
        }
        drop(recovering.enter());
    });
    Ok(Server { plugin, _grpc: grpc })
}

impl Server {
    /// The token in the data directory's marker, once there is one. Pass it as `Identity::Expect` from then on.
    pub fn marker(&self) -> Option<String> {
        self.plugin.marker()
    }

    /// For a process that is about to exit: thaws as dropping does, but does not wait for calls that may hang.
    pub fn stop(self) {
        self.plugin.freezer.stop();
        std::mem::forget(self);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.plugin.freezer.stop();
    }
}

/// gRPC unlinks any socket at its path, even one in use.
fn make_way(endpoint: &Path) -> fault::Result<()> {
    let problem = match endpoint.symlink_metadata() {
        _ if endpoint.as_os_str().len() > SOCKET_PATH_BYTES => &format!("it is longer than {SOCKET_PATH_BYTES} bytes"),
        Ok(found) if !found.file_type().is_socket() => "something that is not a socket is there",
        Ok(_) if UnixStream::connect(endpoint).is_ok() => "another process is serving there",
        _ => return endpoint.parent().map_or(Ok(()), |dir| fs::create_dir_all(dir).context("create", dir)),
    };
    Err(fault!(INVALID_ARGUMENT, "cannot listen on {}: {problem}", endpoint.display()))
}

/// gRPC reads the address as a URI.
fn address(endpoint: &Path) -> String {
    let mut address = String::from("unix://");
    for &byte in endpoint.as_os_str().as_bytes() {
        if byte.is_ascii_alphanumeric() || b"/-._".contains(&byte) {
            address.push(byte.into());
        } else {
            let _ = write!(address, "%{byte:02X}");
        }
    }
    address
}
