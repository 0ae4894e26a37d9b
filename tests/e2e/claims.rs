//! Who gets a volume, and when it is taken away: sharing, groups, the line, availability and `--at`.

use std::fs::{self, File};

use crate::harness::*;

#[test]
fn a_writer_can_join_readers_and_they_stay_read_only() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        for (name, scope, targets) in [("near", "single", &[false][..]), ("wide", "multi", &[true, false])] {
            berth.create(&format!("{name} --scope {scope} --sharing onewriter"));
            rig.array.lock().calls.clear();
            let reader = berth.mount(&format!("{name} --for reader --read-only"));
            write(berth.mount(&format!("{name} --for writer")).join("row"), "kept");
            assert_read_only(&reader);
            assert_has(&berth.fails(1, &format!("mount {name} --for rival")), "writer");
            assert_has(&berth.fails(1, &format!("mount {name} --for reader")), "--read-only");
            assert_eq!(Vec::from_iter(rig.array.seen(rpc::PUBLISH).iter().map(|call| call.readonly)), targets);
            berth.ok(&format!("unmount {name} --for writer"));
            berth.mount(&format!("{name} --for rival"));
            assert_eq!((&*read(reader.join("row")), rig.array.count(rpc::STAGE)), ("kept", 1));
        }
    });
}

#[test]
fn a_writable_block_device_is_not_handed_to_a_reader() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        berth.create("lun --block --sharing all");
        assert_has(&berth.fails(1, "mount lun --for reader --read-only"), "block device");
        assert_has(&berth.fails(1, &format!("mount lun --for vm --at {}/srv", rig.root.display())), "block device");
        assert_eq!(rig.array.steps(), ["CreateVolume"]);
    });
}

#[test]
fn when_one_source_fails_for_good_the_others_are_undone() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        ["held", "good", "bad"].into_iter().for_each(|name| berth.create(name));
        berth.mount("held --for app");
        let bad = berth.volume("bad")["external_id"].take();
        san.answer(rpc::STAGE, ALWAYS, move |request, proceed| {
            if bad == request.volume_id {
                Err(Refusal(Code::INVALID_ARGUMENT, "no superblock".into()))
            } else {
                proceed()
            }
        });
        let ended = berth.spawn("mount good bad --for app").expect(1);
        assert_has(&ended.stderr, "no superblock");
        until(|| berth.is_down("good") && berth.is_down("bad"));
        assert_eq!((&*ended.stdout, &*berth.claims("held")), ("", "app:mounted"));
    });
}

#[test]
fn a_group_gives_only_members_that_can_be_had_and_says_why_the_rest_cannot() {
    isolated(|rig| {
        let (berth, _san) = rig.start(Offer { topology: [("zone".into(), "a".into())].into(), ..Offer::default() });
        for line in ["far --topology-required zone=b", "paused", "spare"] {
            berth.create(&format!("{line} --group scratch"));
        }
        berth.ok("volume update paused --availability pause");
        assert_eq!(berth.json("mount group:scratch --for one")[0]["volume"], "spare");
        let refusal = berth.fails(1, "mount group:scratch --for two");
        ["zone=b", "pause", "one"].iter().for_each(|reason| assert_has(&refusal, reason));

        berth.ok("mount group:scratch --for two --queue --no-wait");
        berth.create("new --group scratch");
        assert_eq!(berth.json("wait --for two")[0]["volume"], "new");
    });
}

#[test]
fn the_line_is_first_come_first_served_and_outlasts_a_crash() {
    isolated(|rig| {
        let (mut berth, _san) = rig.usual();
        berth.create("db");
        berth.mount("db --for holder");
        for consumer in ["zed", "quitter", "amy", "zed"] {
            berth.ok(&format!("mount db --for {consumer} --queue --no-wait"));
        }
        berth.kill();
        berth.start();
        assert_eq!(berth.queue(), "zed quitter amy");
        berth.ok("unmount --for quitter");
        for (leaving, next) in [("holder", "zed"), ("zed", "amy")] {
            berth.ok(&format!("unmount --for {leaving}"));
            berth.await_claims("db", &format!("{next}:mounted"));
        }
        assert_eq!(berth.queue(), "");
    });
}

#[test]
fn the_next_in_line_waits_until_the_last_file_is_closed() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        berth.create("db");
        let open = File::create(berth.mount("db --for slow").join("row")).unwrap();
        berth.ok("mount db --for next --queue --no-wait");
        berth.ok("unmount --for slow --no-wait");
        berth.await_attempts("db", 3);
        assert_eq!([berth.claims("db"), berth.queue()], ["slow:releasing", "next"]);
        drop(open);
        berth.await_claims("db", "next:mounted");
    });
}

#[test]
fn a_claim_that_is_on_its_way_down_is_revived_by_its_consumer() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        berth.create("db");
        let path = berth.mount("db --for app");
        write(path.join("row"), "kept");
        let hold = san.hold(rpc::UNSTAGE);
        berth.ok("unmount --for app --no-wait");
        hold.wait();
        assert_eq!(berth.ok("mount db --for app --no-wait"), "");
        hold.release();
        berth.ok("wait --for app");
        assert_eq!(read(path.join("row")), "kept");
    });
}

#[test]
fn a_node_takes_no_more_volumes_than_its_plugin_allows() {
    isolated(|rig| {
        let (berth, san) = rig.start(Offer { max_volumes: 1, ..Offer::default() });
        ["one --sharing all", "two"].into_iter().for_each(|line| berth.create(line));
        berth.mount("one --for a");
        berth.mount("one --for b");
        assert_has(&berth.fails(1, "mount two --for c"), "max_volumes_per_node");
        berth.ok("mount two --for c --queue --no-wait");
        let hold = san.hold(rpc::DETACH);
        ["a", "b"].iter().for_each(|consumer| drop(berth.ok(&format!("unmount --for {consumer} --no-wait"))));
        hold.wait();
        assert_eq!((&*berth.queue(), rig.array.count(rpc::ATTACH)), ("c", 1));
        hold.release();
        berth.ok("wait --for c");
    });
}

#[test]
fn a_drain_waits_for_the_consumer_and_then_for_every_step_down() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        berth.create("db");
        let path = berth.mount("db --for app");
        let mut drain = berth.spawn("volume update db --availability drain");
        berth.await_claims("db", "app:evicted");
        berth.ok("mount db --for next --queue --no-wait");
        write(path.join("last"), "words");
        assert_eq!(rig.array.steps(), rpc::UP);

        let holds = [(san.hold(rpc::UNSTAGE), rpc::UNSTAGE.name), (san.hold(rpc::DETACH), rpc::DETACH.name)];
        berth.ok("unmount --for app --no-wait");
        for (hold, step) in holds {
            hold.wait();
            assert_has(&berth.fails(4, "volume update db --availability drain --timeout 100ms"), step);
            assert_eq!(drain.child.try_wait().unwrap(), None);
            hold.release();
        }
        drain.expect(0);
        assert!(rig.array.only().is_idle());
        berth.ok("volume update db --availability active");
        berth.await_claims("db", "next:mounted");
    });
}

#[test]
fn every_order_of_unmount_drain_and_remove_converges() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        let lines = ["unmount V --for V", "volume update V --availability drain", "volume rm V"];
        let orders = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];
        // The teardown ends either before the next command or after the last.
        for (order, is_slow) in orders.into_iter().flat_map(|order| [(order, false), (order, true)]) {
            let name = format!("{}-{is_slow}", order.map(|index| index.to_string()).concat());
            berth.create(&name);
            berth.mount(&format!("{name} --for {name}"));
            let hold = is_slow.then(|| san.hold(rpc::UNPUBLISH));
            let codes = order.map(|index| {
                let flag = if index == 0 && !is_slow { "" } else { " --no-wait" };
                berth.spawn(&(lines[index].replace('V', &name) + flag)).finish().code
            });
            hold.inspect(|hold| hold.release());
            let place = |line| order.iter().position(|index| *index == line).unwrap();
            // A claim that is being released is still a claim.
            let is_removed = place(0) < place(2) && !is_slow;
            assert_eq!((codes[place(0)], codes[place(2)]), (Some(0), Some(i32::from(!is_removed))), "{name}");
            until(|| if is_removed { !berth.volumes().contains(&name) } else { berth.is_down(&name) });
        }
        let array = rig.array.lock();
        assert!(array.volumes.len() == 9 && array.volumes.values().all(Volume::is_idle));
    });
}

#[test]
fn a_node_drain_takes_all_its_volumes_down_until_it_is_activated() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        berth.create("db");
        berth.mount("db --for app");
        berth.fails(4, "node drain n1 --timeout 100ms");
        berth.await_claims("db", "app:evicted");
        berth.ok("node drain n1 --force");
        assert!(rig.array.only().is_idle());
        assert_has(&berth.fails(1, "mount db --for app"), "node activate");
        berth.ok("node activate n1");
        berth.mount("db --for app");
    });
}

#[test]
fn a_chosen_path_is_covered_until_its_volume_is_there_and_given_back_as_it_was() {
    isolated(|rig| {
        let ((berth, san), at) = (rig.usual(), rig.root.join("srv/my films"));
        berth.create("db");
        let hold = san.hold(rpc::ATTACH);
        berth.ok(&format!("mount db --for app --at '{}' --no-wait", at.display()));
        until(|| !mounts_under(&at).is_empty());
        assert_read_only(&at);
        hold.release();
        berth.ok("wait --for app");
        write(at.join("row"), "kept");
        berth.ok("unmount --for app");
        assert_eq!((mounts_under(&rig.root).len(), fs::read_dir(&at).unwrap().count()), (0, 0));
        assert_eq!(read(rig.array.only().data.join("row")), "kept");
    });
}

#[test]
fn a_path_that_would_hide_or_overlap_something_is_refused() {
    isolated(|rig| {
        let ((berth, _san), at) = (rig.usual(), |name: &str| rig.root.join(name));
        ["db", "other"].into_iter().for_each(|name| berth.create(name));
        berth.mount(&format!("db --for app --at {}", at("srv/db").display()));
        fs::create_dir(at("full")).unwrap();
        write(at("full/precious"), "kept");
        std::os::unix::fs::symlink(at("srv/db"), at("link")).unwrap();
        for (path, reason) in [
            ("full", "not empty"),
            ("full/precious", "precious"),
            ("srv/db", "overlaps"),
            ("srv", "overlaps"),
            ("srv/db/inner", "overlaps"),
            ("link/inner", "overlaps"),
            ("n1/state/inner", "overlaps"),
            ("n1/run/inner", "overlaps"),
        ] {
            assert_has(&berth.fails(1, &format!("mount other --for late --at {}", at(path).display())), reason);
            until(|| berth.is_down("other"));
        }
        assert_eq!((&*read(at("full/precious")), fs::read_dir(at("srv/db")).unwrap().count()), ("kept", 0));
        assert_eq!(berth.claims("db"), "app:mounted");
    });
}
