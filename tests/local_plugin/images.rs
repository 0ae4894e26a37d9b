//! Image volumes: space, devices, growth and damage.

use std::fs;

use grpcio::RpcStatusCode as Code;

use crate::proto::csi::ProbeRequest;
use crate::rig::*;

#[test]
fn preallocation_survives_mkfs_and_discards_and_a_thin_volume_gives_space_back() {
    let Some(rig) = Rig::as_root("") else { return };
    for (kind, size) in [("ext4", 32), ("xfs", 300), ("block", 8)] {
        let volume = rig.mounted(request(kind, kind, size));
        let refusal = rig.try_sh(&format!("{} {kind}", if kind == "block" { "blkdiscard" } else { "fstrim" }));
        assert!(refusal.as_ref().is_err_and(|said| said.contains("not supported")), "{kind}: {refusal:?}");
        assert!(allocated(&volume) >= size * MIB, "{kind}");
        rig.down(&volume);
    }
    let thin = rig.mounted(with_params(request("thin", "", 64), &[("thin", "true")]));
    assert!(allocated(&thin) < 16 * MIB);
    rig.sh("dd if=/dev/urandom of=thin/file bs=1M count=24 conv=fsync");
    assert!(allocated(&thin) >= 24 * MIB);
    rig.sh("rm thin/file; sync -f thin; fstrim thin");
    assert!(allocated(&thin) < 16 * MIB);
    assert!(rig.try_sh("fallocate -l 65M thin/file").unwrap_err().contains("No space"));
}

#[test]
fn a_restart_finds_its_devices_again_and_teardown_leaves_none() {
    let Some(mut rig) = Rig::as_root("") else { return };
    let volumes = [rig.mounted(request("files", "", 16)), rig.mounted(request("raw", "block", 1))];
    rig.kill();
    rig.start();
    for volume in &volumes {
        rig.up(volume);
        let second = Vol { target: rig.dir.join("second"), ..volume.clone() };
        rig.publish(&second, false).unwrap();
        assert_eq!(rig.loop_devices().len(), 2);
        rig.unpublish(&second).unwrap();
        assert_eq!(rig.loop_devices().len(), 2);
    }
    for volume in &volumes {
        rig.down(volume);
        rig.down(volume);
        rig.delete(volume).unwrap();
        assert!(!volume.target.exists() && !volume.image.exists());
    }
    assert_eq!(rig.loop_devices(), [""; 0]);
}

#[test]
fn a_new_volume_is_empty_and_what_a_check_has_found_stays() {
    let Some(rig) = Rig::as_root("") else { return };
    let volume = rig.mounted(request("db", "ext4", 16));
    assert_eq!(fs::read_dir(&volume.target).unwrap().count(), 0);
    rig.sh("mkdir db/lost+found; touch db/lost+found/12");
    rig.down(&volume);
    rig.up(&volume);
    assert!(volume.target.join("lost+found/12").exists());
}

#[test]
fn calls_out_of_order_are_refused() {
    let Some(rig) = Rig::as_root("") else { return };
    let volume = rig.create(request("db", "", 16)).unwrap();
    assert_refused(rig.publish(&volume, false), Code::FAILED_PRECONDITION, "not staged");
    rig.up(&volume);
    assert_refused(rig.publish(&volume, true), Code::ALREADY_EXISTS, "writable");
    assert_refused(rig.unstage(&volume), Code::FAILED_PRECONDITION, "published");
    assert_refused(rig.delete(&volume), Code::FAILED_PRECONDITION, "in use");

    let other = Vol {
        staging: volume.staging.clone(),
        target: volume.target.clone(),
        ..rig.create(request("b", "", 16)).unwrap()
    };
    assert_refused(rig.stage(&other), Code::ALREADY_EXISTS, "something else");
    rig.down(&other);
    rig.sh("mountpoint db; mountpoint db.staging");
}

#[test]
fn read_only_means_it_for_filesystems_and_devices() {
    let Some(rig) = Rig::as_root("") else { return };
    let mut flagged = request("files", "", 16);
    flagged.volume_capabilities[0].mut_mount().mount_flags = vec!["nosuid,noatime".into(), "commit=9".into()];
    let (files, raw) = (rig.create(flagged).unwrap(), rig.create(request("raw", "block", 1)).unwrap());
    for volume in [&files, &raw, &files, &raw] {
        rig.stage(volume).and_then(|()| rig.publish(volume, true)).unwrap();
    }
    let options = rig.sh("grep \" $PWD/files \" /proc/self/mounts");
    assert!(options.contains("ro,nosuid,noatime") && options.contains("commit=9"), "{options}");
    assert!(rig.try_sh("touch files/new").is_err());
    assert!(rig.try_sh("echo x | dd of=raw conv=fsync").is_err());
    let writer = Vol { target: rig.dir.join("writer"), ..raw.clone() };
    assert_refused(rig.publish(&writer, false), Code::FAILED_PRECONDITION, "at the same time");
    rig.down(&raw);
    rig.up(&raw);
    rig.sh("echo x | dd of=raw conv=fsync");
}

#[test]
fn a_refused_mount_flag_is_not_quoted_and_leaves_no_device() {
    let Some(rig) = Rig::as_root("") else { return };
    let mut volume = rig.create(request("db", "", 16)).unwrap();
    volume.capability.mut_mount().mount_flags.push("password=hunter2".into());
    let refusal = rig.stage(&volume).unwrap_err().to_string();
    assert!(refusal.contains("mount flag") && !refusal.contains("hunter2"), "{refusal}");
    wait_until("the device goes", || rig.loop_devices().is_empty());
}

#[test]
fn owner_and_mode_are_applied_once() {
    let Some(rig) = Rig::as_root("") else { return };
    let volume = rig.mounted(with_params(request("db", "", 16), &[("owner", "12:34"), ("mode", "0750")]));
    assert_eq!(rig.sh("stat -c %u:%g:%a db; chmod 700 db"), "12:34:750");
    rig.down(&volume);
    rig.up(&volume);
    assert_eq!(rig.sh("stat -c %u:%g:%a db"), "12:34:700");
}

#[test]
fn a_copy_of_a_volume_that_was_never_mounted_gets_its_owner_and_mode() {
    let Some(rig) = Rig::as_root("") else { return };
    let source = rig.create(with_params(request("db", "", 8), &[("owner", "12:34"), ("mode", "0750")])).unwrap();
    rig.mounted(from_snapshot(request("restored", "", 0), &rig.snapshot(&source, "empty").unwrap()));
    rig.mounted(with_params(from_volume(request("clone", "", 0), &source), &[("mode", "0700")]));
    assert_eq!(rig.sh("stat -c %u:%g:%a restored clone"), "12:34:750\n12:34:700");
}

#[test]
fn every_kind_grows_and_keeps_its_data() {
    let Some(rig) = Rig::as_root("") else { return };
    for (kind, size) in [("ext4", 16), ("xfs", 300), ("block", 1)] {
        let volume = rig.mounted(request(kind, kind, size));
        let file = if kind == "block" { kind.into() } else { format!("{kind}/file") };
        rig.sh(&format!("echo kept >{file}"));
        rig.expand_image(&volume, size * 3).unwrap();
        if let refused @ Err(_) = rig.expand_on_node(&volume) {
            assert_eq!(kind, "ext4");
            assert_refused(refused, Code::FAILED_PRECONDITION, "CAP_SYS_RESOURCE");
            rig.down(&volume);
            rig.up(&volume);
            rig.expand_on_node(&volume).unwrap();
        }
        let measure = if kind == "block" { "blockdev --getsize64" } else { "df -B1 --output=size" };
        let bytes: i64 = rig.sh(&format!("{measure} {kind} | tail -n 1")).parse().unwrap();
        assert!(bytes > size * 2 * MIB, "{kind} has {bytes} bytes");
        assert_eq!(rig.sh(&format!("head -c 4 {file}")), "kept");
    }
}

#[test]
fn a_damaged_image_is_left_as_it_is() {
    let Some(rig) = Rig::as_root("") else { return };
    let volume = rig.create(request("db", "", 8)).unwrap();
    rig.sh("dd if=/dev/zero of=data/volumes/db/image bs=4k count=1 conv=notrunc");
    let before = fs::read(&volume.image).unwrap();
    rig.create(request("db", "", 8)).unwrap();
    assert_refused(rig.stage(&volume), Code::FAILED_PRECONDITION, "will not be formatted");
    assert!(fs::read(&volume.image).unwrap() == before);

    rig.sh(": >data/volumes/db/record.json");
    assert_refused(rig.create(request("db", "", 8)), Code::DATA_LOSS, "record.json");
    let listed = rig.controller().list_volumes(&Default::default()).unwrap();
    assert!(listed.entries[0].status.volume_condition.abnormal);
    rig.delete(&volume).unwrap();
}

#[test]
fn a_nearly_full_disk_keeps_its_reserve() {
    let Some(rig) = Rig::as_root("mount -t tmpfs -o size=64m disk data") else { return };
    assert_refused(rig.create(request("big", "", 50)), Code::OUT_OF_RANGE, "50MiB needed");
    let volume = rig.mounted(request("db", "", 40));
    assert_refused(rig.expand_image(&volume, 60), Code::OUT_OF_RANGE, "16MiB kept in reserve");
    rig.sh("dd if=/dev/urandom of=db/file bs=1M count=20");
    assert_refused(rig.snapshot(&volume, "nightly"), Code::RESOURCE_EXHAUSTED, "not enough space");
    assert_eq!(rig.sh("find data/scratch data/snapshots data/frozen -mindepth 1"), "");

    // With the last byte taken by somebody else, the volume still mounts, takes writes, and can be removed.
    rig.down(&volume);
    rig.sh("rm -f data/volumes/db/targets; cat /dev/zero >data/filler || :");
    rig.up(&volume);
    rig.sh("dd if=/dev/urandom of=db/more bs=1M count=5 conv=fsync");
    rig.down(&volume);
    rig.delete(&volume).unwrap();
}

#[test]
fn nothing_happens_while_the_data_disk_is_away() {
    let Some(rig) = Rig::as_root("") else { return };
    let volume = rig.create(request("db", "", 8)).unwrap();
    rig.sh("mount -t tmpfs empty data");
    assert_refused(rig.identity().probe(&ProbeRequest::new()), Code::FAILED_PRECONDITION, "data disk mounted");
    assert_refused(rig.delete(&volume), Code::UNAVAILABLE, "no identity marker");
    assert_refused(rig.create(request("new", "", 8)), Code::UNAVAILABLE, "no identity marker");
    assert_eq!(rig.sh("ls -A data; umount data"), "");
    assert!(rig.identity().probe(&ProbeRequest::new()).unwrap().ready.value);
    rig.up(&volume);
}

#[test]
fn no_filesystem_is_made_with_a_feature_that_the_oldest_kernel_lacks() {
    let Some(rig) = Rig::as_root("") else { return };
    // Each is given the defaults of a later version.
    rig.wrap("mkfs.ext4", "exec $real -O orphan_file \"$@\"");
    rig.wrap("mkfs.xfs", "case $* in *nrext64*) ;; *) set -- -i nrext64=1 \"$@\" ;; esac; exec $real \"$@\"");
    rig.mounted(request("ext4", "ext4", 64));
    rig.mounted(request("xfs", "xfs", 300));
    let features = rig.sh("dumpe2fs -h data/volumes/ext4/image; xfs_db -r -c version data/volumes/xfs/image");
    assert!(features.contains("has_journal") && !features.contains("orphan_file"), "{features}");
    assert!(features.contains("CRC") && !features.contains("NREXT64"), "{features}");
}

#[test]
fn a_thin_volume_that_filled_the_disk_is_mounted_to_free_space() {
    for kind in ["ext4", "xfs"] {
        let disk = "truncate -s 160M disk; mkfs.ext4 -q -m 0 -b 4096 disk; mount -o loop disk data";
        let Some(rig) = Rig::as_root(disk) else { return };
        let volume = rig.mounted(with_params(request("db", kind, 1024), &[("thin", "true")]));
        rig.sh("echo kept >db/file; dd if=/dev/zero of=db/big bs=1M count=30; sync -f db");
        // The second time, the volume's user has filled the disk again.
        for round in ["a", "b"] {
            rig.sh(&format!(
                "cat /dev/zero >data/filler-{round} || :; sync -f data; cat /dev/zero >>data/filler-{round} || :"
            ));
            rig.sh(&format!("for n in $(seq 12); do mkdir db/{round}$n && sync -f db || :; done"));
            rig.down(&volume);
            rig.up(&volume);
            assert_eq!(rig.sh("cat db/file"), "kept", "{kind}");
        }
        let before = allocated(&volume);
        rig.sh("rm db/big; sync -f db");
        wait_until("the space is back", || {
            rig.sh("sync -f db; fstrim db").is_empty() && allocated(&volume) < before - 20 * MIB
        });
    }
}
