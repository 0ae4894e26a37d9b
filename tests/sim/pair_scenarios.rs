//! What a pair must do, and when. The seeds only show what it must never do.

use std::sync::Arc;
use std::time::Duration;

use crate::model::{
    AgentRecord, Answer, Feature, Key, Manifest, MountSpec, NodeVerb, Record, Request, Scope, Sharing, Source, View,
};
use crate::pair::Event;
use crate::plan::{Consumer, NODE_TIMEOUT, Plan, RESTART_GRACE, WATCHDOG_TIMEOUT, named};
use crate::stage::SECOND;
use crate::user::{PATIENT, Verb, mount_request};
use crate::world::World;

const HOUR: Duration = Duration::from_secs(3600);

/// `nfs` writes to `share` on `n0`. The plugin has no attach step.
fn pair(watchdogs: &[bool], amend: impl FnOnce(&mut Plan)) -> World {
    let mut plan = Plan { watchdogs: watchdogs.into(), events: vec![Event::Move], ..Plan::quiet(watchdogs.len()) };
    plan.products[0].controller.iter_mut().for_each(|features| features.retain(|it| *it != Feature::Attach));
    plan.add_volume("share", Scope::Single, Sharing::All);
    plan.consumers.push(Consumer { name: named("nfs"), has_hook: true, asks_for_repair: false });
    amend(&mut plan);
    let mut world = World::quiet(plan);
    world.etcd.long_leases = false;
    world.start_services();
    assert!(world.writes_to(0, 0));
    world
}

fn verb(node: &str, verb: NodeVerb) -> Request {
    Request::Node { name: named(node), verb }
}

fn problems(world: &World, node: usize) -> String {
    format!("{:?}", world.view(node).problems())
}

fn hold_agent_back(world: &mut World, node: usize) {
    world.machines[node].off = true;
}

#[test]
fn a_node_that_is_cut_off_stops_and_is_taken_over_without_a_reset() {
    let mut world = pair(&[true, true], |_| {});
    world.etcd.links[0].partitioned = true;
    assert!(world.run_until(NODE_TIMEOUT + WATCHDOG_TIMEOUT * 3 + SECOND * 5, |world| world.writes_to(1, 0)));
    assert_eq!(world.tally.resets, 0);
}

#[test]
fn an_umount_alone_does_not_disarm() {
    let mut world = pair(&[true, true], |plan| plan.consumers[0].has_hook = false);
    world.etcd.links[0].partitioned = true;
    assert!(world.run_until(HOUR, |world| world.writes_to(1, 0)));
    assert_eq!(world.tally.resets, 1);
}

#[test]
fn a_node_that_nobody_took_over_from_brings_its_volumes_back() {
    let mut world = pair(&[true, true], |_| {});
    (0..2).for_each(|node| world.etcd.links[node].partitioned = true);
    world.run_for(HOUR);
    assert!(!world.writes_to(0, 0));
    (0..2).for_each(|node| world.relieve(node, crate::plan::Mishap::Partition));
    assert!(world.run_until(NODE_TIMEOUT, |world| world.writes_to(0, 0)));
    assert_eq!((world.tally.resets, world.tally.fences), (0, 0));
}

#[test]
fn a_node_without_a_watchdog_is_never_taken_over_by_time() {
    let mut world = pair(&[false, true], |_| {});
    world.etcd.links[0].partitioned = true;
    assert!(!world.run_until(HOUR, |world| !world.writes_to(0, 0) || world.tally.fences > 0));
}

#[test]
fn a_crash_loop_cannot_put_off_the_reset() {
    let mut world = pair(&[true, true], |_| {});
    world.etcd.links[0].partitioned = true;
    for _ in 0..WATCHDOG_TIMEOUT.as_secs() / 2 + 1 {
        world.kill_agent(0, SECOND);
        world.run_for(SECOND * 2);
    }
    assert_eq!(world.tally.resets, 1);
}

#[test]
fn a_crash_that_init_mends_in_time_resets_nothing() {
    let mut world = pair(&[true, true], |_| {});
    world.kill_agent(0, SECOND * 2);
    assert!(!world.run_until(HOUR, |world| !world.writes_to(0, 0)));
}

#[test]
fn a_stopped_agent_is_not_reset_or_taken_over_and_is_powered_off_only_after_the_grace() {
    for has_command in [false, true] {
        let mut world = pair(&[true, true], |plan| plan.fence_command = has_command);
        hold_agent_back(&mut world, 0);
        world.stop_agent(0);
        assert!(!world.run_until(RESTART_GRACE, |world| !world.writes_to(0, 0)));
        assert_eq!(world.run_until(HOUR, |world| world.writes_to(1, 0)), has_command);
        assert_eq!(world.tally.resets, 0);
    }
}

#[test]
fn maintenance_holds_a_fence_back_until_it_ends() {
    let mut world = pair(&[true, true], |_| {});
    world.succeed(verb("n0", NodeVerb::Maintain { duration_ms: 600_000 }));
    hold_agent_back(&mut world, 0);
    world.cut_power(0, SECOND);
    assert!(!world.run_until(SECOND * 590, |world| world.tally.fences > 0));
    assert!(problems(&world, 1).contains("maintenance"));
    assert!(world.run_until(SECOND * 20, |world| world.writes_to(1, 0)));
}

#[test]
fn a_restore_waits_for_a_silent_node_that_the_backup_does_not_know_and_keeps_a_volume_that_it_lacks() {
    let mut world = pair(&[false, false, false], |plan| _ = plan.add_volume("later", Scope::Single, Sharing::All));
    world.succeed(Request::DeleteVolume { name: named("later") });
    let unknown = [Key::Node(named("n2")), Key::Presence(named("n2")), Key::Agent(named("n2"))];
    let hidden = unknown.map(|key| world.etcd.records.remove_entry(&key).unwrap());
    world.back_up_etcd();
    world.etcd.records.extend(hidden);

    let create = world.create(1, Verb::Create);
    world.succeed(create);
    let specs = vec![MountSpec::new(Source::Volume(named("later")), false, None)];
    world.succeed(Request::Mount { mount_request: mount_request(named("db"), Some(named("n1")), specs), queue: false });
    world.run_for(SECOND);
    hold_agent_back(&mut world, 2);
    world.cut_power(2, SECOND);
    world.kill_agent(1, SECOND);
    world.restore_etcd();
    world.run_for(NODE_TIMEOUT * 2);
    assert!(problems(&world, 1).contains("restore"));
    assert!(matches!(world.command(Request::AcceptRestore, PATIENT), Answer::Refused(why) if why.contains("n2")));

    world.succeed(verb("n2", NodeVerb::Fence));
    world.succeed(Request::AcceptRestore);
    world.run_for(HOUR);
    assert!(world.writes_to(0, 0) && world.writes_to(1, 2));
    assert_eq!(world.view(0).volume(&named("later")).map(|volume| volume.claims.len()), Some(1));
}

#[test]
fn an_import_survives_a_crash_after_any_turn_and_never_stops_the_consumer() {
    for turns in 0..40 {
        let mut world = pair(&[false], |_| {});
        world.succeed(Request::CreateSnapshot {
            name: named("before"),
            volumes: vec![named("share")],
            is_group: false,
            params: Default::default(),
            secrets: Default::default(),
        });
        world.plan.clustered = true;
        world.kill_agent(0, SECOND);
        let crash_at = world.tally.turns + turns;
        world.run_until(NODE_TIMEOUT, |world| world.tally.turns >= crash_at);
        world.kill_agent(0, SECOND);
        if let Some(Record::Agent(agent)) = world.etcd.get(&Key::Agent(named("n0"))) {
            let is_imported = world.etcd.records.keys().any(|key| matches!(key, Key::Volume(_)));
            assert!(agent.importing || is_imported, "others would not wait for the import");
        }
        assert!(!world.run_until(NODE_TIMEOUT * 3, |world| !world.writes_to(0, 0)));
        let is_managed = |key: &&Key| matches!(key, Key::Volume(_) | Key::Snapshot(_));
        assert_eq!(world.etcd.records.keys().filter(is_managed).count(), 2);
        assert_eq!(world.machines[0].disk.records.keys().filter(is_managed).count(), 0);
        assert_eq!((world.array.luns.len(), problems(&world, 0).as_str()), (1, "[]"));
    }
}

#[test]
fn no_manifest_is_applied_while_another_node_has_not_finished_its_import() {
    let mut world = pair(&[false, false], |_| {});
    hold_agent_back(&mut world, 1);
    world.kill_agent(1, SECOND);
    world.run_for(NODE_TIMEOUT * 2);
    let Some(Record::Agent(agent)) = world.etcd.get(&Key::Agent(named("n1"))) else { panic!("n1 has never joined") };
    let agent = Record::Agent(Arc::new(AgentRecord { importing: true, ..AgentRecord::clone(agent) }));
    world.etcd.records.get_mut(&Key::Agent(named("n1"))).unwrap().0 = agent;
    world.kill_agent(0, SECOND);
    world.run_for(NODE_TIMEOUT);

    let mut manifest = Manifest::default();
    manifest.volumes.insert(named("theirs"), world.plan.volumes[0].1.clone());
    world.declare(0, manifest);
    assert!(!world.run_until(HOUR, |world| world.array.luns.len() > 1));
    assert!(problems(&world, 0).contains("berth node rm n1"));
    world.succeed(verb("n1", NodeVerb::Remove));
    assert!(world.run_until(NODE_TIMEOUT, |world| world.array.luns.len() > 1));
}
