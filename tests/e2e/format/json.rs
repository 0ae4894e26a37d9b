//! The keys and types of every `--json` output, against those that the first release printed.

use std::path::Path;

use crate::harness::*;

/// The type of each value. An array stands for its first item.
fn shape(value: &Value) -> Value {
    match value {
        Value::Null => Value::Null,
        Value::Bool(_) => "bool".into(),
        Value::Number(_) => "number".into(),
        Value::String(_) => "string".into(),
        Value::Array(items) => items.iter().take(1).map(shape).collect(),
        Value::Object(fields) => fields.iter().map(|(key, value)| (key.clone(), shape(value))).collect(),
    }
}

/// A later release may add keys, and fill what was null or empty.
fn assert_extends(present: &Value, released: &Value, place: &str) {
    match (present, released) {
        (_, Value::Null) => {}
        (Value::Array(_), Value::Array(items)) => {
            items.iter().for_each(|item| assert_extends(&present[0], item, place))
        }
        (Value::Object(_), Value::Object(fields)) => {
            for (key, released) in fields {
                let place = format!("{place} .{key}");
                assert_extends(present.get(key).unwrap_or_else(|| panic!("{place} is gone")), released, &place);
            }
        }
        _ => assert_eq!(present, released, "{place}"),
    }
}

/// Each command, and the shape of what it prints.
fn run_every_command(rig: &Rig) -> Vec<(String, Value)> {
    let mut offer = Offer { topology: [("zone".into(), "a".into())].into(), max_volumes: 8, ..Offer::default() };
    offer.controller.as_mut().unwrap().push(ControllerCan::GET_SNAPSHOT);
    let san = rig.plugin(offer);
    san.start();
    let berth = rig.agent("n1").with_plugin("san", &san).with("local", "enabled", false).started();
    berth.await_plugin("san", "ready");
    berth.set_secret("login", "correct-horse");
    let old = rig.array.add("old");
    let manifest = rig.root.join("share.toml");
    write(&manifest, "[volumes.share]\nplugin = 'san'");

    let mut shapes = Vec::new();
    let mut note = |label: &str, printed: Value| shapes.push((label.to_owned(), shape(&printed)));
    let mut run = |lines: &[&str]| {
        for line in lines {
            let full = line
                .replace("FILE", manifest.to_str().unwrap())
                .replace("ID", &old.id)
                .replace("LUN", &old.context["lun"]);
            note(line, berth.json(&full));
        }
    };
    run(&[
        "volume create db --plugin san --size 1GiB --max-size 4GiB --fs-type xfs --mount-flag noatime --param pool=tank \
         --mutable-param iops=100 --secret password=login --label tier=gold --group disks --topology-required zone=a \
         --topology-preferred zone=a --capability SINGLE_NODE_READER_ONLY:block",
        "volume register old --plugin san --external-id ID --context lun=LUN --topology zone=a",
        "apply FILE",
        "mount db --for app",
        "wait --for app",
        "mount db --for standby --queue --no-wait",
        "volume expand db --size 2GiB",
        "volume modify db --mutable-param iops=900",
        "volume update db --label owner=me",
        "volume retry db",
        "volume remount db",
        "volume inspect db",
        "volume stats db",
        "volume ls",
        "volume ls --external --plugin san",
        "snapshot create db nightly --param tier=cold",
        "snapshot create-group both old share",
        "snapshot inspect nightly",
        "snapshot inspect nightly --external",
        "snapshot ls",
        "snapshot ls --external --plugin san",
        "volume create restored --plugin san --from-snapshot nightly",
        "plugin ls",
        "plugin inspect san",
        "plugin capacity san",
        "secret ls",
        "node ls",
        "events",
        "metrics",
        "check FILE",
        "completions bash",
    ]);
    san.fail(rpc::CREATE, 1, Code::INVALID_ARGUMENT, "there is no such pool");
    berth.fails(1, "volume create refused --plugin san");
    run(&[
        "volume inspect refused",
        "status",
        "unmount --for standby",
        "unmount --for app",
        "snapshot rm nightly",
        "volume rm db",
        "volume deregister old",
        "secret rm login",
        "node drain n1",
        "node activate n1",
        "node rm n2",
    ]);
    let stored = Running::start(berth.command("secret set other --json"), b"battery-staple").expect(0);
    note("secret set other", serde_json::from_str(&stored.stdout).unwrap());
    note("shutdown", berth.json("shutdown"));
    shapes
}

#[test]
fn every_command_prints_the_keys_and_types_that_were_released() {
    isolated(|rig| {
        let shapes = run_every_command(rig);
        if let Some(file) = std::env::var_os("BERTH_KEEP_JSON") {
            write(file, &shapes.iter().map(|(line, shape)| format!("{line} => {shape}\n")).collect::<String>());
        }
        let released = read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-1-names/json.txt"));
        assert!(!released.is_empty());
        for (line, released) in released.lines().map(|pair| pair.split_once(" => ").unwrap()) {
            let (_, present) =
                shapes.iter().find(|(ran, _)| ran == line).unwrap_or_else(|| panic!("{line} was not run"));
            assert_extends(present, &serde_json::from_str(released).unwrap(), line);
        }
    });
}
