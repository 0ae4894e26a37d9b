//! The agent's own threads.

/// Starts a thread that nobody joins.
pub fn spawn(name: &str, job: impl FnOnce() + Send + 'static) -> Result<(), String> {
    let thread = std::thread::Builder::new().name(name.into()).spawn(Box::new(job) as Box<dyn FnOnce() + Send>);
    thread.map(drop).map_err(|error| format!("cannot start the {name} thread: {error}"))
}
