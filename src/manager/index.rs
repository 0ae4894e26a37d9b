//! Ways to find records without reading them all. Everything here is derived from the records.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::path::{Path, PathBuf};

use crate::model::{
    Availability, ConsumerName, ExternalId, GroupName, Lifecycle, NodeName, Phase, PluginName, Queued, RecordId,
    ScheduleName, SecretName, Sharing, Snapshot, Temporary, VOLUME_METADATA, Volume,
};

/// Pairs of a key and a record's id.
#[derive(Clone)]
pub struct Lookup<K>(BTreeSet<(K, RecordId)>);

impl<K> Default for Lookup<K> {
    fn default() -> Self {
        Self(BTreeSet::new())
    }
}

impl<K: Ord + Clone> Lookup<K> {
    /// True if that changed anything.
    fn mark(&mut self, key: K, id: RecordId, present: bool) -> bool {
        if present { self.0.insert((key, id)) } else { self.0.remove(&(key, id)) }
    }

    pub fn get(&self, key: &K) -> impl Iterator<Item = RecordId> + use<'_, K> {
        self.0.range((key.clone(), RecordId::MIN)..=(key.clone(), RecordId::MAX)).map(|(_, id)| *id)
    }

    pub fn from(&self, key: K) -> impl Iterator<Item = &(K, RecordId)> {
        self.0.range((key, RecordId::MIN)..)
    }

    pub fn after(&self, key: K) -> impl Iterator<Item = &(K, RecordId)> {
        self.0.range((Bound::Excluded((key, RecordId::MAX)), Bound::Unbounded))
    }
}

/// The load of a group's member that can take no claim at all.
pub const CLOSED: usize = usize::MAX;

#[derive(Clone, Default)]
pub struct Index {
    /// In lower case.
    pub volume_names: Lookup<String>,
    /// Members of groups too.
    pub snapshot_names: Lookup<String>,
    /// Names that are sent to a plugin without our id in them.
    pub fixed_csi_names: Lookup<String>,
    /// Volumes whose directory a template has made from a name, by that name.
    pub placing_names: Lookup<String>,
    pub aliases: Lookup<(NodeName, String)>,
    pub external_ids: Lookup<ExternalId>,
    /// Each group's members, the least claimed first.
    pub groups: Lookup<(GroupName, usize)>,
    pub consumers: Lookup<ConsumerName>,
    /// Volumes that are claimed on a node or attached to it.
    pub placed: Lookup<NodeName>,
    /// Their number, by node and plugin.
    pub placed_counts: BTreeMap<NodeName, BTreeMap<PluginName, usize>>,
    pub at_paths: Lookup<(NodeName, PathBuf)>,
    /// Records whose create call names another record, and may yet be sent.
    pub dependents: Lookup<RecordId>,
    /// The snapshots that each schedule has taken.
    pub scheduled: Lookup<ScheduleName>,
    pub secrets: Lookup<SecretName>,
    /// Records that a change in a node or plugin could give a step to take.
    pub unfinished: BTreeSet<RecordId>,
    pub line: Lookup<u64>,
    pub waiting_consumers: Lookup<ConsumerName>,
}

impl Index {
    pub fn mark_volume(&mut self, volume: &Volume, present: bool) {
        let id = volume.id;
        self.volume_names.mark(volume.name.as_str().to_ascii_lowercase(), id, present);
        if !volume.lifecycle.csi_name.ends_with(&id.to_string()) {
            self.fixed_csi_names.mark(volume.lifecycle.csi_name.clone(), id, present);
        }
        let sent = &volume.spec_at_creation().params;
        if let Some(name) = VOLUME_METADATA.name_in(sent).filter(|_| VOLUME_METADATA.is_placed_by_name(sent)) {
            self.placing_names.mark(name.clone(), id, present);
        }
        if let Some(external_id) = volume.external_id().or(volume.spec.registered_id()) {
            self.external_ids.mark(external_id.clone(), id, present);
        }
        for alias in &volume.aliases {
            self.aliases.mark((alias.node.clone(), alias.name.clone()), id, present);
        }
        if let Some(group) = &volume.spec.group {
            self.groups.mark((group.clone(), load(volume)), id, present);
        }
        for claim in &volume.claims {
            self.consumers.mark(claim.consumer.clone(), id, present);
            if let Some(at) = &claim.mount_spec.at {
                self.at_paths.mark((claim.node.clone(), at.clone()), id, present);
            }
        }
        let nodes = volume.claims.iter().map(|claim| &claim.node);
        for node in nodes.chain(volume.attachments.iter().map(|attachment| &attachment.node)) {
            if self.placed.mark(node.clone(), id, present) {
                let count = self.placed_counts.entry(node.clone()).or_default();
                let count = count.entry(volume.spec.plugin.clone()).or_default();
                *count = if present { *count + 1 } else { count.saturating_sub(1) };
            }
        }
        let is_being_copied = volume.provision.is_none() && may_create(&volume.lifecycle);
        if let Some(parent) = volume.parent.filter(|_| is_being_copied || volume.temporary == Some(Temporary::Reader)) {
            self.dependents.mark(parent, id, present);
        }
        self.mark_shared(id, volume.spec.secret_names(), !volume.is_idle(), present);
    }

    pub fn mark_snapshot(&mut self, snapshot: &Snapshot, present: bool) {
        let id = snapshot.id;
        self.snapshot_names.mark(snapshot.name.to_string(), id, present);
        let still_cutting = snapshot.lifecycle.phase == Phase::Creating || snapshot.external_id().is_none();
        for member in &snapshot.members {
            self.snapshot_names.mark(snapshot.member_name(member), id, present);
            if still_cutting && may_create(&snapshot.lifecycle) {
                self.dependents.mark(member.volume, id, present);
            }
        }
        if let Some((replaced, _)) = snapshot.replaces.as_deref() {
            self.dependents.mark(*replaced, id, present);
        }
        if let Some(run) = &snapshot.run {
            self.scheduled.mark(run.schedule.clone(), id, present);
        }
        self.mark_shared(id, snapshot.secrets.values(), !snapshot.is_idle(), present);
    }

    pub fn mark_queued(&mut self, queued: &Queued, present: bool) {
        self.line.mark(queued.position, queued.id, present);
        self.waiting_consumers.mark(queued.mount_request.consumer.clone(), queued.id, present);
    }

    pub fn last_in_line(&self) -> u64 {
        self.line.0.last().map_or(0, |(position, _)| *position)
    }

    pub fn secret_names(&self) -> Vec<SecretName> {
        let first = self.secrets.0.first().map(|(name, _)| name);
        std::iter::successors(first, |name| self.secrets.after((*name).clone()).next().map(|(next, _)| next))
            .cloned()
            .collect()
    }

    pub fn overlap(&self, node: &NodeName, path: &Path) -> Option<(PathBuf, RecordId)> {
        // Paths sort by component, so whatever lies in `path` comes right after it.
        let next = self.at_paths.from((node.clone(), path.to_owned())).next();
        let inside = next.filter(|((on, other), _)| on == node && other.starts_with(path));
        inside.map(|((_, other), id)| (other.clone(), *id)).or_else(|| {
            let claimed = |outer: &Path| self.at_paths.get(&(node.clone(), outer.to_owned())).next();
            path.ancestors().find_map(|outer| Some((outer.to_owned(), claimed(outer)?)))
        })
    }

    fn mark_shared<'a>(
        &mut self,
        id: RecordId,
        secrets: impl Iterator<Item = &'a SecretName>,
        unfinished: bool,
        present: bool,
    ) {
        for secret in secrets {
            self.secrets.mark(secret.clone(), id, present);
        }
        if unfinished && present {
            self.unfinished.insert(id);
        } else {
            self.unfinished.remove(&id);
        }
    }
}

fn may_create(lifecycle: &Lifecycle) -> bool {
    lifecycle.phase == Phase::Creating || lifecycle.maybe_created || !lifecycle.controller_ops.is_empty()
}

fn load(volume: &Volume) -> usize {
    let open = volume.availability == Availability::Active
        && matches!(volume.lifecycle.phase, Phase::Creating | Phase::Ready)
        && (volume.spec.sharing != Sharing::None || volume.claims.is_empty());
    if open { volume.claims.len() } else { CLOSED }
}
