//! `berth report`: all that a support request needs, as one JSON document.

use std::collections::BTreeMap;

use serde::Serialize;

use super::grammar::Verb;
use super::plugin;
use super::{Invocation, Outcome, output};
use crate::api::{Error, rpc};
use crate::csi::{REDACTED, names_a_secret};
use crate::model::Map;
use crate::proto::berth as pb;

pub const REPORT: Verb = Verb::new("report", "Print one JSON document for a support request", report).help(
    "\
It has the status, volumes, snapshots, recent events and metrics, and no secret or mount flag.

Examples:
  berth report > report.json",
);

#[derive(Default, Serialize)]
struct Report {
    kernel: String,
    architecture: String,
    status: pb::Status,
    volumes: Vec<pb::Volume>,
    snapshots: Vec<pb::Snapshot>,
    schedules: Vec<pb::Schedule>,
    events: Vec<pb::Event>,
    metrics: Vec<String>,
    /// The parts that could not be read, each with the reason. A report is wanted most when something is broken.
    missing: BTreeMap<&'static str, String>,
}

type Part = fn(&Invocation, &mut Report) -> Result<(), Error>;

const PARTS: &[(&str, Part)] = &[
    ("volumes", volumes),
    ("snapshots", snapshots),
    ("schedules", schedules),
    ("events", events),
    ("metrics", metrics),
    ("space", space),
];

fn report(given: &Invocation) -> Outcome {
    let system = rustix::system::uname();
    let mut report = Report {
        kernel: system.release().to_string_lossy().into(),
        architecture: system.machine().to_string_lossy().into(),
        status: given.get(rpc::GET_STATUS, pb::Wait::new())?,
        ..Report::default()
    };
    for (part, gather) in PARTS {
        if let Err(error) = gather(given, &mut report) {
            report.missing.insert(part, error.to_string());
        }
    }
    output::print(&(output::json(&report) + "\n"))
}

fn volumes(given: &Invocation, report: &mut Report) -> Result<(), Error> {
    for page in given.connection()?.pages(rpc::LIST_VOLUMES, pb::ListRequest::new(), given.read_timeout()) {
        for mut volume in page?.volumes {
            let spec = volume.spec.mut_or_insert_default();
            let of_spec = [&mut spec.params, &mut spec.mutable_params, &mut spec.context, &mut spec.labels];
            of_spec.into_iter().chain([&mut volume.context, &mut volume.labels]).for_each(hide_passwords);
            report.volumes.push(volume);
        }
    }
    Ok(())
}

fn snapshots(given: &Invocation, report: &mut Report) -> Result<(), Error> {
    for page in given.connection()?.pages(rpc::LIST_SNAPSHOTS, pb::ListRequest::new(), given.read_timeout()) {
        for mut snapshot in page?.snapshots {
            hide_passwords(&mut snapshot.params);
            report.snapshots.push(snapshot);
        }
    }
    Ok(())
}

fn schedules(given: &Invocation, report: &mut Report) -> Result<(), Error> {
    for page in given.connection()?.pages(rpc::LIST_SCHEDULES, pb::ListRequest::new(), given.read_timeout()) {
        for mut schedule in page?.schedules {
            hide_passwords(&mut schedule.spec.mut_or_insert_default().params);
            report.schedules.push(schedule);
        }
    }
    Ok(())
}

fn events(given: &Invocation, report: &mut Report) -> Result<(), Error> {
    for event in given.connection()?.events(&pb::WatchEventsRequest::new(), given.read_timeout())? {
        report.events.push(event?);
    }
    Ok(())
}

fn metrics(given: &Invocation, report: &mut Report) -> Result<(), Error> {
    let text = given.get(rpc::GET_METRICS, pb::Wait::new())?.text;
    report.metrics = text.lines().filter(|line| !line.starts_with('#')).map(str::to_owned).collect();
    Ok(())
}

fn space(given: &Invocation, report: &mut Report) -> Result<(), Error> {
    report.status.plugins.iter_mut().try_for_each(|one| plugin::add_space(given, one))
}

/// People put passwords in parameters, also as part of a value such as `user=a,pass=b` or a URL, and a report
/// is sent to others.
fn hide_passwords(map: &mut Map) {
    for (key, value) in map {
        let has_password = value.rsplit_once('=').is_some_and(|(keys, _)| names_a_secret(keys));
        let has_login = value.split_once("://").is_some_and(|(_, address)| address.contains('@'));
        if names_a_secret(key) || has_password || has_login {
            *value = REDACTED.into();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parameters_that_look_like_passwords_are_hidden() {
        let pairs = [
            ("chapSecret", "a"),
            ("options", "user=b,pass=c"),
            ("peer", "ftp://d:e@f/"),
            ("pool", "tank"),
            ("vers", "v=4"),
        ];
        let mut map: Map = pairs.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
        hide_passwords(&mut map);
        assert_eq!(Vec::from_iter(map.into_values()), [REDACTED, REDACTED, REDACTED, "tank", "v=4"]);
    }
}
