//! Whether one claim costs more on a volume that has many others.

use crate::agent::Agent;
use crate::plugin::Kind;
use crate::report::Row;
use crate::{Bench, Result};

pub fn run(bench: &Bench) -> Result<()> {
    let plugin = Kind::Noop.start(bench)?;
    let agent = Agent::start(bench, &[&plugin.socket])?;
    agent.api.create_shared("share")?;
    let cost_among = |others: usize| -> Result<f64> {
        (0..others).try_for_each(|number| agent.api.mount("share", &format!("c{number}")))?;
        let (rounds, before) = (bench.size(300, 30), agent.process.cpu_seconds()?);
        for _ in 0..rounds {
            agent.api.mount("share", "probe")?;
            agent.api.unmount("probe")?;
        }
        Ok((agent.process.cpu_seconds()? - before) * 1000.0 / rounds as f64)
    };
    let (few, many) = (cost_among(50)?, cost_among(500)?);
    let row = Row::new("processor time for a mount and unmount, among 500 claims", many, "ms");
    row.against("among 50", few).ratio_at_most(2.0).print();
    Ok(())
}
