//! The built-in plugin through the agent, on real loop devices.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::freeze::{freeze, is_ours, thaw};
use crate::harness::*;

const MIB: u64 = 1 << 20;

/// A running agent whose data directory is `data` in the rig, on a disk of this size that has no reflinks.
fn appliance(rig: &Rig, disk_size: &str) -> Option<Agent> {
    if File::options().write(true).open("/dev/loop-control").is_err() {
        cannot_run("it needs root and loop devices");
        return None;
    }
    sh(&rig.root, &format!("mkdir data; mount -t tmpfs -o size={disk_size} disk data"));
    Some(rig.agent("n1").with("local", "dir", rig.root.join("data")).started())
}

fn try_sh(dir: &Path, script: &str) -> Result<(), String> {
    let script = format!("PATH=$PATH:/usr/sbin:/sbin; {script}");
    let output = Command::new("sh").args(["-ec", &script]).current_dir(dir).output().unwrap();
    output.status.success().then_some(()).ok_or_else(|| String::from_utf8_lossy(&output.stderr).into())
}

#[track_caller]
fn sh(dir: &Path, script: &str) {
    assert_eq!(try_sh(dir, script), Ok(()), "{script}");
}

fn filesystem_bytes(path: &Path) -> u64 {
    rustix::fs::statvfs(path).map(|found| found.f_blocks * found.f_frsize).unwrap()
}

fn image(rig: &Rig, berth: &Agent, volume: &str) -> PathBuf {
    rig.root.join("data/volumes").join(berth.volume(volume)["external_id"].as_str().unwrap()).join("image")
}

/// Holds up whoever opens a file, as a stalled disk would, until it is dropped.
struct Lease(File);

impl Lease {
    fn on(path: &Path) -> Lease {
        let lease = Lease(File::open(path).unwrap());
        // With no owner, the kernel sends no signal when somebody waits.
        assert_eq!([lease.control(libc::F_SETLEASE, libc::F_WRLCK), lease.control(libc::F_SETOWN, 0)], [0, 0]);
        lease
    }

    fn is_wanted(&self) -> bool {
        self.control(libc::F_GETLEASE, 0) != libc::F_WRLCK
    }

    fn control(&self, command: i32, argument: i32) -> i32 {
        // SAFETY: the descriptor is open, and these commands take a number.
        unsafe { libc::fcntl(self.0.as_raw_fd(), command, argument) }
    }
}

/// A filesystem that is left frozen keeps its loop device, even when its namespace has gone.
struct ThawAtEnd<'a> {
    point: &'a Path,
    root: &'a Path,
}

impl Drop for ThawAtEnd<'_> {
    fn drop(&mut self) {
        if is_ours(self.point, self.root) {
            thaw(self.point, self.root);
        }
    }
}

#[test]
fn the_largest_volume_on_offer_can_be_made_and_filled() {
    isolated(|rig| {
        let Some(berth) = appliance(rig, "64m") else { return };
        let largest = berth.json("plugin capacity local")["max_volume_bytes"].as_u64().unwrap();
        assert!(largest > 40 * MIB);
        berth.ok(&format!("volume create db --size {largest} --param owner=12:34 --param mode=0750"));
        assert_has(&berth.fails(1, "volume create more --size 8MiB"), "not enough space on the data disk");
        assert_has(&berth.fails(1, "volume expand db --size 1GiB"), "kept in reserve");

        // Somebody else takes the reserve too.
        let path = berth.mount("db --for app");
        sh(&rig.root, "cat /dev/zero >data/filler || :");
        assert_has(&try_sh(&path, "cat /dev/urandom >file").unwrap_err(), "No space left");
        sh(&path, "sync file");
        assert_has(&berth.fails(1, "snapshot create db nightly"), "not enough space");
        assert_eq!(berth.json("volume stats db")["abnormal"], false);
        let top = path.metadata().unwrap();
        assert_eq!((top.uid(), top.gid(), top.mode() & 0o7777), (12, 34, 0o750));
        berth.ok("unmount --for app");
        berth.ok("volume rm db");
    });
}

#[test]
fn a_thin_volume_that_outgrows_the_disk_says_so_and_recovers() {
    isolated(|rig| {
        let Some(berth) = appliance(rig, "128m") else { return };
        for kind in ["ext4", "xfs"] {
            berth.ok(&format!("volume create {kind} --size 1GiB --fs-type {kind} --param thin=true"));
            let path = berth.mount(&format!("{kind} --for app"));
            sh(&path, "echo kept >early; sync -f early");
            sh(&rig.root, "cat /dev/zero >data/filler || :");
            assert!(try_sh(&path, "dd if=/dev/urandom of=late bs=1M count=8 conv=fsync").is_err());
            let stats = berth.json(&format!("volume stats {kind}"));
            assert_eq!(stats["abnormal"], true, "{stats}");
            assert_has(stats["condition"].as_str().unwrap(), "data disk");

            fs::remove_file(rig.root.join("data/filler")).unwrap();
            berth.ok(&format!("volume remount {kind}"));
            assert_eq!(read(path.join("early")), "kept\n");
            sh(&path, "dd if=/dev/urandom of=late bs=1M count=8 conv=fsync");
            assert_eq!(berth.json(&format!("volume stats {kind}"))["abnormal"], false);
            berth.ok("unmount --for app");
            berth.ok(&format!("volume rm {kind}"));
        }
    });
}

#[test]
fn filesystems_grow_in_use_or_at_the_next_mount() {
    isolated(|rig| {
        let Some(berth) = appliance(rig, "512m") else { return };
        for kind in ["ext4", "xfs"] {
            berth.ok(&format!("volume create {kind} --size 300MiB --fs-type {kind} --param thin=true"));
            let path = berth.mount(&format!("{kind} --for app"));
            write(path.join("row"), "kept");
            let ended = berth.spawn(&format!("volume expand {kind} --size 600MiB")).finish();
            if ended.code != Some(0) {
                assert_eq!((kind, ended.code), ("ext4", Some(1)), "{}", ended.stderr);
                assert_has(&ended.stderr, "CAP_SYS_RESOURCE");
                berth.ok("volume remount ext4");
            }
            assert!(filesystem_bytes(&path) > 450 * MIB, "{kind}");

            berth.ok("unmount --for app");
            berth.ok(&format!("volume expand {kind} --size 900MiB"));
            berth.mount(&format!("{kind} --for app"));
            assert!(filesystem_bytes(&path) > 750 * MIB, "{kind}");
            assert_eq!((read(path.join("row")), &berth.volume(kind)["error"]), ("kept".into(), &Value::Null));
        }
    });
}

#[test]
fn a_small_ext4_keeps_its_files_when_it_grows_thousands_of_times_over() {
    isolated(|rig| {
        let Some(berth) = appliance(rig, "512m") else { return };
        berth.ok("volume create db --size 8MiB --param thin=true");
        write(berth.mount("db --for app").join("row"), "kept");
        berth.ok("unmount --for app");
        berth.ok("volume expand db --size 20GiB");
        let path = berth.mount("db --for app");
        assert!(filesystem_bytes(&path) > 16_000 * MIB);
        assert_eq!(read(path.join("row")), "kept");
    });
}

#[test]
fn a_preallocated_volume_mounts_on_a_full_disk_whatever_it_is_owed() {
    isolated(|rig| {
        let Some(berth) = appliance(rig, "128m") else { return };
        berth.ok("volume create db --size 16MiB --param owner=5");
        berth.ok("volume expand db --size 48MiB");
        sh(&rig.root, "cat /dev/zero >data/filler || :");
        let path = berth.mount("db --for app");
        assert_eq!(path.metadata().unwrap().uid(), 5);
        assert!(filesystem_bytes(&path) > 24 * MIB);
    });
}

#[test]
fn no_claim_is_mounted_inside_the_data_directory() {
    isolated(|rig| {
        let Some(berth) = appliance(rig, "64m") else { return };
        berth.ok("volume create db --size 8MiB");
        let inside = rig.root.join("data/scratch");
        assert_has(&berth.fails(1, &format!("mount db --for app --at {}", inside.display())), "overlaps");
    });
}

#[test]
fn a_block_device_grows_under_its_user_and_comes_back_after_a_crash() {
    isolated(|rig| {
        let Some(mut berth) = appliance(rig, "64m") else { return };
        berth.ok("volume create lun --size 1MiB --block");
        let path = berth.mount("lun --for target");
        let device = File::open(&path).unwrap();
        write(&path, "kept");
        berth.kill();
        berth.start();
        berth.ok("volume expand lun --size 3MiB");
        let content = std::io::read_to_string(device).unwrap();
        assert_eq!((content.len() as u64, &content[..4]), (3 * MIB, "kept"));

        berth.ok("unmount --for target");
        berth.ok("volume rm lun");
        assert_eq!(mounts_under(&berth.dir), [] as [PathBuf; 0]);
    });
}

#[test]
fn a_boot_without_the_data_disk_waits_for_it() {
    isolated(|rig| {
        let Some(mut berth) = appliance(rig, "64m") else { return };
        berth.ok("volume create db --size 8MiB");
        let path = berth.mount("db --for app");
        write(path.join("row"), "kept");
        berth.cut_power(&[]);
        sh(&rig.root, "mount -t tmpfs empty data");
        berth.start();
        until(|| berth.ok("status").contains("is the data disk mounted?"));
        berth.fails(4, "volume create new --size 8MiB --timeout 300ms");
        assert_eq!(berth.claims("db"), "app:pending");
        assert_eq!(fs::read_dir(rig.root.join("data")).unwrap().count(), 0);

        sh(&rig.root, "umount -l data");
        berth.ok("wait --for app");
        assert_eq!(read(path.join("row")), "kept");
        berth.mount("new --for app");
    });
}

/// The copy of a group stalls at its second volume, with the first one frozen.
#[test]
fn an_agent_that_ends_during_a_snapshot_leaves_nothing_frozen_and_finishes_it_later() {
    isolated(|rig| {
        let Some(mut berth) = appliance(rig, "128m") else { return };
        berth.ok("volume create busy --size 8MiB");
        berth.ok("volume create idle --size 8MiB");
        let (path, stalling) = (berth.mount("busy --for app"), image(rig, &berth, "idle"));
        let _thaw = ThawAtEnd { point: &path, root: &rig.root };
        let is_thawed = || freeze(&path, &rig.root) && thaw(&path, &rig.root);
        for (name, crashes) in [("stopped", false), ("crashed", true)] {
            write(path.join("row"), name);
            let lease = Lease::on(&stalling);
            berth.ok(&format!("snapshot create-group {name} busy idle --no-wait"));
            until(|| lease.is_wanted());
            assert!(!is_thawed());
            if crashes {
                berth.kill()
            } else {
                berth.stop()
            }
            assert_eq!(is_thawed(), !crashes);

            drop(lease);
            berth.start();
            berth.ok(&format!("snapshot create-group {name} busy idle"));
            assert!(is_thawed());
            berth.ok(&format!("volume create {name} --from-snapshot {name}.busy"));
            assert_eq!(read(berth.mount(&format!("{name} --for app")).join("row")), name);
            assert_eq!(fs::read_dir(rig.root.join("data/scratch")).unwrap().count(), 0);
        }
    });
}

#[test]
fn volumes_are_adopted_again_after_the_state_is_lost() {
    isolated(|rig| {
        let Some(mut berth) = appliance(rig, "64m") else { return };
        berth.ok("volume create db --size 8MiB");
        write(berth.mount("db --for app").join("row"), "kept");
        berth.cut_power(&[]);
        fs::remove_dir_all(berth.dir.join("state")).unwrap();
        berth.offline("state accept", 0);
        berth.start();
        let found = berth.column("volume ls --external --plugin local", "external_id");
        berth.ok(&format!("volume register again --plugin local --external-id {}", found[0]));
        assert_eq!(read(berth.mount("again --for app").join("row")), "kept");
    });
}
