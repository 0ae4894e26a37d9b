//! The stage/publish state machine's transitions: what each step's outcome makes of the state.

use std::time::Duration;

use super::errands::is_excused;
use super::mounts::{Level, Mounts, loss};
use super::site::Site;
use super::step::{Chore, Step};
use crate::limits;
use crate::model::{Cause, Code, Effect, Failure, Id, Leniency, Name, Op, Outcome, Phase, Reply};

/// What a step's outcome means for the next try.
pub enum Verdict {
    /// The step is over.
    Done,
    /// Nothing is decided yet: the mount table has still to confirm it, or nothing was sent.
    Open,
    /// It is taken again, with pauses up to this long.
    Poll(Duration),
    /// This step, which may be an earlier one than was taken, has failed.
    Failed { step: Step, failure: Failure, given_up: bool },
    /// These consumers have lost their mounts.
    Lost(Vec<(Name, String)>),
}

impl Site {
    /// From the moment its inverse is sent, a step can no longer be built on.
    pub fn begin(&mut self, step: &Step) {
        let Some(mounts) = &mut self.mounts else { return };
        match step {
            Step::Unstage | Step::Unpublish(_) => mounts.doubt(step),
            Step::Verify => (mounts.suspect, mounts.inspected) = (false, None),
            Step::For(consumer, Chore::Unbind) => {
                mounts.holder_mut(consumer).into_iter().for_each(|holder| holder.unbinding = true);
            }
            Step::Publish(_) | Step::NodeExpand => mounts.inspected = None,
            _ => {}
        }
    }

    /// `expansion` is the serial that was owed when the step began.
    pub fn finish(&mut self, step: &Step, outcome: Outcome, expansion: Option<Id>) -> Verdict {
        match (step, outcome) {
            (_, Err(failure)) if failure.cause == Cause::Disconnected => Verdict::Open,
            (Step::Order(order), outcome) => self.finish_order(*order, outcome),
            (Step::NodeExpand, Ok(_)) => {
                self.expanded = expansion;
                Verdict::Done
            }
            (_, outcome) => self.mounts.as_mut().map_or(Verdict::Done, |mounts| mounts.finish(step, outcome)),
        }
    }

    fn finish_order(&mut self, order: Id, outcome: Outcome) -> Verdict {
        let outcome = outcome.or_else(|it| if self.is_excused_detach(order, &it) { Ok(Reply::Done) } else { Err(it) });
        let Some(run) = self.runs.iter_mut().find(|run| run.order == order) else { return Verdict::Done };
        match outcome {
            Ok(reply) => {
                let verdict = if reply.is_final() { Verdict::Done } else { Verdict::Poll(limits::SNAPSHOT_POLL_CAP) };
                (run.effect, run.reply) = (Effect::Done, Some(reply));
                verdict
            }
            Err(failure) => {
                run.effect = run.effect.max(failure.effect());
                // A create that is replayed for its deletion is part of a teardown.
                let is_replay = self.subject.as_ref().is_some_and(|it| it.life().phase == Phase::Deleting);
                Verdict::Failed { step: Step::Order(order), given_up: failure.is_final() && !is_replay, failure }
            }
        }
    }
}

impl Mounts {
    fn finish(&mut self, step: &Step, outcome: Outcome) -> Verdict {
        match (step, outcome) {
            (Step::For(consumer, chore), outcome) => self.finish_chore(consumer, *chore, outcome),
            (Step::Stage | Step::Publish(_), outcome) => self.finish_up(step, outcome),
            (Step::Unstage | Step::Unpublish(_), outcome) => self.finish_down(step, outcome),
            (Step::SweepStage, outcome) => self.finish_sweep(Step::Unstage, outcome),
            (Step::SweepTarget(read_only), outcome) => self.finish_sweep(Step::Unpublish(*read_only), outcome),
            (Step::Inspect(read_only), Ok(_)) => {
                self.inspected = Some(*read_only);
                Verdict::Done
            }
            (Step::Inspect(read_only), Err(failure)) if failure.op == Op::Publish => {
                self.find_hollow(*read_only, failure)
            }
            (Step::Verify, Ok(Reply::Lost(lost))) => self.lose(lost),
            (_, Ok(_)) => Verdict::Done,
            (_, Err(failure)) => {
                self.suspect |= *step == Step::Verify;
                failed(step.clone(), failure)
            }
        }
    }

    fn finish_up(&mut self, step: &Step, outcome: Outcome) -> Verdict {
        let Some(level) = self.level_mut(step) else { return Verdict::Done };
        let Err(failure) = outcome else {
            *level = Level::Done;
            return if *step == Step::Stage { Verdict::Done } else { Verdict::Open };
        };
        *level = (*level).max(match failure.effect() {
            // Its directory may have been made.
            Effect::None => Level::Undone,
            Effect::Refused => Level::Refused,
            Effect::Unknown | Effect::Done => Level::Unknown,
        });
        // Plugins forget what they staged when they restart.
        let is_unstaged =
            (failure.op, failure.cause, failure.code) == (Op::Publish, Cause::Status, Code::FailedPrecondition);
        if is_unstaged && self.stage.is_some() && !std::mem::replace(&mut self.restaged, true) {
            self.doubt(&Step::Stage);
            return Verdict::Failed { step: step.clone(), failure, given_up: false };
        }
        failed(step.clone(), failure)
    }

    fn finish_down(&mut self, step: &Step, outcome: Outcome) -> Verdict {
        let leniency = self.leniency;
        let Some(level) = self.level_mut(step) else { return Verdict::Done };
        match outcome {
            Err(failure) if !is_excused(&failure, *level == Level::Refused, leniency) => failed(step.clone(), failure),
            _ => {
                *level = Level::Undone;
                Verdict::Open
            }
        }
    }

    fn finish_sweep(&mut self, undoing: Step, outcome: Outcome) -> Verdict {
        let abandoned = self.leniency == Leniency::Abandon;
        let Some(level) = self.level_mut(&undoing) else { return Verdict::Done };
        match outcome {
            Err(failure) if !abandoned => {
                *level = Level::Unknown;
                failed(undoing, failure)
            }
            _ => {
                *level = Level::Absent;
                Verdict::Done
            }
        }
    }

    fn finish_chore(&mut self, consumer: &Name, chore: Chore, outcome: Outcome) -> Verdict {
        let abandoned = self.leniency == Leniency::Abandon;
        let Some(holder) = self.holder_mut(consumer) else { return Verdict::Done };
        let step = Step::For(consumer.clone(), chore);
        holder.unbinding = false;
        if let Ok(Reply::InUse(users)) = outcome {
            // Its bind is gone, but the claim lasts until a repeat finds nobody.
            (holder.bound, holder.lost, holder.repair) = (Effect::Unknown, None, false);
            return failed(step, Failure::new(Op::Unbind, Code::Unavailable, Cause::Local, users));
        }
        let reached = |effect: Effect| if outcome.is_ok() { Effect::Done } else { effect.max(Effect::Unknown) };
        match chore {
            Chore::Cover => holder.covered = reached(holder.covered),
            Chore::Bind => holder.bound = reached(holder.bound),
            _ if outcome.is_err() && !abandoned => {}
            Chore::Uncover => holder.covered = Effect::None,
            Chore::Unbind => {
                // A repair does not look for other users, so a release that follows it must still do so.
                holder.bound = if holder.repair { Effect::Unknown } else { Effect::None };
                holder.lost = None;
                holder.repair = false;
            }
            Chore::CheckProcess | Chore::Terminate => {
                if let Some(command) = &mut holder.command {
                    command.ended = outcome == Ok(Reply::Ended);
                    command.terminated |= chore == Chore::Terminate;
                }
            }
        }
        let read_only = holder.bind.read_only_target;
        match outcome {
            Ok(_) if chore == Chore::CheckProcess => Verdict::Poll(limits::PROCESS_CHECK_PAUSE),
            Ok(_) => {
                self.restaged &= chore != Chore::Bind;
                Verdict::Done
            }
            Err(failure) if failure.op == Op::Publish => self.find_hollow(read_only, failure),
            Err(failure) => failed(step, failure),
        }
    }

    /// The plugin's OK to a publish has turned out to be empty.
    fn find_hollow(&mut self, read_only: bool, failure: Failure) -> Verdict {
        let step = Step::Publish(read_only);
        let is_in_use = self.holders_of(read_only).any(|holder| holder.is_bound());
        self.suspect |= is_in_use;
        self.doubt(&Step::Stage);
        if let Some(level) = self.level_mut(&step) {
            *level = if is_in_use { Level::Unknown } else { Level::Hollow };
        }
        failed(step, failure)
    }

    fn lose(&mut self, lost: Vec<(Name, String)>) -> Verdict {
        for (consumer, reason) in &lost {
            let Some(holder) = self.holder_mut(consumer).filter(|holder| holder.is_bound()) else { continue };
            holder.lost = Some(loss(reason.clone()));
            let publish = Step::Publish(holder.bind.read_only_target);
            self.doubt(&publish);
            self.doubt(&Step::Stage);
        }
        Verdict::Lost(lost)
    }
}

fn failed(step: Step, failure: Failure) -> Verdict {
    Verdict::Failed { step, given_up: failure.is_final(), failure }
}
