//! The built-in plugin, `local`: a CSI plugin like any other, whose volumes are image files or plain directories.
//!
//! It keeps no table of volumes in memory. The data directory says what exists and the kernel what is attached and
//! mounted, so a restart loses nothing.

mod about;
mod access;
mod accounting;
mod busy;
mod copy;
mod devices;
mod directory_sizes;
mod fault;
mod files;
mod filesystem;
mod freeze;
mod growth;
mod health;
mod holders;
mod id;
mod image;
mod listing;
mod loop_device;
mod loop_ioctl;
mod marker;
mod mkfs;
mod mount_flags;
mod params;
mod pause;
mod plugin;
mod publish;
mod record;
mod remains;
mod rewrites;
mod server;
mod service;
mod shelf;
mod size;
mod snapshots;
mod space;
mod spare;
mod stage;
mod superblock;
mod targets;
mod teardown;
mod tools;
mod tree;
mod tree_copy;
mod uuid;
mod view;
mod volumes;
mod walk;

pub use accounting::account;
pub use marker::Identity;
pub use server::{Options, Server, serve};
