//! What an engine sees, and what it can delete.

use super::*;

#[test]
fn any_name_lives_a_whole_life_and_is_never_a_path() {
    isolated(|rig| {
        let (agent, _san, engine) = start_with_volume(rig);
        assert_eq!(engine.get("data").unwrap()["Status"], json!({ "volume": "data", "plugin": "san" }));
        for name in ["DATA", "../../escape", "a b\n\u{1b}[2J", &"0123456789abcdef".repeat(4)] {
            engine.create(name, on_san()).unwrap();
            let path = engine.mount(name, "../1").unwrap();
            assert_eq!(path.canonicalize().unwrap().ancestors().nth(2).unwrap().file_name().unwrap(), "mounts");
            assert_eq!(engine.get(name).unwrap()["Mountpoint"], json!(path));
            assert_has(&engine.remove(name).unwrap_err(), "berth unmount");
            engine.unmount(name, "../1");
            engine.remove(name).unwrap();
        }
        until_equal(|| agent.volumes(), ["data"]);
        assert_eq!(engine.names(), ["data"]);
    });
}

#[test]
fn only_what_the_engine_made_and_nobody_else_wants_is_deleted() {
    isolated(|rig| {
        let (agent, _san, engine) = start_with_volume(rig);
        agent.create("share");
        assert_has(&engine.create("share", on_san()).unwrap_err(), "volume=share");
        engine.remove("share").unwrap();
        engine.create("films", json!({ "volume": "share" })).unwrap();
        engine.mount("films", "1").unwrap();
        assert_has(&engine.remove("films").unwrap_err(), "berth unmount");
        engine.unmount("films", "1");
        engine.remove("films").unwrap();

        engine.create("twin", json!({ "volume": "data" })).unwrap();
        assert_has(&engine.remove("data").unwrap_err(), "twin");
        engine.remove("twin").unwrap();

        agent.declare("data.toml", "[volumes.data]\nplugin = 'san'\nsharing = 'all'\n[volumes.read]\nplugin = 'san'");
        agent.reload();
        until_equal(|| agent.volumes(), ["data", "read", "share"]);
        engine.remove("data").unwrap();
        assert!(engine.names().is_empty());
        assert_eq!(agent.volumes(), ["data", "read", "share"]);
        assert_eq!(agent.volume("data")["state"], "ready");
    });
}

#[test]
fn a_slow_create_goes_on_and_a_failed_one_leaves_nothing() {
    isolated(|rig| {
        let (agent, san, engine) = start(rig);
        san.fail(rpc::CREATE, 1, Code::INVALID_ARGUMENT, "no such pool");
        assert_has(&engine.create("data", on_san()).unwrap_err(), "no such pool");
        until(|| agent.volumes().is_empty());
        let missing = engine.create("data", json!({ "plugin": "san", "secrets.password": "absent" }));
        assert_has(&missing.unwrap_err(), "berth secret set");

        let hold = san.hold(rpc::CREATE);
        let impatient = engine.send("Create", json!({ "Name": "data", "Opts": on_san() }));
        hold.wait();
        drop(impatient);
        assert!(engine.get("data").is_err(), "the engine would take it for made");
        let repeat = engine.send("Create", json!({ "Name": "data", "Opts": on_san() }));
        hold.release();
        repeat.answer().unwrap();
        assert_eq!((engine.names(), rig.array.lock().volumes.len()), (vec!["data".into()], 1));
    });
}

#[test]
fn a_slow_teardown_holds_up_neither_remove_nor_the_next_create() {
    isolated(|rig| {
        let (agent, san, engine) = start_with_volume(rig);
        write(engine.mount("data", "1").unwrap().join("row"), "old");
        let hold = san.hold(rpc::UNSTAGE);
        engine.unmount("data", "1");
        engine.remove("data").unwrap();
        assert!(engine.names().is_empty());
        let again = engine.send("Create", json!({ "Name": "data", "Opts": on_san() }));
        hold.release();
        again.answer().unwrap();
        assert!(!engine.mount("data", "1").unwrap().join("row").exists());
        assert_eq!(agent.volumes(), ["data"]);
    });
}

#[test]
fn names_outlast_a_dead_plugin_and_a_new_name_for_the_node() {
    isolated(|rig| {
        let (mut agent, san, engine) = start_with_volume(rig);
        san.stop();
        agent.stop();
        agent.set("", "node", "renamed");
        agent.start();
        assert_eq!(engine.get("data").unwrap()["Name"], "data");
    });
}
