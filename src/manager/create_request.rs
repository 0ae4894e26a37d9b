//! What berth adds to a volume's create call: Kubernetes' names, and the nodes' topologies. It is settled before the
//! first call and stored, so that every repeat is the same. The guards here keep two volumes out of one directory.

use std::sync::Arc;

use super::capabilities::{self, Profile};
use super::catalog::Catalog;
use super::lifecycle;
use super::reasons::Refusal;
use crate::limits;
use crate::model::{DEFAULT_NAMESPACE, Feature, Map, Origin, VOLUME_METADATA, Volume, VolumeSpec};

/// False while it must wait for a node to say where it is.
pub fn settle(catalog: &Catalog, volume: &mut Volume, profile: Profile) -> Result<bool, Refusal> {
    let spec = &volume.spec;
    let mut sent =
        VolumeSpec { origin: spec.origin.clone(), mount: spec.mount.clone(), ..volume.spec_as_first_asked() };
    if !spec.is_registered() {
        check_copy_has_own_directory(catalog, volume)?;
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
    let has_template = |other: &Volume| VOLUME_METADATA.share_a_template(sent, &other.spec_at_creation().params);
    let mut namesakes = catalog.volumes_placed_by_name(name);
    match namesakes.find(|other| volume.is_neighbour(other) && has_template(other) && may_exist(other)) {
        Some(other) => Err(Refusal::TemplateTaken(other.name.clone())),
        None => Ok(()),
    }
}

/// A copy into a directory that a volume has would overwrite that volume.
fn check_copy_has_own_directory(catalog: &Catalog, volume: &Volume) -> Result<(), Refusal> {
    if volume.spec.origin == Origin::Empty {
        return Ok(());
    }
    other_in_fixed_directory(catalog, volume).map_or(Ok(()), |other| Err(Refusal::TemplateTaken(other.name.clone())))
}

/// Refuses to delete a directory that is another volume's too.
pub fn check_data_is_its_own(catalog: &Catalog, volume: &Volume) -> Result<(), Refusal> {
    if volume.lifecycle.forget || !may_exist(volume) {
        return Ok(());
    }
    match other_in_fixed_directory(catalog, volume).or_else(|| other_in_unfilled_directory(catalog, volume)) {
        Some(other) => Err(Refusal::SharesDirectory(volume.name.clone(), other.name.clone())),
        None => Ok(()),
    }
}

fn other_in_fixed_directory<'a>(catalog: &'a Catalog, volume: &Volume) -> Option<&'a Arc<Volume>> {
    let directory = volume.spec.fixed_directory()?;
    let shares = |other: &Volume| may_exist(other) && other.spec.fixed_directory().as_ref() == Some(&directory);
    catalog.volumes_after("").find(|other| volume.is_neighbour(other) && shares(other))
}

/// An earlier release sent templates without their names, so that some plugins put all such volumes in one directory.
fn other_in_unfilled_directory<'a>(catalog: &'a Catalog, volume: &Volume) -> Option<&'a Arc<Volume>> {
    let context = &volume.provision.as_ref()?.context;
    if !VOLUME_METADATA.is_unfilled_in(&context.to_map()) {
        return None;
    }
    let shares = |other: &Volume| other.provision.as_ref().is_some_and(|provision| provision.context == *context);
    catalog.volumes_after("").find(|other| volume.is_neighbour(other) && shares(other))
}

fn may_exist(volume: &Volume) -> bool {
    volume.provision.is_some() || lifecycle::create_is_open(&volume.lifecycle)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::manager::fixtures::{Rig, name, spec};
    use crate::model::{Change, Features, Record, Request};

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
        let mut templated =
            VolumeSpec { params: Map::from([("subDir".into(), "${pvc.metadata.name}".into())]), ..spec() };
        rig.create("db", templated.clone());
        let renamed = Volume { name: name("old"), ..rig.volume("db") };
        rig.manager.observe(Change::Put(Record::Volume(Arc::new(renamed))));
        templated.params.insert("mountPermissions".into(), "0770".into());
        rig.request(Request::CreateVolume { name: name("db"), spec: Box::new(templated) }).unwrap();
        assert!(rig.catalog().volume_named(&name("db")).is_none());
    }
}
