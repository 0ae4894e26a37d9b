//! One volume's life, from create to delete: its time, and what it writes.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use rustix::mount::{UnmountFlags, unmount};
use rustix::process::Signal;

use crate::agent::Agent;
use crate::bare::Bare;
use crate::nomad::Nomad;
use crate::plugin::Kind;
use crate::process::Process;
use crate::report::{Row, median, sample, timed};
use crate::{Bench, Result};

const SYNC_CALLS: &str = "trace=fsync,fdatasync,sync,syncfs,sync_file_range,msync";

pub fn latency(bench: &Bench) -> Result<()> {
    // A failure of Nomad's costs only its own column.
    let mut nomad = Ok(None);
    for kind in Kind::available(bench) {
        let row = against_floor(bench, &kind.start(bench)?.socket, kind.name())?;
        match kind {
            Kind::Real { command } => {
                nomad = in_nomad(bench, command);
                row.nomad(nomad.as_ref().ok().copied().flatten()).ratio_at_most(1.15).print();
            }
            Kind::Noop => row.ratio_at_most(3.0).print(),
        }
    }
    nomad.map(drop)
}

pub fn on_running_plugin(bench: &Bench, socket: &Path) -> Result<()> {
    against_floor(bench, socket, &socket.display().to_string()).map(Row::print)
}

fn against_floor(bench: &Bench, socket: &Path, plugin: &str) -> Result<Row> {
    let (mut agent, bare) = (Agent::start(bench, &[socket])?, Bare::connect(bench, socket)?);
    let (mut ours, mut floor) = (Vec::new(), Vec::new());
    // In turns, so that whatever else the machine is doing falls on both.
    for number in 0..bench.size(201, 21) {
        let name = format!("v{number}");
        ours.push(timed(|| agent.api.lifecycle(&name))?);
        floor.push(timed(|| bare.lifecycle(&name))?);
    }
    agent.process.stop(Signal::TERM)?;
    unmount(agent.dir.join("run"), UnmountFlags::empty())?;
    unmount(&bare.run_dir, UnmountFlags::empty())?;
    Ok(Row::new(format!("create, mount, unmount, delete on {plugin}"), median(ours), "ms")
        .against("floor", median(floor)))
}

fn in_nomad(bench: &Bench, command: &str) -> Result<Option<f64>> {
    let Some(mut nomad) = Nomad::start(bench)? else { return Ok(None) };
    nomad.run_plugin(command)?;
    sample(bench.size(15, 3), |number| timed(|| nomad.lifecycle(&format!("v{number}")))).map(Some)
}

pub fn disk(bench: &Bench) -> Result<()> {
    let plugin = Kind::Noop.start(bench)?;
    let agent = Agent::start(bench, &[&plugin.socket])?;
    let calls = agent.dir.join("syncs");
    let mut strace = Command::new("strace");
    strace.args(["-f", "-qq", "-e", SYNC_CALLS, "-e", "signal=none", "-p", &agent.process.id().to_string(), "-o"]);
    let mut strace = Process::spawn(strace.arg(&calls), &agent.dir.join("strace.log"))?;
    let is_traced = || agent.process.by_thread("TracerPid:").is_ok_and(|tracers| !tracers.contains(&0.0));
    strace.until(Duration::from_millis(10), is_traced)?;

    // Enough of them for several checkpoints of the database's log.
    let (count, before) = (bench.size(200, 30), agent.process.written()?);
    (0..count).try_for_each(|number| agent.api.lifecycle(&format!("v{number}")))?;
    let written = agent.process.written()? - before;
    strace.stop(Signal::INT)?;
    if written == 0.0 {
        return Err("the kernel counted no writes: point --dir at a disk".into());
    }
    let syncs =
        fs::read_to_string(calls)?.lines().filter(|line| line.contains('(') && !line.contains("resumed>")).count();
    Row::new("written to disk for one lifecycle", written / 1024.0 / count as f64, "KiB").at_most(128.0).print();
    Row::new("syncs for one lifecycle", syncs as f64 / count as f64, "").at_most(8.0).print();
    Ok(())
}
