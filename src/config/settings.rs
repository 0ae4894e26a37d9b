//! The agent's config: finding the file, its top-level keys, and the checks across tables.

use std::env;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::api::{ReadOnlySocket, read_only_socket};
use super::cluster::{ClusterConfig, cluster};
use super::docker;
use super::fields::Fields;
use super::files::read_file;
use super::health::health;
use super::paths::{Defaults, Place, check_socket, path_in, resolved, suffixed};
use super::plugins::{LOCAL_KEYS, LocalConfig, built_in, plugin};
use super::syntax::{FileError, Node, decode, read_toml};
use crate::limits;
use crate::model::{HealthConfig, Invalid, NodeName, PluginConfig, PluginName};

const KEYS: &[&str] = &[
    "node",
    "state_dir",
    "run_dir",
    "secrets_dir",
    "volumes_dir",
    "hooks_dir",
    "hook_timeout",
    "name_prefix",
    "local",
    "plugins",
    "cluster",
    "docker",
    "health",
    "api",
];

const HOOK_TIMEOUT: Duration = Duration::from_secs(120);
const SOCKET: &str = "berth.sock";

/// Checked, with every default filled in. All paths are absolute.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    /// `None` if it is all defaults.
    pub file: Option<PathBuf>,
    pub node: Option<NodeName>,
    pub state_dir: PathBuf,
    /// Free of symbolic links, as each plugin's `mount_dir` is, so that paths under it match the mount table.
    pub run_dir: PathBuf,
    pub secrets_dir: PathBuf,
    pub volumes_dir: PathBuf,
    pub hooks_dir: PathBuf,
    pub hook_timeout: Duration,
    pub name_prefix: Option<String>,
    pub local: Option<LocalConfig>,
    /// With the built-in one, if it is enabled.
    pub plugins: Vec<PluginConfig>,
    pub cluster: Option<ClusterConfig>,
    pub docker_socket: Option<PathBuf>,
    pub health: HealthConfig,
    pub read_only_socket: Option<ReadOnlySocket>,
}

impl Config {
    pub fn socket(&self) -> PathBuf {
        self.run_dir.join(SOCKET)
    }

    /// Holds the paths that consumers are given.
    pub fn claims_dir(&self) -> PathBuf {
        self.run_dir.join("mounts")
    }
}

/// Where an agent with the default `run_dir` listens.
pub fn default_socket() -> PathBuf {
    Defaults::for_this_user().run.join(SOCKET)
}

/// Reads `path`, else `$BERTH_CONFIG`, else the user's or the system's `berth.toml` if there is one.
pub fn load(path: Option<&Path>) -> Result<Config, Invalid> {
    let defaults = Defaults::for_this_user();
    // A file that is there but cannot be read must be an error, or the agent would start on an empty state.
    let is_there = |file: &PathBuf| !file.symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound);
    let file = path
        .map(PathBuf::from)
        .or_else(|| env::var_os("BERTH_CONFIG").filter(|name| !name.is_empty()).map(PathBuf::from))
        .or_else(|| {
            [&defaults, &Defaults::system()].map(|dirs| dirs.config.join("berth.toml")).into_iter().find(is_there)
        });
    let Some(file) = file else {
        return parse(None, b"", &defaults).map_err(|fault| fault.in_file("the default config"));
    };
    let bytes = read_file(&file)?;
    let name = file.to_string_lossy();
    let absolute = std::path::absolute(&file).map_err(|error| FileError::new(0, error.to_string()).in_file(&name))?;
    parse(Some(absolute), &bytes, &defaults).map_err(|fault| fault.in_file(&name))
}

pub(super) fn parse(file: Option<PathBuf>, bytes: &[u8], defaults: &Defaults) -> Result<Config, FileError> {
    let root = read_toml(&decode(bytes)?)?;
    let top = root.fields(KEYS)?;
    let local_table = top.get("local").map_or(Ok(Fields::default()), |table| table.fields(LOCAL_KEYS))?;
    let base = resolved(file.as_deref().and_then(Path::parent).unwrap_or(Path::new("/")));
    let dir = |key, default: PathBuf| path_in(top.get(key), &base).map(|path| path.unwrap_or(default));
    let state_dir = dir("state_dir", defaults.state.clone())?;
    let run_dir = resolved(&dir("run_dir", defaults.run.clone())?);

    let local = LocalConfig {
        dir: path_in(local_table.get("dir"), &base)?.unwrap_or_else(|| suffixed(&state_dir, "-data")),
        socket: run_dir.join("local.sock"),
    };
    let local_plugin = built_in(PluginName::local(), local_table, &local, &run_dir)?;
    let local = local_table.flag("enabled", true)?.then_some(local);
    let mut plugins = Vec::from_iter(local.is_some().then_some(local_plugin));
    for table in top.entries("plugins")? {
        if plugins.len() == limits::PLUGINS {
            return Err(table.fault(&format!("an agent can have {} plugins", limits::PLUGINS)));
        }
        if table.key == "local" && local.is_some() {
            return Err(table.fault("the built-in plugin has this name; choose another, or disable it in [local]"));
        }
        plugins.push(plugin(table, &base, &run_dir)?);
    }

    let sockets = [run_dir.join(SOCKET), run_dir.join("local.sock")];
    let api = top.get("api").map(|table| read_only_socket(table, &base, &sockets));
    let config = Config {
        health: top.get("health").map(health).transpose()?.unwrap_or_default(),
        read_only_socket: api.transpose()?.flatten(),
        node: top.get("node").map(Node::parse).transpose()?,
        secrets_dir: dir("secrets_dir", state_dir.join("secrets"))?,
        volumes_dir: dir("volumes_dir", defaults.config.join("volumes.d"))?,
        hooks_dir: dir("hooks_dir", defaults.config.join("hooks"))?,
        hook_timeout: top.duration("hook_timeout", limits::SHORTEST_TIMEOUT, HOOK_TIMEOUT)?,
        name_prefix: top.get("name_prefix").map(name_prefix).transpose()?,
        cluster: top.get("cluster").map(|table| cluster(table, &base)).transpose()?,
        docker_socket: top.get("docker").map_or(Ok(None), |table| docker::socket(table, &base))?,
        file,
        state_dir,
        run_dir,
        local,
        plugins,
    };
    check_socket("run_dir", top.get("run_dir").map_or(0, |node| node.line), &config.socket())?;
    check_layout(&config, top, local_table).map(|()| config)
}

/// An empty prefix is refused: a template that lost its serial number would make appliances share volumes.
fn name_prefix(node: &Node) -> Result<String, FileError> {
    let (text, limit) = (node.text()?.trim(), limits::NAME_PREFIX_BYTES);
    if (1..=limit).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
    {
        return Ok(text.into());
    }
    Err(node.fault(&format!("use 1 to {limit} of A-Z a-z 0-9 _ -, or leave the key out")))
}

/// Wiping one directory (a reboot, a factory reset) must not reach another, and none may lie among mounts.
fn check_layout(config: &Config, top: Fields, local_table: Fields) -> Result<(), FileError> {
    let place = |key, path| Place::new(key, top.get(key), path);
    let run = place("run_dir", &config.run_dir);
    let mut lasting = vec![place("state_dir", &config.state_dir)];
    if let Some(local) = &config.local {
        lasting.push(Place::new("the dir of [local]", local_table.get("dir"), &local.dir));
    }
    let tables = top.entries("plugins")?;
    for plugin in &config.plugins {
        if let (Some(table), Some(dir)) =
            (tables.iter().find(|table| table.key == plugin.name.as_str()), &plugin.local_dir)
        {
            lasting.push(Place::new(&format!("the local_dir of {}", plugin.name), Some(table), dir));
        }
    }
    for (index, place) in lasting.iter().enumerate() {
        lasting.iter().take(index).chain([&run]).try_for_each(|other| place.check_apart(other))?;
    }

    let inputs = [
        place("secrets_dir", &config.secrets_dir),
        place("volumes_dir", &config.volumes_dir),
        place("hooks_dir", &config.hooks_dir),
    ];
    let mut trees = vec![Place::new("the directory of claims", top.get("run_dir"), &config.claims_dir())];
    for plugin in &config.plugins {
        let table = tables.iter().find(|table| table.key == plugin.name.as_str());
        let tree = Place::new(&format!("the mount_dir of {}", plugin.name), table, &plugin.mount_dir);
        lasting.iter().chain(&trees).try_for_each(|other| tree.check_apart(other))?;
        trees.push(tree);
    }
    inputs.iter().try_for_each(|input| trees.iter().try_for_each(|tree| input.check_outside(tree)))
}
