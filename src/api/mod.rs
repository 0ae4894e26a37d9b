//! The control API: a gRPC service on a unix socket that checks requests and hands them to the engine, and
//! its client.

mod apply;
mod backend;
mod call;
mod changes;
mod client;
mod connection;
mod error;
mod events;
mod metrics;
mod page_tokens;
mod pool_space;
mod proposal;
mod queries;
mod read_only;
mod reads;
mod reload;
mod replies;
pub mod requests;
pub mod rpc;
pub mod schedules;
mod secrets;
mod server;
mod socket;
mod waiting;

pub use backend::{Backend, Gateway, Overloaded, Place, Places, ReloadError, Reloaded, Responder, VERSION};
pub use client::{Client, MountOptions, NewVolume, VolumeInfo};
pub use connection::Connection;
pub use error::{Error, ErrorKind};
pub use events::EventLog;
pub use proposal::Proposal;
pub use server::{Server, serve, serve_read_only};
pub use socket::{SocketFile, clear_socket};
pub use waiting::{WORK_GOES_ON, Waiting, Watcher};
