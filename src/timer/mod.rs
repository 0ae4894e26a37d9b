//! When to act next. Times are durations since the agent's start; nothing here reads a clock.

mod backoff;
mod wheel;

pub use backoff::backoff;
pub use wheel::Wheel;
