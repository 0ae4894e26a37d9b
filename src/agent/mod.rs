//! The running agent: the thin shell that gives the pure engine its clock, disk, threads and signals.

mod built_in;
mod engine_loop;
mod etcd;
mod inbox;
mod inputs;
mod logging;
mod notify;
mod process;
mod start;

pub use built_in::serve_local;
pub use process::limit_arenas;
pub use start::{check_state, run};

/// Starts a thread that nobody joins.
fn spawn(name: &str, job: impl FnOnce() + Send + 'static) -> Result<(), String> {
    let thread = std::thread::Builder::new().name(name.into()).spawn(Box::new(job) as Box<dyn FnOnce() + Send>);
    thread.map(drop).map_err(|error| format!("cannot start the {name} thread: {error}"))
}
