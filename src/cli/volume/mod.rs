//! `berth volume`.

mod show;

use super::external::{self, EXTERNAL};
use super::grammar::{Param, Verb};
use super::invocation::NO_WAIT;
use super::spec::{self, MAX_SIZE, MUTABLE_PARAM, SIZE};
use super::table::Listing;
use super::{Invocation, Outcome, output};
use crate::api::requests;
use crate::api::rpc::{self, Rpc, Timed};
use crate::config::{self, volume_keys, volume_spec};
use crate::model::check_map;
use crate::proto::berth as pb;

const NAME: Param = Param::operand("NAME", "The volume");
const OF_PLUGIN: Param = external::PLUGIN;
const IN_GROUP: Param = Param::value("group", "GROUP", "Only those in this group").excludes(EXTERNAL);
const LABELLED: Param = Param::value("label", "KEY=VALUE", "Only those with this label").many().excludes(EXTERNAL);
const FROM_SNAPSHOT: Param = Param::value("from-snapshot", "SNAPSHOT", "The snapshot to go back to").required(true);
const KEEP_AS: Param =
    Param::value("keep-as", "OLD", "The volume that keeps the replaced data [default: NAME-before-TIME]");
const NEW_NAME: Param = Param::operand("NEW", "Its new name");
const ABANDON: Param = Param::switch("force", "Also abandon a teardown that is stuck");

pub const VOLUME: Verb = Verb::family(
    "volume",
    "Create, change, list and remove volumes",
    &[
        Verb::new("create", "Create a volume", create)
            .flags(spec::create_flags)
            .params(&[&[NAME, NO_WAIT]])
            .help(
                "\
The same request again succeeds; a different one is refused, unless the first has failed.

Examples:
  berth volume create db --size 10GiB
  berth volume create media --plugin san --size 2TiB --sharing all --param pool=tank --secret password=san-login
  berth volume create db-copy --from-snapshot nightly",
            ),
        Verb::new("register", "Take on a volume that a plugin already has", create)
            .flags(spec::register_flags)
            .params(&[&[NAME, NO_WAIT]])
            .help("Examples:\n  berth volume register archive --plugin nfs --external-id nas:/archive --context share=/archive"),
        Verb::new("ls", "List volumes", list).params(&[&[OF_PLUGIN, IN_GROUP, LABELLED], external::PARAMS]).help(
            "Examples:\n  berth volume ls --group scratch\n  berth volume ls --external --plugin san",
        ),
        Verb::new("inspect", "Show a volume, its claims, and what it is stuck on", inspect)
            .params(&[&[NAME]])
            .help("Examples:\n  berth volume inspect db --json"),
        Verb::new("stats", "Show a mounted volume's usage and condition", stats)
            .params(&[&[NAME]])
            .help("Examples:\n  berth volume stats db"),
        Verb::new("expand", "Grow a volume and its filesystem", expand)
            .params(&[&[NAME, SIZE.required(true), MAX_SIZE, NO_WAIT]])
            .help("Examples:\n  berth volume expand db --size 20GiB"),
        Verb::new("modify", "Have the plugin change a volume's mutable parameters", modify)
            .params(&[&[NAME, MUTABLE_PARAM.required(true), NO_WAIT]])
            .help("Examples:\n  berth volume modify db --mutable-param iops=3000"),
        Verb::new("update", "Change a volume's availability or settings", update)
            .flags(spec::update_flags)
            .params(&[&[NAME, NO_WAIT]])
            .help(
                "\
A drain is done when the volume is down. An empty --group takes the volume out of its group.
Mount flags, the mount group and the context hold from the next stage on, which `berth volume remount` brings about.

Examples:
  berth volume update db --availability drain
  berth volume update share --mount-flag vers=4.1 --mount-flag hard
  berth volume update db --label tier=gold --secret password=new-login",
            ),
        Verb::new("retry", "Try a volume's failed step again now", |given| by_name(given, rpc::RETRY_VOLUME))
            .params(&[&[NAME, NO_WAIT]])
            .help("Examples:\n  berth volume retry db"),
        Verb::new("remount", "Take a volume down and up again", |given| by_name(given, rpc::REMOUNT_VOLUME))
            .params(&[&[NAME, NO_WAIT]])
            .help("Hooks are stopped and started, and claims keep their paths.\n\nExamples:\n  berth volume remount db"),
        Verb::new("restore", "Give a volume a snapshot's data, and print where the replaced data is kept", restore)
            .params(&[&[NAME, FROM_SNAPSHOT, KEEP_AS, NO_WAIT]])
            .help(
                "\
The snapshot is copied first. Then hooks are stopped and started, and claims keep their paths. Nothing is deleted.

Examples:
  berth volume restore db --from-snapshot before-upgrade --keep-as db-ruined",
            ),
        Verb::new("rename", "Give a volume another name", rename)
            .params(&[&[NAME, NEW_NAME]])
            .help("Refused while it is claimed, or declared by a manifest.\n\nExamples:\n  berth volume rename db ledger"),
        Verb::new("rm", "Delete a volume and its data", |given| given.act(rpc::DELETE_VOLUME, given.name_request(&NAME)?))
            .params(&[&[NAME, NO_WAIT]])
            .help("Refused while the volume is claimed.\n\nExamples:\n  berth volume rm db"),
        Verb::new("deregister", "Forget a volume and keep its data", deregister)
            .params(&[&[NAME, ABANDON, NO_WAIT]])
            .help("Refused while the volume is claimed.\n\nExamples:\n  berth volume deregister archive"),
    ],
);

/// Makes the change, and with `--json` prints the volume as it then is.
fn change<Q: Timed>(given: &Invocation, rpc: Rpc<Q, pb::Operation>, request: Q) -> Outcome {
    given.change(rpc, request)?;
    if given.json { inspect(given) } else { Ok(()) }
}

fn by_name(given: &Invocation, rpc: Rpc<pb::NameRequest, pb::Operation>) -> Outcome {
    // A retry can end with the volume gone, so there may be nothing to inspect.
    given.act(rpc, given.name_request(&NAME)?)
}

fn create(given: &Invocation) -> Outcome {
    let name = given.name(&NAME)?;
    let mut request = pb::CreateVolumeRequest { name: name.clone(), ..Default::default() };
    volume_keys::read(volume_keys::of_spec(request.spec.mut_or_insert_default()), given)?;
    let spec = volume_spec::check(request.spec.get_or_default().clone())?;
    config::remarks(&spec).iter().for_each(|remark| output::note(remark));
    change(given, rpc::CREATE_VOLUME, request)?;
    if given.json { Ok(()) } else { output::print(&(name + "\n")) }
}

fn list(given: &Invocation) -> Outcome {
    let request = pb::ListRequest {
        plugin: given.optional_name(&OF_PLUGIN)?,
        group: given.optional_name(&IN_GROUP)?,
        labels: given.pairs(&LABELLED)?,
        ..Default::default()
    };
    if given.has(&EXTERNAL) {
        return external::list(given, &external::VOLUMES, request);
    }
    check_map("labels", &request.labels)?;
    let mut listing = Listing::new(given, show::HEADER);
    for page in given.connection()?.pages(rpc::LIST_VOLUMES, request, given.read_timeout()) {
        listing.page(&page?.volumes, show::row)?;
    }
    listing.finish()
}

fn inspect(given: &Invocation) -> Outcome {
    given.show(&given.get(rpc::GET_VOLUME, given.name_request(&NAME)?)?, show::describe)
}

fn stats(given: &Invocation) -> Outcome {
    given.show(&given.query(rpc::GET_VOLUME_STATS, given.name_request(&NAME)?)?, show::stats)
}

fn expand(given: &Invocation) -> Outcome {
    let request = pb::ExpandVolumeRequest {
        name: given.name(&NAME)?,
        size_bytes: volume_keys::bound(&volume_keys::SIZE, given)?.unwrap_or(0),
        max_size_bytes: volume_keys::bound(&volume_keys::MAX_SIZE, given)?.unwrap_or(0),
        ..Default::default()
    };
    requests::expand(&request)?;
    change(given, rpc::EXPAND_VOLUME, request)
}

fn modify(given: &Invocation) -> Outcome {
    let (name, mutable_params) = (given.name(&NAME)?, given.pairs(&MUTABLE_PARAM)?);
    let request = pb::ModifyVolumeRequest { name, mutable_params, ..Default::default() };
    requests::modify(&request)?;
    change(given, rpc::MODIFY_VOLUME, request)
}

fn update(given: &Invocation) -> Outcome {
    let mut request = pb::UpdateVolumeRequest { name: given.name(&NAME)?, ..Default::default() };
    volume_keys::read(volume_keys::of_update(&mut request), given)?;
    requests::update(&request)?;
    change(given, rpc::UPDATE_VOLUME, request)
}

fn restore(given: &Invocation) -> Outcome {
    let request = pb::RestoreVolumeRequest {
        name: given.name(&NAME)?,
        from_snapshot: given.text(&FROM_SNAPSHOT)?.unwrap_or_default(),
        keep_as: given.text(&KEEP_AS)?,
        ..Default::default()
    };
    requests::restore(&request)?;
    let operation = given.change(rpc::RESTORE_VOLUME, request)?;
    given.show(&operation, |operation| output::lines(operation.created.as_deref().unwrap_or_default()))
}

fn rename(given: &Invocation) -> Outcome {
    let (name, new_name) = (given.name(&NAME)?, given.name(&NEW_NAME)?);
    given.act(rpc::RENAME_VOLUME, pb::RenameVolumeRequest { name, new_name, ..Default::default() })
}

fn deregister(given: &Invocation) -> Outcome {
    given.act(rpc::DEREGISTER_VOLUME, pb::NameRequest { force: given.has(&ABANDON), ..given.name_request(&NAME)? })
}
