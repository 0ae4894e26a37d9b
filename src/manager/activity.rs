//! Reads from records and reports how far things have come, and what holds them up.

use std::sync::Arc;

use super::Catalog;
use super::obstacle::Obstacle;
use super::volume_life::refused_locally;
use super::wording::listing;
use crate::model::{
    Activity, AttachmentState, Claim, ClaimProgress, ClaimState, ClaimStatus, Feature, Id, Intent, Lifecycle, Name, Op,
    OpKind, OpProgress, Phase, Report, RetryStatus, Snapshot, Volume, printable,
};

impl Catalog {
    /// What the claim's node says of its present intent. What an agent said before it died counts only if it is final.
    pub fn claim_progress(&self, volume: &Volume, claim: &Claim) -> Option<&ClaimProgress> {
        let report = self.report(volume.id, &claim.node)?;
        let progress = &report.claim(claim.serial)?.progress;
        match progress {
            ClaimProgress::LetGo | ClaimProgress::Released => Some(progress),
            ClaimProgress::Failed(_) if report.retries != volume.lifecycle.retries => None,
            _ => self.is_current(report).then_some(progress),
        }
    }

    /// Why a claim cannot be mounted until something changes.
    pub fn claim_failure(&self, volume: &Volume, claim: &Claim) -> Option<RetryStatus> {
        match self.claim_progress(volume, claim) {
            Some(ClaimProgress::Failed(retry_status)) => return Some((**retry_status).clone()),
            Some(ClaimProgress::Mounted) => return None,
            _ => {}
        }
        if volume.lifecycle.phase == Phase::Failed {
            return volume.lifecycle.failure.as_deref().cloned();
        }
        if volume.attachment(&claim.node).is_none() {
            let obstacle = Obstacle::Volume(Arc::new(volume.clone()), self.check_topology(volume, &claim.node).err()?);
            return Some(refused_locally(Op::Attach, printable(&obstacle.to_string())));
        }
        let attach = OpKind::Attach(claim.node.clone());
        let controller_op = volume
            .lifecycle
            .controller_ops
            .iter()
            .find(|controller_op| controller_op.op_kind == attach && !controller_op.withdrawn)?;
        let report =
            self.fresh_reports(volume.id, &volume.lifecycle).find(|report| report.node == controller_op.sender)?;
        match &report.controller_op(controller_op.id)?.progress {
            OpProgress::Refused(retry_status) => Some(retry_status.clone()),
            _ => None,
        }
    }

    pub fn claim_state(&self, volume: &Volume, claim: &Claim) -> ClaimState {
        let is_published = || volume.attachment(&claim.node).is_some_and(|it| it.state == AttachmentState::Published);
        match (claim.intent, self.claim_progress(volume, claim)) {
            (Intent::Release, _) => ClaimState::Releasing,
            (Intent::Evict, _) => ClaimState::Evicted,
            (_, Some(ClaimProgress::Mounted)) if claim.proven && is_published() => ClaimState::Mounted,
            _ if self.claim_failure(volume, claim).is_some() => ClaimState::Failed,
            _ => ClaimState::Pending,
        }
    }

    pub fn claim_status(&self, volume: &Volume, claim: &Claim) -> ClaimStatus {
        let reported = || self.report(volume.id, &claim.node)?.claim(claim.serial)?.path.clone();
        ClaimStatus {
            volume: volume.name.clone(),
            consumer: claim.consumer.clone(),
            node: claim.node.clone(),
            read_only: claim.mount_spec.read_only,
            state: self.claim_state(volume, claim),
            path: reported().or_else(|| claim.mount_spec.at.clone()),
        }
    }

    /// The failure that a volume or snapshot is held up by, on any node.
    pub fn retry_status(&self, subject: Id) -> Option<&RetryStatus> {
        let lifecycle =
            self.volume(subject).map(|it| &it.lifecycle).or_else(|| self.snapshot(subject).map(|it| &it.lifecycle))?;
        lifecycle.failure.as_deref().or_else(|| {
            self.fresh_reports(subject, lifecycle)
                .find_map(|it| it.retry_status.as_deref().or(it.expansion_refused.as_deref()))
        })
    }

    pub(super) fn fresh_reports<'a>(
        &'a self,
        subject: Id,
        lifecycle: &Lifecycle,
    ) -> impl Iterator<Item = &'a Arc<Report>> + use<'a> {
        let retries = lifecycle.retries;
        self.reports(subject).iter().filter(move |report| report.retries == retries && self.is_current(report))
    }

    /// Whether a volume is on its way somewhere. One that has failed is not.
    pub fn is_busy(&self, volume: &Volume) -> bool {
        let state_on = |node| volume.claims_on(node).map(|claim| self.claim_state(volume, claim));
        let moving = |state| !matches!(state, ClaimState::Mounted | ClaimState::Failed);
        let is_failed_on = |node| state_on(node).any(|state| state == ClaimState::Failed);
        matches!(volume.lifecycle.phase, Phase::Creating | Phase::Deleting)
            || volume.expansion.is_some()
            || volume.modification.is_some()
            || volume.claims.iter().any(|claim| moving(self.claim_state(volume, claim)))
            || volume.attachments.iter().any(|it| it.state != AttachmentState::Published && !is_failed_on(&it.node))
            || (self.is_expanding_on_node(volume) && self.node_expansion_refusal(volume).is_none())
    }

    pub(super) fn is_expanding_on_node(&self, volume: &Volume) -> bool {
        volume.node_expansion.is_some()
            && volume.claims.iter().any(|it| self.claim_state(volume, it) == ClaimState::Mounted)
    }

    pub(super) fn node_expansion_refusal(&self, volume: &Volume) -> Option<&RetryStatus> {
        self.fresh_reports(volume.id, &volume.lifecycle).find_map(|report| report.expansion_refused.as_deref())
    }

    pub fn volume_activity(&self, volume: &Volume) -> Activity {
        let failed_claim = || volume.claims.iter().find_map(|claim| self.claim_failure(volume, claim));
        let retry_status = self.retry_status(volume.id).cloned().or_else(failed_claim);
        let step = self.is_busy(volume).then(|| {
            let nodes = volume.claims.iter().map(|it| &it.node).chain(volume.attachments.iter().map(|it| &it.node));
            let evicted = listing(volume.claims.iter().filter(|it| it.intent == Intent::Evict).map(|it| &it.consumer));
            let source = volume.parent.filter(|_| volume.mode.is_none() && volume.lifecycle.phase == Phase::Creating);
            match self.hindrance(&volume.spec.plugin, &volume.lifecycle, &mut nodes.clone()) {
                _ if !evicted.is_empty() && nodes.clone().all(|node| self.presence(node).is_some()) => {
                    format!("waiting for {evicted} to let go")
                }
                Some(hindrance) => hindrance,
                None if volume.lifecycle.maybe_deleted && volume.lifecycle.controller_ops.is_empty() => {
                    format!("waiting for plugin {} to advertise {} again", volume.spec.plugin, Feature::CreateVolume)
                }
                None => self.present_step(volume.id, source),
            }
        });
        Activity { step, retry_status }
    }

    pub fn snapshot_activity(&self, snapshot: &Snapshot) -> Activity {
        let step = matches!(snapshot.lifecycle.phase, Phase::Creating | Phase::Deleting).then(|| {
            let source = snapshot.members.iter().find(|member| member.source.is_none()).map(|member| member.volume);
            match self.hindrance(&snapshot.plugin, &snapshot.lifecycle, &mut std::iter::empty()) {
                Some(hindrance) => hindrance,
                None if snapshot.lifecycle.phase == Phase::Creating && snapshot.external_id().is_some() => {
                    "waiting for the plugin to finish it".to_owned()
                }
                None => self.present_step(snapshot.id, source),
            }
        });
        Activity { step, retry_status: self.retry_status(snapshot.id).cloned() }
    }

    /// The silent node or absent plugin that a record waits for, if any.
    pub fn hindrance(
        &self,
        plugin: &Name,
        lifecycle: &Lifecycle,
        nodes: &mut dyn Iterator<Item = &Name>,
    ) -> Option<String> {
        let unready = |node: &Name| match (self.presence(node), self.instance(node, plugin)) {
            _ if self.is_fenced(node) => None,
            (None, _) => Some(format!("waiting for node {node}, which is down")),
            (_, None) => Some(format!("waiting for plugin {plugin}, which node {node} does not have in its config")),
            (_, Some(status)) if status.plugin_info.is_some() => None,
            (_, Some(status)) => {
                Some(format!("waiting for plugin {plugin} on {node} ({}: {})", status.state, status.reason))
            }
        };
        let mut senders =
            lifecycle.controller_ops.iter().map(|controller_op| &controller_op.sender).chain(&lifecycle.home);
        (&mut *nodes).filter_map(unready).next().or_else(|| senders.find_map(unready)).or_else(|| {
            let configured = self.presences().find(|presence| presence.plugins.contains_key(plugin));
            let anywhere = || configured.or(self.presences().next()).and_then(|presence| unready(&presence.name));
            let unknown = self.profile_for(plugin, lifecycle).is_none();
            unknown.then(|| anywhere().unwrap_or_else(|| format!("waiting for a controller of plugin {plugin}")))
        })
    }

    fn present_step(&self, subject: Id, source: Option<Id>) -> String {
        let reports = self.reports(subject).iter().filter(|report| self.is_current(report));
        let step =
            reports.filter_map(|report| report.step.or(report.retry_status.as_ref().map(|it| it.failure.op))).next();
        match (step, source) {
            (Some(op), _) => op.to_string(),
            (None, Some(source)) => format!("waiting for {}", self.title(source)),
            (None, None) => "waiting for its turn".to_owned(),
        }
    }
}
