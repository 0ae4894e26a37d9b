//! `berth state`.

use super::grammar::Verb;
use super::process::CONFIG;
use super::{Invocation, Outcome, output};
use crate::agent::{self, Acceptance};
use crate::api::Error;
use crate::config;

pub const STATE: Verb = Verb::family(
    "state",
    "Go on after the agent's records were lost or put back",
    &[Verb::new("accept", "Accept records that are older than the machine, with the agent stopped", accept)
        .params(&[&[CONFIG]])
        .help(
            "\
The agent refuses to start on an older backup, or on an empty state_dir beside volumes that it once had. If the newer
records are gone for good, this makes it go on with what there is. It unmounts and deletes nothing: mounted volumes
keep their claims, and the others stay with their plugins, where `berth volume register` finds them.

Examples:
  berth state accept
  berth state accept --config /etc/berth/berth.toml",
        )],
);

fn accept(given: &Invocation) -> Outcome {
    let config = config::load(given.path(&CONFIG))?;
    let acceptance = agent::accept_state(&config).map_err(Error::refused)?;
    given.show(&acceptance, |acceptance| output::lines(&explain(acceptance)))
}

fn explain(Acceptance { reasons, mounted, dropped, unknown, missing }: &Acceptance) -> String {
    if reasons.is_empty() {
        return "Nothing shows that the records are older than this machine. Nothing was changed.".into();
    }
    let mut text = format!("The state is accepted, although {}.\n", reasons.join("; "));
    for (heading, items) in [
        ("These volumes are still mounted, and keep their latest records and claims", mounted),
        (
            "These records were dropped, and any data left alone. Each was being deleted, or gave way to a mounted volume",
            dropped,
        ),
        (
            "These volumes of the built-in plugin have no record. Their data stays; adopt each with\n\
             `berth volume register NAME --plugin local --external-id ID`",
            unknown,
        ),
        ("These volumes of the built-in plugin have a record and no data; `berth volume rm` ends the record", missing),
    ] {
        if !items.is_empty() {
            text += &format!("\n{heading}:\n  {}\n", items.join("\n  "));
        }
    }
    text + "\n\
        Any other volume that the records lack stays with its plugin: `berth volume ls --external --plugin P` lists it,\n\
        and `berth volume register` adopts it. Unless name_prefix is set, a manifest makes a NEW, EMPTY volume for a name\n\
        that has no record, so give such a volume its `external_id` in the manifest first. Then start the agent."
}
