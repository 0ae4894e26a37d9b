//! One volume on this node: what should be mounted, which steps lead there, and what their outcomes mean.
//!
//! Up: cover, stage, publish, expand, bind. Down: stop hook, unbind, unpublish, unstage, each of the last two
//! followed by a look at the mount table. A step is listed only when all that it rests on is in place. The states and
//! their transitions are in [`mount_point`] and [`bind`].

mod bind;
mod claim_mount;
mod claim_mounts;
mod container;
mod mount_point;
mod plugin_paths;
mod transition;

use std::collections::BTreeMap;

pub use bind::BindState;
pub use claim_mount::ClaimMount;
use claim_mount::Desired;
use claim_mounts::ClaimMounts;
use mount_point::MountState;
use plugin_paths::PluginPaths;
pub use transition::{Transition, Transitions};

use super::assignment::NodeView;
use super::consumers::Consumers;
use super::retry::Retries;
use super::step::{BindStep, Mode, Place, Step, StepResult};
use crate::limits;
use crate::model::{
    Attachment, AttachmentState, Bind, Claim, ConsumerName, Effect, ExternalId, Failure, Feature, Id, Intent,
    MountRecord, MountSettings, NodeName, Op, OpKind, Outcome, PluginName, Reply, Serial, SharedPath, Survey,
    TeardownPolicy, Unknown, UseCheck, Volume, VolumeId, VolumeName,
};

pub struct VolumeMounts {
    id: VolumeId,
    /// As they were when it came up here. Its record may be gone before its mounts are.
    name: VolumeName,
    plugin: PluginName,
    external_id: Option<ExternalId>,
    /// The attachment that the plugin's paths were made under.
    attachment: Option<Id>,
    paths: PluginPaths,
    /// What it is staged with, unless that is what the volume was created with.
    settings: Option<Box<MountSettings>>,
    claims: ClaimMounts,
    policy: TeardownPolicy,
    /// The operator's request to abandon the teardown is stored. Paths that are dropped on it cannot be had back.
    may_abandon: bool,
    needs_verify: bool,
    /// The target that the mount table has shown since the last publish or node expansion.
    inspected: Option<Mode>,
    /// The node expansion that is in flight, and the last one that is done.
    expanding: Option<Serial>,
    expanded: Option<Serial>,
    unknown: Unknown,
}

/// What has happened to the mount record.
#[derive(Default)]
pub struct RecordChange {
    pub grew: bool,
    pub shrank: bool,
}

impl VolumeMounts {
    pub fn new(id: VolumeId, name: VolumeName, plugin: PluginName) -> Self {
        Self {
            id,
            name,
            plugin,
            external_id: None,
            attachment: None,
            paths: PluginPaths::default(),
            settings: None,
            claims: ClaimMounts::default(),
            policy: TeardownPolicy::Strict,
            may_abandon: false,
            needs_verify: false,
            inspected: None,
            expanding: None,
            expanded: None,
            unknown: Unknown::new(),
        }
    }

    /// From an earlier agent's record, and from what is mounted now.
    pub fn restore(record: &MountRecord, survey: &Survey) -> Self {
        let mut claims = ClaimMounts::default();
        for bind in &record.binds {
            let target = record.targets.iter().find(|target| target.read_only == bind.read_only_target);
            let has_target = target.is_some_and(|target| survey.live.contains(&target.path.host));
            claims.insert(ClaimMount::restore(bind, survey.live.contains(&bind.path), has_target));
        }
        let is_proven = |place| match place {
            Place::Staging => Mode::BOTH.into_iter().any(|mode| claims.have_bound(mode)),
            Place::Target(mode) => claims.have_bound(mode),
        };
        Self {
            external_id: record.external_id.clone(),
            attachment: record.attachment,
            paths: PluginPaths::restore(record, is_proven),
            settings: record.settings.clone(),
            claims,
            unknown: record.unknown.clone(),
            ..Self::new(record.volume, record.name.clone(), record.plugin.clone())
        }
    }

    /// `None` if there is nothing to remember.
    pub fn record(&self) -> Option<MountRecord> {
        self.is_recorded().then(|| MountRecord {
            volume: self.id,
            name: self.name.clone(),
            plugin: self.plugin.clone(),
            external_id: self.external_id.clone(),
            attachment: self.attachment,
            staging: self.paths.path(Place::Staging).cloned(),
            targets: self.paths.targets().cloned().collect(),
            settings: self.settings.clone(),
            binds: self.claims().filter(|claim| claim.is_recorded()).map(|claim| claim.bind().clone()).collect(),
            unknown: self.unknown.clone(),
        })
    }

    pub fn name(&self) -> &VolumeName {
        &self.name
    }

    pub fn plugin(&self) -> &PluginName {
        &self.plugin
    }

    pub fn attachment(&self) -> Option<Id> {
        self.attachment
    }

    pub fn external_id(&self) -> Option<&ExternalId> {
        self.external_id.as_ref()
    }

    pub fn path(&self, place: Place) -> Option<&SharedPath> {
        self.paths.path(place)
    }

    pub fn claims(&self) -> impl Iterator<Item = &ClaimMount> {
        self.claims.iter()
    }

    pub fn claim(&self, consumer: &ConsumerName) -> Option<&ClaimMount> {
        self.claims.get(consumer)
    }

    pub fn has_plugin_paths(&self) -> bool {
        !self.paths.is_empty()
    }

    pub fn is_recorded(&self) -> bool {
        self.has_plugin_paths() || self.claims().any(ClaimMount::is_recorded)
    }

    pub fn is_up(&self) -> bool {
        self.has_plugin_paths() || self.claims().any(|claim| claim.state().holds_target())
    }

    /// Whether a consumer has been given a path, working or not.
    pub fn is_with_consumer(&self) -> bool {
        self.claims().any(|claim| claim.state().is_with_consumer())
    }

    pub fn is_bound(&self) -> bool {
        self.claims().any(|claim| claim.state() == BindState::Bound)
    }

    /// The target that looks are about: a writable one if there is any.
    pub fn bound_target(&self) -> Option<Mode> {
        let stays = |claim: &ClaimMount| {
            claim.state() == BindState::Bound && matches!(claim.desired(), Desired::Mounted | Desired::Unchanged)
        };
        Mode::BOTH.into_iter().find(|mode| self.claims.of(*mode).any(stays))
    }

    /// The first call on the way up, which is the one that looks for the device.
    pub fn is_first_call(&self, step: &Step) -> bool {
        matches!(step, Step::Mount(place) if *place == Place::Staging || self.path(Place::Staging).is_none())
    }

    /// Why a consumer that should have the volume has failed here: its mount is dead, or the plugin keeps failing.
    pub fn failure_of<'a>(&'a self, consumer: &ConsumerName, retries: &'a Retries<Step>) -> Option<&'a Failure> {
        let claim = self.claim(consumer).filter(|claim| claim.desired() == Desired::Mounted)?;
        let dead_target = || {
            retries.refusal(&Step::For(consumer.clone(), BindStep::Bind)).filter(|it| it.failure.op == Op::CheckMount)
        };
        let failing = |step| retries.get(&step)?.retry_status().filter(|it| it.attempts >= limits::FAILURES_IN_A_ROW);
        let on_the_way_up =
            || dead_target().or_else(|| failing(Step::STAGE)).or_else(|| failing(Step::publish(claim.mode())));
        let retry_status = if claim.awaits_bind() { on_the_way_up() } else { claim.loss() };
        retry_status.map(|retry_status| &retry_status.failure)
    }

    /// Whether nothing is left that only consumers under repair had. They go down together, so that a dead filesystem
    /// which they share is unstaged.
    pub fn is_down_for_repair(&self, consumers: &Consumers) -> bool {
        let needed = self.claims.needed_targets();
        let is_held =
            self.claims().any(|claim| claim.state().holds_target() && consumers.is_taken_down(claim.consumer()));
        !is_held
            && self.paths.modes().all(|mode| needed.contains(&mode))
            && (!needed.is_empty() || self.paths.is_empty())
    }

    /// What its calls are sent. A change in the volume's record holds from the next stage on.
    pub fn settings(&self, volume: &Volume) -> MountSettings {
        self.settings.as_deref().cloned().unwrap_or_else(|| volume.spec_at_creation().mount_settings())
    }

    pub fn is_remount_owed(&self, volume: &Volume) -> bool {
        self.is_mounted() && !self.has_settings_of(volume)
    }

    fn has_settings_of(&self, volume: &Volume) -> bool {
        self.settings.as_deref() == volume.changed_mount_settings().as_ref()
    }

    fn is_mounted(&self) -> bool {
        let mut places = self.paths.modes().map(Place::Target).chain([Place::Staging]);
        places.any(|place| self.paths.is_mounted(place)) || self.claims().any(|claim| claim.state().is_with_consumer())
    }

    pub fn has_expanded(&self, serial: Serial) -> bool {
        self.expanded == Some(serial)
    }

    /// Says what should become of each claim, drops what is gone, and adds the paths that the claims will need.
    pub fn set_desired(
        &mut self,
        volume: Option<&Volume>,
        in_flight: Option<&Step>,
        view: NodeView,
        change: &mut RecordChange,
        log: &mut Transitions,
    ) {
        let machine = view.machine;
        let must_stop = view.must_stop(volume);
        if !machine.synced && !must_stop {
            return;
        }
        let volume = volume.filter(|_| machine.fence.is_none());
        let latest = volume.and_then(|volume| volume.attachment(&machine.name));
        // What was staged under an earlier attachment is taken down first.
        let attachment = latest.filter(|latest| self.attachment.is_none_or(|ours| ours == latest.id));
        self.policy = match attachment.map(|attachment| attachment.teardown_policy) {
            Some(TeardownPolicy::Abandon) if !self.may_abandon => TeardownPolicy::AssumeGone,
            Some(policy) => policy,
            // Leftovers belong to a volume that was taken away by a fence, and that may not exist any more.
            None if machine.synced => TeardownPolicy::AssumeGone,
            None => TeardownPolicy::Strict,
        };
        let published = attachment.filter(|it| it.state == AttachmentState::Published && !must_stop);
        let claims = volume.into_iter().flat_map(|volume| volume.claims_on(&machine.name));
        let claims: BTreeMap<&ConsumerName, &Claim> = claims.map(|claim| (&claim.consumer, claim)).collect();
        for mount in self.claims.iter_mut() {
            let claim = claims.get(mount.consumer()).copied().filter(|claim| mount.serves(claim, machine));
            let may_be_up = published.is_some() && !view.consumers.is_taken_down(mount.consumer());
            mount.set_must_stop(must_stop);
            mount.set_desired(claim, may_be_up, machine);
        }
        change.shrank |= self.drop_finished(in_flight, log);
        if latest.is_some() && attachment.is_none() && self.attachment.is_none() {
            // The last of the earlier attachment has just gone, and no further event may come.
            return self.set_desired(volume, in_flight, view, change, log);
        }
        let Some(volume) = volume else { return };
        for claim in claims.values().filter(|claim| claim.intent != Intent::Release) {
            if self.claims.get(&claim.consumer).is_none()
                && let Some(bind) = self.bind_for(volume, claim, view)
            {
                let mut mount = ClaimMount::planned(bind);
                let may_be_up = published.is_some() && !view.consumers.is_taken_down(&claim.consumer);
                mount.set_must_stop(must_stop);
                mount.set_desired(Some(claim), may_be_up, machine);
                self.claims.insert(mount);
            }
        }
        if let Some(attachment) = published {
            let awaited: Vec<Mode> = Mode::BOTH.into_iter().filter(|mode| self.claims.await_bind(*mode)).collect();
            change.grew |= self.add_paths(volume, attachment, &awaited, MountState::Absent, view);
            let is_before_stage = !awaited.is_empty() && self.has_plugin_paths() && !self.is_mounted();
            if is_before_stage && !in_flight.is_some_and(Step::is_on_plugin_paths) && !self.has_settings_of(volume) {
                self.settings = volume.changed_mount_settings().map(Box::new);
                change.grew = true;
            }
        }
        for mount in self.claims.iter_mut() {
            change.grew |= mount.record(self.paths.path(Place::Target(mount.mode())).is_some(), log);
        }
    }

    /// A node that has lost its state still owes the teardown, at the paths that it would have used. True if it has any.
    pub fn assume_mounted(&mut self, volume: &Volume, attachment: &Attachment, view: NodeView) -> bool {
        let claims = volume.claims_on(&view.machine.name);
        let modes: Vec<Mode> = claims.map(|claim| target_of(volume, claim)).collect();
        self.add_paths(volume, attachment, &modes, MountState::Uncertain, view)
    }

    /// Adds a staging path and these targets, once it is known whether the plugin stages. True if one is new.
    fn add_paths(
        &mut self,
        volume: &Volume,
        attachment: &Attachment,
        modes: &[Mode],
        state: MountState,
        view: NodeView,
    ) -> bool {
        let (Some(plugin), Some(stages)) = (view.plugin, view.node_has(Feature::Stage)) else { return false };
        if modes.is_empty() {
            return false;
        }
        let mut grew = stages && self.paths.add(Place::Staging, state, self.id, plugin.config());
        for mode in modes {
            grew |= self.paths.add(Place::Target(*mode), state, self.id, plugin.config());
        }
        self.attachment = Some(attachment.id);
        self.external_id = volume.external_id().cloned();
        grew
    }

    /// True if the mount record has shrunk.
    fn drop_finished(&mut self, in_flight: Option<&Step>, log: &mut Transitions) -> bool {
        let mut shrank = self.claims.drop_gone(in_flight);
        let needed = self.claims.needed_targets();
        let is_abandoned = self.policy == TeardownPolicy::Abandon;
        if is_abandoned && in_flight.is_some() {
            // Behind a call that may hang for ever, not even the directories can be removed.
            shrank |= self.paths.drop_unneeded(&needed, |_| true);
        } else if !in_flight.is_some_and(Step::is_on_plugin_paths) {
            shrank |= self.paths.drop_unneeded(&needed, |state| state == MountState::Absent);
            if is_abandoned {
                self.paths.abandon(&needed, log);
            }
        }
        self.attachment.take_if(|_| self.paths.is_empty());
        shrank
    }

    /// `None` if the path would be the target's own, and the plugin is not configured.
    fn bind_for(&self, volume: &Volume, claim: &Claim, view: NodeView) -> Option<Bind> {
        let machine = view.machine;
        let mode = target_of(volume, claim);
        let path = match (&claim.mount_spec.at, self.paths.path(Place::Target(mode))) {
            (Some(at), _) => at.clone(),
            _ if machine.can_bind => machine.claims_dir.join(volume.name.as_str()).join(claim.consumer.as_str()),
            (None, Some(target)) => target.host.clone(),
            (None, None) => plugin_paths::path_for(Place::Target(mode), volume.id, view.plugin?.config()).host,
        };
        Some(Bind {
            consumer: claim.consumer.clone(),
            path,
            read_only: claim.mount_spec.read_only,
            read_only_target: mode == Mode::ReadOnly,
            covered: claim.mount_spec.at.is_some(),
            direct: !machine.can_bind,
            unknown: Unknown::new(),
        })
    }

    /// Takes up a user's word to replace dead mounts: of the whole volume, or of one consumer's claim.
    pub fn request_repairs(&mut self, old: &Volume, new: &Volume, node: &NodeName, log: &mut Transitions) {
        for mount in self.claims.iter_mut().filter(|mount| mount.state() == BindState::Lost) {
            let repairs = |volume: &Volume| {
                let claim = volume.claims_on(node).find(|claim| claim.consumer == *mount.consumer());
                (volume.lifecycle.repairs(), claim.map(|claim| claim.repairs))
            };
            if repairs(old) != repairs(new) {
                mount.request_repair(log);
            }
        }
    }

    pub fn cancel_repairs(&mut self, log: &mut Transitions) {
        self.claims.iter_mut().for_each(|mount| mount.cancel_repair(log));
    }

    /// The volume's record is stored. True if that allows something new.
    pub fn confirm(&mut self, attachment: Option<&Attachment>) -> bool {
        self.claims.iter_mut().for_each(ClaimMount::confirm_repair);
        let could_abandon = self.may_abandon;
        self.may_abandon = attachment.is_some_and(|attachment| attachment.teardown_policy == TeardownPolicy::Abandon);
        self.may_abandon && !could_abandon
    }

    pub fn container_stopped(&mut self, consumer: &ConsumerName) {
        self.claims.get_mut(consumer).into_iter().for_each(ClaimMount::container_stopped);
    }

    pub fn allow_restage(&mut self) {
        self.paths.allow_restage();
    }

    pub fn verify_soon(&mut self) {
        self.needs_verify = true;
    }

    /// The steps that could be taken now, the most urgent first.
    pub fn next_steps(&self, volume: Option<&Volume>, retries: &Retries<Step>, view: NodeView) -> Vec<Step> {
        let mut steps = Vec::from_iter(self.needs_verify.then_some(Step::Verify));
        let owes_expansion = self.owed_expansion(volume, view).is_some();
        // A volume that does not grow is mounted at its old size.
        let awaits_expansion = owes_expansion && !retries.has_failed(&Step::NodeExpand);
        for claim in self.claims() {
            let may_bind = self.paths.is_mounted(Place::Target(claim.mode())) && !awaits_expansion;
            claim.next_steps(may_bind, view, &mut steps);
        }
        self.paths.steps_down(&self.claims.needed_targets(), &mut steps);
        if let Some(volume) = volume {
            self.steps_up(volume, retries, view, &mut steps);
        }
        // Given a bare directory, a plugin would fail for ever, or grow the filesystem that the directory is on.
        if let Some(mode) = self.usable_target().filter(|_| owes_expansion) {
            let is_there = self.inspected == Some(mode) || self.claims.have_bound(mode);
            steps.push(if is_there { Step::NodeExpand } else { Step::Inspect(mode) });
        }
        steps
    }

    fn steps_up(&self, volume: &Volume, retries: &Retries<Step>, view: NodeView, steps: &mut Vec<Step>) {
        let can_be_published = |mode| self.paths.state(Place::Target(mode)).is_some_and(MountState::can_be_mounted);
        let missing: Vec<Mode> =
            self.paths.modes().filter(|mode| can_be_published(*mode) && self.claims.await_bind(*mode)).collect();
        // Only the multi-node modes allow a second target, so a leftover one must go first.
        let has_room = volume.spec.spans_nodes() || self.paths.targets().len() == 1;
        // A plugin that has learned to attach since the volume was published gets its attach first.
        let needs_attach = view.plugin.is_some_and(|plugin| plugin.controls(Feature::Attach))
            && volume.attachment(&view.machine.name).is_none_or(|attachment| attachment.attach != Effect::Done);
        if missing.is_empty() || !has_room || needs_attach {
            return;
        }
        // A repeat of the attach brings a new publish context. One that fails must not keep anybody from the volume.
        let attach = OpKind::Attach(view.machine.name.clone());
        let mut ops = volume.lifecycle.controller_ops.iter().filter(|op| op.op_kind == attach && !op.withdrawn);
        if ops.any(|op| !retries.has_failed(&Step::Controller(op.id)))
            || (view.has_other_id(volume) && !self.is_with_consumer())
        {
            return;
        }
        let stages = view.node_has(Feature::Stage) != Some(false);
        match self.paths.state(Place::Staging).filter(|_| stages) {
            None | Some(MountState::Mounted) => steps.extend(missing.into_iter().map(Step::publish)),
            Some(staging) if staging.can_be_mounted() => steps.push(Step::STAGE),
            Some(_) => {}
        }
    }

    /// Whether a step's pause and count of attempts outlast a moment in which it is not listed.
    pub fn is_between_tries(&self, volume: Option<&Volume>, step: &Step) -> bool {
        match *step {
            Step::Mount(Place::Staging) => self.claims().any(ClaimMount::awaits_bind),
            Step::Mount(Place::Target(mode)) => self.claims.await_bind(mode),
            Step::Unmount(place) => self.paths.state(place) == Some(MountState::Unmounted),
            Step::NodeExpand => volume.is_some_and(|it| it.node_expansion.is_some()) && self.usable_target().is_some(),
            _ => false,
        }
    }

    /// A node expansion that is still to be done here.
    fn owed_expansion(&self, volume: Option<&Volume>, view: NodeView) -> Option<Serial> {
        let owed = volume?.node_expansion.as_ref()?.serial;
        (view.node_has(Feature::Expand) != Some(false) && !self.has_expanded(owed)).then_some(owed)
    }

    /// The target that an expansion or a question is about: a writable one if there is any. One that is in doubt since
    /// another consumer lost its bind still counts while it serves a working one, for nothing would publish it again.
    pub fn usable_target(&self) -> Option<Mode> {
        let stays = |claim: &ClaimMount| matches!(claim.desired(), Desired::Mounted | Desired::Unchanged);
        Mode::BOTH
            .into_iter()
            .find(|&mode| self.paths.is_mounted(Place::Target(mode)) && self.claims.of(mode).any(stays))
            .or_else(|| self.bound_target())
    }

    /// How to make sure that a leaving consumer has really let go, if that can be told.
    pub fn use_check(&self, leaving: &ClaimMount) -> Option<UseCheck> {
        let writers_only =
            self.claims.may_look_for_users(leaving).filter(|_| self.policy != TeardownPolicy::Abandon)?;
        Some(UseCheck { target: self.path(Place::Target(leaving.mode()))?.host.clone(), writers_only })
    }

    pub fn begin(&mut self, step: &Step, volume: Option<&Volume>, view: NodeView, log: &mut Transitions) {
        match step {
            Step::Unmount(place) => self.paths.begin_unmount(*place, log),
            Step::Mount(Place::Target(_)) => self.inspected = None,
            Step::NodeExpand => {
                self.inspected = None;
                self.expanding = self.owed_expansion(volume, view);
            }
            Step::Verify => {
                self.inspected = None;
                self.needs_verify = false;
            }
            Step::For(consumer, BindStep::Unbind) => {
                self.claims.get_mut(consumer).into_iter().for_each(|claim| claim.begin_unbind(log));
            }
            _ => {}
        }
    }

    pub fn finish(&mut self, step: &Step, outcome: Outcome, log: &mut Transitions) -> StepResult {
        match (step, outcome) {
            (Step::Mount(place), outcome) => return self.paths.finish_mount(*place, outcome, log),
            (Step::Unmount(place), outcome) => return self.paths.finish_unmount(*place, outcome, self.policy, log),
            (Step::RemoveDir(place), outcome) => {
                return self.paths.finish_remove_dir(*place, outcome, self.policy, log);
            }
            (Step::For(consumer, step), outcome) => return self.finish_for(consumer, *step, outcome, log),
            (Step::Inspect(mode), Ok(_)) => self.inspected = Some(*mode),
            (Step::Inspect(mode), Err(failure)) if failure.op == Op::Publish => {
                return self.found_empty(*mode, failure, log);
            }
            (Step::NodeExpand, Ok(_)) => self.expanded = self.expanding,
            (Step::Verify, Ok(Reply::Lost(lost))) => return self.lose(lost, log),
            (_, Ok(_)) => {}
            (_, Err(failure)) => {
                self.needs_verify |= *step == Step::Verify;
                return StepResult::failed(step.clone(), failure);
            }
        }
        StepResult::Done
    }

    fn finish_for(
        &mut self,
        consumer: &ConsumerName,
        step: BindStep,
        outcome: Outcome,
        log: &mut Transitions,
    ) -> StepResult {
        let Some(claim) = self.claims.get_mut(consumer) else { return StepResult::Done };
        let mode = claim.mode();
        match claim.finish(step, outcome, self.policy == TeardownPolicy::Abandon, log) {
            // The bind has found nothing at the target.
            StepResult::Failed { failure, .. } if failure.op == Op::Publish => self.found_empty(mode, failure, log),
            // The filesystem there is dead, for the other consumers too, and stays so until it is unstaged.
            StepResult::Failed { step, failure, .. } if failure.op == Op::CheckMount => {
                self.needs_verify |= self.is_bound();
                StepResult::Failed { step, failure, given_up: true }
            }
            StepResult::Done if step == BindStep::Bind => {
                self.paths.allow_restage();
                StepResult::Done
            }
            result => result,
        }
    }

    fn found_empty(&mut self, mode: Mode, failure: Failure, log: &mut Transitions) -> StepResult {
        let is_with_consumer = self.claims.of(mode).any(|claim| claim.state().is_with_consumer());
        self.needs_verify |= is_with_consumer;
        self.paths.found_empty(mode, is_with_consumer, failure, log)
    }

    fn lose(&mut self, lost: Vec<(ConsumerName, String)>, log: &mut Transitions) -> StepResult {
        for (consumer, reason) in &lost {
            let Some(claim) = self.claims.get_mut(consumer) else { continue };
            claim.lose(reason.clone(), log);
            self.paths.doubt(Place::Target(claim.mode()), log);
            self.paths.doubt(Place::Staging, log);
        }
        StepResult::Lost(lost)
    }

    /// Whether the claim's target is still there although no claim needs it. A writer counts until it is unpublished.
    pub fn has_spare_target(&self, volume: &Volume, claim: &Claim) -> bool {
        let mode = target_of(volume, claim);
        self.path(Place::Target(mode)).is_some() && !self.claims.of(mode).any(ClaimMount::needs_target)
    }
}

fn target_of(volume: &Volume, claim: &Claim) -> Mode {
    Mode::of(volume.spec.read_only_target(claim.mount_spec.read_only))
}
