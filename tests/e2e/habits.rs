//! What plugins expect because Kubernetes does it, and what their users bring from Kubernetes and Nomad.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;

use crate::harness::*;

const MIB: i64 = 1 << 20;
const TEMPLATE: &str = "subDir=${pvc.metadata.namespace}/${pvc.metadata.name}";

/// The parameters that Kubernetes would add, without their common start.
fn metadata(params: &std::collections::HashMap<String, String>) -> String {
    let added = params.iter().filter_map(|(key, value)| Some((key.strip_prefix("csi.storage.k8s.io/")?, value)));
    Vec::from_iter(BTreeMap::from_iter(added).iter().map(|(key, value)| format!("{key}={value}"))).join(" ")
}

fn zones(list: &[pb::Topology]) -> Vec<&str> {
    list.iter().map(|place| place.segments["zone"].as_str()).collect()
}

fn zonal() -> Offer {
    Offer { topology: [("zone".into(), "a".into())].into(), ..Offer::default() }
}

fn nomad_file(rig: &Rig, modes: &[&str], more: &str) -> String {
    let block = |mode| format!("capability {{ access_mode = \"{mode}\" attachment_mode = \"file-system\" }}\n");
    let blocks: String = modes.iter().map(block).collect();
    let file = rig.root.join("share.hcl");
    write(&file, &format!("id = \"share\"\nplugin_id = \"san\"\n{blocks}{more}"));
    file.display().to_string()
}

#[test]
fn a_template_is_given_its_names_and_other_parameters_are_not() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        berth.create("plain --param pool=tank");
        berth.create(&format!("My_db --size 1MiB --param {TEMPLATE}"));
        berth.ok("volume expand My_db --size 2MiB");
        berth.create(&format!("My_db --size 1MiB --param {TEMPLATE}"));
        let file = nomad_file(rig, &["single-node-writer"], "namespace = \"docs\" parameters { a = \"${pv.name}\" }");
        berth.ok(&format!("apply {file}"));

        let sent = rig.array.seen(rpc::CREATE);
        assert_eq!((sent.len(), metadata(&sent[0].parameters)), (3, String::new()));
        assert!(sent[1].name.starts_with("my-db-"), "{}", sent[1].name);
        let expected = format!("pv/name={} pvc/name=My_db pvc/namespace=default", sent[1].name);
        assert_eq!(metadata(&sent[1].parameters), expected);
        assert_has(&metadata(&sent[2].parameters), "pvc/namespace=docs");
        assert_eq!(berth.volume("My_db")["spec"]["params"].as_object().unwrap().len(), 1);
    });
}

#[test]
fn extra_create_metadata_holds_for_new_calls_and_never_changes_a_repeat() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        san.lose_reply(rpc::CREATE, ALWAYS);
        berth.create("early --no-wait");
        berth.await_attempts("early", 1);
        berth.kill();
        san.heal();
        berth.set("plugins.san", "extra_create_metadata", true);
        berth.start();
        berth.create("early");
        let repeats = rig.array.seen(rpc::CREATE);
        assert!(repeats.len() > 1 && repeats.iter().all(|sent| *sent == repeats[0] && sent.parameters.is_empty()));

        berth.create("late");
        assert_has(&metadata(&rig.array.seen(rpc::CREATE).pop().unwrap().parameters), "pvc/name=late");
        (0..2).for_each(|_| drop(berth.ok("snapshot create late monday")));
        let cut = rig.array.seen(rpc::CREATE_SNAPSHOT).pop().unwrap();
        let names = "volumesnapshot/name=monday volumesnapshot/namespace=default volumesnapshotcontent/name=";
        assert_eq!(metadata(&cut.parameters), format!("{names}{}", cut.name));
    });
}

#[test]
fn volumes_that_an_unfilled_template_put_in_one_directory_are_not_deleted_together() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        san.tamper(rpc::CREATE, 2, |reply| {
            reply.volume.mut_or_insert_default().volume_context = [("subdir".into(), "${pvc.name}".into())].into();
        });
        berth.create("one");
        berth.create("two");
        assert_has(&berth.fails(1, "volume rm one"), "deleting one deletes both");
        berth.ok("volume deregister one");
        berth.ok("volume rm two");
    });
}

#[test]
fn a_directory_that_the_parameters_name_is_neither_copied_into_nor_deleted_under_another_volume() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        berth.create("media --param subDir=media");
        let clone = "volume create copy --plugin san --from-volume media --param subDir=media";
        assert_has(&berth.fails(1, clone), "the directory of volume media");
        assert_eq!((rig.array.count(rpc::CREATE), rig.array.count(rpc::DELETE)), (1, 0));
        berth.ok(&format!("{clone}-copy"));

        berth.create("again --param subdir=media/");
        assert_has(&berth.fails(1, "volume rm again"), "deleting one deletes both");
        berth.ok("volume rm copy");
    });
}

#[test]
fn a_failed_create_in_a_named_directory_is_not_deleted_to_make_way_for_another() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        san.lose_reply(rpc::CREATE, 1);
        san.fail(rpc::CREATE, 1, Code::INVALID_ARGUMENT, "no");
        let line = "volume create media --plugin san --param subDir=media";
        berth.fails(1, line);
        assert_has(&berth.fails(1, &format!("{line} --size 1MiB")), "deregister media --force");
        assert_eq!(rig.array.count(rpc::DELETE), 0);
    });
}

#[test]
fn a_plugin_that_refuses_the_added_names_has_the_setting_named() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        berth.create("db");
        berth.kill();
        berth.set("plugins.san", "extra_create_metadata", true);
        berth.start();
        let refusal = "invalid parameter \"csi.storage.k8s.io/volumesnapshot/name\"";
        san.fail(rpc::CREATE_SNAPSHOT, 1, Code::NOT_FOUND, refusal);
        assert_has(&berth.fails(1, "snapshot create db monday"), "take `extra_create_metadata` out of [plugins.san]");
    });
}

#[test]
fn a_plugin_that_cannot_validate_has_its_volumes_registered_unchecked() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        san.fail(rpc::VALIDATE, ALWAYS, Code::UNIMPLEMENTED, "");
        let line = format!("volume register old --plugin san --external-id {}", rig.array.add("old").id);
        assert_has(&berth.spawn(&line).expect(0).stderr, "unchecked");
        assert_eq!(berth.volume("old")["unchecked"], true);
    });
}

#[test]
fn an_unimplemented_call_is_listed_and_waits_for_a_retry_or_the_plugins_return() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        let restart = || {
            san.stop();
            berth.await_plugin("san", "waiting");
            san.start();
        };
        san.fail(rpc::CREATE, 1, Code::UNIMPLEMENTED, "");
        berth.fails(1, "volume create db --plugin san");
        restart();
        until_equal(|| berth.volume("db")["state"].take(), "ready");

        berth.mount("db --for app");
        san.fail(rpc::UNSTAGE, 1, Code::UNIMPLEMENTED, "");
        san.fail(rpc::DETACH, 1, Code::UNIMPLEMENTED, "");
        berth.fails(1, "unmount --for app");
        assert_has(&berth.await_problem("NodeUnstageVolume"), "berth volume retry db");
        assert_eq!((rig.array.count(rpc::UNSTAGE), rig.array.count(rpc::DETACH)), (1, 0));
        assert_has(&berth.fails(1, "volume retry db"), "ControllerUnpublishVolume");
        restart();
        until(|| berth.is_down("db"));

        san.fail(rpc::DELETE, 1, Code::UNIMPLEMENTED, "");
        assert_has(&berth.fails(1, "volume rm db"), "UNIMPLEMENTED");
        assert_eq!((rig.array.count(rpc::DELETE), berth.volumes().len()), (1, 1));
        berth.ok("volume rm db");
        rig.assert_clean();
    });
}

fn come_out_at(san: &Plugin, array: &Array, bytes: i64) {
    let array = array.clone();
    san.tamper(rpc::CREATE, 1, move |reply| {
        let volume = reply.volume.mut_or_insert_default();
        volume.capacity_bytes = bytes;
        array.lock().volume(&volume.volume_id).unwrap().size = bytes;
    });
}

#[test]
fn a_volume_that_comes_out_too_small_is_grown_or_listed() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        come_out_at(&san, &rig.array, MIB);
        berth.create("grown --size 4MiB");
        assert_eq!(rig.array.only().size, 4 * MIB);

        come_out_at(&san, &rig.array, MIB);
        san.fail(rpc::EXPAND, 1, Code::OUT_OF_RANGE, "no room");
        assert_has(&berth.spawn("volume create db --plugin san --size 4MiB").expect(0).stderr, "less than the 4MiB");
        assert_has(&berth.await_problem("smaller"), "berth volume expand db");
        san.tamper(rpc::EXPAND, 1, |reply| reply.capacity_bytes = 2 * MIB);
        assert_has(&berth.fails(1, "volume expand db --size 4MiB"), "it has 2MiB");
        berth.ok("volume expand db --size 2MiB");
        berth.await_no_problem();
    });
}

#[test]
fn a_zonal_plugin_is_sent_the_nodes_topology_unless_one_is_given() {
    isolated(|rig| {
        let (berth, _san) = rig.start(zonal());
        (0..2).for_each(|_| berth.create("anywhere"));
        let line = "volume create near --plugin san --topology-required zone=a --topology-preferred zone=b";
        assert_has(&berth.spawn(line).expect(0).stderr, "zone=b is dropped");
        let sent = rig.array.seen(rpc::CREATE);
        let sent = sent.iter().map(|it| &it.accessibility_requirements);
        let sent = Vec::from_iter(sent.map(|asked| (zones(&asked.requisite), zones(&asked.preferred))));
        assert_eq!(sent, [(vec!["a"], vec!["a"]), (vec!["a"], vec![])]);

        berth.ok("plugin capacity san");
        assert_eq!(rig.array.seen(rpc::CAPACITY).pop().unwrap().accessible_topology.segments["zone"], "a");
    });
}

#[test]
fn changed_mount_settings_hold_from_the_next_stage_on() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        let staged_with = || rig.array.seen(rpc::STAGE).pop().unwrap().volume_capability.mount().mount_flags.clone();
        let is_owed = |berth: &Agent| berth.volume("db")["remount_owed"] == true;
        berth.create("db --mount-flag vers=3");
        berth.mount("db --for app");
        assert_has(&berth.spawn("volume update db --mount-flag vers=4").expect(0).stderr, "berth volume remount db");
        until(|| is_owed(&berth));
        berth.kill();
        berth.start();
        until(|| is_owed(&berth));
        berth.ok("volume remount db");
        assert_eq!((staged_with(), is_owed(&berth)), (vec!["vers=4".to_owned()], false));

        berth.ok("volume update db --no-mount-flags");
        berth.cut_power(&[&san]);
        berth.start();
        berth.ok("wait --for app");
        assert_eq!((staged_with(), is_owed(&berth)), (vec![], false));
        assert_has(&berth.fails(1, "volume update db --context a=b"), "registered");
    });
}

#[test]
fn a_create_that_fails_on_a_mount_flag_ends_once_the_flag_is_put_right() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        san.fail(rpc::CREATE, ALWAYS, Code::INTERNAL, "an incorrect mount option was specified");
        berth.create("db --mount-flag ver=4 --no-wait");
        berth.await_attempts("db", 1);
        berth.ok("volume update db --mount-flag vers=4");
        let last_sent =
            || rig.array.seen(rpc::CREATE).pop().unwrap().volume_capabilities[0].mount().mount_flags.clone();
        until(|| last_sent() == ["vers=4"]);
        san.heal();
        until_equal(|| berth.volume("db")["state"].take(), "ready");
    });
}

#[test]
fn a_manifest_changes_a_registered_volumes_context_and_one_without_a_source_leaves_it() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        let (volume, file) = (rig.array.add("old"), rig.root.join("m.toml"));
        berth.ok(&format!("volume register old --plugin san --external-id {} --context stale=1", volume.id));
        let source = format!("external_id = '{}'\ncontext = {{ lun = '{}' }}", volume.id, volume.context["lun"]);
        for keys in [source.as_str(), ""] {
            write(&file, &format!("[volumes.old]\nplugin = 'san'\n{keys}"));
            berth.ok(&format!("apply {}", file.display()));
        }
        berth.mount("old --for app");
        assert_eq!(rig.array.seen(rpc::STAGE)[0].volume_context, volume.context);
    });
}

#[test]
fn the_node_gets_its_own_secrets() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        assert_has(&berth.fails(1, "volume create db --plugin san --node-secret user=client"), "missing secrets");
        berth.set_secret("admin", "admin-account");
        berth.set_secret("client", "client-account");
        berth.create("db --secret user=admin --secret key=admin --node-secret user=client");
        berth.mount("db --for app");
        assert_eq!(rig.array.seen(rpc::ATTACH)[0].secrets["user"], "admin-account");
        assert_eq!(rig.array.seen(rpc::PUBLISH)[0].secrets, [("user".into(), "client-account".into())].into());
        berth.fails(1, "secret rm client");
        berth.ok("volume update db --remove-node-secret user");
        berth.ok("secret rm client");
    });
}

#[test]
fn berth_gives_the_top_directory_to_the_mount_group_if_the_plugin_does_not() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        berth.create("db --mount-group 4321");
        let top = berth.mount("db --for app").metadata().unwrap();
        assert_eq!((top.gid(), top.mode() & 0o2070), (4321, 0o2070));
    });
}

#[test]
fn errors_name_the_timeout_and_the_need_for_kubernetes() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        san.fail(rpc::CREATE, 1, Code::INVALID_ARGUMENT, "KUBERNETES_SERVICE_HOST must be defined");
        assert_has(&berth.fails(1, "volume create db --plugin san"), "needs the Kubernetes API");
        san.fail(rpc::CREATE, ALWAYS, Code::DEADLINE_EXCEEDED, &"trace ".repeat(500));
        berth.create("slow --no-wait");
        berth.await_problem("`timeout` under [plugins.san]");
    });
}

#[test]
fn a_nomad_file_is_explained_and_its_writer_is_used() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        let modes = ["single-node-reader-only", "single-node-writer"];
        let file = nomad_file(rig, &modes, "capacity_min = \"1MiB\"\ncontext { server = \"nas\" }");
        let told = berth.ok(&format!("check {file}"));
        assert_has(&told, "creates volume share on plugin san; claims use SINGLE_NODE_WRITER:mount");
        assert_has(&told, "share.hcl:6: context is not used");
        assert_has(&berth.spawn(&format!("apply {file}")).expect(0).stderr, "context is not used");
        write(berth.mount("share --for app").join("row"), "written");
    });
}
