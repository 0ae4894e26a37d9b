//! The state's disk is full or failing, or what is on it cannot be trusted.

mod older;

use std::fs;
use std::process::Command;

use rustix::process::{Resource, Rlimit, prlimit};

use crate::harness::*;

/// Creates volumes with large records until one is turned down. Gives the names that were taken, and the refusal.
fn create_until_refused(berth: &Agent) -> (Vec<String>, String) {
    let mut taken = Vec::new();
    for name in (0..200).map(|number| format!("v{number:03}")) {
        let line = format!("volume create {name} --plugin san --label pad={} --no-wait", "x".repeat(4000));
        let ended = berth.spawn(&line).finish();
        if ended.code != Some(0) {
            assert_eq!(ended.code, Some(1), "{}", ended.stderr);
            return (taken, ended.stderr);
        }
        taken.push(name);
    }
    panic!("the disk never filled");
}

#[test]
fn a_full_disk_refuses_new_work_allows_teardown_and_recovers() {
    isolated(|rig| {
        let san = rig.plugin(Offer::default()).started();
        let mut berth = rig.agent("n1").with_plugin("san", &san);
        let filler = berth.dir.join("state/filler");
        mount_tmpfs(&berth.dir.join("state"), "2m");
        berth.start();
        berth.create("db");
        berth.mount("db --for app");
        fs::write(&filler, vec![0; 4 << 20]).unwrap_err();

        let (mut taken, refusal) = create_until_refused(&berth);
        assert_has(&refusal, "state.db");
        assert_has(&refusal, "space");
        berth.kill();
        berth.start();
        assert_eq!(berth.claims("db"), "app:mounted");
        berth.ok("unmount db --for app");
        berth.ok("volume rm db");

        fs::remove_file(filler).unwrap();
        berth.create("xtra");
        taken.push("xtra".into());
        assert_eq!(berth.volumes(), taken);
        until_equal(|| berth.column("volume ls", "state"), vec!["ready"; taken.len()]);
        assert_eq!(rig.array.lock().volumes.len(), taken.len());
    });
}

#[test]
fn no_call_is_made_while_its_intent_cannot_be_stored() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        let limit_files = |current| prlimit(Some(berth.pid()), Resource::Fsize, Rlimit { current, maximum: None });
        berth.create("db");
        let hold = san.hold(rpc::ATTACH);
        berth.ok("mount db --for app --no-wait");
        hold.wait();
        limit_files(Some(0)).unwrap();
        hold.release();
        berth.await_problem("state.db");
        assert_has(&berth.fails(1, "volume create more --plugin san"), "state.db");
        assert_eq!((&*berth.claims("db"), rig.array.steps()), ("app:pending", rpc::UP[..2].into()));

        limit_files(None).unwrap();
        berth.ok("wait --for app");
        berth.await_no_problem();
        assert_eq!((berth.volumes(), rig.array.count(rpc::CREATE)), (vec!["db".to_owned()], 1));
    });
}

#[test]
fn state_that_cannot_be_trusted_is_refused_untouched_and_a_backup_mends_it() {
    isolated(|rig| {
        let (mut berth, _san) = rig.usual();
        berth.create("ledger");
        let path = berth.mount("ledger --for app");
        berth.stop();
        let (state, file) = (berth.dir.join("state"), berth.dir.join("state/state.db"));
        let (backup, table) = (fs::read(&file).unwrap(), read("/proc/self/mountinfo"));
        let changed = |change: fn(&mut Vec<u8>)| {
            let mut bytes = backup.clone();
            change(&mut bytes);
            Some(bytes)
        };
        for (bytes, reason) in [
            (changed(Vec::clear), "empty"),
            (changed(|bytes| bytes.fill(0)), "not a database"),
            (changed(|bytes| bytes.truncate(2048)), "damaged"),
            (changed(|bytes| misspell(bytes, b"ledger")), "checksum"),
            // The last byte of SQLite's `user_version`.
            (changed(|bytes| bytes[63] = 2), "format 2"),
            (None, "missing"),
        ] {
            bytes.map_or_else(|| fs::remove_file(&file), |bytes| fs::write(&file, bytes)).unwrap();
            let before = files_in(&state);
            for verb in ["check", "run"] {
                let said = berth.offline(verb, 1).stderr;
                assert_has(&said, file.to_str().unwrap());
                assert_has(&said, reason);
            }
            assert!(files_in(&state) == before, "{reason}: the files changed");
        }
        assert_eq!((read("/proc/self/mountinfo"), rig.array.steps()), (table, rpc::UP.into()));

        fs::write(&file, &backup).unwrap();
        berth.start();
        assert_eq!(berth.mount("ledger --for app"), path);
    });
}

fn misspell(bytes: &mut [u8], word: &[u8]) {
    for at in 0..bytes.len() {
        bytes[at] ^= u8::from(bytes[at..].starts_with(word));
    }
}

#[test]
fn check_reads_the_state_beside_an_agent_and_a_second_agent_is_refused() {
    isolated(|rig| {
        let san = rig.plugin(Offer::default()).started();
        let mut berth = rig.agent("n1").with_plugin("san", &san);
        assert_has(&berth.offline("check", 0).stdout, "no state");
        assert!(!berth.dir.join("state").exists());
        berth.start();
        berth.create("db");
        assert_has(&berth.offline("check", 0).stdout, "format 1");
        assert_has(&berth.offline("run", 1).stderr, "state.db is locked");
        berth.mount("db --for app");
    });
}

#[test]
fn with_a_name_prefix_an_appliance_that_lost_its_state_finds_its_data_again() {
    isolated(|rig| {
        let san = rig.plugin(Offer::default()).started();
        let mut berth = rig.agent("n1").with_plugin("san", &san).with("", "name_prefix", "SN4711-").started();
        berth.create("db");
        write(berth.mount("db --for app").join("row"), "kept");
        berth.cut_power(&[&san]);
        let files = files_in(&berth.dir.join("state")).into_keys();
        files.filter(|file| file.to_str().unwrap().contains("state.db")).for_each(|it| fs::remove_file(it).unwrap());
        berth.start();
        assert!(berth.volumes().is_empty());
        berth.create("db");
        assert_eq!(read(berth.mount("db --for app").join("row")), "kept");
        assert_eq!(rig.array.only().name, "SN4711-db");
    });
}

#[test]
fn nothing_is_acknowledged_into_a_state_dir_that_is_gone() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        let (state, away) = (berth.dir.join("state"), berth.dir.join("away"));
        fs::rename(&state, &away).unwrap();
        assert_has(&berth.fails(1, "volume create db --plugin san"), "state.db was removed");
        berth.await_problem("state.db was removed");

        fs::rename(&away, &state).unwrap();
        berth.create("db");
        berth.await_no_problem();

        mount_tmpfs(&state, "1m");
        write(state.join("state.db"), "another");
        assert_has(&berth.fails(1, "volume rm db"), "state.db was replaced");
        assert_eq!(rig.array.steps(), rpc::UP[..1]);
    });
}

/// Has the agent's `fdatasync` fail while the file `always` is in its directory, and once for the file `once`.
fn with_failing_syncs(berth: &mut Agent) {
    const SOURCE: &str = r#"
        #include <errno.h>
        #include <sys/syscall.h>
        #include <unistd.h>
        int fdatasync(int file) {
            if (access(DIR "/always", F_OK) != 0 && unlink(DIR "/once") != 0) return syscall(SYS_fdatasync, file);
            errno = EIO;
            return -1;
        }"#;
    write(berth.dir.join("sync.c"), &format!("#define DIR {:?}\n{SOURCE}", berth.dir));
    let mut compile = Command::new("cc");
    compile.args(["-shared", "-fPIC", "-o", "sync.so", "sync.c"]).current_dir(&berth.dir);
    assert!(compile.status().unwrap().success());
    berth.env.insert("LD_PRELOAD".into(), berth.dir.join("sync.so").display().to_string());
}

#[test]
fn a_commit_whose_sync_failed_is_made_void_or_called_doubtful() {
    isolated(|rig| {
        let san = rig.plugin(Offer::default()).started();
        let mut berth = rig.agent("n1").with_plugin("san", &san).with("local", "enabled", false);
        with_failing_syncs(&mut berth);
        berth.start();
        berth.create("db");
        for (switch, answer) in [("once", "nothing was changed"), ("always", "may still be carried out")] {
            write(berth.dir.join(switch), "");
            assert_has(&berth.fails(1, "volume rm db"), answer);
            berth.kill();
            let _unless_it_is_spent = fs::remove_file(berth.dir.join(switch));
            berth.start();
            // Only a power cut could bring the doubtful one back.
            assert_eq!(berth.volume("db")["state"], "ready");
            berth.ok(&format!("volume update db --label failed={switch}"));
        }
        assert_eq!(rig.array.steps(), rpc::UP[..1]);
    });
}
