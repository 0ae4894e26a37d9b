//! What goes wrong by itself, how it passes, and how an operator fences a node.

use std::time::Duration;

use crate::engine::Input;
use crate::health::Ailment;
use crate::model::{Key, NodeName, NodeRecord, NodeVerb, Outcome, Record, Reply, Request};
use crate::mounts::{Kind, Mount};
use crate::plan::{Mishap, NODE_TIMEOUT};
use crate::world::{Due, World};

impl World {
    pub fn befall(&mut self, node: usize, mishap: Mishap) {
        note!(self, node, "mishap: {mishap:?}");
        let lasts = self.dice.span(Duration::from_secs(60));
        let long = NODE_TIMEOUT / 2 + self.dice.span(NODE_TIMEOUT * 4);
        let product = self.dice.below(self.plan.products.len());
        let machine = &mut self.machines[node];
        match mishap {
            Mishap::Crash => return self.kill_agent(node, lasts),
            Mishap::Reboot => return self.cut_power(node, lasts),
            Mishap::Death => return self.cut_power(node, long),
            Mishap::AttachmentsForgotten => {
                self.cut_power(node, lasts);
                return self.forget_attachments(node);
            }
            Mishap::PluginRestart => return self.restart_plugin(node, product),
            Mishap::Amnesia => {
                self.cut_power(node, lasts);
                self.machines[node].was_wiped = true;
                // Nobody knows of the empty directories that were there before.
                self.machines[node].directories.clear();
                return self.machines[node].disk.records.clear();
            }
            Mishap::Reload => {
                let mut configs = self.configs();
                if self.dice.one_in(2) {
                    configs.remove(product);
                } else {
                    configs[product].probe_interval *= 2;
                }
                self.deliver(self.caller(node), Input::Configured(Ok(configs)));
            }
            Mishap::FullDisk => machine.disk.full = true,
            Mishap::PluginUnwell => machine.plugins[product].well = false,
            Mishap::SecretLost => machine.has_secret = false,
            Mishap::Pause => machine.paused_until = machine.paused_until.max(self.now + long),
            Mishap::Partition => {
                self.etcd.links[node].partitioned = true;
                return self.schedule(long, Due::Relief(node, mishap));
            }
            Mishap::WatchBreaks => {
                self.etcd.links[node].stale = true;
                self.wake_watch(node);
            }
            Mishap::MountVanishes
            | Mishap::MountDies
            | Mishap::FilesystemShutsDown
            | Mishap::VolumeFills
            | Mishap::MountHidden
            | Mishap::MountCopied
            | Mishap::FilesHeldOpen
            | Mishap::VolumeDestroyed => {
                self.harm_mount(node, mishap);
            }
        }
        self.schedule(lasts, Due::Relief(node, mishap));
    }

    fn harm_mount(&mut self, node: usize, mishap: Mishap) {
        let paths = self.mounts.paths(node);
        if paths.is_empty() {
            return;
        }
        let path = self.dice.pick(&paths);
        let Some((lun, mount)) = self.mounts.at(node, &path) else { return };
        note!(self, node, "it hits {path}");
        match mishap {
            Mishap::FilesHeldOpen => self.mounts.on_mut(lun, node).for_each(|mount| mount.busy |= mount.path == path),
            Mishap::MountVanishes if mount.kind == Kind::Staging => {
                self.mounts.remove(node, &path);
                self.array.luns[lun].forgotten.push(node);
            }
            Mishap::MountVanishes => {
                self.mounts.remove(node, &path);
                // Without the plugin's mount, the kernel cannot be asked who else has the volume.
                let is_orphan = |copy: &Mount| matches!(&copy.kind, Kind::Bind { target, .. } if *target == path);
                self.mounts.copies.retain(|(_, copy)| copy.node != node || !is_orphan(copy));
                self.machines[node].hooks.vanished.insert(path);
                self.lose(node, lun);
            }
            Mishap::MountHidden => {
                let binds = self.mounts.on_mut(lun, node).filter(|mount| mount.is_bind());
                if let Some(bind) = binds.last() {
                    bind.hidden = true;
                    self.lose(node, lun);
                }
            }
            Mishap::MountCopied => {
                let is_in_use = |mount: &&Mount| mount.shown.is_some() && mount.lost.is_none();
                let copy = self.mounts.on(lun, node).find(is_in_use).cloned();
                self.mounts.copies.extend(copy.map(|copy| (lun, copy)));
            }
            Mishap::MountDies => {
                self.mounts.on_mut(lun, node).for_each(|mount| mount.dead = true);
                self.lose(node, lun);
            }
            Mishap::FilesystemShutsDown => self.shut_down_filesystem(node, lun),
            Mishap::VolumeFills => self.array.luns[lun].ailment = Some(Ailment::Full),
            _ => self.destroy(lun),
        }
    }

    /// Someone deletes a volume at the array's own console, and clears away what the plugin had mounted.
    pub fn destroy(&mut self, lun: usize) {
        let victim = &mut self.array.luns[lun];
        (victim.exists, victim.destroyed) = (false, true);
        victim.attached.clear();
        for node in 0..self.plan.nodes {
            let paths: Vec<_> =
                self.mounts.on(lun, node).filter(|mount| !mount.is_bind()).map(|mount| mount.path.clone()).collect();
            paths.iter().for_each(|path| self.mounts.remove(node, path));
            self.machines[node].hooks.vanished.extend(paths);
            self.mounts.on_mut(lun, node).for_each(|mount| mount.dead = true);
            self.lose(node, lun);
        }
    }

    pub fn relieve(&mut self, node: usize, mishap: Mishap) {
        // A paused agent must get the mended config after the broken one.
        if let (Mishap::Reload, Some(left)) = (mishap, self.pause_left(node)) {
            return self.schedule(left + Duration::from_millis(1), Due::Relief(node, mishap));
        }
        let machine = &mut self.machines[node];
        match mishap {
            Mishap::Reload => self.deliver(self.caller(node), Input::Configured(Ok(self.configs()))),
            Mishap::FullDisk => machine.disk.full = false,
            Mishap::PluginUnwell => machine.plugins.iter_mut().for_each(|instance| instance.well = true),
            Mishap::SecretLost if !std::mem::replace(&mut machine.has_secret, true) => {
                self.deliver(self.caller(node), Input::SecretsChanged);
            }
            Mishap::FilesHeldOpen => {
                (0..self.array.luns.len())
                    .for_each(|lun| self.mounts.on_mut(lun, node).for_each(|mount| mount.busy = false));
            }
            Mishap::MountHidden => {
                for lun in 0..self.array.luns.len() {
                    self.mounts.on_mut(lun, node).for_each(|mount| mount.hidden = false);
                }
            }
            Mishap::VolumeFills => self.array.luns.iter_mut().for_each(|lun| lun.ailment = None),
            Mishap::MountCopied => self.mounts.copies.retain(|(_, copy)| copy.node != node),
            Mishap::Partition if std::mem::take(&mut self.etcd.links[node].partitioned) => {
                self.etcd.links[node].stale |= self.dice.one_in(3);
                self.wake_watch(node);
            }
            _ => return,
        }
        note!(self, node, "over: {mishap:?}");
    }

    /// Makes true what `node fence` says: the node is off, or runs on without a path to the storage.
    pub fn isolate(&mut self, node: usize, by_power: bool) {
        note!(self, node, "the node is {}", if by_power { "switched off" } else { "cut from the storage" });
        self.tally.fences += 1;
        self.machines[node].fenced = true;
        self.machines[node].fenced_until = u64::MAX;
        if by_power {
            self.machines[node].off = true;
            self.cut_power(node, Duration::ZERO);
        } else {
            self.machines[node].cut_off = true;
            self.cut_calls_short(node, None);
        }
    }

    pub fn run_fence_command(&mut self, name: &NodeName) -> Outcome {
        self.isolate(self.node_named(name), true);
        Ok(Reply::Done)
    }

    pub fn is_fenced_on_record(&self, node: usize) -> bool {
        let record = self.etcd.get(&Key::Node(self.machines[node].name.clone()));
        matches!(record, Some(Record::Node(record)) if record.is_fenced())
    }

    /// A careful operator does not undo the isolation while a word of its fence may still arrive.
    pub fn may_rejoin(&self, node: usize) -> bool {
        let fence = Request::Node { name: self.machines[node].name.clone(), verb: NodeVerb::Fence };
        let unsettled = |command: &crate::ledger::Command| command.request() == Some(&fence) && !command.is_accepted();
        let isolated = self.machines[node].fenced;
        !isolated || !self.plan.fence_command && !self.ledger.commands.iter().any(unsettled)
    }

    pub fn rejoin(&mut self, node: usize) {
        let (fenced, now) = (self.is_fenced_on_record(node), self.serial());
        let machine = &mut self.machines[node];
        if machine.off || machine.cut_off {
            (machine.off, machine.cut_off, machine.fenced) = (false, false, fenced);
            if !fenced {
                machine.fenced_until = now;
            }
            note!(self, node, "the node has power and a path to the storage again");
            self.schedule(Duration::ZERO, Due::AgentStart(node));
        }
    }

    /// Called for each write of a node's record. From the end of its fence on, all that it has counts again.
    pub fn note_standing(&mut self, record: &NodeRecord) {
        let (node, now) = (self.node_named(&record.name), self.serial());
        let is_pair = self.plan.is_pair();
        if is_pair {
            self.check_takeover(record);
        }
        let machine = &mut self.machines[node];
        require!(
            machine.fenced || !record.is_fenced() || is_pair,
            "{} is recorded as fenced, and nobody has fenced it",
            record.name
        );
        if machine.fenced && !record.is_fenced() && !machine.off && !machine.cut_off {
            machine.fenced = false;
            machine.fenced_until = now;
            (0..self.array.luns.len()).for_each(|lun| self.check_sharing(lun));
        }
    }
}
