//! The plugin as an ordinary user.

use std::os::unix::fs::PermissionsExt;

use grpcio::RpcStatusCode as Code;

use crate::rig::*;

#[test]
fn a_directory_lives_from_create_to_delete() {
    let mut rig = Rig::as_ordinary_user();
    let volume = rig.mounted(with_params(request("db", "", 1), &[("mode", "0700")]));
    assert_eq!(rig.dir.join("csi.sock").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(rig.sh("mkdir db/sub; echo first >db/sub/file; chmod 500 db/sub; stat -Lc %a db"), "700");
    let snapshot = rig.snapshot(&volume, "nightly").unwrap();
    rig.sh("head -c 2000000 /dev/urandom >db/sub/file; sync db/sub/file");
    assert!(rig.stats(&volume).volume_condition.message.contains("more than its size"));

    rig.kill();
    rig.start();
    assert_refused(rig.delete(&volume), Code::FAILED_PRECONDITION, "published");
    rig.down(&volume);
    rig.delete(&volume).unwrap();
    assert_eq!(rig.sh("find data/volumes data/scratch -mindepth 1"), "");
    rig.mounted(from_snapshot(request("restored", "", 0), &snapshot));
    assert_eq!(rig.sh("cat restored/sub/file; chmod -R u+w data"), "first");
}

#[test]
fn what_needs_root_is_refused() {
    let rig = Rig::as_ordinary_user();
    assert_refused(rig.create(request("a", "block", 1)), Code::INVALID_ARGUMENT, "no block access");
    assert_refused(rig.create(request("a", "xfs", 1)), Code::INVALID_ARGUMENT, "no choice of filesystem");
    assert_refused(rig.create(with_params(request("a", "", 1), &[("owner", "0")])), Code::INVALID_ARGUMENT, "root");
    let volume = rig.create(request("a", "", 1)).unwrap();
    assert_refused(rig.publish(&volume, true), Code::FAILED_PRECONDITION, "no read-only access");
}

#[test]
fn names_and_ids_stay_inside_the_data_directory() {
    let rig = Rig::as_ordinary_user();
    let volume = rig.create(request("../../escape", "", 1)).unwrap();
    assert_eq!(rig.sh("ls data/volumes"), volume.id);
    rig.delete(&Vol { id: "..".into(), ..volume.clone() }).unwrap();
    assert_refused(rig.stage(&Vol { id: "x".repeat(1 << 20), ..volume.clone() }), Code::NOT_FOUND, "no volume");
    rig.up(&volume);
}
