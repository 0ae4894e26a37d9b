//! Rounds of requests and faults on a whole cluster. As a plain test it tries each fault once; `make chaos` goes on.
//!
//! A request that was acknowledged is never sent again, so the audit after each round finds one that was lost. The
//! array notes a second attach, or a detach from under a mount, the moment it is asked for.

mod ledger;
mod network;
mod pair;
mod site;

use std::env;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use self::ledger::{FLOATING, Ledger};
use self::site::Site;
use crate::cluster::{has_etcd, states};
use crate::harness::*;

/// The longest that a CSI call is made to take.
const SLOWNESS_MS: u64 = 80;

#[derive(Clone, Copy, Debug)]
enum Fault {
    PauseLeader,
    KillLeader,
    /// It is back before its lease has lapsed.
    RestartLeader,
    UnplugLeader,
    PauseEtcdLeader,
    KillEtcdLeader,
    /// Its clients still reach it.
    PartEtcdLeaderFromPeers,
    /// The node with the floating volume loses power, and is fenced.
    PowerCut,
    /// That node is cut from the network and the storage, is fenced, and comes back with its leftovers.
    Zombie,
}

const FAULTS: [Fault; 9] = [
    Fault::PauseLeader,
    Fault::KillEtcdLeader,
    Fault::KillLeader,
    Fault::PowerCut,
    Fault::PauseEtcdLeader,
    Fault::UnplugLeader,
    Fault::RestartLeader,
    Fault::PartEtcdLeaderFromPeers,
    Fault::Zombie,
];

struct Run<'a> {
    rig: &'a Rig,
    site: Site,
    ledger: Ledger,
    dice: Dice,
    /// Requests of this round that are not sent yet, and those that are.
    unsent: Vec<String>,
    sent: Vec<(String, Running)>,
    acknowledged: usize,
    repeated: usize,
    failovers: Vec<Duration>,
}

#[test]
fn faults_cause_no_double_attach_no_leak_and_no_lost_request() {
    isolated(|rig| {
        if !has_etcd() {
            return;
        }
        if !network::build_switch() {
            return cannot_run("it needs `ip`, and a kernel with bridge and veth");
        }
        let (rounds, seed) = (setting("BERTH_CHAOS_ROUNDS", FAULTS.len()), setting("BERTH_CHAOS_SEED", 1));
        let (ledger, unsent, sent, failovers) = Default::default();
        let (site, dice) = (Site::build(rig), Dice(seed as u64));
        let mut run = Run { rig, site, ledger, dice, unsent, sent, acknowledged: 0, repeated: 0, failovers };
        run.await_all_ready();
        run.insist(&format!("volume create {FLOATING} --plugin san"));
        run.insist(&format!("mount {FLOATING} --for {FLOATING} --any-node"));

        for (round, fault) in (1..=rounds).zip(FAULTS.into_iter().cycle()) {
            let started = Instant::now();
            run.round(round, fault);
            report(&format!("round {round}: {fault:?}, {:.1?}", started.elapsed()));
        }
        let last = [format!("unmount --for {FLOATING}"), format!("volume rm {FLOATING}")];
        run.ledger.close().iter().chain(&last).for_each(|command| run.insist(command));
        rig.assert_clean();
        run.summarize(rounds, seed);
    });
}

fn setting(name: &str, default: usize) -> usize {
    env::var(name).map_or(default, |value| value.parse().unwrap())
}

fn spread(mut times: Vec<Duration>) -> String {
    times.sort();
    let [least, median, most] = [0, times.len() / 2, times.len() - 1].map(|index| times[index]);
    format!("{} times: least {least:.2?}, median {median:.2?}, most {most:.2?}", times.len())
}

impl Run<'_> {
    fn round(&mut self, round: usize, fault: Fault) {
        eprintln!("round {round}: {fault:?}");
        self.site.slowness.store(SLOWNESS_MS, SeqCst);
        self.unsent = self.ledger.advance(&mut self.dice);
        let fenced = self.inflict(fault);

        self.site.slowness.store(0, SeqCst);
        let mut again = Vec::new();
        for (command, running) in std::mem::take(&mut self.sent) {
            match running.finish().code {
                Some(0) => self.acknowledged += 1,
                _ => again.push(command),
            }
        }
        self.repeated += again.len();
        self.await_all_ready();
        again.extend(fenced.into_iter().flat_map(|node| self.ledger.claims_on(node)));
        again.iter().for_each(|command| self.insist(&format!("{command} --no-wait")));
        self.insist(&format!("wait --for {FLOATING}"));
        self.ledger.audit(&self.site, self.rig, round);
    }

    /// Breaks something in the middle of this round's requests, and mends it. Gives the node that was fenced.
    fn inflict(&mut self, fault: Fault) -> Option<usize> {
        let victim = match fault {
            Fault::PowerCut | Fault::Zombie => self.floating_node(0),
            Fault::PauseEtcdLeader | Fault::KillEtcdLeader | Fault::PartEtcdLeaderFromPeers => {
                self.site.etcd_leader(None)
            }
            _ => self.site.leader(0, None),
        };
        let early = self.dice.below(self.unsent.len() + 1);
        self.send(early);
        sleep(Duration::from_millis(self.dice.below(2 * SLOWNESS_MS as usize) as u64));
        match fault {
            Fault::PauseLeader => {
                self.site.nodes[victim].agent.signal(Signal::STOP);
                self.outlive_leader(victim);
                self.site.nodes[victim].agent.signal(Signal::CONT);
            }
            Fault::KillLeader => {
                self.site.nodes[victim].agent.kill();
                self.outlive_leader(victim);
                self.site.nodes[victim].start();
            }
            Fault::RestartLeader => {
                self.site.nodes[victim].agent.kill();
                self.send(usize::MAX);
                self.site.nodes[victim].start();
            }
            Fault::UnplugLeader => {
                self.site.nodes[victim].machine.unplug();
                self.outlive_leader(victim);
                self.site.nodes[victim].machine.plug_in();
            }
            Fault::PauseEtcdLeader => {
                let pid = Pid::from_child(&self.site.members[victim].process);
                kill_process(pid, Signal::STOP).unwrap();
                self.outlive_etcd_leader(victim);
                kill_process(pid, Signal::CONT).unwrap();
            }
            Fault::KillEtcdLeader => {
                let process = &mut self.site.members[victim].process;
                process.kill().and_then(|()| process.wait()).unwrap();
                self.outlive_etcd_leader(victim);
                self.site.members[victim].start();
            }
            Fault::PartEtcdLeaderFromPeers => {
                self.part_from_peers(victim, true);
                self.outlive_etcd_leader(victim);
                self.part_from_peers(victim, false);
            }
            Fault::PowerCut => {
                // Stopped first, so that the calls it had made end while their directories are there.
                self.site.nodes[victim].agent.signal(Signal::STOP);
                self.await_down(victim);
                self.site.nodes[victim].cut_power();
                self.fence(victim);
                self.site.nodes[victim].start();
            }
            Fault::Zombie => {
                self.site.nodes[victim].machine.unplug();
                self.await_down(victim);
                self.site.nodes[victim].cut_from_storage();
                self.fence(victim);
                self.site.nodes[victim].machine.plug_in();
            }
        }
        let fenced = matches!(fault, Fault::PowerCut | Fault::Zombie).then_some(victim);
        fenced.inspect(|node| self.insist(&format!("node activate {}", self.site.nodes[*node].name)))
    }

    /// Gives some of this round's requests to any nodes, sound or not.
    fn send(&mut self, most: usize) {
        for _ in 0..most.min(self.unsent.len()) {
            let command = self.unsent.swap_remove(self.dice.below(self.unsent.len()));
            let agent = &self.site.nodes[self.dice.below(3)].agent;
            self.sent.push((command.clone(), agent.spawn(&format!("{command} --no-wait --timeout 8s"))));
        }
    }

    /// Asks until the answer is yes.
    fn insist(&self, command: &str) {
        self.insist_at(0, command);
    }

    fn insist_at(&self, node: usize, command: &str) {
        let ask = || {
            let ended = self.site.nodes[node].agent.spawn(&format!("{command} --timeout 20s")).finish();
            if ended.code == Some(0) { String::new() } else { format!("{command}: {}", ended.stderr) }
        };
        until_equal(ask, "");
    }

    fn outlive_leader(&mut self, leader: usize) {
        self.send(usize::MAX);
        self.site.leader((leader + 1) % 3, Some(leader));
        self.linger();
    }

    fn outlive_etcd_leader(&mut self, leader: usize) {
        self.send(usize::MAX);
        self.site.etcd_leader(Some(leader));
        self.linger();
    }

    /// So that the old leader comes back at any point of its successor's work.
    fn linger(&mut self) {
        sleep(Duration::from_millis(self.dice.below(500) as u64));
    }

    fn part_from_peers(&self, member: usize, is_parted: bool) {
        let machine = |offset: usize| &self.site.members[(member + offset) % 3].machine;
        [1, 2].into_iter().for_each(|offset| machine(0).shun(machine(offset), is_parted));
    }

    fn await_down(&mut self, node: usize) {
        self.send(usize::MAX);
        let down = format!("{}:down", self.site.nodes[node].name);
        until(|| states(&self.site.nodes[(node + 1) % 3].agent).contains(&down));
        self.site.leader((node + 1) % 3, Some(node));
    }

    fn fence(&mut self, node: usize) {
        self.site.slowness.store(0, SeqCst);
        let (witness, started) = ((node + 1) % 3, Instant::now());
        self.insist_at(witness, &format!("node fence {} --no-wait", self.site.nodes[node].name));
        self.insist_at(witness, &format!("wait --for {FLOATING}"));
        self.failovers.push(started.elapsed());
        assert_ne!(self.floating_node(witness), node);
    }

    fn floating_node(&self, witness: usize) -> usize {
        let agent = &self.site.nodes[witness].agent;
        let mut found = None;
        until(|| {
            let shown = agent.spawn(&format!("volume inspect {FLOATING} --json")).finish().stdout;
            let volume: Value = serde_json::from_str(&shown).unwrap_or_default();
            found = self.site.nodes.iter().position(|node| volume["claims"][0]["node"] == node.name);
            found.is_some()
        });
        found.unwrap()
    }

    fn await_all_ready(&self) {
        self.site.nodes.iter().for_each(|node| until_equal(|| states(&node.agent), "n1:ready n2:ready n3:ready"));
    }

    fn summarize(&mut self, rounds: usize, seed: usize) {
        let transport = if cfg!(feature = "tls") { "mutual TLS" } else { "no TLS" };
        report(&format!("{rounds} rounds, seed {seed}, {transport}: no double attach, no leak, no request lost"));
        report(&format!("requests: {} acknowledged, {} not and so repeated", self.acknowledged, self.repeated));
        if !self.failovers.is_empty() {
            report(&format!("fence to mounted, {}", spread(std::mem::take(&mut self.failovers))));
        }
    }
}
