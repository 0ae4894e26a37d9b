//! How mounts are counted, and that nothing takes one from its container unforced.

use super::*;

fn mount_of(id: &str) -> Value {
    json!({ "Name": "data", "ID": id })
}

#[test]
fn mounts_are_counted_for_each_name_and_id_through_a_restart() {
    isolated(|rig| {
        let (mut agent, _san, engine) = start_with_volume(rig);
        engine.create("twin", json!({ "volume": "data" })).unwrap();
        let paths = [("data", "1"), ("data", "1"), ("twin", "1")].map(|(name, id)| engine.mount(name, id).unwrap());
        write(paths[0].join("row"), "kept");
        agent.kill();
        agent.start();
        for (name, id) in [("twin", "1"), ("twin", "1"), ("data", "unknown"), ("data", "1")] {
            engine.unmount(name, id);
        }
        until_equal(|| claims(&agent, "data", "state"), ["mounted"]);
        assert_eq!(read(paths[1].join("row")), "kept");
        engine.unmount("data", "1");
        until(|| agent.is_down("data"));
    });
}

#[test]
fn a_reboot_ends_every_count() {
    isolated(|rig| {
        let (mut agent, san, engine) = start_with_volume(rig);
        for id in ["1", "1", "2"] {
            engine.mount("data", id).unwrap();
        }
        agent.cut_power(&[&san]);
        agent.start();
        engine.mount("data", "1").unwrap();
        engine.unmount("data", "1");
        until(|| agent.is_down("data"));
    });
}

#[test]
fn a_repeat_picks_up_a_slow_mount_and_counts_once() {
    isolated(|rig| {
        let (agent, san, engine) = start_with_volume(rig);
        let hold = san.hold(rpc::STAGE);
        let impatient = engine.send("Mount", mount_of("1"));
        hold.wait();
        drop(impatient);
        let repeat = engine.send("Mount", mount_of("1"));
        engine.get("data").unwrap();
        hold.release();
        repeat.answer().unwrap();
        engine.unmount("data", "1");
        until(|| agent.is_down("data"));
    });
}

/// It takes the real minute, so one test has every way for an answer to be lost.
#[test]
fn a_mount_that_the_engine_never_heard_of_is_undone() {
    isolated(|rig| {
        let (mut agent, san, engine) = start_with_volume(rig);
        let hold = san.hold(rpc::STAGE);
        let cut_off = engine.send("Mount", mount_of("killed"));
        hold.wait();
        agent.kill();
        assert!(cut_off.closed_without_a_word());
        agent.start();
        drop(engine.send("Mount", mount_of("repeated")));
        let impatient = engine.send("Mount", mount_of("impatient"));
        until_equal(|| claims(&agent, "data", "state").len(), 3);
        drop(impatient);
        hold.release();
        let kept = engine.mount("data", "repeated").unwrap();
        engine.send("Mount", mount_of("unread")).await_answer();
        until_equal(|| claims(&agent, "data", "path"), [kept.to_str().unwrap()]);
        assert_eq!(claims(&agent, "data", "state"), ["mounted"]);
    });
}

#[test]
fn a_drain_a_remount_and_a_shutdown_leave_a_container_its_volume() {
    isolated(|rig| {
        let (mut agent, _san, engine) = start_with_volume(rig);
        let path = engine.mount("data", "1").unwrap();
        write(path.join("row"), "kept");
        assert_has(&agent.fails(1, "volume remount data"), "container");
        agent.fails(4, "volume update data --availability drain --timeout 300ms");
        for id in ["1", "2"] {
            assert_has(&engine.mount("data", id).unwrap_err(), "drain");
        }
        agent.ok("volume update data --availability active");
        assert_has(&agent.fails(4, "shutdown --timeout 300ms"), "container");
        assert_eq!(read(path.join("row")), "kept");
        engine.unmount("data", "1");
        assert!(agent.exited().success());
        assert!(mounts_under(&agent.dir).is_empty());
    });
}

#[test]
fn the_operator_can_end_what_an_engine_has_forgotten() {
    isolated(|rig| {
        let (mut agent, _san, engine) = start_with_volume(rig);
        engine.mount("data", "1").unwrap();
        agent.ok(&format!("unmount data --for {}", claims(&agent, "data", "consumer")[0]));
        assert!(agent.is_down("data"));
        engine.mount("data", "1").unwrap();
        agent.ok("volume update data --availability drain --force");
        agent.ok("volume update data --availability active");
        engine.mount("data", "1").unwrap();
        agent.ok("shutdown --force");
        assert!(agent.exited().success());
        assert!(mounts_under(&agent.dir).is_empty());
    });
}

#[test]
fn sharing_holds_for_containers_too() {
    isolated(|rig| {
        let (_agent, _san, engine) = start(rig);
        engine.create("db", json!({ "plugin": "san", "sharing": "none" })).unwrap();
        engine.mount("db", "1").unwrap();
        assert!(!engine.mount("db", "2").unwrap_err().contains("--queue"));
        engine.unmount("db", "1");
        engine.mount("db", "2").unwrap();
        engine.create("docs", json!({ "plugin": "san", "sharing": "readonly" })).unwrap();
        assert_read_only(&engine.mount("docs", "1").unwrap());
    });
}
