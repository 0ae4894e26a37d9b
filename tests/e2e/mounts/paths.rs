//! A claim's path stops leading to its volume.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use rustix::mount::{UnmountFlags, unmount};

use crate::harness::*;

#[test]
fn a_bind_is_found_after_a_link_or_a_name_in_its_path_has_changed() {
    isolated(|rig| {
        let (mut berth, _san) = rig.usual();
        let at = |name: &str| rig.root.join(name);
        berth.create("db");
        fs::create_dir(at("one")).unwrap();
        fs::create_dir(at("two")).unwrap();
        symlink("one", at("current")).unwrap();
        let change_link = || fs::remove_file(at("current")).and_then(|()| symlink("two", at("current")));
        let rename = || fs::rename(at("srv"), at("moved"));
        let changes: [(&str, &dyn Fn() -> std::io::Result<()>); 2] = [("current", &change_link), ("srv", &rename)];
        for (round, (parent, change)) in changes.into_iter().enumerate() {
            let path = berth.mount(&format!("db --for app --at {}/data", at(parent).display()));
            let open = File::create(path.join("row")).unwrap();
            change().unwrap();
            berth.stop();
            berth.start();
            assert_has(&berth.await_problem("no longer leads to the volume"), "remount");
            berth.ok("unmount --for app --no-wait");
            berth.await_error("db", "is busy");
            assert_eq!(rig.array.count(rpc::UNPUBLISH), round);
            drop(open);
            berth.ok("unmount --for app");
            assert_eq!(mounts_under(&rig.root), [] as [PathBuf; 0]);
        }
    });
}

#[test]
fn a_volume_is_not_given_back_while_berths_own_directories_are_moved() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        berth.create("db");
        berth.mount("db --for app");
        let (ours, moved) = (berth.dir.join("run/mounts"), berth.dir.join("run/moved"));
        fs::rename(&ours, &moved).unwrap();
        berth.ok("unmount --for app --no-wait");
        berth.await_error("db", "run/moved/db/app");
        assert_eq!(rig.array.count(rpc::UNPUBLISH), 0);
        fs::rename(&moved, &ours).unwrap();
        berth.ok("unmount --for app");
        assert_eq!(mounts_under(&rig.root), [] as [PathBuf; 0]);
    });
}

#[test]
fn a_claim_that_a_later_mount_hides_has_failed_and_keeps_its_volume() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        berth.create("db");
        let at_option = format!("--at {}/srv/db", rig.root.display());
        for (round, (option, on_parent)) in
            [(&*at_option, true), (&at_option, false), ("", true), ("", false)].into_iter().enumerate()
        {
            let path = berth.mount(&format!("db --for app {option}"));
            let late = if on_parent { path.parent().unwrap() } else { &path };
            mount_tmpfs(late, "1m");
            write(late.join("theirs"), "kept");
            berth.await_claims("db", "app:failed");
            assert_has(&berth.await_problem("hidden by a mount"), &late.display().to_string());

            berth.ok("unmount --for app --no-wait");
            berth.await_error("db", "umount");
            assert_eq!((rig.array.count(rpc::UNPUBLISH), &*read(late.join("theirs"))), (round, "kept"));
            unmount(late, UnmountFlags::empty()).unwrap();
            berth.ok("unmount --for app");
            assert_eq!(mounts_under(&rig.root), [] as [PathBuf; 0]);
        }
    });
}

#[test]
fn a_mount_that_took_the_place_of_a_bind_is_left_alone() {
    isolated(|rig| {
        let (mut berth, _san) = rig.usual();
        berth.create("db");
        let path = berth.mount("db --for app");
        berth.stop();
        unmount(&path, UnmountFlags::empty()).unwrap();
        mount_tmpfs(&path, "1m");
        write(path.join("theirs"), "kept");
        berth.start();
        berth.await_claims("db", "app:failed");
        berth.ok("unmount --for app");
        assert_eq!((mounts_under(&rig.root), &*read(path.join("theirs"))), (vec![path], "kept"));
    });
}

#[test]
fn the_directories_of_an_earlier_claim_do_not_block_one_of_their_parent() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        berth.create("db");
        for path in ["srv/media/films", "srv"] {
            berth.mount(&format!("db --for app --at {}", rig.root.join(path).display()));
            berth.ok("unmount --for app");
        }
    });
}
