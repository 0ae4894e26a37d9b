//! Expansion and modification: changes that are wished for in the record until the plugin has made them.

use super::controller_ops::{OpResult, Wanted};
use super::profile::Profile;
use super::wording::{holder, lacks, listing, no_such_volume};
use super::{Manager, awaiting, nothing_to_do};
use crate::model::{
    Accepted, AttachmentState, Feature, Goal, Id, Intent, Map, Name, NodeExpansion, OpKind, PendingChange, Phase,
    Refusal, Reply, SizeRange, Unknown, Volume, check_map, format_size,
};

impl Manager {
    pub(super) fn expand(&mut self, name: &Name, size: SizeRange) -> Result<Accepted, Refusal> {
        let mut volume = self.changeable(name)?;
        let id = volume.id;
        let granted = |pending| awaiting(Goal::Granted { volume: id, pending, size: size.min, params: Map::new() });
        if let Some(pending) = volume.expansion.as_ref().filter(|pending| pending.value == size) {
            return granted(pending.id);
        }
        let present = volume.size().max(volume.spec.size.min);
        // A plugin may round up, and the same command must then still succeed a second time.
        if size.min < present && size.min != volume.spec.size.min {
            let (present, wanted) = (format_size(present), format_size(size.min));
            return Err(format!("volume {name} has {present}, and nothing shrinks a volume to {wanted}"));
        }
        let grows = size.min > present;
        if let Some(profile) = self.catalog.profile_for(&volume.spec.plugin, &volume.lifecycle).filter(|_| grows) {
            check_expansion(&volume, profile)?;
        }
        if let Some(earlier) = volume.expansion.take() {
            self.notify(earlier.id, format!("a later expansion of volume {name} took the place of this one"));
        }
        volume.expansion = grows.then(|| self.pending(size));
        let pending = volume.expansion.as_ref().map(|pending| pending.id);
        let pending = pending.or(volume.node_expansion.as_ref().map(|owed| owed.serial));
        self.put_volume(volume);
        match pending {
            Some(pending) => granted(pending),
            None => nothing_to_do(format!("volume {name} has {} already", format_size(present))),
        }
    }

    pub(super) fn modify(&mut self, name: &Name, params: Map) -> Result<Accepted, Refusal> {
        let mut volume = self.changeable(name)?;
        if let Some(profile) = self.catalog.profile_for(&volume.spec.plugin, &volume.lifecycle) {
            check_modification(&volume, profile)?;
        }
        let mut wished = volume.modification.as_ref().map(|pending| pending.value.clone()).unwrap_or_default();
        wished.extend(params);
        let all = volume.spec.mutable_params.clone().into_iter().chain(wished.clone()).collect();
        check_map("mutable parameters", &all).map_err(|invalid| invalid.0)?;
        if wished.is_empty() {
            return Err("a modification needs at least one mutable parameter".into());
        }
        let pending = match volume.modification.take() {
            Some(same) if same.value == wished => same,
            Some(earlier) => {
                self.notify(earlier.id, format!("a later modification of volume {name} took this one over"));
                self.pending(wished)
            }
            None => self.pending(wished),
        };
        let goal = Goal::Granted { volume: volume.id, pending: pending.id, size: 0, params: pending.value.clone() };
        volume.modification = Some(pending);
        self.put_volume(volume);
        awaiting(goal)
    }

    fn changeable(&self, name: &Name) -> Result<Volume, Refusal> {
        let volume = self.editable(name).ok_or_else(|| no_such_volume(name))?;
        match volume.lifecycle.phase {
            Phase::Creating | Phase::Ready => Ok(volume),
            phase => Err(format!("volume {name} is {phase}, so it cannot be changed")),
        }
    }

    fn pending<T>(&mut self, value: T) -> Box<PendingChange<T>> {
        Box::new(PendingChange { id: self.random.id(), value, unknown: Unknown::new() })
    }

    pub(super) fn handle_change_result(&mut self, volume: &mut Volume, op_result: OpResult) {
        let (OpKind::Expand(id) | OpKind::Modify(id)) = op_result.op_kind else { return };
        if let Some(retry_status) = op_result.refusal {
            return self.drop_pending(volume, id, retry_status.failure.to_string());
        }
        match op_result.reply {
            Some(Reply::Expanded { size, needs_node }) => {
                // Even an expansion that was called off has grown the volume, and left the node its half to do.
                let wished = volume.expansion.take_if(|pending| pending.id == id).map(|pending| pending.value);
                let reached = wished.unwrap_or(SizeRange { min: size, max: 0 });
                record_size(volume, if size == 0 { reached.min } else { size });
                if let Some(wished) = wished {
                    volume.amend_spec().size = wished;
                }
                if needs_node || volume.node_expansion.is_some() {
                    owe_node_expansion(volume, id, reached);
                }
            }
            Some(_) => {
                if let Some(pending) = volume.modification.take_if(|pending| pending.id == id) {
                    volume.amend_spec().mutable_params.extend(pending.value);
                }
            }
            None => {}
        }
    }

    pub(super) fn reconcile_pending_changes(
        &mut self,
        volume: &mut Volume,
        profile: Option<Profile>,
        wanted: &mut Vec<Wanted>,
    ) {
        let phase = volume.lifecycle.phase;
        let check = |volume: &Volume, check: fn(&Volume, Profile) -> Result<(), Refusal>| match phase {
            Phase::Failed | Phase::Deleting => Err(format!("it is {phase}")),
            Phase::Creating | Phase::Ready => profile.map_or(Ok(()), |profile| check(volume, profile)),
        };
        if let Some(id) = volume.modification.as_ref().map(|pending| pending.id) {
            match check(volume, check_modification) {
                Ok(()) if phase == Phase::Ready => wanted.push((OpKind::Modify(id), Some(Feature::Modify))),
                Ok(()) => {}
                Err(refusal) => self.drop_pending(volume, id, refusal),
            }
        }
        if let Some((id, size)) = volume.expansion.as_ref().map(|pending| (pending.id, pending.value)) {
            match (check(volume, check_expansion), profile) {
                (Err(refusal), _) => self.drop_pending(volume, id, refusal),
                _ if phase != Phase::Ready => {}
                (_, Some(profile)) if !profile.controls(Feature::Expand) => {
                    volume.expansion = None;
                    volume.amend_spec().size = size;
                    owe_node_expansion(volume, id, size);
                }
                (_, Some(profile)) if profile.expands_offline_only() && !volume.attachments.is_empty() => {}
                _ => wanted.push((OpKind::Expand(id), Some(Feature::Expand))),
            }
        }
        self.reconcile_node_expansion(volume);
    }

    /// The debt is paid once every node that has the volume up has paid it, and there is such a node.
    fn reconcile_node_expansion(&self, volume: &mut Volume) {
        let Some(owed) = &volume.node_expansion else { return };
        let paid =
            |node| self.catalog.report(volume.id, node).is_some_and(|report| report.expanded == Some(owed.serial));
        let mut up = volume.attachments.iter().filter(|up| up.state == AttachmentState::Published).peekable();
        if up.peek().is_some() && up.all(|attachment| paid(&attachment.node)) {
            record_size(volume, owed.size.min);
            volume.node_expansion = None;
        }
    }

    fn drop_pending(&mut self, volume: &mut Volume, id: Id, reason: String) {
        let expansion = volume.expansion.take_if(|pending| pending.id == id);
        let verb = if expansion.is_some() { "expanded" } else { "modified" };
        if expansion.is_some() || volume.modification.take_if(|pending| pending.id == id).is_some() {
            self.notify(id, format!("volume {} was not {verb}: {reason}", volume.name));
        }
    }
}

fn check_modification(volume: &Volume, profile: Profile) -> Result<(), Refusal> {
    profile.require(&volume.spec.plugin, Feature::Modify, "modify a volume")
}

fn check_expansion(volume: &Volume, profile: Profile) -> Result<(), Refusal> {
    let plugin = &volume.spec.plugin;
    if !profile.controls(Feature::Expand) && !profile.node_has(Feature::Expand) {
        return Err(lacks(plugin, Feature::Expand, "expand a volume"));
    }
    // Claims that came after the pending change have no attachment, and wait for it.
    let is_up = |node| volume.expansion.is_none() || volume.attachment(node).is_some();
    let holders = volume.claims.iter().filter(|claim| claim.intent != Intent::Release && is_up(&claim.node));
    match listing(holders.map(holder)) {
        holders if holders.is_empty() || !profile.expands_offline_only() => Ok(()),
        holders => Err(format!(
            "plugin {plugin} expands only OFFLINE, and volume {} is in use by {holders}; unmount or drain it first",
            volume.name
        )),
    }
}

fn record_size(volume: &mut Volume, size: u64) {
    if let Some(provision) = &mut volume.provision {
        provision.size = provision.size.max(size);
    }
}

fn owe_node_expansion(volume: &mut Volume, serial: Id, size: SizeRange) {
    if volume.node_expansion.as_ref().is_none_or(|owed| owed.size.min <= size.min) {
        volume.node_expansion = Some(Box::new(NodeExpansion { serial, size, unknown: Unknown::new() }));
    }
}
