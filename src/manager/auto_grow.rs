//! Expands a volume that is full by a quarter, up to its bound, one step at a time.

use super::journal::Journal;
use super::{pending_changes, status};
use crate::model::{Concern, GrowthStep, SizeRange, Unknown, Volume};

/// Most plugins round a size up to this, and would then go beyond the bound.
const GRAIN_BYTES: u64 = 1 << 20;

pub fn reconcile(journal: &mut Journal, volume: &mut Volume) {
    if volume.spec.auto_grow == 0 || volume.expansion.is_some() || volume.node_expansion.is_some() {
        return;
    }
    let concerns = status::current_reports(journal.catalog(), volume.id).flat_map(|report| &report.concerns);
    let totals = concerns.filter_map(|it| if let Concern::Full(full) = it { Some(full.total_bytes) } else { None });
    let Some(total) = totals.min() else {
        // The next time that it is full, the plugin may have room.
        volume.growth_step.take_if(|step| step.refusal.is_some());
        return;
    };
    let may_go_on = volume.growth_step.as_ref().is_none_or(|step| match step.refusal {
        Some(_) => step.retries != volume.lifecycle.retries,
        None => total >= step.awaited_total,
    });
    // A plugin need not tell a volume's size.
    let present = Some(volume.size().max(volume.spec.size.min)).filter(|size| *size > 0).unwrap_or(total);
    let Some(size) = next_size(present, volume.spec.auto_grow).filter(|_| may_go_on) else { return };
    let change = pending_changes::new_change(journal, SizeRange { min: size, max: volume.spec.auto_grow });
    volume.growth_step = Some(Box::new(GrowthStep {
        change: change.id,
        // A filesystem keeps some of the new space for itself.
        awaited_total: total.saturating_add((size - present).div_ceil(2)),
        retries: volume.lifecycle.retries,
        refusal: None,
        unknown: Unknown::new(),
    }));
    volume.expansion = Some(change);
}

fn next_size(present: u64, bound: u64) -> Option<u64> {
    let wanted = present.saturating_add(present / 4).checked_next_multiple_of(GRAIN_BYTES)?;
    Some(wanted.min(bound / GRAIN_BYTES * GRAIN_BYTES)).filter(|size| *size > present)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_volume_grows_by_quarters_in_whole_mebibytes_and_stops_at_its_bound() {
        let sizes = std::iter::successors(Some(1024 << 20), |size| next_size(*size, (2048 << 20) + 5));
        assert_eq!(Vec::from_iter(sizes.map(|size| size >> 20)), [1024, 1280, 1600, 2000, 2048]);
        assert_eq!((next_size(0, u64::MAX), next_size(u64::MAX - 1, u64::MAX)), (None, None));
    }
}
