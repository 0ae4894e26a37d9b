//! Rounds of faults and of an operator's acts on an HA pair. The service's own log shows any second writer.

use std::collections::BTreeMap;
use std::env;
use std::thread::sleep;
use std::time::Duration;

use rustix::process::Signal;

use super::{setting, spread};
use crate::cluster::with_etcd;
use crate::harness::*;
use crate::pair::{BOTH_ACTIVE, NAMES, Pair};

/// Each happens to the head that has the service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Move,
    Drain,
    Shutdown,
    FenceWhileAlive,
    Restart,
    Crash,
    /// The other head cuts its power.
    FreezeWithBmc,
    /// Its watchdog does.
    FreezeWithoutBmc,
    PowerCutWithoutBmc,
    CutOffWithoutBmc,
}

const FAULTS: [Fault; 10] = [
    Fault::Move,
    Fault::FreezeWithBmc,
    Fault::Restart,
    Fault::FreezeWithoutBmc,
    Fault::Drain,
    Fault::Crash,
    Fault::CutOffWithoutBmc,
    Fault::Shutdown,
    Fault::FenceWhileAlive,
    Fault::PowerCutWithoutBmc,
];

#[test]
fn a_writing_service_never_runs_on_both_heads_and_always_comes_back() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let (rounds, seed) = (setting("BERTH_CHAOS_ROUNDS", FAULTS.len()), setting("BERTH_CHAOS_SEED", 1));
            let has_defaults = env::var("BERTH_CHAOS_DEFAULT_TIMEOUTS").is_ok_and(|value| !value.is_empty());
            let seconds = if has_defaults { 10 } else { 2 };
            let pair = Pair::new(rig, etcd).with("node_timeout", &format!("{seconds}s")).with("rejoin", true);
            let mut pair = pair.with_watchdogs(seconds).with_fence_command().serving();
            let (mut dice, mut gaps) = (Dice(seed as u64), BTreeMap::<_, Vec<_>>::new());
            for (round, fault) in (1..=rounds).zip(FAULTS.into_iter().cycle()) {
                eprintln!("round {round}: {fault:?}");
                // So that the fault lands at any point between two renewals of the lease.
                sleep(Duration::from_millis(dice.below(300 * seconds as usize) as u64));
                mend(&mut pair);
                if let Some(gap) = inflict(&mut pair, fault) {
                    gaps.entry(fault).or_default().push(gap);
                }
            }
            mend(&mut pair);
            report(&format!("a pair, {rounds} rounds, seed {seed}, timeouts of {seconds}s: never two writers"));
            for (fault, gaps) in gaps {
                report(&format!("gap in writes, {fault:?}, {}", spread(gaps)));
            }
        });
    });
}

/// Gives the gap in writes, if the fault moves the service.
fn inflict(pair: &mut Pair, fault: Fault) -> Option<Duration> {
    let active = pair.writer();
    let (head, name) = (&mut pair.heads[active], NAMES[active]);
    head.power.set_bmc(fault == Fault::FreezeWithBmc);
    match fault {
        Fault::Move => drop(head.agent.ok("move --for nfs")),
        Fault::Drain => drop(head.agent.ok(&format!("node drain {name}"))),
        Fault::FenceWhileAlive => drop(head.agent.ok(&format!("node fence {name} --no-wait"))),
        Fault::Shutdown => {
            head.agent.ok("shutdown");
            head.exited();
            head.boot();
        }
        Fault::Restart | Fault::Crash => {
            head.restart(if fault == Fault::Crash { Signal::KILL } else { Signal::TERM });
            return None;
        }
        Fault::FreezeWithBmc | Fault::FreezeWithoutBmc => head.agent.signal(Signal::STOP),
        Fault::PowerCutWithoutBmc => head.power.cut(),
        Fault::CutOffWithoutBmc => head.cable.pull(),
    }
    pair.await_writer(1 - active);
    if fault == Fault::Drain {
        pair.heads[1 - active].agent.ok(&format!("node activate {name}"));
    }
    Some(pair.last_gap())
}

/// Brings the pair back to full strength. Only power and cables need the operator.
fn mend(pair: &mut Pair) {
    until(|| {
        for head in &mut pair.heads {
            head.cable.plug_in();
            if head.power.is_off() {
                head.power_on();
            }
        }
        pair.heads.iter().all(|head| head.standings() == BOTH_ACTIVE && head.is_armed(0) && head.is_armed(1))
    });
    pair.heads.iter().for_each(|head| head.agent.await_no_problem());
    pair.writer();
}
