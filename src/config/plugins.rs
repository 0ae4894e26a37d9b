//! The `[plugins.NAME]` and `[local]` tables.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::fields::Fields;
use super::paths::{check_socket, path_from, path_in, resolved};
use super::syntax::{FileError, Node};
use crate::limits;
use crate::model::{PluginConfig, PluginName};

pub const LOCAL_KEYS: &[&str] = &["enabled", "dir", "timeout", "max_calls"];
const POOL_KEYS: &[&str] = &["local_dir", "timeout", "max_calls"];
const KEYS: &[&str] = &[
    "socket",
    "controller_socket",
    "node_socket",
    "timeout",
    "probe_interval",
    "max_calls",
    "node_local",
    "extra_create_metadata",
    "mount_dir",
    "plugin_mount_dir",
    "local_dir",
];

const TIMEOUT: Duration = Duration::from_secs(120);
/// A clone or snapshot copies a whole image, on disks that may be slow.
const LOCAL_TIMEOUT: Duration = Duration::from_secs(3600);
const PROBE_INTERVAL: Duration = Duration::from_secs(10);
const MAX_CALLS: usize = 8;

/// Where the built-in plugin keeps its data, and where it listens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalConfig {
    pub dir: PathBuf,
    pub socket: PathBuf,
}

/// A plugin without sockets, with the keys that both tables have.
fn common(name: PluginName, fields: Fields, timeout: Duration, run_dir: &Path) -> Result<PluginConfig, FileError> {
    let mount_dir = run_dir.join("plugins").join(name.as_str());
    Ok(PluginConfig {
        name,
        controller_socket: None,
        node_socket: None,
        timeout: fields.duration("timeout", limits::SHORTEST_TIMEOUT, timeout)?,
        probe_interval: fields.duration("probe_interval", limits::SHORTEST_TIMEOUT, PROBE_INTERVAL)?,
        max_calls: fields.get("max_calls").map_or(Ok(MAX_CALLS), |node| node.count(limits::CALLS_PER_PLUGIN))?,
        node_local: fields.flag("node_local", false)?,
        extra_create_metadata: fields.flag("extra_create_metadata", false)?,
        plugin_mount_dir: mount_dir.clone(),
        mount_dir,
        local_dir: None,
    })
}

pub fn built_in(
    name: PluginName,
    fields: Fields,
    local: &LocalConfig,
    run_dir: &Path,
) -> Result<PluginConfig, FileError> {
    Ok(PluginConfig {
        controller_socket: Some(local.socket.clone()),
        node_socket: Some(local.socket.clone()),
        node_local: true,
        local_dir: Some(local.dir.clone()),
        ..common(name, fields, LOCAL_TIMEOUT, run_dir)?
    })
}

pub fn plugin(table: &Node, base: &Path, run_dir: &Path) -> Result<PluginConfig, FileError> {
    if table.text().is_ok() {
        return Err(table.fault("each plugin needs a table of its own, as in [plugins.san]"));
    }
    let fields = table.fields(KEYS)?;
    if let Some(dir) = path_in(fields.get("local_dir"), base)? {
        return pool(table, dir, run_dir);
    }
    let mut plugin = common(table.name()?, fields, TIMEOUT, run_dir)?;

    let socket = |key| fields.get(key).map(|node| socket(node, base)).transpose();
    (plugin.controller_socket, plugin.node_socket) = match (
        socket("socket")?,
        socket("controller_socket")?,
        socket("node_socket")?,
    ) {
        (None, None, None) => return Err(table.fault(
            "needs socket, or controller_socket and/or node_socket; or local_dir, for a pool of the built-in plugin",
        )),
        (None, controller, node) => (controller, node),
        (both, None, None) => (both.clone(), both),
        _ => return Err(table.fault("socket serves both services; leave out controller_socket and node_socket")),
    };

    if let Some(dir) = path_in(fields.get("mount_dir"), base)? {
        plugin.mount_dir = resolved(&dir);
        plugin.plugin_mount_dir = plugin.mount_dir.clone();
    }
    if let Some(node) = fields.get("plugin_mount_dir") {
        plugin.plugin_mount_dir = path_from(node, node.text()?, Path::new(""))?;
        if !plugin.plugin_mount_dir.is_absolute() || plugin.plugin_mount_dir.iter().any(|part| part == "..") {
            return Err(node.fault("write the absolute path that the plugin sees, without `..`"));
        }
    }
    Ok(plugin)
}

/// A further instance of the built-in plugin.
fn pool(table: &Node, dir: PathBuf, run_dir: &Path) -> Result<PluginConfig, FileError> {
    let name: PluginName = table.name()?;
    if name == PluginName::local() {
        return Err(table.fault("the pool of this name is set up in [local], with the key dir"));
    }
    let socket = run_dir.join(format!("local-{name}.sock"));
    check_socket(&table.key, table.line, &socket)?;
    built_in(name, table.fields(POOL_KEYS)?, &LocalConfig { dir, socket }, run_dir)
}

fn socket(node: &Node, base: &Path) -> Result<PathBuf, FileError> {
    let text = node.text()?.trim();
    let path = match text.split_once(':') {
        Some((scheme, path)) if scheme.eq_ignore_ascii_case("unix") => path.strip_prefix("//").unwrap_or(path),
        Some((_, rest)) if rest.starts_with("//") || !text.contains('/') && rest.parse::<u16>().is_ok() => {
            return Err(node.fault("CSI plugins listen on unix sockets only; write a path or unix:///PATH"));
        }
        _ => text,
    };
    if path != text && !path.starts_with('/') {
        return Err(node.fault("a unix:// address needs an absolute path, so three slashes: unix:///PATH"));
    }
    let path = path_from(node, path, base)?;
    check_socket(&node.key, node.line, &path).map(|()| path)
}
