//! The temporary volumes that claims read snapshots through, and the temporary snapshots that are taken for claims.
//!
//! Each is stored in one commit with the claim that needs it, and goes because no record needs it any more. So no crash
//! can leave one behind.

use super::catalog::Catalog;
use super::journal::Journal;
use super::reasons::{Note, Refusal};
use super::{capabilities, lifecycle, mounts, snapshots, volume_requests};
use crate::model::{
    Accepted, ConsumerName, Feature, Key, Map, MountRequest, MountSpec, NewSnapshot, NodeName, Origin, Phase, RecordId,
    SecretRefs, Snapshot, SnapshotSource, Source, Temporary, VIEW_PARAM, Volume, VolumeName, VolumeSpec, suffixed_name,
};

/// The records that one mount request adds for its snapshot sources.
struct Additions<'a> {
    journal: &'a mut Journal,
    prefix: Option<&'a str>,
    from: &'a NodeName,
    keys: Vec<Key>,
    notes: Vec<Note>,
}

/// Takes a mount request, after adding the volumes that it reads snapshots through.
pub fn mount(
    journal: &mut Journal,
    prefix: Option<&str>,
    from: &NodeName,
    request: MountRequest,
    queue: bool,
) -> Result<Accepted, Refusal> {
    let mut additions = Additions { journal, prefix, from, keys: Vec::new(), notes: Vec::new() };
    let added = additions.add_for(&request);
    let Additions { journal, keys, notes, .. } = additions;
    let mut verdict = added.and_then(|()| mounts::mount(journal, request, queue));
    match &mut verdict {
        Ok(accepted) => accepted.notes.extend(notes.iter().map(Note::to_string)),
        Err(_) => keys.into_iter().for_each(|key| journal.delete(key)),
    }
    verdict
}

impl Additions<'_> {
    fn add_for(&mut self, request: &MountRequest) -> Result<(), Refusal> {
        let (mut readers, mut volumes) = (Vec::new(), Vec::new());
        for mount_spec in &request.mount_specs {
            let (Source::Volume(reader), Some(source)) = (&mount_spec.source, &mount_spec.snapshot) else { continue };
            match (self.journal.catalog().volume_like(reader), &**source) {
                (Some(volume), _) if volume.temporary == Some(Temporary::Reader) => {}
                (Some(volume), _) => return Err(Refusal::VolumeNameTaken(volume.name.clone())),
                (None, SnapshotSource::Existing(snapshot)) => self.add_reader(reader, snapshot)?,
                (None, SnapshotSource::NewOf(volume)) => {
                    readers.push(reader);
                    volumes.push(volume.clone());
                }
            }
        }
        let snapshots = self.add_snapshots(&request.consumer, volumes)?;
        readers.into_iter().zip(snapshots).try_for_each(|(reader, snapshot)| self.add_reader(reader, &snapshot))
    }

    /// One group snapshot if there can be one, and else a snapshot of each. Gives the name to read each volume by.
    fn add_snapshots(&mut self, consumer: &ConsumerName, volumes: Vec<VolumeName>) -> Result<Vec<String>, Refusal> {
        if volumes.len() > 1 {
            if let Ok(members) = self.add_snapshot(consumer, volumes.clone()) {
                return Ok(members);
            }
            self.notes.push(Note::NotOneInstant);
        }
        let mut names = Vec::new();
        for volume in volumes {
            names.append(&mut self.add_snapshot(consumer, vec![volume])?);
        }
        Ok(names)
    }

    fn add_snapshot(&mut self, consumer: &ConsumerName, volumes: Vec<VolumeName>) -> Result<Vec<String>, Refusal> {
        let id = self.journal.new_id();
        let name = suffixed_name(consumer.as_str(), &format!(".{id}")).map_err(Refusal::Invalid)?;
        let asked =
            NewSnapshot { name, is_group: volumes.len() > 1, volumes, params: Map::new(), secrets: SecretRefs::new() };
        let snapshot = snapshots::new_snapshot(self.journal.catalog(), self.prefix, id, asked)?;
        let names = snapshot.members.iter().map(|member| snapshot.member_name(member)).collect();
        self.journal.put_snapshot(Snapshot { temporary: true, ..snapshot });
        self.keys.push(Key::Snapshot(id));
        Ok(names)
    }

    fn add_reader(&mut self, name: &VolumeName, snapshot: &str) -> Result<(), Refusal> {
        let spec = reader_spec(self.journal.catalog(), snapshot)?;
        let reader = volume_requests::new_copy(self.journal, self.prefix, self.from, name.clone(), spec)?;
        self.keys.push(Key::Volume(reader.id));
        self.journal.put_volume(Volume { temporary: Some(Temporary::Reader), ..reader });
        Ok(())
    }
}

/// What the plugin needs to make and mount the snapshot's volume again, and nothing that says how that one is used.
/// The volume can be written, as plugins expect of one that they must recover a journal on. The claim cannot.
fn reader_spec(catalog: &Catalog, name: &str) -> Result<VolumeSpec, Refusal> {
    let snapshot = catalog.snapshot_named(name).ok_or_else(|| Refusal::NoSuchSnapshot(name.into()))?;
    let mut spec = VolumeSpec::on(snapshot.plugin.clone());
    spec.origin = Origin::Snapshot(name.into());
    spec.secrets = snapshot.secrets.clone();
    if let Some(original) = snapshot.member(name).and_then(|member| catalog.volume(member.volume)) {
        let original = original.spec.clone();
        spec.access = original.access;
        spec.mount.fs_type = original.mount.fs_type;
        spec.mount.flags = original.mount.flags;
        spec.params = original.params;
        spec.secrets = original.secrets;
        spec.node_secrets = original.node_secrets;
        spec.namespace = original.namespace;
        spec.topology_required = original.topology_required;
        spec.topology_preferred = original.topology_preferred;
    }
    Ok(spec)
}

/// Removes a temporary volume or snapshot that nothing needs any more.
pub fn reconcile(journal: &mut Journal, id: RecordId) {
    let catalog = journal.catalog();
    let is_unused = || catalog.dependents(id).next().is_none();
    if catalog.lifecycle(id).is_none_or(|lifecycle| lifecycle.phase == Phase::Deleting) {
        return;
    }
    if let Some(snapshot) = catalog.snapshot(id).filter(|it| it.temporary && !it.protected && is_unused()) {
        let mut snapshot = Snapshot::clone(snapshot);
        lifecycle::begin_deletion(&mut snapshot.lifecycle);
        return journal.put_snapshot(snapshot);
    }
    let Some(reader) = catalog.volume(id).filter(|it| it.temporary == Some(Temporary::Reader)) else { return };
    let mut reader = Volume::clone(reader);
    if reader.claims.is_empty() && !is_awaited(catalog, &reader.name) {
        // Its consumer may ask for the snapshot again before this volume has gone.
        reader.name = suffixed_name(reader.name.as_str(), &format!(".{id}")).unwrap_or(reader.name);
        lifecycle::begin_deletion(&mut reader.lifecycle);
    } else if reader.mode.is_none() && is_on_built_in_pool(catalog, &reader) {
        reader.spec.params = [(VIEW_PARAM.into(), "true".into())].into();
    }
    journal.put_volume(reader);
}

fn is_awaited(catalog: &Catalog, reader: &VolumeName) -> bool {
    let reads = |it: &MountSpec| it.snapshot.is_some() && matches!(&it.source, Source::Volume(name) if name == reader);
    catalog.line(0).any(|queued| queued.mount_request.mount_specs.iter().any(reads))
}

fn is_on_built_in_pool(catalog: &Catalog, volume: &Volume) -> bool {
    let profile = capabilities::profile_for(catalog, &volume.spec.plugin, &volume.lifecycle);
    profile.is_some_and(|it| it.plugin.has(Feature::ReflinkSnapshots) || it.plugin.has(Feature::CopySnapshots))
}
