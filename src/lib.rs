//! Volume management for storage appliances, on any CSI plugin.
//!
//! This crate is the `berth` program. Other programs drive a running agent through [`Client`].

// The model, the manager and the node are the same whatever the features. The default build finds dead code.
#![cfg_attr(not(all(feature = "cluster", feature = "docker")), allow(dead_code, unused_imports))]

mod agent;
mod api;
mod cli;
#[cfg(feature = "cluster")]
mod cluster;
mod config;
mod csi;
#[cfg(feature = "docker")]
mod docker;
mod engine;
mod host;
mod limits;
mod local;
mod manager;
mod messages;
mod model;
mod node;
mod proto;
mod store;
mod timer;

pub use api::{Client, Error, ErrorKind, MountOptions, NewVolume, VolumeInfo};
#[doc(hidden)]
pub use cli::command_line;
pub use cli::main;
