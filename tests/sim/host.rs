//! What the host's threads do: covers, binds, sweeps, mount checks and process checks.

use std::path::Path;
use std::time::Duration;

use crate::engine::Input;
use crate::model::{Bind, Cause, Code, Failure, HostWork, Op, Outcome, Reply, UseCheck, VolumeId, WorkEvent};
use crate::mounts::{Kind, Mount, text};
use crate::plan::Fault;
use crate::world::{Due, World};

const HIDDEN: &str = "another mount hides it";

fn passing(op: Op, message: &str) -> Outcome {
    Err(Failure::new(op, Code::Unavailable, Cause::Local, message))
}

fn hollow() -> Failure {
    Failure::new(Op::Publish, Code::Ok, Cause::BadReply, "nothing is at the target")
}

impl World {
    /// `informed` is how far the agent had followed the records when it ordered the work.
    pub fn do_host_work(&mut self, node: usize, work: &HostWork, informed: u64) -> Outcome {
        match work {
            HostWork::Cover { .. } if self.strikes(Fault::HostFails) => {
                Err(Failure::new(Op::Cover, Code::FailedPrecondition, Cause::Local, "the directory is not empty"))
            }
            HostWork::Cover { volume, bind } => {
                let covers = &mut self.machines[node].covers;
                let overlaps = |other: &str| bind.path.starts_with(other) || Path::new(other).starts_with(&bind.path);
                let is_other = |path: &str, of: VolumeId| (path, of) != (text(&bind.path), *volume);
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
                        if bind.busy || bind.hidden {
                            return passing(Op::Uncover, "files are open");
                        }
                        self.mounts.remove(node, path);
                    }
                    self.machines[node].covers.remove(path);
                }
                Ok(Reply::Done)
            }
            HostWork::Bind { .. } if self.strikes(Fault::HostFails) => passing(Op::Bind, "out of memory"),
            HostWork::Bind { volume, bind, target, .. } => self.bind(node, *volume, bind, target, informed),
            HostWork::Inspect { target, .. } => {
                self.mounts.at(node, text(target)).map(|_| Reply::Done).ok_or_else(hollow)
            }
            HostWork::Unbind { .. } if self.strikes(Fault::HostFails) => passing(Op::Unbind, "out of memory"),
            HostWork::Unbind { bind, check, .. } => {
                let lun = self.mounts.at(node, text(&bind.path)).map(|(lun, _)| lun);
                self.unbind(node, bind)?;
                if self.plan.watchdogs[node] && !self.has_hook(&bind.consumer) && self.is_cut_off_for_good(node) {
                    self.machines[node].hooks.unstopped.extend(lun);
                }
                Ok(check.as_ref().and_then(|check| self.find_user(node, check)).map_or(Reply::Done, Reply::InUse))
            }
            HostWork::RemoveDir { path, after } => {
                if self.mounts.at(node, text(path)).is_some() {
                    return Err(Failure::new(*after, Code::Ok, Cause::BadReply, "still mounted"));
                }
                self.machines[node].directories.remove(text(path));
                Ok(Reply::Done)
            }
            HostWork::Verify { binds, .. } => {
                let sound = |path: &Path| self.mounts.at(node, text(path)).is_some_and(|(_, mount)| mount.works());
                let lost = binds.iter().filter(|(bind, target)| !sound(&bind.path) || !sound(target));
                Ok(Reply::Lost(lost.map(|(bind, _)| (bind.consumer.clone(), "the mount is gone".into())).collect()))
            }
            HostWork::Look { target, .. } => self.ask_kernel(node, target),
            HostWork::Measure { .. } => unreachable!("no product is the built-in plugin"),
            HostWork::FindChecks => self.find_checks(),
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

    fn bind(&mut self, node: usize, volume: VolumeId, bind: &Bind, target: &Path, informed: u64) -> Outcome {
        let (lun, source) = self.mounts.at(node, text(target)).ok_or_else(hollow)?;
        require!(bind.direct != self.plan.can_bind, "a bind that ignores the right to mount: {bind:?}");
        require!(bind.read_only || !source.read_only, "a writer is given a read-only target");
        // The kernel knows of a filesystem that has shut down. Of a server that has died it may not know yet.
        if source.dead && self.dice.one_in(2) {
            return passing(Op::CheckMount, "the filesystem has shut down");
        }
        let kind = Kind::Bind { consumer: bind.consumer.clone(), volume, target: source.path.clone() };
        let mut mount = Mount::new(node, &bind.path, kind, bind.read_only);
        mount.dead = source.dead;
        mount.since = informed;
        mount.lost = source.dead.then_some(informed);
        if bind.direct {
            require!(bind.read_only == source.read_only, "a reader is handed a writable target");
        } else {
            let covered = self.machines[node].covers.contains_key(&mount.path);
            require!(covered || !mount.path.starts_with("/srv/"), "a bind at the user's path has no cover under it");
            if let Some((of, earlier)) = self.mounts.at(node, &mount.path) {
                let ours = matches!(&earlier.kind, Kind::Bind { volume: other, .. } if *other == volume);
                require!(ours || self.is_moot(of), "a bind replaces another volume's: {earlier:?}");
                // The host unmounts nothing but this volume's own bind.
                if earlier.hidden || !ours {
                    return passing(Op::Bind, HIDDEN);
                }
                mount.busy = earlier.busy;
                self.mounts.remove(node, &mount.path);
            }
            self.mounts.add(lun, mount.clone());
            self.check_sharing(lun);
        }
        self.tally.mounts += 1;
        self.machines[node].hooks.vanished.remove(&mount.path);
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
        require!(mount.is_for(&bind.consumer), "umount of another consumer's bind: {mount:?}");
        self.check_let_go(mount, lun, &bind.consumer);
        if mount.hidden {
            return passing(Op::Unbind, HIDDEN);
        }
        if mount.busy {
            return passing(Op::Unbind, "files are open");
        }
        self.mounts.remove(node, text(&bind.path));
        Ok(Reply::Done)
    }

    /// The kernel is asked about the target's device, so without a target it cannot tell.
    fn find_user(&self, node: usize, check: &UseCheck) -> Option<String> {
        let (lun, _) = self.mounts.at(node, text(&check.target))?;
        let mut copies = self.mounts.copies_of(lun).filter(|copy| copy.node == node);
        copies.find(|copy| !copy.read_only || !check.writers_only).map(|copy| format!("a copy of {}", copy.path))
    }

    /// Whether the volume has lost a mount here, and no check has told the agent yet.
    pub fn is_in_doubt(&self, node: usize, lun: usize) -> bool {
        self.machines[node].unsignalled.contains(&lun)
    }

    /// Notes that a mount has vanished or died, and lets the watcher find out.
    pub fn lose(&mut self, node: usize, lun: usize) {
        self.lose_unnoticed(node, lun);
        if let Some(&volume) = self.machines[node].watched.get(&lun) {
            let delay = self.dice.span(Duration::from_secs(2));
            self.post(self.caller(node), delay, Input::Work(WorkEvent::Suspect(volume)));
        }
    }

    pub fn lose_unnoticed(&mut self, node: usize, lun: usize) {
        let informed = self.informed(node);
        let is_target = |mount: &&Mount| mount.kind == Kind::Target;
        let targets: Vec<_> = self.mounts.on(lun, node).filter(is_target).map(|mount| mount.path.clone()).collect();
        for mount in self.mounts.on_mut(lun, node) {
            if matches!(&mount.kind, Kind::Bind { target, .. } if !mount.works() || !targets.contains(target)) {
                mount.lost.get_or_insert(informed);
            }
        }
        self.machines[node].unsignalled.push(lun);
    }
}
