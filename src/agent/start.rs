//! Puts the agent together, in an order that touches nothing before the locks are held and the state is verified.

use std::path::PathBuf;
use std::sync::Arc;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::built_in::BuiltIn;
use super::engine_loop::Agent;
use super::etcd::{self, Etcd};
use super::inbox::{Inbox, Message};
use super::inputs::Inputs;
use super::notify::Notifier;
use super::opening::{Opened, open_unless_stale};
use super::process;
use crate::api::{self, Backend, EventLog};
use crate::config::Config;
use crate::csi::{self, CallMetrics, Plugins};
use crate::engine::{ClusterSetup, Engine, Input, Setup};
use crate::host::{Host, HostOptions, ResourceLimits, Secrets, Sink};
use crate::model::Record;

/// Runs the agent. It returns only if it cannot start; a stop ends the process with status 0.
pub fn run(config: Config) -> Result<(), String> {
    process::run(Box::new(move |signals| serve(config, signals)))
}

fn serve(config: Config, signals: Signals) -> Result<(), String> {
    let started = csi::start_of_time();
    let resources = ResourceLimits::current();
    resources.shortage().inspect(|shortage| log::warn!("{shortage}"));
    let (inbox, messages) = Inbox::new(resources.waiting_clients());
    let notifier = Arc::new(Notifier::from_environment());
    let (inputs, reader) = Inputs::new();
    let (to_engine, to_reader) = (inbox.clone(), inputs.clone());
    super::spawn("signals", move || follow(signals, &to_engine, &to_reader))?;

    let Opened { state, records, gate, run_lock } = open_unless_stale(&config, &inbox)?;
    let credentials = std::env::var_os("CREDENTIALS_DIRECTORY").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    let secrets = Arc::new(etcd::with_seal(Secrets::new(config.secrets_dir.clone(), credentials), &config)?);
    let (grpc, calls, events) =
        (process::grpc_environment(), Arc::new(CallMetrics::default()), Arc::new(EventLog::new()));

    let news = inbox.clone();
    let sink: Sink = Arc::new(move |work| news.tell(Input::Work(work)));
    let host = Host::new(host_options(&config), sink.clone());
    let engine = Engine::new(setup(&config, &host, records)?).map_err(|error| error.to_string())?;
    let mut plugins = Plugins::new(grpc.clone(), secrets.clone(), calls.clone(), sink);
    plugins.configure(&config.plugins);
    let built_in = BuiltIn::new(grpc.clone(), &config.plugins, inbox.clone());
    let etcd = Etcd::start(&grpc, &config, started, &inbox)?;

    let (node, socket) = (engine.identity().node.clone(), config.socket());
    let read_only_socket = config.read_only_socket.clone();
    #[cfg(feature = "docker")]
    let docker = config.docker_socket.clone().map(|socket| crate::docker::Setup {
        socket,
        gateway: Arc::new(inbox.clone()),
        secrets: secrets.clone(),
        node: node.clone(),
        boot: engine.identity().boot.clone(),
        has_records: config.cluster.is_none(),
    });
    // Before the first client, who may well ask for what a manifest declares.
    reader.start(config, inbox.clone(), secrets.clone(), notifier.clone())?;
    let gateway = Arc::new(inbox);
    let backend = Backend { node: node.clone(), gateway, secrets: secrets.clone(), calls, events: events.clone() };
    let mut servers = Vec::new();
    if let Some(socket) = &read_only_socket {
        servers.push(api::serve_read_only(grpc.clone(), socket, backend.clone())?);
    }
    servers.push(api::serve(grpc, &socket, backend)?);
    #[cfg(feature = "docker")]
    let docker = docker.map(crate::docker::serve).transpose()?;
    log::info!("berth {} is running as node {node}, on {}", env!("CARGO_PKG_VERSION"), socket.display());

    let clients = Default::default();
    Agent { started, engine, state, plugins, host, built_in, gate, etcd, inputs, secrets, events, notifier, clients }
        .run(&messages, servers);
    #[cfg(feature = "docker")]
    drop(docker);
    drop(run_lock);
    Ok(())
}

fn host_options(config: &Config) -> HostOptions {
    let of_plugins = config.plugins.iter().flat_map(|it| it.local_dir.iter().chain([&it.mount_dir]));
    HostOptions {
        reserved: [&config.run_dir, &config.state_dir].into_iter().chain(of_plugins).cloned().collect(),
        hooks_dir: config.hooks_dir.clone(),
        hook_timeout: config.hook_timeout,
        fence_command: config.cluster.as_ref().map(|cluster| cluster.fence_command.clone()).unwrap_or_default(),
        socket: config.socket(),
    }
}

fn setup(config: &Config, host: &Host, records: Vec<Record>) -> Result<Setup, String> {
    let cluster = config.cluster.as_ref();
    let mount_record = |record: &Record| {
        if let Record::Mount(mount_record) = record { Some(mount_record.clone()) } else { None }
    };
    let mount_records: Vec<_> = records.iter().filter_map(mount_record).collect();
    Ok(Setup {
        node: config.node.clone(),
        host_name: process::host_name()?,
        name_prefix: config.name_prefix.clone(),
        claims_dir: config.claims_dir(),
        plugins: config.plugins.clone(),
        health: config.health,
        hook_timeout: config.hook_timeout,
        cluster: cluster.map(|cluster| ClusterSetup {
            has_fence_command: !cluster.fence_command.is_empty(),
            node_timeout: cluster.node_timeout,
            watchdog_timeout: cluster.watchdog.as_ref().map(|watchdog| watchdog.timeout),
            restart_grace: cluster.restart_grace,
            rejoin: cluster.rejoin,
            import_volumes: cluster.import_volumes,
        }),
        survey: host.survey(&mount_records)?,
        records,
        seed: process::random()?,
    })
}

fn follow(mut signals: Signals, inbox: &Inbox, inputs: &Inputs) {
    for signal in signals.forever() {
        match signal {
            SIGHUP => inputs.reload(None),
            SIGTERM | SIGINT => {
                inbox.send(Message::Stop);
                process::exit_soon();
            }
            _ => {}
        }
    }
}
