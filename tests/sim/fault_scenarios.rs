//! Stories in which the machine is not as the records say: dead mounts, failing disks, and users that linger.

use crate::disk::Ending;
use crate::model::{
    Answer, Ask, ClaimState, Code, DeclaredConsumer, Manifest, MountRequest, MountSpec, OnFailure, Op, Request, Scope,
    Sharing, SizeRange, Source, View,
};
use crate::plan::{Consumer, Mishap, Plan, named};
use crate::run::LULL;
use crate::scenarios::{DOWN, UP, db, plan, tell, unmount};
use crate::stage::{SECOND, mount};
use crate::user::{PATIENT, Verb, mount_request};
use crate::world::World;

/// One volume, `db`, for any number of consumers. `pg` has a hook.
fn shared_plan() -> Plan {
    let mut plan = Plan::quiet(1);
    plan.add_volume("db", Scope::Single, Sharing::All);
    plan.consumers.push(Consumer { name: named("pg"), has_hook: true, asks_for_repair: false });
    plan
}

fn mount_spec(at: Option<&str>) -> MountSpec {
    MountSpec::new(Source::Volume(db()), false, at.map(Into::into))
}

fn expand() -> Request {
    Request::Expand { name: db(), size: SizeRange { min: 200, max: 0 } }
}

impl World {
    fn state_of(&self, consumer: &str) -> Option<ClaimState> {
        self.claims().into_iter().find(|(name, _)| name == consumer).map(|(_, state)| state)
    }

    fn mount_and_let_die(&mut self) {
        self.succeed(mount("db", "pg", "n0", false));
        self.run_for(SECOND);
        self.befall(0, Mishap::MountDies);
        self.run_for(SECOND * 5);
        assert!(self.still_has_dead_mount());
    }

    fn still_has_dead_mount(&self) -> bool {
        self.state_of("pg") == Some(ClaimState::Failed) && self.machines[0].hooks.uses(&named("pg"), 0)
    }

    /// Gives `pg` a copy of its mount that lasts until the scenario ends it.
    fn copy_mount(&mut self) {
        let bind = self.mounts.of(0).iter().find(|mount| mount.is_for(&named("pg"))).unwrap().clone();
        self.mounts.copies.push((0, bind));
    }
}

#[test]
fn neither_another_consumer_nor_a_manifest_takes_a_dead_mount_away() {
    tell(shared_plan(), |world| {
        world.mount_and_let_die();
        world.command(mount("db", "smb", "n0", false), PATIENT);
        let mut manifest = Manifest::default();
        manifest.consumers.insert(
            named("nfs"),
            DeclaredConsumer {
                prefer: Vec::new(),
                mount_specs: vec![mount_spec(None)],
                any_node: false,
                on_failure: None,
            },
        );
        world.declare(0, manifest);
        world.run_for(LULL);
        assert!(world.still_has_dead_mount());

        world.succeed(Request::Remount { name: db() });
        assert_eq!(world.state_of("pg"), Some(ClaimState::Mounted));
    });
}

#[test]
fn a_consumer_whose_check_keeps_failing_is_repaired_three_times_and_then_left_alone() {
    let mut plan = shared_plan();
    plan.consumers[0].asks_for_repair = true;
    tell(plan, |world| {
        world.look_every(SECOND * 30);
        let request = mount_request(named("pg"), Some(named("n0")), vec![mount_spec(None)]);
        let mount_request = MountRequest { on_failure: Some(OnFailure::Remount), ..request };
        world.succeed(Request::Mount { mount_request, queue: false });
        world.take_calls();
        world.machines[0].hooks.sick.insert(named("pg"));
        world.run_for(LULL * 2);
        assert_eq!(world.take_calls().iter().filter(|op| **op == Op::Stage).count(), 3);
        assert_eq!(world.state_of("pg"), Some(ClaimState::Failed));

        world.machines[0].hooks.sick.clear();
        world.run_for(SECOND * 31);
        assert_eq!(world.state_of("pg"), Some(ClaimState::Mounted));
    });
}

#[test]
fn a_retry_that_cannot_be_stored_leaves_a_dead_mount_alone() {
    tell(shared_plan(), |world| {
        world.mount_and_let_die();
        world.machines[0].disk.full = true;
        let answer = world.command(Request::Retry { name: db() }, PATIENT);
        assert!(matches!(&answer, Answer::Refused(reason) if reason.contains("nothing was changed")), "{answer:?}");
        world.machines[0].disk.full = false;
        world.run_for(LULL);
        assert!(world.still_has_dead_mount());
    });
}

#[test]
fn a_mount_that_has_waited_in_line_leaves_its_consumer_s_dead_mount_alone() {
    let mut plan = shared_plan();
    plan.add_volume("logs", Scope::Single, Sharing::None);
    tell(plan, |world| {
        world.succeed(mount("db", "pg", "n0", false));
        let mount_specs = vec![mount_spec(None), MountSpec::new(Source::Volume(named("logs")), false, None)];
        world.begin(Request::Mount {
            mount_request: mount_request(named("pg"), Some(named("n0")), mount_specs),
            queue: true,
        });
        world.run_for(SECOND);
        world.befall(0, Mishap::MountDies);
        world.run_for(SECOND * 5);
        let create = world.create(1, Verb::Create);
        world.succeed(create);
        world.run_for(LULL);
        assert_eq!(world.view(0).queue().len(), 0);
        assert!(world.still_has_dead_mount());
    });
}

#[test]
fn a_removal_whose_commit_may_be_stored_does_not_say_that_nothing_was_changed() {
    tell(plan(1), |world| {
        world.commit_ending = Some(Ending::InDoubt);
        let answer = world.command(Request::DeleteVolume { name: db() }, PATIENT);
        assert!(matches!(&answer, Answer::Refused(reason) if !reason.contains("nothing was changed")), "{answer:?}");

        // The next commit that succeeds voids it.
        world.commit_ending = None;
        world.run_for(SECOND * 10);
        assert!(!world.machines[0].disk.is_in_doubt());
        world.kill_agent(0, SECOND);
        world.run_for(LULL);
        assert_eq!(world.take_calls(), []);
    });
}

#[test]
fn a_shutdown_with_a_dead_disk_does_not_wait_behind_a_cover() {
    tell(shared_plan(), |world| {
        let mount_request = mount_request(named("pg"), Some(named("n0")), vec![mount_spec(Some("/srv/a"))]);
        world.succeed(Request::Mount { mount_request, queue: false });
        // The next agent does not know whether the cover is in place, and lays it again once the bind is gone.
        world.kill_agent(0, SECOND);
        world.run_for(LULL);
        world.take_calls();
        world.machines[0].disk.full = true;
        let client = world.ask(0, Ask::Shutdown, PATIENT);
        world.run_until(LULL, |world| !world.ledger.commands[client].is_open());
        assert!(matches!(world.ledger.commands[client].answer, Some(Answer::Done(_))));
        assert_eq!(world.take_calls(), [Op::Unpublish, Op::Unstage]);
    });
}

#[test]
fn assume_gone_does_not_pass_to_the_consumer_that_stays() {
    tell(shared_plan(), |world| {
        world.succeed(mount("db", "pg", "n0", false));
        world.succeed(mount("db", "smb", "n0", false));
        let (consumer, node) = (named("pg"), named("n0"));
        world.succeed(Request::Unmount { consumer, node, volumes: Vec::new(), assume_gone: true });
        world.run_for(SECOND);
        world.fail_from_now_on(Op::Detach, Code::NotFound);
        world.begin(unmount("smb"));
        world.run_for(LULL);
        assert_eq!(world.state_of("smb"), Some(ClaimState::Releasing));
    });
}

#[test]
fn a_refused_expansion_is_not_done_after_a_restart() {
    tell(plan(1), |world| {
        world.fail_from_now_on(Op::Expand, Code::OutOfRange);
        world.begin(expand());
        let expansion = world.ledger.commands.len() - 1;
        world.run_for(SECOND);
        world.kill_agent(0, SECOND);
        world.run_for(SECOND * 2);
        let client = world.resume(0, expansion, PATIENT).unwrap();
        world.run_for(SECOND);
        assert!(matches!(world.ledger.commands[client].answer, Some(Answer::Refused(_))));
    });
}

#[test]
fn a_volume_that_cannot_grow_is_mounted_at_its_old_size_and_listed() {
    tell(plan(1), |world| {
        world.succeed(expand());
        world.fail_from_now_on(Op::NodeExpand, Code::Internal);
        world.succeed(mount("db", "pg", "n0", false));
        let problems = world.view(0).problems();
        assert!(problems.iter().any(|problem| problem.reason.contains("NodeExpandVolume")), "{problems:?}");
    });
}

#[test]
fn an_exec_that_dies_in_line_leaves_it() {
    tell(plan(1), |world| {
        world.succeed(mount("db", "pg", "n0", false));
        let mut mount_request = mount_request(named("exec-1"), Some(named("n0")), vec![mount_spec(None)]);
        mount_request.owner = world.start_process(0, named("exec-1"));
        world.begin(Request::Mount { mount_request, queue: true });
        assert_eq!(world.view(0).queue().len(), 1);
        world.machines[0].processes.clear();
        world.run_for(SECOND * 60);
        assert_eq!(world.view(0).queue().len(), 0);
    });
}

#[test]
fn a_volume_is_not_handed_on_while_its_last_consumer_has_a_copy_of_the_mount() {
    tell(plan(1), |world| {
        world.succeed(mount("db", "pg", "n0", false));
        assert_eq!(world.take_calls(), UP);
        world.copy_mount();
        world.begin(unmount("pg"));
        world.begin(mount("db", "smb", "n0", true));
        world.run_for(SECOND * 60);
        world.kill_agent(0, SECOND);
        world.run_for(SECOND * 60);
        assert_eq!((world.state_of("pg"), world.state_of("smb")), (Some(ClaimState::Releasing), None));
        assert!(!world.take_calls().iter().any(|op| DOWN.contains(op)));

        world.relieve(0, Mishap::MountCopied);
        world.run_for(SECOND * 60);
        assert_eq!(world.claims(), [("smb".into(), ClaimState::Mounted)]);
    });
}

#[test]
fn a_release_during_a_repair_still_waits_for_a_copy_of_the_mount() {
    tell(plan(1), |world| {
        world.succeed(mount("db", "pg", "n0", false));
        world.copy_mount();
        world.befall(0, Mishap::MountDies);
        world.run_for(SECOND * 5);
        world.fail_from_now_on(Op::Stage, Code::Unavailable);
        world.begin(Request::Retry { name: db() });
        world.run_for(SECOND);
        world.begin(unmount("pg"));
        world.run_for(SECOND * 60);
        assert_eq!(world.state_of("pg"), Some(ClaimState::Releasing));

        world.relieve(0, Mishap::MountCopied);
        world.run_for(SECOND * 60);
        assert_eq!(world.claims(), []);
    });
}

#[test]
fn a_hidden_claim_fails_and_keeps_its_volume_until_it_can_be_unmounted() {
    tell(plan(1), |world| {
        world.succeed(mount("db", "pg", "n0", false));
        world.take_calls();
        world.mounts.on_mut(0, 0).for_each(|mount| mount.hidden = mount.is_bind());
        world.lose(0, 0);
        world.run_for(SECOND * 5);
        assert_eq!(world.state_of("pg"), Some(ClaimState::Failed));
        world.begin(unmount("pg"));
        world.run_for(LULL);
        assert_eq!(world.take_calls(), []);

        world.relieve(0, Mishap::MountHidden);
        world.run_for(SECOND * 60);
        assert_eq!(world.take_calls(), DOWN);
    });
}

#[cfg(feature = "cluster")]
#[test]
fn a_call_that_waits_behind_a_hung_probe_does_not_leave_after_the_lease() {
    use crate::plan::{BUSY_PROBING, Fault};
    let mut plan = plan(2);
    plan.products[0].max_calls = 1;
    plan.probe_interval = BUSY_PROBING;
    plan.odds[Fault::HungProbe as usize] = 1;
    tell(plan, |world| {
        // The agents start again, with leases of the usual length. They are cut off just before the first renewal.
        world.etcd.long_leases = false;
        (0..2).for_each(|node| world.kill_agent(node, SECOND));
        (0..2).for_each(|node| world.revoke_leases(node));
        world.run_for(SECOND * 13);
        world.stormy = true;
        world.run_for(SECOND * 2 + SECOND / 2);
        world.stormy = false;
        world.begin(mount("db", "pg", "n1", false));
        world.run_for(SECOND / 10);
        assert!(world.machines.iter().any(|machine| machine.threads[0].has_queue()));
        world.etcd.links.iter_mut().for_each(|link| link.partitioned = true);
        world.run_for(SECOND * 60);
        assert_eq!((world.take_calls(), world.tally.late_calls), (vec![], 1));

        (0..2).for_each(|node| world.relieve(node, Mishap::Partition));
        world.run_for(SECOND * 120);
        assert_eq!(world.take_calls(), UP);
    });
}

#[cfg(feature = "cluster")]
#[test]
fn a_volume_that_is_registered_anew_waits_for_what_a_removed_node_still_has_of_it() {
    use crate::model::NodeVerb;
    tell(plan(2), |world| {
        world.succeed(mount("db", "pg", "n1", false));
        world.isolate(1, true);
        world.revoke_leases(1);
        world.succeed(Request::Node { name: named("n1"), verb: NodeVerb::Fence });
        world.run_for(SECOND);
        world.succeed(Request::Node { name: named("n1"), verb: NodeVerb::Remove });
        world.array.luns[0].kept = true;
        let register = world.create(0, Verb::Register);
        world.succeed(Request::Deregister { name: db(), force: false });
        world.succeed(register);
        world.take_calls();

        world.fail_from_now_on(Op::Unstage, Code::Internal);
        world.rejoin(1);
        world.run_for(SECOND);
        world.begin(mount("db", "pg", "n1", false));
        world.run_for(SECOND * 60);
        assert!(!world.take_calls().contains(&Op::Stage));

        world.script.clear();
        world.run_for(LULL);
        assert_eq!(world.state_of("pg"), Some(ClaimState::Mounted));
    });
}
