//! One try of one CSI call: its request, field by field, and what its reply means.

use std::collections::HashMap;
use std::path::Path;

use grpcio::CallOption;
use protobuf::MessageField;
use zeroize::Zeroize;

use super::advice::with_advice;
use super::clock;
use super::connection::{Caller, Connection};
use super::fault::{CallError, Tried};
use super::replies;
use super::requests::{self, ids, map, path, range};
use super::scrub::{self, Scrubber};
use crate::host::{self, Resolved, Secrets};
use crate::model::{
    Call, Capability, Code, ExternalId, Failure, Feature, Features, Finding, Handle, Op, Outcome, Page, PluginCall,
    Provision, Reply, SecretRefs,
};
use crate::proto::csi as pb;
use crate::proto::csi_grpc::{ControllerClient, GroupControllerClient, NodeClient};

pub fn perform(caller: &Caller, connection: &Connection, secrets: &Secrets, work: &PluginCall) -> Outcome {
    let op = work.call.op();
    let resolved = if takes_secrets(op) { resolve(secrets, &work.secrets) } else { Ok(Resolved::default()) };
    // The plugin may repeat them in its answer to any later call.
    scrub::passwords(&work.mount.flags.0).for_each(Secrets::remember_unnamed);
    let tried = resolved.and_then(|secrets| Attempt { caller, connection, work, secrets: &secrets }.run());
    tried.map_err(|fault| with_advice(fault.into_failure(op, &scrubber(work)), &caller.config))
}

/// Made once the reply is there, so that it knows what other calls have given the plugin meanwhile.
fn scrubber(work: &PluginCall) -> Scrubber {
    Scrubber::current().with_flags(&work.mount.flags.0)
}

fn resolve(secrets: &Secrets, refs: &SecretRefs) -> Tried<Resolved> {
    secrets.await_release(refs).map_err(|why| CallError::local(Code::Unavailable, why))?;
    secrets.resolve(refs).map_err(|why| CallError::local(Code::FailedPrecondition, why))
}

fn takes_secrets(op: Op) -> bool {
    !matches!(op, Op::Unstage | Op::Unpublish | Op::Stats | Op::GetVolume | Op::ListVolumes | Op::GetCapacity)
}

/// Calls a blocking stub with a request of these fields. Its secrets are wiped when the call has ended.
macro_rules! send {
    ($self:ident.$client:ident().$stub:ident $(with $secrets:ident)? { $($field:ident: $value:expr,)+ }) => {{
        let client = $self.$client()?;
        let mut request = blank(&client, |client, request, option| client.$stub(request, option));
        $(request.$field = $value;)+
        $(request.$secrets = $self.secrets();)?
        let stub = |option| client.$stub(&request, option);
        let reply = $self.check_in_time().and_then(|()| $self.caller.send($self.work.call.op(), stub));
        $(request.$secrets.values_mut().for_each(Zeroize::zeroize);)?
        reply?
    }};
}

/// An empty request of the type that this stub takes.
fn blank<C, Q: Default, R>(_client: &C, _stub: fn(&C, &Q, CallOption) -> R) -> Q {
    Q::default()
}

struct Attempt<'a> {
    caller: &'a Caller,
    connection: &'a Connection,
    work: &'a PluginCall,
    secrets: &'a Resolved,
}

impl Attempt<'_> {
    fn run(&self) -> Tried<Reply> {
        let found = |finding| Reply::Found(Box::new(finding));
        Ok(match &self.work.call {
            Call::CreateVolume { name, size, capabilities, params, mutable_params, source, required, preferred } => {
                let reply = send!(self.controller().create_volume_opt with secrets {
                    name: name.clone(),
                    capacity_range: range(*size),
                    volume_capabilities: self.capabilities(capabilities),
                    parameters: map(params),
                    mutable_parameters: map(mutable_params),
                    volume_content_source: requests::source(source.as_ref()),
                    accessibility_requirements: requests::requirement(required, preferred),
                });
                Reply::Provisioned(replies::provision(reply.volume)?)
            }
            Call::Validate { wants_size, id, context, capabilities, params, mutable_params } => {
                let asked = self.capabilities(capabilities);
                let reply = send!(self.controller().validate_volume_capabilities_opt with secrets {
                    volume_id: id.to_string(),
                    volume_context: map(context),
                    volume_capabilities: asked.clone(),
                    parameters: map(params),
                    mutable_parameters: map(mutable_params),
                });
                replies::confirmation(&reply, &asked)?;
                // The volume is confirmed, so a failure to measure it is no reason to refuse it.
                let can_measure = *wants_size && self.controller_features().has(Feature::GetVolume);
                can_measure.then(|| self.provision_of(id).ok()).flatten().map_or(Reply::Done, Reply::Provisioned)
            }
            Call::DeleteVolume { id } => {
                send!(self.controller().delete_volume_opt with secrets {
                    volume_id: id.to_string(),
                });
                Reply::Done
            }
            Call::Attach { volume, node, read_only } => {
                let reply = send!(self.controller().controller_publish_volume_opt with secrets {
                    volume_id: volume.id.to_string(),
                    node_id: node.to_string(),
                    volume_capability: self.capability(volume, self.controller_features()),
                    readonly: *read_only,
                    volume_context: map(&volume.context),
                });
                Reply::Attached(replies::context(reply.publish_context, "publish_context")?)
            }
            Call::Detach { id, node } => {
                send!(self.controller().controller_unpublish_volume_opt with secrets {
                    volume_id: id.to_string(),
                    node_id: node.to_string(),
                });
                Reply::Done
            }
            Call::Expand { volume, size } => {
                let reply = send!(self.controller().controller_expand_volume_opt with secrets {
                    volume_id: volume.id.to_string(),
                    capacity_range: range(*size),
                    volume_capability: self.capability(volume, self.controller_features()),
                });
                let size = replies::grown(reply.capacity_bytes, *size)?;
                Reply::Expanded { size, needs_node: reply.node_expansion_required }
            }
            Call::Modify { id, params } => {
                send!(self.controller().controller_modify_volume_opt with secrets {
                    volume_id: id.to_string(),
                    mutable_parameters: map(params),
                });
                Reply::Done
            }
            Call::Stage { volume, publish_context, staging } => {
                prepare(&staging.host)?;
                send!(self.node().node_stage_volume_opt with secrets {
                    volume_id: volume.id.to_string(),
                    publish_context: map(publish_context),
                    staging_target_path: path(Some(staging)),
                    volume_capability: self.capability(volume, self.node_features()),
                    volume_context: map(&volume.context),
                });
                Reply::Done
            }
            Call::Unstage { id, staging } => {
                send!(self.node().node_unstage_volume_opt {
                    volume_id: id.to_string(),
                    staging_target_path: path(Some(staging)),
                });
                Reply::Done
            }
            Call::Publish { volume, publish_context, staging, target, read_only } => {
                target.host.parent().map_or(Ok(()), prepare)?;
                send!(self.node().node_publish_volume_opt with secrets {
                    volume_id: volume.id.to_string(),
                    publish_context: map(publish_context),
                    staging_target_path: path(staging.as_ref()),
                    target_path: path(Some(target)),
                    volume_capability: self.capability(volume, self.node_features()),
                    readonly: *read_only,
                    volume_context: map(&volume.context),
                });
                Reply::Done
            }
            Call::Unpublish { id, target } => {
                send!(self.node().node_unpublish_volume_opt {
                    volume_id: id.to_string(),
                    target_path: path(Some(target)),
                });
                Reply::Done
            }
            Call::NodeExpand { volume, size, staging, target } => {
                // The size in the reply may be the filesystem's, which is less than the volume's.
                send!(self.node().node_expand_volume_opt with secrets {
                    volume_id: volume.id.to_string(),
                    volume_path: path(Some(target)),
                    capacity_range: range(*size),
                    staging_target_path: path(staging.as_ref()),
                    volume_capability: self.capability(volume, self.node_features()),
                });
                Reply::Done
            }
            Call::CreateSnapshot { name, source, params } => {
                let reply = send!(self.controller().create_snapshot_opt with secrets {
                    name: name.clone(),
                    source_volume_id: source.to_string(),
                    parameters: map(params),
                });
                replies::snapshot_of(reply.snapshot, source)?
            }
            Call::DeleteSnapshot { id } => {
                send!(self.controller().delete_snapshot_opt with secrets {
                    snapshot_id: id.to_string(),
                });
                Reply::Done
            }
            Call::CreateGroupSnapshot { name, sources, params } => {
                let reply = send!(self.groups().create_volume_group_snapshot_opt with secrets {
                    name: name.clone(),
                    source_volume_ids: ids(sources),
                    parameters: map(params),
                });
                replies::of_sources(&replies::members(reply.group_snapshot)?, sources)?
            }
            Call::DeleteGroupSnapshot { id, members } => {
                send!(self.groups().delete_volume_group_snapshot_opt with secrets {
                    group_snapshot_id: id.to_string(),
                    snapshot_ids: ids(members),
                });
                Reply::Done
            }
            Call::Stats { id, staging, target } => {
                let reply = send!(self.node().node_get_volume_stats_opt {
                    volume_id: id.to_string(),
                    volume_path: path(Some(target)),
                    staging_target_path: path(staging.as_ref()),
                });
                found(replies::usage(&reply, &scrubber(self.work))?)
            }
            Call::GetVolume { id } => found(self.get_volume(id)?),
            Call::GetSnapshot { id } => {
                let reply = send!(self.controller().get_snapshot_opt with secrets {
                    snapshot_id: id.to_string(),
                });
                let cut = replies::cut(reply.snapshot)?;
                replies::same(id, Some(&cut.external_id))?;
                found(Finding::Snapshots { entries: vec![cut], next_token: String::new() })
            }
            Call::GetGroupSnapshot { id, members } => {
                let reply = send!(self.groups().get_volume_group_snapshot_opt with secrets {
                    group_snapshot_id: id.to_string(),
                    snapshot_ids: ids(members),
                });
                let entries = replies::members(reply.group_snapshot)?;
                replies::same(id, entries.first().and_then(|cut| cut.group.as_ref()))?;
                found(Finding::Snapshots { entries, next_token: String::new() })
            }
            Call::ListVolumes { page } => found(self.list_volumes(page)?),
            Call::ListSnapshots { page, source } => found(self.list_snapshots(page, source.as_ref())?),
            Call::GetCapacity { params, topology } => {
                let reply = send!(self.controller().get_capacity_opt {
                    parameters: map(params),
                    accessible_topology: requests::place(topology, &self.connection.plugin_info).into(),
                });
                found(replies::capacity(&reply)?)
            }
        })
    }

    fn get_volume(&self, id: &ExternalId) -> Tried<Finding> {
        let reply = send!(self.controller().controller_get_volume_opt {
            volume_id: id.to_string(),
        });
        let condition = replies::condition(reply.status.volume_condition.as_ref(), &scrubber(self.work));
        let nodes = &reply.status.published_node_ids;
        let listed = replies::listed(reply.volume, nodes, condition, self.controller_features())?;
        replies::same(id, Some(&listed.provision.external_id))?;
        Ok(Finding::Volumes { entries: vec![listed], next_token: String::new() })
    }

    fn provision_of(&self, id: &ExternalId) -> Tried<Provision> {
        let request = pb::ControllerGetVolumeRequest { volume_id: id.to_string(), ..Default::default() };
        let client = self.controller()?;
        let reply = self.caller.send(Op::GetVolume, |option| client.controller_get_volume_opt(&request, option))?;
        let provision = replies::provision(reply.volume)?;
        replies::same(id, Some(&provision.external_id)).map(|()| provision)
    }

    fn list_volumes(&self, page: &Page) -> Tried<Finding> {
        let reply = send!(self.controller().list_volumes_opt {
            max_entries: i32::try_from(page.size).unwrap_or(i32::MAX),
            starting_token: page.token.clone(),
        });
        let (mut entries, scrubber) = (Vec::new(), scrubber(self.work));
        for entry in reply.entries {
            let condition = replies::condition(entry.status.volume_condition.as_ref(), &scrubber);
            let nodes = &entry.status.published_node_ids;
            entries.push(replies::listed(entry.volume, nodes, condition, self.controller_features())?);
        }
        Ok(Finding::Volumes { entries, next_token: replies::token(reply.next_token)? })
    }

    fn list_snapshots(&self, page: &Page, source: Option<&ExternalId>) -> Tried<Finding> {
        let reply = send!(self.controller().list_snapshots_opt with secrets {
            max_entries: i32::try_from(page.size).unwrap_or(i32::MAX),
            starting_token: page.token.clone(),
            source_volume_id: source.map(ToString::to_string).unwrap_or_default(),
        });
        let mut entries = Vec::new();
        for entry in reply.entries {
            // A plugin may ignore the filter.
            entries.extend(Some(replies::cut(entry.snapshot)?).filter(|cut| source.is_none_or(|id| cut.source == *id)));
        }
        Ok(Finding::Snapshots { entries, next_token: replies::token(reply.next_token)? })
    }

    /// Comes last before a call leaves: a queue, a secret or a directory may have taken any time, and once this node's
    /// lease has lapsed another may have the volume.
    fn check_in_time(&self) -> Tried<()> {
        if !self.work.send_by.is_some_and(clock::is_past) {
            return Ok(());
        }
        let Failure { code, cause, message, .. } = Failure::too_late(self.work.call.op());
        Err(CallError { code, cause, text: message })
    }

    fn controller(&self) -> Tried<ControllerClient> {
        self.connection.controller().map(ControllerClient::new)
    }

    fn groups(&self) -> Tried<GroupControllerClient> {
        self.connection.controller().map(GroupControllerClient::new)
    }

    fn node(&self) -> Tried<NodeClient> {
        self.connection.node().map(NodeClient::new)
    }

    fn controller_features(&self) -> Features {
        self.connection.plugin_info.controller.unwrap_or_default()
    }

    fn node_features(&self) -> Features {
        self.connection.plugin_info.node.as_ref().map(|node| node.features).unwrap_or_default()
    }

    fn capability(&self, volume: &Handle, service: Features) -> MessageField<pb::VolumeCapability> {
        MessageField::some(requests::capability(volume.capability, &self.work.mount, service))
    }

    fn capabilities(&self, all: &[Capability]) -> Vec<pb::VolumeCapability> {
        requests::capabilities(all, &self.work.mount, self.controller_features())
    }

    fn secrets(&self) -> HashMap<String, String> {
        self.secrets.iter().map(|(key, value)| (key.into(), value.into())).collect()
    }
}

fn prepare(dir: &Path) -> Tried<()> {
    host::make_dirs(dir).map_err(|error| {
        CallError::local(
            Code::Unavailable,
            format!("cannot make {}: {error}; check that disk and its rights", dir.display()),
        )
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::Duration;

    use grpcio::{Environment, ServerBuilder, ServerCredentials};

    use super::*;
    use crate::model::{MountOptions, PluginConfig, PluginInfo, PluginName, SecretName};

    const TIMEOUT: Duration = Duration::from_secs(120);

    fn caller(env: Arc<Environment>) -> Caller {
        let config = PluginConfig {
            local_dir: None,
            name: PluginName::local(),
            controller_socket: None,
            node_socket: None,
            timeout: TIMEOUT,
            probe_interval: TIMEOUT,
            max_calls: 1,
            node_local: false,
            extra_create_metadata: false,
            mount_dir: "/".into(),
            plugin_mount_dir: "/".into(),
        };
        Caller { config, env, metrics: Arc::default() }
    }

    #[test]
    fn a_call_that_began_in_time_does_not_leave_late() {
        // A server with no service, so a call that leaves ends with UNIMPLEMENTED.
        let (dir, env) = (tempfile::tempdir().unwrap(), Arc::new(Environment::new(1)));
        let (socket, mut server) = (dir.path().join("csi.sock"), ServerBuilder::new(env.clone()).build().unwrap());
        server.add_listening_port(format!("unix:{}", socket.display()), ServerCredentials::insecure()).unwrap();
        server.start();
        let caller = caller(env);
        let channel = caller.open(&socket).unwrap();
        assert!(futures_executor::block_on(channel.wait_for_connected(TIMEOUT)));
        let none = Features::default();
        let plugin_info =
            PluginInfo { name: "test".into(), version: "1".into(), plugin: none, controller: Some(none), node: None };
        let connection = Connection::new(plugin_info, vec![channel]);

        let (secrets, login) = (Secrets::new(dir.path().join("secrets"), None), "login".parse::<SecretName>().unwrap());
        secrets.set(&login, b"tr0ub4dor").unwrap();
        let delete = |send_by| {
            let work = PluginCall {
                plugin: PluginName::local(),
                call: Call::DeleteVolume { id: "1".parse().unwrap() },
                secrets: [("password".into(), login.clone())].into(),
                mount: MountOptions::default(),
                send_by,
            };
            perform(&caller, &connection, &secrets, &work).unwrap_err()
        };
        assert_eq!([None, Some(Duration::MAX)].map(|send_by| delete(send_by).code), [Code::Unimplemented; 2]);

        let send_by = clock::start_of_time().elapsed() + Duration::from_millis(200);
        secrets.hold(&login);
        std::thread::scope(|scope| {
            let call = scope.spawn(|| delete(Some(send_by)));
            while !clock::is_past(send_by) {
                std::thread::sleep(Duration::from_millis(10));
            }
            secrets.release(&login);
            assert_eq!(call.join().unwrap(), Failure::too_late(Op::DeleteVolume));
        });
    }
}
