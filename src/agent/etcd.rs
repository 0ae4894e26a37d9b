//! The agent's way to etcd and to the watchdog, which one machine on its own, or a build without clustering, does not have.

use std::sync::Arc;
use std::time::{Duration, Instant};

use grpcio::Environment;

use super::inbox::Inbox;
use crate::config::Config;
use crate::host::Secrets;
use crate::model::{ToEtcd, ToWatchdog};

pub use with_or_without::{Etcd, check_cluster, with_seal};

#[cfg(feature = "cluster")]
mod with_or_without {
    use super::*;
    use crate::cluster::watchdog::Watchdog;
    use crate::cluster::{Link, Login, Sink, seal_from_file, watchdog};
    use crate::engine::Input;
    use crate::host::check_fence_command;

    #[derive(Default)]
    pub struct Etcd {
        link: Option<Link>,
        watchdog: Option<Watchdog>,
    }

    impl Etcd {
        pub fn start(
            grpc: &Arc<Environment>,
            config: &Config,
            started: Instant,
            inbox: &Inbox,
        ) -> Result<Self, String> {
            let Some(cluster) = &config.cluster else { return Ok(Self::default()) };
            let (of_link, of_watchdog) = (inbox.clone(), inbox.clone());
            let sink: Sink = Arc::new(move |news| of_link.tell(Input::Etcd(news)));
            let link = Link::start(grpc.clone(), cluster, started, sink)?;
            let sink: watchdog::Sink = Arc::new(move |news| of_watchdog.tell(Input::Watchdog(news)));
            let watchdog = cluster.watchdog.clone().map(|config| Watchdog::start(config, started, sink)).transpose()?;
            Ok(Self { link: Some(link), watchdog })
        }

        pub fn tell_watchdog(&self, order: ToWatchdog) {
            if let Some(watchdog) = &self.watchdog {
                watchdog.send(order);
            }
        }

        pub fn send(&self, message: ToEtcd) {
            if let Some(link) = &self.link {
                link.send(message);
            }
        }

        pub fn close(&self) {
            // Others count from the end of the lease, so a watchdog that stays armed is not fed past it.
            self.tell_watchdog(ToWatchdog::FeedUntil(Duration::ZERO));
            self.link.iter().for_each(Link::close);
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

        pub fn tell_watchdog(&self, _: ToWatchdog) {}

        pub fn close(&self) {}
    }

    pub fn check_cluster(_: &Config) -> Result<(), String> {
        Ok(())
    }

    pub fn with_seal(secrets: Secrets, _: &Config) -> Result<Secrets, String> {
        Ok(secrets)
    }
}
