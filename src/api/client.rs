//! The client that other Rust programs use.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::connection::Connection;
use super::error::Error;
use super::rpc::{self, Rpc, Timed};
use super::waiting::Waiting;
use crate::proto::berth as pb;
use crate::{config, limits};

/// A blocking client of a running agent. Threads may share one.
///
/// Each method returns when its work is done, and may be repeated: the same request again succeeds with the same
/// result. After [`ErrorKind::NoAgent`](crate::ErrorKind::NoAgent), connect anew.
///
/// ```no_run
/// use berth::{Client, MountOptions, NewVolume};
///
/// let berth = Client::connect(Client::default_socket())?;
/// berth.create_volume("db", &NewVolume { size_bytes: Some(1 << 30), ..NewVolume::default() })?;
/// let path = berth.mount("db", "postgres", &MountOptions::default())?;
/// # Ok::<(), berth::Error>(())
/// ```
pub struct Client {
    connection: Connection,
    timeout: Duration,
}

/// What to make a volume with. The default is the plugin's usual size, on the built-in plugin, for one consumer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NewVolume {
    /// The plugin's name in the agent's config.
    pub plugin: Option<String>,
    /// The least size; a plugin may give more.
    pub size_bytes: Option<u64>,
    /// Which consumers may use it at once: `none`, `readonly`, `onewriter` or `all`.
    pub sharing: Option<String>,
    /// A device instead of a filesystem.
    pub block: bool,
    /// Such as `xfs`.
    pub fs_type: Option<String>,
    /// Passed to the plugin as they are.
    pub params: BTreeMap<String, String>,
    /// For each key that the plugin expects, the name of a stored secret.
    pub secrets: BTreeMap<String, String>,
    /// Lets `group:NAME` stand for this volume.
    pub group: Option<String>,
    /// For the caller's own use.
    pub labels: BTreeMap<String, String>,
}

/// How to mount a volume. The default is for writing, at a path of the agent's choice, and without waiting in line.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MountOptions {
    /// The consumer cannot write.
    pub read_only: bool,
    /// An absolute path that is empty or absent.
    pub at: Option<PathBuf>,
    /// Wait for other consumers to let go, instead of failing.
    pub queue: bool,
}

/// One entry of [`Client::volumes`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct VolumeInfo {
    /// The name that it was created with.
    pub name: String,
    /// The plugin that provides it.
    pub plugin: String,
    /// `creating`, `ready`, `failed` or `deleting`.
    pub state: String,
    /// Zero if the plugin has not said.
    pub size_bytes: u64,
    /// As it was created with, or updated to.
    pub labels: BTreeMap<String, String>,
    /// Those that have a claim on it.
    pub consumers: Vec<String>,
    /// The last failure of the step that it is at.
    pub error: Option<String>,
}

impl Client {
    /// `$BERTH_SOCKET`, or else where an agent with the default `run_dir` listens.
    pub fn default_socket() -> PathBuf {
        std::env::var_os("BERTH_SOCKET").filter(|path| !path.is_empty()).map_or_else(config::default_socket, Into::into)
    }

    /// Fails at once if no agent listens on `socket`.
    pub fn connect(socket: impl AsRef<Path>) -> Result<Self, Error> {
        Ok(Self { connection: Connection::open(socket.as_ref())?, timeout: limits::CHANGE_TIMEOUT })
    }

    /// How long each method waits, in place of five minutes. The agent carries on with work that takes longer.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(limits::DURATION), ..self }
    }

    /// Creates a volume. If one of that name exists, it must have been created alike.
    pub fn create_volume(&self, name: &str, volume: &NewVolume) -> Result<(), Error> {
        let NewVolume { plugin, size_bytes, sharing, block, fs_type, params, secrets, group, labels } = volume.clone();
        let spec = pb::VolumeSpec {
            plugin,
            size_bytes,
            sharing,
            block,
            fs_type,
            params,
            secrets,
            group,
            labels,
            ..Default::default()
        };
        let request = pb::CreateVolumeRequest { name: name.into(), spec: Some(spec).into(), ..Default::default() };
        self.change(rpc::CREATE_VOLUME, request).map(drop)
    }

    /// Claims `source`, a volume's name or `group:NAME`, and gives its path. The claim outlasts reboots.
    pub fn mount(&self, source: &str, consumer: &str, options: &MountOptions) -> Result<PathBuf, Error> {
        let not_text = || Error::invalid("a mount point must be UTF-8 text".into());
        let at = options.at.as_ref().map(|at| at.to_str().map(str::to_owned).ok_or_else(not_text)).transpose()?;
        let sources = vec![pb::Source { name: source.into(), read_only: options.read_only, at, ..Default::default() }];
        let request =
            pb::MountRequest { consumer: consumer.into(), sources, queue: options.queue, ..Default::default() };
        let path = self.change(rpc::MOUNT, request)?.claims.into_iter().next().and_then(|claim| claim.path);
        path.map(PathBuf::from)
            .ok_or_else(|| Error::refused(format!("{source} was released as soon as it was mounted")))
    }

    /// Releases the consumer's claim on a volume. It must have closed its files there.
    pub fn unmount(&self, volume: &str, consumer: &str) -> Result<(), Error> {
        let request =
            pb::UnmountRequest { consumer: consumer.into(), volumes: vec![volume.into()], ..Default::default() };
        self.change(rpc::UNMOUNT, request).map(drop)
    }

    /// Deletes a volume and its data. It is refused while the volume is claimed.
    pub fn remove_volume(&self, name: &str) -> Result<(), Error> {
        self.change(rpc::DELETE_VOLUME, pb::NameRequest { name: name.into(), ..Default::default() }).map(drop)
    }

    /// Every volume, in order of name.
    pub fn volumes(&self) -> Result<Vec<VolumeInfo>, Error> {
        let mut all = Vec::new();
        for page in self.connection.pages(rpc::LIST_VOLUMES, pb::ListRequest::new(), self.timeout) {
            all.extend(page?.volumes.into_iter().map(|volume| VolumeInfo {
                name: volume.name,
                plugin: volume.plugin,
                state: volume.state,
                size_bytes: volume.size_bytes,
                labels: volume.labels,
                consumers: volume.claims.into_iter().map(|claim| claim.consumer).collect(),
                error: volume.error.as_ref().map(ToString::to_string),
            }));
        }
        Ok(all)
    }

    fn change<Q: Timed>(&self, rpc: Rpc<Q, pb::Operation>, request: Q) -> Result<pb::Operation, Error> {
        let waiting = Waiting { timeout: self.timeout, slice: limits::WAIT_SLICE, no_wait: false, watcher: &() };
        waiting.change(&self.connection, rpc, request)
    }
}
