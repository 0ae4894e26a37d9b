//! The `[volumes.NAME]` and `[consumers.NAME]` tables of a TOML manifest.

use super::fields::Fields;
use super::syntax::{FileError, Node};
use crate::model::{
    DeclaredConsumer, Map, MountSpec, VolumeOptions, VolumeSpec, check_at, check_mount_specs, parse_segments,
};

const VOLUME_KEYS: &[&str] = &[
    "plugin",
    "size",
    "max_size",
    "scope",
    "sharing",
    "block",
    "fs_type",
    "mount_flags",
    "mount_group",
    "capabilities",
    "params",
    "mutable_params",
    "secrets",
    "group",
    "labels",
    "topology_required",
    "topology_preferred",
    "from_snapshot",
    "from_volume",
    "external_id",
    "context",
    "topology",
];

pub fn volume(table: &Node) -> Result<VolumeSpec, FileError> {
    let fields = table.fields(VOLUME_KEYS)?;
    let invalid = match options(fields)?.check() {
        Ok(spec) => return Ok(spec),
        Err(invalid) => invalid,
    };
    // If one key alone earns the same complaint, its line is the one to show.
    let is_culprit = |entry: &&Node| {
        options(Fields::only(entry)).is_ok_and(|alone| alone.check().is_err_and(|complaint| complaint == invalid))
    };
    let line = table.entries()?.iter().find(is_culprit).unwrap_or(table).line;
    Err(FileError { line, ..table.fault(&invalid.0) })
}

fn options(fields: Fields) -> Result<VolumeOptions, FileError> {
    let topologies = |key| fields.get(key).map_or(&[][..], Node::items).iter().map(topology).collect::<Result<_, _>>();
    Ok(VolumeOptions {
        plugin: fields.text("plugin")?,
        size: fields.text("size")?,
        max_size: fields.text("max_size")?,
        scope: fields.text("scope")?,
        sharing: fields.text("sharing")?,
        block: fields.flag("block", false)?,
        fs_type: fields.text("fs_type")?,
        mount_flags: fields.texts("mount_flags")?,
        mount_group: fields.text("mount_group")?,
        capabilities: fields.texts("capabilities")?,
        params: fields.map("params")?,
        mutable_params: fields.map("mutable_params")?,
        secrets: fields.map("secrets")?,
        group: fields.text("group")?,
        labels: fields.map("labels")?,
        topology_required: topologies("topology_required")?,
        topology_preferred: topologies("topology_preferred")?,
        from_snapshot: fields.text("from_snapshot")?,
        from_volume: fields.text("from_volume")?,
        external_id: fields.text("external_id")?,
        context: fields.map("context")?,
        topology: topologies("topology")?,
    })
}

/// A table, or `K=V,K=V` as on the command line.
fn topology(entry: &Node) -> Result<Map, FileError> {
    match entry.text() {
        Ok(text) => entry.blame(parse_segments(text)),
        Err(_) => entry.map(),
    }
}

pub fn consumer(table: &Node) -> Result<DeclaredConsumer, FileError> {
    let fields = table.fields(&["mounts", "any_node"])?;
    let mounts = fields.get("mounts").ok_or_else(|| table.fault("needs mounts = [{ source = \"VOLUME\" }]"))?;
    let mount_specs = mounts.items().iter().map(mount_spec).collect::<Result<Vec<_>, _>>()?;
    mounts.blame(check_mount_specs(&mount_specs))?;
    Ok(DeclaredConsumer { mount_specs, any_node: fields.flag("any_node", false)? })
}

/// A table, or just a source.
fn mount_spec(mount: &Node) -> Result<MountSpec, FileError> {
    if mount.text().is_ok() {
        return Ok(MountSpec::new(mount.parse()?, false, None));
    }
    let fields = mount.fields(&["source", "at", "read_only"])?;
    let source = fields.get("source").ok_or_else(|| mount.fault("a mount needs a source: a volume, or group:NAME"))?;
    let at = fields.get("at").map(|at| at.blame(check_at(at.text()?.trim()))).transpose()?;
    Ok(MountSpec::new(source.parse()?, fields.flag("read_only", false)?, at))
}
