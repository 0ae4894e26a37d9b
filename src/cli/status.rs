//! `berth status`, `events` and `metrics`: how the agent is doing.

use std::collections::BTreeMap;

use super::grammar::{Param, Verb};
use super::table::{Listing, Table};
use super::{Invocation, Outcome, node, output, plugin};
use crate::api::rpc;
use crate::model::{Invalid, Standing, printable, quoted};
use crate::proto::berth as pb;

const FOLLOW: Param = Param::switch("follow", "Keep printing events as they happen");
const AFTER: Param = Param::value("after", "SEQUENCE", "Only those after this sequence number");

pub const STATUS: Verb = Verb::new("status", "Show plugins, counts, and everything that is stuck", status)
    .help("It exits 0 whenever the agent answers.\n\nExamples:\n  berth status");

pub const EVENTS: Verb = Verb::new("events", "Print what has happened lately", events).params(&[&[FOLLOW, AFTER]]).help(
    "With --json it prints an array, or with --follow one object on each line.\n\nExamples:\n  berth events --follow",
);

pub const METRICS: Verb = Verb::new("metrics", "Print metrics in Prometheus text format", metrics)
    .help("Examples:\n  berth metrics > /var/lib/node_exporter/berth.prom");

fn status(given: &Invocation) -> Outcome {
    given.show(&given.get(rpc::GET_STATUS, pb::Wait::new())?, describe)
}

fn counts(by_state: &BTreeMap<String, u32>) -> String {
    let present = by_state.iter().filter(|(_, count)| **count > 0);
    let parts: Vec<_> = present.map(|(state, count)| format!("{count} {state}")).collect();
    if parts.is_empty() { "none".into() } else { parts.join(", ") }
}

fn describe(status: &pb::Status) -> String {
    let mut text = Table::default()
        .field("Node", &status.node)
        .field("Version", &status.version)
        .field("Volumes", &counts(&status.volumes))
        .field("Claims", &counts(&status.claims))
        .field("Snapshots", &counts(&status.snapshots))
        .render();
    let mut plugins = Table::with_header(plugin::HEADER);
    status.plugins.iter().for_each(|one| plugin::row(&mut plugins, one));
    text += &plugins.section();
    if status.nodes.len() > 1 || status.nodes.iter().any(|one| one.standing != Standing::Active.as_str()) {
        let mut nodes = Table::with_header(node::HEADER);
        status.nodes.iter().for_each(|one| node::row(&mut nodes, one));
        text += &nodes.section();
    }
    let mut queue = Table::with_header(&["WAITING IN LINE", "FOR", "ON NODE"]);
    for queued in &status.queue {
        queue.row(&[&queued.consumer, &queued.sources.join(" "), queued.node.as_deref().unwrap_or("any")]);
    }
    text += &queue.section();
    text += if status.problems.is_empty() { "\nNo problems.\n" } else { "\nProblems:\n" };
    for pb::Problem { subject, reason, advice, .. } in &status.problems {
        text += &format!("  {}: {}\n", printable(subject), printable(reason));
        if !advice.is_empty() {
            text += &format!("    {}\n", printable(advice));
        }
    }
    text
}

fn sequence(text: &str) -> Result<u64, Invalid> {
    text.trim().parse().map_err(|_| Invalid(format!("{} is not a sequence number", quoted(text))))
}

fn events(given: &Invocation) -> Outcome {
    let (follow, after) = (given.has(&FOLLOW), given.parsed(&AFTER, sequence)?.pop());
    let request = pb::WatchEventsRequest { follow, after: after.unwrap_or(0), ..Default::default() };
    let stream = given.connection()?.events(&request, given.read_timeout())?;
    if given.json && !follow {
        return Listing::new(given, &[]).finish_with(&stream.collect::<Result<Vec<_>, _>>()?, |_, _| ());
    }
    for event in stream {
        let event = event?;
        let pb::Event { time, level, kind, name, message, missed, .. } = &event;
        if *missed > 0 {
            output::note(&format!("({missed} earlier events are no longer kept)"));
        }
        let line = if given.json {
            output::json(&event).lines().map(str::trim_start).collect()
        } else {
            printable(&format!("{time} {level:5} {kind} {name}: {message}"))
        };
        output::print(&(line + "\n"))?;
    }
    Ok(())
}

fn metrics(given: &Invocation) -> Outcome {
    given.show(&given.get(rpc::GET_METRICS, pb::Wait::new())?, |metrics| output::lines(&metrics.text))
}
