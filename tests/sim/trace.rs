//! Short forms of events, actions and records, for the trace of a seed that is replayed.

use std::fmt::Write;

use crate::engine::{Action, Input};
use crate::model::{Change, FromEtcd, Record, Reply, Task, ToEtcd, Volume, Work, WorkEvent};

/// `Debug` output without the fields that are empty, and with ids as they are shown elsewhere.
fn brief(value: &dyn std::fmt::Debug) -> String {
    let mut text = String::new();
    for part in format!("{value:?}").replace('"', "").split_inclusive(", ") {
        let empty = [": {}", ": None", ": []", ": false", ": <0 mount flags>"];
        let field = part.trim_end_matches([',', ' ']);
        if !empty.iter().any(|end| field.ends_with(end)) || field.contains(" { ") {
            text.push_str(part);
        }
    }
    for kind in ["RecordId(", "Serial(", "OpId("] {
        text = text.replace(kind, "Id(");
    }
    for kind in ["Volume", "Snapshot", "Consumer", "Group", "Secret", "Plugin", "Node"] {
        text = text.replace(&format!("{kind}Name("), "(");
    }
    let mut parts = text.split(" Id(");
    let mut text = parts.next().unwrap_or_default().to_string();
    for part in parts {
        let (id, rest) = part.split_once(')').unwrap_or((part, ""));
        _ = write!(text, " {:04x}{rest}", id.parse::<u64>().unwrap_or_default() >> 48);
    }
    text.replace(", unknown: {}", "").replace("ExternalId(", "(")
}

pub fn event(event: &Input) -> String {
    match event {
        Input::Work(WorkEvent::Finished { task, outcome: Ok(Reply::PluginInfo(_)) }) => format!("task {task}: ready"),
        Input::Work(WorkEvent::Finished { task, outcome: Ok(reply) }) => format!("task {task}: {}", brief(reply)),
        Input::Work(WorkEvent::Finished { task, outcome: Err(failure) }) => format!("task {task}: {failure}"),
        Input::Etcd(FromEtcd::Snapshot { revision, .. }) => format!("a snapshot of etcd at revision {revision}"),
        Input::Etcd(FromEtcd::Changed { revision, .. }) => format!("revision {revision}"),
        event => brief(event),
    }
}

pub fn action(action: &Action) -> String {
    match action {
        Action::Run(Task { id, work: Work::Call(request) }) => format!("task {id}: {}", brief(&request.call)),
        Action::Run(Task { id, work }) => format!("task {id}: {}", brief(work)),
        Action::Tell(told) => format!("log: {} {}: {}", told.kind, told.name, told.message),
        Action::Etcd(ToEtcd::Commit { id, transaction }) => {
            let keys: Vec<_> = transaction.writes.iter().map(|(change, _)| change.key().to_string()).collect();
            format!("transaction {id}: {}", keys.join(" "))
        }
        action => brief(action),
    }
}

fn volume(volume: &Volume) -> String {
    let Volume { name, lifecycle, availability, claims, attachments, expansion, node_expansion, modification, .. } =
        volume;
    let pending_changes = (expansion, node_expansion, modification);
    format!(
        "{name} {availability} {} {}",
        brief(&(lifecycle, claims, attachments, pending_changes)),
        brief(&volume.external_id())
    )
}

pub fn changes<'a>(changes: impl Iterator<Item = &'a Change>) -> String {
    let line = |change: &Change| match change {
        Change::Put(Record::Volume(body)) => format!("put {} {}", change.key(), volume(body)),
        Change::Put(Record::Presence(body)) => {
            let plugins: Vec<_> =
                body.plugins.iter().map(|(name, status)| format!("{name} {}", status.state)).collect();
            format!("put {} {}", change.key(), brief(&(plugins, body.session, body.halting, body.cleaned)))
        }
        Change::Put(record) => format!("put {}", brief(record)),
        Change::Delete(key) => format!("delete {key}"),
    };
    changes.map(|change| format!("\n{:18}{}", "", line(change))).collect()
}
