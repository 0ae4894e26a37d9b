//! Several agents on one real etcd and one array.

mod strain;
pub mod tls;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use rustix::process::Signal;

use crate::etcd::Etcd;
use crate::harness::*;

/// A lease for tests that wait for one to lapse. The others have one that outlasts any stall of the machine.
const SHORT: &str = "3s";
pub const LONG: &str = "60s";

pub fn has_etcd() -> bool {
    let is_there = Command::new("etcd").arg("--version").output().is_ok_and(|run| run.status.success());
    if !is_there {
        cannot_run("it needs etcd on the PATH, which `make test` sees to");
    }
    is_there
}

/// Empty if the agent cannot tell.
pub fn nodes(agent: &Agent) -> Vec<Value> {
    serde_json::from_str(&agent.spawn("node ls --json --timeout 5s").finish().stdout).unwrap_or_default()
}

/// Such as `n1:ready n2:down`.
pub fn states(agent: &Agent) -> String {
    let show = |node: &Value| format!("{}:{}", node["name"], node["state"]).replace('"', "");
    nodes(agent).iter().map(show).collect::<Vec<_>>().join(" ")
}

/// Such as `n2:mounted`.
fn places(agent: &Agent, volume: &str) -> String {
    let show = |claim: &Value| format!("{}:{}", claim["node"], claim["state"]).replace('"', "");
    agent.volume(volume)["claims"].as_array().unwrap().iter().map(show).collect::<Vec<_>>().join(" ")
}

/// Node `nNUMBER` and its plugin, which runs. The agent is not started yet.
pub fn member(rig: &Rig, etcd: &Etcd, number: usize, lease: &str) -> (Agent, Plugin) {
    let san = rig.plugin(Offer::on_node(number)).started();
    let agent = rig.agent(&format!("n{number}")).with_plugin("san", &san);
    (agent.with("cluster", "etcd", etcd.addresses()).with("cluster", "node_timeout", lease), san)
}

/// Returns once the node is in the cluster, with its plugin. The first to join leads.
fn join(agent: &mut Agent) {
    agent.start();
    let name = agent.dir.file_name().unwrap().to_str().unwrap().to_owned();
    until(|| states(agent).contains(&format!("{name}:ready")));
    until_equal(|| agent.json("plugin inspect san")["state"].take(), "ready");
}

fn pair(rig: &Rig, etcd: &Etcd, lease: &str, prepare: impl Fn(&mut Agent, &Plugin)) -> [(Agent, Plugin); 2] {
    [1, 2].map(|number| {
        let (mut agent, san) = member(rig, etcd, number, lease);
        prepare(&mut agent, &san);
        join(&mut agent);
        (agent, san)
    })
}

pub fn with_etcd(test: impl FnOnce(&mut Etcd)) {
    if has_etcd() {
        test(&mut Etcd::start(1));
    }
}

fn private_file(path: PathBuf, text: &str) -> PathBuf {
    write(&path, text);
    fs::set_permissions(&path, Permissions::from_mode(0o700)).unwrap();
    path
}

fn is_in_files(dir: &Path, text: &str) -> bool {
    Command::new("grep").args(["-rqaF", text]).arg(dir).status().unwrap().success()
}

fn teardown_calls(rig: &Rig) -> Vec<&'static str> {
    rig.array.steps().into_iter().filter(|step| rpc::DOWN.contains(step)).collect()
}

#[test]
fn a_silent_holder_is_named_and_one_fence_moves_its_volume() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let [(mut n1, san1), (n2, _san2)] = pair(rig, etcd, SHORT, |_, _| {});
            n2.create("db");
            write(n2.mount("db --for nfs --any-node").join("row"), "kept");
            assert_eq!(places(&n2, "db"), "n1:mounted");
            n1.cut_power(&[&san1]);
            until_equal(|| states(&n2), "n1:down n2:ready");
            assert_has(&n2.fails(1, "mount db --for other"), "n1");
            assert_has(&n2.ok("status"), "node fence n1");
            assert_eq!(teardown_calls(rig), [""; 0]);

            n2.ok("node fence n1");
            assert_eq!(read(n2.mount("db --for nfs --any-node").join("row")), "kept");
            assert_eq!(places(&n2, "db"), "n2:mounted");
            n2.ok("node rm n1");
            n2.ok("unmount db --for nfs");
            n2.ok("volume rm db");
            rig.assert_clean();
        });
    });
}

#[test]
fn a_node_that_returns_from_a_fence_tears_down_before_it_attaches_again() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let [(n1, _san1), (n2, san2)] = pair(rig, etcd, SHORT, |_, _| {});
            n1.create("db");
            n2.mount("db --for app");
            n2.signal(Signal::STOP);
            until_equal(|| states(&n1), "n1:ready n2:down");
            // The array lets go of a node that it has cut off, whatever that node still has mounted.
            let array = rig.array.clone();
            let cut_off = rig.array.only();
            let mut state = array.lock();
            let volume = state.volumes.get_mut(&cut_off.id).unwrap();
            (volume.staged, volume.published) = Default::default();
            drop(state);
            n1.ok("node fence n2");
            n1.mount("db --for app");
            n1.ok("unmount db --for app");
            let mut state = array.lock();
            let volume = state.volumes.get_mut(&cut_off.id).unwrap();
            (volume.staged, volume.published) = (cut_off.staged, cut_off.published);
            state.calls.clear();
            drop(state);

            let unstage = san2.hold(rpc::UNSTAGE);
            n2.signal(Signal::CONT);
            unstage.wait();
            n1.fails(4, "node activate n2 --timeout 1s");
            n1.ok("mount db --for app --node n2 --queue --no-wait");
            unstage.release();
            n2.ok("wait --for app");
            let steps = [rpc::UNPUBLISH.name, rpc::UNSTAGE.name, rpc::ATTACH.name, rpc::STAGE.name, rpc::PUBLISH.name];
            assert_eq!(rig.array.steps(), steps);
        });
    });
}

#[test]
fn fence_command_fences_only_by_succeeding() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let (asked, works) = (rig.root.join("asked"), rig.root.join("works"));
            let script = format!("#!/bin/sh\necho \"$@\" >{}\ntest -e {}\n", asked.display(), works.display());
            let command = json!([private_file(rig.root.join("power-off"), &script), "--outlet"]);
            let [(mut n1, san1), (n2, _san2)] =
                pair(rig, etcd, SHORT, |agent, _| agent.set("cluster", "fence_command", &command));
            n2.create("db");
            n2.mount("db --for nfs --any-node");
            n1.cut_power(&[&san1]);
            until_equal(|| fs::read_to_string(&asked).unwrap_or_default(), "--outlet n1\n");
            until(|| n2.ok("status").contains("fence command failed"));
            assert_eq!((states(&n2), teardown_calls(rig)), ("n1:down n2:ready".into(), vec![]));

            write(&works, "");
            until_equal(|| places(&n2, "db"), "n2:mounted");
            assert_eq!(states(&n2), "n1:fenced n2:ready");
        });
    });
}

#[test]
fn restarting_an_agent_is_no_reason_to_fence_it() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let asked = rig.root.join("asked");
            let command =
                json!([private_file(rig.root.join("power-off"), &format!("#!/bin/sh\n: >{}\n", asked.display()))]);
            let [(n1, _san1), (mut n2, _san2)] =
                pair(rig, etcd, LONG, |agent, _| agent.set("cluster", "fence_command", &command));
            n2.create("db");
            n2.mount("db --for app");
            n2.stop();
            n1.create("meanwhile");
            join(&mut n2);
            n2.ok("wait --for app");
            assert_eq!((asked.exists(), teardown_calls(rig)), (false, vec![]));
        });
    });
}

#[test]
fn a_drain_is_done_only_after_the_detach() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let runs = rig.root.join("runs");
            let hook = |agent: &mut Agent, _: &Plugin| {
                agent
                    .hook("nfs", &format!("echo {} $1 >>{}", agent.dir.file_name().unwrap().display(), runs.display()));
            };
            let [(n1, san1), (n2, _san2)] = pair(rig, etcd, LONG, hook);
            n2.create("db");
            n2.mount("db --for nfs --any-node");
            until(|| runs.exists());
            let unstage = san1.hold(rpc::UNSTAGE);
            let mut drain = n2.spawn("node drain n1");
            unstage.wait();
            assert_has(&n2.fails(4, "node drain n1 --timeout 2s"), "db");
            assert_eq!(drain.child.try_wait().unwrap(), None);
            unstage.release();
            drain.expect(0);
            assert!(!rig.array.only().attached.contains_key("initiator-1"));
            until_equal(|| places(&n1, "db"), "n2:mounted");
            until_equal(|| read(&runs), "n1 start\nn1 stop\nn2 start\n");
        });
    });
}

#[test]
fn a_claim_whose_attach_failed_is_released_after_its_node_is_gone() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let [(mut n1, san1), (mut n2, san2)] = pair(rig, etcd, SHORT, |_, san| san.lose_reply(rpc::ATTACH, ALWAYS));
            n1.create("db");
            n2.ok("mount db --for app --no-wait");
            n1.await_error("db", "lost");
            n2.cut_power(&[&san2]);
            n1.kill();
            san1.heal();
            join(&mut n1);
            assert_eq!(n1.claims("db"), "app:pending");
            until_equal(|| states(&n1), "n1:ready n2:down");
            assert_has(&n1.fails(1, "node rm n2"), "node fence n2");
            n1.ok("node fence n2");
            n1.ok("node rm n2");
            n1.ok("volume rm db");
            assert!(rig.array.seen(rpc::DETACH).iter().all(|detach| detach.node_id == "initiator-2"));
            rig.assert_clean();
        });
    });
}

#[test]
fn a_plugin_that_is_installed_after_joining_is_attached_by_its_node_id() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let (mut n1, _san1) = member(rig, etcd, 1, LONG);
            join(&mut n1);
            let mut n2 = rig.agent("n2").with("cluster", "etcd", etcd.addresses()).started();
            until_equal(|| states(&n1), "n1:ready n2:ready");
            n1.create("db");
            let san2 = rig.plugin(Offer { controller: None, ..Offer::on_node(2) }).started();
            n2.set("plugins.san", "socket", &san2.socket);
            n2.reload();
            n1.mount("db --for app --node n2 --queue");
            assert_eq!(rig.array.only().attached.keys().collect::<Vec<_>>(), ["initiator-2"]);
        });
    });
}

#[test]
fn a_node_may_report_more_topology_than_a_volume_and_a_refusal_names_the_segment() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let place = |agent: &mut Agent, san: &Plugin| {
                let zone = if agent.dir.ends_with("n1") { "a" } else { "b" };
                san.change(|offer| offer.topology = [("zone".into(), zone.into()), ("rack".into(), "1".into())].into());
            };
            let [(n1, _san1), (_n2, _san2)] = pair(rig, etcd, LONG, place);
            n1.create("near --topology-required zone=b");
            n1.mount("near --for app --any-node");
            assert_eq!(places(&n1, "near"), "n2:mounted");
            n1.create("far --topology-required zone=c");
            let refusal = n1.fails(1, "mount far --for other --any-node");
            ["n1", "n2", "zone"].iter().for_each(|part| assert_has(&refusal, part));
        });
    });
}

#[test]
fn a_node_local_volume_stays_with_the_instance_that_made_it() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let [(n1, _san1), (n2, _san2)] =
                pair(rig, etcd, LONG, |agent, _| agent.set("plugins.san", "node_local", true));
            n2.create("scratch");
            assert_has(&n1.fails(1, "mount scratch --for app"), "n2");
            n1.mount("scratch --for app --any-node");
            n1.ok("unmount scratch --for app");
            n1.ok("volume rm scratch");
            let is_step = |name| rpc::UP.contains(name) || rpc::DOWN.contains(name);
            let state = rig.array.lock();
            let callers: Vec<_> =
                state.calls.iter().filter(|call| is_step(&call.name)).map(|call| &*call.node).collect();
            assert_eq!(callers, ["initiator-2"; 8]);
        });
    });
}

#[test]
fn a_sealed_secret_reaches_every_plugin_and_no_file() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let key = private_file(rig.root.join("key"), &"5a".repeat(32));
            let [(n1, _san1), (mut n2, _san2)] =
                pair(rig, etcd, LONG, |agent, _| agent.set("cluster", "secret_key_file", &key));
            rig.array.expect_secret("password", "correct-horse");
            n2.set_secret("san-password", "correct-horse");
            n1.create("db --secret password=san-password");
            n2.mount("db --for app");
            assert_has(&n1.fails(1, "secret rm san-password"), "db");
            n2.stop();
            join(&mut n2);
            n2.ok("unmount db --for app");
            n2.ok("volume rm db");
            assert!(is_in_files(&etcd.data_dir(0), "san-password"));
            for dir in [&etcd.data_dir(0), &n1.dir.join("state"), &n2.dir.join("state"), &n2.dir.join("secrets")] {
                assert!(!is_in_files(dir, "correct-horse"), "{}", dir.display());
            }
            assert!(!(n1.log() + &n2.log()).contains("correct-horse"));
        });
    });
}

#[test]
fn without_a_key_secrets_stay_on_their_node_and_status_names_one_that_lacks_them() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let [(n1, _san1), (_n2, _san2)] = pair(rig, etcd, LONG, |_, _| {});
            n1.set_secret("san-password", "correct-horse");
            n1.create("db --secret password=san-password");
            until(|| n1.ok("status").lines().any(|line| line.contains("n2") && line.contains("san-password")));
            assert!(!is_in_files(&etcd.data_dir(0), "correct-horse"));
        });
    });
}

#[test]
fn an_idle_cluster_and_its_readers_write_no_key() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let [(n1, _san1), (n2, _san2)] = pair(rig, etcd, "20s", |_, _| {});
            n1.create("db");
            n2.mount("db --for app");
            // The last reports may still be on their way. The pause is longer than that between two renewals.
            until(|| {
                let before = etcd.revision();
                ["status", "volume ls", "node ls"].iter().for_each(|read| drop((n1.ok(read), n2.ok(read))));
                sleep(Duration::from_secs(6));
                etcd.revision() == before
            });
        });
    });
}

#[test]
fn a_machine_with_volumes_of_its_own_is_refused_and_loses_nothing() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let (mut alone, _san) = rig.usual();
            alone.create("db");
            let path = alone.mount("db --for app");
            alone.stop();
            let config = alone.write_config();
            write(&config, &format!("{}[cluster]\netcd = {:?}\n", read(&config), etcd.addresses()));
            assert_has(&alone.fails(1, &format!("run --config {}", config.display())), "[cluster]");

            alone.start();
            assert_eq!(alone.mount("db --for app"), path);
            assert_eq!(teardown_calls(rig), [""; 0]);
        });
    });
}

#[test]
fn an_emptied_etcd_tears_nothing_down() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let [(n1, _san1), (mut n2, _san2)] = pair(rig, etcd, SHORT, |_, _| {});
            for (agent, volume) in [(&n1, "a"), (&n2, "b")] {
                agent.create(volume);
                agent.mount(&format!("{volume} --for {volume}"));
            }
            let mounts = mounts_under(&rig.root);
            n2.kill();
            etcd.empty();
            // A newcomer makes it a cluster again, but not theirs.
            let (mut n3, _san3) = member(rig, etcd, 3, SHORT);
            join(&mut n3);
            n2.start();
            for agent in [&n1, &n2] {
                until(|| agent.ok("status").contains("restore"));
                assert_ne!(agent.spawn("volume create c --plugin san --timeout 2s").finish().code, Some(0));
            }
            assert_eq!((mounts_under(&rig.root), teardown_calls(rig)), (mounts, vec![]));
        });
    });
}

#[test]
fn clusters_with_different_prefixes_share_an_etcd_and_nothing_else() {
    isolated(|rig| {
        with_etcd(|etcd| {
            let prefix = |agent: &Agent| if agent.dir.ends_with("n1") { "/site" } else { "/site/lab" };
            let [(n1, _san1), (n2, _san2)] =
                pair(rig, etcd, LONG, |agent, _| agent.set("cluster", "prefix", prefix(agent)));
            n1.create("db");
            n2.create("db");
            n2.ok("volume rm db");
            assert_eq!((states(&n1), states(&n2)), ("n1:ready".into(), "n2:ready".into()));
            assert_eq!((n1.volumes(), n2.volumes()), (vec!["db".into()], vec![]));
        });
    });
}
