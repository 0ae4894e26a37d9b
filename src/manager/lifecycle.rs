//! The rules of creation and removal that volumes and snapshots share.

use std::fmt::Display;

use super::catalog::Catalog;
use super::reasons::{Refusal, Title};
use crate::model::{Cause, Code, Effect, Failure, Lifecycle, Op, Phase, RecordId, RetryStatus};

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

/// The failure of a call that berth itself refuses to send.
pub fn refused_locally(op: Op, reason: &impl Display) -> RetryStatus {
    RetryStatus::at_once(Failure::new(op, Code::FailedPrecondition, Cause::Local, reason.to_string()))
}

pub fn check_no_dependents(catalog: &Catalog, id: RecordId) -> Result<(), Refusal> {
    let dependents: Vec<Title> = catalog.dependents(id).map(|id| catalog.title(id)).collect();
    if dependents.is_empty() { Ok(()) } else { Err(Refusal::IsSourceOf(catalog.title(id), dependents)) }
}
