//! Expansion and modification: changes that stay pending in the record until the plugin has made them.

use super::capabilities::{self, Profile};
use super::catalog::Catalog;
use super::controller_ops::{OpResult, WantedOp};
use super::journal::Journal;
use super::lifecycle;
use super::reasons::{self, Dropped, Note, Purpose, Refusal};
use crate::model::{
    Accepted, AttachmentState, Claim, Feature, Goal, Intent, Map, NodeExpansion, OpKind, PendingChange, Phase, Reply,
    Serial, SizeRange, Unknown, Volume, VolumeName, check_map,
};

pub fn expand(journal: &mut Journal, name: VolumeName, size: SizeRange) -> Result<Accepted, Refusal> {
    let mut volume = changeable(journal.catalog(), &name)?;
    let id = volume.id;
    let granted = |change| {
        Ok(reasons::awaiting(Goal::Granted { volume: id, pending: change, size: size.min, params: Map::new() }))
    };
    if let Some(change) = volume.expansion.as_ref().filter(|change| change.value == size) {
        return granted(change.id);
    }
    let present = volume.assured_size();
    // A plugin may round up, and the same command must then still succeed a second time.
    if size.min < present && size.min != volume.spec.size.min {
        return Err(Refusal::Shrinks { name, present, wanted: size.min });
    }
    let grows = size.min > present;
    if let Some(profile) =
        capabilities::profile_for(journal.catalog(), &volume.spec.plugin, &volume.lifecycle).filter(|_| grows)
    {
        check_expansion(&volume, profile)?;
    }
    if !grows && volume.is_undersized() {
        volume.amend_spec().size = size;
    }
    if let Some(earlier) = volume.expansion.take() {
        journal.notify(earlier.id, &Dropped::ExpansionReplaced(name.clone()));
    }
    volume.expansion = grows.then(|| new_change(journal, size));
    let change = volume.expansion.as_ref().map(|change| change.id);
    let change = change.or(volume.node_expansion.as_ref().map(|owed| owed.serial));
    journal.put_volume(volume);
    match change {
        Some(change) => granted(change),
        None => Ok(reasons::nothing_to_do(Note::LargeEnough(name, present))),
    }
}

/// Grows a volume that has come out smaller than was asked. If that is refused, it stays listed as a problem.
pub fn make_up_shortfall(journal: &mut Journal, volume: &mut Volume) {
    if volume.is_undersized() && volume.expansion.is_none() {
        volume.expansion = Some(new_change(journal, volume.spec.size));
    }
}

/// Whether an expansion would be accepted now.
pub fn can_expand(catalog: &Catalog, volume: &Volume) -> bool {
    let profile = capabilities::profile_for(catalog, &volume.spec.plugin, &volume.lifecycle);
    profile.is_some_and(|profile| check_expansion(volume, profile).is_ok())
}

pub fn modify(journal: &mut Journal, name: VolumeName, params: Map) -> Result<Accepted, Refusal> {
    let mut volume = changeable(journal.catalog(), &name)?;
    if let Some(profile) = capabilities::profile_for(journal.catalog(), &volume.spec.plugin, &volume.lifecycle) {
        check_modification(&volume, profile)?;
    }
    let mut asked = volume.modification.as_ref().map(|change| change.value.clone()).unwrap_or_default();
    asked.extend(params);
    let all = volume.spec.mutable_params.clone().into_iter().chain(asked.clone()).collect();
    check_map("mutable parameters", &all).map_err(Refusal::Invalid)?;
    if asked.is_empty() {
        return Err(Refusal::NoMutableParams);
    }
    let change = match volume.modification.take() {
        Some(same) if same.value == asked => same,
        Some(earlier) => {
            journal.notify(earlier.id, &Dropped::ModificationReplaced(name));
            new_change(journal, asked)
        }
        None => new_change(journal, asked),
    };
    let goal = Goal::Granted { volume: volume.id, pending: change.id, size: 0, params: change.value.clone() };
    volume.modification = Some(change);
    journal.put_volume(volume);
    Ok(reasons::awaiting(goal))
}

fn changeable(catalog: &Catalog, name: &VolumeName) -> Result<Volume, Refusal> {
    let volume = catalog.copy_of(name).ok_or_else(|| Refusal::NoSuchVolume(name.clone()))?;
    lifecycle::check_steady(catalog, &volume)?;
    match volume.lifecycle.phase {
        Phase::Creating | Phase::Ready => Ok(volume),
        phase => Err(Refusal::Unchangeable(name.clone(), phase)),
    }
}

pub fn new_change<T>(journal: &mut Journal, value: T) -> Box<PendingChange<T>> {
    Box::new(PendingChange { id: journal.new_id(), value, unknown: Unknown::new() })
}

pub fn handle_result(journal: &mut Journal, volume: &mut Volume, result: OpResult) {
    let (OpKind::Expand(id) | OpKind::Modify(id)) = result.kind else { return };
    if let Some(retry_status) = result.refusal {
        return drop_change(journal, volume, id, Refusal::CallFailed(retry_status.failure));
    }
    match result.reply {
        Some(Reply::Expanded { size, needs_node }) => {
            // Even an expansion that was called off has grown the volume, and left the node its half to do.
            let asked = volume.expansion.take_if(|change| change.id == id).map(|change| change.value);
            let met = asked.filter(|asked| size == 0 || size >= asked.min);
            let reached = met.unwrap_or(SizeRange { min: size, max: 0 });
            record_size(volume, reached.min.max(size));
            if let Some(asked) = asked {
                volume.amend_spec().size = asked;
            }
            if needs_node || volume.node_expansion.is_some() {
                owe_node_expansion(volume, id, reached);
            }
        }
        Some(_) => {
            if let Some(change) = volume.modification.take_if(|change| change.id == id) {
                volume.amend_spec().mutable_params.extend(change.value);
            }
        }
        None => {}
    }
}

pub fn reconcile(journal: &mut Journal, volume: &mut Volume, profile: Option<Profile>, wanted: &mut Vec<WantedOp>) {
    let phase = volume.lifecycle.phase;
    let check = |volume: &Volume, check: fn(&Volume, Profile) -> Result<(), Refusal>| match phase {
        Phase::Failed | Phase::Deleting => Err(Refusal::WrongPhase(phase)),
        Phase::Creating | Phase::Ready => profile.map_or(Ok(()), |profile| check(volume, profile)),
    };
    if let Some(id) = volume.modification.as_ref().map(|change| change.id) {
        match check(volume, check_modification) {
            Ok(()) if phase == Phase::Ready => wanted.push((OpKind::Modify(id), Some(Feature::Modify))),
            Ok(()) => {}
            Err(refusal) => drop_change(journal, volume, id, refusal),
        }
    }
    if let Some((id, size)) = volume.expansion.as_ref().map(|change| (change.id, change.value)) {
        match (check(volume, check_expansion), profile) {
            (Err(refusal), _) => drop_change(journal, volume, id, refusal),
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
    reconcile_node_expansion(journal.catalog(), volume);
}

/// The node expansion is done once every node that has the volume up reports it, and there is such a node.
fn reconcile_node_expansion(catalog: &Catalog, volume: &mut Volume) {
    let Some(owed) = &volume.node_expansion else { return };
    let has_expanded =
        |node| catalog.report(volume.id, node).is_some_and(|report| report.expanded == Some(owed.serial));
    let mut up = volume.attachments.iter().filter(|up| up.state == AttachmentState::Published).peekable();
    if up.peek().is_some() && up.all(|attachment| has_expanded(&attachment.node)) {
        record_size(volume, owed.size.min);
        volume.node_expansion = None;
    }
}

fn drop_change(journal: &mut Journal, volume: &mut Volume, id: Serial, reason: Refusal) {
    if volume.expansion.take_if(|change| change.id == id).is_some() {
        if let Some(step) = volume.growth_step.as_mut().filter(|step| step.change == id) {
            step.refusal = Some(reason.to_string());
            step.retries = volume.lifecycle.retries;
        }
        journal.notify(id, &Dropped::NotExpanded(volume.name.clone(), reason));
    } else if volume.modification.take_if(|change| change.id == id).is_some() {
        journal.notify(id, &Dropped::NotModified(volume.name.clone(), reason));
    }
}

fn check_modification(volume: &Volume, profile: Profile) -> Result<(), Refusal> {
    profile.require(&volume.spec.plugin, Feature::Modify, Purpose::Modify)
}

fn check_expansion(volume: &Volume, profile: Profile) -> Result<(), Refusal> {
    let plugin = &volume.spec.plugin;
    if !profile.controls(Feature::Expand) && !profile.node_has(Feature::Expand) {
        return Err(Refusal::PluginLacks(plugin.clone(), Feature::Expand, Purpose::Expand));
    }
    // Claims that came after the change have no attachment, and wait for it.
    let is_up = |node| volume.expansion.is_none() || volume.attachment(node).is_some();
    let holders = volume.claims.iter().filter(|claim| claim.intent != Intent::Release && is_up(&claim.node));
    let holders: Vec<Claim> = holders.cloned().collect();
    if holders.is_empty() || !profile.expands_offline_only() {
        return Ok(());
    }
    Err(Refusal::ExpandsOfflineOnly(plugin.clone(), volume.name.clone(), holders))
}

fn record_size(volume: &mut Volume, size: u64) {
    if let Some(provision) = &mut volume.provision {
        provision.size = provision.size.max(size);
    }
}

fn owe_node_expansion(volume: &mut Volume, serial: Serial, size: SizeRange) {
    if volume.node_expansion.as_ref().is_none_or(|owed| owed.size.min <= size.min) {
        volume.node_expansion = Some(Box::new(NodeExpansion { serial, size, unknown: Unknown::new() }));
    }
}
