//! What users should know about a volume that is in order, but may not mean what they think.

use super::volume_keys::show_pairs;
use crate::model::{VolumeSpec, quoted};

/// Kubernetes takes the parameters that start so for itself, but for the names that it adds.
const RESERVED: &str = "csi.storage.k8s.io/";

pub fn remarks(spec: &VolumeSpec) -> Vec<String> {
    let usable = spec.usable_preferred();
    let dropped = spec.topology_preferred.iter().filter(|entry| !usable.contains(entry));
    let dropped = dropped.map(|entry| {
        format!("the preferred topology {} is dropped: it is not among the required ones", show_pairs(entry))
    });
    let reserved = spec.params.keys().filter_map(|key| {
        let setting = match key.strip_prefix(RESERVED)? {
            "fstype" => "filesystem type",
            name if name.starts_with("node-") && name.contains("-secret-") => "node secrets",
            name if name.contains("-secret-") => "secrets",
            _ => return None,
        };
        Some(format!("the parameter {} is for Kubernetes, not for the plugin; set the volume's {setting}", quoted(key)))
    });
    dropped.chain(reserved).collect()
}
