//! The agent's own threads.

use crate::limits::THREAD_STACK_BYTES;

/// Starts a thread that nobody joins.
pub fn spawn(name: &str, job: impl FnOnce() + Send + 'static) -> Result<(), String> {
    let thread = std::thread::Builder::new().name(name.into()).stack_size(THREAD_STACK_BYTES);
    let thread = thread.spawn(Box::new(job) as Box<dyn FnOnce() + Send>);
    thread.map(drop).map_err(|error| format!("cannot start the {name} thread: {error}"))
}
