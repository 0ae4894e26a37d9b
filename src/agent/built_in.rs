//! Runs the built-in plugin: inside the agent, or by itself for any other CSI caller.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use grpcio::Environment;
use signal_hook::consts::{SIGINT, SIGTERM};

use super::inbox::{Inbox, Message};
use super::notify::Notifier;
use super::process;
use crate::engine::Input;
use crate::local::{self, Options};
use crate::model::{Cause, Code, Failure, Id, Identity, Op, PluginConfig, PluginName, Task, Work, WorkEvent};

/// Serves until a signal ends the process with status 0. It returns only if it cannot start.
pub fn serve_local(endpoint: PathBuf, dir: PathBuf) -> Result<(), String> {
    process::run(Box::new(move |mut signals| {
        let (node_id, identity) = (process::host_name()?.to_string(), first_use()?);
        let options = Options { endpoint: endpoint.clone(), dir, node_id, identity };
        let server = local::serve(process::grpc_environment(), options)?;
        log::info!("serving CSI on {}", endpoint.display());
        let notifier = Notifier::from_environment();
        notifier.ready();

        signals.forever().find(|signal| [SIGTERM, SIGINT].contains(signal));
        process::exit_soon();
        notifier.stopping();
        server.stop();
        let _ = std::fs::remove_file(endpoint);
        Ok(())
    }))
}

fn first_use() -> Result<local::Identity, String> {
    Ok(local::Identity::Initialise(Id(process::random()?).to_string()))
}

/// Each pool is started by its first handshake, on a thread of its own. So a slow data disk delays nothing else, and
/// a start that fails shows as the plugin's reason for waiting and is tried again like any handshake.
pub struct BuiltIn {
    grpc: Arc<Environment>,
    inbox: Inbox,
    pools: BTreeMap<PluginName, PluginConfig>,
    servers: BTreeMap<PluginName, local::Server>,
}

impl BuiltIn {
    pub fn new(grpc: Arc<Environment>, plugins: &[PluginConfig], inbox: Inbox) -> Self {
        let mut built_in = Self { grpc, inbox, pools: BTreeMap::new(), servers: BTreeMap::new() };
        built_in.configure(plugins);
        built_in
    }

    /// A pool that has left the config runs on unused, so that its calls can end.
    pub fn configure(&mut self, plugins: &[PluginConfig]) {
        let pools = plugins.iter().filter(|plugin| plugin.local_dir.is_some());
        self.pools = pools.map(|pool| (pool.name.clone(), pool.clone())).collect();
    }

    pub fn must_start_for(&self, plugin: &PluginName) -> bool {
        self.pools.contains_key(plugin) && !self.servers.contains_key(plugin)
    }

    /// The data directory of `[local]`, if `work` goes to that pool.
    pub fn dir_for(&self, work: &Work) -> Option<&Path> {
        let plugin = match work {
            Work::Handshake(plugin) | Work::Probe(plugin) => plugin,
            Work::Call(call) => &call.plugin,
            _ => return None,
        };
        self.pools.get(plugin).filter(|_| *plugin == PluginName::local())?.local_dir.as_deref()
    }

    /// Ends in [`Message::LocalStarted`], or in the failure of `handshake`.
    pub fn start(&self, pool: PluginName, identity: &Identity, handshake: Task) {
        let Some(PluginConfig { local_dir: Some(dir), node_socket: Some(endpoint), .. }) =
            self.pools.get(&pool).cloned()
        else {
            return;
        };
        let (grpc, inbox, task) = (self.grpc.clone(), self.inbox.clone(), handshake.id);
        let (node_id, marker) = (identity.node.to_string(), identity.marker_of(&pool).cloned());
        let failed = move |reason| {
            let failure = Failure::new(Op::GetPluginInfo, Code::Unavailable, Cause::Local, reason);
            Message::Input(Input::Work(WorkEvent::Finished { task, outcome: Err(failure) }))
        };
        let spawned = super::spawn("local-start", move || {
            let identity = marker.map(local::Identity::Expect).map_or_else(first_use, Ok);
            let server = identity.and_then(|identity| local::serve(grpc, Options { endpoint, dir, node_id, identity }));
            inbox.send(server.map_or_else(failed, |server| Message::LocalStarted(pool, server, handshake)));
        });
        if let Err(reason) = spawned {
            self.inbox.send(failed(reason));
        }
    }

    pub fn started(&mut self, pool: PluginName, server: local::Server) {
        self.servers.insert(pool, server);
    }

    /// The markers that the identity does not have yet.
    pub fn new_markers(&self, identity: &Identity) -> Vec<(PluginName, String)> {
        let unmarked = self.servers.iter().filter(|(pool, _)| identity.marker_of(pool).is_none());
        unmarked.filter_map(|(pool, server)| Some((pool.clone(), server.marker()?))).collect()
    }

    pub fn stop(self) {
        self.servers.into_values().for_each(local::Server::stop);
    }
}
