//! The service changes heads, and never runs on both.

use std::fs;
use std::path::Path;

use rustix::process::Signal;

use super::{BOTH_ACTIVE, Pair};
use crate::cluster::with_etcd;
use crate::harness::*;

#[test]
fn a_head_that_is_cut_off_stops_is_taken_over_and_rejoins() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let pair = Pair::new(rig, etcd).with("node_timeout", "3s").with("rejoin", true).with_watchdogs(4).serving();
            let [n1, n2] = &pair.heads;
            until(|| n2.is_armed(0));
            n1.cable.pull();
            pair.await_writer(1);
            assert!(!n1.power.is_off() && !n1.power.watchdog_runs());
            n2.agent.await_problem("node n1");

            n1.cable.plug_in();
            until_equal(|| n2.standings(), BOTH_ACTIVE);
            n2.agent.await_no_problem();
            assert_eq!(pair.writers(), [0, 1]);
        });
    });
}

#[test]
fn a_head_whose_agent_is_frozen_is_reset_before_the_other_starts() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let pair = Pair::new(rig, etcd).with("node_timeout", "3s").with_watchdogs(3).serving();
            until(|| pair.heads[1].is_armed(0));
            pair.heads[0].agent.signal(Signal::STOP);
            pair.await_writer(1);
            assert!(pair.heads[0].power.is_off());
            assert_eq!(pair.writers(), [0, 1]);
        });
    });
}

#[test]
fn a_restart_of_the_agent_disarms_and_leaves_the_service_running() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let mut pair = Pair::new(rig, etcd).with_watchdogs(600).serving();
            let [n1, n2] = &mut pair.heads;
            until(|| n1.power.watchdog_runs() && n2.is_armed(0));
            n1.agent.stop();
            until(|| !n1.power.watchdog_runs() && !n2.is_armed(0));
            n1.start();
            until(|| n1.power.watchdog_runs() && n2.is_armed(0));
            assert_eq!((pair.writer(), pair.writers()), (0, vec![0]));
        });
    });
}

#[test]
fn a_watchdog_that_cannot_be_armed_keeps_the_volume_down_and_is_named_on_both_heads() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let pair = Pair::new(rig, etcd).with_watchdogs(600).started();
            let [n1, n2] = &pair.heads;
            let (socket, away) = (n1.agent.dir.join("watchdog"), n1.agent.dir.join("away"));
            until(|| n2.is_armed(0));
            fs::rename(&socket, &away).unwrap();
            n1.agent.create("share");
            n1.agent.ok("mount share --for nfs --no-wait");
            n2.agent.await_problem("cannot use the watchdog");
            assert_eq!(rig.array.count(rpc::STAGE), 0);
            fs::rename(&away, &socket).unwrap();
            pair.await_writer(0);
            n2.agent.await_no_problem();
        });
    });
}

#[test]
fn no_service_is_moved_to_a_head_whose_watchdog_does_not_work() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let mut pair = Pair::new(rig, etcd).with_watchdogs(600).serving();
            let standby = &mut pair.heads[1];
            fs::rename(standby.agent.dir.join("watchdog"), standby.agent.dir.join("away")).unwrap();
            standby.restart(Signal::TERM);
            pair.heads[0].agent.await_problem("cannot use the watchdog");
            assert_has(&pair.heads[0].agent.fails(1, "move --for nfs"), "watchdog of node n2");
            assert_eq!((pair.writer(), pair.writers()), (0, vec![0]));
        });
    });
}

#[test]
fn a_shutdown_hands_the_service_over() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let pair = Pair::new(rig, etcd).serving();
            pair.heads[0].agent.ok("shutdown");
            pair.await_writer(1);
            assert_eq!(pair.writers(), [0, 1]);
        });
    });
}

#[test]
fn a_head_under_maintenance_is_fenced_only_once_that_ends() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let pair = Pair::new(rig, etcd).with("node_timeout", "3s").with_fence_command().serving();
            let [n1, n2] = &pair.heads;
            n1.power.set_bmc(true);
            n2.agent.ok("node maintain n1 --for 1h");
            n1.agent.signal(Signal::STOP);
            n2.agent.await_problem("under maintenance");
            assert!(!n1.power.is_off());
            n2.agent.ok("node activate n1 --no-wait");
            pair.await_writer(1);
            assert!(n1.power.is_off());
        });
    });
}

#[test]
fn a_fence_of_a_head_that_is_alive_waits_for_its_teardown() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let pair = Pair::new(rig, etcd).serving();
            let [n1, n2] = &pair.heads;
            n1.install_service("touch stopping; until test -e may-stop; do sleep 0.05; done");
            n2.agent.ok("node fence n1 --no-wait");
            until(|| n1.agent.dir.join("stopping").exists());
            n2.agent.await_problem("fenced while it ran");
            assert_eq!(pair.writer(), 0);
            write(n1.agent.dir.join("may-stop"), "");
            pair.await_writer(1);
            assert_eq!(pair.writers(), [0, 1]);
        });
    });
}

#[test]
fn a_consumer_moves_when_asked_and_when_its_start_keeps_failing() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let pair = Pair::new(rig, etcd).started();
            let [n1, n2] = &pair.heads;
            n2.install_service("test $1 = start && exit 1");
            n1.agent.create("share");
            n1.agent.ok("mount share --for nfs --any-node --prefer n2 --on-failure move");
            pair.await_writer(0);
            n2.install_service("");
            n1.agent.ok("move --for nfs");
            pair.await_writer(1);
            assert_has(&n1.agent.fails(1, "move --for nfs --node n3"), "n3");
            assert_eq!((pair.writers(), n1.standings()), (vec![0, 1], BOTH_ACTIVE.into()));
        });
    });
}

#[test]
fn the_example_pair_serves_and_moves() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let example = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/ha-pair");
            let (mut pair, said) = (Pair::new(rig, etcd), rig.root.join("said"));
            for (head, name) in pair.heads.iter_mut().zip(super::NAMES) {
                let agent = &mut head.agent;
                for program in ["exportfs", "ip", "arping"] {
                    agent.hook(program, &format!("echo {name} {program} \"$@\" >>{}", said.display()));
                }
                let search = format!("{}:{}", agent.dir.join("hooks").display(), std::env::var("PATH").unwrap());
                agent.env.insert("PATH".into(), search);
                agent.hook("nfs", &read(example.join("hooks/nfs")));
                // The heads share a mount table here, so each gets a path of its own.
                let manifest = read(example.join("volumes.d/share.toml")).replace("nas-0", "n");
                agent.declare("share.toml", &manifest.replace(r#", at = "/srv/share""#, ""));
            }
            let pair = pair.started();
            pair.heads[1].agent.ok("wait --for nfs --started");
            pair.heads[1].agent.ok("move --for nfs --node n2");
            pair.heads[1].agent.ok("wait --for nfs --started");
            let addresses = read(said);
            let mut addresses = addresses.lines().filter(|line| line.contains(" ip address "));
            for step in ["n1 ip address replace", "n1 ip address flush", "n2 ip address replace"] {
                assert_has(addresses.next().unwrap(), step);
            }
        });
    });
}
