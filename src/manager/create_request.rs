//! What berth adds to a volume's create call: Kubernetes' names, and the nodes' topologies. It is settled before the
//! first call and stored, so that every repeat is the same.

use super::capabilities::{self, Profile};
use super::catalog::Catalog;
use super::lifecycle;
use super::reasons::Refusal;
use crate::limits;
use crate::model::{DEFAULT_NAMESPACE, Feature, Map, VOLUME_METADATA, Volume, VolumeSpec};

/// False while it must wait for a node to say where it is.
pub fn settle(catalog: &Catalog, volume: &mut Volume, profile: Profile) -> Result<bool, Refusal> {
    let spec = &volume.spec;
    let mut sent =
        VolumeSpec { origin: spec.origin.clone(), mount: spec.mount.clone(), ..volume.spec_as_first_asked() };
    if !spec.is_registered() {
        if spec.names_topology() {
            sent.topology_preferred = spec.usable_preferred();
        } else if profile.plugin.has(Feature::Topology) {
            let Some(places) = node_topologies(catalog, volume) else { return Ok(false) };
            sent.topology_required = places.clone();
            sent.topology_preferred = places;
        }
        let is_templated =
            [&spec.params, &spec.mutable_params].into_iter().any(|it| VOLUME_METADATA.are_referred_to(it));
        if is_templated || capabilities::wants_metadata(catalog, &spec.plugin) {
            let namespace = spec.namespace.as_deref().unwrap_or(DEFAULT_NAMESPACE);
            VOLUME_METADATA.add(&mut sent.params, volume.name.as_str(), namespace, &volume.lifecycle.csi_name);
            check_place_is_free(catalog, volume, &sent.params)?;
        }
    }
    volume.first_spec = (sent != volume.spec).then(|| Box::new(sent));
    Ok(true)
}

/// Of the nodes that have the plugin, the asking node's first. `None` while the only ones that may have any are not
/// ready.
fn node_topologies(catalog: &Catalog, volume: &Volume) -> Option<Vec<Map>> {
    let (plugin, home) = (&volume.spec.plugin, volume.lifecycle.home.as_ref());
    let mut instances: Vec<_> = capabilities::instances(catalog, plugin, home).collect();
    instances.sort_by_key(|(node, _)| Some(*node) != volume.asked_on.as_ref());
    let mut places: Vec<Map> = Vec::new();
    for service in instances.iter().filter_map(|(_, info)| info.node.as_ref()) {
        if !service.topology.is_empty() && !places.contains(&service.topology) && places.len() < limits::TOPOLOGIES {
            places.push(service.topology.clone());
        }
    }
    let mut statuses = catalog.presences().filter_map(|presence| presence.plugins.get(plugin));
    let may_come = home.is_none() && statuses.any(|status| status.plugin_info.is_none());
    (!places.is_empty() || !may_come).then_some(places)
}

/// A volume keeps the directory that a template gave it when its name changes. A new one of its old name would be
/// given the same, under another id, and deleting either would delete both.
fn check_place_is_free(catalog: &Catalog, volume: &Volume, sent: &Map) -> Result<(), Refusal> {
    let Some(name) = VOLUME_METADATA.name_in(sent).filter(|_| VOLUME_METADATA.is_placed_by_name(sent)) else {
        return Ok(());
    };
    let may_exist = |other: &Volume| other.provision.is_some() || lifecycle::create_is_open(&other.lifecycle);
    let mut namesakes = catalog.volumes_placed_by_name(name);
    match namesakes
        .find(|other| volume.is_neighbour(other) && other.spec.params == volume.spec.params && may_exist(other))
    {
        Some(other) => Err(Refusal::TemplateTaken(other.name.clone())),
        None => Ok(()),
    }
}

/// An earlier release sent templates without their names, so that some plugins put all such volumes in one directory.
pub fn check_data_is_its_own(catalog: &Catalog, volume: &Volume) -> Result<(), Refusal> {
    let context = volume.provision.as_ref().map(|provision| &provision.context);
    if !context.is_some_and(|context| VOLUME_METADATA.is_unfilled_in(&context.to_map())) {
        return Ok(());
    }
    let shares = |other: &Volume| other.provision.as_ref().map(|provision| &provision.context) == context;
    match catalog.volumes_after("").find(|other| volume.is_neighbour(other) && shares(other)) {
        Some(other) => Err(Refusal::SharesDirectory(volume.name.clone(), other.name.clone())),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::manager::fixtures::{Rig, name, spec};
    use crate::model::{Change, Features, Record, Request};
    use std::sync::Arc;

    fn zone(name: &str) -> Map {
        Map::from([("zone".into(), name.into())])
    }

    #[test]
    fn the_asking_nodes_topology_comes_first() {
        let mut rig = Rig::new();
        for node in ["a", "b"] {
            let mut presence = Arc::clone(rig.catalog().presence(&name(node)).unwrap());
            let status = Arc::make_mut(&mut presence).plugins.get_mut(&name("san")).unwrap();
            let info = Arc::make_mut(status.plugin_info.as_mut().unwrap());
            info.plugin = Features::from_iter([Feature::ControllerService, Feature::Topology]);
            info.node.as_mut().unwrap().topology = zone(node);
            rig.manager.observe(Change::Put(Record::Presence(presence)));
        }
        let request = Request::CreateVolume { name: name("db"), spec: Box::new(spec()) };
        rig.manager.handle_request(&name("b"), request).unwrap();
        rig.settle();
        let volume = rig.volume("db");
        let sent = volume.spec_at_creation();
        assert_eq!([&sent.topology_required, &sent.topology_preferred], [&[zone("b"), zone("a")]; 2]);
        assert_eq!(volume.spec, spec());
    }

    #[test]
    fn a_directory_that_a_renamed_volume_has_is_given_to_no_other() {
        let mut rig = Rig::new();
        let templated = VolumeSpec { params: Map::from([("subDir".into(), "${pvc.metadata.name}".into())]), ..spec() };
        rig.create("db", templated.clone());
        let renamed = Volume { name: name("old"), ..rig.volume("db") };
        rig.manager.observe(Change::Put(Record::Volume(Arc::new(renamed))));
        rig.request(Request::CreateVolume { name: name("db"), spec: Box::new(templated) }).unwrap();
        assert!(rig.catalog().volume_named(&name("db")).is_none());
    }
}
