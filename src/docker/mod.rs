//! Docker's volume plugin protocol, which Podman speaks too: a second client of the API's gateway.
//!
//! In this layer, "the engine" is Docker or Podman, and "the agent" is what stands behind the gateway.

mod agent;
mod connections;
mod error;
mod http;
mod ledger;
mod mounts;
mod names;
mod protocol;
mod server;
mod session;
mod volumes;

pub use server::{Setup, serve};
