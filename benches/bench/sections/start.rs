//! How soon the agent answers after a start, and how soon its mounts are back after a reboot.

use std::fs;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::mount::{UnmountFlags, mount_bind, unmount};
use rustix::process::Signal;

use crate::agent::{Agent, CONCURRENCY, wipe};
use crate::bare::Bare;
use crate::nomad::Nomad;
use crate::plugin::Kind;
use crate::report::{Row, in_parallel, sample, timed};
use crate::{Bench, Result};

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
/// Few, so that asking whether each is up adds little to the time.
const CONSUMERS: usize = 20;

pub fn first_answer(bench: &Bench) -> Result<()> {
    // Nomad's election takes a random time, so it is given its best start and berth its median.
    let best = |mut nomad: Nomad| {
        (0..bench.size(5, 1)).try_fold(Duration::MAX, |best, _| nomad.restart().map(|time| time.min(best)))
    };
    let nomad = Nomad::start(bench)?.map(best).transpose()?.map(|time| time.as_secs_f64() * 1e3);

    let plugin = Kind::Noop.start(bench)?;
    let mut agent = Agent::start(bench, &[&plugin.socket])?;
    for (volumes, factor) in [(0, 20.0), (bench.size(1000, 100), 10.0)] {
        agent.api.populate(volumes, volumes)?;
        let time = sample(bench.size(11, 3), |_| agent.restart(bench))?;
        let row = Row::new(format!("start to first answer, {volumes} volumes mounted"), time, "ms");
        row.nomad(nomad).sooner_than_nomad(factor).print();
    }
    Ok(())
}

pub fn reboot(bench: &Bench) -> Result<()> {
    let count = bench.size(1000, 50);
    for kind in Kind::available(bench) {
        let is_real = matches!(kind, Kind::Real { .. });
        let reboots = if is_real { 1 } else { 3 };
        let (floor, ours) = (bare_reboot(bench, kind, count, reboots)?, agent_reboot(bench, kind, count, reboots)?);
        let row = Row::new(format!("{count} mounts back after a reboot, on {}", kind.name()), ours, "ms");
        let row = row.against("floor", floor);
        row.ratio_at_most(if is_real { 1.2 } else { 1.6 }).print();
    }
    Ok(())
}

fn bare_reboot(bench: &Bench, kind: Kind, count: usize, reboots: usize) -> Result<f64> {
    let plugin = kind.start(bench)?;
    let (bare, volumes) = (Bare::connect(bench, &plugin.socket)?, Mutex::new(Vec::new()));
    in_parallel(CONCURRENCY, count, &|number| {
        let attached = bare.create_and_attach(&format!("v{number}"))?;
        bare.mount(&attached)?;
        volumes.lock().push(attached);
        Ok(())
    })?;
    let volumes = volumes.into_inner();
    let time = sample(reboots, |_| {
        wipe(&bare.run_dir)?;
        timed(|| in_parallel(CONCURRENCY, count, &|number| bare.mount(&volumes[number])))
    })?;
    wipe(&bare.run_dir)?;
    Ok(time)
}

fn agent_reboot(bench: &Bench, kind: Kind, count: usize, reboots: usize) -> Result<f64> {
    let plugin = kind.start(bench)?;
    let mut agent = Agent::start(bench, &[&plugin.socket])?;
    agent.api.populate(count, 0)?;
    let consumer = |number| format!("c{}", number % CONSUMERS);
    in_parallel(CONCURRENCY, count, &|number| agent.api.mount(&format!("v{number}"), &consumer(number)))?;
    let (dir, run_dir) = (agent.dir.clone(), agent.dir.join("run"));
    let time = sample(reboots, |_| {
        agent.process.stop(Signal::KILL)?;
        wipe(&run_dir)?;
        fs::write(dir.join("boot_id"), fs::read("/proc/sys/kernel/random/uuid")?)?;
        mount_bind(dir.join("boot_id"), BOOT_ID)?;
        let time = timed(|| {
            agent = Agent::launch(bench, dir.clone())?;
            (0..CONSUMERS).try_for_each(|number| agent.api.await_mounted(&consumer(number)))
        });
        unmount(BOOT_ID, UnmountFlags::empty())?;
        // A target and a bind for each, or the agent's word was empty.
        let mounts = fs::read_to_string("/proc/self/mountinfo")?.matches(&format!(" {}/", run_dir.display())).count();
        if time.is_ok() && mounts < 2 * count { Err(format!("only {mounts} mounts came back").into()) } else { time }
    })?;
    drop(agent);
    wipe(&run_dir)?;
    Ok(time)
}
