//! Asks a plugin who it is and what it can do.

use std::path::Path;

use grpcio::{CallOption, Channel};

use super::connection::{Caller, Connection, cannot_connect, closed, is_ready};
use super::fault::{CallError, Tried};
use super::replies;
use super::scrub::Scrubber;
use crate::limits;
use crate::model::{
    BUILT_IN_DRIVER, Cause, Code, Failure, Feature, Features, NodeService, Op, PluginInfo, clip, printable, quoted,
};
use crate::proto::csi as pb;
use crate::proto::csi_grpc::{ControllerClient, GroupControllerClient, IdentityClient, NodeClient};

/// Each list is in the order of the numbers that CSI gives, from 1.
const SERVICES: &[Feature] = &[Feature::ControllerService, Feature::Topology, Feature::GroupControllerService];
const EXPANSION: &[Feature] = &[Feature::ExpandOnline, Feature::ExpandOffline];
const GROUP_CONTROLLER: &[Feature] = &[Feature::GroupSnapshot];
const CONTROLLER: &[Feature] = {
    use Feature::*;
    &[
        CreateVolume,
        Attach,
        ListVolumes,
        GetCapacity,
        CreateSnapshot,
        ListSnapshots,
        Clone,
        AttachReadOnly,
        Expand,
        ListPublishedNodes,
        Condition,
        GetVolume,
        NewerModes,
        Modify,
        GetSnapshot,
    ]
};
const NODE: &[Feature] =
    &[Feature::Stage, Feature::Stats, Feature::Expand, Feature::Condition, Feature::NewerModes, Feature::MountGroup];

/// Numbers from a later CSI are skipped.
fn feature(known: &[Feature], number: i32) -> Option<Feature> {
    known.get(usize::try_from(number).ok()?.checked_sub(1)?).copied()
}

fn failure(op: Op, fault: CallError) -> Failure {
    fault.into_failure(op, &Scrubber::current())
}

pub fn probe(caller: &Caller, connection: &Connection) -> Result<(), Failure> {
    let probed = connection.channels().and_then(|all| all.iter().try_for_each(|channel| probe_one(caller, channel)));
    probed.map_err(|fault| failure(Op::Probe, fault))
}

fn probe_one(caller: &Caller, channel: &Channel) -> Tried<()> {
    let identity = IdentityClient::new(channel.clone());
    match caller.send(Op::Probe, |option| identity.probe_opt(&Default::default(), option))?.ready.as_ref() {
        Some(ready) if !ready.value => Err(CallError::declined("the plugin says that it is not ready yet".into())),
        _ => Ok(()),
    }
}

pub fn handshake(caller: &Caller) -> Result<Connection, Failure> {
    let config = &caller.config;
    let mut sockets: Vec<_> = config.controller_socket.iter().chain(&config.node_socket).collect();
    sockets.dedup();
    let (mut channels, mut found) = (Vec::new(), None);
    for socket in sockets {
        let channel = connect(caller, socket).map_err(|fault| failure(Op::Probe, fault))?;
        let asking = Asking { caller, channel: &channel };
        let mut plugin_info = asking.identity(found)?;
        if config.controller_socket.as_ref() == Some(socket) && plugin_info.plugin.has(Feature::ControllerService) {
            plugin_info.controller = asking.controller(plugin_info.plugin)?;
        }
        if config.node_socket.as_ref() == Some(socket) {
            plugin_info.node = asking.node(plugin_info.controller.unwrap_or_default())?;
        }
        found = Some(plugin_info);
        channels.push(channel);
    }
    let idle = "it serves neither a controller nor a node; check which socket the config gives for which";
    let plugin_info = found.filter(|plugin_info| plugin_info.controller.is_some() || plugin_info.node.is_some());
    let plugin_info =
        plugin_info.ok_or_else(|| failure(Op::GetPluginCapabilities, CallError::declined(idle.into())))?;
    Ok(Connection::new(plugin_info, channels))
}

fn connect(caller: &Caller, socket: &Path) -> Tried<Channel> {
    let channel = caller.open(socket)?;
    match probe_one(caller, &channel) {
        Err(fault) if fault.cause == Cause::Status && !is_ready(&channel) => {
            // gRPC puts the system's reason last, after several of its own.
            // It may also be the last words of a plugin that then hung up.
            let text = Scrubber::current().line(&fault.text);
            Err(cannot_connect(socket, text.rsplit(": ").next().unwrap_or_default()))
        }
        probed => probed.map(|()| channel),
    }
}

struct Asking<'a> {
    caller: &'a Caller,
    channel: &'a Channel,
}

impl Asking<'_> {
    fn ask<R>(&self, op: Op, stub: impl FnOnce(CallOption) -> grpcio::Result<R>) -> Result<R, Failure> {
        // All answers must be those of one process.
        let reply = if is_ready(self.channel) { self.caller.send(op, stub) } else { Err(closed()) };
        reply.map_err(|fault| failure(op, fault))
    }

    /// Adds to what the plugin's other socket has said, if it has one.
    fn identity(&self, earlier: Option<PluginInfo>) -> Result<PluginInfo, Failure> {
        let identity = IdentityClient::new(self.channel.clone());
        let info = self.ask(Op::GetPluginInfo, |option| identity.get_plugin_info_opt(&Default::default(), option))?;
        let show = |text: String| clip(&printable(&Scrubber::current().known(&text)), limits::CSI_STRING_BYTES);
        let of_pool = match info.manifest.get("snapshots").filter(|_| info.name == BUILT_IN_DRIVER) {
            Some(how) if how == "reflinks" => Some(Feature::ReflinkSnapshots),
            Some(_) => Some(Feature::CopySnapshots),
            None => None,
        };
        let [name, version] = [info.name, info.vendor_version].map(show);
        if name.is_empty() {
            return Err(failure(Op::GetPluginInfo, CallError::bad_reply("it has no name")));
        }
        let listed = self.ask(Op::GetPluginCapabilities, |option| {
            identity.get_plugin_capabilities_opt(&Default::default(), option)
        })?;
        let features = listed.capabilities.iter().filter_map(|listed| {
            feature(SERVICES, listed.service().type_.value())
                .or(feature(EXPANSION, listed.volume_expansion().type_.value()))
        });
        let features = features.chain(of_pool);
        match earlier {
            None => Ok(PluginInfo { name, version, plugin: features.collect(), controller: None, node: None }),
            Some(plugin_info) if plugin_info.name == name => {
                Ok(PluginInfo { plugin: features.chain(plugin_info.plugin.iter()).collect(), ..plugin_info })
            }
            Some(plugin_info) => {
                let (first, second) = (quoted(&plugin_info.name), quoted(&name));
                let text =
                    format!("controller_socket is served by {first} and node_socket by {second}; give one plugin's");
                Err(failure(Op::GetPluginInfo, CallError::local(Code::FailedPrecondition, text)))
            }
        }
    }

    fn controller(&self, plugin: Features) -> Result<Option<Features>, Failure> {
        let controller = ControllerClient::new(self.channel.clone());
        let listed = self.ask(Op::ControllerGetCapabilities, |option| {
            controller.controller_get_capabilities_opt(&Default::default(), option)
        });
        let Some(own) = served(listed)? else { return Ok(None) };
        let mut group = pb::GroupControllerGetCapabilitiesResponse::new();
        if plugin.has(Feature::GroupControllerService) {
            let controller = GroupControllerClient::new(self.channel.clone());
            let listed = self.ask(Op::GroupControllerGetCapabilities, |option| {
                controller.group_controller_get_capabilities_opt(&Default::default(), option)
            });
            group = served(listed)?.unwrap_or_default();
        }
        let own = own.capabilities.iter().filter_map(|listed| feature(CONTROLLER, listed.rpc().type_.value()));
        let group =
            group.capabilities.iter().filter_map(|listed| feature(GROUP_CONTROLLER, listed.rpc().type_.value()));
        Ok(Some(own.chain(group).collect()))
    }

    fn node(&self, controller: Features) -> Result<Option<NodeService>, Failure> {
        let node = NodeClient::new(self.channel.clone());
        let listed =
            self.ask(Op::NodeGetCapabilities, |option| node.node_get_capabilities_opt(&Default::default(), option));
        let Some(listed) = served(listed)? else { return Ok(None) };
        let features = listed.capabilities.iter().filter_map(|listed| feature(NODE, listed.rpc().type_.value()));
        let attaches = controller.has(Feature::Attach);
        let info = self.ask(Op::NodeGetInfo, |option| node.node_get_info_opt(&Default::default(), option));
        let info = if attaches { info? } else { served(info)?.unwrap_or_default() };
        replies::node(info, features.collect(), attaches).map(Some).map_err(|fault| failure(Op::NodeGetInfo, fault))
    }
}

fn served<R>(reply: Result<R, Failure>) -> Result<Option<R>, Failure> {
    match reply {
        Err(failure) if failure.code == Code::Unimplemented => Ok(None),
        reply => reply.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use protobuf::Enum;

    use super::*;

    fn agrees<E: Enum + std::fmt::Debug>(known: &[Feature]) {
        for number in -1..20 {
            let declared = E::from_i32(number).and_then(|value| format!("{value:?}").parse().ok());
            assert_eq!(feature(known, number), declared, "{} {number}", E::NAME);
        }
    }

    #[test]
    fn each_number_means_what_the_protocol_says() {
        agrees::<pb::plugin_capability::service::Type>(SERVICES);
        agrees::<pb::plugin_capability::volume_expansion::Type>(EXPANSION);
        agrees::<pb::controller_service_capability::rpc::Type>(CONTROLLER);
        agrees::<pb::group_controller_service_capability::rpc::Type>(GROUP_CONTROLLER);
        agrees::<pb::node_service_capability::rpc::Type>(NODE);
    }
}
