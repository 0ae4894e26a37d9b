//! The state machines, told one story at a time, in the same world and under the same checks as the seeds.

use std::time::Duration;

use crate::model::{
    Answer, AttachmentState, Availability, ClaimState, Code, Feature, MountSpec, Op, Phase, PluginState, Request,
    Scope, Sharing, View, VolumeName,
};
use crate::plan::{Consumer, Plan, Product, named};
use crate::plugin::Fate;
use crate::run::LULL;
use crate::stage::{SECOND, mount};
use crate::user::{PATIENT, Verb, availability, mount_request, unmount_all};
use crate::world::World;

const DAY: Duration = Duration::from_secs(24 * 3600);
pub const UP: [Op; 3] = [Op::Attach, Op::Stage, Op::Publish];
pub const DOWN: [Op; 3] = [Op::Unpublish, Op::Unstage, Op::Detach];

pub fn db() -> VolumeName {
    named("db")
}

pub fn unmount(consumer: &str) -> Request {
    unmount_all(named(consumer), named("n0"))
}

/// One volume, `db`, for one consumer at a time.
pub fn plan(nodes: usize) -> Plan {
    let mut plan = Plan::quiet(nodes);
    plan.add_volume("db", Scope::Single, Sharing::None);
    plan
}

/// Tells a story that begins once `db` is created.
pub fn tell(plan: Plan, story: impl FnOnce(&mut World)) {
    let mut world = World::quiet(plan);
    (world.trace, world.calls) = (Some(Vec::new()), Some(Vec::new()));
    let verdict = crate::guarded(|| {
        world.run_for(SECOND);
        let create = world.create(0, Verb::Create);
        world.succeed(create);
        assert_eq!(world.take_calls(), [Op::CreateVolume]);
        story(&mut world);
    });
    if let Err(broken) = verdict {
        let trace = world.trace.unwrap_or_default();
        panic!("{}\n{broken}", trace[trace.len().saturating_sub(200)..].join("\n"));
    }
}

impl World {
    pub fn take_calls(&mut self) -> Vec<Op> {
        self.calls.iter_mut().flat_map(std::mem::take).map(|(_, op)| op).collect()
    }

    pub fn fail_from_now_on(&mut self, op: Op, code: Code) {
        self.script = vec![(op, Fate::Fails(code), u64::MAX)];
    }

    fn attachment(&self) -> Option<AttachmentState> {
        Some(self.stored_volumes().first()?.attachments.first()?.state)
    }

    pub fn claims(&self) -> Vec<(String, ClaimState)> {
        let view = self.view(0);
        let claims = view.volume(&db()).map(|volume| view.claims(volume)).unwrap_or_default();
        claims.iter().map(|claim| (claim.consumer.to_string(), claim.state)).collect()
    }
}

#[test]
fn an_attachment_passes_through_its_four_states() {
    tell(plan(1), |world| {
        world.fail_from_now_on(Op::Attach, Code::Unavailable);
        world.begin(mount("db", "pg", "n0", false));
        world.run_for(LULL);
        assert_eq!(world.attachment(), Some(AttachmentState::PendingPublish));

        world.fail_from_now_on(Op::Unstage, Code::Unavailable);
        world.run_for(LULL);
        assert_eq!(world.attachment(), Some(AttachmentState::Published));

        world.begin(unmount("pg"));
        world.run_for(LULL);
        assert_eq!(world.attachment(), Some(AttachmentState::PendingNodeUnpublish));

        world.fail_from_now_on(Op::Detach, Code::Unavailable);
        world.run_for(LULL);
        assert_eq!(world.attachment(), Some(AttachmentState::PendingUnpublish));

        world.script.clear();
        world.run_for(LULL);
        assert_eq!(world.attachment(), None);
        let mut calls = world.take_calls();
        calls.dedup();
        assert_eq!(calls, [UP, DOWN].concat());
    });
}

#[test]
fn a_day_of_failing_unpublish_brings_no_detach() {
    tell(plan(1), |world| {
        world.succeed(mount("db", "pg", "n0", false));
        assert_eq!(world.take_calls(), UP);
        world.fail_from_now_on(Op::Unpublish, Code::Internal);
        world.begin(unmount("pg"));
        world.run_for(DAY);
        let calls = world.take_calls();
        assert!(calls.len() >= 144 && calls.iter().all(|op| *op == Op::Unpublish), "{calls:?}");
        let problems = world.view(0).problems();
        assert!(problems.iter().any(|problem| problem.reason.contains("NodeUnpublishVolume")), "{problems:?}");

        world.script.clear();
        world.succeed(Request::Retry { name: db() });
        assert_eq!(world.take_calls(), DOWN);
    });
}

#[test]
fn ten_thousand_failures_write_nothing_and_log_little() {
    tell(plan(1), |world| {
        world.succeed(mount("db", "pg", "n0", false));
        world.fail_from_now_on(Op::Unpublish, Code::Unavailable);
        world.begin(unmount("pg"));
        world.run_for(SECOND);
        world.take_calls();
        let (writes, before) = (world.writes(), world.tally);
        assert!(world.run_until(DAY * 100, |world| world.tally.calls >= before.calls + 10_000));
        assert_eq!(world.writes(), writes);
        let lines = world.tally.log_lines - before.log_lines;
        assert!(lines <= 100, "{lines} lines");
        let times: Vec<_> = world.calls.iter().flatten().map(|(time, _)| *time).skip(20).collect();
        let capped = SECOND * 299..=SECOND * 601;
        assert!(times.windows(2).all(|pair| capped.contains(&(pair[1] - pair[0]))));
    });
}

#[test]
fn every_order_of_unmount_drain_and_remove_converges() {
    let steps = [unmount("pg"), availability(db(), Availability::Drain, false), Request::DeleteVolume { name: db() }];
    for controller_op in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        for (pause, has_hook) in [(0, false), (0, true), (5, false), (5, true), (1000, false), (1000, true)] {
            let mut plan = plan(1);
            plan.consumers.push(Consumer { name: named("pg"), has_hook, asks_for_repair: false });
            tell(plan, |world| {
                world.succeed(mount("db", "pg", "n0", false));
                let clients = controller_op.map(|step| {
                    world.run_for(Duration::from_millis(pause));
                    (step, world.ask(0, crate::model::Ask::Change(steps[step].clone()), PATIENT))
                });
                world.run_for(LULL);
                assert_eq!((world.claims(), world.attachment()), (vec![], None), "{controller_op:?}");
                // A volume that was still claimed is not removed, and the user is told so.
                if clients.iter().any(|(step, client)| *step == 2 && !world.ledger.commands[*client].is_accepted()) {
                    world.succeed(steps[2].clone());
                }
                world.check_nothing_left();
            });
        }
    }
}

#[test]
fn the_queue_is_first_come_first_served_across_a_crash() {
    tell(plan(1), |world| {
        let line = ["pg", "zebra", "ant", "mole"];
        line.iter().for_each(|consumer| world.begin(mount("db", consumer, "n0", true)));
        let refusal = world.command(mount("db", "pushy", "n0", false), PATIENT);
        assert!(matches!(&refusal, Answer::Refused(reason) if reason.contains("pg")), "{refusal:?}");
        world.kill_agent(0, SECOND);
        for consumer in line {
            world.run_for(SECOND * 10);
            assert_eq!(world.claims(), [(consumer.to_string(), ClaimState::Mounted)]);
            world.succeed(unmount(consumer));
        }
    });
}

#[test]
fn a_plugin_that_is_ninety_seconds_late_is_waited_for_and_holds_up_no_other() {
    let mut plan = plan(1);
    plan.products.push(Product::ordinary("nas"));
    plan.add_volume("media", Scope::Single, Sharing::None).plugin = named("nas");
    tell(plan, |world| {
        world.succeed(mount("db", "pg", "n0", false));
        world.cut_power(0, SECOND);
        world.stop_plugin(0, 0, SECOND * 90);
        world.run_for(SECOND * 2);
        let create = world.create(1, Verb::Create);
        world.succeed(create);
        world.succeed(mount("media", "smb", "n0", false));
        world.run_for(SECOND * 85);
        assert_eq!(world.claims(), [("pg".into(), ClaimState::Pending)]);
        let waits =
            |world: &World| world.view(0).plugins().iter().any(|(_, status)| status.state == PluginState::Waiting);
        assert!(waits(world));
        world.run_for(SECOND * 6);
        assert_eq!(world.claims(), [("pg".into(), ClaimState::Mounted)]);
    });
}

#[test]
fn failed_precondition_from_a_publish_gets_one_new_stage() {
    tell(plan(1), |world| {
        world.script = vec![(Op::Publish, Fate::Fails(Code::FailedPrecondition), 1)];
        world.succeed(mount("db", "pg", "n0", false));
        assert_eq!(world.take_calls(), [Op::Attach, Op::Stage, Op::Publish, Op::Stage, Op::Publish]);
        world.succeed(unmount("pg"));
        assert_eq!(world.take_calls(), DOWN);

        world.fail_from_now_on(Op::Publish, Code::FailedPrecondition);
        let answer = world.command(mount("db", "pg", "n0", false), PATIENT);
        assert!(matches!(&answer, Answer::Refused(reason) if reason.contains("FAILED_PRECONDITION")), "{answer:?}");
        world.run_for(LULL);
        assert_eq!(world.take_calls(), [&UP[..], &UP[1..], &DOWN].concat());
        assert_eq!(world.claims(), []);
    });
}

#[test]
fn a_restart_disturbs_no_mount_and_a_reboot_stages_again() {
    tell(plan(1), |world| {
        world.succeed(mount("db", "pg", "n0", false));
        world.take_calls();
        let paths = world.mounts.paths(0);
        world.kill_agent(0, SECOND);
        world.run_for(LULL);
        assert!(!world.take_calls().iter().any(|op| op.is_teardown()));
        assert_eq!(world.claims(), [("pg".into(), ClaimState::Mounted)]);

        world.cut_power(0, SECOND);
        world.run_for(LULL);
        assert!(world.take_calls().ends_with(&UP[1..]));
        assert_eq!(world.mounts.paths(0), paths);
    });
}

#[test]
fn a_create_that_a_crash_cut_short_is_replayed_before_its_delete() {
    let mut plan = plan(1);
    plan.add_volume("logs", Scope::Single, Sharing::None);
    tell(plan, |world| {
        world.script = vec![(Op::CreateVolume, Fate::WorksButSays(Code::DeadlineExceeded), u64::MAX)];
        let create = world.create(1, Verb::Create);
        world.begin(create);
        world.run_for(SECOND);
        world.kill_agent(0, SECOND);
        world.run_for(SECOND * 2);
        world.begin(Request::DeleteVolume { name: named("logs") });
        world.script.clear();
        world.succeed(Request::DeleteVolume { name: db() });
        world.run_for(LULL);
        assert_eq!(world.array.luns.len(), 2);
        world.check_nothing_left();
    });
}

#[test]
fn a_full_disk_lets_no_call_out_until_there_is_space() {
    tell(plan(1), |world| {
        world.machines[0].disk.full = true;
        let answer = world.command(mount("db", "pg", "n0", false), PATIENT);
        assert!(format!("{answer:?}").contains("no space"), "{answer:?}");
        assert_eq!(world.take_calls(), []);
        world.machines[0].disk.full = false;
        world.run_for(LULL);
        world.succeed(mount("db", "pg", "n0", false));
        assert_eq!(world.take_calls(), UP);
    });
}

#[cfg(feature = "cluster")]
#[test]
fn a_silent_node_keeps_its_volume_until_it_is_fenced_and_cleans_up_when_it_returns() {
    use crate::model::NodeVerb;
    tell(plan(2), |world| {
        world.succeed(mount("db", "pg", "n1", false));
        world.take_calls();
        world.etcd.links[1].partitioned = true;
        world.run_for(DAY);
        world.begin(mount("db", "standby", "n0", true));
        world.run_for(DAY);
        assert_eq!(world.take_calls(), []);

        world.isolate(1, false);
        world.succeed(Request::Node { name: named("n1"), verb: NodeVerb::Fence });
        world.run_for(SECOND);
        assert_eq!(world.take_calls(), [&[Op::Detach], &UP[..]].concat());

        world.relieve(1, crate::plan::Mishap::Partition);
        world.rejoin(1);
        world.succeed(Request::Node { name: named("n1"), verb: NodeVerb::Activate });
        assert_eq!(world.take_calls(), [Op::Unpublish, Op::Unstage]);
        assert_eq!(world.mounts.paths(1), []);
    });
}

#[test]
fn a_reader_leaves_a_group_s_only_writable_member_to_the_writer() {
    let mut plan = Plan::quiet(1);
    plan.add_volume("db", Scope::Single, Sharing::All).group = Some(named("pool"));
    plan.add_volume("logs", Scope::Single, Sharing::ReadOnly).group = Some(named("pool"));
    tell(plan, |world| {
        let create = world.create(1, Verb::Create);
        world.succeed(create);
        let ask = |consumer, source: &str, terms: &[bool]| {
            let mount_specs =
                terms.iter().map(|read_only| MountSpec::new(source.parse().unwrap(), *read_only, None)).collect();
            Request::Mount {
                mount_request: mount_request(named(consumer), Some(named("n0")), mount_specs),
                queue: false,
            }
        };
        // With `logs` in use, `db` is the first choice of both.
        world.succeed(ask("smb", "logs", &[true]));
        world.succeed(ask("pg", "group:pool", &[true, false]));
        let view = world.view(0);
        assert!(!view.volume(&db()).unwrap().claims[0].mount_spec.read_only);
    });
}

#[test]
fn a_volume_whose_delete_may_have_landed_is_never_ready_again() {
    tell(plan(1), |world| {
        world.script = vec![(Op::DeleteVolume, Fate::WorksButSays(Code::Unavailable), u64::MAX)];
        world.begin(Request::DeleteVolume { name: db() });
        world.run_for(SECOND);
        world.stop_plugin(0, 0, SECOND);
        let whole = world.machines[0].plugins[0].controller.clone();
        world.machines[0].plugins[0].controller.as_mut().unwrap().retain(|it| *it != Feature::CreateVolume);
        world.run_for(LULL);
        let volume = world.stored_volumes().remove(0);
        assert_eq!(volume.lifecycle.phase, Phase::Deleting);
        let step = world.view(0).volume_activity(&volume).step;
        assert!(step.as_ref().is_some_and(|step| step.contains("CREATE_DELETE_VOLUME")), "{step:?}");

        world.script.clear();
        world.stop_plugin(0, 0, SECOND);
        world.machines[0].plugins[0].controller = whole;
        world.run_for(LULL);
        assert!(world.stored_volumes().is_empty());
    });
}
