//! The seeds that have schedules, restores and a wall clock that jumps, and their rules.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::ledger::{lun_of, position};
use crate::model::{
    Ask, Call, Change, Keep, Map, MountSpec, NewSnapshot, Phase, Record, Request, RestoreRequest, RetryStatus,
    ScheduleSpec, ScheduledRun, SecretRefs, Snapshot, View, VolumeName,
};
use crate::plan::{Consumer, Dice, Mishap, Plan, Product, named};
use crate::run::LULL;
use crate::user::{PATIENT, SNAPSHOTS, Verb, mount_request, unmount_all};
use crate::world::World;

/// The start of 2026, which was a Thursday.
pub const EPOCH: Duration = Duration::from_secs(1_767_225_600);
const SCHEDULE: &str = "often";
const READER: &str = "reader";
const KEPT: u32 = 2;

/// What the stored records have said of snapshots.
#[derive(Default)]
pub struct SnapshotHistory {
    first_stored: BTreeMap<String, u64>,
    /// The scheduled ones that have been ready, by their place on the array.
    good: BTreeMap<usize, ScheduledRun>,
}

impl SnapshotHistory {
    pub fn note_stored(&mut self, change: &Change, now: u64) {
        let Change::Put(Record::Snapshot(snapshot)) = change else { return };
        self.first_stored.entry(snapshot.lifecycle.csi_name.clone()).or_insert(now);
        let (Some(shot), Some(run)) = (position(snapshot.external_id()), &snapshot.run) else { return };
        match snapshot.lifecycle.phase {
            Phase::Ready => drop(self.good.insert(shot, (**run).clone())),
            Phase::Creating | Phase::Failed => drop(self.good.remove(&shot)),
            Phase::Deleting => {}
        }
    }

    pub fn first_stored(&self, csi_name: &str) -> u64 {
        self.first_stored.get(csi_name).copied().unwrap_or_default()
    }
}

pub fn set_schedule(volumes: &[String], every: Duration, keep: Keep) -> Request {
    let spec = ScheduleSpec::check(volumes, every, keep, Map::new(), &Map::new()).expect("a valid schedule");
    Request::SetSchedule { name: named(SCHEDULE), spec: Box::new(spec), declarer: None }
}

impl Plan {
    /// Nobody deletes or gives up data in such a run, so whatever is lost, the agent has lost.
    pub fn turn_to_protection(&mut self, dice: &mut Dice) {
        self.protects = true;
        self.can_bind = true;
        let Product { name, snapshot_polls, max_calls, controllers, .. } = self.products[0].clone();
        self.products = vec![Product { snapshot_polls, max_calls, controllers, ..Product::ordinary(name.as_str()) }];
        for (_, spec) in &mut self.volumes {
            spec.plugin = name.clone();
            spec.topology_required.clear();
        }
        self.consumers.push(Consumer { name: named("vm"), has_hook: true, asks_for_repair: false });
        self.mishaps.retain(|mishap| !matches!(mishap, Mishap::VolumeDestroyed | Mishap::Amnesia));
        self.verbs.retain(|verb| {
            !matches!(
                verb,
                Verb::Remove | Verb::Deregister | Verb::Register | Verb::Restore | Verb::Clone | Verb::RemoveNode
            )
        });
        self.verbs.extend(vec![Verb::Protect; dice.pick(&[10, 20, 40])]);
    }
}

impl World {
    pub fn wall_clock(&self, node: usize) -> Duration {
        let (at, reading) = self.machines[node].wall_clock;
        reading + (self.now - at)
    }

    /// Nothing tells the agent.
    pub fn step_wall_clock(&mut self, node: usize, reading: Duration) {
        note!(self, node, "the wall clock is set to {}", reading.as_secs());
        self.machines[node].wall_clock = (self.now, reading);
    }

    fn stored_snapshots(&self) -> impl Iterator<Item = &Arc<Snapshot>> {
        self.stored().filter_map(|record| if let Record::Snapshot(snapshot) = record { Some(snapshot) } else { None })
    }

    pub fn type_protection_command(&mut self, node: usize) {
        self.check_no_snapshot_is_torn();
        let name = self.dice.pick(&self.plan.volumes).0;
        let mut names: Vec<String> = self.stored_snapshots().map(|it| it.member_name(&it.members[0])).collect();
        let is_own = |snapshot: &&Arc<Snapshot>| snapshot.members.iter().any(|member| member.volume_name == name);
        let own = self.stored_snapshots().filter(is_own).last().map(|snapshot| snapshot.name.to_string());
        names.push("none".into());
        let snapshot = self.dice.pick(&names);
        let request = match (self.dice.below(12), own) {
            (0 | 1, _) => {
                let all = self.plan.volumes.iter().map(|(name, _)| name.to_string());
                let volumes: Vec<_> = all.take(1 + self.dice.below(2)).collect();
                let every = Duration::from_secs(self.dice.pick(&[20, 60, 300]));
                set_schedule(&volumes, every, Keep { last: KEPT, hourly: self.dice.pick(&[0, 1]), ..Keep::default() })
            }
            (2 | 3, _) => Request::RunSchedule(named(SCHEDULE)),
            (4..=6, Some(snapshot)) => Request::RestoreVolume(RestoreRequest { name, snapshot, keep_as: None }),
            (7, _) => Request::ProtectSnapshot { name: snapshot, protected: !self.dice.one_in(3) },
            (8, _) => return self.jump_wall_clock(node),
            (9, _) => {
                let mount_spec = MountSpec::parse(&format!("snapshot:{snapshot}"), &named(READER), true, None);
                let on = Some(self.machines[node].name.clone());
                let mount_request = mount_request(named(READER), on, vec![mount_spec.expect("a valid source")]);
                Request::Mount { mount_request, queue: false }
            }
            (10, _) => unmount_all(named(READER), self.machines[node].name.clone()),
            _ => {
                let (params, secrets) = (Map::new(), SecretRefs::new());
                let volumes = vec![self.plan.volumes[0].0.clone()];
                Request::ReplaceSnapshot(NewSnapshot {
                    name: named(SNAPSHOTS[0]),
                    volumes,
                    is_group: false,
                    params,
                    secrets,
                })
            }
        };
        self.ask(node, Ask::Change(request), PATIENT);
    }

    fn jump_wall_clock(&mut self, node: usize) {
        let (now, leap) = (self.wall_clock(node), self.dice.span(Duration::from_secs(10 * 365 * 24 * 3600)));
        let reading = self.dice.pick(&[Duration::ZERO, now + leap, now.saturating_sub(leap), EPOCH + self.now]);
        self.step_wall_clock(node, reading);
    }

    /// A schedule's snapshot that was ready goes only once a later one is ready, and never while it is protected.
    pub fn judge_pruning(&self, call: &Call) {
        let (Call::DeleteSnapshot { id } | Call::DeleteGroupSnapshot { id, .. }) = call else { return };
        let shot = position(Some(id)).filter(|shot| self.array.shots.get(*shot).is_some_and(|shot| shot.exists));
        let is_this = |snapshot: &&Arc<Snapshot>| shot.is_some() && position(snapshot.external_id()) == shot;
        let is_guarded = |snapshot: &Arc<Snapshot>| snapshot.protected && !snapshot.is_suspect;
        require!(!self.stored_snapshots().filter(is_this).any(is_guarded), "a protected snapshot is deleted: {id}");
        let Some(run) = shot.and_then(|shot| self.ledger.snapshots.good.get(&shot)) else { return };
        let is_asked_for =
            |request: &Request| matches!(request, Request::DeleteSnapshot { name, .. } if name.starts_with(SCHEDULE));
        let is_later = |snapshot: &Arc<Snapshot>| {
            let exists = position(snapshot.external_id()).is_some_and(|shot| self.array.shots[shot].exists);
            exists
                && snapshot.lifecycle.phase == Phase::Ready
                && snapshot.run.as_ref().is_some_and(|it| it.number > run.number)
        };
        let may_go = self.stored_snapshots().any(is_later) || self.requests_since(0).any(is_asked_for);
        require!(may_go, "the newest good snapshot is pruned: {id}");
    }

    pub fn is_being_restored(&self, name: &VolumeName) -> bool {
        self.stored_volumes().iter().any(|volume| volume.name == *name && volume.is_switching())
    }

    /// After the calm: checks what protection has done, and takes it off so that the run can end like any other.
    pub fn end_protection(&mut self) {
        note!(self, 0, "=== the clocks are set, and the schedule must run");
        (0..self.plan.nodes).for_each(|node| self.step_wall_clock(node, EPOCH + self.now));
        let readers = self.machines.iter().map(|machine| unmount_all(named(READER), machine.name.clone()));
        self.command_all(readers.collect());
        self.retry_what_was_unimplemented();
        self.check_schedule_runs();
        self.check_no_snapshot_is_torn();
        let unprotect = |it: &Arc<Snapshot>| Request::ProtectSnapshot { name: it.name.to_string(), protected: false };
        let mut requests: Vec<_> = self.stored_snapshots().filter(|it| it.protected).map(unprotect).collect();
        requests.push(Request::DeleteSchedule { name: named(SCHEDULE), declarer: None });
        // A restore waits for a snapshot of its volume that was refused, and that snapshot's problem says to remove it.
        let refused = self.stored_snapshots().filter(|it| it.lifecycle.phase == Phase::Failed);
        requests.extend(refused.map(|it| Request::DeleteSnapshot { name: it.name.to_string(), forget: false }));
        self.command_all(requests);
        self.run_for(LULL);
        self.check_everybody_is_resumed();

        let volumes = self.stored_volumes();
        for volume in &volumes {
            require!(
                volume.restore.is_none() && volume.temporary.is_none(),
                "a restore or a reader is left: {volume:?}"
            );
            self.tally.restores += u64::from(volume.name.as_str().contains("-before-"));
        }
        for (index, lun) in self.array.luns.iter_mut().enumerate().filter(|(_, lun)| lun.promised.is_some()) {
            let has_record = volumes.iter().any(|volume| lun_of(volume) == Some(index));
            require!(lun.exists && has_record, "a restore has lost the data that it replaced: {}", lun.id);
            // It may have another name by now, under which the teardown deletes it.
            lun.promised = None;
        }
    }

    /// Such a call is given up until the operator asks again, and a restore or a schedule may wait behind it.
    fn retry_what_was_unimplemented(&mut self) {
        let view = self.view(0);
        let is_meant = |status: Option<RetryStatus>| status.is_some_and(|it| it.failure.is_unimplemented());
        let volumes = view.volumes("").filter(|it| is_meant(view.volume_activity(it).retry_status));
        let mut requests: Vec<_> = volumes.map(|it| Request::Retry { name: it.name.clone() }).collect();
        drop(view);
        let deleting = self.stored_snapshots().filter(|it| it.lifecycle.phase == Phase::Deleting);
        requests.extend(deleting.map(|it| Request::DeleteSnapshot { name: it.name.to_string(), forget: false }));
        self.command_all(requests);
    }

    /// Its latest run is recent and good, and it has pruned all that its rules do not keep.
    fn check_schedule_runs(&mut self) {
        let view = self.view(0);
        let Some(schedule) = view.schedules("").next().cloned() else { return };
        let is_ready = |name| view.volume(name).is_some_and(|volume| volume.lifecycle.phase == Phase::Ready);
        if !schedule.spec.volumes.iter().all(is_ready) {
            return;
        }
        let now = self.wall_clock(0).as_secs() as i64;
        let result = schedule.last_result.as_ref();
        let is_good = result.is_some_and(|it| it.outcome.is_ok() && (now - it.time).abs() <= 2 * schedule.spec.every());
        require!(is_good, "a schedule does not run: {schedule:?}");
        let is_plain = |snapshot: &&Arc<Snapshot>| {
            let is_past = snapshot.run.as_ref().is_some_and(|run| run.time <= now);
            let names = snapshot.members.iter().map(|member| &member.volume_name);
            is_past
                && snapshot.lifecycle.phase == Phase::Ready
                && !snapshot.protected
                && names.eq(&schedule.spec.volumes)
        };
        // The rules count by run and by date, which differ after a leap. And one run may be between its cut and its pruning.
        let most = 2 * (KEPT + schedule.spec.keep.hourly) as usize + 1;
        let count = self.stored_snapshots().filter(is_plain).count();
        require!(count <= most, "a schedule does not prune: {count} snapshots");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Scope, Sharing, format_timestamp};

    const HOUR: Duration = Duration::from_secs(3600);

    fn hourly(keep: Keep) -> World {
        let mut plan = Plan::quiet(1);
        plan.add_volume("db", Scope::Single, Sharing::None);
        let mut world = World::quiet(plan);
        world.watchful = false;
        world.run_for(Duration::from_secs(1));
        let create = world.create(0, Verb::Create);
        world.succeed(create);
        world.succeed(set_schedule(&["db".into()], HOUR, keep));
        world
    }

    /// To the hour, the oldest first.
    fn kept(world: &World) -> Vec<String> {
        let mut times: Vec<_> = world.stored_snapshots().filter_map(|it| Some(it.run.as_ref()?.time)).collect();
        times.sort_unstable();
        assert_eq!(world.array.shots.iter().filter(|shot| shot.exists).count(), times.len());
        times.into_iter().map(|time| format_timestamp(time)[..13].to_string()).collect()
    }

    #[test]
    fn a_year_of_hourly_snapshots_leaves_exactly_what_the_policy_keeps() {
        let mut world = hourly(Keep { last: 2, hourly: 4, daily: 3, weekly: 3, monthly: 4 });
        world.run_for(HOUR * (365 * 24 - 12));
        assert_eq!(world.array.shots.len(), 365 * 24 - 12);
        let (months, sundays) =
            (["2026-09-30T23", "2026-10-31T23", "2026-11-30T23"], ["2026-12-20T23", "2026-12-27T23"]);
        let (days, hours) =
            (["2026-12-29T23", "2026-12-30T23"], ["09", "10", "11", "12"].map(|it| format!("2026-12-31T{it}")));
        let expected: Vec<_> = months.into_iter().chain(sundays).chain(days).map(String::from).chain(hours).collect();
        assert_eq!(kept(&world), expected);
    }

    #[test]
    fn runs_that_were_missed_are_made_up_once() {
        let mut world = hourly(Keep { last: 100, ..Keep::default() });
        world.run_for(HOUR);
        world.cut_power(0, HOUR * 10 + HOUR / 2);
        world.run_for(HOUR * 11);
        assert_eq!(kept(&world), ["2026-01-01T01", "2026-01-01T11", "2026-01-01T12"]);
    }

    #[test]
    fn a_boot_in_1970_prunes_nothing_of_the_real_past() {
        let mut world = hourly(Keep { last: 2, ..Keep::default() });
        world.run_for(HOUR * 3);
        world.cut_power(0, HOUR / 60);
        world.step_wall_clock(0, Duration::ZERO);
        world.run_for(HOUR * 5 + HOUR / 2);
        assert_eq!(kept(&world), ["1970-01-01T04", "1970-01-01T05", "2026-01-01T02", "2026-01-01T03"]);
        assert!(world.view(0).problems().iter().any(|problem| problem.reason.contains("in the future")));
    }
}
