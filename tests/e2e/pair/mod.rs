//! Two heads on one etcd and one array with no attach step, and a service that writes all the time.

mod cable;
mod failover;
mod power;
mod records;

use std::collections::BTreeSet;
use std::fs;
use std::sync::Arc;
use std::time::Duration;

use self::cable::Cable;
use self::power::Power;
use crate::cluster::{LONG, nodes};
use crate::etcd::Etcd;
use crate::harness::*;

pub const NAMES: [&str; 2] = ["n1", "n2"];

/// Each line of its log is the node, the process id and the time in microseconds.
const WRITER: &str = r#"exec >>"$BERTH_PATH/log" 9<> <(:)
while echo "$1 $$ ${EPOCHREALTIME/[.,]/}"; do read -r -t 0.02 -u 9; done"#;

pub struct Head {
    pub agent: Agent,
    pub cable: Cable,
    pub power: Power,
    plugin: Arc<Plugin>,
}

pub struct Pair<'a> {
    rig: &'a Rig,
    pub heads: [Head; 2],
}

/// The writes of one process of the service.
#[derive(Debug)]
pub struct Run {
    pub head: usize,
    first: Duration,
    last: Duration,
}

impl<'a> Pair<'a> {
    /// Not started yet.
    pub fn new(rig: &'a Rig, etcd: &Etcd) -> Self {
        write(rig.root.join("writer"), WRITER);
        let head = |number: usize| {
            let mut offer = Offer::on_node(number + 1);
            offer.controller.iter_mut().for_each(|it| it.retain(|can| *can != ControllerCan::PUBLISH_UNPUBLISH_VOLUME));
            let (plugin, cable) = (Arc::new(rig.plugin(offer).started()), Cable::to(&etcd.addresses()[0]));
            let mut agent = rig.agent(NAMES[number]).with_plugin("san", &plugin);
            agent.set("cluster", "etcd", [&cable.address]);
            agent.set("cluster", "node_timeout", LONG);
            write(agent.dir.join("boot"), &read("/proc/sys/kernel/random/uuid"));
            let head = Head { power: Power::new(&agent.dir, Arc::clone(&plugin)), agent, cable, plugin };
            head.install_service("");
            head
        };
        Self { rig, heads: [0, 1].map(head) }
    }

    pub fn with(mut self, key: &str, value: impl serde::Serialize + Copy) -> Self {
        self.heads.iter_mut().for_each(|head| head.agent.set("cluster", key, value));
        self
    }

    pub fn with_watchdogs(mut self, seconds: u64) -> Self {
        for head in &mut self.heads {
            head.agent.set("cluster", "watchdog", head.power.add_watchdog(Duration::from_secs(seconds)));
        }
        self.with("watchdog_timeout", &format!("{seconds}s"))
    }

    pub fn with_fence_command(self) -> Self {
        let root = self.rig.root.display();
        let script = format!("cd {root}/$1 && test -e bmc && touch off && while test -e off; do sleep 0.02; done");
        let command = self.heads[0].agent.hook("power-off", &script);
        self.with("fence_command", [&command])
    }

    /// The first head leads.
    pub fn started(mut self) -> Self {
        for (head, name) in self.heads.iter_mut().zip(NAMES) {
            head.start();
            until(|| head.standings().contains(&format!("{name}:ready/active")));
            head.agent.await_plugin("san", "ready");
        }
        self
    }

    /// The service runs on the first head.
    pub fn serving(self) -> Self {
        let pair = self.started();
        pair.heads[0].agent.create("share");
        pair.heads[0].agent.ok("mount share --for nfs --any-node --prefer n1");
        pair.await_writer(0);
        pair
    }

    /// In the order of the log. Fails if a process has written again after another.
    #[track_caller]
    pub fn runs(&self) -> Vec<Run> {
        let logs: Vec<_> = self.rig.array.lock().volumes.values().map(|volume| volume.data.join("log")).collect();
        let log = logs.iter().find_map(|log| fs::read_to_string(log).ok()).unwrap_or_default();
        let (mut runs, mut writers, mut writer) = (Vec::<Run>::new(), BTreeSet::new(), "");
        for line in log.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')) {
            let (by, time) = line.rsplit_once(' ').unwrap();
            let time = Duration::from_micros(time.parse().unwrap());
            if std::mem::replace(&mut writer, by) != by {
                assert!(writers.insert(by), "two writers: {by} wrote again after {:?}", runs.last());
                runs.push(Run { head: usize::from(by.starts_with(NAMES[1])), first: time, last: time });
            }
            runs.last_mut().unwrap().last = time;
        }
        runs
    }

    /// The heads that have written, in their order.
    #[track_caller]
    pub fn writers(&self) -> Vec<usize> {
        self.runs().iter().map(|run| run.head).collect()
    }

    /// Waits for a further write, and gives the head that made it.
    #[track_caller]
    pub fn writer(&self) -> usize {
        let latest = || self.runs().pop().map(|run| (run.head, run.last));
        let before = latest();
        until(|| latest() != before);
        latest().unwrap().0
    }

    #[track_caller]
    pub fn await_writer(&self, head: usize) {
        until_equal(|| self.writer(), head);
    }

    /// How long nothing was written before the present process began.
    pub fn last_gap(&self) -> Duration {
        let [.., before, present] = &self.runs()[..] else { panic!("the service has never moved") };
        present.first.saturating_sub(before.last)
    }
}

impl Head {
    /// `before` is shell code that the hook runs first.
    pub fn install_service(&self, before: &str) {
        let (dir, name) = (self.agent.dir.display(), self.agent.dir.file_name().unwrap().display());
        let start = format!("setsid bash ../writer {name} >/dev/null 2>&1 & echo $! >writer.pid");
        let script = format!(
            "cd {dir}; {before}\ncase $1 in\n\
             start) test -e writer.pid || {{ {start}; }} ;;\n\
             stop) test ! -e writer.pid || kill -9 $(cat writer.pid); rm -f writer.pid ;;\nesac"
        );
        self.agent.hook("nfs", &script);
    }

    pub fn start(&mut self) {
        // The heads share a kernel, and each must find the boot id that it last saw.
        set_boot_id(&self.agent.dir.join("boot"));
        self.agent.launch();
        self.power.supply(Some(self.agent.pid()));
        until(|| self.agent.spawn("status").finish().code == Some(0));
    }

    /// Waits for an exit that is on its way.
    pub fn exited(&mut self) {
        self.power.supply(None);
        self.agent.exited();
    }

    pub fn restart(&mut self, signal: rustix::process::Signal) {
        self.agent.signal(signal);
        self.exited();
        self.start();
    }

    /// After its power was cut.
    pub fn power_on(&mut self) {
        self.agent.cut_power(&[&self.plugin]);
        self.boot();
    }

    pub fn boot(&mut self) {
        write(self.agent.dir.join("boot"), &read("/proc/sys/kernel/random/uuid"));
        self.power.restore();
        self.start();
    }

    /// Such as `n1:ready/active n2:fenced/fenced`.
    pub fn standings(&self) -> String {
        let show = |node: &Value| format!("{}:{}/{}", node["name"], node["state"], node["standing"]).replace('"', "");
        nodes(&self.agent).iter().map(show).collect::<Vec<_>>().join(" ")
    }

    pub fn is_armed(&self, head: usize) -> bool {
        nodes(&self.agent).get(head).is_some_and(|node| node["armed"] == true)
    }
}

pub const BOTH_ACTIVE: &str = "n1:ready/active n2:ready/active";
