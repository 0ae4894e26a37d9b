//! Whether anything is left in memory by a volume that is gone.

use super::footprint::settle;
use crate::agent::{Agent, CONCURRENCY, mount_tmpfs};
use crate::plugin::Kind;
use crate::report::{Row, in_parallel};
use crate::{Bench, Result};

pub fn run(bench: &Bench) -> Result<()> {
    let (plugin, dir) = (Kind::Noop.start(bench)?, bench.new_dir()?);
    // Memory does not depend on how long a sync takes, and this spares the disk gigabytes.
    mount_tmpfs(&dir)?;
    let agent = Agent::start_in(bench, dir, &[&plugin.socket])?;
    let resident_after = |first: usize, end: usize| {
        in_parallel(2 * CONCURRENCY, end - first, &|number| agent.api.lifecycle(&format!("v{}", first + number)))?;
        settle(bench);
        agent.process.resident_mib()
    };
    let total = bench.size(100_000, 3000);
    let (early, late) = (resident_after(0, 1000)?, resident_after(1000, total)?);
    let row = Row::new(format!("resident after {total} lifecycles"), late, "MiB");
    row.against("after 1000", early).ratio_at_most(1.05).print();
    Ok(())
}
