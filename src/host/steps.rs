//! Hands each step on the host to a thread, and surveys the machine when the agent starts.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::bind_notes::BindNotes;
use super::binds::Binds;
use super::covers::{self, Covers};
use super::fault::{HostError, Tried};
use super::watcher::Watcher;
use super::{HostOptions, Pool, Sink, hooks, mount_group, mount_table, mounts, paths, process, targets, users};
use crate::limits;
use crate::model::{Bind, HostWork, MountRecord, Op, Reply, Survey, Task, Work, WorkEvent, clip, printable};

/// Carries out mount steps, hooks and the fence command.
pub struct Host {
    options: Arc<HostOptions>,
    binds: Arc<Binds>,
    sink: Sink,
    steps: Pool,
    /// Apart from the steps, since a hook may itself wait for a mount.
    programs: Pool,
    /// Looks and check hooks, which must not take a thread from a mount or a stop hook. The node bounds their number.
    looks: Pool,
}

impl Host {
    pub fn new(options: HostOptions, sink: Sink) -> Self {
        let covers = Covers::new(options.reserved.clone());
        let binds = Binds::new(Watcher::new(sink.clone()), covers, BindNotes::within(options.run_dir()));
        Self {
            options: Arc::new(options),
            binds: Arc::new(binds),
            sink,
            steps: Pool::new("host", limits::HOST_STEPS),
            looks: Pool::new("look", usize::MAX),
            programs: Pool::new("hook", limits::HOOKS),
        }
    }

    /// Never blocks. The sink gets one `Finished` for the task.
    pub fn submit(&self, Task { id, work }: Task) {
        let (pool, op) = match &work {
            Work::Host(step) if step.is_look() => (&self.looks, op(step)),
            Work::Hook(hook) if hook.op == Op::CheckHook => (&self.looks, hook.op),
            Work::Host(step) => (&self.steps, op(step)),
            Work::Hook(hook) => (&self.programs, hook.op),
            Work::Fence(_) => (&self.programs, Op::Fence),
            Work::Handshake(_) | Work::Probe(_) | Work::Call(_) => (&self.steps, Op::Probe),
        };
        let (options, binds) = (self.options.clone(), self.binds.clone());
        let perform = move || match &work {
            Work::Host(step) => perform(&options, &binds, step),
            Work::Hook(hook) => hooks::run_hook(&options, hook),
            Work::Fence(node) => hooks::run_fence(&options, node),
            _ => Err(HostError::Lasting("this is work for a plugin, not for the host; it is a bug in berth".into())),
        };
        pool.submit(id, op, &self.sink, Box::new(move || perform().map_err(|fault| fault.into_failure(op))));
    }

    /// Finds what of these mount records is in place, and watches it from now on. Nothing inside a mount is touched.
    /// Covers that a reboot has taken are laid here, so that they are back before the agent says that it is ready.
    pub fn survey(&self, mount_records: &[Arc<MountRecord>]) -> Result<Survey, String> {
        let mut survey = Survey { boot: process::boot_id()?, can_bind: mount_table::can_mount(), ..Survey::default() };
        self.find_live(mount_records, &mut survey).map_err(|fault| fault.into_failure(Op::CheckMount).message)?;
        Ok(survey)
    }

    fn find_live(&self, mount_records: &[Arc<MountRecord>], Survey { live, .. }: &mut Survey) -> Tried {
        let mut heights = HashMap::<PathBuf, usize>::new();
        mounts::visit(&mut |mount| {
            self.binds.covers().remember(mount);
            let height = heights.entry(mount.point.clone()).or_default();
            *height = if covers::consumer_of(mount).is_some() { 0 } else { *height + 1 };
        })?;
        let is_mounted = |point: &Path| heights.get(point).is_some_and(|height| *height > 0);
        // After a reboot nothing is mounted, and following the links of every path would hold up the start.
        let last_names: BTreeSet<_> = heights.keys().map(|point| point.file_name()).collect();
        let may_be_mounted = |path: &Path| last_names.contains(&path.file_name());
        for mount_record in mount_records {
            let volume = mount_record.volume;
            let mut mounted = Vec::new();
            for target in &mount_record.targets {
                let path = &target.path.host;
                let is_mount = is_mounted(path) || (may_be_mounted(path) && is_mounted(&paths::resolve_parent(path)));
                if is_mount || paths::is_device_or_link(path) {
                    live.insert(path.clone());
                }
                mounted.extend(is_mount.then_some(target));
            }
            let target_of = |bind: &Bind| {
                let target = mount_record.targets.iter().find(|target| target.read_only == bind.read_only_target);
                target.map(|target| &*target.path.host)
            };
            for bind in &mount_record.binds {
                let has_cover = || self.binds.covers().last_seen(&covers::source(volume, bind)).is_some();
                let may_be_in_place = || if bind.covered { has_cover() } else { may_be_mounted(&bind.path) };
                let in_place = match bind.direct {
                    true => live.contains(&bind.path),
                    false => may_be_in_place() && is_mounted(&self.binds.last_point(volume, bind)),
                };
                if in_place {
                    live.insert(bind.path.clone());
                    let target = mounted.iter().find(|target| target.read_only == bind.read_only_target);
                    let target_point = target.map(|target| paths::resolve_parent(&target.path.host));
                    self.binds.watch(volume, bind, self.binds.last_point(volume, bind), target_point)?;
                    if !bind.direct && !self.binds.adopt(volume, bind, target_of(bind)) {
                        (self.sink)(WorkEvent::Suspect(volume));
                    }
                } else if bind.covered {
                    let _the_step_that_follows_reports_it = self.binds.covers().lay(volume, bind);
                }
            }
        }
        Ok(())
    }
}

fn op(step: &HostWork) -> Op {
    match step {
        HostWork::Cover { .. } => Op::Cover,
        HostWork::Uncover { .. } => Op::Uncover,
        HostWork::Bind { .. } => Op::Bind,
        HostWork::Unbind { .. } => Op::Unbind,
        HostWork::RemoveDir { after, .. } => *after,
        HostWork::Inspect { .. } | HostWork::Verify { .. } => Op::CheckMount,
        HostWork::Look { .. } | HostWork::Measure { .. } => Op::CheckMount,
        HostWork::FindChecks => Op::CheckHook,
        HostWork::CheckProcess { .. } => Op::CheckProcess,
    }
}

fn perform(options: &HostOptions, binds: &Binds, step: &HostWork) -> Tried<Reply> {
    match step {
        HostWork::Cover { volume, bind } => _ = binds.covers().lay(*volume, bind)?,
        HostWork::Uncover { volume, bind } => binds.covers().lift(*volume, bind)?,
        HostWork::Bind { volume, bind, target, access, group } => {
            if let Some(gid) = group {
                targets::check(target, *access)?;
                mount_group::admit(target, *gid)?;
            }
            binds.bind(*volume, bind, target, *access)?;
        }
        HostWork::Inspect { target, access } => _ = targets::check(target, *access)?,
        HostWork::Unbind { volume, bind, check } => {
            let unbound = binds.unbind(*volume, bind)?;
            if let Some(check) = check
                && let Some(users) = users::find(*volume, check, unbound, &options.reserved)?
            {
                return Ok(Reply::InUse(clip(&printable(&users), limits::MESSAGE_BYTES)));
            }
        }
        HostWork::RemoveDir { path, after } => targets::sweep(path, *after)?,
        HostWork::Verify { volume, binds: all } => return binds.verify(*volume, all).map(Reply::Lost),
        HostWork::Look { target, writable } => return Ok(Reply::Found(Box::new(binds.look(target, *writable)?))),
        HostWork::Measure { dir } => return Ok(Reply::Found(Box::new(binds.look_at_pool(dir)?))),
        HostWork::FindChecks => return hooks::find_checks(options).map(Reply::Checks),
        HostWork::CheckProcess { process, terminate } => {
            if !process::check(process, *terminate).map_err(HostError::Passing)? {
                return Ok(Reply::Ended);
            }
        }
    }
    Ok(Reply::Done)
}
