//! The socket, and the threads that serve it.

use std::fs::{self, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::agent::Agent;
use super::connections::Connections;
use super::mounts::Mounts;
use super::session::Session;
use super::volumes::Volumes;
use crate::api::{Gateway, SocketFile, clear_socket};
use crate::host::{Secrets, make_dirs};
use crate::limits;
use crate::model::NodeName;

pub struct Setup {
    pub socket: PathBuf,
    pub gateway: Arc<dyn Gateway>,
    pub secrets: Arc<Secrets>,
    pub node: NodeName,
    pub boot: String,
    /// False in a cluster, where they have yet to come from etcd.
    pub has_records: bool,
}

/// Dropping it removes the socket, and lets the answers leave that are on their way.
pub struct Server {
    connections: Arc<Connections>,
    _socket_file: SocketFile,
}

impl Drop for Server {
    fn drop(&mut self) {
        self.connections.await_last_answers(limits::LAST_ANSWERS);
    }
}

/// The socket refuses connections until Get can be answered from the records.
pub fn serve(setup: Setup) -> Result<Server, String> {
    let path = setup.socket.clone();
    start(setup).map_err(|error| format!("cannot listen on {}, the socket of [docker]: {error}", path.display()))
}

fn start(setup: Setup) -> io::Result<Server> {
    let (socket, socket_file) = bind(&setup.socket)?;
    if setup.has_records {
        listen(&socket)?;
    }
    let agent = Agent(setup.gateway);
    let volumes = Arc::new(Volumes::new(agent.clone(), setup.secrets));
    let mounts = Arc::new(Mounts::new(agent, setup.node, setup.boot));
    let connections = Arc::new(Connections::default());
    let (debtor, admitted) = (mounts.clone(), connections.clone());
    spawn("docker-debts", Box::new(move || debtor.settle_debts()))?;
    let serve = move || {
        while mounts.recover().is_err() {
            thread::sleep(limits::OVERLOAD_PAUSE);
        }
        match listen(&socket) {
            Ok(()) => accept(&socket.into(), &admitted, &volumes, &mounts),
            Err(error) => log::error!("docker: cannot listen on {}: {error}", setup.socket.display()),
        }
    };
    spawn("docker", Box::new(serve))?;
    Ok(Server { connections, _socket_file: socket_file })
}

/// Nobody can connect before `listen`, so the mode is in place in time.
fn bind(path: &Path) -> io::Result<(OwnedFd, SocketFile)> {
    path.parent().map_or(Ok(()), make_dirs)?;
    clear_socket(path)?;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    rustix::net::bind(&socket, &SocketAddrUnix::new(path)?)?;
    let socket_file = SocketFile::at(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    Ok((socket, socket_file))
}

fn listen(socket: &OwnedFd) -> io::Result<()> {
    Ok(rustix::net::listen(socket, libc::SOMAXCONN)?)
}

fn accept(listener: &UnixListener, connections: &Arc<Connections>, volumes: &Arc<Volumes>, mounts: &Arc<Mounts>) {
    for stream in listener.incoming() {
        let started = stream.and_then(|stream| {
            let (connection, volumes, mounts) = (connections.admit(stream), volumes.clone(), mounts.clone());
            spawn("docker-call", Box::new(move || Session::new(&connection, &volumes, &mounts).run()))
        });
        if let Err(error) = started {
            log::warn!("docker: cannot take a connection: {error}");
            thread::sleep(limits::OVERLOAD_PAUSE);
        }
    }
}

fn spawn(name: &str, job: Box<dyn FnOnce() + Send>) -> io::Result<()> {
    thread::Builder::new().name(name.into()).stack_size(limits::WORKER_STACK_BYTES).spawn(job).map(drop)
}
