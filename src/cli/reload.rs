//! `berth reload`.

use super::grammar::Verb;
use super::{Invocation, Outcome};
use crate::api::rpc;
use crate::proto::berth as pb;

pub const RELOAD: Verb = Verb::new("reload", "Read the config and the manifests again", reload).help(
    "\
It does what SIGHUP does, and answers. If a file is wrong it exits 2 with the error, and what that file said before
still holds. It does not wait for volumes to be made or mounted.

Examples:
  berth reload",
);

fn reload(given: &Invocation) -> Outcome {
    given.act(rpc::RELOAD, pb::Wait::new())
}
