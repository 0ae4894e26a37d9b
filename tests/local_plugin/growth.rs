//! Growth that fails, or meets a wrong clock. Without `CAP_SYS_RESOURCE`, ext4 grows before its mount.

use grpcio::RpcStatusCode as Code;
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};

use crate::rig::*;

/// An unmounted ext4 of 16 MiB that holds a file, and whose image has grown.
fn expanded(disk: &str, mebibytes: i64) -> Option<(Rig, Vol)> {
    let mut rig = Rig::as_root(disk)?;
    remove_capability_from_bounding_set(CapabilitySet::SYS_RESOURCE).unwrap();
    rig.kill();
    rig.start();
    let volume = rig.mounted(with_params(request("db", "", 16), &[("thin", "true")]));
    rig.sh("echo kept >db/file");
    rig.down(&volume);
    rig.expand_image(&volume, mebibytes).unwrap();
    Some((rig, volume))
}

#[track_caller]
fn assert_mounts(rig: &Rig, volume: &Vol, grown: bool) {
    rig.up(volume);
    assert_eq!(rig.sh("cat db/file"), "kept");
    assert_eq!(rig.stats(volume).usage[0].total > 16 * MIB, grown);
}

#[test]
fn resize2fs_is_not_started_without_room() {
    let Some((rig, volume)) = expanded("mount -t tmpfs -o size=64m disk data", 20 << 10) else { return };
    rig.wrap("resize2fs", "touch started; exec $real \"$@\"");
    rig.sh("cat /dev/zero >data/filler || :");
    assert_mounts(&rig, &volume, false);
    assert_refused(rig.expand_on_node(&volume), Code::FAILED_PRECONDITION, "not enough space");
    rig.sh("test ! -e started; rm data/filler");

    rig.down(&volume);
    let before = allocated(&volume);
    assert_mounts(&rig, &volume, true);
    rig.expand_on_node(&volume).unwrap();
    // What the plugin asks to be free for 160 new groups.
    assert!(allocated(&volume) - before < 9 * MIB);
}

#[test]
fn after_a_failed_resize2fs_the_filesystem_is_checked_and_mounted() {
    let Some((rig, volume)) = expanded("", 64) else { return };
    // As the real one does, it marks the filesystem before it starts.
    rig.wrap("resize2fs", "debugfs -w -R 'ssv state 3' \"$2\"; echo short write; exit 1");
    assert_mounts(&rig, &volume, false);
    assert_refused(rig.expand_on_node(&volume), Code::FAILED_PRECONDITION, "short write");
    rig.down(&volume);
    assert_eq!(rig.sh("dumpe2fs -h data/volumes/db/image | sed -n 's/^Filesystem state://p'"), "clean");

    rig.sh("rm bin/resize2fs");
    rig.wrap("e2fsck", "echo get a newer version; exit 12");
    assert_mounts(&rig, &volume, false);
    assert_refused(rig.expand_on_node(&volume), Code::FAILED_PRECONDITION, "newer version");
    rig.down(&volume);
    rig.sh("rm bin/e2fsck");
    assert_mounts(&rig, &volume, true);
}

#[test]
fn ext4_grows_while_the_clock_says_1970() {
    let Some((rig, volume)) = expanded("", 64) else { return };
    // e2fsck takes that option for granted when the real clock is so far off, and leaves the later dates alone.
    rig.sh("printf '[options]\\nbroken_system_clock = 1\\n' >e2fsck.conf");
    rig.wrap("e2fsck", "E2FSCK_CONFIG=e2fsck.conf E2FSCK_TIME=60 exec $real \"$@\"");
    assert_mounts(&rig, &volume, true);
}
