//! Consumers that berth starts and stops: hooks, and commands under `exec`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use rustix::process::{Pid, Signal, kill_process};

use crate::harness::*;

/// Gives `app` a hook that notes its argument in the file that is returned, and then runs `script` beside that file.
fn traced_hook(rig: &Rig, berth: &Agent, script: &str) -> PathBuf {
    berth.hook("app", &format!("cd {}; echo $1 >> trace; {script}", rig.root.display()));
    write(rig.root.join("trace"), "");
    rig.root.join("trace")
}

#[test]
fn start_runs_once_all_is_mounted_and_again_after_a_reboot_but_not_a_restart() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        let script =
            "echo $BERTH_CONSUMER $BERTH_VOLUME_1 $BERTH_VOLUME_2 > $BERTH_PATH_2/told; touch $BERTH_PATH/seen";
        let trace = traced_hook(rig, &berth, script);
        ["wal", "db"].into_iter().for_each(|name| berth.create(name));
        let hold = san.hold(rpc::PUBLISH);
        berth.ok("mount wal db --for app --no-wait");
        until(|| [berth.claims("wal"), berth.claims("db")].contains(&"app:mounted".into()));
        assert_eq!(read(&trace), "");
        hold.release();
        let paths = Vec::from_iter(berth.ok("wait --for app").lines().map(PathBuf::from));
        until(|| berth.ok("events").contains("start hook"));
        assert!(read(paths[1].join("told")) == "app wal db\n" && paths[0].join("seen").exists());

        berth.stop();
        berth.start();
        berth.ok("volume stats db");
        berth.cut_power(&[&san]);
        assert_eq!(read(&trace), "start\n");
        berth.start();
        until_equal(|| read(&trace), "start\nstart\n");
        berth.ok("unmount --for app");
        assert_eq!(read(&trace), "start\nstart\nstop\n");
    });
}

#[test]
fn nothing_is_taken_from_a_consumer_until_its_stop_succeeds_or_force_is_used() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        let trace =
            traced_hook(rig, &berth, "[ $1 = start ] || [ -e willing ] || { echo still flushing >&2; exit 1; }");
        berth.create("db");
        let path = berth.mount("db --for app");
        until_equal(|| read(&trace), "start\n");
        berth.ok("volume update db --availability drain --no-wait");
        berth.await_problem("still flushing");
        until(|| read(&trace).matches("stop").count() >= 3);
        write(path.join("row"), "kept");
        assert_eq!(rig.array.steps(), rpc::UP);
        write(rig.root.join("willing"), "");
        until(|| berth.is_down("db"));

        fs::remove_file(rig.root.join("willing")).unwrap();
        berth.ok("volume update db --availability active");
        berth.mount("db --for app");
        until(|| read(&trace).ends_with("start\n"));
        berth.ok("volume update db --availability drain --force");
        assert!(read(&trace).ends_with("stop\n") && rig.array.only().is_idle());
    });
}

#[test]
fn a_hook_that_hangs_is_killed_with_its_children_and_holds_up_nobody_else() {
    isolated(|rig| {
        let san = rig.plugin(Offer::default()).started();
        let berth = rig.agent("n1").with_plugin("san", &san).with("", "hook_timeout", "1s").started();
        traced_hook(rig, &berth, "[ -e mended ] || { cd $BERTH_PATH; sleep 600 & wait; }");
        ["db", "other"].into_iter().for_each(|name| berth.create(name));
        berth.mount("db --for app");
        berth.mount("other --for bystander");
        berth.await_problem("time limit");
        write(rig.root.join("mended"), "");
        // A child that had survived would keep the mount busy.
        berth.ok("unmount --for app");
    });
}

#[test]
fn a_hook_that_others_can_change_is_not_run() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        let (trace, hook) = (traced_hook(rig, &berth, ""), berth.dir.join("hooks/app"));
        fs::set_permissions(&hook, Permissions::from_mode(0o757)).unwrap();
        berth.create("db");
        berth.mount("db --for app");
        berth.await_problem("chmod go-w");
        assert_eq!(read(&trace), "");
        fs::set_permissions(&hook, Permissions::from_mode(0o755)).unwrap();
        berth.reload();
        until_equal(|| read(&trace), "start\n");
    });
}

#[test]
fn a_hook_can_itself_use_berth() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        let trace =
            traced_hook(rig, &berth, &format!("{BERTH} exec spare -- true && {BERTH} snapshot create db at-$1"));
        ["db", "spare"].into_iter().for_each(|name| berth.create(name));
        berth.mount("db --for app");
        until_equal(|| read(&trace), "start\n");
        berth.ok("unmount --for app");
        assert_eq!(berth.column("snapshot ls", "name"), ["at-start", "at-stop"]);
    });
}

/// Runs a command under `exec db` until the file `finish` appears, and gives its process.
fn exec_until_told(rig: &Rig, berth: &Agent) -> (Running, Pid) {
    let script = "echo $$ > draft; mv draft pid; until [ -e finish ]; do sleep 0.05; done; echo done > $BERTH_PATH/row";
    let running = berth.spawn(&format!("exec db -- sh -c 'cd {}; {script}'", rig.root.display()));
    until(|| rig.root.join("pid").exists());
    (running, Pid::from_raw(read(rig.root.join("pid")).trim().parse().unwrap()).unwrap())
}

#[test]
fn a_command_keeps_its_volume_through_a_crash_of_both_agent_and_exec_and_then_loses_it() {
    isolated(|rig| {
        let (mut berth, _san) = rig.usual();
        berth.create("db");
        let (mut running, _) = exec_until_told(rig, &berth);
        running.child.kill().unwrap();
        berth.kill();
        berth.start();
        berth.fails(1, "mount db --for rival");
        write(rig.root.join("finish"), "");
        until(|| berth.is_down("db"));
        assert_eq!(read(rig.array.only().data.join("row")), "done\n");
    });
}

#[test]
fn the_claim_of_a_command_does_not_outlast_a_reboot() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        berth.create("db");
        // It runs on, as a stranger that has been given the same process id would.
        let (_running, stranger) = exec_until_told(rig, &berth);
        berth.cut_power(&[&san]);
        berth.start();
        until(|| berth.is_down("db"));
        assert!(rig.array.only().is_idle() && rig.array.count(rpc::STAGE) == 1);
        kill_process(stranger, Signal::KILL).expect("it was not spared");
    });
}

#[test]
fn a_shutdown_ends_a_command_and_waits_for_its_last_writes() {
    isolated(|rig| {
        let (mut berth, _san) = rig.usual();
        berth.create("db");
        let script = "bye() { sleep 0.2; echo bye > $BERTH_PATH/row; exit 5; }; trap bye TERM; touch $BERTH_PATH/up";
        let running = berth.spawn(&format!("exec db -- sh -c '{script}; while :; do sleep 0.05; done'"));
        until(|| rig.array.only().data.join("up").exists());
        berth.ok("shutdown");
        running.expect(5);
        assert!(berth.exited().success() && rig.array.only().is_idle());
        assert_eq!(read(rig.array.only().data.join("row")), "bye\n");
    });
}
