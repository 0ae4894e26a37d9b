//! The sections of the benchmark. Each starts what it needs, and prints its own rows.

mod claims;
mod endurance;
mod footprint;
mod health;
pub mod lifecycle;
mod load;
mod scale;
mod schedules;
mod start;

use crate::{Bench, Result};

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Section {
    /// Size of the binary; memory, wakeups and writes at rest
    Idle,
    /// Threads and memory on a host with many cores
    Cores,
    /// Create, mount, unmount and delete
    Lifecycle,
    /// Bytes and syncs for that
    Disk,
    /// From start to the first answer
    Start,
    /// Mounts back after a reboot
    Reboot,
    /// Memory and latency with many volumes
    Scale,
    /// Processor time for one claim on a volume that has many
    Claims,
    /// Processor time, writes and memory of the looks at many mounted volumes
    Health,
    /// Wakeups and writes at rest, with many schedules and snapshots
    Schedules,
    /// One plugin's latency while another hangs
    Hang,
    /// 200 clients at once, and overload
    Crowd,
    /// Memory after very many lifecycles
    Endurance,
}

impl Section {
    pub fn run(self, bench: &Bench) -> Result<()> {
        match self {
            Self::Idle => footprint::idle(bench),
            Self::Cores => footprint::many_cores(bench),
            Self::Lifecycle => lifecycle::latency(bench),
            Self::Disk => lifecycle::disk(bench),
            Self::Start => start::first_answer(bench),
            Self::Reboot => start::reboot(bench),
            Self::Scale => scale::run(bench),
            Self::Claims => claims::run(bench),
            Self::Health => health::run(bench),
            Self::Schedules => schedules::run(bench),
            Self::Hang => load::hang(bench),
            Self::Crowd => load::crowd(bench),
            Self::Endurance => endurance::run(bench),
        }
    }
}
