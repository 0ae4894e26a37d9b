//! Runs the built-in plugin: inside the agent, or by itself for any other CSI caller.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use grpcio::Environment;
use signal_hook::consts::{SIGINT, SIGTERM};

use super::inbox::{Inbox, Message};
use super::notify::Notifier;
use super::process;
use crate::config::LocalConfig;
use crate::engine::Input;
use crate::local::{self, Options};
use crate::model::{Cause, Code, Failure, Id, Identity, Op, PluginName, Task, Work, WorkEvent};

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

/// The plugin is started by its first handshake, on a thread of its own. So a slow data disk delays nothing else, and
/// a start that fails shows as the plugin's reason for waiting and is tried again like any handshake.
pub struct BuiltIn {
    grpc: Arc<Environment>,
    inbox: Inbox,
    pub config: Option<LocalConfig>,
    pub server: Option<local::Server>,
}

impl BuiltIn {
    pub fn new(grpc: Arc<Environment>, config: Option<LocalConfig>, inbox: Inbox) -> Self {
        Self { grpc, inbox, config, server: None }
    }

    pub fn must_start_for(&self, plugin: &PluginName) -> bool {
        self.server.is_none() && self.config.is_some() && *plugin == PluginName::local()
    }

    /// The data directory, if `work` goes to this plugin.
    pub fn dir_for(&self, work: &Work) -> Option<&Path> {
        let plugin = match work {
            Work::Handshake(plugin) | Work::Probe(plugin) => plugin,
            Work::Call(call) => &call.plugin,
            _ => return None,
        };
        self.config.as_ref().filter(|_| *plugin == PluginName::local()).map(|config| &*config.dir)
    }

    /// Ends in [`Message::LocalStarted`], or in the failure of `handshake`.
    pub fn start(&self, identity: &Identity, handshake: Task) {
        let Some(LocalConfig { dir, socket }) = self.config.clone() else { return };
        let (grpc, inbox, task) = (self.grpc.clone(), self.inbox.clone(), handshake.id);
        let (node_id, marker) = (identity.node.to_string(), identity.data_marker.clone());
        let failed = move |reason| {
            let failure = Failure::new(Op::GetPluginInfo, Code::Unavailable, Cause::Local, reason);
            Message::Input(Input::Work(WorkEvent::Finished { task, outcome: Err(failure) }))
        };
        let spawned = super::spawn("local-start", move || {
            let identity = marker.map(local::Identity::Expect).map_or_else(first_use, Ok);
            let server =
                identity.and_then(|identity| local::serve(grpc, Options { endpoint: socket, dir, node_id, identity }));
            inbox.send(server.map_or_else(failed, |server| Message::LocalStarted(server, handshake)));
        });
        if let Err(reason) = spawned {
            self.inbox.send(failed(reason));
        }
    }

    pub fn marker(&self) -> Option<String> {
        self.server.as_ref()?.marker()
    }

    pub fn stop(self) {
        self.server.into_iter().for_each(local::Server::stop);
    }
}
