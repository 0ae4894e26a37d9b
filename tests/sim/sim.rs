//! The deterministic simulator: the real engine, manager and node in a fake world. See docs/simulator.md.
//!
//! It compiles the pure layers itself, so that it can be optimised apart from gRPC and needs nothing exported.

/// Ends the run: a promise of the agent's, or a rule of CSI, is broken.
macro_rules! violated {
    ($($message:tt)+) => { std::panic::resume_unwind(Box::new(format!($($message)+))) };
}

macro_rules! require {
    ($holds:expr, $($message:tt)+) => { if !$holds { violated!($($message)+) } };
}

/// Adds a line to the trace. Nothing is formatted unless a seed is being replayed.
macro_rules! note {
    ($world:expr, $node:expr, $($message:tt)+) => {
        if let Some(trace) = &mut $world.trace {
            trace.push(format!("{:10.3} n{} {}", $world.now.as_secs_f64(), $node, format_args!($($message)+)));
        }
    };
}

#[allow(dead_code, unused_imports)]
#[path = "../../src"]
mod pure {
    pub mod engine;
    pub mod limits;
    pub mod manager;
    pub mod messages;
    pub mod model;
    pub mod node;
    pub mod timer;
}
use pure::{engine, limits, manager, model, node, timer};

mod array;
mod claims;
mod disk;
mod etcd;
mod excuses;
#[cfg(test)]
mod fault_scenarios;
mod health;
mod hooks;
mod host;
mod ledger;
mod machine;
mod mishap;
mod mounts;
mod pair;
#[cfg(all(test, feature = "cluster"))]
mod pair_scenarios;
mod plan;
mod plugin;
mod promises;
mod protection;
mod quiescing;
mod rules;
mod run;
mod scale;
#[cfg(test)]
mod scenarios;
mod stage;
mod threads;
mod trace;
mod transitions;
mod trials;
mod user;
mod watchdog;
mod world;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::time::Instant;

use model::Random;
use plan::{Dice, Plan};
use transitions::TransitionCounts;
use world::{Tally, World};

const USAGE: &str = "usage: sim KIND FIRST COUNT [--keep-going] | trace KIND SEED | \
                     scale NODES VOLUMES | placement; KIND is single, cluster, pair or hasty-pair";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Single,
    Cluster,
    Pair,
    /// The same seeds, with a third of the wait before a takeover. Some must fail.
    HastyPair,
}

impl Kind {
    fn named(word: &str) -> Result<Self, String> {
        Ok(match word {
            "single" => Self::Single,
            "cluster" => Self::Cluster,
            "pair" => Self::Pair,
            "hasty-pair" => Self::HastyPair,
            _ => return Err(USAGE.into()),
        })
    }

    fn make_flags(self) -> &'static str {
        match self {
            Self::Single => "",
            Self::Cluster => " CLUSTER=1",
            Self::Pair => " PAIR=1",
            Self::HastyPair => " PAIR=1 HASTY=1",
        }
    }
}

/// Runs `story`, and gives the rule that it broke or the panic that ended it.
fn guarded<T>(story: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(story)).map_err(|payload| match payload.downcast::<String>() {
        Ok(message) => *message,
        Err(payload) => payload.downcast_ref::<&str>().unwrap_or(&"a panic").to_string(),
    })
}

fn world_of(kind: Kind, seed: u64) -> World {
    let mut dice = Dice(Random(Random(seed).number()));
    let mut plan = match kind {
        Kind::Single | Kind::Cluster => Plan::random(kind == Kind::Cluster, &mut dice),
        Kind::Pair => Plan::pair(&mut dice),
        Kind::HastyPair => Plan { told_timeout: plan::WATCHDOG_TIMEOUT / 3, ..Plan::pair(&mut dice) },
    };
    if seed % 10 == 9 && matches!(kind, Kind::Single | Kind::Cluster) {
        plan.turn_to_protection(&mut dice);
    }
    World::new(plan, dice)
}

fn run_seed(kind: Kind, seed: u64, traced: bool) -> (World, Result<(), String>) {
    let mut world = world_of(kind, seed);
    world.trace = traced.then(Vec::new);
    let verdict = guarded(|| world.live_through_seed());
    (world, verdict)
}

/// Replays a seed, and tells all that happened.
fn story(kind: Kind, seed: u64) -> String {
    let (world, verdict) = run_seed(kind, seed, true);
    let verdict = verdict.map_or_else(|broken| format!("fails: {broken}"), |()| "passes".into());
    let (trace, cluster) = (world.trace.unwrap_or_default().join("\n"), kind.make_flags());
    format!("{trace}\n\nseed {seed} {verdict}\nreplay it with: make sim FIRST={seed} SEEDS=1{cluster}")
}

/// Stops at the first failure and gives its story. With `keep_going`, gives the shortest run of each kind.
fn run_seeds(kind: Kind, seeds: std::ops::Range<u64>, keep_going: bool) -> Result<(Tally, TransitionCounts), String> {
    let (mut total, mut kinds) = (Tally::default(), BTreeMap::new());
    let mut transitions = TransitionCounts::default();
    let count = seeds.end - seeds.start;
    for seed in seeds {
        let (world, verdict) = run_seed(kind, seed, false);
        total += world.tally;
        transitions.merge(&world.transitions);
        if let Err(broken) = verdict {
            if !keep_going {
                return Err(story(kind, seed));
            }
            let rule = broken.split(':').next().unwrap_or_default().to_string();
            let (count, shortest) = kinds.entry(rule).or_insert((0, (u64::MAX, seed)));
            (*count, *shortest) = (*count + 1, (*shortest).min((world.tally.turns, seed)));
        }
    }
    let line = |(kind, (count, (turns, seed)))| format!("{count:7} times, as in seed {seed} ({turns} turns): {kind}");
    if kinds.is_empty() {
        return Ok((total, transitions));
    }
    let lines: Vec<_> = kinds.into_iter().map(line).collect();
    Err(format!("{transitions}{}\n{}", lines.join("\n"), total.averages(count)))
}

fn obey(arguments: &[&str]) -> Result<String, String> {
    let number = |text: &str| text.parse::<u64>().map_err(|_| format!("{text} is not a number\n{USAGE}"));
    match arguments {
        ["trace", kind, seed] => Ok(story(Kind::named(kind)?, number(seed)?)),
        [kind, first, count, rest @ ..] if *kind != "scale" && matches!(rest, [] | ["--keep-going"]) => {
            let (first, count, began) = (number(first)?, number(count)?, Instant::now());
            let (tally, transitions) =
                run_seeds(Kind::named(kind)?, first..first.saturating_add(count), !rest.is_empty())?;
            Ok(format!(
                "{transitions}{count} seeds from {first} pass in {:.1?}: {tally}\n{}",
                began.elapsed(),
                tally.averages(count)
            ))
        }
        ["scale", nodes, volumes] => {
            let (nodes, volumes) = (number(nodes)?.max(2) as usize, number(volumes)? as usize);
            guarded(|| scale::cluster(nodes, volumes))
        }
        ["placement"] => guarded(scale::placement),
        _ => Err(USAGE.into()),
    }
}

fn main() -> ExitCode {
    use std::io::Write;
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let outcome = obey(&arguments.iter().map(String::as_str).collect::<Vec<_>>());
    let (Ok(text) | Err(text)) = &outcome;
    _ = writeln!(std::io::stdout(), "{text}");
    ExitCode::from(u8::from(outcome.is_err()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_machine_lives_through_the_first_seeds() {
        let (tally, _) = run_seeds(Kind::Single, 0..600, false).unwrap_or_else(|story| panic!("{story}"));
        assert!(tally.mounts > 4000 && tally.crashes > 1000, "the seeds exercise too little: {tally}");
        assert_eq!(tally.codes.count_ones() as usize, model::Code::ALL.len() - 1, "a code never comes back");
        assert!(tally.ops.count_ones() >= 20, "too few kinds of call are sent: {tally}");
        assert!(tally.pauses > 100 && tally.restores > 20, "the seeds protect too little: {tally}");
    }

    fn assert_pass(kind: Kind, seeds: &[u64]) {
        for &seed in seeds {
            run_seeds(kind, seed..seed + 1, false).unwrap_or_else(|story| panic!("{story}"));
        }
    }

    /// In these, a snapshot fails after it was protected, a cut cannot be discarded, or a paused consumer is released
    /// across a reboot.
    #[test]
    fn one_machine_lives_through_rare_seeds() {
        assert_pass(Kind::Single, &[20049, 27039, 54105]);
    }

    #[cfg(feature = "cluster")]
    #[test]
    fn a_cluster_lives_through_the_first_seeds() {
        let (tally, _) = run_seeds(Kind::Cluster, 0..200, false).unwrap_or_else(|story| panic!("{story}"));
        assert!(
            tally.mounts > 900 && tally.fences > 100 && tally.moves > 300,
            "the seeds exercise too little: {tally}"
        );
        assert!(tally.late_calls > 0, "no call outwaits its lease: {tally}");
        assert!(tally.elections > 400 && tally.stale_writes > 0, "too few leaders are deposed: {tally}");
    }

    /// Each has met a fault that only one seed in thousands meets.
    #[cfg(feature = "cluster")]
    #[test]
    fn a_cluster_lives_through_rare_seeds() {
        assert_pass(
            Kind::Cluster,
            &[958, 1797, 4039, 10502, 11239, 15189, 17119, 23760, 26459, 28788, 46365, 65454, 76455],
        );
    }

    #[cfg(feature = "cluster")]
    #[test]
    fn a_pair_lives_through_the_first_seeds() {
        let (tally, _) = run_seeds(Kind::Pair, 0..200, false).unwrap_or_else(|story| panic!("{story}"));
        assert!(
            tally.resets > 50 && tally.fences > 100 && tally.etcd_restores > 20,
            "the seeds exercise too little: {tally}"
        );
    }

    /// Each has a restore of etcd that met a move, a fence or another restore at a rare moment.
    #[cfg(feature = "cluster")]
    #[test]
    fn a_pair_lives_through_rare_restores() {
        assert_pass(Kind::Pair, &[3548, 4234, 8035, 9433, 14702, 31146, 73100, 96644, 145518]);
    }

    #[cfg(feature = "cluster")]
    #[test]
    fn a_pair_that_waits_for_only_one_timeout_takes_over_from_a_writer() {
        let story = run_seeds(Kind::HastyPair, 0..400, false).err().expect("every seed passes");
        assert!(story.contains("taken over while it writes"), "{story}");
    }

    #[cfg(feature = "cluster")]
    #[test]
    fn ten_nodes_take_three_hundred_volumes_through_a_failover() {
        guarded(|| scale::cluster(10, 300)).unwrap_or_else(|broken| panic!("{broken}"));
    }

    #[test]
    fn a_seed_replays_alike_with_and_without_its_trace() {
        for seed in 0..20 {
            let kinds = if cfg!(feature = "cluster") {
                &[Kind::Single, Kind::Cluster, Kind::Pair][..]
            } else {
                &[Kind::Single]
            };
            let kind = kinds[seed as usize % kinds.len()];
            assert_eq!(story(kind, seed), story(kind, seed));
            assert_eq!(run_seed(kind, seed, true).0.tally, run_seed(kind, seed, false).0.tally);
        }
    }
}
