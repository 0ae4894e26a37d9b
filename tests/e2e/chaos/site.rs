//! Three agents and three etcd members, each on a machine of its own, and one storage array.

use std::process::{Child, Command};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread::sleep;
use std::time::Duration;

use parking_lot::RwLock;
use protobuf::Message;

use super::network::Machine;
use crate::cluster::nodes;
use crate::cluster::tls::Certificates;
use crate::etcd;
use crate::harness::*;

pub struct Node {
    pub name: String,
    pub agent: Agent,
    pub plugin: Plugin,
    pub machine: Machine,
    /// Held for reading by each call that its plugin is in.
    calls: Arc<RwLock<()>>,
}

pub struct Member {
    pub machine: Machine,
    command: Command,
    pub process: Child,
}

pub struct Site {
    pub nodes: Vec<Node>,
    pub members: Vec<Member>,
    /// Each CSI call takes up to this many milliseconds, so that faults land in the middle of calls.
    pub slowness: Arc<AtomicU64>,
}

impl Site {
    pub fn build(rig: &Rig) -> Self {
        let machines: Vec<_> = (1..=3).map(Machine::new).collect();
        let addresses: Vec<_> = machines.iter().map(|machine| machine.address.as_str()).collect();
        let tls = cfg!(feature = "tls").then(|| Certificates::make(&rig.root.join("tls"), &addresses));
        let scheme = if tls.is_some() { "https" } else { "http" };
        let urls: Vec<_> = machines.iter().map(|machine| format!("{scheme}://{}:2379", machine.address)).collect();
        let peers: Vec<_> = machines.iter().map(|machine| format!("{}:2380", machine.address)).collect();
        let member = |(number, machine): (usize, Machine)| {
            let mut command = etcd::command(number, &peers, &urls[number], &rig.root.join(format!("etcd{number}")));
            command.arg(format!("--listen-metrics-urls=http://{}:2381", machine.address));
            // Often enough that a node which was cut off finds its place in the history gone.
            command.args(["--auto-compaction-mode=periodic", "--auto-compaction-retention=2s"]);
            tls.iter().for_each(|tls| tls.serve(&mut command));
            Member { process: machine.run(|| command.spawn().unwrap()), command, machine }
        };
        let members = machines.into_iter().enumerate().map(member).collect();

        let slowness = Arc::default();
        let node = |number: usize| {
            let (name, plugin) = (format!("n{number}"), rig.plugin(Offer::on_node(number)).started());
            let mut agent = rig.agent(&name).with_plugin("san", &plugin).with("cluster", "node_timeout", "2s");
            // An opposite call waits this long for one that a silent node may still have in flight.
            agent.set("plugins.san", "timeout", "20s");
            agent.set("cluster", "etcd", urls.iter().cycle().skip(number).take(3).collect::<Vec<_>>());
            match &tls {
                Some(tls) => tls.present(&mut agent),
                None => agent.set("cluster", "insecure", true),
            }
            let mut node = Node { name, agent, plugin, machine: Machine::new(10 + number), calls: Arc::default() };
            node.slow_down(&slowness);
            node.remember_boot();
            node.start();
            node
        };
        Self { nodes: (1..=3).map(node).collect(), members, slowness }
    }

    /// Waits until `witness` sees a leader other than `deposed`, and gives its place among the nodes.
    pub fn leader(&self, witness: usize, deposed: Option<usize>) -> usize {
        let mut found = None;
        until(|| {
            let listed = nodes(&self.nodes[witness].agent);
            found = listed.iter().position(|node| node["leader"] == true);
            found.is_some() && found != deposed
        });
        found.unwrap()
    }

    /// The same among the members of etcd.
    pub fn etcd_leader(&self, deposed: Option<usize>) -> usize {
        let leads = |number: &usize| {
            let metrics = etcd::http(&format!("{}:2381", self.members[*number].machine.address), "GET /metrics", "");
            metrics.is_some_and(|text| text.contains("\netcd_server_is_leader 1"))
        };
        let mut found = None;
        until(|| {
            found = (0..3).filter(|number| Some(*number) != deposed).find(leads);
            found.is_some() || {
                sleep(Duration::from_millis(100));
                false
            }
        });
        found.unwrap()
    }
}

impl Member {
    pub fn start(&mut self) {
        self.process = self.machine.run(|| self.command.spawn().unwrap());
    }
}

impl Node {
    pub fn start(&mut self) {
        // The nodes share a kernel, and each must find the boot id that it last saw.
        set_boot_id(&self.agent.dir.join("boot"));
        self.machine.run(|| self.agent.start());
    }

    pub fn cut_power(&mut self) {
        let _no_call_is_running = self.calls.write();
        self.agent.cut_power(&[&self.plugin]);
        self.remember_boot();
    }

    pub fn cut_from_storage(&self) {
        let _no_call_is_running = self.calls.write();
        self.plugin.lose_mounts();
    }

    fn remember_boot(&self) {
        write(self.agent.dir.join("boot"), &read("/proc/sys/kernel/random/uuid"));
    }

    fn slow_down(&self, slowness: &Arc<AtomicU64>) {
        self.delay(rpc::CREATE, slowness);
        self.delay(rpc::ATTACH, slowness);
        self.delay(rpc::STAGE, slowness);
        self.delay(rpc::UNSTAGE, slowness);
        self.delay(rpc::DETACH, slowness);
        self.delay(rpc::DELETE, slowness);
    }

    fn delay<Q: Message, R: Message>(&self, rpc: rpc::Rpc<Q, R>, slowness: &Arc<AtomicU64>) {
        let (slowness, calls, count) = (slowness.clone(), self.calls.clone(), AtomicU64::new(0));
        self.plugin.answer(rpc, ALWAYS, move |_, proceed| {
            let _running = calls.read();
            sleep(Duration::from_millis(slowness.load(SeqCst) * (count.fetch_add(1, SeqCst) % 5) / 4));
            proceed()
        });
    }
}
