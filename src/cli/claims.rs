//! `berth mount`, `unmount`, `wait` and `move`.

use std::path::{Component, Path, PathBuf};

use super::grammar::{Param, Verb};
use super::invocation::NO_WAIT;
use super::{Invocation, Outcome, output};
use crate::api::{requests, rpc};
use crate::model::{ClaimState, Invalid, NodeName};
use crate::proto::berth as pb;

const SOURCES: Param =
    Param::operand("SOURCE", "A volume, group:GROUP for any free member of a group, or snapshot:SNAPSHOT").many();
const READ_ONLY: Param = Param::switch("read-only", "The consumer cannot write");
const AT: Param = Param::value("at", "DIR", "Mount the one source here; it must be empty or absent");
const QUEUE: Param = Param::switch("queue", "Wait in line instead of failing while others have it");
pub const SNAPSHOT: Param =
    Param::switch("snapshot", "Take a snapshot of the volumes, mount that, and remove it after");
/// What `exec` shares with `mount`.
pub const SOURCES_PER_MOUNT: &[Param] = &[SOURCES, READ_ONLY, AT, QUEUE];

const FOR: Param = Param::value("for", "CONSUMER", "Whose claims these are").required(true);
const NODE: Param = Param::value("node", "NODE", "The consumer's node [default: this one]");
const ANY_NODE: Param =
    Param::switch("any-node", "Let berth choose the node, and move the consumer after a drain or fence").excludes(NODE);
const ON_FAILURE: Param = Param::value(
    "on-failure",
    "ACTION",
    "When a mount dies or a hook keeps failing: report, remount or move [default: report]",
);
const STARTED: Param = Param::switch("started", "Also wait for its start hook, which must not itself use this flag");
const PREFER: Param =
    Param::value("prefer", "NODE", "With --any-node, try this node first; never a reason to move").many();
const TO: Param = Param::value("node", "NODE", "Where to [default: the best of the other nodes]");
const VOLUMES: Param =
    Param::operand("VOLUME", "[default: all that the consumer has or waits for]").many().required(false);
const ASSUME_GONE: Param = Param::switch("assume-gone", "Accept the plugin's NOT_FOUND, once nothing is left mounted");

pub const MOUNT: Verb = Verb::new("mount", "Claim volumes for a consumer, and print their paths", mount)
    .params(&[&[FOR], SOURCES_PER_MOUNT, &[NODE, ANY_NODE, PREFER, ON_FAILURE, NO_WAIT]])
    .help(
        "\
All of the sources are claimed, or none. Claims outlast restarts and reboots, with the same paths.

Examples:
  berth mount db --for postgres
  berth mount media --for samba --at /srv/media
  berth mount db group:scratch --for backup --read-only --queue",
    );

pub const UNMOUNT: Verb = Verb::new("unmount", "Release a consumer's claims", unmount)
    .params(&[&[VOLUMES, FOR, NODE, ASSUME_GONE, NO_WAIT]])
    .help(
        "\
A claim is held until its stop hook has succeeded and no file in it is open.

Examples:
  berth unmount db --for postgres
  berth unmount --for backup",
    );

pub const WAIT: Verb = Verb::new("wait", "Wait until all of a consumer's claims are mounted", wait)
    .params(&[&[FOR, NODE, STARTED]])
    .help("It also waits for the consumer to have a claim.\n\nExamples:\n  berth wait --for samba --timeout 2m");

pub const MOVE: Verb = Verb::new("move", "Move an --any-node consumer to another node", move_consumer)
    .params(&[&[FOR, TO, NO_WAIT]])
    .help(
        "\
Consumers that share its single-node volumes go with it. As in a drain, it must let go through its stop hook. Naming
the node that it is leaving calls the move off.

Examples:
  berth move --for nfs --node nas-02",
    );

/// Checked as the agent will check it.
pub fn mount_request(given: &Invocation, consumer: String) -> Result<pb::MountRequest, Invalid> {
    let (names, at) = (given.texts(&SOURCES)?, given.parsed(&AT, absolute)?.pop());
    if at.is_some() && names.len() > 1 {
        return Err(Invalid("--at takes one source; mount each with a command of its own".into()));
    }
    let source = |name| pb::Source {
        name,
        read_only: given.has(&READ_ONLY),
        snapshot: given.has(&SNAPSHOT),
        at: at.clone(),
        ..Default::default()
    };
    let request = pb::MountRequest {
        consumer,
        sources: names.into_iter().map(source).collect(),
        queue: given.has(&QUEUE),
        node: given.text(&NODE)?,
        any_node: given.has(&ANY_NODE),
        prefer: given.texts(&PREFER)?,
        on_failure: given.text(&ON_FAILURE)?,
        ..Default::default()
    };
    requests::mount_request(&request, &any_node()?).map(|_| request)
}

fn absolute(at: &str) -> Result<String, Invalid> {
    let climbs = |part: &Component| matches!(part, Component::CurDir | Component::ParentDir);
    // The way up from the working directory exists, so it can be resolved here; the agent takes no `..`.
    let up: PathBuf = Path::new(at).components().take_while(climbs).collect();
    let path = match Path::new(at).strip_prefix(&up) {
        Ok(rest) if !up.as_os_str().is_empty() => up.canonicalize().map(|start| start.join(rest)),
        _ => std::path::absolute(at),
    };
    let path = path.map_err(|error| Invalid(error.to_string()))?;
    path.into_os_string().into_string().map_err(|_| Invalid("the working directory's name is not UTF-8 text".into()))
}

fn print_claims(given: &Invocation, operation: pb::Operation) -> Outcome {
    // A script would write to any path that it is given, so one that is not mounted yet is left out.
    let is_usable = |claim: &&pb::Claim| operation.done || claim.state == ClaimState::Mounted.as_str();
    if given.json {
        return output::print(&(output::json(&operation.claims) + "\n"));
    }
    let paths = operation.claims.iter().filter(is_usable).filter_map(|claim| claim.path.as_deref());
    output::print(&paths.map(output::lines).collect::<String>())
}

fn mount(given: &Invocation) -> Outcome {
    print_claims(given, given.change(rpc::MOUNT, mount_request(given, given.name(&FOR)?)?)?)
}

fn unmount(given: &Invocation) -> Outcome {
    let request = pb::UnmountRequest {
        consumer: given.name(&FOR)?,
        volumes: given.texts(&VOLUMES)?,
        node: given.text(&NODE)?,
        assume_gone: given.has(&ASSUME_GONE),
        ..Default::default()
    };
    requests::unmount(&request, &any_node()?)?;
    given.act(rpc::UNMOUNT, request)
}

fn wait(given: &Invocation) -> Outcome {
    let (consumer, node) = (given.name(&FOR)?, given.optional_name(&NODE)?);
    print_claims(
        given,
        given.change(
            rpc::AWAIT_CONSUMER,
            pb::MountRequest { consumer, node, started: given.has(&STARTED), ..Default::default() },
        )?,
    )
}

/// The agent fills in its own name. Any will do for checking the rest of a request before it is sent.
fn any_node() -> Result<NodeName, Invalid> {
    "any".parse()
}

fn move_consumer(given: &Invocation) -> Outcome {
    let (consumer, node) = (given.name(&FOR)?, given.optional_name(&TO)?);
    given.act(rpc::MOVE_CONSUMER, pb::MountRequest { consumer, node, ..Default::default() })
}
