//! Users of a volume that `umount` does not see, and mounts whose disk has gone.

use std::process::{Child, Stdio};

use grpcio::RpcStatusCode as Code;

use crate::rig::*;

/// A process that has run `script` and then sleeps until it is dropped.
struct Sleeper(Child);

impl Sleeper {
    fn after(rig: &Rig, wrapper: &str, script: &str) -> Sleeper {
        let line = format!("exec {wrapper} sh -ec '{script}; exec sleep 3600'");
        let sleeper = Sleeper(rig.command("sh".as_ref()).args(["-c", &line]).stdout(Stdio::null()).spawn().unwrap());
        let name = format!("/proc/{}/comm", sleeper.0.id());
        wait_until("it sleeps", || std::fs::read_to_string(&name).unwrap() == "sleep\n");
        sleeper
    }

    fn name(&self) -> String {
        format!("process {} (sleep)", self.0.id())
    }
}

impl Drop for Sleeper {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

#[test]
fn a_block_volume_is_held_by_a_filesystem_on_it_even_across_a_restart() {
    let Some(mut rig) = Rig::as_root("") else { return };
    let volume = rig.mounted(request("lun", "block", 8));
    rig.sh("mkfs.ext4 -q lun; mkdir inner; mount lun inner");
    assert_refused(rig.unpublish(&volume), Code::FAILED_PRECONDITION, "/inner; unmount that");
    rig.kill();
    rig.start();
    assert_refused(rig.unpublish(&volume), Code::FAILED_PRECONDITION, "/inner");
    assert_refused(rig.publish(&volume, false), Code::ABORTED, "/inner");
    assert_refused(rig.unstage(&volume), Code::FAILED_PRECONDITION, "/inner");
    assert_refused(rig.delete(&volume), Code::FAILED_PRECONDITION, "/inner");
    rig.sh("umount inner");
    rig.down(&volume);
    assert_eq!(rig.loop_devices(), [""; 0]);
}

#[test]
fn a_container_holds_any_kind_of_volume() {
    let Some(rig) = Rig::as_root("") else { return };
    let files = rig.mounted(request("files", "", 8));
    let lun = rig.mounted(request("lun", "block", 1));
    let directory = rig.directory("directory");
    rig.up(&directory);
    rig.sh("mkdir a c directory/sub; touch b");
    let container =
        Sleeper::after(&rig, "unshare -m", "mount --bind files a; mount --bind lun b; mount --bind directory/sub c");
    let named = format!("in the mount namespace of {}", container.name());
    rig.unpublish(&files).unwrap();
    assert_refused(rig.unstage(&files), Code::FAILED_PRECONDITION, &format!("/a {named}"));
    assert_refused(rig.unpublish(&lun), Code::FAILED_PRECONDITION, &format!("/b {named}"));
    rig.down(&directory);
    assert_refused(rig.delete(&directory), Code::FAILED_PRECONDITION, &format!("/c {named}"));

    drop(container);
    for volume in [files, lun, directory] {
        rig.down(&volume);
        rig.delete(&volume).unwrap();
    }
}

#[test]
fn a_namespace_that_only_inherited_the_mounts_holds_nothing() {
    let Some(rig) = Rig::as_root("") else { return };
    let volumes = [rig.mounted(request("files", "", 8)), rig.mounted(request("lun", "block", 1))];
    let _bystander = Sleeper::after(&rig, "unshare -m", ":");
    volumes.iter().for_each(|volume| rig.down(volume));
    assert_eq!(rig.loop_devices(), [""; 0]);
    rig.up(&volumes[0]);
}

#[test]
fn a_lazy_unmount_does_not_end_the_use() {
    let Some(rig) = Rig::as_root("") else { return };
    let volume = rig.mounted(request("db", "", 8));
    let writer = Sleeper::after(&rig, "", "exec 3>db/file; umount -l db");
    rig.unpublish(&volume).unwrap();
    assert_refused(rig.unstage(&volume), Code::FAILED_PRECONDITION, &format!("{} has it open", writer.name()));
    drop(writer);
    rig.unstage(&volume).unwrap();
}

#[test]
fn an_image_that_somebody_mounted_by_hand_is_not_mounted_copied_or_deleted() {
    let Some(rig) = Rig::as_root("") else { return };
    let volume = rig.create(request("db", "", 8)).unwrap();
    rig.sh("mkdir manual; mount -o loop data/volumes/db/image manual");
    assert_refused(rig.stage(&volume), Code::FAILED_PRECONDITION, "another program attached");
    assert_refused(rig.snapshot(&volume, "nightly"), Code::FAILED_PRECONDITION, "another program attached");
    assert_refused(rig.delete(&volume), Code::FAILED_PRECONDITION, "another program attached");
    rig.sh("umount manual");
    wait_until("the device goes", || rig.loop_devices().is_empty());
    // A program that only reads the file is no obstacle.
    let _backup = Sleeper::after(&rig, "", "exec 3<data/volumes/db/image");
    rig.up(&volume);
}

#[test]
fn a_frozen_filesystem_is_not_left_behind_by_its_unmount() {
    let Some(rig) = Rig::as_root("") else { return };
    let volume = rig.mounted(request("db", "", 8));
    assert!(crate::freeze::freeze(&volume.target, &rig.dir));
    rig.down(&volume);
    assert_eq!(rig.loop_devices(), [""; 0]);
}

#[test]
fn volumes_are_mounted_again_after_the_data_disk_came_back_as_another_device() {
    for (mkfs, options) in [("mkfs.ext4 -q", "loop"), ("mkfs.xfs -q", "loop,nouuid")] {
        let disk = format!("truncate -s 600M disk; {mkfs} disk; mount -o loop disk data");
        let Some(rig) = Rig::as_root(&disk) else { return };
        let thin = with_params(request("xfs", "xfs", 300), &[("thin", "true")]);
        let mut volumes =
            Vec::from([request("ext4", "", 8), thin, request("lun", "block", 1)].map(|it| rig.mounted(it)));
        volumes.push(rig.directory("directory"));
        rig.up(&volumes[3]);
        let files = "ext4/file xfs/file lun directory/file";
        rig.sh(&format!("echo kept | tee {files}; sync {files}; sync -f data"));
        let old_devices = rig.loop_devices();
        let old_files = old_devices.iter().map(|device| device.replace("/dev", "/sys/block") + "/loop/backing_file");
        let old_files: Vec<String> = old_files.collect();

        rig.shut_down("data");
        rig.sh(&format!("umount -l data; cp disk again; mount -o {options} again data; touch xfs/more || :"));
        for volume in &volumes {
            assert!(rig.stats(volume).volume_condition.message.contains("berth volume remount"), "{}", volume.id);
            rig.down(volume);
        }
        let is_stale = |file| std::fs::read_to_string(file).is_ok_and(|path| path.starts_with("/volumes/"));
        wait_until("the old devices go", || !old_files.iter().any(is_stale));
        volumes.iter().for_each(|volume| rig.up(volume));
        assert_eq!(rig.sh(&format!("head -q -c 4 {files}")), "kept".repeat(4));
    }
}

#[test]
fn a_volume_that_was_removed_by_hand_is_unmounted_and_a_stranger_is_not() {
    let Some(rig) = Rig::as_root("") else { return };
    let [gone, emptied] = ["gone", "emptied"].map(|name| rig.mounted(request(name, "", 8)));
    rig.sh("rm -r data/volumes/gone data/volumes/emptied/image; umount emptied; mount -t tmpfs stranger emptied");
    rig.down(&gone);
    rig.down(&emptied);
    assert_eq!(rig.sh("grep \" $PWD/\" /proc/self/mounts | cut -d ' ' -f 1"), "stranger");
}
