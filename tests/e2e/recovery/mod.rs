//! What goes wrong on one machine, and how each case ends with nothing lost, leaked or stuck.

mod consent;
mod mounts;
mod outcomes;
mod restarts;
mod retries;
mod secrets;
mod state;
mod stuck;
