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
mod threads;

pub use accept::{Acceptance, accept_state};
pub use built_in::serve_local;
pub use etcd::check_cluster;
pub use opening::check_state;
pub use process::make_threads_small;
pub use start::run;
use threads::spawn;
