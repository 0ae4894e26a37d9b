//! A consumer still has the volume although its bind could be unmounted.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;

use rustix::mount::{UnmountFlags, mount_bind, unmount};

use super::Sandbox;
use crate::harness::*;

/// The release of `db` by `first` waits, and says `who`, until `let_go` has run.
#[track_caller]
fn assert_waits(berth: &Agent, who: &str, let_go: impl FnOnce()) {
    berth.ok("unmount db --for first --no-wait");
    berth.await_error("db", who);
    assert_has(&berth.fails(1, "mount db --for second"), "first");
    let_go();
    berth.ok("unmount db --for first");
}

#[test]
fn a_copy_of_the_mount_holds_the_claim_in_any_namespace_and_through_a_restart() {
    isolated(|rig| {
        let (mut berth, _san) = rig.usual();
        let copy = rig.root.join("copy");
        fs::create_dir(&copy).unwrap();
        berth.create("db");

        let path = berth.mount("db --for first");
        let container = Sandbox::start("private", &format!("mount --bind {} {}", path.display(), copy.display()));
        berth.ok("unmount db --for first --no-wait");
        berth.await_error("db", "still mounted");
        berth.kill();
        berth.start();
        assert_waits(&berth, &format!("process {}", container.0.id()), || {
            assert_eq!(rig.array.count(rpc::UNPUBLISH), 0);
            drop(container);
        });

        mount_bind(berth.mount("db --for first"), &copy).unwrap();
        assert_waits(&berth, &copy.display().to_string(), || unmount(&copy, UnmountFlags::empty()).unwrap());
    });
}

#[test]
fn a_file_that_is_open_through_a_mount_that_is_gone_holds_the_claim() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        berth.create("db");
        let service = Sandbox::start("private", &format!("cd {}", berth.mount("db --for first").display()));
        assert_waits(&berth, &format!("open in process {}", service.0.id()), || drop(service));

        let path = berth.mount("db --for first");
        let open = File::create(path.join("row")).unwrap();
        unmount(&path, UnmountFlags::DETACH).unwrap();
        assert_waits(&berth, "open in process", || drop(open));
    });
}

#[test]
fn a_namespace_that_merely_saw_the_mount_holds_nothing() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        berth.create("db");
        berth.mount("db --for first");
        let _services = ["private", "slave"].map(|propagation| Sandbox::start(propagation, "true"));
        berth.ok("unmount --for first");
    });
}

#[test]
fn a_writers_copy_keeps_the_next_writer_out_while_readers_stay() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        let copy = rig.root.join("copy");
        fs::create_dir(&copy).unwrap();
        berth.create("db --sharing onewriter");
        berth.mount("db --for reader --read-only");
        mount_bind(berth.mount("db --for first"), &copy).unwrap();
        assert_waits(&berth, "still mounted", || unmount(&copy, UnmountFlags::empty()).unwrap());
        berth.mount("db --for second");
    });
}

#[test]
fn a_block_device_that_is_held_is_not_handed_on() {
    isolated(|rig| {
        if File::options().write(true).open("/dev/loop-control").is_err() {
            return cannot_run("it needs root and loop devices");
        }
        let berth = rig.agent("n1").started();
        berth.ok("volume create db --block --size 1MiB");
        let number = rustix::fs::stat(berth.mount("db --for first")).unwrap().st_rdev;
        let node = format!("/dev/loop{}", rustix::fs::minor(number));
        // As a filesystem, LVM or swap takes it.
        let held = File::options().read(true).custom_flags(libc::O_EXCL).open(node).unwrap();
        assert_waits(&berth, "is still held", || drop(held));
    });
}
