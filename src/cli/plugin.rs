//! `berth plugin`.

use std::path::Path;
use std::time::Duration;

use super::grammar::{Param, Verb};
use super::output;
use super::spec::PARAM;
use super::table::{Listing, Table, pairs, text, yes_no};
use super::{Invocation, Outcome};
use crate::agent;
use crate::api::{Error, rpc};
use crate::limits;
use crate::model::{PluginState, check_map, format_duration, format_size, parse_segments};
use crate::proto::berth as pb;

const NAME: Param = Param::operand("NAME", "The plugin");
const TOPOLOGY: Param = Param::value("topology", "K=V,K=V", "The place to ask about");
const ENDPOINT: Param = Param::value("endpoint", "PATH", "The socket to listen on").required(true);
const DIR: Param = Param::value("dir", "DIR", "Where the volumes' data is kept").required(true);

pub const PLUGIN: Verb = Verb::family(
    "plugin",
    "Show plugins, or serve the built-in one",
    &[
        Verb::new("ls", "List this node's plugins", list).help("Examples:\n  berth plugin ls"),
        Verb::new("inspect", "Show a plugin and its capabilities", inspect)
            .params(&[&[NAME]])
            .help("Examples:\n  berth plugin inspect local"),
        Verb::new("capacity", "Ask a plugin how much room it has", capacity)
            .params(&[&[NAME, PARAM, TOPOLOGY]])
            .help("Examples:\n  berth plugin capacity san --param pool=tank"),
        Verb::new("serve-local", "Serve the built-in plugin alone, for any CSI caller", serve_local)
            .params(&[&[ENDPOINT, DIR]])
            .help("Examples:\n  berth plugin serve-local --endpoint /run/csi/local.sock --dir /srv/volumes"),
    ],
);

pub const HEADER: &[&str] = &["PLUGIN", "STATE", "DRIVER", "VERSION", "REASON"];

pub fn row(table: &mut Table, plugin: &pb::Plugin) {
    table.row(&[&plugin.name, &plugin.state, text(&plugin.driver), text(&plugin.version), text(&plugin.reason)]);
}

fn list(given: &Invocation) -> Outcome {
    Listing::new(given, HEADER).finish_with(&given.get(rpc::LIST_PLUGINS, pb::Wait::new())?.plugins, row)
}

fn inspect(given: &Invocation) -> Outcome {
    let name = given.name(&NAME)?;
    let plugins = given.get(rpc::LIST_PLUGINS, pb::Wait::new())?.plugins;
    let unknown = || Error::refused(format!("there is no plugin {name}; `berth plugin ls` lists them"));
    let mut plugin = plugins.iter().find(|plugin| plugin.name == name).ok_or_else(unknown)?.clone();
    if let Err(error) = add_space(given, &mut plugin) {
        output::note(&format!("its space is not known: {error}"));
    }
    given.show(&plugin, |plugin| {
        Table::default()
            .field("Name", &plugin.name)
            .field("State", &plugin.state)
            .field("Reason", text(&plugin.reason))
            .field("Driver", text(&plugin.driver))
            .field("Version", text(&plugin.version))
            .field("Controller socket", text(&plugin.controller_socket))
            .field("Node socket", text(&plugin.node_socket))
            .field("Node-local", yes_no(plugin.node_local))
            .field("Timeout", &format_duration(Duration::from_millis(plugin.timeout_ms)))
            .field("Calls at once", &plugin.max_calls.to_string())
            .field("Node ID", text(&plugin.node_id))
            .field("Volumes per node", &plugin.max_volumes.map(|limit| limit.to_string()).unwrap_or_default())
            .field("Topology", &pairs(&plugin.topology))
            .field("Plugin can", &plugin.plugin_capabilities.join(", "))
            .field("Controller can", &plugin.controller_capabilities.join(", "))
            .field("Node can", &plugin.node_capabilities.join(", "))
            .field("Data directory", text(&plugin.local_dir))
            .render()
            + &plugin.space.as_ref().map(describe_space).unwrap_or_default()
    })
}

/// Does nothing unless it is a pool of the built-in plugin, and ready.
pub fn add_space(given: &Invocation, plugin: &mut pb::Plugin) -> Result<(), Error> {
    if plugin.local_dir.is_some() && plugin.state == PluginState::Ready.as_str() {
        let request = pb::NameRequest { name: plugin.name.clone(), ..Default::default() };
        plugin.space = Some(given.query(rpc::GET_POOL_SPACE, request)?).into();
    }
    Ok(())
}

fn describe_space(space: &pb::PoolSpace) -> String {
    let [free, reserved, promised, unallocated] =
        [space.free_bytes, space.reserved_bytes, space.promised_bytes, space.promised_unallocated_bytes]
            .map(format_size);
    let fits = space.promised_unallocated_bytes <= space.free_bytes;
    Table::default()
        .field("Disk size", &format_size(space.total_bytes))
        .field("Used", &format_size(space.used_bytes))
        .field("Free", &format!("{free}, of which {reserved} is kept in reserve"))
        .field("Volumes hold", &format_size(space.volume_bytes))
        .field("Snapshots hold", &format_size(space.snapshot_bytes))
        .field(
            "Promised",
            &format!(
                "{promised} to thin volumes, which may yet take {unallocated}{}",
                if fits { "" } else { ": more than is free" }
            ),
        )
        .section()
}

fn capacity(given: &Invocation) -> Outcome {
    let request = pb::CapacityRequest {
        plugin: given.name(&NAME)?,
        params: given.pairs(&PARAM)?,
        topology: given.parsed(&TOPOLOGY, parse_segments)?.pop().unwrap_or_default(),
        ..Default::default()
    };
    check_map("params", &request.params)?;
    given.show(&given.query(rpc::GET_CAPACITY, request)?, |capacity| {
        Table::default()
            .field("Available", &format_size(capacity.available_bytes))
            .field("Largest volume", &capacity.max_volume_bytes.map(format_size).unwrap_or_default())
            .field("Smallest volume", &capacity.min_volume_bytes.map(format_size).unwrap_or_default())
            .render()
    })
}

fn serve_local(given: &Invocation) -> Outcome {
    let absolute = |param: &Param, path: &Path| {
        std::path::absolute(path).map_err(|error| Error::invalid(format!("{}: {error}", param.label())))
    };
    let endpoint = given.text(&ENDPOINT)?.unwrap_or_default();
    let endpoint = absolute(&ENDPOINT, Path::new(endpoint.strip_prefix("unix://").unwrap_or(&endpoint)))?;
    if endpoint.as_os_str().len() > limits::SOCKET_PATH_BYTES {
        let limit = limits::SOCKET_PATH_BYTES;
        return Err(Error::invalid(format!("--endpoint: the path of a unix socket has at most {limit} bytes")).into());
    }
    let dir = absolute(&DIR, given.path(&DIR).unwrap_or(Path::new("")))?;
    Ok(agent::serve_local(endpoint, dir).map_err(Error::refused)?)
}
