//! What real plugins do and demand that CSI allows, or does not quite.

use std::path::Path;

use crate::harness::*;

#[test]
fn the_staging_directory_and_the_targets_parent_are_made_but_never_the_target() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        san.answer(rpc::PUBLISH, ALWAYS, |request, proceed| {
            assert!(!Path::new(&request.target_path).exists() && Path::new(&request.staging_target_path).is_dir());
            proceed()
        });
        berth.create("db");
        berth.create("lun --block");
        berth.ok("mount db lun --for app");
        berth.cut_power(&[&san]);
        berth.start();
        berth.ok("wait --for app");
        assert_eq!(rig.array.count(rpc::PUBLISH), 4);
    });
}

#[test]
fn a_stage_may_mount_nothing() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        san.answer(rpc::STAGE, ALWAYS, |request, proceed| {
            proceed().inspect(|_| drop_mounts(Path::new(&request.staging_target_path)))
        });
        berth.create("db --sharing all");
        write(berth.mount("db --for one").join("row"), "kept");
        berth.kill();
        berth.start();
        assert_eq!(read(berth.mount("db --for two").join("row")), "kept");
        for line in ["unmount --for one", "unmount --for two", "volume rm db"] {
            berth.ok(line);
        }
        assert_eq!(rig.array.steps(), [rpc::UP, rpc::DOWN].concat());
        rig.assert_clean();
    });
}

#[test]
fn a_long_id_and_an_unknown_size_are_taken_and_nothing_unasked_is_sent() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        let (array, id) = (rig.array.clone(), "nas.example#/export/../a b#".repeat(20));
        let long = id.clone();
        san.tamper(rpc::CREATE, 1, move |reply| {
            let (shown, mut array) = (reply.volume.mut_or_insert_default(), array.lock());
            let volume = array.volumes.remove(&shown.volume_id).unwrap();
            array.volumes.insert(long.clone(), Volume { id: long.clone(), ..volume });
            (shown.volume_id, shown.capacity_bytes) = (long.clone(), 0);
        });
        berth.create("my.db");
        let sent = rig.array.seen(rpc::CREATE).remove(0);
        assert!(sent.name.chars().all(|it| it.is_ascii_alphanumeric() || "_-".contains(it)), "{}", sent.name);
        assert!(sent.parameters.is_empty() && sent.capacity_range.is_none() && sent.volume_content_source.is_none());

        berth.kill();
        berth.start();
        assert_eq!(berth.volume("my.db")["external_id"], id);
        for line in ["mount my.db --for app", "unmount --for app", "volume rm my.db"] {
            berth.ok(line);
        }
        rig.assert_clean();
    });
}
