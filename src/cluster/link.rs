//! The agent's handle on etcd: starts the link's threads and hands them the engine's messages.

use std::sync::Arc;
use std::thread;
use std::time::Instant;

use crossbeam_channel::{Sender, unbounded};
use grpcio::Environment;
use parking_lot::Mutex;

use super::catch_up::{self, Job};
use super::dial::Dialer;
use super::faults::{Faults, Sink};
use super::keyspace::Keyspace;
use super::progress::Progress;
use super::route::Route;
use super::shared::Shared;
use super::{commit, lease, members, watch};
use crate::config::ClusterConfig;
use crate::limits;
use crate::model::{ToEtcd, Transaction};

/// Its queues need no bound of their own: the engine has a few commits in flight, and a catch-up for each client.
pub struct Link {
    shared: Arc<Shared>,
    commits: Sender<(u64, Transaction)>,
    catch_ups: Sender<Job>,
}

impl Link {
    /// Does not wait for the network. Leases are reported as times since `started`.
    pub fn start(env: Arc<Environment>, config: &ClusterConfig, started: Instant, sink: Sink) -> Result<Self, String> {
        let node_timeout = config.node_timeout;
        let faults = Arc::new(Faults::new(sink.clone()));
        let dialer = Dialer::new(env, config.tls.as_ref(), config.login.as_ref())?;
        let shared = Arc::new(Shared {
            keyspace: Keyspace::new(&config.prefix)?,
            route: Route::new(config.etcd.clone(), dialer, node_timeout, faults.clone())?,
            progress: Progress::default(),
            faults,
            lease: Mutex::new(None),
            sink,
        });
        let (commits, transactions) = unbounded();
        let (catch_ups, jobs) = unbounded();
        let audits = catch_ups.clone();

        let link = Self { shared, commits, catch_ups };
        link.spawn("etcd-watch", Box::new(watch::run))?;
        let terms = lease::Terms { node_timeout, feeds_watchdog: config.watchdog.is_some() };
        link.spawn("etcd-lease", Box::new(move |link| lease::run(link, terms, started, &audits)))?;
        link.spawn("etcd-members", Box::new(move |link| members::run(link, node_timeout / 2)))?;
        link.spawn("etcd-catch-up", Box::new(move |link| catch_up::run(link, &jobs)))?;
        for _ in 0..limits::COMMITS_IN_FLIGHT {
            let transactions = transactions.clone();
            link.spawn("etcd-commit", Box::new(move |link| commit::run(link, &transactions)))?;
        }
        Ok(link)
    }

    /// Never blocks.
    pub fn send(&self, message: ToEtcd) {
        // The receivers end only when these senders are dropped.
        match message {
            ToEtcd::Commit { id, transaction } => drop(self.commits.send((id, transaction))),
            ToEtcd::CatchUp { id } => drop(self.catch_ups.send(Job::CatchUp { id })),
        }
    }

    /// Gives the lease back if etcd answers at once, so that another node can lead without waiting for it to lapse.
    pub fn close(&self) {
        let visit = self.shared.route.close();
        let lease = self.shared.lease.lock().take();
        if let Some(Err(error)) = lease.map(|lease| visit.revoke(lease, limits::ETCD_FAREWELL)) {
            log::debug!("the lease is left to lapse: {}", error.reason);
        }
    }

    fn spawn(&self, name: &str, job: Box<dyn FnOnce(&Shared) + Send>) -> Result<(), String> {
        let shared = self.shared.clone();
        let spawned = thread::Builder::new().name(name.into()).spawn(move || job(&shared));
        spawned.map(drop).map_err(|error| format!("cannot start the {name} thread: {error}"))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.shared.route.close();
    }
}
