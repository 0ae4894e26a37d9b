//! Calls whose outcome the agent cannot know: it was killed, the reply was lost or hollow, or the time ran out.

use protobuf::Message;

use crate::harness::*;

/// Kills the agent while `command` has this call in flight. The next agent must send the same again, unasked.
#[track_caller]
fn crash_in<Q: Message, R: Message>(
    (rig, berth, san): (&Rig, &mut Agent, &Plugin),
    rpc: rpc::Rpc<Q, R>,
    command: &str,
) {
    let (hold, before) = (san.hold(rpc), rig.array.count(rpc));
    berth.ok(&format!("{command} --no-wait"));
    hold.wait();
    berth.kill();
    hold.release();
    berth.start();
    until(|| rig.array.count(rpc) > before + 1);
    let sent = rig.array.seen(rpc);
    assert!(sent[before] == sent[before + 1], "{} was changed", rpc.name);
    berth.ok(command);
}

#[test]
fn a_call_that_a_crash_cut_short_is_repeated_unchanged() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        crash_in((rig, &mut berth, &san), rpc::CREATE, "volume create db --plugin san --size 1GiB --param a=b");
        crash_in((rig, &mut berth, &san), rpc::ATTACH, "mount db --for app");
        crash_in((rig, &mut berth, &san), rpc::UNPUBLISH, "unmount db --for app");
        crash_in((rig, &mut berth, &san), rpc::STAGE, "mount db --for app");
        crash_in((rig, &mut berth, &san), rpc::UNSTAGE, "unmount db --for app");
        crash_in((rig, &mut berth, &san), rpc::PUBLISH, "mount db --for app");
        crash_in((rig, &mut berth, &san), rpc::DETACH, "unmount db --for app");
        crash_in((rig, &mut berth, &san), rpc::DELETE, "volume rm db");
        rig.assert_clean();
    });
}

#[test]
fn so_is_a_change_or_a_snapshot() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        berth.create("db --size 1GiB");
        berth.create("wal");
        berth.mount("db --for app");
        crash_in((rig, &mut berth, &san), rpc::EXPAND, "volume expand db --size 2GiB");
        crash_in((rig, &mut berth, &san), rpc::NODE_EXPAND, "volume expand db --size 3GiB");
        crash_in((rig, &mut berth, &san), rpc::MODIFY, "volume modify db --mutable-param iops=9");
        crash_in((rig, &mut berth, &san), rpc::CREATE_SNAPSHOT, "snapshot create db one");
        crash_in((rig, &mut berth, &san), rpc::CREATE_GROUP, "snapshot create-group both db wal");
        assert_eq!(rig.array.lock().snapshots.len(), 3);
        crash_in((rig, &mut berth, &san), rpc::DELETE_SNAPSHOT, "snapshot rm one");
        crash_in((rig, &mut berth, &san), rpc::DELETE_GROUP, "snapshot rm both");
        assert_eq!((rig.array.lock().snapshots.len(), &berth.volume("db")["size_bytes"]), (0, &json!(3_u64 << 30)));
    });
}

#[test]
fn a_create_that_a_crash_cut_short_is_replayed_so_that_it_can_be_deleted() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        let hold = san.hold(rpc::CREATE);
        berth.create("db --no-wait");
        hold.wait();
        berth.kill();
        san.stop();
        until_equal(|| rig.array.lock().volumes.len(), 1);
        berth.start();
        berth.ok("volume rm db --no-wait");
        san.start();
        until(|| berth.volumes().is_empty());
        assert_eq!(rig.array.steps(), ["CreateVolume", "CreateVolume", "DeleteVolume"]);
        rig.assert_clean();
    });
}

#[test]
fn a_later_refusal_does_not_erase_an_unknown_create() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        san.lose_reply(rpc::CREATE, 1);
        san.fail(rpc::CREATE, 1, Code::PERMISSION_DENIED, "the login has expired");
        assert_has(&berth.fails(1, "volume create db --plugin san"), "expired");
        berth.kill();
        berth.start();
        berth.ok("volume rm db");
        rig.assert_clean();
    });
}

#[test]
fn a_snapshot_whose_reply_was_lost_does_not_leak() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        berth.create("db");
        san.lose_reply(rpc::CREATE_SNAPSHOT, ALWAYS);
        berth.ok("snapshot create db nightly --no-wait");
        until_equal(|| rig.array.lock().snapshots.len(), 1);
        berth.ok("snapshot rm nightly --no-wait");
        san.heal();
        until_equal(|| berth.json("snapshot ls"), json!([]));
        assert_eq!(rig.array.lock().snapshots.len(), 0);
    });
}

#[test]
fn every_step_survives_the_loss_of_its_reply() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        san.lose_reply(rpc::CREATE, 1);
        san.lose_reply(rpc::ATTACH, 1);
        san.lose_reply(rpc::STAGE, 1);
        san.lose_reply(rpc::PUBLISH, 1);
        san.lose_reply(rpc::UNPUBLISH, 1);
        san.lose_reply(rpc::UNSTAGE, 1);
        san.lose_reply(rpc::DETACH, 1);
        san.lose_reply(rpc::DELETE, 1);
        for line in ["volume create db --plugin san", "mount db --for app", "unmount db --for app", "volume rm db"] {
            berth.ok(line);
        }
        let twice = [rpc::UP, rpc::DOWN].concat().into_iter().flat_map(|step| [step; 2]);
        assert_eq!(rig.array.steps(), Vec::from_iter(twice));
        rig.assert_clean();
    });
}

#[test]
fn a_reply_that_cannot_be_used_is_an_unknown_outcome() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        san.tamper(rpc::CREATE, 1, |reply| reply.volume.clear());
        san.tamper(rpc::CREATE, 1, |reply| reply.volume.mut_or_insert_default().volume_id.clear());
        san.tamper(rpc::CREATE, 1, |reply| reply.volume.mut_or_insert_default().volume_id = "x".repeat(17 << 20));
        san.babble(rpc::CREATE, 1, vec![vec![0xff; 40]]);
        berth.create("db");
        assert_eq!(
            (rig.array.count(rpc::CREATE), &berth.volume("db")["external_id"]),
            (5, &json!(rig.array.only().id))
        );

        san.babble(rpc::ATTACH, 1, Vec::new());
        berth.mount("db --for app");
        san.babble(rpc::UNPUBLISH, 1, vec![Vec::new(); 2]);
        berth.ok("unmount db --for app");
        berth.ok("volume rm db");
        rig.assert_clean();
    });
}

#[test]
fn a_stage_that_lands_after_its_timeout_is_unstaged_before_the_detach() {
    isolated(|rig| {
        let san = rig.plugin(Offer::default()).started();
        let berth = rig.agent("n1").with_plugin("san", &san).with("plugins.san", "timeout", "1s").started();
        berth.create("db");
        let hold = san.hold(rpc::STAGE);
        berth.ok("mount db --for app --no-wait");
        hold.wait();
        berth.ok("unmount db --for app --no-wait");
        berth.await_error("db", "ABORTED");
        until(|| rig.array.count(rpc::UNSTAGE) >= 2);
        assert_eq!(rig.array.count(rpc::DETACH), 0);
        hold.release();
        until(|| berth.is_down("db"));
        assert!(rig.array.only().is_idle() && mounts_under(&rig.root).is_empty());
    });
}

#[test]
fn an_attach_of_unknown_outcome_stays_listed_until_it_is_undone() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        berth.create("db");
        san.lose_reply(rpc::ATTACH, ALWAYS);
        san.fail(rpc::DETACH, ALWAYS, Code::INTERNAL, "the array is rebooting");
        berth.ok("mount db --for app --no-wait");
        berth.await_error("db", "lost");
        berth.ok("unmount db --for app --no-wait");
        berth.await_error("db", "rebooting");
        berth.kill();
        berth.start();
        assert_eq!(berth.volume("db")["attachments"], json!([{"node": "n1", "state": "pending-unpublish"}]));
        berth.await_problem("rebooting");
        san.heal();
        berth.ok("volume retry db");
        until(|| berth.is_down("db"));
        assert!(rig.array.only().is_idle());
    });
}

#[test]
fn a_refused_repeat_takes_down_no_mount_that_works() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        berth.create("db --scope multi --sharing onewriter");
        write(rig.array.only().data.join("row"), "kept");
        let path = berth.mount("db --for reader --read-only");
        san.fail(rpc::PUBLISH, 2, Code::FAILED_PRECONDITION, "it is not staged");
        san.fail(rpc::STAGE, ALWAYS, Code::ALREADY_EXISTS, "it is staged already");
        berth.fails(1, "mount db --for writer");
        berth.await_claims("db", "reader:mounted");
        assert_eq!((&*read(path.join("row")), rig.array.count(rpc::UNSTAGE)), ("kept", 0));
    });
}
