//! One claim on this node: its bind, its cover, and the process that it may last for.

use super::bind::{BindEvent, BindState};
use super::container::Container;
use super::transition::Transitions;
use crate::limits;
use crate::model::{
    Bind, Cause, Claim, ClaimOwner, ClaimProgress, Code, ConsumerName, Failure, Intent, OnFailure, Op, Outcome,
    Process, Reply, RetryStatus,
};
use crate::node::assignment::NodeView;
use crate::node::consumer::{Consumer, MountPhase};
use crate::node::machine::Machine;
use crate::node::retry::Retries;
use crate::node::step::{BindStep, Mode, Step, StepResult};

/// What should become of the bind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Desired {
    Mounted,
    /// Left as it is: the consumer is asked to let go, or the assignments are not known yet.
    Unchanged,
    /// Not mounted, but still covered: the claim stands while the volume is down.
    Unmounted,
    /// No trace left.
    Gone,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Cover {
    Absent,
    Uncertain,
    Laid,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ProcessState {
    Running,
    /// It was sent SIGTERM.
    Terminating,
    Ended,
}

pub struct ClaimMount {
    bind: Bind,
    desired: Desired,
    state: BindState,
    cover: Cover,
    /// Why the mount was lost. It is kept until the request for its repair is stored.
    loss: Option<Box<RetryStatus>>,
    intent: Option<Intent>,
    forced: bool,
    /// The machine is shutting down, or its watchdog is about to reset it.
    must_stop: bool,
    rank: u32,
    on_failure: OnFailure,
    /// The command of an `exec` claim.
    process: Option<Box<(Process, ProcessState)>>,
    container: Container,
}

impl ClaimMount {
    pub fn planned(bind: Bind) -> Self {
        Self {
            bind,
            desired: Desired::Unchanged,
            state: BindState::Planned,
            cover: Cover::Absent,
            loss: None,
            intent: None,
            forced: false,
            must_stop: false,
            rank: 0,
            on_failure: OnFailure::Report,
            process: None,
            container: Container::Absent,
        }
    }

    /// From an earlier agent's record, and from whether the bind and its target are in the mount table.
    pub fn restore(bind: &Bind, is_live: bool, has_target: bool) -> Self {
        let (state, loss) = match (is_live, has_target) {
            (true, true) => (BindState::Bound, None),
            (true, false) => (BindState::Lost, Some(loss("the plugin's mount is gone".into()))),
            (false, _) => (BindState::Uncertain, None),
        };
        let cover = if bind.covered { Cover::Uncertain } else { Cover::Absent };
        Self { state, loss, cover, ..Self::planned(bind.clone()) }
    }

    pub fn bind(&self) -> &Bind {
        &self.bind
    }

    pub fn consumer(&self) -> &ConsumerName {
        &self.bind.consumer
    }

    /// Which target it shows.
    pub fn mode(&self) -> Mode {
        Mode::of(self.bind.read_only_target)
    }

    pub fn state(&self) -> BindState {
        self.state
    }

    pub fn desired(&self) -> Desired {
        self.desired
    }

    pub fn rank(&self) -> u32 {
        self.rank
    }

    pub fn on_failure(&self) -> OnFailure {
        self.on_failure
    }

    pub fn process(&self) -> Option<&Process> {
        self.process.as_deref().map(|(process, _)| process)
    }

    fn process_state(&self) -> Option<ProcessState> {
        self.process.as_deref().map(|(_, state)| *state)
    }

    /// Whether its command or its container has ended.
    fn has_ended(&self) -> bool {
        self.process_state() == Some(ProcessState::Ended) || self.container.has_stopped()
    }

    pub fn container_stopped(&mut self) {
        self.container.stop();
    }

    /// No hook can stop a container, so its bind stays until the engine's Unmount or a release.
    pub fn waits_for_container(&self, machine: &Machine) -> bool {
        let is_claimed = matches!(self.intent, Some(Intent::Hold | Intent::Evict));
        machine.waits_for_containers && is_claimed && self.container.is_running() && self.state.is_with_consumer()
    }

    pub fn loss(&self) -> Option<&RetryStatus> {
        self.loss.as_deref().filter(|_| self.state == BindState::Lost)
    }

    /// The step on its way up that was refused for good, if there is one.
    pub fn refusal<'a>(&self, retries: &'a Retries<Step>) -> Option<&'a RetryStatus> {
        retries.retry_statuses().next()?;
        let own = |step| Step::For(self.consumer().clone(), step);
        let needs = [own(BindStep::Cover), Step::STAGE, Step::publish(self.mode()), own(BindStep::Bind)];
        needs.iter().find_map(|step| retries.refusal(step))
    }

    /// Whether it is the bind that this claim asks for. A stable path stays what it was, whatever the config says now.
    pub fn serves(&self, claim: &Claim, machine: &Machine) -> bool {
        let at = self.bind.covered.then_some(&self.bind.path);
        let suits_agent = self.state.is_with_consumer() || self.bind.direct != machine.can_bind;
        self.bind.read_only == claim.mount_spec.read_only && at == claim.mount_spec.at.as_ref() && suits_agent
    }

    pub fn set_must_stop(&mut self, must_stop: bool) {
        self.must_stop = must_stop;
    }

    /// Whether its consumer is known to have stopped: its stop hook has succeeded, or its command has ended.
    pub fn has_stopped(&self, consumer: Option<&Consumer>) -> bool {
        consumer.is_some_and(Consumer::was_stopped_by_hook) || self.process_state() == Some(ProcessState::Ended)
    }

    /// `may_be_up` is whether the volume may be up on this node at all, and the consumer is not being repaired.
    pub fn set_desired(&mut self, claim: Option<&Claim>, may_be_up: bool, machine: &Machine) {
        self.intent = claim.map(|claim| claim.intent);
        if let Some(claim) = claim {
            self.forced = claim.forced;
            self.rank = claim.rank;
            self.container.follow(claim, &machine.boot);
            self.on_failure = claim.on_failure;
            match &claim.owner {
                ClaimOwner::Process(process) if self.process() == Some(process) => {}
                ClaimOwner::Process(process) => {
                    let state = if process.boot == machine.boot { ProcessState::Running } else { ProcessState::Ended };
                    self.process = Some(Box::new((process.clone(), state)));
                }
                _ => self.process = None,
            }
        }
        let has_ended = self.has_ended();
        self.desired = match self.intent {
            // A shutdown before the assignments are known takes everything down, and forgets nothing.
            _ if !machine.synced => Desired::Unmounted,
            None | Some(Intent::Release) => Desired::Gone,
            // A command that still runs at a shutdown is asked to end, not robbed of its volume.
            _ if self.must_stop && self.process.is_some() && !has_ended => Desired::Unchanged,
            _ if !may_be_up && self.waits_for_container(machine) => Desired::Unchanged,
            _ if !may_be_up => Desired::Unmounted,
            Some(Intent::Hold) if !has_ended => Desired::Mounted,
            _ => Desired::Unchanged,
        };
    }

    /// Puts it into the mount record, once there is a step to take for it. True if it has just gone in.
    pub fn record(&mut self, has_target: bool, log: &mut Transitions) -> bool {
        let has_step = self.bind.covered || (self.desired == Desired::Mounted && has_target);
        let is_new = self.state == BindState::Planned && self.desired != Desired::Gone && has_step;
        if is_new {
            log.of_bind(&mut self.state, BindEvent::Recorded);
        }
        is_new
    }

    pub fn is_recorded(&self) -> bool {
        self.state != BindState::Planned
    }

    pub fn awaits_bind(&self) -> bool {
        self.desired == Desired::Mounted && !self.state.is_with_consumer()
    }

    /// Whether its target must stay, or come.
    pub fn needs_target(&self) -> bool {
        self.desired == Desired::Mounted || self.state.holds_target()
    }

    fn must_unbind(&self) -> bool {
        let is_unwanted = matches!(self.desired, Desired::Unmounted | Desired::Gone);
        self.state == BindState::Repairing || (is_unwanted && self.state.holds_target())
    }

    pub fn is_gone(&self) -> bool {
        self.desired == Desired::Gone && !self.state.holds_target() && self.cover == Cover::Absent
    }

    /// What it asks of the consumer's hook. `None` if it no longer counts among the consumer's volumes.
    pub fn phase(&self) -> Option<MountPhase> {
        let is_with_consumer = self.state.is_with_consumer();
        Some(match self.desired {
            _ if is_with_consumer && self.must_unbind() => MountPhase::Leaving,
            Desired::Gone => return None,
            _ if is_with_consumer && self.intent == Some(Intent::Evict) => MountPhase::Evicted,
            Desired::Mounted if self.state == BindState::Bound => MountPhase::Up,
            _ if is_with_consumer => MountPhase::Lost,
            _ => MountPhase::Pending,
        })
    }

    /// `may_bind` is whether its target is ready for it.
    pub fn next_steps(&self, may_bind: bool, view: NodeView, steps: &mut Vec<Step>) {
        for step in [self.process_step(), self.path_step(may_bind, view)].into_iter().flatten() {
            steps.push(Step::For(self.consumer().clone(), step));
        }
    }

    fn process_step(&self) -> Option<BindStep> {
        let is_unwanted = match self.intent {
            Some(Intent::Hold) => self.must_stop,
            Some(Intent::Release) => self.forced,
            Some(Intent::Evict) | None => true,
        };
        match self.process_state()? {
            ProcessState::Ended => None,
            ProcessState::Running if is_unwanted => Some(BindStep::Terminate),
            _ => (self.desired != Desired::Gone).then_some(BindStep::CheckProcess),
        }
    }

    fn path_step(&self, may_bind: bool, view: NodeView) -> Option<BindStep> {
        let has_let_go = || view.consumers.get(self.consumer()).is_none_or(|it| it.has_let_go(self.forced));
        let is_with_consumer = self.state.is_with_consumer();
        match self.desired {
            _ if !self.is_recorded() => None,
            _ if self.must_unbind() => (!is_with_consumer || has_let_go()).then_some(BindStep::Unbind),
            Desired::Gone => (self.cover != Cover::Absent).then_some(BindStep::Uncover),
            _ if is_with_consumer => None,
            _ if self.bind.covered && self.cover != Cover::Laid => Some(BindStep::Cover),
            Desired::Mounted if may_bind => Some(BindStep::Bind),
            _ => None,
        }
    }

    pub fn begin_unbind(&mut self, log: &mut Transitions) {
        if self.state == BindState::Bound {
            log.of_bind(&mut self.state, BindEvent::UnbindSent);
        }
    }

    /// An `abandoned` teardown goes on past every failure.
    pub fn finish(&mut self, step: BindStep, outcome: Outcome, abandoned: bool, log: &mut Transitions) -> StepResult {
        let counts_as_done = outcome.is_ok() || abandoned;
        match (step, &outcome) {
            (BindStep::Cover, Ok(_)) => self.cover = Cover::Laid,
            (BindStep::Cover, Err(_)) => self.cover = Cover::Uncertain,
            (BindStep::Bind, Ok(_)) => log.of_bind(&mut self.state, BindEvent::BindSucceeded),
            (BindStep::Bind, Err(_)) => log.of_bind(&mut self.state, BindEvent::BindFailed),
            (BindStep::Unbind, Ok(Reply::InUse(_))) => log.of_bind(&mut self.state, BindEvent::StillInUse),
            (BindStep::Unbind, _) if counts_as_done => log.of_bind(&mut self.state, BindEvent::UnbindSucceeded),
            (BindStep::Unbind, _) => log.of_bind(&mut self.state, BindEvent::UnbindFailed),
            _ if !counts_as_done => {}
            (BindStep::Uncover, _) => self.cover = Cover::Absent,
            (BindStep::CheckProcess | BindStep::Terminate, Ok(Reply::Ended)) => self.set_process(ProcessState::Ended),
            (BindStep::Terminate, _) => self.set_process(ProcessState::Terminating),
            (BindStep::CheckProcess, _) => {}
        }
        let failure = match outcome {
            Ok(Reply::InUse(users)) => Failure::new(Op::Unbind, Code::Unavailable, Cause::Local, users),
            Ok(_) if step == BindStep::CheckProcess => return StepResult::Poll(limits::PROCESS_CHECK_PAUSE),
            Ok(_) => return StepResult::Done,
            Err(failure) => failure,
        };
        StepResult::failed(Step::For(self.consumer().clone(), step), failure)
    }

    fn set_process(&mut self, state: ProcessState) {
        if let Some(process) = &mut self.process {
            process.1 = state;
        }
    }

    pub fn lose(&mut self, reason: String, log: &mut Transitions) {
        log.of_bind(&mut self.state, BindEvent::MountLost);
        self.loss = Some(loss(reason));
    }

    pub fn request_repair(&mut self, log: &mut Transitions) {
        if self.state == BindState::Lost {
            log.of_bind(&mut self.state, BindEvent::RepairRequested);
        }
    }

    /// The request for a repair is stored, so there is no way back.
    pub fn confirm_repair(&mut self) {
        self.loss.take_if(|_| self.state != BindState::Lost);
    }

    pub fn cancel_repair(&mut self, log: &mut Transitions) {
        if self.state == BindState::Repairing && self.loss.is_some() {
            log.of_bind(&mut self.state, BindEvent::RepairDropped);
        }
    }

    /// `refusal` is of a step that it needs.
    pub fn progress(
        &self,
        intent: Intent,
        refusal: Option<&RetryStatus>,
        in_flight: Option<&Step>,
        view: NodeView,
    ) -> ClaimProgress {
        if self.intent != Some(intent) || intent == Intent::Release {
            return ClaimProgress::Pending;
        }
        let is_stopped = view.consumers.get(self.consumer()).is_some_and(|consumer| consumer.was_stopped_by_hook());
        let is_evicted = intent == Intent::Evict && (!self.state.is_with_consumer() || is_stopped);
        if is_evicted || self.has_ended() {
            return ClaimProgress::LetGo;
        }
        let is_unbinding = matches!(in_flight, Some(Step::For(name, BindStep::Unbind)) if name == self.consumer());
        match self.loss().or(refusal) {
            _ if self.must_unbind() || is_unbinding => ClaimProgress::Pending,
            _ if self.state == BindState::Bound => ClaimProgress::Mounted,
            Some(retry_status) => ClaimProgress::Failed(Box::new(retry_status.clone())),
            None => ClaimProgress::Pending,
        }
    }
}

fn loss(reason: String) -> Box<RetryStatus> {
    Box::new(RetryStatus::at_once(Failure::new(Op::CheckMount, Code::Unavailable, Cause::Local, reason)))
}
