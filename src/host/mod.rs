//! The host layer.

pub mod mount_table;
