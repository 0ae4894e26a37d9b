//! Schedules, pausing consumers, restoring in place, reading snapshots, and the guards.

use std::path::PathBuf;

use crate::harness::*;

const READ_MONDAY: &str = "exec snapshot:monday -- sh -c 'cat $BERTH_PATH/row'";

/// `db` is mounted for `app` and says "tuesday". Its snapshot `monday` says "monday".
fn with_two_versions(berth: &Agent, flags: &str) -> PathBuf {
    berth.ok(&format!("volume create db --size 16MiB {flags}"));
    let row = berth.mount("db --for app").join("row");
    write(&row, "monday");
    berth.ok("snapshot create db monday");
    write(&row, "tuesday");
    row
}

/// Gives the file that the hook notes its arguments in.
fn tracing_hook(berth: &Agent, name: &str, then: &str) -> PathBuf {
    let trace = berth.dir.join("trace");
    write(&trace, "");
    berth.hook(name, &format!("printf '%s ' $1 >>{}\n{then}", trace.display()));
    trace
}

fn run_schedule(berth: &Agent) -> String {
    berth.ok("schedule run rare").trim().into()
}

fn await_snapshots(berth: &Agent, names: &[&str]) {
    let mut names = names.to_vec();
    names.sort_unstable();
    until_equal(|| berth.column("snapshot ls", "name"), names);
}

#[test]
fn a_schedule_runs_by_the_clock_and_prunes() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        berth.create("db");
        berth.ok("schedule set often db --every 1s --keep-last 1");
        until(|| rig.array.count(rpc::DELETE_SNAPSHOT) >= 2);
        assert_eq!(berth.json("snapshot ls")[0]["schedule"], "often");
    });
}

#[test]
fn a_schedule_whose_volume_is_gone_is_a_problem_before_its_next_run() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        berth.create("db");
        berth.ok("schedule set rare db --every 3650d --keep-last 1");
        berth.ok("volume rm db");
        berth.await_problem("there is no volume db");
        berth.ok("schedule rm rare");
        berth.await_no_problem();
    });
}

#[test]
fn a_schedule_prunes_only_its_own_and_none_that_is_protected_or_read_or_while_it_fails() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        with_two_versions(&berth, "--plugin san");
        berth.ok("schedule set rare db --every 3650d --keep-last 1");
        let protected = run_schedule(&berth);
        berth.ok(&format!("snapshot update {protected} --protect"));
        let in_use = run_schedule(&berth);
        berth.mount(&format!("snapshot:{in_use} --for reader"));
        run_schedule(&berth);
        let newest = run_schedule(&berth);
        await_snapshots(&berth, &["monday", &protected, &in_use, &newest]);
        let shown = berth.ok("schedule inspect rare");
        ["protected", "in use", "newest"].into_iter().for_each(|reason| assert_has(&shown, reason));

        berth.ok("unmount --for reader");
        san.fail(rpc::CREATE_SNAPSHOT, ALWAYS, Code::INVALID_ARGUMENT, "quota reached");
        assert_has(&berth.fails(1, "schedule run rare"), "quota reached");
        berth.await_problem("schedule run rare");
        await_snapshots(&berth, &["monday", &protected, &in_use, &newest]);
        san.heal();
        let newest = run_schedule(&berth);
        await_snapshots(&berth, &["monday", &protected, &newest]);
        berth.await_no_problem();
    });
}

#[test]
fn a_schedule_that_could_not_work_is_refused_with_the_reason() {
    isolated(|rig| {
        let mut offer = Offer::default();
        offer.controller.iter_mut().for_each(|it| it.retain(|can| *can != ControllerCan::CREATE_DELETE_SNAPSHOT));
        let (berth, _san) = rig.start(offer);
        berth.create("db");
        berth.ok("volume create own --size 16MiB");
        assert_has(&berth.fails(2, "schedule set s own --every 1h"), "must keep something");
        assert_has(&berth.fails(1, "schedule set s other --every 1h --keep-last 1"), "no volume other");
        assert_has(&berth.fails(1, "schedule set s db --every 1h --keep-last 1"), "CREATE_DELETE_SNAPSHOT");
        assert_has(&berth.fails(1, "schedule set s own db --every 1h --keep-last 1"), "plugin");
        assert_eq!(berth.json("schedule ls"), json!([]));
    });
}

#[test]
fn a_consumer_is_resumed_after_a_crash_and_its_snapshot_is_cut_within_a_pause() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        let trace = tracing_hook(&berth, "app@snapshot", "printf $1 >$BERTH_PATH/row");
        berth.create("db");
        berth.mount("db --for app");
        let cut = san.hold(rpc::CREATE_SNAPSHOT);
        berth.ok("snapshot create db monday --no-wait");
        cut.wait();
        berth.kill();
        berth.start();
        until(|| read(&trace).starts_with("before after "));
        cut.release();
        berth.ok("snapshot create db monday");
        assert_eq!(berth.ok(READ_MONDAY), "before");
        until(|| read(&trace).ends_with("after "));
        assert_eq!(rig.array.lock().snapshots.len(), 1);
    });
}

#[test]
fn a_consumer_is_resumed_when_its_hook_fails_when_the_plugin_hangs_and_when_the_agent_stops() {
    isolated(|rig| {
        let san = rig.plugin(Offer::default()).started();
        let mut berth = rig.agent("n1").with_plugin("san", &san).with("", "hook_timeout", "5s").started();
        berth.create("db");
        berth.mount("db --for app");
        let trace = tracing_hook(&berth, "app@snapshot", "test $1 = after");
        berth.fails(1, "snapshot create db refused");
        until_equal(|| read(&trace), "before after ");
        assert_eq!(rig.array.count(rpc::CREATE_SNAPSHOT), 0);

        let trace = tracing_hook(&berth, "app@snapshot", "");
        let _hung = san.hold(rpc::CREATE_SNAPSHOT);
        berth.ok("snapshot create db hung --no-wait");
        until_equal(|| read(&trace), "before after ");

        berth.create("wal");
        berth.mount("wal --for app");
        let cut = san.hold(rpc::CREATE_SNAPSHOT);
        berth.ok("snapshot create wal stopped --no-wait");
        cut.wait();
        berth.stop();
        until_equal(|| read(&trace), "before after before after ");
    });
}

#[test]
fn a_restore_outlives_a_crash_in_each_of_its_calls_and_deletes_nothing() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        let row = with_two_versions(&berth, "--plugin san");
        let holds: [&dyn Fn() -> _; 6] = [
            &|| san.hold(rpc::CREATE),
            &|| san.hold(rpc::UNPUBLISH),
            &|| san.hold(rpc::UNSTAGE),
            &|| san.hold(rpc::DETACH),
            &|| san.hold(rpc::ATTACH),
            &|| san.hold(rpc::STAGE),
        ];
        for (number, hold) in holds.into_iter().enumerate() {
            let (hold, old) = (hold(), format!("old{number}"));
            write(&row, &old);
            berth.ok(&format!("volume restore db --from-snapshot monday --keep-as {old} --no-wait"));
            hold.wait();
            berth.kill();
            hold.release();
            berth.start();
            until_equal(|| std::fs::read_to_string(&row).unwrap_or_default(), "monday");
            berth.await_claims("db", "app:mounted");
            assert_eq!(berth.ok(&format!("exec {old} -- sh -c 'cat $BERTH_PATH/row'")), old);
        }
        assert_eq!(rig.array.lock().volumes.len(), 7);
        assert_eq!(rig.array.count(rpc::DELETE), 0);
    });
}

#[test]
fn a_restored_volume_keeps_its_hooks_its_manifest_and_its_schedule() {
    isolated(|rig| {
        let berth = rig.agent("n1");
        let trace = tracing_hook(&berth, "app", "");
        let manifest = "[volumes.db]\nsize = \"16MiB\"\n[consumers.app]\nmounts = [\"db\"]\n\
                        [schedules.rare]\nvolumes = [\"db\"]\nevery = \"3650d\"\nkeep_last = 1\n";
        berth.declare("db.toml", manifest);
        let berth = berth.started();
        let row = PathBuf::from(berth.ok("wait --for app --started").trim()).join("row");
        write(&row, "monday");
        let monday = run_schedule(&berth);
        write(&row, "tuesday");
        assert_has(&berth.ok(&format!("volume restore db --from-snapshot {monday}")), "db-before-");
        until_equal(|| read(&trace), "start stop start ");
        berth.ok("reload");
        assert_eq!(read(&row), "monday");
        await_snapshots(&berth, &[&run_schedule(&berth)]);
        assert_has(&berth.fails(1, "volume rename db ledger"), "db");
        berth.await_no_problem();
    });
}

#[test]
fn a_copy_is_never_made_in_the_directory_that_a_volume_has() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        let row = with_two_versions(&berth, "--plugin san --param subDir=${pvc.metadata.name}");
        berth.ok("volume restore db --from-snapshot monday --keep-as old");
        // The restored data is in the directory `old`, and the replaced data in `db`.
        berth.ok("volume rename old older");
        assert_has(&berth.fails(1, "volume restore db --from-snapshot monday --keep-as old"), "volume db");
        assert_eq!(read(row), "monday");
        berth.ok("unmount --for app");
        berth.ok("volume rm db");
        assert_has(&berth.fails(1, "volume create db --plugin san --param subDir=${pvc.metadata.name}"), "older");

        berth.create("fixed --param subDir=films");
        berth.ok("snapshot create fixed cut");
        assert_has(&berth.fails(1, "volume restore fixed --from-snapshot cut"), "subDir");
        assert_has(&berth.fails(1, "mount snapshot:cut --for app"), "subDir");
    });
}

#[test]
fn no_temporary_volume_or_snapshot_outlives_a_power_cut() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        with_two_versions(&berth, "--plugin san");
        let seen = rig.root.join("seen");
        let script = format!("! touch $BERTH_PATH/x && cat $BERTH_PATH/row >{} && exec sleep 600", seen.display());
        let _backup = berth.spawn(&format!("exec --snapshot db -- sh -c '{script}'"));
        until_equal(|| std::fs::read_to_string(&seen).unwrap_or_default(), "tuesday");
        berth.cut_power(&[&san]);
        berth.start();
        await_snapshots(&berth, &["monday"]);
        until_equal(|| berth.volumes(), ["db"]);
        let array = rig.array.lock();
        assert_eq!((array.volumes.len(), array.snapshots.len()), (1, 1));
    });
}

#[test]
fn a_temporary_volume_that_its_plugin_can_no_longer_delete_waits_as_a_problem() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        with_two_versions(&berth, "--plugin san");
        berth.mount("snapshot:monday --for reader");
        let restart_with = |controller: Option<Vec<ControllerCan>>| {
            san.stop();
            berth.await_plugin("san", "waiting");
            san.change(|offer| offer.controller = controller);
            san.start();
            berth.await_plugin("san", "ready");
        };
        restart_with(Some(vec![ControllerCan::PUBLISH_UNPUBLISH_VOLUME]));
        berth.ok("unmount --for reader");
        berth.await_problem("volume deregister");
        restart_with(Offer::default().controller);
        until_equal(|| berth.volumes(), ["db"]);
    });
}

#[test]
fn a_snapshot_is_replaced_only_by_one_that_is_ready_and_never_while_protected() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        with_two_versions(&berth, "--plugin san --protect");
        assert_has(&berth.spawn("snapshot create db monday").expect(0).stderr, "--replace");
        san.fail(rpc::CREATE_SNAPSHOT, 1, Code::INVALID_ARGUMENT, "quota reached");
        berth.fails(1, "snapshot create db monday --replace");
        berth.ok("snapshot update monday --protect");
        for command in ["snapshot create db monday --replace", "snapshot rm monday", "volume deregister db"] {
            assert_has(&berth.fails(1, command), "--no-protect");
        }
        assert_eq!(berth.ok(READ_MONDAY), "monday");
        berth.ok("snapshot update monday --no-protect");
        berth.ok("snapshot create db monday --replace");
        assert_eq!(berth.ok(READ_MONDAY), "tuesday");
        until_equal(|| rig.array.lock().snapshots.len(), 1);
    });
}

#[test]
fn a_second_pool_keeps_its_own_volumes_and_waits_for_its_own_disk() {
    isolated(|rig| {
        let (ssd, away) = (rig.root.join("ssd"), rig.root.join("away"));
        let mut berth = rig.agent("n1").with("plugins.fast", "local_dir", &ssd).started();
        with_two_versions(&berth, "--plugin fast");
        assert_eq!(berth.ok(READ_MONDAY), "monday");
        assert_eq!(berth.json("volume ls --external --plugin local"), json!([]));
        berth.ok("shutdown");
        berth.exited();
        std::fs::rename(&ssd, &away).unwrap();
        berth.start();
        berth.await_problem("plugin fast");
        berth.ok("volume create other --size 16MiB");
        let _ = std::fs::remove_dir(&ssd);
        std::fs::rename(&away, &ssd).unwrap();
        berth.await_claims("db", "app:mounted");
    });
}
