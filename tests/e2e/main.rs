//! The real `berth` binary, driven as its users drive it, against a strict CSI plugin that makes real mounts.
//!
//! Each test is `isolated(|rig| ...)`, which gives it namespaces of its own. All are in one binary, to link once.

#[cfg(feature = "cluster")]
#[path = "../support/etcd.rs"]
#[allow(dead_code, reason = "the tests of the link use the rest")]
mod etcd;
#[path = "../support/freeze.rs"]
mod freeze;
mod harness;
mod plugin;
mod proto {
    include!(concat!(env!("OUT_DIR"), "/proto.rs"));
}

mod api;
#[cfg(feature = "cluster")]
mod chaos;
mod claims;
mod cli;
#[cfg(feature = "cluster")]
mod cluster;
mod controller;
#[cfg(feature = "docker")]
mod docker;
mod format;
mod habits;
mod health;
mod hooks;
mod lifecycle;
mod listing;
mod local;
mod manifests;
mod mounts;
mod nas;
#[cfg(feature = "cluster")]
mod pair;
mod protection;
mod quirks;
mod recovery;
mod small_machines;
mod snapshots;
mod soak;
mod unprivileged;
