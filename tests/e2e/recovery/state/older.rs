//! Records that are older than the machine: a backup that was put back, or a state disk that is absent.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::harness::*;

fn copy(from: &Path, to: &Path) {
    assert!(Command::new("cp").arg("-a").args([from, to]).status().unwrap().success());
}

fn back_up(berth: &mut Agent) {
    berth.stop();
    copy(&berth.dir.join("state"), &berth.dir.join("backup"));
    berth.start();
}

fn lose_state(berth: &Agent) {
    fs::remove_dir_all(berth.dir.join("state")).unwrap();
}

fn put_back(berth: &Agent) {
    lose_state(berth);
    copy(&berth.dir.join("backup"), &berth.dir.join("state"));
}

/// Both `check` and `run` refuse with this reason and the command that ends it, and touch nothing.
#[track_caller]
fn assert_refused(berth: &Agent, reason: &str) {
    let state = berth.dir.join("state");
    let look = || (state.exists().then(|| files_in(&state)), read("/proc/self/mountinfo"));
    let before = look();
    for verb in ["check", "run"] {
        let said = berth.offline(verb, 1).stderr;
        assert_has(&said, reason);
        assert_has(&said, &format!("`berth state accept --config {}/berth.toml`", berth.dir.display()));
    }
    assert!(look() == before, "something was touched");
}

fn accept(berth: &mut Agent) -> String {
    let said = berth.offline("state accept", 0).stdout;
    berth.offline("check", 0);
    berth.start();
    said
}

/// Gives its external id.
fn create_local(berth: &Agent, name: &str) -> String {
    berth.ok(&format!("volume create {name} --size 8MiB"));
    berth.volume(name)["external_id"].as_str().unwrap().into()
}

#[test]
fn a_backup_beside_live_mounts_is_refused_and_once_accepted_their_claims_hold() {
    isolated(|rig| {
        let (mut berth, _san) = rig.usual();
        berth.create("known");
        berth.create("reused");
        back_up(&mut berth);
        berth.ok("volume rm reused");
        berth.create("reused");
        let at = format!("reused --for web --at {}/www", rig.root.display());
        let paths = [berth.mount("known --for app"), berth.mount(&at)];
        paths.iter().for_each(|path| write(path.join("row"), "kept"));
        berth.stop();
        put_back(&berth);
        let (steps, table) = (rig.array.steps(), read("/proc/self/mountinfo"));
        paths.iter().for_each(|path| assert_refused(&berth, path.to_str().unwrap()));

        let said = accept(&mut berth);
        assert_has(&said, "claims:\n  known\n  reused\n");
        assert_has(&said, "a mounted volume:\n  reused (");
        assert_has(&berth.fails(1, "volume rm known"), "claimed by app");
        assert_has(&berth.fails(1, "volume rm reused"), "claimed by web");
        assert_eq!([berth.claims("known"), berth.claims("reused")], ["app:mounted", "web:mounted"]);
        assert_eq!((rig.array.steps(), read("/proc/self/mountinfo")), (steps, table));
        for line in ["unmount --for app", "unmount --for web", "volume rm known", "volume rm reused"] {
            berth.ok(line);
        }
        rig.assert_clean();
    });
}

#[test]
fn an_empty_state_beside_live_mounts_is_refused_and_once_accepted_their_claims_hold() {
    isolated(|rig| {
        let (mut berth, _san) = rig.usual();
        berth.create("db");
        berth.mount("db --for app");
        berth.kill();
        lose_state(&berth);
        assert_refused(&berth, "holds no records");
        accept(&mut berth);
        assert_has(&berth.fails(1, "volume rm db"), "claimed by app");
        berth.ok("unmount --for app");
        berth.ok("volume rm db");
        rig.assert_clean();
    });
}

#[test]
fn mounts_of_which_no_record_is_left_must_go_before_a_state_is_accepted() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        berth.create("db");
        back_up(&mut berth);
        let path = berth.mount("db --for app");
        berth.stop();
        put_back(&berth);
        // As after a release that keeps no copies.
        fs::remove_dir_all(berth.dir.join("run/records")).unwrap();
        assert_refused(&berth, path.to_str().unwrap());
        assert_has(&berth.offline("state accept", 1).stderr, &format!("umount {}", path.display()));
        san.lose_mounts();
        drop_mounts(&path);
        berth.start();
    });
}

#[test]
fn a_backup_is_refused_within_a_boot_although_nothing_is_mounted() {
    isolated(|rig| {
        let (mut berth, _san) = rig.usual();
        back_up(&mut berth);
        berth.create("later");
        assert_has(&berth.offline("state accept", 1).stderr, "Stop that one");
        berth.stop();
        copy(&berth.dir.join("state"), &berth.dir.join("latest"));
        put_back(&berth);
        assert_refused(&berth, "later changes");
        accept(&mut berth);
        assert_eq!((berth.volumes().len(), rig.array.lock().volumes.len()), (0, 1));

        // What was the latest state is now the outdated one.
        berth.stop();
        lose_state(&berth);
        copy(&berth.dir.join("latest"), &berth.dir.join("state"));
        assert_refused(&berth, "later changes");
    });
}

#[test]
fn a_deletion_in_an_accepted_backup_spares_what_was_made_again_since() {
    isolated(|rig| {
        let mut berth = rig.agent("n1").with("", "name_prefix", "SN1-").started();
        berth.ok("volume create db --size 8MiB");
        berth.stop();
        berth.set("local", "enabled", false);
        berth.start();
        berth.ok("volume rm db --no-wait");
        berth.set("local", "enabled", true);
        back_up(&mut berth);
        until(|| berth.volumes().is_empty());
        let id = create_local(&berth, "db");
        write(berth.mount("db --for app").join("row"), "kept");
        berth.ok("unmount --for app");
        berth.stop();
        put_back(&berth);

        assert_has(&accept(&mut berth), &format!("  db ({id})\n"));
        create_local(&berth, "db");
        assert_eq!(read(berth.mount("db --for app").join("row")), "kept");
    });
}

#[test]
fn after_a_reboot_the_data_directory_tells_an_older_backup() {
    isolated(|rig| {
        let mut berth = rig.agent("n1").started();
        let gone = create_local(&berth, "gone");
        back_up(&mut berth);
        berth.ok("volume rm gone");
        let later = create_local(&berth, "later");
        write(berth.mount("later --for app").join("row"), "kept");
        berth.ok("unmount --for app");
        berth.cut_power(&[]);
        put_back(&berth);
        assert_refused(&berth, &format!("do not know ({later}), and lacks volumes that these have ({gone})"));

        let said = accept(&mut berth);
        assert_has(&said, &format!("--external-id ID`:\n  {later}\n"));
        berth.ok("volume rm gone");
        berth.ok(&format!("volume register later --plugin local --external-id {later}"));
        assert_eq!(read(berth.mount("later --for app").join("row")), "kept");
    });
}

#[test]
fn a_manifest_gets_no_empty_volume_while_the_state_disk_is_absent() {
    isolated(|rig| {
        let mut berth = rig.agent("n1");
        let manifest = |keys: &str| format!("[volumes.db]\n{keys}\n[consumers.app]\nmounts = [{{ source = 'db' }}]");
        berth.declare("db.toml", &manifest("size = '8MiB'"));
        berth.start();
        let path = Path::new(berth.ok("wait --for app").trim_end()).join("row");
        write(&path, "kept");
        let id = berth.volume("db")["external_id"].as_str().unwrap().to_owned();
        berth.cut_power(&[]);
        fs::rename(berth.dir.join("state"), berth.dir.join("backup")).unwrap();
        assert_refused(&berth, &id);

        berth.declare("db.toml", &manifest(&format!("external_id = '{id}'")));
        assert_has(&accept(&mut berth), "NEW, EMPTY");
        berth.ok("wait --for app");
        assert_eq!(read(&path), "kept");
    });
}

#[test]
fn an_absent_state_disk_is_noticed_although_every_volume_is_with_another_plugin() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        berth.create("db");
        until(|| fs::metadata(berth.dir.join("state-data/count")).is_ok_and(|count| count.len() > 0));
        berth.cut_power(&[&san]);
        lose_state(&berth);
        assert_refused(&berth, "holds no records");
        assert_has(&accept(&mut berth), "volume ls --external");
    });
}

#[test]
fn a_data_disk_that_comes_late_is_compared_before_its_first_call() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        let (data, away) = (berth.dir.join("state-data"), berth.dir.join("away"));
        let first = create_local(&berth, "first");
        back_up(&mut berth);
        let later = create_local(&berth, "later");
        berth.cut_power(&[&san]);
        put_back(&berth);
        fs::rename(&data, &away).unwrap();
        berth.start();
        berth.await_problem("is the data disk mounted");
        berth.ok("volume rm first --no-wait");
        // No amount of other work lets the old records catch up.
        (0..5).for_each(|number| berth.create(&format!("other{number}")));
        fs::rename(&away, &data).unwrap();
        assert_has(&berth.await_problem("berth state accept"), &later);
        berth.stop();
        assert_refused(&berth, &later);
        assert!(data.join("volumes").join(first).exists());
    });
}

#[test]
fn a_hung_data_disk_holds_up_no_other_plugin() {
    isolated(|rig| {
        if !Fuse::is_available() {
            return;
        }
        let (san, data) = (rig.plugin(Offer::default()).started(), rig.root.join("disk"));
        fs::create_dir(&data).unwrap();
        let mut berth = rig.agent("n1").with_plugin("san", &san).with("local", "dir", &data);
        let disk = Fuse::mount(&data);
        disk.hang();
        berth.start();
        berth.create("db");
        berth.mount("db --for app");
        assert!(disk.swallowed() > 0);
    });
}

#[test]
fn no_command_is_needed_where_nothing_is_outdated() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        let data = berth.dir.join("state-data");
        create_local(&berth, "left");
        berth.ok("volume deregister left");
        create_local(&berth, "db");
        berth.mount("db --for app");

        // A backup that is current, though the agent has run since.
        back_up(&mut berth);
        berth.stop();
        put_back(&berth);
        assert_has(&berth.offline("state accept", 0).stdout, "Nothing was changed");
        berth.start();

        // A move to another disk.
        berth.stop();
        mount_tmpfs(&rig.root.join("ssd"), "4m");
        copy(&berth.dir.join("state"), &rig.root.join("ssd/state"));
        berth.set("", "state_dir", rig.root.join("ssd/state"));
        berth.set("local", "dir", &data);
        berth.start();
        assert_eq!(berth.claims("db"), "app:mounted");

        // A factory reset, without a reboot and with one.
        for reboots in [false, true] {
            if reboots {
                berth.cut_power(&[&san]);
            } else {
                berth.ok("shutdown");
                berth.exited();
            }
            [&rig.root.join("ssd/state"), &data].iter().for_each(|dir| fs::remove_dir_all(dir).unwrap());
            berth.start();
            assert!(berth.volumes().is_empty());
            create_local(&berth, "db");
        }
    });
}

#[test]
fn the_commits_of_other_plugins_leave_the_data_disk_alone() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        let count = berth.dir.join("state-data/count");
        until(|| count.exists());
        fs::remove_file(&count).unwrap();
        berth.create("remote");
        berth.mount("remote --for app");
        assert!(!count.exists());
        create_local(&berth, "db");
        until(|| count.exists());
    });
}

#[test]
fn a_damaged_log_is_refused_until_the_loss_is_accepted() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        berth.create("saved");
        back_up(&mut berth);
        berth.create("lost");
        berth.cut_power(&[&san]);
        let log = berth.dir.join("state/state.db-wal");
        let mut bytes = fs::read(&log).unwrap();
        bytes[100] ^= 1;
        fs::write(&log, bytes).unwrap();
        assert_refused(&berth, "state.db-wal is damaged");
        accept(&mut berth);
        assert_eq!(berth.volumes(), ["saved"]);
    });
}
