//! `berth snapshot`.

use super::external::{self, EXTERNAL, PLUGIN};
use super::grammar::{Param, Verb};
use super::invocation::NO_WAIT;
use super::spec::{PARAM, SECRET};
use super::table::{self, Listing, Table, pairs, size, text};
use super::{Invocation, Outcome, output};
use crate::api::{requests, rpc};
use crate::model::{Invalid, check_secret_refs, check_snapshot_name};
use crate::proto::berth as pb;

const NAME: Param = Param::operand("NAME", "The snapshot");
const VOLUME: Param = Param::operand("VOLUME", "The volume to take it of");
const OF_VOLUME: Param = Param::value("volume", "VOLUME", "Only those of this volume");
const ASK_PLUGIN: Param = Param::switch("external", "Show what the plugin says of it now");
const REPLACE: Param = Param::switch("replace", "Take a new one under the name; the old one goes once that is ready");
const PROTECT: Param = Param::switch("protect", "Refuse `rm` and --replace, and let no schedule prune it");
const NO_PROTECT: Param = Param::switch("no-protect", "Allow those again").excludes(PROTECT);
const FORGET: Param = Param::switch("forget", "Drop the record and leave the plugin's snapshot alone");

pub const SNAPSHOT: Verb = Verb::family(
    "snapshot",
    "Take, list and remove snapshots",
    &[
        Verb::new("create", "Take a snapshot, and wait until it is ready", |given| create(given, false))
            .params(&[&[VOLUME, NAME, PARAM, SECRET, REPLACE, NO_WAIT]])
            .help(
                "\
It takes its volume's secrets unless it is given its own, and outlives the volume. If the name exists, no new one is
taken without --replace.

Examples:
  berth snapshot create db nightly --replace
  berth volume create db-copy --from-snapshot nightly",
            ),
        Verb::new("create-group", "Take a snapshot of several volumes at one instant", |given| create(given, true))
            .params(&[&[NAME, VOLUME.many(), PARAM, SECRET, REPLACE, NO_WAIT]])
            .help(
                "\
Its members are named NAME.VOLUME, and are removed together.

Examples:
  berth snapshot create-group nightly data wal
  berth volume create wal-copy --from-snapshot nightly.wal",
            ),
        Verb::new("ls", "List snapshots", list)
            .params(&[&[OF_VOLUME, PLUGIN], external::PARAMS, &[SECRET.needs(EXTERNAL)]])
            .help("Examples:\n  berth snapshot ls --volume db\n  berth snapshot ls --external --plugin san"),
        Verb::new("inspect", "Show a snapshot", inspect)
            .params(&[&[NAME, ASK_PLUGIN]])
            .help("Examples:\n  berth snapshot inspect nightly"),
        Verb::new("update", "Protect a snapshot, or a whole group, or lift that", update)
            .params(&[&[NAME, PROTECT, NO_PROTECT]])
            .help("Examples:\n  berth snapshot update before-upgrade --protect"),
        Verb::new("rm", "Delete a snapshot, or a whole group", remove)
            .params(&[&[NAME, FORGET, NO_WAIT]])
            .help("Examples:\n  berth snapshot rm nightly"),
    ],
);

/// The name may be that of a group's member.
fn name_request(given: &Invocation) -> Result<pb::NameRequest, Invalid> {
    let name = given.text(&NAME)?.unwrap_or_default();
    check_snapshot_name(&name).map(|()| pb::NameRequest { name, ..Default::default() })
}

fn create(given: &Invocation, group: bool) -> Outcome {
    let request = pb::CreateSnapshotRequest {
        name: given.name(&NAME)?,
        volumes: given.texts(&VOLUME)?,
        group,
        replace: given.has(&REPLACE),
        params: given.pairs(&PARAM)?,
        secrets: given.pairs(&SECRET)?,
        ..Default::default()
    };
    requests::create_snapshot(&request)?;
    given.change(rpc::CREATE_SNAPSHOT, request)?;
    if given.json { inspect(given) } else { output::print(&(given.name(&NAME)? + "\n")) }
}

fn list(given: &Invocation) -> Outcome {
    let request = pb::ListRequest {
        plugin: given.optional_name(&PLUGIN)?,
        volume: given.optional_name(&OF_VOLUME)?,
        secrets: given.pairs(&SECRET)?,
        ..Default::default()
    };
    if given.has(&EXTERNAL) {
        check_secret_refs(&request.secrets)?;
        return external::list(given, &external::SNAPSHOTS, request);
    }
    let mut listing = Listing::new(given, &["NAME", "VOLUME", "PLUGIN", "STATE", "SIZE", "CREATED"]);
    for page in given.connection()?.pages(rpc::LIST_SNAPSHOTS, request, given.read_timeout()) {
        listing.page(&page?.snapshots, |table, snapshot| {
            let (volume, size) = (snapshot.volume.as_deref().unwrap_or("(group)"), size(snapshot.size_bytes));
            table.row(&[&snapshot.name, volume, &snapshot.plugin, &snapshot.state, &size, text(&snapshot.created)]);
        })?;
    }
    listing.finish()
}

fn inspect(given: &Invocation) -> Outcome {
    if given.has(&ASK_PLUGIN) {
        let page = given.query(rpc::GET_EXTERNAL_SNAPSHOT, given.name_request(&NAME)?)?;
        return external::SNAPSHOTS.print(given, &page.entries);
    }
    given.show(&given.get(rpc::GET_SNAPSHOT, name_request(given)?)?, |snapshot| {
        Table::default()
            .field("Name", &snapshot.name)
            .field("ID", &snapshot.id)
            .field("Volume", text(&snapshot.volume))
            .field("Members", &snapshot.members.join(", "))
            .field("Group", text(&snapshot.group))
            .field("Plugin", &snapshot.plugin)
            .field("External ID", text(&snapshot.external_id))
            .field("State", &snapshot.state)
            .field("Step", text(&snapshot.step))
            .field("Error", &table::error(snapshot.error.as_ref()))
            .field("Size", &size(snapshot.size_bytes))
            .field("Created", text(&snapshot.created))
            .field("Schedule", text(&snapshot.schedule))
            .field("Protected", if snapshot.protected { "yes" } else { "" })
            .field("Params", &pairs(&snapshot.params))
            .field("Secrets", &pairs(&snapshot.secrets))
            .render()
    })
}

fn update(given: &Invocation) -> Outcome {
    let protect = (given.has(&PROTECT) || given.has(&NO_PROTECT)).then(|| given.has(&PROTECT));
    let request = pb::UpdateSnapshotRequest { name: name_request(given)?.name, protect, ..Default::default() };
    requests::update_snapshot(&request)?;
    given.change(rpc::UPDATE_SNAPSHOT, request)?;
    if given.json { inspect(given) } else { Ok(()) }
}

fn remove(given: &Invocation) -> Outcome {
    given.act(if given.has(&FORGET) { rpc::FORGET_SNAPSHOT } else { rpc::DELETE_SNAPSHOT }, name_request(given)?)
}
