//! Whether memory and the cost of one operation grow with the number of volumes.

use super::footprint::settle;
use crate::agent::Agent;
use crate::plugin::Kind;
use crate::report::{Row, sample, timed};
use crate::{Bench, Result};

pub fn run(bench: &Bench) -> Result<()> {
    let plugin = Kind::Noop.start(bench)?;
    let agent = Agent::start(bench, &[&plugin.socket])?;
    let latency = || sample(bench.size(201, 21), |number| timed(|| agent.api.lifecycle(&format!("probe{number}"))));
    let (known, mounted) = (bench.size(10_000, 1000), bench.size(1000, 100));

    agent.api.populate(100, 10)?;
    let few = latency()?;
    for (known, limit) in [(mounted, 16.0), (known, 40.0)] {
        agent.api.populate(known, mounted)?;
        settle(bench);
        let measure = format!("resident, {known} volumes known and {mounted} mounted");
        Row::new(measure, agent.process.resident_mib()?, "MiB").at_most(limit).print();
    }
    let row = Row::new(format!("one lifecycle, {known} volumes known and {mounted} mounted"), latency()?, "ms");
    row.against("100 and 10", few).ratio_at_most(1.5).print();
    Ok(())
}
