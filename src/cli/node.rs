//! `berth node`.

use super::grammar::{Param, Verb};
use super::invocation::NO_WAIT;
use super::table::{Listing, Table, yes_no};
use super::{Invocation, Outcome};
use crate::api::rpc::{self, Rpc};
use crate::model::parse_duration;
use crate::proto::berth as pb;

const NAME: Param = Param::operand("NODE", "The node");
const FORCE: Param = Param::switch("force", "Do not wait for consumers to let go");
const AT_ONCE: Param = Param::switch("force", "Do not wait for a node that holds its lease to tear down");
const FOR: Param = Param::value("for", "TIME", "How long, such as 30m").required(true);

pub const NODE: Verb = Verb::family(
    "node",
    "List, drain and fence the nodes of a cluster",
    &[
        Verb::new("ls", "List nodes", list).help("Examples:\n  berth node ls"),
        Verb::new("drain", "Take all volumes off a node", |given| act(given, rpc::DRAIN_NODE))
            .params(&[&[NAME, FORCE, NO_WAIT]])
            .help(
                "Consumers mounted with --any-node move; the rest are evicted.\n\nExamples:\n  berth node drain nas-02",
            ),
        Verb::new("activate", "Let a drained or fenced node have volumes again", |given| {
            act(given, rpc::ACTIVATE_NODE)
        })
        .params(&[&[NAME, NO_WAIT]])
        .help("A fenced node first tears down what it left behind.\n\nExamples:\n  berth node activate nas-02"),
        Verb::new("fence", "Declare a node off, and detach its volumes without it", |given| {
            act(given, rpc::FENCE_NODE)
        })
        .params(&[&[NAME, AT_ONCE, NO_WAIT]])
        .help(
            "\
Make sure first that the node is powered off or cut from the storage. If it still writes, data is corrupted. Nothing
moves off a node that holds its lease until it has torn down or fallen silent.

Examples:
  berth node fence nas-02",
        ),
        Verb::new("maintain", "Keep a node from being fenced automatically, for a time", maintain)
            .params(&[&[NAME, FOR, NO_WAIT]])
            .help("`berth node activate` ends it early.\n\nExamples:\n  berth node maintain nas-02 --for 30m"),
        Verb::new("rm", "Forget a node that is gone", |given| act(given, rpc::REMOVE_NODE))
            .params(&[&[NAME, NO_WAIT]])
            .help("Examples:\n  berth node rm nas-02"),
    ],
);

pub const HEADER: &[&str] = &["NODE", "STATE", "STANDING", "LEADER", "VOLUMES"];

pub fn row(table: &mut Table, node: &pb::Node) {
    let standing = if node.maintained { format!("{}, maintained", node.standing) } else { node.standing.clone() };
    table.row(&[&node.name, &node.state, &standing, yes_no(node.leader), &node.volumes.to_string()]);
}

fn list(given: &Invocation) -> Outcome {
    Listing::new(given, HEADER).finish_with(&given.get(rpc::LIST_NODES, pb::Wait::new())?.nodes, row)
}

fn act(given: &Invocation, rpc: Rpc<pb::NameRequest, pb::Operation>) -> Outcome {
    given.act(rpc, pb::NameRequest { force: given.has(&FORCE), ..given.name_request(&NAME)? })
}

fn maintain(given: &Invocation) -> Outcome {
    let duration = given.parsed(&FOR, parse_duration)?.pop().unwrap_or_default();
    let duration_ms = u64::try_from(duration.as_millis()).unwrap_or(u64::MAX);
    given.act(
        rpc::MAINTAIN_NODE,
        pb::MaintainNodeRequest { name: given.name(&NAME)?, duration_ms, ..Default::default() },
    )
}
