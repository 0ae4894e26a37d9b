//! The `[volumes.NAME]` and `[consumers.NAME]` tables of a TOML manifest.

use super::fields::Fields;
use super::syntax::{FileError, Node};
use super::volume_keys::{self, Given, Key};
use super::volume_spec;
use crate::model::{
    ConsumerName, DeclaredConsumer, Invalid, Map, MountSpec, VolumeSpec, check_at, check_mount_specs, check_on_failure,
    check_prefer, parse_segments,
};
use crate::proto::berth as pb;

pub fn volume(table: &Node) -> Result<VolumeSpec, FileError> {
    let known: Vec<_> = volume_keys::of_spec(&mut Default::default()).iter().map(|(key, _)| key.name).collect();
    let read = |fields| {
        let mut spec = pb::VolumeSpec::default();
        volume_keys::read(volume_keys::of_spec(&mut spec), &VolumeTable { table, fields }).map(|()| spec)
    };
    let invalid = match volume_spec::check(read(table.fields(&known)?)?) {
        Ok(spec) => return Ok(spec),
        Err(invalid) => invalid,
    };
    // If one key alone earns the same complaint, its line is the one to show.
    let earns_it = |alone| volume_spec::check(alone).is_err_and(|complaint| complaint == invalid);
    let culprit = table.entries()?.iter().find(|entry| read(Fields::only(entry)).is_ok_and(earns_it));
    Err(FileError { line: culprit.unwrap_or(table).line, ..table.fault(&invalid.0) })
}

struct VolumeTable<'a> {
    table: &'a Node,
    fields: Fields<'a>,
}

impl Given for VolumeTable<'_> {
    type Error = FileError;

    fn switch(&self, key: &Key) -> Result<bool, FileError> {
        self.fields.flag(key.name, false)
    }

    fn text(&self, key: &Key) -> Result<Option<String>, FileError> {
        self.fields.text(key.name)
    }

    fn list(&self, key: &Key) -> Result<Vec<String>, FileError> {
        self.fields.texts(key.name)
    }

    fn pairs(&self, key: &Key) -> Result<Map, FileError> {
        self.fields.map(key.name)
    }

    fn topologies(&self, key: &Key) -> Result<Vec<Map>, FileError> {
        self.fields.get(key.name).map_or(&[][..], Node::items).iter().map(topology).collect()
    }

    fn blame(&self, key: &Key, invalid: Invalid) -> FileError {
        FileError { line: self.fields.get(key.name).unwrap_or(self.table).line, ..self.table.fault(&invalid.0) }
    }
}

/// A table, or `K=V,K=V` as on the command line.
fn topology(entry: &Node) -> Result<Map, FileError> {
    match entry.text() {
        Ok(text) => entry.blame(parse_segments(text)),
        Err(_) => entry.map(),
    }
}

pub fn consumer(table: &Node) -> Result<DeclaredConsumer, FileError> {
    let fields = table.fields(&["mounts", "on_failure", "any_node", "prefer"])?;
    let mounts = fields.get("mounts").ok_or_else(|| table.fault("needs mounts = [{ source = \"VOLUME\" }]"))?;
    let name = table.name()?;
    let mount_specs = mounts.items().iter().map(|mount| mount_spec(mount, &name)).collect::<Result<Vec<_>, _>>()?;
    mounts.blame(check_mount_specs(&mount_specs))?;
    let on_failure = fields.get("on_failure").map(Node::parse).transpose()?;
    let any_node = fields.flag("any_node", false)?;
    table.blame(check_on_failure(on_failure, any_node))?;
    let prefer = fields.get("prefer").map(|nodes| nodes.blame(check_prefer(&nodes.texts()?, any_node)));
    Ok(DeclaredConsumer { mount_specs, on_failure, any_node, prefer: prefer.transpose()?.unwrap_or_default() })
}

/// A table, or just a source.
fn mount_spec(mount: &Node, consumer: &ConsumerName) -> Result<MountSpec, FileError> {
    if mount.text().is_ok() {
        return mount.blame(MountSpec::parse(mount.text()?.trim(), consumer, false, None));
    }
    let fields = mount.fields(&["source", "at", "read_only"])?;
    let source = fields
        .get("source")
        .ok_or_else(|| mount.fault("a mount needs a source: a volume, group:NAME or snapshot:NAME"))?;
    let at = fields.get("at").map(|at| at.blame(check_at(at.text()?.trim()))).transpose()?;
    source.blame(MountSpec::parse(source.text()?.trim(), consumer, fields.flag("read_only", false)?, at))
}
