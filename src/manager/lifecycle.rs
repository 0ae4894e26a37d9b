//! The rules of creation and removal that volumes and snapshots share.

use std::fmt::Display;
use std::sync::Arc;

use super::catalog::Catalog;
use super::reasons::{Refusal, Title};
use crate::model::{
    Cause, Claim, Code, Effect, Failure, Lifecycle, Op, Phase, RecordId, RetryStatus, Temporary, Volume,
};

/// Whether a create has been sent or may yet be, so that the plugin may have what it asks for.
pub fn create_is_open(lifecycle: &Lifecycle) -> bool {
    lifecycle.maybe_created || !lifecycle.controller_ops.is_empty()
}

/// Whether the plugin may have carried out a call that has not succeeded.
pub fn may_have_happened(effect: Effect) -> bool {
    matches!(effect, Effect::Unknown | Effect::Done)
}

pub fn handle_created(lifecycle: &mut Lifecycle) {
    if lifecycle.phase != Phase::Deleting {
        lifecycle.phase = Phase::Ready;
        lifecycle.failure = None;
    }
}

pub fn handle_failed_create(lifecycle: &mut Lifecycle, effect: Effect, refusal: Option<RetryStatus>) {
    lifecycle.maybe_created |= may_have_happened(effect);
    if let Some(refusal) = refusal {
        fail(lifecycle, refusal);
    }
}

pub fn fail(lifecycle: &mut Lifecycle, why: RetryStatus) {
    if lifecycle.phase == Phase::Creating {
        lifecycle.phase = Phase::Failed;
        lifecycle.failure = Some(Box::new(why));
    }
}

pub fn begin_deletion(lifecycle: &mut Lifecycle) {
    lifecycle.phase = Phase::Deleting;
    lifecycle.failure = None;
}

/// The failure of a call that berth itself refuses to send.
pub fn refused_locally(op: Op, reason: &impl Display) -> RetryStatus {
    RetryStatus::at_once(Failure::new(op, Code::FailedPrecondition, Cause::Local, reason.to_string()))
}

/// Refuses a volume that is berth's own, or whose storage is about to be swapped.
pub fn check_steady(catalog: &Catalog, volume: &Volume) -> Result<(), Refusal> {
    match (volume.temporary, volume.restore.and_then(|restore| catalog.volume(restore.copy))) {
        (Some(temporary), _) => Err(Refusal::Temporary(volume.name.clone(), temporary)),
        (_, Some(copy)) => Err(Refusal::BeingRestored(volume.name.clone(), copy.name.clone())),
        (None, None) => Ok(()),
    }
}

/// The volumes that a snapshot is read through. It is deleted only after them.
pub fn readers(catalog: &Catalog, id: RecordId) -> impl Iterator<Item = &Arc<Volume>> {
    let dependents = catalog.dependents(id).filter_map(|id| catalog.volume(id));
    dependents.filter(|volume| volume.temporary == Some(Temporary::Reader))
}

/// A reader whose claim has ended is no hindrance.
pub fn check_no_dependents(catalog: &Catalog, id: RecordId) -> Result<(), Refusal> {
    let claims: Vec<Claim> = readers(catalog, id).flat_map(|reader| &reader.claims).cloned().collect();
    if !claims.is_empty() {
        return Err(Refusal::BeingRead(catalog.title(id), claims));
    }
    let is_leaving =
        |other: &RecordId| readers(catalog, id).any(|it| it.id == *other && it.lifecycle.phase == Phase::Deleting);
    let dependents: Vec<Title> =
        catalog.dependents(id).filter(|id| !is_leaving(id)).map(|id| catalog.title(id)).collect();
    if dependents.is_empty() { Ok(()) } else { Err(Refusal::IsSourceOf(catalog.title(id), dependents)) }
}
