//! Registering, growing, changing and measuring volumes.

use pb::volume_capability::access_mode::Mode;

use crate::harness::*;

const GIB: i64 = 1 << 30;

fn register(name: &str, volume: &Volume) -> String {
    format!("volume register {name} --plugin san --external-id {} --context lun={}", volume.id, volume.context["lun"])
}

#[test]
fn a_registration_is_refused_by_a_no_or_a_contradiction_and_by_nothing_less() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        let line = register("old", &rig.array.add("old")) + " --fs-type xfs --capability MULTI_NODE_READER_ONLY:block";
        san.tamper(rpc::VALIDATE, 1, |reply| {
            reply.confirmed.mut_or_insert_default().volume_capabilities[0].mut_mount().fs_type = "ext4".into();
        });
        san.tamper(rpc::VALIDATE, 1, |reply| reply.confirmed.clear());
        for _ in 0..2 {
            assert_has(&berth.fails(1, &line), "confirm");
            assert!(berth.volumes().is_empty());
        }
        san.tamper(rpc::VALIDATE, 1, |reply| reply.confirmed.mut_or_insert_default().volume_capabilities.truncate(1));
        (0..2).for_each(|_| drop(berth.ok(&line)));
        let sent = rig.array.seen(rpc::VALIDATE);
        let modes = sent[2].volume_capabilities.iter().map(|it| (it.access_mode.mode.unwrap(), it.has_block()));
        assert_eq!(Vec::from_iter(modes), [(Mode::SINGLE_NODE_WRITER, false), (Mode::MULTI_NODE_READER_ONLY, true)]);
        assert_eq!((sent.len(), &sent[2].volume_context), (3, &rig.array.only().context));
    });
}

#[test]
fn an_unknown_id_is_refused_and_a_known_one_has_one_record() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        assert_has(&berth.fails(1, "volume register old --plugin san --external-id nothing"), "NOT_FOUND");
        berth.create("first");
        write(berth.mount("first --for app").join("row"), "kept");
        berth.ok("unmount --for app");
        let line = register("second", &rig.array.only());
        assert_has(&berth.fails(1, &line), "first");
        assert_eq!(berth.volumes(), ["first"]);
        berth.ok("volume deregister first");
        berth.ok(&line);
        assert_eq!(read(berth.mount("second --for app").join("row")), "kept");
    });
}

#[test]
fn the_newer_modes_and_mount_groups_are_sent_only_where_they_are_advertised() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        berth.create("before --sharing all");
        assert_has(&berth.fails(1, "volume create grouped --plugin san --mount-group video"), "VOLUME_MOUNT_GROUP");
        san.stop();
        berth.await_plugin("san", "waiting");
        let node = [NodeCan::SINGLE_NODE_MULTI_WRITER, NodeCan::VOLUME_MOUNT_GROUP];
        san.change(|offer| *offer = Offer::default().and(&[ControllerCan::SINGLE_NODE_MULTI_WRITER], &node));
        san.start();
        berth.create("shared --sharing all --mount-group 44");
        berth.create("alone");
        ["before", "shared", "alone"].iter().for_each(|name| drop(berth.mount(&format!("{name} --for app"))));
        let sent = Vec::from_iter(rig.array.seen(rpc::PUBLISH).into_iter().map(|call| call.volume_capability));
        let wanted = [Mode::SINGLE_NODE_WRITER, Mode::SINGLE_NODE_MULTI_WRITER, Mode::SINGLE_NODE_SINGLE_WRITER];
        assert_eq!(Vec::from_iter(sent.iter().map(|it| it.access_mode.mode.unwrap())), wanted);
        assert_eq!(sent[1].mount().volume_mount_group, "44");
    });
}

#[test]
fn an_expansion_takes_only_the_halves_that_the_plugin_has() {
    isolated(|rig| {
        let plugins = [
            ("controller", Offer { node: Some(vec![NodeCan::STAGE_UNSTAGE_VOLUME]), ..Offer::default() }, (1, 0)),
            ("node", Offer { controller: Some(vec![ControllerCan::CREATE_DELETE_VOLUME]), ..Offer::default() }, (0, 1)),
        ];
        for (name, offer, halves) in plugins {
            let san = rig.plugin(offer).started();
            let berth = rig.agent(name).with_plugin("san", &san).started();
            rig.array.lock().calls.clear();
            berth.create("db --size 1GiB");
            berth.mount("db --for app");
            for _ in 0..2 {
                assert_eq!(berth.json("volume expand db --size 2GiB")["size_bytes"], 2 * GIB, "{name}");
            }
            assert_eq!((rig.array.count(rpc::EXPAND), rig.array.count(rpc::NODE_EXPAND)), halves, "{name}");
        }
    });
}

#[test]
fn a_refused_expansion_changes_nothing_and_the_plugins_size_is_the_one_shown() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        berth.create("db --size 1GiB");
        san.fail(rpc::EXPAND, 1, Code::OUT_OF_RANGE, "the pool is smaller than that");
        assert_has(&berth.fails(1, "volume expand db --size 1TiB"), "the pool is smaller");
        assert_eq!(berth.volume("db")["size_bytes"], GIB);
        berth.await_no_problem();

        san.tamper(rpc::EXPAND, 1, |reply| reply.capacity_bytes = 4 * GIB);
        for _ in 0..2 {
            assert_eq!(berth.json("volume expand db --size 2GiB")["size_bytes"], 4 * GIB);
        }
        berth.create("db --size 1GiB");
        assert_eq!(rig.array.count(rpc::EXPAND), 2);
    });
}

#[test]
fn a_mount_returns_only_after_the_expansion_that_is_owed() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        berth.create("db --size 1GiB");
        berth.ok("volume expand db --size 2GiB");
        let hold = san.hold(rpc::NODE_EXPAND);
        berth.ok("mount db --for app --no-wait");
        hold.wait();
        assert_eq!(berth.claims("db"), "app:pending");
        hold.release();
        for line in ["wait --for app", "unmount --for app", "mount db --for app"] {
            berth.ok(line);
        }
        assert_eq!((rig.array.only().node_size, rig.array.count(rpc::NODE_EXPAND)), (2 * GIB, 1));
    });
}

#[test]
fn a_filesystem_that_cannot_grow_in_use_stays_mounted_and_grows_at_the_next_mount() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        berth.create("db --size 1GiB");
        berth.mount("db --for app");
        san.fail(rpc::NODE_EXPAND, 1, Code::FAILED_PRECONDITION, "it cannot grow while mounted");
        assert_has(&berth.fails(1, "volume expand db --size 2GiB"), "cannot grow");
        assert_eq!((&*berth.claims("db"), rig.array.count(rpc::NODE_EXPAND)), ("app:mounted", 1));
        berth.ok("volume remount db");
        assert_eq!(rig.array.only().node_size, 2 * GIB);
    });
}

#[test]
fn a_mount_waits_for_an_offline_expansion() {
    isolated(|rig| {
        let (berth, san) = rig.start(Offer { expansion: Expansion::OFFLINE, ..Offer::default() });
        berth.create("db --size 1GiB");
        san.fail(rpc::EXPAND, ALWAYS, Code::UNAVAILABLE, "not now");
        berth.ok("volume expand db --size 2GiB --no-wait");
        berth.ok("mount db --for app --no-wait");
        berth.await_attempts("db", 3);
        assert_eq!(rig.array.count(rpc::ATTACH), 0);
        san.heal();
        berth.ok("wait --for app");
        assert_eq!(rig.array.only().node_size, 2 * GIB);
    });
}

#[test]
fn a_modification_is_recorded_only_if_the_plugin_takes_it() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        berth.create("db --mutable-param iops=1 --mutable-param tier=gold");
        san.fail(rpc::MODIFY, 1, Code::INVALID_ARGUMENT, "that is too fast");
        assert_has(&berth.fails(1, "volume modify db --mutable-param iops=999"), "too fast");
        assert_eq!(berth.volume("db")["spec"]["mutable_params"], json!({"iops": "1", "tier": "gold"}));
        let shown = berth.json("volume modify db --mutable-param iops=2");
        let wanted = json!({"iops": "2", "tier": "gold"});
        assert_eq!([&shown["spec"]["mutable_params"], &json!(rig.array.only().mutable)], [&wanted; 2]);
    });
}

#[test]
fn an_update_changes_labels_group_and_secrets_without_a_call() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        ["old", "new"].iter().for_each(|name| berth.set_secret(name, &format!("{name}-value")));
        berth.create("db --label a=1 --label b=2 --secret password=old");
        assert_has(&berth.fails(1, "volume update db --secret password=absent --label a=9"), "absent");
        let shown = berth.json("volume update db --remove-label b --label c=3 --group fast --secret password=new");
        assert_eq!(shown["labels"], json!({"a": "1", "c": "3"}));
        assert_eq!(rig.array.steps(), ["CreateVolume"]);
        berth.ok("secret rm old");
        berth.mount("group:fast --for app");
        assert_eq!(rig.array.seen(rpc::STAGE)[0].secrets["password"], "new-value");
    });
}

#[test]
fn stats_keep_bytes_and_inodes_apart_and_believe_the_worse_condition() {
    isolated(|rig| {
        let controller = [ControllerCan::GET_VOLUME, ControllerCan::VOLUME_CONDITION];
        let (berth, san) = rig.start(Offer::default().and(&controller, &[NodeCan::VOLUME_CONDITION]));
        berth.create("db --size 1GiB");
        assert_has(&berth.fails(1, "volume stats db"), "mounted");
        berth.mount("db --for app");
        let stats = berth.json("volume stats db");
        let figures = ["total_bytes", "used_bytes", "total_inodes", "used_inodes"].map(|key| stats[key].as_i64());
        assert_eq!((figures, &stats["abnormal"]), ([GIB, 8192, 500, 20].map(Some), &json!(false)));

        san.tamper(rpc::GET_VOLUME, 1, |reply| {
            let condition = reply.status.mut_or_insert_default().volume_condition.mut_or_insert_default();
            (condition.abnormal, condition.message) = (true, "a mirror is missing".into());
        });
        san.tamper(rpc::STATS, 1, |reply| reply.volume_condition.mut_or_insert_default().message = "fine".into());
        let stats = berth.json("volume stats db");
        assert_eq!([&stats["abnormal"], &stats["condition"]], [&json!(true), &json!("a mirror is missing")]);

        san.fail(rpc::STATS, 1, Code::INTERNAL, "statfs failed");
        assert_has(&berth.fails(1, "volume stats db"), "statfs failed");
        assert_eq!(berth.claims("db"), "app:mounted");
    });
}

#[test]
fn each_missing_capability_is_named_and_nothing_is_sent() {
    isolated(|rig| {
        let controller = Some(vec![ControllerCan::CREATE_DELETE_VOLUME]);
        let (berth, _san) = rig.start(Offer { controller, node: Some(Vec::new()), ..Offer::default() });
        berth.create("db");
        berth.mount("db --for app");
        for (line, capability) in [
            ("volume modify db --mutable-param iops=1", "MODIFY_VOLUME"),
            ("volume create new --plugin san --mutable-param iops=1", "MODIFY_VOLUME"),
            ("volume create new --plugin san --topology-required zone=a", "VOLUME_ACCESSIBILITY_CONSTRAINTS"),
            ("volume create new --plugin san --capability SINGLE_NODE_MULTI_WRITER:mount", "SINGLE_NODE_MULTI_WRITER"),
            ("volume stats db", "GET_VOLUME_STATS"),
            ("volume ls --external --plugin san", "LIST_VOLUMES"),
            ("snapshot ls --external --plugin san", "LIST_SNAPSHOTS"),
            ("plugin capacity san", "GET_CAPACITY"),
            ("plugin capacity san --topology zone=a", "does not advertise"),
        ] {
            assert_has(&berth.fails(1, line), capability);
        }
        assert_eq!(berth.volumes(), ["db"]);
    });
}

#[test]
fn metrics_and_events_tell_of_a_failure_and_of_its_end() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        let sample = |name: &str| {
            let metrics = berth.ok("metrics");
            let value = metrics.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
            value.unwrap_or_else(|| panic!("{name} is not in: {metrics}")).to_owned()
        };
        san.fail(rpc::CREATE, 2, Code::RESOURCE_EXHAUSTED, "the pool is full");
        let hold = san.hold(rpc::CREATE);
        berth.create("db --no-wait");
        hold.wait();
        let names = [r#"berth_in_flight{plugin="san"}"#, r#"berth_volumes{state="creating"}"#, "berth_problems"];
        assert_eq!(names.map(sample), ["1"; 3]);
        hold.release();
        berth.create("db");
        assert_eq!(names.map(sample), ["0"; 3]);
        let counts = [
            r#"berth_retries_total{plugin="san"}"#,
            r#"berth_csi_calls_total{plugin="san",rpc="CreateVolume",code="RESOURCE_EXHAUSTED"}"#,
            r#"berth_csi_call_duration_seconds_count{plugin="san",rpc="CreateVolume"}"#,
        ];
        assert_eq!(counts.map(sample), ["2", "2", "3"]);

        let events = berth.json("events");
        let level_of = |part| {
            let found = events.as_array().unwrap().iter().find(|it| it["message"].as_str().unwrap().contains(part));
            found.map(|event| format!("{} {}", event["name"].as_str().unwrap(), event["level"].as_str().unwrap()))
        };
        assert_eq!(["the pool is full", "succeeded"].map(level_of), ["db warn", "db info"].map(|it| Some(it.into())));
    });
}
