//! Volumes and consumers that files declare, and what SIGHUP makes of a change to those files or to the config.

use std::fs;
use std::path::PathBuf;

use crate::harness::*;

const DB: &str = "[volumes.db]\nplugin = 'san'\nsharing = 'all'\n";
const APP: &str = "[consumers.app]\nmounts = ['db']\n";

#[test]
fn an_appliance_boots_into_its_volumes_whichever_of_plugin_and_secret_comes_late() {
    isolated(|rig| {
        let san = rig.plugin(Offer::default());
        let mut berth = rig.agent("n1").with_plugin("san", &san);
        berth.declare("db.toml", &format!("{DB}secrets = {{ password = 'login' }}\n"));
        berth.declare("app.toml", APP);
        berth.start();
        let waiting = berth.spawn("wait --for app");
        berth.await_problem("login");
        berth.set_secret("login", "correct-horse");
        until_equal(|| berth.volumes(), ["db"]);
        san.start();
        waiting.expect(0);
        berth.await_no_problem();

        berth.stop();
        berth.start();
        berth.ok("wait --for app");
        assert_eq!(rig.array.steps(), rpc::UP);
    });
}

#[test]
fn a_reload_releases_only_what_the_files_declared_and_no_longer_do() {
    isolated(|rig| {
        let ((berth, _san), at) = (rig.usual(), rig.root.join("srv"));
        berth.declare("db.toml", DB);
        berth.declare("app.toml", APP);
        berth.reload();
        write(PathBuf::from(berth.ok("wait --for app").trim_end()).join("row"), "kept");
        berth.mount("db --for by-hand");

        berth.declare(
            "app.toml",
            &format!("[consumers.app]\nmounts = [{{ source = 'db', at = {at:?}, read_only = true }}]"),
        );
        berth.reload();
        until(|| at.join("row").exists());
        assert_read_only(&at);

        ["app.toml", "db.toml"].iter().for_each(|name| berth.declare(name, ""));
        berth.reload();
        berth.await_claims("db", "by-hand:mounted");
        assert_eq!((rig.array.steps(), mounts_under(&at).len()), (rpc::UP.into(), 0));
    });
}

#[test]
fn files_that_are_broken_or_out_of_reach_release_nothing_even_at_a_start() {
    isolated(|rig| {
        let (mut berth, _san) = rig.usual();
        berth.declare("all.toml", &format!("{DB}{APP}"));
        berth.reload();
        berth.ok("wait --for app");
        berth.declare("all.toml", &format!("{DB}sise = 1\n"));
        berth.stop();
        berth.start();
        berth.await_problem("all.toml:4");
        assert_eq!(berth.claims("db"), "app:mounted");

        berth.declare("all.toml", &DB.replace("all", "none"));
        berth.reload();
        berth.await_problem("sharing");
        assert_eq!(berth.claims("db"), "app:mounted");
        berth.declare("late.toml", &APP.replace("app", "late"));
        berth.reload();
        berth.await_claims("db", "app:mounted late:mounted");

        berth.stop();
        fs::remove_dir_all(berth.dir.join("volumes.d")).unwrap();
        berth.start();
        berth.ok("volume stats db");
        assert_eq!((&*berth.claims("db"), rig.array.steps()), ("app:mounted late:mounted", rpc::UP.into()));
    });
}

#[test]
fn a_declared_claim_waits_its_turn_and_outlasts_a_refusal() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        berth.create("db");
        berth.mount("db --for holder");
        berth.declare("app.toml", APP);
        berth.reload();
        until_equal(|| berth.queue(), "app");
        berth.ok("unmount --for holder");
        berth.await_claims("db", "app:mounted");

        berth.declare("new.toml", &format!("{DB}{APP}").replace("db", "new").replace("app", "late"));
        san.fail(rpc::STAGE, 1, Code::INVALID_ARGUMENT, "no such filesystem");
        berth.reload();
        berth.await_problem("no such filesystem");
        assert_eq!(berth.claims("new"), "late:failed");
        berth.reload();
        berth.await_claims("new", "late:mounted");
    });
}

#[test]
fn apply_shows_its_plan_and_takes_all_of_its_files_or_none() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        let apply = |code, first: &str, second: &str, flags: &str| {
            let files = ["first.toml", "second.toml"].map(|name| rig.root.join(name));
            files.iter().zip([first, second]).for_each(|(file, text)| write(file, text));
            berth.spawn(&format!("apply {} {} {flags}", files[0].display(), files[1].display())).expect(code)
        };
        assert_has(&apply(2, DB, "[consumers.app]\nmount = []", "").stderr, "second.toml:2");
        assert_has(&apply(1, DB, "[volumes.far]\nplugin = 'absent'", "").stderr, "absent");
        let plan = apply(0, DB, APP, "--dry-run").stdout;
        assert!(plan.contains("db") && plan.contains("app") && berth.volumes().is_empty(), "{plan}");

        apply(0, DB, APP, "");
        assert_eq!(berth.claims("db"), "app:mounted");
        apply(0, &format!("{DB}size = '2GiB'\nlabels = {{ tier = 'gold' }}\nmutable_params = {{ iops = 5 }}"), "", "");
        apply(0, &format!("{DB}size = '1GiB'"), "", "");
        berth.reload();
        let (shown, volume) = (berth.volume("db"), rig.array.only());
        assert_eq!(
            (volume.node_size, &*volume.mutable["iops"], &shown["labels"]["tier"]),
            (2 << 30, "5", &json!("gold"))
        );
        assert_eq!((&*berth.claims("db"), rig.array.steps()), ("app:mounted", rpc::UP.into()));
    });
}

#[test]
fn a_plugin_is_added_and_moved_by_a_reload_under_a_name_of_our_choosing() {
    isolated(|rig| {
        let mut berth = rig.agent("n1").started();
        let [first, second] = [(); 2].map(|()| rig.plugin(Offer::default()).started());
        berth.set("plugins.san", "socket", &first.socket);
        berth.reload();
        until_equal(|| berth.column("plugin ls", "name"), ["local", "san"]);
        berth.create("db");
        berth.mount("db --for app");
        assert_eq!(berth.json("plugin inspect san")["driver"], "strict.berth.test");

        first.stop();
        berth.set("plugins.san", "socket", &second.socket);
        berth.reload();
        berth.ok("unmount --for app");
        berth.ok("volume rm db");
        rig.assert_clean();
    });
}

#[test]
fn a_plugin_that_leaves_the_config_keeps_its_mounts_and_is_missed() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        berth.create("db");
        berth.mount("db --for app");
        let config = berth.dir.join("berth.toml");
        write(&config, &read(&config).replace("[plugins.san]", "[plugins.renamed]"));
        berth.signal(rustix::process::Signal::HUP);
        berth.await_problem("it has volumes, and is not in the config");
        berth.await_claims("db", "app:mounted");
        berth.reload();
        berth.await_no_problem();
    });
}

#[test]
fn a_config_with_an_error_changes_nothing_and_shows_until_it_is_mended() {
    isolated(|rig| {
        let (mut berth, _san) = rig.usual();
        write(berth.dir.join("berth.toml"), "[plugins.san]\nsoket = '/nowhere'\n");
        berth.signal(rustix::process::Signal::HUP);
        berth.await_problem("did you mean socket");
        berth.create("db");
        berth.reload();
        berth.await_no_problem();

        berth.set("", "state_dir", rig.root.join("elsewhere"));
        berth.reload();
        berth.await_problem("restarted");
        berth.mount("db --for app");
        assert!(!rig.root.join("elsewhere").exists());
    });
}
