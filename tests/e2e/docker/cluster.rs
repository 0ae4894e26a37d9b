//! An engine on each node of a cluster.

use super::*;
use crate::cluster::{LONG, member, states, with_etcd};
use crate::etcd::Etcd;

fn node(rig: &Rig, etcd: &Etcd, number: usize) -> (Agent, Plugin, Engine) {
    let (mut agent, san) = member(rig, etcd, number, LONG);
    let engine = Engine::of(&mut agent);
    agent.start();
    until(|| engine.listens() && states(&agent).contains(&format!("n{number}:ready")));
    agent.await_plugin("san", "ready");
    (agent, san, engine)
}

#[test]
fn names_and_claims_belong_to_their_node() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let [(n1, _san1, one), (_n2, _san2, two)] = [1, 2].map(|number| node(rig, etcd, number));
            two.create("data", on_san()).unwrap();
            write(two.mount("data", "1").unwrap().join("row"), "kept");
            assert!(one.names().is_empty() && one.get("data").is_err());
            one.remove("data").unwrap();
            assert_has(&one.create("data", on_san()).unwrap_err(), "volume=data");
            one.create("data", json!({ "volume": "data" })).unwrap();
            one.unmount("data", "1");
            assert_has(&one.mount("data", "1").unwrap_err(), "n2");
            assert_eq!(claims(&n1, "data", "node"), ["n2"]);
            two.unmount("data", "1");
            until(|| n1.is_down("data"));
            assert_has(&two.remove("data").unwrap_err(), "n1");
            assert_eq!(read(one.mount("data", "1").unwrap().join("row")), "kept");
        });
    });
}

#[test]
fn without_etcd_no_volume_is_forgotten_and_no_unmount_is_lost() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let (mut agent, _san, engine) = node(rig, etcd, 1);
            engine.create("data", on_san()).unwrap();
            engine.mount("data", "1").unwrap();
            etcd.kill(0);
            engine.get("data").unwrap();
            engine.unmount("data", "1");
            etcd.resume();
            until(|| agent.spawn("volume ls").finish().code == Some(0) && agent.is_down("data"));

            etcd.kill(0);
            agent.kill();
            agent.start();
            assert!(!engine.listens(), "it would have to answer that there is no such volume");
            etcd.resume();
            until(|| engine.listens());
            engine.get("data").unwrap();
        });
    });
}
