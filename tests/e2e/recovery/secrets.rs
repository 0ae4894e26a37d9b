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

/// [`VALUE`] as it is, in a URL, in the base64 of `u:VALUE`, and in hex.
const ECHO: &str = "correct-horse-battery correct%2Dhorse%2Dbattery dTpjb3JyZWN0LWhvcnNlLWJhdHRlcnk= \
                    636f72726563742d686f7273652d62617474657279";

#[track_caller]
fn assert_scrubbed(shown: &str) {
    assert_has(shown, "[redacted]");
    for part in ["horse", "WhvcnNl", "686f727365", FLAG_VALUE] {
        assert!(!shown.contains(part), "{part} is in: {shown}");
    }
}

#[test]
fn a_context_is_shown_without_its_secrets_and_sent_back_with_them() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        berth.set_secret("login", VALUE);
        let (array, echo) = (rig.array.clone(), format!("{ECHO} {FLAG_VALUE}"));
        let context = echo.clone();
        san.tamper(rpc::CREATE, 1, move |reply| {
            let volume = reply.volume.as_mut().unwrap();
            volume.volume_context.insert("url".into(), context.clone());
            array.lock().volume(&volume.volume_id).unwrap().context = volume.volume_context.clone();
        });
        berth.create(&format!("db --secret password=login --mount-flag pass={FLAG_VALUE}"));
        let look = |berth: &Agent| {
            for line in ["volume inspect db", "volume ls --json", "volume ls --external --plugin san"] {
                assert_scrubbed(&berth.ok(line));
            }
        };
        look(&berth);
        berth.kill();
        berth.start();
        look(&berth);
        berth.set_secret("login", "its-successor");
        look(&berth);
        berth.mount("db --for app");
        assert_eq!(rig.array.seen(rpc::STAGE)[0].volume_context["url"], echo);

        // With its secret gone, the agent cannot tell which part of the context to hide.
        berth.kill();
        fs::remove_file(berth.dir.join("secrets/login")).unwrap();
        berth.start();
        assert_eq!(berth.volume("db")["context"]["url"], "[redacted]");
    });
}

#[test]
fn what_a_plugin_says_of_itself_is_scrubbed_although_this_run_has_sent_it_no_secret() {
    isolated(|rig| {
        let san = rig.plugin(Offer::default()).started();
        let mut berth = rig.agent("n1").with_plugin("san", &san).with("plugins.san", "probe_interval", "50ms");
        write(berth.dir.join("secrets/login"), VALUE);
        san.tamper(rpc::PLUGIN_INFO, ALWAYS, |info| info.vendor_version = format!("1.0 {VALUE}"));
        san.tamper(rpc::NODE_INFO, ALWAYS, |info| {
            info.node_id = format!("iqn:{VALUE}");
            info.accessible_topology.mut_or_insert_default().segments.insert("zone".into(), ECHO.into());
        });
        berth.start();
        berth.await_plugin("san", "ready");
        assert_scrubbed(&berth.ok("plugin inspect san --json"));
        san.fail(rpc::PROBE, ALWAYS, Code::FAILED_PRECONDITION, &format!("cannot log in with {ECHO}"));
        assert_scrubbed(&berth.await_problem("cannot log in"));
        for line in ["status", "plugin ls --json", "events"] {
            assert_scrubbed(&berth.ok(line));
        }
        berth.stop();
        assert_scrubbed(&berth.log());
    });
}

#[test]
fn a_listing_shows_no_secret_in_an_id_or_a_page_token_and_can_still_be_walked() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        berth.set_secret("login", VALUE);
        san.answer(rpc::LIST_VOLUMES, ALWAYS, |request, _| {
            let is_second = request.starting_token == ECHO;
            let mut entry = pb::list_volumes_response::Entry::new();
            entry.volume.mut_or_insert_default().volume_id = format!("//u:{VALUE}@nas/{}", u8::from(is_second));
            let next_token = if is_second { String::new() } else { ECHO.into() };
            Ok(pb::ListVolumesResponse { entries: vec![entry], next_token, ..Default::default() })
        });
        let ids = berth.column("volume ls --external --plugin san", "external_id");
        assert_eq!(ids, ["//u:[redacted]@nas/0", "//u:[redacted]@nas/1"]);
        let first = berth.spawn("volume ls --external --plugin san --page-token ''").expect(0);
        assert_scrubbed(&(first.stdout + &first.stderr));
    });
}

/// A Nomad volume file.
fn with_inline_secret(volume: &str, password: &str, pool: &str) -> String {
    format!(
        r#"id = "{volume}"
        name = "{volume}"
        type = "csi"
        plugin_id = "san"
        capability {{
          access_mode = "single-node-writer"
          attachment_mode = "file-system"
        }}
        secrets {{ password = "{password}" }}
        parameters {{ pool = "{pool}" }}"#
    )
}

fn stored_values(berth: &Agent) -> Vec<String> {
    files_in(&berth.dir.join("secrets")).into_values().map(|bytes| String::from_utf8(bytes).unwrap()).collect()
}

#[test]
fn only_an_apply_that_is_accepted_changes_a_secret() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        let file = |name: &str, text: &str| {
            write(rig.root.join(name), text);
            rig.root.join(name).display().to_string()
        };
        let db = |password, pool| file("db.hcl", &with_inline_secret("db", password, pool));
        let app = file("app.toml", "[consumers.app]\nmounts = [{ source = \"db\" }]\n");
        berth.ok(&format!("apply {} --dry-run", db("first", "fast")));
        assert!(stored_values(&berth).is_empty());
        assert_has(&berth.ok(&format!("apply {} {app} --json", db("first", "fast"))), "create volume db");
        assert_eq!(rig.array.seen(rpc::CREATE)[0].secrets["password"], "first");

        let other = file("other.hcl", &with_inline_secret("other", "other's", "fast"));
        assert_has(&berth.fails(1, &format!("apply {} {other}", db("second", "slow"))), "Nothing was changed");
        berth.ok(&format!("apply {} --dry-run", db("second", "fast")));
        assert_eq!(stored_values(&berth), ["first"]);

        // The new password is what a failed claim waits for.
        berth.cut_power(&[&san]);
        san.answer(rpc::STAGE, ALWAYS, |request, proceed| match &*request.secrets["password"] {
            "second" => proceed(),
            _ => Err(Refusal(Code::UNAUTHENTICATED, "the password is wrong".into())),
        });
        berth.start();
        berth.await_claims("db", "app:failed");
        berth.ok(&format!("apply {} {app}", db("second", "fast")));
        assert_eq!((stored_values(&berth), berth.claims("db")), (vec!["second".into()], "app:mounted".into()));
    });
}

#[test]
fn an_apply_whose_secret_cannot_be_stored_changes_nothing() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        mount_tmpfs(&berth.dir.join("secrets"), "4k");
        write(berth.dir.join("secrets/filler"), "full");
        write(rig.root.join("db.hcl"), &with_inline_secret("db", "first", "fast"));
        assert_has(&berth.fails(1, &format!("apply {}/db.hcl", rig.root.display())), "No space left");
        assert_eq!((berth.volumes().len(), stored_values(&berth)), (0, vec!["full".into()]));
    });
}

#[test]
fn volumes_dir_changes_the_secrets_of_only_those_volumes_that_it_is_granted() {
    isolated(|rig| {
        let san = rig.plugin(Offer::default()).started();
        let mut berth = rig.agent("n1").with_plugin("san", &san);
        berth.declare("a.hcl", &with_inline_secret("a", "a-first", "fast"));
        berth.declare("b.hcl", &with_inline_secret("b", "b-first", "fast"));
        berth.start();
        until_equal(|| berth.column("volume ls", "state"), ["ready"; 2]);
        assert!(rig.array.seen(rpc::CREATE).iter().all(|call| call.secrets["password"].ends_with("-first")));

        berth.declare("a.hcl", &with_inline_secret("a", "a-second", "slow"));
        berth.declare("b.hcl", &with_inline_secret("b", "b-second", "fast"));
        berth.declare("c.hcl", &with_inline_secret("c", "c-first", "fast").replace("\"san\"", "\"absent\""));
        berth.reload();
        berth.await_problem("another set of parameters");
        berth.mount("a b --for app");
        let staged = rig.array.seen(rpc::STAGE);
        let mut sent: Vec<_> = staged.iter().map(|call| &call.secrets["password"]).collect();
        sent.sort();
        assert_eq!(sent, ["a-first", "b-second"]);
        assert_eq!(stored_values(&berth), ["a-first", "b-second"]);
    });
}

#[cfg(feature = "cluster")]
#[test]
fn a_refused_apply_changes_no_secret_of_the_cluster() {
    isolated(|rig| {
        if !crate::cluster::has_etcd() {
            return;
        }
        let etcd = crate::etcd::Etcd::start(1);
        let (san, key, file) = (rig.plugin(Offer::default()).started(), rig.root.join("key"), rig.root.join("db.hcl"));
        write(&key, &"5a".repeat(32));
        fs::set_permissions(&key, fs::Permissions::from_mode(0o600)).unwrap();
        let berth = rig.agent("n1").with_plugin("san", &san).with("cluster", "etcd", etcd.addresses());
        let berth = berth.with("cluster", "secret_key_file", &key).started();
        until(|| crate::cluster::states(&berth) == "n1:ready");
        berth.await_plugin("san", "ready");
        rig.array.expect_secret("password", "first");
        write(&file, &with_inline_secret("db", "first", "fast"));
        berth.ok(&format!("apply {}", file.display()));
        write(&file, &with_inline_secret("db", "second", "slow"));
        assert_has(&berth.fails(1, &format!("apply {}", file.display())), "Nothing was changed");
        berth.mount("db --for app");
        assert_eq!(rig.array.seen(rpc::STAGE)[0].secrets["password"], "first");
    });
}
