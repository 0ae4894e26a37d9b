//! The agent's config and the manifests, from bytes on disk to checked values.

mod api;
mod block;
mod cluster;
mod docker;
mod fields;
mod files;
mod foreign;
mod health;
mod manifest;
mod native;
mod nomad;
mod nomad_meaning;
mod paths;
mod plugins;
mod remarks;
mod schedule;
mod settings;
mod syntax;
#[cfg(test)]
mod tests;
pub mod volume_keys;
pub mod volume_spec;

pub use api::ReadOnlySocket;
pub use cluster::{ClusterConfig, LoginConfig, TlsConfig, WatchdogConfig};
pub use docker::{EngineVolume, engine_volume};
pub use files::{ManifestFile, read_manifest, read_manifest_dir};
pub use manifest::{Parsed, parse_manifests};
pub use remarks::remarks;
pub use settings::{Config, default_socket, load};
