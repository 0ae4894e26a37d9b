//! Work that cannot go on: it says why, costs nothing, and has a way out.

use std::fs;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};

use crate::harness::*;

#[test]
fn an_unpublish_that_keeps_failing_is_never_overtaken_by_a_detach() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        berth.create("db");
        berth.mount("db --for app");
        // A code that would be final on the way up.
        san.fail(rpc::UNPUBLISH, ALWAYS, Code::INVALID_ARGUMENT, "target is busy");
        berth.ok("volume update db --availability drain --force --no-wait");
        berth.await_attempts("db", 4);
        assert_has(&berth.await_problem("target is busy"), "NodeUnpublishVolume");
        assert_has(&berth.fails(4, "volume update db --availability drain --force --timeout 100ms"), "target is busy");
        assert_eq!(rig.array.count(rpc::UNSTAGE) + rig.array.count(rpc::DETACH), 0);
        san.heal();
        berth.ok("volume retry db");
        until(|| berth.is_down("db"));
    });
}

#[test]
fn endless_failure_writes_nothing_to_disk_and_little_to_the_log() {
    isolated(|rig| {
        let san = rig.plugin(Offer::default()).started();
        let mut berth = rig.agent("n1").with_plugin("san", &san).with("plugins.san", "probe_interval", "50ms");
        berth.env.remove("BERTH_LOG");
        berth.start();
        for name in ["down", "up"] {
            berth.create(name);
        }
        berth.mount("down --for one");
        berth.await_plugin("local", "ready");
        // Each answer differs from the last, as those with a request id do.
        let array = rig.array.clone();
        let refuse = move || Refusal(Code::INTERNAL, format!("gremlin {}", array.lock().next_serial()));
        let [first, second, third] = [(); 3].map(|()| refuse.clone());
        san.answer(rpc::UNPUBLISH, ALWAYS, move |_, _| Err(first()));
        san.answer(rpc::ATTACH, ALWAYS, move |_, _| Err(second()));
        san.answer(rpc::CREATE, ALWAYS, move |_, _| Err(third()));
        for line in ["unmount down --for one", "mount up --for two", "volume create new --plugin san"] {
            berth.ok(&format!("{line} --no-wait"));
        }
        ["down", "up", "new"].into_iter().for_each(|name| berth.await_attempts(name, 2));

        let state = berth.dir.join("state");
        let stamp = |(path, bytes): (_, Vec<u8>)| (fs::metadata(&path).unwrap().modified().unwrap(), path, bytes);
        let stamps = || Vec::from_iter(files_in(&state).into_iter().map(stamp));
        let fewest =
            || rig.array.count(rpc::UNPUBLISH).min(rig.array.count(rpc::ATTACH)).min(rig.array.count(rpc::CREATE));
        let before = stamps();
        // SIGHUP ends each pause, so hours of retries take a moment.
        until(|| {
            berth.reload();
            fewest() >= 40
        });
        berth.ok("status");
        assert!(stamps() == before, "the state was written");
        berth.stop();
        let lines = berth.log().matches("gremlin").count();
        assert!((3..=3 * 8).contains(&lines), "{lines} lines");
    });
}

#[test]
fn not_found_ends_a_teardown_only_on_the_operators_word() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        berth.create("db");
        berth.mount("db --for app");
        san.lose_mounts();
        rig.array.lock().volumes.clear();
        berth.ok("unmount db --for app --no-wait");
        berth.await_attempts("db", 3);
        assert_has(&berth.await_problem("NOT_FOUND"), "--assume-gone");
        assert_eq!(berth.claims("db"), "app:releasing");
        berth.ok("unmount db --for app --assume-gone");
        berth.ok("volume rm db");
        rig.assert_clean();
    });
}

#[test]
fn a_volume_whose_plugin_is_gone_for_good_can_be_abandoned() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        berth.create("db");
        let path = berth.mount("db --for app");
        san.stop();
        berth.await_plugin("san", "waiting");
        assert_has(&berth.fails(1, "volume deregister db --force"), "app");
        assert_has(&berth.fails(4, "unmount db --for app --timeout 300ms"), "san");
        berth.fails(1, "volume deregister db");
        berth.ok("volume deregister db --force");
        assert!(berth.volumes().is_empty() && !path.exists());
        assert_eq!(rig.array.lock().volumes.len(), 1);
    });
}

#[test]
fn a_claim_that_is_refused_after_a_reboot_stays_failed_until_it_is_retried() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        berth.create("db");
        let path = berth.mount("db --for app");
        write(path.join("row"), "kept");
        berth.cut_power(&[&san]);
        // The first refusal only has the attach repeated.
        san.fail(rpc::STAGE, 2, Code::PERMISSION_DENIED, "the initiator is unknown");
        berth.start();
        berth.await_claims("db", "app:failed");
        assert_has(&berth.await_problem("the initiator is unknown"), "retry");
        assert_has(&berth.fails(1, "mount db --for other"), "app");
        assert_eq!(rig.array.count(rpc::STAGE), 3);
        berth.ok("volume retry db");
        berth.ok("wait --for app");
        assert_eq!(read(path.join("row")), "kept");
    });
}

#[test]
fn a_create_that_cannot_work_says_so_at_once_and_is_easily_mended() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        assert_has(&berth.fails(1, "volume create db --plugin sam"), "sam");
        berth.fails(2, "volume create db --plugin san --block --mount-flag noatime");
        assert!(berth.volumes().is_empty());

        san.fail(rpc::CREATE, 1, Code::INVALID_ARGUMENT, "there is no colour");
        berth.fails(1, "volume create db --plugin san --param colour=red");
        berth.kill();
        berth.start();
        let error = berth.volume("db")["error"].take();
        let wanted = json!({
            "call": "CreateVolume", "code": "INVALID_ARGUMENT", "message": "there is no colour", "attempts": 1,
            "given_up": true,
        });
        assert_eq!(error, wanted);
        assert_has(&berth.fails(1, "mount db --for app"), "there is no colour");
        berth.create("db --param shade=red");
        assert_eq!(rig.array.steps(), ["CreateVolume"; 2]);
    });
}

#[test]
fn a_refused_create_can_be_retried_and_a_refused_delete_abandoned() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        san.fail(rpc::CREATE, 1, Code::PERMISSION_DENIED, "the licence has expired");
        berth.fails(1, "volume create db --plugin san");
        assert_has(&berth.await_problem("licence"), "volume retry db");
        berth.ok("volume retry db");
        until_equal(|| berth.volume("db")["state"].take(), "ready");

        san.fail(rpc::DELETE, ALWAYS, Code::FAILED_PRECONDITION, "it has snapshots");
        berth.ok("volume rm db --no-wait");
        assert_has(&berth.await_problem("it has snapshots"), "deregister db --force");
        assert_eq!(berth.volume("db")["state"], "deleting");
        berth.ok("volume deregister db --force");
        assert_eq!((berth.volumes().len(), rig.array.lock().volumes.len()), (0, 1));
        berth.await_no_problem();
    });
}

#[test]
fn a_create_that_never_succeeds_can_be_removed() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        san.fail(rpc::CREATE, ALWAYS, Code::RESOURCE_EXHAUSTED, "the pool is full");
        berth.create("big --no-wait");
        berth.await_attempts("big", 2);
        berth.ok("volume rm big");

        // After this code the volume may exist, and only a create that succeeds tells its id.
        san.heal();
        san.fail(rpc::CREATE, ALWAYS, Code::INTERNAL, "the array is confused");
        berth.create("odd --no-wait");
        berth.await_attempts("odd", 2);
        berth.fails(4, "volume rm odd --timeout 300ms");
        berth.await_problem("deregister odd --force");
        berth.ok("volume deregister odd --force");
        assert!(berth.volumes().is_empty());
    });
}

#[test]
fn a_plugin_that_was_taken_out_of_the_config_is_named_and_can_come_back() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        berth.create("db");
        let path = berth.mount("db --for app");
        berth.stop();
        let mut berth = rig.agent("n1").started();
        write(path.join("row"), "kept");
        assert_eq!(berth.claims("db"), "app:mounted");
        berth.ok("unmount --for app --no-wait");
        berth.await_problem("san");
        berth.set("plugins.san", "socket", &san.socket);
        berth.reload();
        until(|| berth.is_down("db"));
        assert!(rig.array.only().is_idle());
    });
}

#[test]
fn a_probe_that_hangs_holds_up_no_call() {
    isolated(|rig| {
        let san = rig.plugin(Offer::default()).started();
        let berth = rig.agent("n1").with_plugin("san", &san).with("plugins.san", "max_calls", 1);
        let berth = berth.with("plugins.san", "probe_interval", "50ms").started();
        berth.await_plugin("san", "ready");
        let probe = san.hold(rpc::PROBE);
        probe.wait();
        berth.create("db");
        berth.mount("db --for app");
        assert!(!berth.log().contains("DEADLINE_EXCEEDED"), "the calls waited for the probe to time out");
        probe.release();
    });
}

/// A library for `LD_PRELOAD` that adds `shift`, a C expression, to each reading of the wall clock.
fn shifted_wall_clock(rig: &Rig, shift: &str) -> String {
    const SOURCE: &str = "
        #include <sys/syscall.h>
        #include <sys/time.h>
        #include <time.h>
        #include <unistd.h>
        static _Atomic long readings;
        int clock_gettime(clockid_t clock, struct timespec *now) {
            int result = syscall(SYS_clock_gettime, clock, now);
            if (clock == CLOCK_REALTIME) now->tv_sec += SHIFT;
            return result;
        }
        int gettimeofday(struct timeval *now, void *zone) {
            int result = syscall(SYS_gettimeofday, now, zone);
            now->tv_sec += SHIFT;
            return result;
        }";
    let (source, library) = (rig.root.join("clock.c"), rig.root.join("clock.so"));
    write(&source, SOURCE);
    let mut compile = Command::new("cc");
    compile.args(["-shared", "-fPIC", &format!("-DSHIFT={shift}"), "-o"]).arg(&library).arg(source);
    assert!(compile.status().unwrap().success());
    library.display().to_string()
}

/// Each reading is one from just before the kernel's clock was set back an hour.
const SET_BACK: &str = "3600";

#[test]
fn a_call_times_out_although_the_wall_clock_is_set_back() {
    isolated(|rig| {
        let socket = rig.root.join("san.sock");
        let mut berth = rig.agent("n1").with("plugins.san", "socket", &socket).with("plugins.san", "timeout", "1s");
        let mut plugin = berth.spawn(&format!(
            "plugin serve-local --endpoint {} --dir {}/san",
            socket.display(),
            rig.root.display()
        ));
        berth.env.insert("LD_PRELOAD".into(), shifted_wall_clock(rig, SET_BACK));
        berth.start();
        berth.await_plugin("san", "ready");
        // A plugin that still ran would end the call itself.
        kill_process(Pid::from_child(&plugin.child), Signal::STOP).unwrap();
        berth.create("db --no-wait");
        berth.await_error("db", "DEADLINE_EXCEEDED");
        plugin.child.kill().unwrap();
    });
}

#[test]
fn a_command_gives_up_on_a_stopped_agent_although_the_wall_clock_is_set_back() {
    isolated(|rig| {
        let (berth, clock) = (rig.agent("n1").started(), shifted_wall_clock(rig, SET_BACK));
        berth.signal(Signal::STOP);
        let commands = ["status", "events"].map(|verb| {
            let mut command = berth.command(&format!("{verb} --timeout 100ms"));
            command.env("LD_PRELOAD", &clock);
            Running::start(command, b"")
        });
        commands.into_iter().for_each(|command| assert_has(&command.expect(3).stderr, "is it stopped?"));
    });
}

#[test]
fn a_wall_clock_that_leaps_forward_cuts_no_call_short() {
    isolated(|rig| {
        let san = rig.plugin(Offer::default()).started();
        let mut berth = rig.agent("n1").with_plugin("san", &san).with("plugins.san", "probe_interval", "50ms");
        berth.env.insert("LD_PRELOAD".into(), shifted_wall_clock(rig, "3600*++readings"));
        berth.start();
        let call = san.hold(rpc::CREATE);
        let create = berth.spawn("volume create db --plugin san");
        call.wait();
        // Each probe is logged with the time, and so is a leap.
        let probes = rig.array.count(rpc::PROBE);
        until(|| rig.array.count(rpc::PROBE) >= probes + 5);
        call.release();
        create.expect(0);
        assert_eq!(rig.array.count(rpc::CREATE), 1);
    });
}
