//! The controller calls that this node is ordered to send.

use super::Machine;
use super::site::{Site, Subject, Surroundings};
use super::tasks::{handle, plugin_call};
use crate::model::{
    Call, Capability, Code, Effect, Errand, Failure, Feature, Id, Leniency, MountOptions, Name, Order, Origin,
    PluginCall, Reply, Sharing, SizeRange, Snapshot, Volume,
};

/// What has come of an order so far.
pub struct Run {
    pub order: Id,
    /// Of all tries together: a later refusal does not erase an unknown outcome.
    pub effect: Effect,
    pub reply: Option<Reply>,
}

impl Site {
    pub fn orders<'a>(&'a self, node: &'a Name) -> impl Iterator<Item = (&'a Order, &'a Run)> {
        let orders =
            self.subject.iter().flat_map(|subject| &subject.life().orders).filter(move |it| it.sender == *node);
        orders.filter_map(|order| Some((order, self.runs.iter().find(|run| run.order == order.id)?)))
    }

    pub fn open_orders<'a>(&'a self, machine: &'a Machine) -> impl Iterator<Item = &'a Order> {
        let is_open =
            |(order, run): &(&Order, &Run)| !order.withdrawn && !run.reply.as_ref().is_some_and(Reply::is_final);
        self.orders(&machine.name).filter(is_open).filter(|_| machine.fence.is_none()).map(|(order, _)| order)
    }

    pub fn errand(&self, order: Id) -> Option<&Errand> {
        self.subject.as_ref()?.life().orders.iter().find(|it| it.id == order).map(|order| &order.errand)
    }

    /// The volumes that an order reads besides its own, on which no other call may run meanwhile.
    pub fn sources(&self, order: Id) -> Vec<Id> {
        match (&self.subject, self.errand(order)) {
            (Some(Subject::Snapshot(snapshot)), Some(Errand::Create)) => {
                snapshot.members.iter().map(|it| it.volume).collect()
            }
            (Some(Subject::Volume(volume)), Some(Errand::Create))
                if matches!(volume.spec.origin, Origin::Volume(_)) =>
            {
                volume.parent.into_iter().collect()
            }
            _ => Vec::new(),
        }
    }

    /// `None` unless this node's controller is ready and advertises the call.
    pub fn order_call(&self, order: Id, around: &Surroundings) -> Option<PluginCall> {
        let (plugin, errand) = (around.plugin?, self.errand(order)?);
        plugin.facts()?.controller?;
        match self.subject.as_ref()? {
            Subject::Volume(volume) => {
                let (feature, call) = volume_call(volume, errand, plugin.controls(Feature::AttachReadOnly))?;
                let is_advertised = feature.is_none_or(|feature| plugin.controls(feature));
                is_advertised.then(|| plugin_call(&volume.spec.plugin, Some(volume), call))
            }
            Subject::Snapshot(snapshot) => Some(PluginCall {
                plugin: snapshot.plugin.clone(),
                call: snapshot_call(snapshot, errand).filter(|_| plugin.controls(snapshot.feature()))?,
                secrets: snapshot.secrets.clone(),
                mount: MountOptions::default(),
                send_by: None,
            }),
        }
    }

    /// Whether a failed detach counts as done: nothing was ever attached, or the operator says that nothing is.
    pub fn is_excused_detach(&self, order: Id, failure: &Failure) -> bool {
        let Some(Errand::Detach(node)) = self.errand(order) else { return false };
        let attachment = self.volume().and_then(|volume| volume.attachment(node));
        attachment.is_some_and(|it| is_excused(failure, it.attach == Effect::Refused, it.leniency))
    }
}

pub fn is_excused(failure: &Failure, only_ever_refused: bool, leniency: Leniency) -> bool {
    let is_missing = failure.code == Code::NotFound && leniency >= Leniency::AssumeGone;
    failure.effect() == Effect::Refused && (only_ever_refused || is_missing)
}

fn volume_call(volume: &Volume, errand: &Errand, attaches_read_only: bool) -> Option<(Option<Feature>, Call)> {
    let id = || volume.external_id().cloned();
    let csi_node = |node| volume.attachment(node)?.csi_node.clone();
    let (feature, call) = match errand {
        Errand::Create => return Some(creation(volume)),
        Errand::Delete => (Feature::CreateVolume, Call::DeleteVolume { id: id()? }),
        Errand::Attach(node) => {
            // One attachment serves all of a node's claims, those to come too.
            let read_only = attaches_read_only && volume.spec.sharing == Sharing::ReadOnly;
            (Feature::Attach, Call::Attach { volume: handle(volume)?, node: csi_node(node)?, read_only })
        }
        Errand::Detach(node) => (Feature::Attach, Call::Detach { id: id()?, node: csi_node(node)? }),
        Errand::Expand(wish) => {
            let size = volume.expansion.as_ref().filter(|it| it.id == *wish)?.value;
            (Feature::Expand, Call::Expand { volume: handle(volume)?, size })
        }
        Errand::Modify(wish) => {
            let params = volume.modification.as_ref().filter(|it| it.id == *wish)?.value.clone();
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
            Call::Validate { id: external_id.clone(), context: context.clone(), capabilities, params, mutable_params },
        );
    }
    let call = Call::CreateVolume {
        name: volume.life.csi_name.clone(),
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

fn snapshot_call(snapshot: &Snapshot, errand: &Errand) -> Option<Call> {
    let (name, params) = (snapshot.life.csi_name.clone(), snapshot.params.clone());
    let mut sources = snapshot.members.iter().map(|member| member.source.clone());
    Some(match (errand, snapshot.is_group) {
        (Errand::Create, false) => Call::CreateSnapshot { name, source: sources.next()??, params },
        (Errand::Create, true) => Call::CreateGroupSnapshot { name, sources: sources.collect::<Option<_>>()?, params },
        (_, false) => Call::DeleteSnapshot { id: snapshot.external_id()?.clone() },
        (_, true) => Call::DeleteGroupSnapshot { id: snapshot.external_id()?.clone(), members: snapshot.member_ids() },
    })
}
