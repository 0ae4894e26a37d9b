//! The agent's way to etcd, which one machine on its own, or a build without clustering, does not have.

use std::sync::Arc;
use std::time::Instant;

use grpcio::Environment;

use super::inbox::Inbox;
use crate::config::Config;
use crate::host::Secrets;
use crate::model::ToEtcd;

pub use with_or_without::{Etcd, check_cluster, with_seal};

#[cfg(feature = "cluster")]
mod with_or_without {
    use super::*;
    use crate::cluster::{Link, Login, Sink, seal_from_file, watchdog};
    use crate::engine::Input;
    use crate::host::check_fence_command;

    pub struct Etcd(Option<Link>);

    impl Etcd {
        pub fn start(
            grpc: &Arc<Environment>,
            config: &Config,
            started: Instant,
            inbox: &Inbox,
        ) -> Result<Self, String> {
            let inbox = inbox.clone();
            let sink: Sink = Arc::new(move |news| inbox.tell(Input::Etcd(news)));
            config
                .cluster
                .as_ref()
                .map(|cluster| Link::start(grpc.clone(), cluster, started, sink))
                .transpose()
                .map(Self)
        }

        pub fn send(&self, message: ToEtcd) {
            if let Some(link) = &self.0 {
                link.send(message);
            }
        }

        pub fn close(&self) {
            self.0.iter().for_each(Link::close);
        }
    }

    /// Looks at the files that `[cluster]` names. It runs nothing, and opens no watchdog.
    pub fn check_cluster(config: &Config) -> Result<(), String> {
        let Some(cluster) = &config.cluster else { return Ok(()) };
        cluster.fence_command.first().map(|program| check_fence_command(program)).transpose()?;
        cluster.watchdog.as_ref().map(watchdog::check).transpose()?;
        cluster.login.as_ref().map(Login::new).transpose().map(drop)
    }

    pub fn with_seal(secrets: Secrets, config: &Config) -> Result<Secrets, String> {
        match config.cluster.as_ref().and_then(|cluster| cluster.secret_key_file.as_ref()) {
            Some(key_file) => Ok(secrets.with_seal(seal_from_file(key_file)?)),
            None => Ok(secrets),
        }
    }
}

/// Such a build refuses a config with a `[cluster]` table, so the engine never has anything to send.
#[cfg(not(feature = "cluster"))]
mod with_or_without {
    use super::*;

    pub struct Etcd;

    impl Etcd {
        pub fn start(_: &Arc<Environment>, _: &Config, _: Instant, _: &Inbox) -> Result<Self, String> {
            Ok(Self)
        }

        pub fn send(&self, _: ToEtcd) {}

        pub fn close(&self) {}
    }

    pub fn check_cluster(_: &Config) -> Result<(), String> {
        Ok(())
    }

    pub fn with_seal(secrets: Secrets, _: &Config) -> Result<Secrets, String> {
        Ok(secrets)
    }
}
