//! Puts into words what berth makes of a Nomad volume file, and of each key in it that has no effect.

use super::block::Block;
use crate::model::{ContentSource, Origin, VolumeName, VolumeSpec, quoted};

pub fn meaning(name: &VolumeName, spec: &VolumeSpec) -> String {
    let plugin = &spec.plugin;
    let named = spec.csi_name.as_ref().map(|sent| format!(" under the name {}", quoted(sent))).unwrap_or_default();
    let action = match &spec.origin {
        Origin::Registered { external_id, .. } => {
            format!("registers {}, which plugin {plugin} has already, as volume {name}", quoted(external_id.as_str()))
        }
        Origin::External(ContentSource::Snapshot(id) | ContentSource::Volume(id)) => {
            format!("creates volume {name} on plugin {plugin}{named}, as a copy of {}", quoted(id.as_str()))
        }
        _ => format!("creates volume {name} on plugin {plugin}{named}"),
    };
    let (mode, access) = (spec.access_mode(false), spec.access);
    let others = if spec.capabilities.is_empty() { "" } else { ", and no other capability of the file" };
    format!("{action}; claims use {mode}:{access} (scope {}, sharing {}){others}", spec.scope, spec.sharing)
}

/// Each with its line.
pub fn unused_keys(file: &Block, spec: &VolumeSpec) -> Vec<(usize, String)> {
    let registers = spec.is_registered();
    let text = |key| file.text(key).ok().flatten();
    let name_is_external_id = text("name").is_some() && text("name") == text("external_id");
    let has_own_name = !name_is_external_id && text("name") != text("id");
    // `nomad volume create` skips an external_id, so some of its files have one that repeats the name.
    let may_mean_create = name_is_external_id && file.has("capacity_min") && !file.has("context");
    let exists = "is not used, since the volume exists already";
    let rules = [
        (
            "context",
            !registers,
            "is not used, since the file creates a volume; to use one that exists, give its external_id",
        ),
        ("name", registers && has_own_name, "is not used, since the volume exists already and is found by its id"),
        (
            "external_id",
            may_mean_create,
            "keeps the volume from being created; if the file is for `nomad volume create`, which skips this key, \
             take it out",
        ),
        ("snapshot_id", registers, exists),
        ("clone_id", registers, exists),
        (
            "parameters",
            registers,
            "are sent only to validate the volume; what the plugin needs to mount it belongs in context",
        ),
        (
            "topology_request",
            registers,
            "is not a request, since the volume exists already: required says where it is, and preferred is not used",
        ),
        (
            "mount_options",
            !spec.has_filesystem(),
            "are not used, since claims get a block device; for a directory, write attachment_mode = \"file-system\"",
        ),
        ("access_mode", file.has("capability"), "is not used beside a capability block"),
        ("attachment_mode", file.has("capability"), "is not used beside a capability block"),
    ];
    let unused = rules.into_iter().filter(|(key, applies, _)| *applies && file.has(key));
    unused.map(|(key, _, why)| (file.line_of(key), format!("{key} {why}"))).collect()
}
