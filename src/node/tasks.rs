//! Turns a step on a volume's mounts into the work that a thread can do.

use super::assignment::NodeView;
use super::step::{BindStep, Mode, Place, Step};
use super::volume::{BindState, ClaimMount, VolumeMounts};
use crate::model::{
    AccessType, Call, Feature, Handle, HostWork, MountSettings, Op, PluginCall, SharedPath, Volume, VolumeId, Work,
};

/// A volume as a task describes it. Its record may be gone, which is no hindrance to a teardown.
pub struct Tasks<'a> {
    pub id: VolumeId,
    pub mounts: &'a VolumeMounts,
    pub volume: Option<&'a Volume>,
    pub view: NodeView<'a>,
}

impl Tasks<'_> {
    /// `None` if the step needs a plugin that is not ready for it.
    pub fn work(&self, step: &Step) -> Option<Work> {
        let no_longer_stages = self.view.node_has(Feature::Stage) == Some(false);
        let host_work = match *step {
            Step::For(ref consumer, step) => self.claim_work(self.mounts.claim(consumer)?, step)?,
            Step::RemoveDir(place) => self.remove_dir(place)?,
            Step::Unmount(Place::Staging) if no_longer_stages => self.remove_dir(Place::Staging)?,
            Step::Inspect(mode) => {
                HostWork::Inspect { target: self.target(mode)?.host, access: self.volume?.spec.access }
            }
            Step::Verify => {
                let bound = self.mounts.claims().filter(|claim| claim.state() == BindState::Bound);
                let binds = bound.filter_map(|claim| Some((claim.bind().clone(), self.target(claim.mode())?.host)));
                HostWork::Verify { volume: self.id, binds: binds.collect() }
            }
            _ => return Some(Work::Call(Box::new(self.plugin_call(self.node_call(step)?)))),
        };
        Some(Work::Host(host_work))
    }

    fn remove_dir(&self, place: Place) -> Option<HostWork> {
        let after = if place == Place::Staging { Op::Unstage } else { Op::Unpublish };
        Some(HostWork::RemoveDir { path: self.mounts.path(place)?.host.clone(), after })
    }

    fn claim_work(&self, claim: &ClaimMount, step: BindStep) -> Option<HostWork> {
        let volume = self.id;
        let bind = claim.bind().clone();
        Some(match step {
            BindStep::Cover => HostWork::Cover { volume, bind },
            BindStep::Uncover => HostWork::Uncover { volume, bind },
            BindStep::Unbind => HostWork::Unbind { volume, bind, check: self.mounts.use_check(claim) },
            BindStep::Bind => HostWork::Bind {
                volume,
                bind,
                target: self.target(claim.mode())?.host,
                access: self.volume?.spec.access,
                group: self.group_to_admit(claim.mode()),
            },
            BindStep::CheckProcess | BindStep::Terminate => {
                HostWork::CheckProcess { process: claim.process()?.clone(), terminate: step == BindStep::Terminate }
            }
        })
    }

    fn node_call(&self, step: &Step) -> Option<Call> {
        let staging = self.staging()?;
        let id = || self.mounts.external_id().cloned();
        let volume = || self.handle();
        let publish_context = || Some(self.volume?.attachment(&self.view.machine.name)?.context.to_map());
        Some(match *step {
            Step::Mount(Place::Staging) => {
                Call::Stage { volume: volume()?, publish_context: publish_context()?, staging: staging? }
            }
            Step::Mount(Place::Target(mode)) => Call::Publish {
                volume: volume()?,
                publish_context: publish_context()?,
                staging,
                target: self.target(mode)?,
                read_only: mode == Mode::ReadOnly,
            },
            Step::Unmount(Place::Target(mode)) => Call::Unpublish { id: id()?, target: self.target(mode)? },
            Step::Unmount(Place::Staging) => Call::Unstage { id: id()?, staging: staging? },
            Step::NodeExpand => {
                let size = self.volume?.node_expansion.as_ref()?.size;
                Call::NodeExpand {
                    volume: volume()?,
                    size,
                    staging,
                    target: self.target(self.mounts.usable_target()?)?,
                }
            }
            _ => return None,
        })
    }

    /// `None` unless the volume is published here, and its plugin is ready.
    pub fn stats_call(&self) -> Option<PluginCall> {
        let target = self.target(self.mounts.usable_target()?)?;
        Some(self.plugin_call(Call::Stats { id: self.mounts.external_id()?.clone(), staging: self.staging()?, target }))
    }

    pub fn get_volume_call(&self) -> Option<PluginCall> {
        Some(self.plugin_call(Call::GetVolume { id: self.mounts.external_id()?.clone() }))
    }

    /// `None` unless a consumer has the volume, and is to keep it.
    pub fn kernel_look(&self) -> Option<HostWork> {
        let mode = self.mounts.bound_target()?;
        let staged_with = self.settings();
        let flags = staged_with.iter().flat_map(|settings| &settings.mount.flags.0);
        let writable =
            mode == Mode::ReadWrite && !flags.flat_map(|flag| flag.split(',')).any(|flag| flag.trim() == "ro");
        Some(HostWork::Look { target: self.target(mode)?.host, writable })
    }

    fn plugin_call(&self, call: Call) -> PluginCall {
        let call = PluginCall::about(self.mounts.plugin(), self.volume, call);
        PluginCall { mount: self.settings().map(|settings| settings.mount).unwrap_or_default(), ..call }
    }

    fn handle(&self) -> Option<Handle> {
        let handle = Handle::of(self.volume?)?;
        Some(Handle { context: self.settings()?.context.unwrap_or(handle.context), ..handle })
    }

    fn settings(&self) -> Option<MountSettings> {
        Some(self.mounts.settings(self.volume?))
    }

    /// The mount group, if the plugin leaves it to us.
    fn group_to_admit(&self, mode: Mode) -> Option<u32> {
        let is_ours = self.view.node_has(Feature::MountGroup) == Some(false)
            && mode == Mode::ReadWrite
            && self.volume?.spec.access == AccessType::Mount;
        self.settings()?.mount.gid().filter(|_| is_ours)
    }

    fn target(&self, mode: Mode) -> Option<SharedPath> {
        self.mounts.path(Place::Target(mode)).cloned()
    }

    /// `None` while the plugin's node service is not ready, and `Some(None)` if it does not stage.
    fn staging(&self) -> Option<Option<SharedPath>> {
        let stages = self.view.node_has(Feature::Stage)?;
        Some(self.mounts.path(Place::Staging).filter(|_| stages).cloned())
    }
}
