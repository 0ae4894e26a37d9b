//! The mount table against the plugin's word: mounts that hang, die, vanish, stay or never were.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::harness::*;

/// Has the next publish put a FUSE filesystem at its target.
fn publish_by_fuse(san: &Plugin) -> Arc<Mutex<Option<Fuse>>> {
    let server = Arc::new(Mutex::new(None));
    let slot = server.clone();
    san.answer(rpc::PUBLISH, 1, move |request, proceed| {
        let (reply, target) = (proceed(), Path::new(&request.target_path));
        drop_mounts(target);
        *slot.lock() = Some(Fuse::mount(target));
        reply
    });
    server
}

#[test]
fn a_hung_mount_blocks_neither_status_nor_other_volumes_nor_a_restart() {
    isolated(|rig| {
        if !Fuse::is_available() {
            return;
        }
        let (mut berth, san) = rig.usual();
        let server = publish_by_fuse(&san);
        berth.create("nfs --sharing all");
        berth.mount(&format!("nfs --for one --at {}/srv", rig.root.display()));
        let fuse = server.lock().take().unwrap();
        fuse.hang();
        until(|| fuse.swallowed() > 0);

        berth.create("db");
        write(berth.mount("db --for app").join("row"), "kept");
        berth.ok("status");
        berth.stop();
        berth.start();
        // Its server may yet come back.
        assert_eq!(berth.claims("nfs"), "one:mounted");
        berth.mount("nfs --for two --read-only");
        for consumer in ["one", "two", "app"] {
            berth.ok(&format!("unmount --for {consumer}"));
        }
        assert_eq!(mounts_under(&rig.root), [] as [PathBuf; 0]);
    });
}

#[test]
fn a_mount_whose_server_died_is_failed_until_it_is_remounted() {
    isolated(|rig| {
        if !Fuse::is_available() {
            return;
        }
        let (berth, san) = rig.usual();
        let (server, trace) = (publish_by_fuse(&san), rig.root.join("trace"));
        write(&trace, "");
        berth.hook("app", &format!("echo $1 >> {}", trace.display()));
        berth.create("db");
        let path = berth.mount("db --for app");
        until_equal(|| read(&trace), "start\n");
        server.lock().take();
        berth.await_claims("db", "app:failed");
        assert_has(&berth.await_problem("died"), "remount");
        assert_has(&berth.fails(1, "wait --for app"), "died");
        assert_eq!(rig.array.steps(), rpc::UP);

        berth.ok("volume remount db");
        write(path.join("row"), "kept");
        assert_eq!(read(rig.array.only().data.join("row")), "kept");
        until_equal(|| read(&trace), "start\nstop\nstart\n");
        berth.await_no_problem();
    });
}

#[test]
fn a_mount_that_somebody_removed_is_failed_and_takes_no_write() {
    isolated(|rig| {
        let ((berth, _san), at) = (rig.usual(), rig.root.join("srv"));
        berth.create("db --sharing all");
        let paths = [berth.mount("db --for one"), berth.mount(&format!("db --for two --at {}", at.display()))];
        write(berth.mount("db --for unharmed").join("row"), "kept");
        paths.iter().for_each(|path| drop_mounts(path));
        berth.await_claims("db", "one:failed two:failed unharmed:mounted");
        assert!(fs::write(paths[0].join("stray"), "").is_err());
        assert_read_only(&at);

        berth.ok("volume retry db");
        berth.await_claims("db", "one:mounted two:mounted unharmed:mounted");
        assert_eq!(paths.map(|path| read(path.join("row"))), ["kept"; 2]);
    });
}

#[test]
fn a_publish_that_mounted_nothing_is_not_believed() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        berth.create("db");
        san.answer(rpc::PUBLISH, ALWAYS, |request, _| {
            fs::create_dir_all(request.target_path).unwrap();
            Ok(Default::default())
        });
        berth.ok("mount db --for app --no-wait");
        berth.await_error("db", "is not mounted");
        berth.await_attempts("db", 3);
        assert_eq!(berth.claims("db"), "app:pending");
        san.heal();
        write(berth.mount("db --for app").join("row"), "kept");
        assert_eq!(read(rig.array.only().data.join("row")), "kept");
    });
}

#[test]
fn a_mount_that_the_plugin_left_behind_is_asked_for_again_and_never_removed_by_us() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        berth.create("db");
        berth.mount("db --for app");
        san.answer(rpc::UNPUBLISH, ALWAYS, |_, _| Ok(Default::default()));
        san.answer(rpc::UNSTAGE, 1, |_, _| Ok(Default::default()));
        berth.ok("unmount db --for app --assume-gone --no-wait");
        berth.await_error("db", "still mounted");
        until(|| rig.array.count(rpc::UNPUBLISH) >= 3);
        assert_eq!((mounts_under(&rig.root).len(), rig.array.count(rpc::UNSTAGE)), (2, 0));

        san.heal_one(rpc::UNPUBLISH);
        until(|| berth.is_down("db"));
        assert_eq!((mounts_under(&rig.root).len(), rig.array.count(rpc::UNSTAGE)), (0, 2));
    });
}

#[test]
fn files_that_are_left_in_our_directories_are_reported_once_and_kept() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        berth.create("db");
        berth.mount("db --for app");
        let leave_in = |dir: &str| fs::create_dir_all(dir).map(|()| write(Path::new(dir).join("precious"), "kept"));
        san.answer(rpc::UNPUBLISH, 1, move |request, proceed| {
            proceed().inspect(|_| leave_in(&request.target_path).unwrap())
        });
        san.answer(rpc::UNSTAGE, 1, move |request, proceed| {
            proceed().inspect(|_| leave_in(&request.staging_target_path).unwrap())
        });
        for stranger in ["plugins/san/0123456789abcdef/stage", "mounts/gone/app"] {
            leave_in(berth.dir.join("run").join(stranger).to_str().unwrap()).unwrap();
        }
        berth.ok("unmount db --for app");
        berth.ok("volume rm db");
        berth.stop();
        berth.start();
        berth.await_no_problem();
        berth.stop();
        let files = files_in(&berth.dir.join("run"));
        assert_eq!(files.keys().filter(|path| path.ends_with("precious")).count(), 4);
        assert_eq!(berth.log().matches("is not empty").count(), 2);
    });
}

#[test]
fn a_crash_between_an_unpublish_and_its_cleanup_leaves_no_directory() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        berth.create("db");
        berth.mount("db --for app");
        let pid = berth.pid();
        rig.array.excuse_overlaps();
        san.answer(rpc::UNPUBLISH, 1, move |request, proceed| {
            let reply = proceed();
            // Some plugins leave the target for the caller to remove.
            fs::create_dir(request.target_path).unwrap();
            rustix::process::kill_process(pid, rustix::process::Signal::KILL).unwrap();
            reply
        });
        berth.fails(3, "unmount db --for app");
        berth.exited();
        berth.start();
        until(|| berth.is_down("db"));
        for tree in ["run/plugins/san", "run/mounts"] {
            assert_eq!(fs::read_dir(berth.dir.join(tree)).unwrap().count(), 0, "{tree}");
        }
    });
}
