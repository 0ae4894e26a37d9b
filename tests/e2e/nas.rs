//! examples/nas, run as its README says.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use crate::harness::*;

#[test]
fn the_example_nas_serves_backs_up_and_restores() {
    isolated(|rig| {
        if read("/proc/self/uid_map").split_whitespace().last() == Some("1") {
            return cannot_run("it needs root, for a server that runs as another user");
        }
        if Command::new("restic").arg("version").output().is_err() {
            return cannot_run("it needs restic on the PATH, which `make test` sees to");
        }
        let password = rig.root.join("password");
        write(&password, "open-sesame");
        let example = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/nas");
        let mut berth = rig.agent("nas").with("", "volumes_dir", example.join("volumes.d"));
        let search = format!("{}:{}", Path::new(BERTH).parent().unwrap().display(), std::env::var("PATH").unwrap());
        let socket = berth.dir.join("run/berth.sock");
        let script = |name: &str, arguments: &[&str]| {
            let mut command = Command::new(example.join(name));
            command.args(arguments).env("PATH", &search).env("BERTH_SOCKET", &socket);
            command.env("RESTIC_PASSWORD_FILE", &password).env("RESTIC_CACHE_DIR", rig.root.join("cache"));
            Running::start(command, b"").expect(0).stdout
        };
        mount_tmpfs(Path::new("/srv"), "1m");
        berth.start();
        script("serve", &["sh", "-c", "echo monday > letter"]);
        assert_eq!(fs::metadata("/srv/share/letter").unwrap().uid(), 1000);

        let inner = format!("{BERTH} exec group:scratch -- printenv BERTH_VOLUME_1");
        let said = berth.ok(&format!("exec group:scratch -- sh -c 'printenv BERTH_VOLUME_1; {inner}'"));
        let mut members: Vec<&str> = said.lines().collect();
        members.sort_unstable();
        assert_eq!(members, ["scratch-1", "scratch-2"]);

        script("backup", &[]);
        let restic = format!("restic --no-cache -p {} -r $BERTH_PATH/share", password.display());
        let dump = format!("exec backups -- sh -c '{restic} dump latest /srv/share-snapshot/letter'");
        assert_eq!(berth.ok(&dump), "monday\n");
        until_equal(|| berth.volumes(), ["backups", "scratch-1", "scratch-2", "share"]);

        let snapshot = berth.ok("schedule run share");
        fs::remove_file("/srv/share/letter").unwrap();
        berth.ok(&format!("exec snapshot:{} -- sh -c 'cp -a $BERTH_PATH/letter /srv/share/'", snapshot.trim()));
        script("backup", &[]);

        berth.ok("shutdown");
        berth.exited();
        berth.start();
        assert_eq!(script("serve", &["cat", "letter"]), "monday\n");
        berth.await_no_problem();
    });
}

#[test]
fn the_example_turns_a_problem_into_an_alert() {
    isolated(|rig| {
        if Command::new("jq").arg("--version").output().is_err() {
            return cannot_run("it needs jq");
        }
        let (mut berth, _san) = rig.usual();
        let sent = rig.root.join("sent");
        write(&sent, "");
        let mut alerts = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/nas/alerts"));
        alerts.args(["sh", "-c", r#"echo "$1|$2|$3|$4" >> "$0""#]).arg(&sent);
        let search = format!("{}:{}", Path::new(BERTH).parent().unwrap().display(), std::env::var("PATH").unwrap());
        alerts.env("PATH", search).env("BERTH_SOCKET", berth.dir.join("run/berth.sock"));
        let alerts = Running::start(alerts, b"");
        berth.create("share");
        berth.hook("files", "echo 'no $(licence)' >&2; exit 1");
        berth.mount("share --for files");
        until(|| read(&sent).starts_with("raised|volume share|problem: ") && read(&sent).contains("no $(licence)"));
        berth.hook("files", "true");
        until(|| read(&sent).contains("cleared|volume share|"));
        berth.stop();
        alerts.finish();
    });
}
