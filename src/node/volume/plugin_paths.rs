//! The staging path and the targets of one volume, and the outcomes of the plugin's calls on them.

use super::mount_point::{MountEvent, MountState};
use super::transition::Transitions;
use crate::model::{
    Cause, Code, Effect, Failure, MountRecord, Op, Outcome, PluginConfig, SharedPath, Target, TeardownPolicy, Unknown,
    VolumeId,
};
use crate::node::step::{Mode, Place, Step, StepResult};

#[derive(Default)]
pub struct PluginPaths {
    staging: Option<(SharedPath, MountState)>,
    targets: Vec<(Target, MountState)>,
    /// A publish was answered with FAILED_PRECONDITION, and has had its one new stage.
    has_restaged: bool,
}

impl PluginPaths {
    /// A bind is only ever made after its stage and publish succeeded, so a live one proves both.
    pub fn restore(record: &MountRecord, is_proven: impl Fn(Place) -> bool) -> Self {
        let state = |place| if is_proven(place) { MountState::Mounted } else { MountState::Uncertain };
        let restore_target = |target: &Target| (target.clone(), state(Place::Target(Mode::of(target.read_only))));
        Self {
            staging: record.staging.clone().map(|path| (path, state(Place::Staging))),
            targets: record.targets.iter().map(restore_target).collect(),
            has_restaged: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.staging.is_none() && self.targets.is_empty()
    }

    pub fn targets(&self) -> impl ExactSizeIterator<Item = &Target> {
        self.targets.iter().map(|(target, _)| target)
    }

    pub fn modes(&self) -> impl Iterator<Item = Mode> {
        self.targets().map(|target| Mode::of(target.read_only))
    }

    pub fn path(&self, place: Place) -> Option<&SharedPath> {
        self.get(place).map(|(path, _)| path)
    }

    pub fn state(&self, place: Place) -> Option<MountState> {
        self.get(place).map(|(_, state)| state)
    }

    pub fn is_mounted(&self, place: Place) -> bool {
        self.state(place) == Some(MountState::Mounted)
    }

    fn get(&self, place: Place) -> Option<(&SharedPath, MountState)> {
        let Place::Target(mode) = place else { return self.staging.as_ref().map(|(path, state)| (path, *state)) };
        let (target, state) = self.targets.iter().find(|(target, _)| Mode::of(target.read_only) == mode)?;
        Some((&target.path, *state))
    }

    /// Does nothing for a path that was abandoned while its step was in flight.
    fn apply(&mut self, place: Place, event: MountEvent, log: &mut Transitions) {
        let state = match place {
            Place::Staging => self.staging.as_mut().map(|(_, state)| state),
            Place::Target(mode) => {
                self.targets.iter_mut().find(|(target, _)| Mode::of(target.read_only) == mode).map(|(_, state)| state)
            }
        };
        if let Some(state) = state {
            log.of_mount_point(state, event);
        }
    }

    /// True if the path is new.
    pub fn add(&mut self, place: Place, state: MountState, volume: VolumeId, config: &PluginConfig) -> bool {
        if self.get(place).is_some() {
            return false;
        }
        let path = path_for(place, volume, config);
        match place {
            Place::Staging => self.staging = Some((path, state)),
            Place::Target(mode) => {
                self.targets.reserve_exact(1);
                self.targets.push((Target { path, read_only: mode == Mode::ReadOnly, unknown: Unknown::new() }, state));
            }
        }
        true
    }

    /// Drops the paths that no claim needs and that `is_done_with` picks. True if there was one.
    pub fn drop_unneeded(&mut self, needed: &[Mode], is_done_with: impl Fn(MountState) -> bool) -> bool {
        let before = self.targets.len();
        self.targets.retain(|(target, state)| needed.contains(&Mode::of(target.read_only)) || !is_done_with(*state));
        let is_unneeded = self.targets.is_empty() && needed.is_empty();
        let dropped_staging = self.staging.take_if(|(_, state)| is_unneeded && is_done_with(*state)).is_some();
        self.has_restaged &= !self.is_empty();
        dropped_staging || self.targets.len() < before
    }

    /// Stops asking the plugin to unmount what no claim needs: the targets first, and then the staging path.
    pub fn abandon(&mut self, needed: &[Mode], log: &mut Transitions) {
        let mut places: Vec<Place> = self.modes().filter(|mode| !needed.contains(mode)).map(Place::Target).collect();
        if self.targets.is_empty() && needed.is_empty() {
            places.push(Place::Staging);
        }
        for place in places {
            if self.state(place).and_then(|state| state.after(MountEvent::Abandoned)).is_some() {
                self.apply(place, MountEvent::Abandoned, log);
            }
        }
    }

    /// The next step down for each path that has one.
    pub fn steps_down(&self, needed: &[Mode], steps: &mut Vec<Step>) {
        for place in self.modes().map(Place::Target).chain([Place::Staging]) {
            let is_needed = match place {
                Place::Target(mode) => needed.contains(&mode),
                Place::Staging => !self.targets.is_empty() || !needed.is_empty(),
            };
            match self.state(place) {
                None | Some(MountState::Absent) => {}
                Some(MountState::Unmounted) => steps.push(Step::RemoveDir(place)),
                Some(MountState::ReportedOnly) => steps.push(Step::Unmount(place)),
                Some(_) if is_needed => {}
                Some(_) => steps.push(Step::Unmount(place)),
            }
        }
    }

    /// The plugin may have forgotten this mount, so it is sent again before anything is built on it.
    pub fn doubt(&mut self, place: Place, log: &mut Transitions) {
        if self.is_mounted(place) {
            self.apply(place, MountEvent::Doubted, log);
        }
    }

    pub fn allow_restage(&mut self) {
        self.has_restaged = false;
    }

    pub fn begin_unmount(&mut self, place: Place, log: &mut Transitions) {
        if self.is_mounted(place) {
            self.apply(place, MountEvent::UnmountSent, log);
        }
    }

    pub fn finish_mount(&mut self, place: Place, outcome: Outcome, log: &mut Transitions) -> StepResult {
        if self.get(place).is_none() {
            return StepResult::Done;
        }
        let Err(failure) = outcome else {
            self.apply(place, MountEvent::MountSucceeded, log);
            // The bind that follows shows whether a publish has mounted anything.
            return if place == Place::Staging { StepResult::Done } else { StepResult::Undecided };
        };
        let event = match failure.effect() {
            Effect::None => MountEvent::MountNotSent,
            Effect::Refused => MountEvent::MountRefused,
            Effect::Unknown | Effect::Done => MountEvent::MountOutcomeUnknown,
        };
        self.apply(place, event, log);
        // Plugins forget what they staged when they restart.
        let says_unstaged =
            failure.op == Op::Publish && failure.cause == Cause::Status && failure.code == Code::FailedPrecondition;
        if says_unstaged && self.staging.is_some() && !self.has_restaged {
            self.has_restaged = true;
            self.doubt(Place::Staging, log);
            return StepResult::Failed { step: Step::Mount(place), failure, given_up: false };
        }
        StepResult::failed(Step::Mount(place), failure)
    }

    pub fn finish_unmount(
        &mut self,
        place: Place,
        outcome: Outcome,
        policy: TeardownPolicy,
        log: &mut Transitions,
    ) -> StepResult {
        let Some(state) = self.state(place) else { return StepResult::Done };
        match outcome {
            Err(failure) if !policy.accepts(&failure, state == MountState::Refused) => {
                StepResult::failed(Step::Unmount(place), failure)
            }
            _ => {
                self.apply(place, MountEvent::UnmountSucceeded, log);
                StepResult::Undecided
            }
        }
    }

    pub fn finish_remove_dir(
        &mut self,
        place: Place,
        outcome: Outcome,
        policy: TeardownPolicy,
        log: &mut Transitions,
    ) -> StepResult {
        match outcome {
            Err(failure) if policy != TeardownPolicy::Abandon && self.get(place).is_some() => {
                self.apply(place, MountEvent::StillMounted, log);
                StepResult::failed(Step::Unmount(place), failure)
            }
            _ => {
                self.apply(place, MountEvent::DirRemoved, log);
                StepResult::Done
            }
        }
    }

    /// The plugin's OK to a publish has turned out to be empty. A target that a consumer has is never unpublished.
    pub fn found_empty(
        &mut self,
        mode: Mode,
        is_with_consumer: bool,
        failure: Failure,
        log: &mut Transitions,
    ) -> StepResult {
        self.doubt(Place::Staging, log);
        let event = if is_with_consumer { MountEvent::Doubted } else { MountEvent::FoundEmpty };
        self.apply(Place::Target(mode), event, log);
        StepResult::failed(Step::publish(mode), failure)
    }
}

pub fn path_for(place: Place, volume: VolumeId, config: &PluginConfig) -> SharedPath {
    let within = match place {
        Place::Staging => format!("{volume}/stage"),
        Place::Target(Mode::ReadWrite) => format!("{volume}/rw"),
        Place::Target(Mode::ReadOnly) => format!("{volume}/ro"),
    };
    let confined = (config.plugin_mount_dir != config.mount_dir).then(|| config.plugin_mount_dir.join(&within));
    SharedPath { host: config.mount_dir.join(within), confined, unknown: Unknown::new() }
}
