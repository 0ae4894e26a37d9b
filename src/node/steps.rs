//! The stage/publish state machine's rules: which steps a site could take now, the most urgent first.
//!
//! Up: cover, stage, publish, expand, bind. Down: stop hook, unbind, unpublish, unstage, each of the last two
//! followed by a look at the mount table. A step is listed only when all that it rests on is in place.

use super::holder::{Aim, Holder};
use super::mounts::{Level, Mounts};
use super::site::{Site, Surroundings};
use super::step::{Chore, ReadOnly, Step};
use crate::model::{Effect, Feature, Id, Intent, Volume};

impl Site {
    pub fn steps(&self, around: &Surroundings) -> Vec<Step> {
        let mut steps: Vec<Step> = self.queries.front().map(|(client, _)| Step::Query(*client)).into_iter().collect();
        if let Some(mounts) = &self.mounts {
            steps.extend(mounts.suspect.then_some(Step::Verify));
            for holder in &mounts.holders {
                let chores = [command_chore(holder, around), self.path_chore(mounts, holder, around)];
                steps.extend(chores.into_iter().flatten().map(|chore| Step::For(holder.bind.consumer.clone(), chore)));
            }
            steps.extend(
                mounts.targets.iter().filter_map(|target| target_down(mounts, target.place.read_only, target.level)),
            );
            steps.extend(stage_down(mounts));
            self.steps_up(mounts, around, &mut steps);
        }
        steps.extend(self.open_orders(around.machine).map(|order| Step::Order(order.id)));
        // Without the state disk only a teardown can be taken, so it must not wait behind any other step.
        if around.machine.halting {
            steps.sort_by_key(|step| !step.is_teardown());
        }
        steps
    }

    /// Whether a step's pause and count of attempts outlast a moment in which it is not listed.
    pub fn is_between_tries(&self, step: &Step) -> bool {
        let Some(mounts) = &self.mounts else { return false };
        let is_coming = |holder: &Holder| holder.aim == Aim::Up && !holder.is_bound();
        match *step {
            Step::Stage => mounts.holders.iter().any(is_coming),
            Step::Publish(read_only) => mounts.holders_of(read_only).any(is_coming),
            Step::Unpublish(read_only) => mounts.target(read_only).is_some_and(|target| target.level == Level::Undone),
            Step::NodeExpand => {
                self.volume().is_some_and(|it| it.node_expansion.is_some()) && self.expansion_target().is_some()
            }
            Step::Unstage => mounts.stage.as_ref().is_some_and(|stage| stage.level == Level::Undone),
            _ => false,
        }
    }

    fn path_chore(&self, mounts: &Mounts, holder: &Holder, around: &Surroundings) -> Option<Chore> {
        let has_let_go = || around.consumers.get(&holder.bind.consumer).is_none_or(|it| it.has_let_go(holder.forced));
        let is_published = || mounts.target(holder.bind.read_only_target).is_some_and(|it| it.level == Level::Done);
        // A volume that does not grow is mounted at its old size.
        let growth_has_failed = || self.pauses.get(&Step::NodeExpand).is_some_and(|pause| pause.trouble.is_some());
        let may_bind = || is_published() && (self.owed_expansion(around).is_none() || growth_has_failed());
        match holder.aim {
            _ if !holder.recorded => None,
            _ if holder.must_unbind() => (!holder.is_bound() || has_let_go()).then_some(Chore::Unbind),
            Aim::Gone => (holder.covered != Effect::None).then_some(Chore::Uncover),
            _ if holder.is_bound() => None,
            _ if holder.bind.covered && holder.covered != Effect::Done => Some(Chore::Cover),
            Aim::Up if may_bind() => Some(Chore::Bind),
            _ => None,
        }
    }

    fn steps_up(&self, mounts: &Mounts, around: &Surroundings, steps: &mut Vec<Step>) {
        let Some(volume) = self.volume() else { return };
        let stages = around.plugin.and_then(|plugin| plugin.node_has(Feature::Stage)).unwrap_or(true);
        let stage = mounts.stage.as_ref().filter(|_| stages).map_or(Level::Done, |stage| stage.level);
        let is_coming =
            |read_only| mounts.holders_of(read_only).any(|holder| holder.aim == Aim::Up && !holder.is_bound());
        let is_unpublished = |level| matches!(level, Level::Absent | Level::Refused | Level::Unknown);
        let missing = mounts.targets.iter().filter(|it| is_unpublished(it.level) && is_coming(it.place.read_only));
        let missing: Vec<ReadOnly> = missing.map(|target| target.place.read_only).collect();
        // Only the multi-node modes allow a second target, so a leftover one must go first.
        let has_room = volume.spec.spans_nodes() || mounts.targets.len() == 1;
        if !missing.is_empty() && has_room && is_attached(volume, around) {
            match stage {
                Level::Done => steps.extend(missing.into_iter().map(Step::Publish)),
                Level::Undone => {}
                _ => steps.push(Step::Stage),
            }
        }
        // Given a bare directory, a plugin would fail for ever, or grow the filesystem that the directory is on.
        if let Some(target) = self.owed_expansion(around).and_then(|_| self.expansion_target()) {
            let is_there = mounts.inspected == Some(target) || mounts.holders_of(target).any(Holder::is_mounted);
            steps.push(if is_there { Step::NodeExpand } else { Step::Inspect(target) });
        }
    }

    /// The serial of a node expansion that is still to be done here.
    pub fn owed_expansion(&self, around: &Surroundings) -> Option<Id> {
        let owed = self.volume()?.node_expansion.as_ref()?.serial;
        let is_possible = around.plugin.and_then(|plugin| plugin.node_has(Feature::Expand)) != Some(false);
        (is_possible && self.expanded != Some(owed)).then_some(owed)
    }

    /// The target that an expansion or a question is about: a writable one if there is any.
    pub fn expansion_target(&self) -> Option<ReadOnly> {
        let mounts = self.mounts.as_ref()?;
        let is_usable = |holder: &Holder| matches!(holder.aim, Aim::Up | Aim::Stay);
        [false, true].into_iter().find(|&read_only| {
            mounts.target(read_only).is_some_and(|it| it.level == Level::Done)
                && mounts.holders_of(read_only).any(is_usable)
        })
    }
}

fn command_chore(holder: &Holder, around: &Surroundings) -> Option<Chore> {
    let command = holder.command.as_ref().filter(|command| !command.ended)?;
    let is_unwanted = match holder.intent {
        Some(Intent::Hold) => around.machine.halting,
        Some(Intent::Release) => holder.forced,
        Some(Intent::Evict) | None => true,
    };
    if is_unwanted && !command.terminated {
        return Some(Chore::Terminate);
    }
    (holder.aim != Aim::Gone).then_some(Chore::CheckProcess)
}

fn target_down(mounts: &Mounts, read_only: ReadOnly, level: Level) -> Option<Step> {
    match level {
        Level::Absent => None,
        Level::Undone => Some(Step::SweepTarget(read_only)),
        Level::Hollow => Some(Step::Unpublish(read_only)),
        _ => (!mounts.is_needed(read_only)).then_some(Step::Unpublish(read_only)),
    }
}

fn stage_down(mounts: &Mounts) -> Option<Step> {
    match mounts.stage.as_ref()?.level {
        Level::Absent => None,
        Level::Undone => Some(Step::SweepStage),
        _ => (mounts.targets.is_empty() && !mounts.holders.iter().any(Holder::needs_target)).then_some(Step::Unstage),
    }
}

/// A plugin that has learned to attach since the volume was published gets its attach first.
fn is_attached(volume: &Volume, around: &Surroundings) -> bool {
    let attaches = around.plugin.is_some_and(|plugin| plugin.controls(Feature::Attach));
    !attaches || volume.attachment(&around.machine.name).is_some_and(|attachment| attachment.attach == Effect::Done)
}
