//! The controller calls that the records tell this node to send.

use super::assignment::{NodeView, Subject};
use super::machine::Machine;
use super::retry::Retries;
use super::step::{Step, StepResult};
use crate::limits;
use crate::model::{
    Call, Capability, ControllerOp, Effect, Failure, Feature, Handle, MountOptions, NodeName, OpId, OpKind, OpProgress,
    OpReport, Origin, Outcome, Phase, PluginCall, Reply, Report, Sharing, SizeRange, Snapshot, Volume, VolumeId,
};

/// What has come of the ops of one volume or snapshot.
#[derive(Default)]
pub struct ControllerOps(Vec<Progress>);

struct Progress {
    op: OpId,
    /// Of all tries together: a later refusal does not erase an unknown outcome.
    effect: Effect,
    reply: Option<Reply>,
}

impl ControllerOps {
    /// Takes up the record's new ops. An earlier agent may have sent those of an `inherited` record.
    pub fn reconcile(&mut self, subject: &Subject, node: &NodeName, inherited: bool) {
        for op in subject.lifecycle().controller_ops.iter().filter(|op| op.sender == *node) {
            if self.0.iter().all(|progress| progress.op != op.id) {
                let effect = if inherited { Effect::Unknown } else { Effect::None };
                self.0.push(Progress { op: op.id, effect, reply: None });
            }
        }
    }

    /// The manager may be acting on what an earlier agent reported as done, so those calls must not be repeated.
    pub fn inherit(&mut self, report: &Report) {
        for progress in &mut self.0 {
            if let Some(OpReport { progress: OpProgress::Done(reply), effect, .. }) = report.controller_op(progress.op)
            {
                progress.effect = *effect;
                progress.reply = Some(reply.clone());
            }
        }
    }

    /// Forgets the ops that the record no longer has.
    pub fn prune(&mut self, subject: Option<&Subject>) {
        self.0.retain(|progress| subject.is_some_and(|subject| kind_of(subject, progress.op).is_some()));
        self.0.shrink_to_fit();
    }

    pub fn next_steps(&self, subject: &Subject, machine: &Machine, steps: &mut Vec<Step>) {
        for (op, progress) in self.of_node(subject, &machine.name) {
            let is_done = progress.reply.as_ref().is_some_and(Reply::is_final);
            if !op.withdrawn && !is_done && machine.fence.is_none() {
                steps.push(Step::Controller(op.id));
            }
        }
    }

    pub fn finish(&mut self, subject: Option<&Subject>, op: OpId, outcome: Outcome) -> StepResult {
        let Some(progress) = self.0.iter_mut().find(|progress| progress.op == op) else { return StepResult::Done };
        let reply = match outcome {
            Ok(reply) => reply,
            Err(failure) if subject.is_some_and(|subject| is_detached_anyway(subject, op, &failure)) => Reply::Done,
            Err(failure) => {
                progress.effect = progress.effect.and_then(failure.effect());
                // A create that is replayed for its deletion is part of a teardown.
                let is_teardown = subject.is_some_and(|subject| subject.lifecycle().phase == Phase::Deleting);
                let given_up = failure.is_unimplemented() || (failure.is_final() && !is_teardown);
                return StepResult::Failed { step: Step::Controller(op), failure, given_up };
            }
        };
        let result = if reply.is_final() { StepResult::Done } else { StepResult::Poll(limits::SNAPSHOT_POLL_CAP) };
        progress.effect = Effect::Done;
        progress.reply = Some(reply);
        result
    }

    pub fn report(
        &self,
        subject: &Subject,
        node: &NodeName,
        retries: &Retries<Step>,
        in_flight: Option<&Step>,
    ) -> Vec<OpReport> {
        let mut reports = Vec::new();
        for (op, Progress { effect, reply, .. }) in self.of_node(subject, node) {
            let step = Step::Controller(op.id);
            let progress = match (reply, retries.refusal(&step)) {
                (Some(reply), _) if reply.is_final() => OpProgress::Done(reply.clone()),
                _ if op.withdrawn && in_flight != Some(&step) => OpProgress::Stopped,
                (_, Some(refusal)) => OpProgress::Refused(refusal.clone()),
                (Some(reply), None) => OpProgress::Done(reply.clone()),
                (None, None) => continue,
            };
            reports.push(OpReport { controller_op: op.id, progress, effect: *effect });
        }
        reports
    }

    fn of_node<'a>(
        &'a self,
        subject: &'a Subject,
        node: &NodeName,
    ) -> impl Iterator<Item = (&'a ControllerOp, &'a Progress)> {
        let ops = subject.lifecycle().controller_ops.iter().filter(move |op| op.sender == *node);
        ops.filter_map(|op| Some((op, self.0.iter().find(|progress| progress.op == op.id)?)))
    }
}

fn kind_of(subject: &Subject, op: OpId) -> Option<&OpKind> {
    subject.lifecycle().controller_ops.iter().find(|it| it.id == op).map(|op| &op.op_kind)
}

/// Whether a failed detach counts as done: nothing was ever attached, or the operator says that nothing is.
fn is_detached_anyway(subject: &Subject, op: OpId, failure: &Failure) -> bool {
    let Some(OpKind::Detach(node)) = kind_of(subject, op) else { return false };
    let attachment = subject.volume().and_then(|volume| volume.attachment(node));
    attachment.is_some_and(|it| it.teardown_policy.accepts(failure, it.attach == Effect::Refused))
}

/// The volumes that an op reads besides its own, on which no other call may run meanwhile.
pub fn sources(subject: &Subject, op: OpId) -> Vec<VolumeId> {
    match subject {
        _ if kind_of(subject, op) != Some(&OpKind::Create) => Vec::new(),
        Subject::Snapshot(snapshot) => snapshot.members.iter().map(|member| member.volume).collect(),
        Subject::Volume(volume) if matches!(volume.spec.origin, Origin::Volume(_)) => Vec::from_iter(volume.parent),
        Subject::Volume(_) => Vec::new(),
    }
}

/// `None` unless this node's controller is ready and advertises the call.
pub fn call(subject: &Subject, op: OpId, view: NodeView) -> Option<PluginCall> {
    let plugin = view.plugin?;
    let kind = kind_of(subject, op)?;
    plugin.info()?.controller?;
    match subject {
        Subject::Volume(volume) => {
            let (feature, call) = volume_call(volume, kind, plugin.controls(Feature::AttachReadOnly))?;
            let is_advertised = feature.is_none_or(|feature| plugin.controls(feature));
            is_advertised.then(|| PluginCall::about(&volume.spec.plugin, Some(volume), call))
        }
        Subject::Snapshot(snapshot) => Some(PluginCall {
            plugin: snapshot.plugin.clone(),
            call: snapshot_call(snapshot, kind).filter(|_| plugin.controls(snapshot.feature()))?,
            secrets: snapshot.secrets.clone(),
            mount: MountOptions::default(),
            send_by: None,
        }),
    }
}

fn volume_call(volume: &Volume, kind: &OpKind, attaches_read_only: bool) -> Option<(Option<Feature>, Call)> {
    let id = || volume.external_id().cloned();
    let csi_node = |node| volume.attachment(node)?.csi_node.clone();
    let (feature, call) = match kind {
        OpKind::Create => return Some(creation(volume)),
        OpKind::Delete => (Feature::CreateVolume, Call::DeleteVolume { id: id()? }),
        OpKind::Attach(node) => {
            // One attachment serves all of a node's claims, those to come too.
            let read_only = attaches_read_only && volume.spec.sharing == Sharing::ReadOnly;
            (Feature::Attach, Call::Attach { volume: Handle::of(volume)?, node: csi_node(node)?, read_only })
        }
        OpKind::Detach(node) => (Feature::Attach, Call::Detach { id: id()?, node: csi_node(node)? }),
        OpKind::Expand(change) => {
            let size = volume.expansion.as_ref().filter(|it| it.id == *change)?.value;
            (Feature::Expand, Call::Expand { volume: Handle::of(volume)?, size })
        }
        OpKind::Modify(change) => {
            let params = volume.modification.as_ref().filter(|it| it.id == *change)?.value.clone();
            (Feature::Modify, Call::Modify { id: id()?, params })
        }
    };
    Some((Some(feature), call))
}

fn creation(volume: &Volume) -> (Option<Feature>, Call) {
    let spec = volume.spec_at_creation();
    let mut capabilities: Vec<Capability> = vec![volume.capability()];
    capabilities.extend(spec.capabilities.iter().filter(|capability| **capability != volume.capability()));
    let (params, mutable_params) = (spec.params.clone(), spec.mutable_params.clone());
    if let Origin::Registered { external_id, context, .. } = &spec.origin {
        return (
            None,
            Call::Validate {
                wants_size: spec.size.min > 0,
                id: external_id.clone(),
                context: context.clone(),
                capabilities,
                params,
                mutable_params,
            },
        );
    }
    let call = Call::CreateVolume {
        name: volume.lifecycle.csi_name.clone(),
        size: if spec.size == SizeRange::default() { SizeRange { min: volume.source_size, max: 0 } } else { spec.size },
        capabilities,
        params,
        mutable_params,
        source: volume.source.clone(),
        required: spec.topology_required.clone(),
        preferred: spec.topology_preferred.clone(),
    };
    (Some(Feature::CreateVolume), call)
}

fn snapshot_call(snapshot: &Snapshot, kind: &OpKind) -> Option<Call> {
    let (name, params) = (snapshot.lifecycle.csi_name.clone(), snapshot.params.clone());
    let mut sources = snapshot.members.iter().map(|member| member.source.clone());
    Some(match (kind, snapshot.is_group) {
        (OpKind::Create, false) => Call::CreateSnapshot { name, source: sources.next()??, params },
        (OpKind::Create, true) => Call::CreateGroupSnapshot { name, sources: sources.collect::<Option<_>>()?, params },
        (_, false) => Call::DeleteSnapshot { id: snapshot.external_id()?.clone() },
        (_, true) => Call::DeleteGroupSnapshot { id: snapshot.external_id()?.clone(), members: snapshot.member_ids() },
    })
}
