//! The I/O half of clustering: it carries the engine's messages to and from etcd, and decides nothing.
//!
//! Each job has its own thread, so that none waits behind another's timeout: [`watch`] follows the records, [`lease`]
//! keeps the node alive, [`commit`] writes, and [`catch_up`] makes reads current. They share one [`route`] to etcd.
//! [`members`] looks at the members that are not in use, and [`watchdog`] feeds this machine's watchdog.

mod catch_up;
mod commit;
mod dial;
mod etcd;
mod faults;
mod keyspace;
mod lease;
mod link;
mod login;
mod members;
mod progress;
mod route;
mod seal;
mod shared;
#[cfg(test)]
mod tests;
mod watch;
pub mod watchdog;

pub use faults::Sink;
pub use link::Link;
pub use login::Login;
pub use seal::seal_from_file;
