//! Sums up a site for the manager.

use super::holder::Holder;
use super::mounts::Mounts;
use super::site::{Site, Surroundings};
use super::step::{Chore, Step};
use crate::model::{
    AttachmentState, Claim, ClaimProgress, ClaimReport, Feature, Intent, Leniency, Op, OrderProgress, OrderReport,
    Report, Trouble, Volume,
};

impl Site {
    /// `None` if there is no record to report on, and nothing left over from one.
    pub fn sum_up(&self, around: &Surroundings) -> Option<Report> {
        let machine = around.machine;
        if self.subject.is_none() && !self.mounts.as_ref().is_some_and(Mounts::is_recorded) {
            return None;
        }
        let volume = self.volume();
        let claims =
            volume.into_iter().flat_map(|volume| volume.claims_on(&machine.name).map(move |claim| (volume, claim)));
        let attachment = volume.and_then(|volume| volume.attachment(&machine.name));
        let torn_down = attachment.filter(|attachment| {
            attachment.state == AttachmentState::PendingNodeUnpublish
                && (!self.forgotten || attachment.leniency == Leniency::Abandon)
                && !self.mounts.as_ref().is_some_and(Mounts::is_up)
        });
        let cannot_expand = around.plugin.and_then(|plugin| plugin.node_has(Feature::Expand)) == Some(false);
        let owed = volume.and_then(|volume| volume.node_expansion.as_ref()).map(|owed| owed.serial);
        Some(Report {
            node: machine.name.clone(),
            subject: self.id,
            session: machine.session,
            retries: self.subject.as_ref().map_or(0, |subject| subject.life().retries),
            claims: claims.map(|(volume, claim)| self.claim_report(volume, claim, around)).collect::<Box<_>>().into(),
            orders: self.order_reports(around),
            torn_down: torn_down.map(|attachment| attachment.serial),
            expanded: owed.filter(|owed| cannot_expand || self.expanded == Some(*owed)),
            expansion_refused: self.pauses.refusal(&Step::NodeExpand).cloned().map(Box::new),
            trouble: self.trouble(around).cloned().map(Box::new),
            step: self.busy.as_ref().map(|(_, op)| *op).filter(|op| *op != Op::CheckProcess),
        })
    }

    fn claim_report(&self, volume: &Volume, claim: &Claim, around: &Surroundings) -> ClaimReport {
        let holder = self.mounts.as_ref().and_then(|mounts| mounts.holder(&claim.consumer));
        // A writer counts until its own target is unpublished.
        let target_lingers = self.mounts.as_ref().is_some_and(|mounts| {
            let read_only = volume.spec.read_only_target(claim.want.read_only);
            mounts.target(read_only).is_some() && !mounts.is_needed(read_only)
        });
        let progress = match (claim.intent, holder) {
            (Intent::Release, None) if !target_lingers && !self.forgotten => ClaimProgress::Released,
            (Intent::Evict, None) => ClaimProgress::LetGo,
            (intent, Some(holder)) if holder.intent == Some(intent) && intent != Intent::Release => {
                self.holder_progress(holder, around)
            }
            _ => ClaimProgress::Pending,
        };
        ClaimReport { serial: claim.serial, progress, path: holder.map(|holder| holder.bind.path.clone()) }
    }

    fn holder_progress(&self, holder: &Holder, around: &Surroundings) -> ClaimProgress {
        let consumer = &holder.bind.consumer;
        let is_stopped = || around.consumers.get(consumer).is_some_and(|it| it.was_stopped_by_hook());
        let has_ended = holder.command.as_ref().is_some_and(|command| command.ended);
        if has_ended || (holder.intent == Some(Intent::Evict) && (!holder.is_bound() || is_stopped())) {
            return ClaimProgress::LetGo;
        }
        if holder.must_unbind() || holder.unbinding {
            return ClaimProgress::Pending;
        }
        if holder.is_mounted() {
            return ClaimProgress::Mounted;
        }
        let chore = |chore| Step::For(consumer.clone(), chore);
        let needs = [chore(Chore::Cover), Step::Stage, Step::Publish(holder.bind.read_only_target), chore(Chore::Bind)];
        let refusal = || needs.iter().find_map(|step| self.pauses.refusal(step));
        holder
            .lost
            .as_deref()
            .or_else(refusal)
            .map_or(ClaimProgress::Pending, |it| ClaimProgress::Failed(Box::new(it.clone())))
    }

    fn order_reports(&self, around: &Surroundings) -> Vec<OrderReport> {
        let mut reports = Vec::new();
        for (order, run) in self.orders(&around.machine.name) {
            let step = Step::Order(order.id);
            let in_flight = self.busy.as_ref().is_some_and(|(busy, _)| *busy == step);
            let progress = match (&run.reply, self.pauses.refusal(&step)) {
                (Some(reply), _) if reply.is_final() => OrderProgress::Done(reply.clone()),
                _ if order.withdrawn && !in_flight => OrderProgress::Stopped,
                (_, Some(refusal)) => OrderProgress::Refused(refusal.clone()),
                (Some(reply), None) => OrderProgress::Done(reply.clone()),
                (None, None) => continue,
            };
            reports.push(OrderReport { order: order.id, progress, effect: run.effect });
        }
        reports
    }

    fn trouble<'a>(&'a self, around: &Surroundings<'a>) -> Option<&'a Trouble> {
        let holders = || self.mounts.iter().flat_map(|mounts| &mounts.holders);
        let of_hook = || holders().find_map(|holder| around.consumers.get(&holder.bind.consumer)?.trouble());
        self.pauses.troubles().next().or_else(of_hook).or_else(|| holders().find_map(|holder| holder.lost.as_deref()))
    }
}
