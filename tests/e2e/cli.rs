//! The command line as scripts see it: exit statuses, streams and JSON.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};

use crate::harness::*;

#[test]
fn mistakes_exit_2_even_with_no_agent_and_good_commands_exit_3() {
    isolated(|rig| {
        let berth = rig.agent("n1");
        for (line, part) in [
            ("volume craete db", "create"),
            ("volume create db --size 1GiB --max-size 1MiB", "below the size"),
            ("volume create db --param a=1 --param a=2", "two values"),
            ("volume create db --sharing some", "onewriter"),
            ("volume expand db --size 0", "zero"),
            ("volume update db", "nothing to update"),
            ("volume update db --availability pause --force", "drain"),
            ("volume ls --external", "--plugin"),
            ("volume ls --external --plugin san --page-size -1", "--page-size"),
            ("volume rm ../db", "not a valid name"),
            ("mount db db --for app", "twice"),
            ("mount a b --for app --at /srv", "one source"),
            ("mount db --for app --node n2 --any-node", "--any-node"),
            ("unmount db --for ''", "--for"),
            ("exec db true", "COMMAND"),
            ("snapshot create-group both db db", "twice"),
            ("apply missing.toml", "missing.toml"),
            ("status --timeout soon", "--timeout"),
            ("completions csh", "bash"),
        ] {
            assert_has(&berth.fails(2, line), part);
        }
        for value in [&[b'x'; 100_000][..], b"\xff\xfe"] {
            Running::start(berth.command("secret set login"), value).expect(2);
        }
        for line in ["status", "volume ls", "mount db --for app", "exec db -- true", "events", "shutdown"] {
            assert_has(&berth.fails(3, line), "does not exist");
        }
        let mut berth = berth.started();
        berth.kill();
        assert_has(&berth.fails(3, "status"), "nothing listens");
    });
}

#[test]
fn json_has_the_documented_shape_on_every_command() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        let created =
            berth.json("volume create db --plugin san --size 1GiB --label tier=gold --mount-flag pass=hidden");
        assert_eq!((&created["size_bytes"], &created["mount_flag_count"]), (&json!(1 << 30), &json!(1)));
        assert_eq!([created.get("group"), created.get("error")], [Some(&Value::Null); 2]);
        assert!(!(created.to_string() + &berth.ok("volume inspect db")).contains("hidden"));
        assert_eq!(berth.json("volume ls --label tier=gold"), json!([created]));
        assert_eq!(berth.json("volume ls --label tier=tin"), json!([]));
        assert_eq!(berth.ok("--json volume ls"), berth.ok("volume --json ls"));

        let claims = berth.json("mount db --for app --read-only");
        let path = berth.mount("db --for app --read-only");
        let claim = json!({"volume": "db", "consumer": "app", "node": "n1", "read_only": true, "state": "mounted",
            "path": path, "on_failure": "report"});
        assert_eq!([&claims, &berth.json("wait --for app"), &berth.volume("db")["claims"]], [&json!([claim]); 3]);
        assert_eq!(berth.json("node ls")[0]["leader"], true);
        assert_eq!(berth.json("status")["claims"]["mounted"], 1);
        assert_eq!(berth.column("plugin ls", "name"), ["local", "san"]);
        for line in ["volume retry db", "unmount --for app", "volume rm db", "secret rm none", "shutdown"] {
            assert_eq!(berth.json(line)["done"], true, "{line}");
        }
    });
}

#[test]
fn a_wait_that_runs_out_or_loses_its_agent_says_which() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        berth.create("db");
        san.fail(rpc::STAGE, ALWAYS, Code::UNAVAILABLE, "portal \x1b[2J is down");
        assert_eq!(berth.ok("mount db --for app --no-wait"), "");
        berth.await_error("db", "portal");
        let late = berth.fails(4, "mount db --for app --timeout 300ms");
        assert_has(&late, "is down");
        assert_has(&late, "goes on");
        let shown = ["status", "volume inspect db", "volume inspect db --json", "events"].map(|line| berth.ok(line));
        assert!(!(shown.concat() + &late).contains('\x1b'));

        berth.signal(Signal::STOP);
        assert_has(&berth.fails(3, "status --timeout 100ms"), "said nothing");
        assert_has(&berth.fails(4, "volume retry db --timeout 100ms"), "may not have been accepted");
        berth.signal(Signal::CONT);

        let waiting = berth.spawn("mount db --for other --queue");
        until(|| berth.json("status")["queue"] != json!([]));
        berth.kill();
        assert_has(&waiting.expect(3).stderr, "closed the connection");
    });
}

#[test]
fn output_that_cannot_be_written_is_no_crash() {
    isolated(|rig| {
        let berth = rig.agent("n1").started();
        for line in ["status", "volume ls --json", "metrics", "completions bash", "--help"] {
            let (reader, closed) = std::io::pipe().unwrap();
            drop(reader);
            let ended = berth.command(line).stdout(closed).output().unwrap();
            assert_eq!((ended.status.code(), &*ended.stderr), (Some(0), &b""[..]), "{line}");
            let ended = berth.command(line).stdout(File::create("/dev/full").unwrap()).output().unwrap();
            assert_eq!(ended.status.code(), Some(1), "{line}");
        }
    });
}

#[test]
fn events_are_kept_and_followed_and_metrics_count() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        berth.create("early");
        let mut follower = berth.command("events --follow --json").stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(follower.stdout.take().unwrap()).lines();
        let mut events = lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
        let early = events.find(|event| event["name"] == "early").unwrap();
        berth.create("late");
        let late = events.find(|event| event["name"] == "late").unwrap();
        follower.kill().and_then(|()| follower.wait()).unwrap();
        let since = berth.json(&format!("events --after {}", early["sequence"]));
        assert!(since.as_array().unwrap().contains(&late) && !since.as_array().unwrap().contains(&early));

        berth.mount("late --for app");
        let metrics = berth.ok("metrics");
        for sample in [
            r#"berth_volumes{state="ready"} 2"#,
            r#"berth_claims{state="mounted"} 1"#,
            r#"berth_claims{state="failed"} 0"#,
            r#"berth_plugin_ready{plugin="san"} 1"#,
            r#"berth_csi_calls_total{plugin="san",rpc="CreateVolume",code="OK"} 2"#,
        ] {
            assert!(metrics.lines().any(|line| line == sample), "{sample} is not in: {metrics}");
        }
    });
}

#[test]
fn exec_passes_on_signals_and_statuses_and_starts_nothing_without_its_volumes() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        berth.create("db");
        let marker = rig.root.join("marker");
        for (status, command) in [(127, "no-such-program"), (126, "/proc"), (137, "sh -c 'kill -9 $$'"), (0, "true")] {
            berth.fails(status, &format!("exec db -- {command}"));
            assert_eq!(berth.claims("db"), "");
        }
        assert_has(&berth.fails(1, &format!("exec db missing -- touch {}", marker.display())), "missing");
        assert!(!marker.exists());

        let script = format!("trap \"exit 9\" USR1; touch {}; while :; do sleep 0.05; done", marker.display());
        let running = berth.spawn(&format!("exec db -- sh -c '{script}'"));
        until(|| marker.exists());
        kill_process(Pid::from_child(&running.child), Signal::USR1).unwrap();
        running.expect(9);

        std::fs::remove_file(&marker).unwrap();
        berth.mount("db --for holder");
        let mut queued = berth.spawn(&format!("exec db --queue -- touch {}", marker.display()));
        until(|| berth.json("status")["queue"] != json!([]));
        queued.child.kill().unwrap();
        berth.ok("unmount --for holder");
        until(|| berth.json("status")["queue"] == json!([]) && berth.is_down("db"));
        assert!(!marker.exists());
    });
}
