//! What the agent costs while it does nothing.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use rustix::mount::{UnmountFlags, mount_bind, unmount};

use crate::agent::Agent;
use crate::nomad::Nomad;
use crate::plugin::Kind;
use crate::process::Process;
use crate::report::{MIB, Row};
use crate::{Bench, Result};

const CORES: usize = 128;
/// Where the C library counts processors.
const CPU_LISTS: [&str; 2] = ["/sys/devices/system/cpu/possible", "/sys/devices/system/cpu/online"];

/// Lets the threads and memory of the last burst of work go.
pub fn settle(bench: &Bench) {
    sleep(Duration::from_secs(bench.size(3, 1) as u64));
}

pub fn idle(bench: &Bench) -> Result<()> {
    let size = |path: &Path| Ok::<_, std::io::Error>(fs::metadata(path)?.len() as f64 / MIB);
    let row = Row::new("binary", size(&bench.berth)?, "MiB").against("floor", size(&bench.floor)?);
    row.nomad(bench.nomad.as_deref().map(size).transpose()?).at_most(6.5).print();

    let mut nomad = Nomad::start(bench)?;
    if let (Some(nomad), Some(command)) = (&mut nomad, &bench.plugin_command) {
        nomad.run_plugin(command)?;
        nomad.bring_up("v0")?;
    }
    let plugin = Kind::Noop.start(bench)?;
    let (agent, floor) = start_both(bench, &plugin.socket)?;
    let processes = [Some(&agent.process), Some(&floor), nomad.as_ref().map(|nomad| &nomad.process)];
    let measure = |what: fn(&Process) -> Result<f64>| {
        processes.iter().flatten().map(|process| what(process)).collect::<Result<Vec<_>>>()
    };
    let row = |name, values: &[f64], unit| {
        Row::new(name, values[0], unit).against("floor", values[1]).nomad(values.get(2).copied())
    };

    let seconds = bench.size(15, 3) as f64;
    let (switched, written) = (measure(Process::context_switches)?, agent.process.written()?);
    sleep(Duration::from_secs_f64(seconds));
    let switches = measure(Process::context_switches)?;
    let rates: Vec<_> = switches.iter().zip(switched).map(|(now, before)| (now - before) / seconds).collect();
    row("resident, idle", &measure(Process::resident_mib)?, "MiB").at_most(11.0).print();
    row("threads, idle", &measure(threads)?, "").print();
    row("context switches a second, idle", &rates, "").at_most(12.0).print();
    Row::new("written to disk, idle", agent.process.written()? - written, "bytes").at_most(0.0).print();
    Ok(())
}

pub fn many_cores(bench: &Bench) -> Result<()> {
    let (plugin, list) = (Kind::Noop.start(bench)?, bench.new_dir()?.join("cpus"));
    fs::write(&list, format!("0-{}\n", CORES - 1))?;
    CPU_LISTS.iter().try_for_each(|path| mount_bind(&list, *path))?;
    let believed = Command::new("getconf").arg("_NPROCESSORS_CONF").output();
    let started = start_both(bench, &plugin.socket);
    CPU_LISTS.iter().try_for_each(|path| unmount(*path, UnmountFlags::empty()))?;
    if believed?.stdout != format!("{CORES}\n").as_bytes() {
        return Err("this C library does not count processors from /sys/devices/system/cpu/possible".into());
    }
    let (agent, floor) = started?;
    let row = Row::new(format!("resident, idle, {CORES} cores"), agent.process.resident_mib()?, "MiB");
    row.against("floor", floor.resident_mib()?).at_most(11.0).print();
    let row = Row::new(format!("threads, idle, {CORES} cores"), threads(&agent.process)?, "");
    row.against("floor", threads(&floor)?).print();
    Ok(())
}

/// The agent with one volume mounted, and the bare client.
fn start_both(bench: &Bench, socket: &Path) -> Result<(Agent, Process)> {
    let agent = Agent::start(bench, &[socket])?;
    let floor = Process::spawn(Command::new(&bench.floor).arg(socket), &agent.dir.join("floor.log"))?;
    agent.api.populate(1, 1)?;
    settle(bench);
    Ok((agent, floor))
}

fn threads(process: &Process) -> Result<f64> {
    process.status("Threads:")
}
