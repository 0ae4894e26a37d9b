//! The running agent: the thin shell that gives the pure engine its clock, disk, threads and signals.

mod accept;
mod built_in;
mod data_dir;
mod data_gate;
mod engine_loop;
mod etcd;
mod inbox;
mod inputs;
mod live_mounts;
mod logging;
mod notify;
mod opening;
mod process;
mod staleness;
mod start;
mod state;

pub use accept::{Acceptance, accept_state};
pub use built_in::serve_local;
pub use opening::check_state;
pub use process::limit_arenas;
pub use start::run;

/// Starts a thread that nobody joins.
fn spawn(name: &str, job: impl FnOnce() + Send + 'static) -> Result<(), String> {
    let thread = std::thread::Builder::new().name(name.into()).spawn(Box::new(job) as Box<dyn FnOnce() + Send>);
    thread.map(drop).map_err(|error| format!("cannot start the {name} thread: {error}"))
}
