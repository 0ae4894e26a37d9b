//! What many schedules and their snapshots cost between two runs.

use std::thread::sleep;
use std::time::Duration;

use crate::agent::Agent;
use crate::plugin::Kind;
use crate::report::{Row, in_parallel};
use crate::{Bench, Result};

const KEPT: usize = 50;
const SPAN: Duration = Duration::from_secs(30);

pub fn run(bench: &Bench) -> Result<()> {
    let plugin = Kind::Noop.start(bench)?;
    let agent = Agent::start(bench, &[&plugin.socket])?;
    let (process, schedules) = (&agent.process, bench.size(100, 10));
    in_parallel(8, schedules, &|number| agent.api.fill_schedule(&format!("v{number}"), KEPT))?;
    sleep(Duration::from_secs(3));

    let (switches, written) = (process.context_switches()?, process.written()?);
    sleep(SPAN);
    let rate = (process.context_switches()? - switches) / SPAN.as_secs_f64();
    let load = format!("{schedules} schedules, {} snapshots", schedules * KEPT);
    Row::new(format!("context switches a second, {load}"), rate, "").at_most(12.0).print();
    Row::new(format!("written to disk, {load}"), process.written()? - written, "bytes").at_most(0.0).print();
    Row::new(format!("resident, {load}"), process.resident_mib()?, "MiB").print();
    Ok(())
}
