//! The words that users read. The manager and the engine give their reasons as enums; here is the text of each, and
//! the only place in the core that spells a command or a flag.

/// Implements `Display` for an enum from a table of patterns and format strings, which must cover every variant.
macro_rules! display {
    ($type:ty { $($pattern:pat $(if $guard:expr)? => ($($text:tt)+),)+ }) => {
        impl std::fmt::Display for $type {
            fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
                match self {
                    $($pattern $(if $guard)? => write!(out, $($text)+),)+
                }
            }
        }
    };
}

mod engine;
mod health;
mod lists;
mod obstacles;
mod problems;
mod progress;
mod refusals;
