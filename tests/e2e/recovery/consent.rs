//! What berth may do without the operator's word, and how far that word reaches.

use std::path::PathBuf;

use crate::harness::*;

#[test]
fn assume_gone_is_for_one_release() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        berth.create("db --sharing all");
        berth.mount("db --for one");
        berth.mount("db --for two");
        berth.ok("unmount --for one --assume-gone");
        san.fail(rpc::DETACH, ALWAYS, Code::NOT_FOUND, "no such volume");
        berth.ok("unmount --for two --no-wait");
        berth.await_attempts("db", 2);
        berth.ok("unmount --for two --assume-gone");
    });
}

#[test]
fn neither_another_consumer_nor_a_reload_takes_a_dead_mount_from_its_consumer() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        let trace = rig.root.join("trace");
        write(&trace, "");
        berth.hook("app", &format!("echo $1 >> {}", trace.display()));
        let manifest = "[volumes.db]\nplugin = 'san'\nsharing = 'all'\n[consumers.app]\nmounts = [{ source = 'db' }]\n";
        berth.declare("db.toml", manifest);
        berth.reload();
        until_equal(|| read(&trace), "start\n");
        drop_mounts(&berth.dir.join("run/mounts/db/app"));
        berth.await_claims("db", "app:failed");

        berth.mount("db --for other");
        berth.declare("db.toml", &format!("{manifest}[consumers.late]\nmounts = [{{ source = 'db' }}]\n"));
        berth.reload();
        berth.await_claims("db", "app:failed late:mounted other:mounted");
        assert_eq!(read(&trace), "start\n");
        berth.ok("volume retry db");
        until_equal(|| read(&trace), "start\nstop\nstart\n");
    });
}

#[test]
fn a_volume_that_does_not_grow_is_mounted_at_its_old_size() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        berth.create("db --size 1GiB");
        san.fail(rpc::NODE_EXPAND, ALWAYS, Code::INTERNAL, "the filesystem has errors");
        berth.ok("volume expand db --size 2GiB");
        write(berth.mount("db --for app").join("row"), "kept");
        berth.await_problem("the filesystem has errors");
        san.heal();
        berth.ok("volume retry db");
        berth.await_no_problem();
    });
}

#[test]
fn a_shutdown_takes_the_volumes_down_although_the_state_cannot_be_written() {
    isolated(|rig| {
        let (mut berth, _san) = rig.usual();
        let trace = rig.root.join("trace");
        write(&trace, "");
        berth.hook("app", &format!("echo $1 >> {}", trace.display()));
        berth.create("db");
        berth.mount("db --for app");
        // Its start is stored before that is said.
        until(|| berth.ok("events").contains("start hook has run"));
        let nothing = rustix::process::Rlimit { current: Some(0), maximum: Some(4096) };
        rustix::process::prlimit(Some(berth.pid()), rustix::process::Resource::Fsize, nothing).unwrap();
        // The hook inherits that limit.
        berth.hook("app", &format!("ulimit -S -f 1; echo $1 >> {}", trace.display()));

        let ended = berth.spawn("shutdown").expect(0);
        assert_has(&(ended.stdout + &ended.stderr), "not detached");
        assert_eq!(berth.exited().code(), Some(0));
        assert_eq!((&*read(&trace), mounts_under(&rig.root)), ("start\nstop\n", Vec::<PathBuf>::new()));
    });
}
