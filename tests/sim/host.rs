//! What the host's threads do: covers, binds, sweeps, mount checks, process checks and hooks.

use std::path::Path;
use std::time::Duration;

use crate::engine::Event;
use crate::model::{Bind, Cause, Claim, Code, Failure, Hook, HostWork, Id, Intent, Name, Op, Outcome, Reply, WorkNews};
use crate::mounts::{Kind, Mount, text};
use crate::plan::{Fault, Mishap};
use crate::world::{Due, World};

fn passing(op: Op, message: &str) -> Outcome {
    Err(Failure::new(op, Code::Unavailable, Cause::Local, message))
}

fn hollow() -> Failure {
    Failure::new(Op::Publish, Code::Ok, Cause::BadReply, "nothing is at the target")
}

impl World {
    pub fn do_host_work(&mut self, node: usize, work: &HostWork) -> Outcome {
        match work {
            HostWork::Cover { .. } if self.strikes(Fault::HostFails) => {
                Err(Failure::new(Op::Cover, Code::FailedPrecondition, Cause::Local, "the directory is not empty"))
            }
            HostWork::Cover { volume, bind } => {
                let covers = &mut self.machines[node].covers;
                let overlaps = |other: &str| bind.path.starts_with(other) || Path::new(other).starts_with(&bind.path);
                let is_other = |path: &str, of: Id| (path, of) != (text(&bind.path), *volume);
                let taken = covers.iter().any(|(path, of)| overlaps(path) && is_other(path, *of));
                require!(!taken, "two claims at one path: {bind:?}");
                covers.insert(text(&bind.path).into(), *volume);
                Ok(Reply::Done)
            }
            HostWork::Uncover { volume, bind } => {
                let path = text(&bind.path);
                if self.machines[node].covers.get(path) == Some(volume) {
                    if let Some((lun, bind)) = self.mounts.at(node, path) {
                        require!(self.is_moot(lun), "a cover is removed from under its bind");
                        if bind.busy {
                            return passing(Op::Uncover, "files are open");
                        }
                        self.mounts.remove(node, path);
                    }
                    self.machines[node].covers.remove(path);
                }
                Ok(Reply::Done)
            }
            HostWork::Bind { .. } if self.strikes(Fault::HostFails) => passing(Op::Bind, "out of memory"),
            HostWork::Bind { volume, bind, target, .. } => self.bind(node, *volume, bind, target),
            HostWork::Inspect { target, .. } => {
                self.mounts.at(node, text(target)).map(|_| Reply::Done).ok_or_else(hollow)
            }
            HostWork::Unbind { bind, .. } => self.unbind(node, bind),
            HostWork::Sweep { path, after } => {
                if self.mounts.at(node, text(path)).is_some() {
                    return Err(Failure::new(*after, Code::Ok, Cause::BadReply, "still mounted"));
                }
                self.machines[node].directories.remove(text(path));
                Ok(Reply::Done)
            }
            HostWork::Verify { binds, .. } => {
                let sound = |path: &Path| self.mounts.at(node, text(path)).is_some_and(|(_, mount)| !mount.dead);
                let lost = binds.iter().filter(|(bind, target)| !sound(&bind.path) || !sound(target));
                Ok(Reply::Lost(lost.map(|(bind, _)| (bind.consumer.clone(), "the mount is gone".into())).collect()))
            }
            HostWork::CheckProcess { process, terminate } => {
                if !self.machines[node].processes.iter().any(|(running, _)| running == process) {
                    return Ok(Reply::Ended);
                }
                if *terminate {
                    let lingers = self.dice.span(Duration::from_secs(3));
                    self.schedule(lingers, Due::ProcessEnd(node, process.pid));
                }
                Ok(Reply::Done)
            }
        }
    }

    fn bind(&mut self, node: usize, volume: Id, bind: &Bind, target: &Path) -> Outcome {
        let (lun, source) = self.mounts.at(node, text(target)).ok_or_else(hollow)?;
        require!(bind.direct != self.plan.can_bind, "a bind that ignores the right to mount: {bind:?}");
        require!(bind.read_only || !source.read_only, "a writer is given a read-only target");
        let kind = Kind::Bind { consumer: bind.consumer.clone(), volume, target: source.path.clone() };
        let mut mount = Mount::new(node, &bind.path, kind, bind.read_only);
        mount.dead = source.dead;
        // A claim that ended while its bind was being made never reads as mounted.
        let is_held = |claim: &Claim| claim.consumer == bind.consumer && claim.intent == Intent::Hold;
        let name = &self.machines[node].name;
        mount.orphaned = !self.stored_volumes().iter().any(|it| it.id == volume && it.claims_on(name).any(is_held));
        if bind.direct {
            require!(bind.read_only == source.read_only, "a reader is handed a writable target");
        } else {
            let covered = self.machines[node].covers.contains_key(&mount.path);
            require!(covered || !mount.path.starts_with("/srv/"), "a bind at the user's path has no cover under it");
            if let Some((of, earlier)) = self.mounts.at(node, &mount.path) {
                let ours = matches!(&earlier.kind, Kind::Bind { volume: other, .. } if *other == volume);
                require!(ours || self.is_moot(of), "a bind replaces another volume's: {earlier:?}");
                if earlier.busy && !ours {
                    return passing(Op::Bind, "files are open");
                }
                mount.busy = earlier.busy;
                self.mounts.remove(node, &mount.path);
            }
            self.mounts.add(lun, mount.clone());
            self.check_sharing(lun);
        }
        self.tally.mounts += 1;
        self.machines[node].watched.insert(lun, volume);
        if mount.dead {
            self.lose(node, lun);
        }
        Ok(Reply::Done)
    }

    fn unbind(&mut self, node: usize, bind: &Bind) -> Outcome {
        let Some((lun, mount)) = self.mounts.at(node, text(&bind.path)).filter(|_| !bind.direct) else {
            return Ok(Reply::Done);
        };
        let ours = matches!(&mount.kind, Kind::Bind { consumer, .. } if *consumer == bind.consumer);
        require!(ours, "umount of another consumer's bind: {mount:?}");
        if !mount.dead {
            self.check_let_go(mount, lun, &bind.consumer);
        }
        if mount.busy {
            return passing(Op::Unbind, "files are open");
        }
        self.mounts.remove(node, text(&bind.path));
        Ok(Reply::Done)
    }

    pub fn has_hook(&self, consumer: &Name) -> bool {
        self.plan.consumers.iter().any(|known| known.name == *consumer && known.has_hook)
    }

    pub fn run_hook(&mut self, node: usize, hook: &Hook) -> Outcome {
        if !self.has_hook(&hook.consumer) {
            return Ok(Reply::NoHook);
        }
        let may_vanish = |mishap| matches!(mishap, &(Mishap::MountVanishes | Mishap::VolumeDestroyed));
        if hook.op == Op::StartHook && !self.plan.mishaps.iter().any(may_vanish) {
            let missing = hook.mounts.iter().find(|(_, path)| self.mounts.at(node, text(path)).is_none());
            require!(missing.is_none(), "a consumer is started without its volume: {missing:?}");
        }
        // A hook that fails may have done its job first.
        let fails = self.strikes(Fault::HookFails);
        if !fails || self.dice.one_in(2) {
            let mounted = hook.mounts.iter().filter_map(|(_, path)| self.mounts.at(node, text(path)));
            let luns = mounted.map(|(lun, _)| lun).collect();
            let running = &mut self.machines[node].running;
            match hook.op {
                Op::StartHook => running.insert(hook.consumer.clone(), luns),
                _ => running.remove(&hook.consumer),
            };
        }
        if fails { Err(Failure::new(hook.op, Code::Unknown, Cause::Local, "exit status 1")) } else { Ok(Reply::Done) }
    }

    /// Whether the volume has lost a mount here, and no check has told the agent yet.
    pub fn is_in_doubt(&self, node: usize, lun: usize) -> bool {
        self.machines[node].unsignalled.iter().any(|(lost, _)| *lost == lun)
    }

    /// Notes that a mount has vanished or died, and lets the watcher find out.
    pub fn lose(&mut self, node: usize, lun: usize) {
        let serial = self.serial();
        self.machines[node].unsignalled.push((lun, serial));
        if let Some(&volume) = self.machines[node].watched.get(&lun) {
            let delay = self.dice.span(Duration::from_secs(2));
            self.post(self.caller(node), delay, Event::Work(WorkNews::Suspect(volume)));
        }
    }
}
