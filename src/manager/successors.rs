//! Which other node could serve a consumer, if the one that has its volumes gave them up.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::capabilities;
use super::catalog::Catalog;
use super::obstacle::{Obstacle, Rule};
use super::scheduler;
use crate::model::{Feature, Intent, NodeName, Source, Volume};

/// Whether a fence of `node` would let a consumer run that cannot run now.
pub fn exists_for(catalog: &Catalog, node: &NodeName) -> bool {
    let others = || catalog.presences().map(|presence| &presence.name).filter(|other| *other != node);
    let claims = catalog.volumes_on(node).flat_map(|volume| volume.claims_on(node));
    let movable: BTreeSet<_> =
        claims.filter(|claim| claim.movable && claim.intent != Intent::Release).map(|it| &it.consumer).collect();
    let can_move = |consumer| {
        let held = catalog.claims_of(consumer);
        others().any(|other| held.iter().all(|(volume, _)| check(catalog, volume, other).is_ok()))
    };
    let is_on_node = |volume: &Volume| volume.attachment(node).is_some() || volume.claims_on(node).next().is_some();
    let mut waiting = catalog.line(0).map(|queued| &queued.mount_request);
    movable.into_iter().any(can_move)
        || waiting.any(|request| {
            let volumes = || {
                request.mount_specs.iter().flat_map(|wanted| {
                    match (scheduler::named_by(catalog, wanted), &wanted.source) {
                        (None, Source::Group(group)) => {
                            catalog.group_members(group).map(|(member, _)| member).collect()
                        }
                        (named, _) => Vec::from_iter(named),
                    }
                })
            };
            let mut nodes = others().filter(|other| request.node.as_ref().is_none_or(|wanted| wanted == *other));
            volumes().any(|volume| is_on_node(volume))
                && nodes.any(|other| volumes().all(|volume| check(catalog, volume, other).is_ok()))
        })
}

/// Whether `node` could bring the volume up, once nobody else has it.
pub fn check(catalog: &Catalog, volume: &Arc<Volume>, node: &NodeName) -> Result<(), Obstacle> {
    scheduler::check_node(catalog, node)?;
    let (plugin, home) = (&volume.spec.plugin, volume.lifecycle.home.as_ref());
    let needs_attach = volume.attachments.iter().any(|attachment| attachment.csi_node.is_some());
    let can_attach = || capabilities::controllers(catalog, plugin, home, Some(Feature::Attach)).next().is_some();
    let verdict = match home {
        Some(home) if home != node => Err(Rule::Pinned(home.clone())),
        _ if capabilities::instance(catalog, node, plugin).is_none() => Err(Rule::NoPlugin(node.clone())),
        _ if capabilities::node_service(catalog, node, plugin).is_none() || (needs_attach && !can_attach()) => {
            Err(Rule::PluginNotReady(node.clone()))
        }
        _ => scheduler::check_watchdog(catalog, volume, node)
            .and_then(|()| scheduler::check_topology(catalog, volume, node)),
    };
    verdict.map_err(|rule| Obstacle::Volume(Arc::clone(volume), rule))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::manager::fixtures::{Rig, mount_request, name, spec};
    use crate::model::{NodeVerb, Request};

    #[test]
    fn a_fence_helps_only_a_consumer_that_an_active_node_could_run() {
        let mut rig = Rig::new();
        rig.create("db", spec());
        rig.mount("pg", "a", "db").unwrap();
        assert!(!exists_for(rig.catalog(), &name("a")));
        rig.request(Request::Mount { mount_request: mount_request("spare", Some("b"), &["db"]), queue: true }).unwrap();
        assert!(exists_for(rig.catalog(), &name("a")));
        rig.request(Request::Node { name: name("b"), verb: NodeVerb::Drain { force: false } }).unwrap();
        assert!(!exists_for(rig.catalog(), &name("a")));
    }
}
