//! Gathers what the nodes' looks have found, from their reports.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::reasons::ProblemKind;
use crate::manager::{Catalog, status};
use crate::model::{Claim, ClaimProgress, Concern, Condition, ConsumerFailure, Op, Report, Volume, VolumeHealth};
use crate::node::Node;

/// This node's own is taken first hand, since etcd may be away.
fn reports<'a>(
    catalog: &'a Catalog,
    node: &'a Node,
    volume: &Volume,
) -> impl Iterator<Item = &'a Arc<Report>> + use<'a> {
    let of_others = status::current_reports(catalog, volume.id).filter(|report| report.node != node.machine().name);
    node.report(volume.id).into_iter().chain(of_others)
}

/// What this node knows, unless any node knows worse.
pub fn of_volume(catalog: &Catalog, node: &Node, volume: &Volume) -> VolumeHealth {
    let mut health = node.health().volume(volume.id);
    let abnormal = |report: &Arc<Report>| {
        let dead_mount = report.claims.iter().find_map(|claim| match &claim.progress {
            ClaimProgress::Failed(status) if status.failure.op == Op::CheckMount => {
                Some(status.failure.message.clone())
            }
            _ => None,
        });
        dead_mount.or_else(|| {
            report.concerns.iter().find_map(|concern| match concern {
                Concern::Abnormal(message) | Concern::LookFailed(message) => Some(message.clone()),
                Concern::LookHangs(_) => Some(concern.to_string()),
                Concern::StepHangs(_) | Concern::Full(_) | Concern::NodeIdChanged => None,
            })
        })
    };
    if let Some(message) = reports(catalog, node, volume).find_map(abnormal) {
        health.condition = Some(Condition { abnormal: true, message });
    }
    health
}

pub fn consumer_failure<'a>(
    catalog: &'a Catalog,
    node: &'a Node,
    volume: &Volume,
    claim: &Claim,
) -> Option<&'a ConsumerFailure> {
    reports(catalog, node, volume).find_map(|report| report.claim(claim.serial))?.failure.as_deref()
}

pub fn problems<'a>(catalog: &'a Catalog, node: &'a Node) -> impl Iterator<Item = ProblemKind<'a>> {
    let in_use = move || catalog.unfinished().filter_map(move |id| catalog.volume(id));
    let of_volumes = in_use().flat_map(move |volume| {
        reports(catalog, node, volume).flat_map(move |report| {
            let on = Some(&report.node).filter(|_| catalog.is_clustered());
            report.concerns.iter().map(move |concern| ProblemKind::Concern { volume, on, concern })
        })
    });
    // Each of a consumer's claims tells the same story.
    let mut told = BTreeSet::new();
    let claims = in_use().flat_map(|volume| volume.claims.iter().map(move |claim| (volume, claim)));
    let of_consumers = claims.filter_map(move |(volume, claim)| {
        let failure = consumer_failure(catalog, node, volume, claim)?;
        told.insert((&claim.consumer, &claim.node)).then_some(ProblemKind::ConsumerFails(&volume.name, claim, failure))
    });
    of_volumes.chain(of_consumers)
}
