//! State that one release wrote, in the hands of another. See tests/fixtures/README.md.

mod json;
mod released;

use std::fs;
use std::path::{Path, PathBuf};

use rusqlite::{Connection, params};

use crate::harness::*;
use crate::plugin::Snapshot;

/// Records hold whole paths, so these tests mount a directory of their own here.
const HOME: &str = "/srv";

fn format_1() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-1")
}

/// An agent and its plugin, neither started yet.
fn appliance(rig: &Rig) -> (Agent, Plugin) {
    mount_tmpfs(Path::new(HOME), "1m");
    let san = rig.plugin(Offer { topology: [("zone".into(), "a".into())].into(), ..Offer::default() });
    let berth = rig.agent_in(&Path::new(HOME).join("nas")).with_plugin("san", &san).with("local", "enabled", false);
    write(berth.dir.join("secrets/login"), "correct-horse");
    berth.hook("files", "true");
    let manifest = "[volumes.share]\nplugin = 'san'\nsharing = 'onewriter'\nscope = 'multi'\n\
                    [consumers.files]\nmounts = [{ source = 'share', at = '/srv/share' }]";
    berth.declare("share.toml", manifest);
    (berth, san)
}

/// Has this build make records of every kind, at rest and in the middle of their work, and saves them in `dir`.
fn make_fixture(rig: &Rig, dir: &Path) {
    let (mut berth, san) = appliance(rig);
    san.start();
    berth.start();
    let old = rig.array.add("old");
    let run = |lines: &[&str]| lines.iter().for_each(|line| drop(berth.ok(line)));
    run(&[
        "wait --for files",
        "mount share --for indexer --read-only",
        "volume create db --plugin san --size 1GiB --max-size 4GiB --fs-type xfs --mount-flag noatime --param pool=tank \
         --mutable-param iops=100 --secret password=login --label tier=gold --topology-required zone=a \
         --topology-required zone=b --topology-preferred zone=a --capability SINGLE_NODE_READER_ONLY:block",
        "mount db --for postgres",
        "mount db --for standby --queue --no-wait",
        "volume create lun --plugin san --block --group disks",
        "mount group:disks --for vm --any-node",
        "volume update lun --availability pause",
        &format!(
            "volume register old --plugin san --external-id {} --context lun={} --topology zone=a",
            old.id, old.context["lun"]
        ),
        "snapshot create db nightly --param tier=cold",
        "snapshot create-group both share lun",
        "volume create restored --plugin san --from-snapshot nightly",
        "volume expand restored --size 2GiB",
        "volume create cloned --plugin san --from-volume share",
        "volume create leaving --plugin san",
        "mount leaving --for job",
        "volume create doomed --plugin san",
    ]);
    san.fail(rpc::CREATE, 1, Code::INVALID_ARGUMENT, "there is no such pool");
    berth.fails(1, "volume create refused --plugin san --param pool=none");
    until(|| berth.ok("events").contains("start hook"));
    san.stop();
    berth.await_plugin("san", "waiting");
    run(&[
        "volume create coming --plugin san --no-wait",
        "volume expand db --size 3GiB --no-wait",
        "volume modify db --mutable-param iops=900 --no-wait",
        "mount cloned --for tester --no-wait",
        "unmount --for job --no-wait",
        "volume rm doomed --no-wait",
        "snapshot create old pending --no-wait",
    ]);
    berth.cut_power(&[&san]);
    berth.start();
    let shown = shown_by(&berth);
    berth.stop();
    drop_mounts(&Path::new(HOME).join("share"));

    fs::create_dir_all(dir).unwrap();
    fs::copy(berth.dir.join("state/state.db"), dir.join("state.db")).unwrap();
    write(dir.join("shown.json"), &format!("{shown:#}\n"));
    write(dir.join("array.json"), &format!("{:#}\n", take_array(rig)));
}

/// What the agent shows of its records, without the words for people and the fields that are unset.
fn shown_by(berth: &Agent) -> Value {
    fn prune(value: &mut Value) {
        if let Some(fields) = value.as_object_mut() {
            fields.retain(|key, value| key != "step" && ![json!(null), json!([]), json!({})].contains(value));
            fields.values_mut().for_each(prune);
        }
        value.as_array_mut().into_iter().flatten().for_each(prune);
    }
    let mut volumes = berth.json("volume ls");
    for volume in volumes.as_array_mut().unwrap().iter_mut().filter(|volume| volume["state"] != "failed") {
        volume["error"] = Value::Null;
    }
    let mut shown =
        json!({"volumes": volumes, "snapshots": berth.json("snapshot ls"), "queue": berth.json("status")["queue"]});
    prune(&mut shown);
    shown
}

fn take_array(rig: &Rig) -> Value {
    let mut array = rig.array.lock();
    let volume = |it: Volume| json!({"id": it.id, "name": it.name, "size": it.size, "context": it.context, "attached": it.attached});
    let snapshot = |Snapshot { shown, .. }| json!({"id": shown.snapshot_id, "source": shown.source_volume_id, "group": shown.group_snapshot_id});
    json!({
        "volumes": Vec::from_iter(std::mem::take(&mut array.volumes).into_values().map(volume)),
        "snapshots": Vec::from_iter(std::mem::take(&mut array.snapshots).into_values().map(snapshot)),
    })
}

fn field<T: serde::de::DeserializeOwned>(object: &Value, key: &str) -> T {
    serde_json::from_value(object[key].clone()).unwrap()
}

fn read_json(file: PathBuf) -> Value {
    serde_json::from_str(&read(file)).unwrap()
}

/// The appliance and its storage as the fixture found them, after a reboot.
fn restore(rig: &Rig, fixture: &Path) -> (Agent, Plugin) {
    let ((berth, san), saved) = (appliance(rig), read_json(fixture.join("array.json")));
    fs::create_dir(berth.dir.join("state")).unwrap();
    fs::write(berth.dir.join("state/state.db"), fs::read(fixture.join("state.db")).unwrap()).unwrap();
    let mut array = rig.array.lock();
    // New volumes must not get the ids of the old.
    (0..1000).for_each(|_| _ = array.next_serial());
    for it in field::<Vec<Value>>(&saved, "volumes") {
        let (id, name, size, context, attached) =
            (field(&it, "id"), field(&it, "name"), field(&it, "size"), field(&it, "context"), field(&it, "attached"));
        let volume = Volume { id, name, size, context, attached, data: array.allocate(None), ..Volume::default() };
        array.volumes.insert(volume.id.clone(), volume);
    }
    for it in field::<Vec<Value>>(&saved, "snapshots") {
        let mut shown = pb::Snapshot { snapshot_id: field(&it, "id"), ready_to_use: true, ..Default::default() };
        (shown.source_volume_id, shown.group_snapshot_id) = (field(&it, "source"), field(&it, "group"));
        let data = array.allocate(None);
        array.snapshots.insert(shown.snapshot_id.clone(), Snapshot { shown, data, delay: 0 });
    }
    (berth, san)
}

/// Later releases may add keys.
#[track_caller]
fn assert_includes(whole: &Value, part: &Value, place: &str) {
    match (whole, part) {
        (_, Value::Object(fields)) => {
            fields.iter().for_each(|(key, value)| assert_includes(&whole[key], value, &format!("{place}/{key}")))
        }
        (Value::Array(all), Value::Array(items)) if all.len() == items.len() => {
            (0..items.len()).for_each(|at| assert_includes(&all[at], &items[at], &format!("{place}/{at}")))
        }
        _ => assert_eq!(whole, part, "{place}"),
    }
}

/// All is shown as it was, the claims come back, the work that was under way is finished, and all can be removed.
fn assert_carries_on_from(rig: &Rig, fixture: &Path) {
    let ((mut berth, san), shown) = (restore(rig, fixture), read_json(fixture.join("shown.json")));
    berth.offline("check", 0);
    berth.start();
    assert_includes(&shown_by(&berth), &shown, "");

    san.start();
    for (consumer, path) in
        [("files", "share"), ("postgres", "nas/run/mounts/db/postgres"), ("vm", "nas/run/mounts/lun/vm")]
    {
        assert_eq!(berth.ok(&format!("wait --for {consumer}")), format!("{HOME}/{path}\n"));
    }
    assert_read_only(Path::new(berth.ok("wait --for indexer").trim_end()));
    berth.ok("wait --for tester");
    until(|| berth.is_down("leaving") && !berth.volumes().contains(&"doomed".into()));
    until(|| berth.volume("coming")["state"] == "ready" && berth.json("snapshot inspect pending")["ready"] == true);
    berth.mount("restored --for tester");
    let stored = |name| {
        let id: String = field(&berth.volume(name), "external_id");
        rig.array.lock().volumes[&id].clone()
    };
    until(|| stored("db").node_size == 3 << 30 && stored("db").mutable.values().eq(["900"]));
    assert_eq!(stored("restored").node_size, 2 << 30);
    berth.ok("unmount --for postgres");
    berth.ok("wait --for standby");

    berth.declare("share.toml", "");
    berth.reload();
    for consumer in ["indexer", "standby", "vm", "tester"] {
        berth.ok(&format!("unmount --for {consumer}"));
    }
    until(|| berth.is_down("share"));
    ["nightly", "both", "pending"].iter().for_each(|name| drop(berth.ok(&format!("snapshot rm {name}"))));
    berth.volumes().iter().for_each(|name| drop(berth.ok(&format!("volume rm {name}"))));
    assert!(
        rig.array.lock().snapshots.is_empty() && mounts_under(Path::new(HOME)).iter().all(|it| it == Path::new(HOME))
    );
    rig.assert_clean();
}

#[test]
fn this_build_carries_on_from_state_of_format_1() {
    isolated(|rig| assert_carries_on_from(rig, &format_1()));
}

#[test]
fn this_build_carries_on_from_state_of_its_own_making() {
    isolated(|rig| {
        let dir = std::env::var_os("BERTH_KEEP_FIXTURE").map_or(rig.root.join("fixture"), PathBuf::from);
        make_fixture(rig, &dir);
        assert_carries_on_from(rig, &dir);
    });
}

fn records(berth: &Agent) -> Vec<(String, Value)> {
    let database = Connection::open(berth.dir.join("state/state.db")).unwrap();
    let mut query = database.prepare("SELECT key, body FROM records ORDER BY key").unwrap();
    let record = |row: &rusqlite::Row| Ok((row.get(0)?, serde_json::from_slice(&row.get::<_, Vec<u8>>(1)?).unwrap()));
    query.query_map([], record).unwrap().map(Result::unwrap).collect()
}

fn put_record(berth: &Agent, key: &str, body: &Value) {
    let body = body.to_string().into_bytes();
    let checksum = crc32fast::hash(&[key.as_bytes(), &1_u32.to_be_bytes(), &body].concat());
    let database = Connection::open(berth.dir.join("state/state.db")).unwrap();
    database.execute("INSERT OR REPLACE INTO records VALUES (?1, 1, ?2, ?3)", params![key, checksum, body]).unwrap();
}

#[test]
fn what_a_later_release_added_survives_when_this_one_rewrites_the_records() {
    /// Parts of records that outlast all that this test does.
    const PLACES: [&str; 11] = [
        "",
        "/life",
        "/spec",
        "/spec/mount",
        "/provision",
        "/claims/0",
        "/claims/0/want",
        "/attachments/0",
        "/staging",
        "/targets/0",
        "/members/0",
    ];
    isolated(|rig| {
        let (mut berth, san) = restore(rig, &format_1());
        let (later, mut marked) = (json!({"quota": [u64::MAX, -1, 0.5, "é", null]}), Vec::new());
        for (key, mut body) in records(&berth) {
            let is_wanted = key == "identity" || ["db", "share", "pending"].iter().any(|name| body["name"] == *name);
            for place in PLACES.iter().filter(|_| is_wanted) {
                body.pointer_mut(place).into_iter().for_each(|part| part["later"] = later.clone());
            }
            put_record(&berth, &key, &body);
            marked.extend(is_wanted.then_some((key, body)));
        }
        put_record(&berth, "quota/share", &later);

        berth.start();
        san.start();
        for line in [
            "wait --for postgres",
            "volume expand db --size 4GiB",
            "volume update db --label a=b",
            "mount share --for newcomer --read-only",
            "snapshot create old pending",
        ] {
            berth.ok(line);
        }
        berth.stop();
        let after: std::collections::BTreeMap<_, _> = records(&berth).into_iter().collect();
        let rewritten = marked.iter().filter(|(key, before)| after[key] != *before);
        let kinds: std::collections::BTreeSet<_> = rewritten.map(|(key, _)| key.split('/').next().unwrap()).collect();
        assert_eq!(Vec::from_iter(kinds), ["footprint", "identity", "snapshot", "volume"]);
        for (key, before) in &marked {
            for place in PLACES.iter().filter(|place| before.pointer(place).is_some()) {
                assert_eq!(after[key].pointer(&format!("{place}/later")), Some(&later), "{key}{place}");
            }
        }
        assert_eq!(after["quota/share"], later);
    });
}
