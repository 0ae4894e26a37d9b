//! Volumes that show a snapshot without copying it.

use std::os::unix::fs::MetadataExt;

use grpcio::RpcStatusCode as Code;

use crate::proto::csi::*;
use crate::rig::*;

const SMALL_DISK: &str = "truncate -s 1G disk; mkfs.ext4 -q disk; mount -o loop disk data";

fn view(name: &str, kind: &str, snapshot: &str) -> CreateVolumeRequest {
    with_params(from_snapshot(request(name, kind, 0), snapshot), &[("view", "true")])
}

#[test]
fn views_share_the_image_of_their_snapshot_and_never_change_it() {
    let Some(rig) = Rig::as_root(SMALL_DISK) else { return };
    for (kind, size) in [("ext4", 16), ("xfs", 300), ("block", 1)] {
        let file = |name: &str| if kind == "block" { name.into() } else { format!("{name}/file") };
        let source = rig.mounted(request("source", kind, size));
        rig.sh(&format!("echo first >{}", file("source")));
        let while_mounted = rig.snapshot(&source, &format!("{kind}-mounted")).unwrap();
        rig.down(&source);
        let while_down = rig.snapshot(&source, &format!("{kind}-down")).unwrap();
        rig.delete(&source).unwrap();

        for snapshot in [while_mounted, while_down] {
            let image = rig.dir.join(format!("data/snapshots/{snapshot}/image"));
            let written = image.metadata().unwrap().modified().unwrap();
            let [one, two] = ["one", "two"].map(|name| rig.mounted(view(name, kind, &snapshot)));
            assert_eq!(one.image.metadata().unwrap().ino(), image.metadata().unwrap().ino(), "{snapshot} was copied");
            assert!(rig.try_sh(&format!("echo later >{}", file("one"))).is_err());
            assert_refused(rig.expand_image(&one, size * 2), Code::INVALID_ARGUMENT, "view");
            assert_refused(rig.delete(&one), Code::FAILED_PRECONDITION, "published");
            let copy = rig.mounted(from_snapshot(request("copy", kind, 0), &snapshot));
            for volume in [one, copy, two] {
                assert_eq!(rig.sh(&format!("head -c 5 {}", file(&volume.id))), "first");
                rig.down(&volume);
                rig.delete(&volume).unwrap();
            }
            assert_eq!(image.metadata().unwrap().modified().unwrap(), written);
            wait_until("the views' device has gone", || rig.loop_devices().is_empty());
        }
    }
}

#[test]
fn a_snapshot_whose_journal_must_be_replayed_is_read_from_a_copy() {
    let Some(rig) = Rig::as_root("") else { return };
    for (kind, size) in [("ext4", 16), ("xfs", 300)] {
        let source = rig.mounted(request(kind, kind, size));
        rig.sh(&format!("echo synced >{kind}/file; sync {kind}/file"));
        rig.shut_down(kind);
        rig.down(&source);
        let reader = rig.mounted(view(&format!("{kind}-view"), kind, &rig.snapshot(&source, kind).unwrap()));
        assert_eq!(rig.sh(&format!("cat {kind}-view/file; ! touch {kind}-view/new")), "synced");
        assert_eq!(reader.image.metadata().unwrap().nlink(), 1);
    }
}

#[test]
fn a_view_of_a_directory_leaves_the_snapshot_whole_when_it_goes() {
    let Some(rig) = Rig::as_root("") else { return };
    let source = rig.directory("source");
    rig.sh("echo first >data/volumes/source/data/file");
    let reader = rig.mounted(view("reader", "", &rig.snapshot(&source, "monday").unwrap()));
    assert_eq!(
        rig.sh("test reader/file -ef data/snapshots/monday/data/file; ! touch reader/new; cat reader/file"),
        "first"
    );
    rig.down(&reader);
    rig.delete(&reader).unwrap();
    assert_eq!(rig.sh("cat data/snapshots/monday/data/file"), "first");
}
