//! The real `berth` binary, driven as its users drive it, against a strict CSI plugin that makes real mounts.
//!
//! Each test is `isolated(|rig| ...)`, which gives it namespaces of its own. All are in one binary, to link once.

mod harness;
mod plugin;
mod proto {
    include!(concat!(env!("OUT_DIR"), "/proto.rs"));
}

mod api;
mod cli;
mod lifecycle;
