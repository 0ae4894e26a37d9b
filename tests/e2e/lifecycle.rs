//! A volume's life on one machine: which calls are made, in what order, and with what in them.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::harness::*;

#[test]
fn each_step_is_taken_once_and_undone_in_reverse() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        berth.create("db --size 64MiB --max-size 1GB --param pool=a=b");
        let path = berth.mount("db --for app");
        write(path.join("row"), "kept");
        let (volume, shown) = (rig.array.only(), berth.volume("db"));
        assert_eq!(read(volume.data.join("row")), "kept");
        assert_eq!([&shown["state"], &shown["external_id"]], ["ready", &volume.id]);
        assert_eq!((&shown["size_bytes"], &shown["claims"][0]["path"]), (&json!(64 << 20), &json!(path)));
        assert_eq!(shown["attachments"][0]["state"], "published");

        berth.ok("unmount db --for app");
        berth.ok("volume rm db");
        assert_eq!(rig.array.steps(), [rpc::UP, rpc::DOWN].concat());
        let created = &rig.array.seen(rpc::CREATE)[0];
        assert_eq!(created.parameters, [("pool".into(), "a=b".into())].into());
        assert_eq!(created.capacity_range.limit_bytes, 1_000_000_000);
        assert!(created.name.contains(shown["id"].as_str().unwrap()));
        rig.assert_clean();
        let staging = &rig.array.seen(rpc::STAGE)[0].staging_target_path;
        assert!(!path.parent().unwrap().exists() && !std::path::Path::new(staging).parent().unwrap().exists());
    });
}

#[test]
fn steps_that_are_not_advertised_are_left_out() {
    isolated(|rig| {
        let san = rig.plugin(Offer::default());
        let berth = rig.agent("n1").with_plugin("san", &san).started();
        // The plugin comes back changed each time, so each handshake must replace the last.
        for (attaches, stages) in [(false, true), (true, false), (false, false)] {
            san.change(|offer| {
                let attach = attaches.then_some(ControllerCan::PUBLISH_UNPUBLISH_VOLUME);
                offer.controller = Some(attach.into_iter().chain([ControllerCan::CREATE_DELETE_VOLUME]).collect());
                offer.node = Some(stages.then_some(NodeCan::STAGE_UNSTAGE_VOLUME).into_iter().collect());
            });
            rig.array.lock().calls.clear();
            san.start();
            berth.create("db");
            berth.mount("db --for app");
            berth.ok("unmount db --for app");
            berth.ok("volume rm db");
            let taken = [true, attaches, stages, true, true, stages, attaches, true];
            let wanted = [rpc::UP, rpc::DOWN].concat().into_iter().zip(taken).filter(|(_, taken)| *taken);
            assert_eq!(rig.array.steps(), wanted.map(|(step, _)| step).collect::<Vec<_>>());
            rig.assert_clean();
            san.stop();
            until(|| berth.json("plugin inspect san")["state"] != "ready");
        }
    });
}

#[test]
fn every_call_carries_the_same_capability() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        berth.create("db --fs-type xfs --mount-flag noatime --mount-flag uid=7");
        berth.mount("db --for app");
        let wanted = rig.array.seen(rpc::CREATE).remove(0).volume_capabilities.remove(0);
        assert_eq!((&*wanted.mount().fs_type, wanted.mount().mount_flags.join(" ")), ("xfs", "noatime uid=7".into()));
        assert_eq!(*rig.array.seen(rpc::ATTACH)[0].volume_capability, wanted);
        assert_eq!(*rig.array.seen(rpc::STAGE)[0].volume_capability, wanted);
        assert_eq!(*rig.array.seen(rpc::PUBLISH)[0].volume_capability, wanted);
    });
}

#[test]
fn a_block_volume_is_a_file() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        berth.create("lun --block");
        let path = berth.mount("lun --for vm");
        write(&path, "sector");
        assert_eq!(read(rig.array.only().data.join("disk")), "sector");
        berth.ok("unmount lun --for vm");
        berth.ok("volume rm lun");
        assert!(!path.exists());
        rig.assert_clean();
    });
}

#[test]
fn a_claim_can_be_reached_whatever_the_umask() {
    isolated(|rig| {
        rustix::process::umask(0o077.into());
        let (berth, _san) = rig.usual();
        berth.create("db");
        let path = berth.mount("db --for app");
        for dir in path.ancestors().skip(1).take_while(|dir| *dir != berth.dir) {
            assert_eq!(fs::metadata(dir).unwrap().permissions().mode() & 0o023, 0o001, "{dir:?}");
        }
    });
}

#[test]
fn commands_can_be_repeated() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        (0..2).for_each(|_| berth.create("db --size 1GiB"));
        berth.fails(1, "volume create db --plugin san --block");
        berth.fails(1, "volume create DB --plugin san --size 1GiB");
        assert_eq!(berth.mount("db --for app"), berth.mount("db --for app"));
        assert_has(&berth.fails(1, "volume rm db"), "app");
        for line in ["unmount db --for app", "volume rm db"] {
            berth.ok(line);
            assert_has(&berth.fails(0, line), "db");
        }
        assert_eq!(rig.array.steps(), [rpc::UP, rpc::DOWN].concat());
    });
}

#[test]
fn a_passing_error_is_shown_and_retried() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        berth.create("db");
        san.fail(rpc::ATTACH, ALWAYS, Code::UNAVAILABLE, "portal 7\nis \x1b[2Jdown");
        berth.ok("mount db --for app --no-wait");
        until(|| berth.volume("db")["error"]["attempts"].as_u64() >= Some(3));
        let error = berth.await_error("db", "portal 7");
        assert_eq!([&error["call"], &error["code"]], ["ControllerPublishVolume", "UNAVAILABLE"]);
        let shown = [berth.ok("status"), berth.fails(4, "mount db --for app --timeout 1s"), berth.log()];
        assert!(shown.iter().all(|text| text.contains(r"portal 7\nis") && !text.contains('\x1b')), "{shown:?}");
        san.heal();
        berth.ok("wait --for app");
        assert_eq!(berth.volume("db")["error"], Value::Null);
    });
}

#[test]
fn a_refusal_is_not_repeated_and_leaves_nothing_half_done() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        san.fail(rpc::CREATE, 1, Code::INVALID_ARGUMENT, "there is no colour");
        assert_has(&berth.fails(1, "volume create db --plugin san --param colour=red"), "there is no colour");
        assert_eq!(berth.volume("db")["state"], "failed");
        berth.ok("volume rm db");
        assert_eq!(rig.array.steps(), ["CreateVolume"]);

        berth.create("db");
        san.fail(rpc::PUBLISH, 1, Code::PERMISSION_DENIED, "not for you");
        assert_has(&berth.fails(1, "mount db --for app"), "not for you");
        until(|| berth.is_down("db"));
        assert!(rig.array.only().is_idle() && mounts_under(&rig.root).is_empty());
    });
}

#[test]
fn work_waits_until_the_plugin_is_there_and_ready() {
    isolated(|rig| {
        let san = rig.plugin(Offer { ready: Some(false), ..Offer::default() });
        // What a plugin that crashed leaves behind.
        drop(std::os::unix::net::UnixListener::bind(&san.socket).unwrap());
        let berth = rig.agent("n1").with_plugin("san", &san).started();
        berth.create("db --no-wait");
        until(|| berth.ok("plugin inspect san").contains("refused"));
        assert_eq!(berth.json("plugin inspect san")["state"], "waiting");
        san.start();
        until(|| rig.array.seen(rpc::PROBE).len() >= 2);
        assert!(rig.array.lock().calls.iter().all(|call| call.name == "Probe"));
        san.change(|offer| offer.ready = Some(true));
        berth.mount("db --for app");
        assert_eq!(rig.array.steps(), rpc::UP);
    });
}

#[test]
fn half_a_handshake_is_never_taken_for_missing_capabilities() {
    isolated(|rig| {
        let san = rig.plugin(Offer::default()).started();
        san.fail(rpc::CONTROLLER_CAPABILITIES, 1, Code::INTERNAL, "not yet");
        san.fail(rpc::NODE_CAPABILITIES, 1, Code::UNAVAILABLE, "not yet");
        san.tamper(rpc::NODE_INFO, 1, |reply| reply.node_id.clear());
        let berth = rig.agent("n1").with_plugin("san", &san).started();
        berth.create("db");
        berth.mount("db --for app");
        assert_eq!(rig.array.steps(), rpc::UP);
    });
}

#[test]
fn split_sockets_and_a_confined_plugin() {
    isolated(|rig| {
        let jail = rig.root.join("jail");
        let controller = rig.plugin(Offer { node: None, ..Offer::default() }).started();
        let view = Some(("/data".into(), jail.clone()));
        let node = rig.plugin(Offer { controller: None, view, ..Offer::default() }).started();
        let berth =
            rig.agent("n1").with("plugins.san", "controller_socket", format!("unix://{}", controller.socket.display()));
        let berth = berth.with("plugins.san", "node_socket", &node.socket).with("plugins.san", "mount_dir", &jail);
        let berth = berth.with("plugins.san", "plugin_mount_dir", "/data").started();
        berth.create("db");
        write(berth.mount("db --for app").join("row"), "kept");
        assert_eq!(read(rig.array.only().data.join("row")), "kept");
        berth.ok("unmount db --for app");
        berth.ok("volume rm db");
        assert_eq!(rig.array.steps(), [rpc::UP, rpc::DOWN].concat());
        assert_eq!(fs::read_dir(jail).unwrap().count(), 0);
    });
}

#[test]
fn a_socket_path_is_not_read_as_a_url() {
    isolated(|rig| {
        let (san, odd) = (rig.plugin(Offer::default()).started(), rig.root.join("a b#c?d%41é.sock"));
        fs::rename(&san.socket, &odd).unwrap();
        rig.agent("n1").with("plugins.san", "socket", odd).started().create("db");
    });
}

#[test]
fn a_hung_call_holds_up_only_its_own_volume() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        berth.create("stuck");
        let hold = san.hold(rpc::STAGE);
        berth.ok("mount stuck --for one --no-wait");
        hold.wait();
        berth.create("db");
        berth.mount("db --for two");
        assert_eq!(berth.claims("stuck"), "one:pending");
        berth.stop();
    });
}

#[test]
fn max_calls_bounds_what_is_in_flight() {
    isolated(|rig| {
        let san = rig.plugin(Offer::default()).started();
        let berth = rig.agent("n1").with_plugin("san", &san).with("plugins.san", "max_calls", 2).started();
        let holds = [san.hold(rpc::CREATE), san.hold(rpc::CREATE)];
        (0..5).for_each(|number| berth.create(&format!("v{number} --no-wait")));
        holds.iter().for_each(|hold| hold.wait());
        assert_eq!((berth.volumes().len(), rig.array.steps().len()), (5, 2));
        holds[0].release();
        until_equal(|| rig.array.lock().volumes.len(), 4);
    });
}

#[test]
fn topology_is_asked_for_and_then_obeyed() {
    isolated(|rig| {
        let topology = [("zone".into(), "a".into()), ("rack".into(), "1".into())].into();
        let (berth, _san) = rig.start(Offer { topology, ..Offer::default() });
        berth.create("anywhere");
        berth.create("near --topology-required zone=b --topology-required zone=a --topology-preferred zone=a");
        berth.create("far --topology-required zone=b");
        let asked: Vec<_> =
            rig.array.seen(rpc::CREATE).into_iter().map(|call| call.accessibility_requirements).collect();
        assert_eq!(asked[0].requisite[0].segments.len(), 2, "with none given, the node's own is sent");
        assert_eq!((asked[1].requisite.len(), asked[1].preferred.len()), (2, 1));
        berth.mount("near --for app");
        assert_has(&berth.fails(1, "mount far --for other"), "zone");
    });
}
