//! The engine's time, for threads that must know whether a call may still be sent.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

/// The instant of its first call. The engine must count its time from this one or a later one: then a call that is
/// late by the engine's clock is late by ours.
pub fn start_of_time() -> Instant {
    *START
}

pub fn is_past(engine_time: Duration) -> bool {
    START.elapsed() >= engine_time
}
