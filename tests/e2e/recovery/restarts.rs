//! The agent, the plugin or the whole machine goes away and comes back.

use std::fs;

use crate::harness::*;

#[test]
fn after_a_reboot_no_path_is_promised_before_its_stage_and_publish() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        berth.create("db --sharing all");
        let path = berth.mount("db --for old");
        write(path.join("row"), "kept");
        berth.cut_power(&[&san]);
        let holds = [san.hold(rpc::STAGE), san.hold(rpc::PUBLISH)];
        berth.start();
        for hold in holds {
            hold.wait();
            assert_eq!(berth.ok("mount db --for new --no-wait"), "");
            assert_eq!(berth.claims("db"), "new:pending old:pending");
            assert!(fs::write(path.join("stray"), "").is_err());
            hold.release();
        }
        assert_eq!(berth.ok("wait --for old").trim_end(), path.to_str().unwrap());
        assert_eq!([path, berth.mount("db --for new")].map(|path| read(path.join("row"))), ["kept"; 2]);
    });
}

#[test]
fn after_a_reboot_a_chosen_path_takes_no_write_until_its_volume_is_back() {
    isolated(|rig| {
        let ((mut berth, san), at) = (rig.usual(), rig.root.join("srv"));
        berth.create("db");
        write(berth.mount(&format!("db --for app --at {}", at.display())).join("row"), "kept");
        berth.cut_power(&[&san]);
        san.stop();
        berth.start();
        assert_read_only(&at);
        san.start();
        berth.ok("wait --for app");
        assert_eq!(read(at.join("row")), "kept");
    });
}

#[test]
fn a_teardown_that_a_power_cut_interrupted_is_finished_and_mounts_nothing() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        berth.create("db");
        berth.mount("db --for app");
        san.fail(rpc::UNSTAGE, ALWAYS, Code::UNAVAILABLE, "not now");
        berth.ok("unmount db --for app --no-wait");
        berth.await_error("db", "not now");
        berth.cut_power(&[&san]);
        san.heal();
        berth.start();
        until(|| berth.is_down("db"));
        assert!(rig.array.only().is_idle());
        assert_eq!((rig.array.count(rpc::STAGE), rig.array.count(rpc::PUBLISH)), (1, 1));
    });
}

#[test]
fn after_a_crash_one_consumer_leaving_takes_nothing_from_the_other() {
    isolated(|rig| {
        let (mut berth, _san) = rig.usual();
        berth.create("db --sharing all");
        write(berth.mount("db --for one").join("row"), "kept");
        let path = berth.mount("db --for two");
        berth.kill();
        berth.start();
        berth.ok("unmount db --for one");
        assert_eq!((&*read(path.join("row")), rig.array.steps()), ("kept", rpc::UP.into()));
        berth.ok("unmount db --for two");
        berth.ok("volume rm db");
        assert_eq!(rig.array.steps(), [rpc::UP, rpc::DOWN].concat());
        rig.assert_clean();
    });
}

#[test]
fn a_restart_with_the_plugin_away_touches_no_mount_and_other_plugins_are_served() {
    isolated(|rig| {
        let [san, other] = [(); 2].map(|()| rig.plugin(Offer::default()).started());
        let mut berth = rig.agent("n1").with_plugin("san", &san).with_plugin("other", &other).started();
        berth.create("db");
        berth.mount(&format!("db --for app --at {}/srv", rig.root.display()));
        let table = read("/proc/self/mountinfo");
        berth.stop();
        san.stop();
        berth.start();
        assert_eq!(berth.claims("db"), "app:mounted");
        berth.await_problem("san");
        berth.ok("volume create spare --plugin other");
        san.start();
        berth.await_no_problem();
        berth.ok("volume stats db");
        assert_eq!(read("/proc/self/mountinfo"), table);
        assert_eq!(rig.array.steps(), [&rpc::UP[..], &["CreateVolume"]].concat());
    });
}

#[test]
fn a_mount_that_vanished_while_the_agent_was_away_is_not_reported_mounted() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        berth.create("db");
        let path = berth.mount("db --for app");
        write(path.join("row"), "kept");
        berth.stop();
        drop_mounts(&path);
        san.lose_mounts();
        let hold = san.hold(rpc::STAGE);
        berth.start();
        assert_eq!(berth.claims("db"), "app:pending");
        hold.release();
        berth.ok("wait --for app");
        assert_eq!(read(path.join("row")), "kept");
    });
}

#[test]
fn teardown_uses_the_recorded_paths_and_node_id_whatever_has_changed() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        berth.create("db");
        berth.mount("db --for app");
        san.fail(rpc::DETACH, ALWAYS, Code::UNAVAILABLE, "not now");
        berth.stop();
        berth.set("plugins.san", "mount_dir", rig.root.join("elsewhere"));
        berth.start();
        berth.ok("unmount db --for app --no-wait");
        berth.await_error("db", "not now");
        berth.kill();
        san.heal();
        san.change(|offer| offer.node_id = "initiator-renamed".into());
        berth.start();
        until(|| berth.is_down("db"));
        assert!(rig.array.only().is_idle() && mounts_under(&rig.root).is_empty());

        berth.mount("db --for app");
        assert_eq!(Vec::from_iter(rig.array.only().attached.into_keys()), ["initiator-renamed"]);
    });
}

#[test]
fn a_plugin_that_forgot_its_stage_is_given_one_new_stage() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        berth.create("db");
        san.fail(rpc::PUBLISH, 1, Code::FAILED_PRECONDITION, "it is not staged");
        berth.mount("db --for app");
        assert_eq!(rig.array.steps()[2..], [rpc::STAGE.name, rpc::PUBLISH.name].repeat(2));
        berth.ok("unmount db --for app");

        san.fail(rpc::PUBLISH, ALWAYS, Code::FAILED_PRECONDITION, "it cannot be done");
        assert_has(&berth.fails(1, "mount db --for app"), "it cannot be done");
        until(|| berth.is_down("db"));
        assert_eq!(rig.array.count(rpc::STAGE), 4);
    });
}

#[test]
fn a_plugin_that_turns_unhealthy_keeps_its_mounts_and_gets_its_work_when_it_recovers() {
    isolated(|rig| {
        let san = rig.plugin(Offer::default()).started();
        let berth = rig.agent("n1").with_plugin("san", &san).with("plugins.san", "probe_interval", "100ms").started();
        berth.create("db");
        berth.mount("db --for app");
        san.fail(rpc::PROBE, ALWAYS, Code::FAILED_PRECONDITION, "the daemon is down");
        berth.await_plugin("san", "unhealthy");
        berth.await_problem("the daemon is down");
        berth.fails(4, "volume create late --plugin san --timeout 200ms");
        assert_eq!((&*berth.claims("db"), rig.array.steps()), ("app:mounted", rpc::UP.into()));
        san.heal();
        until_equal(|| berth.volume("late")["state"].take(), "ready");
    });
}

#[test]
fn shutdown_takes_everything_down_and_the_next_boot_brings_it_back() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        let trace = rig.root.join("trace");
        berth.hook("app", &format!("echo $1 $(cat $BERTH_PATH/row) >> {}", trace.display()));
        berth.create("db");
        write(rig.array.only().data.join("row"), "kept");
        let path = berth.mount("db --for app");
        until(|| fs::read_to_string(&trace).is_ok_and(|text| text.ends_with('\n')));

        let hold = san.hold(rpc::UNSTAGE);
        let shutdown = berth.spawn("shutdown");
        hold.wait();
        assert_has(&berth.fails(1, "mount db --for late"), "shutting down");
        assert_eq!(berth.claims("db"), "app:pending");
        hold.release();
        shutdown.expect(0);
        assert!(berth.exited().success());
        assert!(rig.array.only().is_idle() && mounts_under(&rig.root).is_empty());

        berth.start();
        assert_eq!(berth.ok("wait --for app").trim_end(), path.to_str().unwrap());
        until_equal(|| read(&trace), "start kept\nstop kept\nstart kept\n");
    });
}

#[test]
fn a_shutdown_that_is_held_up_says_by_what() {
    isolated(|rig| {
        let (mut berth, _san) = rig.usual();
        berth.create("db");
        let open = fs::File::create(berth.mount("db --for app").join("row")).unwrap();
        let waiting = berth.spawn("shutdown");
        berth.await_error("db", "busy");
        assert_has(&berth.fails(4, "shutdown --timeout 300ms"), "busy");
        assert_eq!(rig.array.steps(), rpc::UP);
        drop(open);
        waiting.expect(0);
        assert!(berth.exited().success() && rig.array.only().is_idle());
    });
}
