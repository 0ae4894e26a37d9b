//! `berth schedule`.

use std::time::Duration;

use super::grammar::{Param, Verb};
use super::invocation::NO_WAIT;
use super::spec::{PARAM, SECRET};
use super::table::{Listing, Table, pairs, text};
use super::{Invocation, Outcome, output};
use crate::api::{rpc, schedules};
use crate::model::{Invalid, Keep, format_duration, parse_duration};
use crate::proto::berth as pb;

const NAME: Param = Param::operand("NAME", "The schedule");
const VOLUMES: Param = Param::operand("VOLUME", "Several make one group snapshot").many();
const EVERY: Param = Param::value("every", "TIME", "Runs fall on multiples of this, in UTC").required(true);
const LAST: Param = Param::value("keep-last", "N", "Keep the newest N snapshots");
const HOURLY: Param = Param::value("keep-hourly", "N", "Keep the newest of each of the last N hours that have one");
const DAILY: Param = Param::value("keep-daily", "N", "The same for days");
const WEEKLY: Param = Param::value("keep-weekly", "N", "The same for weeks, which begin on Monday");
const MONTHLY: Param = Param::value("keep-monthly", "N", "The same for months");

pub const SCHEDULE: Verb = Verb::family(
    "schedule",
    "Take and prune snapshots by the clock",
    &[
        Verb::new("set", "Create a schedule, or replace its settings", set)
            .params(&[&[NAME, VOLUMES, EVERY, LAST, HOURLY, DAILY, WEEKLY, MONTHLY, PARAM, SECRET]])
            .help(
                "\
At least one keep rule must be above 0. A schedule prunes only its own snapshots, after a run that has succeeded.

Examples:
  berth schedule set share share --every 1h --keep-hourly 24 --keep-daily 7
  berth schedule set nightly db wal --every 1d --keep-daily 7 --keep-monthly 12",
            ),
        Verb::new("ls", "List schedules", list).help("Examples:\n  berth schedule ls"),
        Verb::new("inspect", "Show the next run, the last result, and why each snapshot is kept", inspect)
            .params(&[&[NAME]])
            .help("Examples:\n  berth schedule inspect nightly"),
        Verb::new("run", "Take a snapshot now, and print its name", run)
            .params(&[&[NAME, NO_WAIT]])
            .help("It counts for retention like any other run.\n\nExamples:\n  berth schedule run nightly"),
        Verb::new("rm", "Remove a schedule, and leave its snapshots", remove)
            .params(&[&[NAME]])
            .help("Examples:\n  berth schedule rm nightly"),
    ],
);

fn set(given: &Invocation) -> Outcome {
    let count = |param| given.parsed(param, Keep::parse_count).map(|mut counts| counts.pop().unwrap_or(0));
    let every = given.parsed(&EVERY, parse_duration)?.pop().unwrap_or_default();
    if every.subsec_nanos() != 0 {
        return Err(Invalid("give whole seconds, and at least 1s".into()).within(&EVERY.label()).into());
    }
    let spec = pb::ScheduleSpec {
        volumes: given.texts(&VOLUMES)?,
        every_seconds: every.as_secs(),
        keep_last: count(&LAST)?,
        keep_hourly: count(&HOURLY)?,
        keep_daily: count(&DAILY)?,
        keep_weekly: count(&WEEKLY)?,
        keep_monthly: count(&MONTHLY)?,
        params: given.pairs(&PARAM)?,
        secrets: given.pairs(&SECRET)?,
        ..Default::default()
    };
    let request = pb::SetScheduleRequest { name: given.name(&NAME)?, spec: Some(spec).into(), ..Default::default() };
    schedules::set_request(&request)?;
    given.change(rpc::SET_SCHEDULE, request)?;
    if given.json { inspect(given) } else { Ok(()) }
}

fn list(given: &Invocation) -> Outcome {
    let mut listing = Listing::new(given, &["NAME", "VOLUMES", "EVERY", "KEEP", "SNAPSHOTS", "NEXT", "LAST"]);
    for page in given.connection()?.pages(rpc::LIST_SCHEDULES, pb::ListRequest::new(), given.read_timeout()) {
        listing.page(&page?.schedules, |table, schedule| {
            let (spec, count) = (&schedule.spec, schedule.snapshot_count.to_string());
            let last = if schedule.last_error.is_some() { "failed" } else { text(&schedule.last_run) };
            table.row(&[
                &schedule.name,
                &spec.volumes.join(","),
                &every(spec),
                &keep(spec),
                &count,
                &schedule.next_run,
                last,
            ]);
        })?;
    }
    listing.finish()
}

fn inspect(given: &Invocation) -> Outcome {
    given.show(&given.get(rpc::GET_SCHEDULE, given.name_request(&NAME)?)?, |schedule| {
        let result = match &schedule.last_error {
            Some(reason) => format!("failed: {reason}"),
            None => text(&schedule.last_snapshot).into(),
        };
        let fields = Table::default()
            .field("Name", &schedule.name)
            .field("Volumes", &schedule.spec.volumes.join(", "))
            .field("Every", &every(&schedule.spec))
            .field("Keep", &keep(&schedule.spec))
            .field("Params", &pairs(&schedule.spec.params))
            .field("Secrets", &pairs(&schedule.spec.secrets))
            .field("Declared on", &schedule.declared_by.join(", "))
            .field("Next run", &schedule.next_run)
            .field("Running", text(&schedule.running))
            .field("Last run", text(&schedule.last_run))
            .field("Last result", &result)
            .render();
        let mut snapshots = Table::with_header(&["SNAPSHOT", "TIME", "KEPT AS"]);
        for snapshot in &schedule.snapshots {
            let reasons = snapshot.reasons.join(", ");
            snapshots.row(&[
                &snapshot.name,
                &snapshot.time,
                if reasons.is_empty() { "(goes after the next run)" } else { &reasons },
            ]);
        }
        fields + &snapshots.section()
    })
}

fn every(spec: &pb::ScheduleSpec) -> String {
    format_duration(Duration::from_secs(spec.every_seconds))
}

fn keep(spec: &pb::ScheduleSpec) -> String {
    let rules = schedules::keep(spec).rules().into_iter().filter(|(_, count)| *count > 0);
    rules.map(|(rule, count)| format!("{rule}={count}")).collect::<Vec<_>>().join(",")
}

fn run(given: &Invocation) -> Outcome {
    let operation = given.change(rpc::RUN_SCHEDULE, given.name_request(&NAME)?)?;
    given.show(&operation, |operation| output::lines(text(&operation.created)))
}

fn remove(given: &Invocation) -> Outcome {
    given.act(rpc::DELETE_SCHEDULE, given.name_request(&NAME)?)
}
