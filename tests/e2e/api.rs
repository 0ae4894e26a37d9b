//! The control API as other programs use it: through stubs generated from the `.proto` file, and `berth::Client`.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use grpcio::{ChannelBuilder, Environment};

use crate::harness::{Agent, Code, assert_has, isolated, rpc, until, write};
use crate::proto::berth::*;
use crate::proto::berth_grpc::BerthClient;

fn connect(berth: &Agent) -> BerthClient {
    let address = format!("unix:{}", berth.dir.join("run/berth.sock").display());
    BerthClient::new(ChannelBuilder::new(Arc::new(Environment::new(1))).connect(&address))
}

fn code<T>(outcome: grpcio::Result<T>) -> Code {
    match outcome {
        Ok(_) => Code::OK,
        Err(grpcio::Error::RpcFailure(status)) => status.code(),
        Err(error) => panic!("{error}"),
    }
}

fn creation(name: &str, change: impl FnOnce(&mut VolumeSpec)) -> CreateVolumeRequest {
    let mut spec = VolumeSpec { plugin: Some("san".into()), ..Default::default() };
    change(&mut spec);
    CreateVolumeRequest { name: name.into(), spec: Some(spec).into(), ..Default::default() }
}

fn mounting(at: Option<&str>) -> MountRequest {
    let sources = vec![Source { name: "db".into(), at: at.map(Into::into), ..Default::default() }];
    MountRequest { consumer: "app".into(), sources, ..Default::default() }
}

#[test]
fn the_agent_checks_every_request_itself() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        let api = connect(&berth);
        let file = |content: Vec<u8>| ApplyRequest {
            files: vec![File { name: "a.toml".into(), content, ..Default::default() }],
            ..Default::default()
        };
        let codes = [
            code(api.create_volume(&CreateVolumeRequest::new())),
            code(api.create_volume(&creation("../db", |_| ()))),
            code(api.create_volume(&creation("db", |spec| spec.size_bytes = Some(u64::MAX)))),
            code(api.create_volume(&creation("db", |spec| spec.params = [("k".into(), "v".repeat(5000))].into()))),
            code(api.create_volume(&creation("db", |spec| spec.secrets = [("k".into(), "../x".into())].into()))),
            code(api.expand_volume(&ExpandVolumeRequest { name: "db".into(), ..Default::default() })),
            code(api.mount(&MountRequest { consumer: "app".into(), ..Default::default() })),
            code(api.mount(&mounting(Some("relative")))),
            code(api.mount(&mounting(Some("/srv/../x")))),
            code(api.unmount(&UnmountRequest::new())),
            code(api.create_snapshot(&CreateSnapshotRequest { name: "s".into(), ..Default::default() })),
            code(api.set_secret(&SetSecretRequest { name: "s".into(), value: vec![0xff], ..Default::default() })),
            code(api.list_external_volumes(&ListRequest::new())),
            code(api.await_operation(&AwaitRequest { token: b"[[[".into(), ..Default::default() })),
            code(api.apply(&file(b"[volumes".into()))),
            code(api.fence_node(&NameRequest::new())),
        ];
        assert_eq!(codes, [Code::INVALID_ARGUMENT; 16]);
        assert_eq!(code(api.apply(&file(vec![b' '; 9 << 20]))), Code::RESOURCE_EXHAUSTED);
        assert_eq!(code(api.get_volume(&NameRequest { name: "db".into(), ..Default::default() })), Code::NOT_FOUND);
        assert_eq!((berth.volumes().len(), rig.array.steps().len()), (0, 0));

        berth.create("db");
        let stranger = Process { pid: 1, start_ticks: u64::MAX, ..Default::default() };
        let request = MountRequest { process: Some(stranger).into(), ..mounting(None) };
        assert_has(&api.mount(&request).unwrap_err().to_string(), "PID namespace");
    });
}

#[test]
fn a_token_outlasts_a_restart() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        berth.create("db");
        let hold = san.hold(rpc::STAGE);
        let wait = Some(Wait { no_wait: true, ..Default::default() }).into();
        let pending = connect(&berth).mount(&MountRequest { wait, ..mounting(None) }).unwrap();
        assert!(!pending.done);
        hold.wait();
        berth.kill();
        hold.release();
        berth.start();
        let wait = Some(Wait { timeout_ms: u64::MAX, ..Default::default() }).into();
        let done = connect(&berth).await_operation(&AwaitRequest { token: pending.token, wait, ..Default::default() });
        assert_eq!(done.map(|done| (done.done, done.claims[0].state.clone())).unwrap(), (true, "mounted".into()));
    });
}

#[test]
fn a_token_for_a_change_that_the_plugin_refused_says_so_after_a_restart() {
    isolated(|rig| {
        let (mut berth, san) = rig.usual();
        berth.create("db --size 1GiB");
        san.fail(rpc::EXPAND, 1, Code::OUT_OF_RANGE, "too large");
        san.fail(rpc::MODIFY, 1, Code::INVALID_ARGUMENT, "too fast");
        let (api, name) = (connect(&berth), String::from("db"));
        let no_wait = || Some(Wait { no_wait: true, ..Default::default() }).into();
        let outcome = |api: &BerthClient, accepted: &Operation| {
            code(api.await_operation(&AwaitRequest { token: accepted.token.clone(), ..Default::default() }))
        };

        let expand =
            ExpandVolumeRequest { name: name.clone(), size_bytes: 2 << 30, wait: no_wait(), ..Default::default() };
        let expansion = api.expand_volume(&expand).unwrap();
        assert_eq!(outcome(&api, &expansion), Code::FAILED_PRECONDITION);
        let mutable_params = [("iops".into(), "9".into())].into();
        let modify = ModifyVolumeRequest { name, mutable_params, wait: no_wait(), ..Default::default() };
        let modification = api.modify_volume(&modify).unwrap();
        assert_eq!(outcome(&api, &modification), Code::FAILED_PRECONDITION);

        berth.kill();
        berth.start();
        for accepted in [expansion, modification] {
            assert_eq!(outcome(&connect(&berth), &accepted), Code::FAILED_PRECONDITION);
        }
    });
}

#[test]
fn a_crowd_is_refused_quickly_and_leaves_room_to_look() {
    isolated(|rig| {
        let berth = rig.agent("n1").started();
        let api = connect(&berth);
        let waits: FuturesUnordered<_> =
            (0..1500).map(|_| api.await_consumer_async(&mounting(None)).unwrap()).collect();
        let (first, _still_waiting) = futures_executor::block_on(waits.into_future());
        assert_eq!(code(first.unwrap()), Code::RESOURCE_EXHAUSTED);
        assert_has(&berth.fails(1, "volume rm db"), "overloaded");
        berth.ok("status");
    });
}

#[test]
fn readers_of_events_that_leave_give_up_their_places() {
    isolated(|rig| {
        let berth = rig.agent("n1").started();
        let api = connect(&berth);
        let follow = WatchEventsRequest { follow: true, ..Default::default() };
        let readers: Vec<_> = (0..100).map(|_| api.watch_events(&follow).unwrap()).collect();
        until(|| berth.spawn("events").finish().code == Some(1));
        drop(readers);
        until(|| berth.spawn("events").finish().code == Some(0));
    });
}

#[test]
fn lists_longer_than_a_page_are_whole_and_in_order() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        let names: Vec<_> = (0..450).map(|number| format!("{}{number:03}", ["v", "V"][number % 2])).collect();
        let manifest: String = names.iter().map(|name| format!("[volumes.{name}]\nplugin = \"san\"\n")).collect();
        write(rig.root.join("many.toml"), &manifest);
        berth.ok(&format!("apply {} --no-wait", rig.root.join("many.toml").display()));
        let first = connect(&berth).list_volumes(&ListRequest { page_size: 7, ..Default::default() }).unwrap();
        assert_eq!((first.volumes.len(), &first.next_page_token), (7, &names[6]));
        let listed = berth::Client::connect(berth.dir.join("run/berth.sock")).unwrap().volumes().unwrap();
        assert_eq!(listed.into_iter().map(|volume| volume.name).collect::<Vec<_>>(), names);
        assert_eq!((berth.volumes().len(), berth.ok("volume ls").lines().count()), (450, 451));
    });
}

#[test]
fn the_rust_client_takes_a_volume_through_its_life() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        let client = berth::Client::connect(berth.dir.join("run/berth.sock")).unwrap();
        client.create_volume("db", &berth::NewVolume { plugin: Some("san".into()), ..Default::default() }).unwrap();
        let at = rig.root.join("srv");
        let options = berth::MountOptions { at: Some(at.clone()), ..Default::default() };
        assert_eq!(client.mount("db", "app", &options).unwrap(), at);
        assert_eq!(client.volumes().unwrap()[0].consumers, ["app"]);
        assert_eq!(client.remove_volume("db").unwrap_err().kind(), berth::ErrorKind::Refused);
        client.unmount("db", "app").unwrap();
        client.remove_volume("db").unwrap();
        rig.assert_clean();
    });
}
