//! Volume management for storage appliances, on any CSI plugin.
#![allow(dead_code, unused_imports)]

mod agent;
mod api;
mod cli;
#[cfg(feature = "cluster")]
mod cluster;
mod config;
mod csi;
mod engine;
mod host;
mod limits;
mod local;
mod manager;
mod model;
mod node;
mod proto;
mod store;
mod timer;
