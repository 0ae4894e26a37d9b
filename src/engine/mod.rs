//! The turn: events in, one commit, actions out. Pure but for the store that it is lent.

mod event;

pub use event::*;
