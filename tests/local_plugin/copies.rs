//! Snapshots, groups and clones of images.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use grpcio::RpcStatusCode as Code;

use crate::freeze::{freeze, thaw};
use crate::proto::csi::*;
use crate::rig::*;

const REFLINK_DISK: &str = "truncate -s 2G disk; mkfs.xfs -q disk; mount -o loop disk data";

#[test]
fn a_copy_holds_unflushed_writes_and_outlives_its_source() {
    for disk in ["", REFLINK_DISK] {
        let Some(rig) = Rig::as_root(disk) else { return };
        for (kind, size) in [("ext4", 16), ("xfs", 300), ("block", 1)] {
            let file = |name: &str| if kind == "block" { name.into() } else { format!("{name}/file") };
            let source = rig.mounted(request("source", kind, size));
            rig.sh(&format!("echo first >{}", file("source")));
            let snapshot = rig.snapshot(&source, kind).unwrap();
            rig.sh(&format!("echo later >{}", file("source")));
            let clone = rig.mounted(from_volume(request("clone", kind, 0), &source));
            rig.down(&source);
            rig.delete(&source).unwrap();

            let restored = rig.mounted(from_snapshot(request("restored", kind, size * 2), &snapshot));
            assert_eq!(rig.sh(&format!("head -q -c 5 {} {}", file("restored"), file("clone"))), "firstlater");
            assert!(rig.stats(&restored).usage[0].total > size * MIB, "{kind} did not grow");
            for volume in [clone, restored] {
                rig.down(&volume);
                rig.delete(&volume).unwrap();
            }
        }
    }
}

/// A writer appends to `log` and then to `table`. At any one instant the log is level with the table or one ahead.
#[test]
fn a_group_shows_one_instant() {
    let Some(rig) = Rig::as_root("") else { return };
    let volumes = ["log", "table"].map(|name| rig.mounted(request(name, "", 16)));
    let mut files = volumes
        .each_ref()
        .map(|volume| OpenOptions::new().create(true).append(true).open(volume.target.join("file")).unwrap());
    let create = CreateVolumeGroupSnapshotRequest {
        name: "both".into(),
        source_volume_ids: vec!["log".into(), "table".into()],
        ..Default::default()
    };
    let done = AtomicBool::new(false);
    let group = thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                files.iter_mut().for_each(|file| file.write_all(b"x").unwrap());
                thread::sleep(std::time::Duration::from_micros(100));
            }
        });
        wait_until("the writer runs", || volumes[1].target.join("file").metadata().unwrap().len() > 0);
        let group = rig.groups().create_volume_group_snapshot(&create);
        done.store(true, Ordering::Relaxed);
        group.unwrap().group_snapshot.unwrap()
    });
    assert_eq!(rig.groups().create_volume_group_snapshot(&create).unwrap().group_snapshot.unwrap(), group);

    let snapshot_ids: Vec<String> = group.snapshots.iter().map(|member| member.snapshot_id.clone()).collect();
    let [log, table] = [0, 1].map(|index| {
        let copy = rig.mounted(from_snapshot(request(&format!("copy{index}"), "", 0), &snapshot_ids[index]));
        fs::read(copy.target.join("file")).unwrap().len()
    });
    assert!(table > 0 && (table..=table + 1).contains(&log), "log {log}, table {table}");

    let member = DeleteSnapshotRequest { snapshot_id: snapshot_ids[0].clone(), ..Default::default() };
    assert_refused(rig.controller().delete_snapshot(&member), Code::INVALID_ARGUMENT, "group");
    let mut delete =
        DeleteVolumeGroupSnapshotRequest { group_snapshot_id: group.group_snapshot_id, ..Default::default() };
    assert_refused(rig.groups().delete_volume_group_snapshot(&delete), Code::INVALID_ARGUMENT, "members");
    delete.snapshot_ids = snapshot_ids;
    rig.groups().delete_volume_group_snapshot(&delete).unwrap();
    assert!(rig.controller().list_snapshots(&Default::default()).unwrap().entries.is_empty());
}

#[test]
fn a_start_thaws_and_sweeps_what_a_crash_left_but_no_other_freeze() {
    let Some(mut rig) = Rig::as_root("") else { return };
    let [ours, theirs] = ["ours", "theirs"].map(|name| rig.mounted(request(name, "", 16)));
    rig.kill();
    rig.sh("mkdir data/frozen data/scratch/new-1; touch data/frozen/ours data/scratch/new-1/image");
    assert!(freeze(&ours.target, &rig.dir) && freeze(&theirs.target, &rig.dir));
    rig.start();
    wait_until("it has recovered", || rig.sh("find data/frozen data/scratch -mindepth 1").is_empty());
    rig.snapshot(&theirs, "nightly").unwrap();
    assert!(!thaw(&ours.target, &rig.dir), "it was still frozen");
    assert!(thaw(&theirs.target, &rig.dir), "it was thawed for somebody else");
}
