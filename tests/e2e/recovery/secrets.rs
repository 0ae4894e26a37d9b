//! Secrets reach the plugin, every time, and nothing else.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::harness::*;

const VALUE: &str = "correct-horse-battery";
const FLAG_VALUE: &str = "staple-in-a-flag";

#[test]
fn secrets_reach_every_call_after_a_restart_and_no_output_log_or_file() {
    isolated(|rig| {
        let (mut berth, san) = rig.start(Offer::default().and(&[ControllerCan::GET_SNAPSHOT], &[]));
        berth.set_secret("login", &format!("{VALUE}\n"));
        rig.array.expect_secret("password", VALUE);
        let (flags, mut said) = (format!("--secret password=login --mount-flag pass={FLAG_VALUE}"), String::new());
        let mut run = |berth: &Agent, code, line: &str| {
            let ended = berth.spawn(line).expect(code);
            said += &(ended.stdout + &ended.stderr);
        };
        // Plugins echo what they were sent, and a refused create is stored with its reason.
        let echo = format!("mount -o pass={FLAG_VALUE} failed for {{\"password\": \"{VALUE}\"}}");
        san.fail(rpc::CREATE, 1, Code::INVALID_ARGUMENT, &echo);
        run(&berth, 1, &format!("volume create refused --plugin san {flags}"));
        run(&berth, 0, &format!("volume create db --plugin san {flags}"));
        let looks = ["status", "volume ls", "volume inspect refused", "secret ls", "snapshot ls", "events", "metrics"];
        looks.iter().for_each(|line| run(&berth, 0, line));

        berth.kill();
        berth.start();
        berth.hook("app", &format!("env > {}/hook-environment", berth.dir.display()));
        san.fail(rpc::STAGE, 1, Code::INTERNAL, &echo);
        san.fail(rpc::UNSTAGE, 1, Code::INTERNAL, &echo.replace(VALUE, "unknown to it"));
        let old = rig.array.add("old");
        for line in [
            "mount db --for app",
            "volume expand db --size 1GiB",
            "volume modify db --mutable-param iops=9",
            &format!("volume register old --plugin san --external-id {} {flags}", old.id),
            "snapshot create db one",
            "snapshot inspect one --external",
            "snapshot create-group both db old",
            "snapshot ls --external --plugin san --secret password=login",
            "unmount db --for app",
            "volume rm db",
            "snapshot rm one",
            "snapshot rm both",
        ] {
            run(&berth, 0, line);
        }
        looks.iter().for_each(|line| run(&berth, 0, &format!("{line} --json")));
        berth.stop();

        assert_has(&said, "[redacted]");
        assert!(!said.contains(VALUE) && !said.contains(FLAG_VALUE) && !berth.log().contains(FLAG_VALUE), "{said}");
        let holds_it = |bytes: &Vec<u8>| String::from_utf8_lossy(bytes).contains(VALUE);
        let holders = files_in(&berth.dir).into_iter().filter_map(|(path, bytes)| holds_it(&bytes).then_some(path));
        let file = berth.dir.join("secrets/login");
        assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(Vec::from_iter(holders), [file]);
    });
}

#[test]
fn setting_a_secret_revives_a_claim_that_its_old_value_failed() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        berth.set_secret("login", "expired");
        berth.create("db --secret password=login");
        berth.mount("db --for app");
        berth.cut_power(&[&san]);
        san.answer(rpc::STAGE, ALWAYS, |request, proceed| match &*request.secrets["password"] {
            VALUE => proceed(),
            _ => Err(Refusal(Code::UNAUTHENTICATED, "the password is wrong".into())),
        });
        berth.start();
        berth.await_claims("db", "app:failed");
        berth.set_secret("login", VALUE);
        berth.await_claims("db", "app:mounted");
    });
}

#[test]
fn a_secret_that_has_gone_missing_stops_the_call_and_is_named() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        berth.set_secret("login", VALUE);
        rig.array.expect_secret("password", VALUE);
        berth.create("db --secret password=login");
        assert_has(&berth.fails(1, "secret rm login"), "db");
        fs::remove_file(berth.dir.join("secrets/login")).unwrap();
        berth.ok("volume rm db --no-wait");
        berth.await_problem("login");
        assert_eq!(rig.array.count(rpc::DELETE), 0);
        berth.set_secret("login", VALUE);
        until(|| berth.volumes().is_empty());
        berth.ok("secret rm login");
        rig.assert_clean();
    });
}

#[test]
fn a_credential_from_init_comes_before_a_stored_secret() {
    isolated(|rig| {
        let (san, credentials) = (rig.plugin(Offer::default()).started(), rig.root.join("credentials"));
        let mut berth = rig.agent("n1").with_plugin("san", &san);
        fs::create_dir(&credentials).unwrap();
        write(credentials.join("login"), VALUE);
        write(berth.dir.join("secrets/login"), "outdated");
        berth.env.insert("CREDENTIALS_DIRECTORY".into(), credentials.display().to_string());
        berth.start();
        berth.create("db --secret password=login");
        assert_eq!(rig.array.seen(rpc::CREATE)[0].secrets["password"], VALUE);
        assert_eq!(berth.json("secret ls"), json!([{"name": "login", "source": "credential"}]));
    });
}
