//! What a set of manifests declares, once it has been read and checked.

use std::collections::BTreeMap;

use super::{
    ConsumerName, MountSpec, NodeName, OnFailure, ScheduleName, ScheduleSpec, SecretName, VolumeName, VolumeSpec,
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Manifest {
    pub volumes: BTreeMap<VolumeName, VolumeSpec>,
    pub consumers: BTreeMap<ConsumerName, DeclaredConsumer>,
    pub schedules: BTreeMap<ScheduleName, ScheduleSpec>,
    /// What an earlier release made of a volume's file, where that is not what this one makes of it.
    pub earlier_readings: BTreeMap<VolumeName, VolumeSpec>,
}

impl Manifest {
    /// What is declared for a volume that exists as `present`. One that an earlier release has made stays as it is.
    pub fn declared_for(&self, name: &VolumeName, present: &VolumeSpec) -> Option<&VolumeSpec> {
        let declared = self.volumes.get(name)?;
        let fits = |spec: &&VolumeSpec| present.lasting_difference(spec).is_none();
        // A reading without a source would fit any registered volume, and hide that the file names another.
        let earlier = self.earlier_readings.get(name).filter(|spec| spec.is_registered() == present.is_registered());
        Some(declared).filter(fits).or(earlier.filter(fits)).or(Some(declared))
    }

    /// Every secret that it refers to, some of them twice.
    pub fn secret_names(&self) -> impl Iterator<Item = &SecretName> {
        let of_volumes = self.volumes.values().flat_map(VolumeSpec::secret_names);
        of_volumes.chain(self.schedules.values().flat_map(|spec| spec.secrets.values()))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeclaredConsumer {
    pub mount_specs: Vec<MountSpec>,
    pub any_node: bool,
    pub prefer: Vec<NodeName>,
    pub on_failure: Option<OnFailure>,
}
