//! The built-in plugin's data and etcd's records, as the first release of format 1 wrote them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::HOME;
use crate::harness::*;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// An agent on the fixture's disks, not started yet.
fn unpack(rig: &Rig, fixture: &Path) -> Option<Agent> {
    if fs::File::options().write(true).open("/dev/loop-control").is_err() {
        cannot_run("it needs root and loop devices");
        return None;
    }
    mount_tmpfs(Path::new(HOME), "1m");
    // The rig lets go of the loop devices of the images in its own directory.
    let berth = rig.agent_in(&Path::new(HOME).join("nas"));
    let berth = berth.with("", "state_dir", rig.root.join("state")).with("local", "dir", rig.root.join("data"));
    let mut tar = Command::new("tar");
    assert!(tar.arg("-xzf").arg(fixture.join("disks.tar.gz")).current_dir(&rig.root).status().unwrap().success());
    berth.offline("check", 0);
    Some(berth)
}

fn assert_all_can_be_removed(rig: &Rig, berth: &Agent, snapshots: &[&str]) {
    berth.await_no_problem();
    berth.ok("unmount --for app");
    snapshots.iter().for_each(|name| drop(berth.ok(&format!("snapshot rm {name}"))));
    berth.volumes().iter().for_each(|name| drop(berth.ok(&format!("volume rm {name}"))));
    let left = files_in(&rig.root.join("data")).into_keys();
    assert_eq!(Vec::from_iter(left.filter(|file| file.ends_with("record.json"))), [] as [PathBuf; 0]);
}

#[test]
fn this_build_carries_on_from_the_built_in_plugins_data_of_format_1() {
    isolated(|rig| {
        let Some(mut berth) = unpack(rig, &fixture("format-1-local")) else { return };
        berth.start();
        assert_eq!(berth.volumes(), ["db", "lun", "tree"]);
        berth.ok("wait --for app");
        for (name, flags) in [("db2", "nightly"), ("tree2", "both.tree"), ("lun2", "both.lun --block")] {
            berth.ok(&format!("volume create {name} --from-snapshot {flags}"));
        }
        for (name, row) in [("db", "db\n"), ("db2", "db\n"), ("tree", "tree\n"), ("tree2", "tree\n")] {
            assert_eq!(read(berth.mount(&format!("{name} --for app")).join("row")), row);
        }
        for name in ["lun", "lun2"] {
            assert!(read(berth.mount(&format!("{name} --for app"))).starts_with("lun\n"));
        }
        assert_all_can_be_removed(rig, &berth, &["nightly", "both"]);
    });
}

#[cfg(feature = "cluster")]
#[test]
fn this_build_carries_on_from_etcds_records_of_format_1() {
    use std::os::unix::fs::PermissionsExt;

    use crate::etcd::{Etcd, http};

    fn base64(text: &str) -> String {
        Running::start(Command::new("base64"), text.as_bytes()).expect(0).stdout.replace('\n', "")
    }

    isolated(|rig| {
        let fixture = fixture("format-1-etcd");
        let Some(mut berth) = crate::cluster::has_etcd().then(|| unpack(rig, &fixture)).flatten() else { return };
        let (etcd, key) = (Etcd::start(1), rig.root.join("key"));
        for (key, value) in read(fixture.join("etcd.txt")).lines().map(|line| line.split_once(' ').unwrap()) {
            let put = json!({"key": base64(key), "value": base64(value)});
            http(&etcd.addresses()[0], "POST /v3/kv/put", &put.to_string()).unwrap();
        }
        write(&key, &format!("{:064}\n", 7));
        fs::set_permissions(&key, fs::Permissions::from_mode(0o600)).unwrap();
        berth.set("cluster", "etcd", etcd.addresses());
        berth.set("cluster", "prefix", "/berth");
        berth.set("cluster", "secret_key_file", &key);
        berth.start();

        // The volume's secret is sealed in etcd, and nothing is mounted without it.
        assert_eq!(read(Path::new(berth.ok("wait --for app").trim_end()).join("row")), "db\n");
        assert_eq!((&berth.volume("db")["labels"], &*berth.queue()), (&json!({"tier": "gold"}), "standby"));
        berth.ok("unmount --for app");
        berth.ok("wait --for standby");
        berth.ok("unmount --for standby");
        berth.ok("volume create copy --from-snapshot nightly");
        assert_eq!(read(berth.mount("copy --for app").join("row")), "db\n");
        assert_all_can_be_removed(rig, &berth, &["nightly"]);
    });
}
