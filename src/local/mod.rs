//! The built-in plugin, `local`: a CSI plugin like any other, whose volumes are image files or plain directories.
//!
//! It keeps no table in memory. The data directory says what exists and the kernel what is attached and mounted, so a
//! restart loses nothing.

mod about;
mod access;
mod busy;
mod copy;
mod fault;
mod files;
mod filesystem;
mod freeze;
mod health;
mod id;
mod image;
mod listing;
mod loop_device;
mod loop_ioctl;
mod marker;
mod mount_flags;
mod params;
mod plugin;
mod publish;
mod record;
mod server;
mod service;
mod shelf;
mod size;
mod snapshots;
mod space;
mod stage;
mod targets;
mod tools;
mod tree;
mod volumes;

pub use marker::Identity;
pub use server::{Options, Server, serve};
