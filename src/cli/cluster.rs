//! `berth cluster`.

use super::grammar::Verb;
use super::invocation::NO_WAIT;
use crate::api::rpc;
use crate::proto::berth as pb;

pub const CLUSTER: Verb = Verb::family(
    "cluster",
    "Look after the records that the nodes share",
    &[Verb::new("accept-restore", "Follow an etcd that was restored from a backup", |given| {
        given.act(rpc::ACCEPT_RESTORE, pb::Wait::new())
    })
    .params(&[&[NO_WAIT]])
    .help(
        "\
What the nodes have up is kept and recorded; all else is as in the backup. Every known node must be running or fenced.

Examples:
  berth cluster accept-restore",
    )],
);
