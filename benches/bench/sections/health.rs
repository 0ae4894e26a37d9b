//! What it costs to keep looking at many mounted volumes.

use std::thread::sleep;
use std::time::Duration;

use crate::agent::Agent;
use crate::plugin::Kind;
use crate::report::Row;
use crate::{Bench, Result};

/// The agent's default.
const INTERVAL: Duration = Duration::from_secs(30);

pub fn run(bench: &Bench) -> Result<()> {
    let plugin = Kind::Noop.start(bench)?;
    let agent = Agent::start(bench, &[&plugin.socket])?;
    let (process, span) = (&agent.process, INTERVAL * bench.size(2, 1) as u32);
    let looked_at =
        || Ok::<_, grpcio::Error>(agent.api.0.get_metrics(&Default::default())?.text.matches("used_bytes{").count());

    agent.api.populate(1, 1)?;
    sleep(Duration::from_secs(3));
    let before = process.context_switches()?;
    sleep(span);
    let rate = (process.context_switches()? - before) / span.as_secs_f64();
    Row::new("context switches a second, looking at 1 volume", rate, "").at_most(12.0).print();

    let mounted = bench.size(1000, 100);
    agent.api.populate(mounted, mounted)?;
    sleep(INTERVAL + Duration::from_secs(1));
    let (busy, written) = (process.cpu_seconds()?, process.written()?);
    sleep(span);
    let share = 100.0 * (process.cpu_seconds()? - busy) / span.as_secs_f64();
    let (written, resident) = (process.written()? - written, process.resident_mib()?);
    if looked_at()? != mounted {
        return Err("the agent has not looked at every volume".into());
    }
    Row::new(format!("share of a core, looking at {mounted} volumes"), share, "%").at_most(1.0).print();
    Row::new(format!("written to disk, looking at {mounted} volumes"), written, "bytes").at_most(0.0).print();
    Row::new(format!("resident, looking at {mounted} volumes"), resident, "MiB").at_most(16.0).print();
    Ok(())
}
