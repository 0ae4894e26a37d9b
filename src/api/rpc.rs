//! The calls of `berth.proto`, by path and types.
//!
//! Server and client both pass gRPC plain bytes. The generated stubs would compile its call machinery once for each
//! pair of message types.

use std::io::Read;
use std::marker::PhantomData;
use std::time::Duration;

use grpcio::{GrpcSlice, Marshaller, MessageReader, Method, MethodType};
use protobuf::Message;
use zeroize::Zeroizing;

use crate::proto::berth::*;

/// An encoded message. It is wiped on drop, since a request can hold a secret.
pub type Bytes = Zeroizing<Vec<u8>>;

/// A call that takes a `Q` and gives an `R`.
pub struct Rpc<Q, R> {
    pub path: &'static str,
    types: PhantomData<fn(Q) -> R>,
}

// A derive would ask the same of `Q` and `R`.
impl<Q, R> Copy for Rpc<Q, R> {}

impl<Q, R> Clone for Rpc<Q, R> {
    fn clone(&self) -> Self {
        *self
    }
}

macro_rules! rpcs {
    ($($constant:ident = $name:ident($request:ident) -> $reply:ident;)+) => {
        $(pub const $constant: Rpc<$request, $reply> =
            Rpc { path: concat!("/berth.v1.Berth/", stringify!($name)), types: PhantomData };)+

        #[cfg(test)]
        const SIGNATURES: &[[&str; 3]] = &[$([stringify!($name), stringify!($request), stringify!($reply)]),+];
    };
}

rpcs! {
    GET_STATUS = GetStatus(Wait) -> Status;
    GET_METRICS = GetMetrics(Wait) -> Metrics;
    WATCH_EVENTS = WatchEvents(WatchEventsRequest) -> Event;
    RELOAD = Reload(Wait) -> Operation;
    SHUTDOWN = Shutdown(Wait) -> Operation;
    FORCE_SHUTDOWN = ForceShutdown(Wait) -> Operation;
    AWAIT_OPERATION = AwaitOperation(AwaitRequest) -> Operation;
    APPLY = Apply(ApplyRequest) -> Operation;
    CREATE_VOLUME = CreateVolume(CreateVolumeRequest) -> Operation;
    GET_VOLUME = GetVolume(NameRequest) -> Volume;
    LIST_VOLUMES = ListVolumes(ListRequest) -> VolumePage;
    LIST_EXTERNAL_VOLUMES = ListExternalVolumes(ListRequest) -> ExternalPage;
    GET_VOLUME_STATS = GetVolumeStats(NameRequest) -> VolumeStats;
    EXPAND_VOLUME = ExpandVolume(ExpandVolumeRequest) -> Operation;
    MODIFY_VOLUME = ModifyVolume(ModifyVolumeRequest) -> Operation;
    UPDATE_VOLUME = UpdateVolume(UpdateVolumeRequest) -> Operation;
    RETRY_VOLUME = RetryVolume(NameRequest) -> Operation;
    REMOUNT_VOLUME = RemountVolume(NameRequest) -> Operation;
    RESTORE_VOLUME = RestoreVolume(RestoreVolumeRequest) -> Operation;
    RENAME_VOLUME = RenameVolume(RenameVolumeRequest) -> Operation;
    DELETE_VOLUME = DeleteVolume(NameRequest) -> Operation;
    DEREGISTER_VOLUME = DeregisterVolume(NameRequest) -> Operation;
    MOUNT = Mount(MountRequest) -> Operation;
    UNMOUNT = Unmount(UnmountRequest) -> Operation;
    AWAIT_CONSUMER = AwaitConsumer(MountRequest) -> Operation;
    MOVE_CONSUMER = MoveConsumer(MountRequest) -> Operation;
    CREATE_SNAPSHOT = CreateSnapshot(CreateSnapshotRequest) -> Operation;
    GET_SNAPSHOT = GetSnapshot(NameRequest) -> Snapshot;
    GET_EXTERNAL_SNAPSHOT = GetExternalSnapshot(NameRequest) -> ExternalPage;
    LIST_SNAPSHOTS = ListSnapshots(ListRequest) -> SnapshotPage;
    LIST_EXTERNAL_SNAPSHOTS = ListExternalSnapshots(ListRequest) -> ExternalPage;
    UPDATE_SNAPSHOT = UpdateSnapshot(UpdateSnapshotRequest) -> Operation;
    DELETE_SNAPSHOT = DeleteSnapshot(NameRequest) -> Operation;
    FORGET_SNAPSHOT = ForgetSnapshot(NameRequest) -> Operation;
    SET_SCHEDULE = SetSchedule(SetScheduleRequest) -> Operation;
    GET_SCHEDULE = GetSchedule(NameRequest) -> Schedule;
    LIST_SCHEDULES = ListSchedules(ListRequest) -> SchedulePage;
    RUN_SCHEDULE = RunSchedule(NameRequest) -> Operation;
    DELETE_SCHEDULE = DeleteSchedule(NameRequest) -> Operation;
    LIST_PLUGINS = ListPlugins(Wait) -> PluginList;
    GET_POOL_SPACE = GetPoolSpace(NameRequest) -> PoolSpace;
    GET_CAPACITY = GetCapacity(CapacityRequest) -> Capacity;
    SET_SECRET = SetSecret(SetSecretRequest) -> Operation;
    LIST_SECRETS = ListSecrets(Wait) -> SecretList;
    DELETE_SECRET = DeleteSecret(NameRequest) -> Operation;
    LIST_NODES = ListNodes(Wait) -> NodeList;
    DRAIN_NODE = DrainNode(NameRequest) -> Operation;
    ACTIVATE_NODE = ActivateNode(NameRequest) -> Operation;
    FENCE_NODE = FenceNode(NameRequest) -> Operation;
    REMOVE_NODE = RemoveNode(NameRequest) -> Operation;
    MAINTAIN_NODE = MaintainNode(MaintainNodeRequest) -> Operation;
    ACCEPT_RESTORE = AcceptRestore(Wait) -> Operation;
}

pub fn method(ty: MethodType, path: &'static str) -> Method<Bytes, Bytes> {
    let plain = || Marshaller {
        ser: |bytes: &Bytes, out: &mut GrpcSlice| {
            *out = bytes.as_slice().into();
            Ok(())
        },
        de: |mut input: MessageReader| {
            let mut bytes = Zeroizing::new(vec![0; input.len()]);
            input.read_exact(&mut bytes).map_err(|error| grpcio::Error::Codec(error.into()))?;
            Ok(bytes)
        },
    };
    Method { ty, name: path, req_mar: plain(), resp_mar: plain() }
}

pub fn encode(message: &impl Message) -> Bytes {
    // Only a missing required field fails, and proto3 has none.
    message.write_to_bytes().unwrap_or_default().into()
}

/// A request that says how long the agent may take over it.
pub trait Timed: Message {
    fn wait(&mut self) -> &mut Wait;

    fn allow(&mut self, timeout: Duration, no_wait: bool) {
        // Zero would ask for the default.
        self.wait().timeout_ms = u64::try_from(timeout.as_millis()).unwrap_or(u64::MAX).max(1);
        self.wait().no_wait = no_wait;
    }
}

impl Timed for Wait {
    fn wait(&mut self) -> &mut Wait {
        self
    }
}

macro_rules! timed {
    ($($request:ident),+) => {$(
        impl Timed for $request {
            fn wait(&mut self) -> &mut Wait {
                self.wait.mut_or_insert_default()
            }
        }
    )+};
}

timed!(NameRequest, AwaitRequest, ApplyRequest, ListRequest, CapacityRequest, SetSecretRequest);
timed!(CreateVolumeRequest, ExpandVolumeRequest, ModifyVolumeRequest, UpdateVolumeRequest);
timed!(RestoreVolumeRequest, RenameVolumeRequest, UpdateSnapshotRequest, SetScheduleRequest);
timed!(MaintainNodeRequest, MountRequest, UnmountRequest, CreateSnapshotRequest);

/// One page of a list.
pub trait Paged: Message {
    fn next_token(&self) -> &str;
}

impl Paged for VolumePage {
    fn next_token(&self) -> &str {
        &self.next_page_token
    }
}

impl Paged for SchedulePage {
    fn next_token(&self) -> &str {
        &self.next_page_token
    }
}

impl Paged for SnapshotPage {
    fn next_token(&self) -> &str {
        &self.next_page_token
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_is_the_service_of_the_proto_file() {
        let proto = include_str!("../../proto/berth.proto").replace("(stream ", "(");
        let declared: Vec<_> = proto.lines().filter_map(|line| line.trim().strip_prefix("rpc ")).collect();
        let table: Vec<_> =
            SIGNATURES.iter().map(|[name, request, reply]| format!("{name}({request}) returns ({reply});")).collect();
        assert_eq!(declared, table);
    }
}
