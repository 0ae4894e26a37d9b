//! All that a node has to do with one volume or snapshot. It takes one step at a time.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::Machine;
use super::consumer::Consumer;
use super::dispatch::Queue;
use super::errands::Run;
use super::mounts::{Growth, Level, Mounts};
use super::pauses::{Pause, Pauses};
use super::plugin::Plugin;
use super::step::Step;
use crate::model::{
    AttachmentState, Effect, Feature, Id, Leniency, Life, Name, Op, PluginCall, Report, Snapshot, Volume,
};

/// An assignment is the record itself: whatever in it names this node is this node's to do.
#[derive(Clone)]
pub enum Subject {
    Volume(Arc<Volume>),
    Snapshot(Arc<Snapshot>),
}

impl Subject {
    pub fn life(&self) -> &Life {
        match self {
            Self::Volume(volume) => &volume.life,
            Self::Snapshot(snapshot) => &snapshot.life,
        }
    }
}

/// What a site's decisions depend on, besides itself.
pub struct Surroundings<'a> {
    pub machine: &'a Machine,
    pub plugin: Option<&'a Plugin>,
    pub consumers: &'a BTreeMap<Name, Consumer>,
}

pub struct Site {
    pub id: Id,
    pub subject: Option<Subject>,
    pub mounts: Option<Mounts>,
    pub runs: Vec<Run>,
    pub queries: VecDeque<(u64, PluginCall)>,
    pub pauses: Pauses<Step>,
    pub busy: Option<(Step, Op)>,
    pub queued: Option<Queue>,
    /// Its last step succeeded.
    pub advancing: bool,
    /// The serial of the node expansion that is done here.
    pub expanded: Option<Id>,
    /// The records say that the volume was up here, and this node remembers nothing of it.
    pub forgotten: bool,
    pub report: Option<Arc<Report>>,
}

impl Site {
    pub fn new(id: Id) -> Self {
        Self {
            id,
            subject: None,
            mounts: None,
            runs: Vec::new(),
            queries: VecDeque::new(),
            pauses: Pauses::default(),
            busy: None,
            queued: None,
            advancing: false,
            expanded: None,
            forgotten: false,
            report: None,
        }
    }

    pub fn volume(&self) -> Option<&Volume> {
        match &self.subject {
            Some(Subject::Volume(volume)) => Some(volume),
            _ => None,
        }
    }

    pub fn plugin(&self) -> Option<&Name> {
        match &self.subject {
            Some(Subject::Volume(volume)) => Some(&volume.spec.plugin),
            Some(Subject::Snapshot(snapshot)) => Some(&snapshot.plugin),
            None => self.mounts.as_ref().map(|it| &it.plugin).or(self.queries.front().map(|(_, call)| &call.plugin)),
        }
    }

    /// Its kind and name, for the log.
    pub fn title(&self) -> (&'static str, String) {
        match (&self.subject, &self.mounts) {
            (Some(Subject::Snapshot(snapshot)), _) => ("snapshot", snapshot.name.to_string()),
            (Some(Subject::Volume(volume)), _) => ("volume", volume.name.to_string()),
            (None, Some(mounts)) => ("volume", mounts.name.to_string()),
            (None, None) => ("volume", self.id.to_string()),
        }
    }

    pub fn is_mounted_for(&self, consumer: &Name) -> bool {
        self.mounts.as_ref().and_then(|mounts| mounts.holder(consumer)).is_some_and(|holder| holder.is_mounted())
    }

    /// `inherited` records were there before this agent was, so an earlier one may have acted on them.
    /// True if a user has asked for another try.
    pub fn assign(&mut self, subject: Option<Subject>, node: &Name, inherited: bool) -> bool {
        let retries = |subject: &Option<Subject>| subject.as_ref().map(|subject| subject.life().retries);
        let again = retries(&self.subject).zip(retries(&subject)).is_some_and(|(old, new)| old != new);
        if let (Some(Subject::Volume(old)), Some(Subject::Volume(new)), Some(mounts)) =
            (&self.subject, &subject, &mut self.mounts)
        {
            for holder in mounts.holders.iter_mut().filter(|holder| holder.lost.is_some()) {
                let repairs = |volume: &Volume| {
                    let claim = volume.claims_on(node).find(|claim| claim.consumer == holder.bind.consumer);
                    (volume.life.repairs(), claim.map(|claim| claim.repairs))
                };
                if repairs(old) != repairs(new) {
                    holder.lost_until_stored = holder.lost.take();
                    holder.repair = true;
                }
            }
        }
        let orders = subject.iter().flat_map(|subject| &subject.life().orders);
        for order in orders.filter(|order| order.sender == *node) {
            if !self.runs.iter().any(|run| run.order == order.id) {
                let effect = if inherited { Effect::Unknown } else { Effect::None };
                self.runs.push(Run { order: order.id, effect, reply: None });
            }
        }
        self.subject = subject;
        let state = self.volume().and_then(|volume| volume.attachment(node)).map(|attachment| attachment.state);
        let is_leaving = state == Some(AttachmentState::PendingNodeUnpublish);
        self.forgotten = is_leaving && (self.forgotten || (inherited && self.mounts.is_none()));
        again
    }

    /// From when a step may be taken. `None` if it was refused for good.
    pub fn due(&self, step: &Step) -> Option<Duration> {
        let own = self.pauses.get(step).map_or(Some(Duration::ZERO), Pause::end)?;
        // What a look at the target finds would be stale by the end of the expansion's pause.
        if matches!(step, Step::Inspect(_)) { Some(own.max(self.due(&Step::NodeExpand)?)) } else { Some(own) }
    }

    pub fn wake(&mut self) {
        self.pauses.cut_short();
        let Some(mounts) = &mut self.mounts else { return };
        mounts.restaged = false;
    }

    pub fn plan(&mut self, machine: &Machine, plugin: Option<&Plugin>) -> Growth {
        let volume = match &self.subject {
            Some(Subject::Volume(volume)) => Some(&**volume),
            _ => None,
        };
        let attachment = volume.and_then(|volume| volume.attachment(&machine.name));
        if let Some(volume) =
            volume.filter(|volume| attachment.is_some() || volume.claims_on(&machine.name).next().is_some())
        {
            self.mounts.get_or_insert_with(|| Mounts::new(volume.name.clone(), volume.spec.plugin.clone()));
        }
        let Some(mounts) = &mut self.mounts else { return Growth::Same };
        let mut growth = Growth::Same;
        // A node that has lost its state still owes the teardown, at the paths that it would have used.
        if let (true, Some(volume), Some(attachment), Some(plugin)) = (self.forgotten, volume, attachment, plugin)
            && plugin.node_has(Feature::Stage).is_some()
        {
            let targets =
                volume.claims_on(&machine.name).map(|claim| volume.spec.read_only_target(claim.want.read_only));
            growth = mounts.add_paths(volume, attachment, plugin, &targets.collect::<Vec<_>>(), Level::Unknown);
            self.forgotten = false;
        }
        let had_plugin_paths = mounts.has_plugin_paths();
        growth = growth.max(mounts.plan(volume, machine, plugin, self.busy.as_ref().map(|(step, _)| step)));
        // The end of a teardown is stored before it is reported, so that a restart does not begin it again.
        let has_ended = (had_plugin_paths && !mounts.has_plugin_paths()) || !mounts.is_recorded();
        if growth == Growth::Shrunk && has_ended { Growth::Grown } else { growth }
    }

    /// The record could not be stored, so the repairs that it asked for are off.
    pub fn cancel_repairs(&mut self) {
        for holder in self.mounts.iter_mut().flat_map(|mounts| &mut mounts.holders) {
            if let Some(lost) = holder.lost_until_stored.take() {
                holder.lost = Some(lost);
                holder.repair = false;
            }
        }
    }

    /// The record is durable. True if that allows something new.
    pub fn confirm(&mut self, node: &Name) -> bool {
        for holder in self.mounts.iter_mut().flat_map(|mounts| &mut mounts.holders) {
            holder.lost_until_stored = None;
        }
        let attachment = self.volume().and_then(|volume| volume.attachment(node));
        let abandons = attachment.is_some_and(|attachment| attachment.leniency == Leniency::Abandon);
        self.mounts.as_mut().is_some_and(|mounts| !std::mem::replace(&mut mounts.may_abandon, abandons) && abandons)
    }

    /// Forgets what the record no longer names. True if nothing is left.
    pub fn prune(&mut self) -> bool {
        let orders = self.subject.as_ref().map_or(&[][..], |subject| &subject.life().orders);
        self.runs.retain(|run| orders.iter().any(|order| order.id == run.order));
        self.runs.shrink_to_fit();
        let is_empty =
            self.mounts.as_ref().is_none_or(|mounts| !mounts.has_plugin_paths() && mounts.holders.is_empty());
        is_empty && self.subject.is_none() && self.queries.is_empty() && self.busy.is_none() && self.report.is_none()
    }
}
