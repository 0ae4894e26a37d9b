//! All that this node has to do for one volume or snapshot. It takes one step at a time, and retries those that fail.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use log::Level;

use super::assignment::{NodeView, Subject};
use super::attachment_check::AttachmentCheck;
use super::consumer::Consumer;
use super::consumers::Consumers;
use super::controller_ops::{self, ControllerOps};
use super::machine::Machine;
use super::pauses::Pauses;
use super::retry::{Retries, is_news};
use super::step::{Step, StepResult};
use super::tasks::Tasks;
use super::volume::{ClaimMount, RecordChange, Transition, Transitions, VolumeMounts};
use crate::model::{
    Attachment, AttachmentDoubt, AttachmentState, Cause, Claim, ClaimProgress, ClaimReport, Concern, ConsumerName,
    Event, Failure, Feature, Intent, NodeName, Op, Outcome, PluginCall, PluginName, Random, RecordId, Report,
    RetryStatus, TeardownPolicy, Volume, VolumeId, Work,
};

pub struct Worker {
    id: RecordId,
    subject: Option<Subject>,
    mounts: Option<VolumeMounts>,
    ops: ControllerOps,
    /// Calls that change nothing, each with the number of the client that waits for it.
    queries: VecDeque<(u64, PluginCall)>,
    retries: Retries<Step>,
    in_flight: Option<(Step, Op)>,
    /// Its last step succeeded, and it has not joined a queue since.
    is_advancing: bool,
    /// The records say that the volume was up here, and this node remembers nothing of it.
    is_forgotten: bool,
    report: Option<Arc<Report>>,
    transitions: Transitions,
    attachment_check: AttachmentCheck,
    /// What the looks have found.
    concerns: Vec<Concern>,
    /// The step in flight is one on the host, and has taken far too long.
    is_hung: bool,
}

/// When the mount record is to be stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Persist {
    Unchanged,
    /// With the next commit that happens anyway.
    Later,
    BeforeNextStep,
}

/// What others must hear of a finished step.
pub enum Finished {
    Answer(u64, Outcome),
    Events(Vec<Event>),
}

impl Worker {
    pub fn new(id: RecordId, mounts: Option<VolumeMounts>) -> Self {
        Self {
            id,
            subject: None,
            mounts,
            ops: ControllerOps::default(),
            queries: VecDeque::new(),
            retries: Retries::default(),
            in_flight: None,
            is_advancing: false,
            is_forgotten: false,
            report: None,
            transitions: Transitions::default(),
            attachment_check: AttachmentCheck::default(),
            concerns: Vec::new(),
            is_hung: false,
        }
    }

    pub fn volume(&self) -> Option<&Volume> {
        self.subject.as_ref()?.volume()
    }

    fn attachment(&self, node: &NodeName) -> Option<&Attachment> {
        self.volume()?.attachment(node)
    }

    pub fn record(&self) -> Option<&Arc<Volume>> {
        if let Some(Subject::Volume(volume)) = &self.subject { Some(volume) } else { None }
    }

    pub fn mounts(&self) -> Option<&VolumeMounts> {
        self.mounts.as_ref()
    }

    pub fn claims(&self) -> impl Iterator<Item = &ClaimMount> {
        self.mounts.iter().flat_map(VolumeMounts::claims)
    }

    pub fn plugin(&self) -> Option<&PluginName> {
        match (&self.subject, &self.mounts) {
            (Some(Subject::Volume(volume)), _) => Some(&volume.spec.plugin),
            (Some(Subject::Snapshot(snapshot)), _) => Some(&snapshot.plugin),
            (None, Some(mounts)) => Some(mounts.plugin()),
            (None, None) => self.queries.front().map(|(_, call)| &call.plugin),
        }
    }

    pub fn is_assigned(&self) -> bool {
        self.subject.is_some()
    }

    pub fn is_busy(&self) -> bool {
        self.in_flight.is_some()
    }

    /// Whether the plugin is working on it.
    pub fn is_calling(&self) -> bool {
        let is_call = |step: &Step| {
            matches!(step, Step::Query(_) | Step::Controller(_) | Step::Mount(_) | Step::Unmount(_) | Step::NodeExpand)
        };
        self.in_flight.as_ref().is_some_and(|(step, _)| is_call(step))
    }

    /// Its timer has run out.
    pub fn handle_timer(&mut self) {
        self.is_hung = self.is_busy() && !self.is_calling();
    }

    pub fn concerns(&self) -> &[Concern] {
        &self.concerns
    }

    pub fn set_concerns(&mut self, concerns: Vec<Concern>) {
        self.concerns = concerns;
    }

    /// The nodes that the controller says the volume is attached to.
    pub fn handle_published_nodes(&mut self, nodes: &[String], machine: &Machine, random: &mut Random) {
        let Some(ours) = self.attachment(&machine.name).and_then(|it| it.csi_node.as_ref()) else { return };
        let is_listed = nodes.iter().any(|node| node == ours.as_str());
        self.attachment_check.handle_listing(is_listed, random.id());
    }

    pub fn failure_of(&self, consumer: &ConsumerName) -> Option<&Failure> {
        self.mounts()?.failure_of(consumer, &self.retries)
    }

    pub fn is_down_for_repair(&self, consumers: &Consumers) -> bool {
        self.mounts().is_none_or(|mounts| mounts.is_down_for_repair(consumers))
    }

    pub fn report(&self) -> Option<&Arc<Report>> {
        self.report.as_ref()
    }

    /// Takes the present record. An earlier agent may have acted on an `inherited` one. True if it asks for a retry.
    pub fn assign(&mut self, subject: Option<Subject>, node: &NodeName, inherited: bool) -> bool {
        let old = std::mem::replace(&mut self.subject, subject);
        let [before, after] = [&old, &self.subject].map(|subject| subject.as_ref()?.volume()?.attachment(node));
        self.attachment_check.handle_record(before, after, inherited);
        let is_leaving = self.attachment(node).is_some_and(|it| it.state == AttachmentState::PendingNodeUnpublish);
        self.is_forgotten = is_leaving && (self.is_forgotten || (inherited && self.mounts.is_none()));
        let Some(new) = &self.subject else { return false };
        self.ops.reconcile(new, node, inherited);
        let Some(old) = old else { return false };
        if let (Some(old), Some(new), Some(mounts)) = (old.volume(), new.volume(), &mut self.mounts) {
            mounts.request_repairs(old, new, node, &mut self.transitions);
        }
        old.lifecycle().retries != new.lifecycle().retries
    }

    pub fn inherit(&mut self, report: &Report) {
        self.ops.inherit(report);
    }

    /// The record is stored. True if that allows something new.
    pub fn confirm(&mut self, node: &NodeName) -> bool {
        let attachment = self.subject.as_ref().and_then(|subject| subject.volume()?.attachment(node));
        self.mounts.as_mut().is_some_and(|mounts| mounts.confirm(attachment))
    }

    /// The record could not be stored, so the repairs that it asked for are off.
    pub fn cancel_repairs(&mut self) {
        self.mounts.iter_mut().for_each(|mounts| mounts.cancel_repairs(&mut self.transitions));
    }

    /// Forgets what the record no longer names. True if nothing is left.
    pub fn prune(&mut self) -> bool {
        self.ops.prune(self.subject.as_ref());
        let has_mounts = self.mounts().is_some_and(VolumeMounts::has_plugin_paths) || self.claims().next().is_some();
        !has_mounts && self.subject.is_none() && self.queries.is_empty() && !self.is_busy() && self.report.is_none()
    }

    /// Ends every pause and refusal.
    pub fn wake(&mut self) {
        self.retries.cut_short();
        self.mounts.iter_mut().for_each(VolumeMounts::allow_restage);
    }

    pub fn container_stopped(&mut self, consumer: &ConsumerName) {
        self.mounts.iter_mut().for_each(|mounts| mounts.container_stopped(consumer));
    }

    pub fn verify_soon(&mut self) {
        self.mounts.iter_mut().for_each(VolumeMounts::verify_soon);
    }

    pub fn ask(&mut self, client: u64, call: PluginCall) {
        self.queries.push_back((client, call));
    }

    pub fn has_questions(&self) -> bool {
        !self.queries.is_empty()
    }

    pub fn forget_question(&mut self, client: u64) {
        self.queries.retain(|(asker, _)| *asker != client);
    }

    /// Works out from the record what should be mounted.
    pub fn set_desired(&mut self, view: NodeView) -> Persist {
        let node = &view.machine.name;
        let volume = self.subject.as_ref().and_then(Subject::volume);
        let attachment = volume.and_then(|volume| volume.attachment(node));
        if let Some(volume) = volume.filter(|volume| attachment.is_some() || volume.claims_on(node).next().is_some()) {
            self.mounts
                .get_or_insert_with(|| VolumeMounts::new(volume.id, volume.name.clone(), volume.spec.plugin.clone()));
        }
        let Some(mounts) = &mut self.mounts else { return Persist::Unchanged };
        let mut change = RecordChange::default();
        if let (true, Some(volume), Some(attachment)) = (self.is_forgotten, volume, attachment)
            && view.node_has(Feature::Stage).is_some()
        {
            change.grew = mounts.assume_mounted(volume, attachment, view);
            self.is_forgotten = false;
        }
        let had_plugin_paths = mounts.has_plugin_paths();
        let in_flight = self.in_flight.as_ref().map(|(step, _)| step);
        mounts.set_desired(volume, in_flight, view, &mut change, &mut self.transitions);
        if !mounts.is_bound() {
            self.concerns.clear();
        }
        // The end of a teardown is stored before it is reported, so that a restart does not begin it again.
        let has_ended = (had_plugin_paths && !mounts.has_plugin_paths()) || !mounts.is_recorded();
        match change {
            RecordChange { grew: true, .. } => Persist::BeforeNextStep,
            RecordChange { shrank: true, .. } if has_ended => Persist::BeforeNextStep,
            RecordChange { shrank: true, .. } => Persist::Later,
            _ => Persist::Unchanged,
        }
    }

    /// The steps that could be taken, now or after their pause, the most urgent first.
    pub fn next_steps(&self, view: NodeView) -> Vec<Step> {
        let mut steps = Vec::from_iter(self.queries.front().map(|(client, _)| Step::Query(*client)));
        if let Some(mounts) = &self.mounts {
            steps.append(&mut mounts.next_steps(self.volume(), &self.retries, view));
        }
        if let Some(subject) = &self.subject {
            self.ops.next_steps(subject, view.machine, &mut steps);
        }
        // Without the state disk only a teardown can be taken, so it must not wait behind any other step.
        if view.machine.halting {
            steps.sort_by_key(|step| !step.is_teardown());
        }
        steps
    }

    /// Forgets the failures of steps that are no longer wanted.
    pub fn keep_retries_of(&mut self, steps: &[Step]) {
        let volume = self.subject.as_ref().and_then(Subject::volume);
        let is_between_tries = |step: &Step| self.mounts.as_ref().is_some_and(|it| it.is_between_tries(volume, step));
        self.retries.retain(|step| steps.contains(step) || is_between_tries(step));
    }

    /// From when a step may be taken. `None` if it was refused for good.
    pub fn due(&self, step: &Step) -> Option<Duration> {
        let own = self.retries.end(step)?;
        // What a look at the target finds would be stale by the end of the expansion's pause.
        if matches!(step, Step::Inspect(_)) { Some(own.max(self.retries.end(&Step::NodeExpand)?)) } else { Some(own) }
    }

    /// The volumes that a step reads besides its own, on which no other call may run meanwhile.
    pub fn sources(&self, step: &Step) -> Vec<VolumeId> {
        match (step, &self.subject) {
            (Step::Controller(op), Some(subject)) => controller_ops::sources(subject, *op),
            _ => Vec::new(),
        }
    }

    /// `None` if the step needs a plugin that is not ready for it.
    pub fn work(&self, step: &Step, view: NodeView) -> Option<Work> {
        let call = match step {
            Step::Query(_) => view.plugin?.info().and(self.queries.front())?.1.clone(),
            Step::Controller(op) => controller_ops::call(self.subject.as_ref()?, *op, view)?,
            _ => return self.tasks(view)?.work(step),
        };
        Some(Work::Call(Box::new(call)))
    }

    pub fn tasks<'a>(&'a self, view: NodeView<'a>) -> Option<Tasks<'a>> {
        Some(Tasks { id: self.id, mounts: self.mounts.as_ref()?, volume: self.volume(), view })
    }

    /// A volume that is under way goes on first, so that after a reboot they come up one by one, and not all last.
    pub fn goes_first(&self) -> bool {
        self.is_advancing
    }

    pub fn has_joined_queue(&mut self) {
        self.is_advancing = false;
    }

    /// True if the step has failed before.
    pub fn begin(&mut self, step: Step, op: Op, view: NodeView) -> bool {
        if let Some(mounts) = &mut self.mounts {
            mounts.begin(&step, self.subject.as_ref().and_then(Subject::volume), view, &mut self.transitions);
        }
        let is_retry = self.retries.has_failed(&step);
        self.in_flight = Some((step, op));
        is_retry
    }

    pub fn finish(&mut self, outcome: Outcome, now: Duration, random: &mut Random) -> Option<Finished> {
        let (step, op) = self.in_flight.take()?;
        self.is_hung = false;
        if let Step::Query(client) = step {
            self.forget_question(client);
            return Some(Finished::Answer(client, outcome));
        }
        self.is_advancing = outcome.is_ok();
        let is_first_call = self.mounts().is_some_and(|mounts| mounts.is_first_call(&step));
        if is_first_call && outcome.is_ok() {
            self.attachment_check.stage_succeeded();
        }
        let result = match (&step, outcome, &mut self.mounts) {
            (_, Err(failure), _) if failure.cause == Cause::Disconnected => StepResult::Undecided,
            (Step::Controller(op), outcome, _) => self.ops.finish(self.subject.as_ref(), *op, outcome),
            (_, outcome, Some(mounts)) => mounts.finish(&step, outcome, &mut self.transitions),
            (_, _, None) => StepResult::Done,
        };
        let mut messages = Vec::new();
        match result {
            StepResult::Done => {
                if let Some(RetryStatus { attempts, .. }) =
                    self.retries.remove(&step).as_ref().and_then(|it| it.retry_status())
                {
                    messages.push((Level::Info, format!("{op} succeeded after {attempts} failed attempts")));
                }
            }
            StepResult::Undecided => {}
            StepResult::Poll(cap) => self.retries.renew(step).poll(cap, now, random),
            StepResult::Failed { step, failure, given_up } => {
                let attempts = self.retries.get(&step).and_then(|it| it.retry_status()).map_or(0, |it| it.attempts);
                let may_be_cured = is_first_call
                    && self.attachment_check.stage_failed(&failure, attempts.saturating_add(1), || random.id());
                let given_up = given_up && !may_be_cured;
                let retry_status = self.retries.renew(step).fail(failure, given_up, now, random);
                let sequel = if given_up { "not trying again until something changes" } else { "trying again" };
                messages.extend(is_news(retry_status).then(|| (Level::Warn, format!("{retry_status}; {sequel}"))));
            }
            StepResult::Lost(lost) => {
                messages
                    .extend(lost.iter().map(|(who, why)| (Level::Error, format!("{who} has lost its mount: {why}"))));
            }
        }
        Some(Finished::Events(messages.into_iter().map(|(level, message)| self.event(level, message)).collect()))
    }

    pub fn event(&self, level: Level, message: String) -> Event {
        let (kind, name) = match (&self.subject, &self.mounts) {
            (Some(Subject::Snapshot(snapshot)), _) => ("snapshot", snapshot.name.to_string()),
            (Some(Subject::Volume(volume)), _) => ("volume", volume.name.to_string()),
            (None, Some(mounts)) => ("volume", mounts.name().to_string()),
            (None, None) => ("volume", self.id.to_string()),
        };
        Event { level, kind, name, message }
    }

    pub fn take_transitions(&mut self) -> Vec<Transition> {
        self.transitions.take()
    }

    /// Sums itself up for the manager. True if the report has changed.
    pub fn update_report(&mut self, view: NodeView, pauses: &Pauses) -> bool {
        let has_something_to_say = self.subject.is_some() || self.mounts().is_some_and(VolumeMounts::is_recorded);
        let report = has_something_to_say.then(|| self.sum_up(view, pauses));
        let has_changed = report.as_ref() != self.report.as_deref();
        if has_changed {
            self.report = report.map(Arc::new);
        }
        has_changed
    }

    fn sum_up(&self, view: NodeView, pauses: &Pauses) -> Report {
        let node = &view.machine.name;
        let in_flight = self.in_flight.as_ref().map(|(step, _)| step);
        let claims = self.volume().into_iter().flat_map(|volume| volume.claims_on(node).map(move |it| (volume, it)));
        let claims: Box<[_]> =
            claims.map(|(volume, claim)| self.claim_report(volume, claim, in_flight, view)).collect();
        let torn_down = self.attachment(node).filter(|attachment| {
            attachment.state == AttachmentState::PendingNodeUnpublish
                && (!self.is_forgotten || attachment.teardown_policy == TeardownPolicy::Abandon)
                && !self.mounts().is_some_and(VolumeMounts::is_up)
        });
        let has_other_id = self.volume().is_some_and(|volume| view.has_other_id(volume));
        let cannot_expand = view.node_has(Feature::Expand) == Some(false);
        let owed = self.volume().and_then(|volume| volume.node_expansion.as_ref()).map(|owed| owed.serial);
        let ops = self.subject.as_ref().map(|subject| self.ops.report(subject, node, &self.retries, in_flight));
        // The hook is looked for after the start, and this node may fall silent before it can say what it has found.
        let is_starting = |claim: &Claim| {
            let is_started = view.consumers.get(&claim.consumer).is_some_and(|consumer| consumer.is_started());
            claim.intent == Intent::Hold && !is_started
        };
        let can_be_paused =
            |claim: &Claim| !claim.mount_spec.read_only && (pauses.has_hook(&claim.consumer) || is_starting(claim));
        Report {
            node: node.clone(),
            subject: self.id,
            session: view.machine.session,
            retries: self.subject.as_ref().map_or(0, |subject| subject.lifecycle().retries),
            claims: claims.into(),
            controller_ops: ops.unwrap_or_default(),
            torn_down: torn_down.map(|attachment| attachment.serial),
            expanded: owed.filter(|owed| cannot_expand || self.mounts().is_some_and(|it| it.has_expanded(*owed))),
            expansion_refused: self.retries.refusal(&Step::NodeExpand).cloned().map(Box::new),
            remount_owed: self
                .mounts()
                .zip(self.volume())
                .is_some_and(|(mounts, volume)| mounts.is_remount_owed(volume)),
            retry_status: self.retry_status(view).cloned().map(Box::new),
            step: self.in_flight.as_ref().map(|(_, op)| *op).filter(|op| *op != Op::CheckProcess),
            concerns: self.all_concerns(has_other_id),
            doubt: self.doubt(has_other_id, node),
            pause: pauses.progress(self.id).map(|(serial, progress)| (serial, progress.clone())),
            has_snapshot_hook: view.machine.in_cluster
                && self.volume().is_some_and(|volume| volume.claims_on(node).any(can_be_paused)),
        }
    }

    fn all_concerns(&self, has_other_id: bool) -> Vec<Concern> {
        let hung = self.in_flight.as_ref().filter(|_| self.is_hung).map(|(_, op)| Concern::StepHangs(*op));
        let other_id = (has_other_id && self.mounts().is_some_and(VolumeMounts::is_with_consumer))
            .then_some(Concern::NodeIdChanged);
        self.concerns.iter().cloned().chain(hung).chain(other_id).collect()
    }

    /// An attachment is never undone under a consumer, unless a user asks.
    fn doubt(&self, has_other_id: bool, node: &NodeName) -> Option<AttachmentDoubt> {
        let attachment = self.attachment(node)?;
        match has_other_id {
            true if self.mounts().is_some_and(VolumeMounts::is_with_consumer) => None,
            true => Some(AttachmentDoubt::Replace(attachment.id)),
            false => self.attachment_check.request().map(AttachmentDoubt::Repeat),
        }
    }

    fn claim_report(&self, volume: &Volume, claim: &Claim, in_flight: Option<&Step>, view: NodeView) -> ClaimReport {
        let mount = self.mounts().and_then(|mounts| mounts.claim(&claim.consumer));
        let lingers =
            || self.is_forgotten || self.mounts().is_some_and(|mounts| mounts.has_spare_target(volume, claim));
        let progress = match (mount, claim.intent) {
            (Some(mount), intent) => mount.progress(intent, mount.refusal(&self.retries), in_flight, view),
            (None, Intent::Release) if !lingers() => ClaimProgress::Released,
            (None, Intent::Evict) => ClaimProgress::LetGo,
            (None, _) => ClaimProgress::Pending,
        };
        let consumer = view.consumers.get(&claim.consumer).filter(|_| claim.intent == Intent::Hold);
        ClaimReport {
            serial: claim.serial,
            starting: progress == ClaimProgress::Mounted && !consumer.is_some_and(Consumer::is_started),
            progress,
            path: mount.map(|mount| mount.bind().path.clone()),
            failure: consumer.and_then(Consumer::failure).map(Box::new),
        }
    }

    fn retry_status<'a>(&'a self, view: NodeView<'a>) -> Option<&'a RetryStatus> {
        let of_hook = || self.claims().find_map(|claim| view.consumers.get(claim.consumer())?.retry_status());
        self.retries.retry_statuses().next().or_else(of_hook).or_else(|| self.claims().find_map(ClaimMount::loss))
    }
}
