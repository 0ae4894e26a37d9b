//! What a set of manifests declares, once it has been read and checked.

use std::collections::BTreeMap;

use super::{MountSpec, Name, VolumeSpec};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Manifest {
    pub volumes: BTreeMap<Name, VolumeSpec>,
    pub consumers: BTreeMap<Name, DeclaredConsumer>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeclaredConsumer {
    pub mount_specs: Vec<MountSpec>,
    pub any_node: bool,
}
