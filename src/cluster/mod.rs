//! The I/O half of clustering: it carries the engine's messages to and from etcd, and decides nothing.
//!
//! Each job has its own thread, so that none waits behind another's timeout: [`watch`] follows the records, [`lease`]
//! keeps the node alive, [`commit`] writes, and [`catch_up`] makes reads current. They share one [`route`] to etcd.

mod catch_up;
mod commit;
mod dial;
mod etcd;
mod faults;
mod keyspace;
mod lease;
mod link;
mod progress;
mod route;
mod seal;
#[cfg(test)]
mod tests;
mod watch;

pub use link::Link;
pub use seal::seal_from_file;

/// Takes what the link has to tell the engine. It is called from the link's own threads only.
pub type Sink = std::sync::Arc<dyn Fn(crate::model::FromEtcd) + Send + Sync>;
