//! What becomes of a cluster when its leader, or etcd, fails or meets a limit.

use super::*;

fn leader(agent: &Agent) -> String {
    let leads = nodes(agent).into_iter().find(|node| node["leader"] == true);
    leads.map(|node| node["name"].as_str().unwrap().to_owned()).unwrap_or_default()
}

#[test]
fn a_new_leader_finishes_a_create_that_the_old_one_had_sent() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let [(mut n1, san1), (n2, _san2)] = pair(rig, etcd, SHORT, |_, _| {});
            san1.lose_reply(rpc::CREATE, ALWAYS);
            n1.ok("volume create db --plugin san --no-wait");
            until(|| rig.array.count(rpc::CREATE) > 0);
            n1.kill();
            n2.mount("db --for app");
            assert_eq!(leader(&n2), "n2");
            assert_eq!(n2.volume("db")["external_id"], rig.array.only().id);
        });
    });
}

#[test]
fn a_leader_that_was_paused_past_its_lease_follows_its_successor() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let [(n1, _san1), (n2, _san2)] = pair(rig, etcd, SHORT, |_, _| {});
            n1.create("kept");
            let path = n1.mount("kept --for app");
            n1.signal(Signal::STOP);
            until_equal(|| (states(&n2), leader(&n2)), ("n1:down n2:ready".into(), "n2".into()));
            n2.create("db");
            n2.mount("db --for other");
            etcd.compact();
            n1.signal(Signal::CONT);
            until_equal(|| states(&n1), "n1:ready n2:ready");
            assert_has(&n1.fails(1, "mount db --for late"), "other");
            assert_eq!(n1.mount("kept --for app"), path);
            assert_eq!(teardown_calls(rig), [""; 0]);
        });
    });
}

#[test]
fn work_goes_on_without_one_member_of_etcd_and_waits_without_two() {
    isolated(|rig| {
        if !has_etcd() {
            return;
        }
        let mut etcd = Etcd::start(3);
        let [(n1, _san1), (n2, _san2)] = pair(rig, &etcd, "10s", |_, _| {});
        etcd.kill(0);
        n2.create("db");
        let path = n2.mount("db --for app");
        etcd.kill(1);
        assert_has(&n2.await_problem("quorum"), &etcd.addresses()[1]);
        n1.await_problem("quorum");
        assert_has(&n1.fails(4, "volume create late --plugin san --timeout 1s"), "etcd");
        assert!(mounts_under(&rig.root).contains(&path));
        etcd.resume();
        n1.ok("unmount db --for app --node n2");
        n1.ok("volume rm db");
    });
}

#[test]
fn a_full_etcd_is_named_and_work_goes_on_once_it_has_room() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let [(_n1, _san1), (n2, _san2)] = pair(rig, etcd, LONG, |_, _| {});
            etcd.set_full(true);
            let create = n2.spawn("volume create db --plugin san");
            n2.await_problem("database space exceeded");
            etcd.set_full(false);
            create.expect(0);
            n2.await_no_problem();
        });
    });
}

/// Writes a manifest of volumes `v0` and so on, each with these further keys.
fn manifest(rig: &Rig, count: usize, keys: &str) -> String {
    let file = rig.root.join("many.toml");
    write(&file, &(0..count).map(|it| format!("[volumes.v{it}]\nplugin = \"san\"\n{keys}\n")).collect::<String>());
    file.display().to_string()
}

fn names(count: usize) -> String {
    (0..count).map(|number| format!("v{number} ")).collect()
}

#[test]
fn more_changes_than_one_transaction_takes_are_spread_or_refused() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let [(n1, _san1), (n2, _san2)] = pair(rig, etcd, LONG, |_, _| {});
            n2.ok(&format!("apply {}", manifest(rig, 140, "")));
            assert_eq!((n1.volumes().len(), rig.array.lock().volumes.len()), (140, 140));
            n1.ok("node drain n2");
            for name in names(140).split_whitespace() {
                n2.ok(&format!("mount {name} --for app --queue --no-wait"));
            }
            assert_has(&n2.fails(1, "unmount --for app"), "fewer volumes");
            n2.ok(&format!("unmount {} --for app", names(64)));
            n2.ok("unmount --for app");
            assert_eq!(n1.queue(), "");
        });
    });
}

#[test]
fn a_grant_with_more_bytes_than_one_transaction_takes_is_refused_or_spread() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let here =
                |_: &mut Agent, san: &Plugin| san.change(|offer| offer.topology = [("k".into(), "v".into())].into());
            let [(n1, _san1), (n2, _san2)] = pair(rig, etcd, LONG, here);
            // Twenty records of 100 KiB.
            let zone = |number| (0..60).map(|key| format!("k{key}={number:0>58}")).collect::<Vec<_>>().join(",");
            let zones: String = (0..26).map(|number| format!(" --topology-preferred {}", zone(number))).collect();
            names(20).split_whitespace().for_each(|name| n2.create(&format!("{name} --topology-preferred k=v{zones}")));
            let mount = format!("mount {} --for app", names(20));
            assert_has(&n2.fails(1, &mount), "fewer volumes");

            n1.mount("v0 --for first");
            n2.ok(&format!("{mount} --queue --no-wait"));
            n1.ok("unmount --for first");
            n2.ok("wait --for app");
            assert_eq!((places(&n1, "v19"), n1.queue()), ("n2:mounted".into(), String::new()));
        });
    });
}

#[test]
fn a_second_machine_with_a_nodes_name_takes_none_of_its_volumes() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let [(n1, _san1), (n2, _san2)] = pair(rig, etcd, "10s", |_, _| {});
            n1.create("db");
            n2.mount("db --for app");
            let (twin, _san3) = member(rig, etcd, 3, SHORT);
            let twin = twin.with("", "node", "n2").started();
            twin.await_problem("another agent");
            n2.signal(Signal::STOP);
            until_equal(|| states(&n1), "n1:ready n2:down");
            assert_has(&twin.fails(4, "wait --for app --timeout 3s"), "as node n2");
            n2.signal(Signal::CONT);
            n2.ok("wait --for app");
            assert_eq!(rig.array.count(rpc::STAGE), 1);
        });
    });
}

#[test]
fn every_command_works_from_a_node_that_neither_leads_nor_has_the_plugin() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let (mut n1, _san1) = member(rig, etcd, 1, LONG);
            join(&mut n1);
            let witness = rig.agent("witness").with("cluster", "etcd", etcd.addresses());
            let witness = witness.with("cluster", "node_timeout", LONG).started();
            witness.create("db --size 1MiB");
            witness.mount("db --for app --node n1");
            let found = rig.array.add("found").id;
            for command in [
                "wait --for app --node n1",
                "volume stats db",
                "volume expand db --size 2MiB",
                "volume modify db --mutable-param tier=fast",
                "volume update db --label owner=me",
                "volume remount db",
                "volume retry db",
                "snapshot create db nightly",
                "snapshot inspect nightly",
                "volume create copy --plugin san --from-snapshot nightly",
                &format!("volume register found --plugin san --external-id {found}"),
                "plugin capacity san",
                "events",
                "metrics",
            ] {
                witness.ok(command);
            }
            assert_eq!(witness.column("volume ls --external --plugin san", "external_id").len(), 3);
            assert_eq!(witness.column("snapshot ls --external --plugin san", "external_id").len(), 1);
            assert_eq!(n1.volume("db")["size_bytes"], 2 << 20);
            witness.ok("unmount db --for app --node n1");
            for command in ["snapshot rm nightly", "volume rm db", "volume rm copy", "volume deregister found"] {
                witness.ok(command);
            }
            assert_eq!((n1.volumes(), rig.array.only().id), (vec![], found));
        });
    });
}
