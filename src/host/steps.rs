//! Hands each step on the host to a thread, and surveys the machine when the agent starts.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::binds::{self, Binds};
use super::covers::{self, Cover};
use super::fault::{Fault, Tried};
use super::watcher::Watcher;
use super::{Pool, Sink, hooks, mount_table, mounts, paths, process};
use crate::limits;
use crate::model::{Footprint, HostWork, Op, Reply, Survey, Task, Work};

#[derive(Clone, Debug)]
pub struct HostOptions {
    /// Directories that berth or a plugin removes things from. No claim's path may overlap one.
    pub reserved: Vec<PathBuf>,
    pub hooks_dir: PathBuf,
    /// For the fence command too.
    pub hook_timeout: Duration,
    pub fence_command: Vec<String>,
    /// The agent's socket, which hooks are told.
    pub socket: PathBuf,
}

/// Carries out mount steps, hooks and the fence command.
pub struct Host {
    options: Arc<HostOptions>,
    binds: Arc<Binds>,
    sink: Sink,
    steps: Pool,
    /// Apart from the steps, since a hook may itself wait for a mount.
    programs: Pool,
}

impl Host {
    pub fn new(options: HostOptions, sink: Sink) -> Self {
        let reserved = options.reserved.clone();
        Self {
            options: Arc::new(options),
            binds: Arc::new(Binds { watcher: Watcher::new(sink.clone()), reserved }),
            sink,
            steps: Pool::new("host", limits::HOST_STEPS),
            programs: Pool::new("hook", limits::HOOKS),
        }
    }

    /// Never blocks. The sink gets one `Finished` for the task.
    pub fn submit(&self, Task { id, work }: Task) {
        let (pool, op) = match &work {
            Work::Host(step) => (&self.steps, op(step)),
            Work::Hook(hook) => (&self.programs, hook.op),
            Work::Fence(_) => (&self.programs, Op::Fence),
            Work::Handshake(_) | Work::Probe(_) | Work::Call(_) => (&self.steps, Op::Probe),
        };
        let (options, binds) = (self.options.clone(), self.binds.clone());
        let perform = move || match &work {
            Work::Host(step) => perform(&binds, step),
            Work::Hook(hook) => hooks::run_hook(&options, hook),
            Work::Fence(node) => hooks::run_fence(&options, node),
            _ => Err(Fault::Lasting("this is work for a plugin, not for the host; it is a bug in berth".into())),
        };
        pool.submit(id, op, &self.sink, Box::new(move || perform().map_err(|fault| fault.into_failure(op))));
    }

    /// Finds what of these footprints is in place, and watches it from now on. Nothing inside a mount is touched.
    /// Covers that a reboot has taken are laid here, so that they are back before the agent says that it is ready.
    pub fn survey(&self, footprints: &[Arc<Footprint>]) -> Result<Survey, String> {
        let mut survey = Survey { boot: process::boot_id()?, can_bind: mount_table::can_mount(), ..Survey::default() };
        self.find_live(footprints, &mut survey).map_err(|fault| fault.into_failure(Op::CheckMount).message)?;
        Ok(survey)
    }

    fn find_live(&self, footprints: &[Arc<Footprint>], Survey { live, .. }: &mut Survey) -> Tried {
        let table = Table::read()?;
        for footprint in footprints {
            let mut mounted = Vec::new();
            for target in &footprint.targets {
                let is_mount = table.top(&target.path.host, paths::resolve_parent).is_some();
                if is_mount || paths::is_device_or_link(&target.path.host) {
                    live.insert(target.path.host.clone());
                }
                mounted.extend(is_mount.then_some(target));
            }
            for bind in &footprint.binds {
                let in_place = match (bind.direct, bind.covered) {
                    (true, _) => live.contains(&bind.path),
                    (_, true) => matches!(table.top(&bind.path, paths::resolve), Some(Top::OnCover(source))
                        if *source == covers::source(footprint.volume, bind)),
                    _ => table.top(&bind.path, paths::resolve_parent).is_some(),
                };
                if in_place {
                    live.insert(bind.path.clone());
                    let target = mounted.iter().find(|target| target.read_only == bind.read_only_target);
                    let watched = binds::watched(bind, target.map(|target| &*target.path.host));
                    self.binds.watcher.watch(footprint.volume, &bind.consumer, watched)?;
                } else if bind.covered {
                    let _the_step_that_follows_reports_it = self.binds.cover(footprint.volume, bind);
                }
            }
        }
        Ok(())
    }
}

/// What shows at a mount point. A cover is known by its source.
enum Top {
    Plain,
    Cover(String),
    OnCover(String),
}

struct Table(HashMap<PathBuf, Top>);

impl Table {
    fn read() -> Tried<Self> {
        let mut tops = HashMap::new();
        mounts::visit(&mut |mount| {
            let top = match tops.remove(&mount.point) {
                _ if covers::is_cover(mount) => {
                    covers::remember(mount);
                    Top::Cover(mount.source.clone())
                }
                Some(Top::Cover(source) | Top::OnCover(source)) => Top::OnCover(source),
                Some(Top::Plain) | None => Top::Plain,
            };
            tops.insert(mount.point.clone(), top);
        })?;
        Ok(Self(tops))
    }

    fn top(&self, path: &Path, resolve: fn(&Path) -> PathBuf) -> Option<&Top> {
        self.0.get(path).or_else(|| self.0.get(&resolve(path)))
    }
}

fn op(step: &HostWork) -> Op {
    match step {
        HostWork::Cover { .. } => Op::Cover,
        HostWork::Uncover { .. } => Op::Uncover,
        HostWork::Bind { .. } => Op::Bind,
        HostWork::Unbind { .. } => Op::Unbind,
        HostWork::Sweep { after, .. } => *after,
        HostWork::Inspect { .. } | HostWork::Verify { .. } => Op::CheckMount,
        HostWork::CheckProcess { .. } => Op::CheckProcess,
    }
}

fn perform(binds: &Binds, step: &HostWork) -> Tried<Reply> {
    match step {
        HostWork::Cover { volume, bind } => binds.cover(*volume, bind)?,
        HostWork::Uncover { volume, bind } => Cover::of(*volume, bind).lift()?,
        HostWork::Bind { volume, bind, target, access } => binds.bind(*volume, bind, target, *access)?,
        HostWork::Inspect { target, access } => _ = binds::check_target(target, *access)?,
        HostWork::Unbind { volume, bind } => binds.unbind(*volume, bind)?,
        HostWork::Sweep { path, after } => binds::sweep(path, *after)?,
        HostWork::Verify { volume, binds: all } => return binds.verify(*volume, all).map(Reply::Lost),
        HostWork::CheckProcess { process, terminate } => {
            if !process::check(process, *terminate).map_err(Fault::Passing)? {
                return Ok(Reply::Ended);
            }
        }
    }
    Ok(Reply::Done)
}
