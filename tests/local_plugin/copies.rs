//! Snapshots, groups and clones of images.

use std::collections::BTreeSet;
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

fn uuid(rig: &Rig, volume: &Vol) -> String {
    rig.sh(&format!("blkid -p -s UUID -o value {}", volume.image.display()))
}

#[test]
fn each_copy_has_a_uuid_of_its_own_even_if_its_journal_was_dirty() {
    let Some(rig) = Rig::as_root("") else { return };
    for (kind, size, check) in [("ext4", 16, "e2fsck -fn"), ("xfs", 300, "xfs_repair -n -f")] {
        let source = rig.mounted(with_params(request("source", kind, size), &[("thin", "true")]));
        rig.sh("echo first >source/file");
        let frozen = rig.create(from_volume(request("frozen", kind, 0), &source)).unwrap();
        rig.sh("echo later >source/new; sync source/new");
        rig.shut_down("source");
        rig.down(&source);
        let snapshot = rig.snapshot(&source, kind).unwrap();
        let dirty = rig.create(from_snapshot(request("dirty", kind, 0), &snapshot)).unwrap();

        rig.up(&frozen);
        rig.up(&dirty);
        assert_eq!(rig.sh("cat frozen/file dirty/new"), "first\nlater");
        let mut uuids = BTreeSet::from([uuid(&rig, &source)]);
        for copy in [frozen, dirty] {
            assert!(!rig.stats(&copy).volume_condition.abnormal);
            rig.down(&copy);
            assert!(uuids.insert(uuid(&rig, &copy)), "{kind} {}", copy.id);
            rig.sh(&format!("{check} {}", copy.image.display()));
            rig.delete(&copy).unwrap();
        }
        rig.delete(&source).unwrap();
    }
}

#[test]
fn a_crash_while_the_uuid_is_changed_leaves_no_copy_with_the_old_one() {
    let Some(mut rig) = Rig::as_root("") else { return };
    let source = rig.create(request("source", "", 8)).unwrap();
    let clone = from_volume(request("clone", "", 0), &source);
    rig.wrap("tune2fs", "kill -KILL $PPID");
    assert!(rig.create(clone.clone()).is_err());
    rig.kill();
    rig.start();
    rig.wrap("tune2fs", "exit 0");
    assert_refused(rig.create(clone.clone()), Code::INTERNAL, "UUID");
    assert_eq!(rig.sh("rm bin/tune2fs; ls data/volumes; ls data/scratch"), "source");
    assert_ne!(uuid(&rig, &rig.create(clone).unwrap()), uuid(&rig, &source));
}

#[test]
fn a_copy_that_must_keep_its_uuid_says_so_until_that_is_cured() {
    let Some(rig) = Rig::as_root("") else { return };
    let source = rig.create(request("source", "", 8)).unwrap();
    // With no root directory the kernel will not replay the journal.
    rig.sh("printf 'clri <2>\\nfeature needs_recovery\\n' | debugfs -w data/volumes/source/image");
    let volume_id = rig.create(from_volume(request("clone", "", 0), &source)).unwrap().id;
    let get = ControllerGetVolumeRequest { volume_id, ..Default::default() };
    let condition = || rig.controller().controller_get_volume(&get).unwrap().status.volume_condition.clone().unwrap();
    assert!(condition().abnormal);
    let advice = condition().message;
    rig.sh("e2fsck -fy data/volumes/clone/image || :");
    rig.sh(advice.split('`').nth(1).unwrap());
    assert!(!condition().abnormal);
}

#[test]
fn a_copy_of_a_thin_volume_is_thin_unless_it_is_asked_not_to_be() {
    let Some(rig) = Rig::as_root("") else { return };
    let source = rig.create(with_params(request("source", "", 64), &[("thin", "true")])).unwrap();
    let [new, old] = ["new", "old"].map(|name| rig.snapshot(&source, name).unwrap());
    rig.sh(r#"sed -i 's/"thin":"true"//' data/snapshots/old/record.json"#);
    let is_thin = |request: CreateVolumeRequest| {
        rig.create(request.clone()).unwrap();
        allocated(&rig.mounted(request)) < 32 * MIB
    };
    assert!(is_thin(from_volume(request("a", "", 0), &source)));
    assert!(is_thin(from_snapshot(request("b", "", 0), &old)));
    rig.delete(&source).unwrap();
    assert!(is_thin(from_snapshot(request("c", "", 0), &new)));
    assert!(!is_thin(with_params(from_snapshot(request("d", "", 0), &new), &[("thin", "false")])));
}

#[test]
fn an_image_that_was_cut_short_is_not_copied_as_if_it_were_whole() {
    let Some(rig) = Rig::as_root("") else { return };
    let source = rig.create(request("source", "", 8)).unwrap();
    rig.sh("truncate -s 4M data/volumes/source/image");
    assert_refused(rig.create(from_volume(request("clone", "", 0), &source)), Code::DATA_LOSS, "cut short");
}
