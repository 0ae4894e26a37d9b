//! The link against a real etcd.

mod rig;
#[path = "../../../tests/support/etcd.rs"]
#[allow(dead_code, reason = "the tests of whole clusters use the rest")]
mod server;

use std::slice;
use std::time::{Duration, Instant};

use self::rig::{Node, Relay, dial, in_private_network, key, put_raw, secret};
use self::server::{Etcd, TIMEOUT};
use crate::config::LoginConfig;
use crate::limits;
use crate::model::{Change, Commit, FromEtcd, Guard, Lease, ToEtcd, Transaction};

/// Seconds of a lease that no test outlasts.
const LONG: u64 = 600;

fn with_etcd(members: usize, test: impl FnOnce(&mut Etcd, &[String])) {
    in_private_network(|| {
        let mut etcd = Etcd::start(members);
        let addresses = etcd.addresses();
        test(&mut etcd, &addresses);
    });
}

fn put(name: &str, lease: Option<Lease>) -> (Change, Option<Lease>) {
    (Change::Put(secret(name, name)), lease)
}

/// A node that reaches etcd through a relay, and one that does so directly.
fn relayed_and_direct(etcd: &[String], seconds: u64) -> (Relay, Node, Node) {
    let relay = Relay::start(etcd[0].clone());
    let relayed = Node::start(slice::from_ref(&relay.address), "/b/", seconds);
    (relay, relayed, Node::start(etcd, "/b/", LONG))
}

#[test]
fn guards_decide_and_transactions_arrive_whole() {
    with_etcd(1, |_, etcd| {
        let (mut writer, mut reader) = (Node::start(etcd, "/b/", LONG), Node::start(etcd, "/b/", LONG));
        let first = writer.put("a");
        assert_eq!(writer.commit(vec![Guard::Absent(key("a"))], vec![put("x", None)]), Commit::Rejected);
        assert_eq!(writer.commit(vec![Guard::Unchanged(key("a"), first - 1)], vec![put("x", None)]), Commit::Rejected);
        assert_eq!(writer.commit(Vec::new(), vec![put("x", Some(Lease(7)))]), Commit::Rejected);

        let guards = vec![Guard::Unchanged(key("a"), first), Guard::Absent(key("b"))];
        writer.commit(guards, vec![put("b", None), put("c", None), (Change::Delete(key("a")), None)]);
        reader.catch_up();
        assert_eq!(reader.batches.last(), Some(&3));
        assert_eq!(reader.records.into_keys().collect::<Vec<_>>(), [key("b"), key("c")]);
    });
}

#[test]
fn catching_up_and_idling_write_nothing() {
    with_etcd(1, |server, etcd| {
        let mut node = Node::start(etcd, "/b/", 2);
        node.put("a");
        let (revision, renewals) = (server.revision(), node.leases.len());
        node.catch_up();
        node.until(|node| node.leases.len() > renewals + 2);
        assert_eq!(server.revision(), revision);
    });
}

#[test]
fn a_snapshot_has_every_page_and_only_our_keys() {
    with_etcd(1, |_, etcd| {
        let mut writer = Node::start(etcd, "/b/", LONG);
        let batches = limits::ETCD_PAGE_KEYS as usize * 2 / 100 + 1;
        for batch in 0..batches {
            writer.commit(Vec::new(), (0..100).map(|number| put(&format!("s{batch}-{number}"), None)).collect());
        }
        put_raw(&etcd[0], "/b/invention/of-a-later-release", "9 ?");
        for prefix in ["/b2/", "/b/inner/"] {
            let mut neighbour = Node::start(etcd, prefix, LONG);
            assert!(neighbour.records.is_empty());
            neighbour.put("theirs");
        }
        writer.catch_up();
        assert_eq!(writer.records.len(), batches * 100);
        assert_eq!(Node::start(etcd, "/b/", LONG).records, writer.records);
    });
}

#[test]
fn records_too_large_for_one_page_are_all_read() {
    with_etcd(1, |_, etcd| {
        let (mut writer, count) = (Node::start(etcd, "/b/", LONG), (limits::ETCD_ANSWER_BYTES >> 20) as usize + 1);
        for number in 0..count {
            writer.commit(Vec::new(), vec![(Change::Put(secret(&format!("s{number}"), &"x".repeat(1 << 20))), None)]);
        }
        assert_eq!(Node::start(etcd, "/b/", LONG).records.len(), count);
    });
}

#[test]
fn an_outage_is_named_and_a_restart_needs_no_snapshot() {
    with_etcd(1, |server, etcd| {
        let mut node = Node::start(etcd, "/b/", LONG);
        node.put("before");
        server.kill(0);
        node.until(|node| node.fault.as_ref().is_some_and(|fault| fault.contains(&etcd[0])));
        assert!(node.try_catch_up().unwrap_err().contains(&etcd[0]));
        let transaction = Transaction { guards: Vec::new(), writes: vec![put("during", None)] };
        let answer = node.ask(ToEtcd::Commit { id: 9, transaction }, Instant::now() + TIMEOUT);
        assert!(matches!(answer, FromEtcd::Committed { id: 9, outcome: Commit::Unknown(_) }));

        server.resume();
        node.put("after");
        node.catch_up();
        assert_eq!((node.has("before"), node.has("during"), node.has("after")), (true, false, true));
        assert_eq!((node.snapshots, &node.fault), (1, &None));
        assert!(node.leases.iter().all(|(lease, _)| *lease == node.lease()));
    });
}

#[test]
fn changes_that_were_compacted_away_come_as_a_snapshot() {
    with_etcd(1, |server, etcd| {
        let (relay, mut node, mut writer) = relayed_and_direct(etcd, LONG);
        writer.put("old");
        node.catch_up();
        relay.cut(true);
        writer.commit(Vec::new(), vec![(Change::Delete(key("old")), None), put("new", None)]);
        server.compact();
        relay.cut(false);
        node.catch_up();
        assert_eq!((node.has("old"), node.has("new"), node.snapshots), (false, true, 2));
    });
}

#[test]
fn an_emptied_etcd_is_noticed_whether_it_is_behind_us_or_ahead() {
    with_etcd(1, |server, etcd| {
        let (relay, mut late, mut prompt) = relayed_and_direct(etcd, LONG);
        let revision = prompt.put("old");
        late.catch_up();
        prompt.catch_up();
        relay.cut(true);
        server.empty();
        prompt.until(|node| node.snapshots == 2 && node.records.is_empty());
        while prompt.put("new") <= revision {}
        relay.cut(false);
        late.until(|node| node.snapshots == 2);
        assert_eq!((late.has("old"), late.has("new")), (false, true));
    });
}

#[test]
fn a_watch_that_dies_in_silence_is_replaced() {
    with_etcd(1, |_, etcd| {
        let (relay, mut node, mut writer) = relayed_and_direct(etcd, 4);
        writer.commit(Vec::new(), vec![put(Relay::BAIT, Some(writer.lease()))]);
        node.until(|node| node.has(Relay::BAIT));
        relay.stall_watch();
        // The hardest change to miss: it leaves the pulse as it was.
        dial(&etcd[0]).revoke(writer.lease(), TIMEOUT).unwrap();
        node.until(|node| !node.has(Relay::BAIT));
    });
}

#[test]
fn an_unreadable_record_stops_delivery_until_it_is_mended() {
    with_etcd(1, |_, etcd| {
        let names_it = |node: &Node| node.fault.as_ref().is_some_and(|fault| fault.contains("/b/secret/a"));
        let mut running = Node::start(etcd, "/b/", LONG);
        running.put("a");
        put_raw(&etcd[0], "/b/secret/a", "2 of the future");
        let mut starting = Node::launch(etcd, "/b/", LONG);
        running.put("later");
        for node in [&mut running, &mut starting] {
            node.until(names_it);
            assert!(node.try_catch_up().is_err());
        }
        assert_eq!((running.has("a"), running.has("later"), starting.snapshots), (true, false, 0));

        put_raw(&etcd[0], "/b/secret/a", r#"1 {"name":"a","sealed":"mended"}"#);
        for node in [&mut running, &mut starting] {
            node.until(|node| node.fault.is_none() && node.has("later"));
            assert_eq!(node.records[&key("a")], secret("a", "mended"));
        }
    });
}

#[test]
fn a_lease_lapses_no_sooner_than_promised_and_is_replaced() {
    with_etcd(1, |_, etcd| {
        let (relay, mut node, mut witness) = relayed_and_direct(etcd, 2);
        let lease = loop {
            let lease = node.lease();
            if node.commit(Vec::new(), vec![put("tied", Some(lease))]) != Commit::Rejected {
                break lease;
            }
        };
        relay.cut(true);
        witness.until(|witness| witness.batches.len() > 1 && !witness.has("tied"));
        let lapsed = node.started.elapsed();
        relay.cut(false);
        node.until(|node| node.lease() != lease);
        let promises: Vec<Duration> = node.leases.iter().filter(|held| held.0 == lease).map(|held| held.1).collect();
        assert!(promises.iter().all(|until| *until <= lapsed), "{promises:?} against {lapsed:?}");
    });
}

#[test]
fn closing_gives_the_lease_back() {
    with_etcd(1, |_, etcd| {
        let mut witness = Node::start(etcd, "/b/", LONG);
        // It is only tried briefly, which may not be enough on a slow machine.
        let is_given_back = (0..20).any(|_| {
            let mut node = Node::start(etcd, "/b/", LONG);
            node.commit(Vec::new(), vec![put("tied", Some(node.lease()))]);
            node.link.close();
            witness.put("barrier");
            witness.catch_up();
            !witness.has("tied")
        });
        assert!(is_given_back);
    });
}

#[test]
fn a_member_that_falls_silent_is_left_and_the_lease_survives() {
    with_etcd(3, |server, etcd| {
        let mut node = Node::start(etcd, "/b/", 20);
        let (lease, renewals) = (node.lease(), node.leases.len());
        server.freeze(0);
        Node::start(&etcd[1..], "/b/", 20).put("news");
        node.until(|node| node.has("news") && node.leases.len() > renewals);
        assert_eq!((node.lease(), node.snapshots), (lease, 1));
    });
}

#[test]
fn a_member_without_a_quorum_is_a_fault() {
    with_etcd(3, |server, etcd| {
        let mut node = Node::start(&etcd[..1], "/b/", LONG);
        server.kill(1);
        server.kill(2);
        node.until(|node| node.fault.as_ref().is_some_and(|fault| fault.contains("no leader")));
    });
}

#[test]
fn a_member_that_is_not_in_use_is_missed_too() {
    with_etcd(3, |server, etcd| {
        let answering = |node: &Node| node.health.voters.iter().filter(|voter| voter.answers).count();
        let mut node = Node::start(etcd, "/b/", 2);
        node.until(|node| answering(node) == 3);
        server.kill(2);
        node.until(|node| answering(node) == 2 && node.health.silent.iter().map(|(at, _)| at).eq([&etcd[2]]));
        assert!(node.health.voters.iter().all(|voter| voter.answers == (voter.name != "m2")));
        server.resume();
        node.until(|node| node.health.silent.is_empty());
    });
}

#[test]
fn a_token_that_etcd_no_longer_takes_is_replaced_and_a_wrong_password_is_named() {
    with_etcd(1, |server, etcd| {
        server.require_password("berth", "hunter2", "/b/");
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "hunter3\n").unwrap();
        let login = LoginConfig { user: "berth".into(), password_file: file.path().into() };
        let mut node = Node::launch_as(Some(login), etcd, "/b/", LONG);
        node.until(|node| node.fault.as_ref().is_some_and(|fault| fault.contains("invalid user ID or password")));
        assert!(!node.fault.as_ref().unwrap().contains("hunter"));

        std::fs::write(&file, "hunter2\n").unwrap();
        node.put("a");
        server.end_tokens("berth", "hunter2");
        let transaction = Transaction { guards: Vec::new(), writes: vec![put("b", None)] };
        let answer = node.ask(ToEtcd::Commit { id: 1, transaction }, Instant::now() + TIMEOUT);
        assert!(matches!(answer, FromEtcd::Committed { outcome: Commit::Done(_), .. }), "{answer:?}");
        node.until(|node| node.has("b"));
    });
}
