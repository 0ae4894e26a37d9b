//! The stage/publish state machine's state: one staging path, up to two targets, and a bind for each consumer.

use std::collections::BTreeMap;

use super::Machine;
use super::holder::{Aim, Holder};
use super::plugin::Plugin;
use super::step::{ReadOnly, Step};
use crate::model::{
    Attachment, AttachmentState, Bind, Cause, Claim, Code, Effect, ExternalId, Failure, Feature, Footprint, Id, Intent,
    Leniency, Name, Op, PluginConfig, SharedPath, Survey, Target, Trouble, Unknown, UseCheck, Volume,
};

/// How far a staging path or target has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Absent,
    /// The plugin has let go. The mount table has yet to agree, and the directory to go.
    Undone,
    /// Every call was refused, so its inverse may be refused too.
    Refused,
    /// It may or may not be in place.
    Unknown,
    /// The plugin says that it is in place, and it is not. It is undone before it is tried again.
    Hollow,
    Done,
}

pub struct Rung<T> {
    pub place: T,
    pub level: Level,
}

pub struct Mounts {
    pub name: Name,
    pub plugin: Name,
    pub external_id: Option<ExternalId>,
    pub attachment: Option<Id>,
    pub stage: Option<Rung<SharedPath>>,
    pub targets: Vec<Rung<Target>>,
    /// In the order of their consumers' names.
    pub holders: Vec<Holder>,
    pub leniency: Leniency,
    /// The operator's word to abandon the teardown is durable. Paths that are dropped on it cannot be had back.
    pub may_abandon: bool,
    /// A publish was answered with FAILED_PRECONDITION, and has had its one new stage.
    pub restaged: bool,
    pub suspect: bool,
    /// The target that the mount table has shown since the last publish or node expansion.
    pub inspected: Option<ReadOnly>,
    unknown: Unknown,
}

/// What planning did to the footprint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Growth {
    Same,
    Shrunk,
    /// It must be stored before the next step.
    Grown,
}

impl Mounts {
    pub fn new(name: Name, plugin: Name) -> Self {
        Self {
            name,
            plugin,
            external_id: None,
            attachment: None,
            stage: None,
            targets: Vec::new(),
            holders: Vec::new(),
            leniency: Leniency::Strict,
            may_abandon: false,
            restaged: false,
            suspect: false,
            inspected: None,
            unknown: Unknown::new(),
        }
    }

    /// A bind is only ever made after its stage and publish succeeded, so a live one vouches for both.
    pub fn restore(footprint: &Footprint, survey: &Survey) -> Self {
        let target_of = |bind: &Bind| footprint.targets.iter().find(|it| it.read_only == bind.read_only_target);
        let restore_holder = |bind: &Bind| {
            let is_live = survey.live.contains(&bind.path);
            let has_target = target_of(bind).is_some_and(|target| survey.live.contains(&target.path.host));
            Holder {
                recorded: true,
                bound: if is_live { Effect::Done } else { Effect::Unknown },
                covered: if bind.covered { Effect::Unknown } else { Effect::None },
                lost: (is_live && !has_target).then(|| loss("the plugin's mount is gone".into())),
                ..Holder::new(bind.clone())
            }
        };
        let mut holders: Vec<Holder> = footprint.binds.iter().map(restore_holder).collect();
        holders.sort_unstable_by(|one, other| one.bind.consumer.cmp(&other.bind.consumer));
        let level = |vouched| if vouched { Level::Done } else { Level::Unknown };
        let restore_target = |target: &Target| Rung {
            level: level(holders.iter().any(|it| it.is_mounted() && it.bind.read_only_target == target.read_only)),
            place: target.clone(),
        };
        Self {
            external_id: footprint.external_id.clone(),
            attachment: footprint.attachment,
            stage: footprint
                .staging
                .clone()
                .map(|place| Rung { place, level: level(holders.iter().any(Holder::is_mounted)) }),
            targets: footprint.targets.iter().map(restore_target).collect(),
            holders,
            unknown: footprint.unknown.clone(),
            ..Self::new(footprint.name.clone(), footprint.plugin.clone())
        }
    }

    /// `None` if there is nothing to remember.
    pub fn footprint(&self, volume: Id) -> Option<Footprint> {
        self.is_recorded().then(|| Footprint {
            volume,
            name: self.name.clone(),
            plugin: self.plugin.clone(),
            external_id: self.external_id.clone(),
            attachment: self.attachment,
            staging: self.stage.as_ref().map(|stage| stage.place.clone()),
            targets: self.targets.iter().map(|target| target.place.clone()).collect(),
            binds: self.holders.iter().filter(|holder| holder.recorded).map(|holder| holder.bind.clone()).collect(),
            unknown: self.unknown.clone(),
        })
    }

    pub fn is_recorded(&self) -> bool {
        self.has_plugin_paths() || self.holders.iter().any(|holder| holder.recorded)
    }

    pub fn has_plugin_paths(&self) -> bool {
        self.stage.is_some() || !self.targets.is_empty()
    }

    pub fn is_up(&self) -> bool {
        self.has_plugin_paths() || self.holders.iter().any(|holder| holder.bound != Effect::None)
    }

    fn position(&self, consumer: &Name) -> Result<usize, usize> {
        self.holders.binary_search_by(|holder| holder.bind.consumer.cmp(consumer))
    }

    pub fn holder(&self, consumer: &Name) -> Option<&Holder> {
        self.holders.get(self.position(consumer).ok()?)
    }

    pub fn holder_mut(&mut self, consumer: &Name) -> Option<&mut Holder> {
        self.position(consumer).ok().and_then(|index| self.holders.get_mut(index))
    }

    pub fn holders_of(&self, read_only: ReadOnly) -> impl Iterator<Item = &Holder> {
        self.holders.iter().filter(move |holder| holder.bind.read_only_target == read_only)
    }

    pub fn target(&self, read_only: ReadOnly) -> Option<&Rung<Target>> {
        self.targets.iter().find(|target| target.place.read_only == read_only)
    }

    pub fn is_needed(&self, read_only: ReadOnly) -> bool {
        self.holders_of(read_only).any(Holder::needs_target)
    }

    /// How to make sure that a leaving consumer has really let go. `None` if whoever is found may be another one.
    pub fn use_check(&self, leaving: &Holder) -> Option<UseCheck> {
        let is_repair = leaving.aim == Aim::Up;
        if is_repair || self.leniency == Leniency::Abandon {
            return None;
        }
        let is_other = |other: &&Holder| other.bind.consumer != leaving.bind.consumer && other.bound != Effect::None;
        let mut others = self.holders.iter().filter(is_other).peekable();
        let writers_only = others.peek().is_some();
        if writers_only && (leaving.bind.read_only || others.any(|other| !other.bind.read_only)) {
            return None;
        }
        let target = self.target(leaving.bind.read_only_target)?.place.path.host.clone();
        Some(UseCheck { target, writers_only })
    }

    pub fn level_mut(&mut self, step: &Step) -> Option<&mut Level> {
        match *step {
            Step::Stage | Step::Unstage | Step::SweepStage => self.stage.as_mut().map(|stage| &mut stage.level),
            Step::Publish(read_only) | Step::Unpublish(read_only) | Step::SweepTarget(read_only) => {
                self.targets.iter_mut().find(|it| it.place.read_only == read_only).map(|target| &mut target.level)
            }
            _ => None,
        }
    }

    /// The plugin may have forgotten this step, so it is sent again before anything is built on it.
    pub fn doubt(&mut self, step: &Step) {
        if let Some(level @ Level::Done) = self.level_mut(step) {
            *level = Level::Unknown;
        }
    }

    /// Sets each holder's aim, drops what is gone, and adds the paths that the claims will need.
    pub fn plan(
        &mut self,
        volume: Option<&Volume>,
        machine: &Machine,
        plugin: Option<&Plugin>,
        busy: Option<&Step>,
    ) -> Growth {
        if !machine.synced && !machine.halting {
            return Growth::Same;
        }
        let volume = volume.filter(|_| machine.fence.is_none());
        let attachment = volume.and_then(|volume| volume.attachment(&machine.name));
        let is_ours = |attachment: &&Attachment| self.attachment.is_none_or(|id| id == attachment.id);
        let has_successor = attachment.is_some_and(|attachment| !is_ours(&attachment));
        let attachment = attachment.filter(is_ours);
        // Leftovers belong to a volume that was taken away by a fence, and that may not exist any more.
        let leftovers = if machine.synced { Leniency::AssumeGone } else { Leniency::Strict };
        let most = if self.may_abandon { Leniency::Abandon } else { Leniency::AssumeGone };
        self.leniency = attachment.map_or(leftovers, |attachment| attachment.leniency).min(most);
        let published = attachment.filter(|it| it.state == AttachmentState::Published && !machine.halting);
        let claims = volume.into_iter().flat_map(|volume| volume.claims_on(&machine.name));
        let claims: BTreeMap<&Name, &Claim> = claims.map(|claim| (&claim.consumer, claim)).collect();
        for holder in &mut self.holders {
            let fits =
                |claim: &&Claim| holder.serves(claim) && (holder.is_bound() || holder.bind.direct != machine.can_bind);
            let claim = claims.get(&holder.bind.consumer).copied().filter(fits);
            holder.follow(claim, published.is_some(), machine.halting, &machine.boot);
            if !machine.synced {
                holder.aim = Aim::Down;
            }
        }
        let mut growth = self.shrink(busy);
        if has_successor && self.attachment.is_none() {
            // The last of an earlier attachment has just gone, and no further event may come.
            return growth.max(self.plan(volume, machine, plugin, busy));
        }
        let Some(volume) = volume else { return growth };
        for claim in claims.values().filter(|claim| claim.intent != Intent::Release) {
            let config = plugin.map(|plugin| &plugin.config);
            if let (Err(index), Some(bind)) =
                (self.position(&claim.consumer), self.bind_for(volume, claim, machine, config))
            {
                let mut holder = Holder::new(bind);
                holder.follow(Some(claim), published.is_some(), machine.halting, &machine.boot);
                self.holders.reserve_exact(usize::from(self.holders.is_empty()));
                self.holders.insert(index, holder);
            }
        }
        if let (Some(attachment), Some(plugin)) = (published, plugin) {
            let needed =
                |read_only| self.holders_of(read_only).any(|holder| holder.aim == Aim::Up && !holder.is_bound());
            let needed: Vec<ReadOnly> = [false, true].into_iter().filter(|read_only| needed(*read_only)).collect();
            growth = growth.max(self.add_paths(volume, attachment, plugin, &needed, Level::Absent));
        }
        let targets = [false, true].map(|read_only| self.target(read_only).is_some());
        for holder in self.holders.iter_mut().filter(|holder| !holder.recorded && holder.aim != Aim::Gone) {
            if holder.bind.covered || (holder.aim == Aim::Up && targets[usize::from(holder.bind.read_only_target)]) {
                holder.recorded = true;
                growth = Growth::Grown;
            }
        }
        growth
    }

    /// Records a staging path and these targets, once it is known whether the plugin stages.
    pub fn add_paths(
        &mut self,
        volume: &Volume,
        attachment: &Attachment,
        plugin: &Plugin,
        targets: &[ReadOnly],
        level: Level,
    ) -> Growth {
        let Some(stages) = plugin.node_has(Feature::Stage).filter(|_| !targets.is_empty()) else { return Growth::Same };
        let mut growth = Growth::Same;
        if stages && self.stage.is_none() {
            self.stage = Some(Rung { place: shared_path(&plugin.config, volume.id, "stage"), level });
            growth = Growth::Grown;
        }
        for &read_only in targets {
            if self.target(read_only).is_none() {
                let path = target_path(&plugin.config, volume.id, read_only);
                self.targets.reserve_exact(1);
                self.targets.push(Rung { place: Target { path, read_only, unknown: Unknown::new() }, level });
                growth = Growth::Grown;
            }
        }
        (self.attachment, self.external_id) = (Some(attachment.id), volume.external_id().cloned());
        growth
    }

    fn shrink(&mut self, busy: Option<&Step>) -> Growth {
        let size = |mounts: &Self| {
            mounts.holders.iter().filter(|holder| holder.recorded).count()
                + mounts.targets.len()
                + mounts.stage.iter().len()
        };
        let before = size(self);
        self.holders.retain(|holder| !holder.is_spent() || busy.is_some_and(|step| step.is_for(&holder.bind.consumer)));
        let abandoned = self.leniency == Leniency::Abandon;
        if abandoned || !busy.is_some_and(Step::is_on_plugin_paths) {
            // With a call hung, an abandoned path cannot even be swept.
            let is_spent = |level: &mut Level| {
                if abandoned {
                    *level = (*level).min(if busy.is_some() { Level::Absent } else { Level::Undone });
                }
                *level == Level::Absent
            };
            let needed = [false, true].map(|read_only| self.is_needed(read_only));
            self.targets
                .retain_mut(|target| needed[usize::from(target.place.read_only)] || !is_spent(&mut target.level));
            if self.targets.is_empty() && !needed.contains(&true) {
                self.stage.take_if(|stage| is_spent(&mut stage.level));
            }
        }
        if !self.has_plugin_paths() {
            (self.attachment, self.restaged) = (None, false);
        }
        if size(self) < before { Growth::Shrunk } else { Growth::Same }
    }

    /// `None` if the path would be the target's own, and the plugin is not configured.
    fn bind_for(
        &self,
        volume: &Volume,
        claim: &Claim,
        machine: &Machine,
        config: Option<&PluginConfig>,
    ) -> Option<Bind> {
        let read_only_target = volume.spec.read_only_target(claim.want.read_only);
        let path = match (&claim.want.at, self.target(read_only_target)) {
            (Some(at), _) => at.clone(),
            _ if machine.can_bind => machine.claims_dir.join(volume.name.as_str()).join(claim.consumer.as_str()),
            (None, Some(target)) => target.place.path.host.clone(),
            (None, None) => target_path(config?, volume.id, read_only_target).host,
        };
        Some(Bind {
            consumer: claim.consumer.clone(),
            path,
            read_only: claim.want.read_only,
            read_only_target,
            covered: claim.want.at.is_some(),
            direct: !machine.can_bind,
            unknown: Unknown::new(),
        })
    }
}

pub fn loss(reason: String) -> Box<Trouble> {
    Box::new(Trouble::at_once(Failure::new(Op::CheckMount, Code::Unavailable, Cause::Local, reason)))
}

fn target_path(config: &PluginConfig, volume: Id, read_only: ReadOnly) -> SharedPath {
    shared_path(config, volume, if read_only { "ro" } else { "rw" })
}

fn shared_path(config: &PluginConfig, volume: Id, leaf: &str) -> SharedPath {
    let within = format!("{volume}/{leaf}");
    let confined = (config.plugin_mount_dir != config.mount_dir).then(|| config.plugin_mount_dir.join(&within));
    SharedPath { host: config.mount_dir.join(within), confined, unknown: Unknown::new() }
}
