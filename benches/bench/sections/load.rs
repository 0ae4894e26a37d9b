//! The agent under strain: a plugin that hangs, and a crowd of clients.

use std::thread::sleep;
use std::time::Duration;

use grpcio::{CallOption, RpcStatusCode};
use parking_lot::Mutex;

use crate::agent::{Agent, CONCURRENCY, hanging_creation};
use crate::plugin::Kind;
use crate::report::{Row, in_parallel, median, sample, timed};
use crate::{Bench, Result};

const CLIENTS: usize = 200;
/// Requests that each client leaves waiting. Together they are far more than the agent takes.
const FLOOD: usize = 10;

pub fn hang(bench: &Bench) -> Result<()> {
    let (healthy, other) = (Kind::Noop.start(bench)?, Kind::Noop.start(bench)?);
    let sockets = [&*healthy.socket, &*other.socket];
    let (calm, troubled) = (Agent::start(bench, &sockets)?, Agent::start(bench, &sockets)?);
    // Every call that the plugin is allowed is stuck, and more volumes wait behind them.
    for number in 0..4 * CONCURRENCY {
        let mut request = hanging_creation(&format!("stuck{number}"), "p1");
        request.wait.mut_or_insert_default().no_wait = true;
        troubled.api.0.create_volume(&request)?;
    }
    let (mut without, mut with) = (Vec::new(), Vec::new());
    for number in 0..bench.size(301, 21) {
        let name = format!("v{number}");
        without.push(timed(|| calm.api.lifecycle(&name))?);
        with.push(timed(|| troubled.api.lifecycle(&name))?);
    }
    let row = Row::new("one lifecycle while another plugin hangs", median(with), "ms");
    row.against("none hangs", median(without)).ratio_at_most(1.1).print();
    Ok(())
}

pub fn crowd(bench: &Bench) -> Result<()> {
    let plugin = Kind::Noop.start(bench)?;
    let agent = Agent::start(bench, &[&plugin.socket])?;
    let clients: Vec<_> = (0..CLIENTS).map(|_| agent.connect(bench)).collect();
    let (each, times, threads) = (bench.size(10, 2), Mutex::new(Vec::new()), Mutex::new(0.0_f64));
    let total = timed(|| {
        in_parallel(CLIENTS, CLIENTS, &|client| {
            for number in 0..each {
                let time = timed(|| clients[client].lifecycle(&format!("v{client}-{number}")))?;
                times.lock().push(time);
                let now = agent.process.status("Threads:")?;
                let mut most = threads.lock();
                *most = most.max(now);
            }
            Ok(())
        })
    })?;
    let row = |what: &str, value, unit| Row::new(format!("{CLIENTS} clients at once: {what}"), value, unit).print();
    row("one lifecycle", median(times.into_inner()), "ms");
    row("lifecycles a second", (CLIENTS * each) as f64 / total.as_secs_f64(), "");
    row("most threads", threads.into_inner(), "");
    row("most resident", agent.process.status("VmHWM:")? / 1024.0, "MiB");

    let request = hanging_creation("stuck", "p0");
    let flood = clients.iter().cycle().take(CLIENTS * FLOOD).map(|client| client.0.create_volume_async(&request));
    let _waiting = flood.collect::<grpcio::Result<Vec<_>>>()?;
    sleep(Duration::from_secs(2));
    let refusal = sample(51, |_| {
        timed(|| match agent.api.0.create_volume_opt(&request, CallOption::default().timeout(Duration::from_secs(5))) {
            Err(grpcio::Error::RpcFailure(status)) if status.code() == RpcStatusCode::RESOURCE_EXHAUSTED => Ok(()),
            other => Err(format!("an overloaded agent did not refuse: {other:?}").into()),
        })
    })?;
    let status = sample(51, |_| timed(|| Ok(agent.api.0.get_status(&Default::default()).map(drop)?)))?;
    let row = |what: &str, value, unit| Row::new(format!("overloaded: {what}"), value, unit).print();
    row("time to a refusal", refusal, "ms");
    row("time to a status", status, "ms");
    row("most resident", agent.process.status("VmHWM:")? / 1024.0, "MiB");
    Ok(())
}
