//! What a set of manifests declares, once it has been read and checked.

use std::collections::BTreeMap;

use super::{ConsumerName, MountSpec, NodeName, OnFailure, VolumeName, VolumeSpec};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Manifest {
    pub volumes: BTreeMap<VolumeName, VolumeSpec>,
    pub consumers: BTreeMap<ConsumerName, DeclaredConsumer>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeclaredConsumer {
    pub mount_specs: Vec<MountSpec>,
    pub any_node: bool,
    pub prefer: Vec<NodeName>,
    pub on_failure: Option<OnFailure>,
}
