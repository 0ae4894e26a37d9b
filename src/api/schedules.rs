//! Schedules in requests and replies.

use std::time::Duration;

use super::{replies, requests};
use crate::model::{Invalid, Keep, KeptSnapshot, Request, Schedule, ScheduleSpec, View, format_timestamp};
use crate::proto::berth as pb;

pub fn keep(spec: &pb::ScheduleSpec) -> Keep {
    Keep {
        last: spec.keep_last,
        hourly: spec.keep_hourly,
        daily: spec.keep_daily,
        weekly: spec.keep_weekly,
        monthly: spec.keep_monthly,
    }
}

pub fn set_request(request: &pb::SetScheduleRequest) -> Result<Request, Invalid> {
    let (spec, every) = (&request.spec, Duration::from_secs(request.spec.every_seconds));
    let spec = ScheduleSpec::check(&spec.volumes, every, keep(spec), spec.params.clone(), &spec.secrets)?;
    Ok(Request::SetSchedule { name: requests::name("schedule", &request.name)?, spec: Box::new(spec), declarer: None })
}

/// Without the list of its snapshots.
pub fn summary(schedule: &Schedule, view: &dyn View) -> pb::Schedule {
    let (spec, status, last) = (&schedule.spec, view.schedule_status(schedule), schedule.last_result.as_ref());
    let spec = pb::ScheduleSpec {
        volumes: spec.volumes.iter().map(ToString::to_string).collect(),
        every_seconds: spec.every_seconds.into(),
        keep_last: spec.keep.last,
        keep_hourly: spec.keep.hourly,
        keep_daily: spec.keep.daily,
        keep_weekly: spec.keep.weekly,
        keep_monthly: spec.keep.monthly,
        params: spec.params.clone(),
        secrets: spec.secrets.iter().map(|(key, name)| (key.clone(), name.to_string())).collect(),
        ..Default::default()
    };
    pb::Schedule {
        name: schedule.name.to_string(),
        spec: Some(spec).into(),
        declared_by: schedule.declared_by.iter().map(ToString::to_string).collect(),
        next_run: format_timestamp(status.next_run),
        running: status.running.map(|name| name.to_string()),
        last_run: last.map(|last| format_timestamp(last.time)),
        last_snapshot: last.and_then(|last| last.outcome.as_ref().ok()).map(ToString::to_string),
        last_error: last.and_then(|last| last.outcome.as_ref().err()).map(|reason| replies::sentence(reason)),
        snapshot_count: status.snapshots.try_into().unwrap_or(u32::MAX),
        ..Default::default()
    }
}

pub fn in_full(schedule: &Schedule, view: &dyn View) -> pb::Schedule {
    let show = |KeptSnapshot { name, time, reasons }| pb::KeptSnapshot {
        name: name.to_string(),
        time: format_timestamp(time),
        reasons: reasons.iter().map(ToString::to_string).collect(),
        ..Default::default()
    };
    pb::Schedule { snapshots: view.kept_snapshots(schedule).into_iter().map(show).collect(), ..summary(schedule, view) }
}
