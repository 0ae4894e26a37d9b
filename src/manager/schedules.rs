//! Schedules: the requests, and the steps of a run. A run asks for a snapshot as a user would, and prunes only once
//! that is ready.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::catalog::Catalog;
use super::journal::Journal;
use super::reasons::{self, Note, Refusal};
use super::timetable::Timetable;
use super::{capabilities, schedule_status, snapshots};
use crate::limits;
use crate::model::{
    Accepted, Feature, Goal, Key, NewSnapshot, NodeName, Phase, Record, RecordId, RunResult, Schedule, ScheduleName,
    ScheduleSpec, ScheduledRun, Snapshot, SnapshotName, Unknown, WallTime, compact_timestamp, suffixed_name,
};

/// `declarer` is the node whose `volumes_dir` asks, if it is not a command.
pub fn set(
    journal: &mut Journal,
    name: ScheduleName,
    spec: ScheduleSpec,
    declarer: Option<NodeName>,
    now: WallTime,
) -> Result<Accepted, Refusal> {
    let catalog = journal.catalog();
    let mut schedule = match catalog.schedule(&name) {
        Some(earlier) => Schedule::clone(earlier),
        None if catalog.schedules_after("").count() >= limits::SCHEDULES => return Err(Refusal::TooManySchedules),
        None => Schedule {
            name: name.clone(),
            spec: spec.clone(),
            declared_by: BTreeSet::new(),
            last_due: now,
            last_ended: 0,
            last_result: None,
            unknown: Unknown::new(),
        },
    };
    if catalog.schedule(&name).is_none() {
        // It takes up the snapshots that an earlier schedule of its name has left, and prunes after its own first run.
        schedule.last_ended = latest_number(catalog, &schedule);
    }
    if schedule.spec.every_seconds != spec.every_seconds {
        schedule.last_due = now;
    }
    let mut notes = Vec::new();
    if declarer.is_none() && !schedule.declared_by.is_empty() && schedule.spec != spec {
        notes.push(Note::ScheduleDeclared(name.clone()));
    }
    schedule.spec = spec;
    schedule.declared_by.extend(declarer);

    let trial = snapshots::check(catalog, asked_by(catalog, &schedule, now)?)?;
    let profile = capabilities::profile_for(catalog, &trial.plugin, &trial.lifecycle);
    if profile.is_some_and(|profile| profile.plugin.has(Feature::CopySnapshots)) {
        notes.push(Note::PoolCopies(trial.plugin));
    }
    put(journal, schedule);
    Ok(Accepted { goals: Vec::new(), notes: notes.iter().map(Note::to_string).collect() })
}

/// Leaves its snapshots. For a `declarer`, the schedule stays while another node declares it.
pub fn remove(journal: &mut Journal, name: ScheduleName, declarer: Option<NodeName>) -> Accepted {
    let Some(mut schedule) = journal.catalog().schedule(&name).map(|it| Schedule::clone(it)) else {
        return reasons::nothing_to_do(Note::NoSuchSchedule(name));
    };
    schedule.declared_by.retain(|node| Some(node) != declarer.as_ref() && journal.catalog().node(node).is_some());
    if schedule.declared_by.is_empty() {
        journal.delete(Key::Schedule(name));
    } else if declarer.is_some() {
        put(journal, schedule);
    } else {
        journal.delete(Key::Schedule(name.clone()));
        return reasons::nothing_to_do(Note::ScheduleDeclared(name));
    }
    Accepted::default()
}

/// One run more than the timetable has. It does not stand in for the next.
pub fn run_now(
    journal: &mut Journal,
    prefix: Option<&str>,
    name: ScheduleName,
    now: WallTime,
) -> Result<Accepted, Refusal> {
    let schedule = journal.catalog().schedule(&name).cloned().ok_or_else(|| Refusal::NoSuchSchedule(name.clone()))?;
    if schedule_status::running(journal.catalog(), &schedule).count() >= limits::RUNS_AT_ONCE {
        return Err(Refusal::TooManyRuns(name));
    }
    begin_run(journal, prefix, &schedule, now).map(|id| reasons::awaiting(Goal::Ready(id)))
}

/// Takes one step for a schedule whose record, snapshots or time have changed. False if there was none to take.
pub fn step(journal: &mut Journal, timetable: &mut Timetable, prefix: Option<&str>) -> bool {
    let now = timetable.now();
    let Some(name) = journal.take_stale_schedule() else { return false };
    let Some(schedule) = journal.catalog().schedule(&name).cloned() else {
        timetable.forget(&name);
        return true;
    };
    if let Some((snapshot, run)) = ended_run(journal.catalog(), &schedule) {
        end_run(journal, Schedule::clone(&schedule), &snapshot, &run, now);
    } else if timetable.is_due(&schedule, now)
        && schedule_status::running(journal.catalog(), &schedule).next().is_none()
    {
        timetable.forget(&name);
        run_on_time(journal, prefix, Schedule::clone(&schedule), now);
    }
    true
}

/// However many runs were missed, this one makes up for them all.
fn run_on_time(journal: &mut Journal, prefix: Option<&str>, mut schedule: Schedule, now: WallTime) {
    let slot = schedule.spec.slot_of(now);
    let time = if now.saturating_sub(slot) <= limits::CLOCK_SKEW_SECONDS { slot } else { now };
    if let Err(refusal) = begin_run(journal, prefix, &schedule, time) {
        schedule.last_result = Some(RunResult { time, outcome: Err(refusal.to_string()) });
    }
    schedule.last_due = now;
    put(journal, schedule);
}

fn begin_run(
    journal: &mut Journal,
    prefix: Option<&str>,
    schedule: &Schedule,
    time: WallTime,
) -> Result<RecordId, Refusal> {
    let id = journal.new_id();
    let catalog = journal.catalog();
    let mut snapshot = snapshots::new_snapshot(catalog, prefix, id, asked_by(catalog, schedule, time)?)?;
    let number = latest_number(catalog, schedule).saturating_add(1);
    snapshot.run = Some(Box::new(ScheduledRun { schedule: schedule.name.clone(), number, time }));
    journal.put_snapshot(snapshot);
    Ok(id)
}

fn latest_number(catalog: &Catalog, schedule: &Schedule) -> u64 {
    schedule_status::runs(catalog, schedule).map(|(_, run)| run.number).fold(schedule.last_ended, u64::max)
}

fn asked_by(catalog: &Catalog, schedule: &Schedule, time: WallTime) -> Result<NewSnapshot, Refusal> {
    let ScheduleSpec { volumes, params, secrets, .. } = schedule.spec.clone();
    Ok(NewSnapshot { name: free_name(catalog, schedule, time)?, is_group: volumes.len() > 1, volumes, params, secrets })
}

/// Two runs can have one time: in the same second, or on a machine that starts at 1970 after each boot.
fn free_name(catalog: &Catalog, schedule: &Schedule, time: WallTime) -> Result<SnapshotName, Refusal> {
    let mut suffix = format!("-{}", compact_timestamp(time));
    let mut repeat = 1;
    loop {
        let name: SnapshotName = suffixed_name(schedule.name.as_str(), &suffix).map_err(Refusal::Invalid)?;
        if catalog.snapshot_named(name.as_str()).is_none() {
            return Ok(name);
        }
        repeat += 1;
        suffix = format!("-{}-{repeat}", compact_timestamp(time));
    }
}

/// The earliest run that has ended and has not been dealt with.
fn ended_run(catalog: &Catalog, schedule: &Schedule) -> Option<(Arc<Snapshot>, ScheduledRun)> {
    let ended = schedule_status::runs(catalog, schedule).filter(|(snapshot, run)| match snapshot.lifecycle.phase {
        Phase::Ready => run.number > schedule.last_ended,
        Phase::Failed => run.number > schedule.last_ended || !snapshot.protected,
        Phase::Creating | Phase::Deleting => false,
    });
    ended.min_by_key(|(_, run)| run.number).map(|(snapshot, run)| (Arc::clone(snapshot), run.clone()))
}

fn end_run(journal: &mut Journal, mut schedule: Schedule, snapshot: &Snapshot, run: &ScheduledRun, now: WallTime) {
    let outcome = match &snapshot.lifecycle.failure {
        Some(retry_status) => Err(retry_status.failure.to_string()),
        None if prune_some(journal, &schedule, now) => return,
        None => Ok(snapshot.name.clone()),
    };
    if snapshot.lifecycle.phase == Phase::Failed && !snapshot.protected {
        snapshots::discard_failed(journal, snapshot.clone(), snapshot.name.clone());
    }
    if run.number > schedule.last_ended {
        schedule.last_ended = run.number;
        schedule.last_result = Some(RunResult { time: run.time, outcome });
    }
    put(journal, schedule);
}

/// As many as one transaction takes, the oldest first. True if there was any, and so may be more.
fn prune_some(journal: &mut Journal, schedule: &Schedule, now: WallTime) -> bool {
    let kept = schedule_status::kept(journal.catalog(), schedule, now);
    let unwanted = kept.iter().rev().filter(|snapshot| snapshot.reasons.is_empty()).take(limits::PRUNED_AT_ONCE);
    let mut has_pruned = false;
    for snapshot in unwanted {
        has_pruned |= snapshots::delete(journal, snapshot.name.to_string(), false).is_ok();
    }
    has_pruned
}

fn put(journal: &mut Journal, schedule: Schedule) {
    journal.put(Record::Schedule(Arc::new(schedule)));
}
