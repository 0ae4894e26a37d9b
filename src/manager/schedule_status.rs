//! Reads from the records when a schedule runs next, why each of its snapshots is kept, and what is wrong with it.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::catalog::Catalog;
use super::retention::{self, Taken, is_in_future};
use super::status;
use crate::limits;
use crate::model::{
    KeepReason, KeptSnapshot, Phase, Schedule, ScheduleStatus, ScheduledRun, Snapshot, SnapshotName, VolumeName,
    WallTime,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ScheduleProblem {
    VolumeGone(VolumeName),
    /// The last run has failed, or the present one is failing, for this reason.
    Failing(String),
    /// A run was due at this time and has not begun, perhaps behind this snapshot.
    Late(WallTime, Option<SnapshotName>),
    /// The clock is behind this time of a run.
    ClockBehind(WallTime),
}

/// In the past if it is overdue. A last run that is dated in the future must not stop the schedule until then.
pub fn next_run(schedule: &Schedule, now: WallTime) -> WallTime {
    schedule.spec.slot_after(if is_in_future(schedule.last_due, now) { now } else { schedule.last_due })
}

/// Its snapshots, each with its run.
pub fn runs<'a>(
    catalog: &'a Catalog,
    schedule: &Schedule,
) -> impl Iterator<Item = (&'a Arc<Snapshot>, &'a ScheduledRun)> {
    catalog.snapshots_of_schedule(&schedule.name).filter_map(|snapshot| Some((snapshot, snapshot.run.as_deref()?)))
}

/// Its snapshots that are still being taken.
pub fn running<'a>(catalog: &'a Catalog, schedule: &Schedule) -> impl Iterator<Item = &'a Arc<Snapshot>> {
    catalog.snapshots_of_schedule(&schedule.name).filter(|snapshot| snapshot.lifecycle.phase == Phase::Creating)
}

pub fn summary(catalog: &Catalog, schedule: &Schedule, now: WallTime) -> ScheduleStatus {
    ScheduleStatus {
        next_run: next_run(schedule, now),
        running: running(catalog, schedule).next().map(|snapshot| snapshot.name.clone()),
        snapshots: runs(catalog, schedule).filter(|(snapshot, _)| snapshot.lifecycle.phase == Phase::Ready).count(),
    }
}

/// Its snapshots that are ready, the newest first.
pub fn kept(catalog: &Catalog, schedule: &Schedule, now: WallTime) -> Vec<KeptSnapshot> {
    let volumes: BTreeSet<_> =
        schedule.spec.volumes.iter().filter_map(|name| Some(catalog.volume_named(name)?.id)).collect();
    let mut ready: Vec<_> = runs(catalog, schedule).filter(|(it, _)| it.lifecycle.phase == Phase::Ready).collect();
    ready.sort_unstable_by_key(|(_, run)| std::cmp::Reverse(run.number));

    let is_of_others = |snapshot: &Snapshot| snapshot.members.iter().any(|member| !volumes.contains(&member.volume));
    let held = |(snapshot, run): &(&Arc<Snapshot>, &ScheduledRun)| {
        let holds = [
            (snapshot.protected, KeepReason::Protected),
            (catalog.dependents(snapshot.id).next().is_some(), KeepReason::InUse),
            (is_of_others(snapshot), KeepReason::OtherVolume),
        ];
        let reasons = holds.into_iter().filter_map(|(applies, reason)| applies.then_some(reason)).collect();
        KeptSnapshot { name: snapshot.name.clone(), time: run.time, reasons }
    };
    let mut kept: Vec<KeptSnapshot> = ready.iter().map(held).collect();

    // Each volume counts by itself, so that a snapshot of fewer volumes never takes the place of one of more.
    for volume in &volumes {
        let has_volume = |index: &usize| ready[*index].0.members.iter().any(|member| member.volume == *volume);
        let series: Vec<usize> = (0..ready.len()).filter(has_volume).collect();
        let taken = |index: &usize| Taken { number: ready[*index].1.number, time: ready[*index].1.time };
        let reasons = retention::reasons_to_keep(schedule.spec.keep, &Vec::from_iter(series.iter().map(taken)), now);
        for (index, reasons) in series.into_iter().zip(reasons) {
            kept[index].reasons.extend(reasons);
        }
    }
    kept
}

pub fn problem(catalog: &Catalog, schedule: &Schedule, now: WallTime) -> Option<ScheduleProblem> {
    if let Some(gone) = schedule.spec.volumes.iter().find(|name| catalog.volume_named(name).is_none()) {
        return Some(ScheduleProblem::VolumeGone(gone.clone()));
    }
    let running = running(catalog, schedule).next();
    let failing = running.and_then(|snapshot| status::failure(catalog, snapshot.id)).map(ToString::to_string);
    if let Some(reason) = failing.or_else(|| schedule.last_result.clone()?.outcome.err()) {
        return Some(ScheduleProblem::Failing(reason));
    }
    let due = next_run(schedule, now);
    let grace = schedule.spec.every().clamp(*limits::LATE_RUN_SECONDS.start(), *limits::LATE_RUN_SECONDS.end());
    if now > due.saturating_add(grace) {
        return Some(ScheduleProblem::Late(due, running.map(|snapshot| snapshot.name.clone())));
    }
    let ready = runs(catalog, schedule).filter(|(it, _)| it.lifecycle.phase == Phase::Ready && !it.protected);
    let latest = ready.map(|(_, run)| run.time).fold(schedule.last_due, WallTime::max);
    is_in_future(latest, now).then_some(ScheduleProblem::ClockBehind(latest))
}
