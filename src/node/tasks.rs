//! Turns a step into the work that a thread can do, from the record and the footprint alone.

use super::mounts::Mounts;
use super::site::{Site, Surroundings};
use super::step::{Chore, Step};
use crate::model::{
    Call, Feature, Handle, HostWork, MountOptions, Name, Op, PluginCall, SecretRefs, SharedPath, Volume, Work,
};

impl Site {
    /// `None` if the step needs a plugin that is not ready for it.
    pub fn work(&self, step: &Step, around: &Surroundings) -> Option<Work> {
        match step {
            Step::Query(_) => {
                around.plugin?.facts()?;
                self.queries.front().map(|(_, call)| Work::Call(Box::new(call.clone())))
            }
            Step::Order(order) => self.order_call(*order, around).map(|call| Work::Call(Box::new(call))),
            _ => {
                let mounts = self.mounts.as_ref()?;
                let call = || Some(Work::Call(Box::new(self.node_call(mounts, step, around)?)));
                self.host_work(mounts, step, around).map(Work::Host).or_else(call)
            }
        }
    }

    fn host_work(&self, mounts: &Mounts, step: &Step, around: &Surroundings) -> Option<HostWork> {
        let target_path = |read_only| Some(mounts.target(read_only)?.place.path.host.clone());
        let no_longer_stages = around.plugin.and_then(|plugin| plugin.node_has(Feature::Stage)) == Some(false);
        let sweep_stage =
            || Some(HostWork::Sweep { path: mounts.stage.as_ref()?.place.host.clone(), after: Op::Unstage });
        let (volume, (consumer, chore)) = match step {
            Step::For(consumer, chore) => (self.id, (consumer, chore)),
            Step::SweepStage => return sweep_stage(),
            Step::Unstage if no_longer_stages => return sweep_stage(),
            Step::SweepTarget(read_only) => {
                return Some(HostWork::Sweep { path: target_path(*read_only)?, after: Op::Unpublish });
            }
            Step::Inspect(read_only) => {
                return Some(HostWork::Inspect {
                    target: target_path(*read_only)?,
                    access: self.volume()?.spec.access,
                });
            }
            Step::Verify => {
                let mounted = mounts.holders.iter().filter(|holder| holder.is_mounted());
                let binds = mounted.filter_map(|it| Some((it.bind.clone(), target_path(it.bind.read_only_target)?)));
                return Some(HostWork::Verify { volume: self.id, binds: binds.collect() });
            }
            _ => return None,
        };
        let holder = mounts.holder(consumer)?;
        let bind = holder.bind.clone();
        Some(match chore {
            Chore::Cover => HostWork::Cover { volume, bind },
            Chore::Uncover => HostWork::Uncover { volume, bind },
            Chore::Unbind => {
                let check = mounts.use_check(holder);
                HostWork::Unbind { volume, bind, check }
            }
            Chore::Bind => HostWork::Bind {
                volume,
                target: target_path(bind.read_only_target)?,
                bind,
                access: self.volume()?.spec.access,
            },
            Chore::CheckProcess | Chore::Terminate => HostWork::CheckProcess {
                process: holder.command.as_ref()?.process.clone(),
                terminate: *chore == Chore::Terminate,
            },
        })
    }

    fn node_call(&self, mounts: &Mounts, step: &Step, around: &Surroundings) -> Option<PluginCall> {
        let staging = staging_path(mounts, around)?;
        let target = |read_only| Some(mounts.target(read_only)?.place.path.clone());
        let publish_context = || Some(self.volume()?.attachment(&around.machine.name)?.context.to_map());
        let volume = || handle(self.volume()?);
        let call = match *step {
            Step::Stage => Call::Stage { volume: volume()?, publish_context: publish_context()?, staging: staging? },
            Step::Unstage => Call::Unstage { id: mounts.external_id.clone()?, staging: staging? },
            Step::Publish(read_only) => Call::Publish {
                volume: volume()?,
                publish_context: publish_context()?,
                staging,
                target: target(read_only)?,
                read_only,
            },
            Step::Unpublish(read_only) => {
                Call::Unpublish { id: mounts.external_id.clone()?, target: target(read_only)? }
            }
            Step::NodeExpand => {
                let size = self.volume()?.node_expansion.as_ref()?.size;
                Call::NodeExpand { volume: volume()?, size, staging, target: target(self.expansion_target()?)? }
            }
            _ => return None,
        };
        Some(plugin_call(&mounts.plugin, self.volume(), call))
    }

    /// `None` unless the volume is published here.
    pub fn stats_call(&self, around: &Surroundings) -> Option<PluginCall> {
        let mounts = self.mounts.as_ref()?;
        let target = mounts.target(self.expansion_target()?)?.place.path.clone();
        let call = Call::Stats { id: mounts.external_id.clone()?, staging: staging_path(mounts, around)?, target };
        Some(plugin_call(&mounts.plugin, self.volume(), call))
    }
}

/// `None` while the plugin's node service is not ready, and `Some(None)` if it does not stage.
fn staging_path(mounts: &Mounts, around: &Surroundings) -> Option<Option<SharedPath>> {
    let stages = around.plugin?.node_has(Feature::Stage)?;
    Some(mounts.stage.as_ref().filter(|_| stages).map(|stage| stage.place.clone()))
}

pub fn handle(volume: &Volume) -> Option<Handle> {
    let provision = volume.provision.as_ref()?;
    Some(Handle {
        id: provision.external_id.clone(),
        context: provision.context.to_map(),
        capability: volume.capability(),
    })
}

pub fn plugin_call(plugin: &Name, volume: Option<&Volume>, call: Call) -> PluginCall {
    let (secrets, mount) = match volume {
        Some(volume) => (volume.spec.secrets.clone(), volume.spec.mount.clone()),
        None => (SecretRefs::new(), MountOptions::default()),
    };
    PluginCall { plugin: plugin.clone(), call, secrets, mount, send_by: None }
}
