//! SIGKILL, again and again, while volumes are taken through their lives. A plain test has a few kills; `make soak`
//! has a thousand.
//!
//! A request that was acknowledged is never sent again, so one that was lost leaves its worker waiting in vain. The
//! built-in plugin runs inside the agent, so it is killed as well, in the middle of mkfs, freezes and copies.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{env, thread};

use protobuf::Message;

use crate::harness::*;

/// The plugin of each worker.
const WORKERS: [&str; 4] = ["san", "san", "san", "local"];
/// The longest that a CSI call is made to take, before its effect and again after it.
const SLOWNESS_MS: usize = 15;

#[derive(Default)]
struct Tally {
    is_over: AtomicBool,
    acknowledged: AtomicUsize,
    /// Requests whose agent died under them, so that they may or may not have been taken.
    cut_off: AtomicUsize,
    lives: AtomicUsize,
}

/// Ends the work even if the thread that has it panics.
struct Ending<'a>(&'a Tally);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.is_over.store(true, SeqCst);
    }
}

struct Worker<'a> {
    berth: &'a Agent,
    tally: &'a Tally,
    plugin: &'a str,
    at: PathBuf,
}

impl Worker<'_> {
    /// One volume from its creation to the deletion of its last copy, with its data checked on the way.
    fn live(&self, name: &str) {
        let (copy, plugin) = (&format!("{name}-copy"), self.plugin);
        let is_ready = |volume: &Value| volume["state"] == "ready";
        self.change(&format!("volume create {name} --plugin {plugin} --size 8MiB --sharing all"), name, is_ready);
        self.change(&format!("volume expand {name} --size 12MiB"), name, |volume| volume["size_bytes"] == 12 << 20);
        let path = self.mount(name, "writer", "");
        File::create(path.join("row")).and_then(|mut row| row.write_all(name.as_bytes())).unwrap();
        self.mount(name, "reader", &format!("--read-only --at {}", self.at.display()));
        self.unmount(name, "writer");
        assert_eq!(read(self.at.join("row")), name);
        self.change(&format!("snapshot create {name} {name}"), name, |snapshot| snapshot["ready"] == true);
        self.unmount(name, "reader");
        self.change(&format!("volume rm {name}"), name, Value::is_null);

        self.change(&format!("volume create {copy} --plugin {plugin} --from-snapshot {name}"), copy, is_ready);
        self.change(&format!("snapshot rm {name}"), name, Value::is_null);
        assert_eq!(read(self.mount(copy, "checker", "").join("row")), name);
        self.unmount(copy, "checker");
        self.change(&format!("volume rm {copy}"), copy, Value::is_null);
        self.tally.lives.fetch_add(1, SeqCst);
    }

    fn mount(&self, name: &str, role: &str, flags: &str) -> PathBuf {
        let consumer = format!("{name}-{role}");
        let line = format!("mount {name} --for {consumer} {flags}");
        let volume = self.change(&line, name, |volume| claim(volume, &consumer)["state"] == "mounted");
        claim(&volume, &consumer)["path"].as_str().unwrap().into()
    }

    fn unmount(&self, name: &str, role: &str) {
        let consumer = format!("{name}-{role}");
        self.change(&format!("unmount {name} --for {consumer}"), name, |volume| claim(volume, &consumer).is_null());
    }

    /// Sends `line` until it is acknowledged, and then only watches the volume or snapshot `name`, null if absent.
    fn change(&self, line: &str, name: &str, is_done: impl Fn(&Value) -> bool) -> Value {
        until(|| {
            let ended = self.berth.spawn(&format!("{line} --no-wait")).finish();
            assert!(matches!(ended.code, Some(0 | 3)), "{line}: {}", ended.stderr);
            self.tally.cut_off.fetch_add(usize::from(ended.stderr.contains("closed the connection")), SeqCst);
            ended.code == Some(0)
        });
        self.tally.acknowledged.fetch_add(1, SeqCst);
        let (kind, mut found) = (if line.starts_with("snapshot") { "snapshot" } else { "volume" }, Value::Null);
        let look = || {
            let listed = self.berth.spawn(&format!("{kind} ls --json")).finish();
            let Ok(all) = serde_json::from_str::<Vec<Value>>(&listed.stdout) else { return listed.stderr };
            found = all.into_iter().find(|entry| entry["name"] == name).unwrap_or_default();
            if is_done(&found) { line.to_owned() } else { found.to_string() }
        };
        until_equal(look, line);
        found
    }
}

fn claim<'a>(volume: &'a Value, consumer: &str) -> &'a Value {
    volume["claims"].as_array().into_iter().flatten().find(|it| it["consumer"] == consumer).unwrap_or(&Value::Null)
}

fn slow_down<Q: Message, R: Message>(san: &Plugin, rpc: rpc::Rpc<Q, R>, seed: u64) {
    let dice = parking_lot::Mutex::new(Dice(seed));
    san.answer(rpc, ALWAYS, move |_, proceed| {
        let pauses = [(); 2].map(|()| Duration::from_millis(dice.lock().below(SLOWNESS_MS) as u64));
        thread::sleep(pauses[0]);
        proceed().inspect(|_| thread::sleep(pauses[1]))
    });
}

/// The lines of the mount table for `dir`. They hold each mount's id, so a mount that was made anew shows.
fn table_at(dir: &Path) -> Vec<String> {
    let point = format!(" {} ", dir.display());
    read("/proc/self/mountinfo").lines().filter(|line| line.contains(&point)).map(Into::into).collect()
}

#[test]
fn sigkill_under_load_loses_nothing_and_leaks_nothing() {
    isolated(|rig| {
        let setting = |name, default| env::var(name).map_or(default, |value| value.parse().unwrap());
        let (kills, seed) = (setting("BERTH_SOAK_KILLS", 20), setting("BERTH_SOAK_SEED", 1));
        let (san, started) = (rig.plugin(Offer::default()).started(), Instant::now());
        let mut berth = rig.agent("n1").with_plugin("san", &san).started();
        let anchors = ["san", "local"].map(|plugin| {
            berth.ok(&format!("volume create {plugin}-anchor --plugin {plugin} --size 8MiB"));
            let path = berth.mount(&format!("{plugin}-anchor --for anchor"));
            write(path.join("row"), "kept");
            (table_at(&path), path)
        });
        macro_rules! slow_down { ($($rpc:ident)+) => { $(slow_down(&san, rpc::$rpc, seed);)+ } }
        slow_down!(CREATE ATTACH STAGE PUBLISH UNPUBLISH UNSTAGE DETACH DELETE);
        slow_down!(EXPAND NODE_EXPAND CREATE_SNAPSHOT DELETE_SNAPSHOT);

        let (client, tally, mut dice) = (rig.agent("n1"), Tally::default(), Dice(seed));
        let (mut in_calls, mut in_starts) = (0, 0);
        thread::scope(|scope| {
            for (number, plugin) in WORKERS.into_iter().enumerate() {
                let worker =
                    Worker { berth: &client, tally: &tally, plugin, at: rig.root.join(format!("srv{number}")) };
                scope.spawn(move || {
                    let _ending = Ending(worker.tally);
                    let lives = (0..).take_while(|life| *life == 0 || !worker.tally.is_over.load(SeqCst));
                    lives.for_each(|life| worker.live(&format!("w{number}-{life}")));
                });
            }
            let _ending = Ending(&tally);
            for kill in (1..=kills).take_while(|_| !tally.is_over.load(SeqCst)) {
                // Counted in work done, not in time, so that a slow machine is tried as hard as a fast one.
                let progress = || tally.acknowledged.load(SeqCst) + rig.array.steps().len();
                let (is_early, due) = (dice.below(8) == 0, progress() + 1 + dice.below(8));
                until(|| is_early || progress() >= due || tally.is_over.load(SeqCst));
                thread::sleep(Duration::from_micros(dice.below(2000 * SLOWNESS_MS) as u64));
                in_starts += usize::from(is_early);
                in_calls += usize::from(rig.array.is_busy());
                berth.kill();
                rig.array.lock().calls.clear();
                for (table, path) in &anchors {
                    assert_eq!((&table_at(path), &*read(path.join("row"))), (table, "kept"), "after kill {kill}");
                }
                berth.launch();
                if kill % 100 == 0 {
                    report(&format!(
                        "{kill} kills, {} volume lives, {:.0?}",
                        tally.lives.load(SeqCst),
                        started.elapsed()
                    ));
                }
            }
        });

        for line in ["unmount --for anchor", "volume rm san-anchor", "volume rm local-anchor"] {
            berth.ok(line);
        }
        berth.await_no_problem();
        berth.stop();
        assert_nothing_is_left(rig, &berth);
        let [lives, acknowledged, cut_off] =
            [tally.lives, tally.acknowledged, tally.cut_off].map(AtomicUsize::into_inner);
        report(&format!(
            "{kills} kills, seed {seed}: {in_calls} with a call in flight, {in_starts} just after a start"
        ));
        report(&format!("{lives} volume lives; {acknowledged} requests acknowledged, {cut_off} cut off and repeated"));
        report("nothing lost; no volume, snapshot, mount, loop device, directory or record left");
    });
}

fn assert_nothing_is_left(rig: &Rig, berth: &Agent) {
    rig.assert_clean();
    assert_eq!(rig.array.lock().snapshots.len(), 0);
    until_equal(|| loop_devices_of(&rig.root), [] as [PathBuf; 0]);
    let data = berth.dir.join("state-data");
    assert_eq!(Vec::from_iter(files_in(&data).into_keys()), [data.join("count"), data.join("identity")]);
    for tree in ["run/mounts", "run/plugins/san", "run/plugins/local"] {
        let left = fs::read_dir(berth.dir.join(tree)).unwrap().map(|entry| entry.unwrap().path());
        assert_eq!(Vec::from_iter(left), [] as [PathBuf; 0]);
    }
    let database = rusqlite::Connection::open(berth.dir.join("state/state.db")).unwrap();
    let keys = "SELECT group_concat(key) FROM records WHERE key NOT LIKE 'node/%'";
    assert_eq!(database.query_row(keys, [], |row| row.get(0)), Ok("identity".to_owned()));
}
