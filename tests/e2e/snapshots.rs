//! Snapshots, their groups, and the volumes that are made from them.

use crate::harness::*;

#[test]
fn a_snapshot_is_polled_with_the_same_call_and_seeds_nothing_before_it_is_ready() {
    isolated(|rig| {
        let (berth, san) = rig.start(Offer { snapshot_delay: 2, ..Offer::default() });
        berth.create("db --size 3GiB");
        write(rig.array.only().data.join("row"), "monday");
        san.answer(rpc::CREATE_SNAPSHOT, 1, |_, proceed| proceed());
        let hold = san.hold(rpc::CREATE_SNAPSHOT);
        berth.ok("snapshot create db nightly --param tier=cold --no-wait");
        hold.wait();
        let shown = berth.json("snapshot inspect nightly");
        assert_eq!([&shown["ready"], &shown["created"]], [&json!(false), &json!("2001-09-09T01:46:40Z")]);
        berth.create("restored --from-snapshot nightly --no-wait");
        hold.release();

        assert_eq!(read(berth.mount("restored --for app").join("row")), "monday");
        assert_eq!(berth.volume("restored")["size_bytes"], 3_u64 << 30);
        let sent = rig.array.seen(rpc::CREATE_SNAPSHOT);
        assert!(sent[0].parameters["tier"] == "cold" && sent == vec![sent[0].clone(); 3]);
    });
}

#[test]
fn a_snapshot_outlives_its_volume_with_its_own_secrets() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        ["login", "vault"].iter().for_each(|name| berth.set_secret(name, &format!("{name}-value")));
        berth.create("db --secret password=login");
        write(rig.array.only().data.join("row"), "monday");
        berth.ok("snapshot create db nightly --secret token=vault");
        berth.ok("volume rm db");
        berth.ok("secret rm login");
        assert_has(&berth.fails(1, "secret rm vault"), "nightly");
        assert_eq!(berth.column("snapshot ls --volume db", "name"), ["nightly"]);

        berth.create("db --from-snapshot nightly");
        berth.ok("snapshot rm nightly");
        assert_eq!(read(berth.mount("db --for app").join("row")), "monday");
        assert_eq!(rig.array.seen(rpc::DELETE_SNAPSHOT)[0].secrets, [("token".into(), "vault-value".into())].into());
    });
}

#[test]
fn a_source_cannot_be_removed_under_a_copy_in_progress() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        berth.create("db");
        berth.ok("snapshot create db nightly");
        for (copy, source, removal) in [
            ("restored", "--from-snapshot nightly", "snapshot rm nightly"),
            ("cloned", "--from-volume db", "volume rm db"),
        ] {
            let hold = san.hold(rpc::CREATE);
            berth.create(&format!("{copy} {source} --no-wait"));
            hold.wait();
            assert_has(&berth.fails(1, removal), copy);
            hold.release();
            berth.create(&format!("{copy} {source}"));
            berth.ok(removal);
        }
        assert_eq!(berth.column("volume ls", "state"), ["ready"; 2]);
    });
}

#[test]
fn a_snapshot_that_fails_after_its_cut_is_still_deleted() {
    isolated(|rig| {
        let (berth, san) = rig.start(Offer { snapshot_delay: 9, ..Offer::default() });
        berth.create("db");
        san.answer(rpc::CREATE_SNAPSHOT, 1, |_, proceed| proceed());
        san.fail(rpc::CREATE_SNAPSHOT, ALWAYS, Code::RESOURCE_EXHAUSTED, "the archive is full");
        assert_has(&berth.fails(1, "snapshot create db nightly"), "the archive is full");
        assert_eq!(berth.json("snapshot inspect nightly")["state"], "failed");
        berth.fails(1, "volume create restored --plugin san --from-snapshot nightly");
        berth.ok("snapshot rm nightly");
        assert_eq!((rig.array.lock().snapshots.len(), berth.volumes().len()), (0, 1));
    });
}

#[test]
fn snapshots_that_make_no_sense_are_refused_and_leave_no_record() {
    isolated(|rig| {
        let [san, other] = [(); 2].map(|()| rig.plugin(Offer::default()).started());
        let berth = rig.agent("n1").with_plugin("san", &san).with_plugin("other", &other).started();
        berth.create("db --size 2GiB");
        berth.ok("volume create far --plugin other");
        (0..2).for_each(|_| drop(berth.ok("snapshot create db nightly")));
        for (line, part) in [
            ("snapshot create absent new", "absent"),
            ("snapshot create far nightly", "nightly"),
            ("snapshot create-group both db far", "plugin"),
            ("volume create new --plugin other --from-snapshot nightly", "plugin"),
            ("volume create new --plugin san --from-snapshot absent", "absent"),
        ] {
            assert_has(&berth.fails(1, line), part);
        }
        assert_eq!((berth.column("snapshot ls", "name"), berth.volumes().len()), (vec!["nightly".to_owned()], 2));
        assert_eq!(rig.array.count(rpc::CREATE_SNAPSHOT), 1);
    });
}

/// A snapshot's size may be an archive's, so only the plugin can tell what fits.
#[test]
fn a_restore_asks_for_the_size_of_its_source_unless_one_is_given() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        berth.create("db --size 2GiB");
        san.tamper(rpc::CREATE_SNAPSHOT, 1, |reply| reply.snapshot.mut_or_insert_default().size_bytes = 700);
        berth.ok("snapshot create db nightly");
        berth.create("whole --from-snapshot nightly");
        san.fail(rpc::CREATE, 1, Code::OUT_OF_RANGE, "the snapshot is larger");
        let line = "volume create small --plugin san --from-snapshot nightly --size 1MiB --max-size 1GiB";
        assert_has(&berth.fails(1, line), "the snapshot is larger");
        let asked = rig.array.seen(rpc::CREATE).into_iter().map(|call| call.capacity_range.required_bytes);
        assert_eq!(Vec::from_iter(asked), [2 << 30, 2 << 30, 1 << 20]);
    });
}

#[test]
fn the_members_of_a_group_are_matched_to_their_volumes_by_id() {
    isolated(|rig| {
        let (berth, _san) = rig.start(Offer { snapshot_delay: 1, ..Offer::default() });
        for name in ["a", "b", "c"] {
            berth.create(name);
            write(berth.mount(&format!("{name} --for app")).join("row"), name);
        }
        berth.ok("snapshot create-group all b a c");
        assert_eq!(berth.column("snapshot ls", "name"), ["all", "all.a", "all.b", "all.c"]);
        berth.fails(1, "volume create whole --plugin san --from-snapshot all");
        for name in ["a", "b", "c"] {
            berth.create(&format!("{name}2 --from-snapshot all.{name}"));
            assert_eq!(read(berth.mount(&format!("{name}2 --for check")).join("row")), name);
        }
        assert_eq!(berth.column("snapshot inspect all --external", "source_volume").len(), 3);
    });
}

#[test]
fn a_delete_that_is_held_up_goes_on_by_itself_and_forgetting_keeps_the_data() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        berth.create("db");
        ["one", "two"].iter().for_each(|name| drop(berth.ok(&format!("snapshot create db {name}"))));
        san.fail(rpc::DELETE_SNAPSHOT, ALWAYS, Code::FAILED_PRECONDITION, "a clone depends on it");
        berth.ok("snapshot rm one --no-wait");
        berth.await_problem("a clone depends on it");
        berth.ok("snapshot rm two --forget");
        san.heal();
        until_equal(|| berth.json("snapshot ls"), json!([]));
        assert_eq!(rig.array.lock().snapshots.len(), 1);
    });
}
