//! Where the pair's records come from: a backup of etcd, a machine that ran alone, and the manifests of both heads.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;

use super::Pair;
use crate::cluster::with_etcd;
use crate::harness::*;

const MANIFEST: &str = "[volumes.share]\nplugin = \"san\"\n[consumers.nfs]\nany_node = true\nmounts = [\"share\"]\n";

/// The service runs on the first head.
fn serving_from_both_manifests(pair: Pair) -> Pair {
    pair.heads.iter().for_each(|head| head.agent.declare("nas.toml", MANIFEST));
    let pair = pair.started();
    pair.await_writer(0);
    pair
}

#[test]
fn a_restored_etcd_is_not_followed_until_it_is_accepted_and_then_keeps_what_is_up() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let pair = Pair::new(rig, etcd).serving();
            let [n1, n2] = &pair.heads;
            etcd.back_up();
            n1.agent.ok("move --for nfs");
            pair.await_writer(1);
            n2.agent.create("later");
            write(n2.agent.mount("later --for app").join("row"), "kept");
            etcd.restore();

            for head in [n1, n2] {
                head.agent.await_problem("cluster accept-restore");
            }
            assert_has(&n1.agent.fails(1, "volume create other --plugin san"), "accept-restore");
            until(|| n1.agent.spawn("cluster accept-restore").finish().code == Some(0));
            n1.agent.await_no_problem();
            assert_eq!(n1.agent.volume("share")["claims"][0]["node"], "n2");
            assert_eq!(read(n2.agent.mount("later --for app").join("row")), "kept");
            assert_eq!((pair.writer(), pair.writers()), (1, vec![0, 1]));
        });
    });
}

#[test]
fn a_machine_joins_with_its_volumes_snapshots_and_schedules_while_its_service_runs() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let mut pair = Pair::new(rig, etcd).with("import_volumes", true);
            let n1 = &mut pair.heads[0];
            let cluster = n1.agent.take_table("cluster");
            n1.agent.declare("nas.toml", MANIFEST);
            n1.start();
            n1.agent.ok("wait --for nfs --started");
            n1.agent.ok("snapshot create share before");
            n1.agent.ok("schedule set daily share --every 1d --keep-last 2");
            let scheduled = n1.agent.ok("schedule run daily");
            n1.agent.stop();
            cluster.iter().for_each(|(key, value)| n1.agent.set("cluster", key, value));

            let pair = pair.started();
            let n2 = &pair.heads[1].agent;
            until_equal(|| n2.column("schedule ls", "name"), ["daily"]);
            let snapshots = n2.column("snapshot ls", "name");
            assert!(snapshots.contains(&"before".into()) && snapshots.contains(&scheduled.trim().into()));
            n2.await_no_problem();
            assert_eq!((pair.writer(), pair.writers()), (0, vec![0]));
            n2.ok("move --for nfs");
            pair.await_writer(1);
            assert_eq!(rig.array.lock().volumes.len(), 1);
        });
    });
}

#[test]
fn a_consumer_lasts_while_either_head_declares_it() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let mut pair = serving_from_both_manifests(Pair::new(rig, etcd));
            pair.heads[0].agent.ok("move --for nfs");
            pair.await_writer(1);
            pair.heads[0].agent.declare("nas.toml", "");
            pair.heads[0].restart(Signal::TERM);
            pair.heads[0].agent.ok("reload");
            assert_eq!(pair.heads[0].agent.claims("share"), "nfs:mounted");
            assert_eq!((pair.writer(), pair.writers()), (1, vec![0, 1]));

            pair.heads[1].agent.declare("nas.toml", "");
            pair.heads[1].agent.ok("reload");
            pair.heads[0].agent.await_claims("share", "");
        });
    });
}

#[test]
fn a_pair_logs_in_to_etcd_and_again_when_its_tokens_have_ended() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let file = rig.root.join("password");
            write(&file, "open-sesame\r\n");
            fs::set_permissions(&file, Permissions::from_mode(0o600)).unwrap();
            etcd.require_password("berth", "open-sesame", "/berth/");
            let pair = Pair::new(rig, etcd).with("user", "berth").with("password_file", &file).serving();
            etcd.end_tokens("berth", "open-sesame");
            until(|| pair.heads[1].agent.spawn("move --for nfs --node n2").finish().code == Some(0));
            pair.await_writer(1);
            assert!(pair.heads.iter().all(|head| !head.agent.log().contains("open-sesame")));
        });
    });
}

#[test]
fn a_standby_does_not_start_afresh_on_an_emptied_etcd_while_the_other_head_may_be_serving() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let mut pair = serving_from_both_manifests(Pair::new(rig, etcd));
            etcd.empty();
            pair.heads[1].agent.await_problem("start n1");
            pair.heads[1].restart(Signal::TERM);
            let standby = &pair.heads[1].agent;
            standby.await_problem("start n1");
            assert_has(&standby.fails(1, "cluster accept-restore"), "n1");
            assert_eq!((pair.writer(), pair.writers(), rig.array.lock().volumes.len()), (0, vec![0], 1));
        });
    });
}
