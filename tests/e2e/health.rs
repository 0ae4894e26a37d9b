//! What the looks find, how it is told, and what is repaired.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::mount::{MountFlags, mount_remount};
use serde_json::{Value, json};

use crate::freeze::is_ours;
use crate::harness::*;
use crate::proto::csi::volume_usage::Unit;

fn watchful(agent: Agent) -> Agent {
    agent.with("health", "interval", "100ms")
}

/// A running agent that looks often, and a volume `db` of 100 MiB on its plugin.
fn start(rig: &Rig, offer: Offer) -> (Agent, Plugin) {
    let san = rig.plugin(offer).started();
    let berth = watchful(rig.agent("n1").with_plugin("san", &san)).started();
    berth.create("db --size 100MiB");
    (berth, san)
}

/// The same on the built-in plugin, with no volume yet.
fn start_local(rig: &Rig) -> Option<Agent> {
    if File::options().write(true).open("/dev/loop-control").is_err() {
        cannot_run("it needs root and loop devices");
        return None;
    }
    mount_tmpfs(&rig.root.join("data"), "1g");
    Some(watchful(rig.agent("n1").with("local", "dir", rig.root.join("data"))).started())
}

/// Has the plugin say that this many bytes are used, whatever the volume's size.
fn fill(san: &Plugin, bytes: i64) {
    san.heal_one(rpc::STATS);
    san.tamper(rpc::STATS, ALWAYS, move |reply| {
        for usage in reply.usage.iter_mut().filter(|usage| usage.unit == Unit::BYTES.into()) {
            (usage.used, usage.available) = (bytes.min(usage.total), (usage.total - bytes).max(0));
        }
    });
}

fn await_more_looks(rig: &Rig) {
    let before = rig.array.count(rpc::STATS);
    until(|| rig.array.count(rpc::STATS) >= before + 5);
}

/// Whether each event about a problem with this text says `raised` or `cleared`.
fn told(berth: &Agent, part: &str) -> Vec<String> {
    let events = berth.json("events");
    let events = events.as_array().unwrap().iter().filter(|event| event.to_string().contains(part));
    events.filter_map(|event| Some(event["problem"].as_str()?.to_owned())).collect()
}

fn traced_hook(rig: &Rig, berth: &Agent) -> PathBuf {
    let trace = rig.root.join("trace");
    write(&trace, "");
    berth.hook("app", &format!("echo $1 >> {}", trace.display()));
    trace
}

/// Does to a filesystem what an I/O error in its journal would.
fn shut_down(rig: &Rig, point: &Path) {
    const FS_IOC_SHUTDOWN: libc::c_ulong = 0x8004_587d;
    const AFTER_FLUSHING_THE_LOG: u32 = 1;
    assert!(is_ours(point, &rig.root));
    let dir = File::open(point).unwrap();
    // SAFETY: the descriptor is open, and this request reads one 32-bit number.
    assert_eq!(unsafe { libc::ioctl(dir.as_raw_fd(), FS_IOC_SHUTDOWN as _, &AFTER_FLUSHING_THE_LOG) }, 0);
}

#[test]
fn a_full_volume_is_a_problem_with_an_event_at_each_end_and_stays_mounted() {
    isolated(|rig| {
        let (berth, san) = start(rig, Offer::default());
        assert_eq!(berth.volume("db")["usage"], Value::Null);
        berth.mount("db --for app");
        fill(&san, 90 << 20);
        assert_has(&berth.await_problem("90% of its bytes"), "berth volume expand db");
        assert_eq!(berth.claims("db"), "app:mounted");
        assert_eq!(berth.volume("db")["usage"]["available_bytes"], 10 << 20);
        assert_has(&berth.ok("volume ls"), "90%");
        assert_has(&berth.ok("metrics"), &format!("berth_volume_used_bytes{{volume=\"db\"}} {}\n", 90 << 20));
        until_equal(|| told(&berth, "of its bytes"), ["raised"]);

        fill(&san, 95 << 20);
        berth.await_problem("95%");
        fill(&san, 89 << 20);
        berth.await_no_problem();
        until_equal(|| told(&berth, "of its bytes"), ["raised", "cleared"]);
    });
}

#[test]
fn the_controller_s_word_on_a_volume_and_on_its_pool_is_passed_on() {
    isolated(|rig| {
        let offer = Offer::default().and(&[ControllerCan::GET_VOLUME, ControllerCan::VOLUME_CONDITION], &[]);
        let (berth, san) = start(rig, offer);
        berth.mount("db --for app");
        san.tamper(rpc::GET_VOLUME, ALWAYS, |reply| {
            let condition = reply.status.mut_or_insert_default().volume_condition.mut_or_insert_default();
            (condition.abnormal, condition.message) = (true, "one path is down".into());
        });
        san.tamper(rpc::CAPACITY, ALWAYS, |reply| reply.available_capacity = 0);
        berth.await_problem("one path is down");
        berth.await_problem("no space left");
        assert_eq!(berth.volume("db")["condition"], json!({"abnormal": true, "message": "one path is down"}));
        let metrics = berth.ok("metrics");
        assert_has(&metrics, "berth_volume_abnormal{volume=\"db\"} 1\n");
        assert_has(&metrics, "berth_plugin_available_bytes{plugin=\"san\"} 0\n");
        san.heal();
        berth.await_no_problem();
    });
}

#[test]
fn a_look_that_hangs_is_a_problem_and_holds_up_no_unmount() {
    isolated(|rig| {
        let (berth, san) = start(rig, Offer::default());
        berth.mount("db --for app");
        let array = rig.array.clone();
        san.answer(rpc::STATS, 1, move |_, _| {
            until(|| array.only().is_idle());
            Ok(Default::default())
        });
        berth.await_problem("does not return");
        rig.array.excuse_overlaps();
        berth.ok("unmount --for app");
        berth.await_no_problem();
    });
}

#[test]
fn looks_write_nothing() {
    isolated(|rig| {
        let (berth, san) = start(rig, Offer::default());
        berth.mount("db --for app");
        berth.ok("wait --for app --started");
        await_more_looks(rig);
        let before = files_in(&berth.dir.join("state"));
        fill(&san, 50 << 20);
        await_more_looks(rig);
        assert!(files_in(&berth.dir.join("state")) == before);
    });
}

#[test]
fn a_filesystem_that_turns_read_only_fails_its_writer_and_not_its_reader() {
    isolated(|rig| {
        let (berth, _san) = start(rig, Offer::default());
        berth.ok("volume rm db");
        berth.create("db --sharing all");
        let disk = rig.array.only().data;
        mount_tmpfs(&disk, "1m");
        berth.mount("db --for writer");
        berth.mount("db --for reader --read-only");
        mount_remount(&disk, MountFlags::RDONLY, "").unwrap();
        berth.await_claims("db", "reader:mounted writer:failed");
        assert_has(&berth.await_problem("turned read-only"), "berth volume remount db");
        assert_has(&berth.fails(1, "mount db --for newcomer"), "read-only");
        mount_remount(&disk, MountFlags::empty(), "").unwrap();
        berth.ok("volume remount db");
        berth.await_no_problem();
    });
}

#[test]
fn a_volume_is_still_asked_about_after_one_of_its_consumers_has_lost_its_bind() {
    isolated(|rig| {
        let (berth, _san) = start(rig, Offer::default());
        berth.ok("volume rm db");
        berth.create("db --sharing all");
        berth.mount("db --for stays");
        rustix::mount::unmount(berth.mount("db --for loses"), rustix::mount::UnmountFlags::empty()).unwrap();
        berth.await_claims("db", "loses:failed stays:mounted");
        berth.ok("unmount --for loses");
        berth.ok("volume stats db");
        await_more_looks(rig);
    });
}

#[test]
fn a_filesystem_that_shuts_down_is_reported_or_repaired_as_its_consumer_has_asked() {
    isolated(|rig| {
        let Some(berth) = start_local(rig) else { return };
        let trace = traced_hook(rig, &berth);
        berth.ok("volume create db --size 32MiB --fs-type ext4");
        berth.ok("volume create logs --size 300MiB --fs-type xfs --param thin=true");
        let paths = [berth.mount("db --for pg"), berth.mount("logs --for app --on-failure remount")];
        berth.ok("wait --for app --started");
        for path in &paths {
            write(path.join("row"), "kept");
            rustix::fs::syncfs(File::open(path).unwrap()).unwrap();
            shut_down(rig, path);
        }
        until_equal(|| read(&trace), "start\nstop\nstart\n");
        assert_has(&berth.await_problem("has shut down"), "berth volume remount db");
        berth.await_claims("db", "pg:failed");
        berth.ok("volume remount db");
        paths.iter().for_each(|path| assert_eq!(read(path.join("row")), "kept"));
        berth.await_no_problem();
    });
}

#[test]
fn a_data_disk_that_shuts_down_is_named_and_fails_a_claim_that_nobody_touches() {
    isolated(|rig| {
        let Some(outer) = start_local(rig) else { return };
        outer.ok("volume create disk --size 64MiB --fs-type ext4");
        let disk = outer.mount("disk --for inner");
        let berth = watchful(rig.agent("n2").with("local", "dir", disk.join("pool"))).started();
        berth.ok("volume create db --size 8MiB");
        berth.mount("db --for app");
        shut_down(rig, &disk);
        berth.await_claims("db", "app:failed");
        assert_has(&berth.await_problem("its data directory cannot be used"), "has shut down");
    });
}

#[test]
fn a_pool_shows_what_it_has_promised_and_is_a_problem_when_full() {
    isolated(|rig| {
        let Some(berth) = start_local(rig) else { return };
        berth.ok("volume create big --size 3GiB --block --param thin=true");
        berth.ok("volume create small --size 8MiB --block");
        let space = berth.json("plugin inspect local")["space"].take();
        assert_eq!([&space["total_bytes"], &space["promised_bytes"]], [1_u64 << 30, 3 << 30]);
        assert_eq!([&space["volume_bytes"], &space["snapshot_bytes"]], [8 << 20, 0]);
        assert_has(&berth.ok("plugin inspect local"), "more than is free");

        let disk = rig.root.join("data");
        mount_remount(&disk, MountFlags::empty(), "size=8600k").unwrap();
        assert_has(&berth.await_problem("of its bytes are used"), "plugin local");
        mount_remount(&disk, MountFlags::empty(), "size=1g").unwrap();
        berth.await_no_problem();
    });
}

#[test]
fn a_failing_check_hook_is_reported_and_repaired_three_times_only_when_asked() {
    isolated(|rig| {
        let (berth, _san) = start(rig, Offer::default());
        let trace = traced_hook(rig, &berth);
        let check = berth.hook("app@check", "echo no answer on port 5432 >&2; exit 1");
        berth.mount("db --for app");
        berth.await_problem("no answer on port 5432");
        assert_eq!((berth.claims("db"), read(&trace)), ("app:mounted".into(), "start\n".into()));

        berth.ok("mount db --for app --on-failure remount --no-wait");
        berth.await_problem("stays failed");
        await_more_looks(rig);
        assert_eq!(
            (berth.claims("db"), read(&trace)),
            ("app:failed".into(), format!("start\n{}", "stop\nstart\n".repeat(3)))
        );
        fs::remove_file(check).unwrap();
        berth.await_no_problem();
    });
}

#[test]
fn a_repair_forces_no_consumer_that_has_not_let_go() {
    isolated(|rig| {
        let (berth, _san) = start(rig, Offer::default());
        berth.hook("app", "[ $1 = start ] || { echo still flushing >&2; exit 1; }");
        let path = berth.mount("db --for app --on-failure remount");
        berth.hook("app@check", "exit 1");
        berth.await_problem("still flushing");
        berth.await_attempts("db", 3);
        write(path.join("row"), "kept");
        assert_eq!(rig.array.steps(), rpc::UP);
    });
}

#[test]
fn only_wait_started_waits_for_the_start_hook() {
    isolated(|rig| {
        let (berth, _san) = start(rig, Offer::default());
        let willing = rig.root.join("willing");
        berth.hook("app", &format!("[ -e {} ] || {{ echo no licence >&2; exit 1; }}", willing.display()));
        berth.mount("db --for app");
        berth.await_problem("no licence");
        berth.ok("wait --for app");
        assert_has(&berth.fails(4, "wait --for app --started --timeout 200ms"), "no licence");
        write(willing, "");
        berth.ok("wait --for app --started");
    });
}

#[test]
fn an_attachment_that_the_array_has_forgotten_is_made_again() {
    isolated(|rig| {
        let (mut berth, san) = start(rig, Offer::default());
        let path = berth.mount("db --for app");
        write(path.join("row"), "kept");
        for (round, code) in [Code::INTERNAL, Code::NOT_FOUND].into_iter().enumerate() {
            berth.cut_power(&[&san]);
            let lost = rig.array.only().attached.into_values().next().unwrap();
            rig.array.lock().volumes.values_mut().for_each(|volume| volume.attached.clear());
            san.heal();
            san.answer(rpc::STAGE, ALWAYS, move |request, proceed| match request.publish_context == lost {
                true => Err(Refusal(code, "no such device".into())),
                false => proceed(),
            });
            berth.start();
            berth.await_claims("db", "app:mounted");
            assert_eq!((rig.array.count(rpc::ATTACH), rig.array.count(rpc::DETACH)), (round + 2, 0));
        }
        assert_eq!(read(path.join("row")), "kept");
    });
}

#[test]
fn a_node_whose_id_has_changed_is_detached_under_the_old_one_but_never_under_a_working_mount() {
    isolated(|rig| {
        let (mut berth, san) = start(rig, Offer::default());
        berth.mount("db --for app");
        berth.cut_power(&[&san]);
        san.change(|offer| offer.node_id = "initiator-9".into());
        berth.start();
        berth.await_claims("db", "app:mounted");
        assert_eq!(Vec::from_iter(rig.array.only().attached.into_keys()), ["initiator-9"]);

        berth.stop();
        san.tamper(rpc::NODE_INFO, ALWAYS, |reply| reply.node_id = "initiator-10".into());
        berth.start();
        berth.await_problem("no longer gives the node");
        await_more_looks(rig);
        assert_eq!((berth.claims("db"), rig.array.count(rpc::DETACH)), ("app:mounted".into(), 1));
    });
}

#[test]
fn absence_from_the_controller_s_list_detaches_nothing() {
    isolated(|rig| {
        let can = [ControllerCan::GET_VOLUME, ControllerCan::LIST_VOLUMES_PUBLISHED_NODES];
        let (berth, san) = start(rig, Offer::default().and(&can, &[]));
        berth.mount("db --for app");
        san.tamper(rpc::GET_VOLUME, ALWAYS, |reply| reply.status.mut_or_insert_default().published_node_ids.clear());
        until_equal(|| rig.array.count(rpc::ATTACH), 2);
        await_more_looks(rig);
        assert_eq!(rig.array.steps(), [&rpc::UP[..], &[rpc::ATTACH.name]].concat());
        assert_eq!(berth.claims("db"), "app:mounted");
    });
}

#[test]
fn auto_grow_takes_a_quarter_at_a_time_up_to_its_bound() {
    isolated(|rig| {
        let (berth, san) = start(rig, Offer::default());
        let sizes =
            || Vec::from_iter(rig.array.seen(rpc::EXPAND).iter().map(|it| it.capacity_range.required_bytes >> 20));
        berth.mount("db --for app");
        // At first the growth does not show.
        san.tamper(rpc::STATS, ALWAYS, |reply| {
            reply
                .usage
                .iter_mut()
                .for_each(|usage| (usage.total, usage.used, usage.available) = (100 << 20, 99 << 20, 1 << 20));
        });
        berth.ok("volume update db --auto-grow 180MiB");
        until_equal(sizes, [125]);
        await_more_looks(rig);
        assert_eq!(sizes(), [125]);

        fill(&san, 1 << 30);
        assert_has(&berth.await_problem("--auto-grow MAX"), "100%");
        assert_eq!(sizes(), [125, 157, 180]);
        berth.ok("volume update db --auto-grow 0");
        assert_eq!(berth.volume("db")["spec"]["auto_grow_bytes"], Value::Null);
    });
}

#[test]
fn the_read_only_socket_shows_and_changes_nothing() {
    isolated(|rig| {
        let (san, socket) = (rig.plugin(Offer::default()).started(), rig.root.join("status.sock"));
        let berth = rig.agent("n1").with_plugin("san", &san).with("api", "read_only_socket", &socket).started();
        berth.create("db");
        assert_eq!(fs::metadata(&socket).unwrap().mode() & 0o777, 0o660);
        let there = |line: &str| format!("--socket {} {line}", socket.display());
        for line in ["status", "volume ls", "volume inspect db", "plugin inspect san", "metrics", "events", "report"] {
            berth.ok(&there(line));
        }
        for line in ["volume rm db", "mount db --for app", "plugin capacity san", "secret rm key", "reload", "shutdown"]
        {
            assert_has(&berth.fails(1, &there(line)), "read-only");
        }
        assert_eq!(rig.array.steps(), [rpc::CREATE.name]);
    });
}

#[test]
fn reload_answers_with_the_error_or_once_the_manifests_hold() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        berth.declare("db.toml", "[volumes.db]\nsise = \"1MiB\"\n");
        assert_has(&berth.fails(2, "reload"), "db.toml:2");
        berth.declare("db.toml", "[volumes.db]\nplugin = \"san\"\n");
        berth.ok("reload");
        assert_eq!(berth.volumes(), ["db"]);
        berth.await_no_problem();
    });
}

#[test]
fn a_report_has_no_secret_and_no_mount_flag() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        berth.set_secret("login", "hunter2");
        berth.create("db --secret password=login --mount-flag pass=hunter3 --param chapSecret=hunter4");
        let report = berth.json("report");
        assert_eq!((&report["volumes"][0]["name"], &report["missing"]), (&json!("db"), &json!({})));
        assert!(!report.to_string().contains("hunter"), "{report}");
    });
}
