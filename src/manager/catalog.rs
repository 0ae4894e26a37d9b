//! The manager's records and what the nodes have said, in memory. Every node of a cluster has a copy.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::index::{CLOSED, Index};
use super::reasons::Title;
use crate::limits;
use crate::model::{
    AgentRecord, Change, Claim, ConsumerName, Declarations, EtcdRestore, ExternalId, GroupName, Id, Key, Lifecycle,
    NodeName, NodeRecord, Notice, PROTOCOL, Phase, PluginName, Presence, Queued, Record, RecordId, Report,
    RestorePhase, Schedule, ScheduleName, SealedSecret, SecretName, Snapshot, Standing, Volume, VolumeId, VolumeName,
};

#[derive(Clone, Default)]
pub struct Catalog {
    /// Other nodes may exist, so a plugin may have a controller that cannot be seen just now.
    clustered: bool,
    index: Index,
    volumes: BTreeMap<VolumeId, Arc<Volume>>,
    snapshots: BTreeMap<RecordId, Arc<Snapshot>>,
    line: BTreeMap<RecordId, Arc<Queued>>,
    nodes: BTreeMap<NodeName, Arc<NodeRecord>>,
    schedules: BTreeMap<ScheduleName, Arc<Schedule>>,
    secrets: BTreeMap<SecretName, Arc<SealedSecret>>,
    presences: BTreeMap<NodeName, Arc<Presence>>,
    reports: BTreeMap<RecordId, Vec<Arc<Report>>>,
    agents: BTreeMap<NodeName, Arc<AgentRecord>>,
    declarations: BTreeMap<NodeName, Arc<Declarations>>,
    etcd_restore: Option<Arc<EtcdRestore>>,
    notices: VecDeque<Notice>,
}

impl Catalog {
    pub fn new(clustered: bool) -> Self {
        Self { clustered, ..Self::default() }
    }

    pub fn is_clustered(&self) -> bool {
        self.clustered
    }

    pub fn keys(&self) -> impl Iterator<Item = Key> {
        (self.volumes.keys().copied().map(Key::Volume))
            .chain(self.snapshots.keys().copied().map(Key::Snapshot))
            .chain(self.line.keys().copied().map(Key::Queued))
            .chain(self.nodes.keys().cloned().map(Key::Node))
            .chain(self.schedules.keys().cloned().map(Key::Schedule))
            .chain(self.secrets.keys().cloned().map(Key::Secret))
            .chain(self.presences.keys().cloned().map(Key::Presence))
            .chain(self.agents.keys().cloned().map(Key::Agent))
            .chain(self.declarations.keys().cloned().map(Key::Declarations))
            .chain(self.etcd_restore.as_ref().map(|_| Key::EtcdRestore))
            .chain(self.all_reports().map(|report| Key::Report(report.subject, report.node.clone())))
    }

    /// Gives what the key held before. Kinds of record that do not belong here are ignored.
    pub fn apply(&mut self, change: Change) -> Option<Record> {
        let old = self.remove(&change.key());
        if let Change::Put(record) = change {
            self.mark(&record, true);
            match record {
                Record::Volume(volume) => drop(self.volumes.insert(volume.id, volume)),
                Record::Snapshot(snapshot) => drop(self.snapshots.insert(snapshot.id, snapshot)),
                Record::Queued(queued) => drop(self.line.insert(queued.id, queued)),
                Record::Node(node) => drop(self.nodes.insert(node.name.clone(), node)),
                Record::Schedule(schedule) => drop(self.schedules.insert(schedule.name.clone(), schedule)),
                Record::Secret(secret) => drop(self.secrets.insert(secret.name.clone(), secret)),
                Record::Presence(presence) => drop(self.presences.insert(presence.name.clone(), presence)),
                Record::Agent(agent) => drop(self.agents.insert(agent.name.clone(), agent)),
                Record::Declarations(declared) => drop(self.declarations.insert(declared.node.clone(), declared)),
                Record::EtcdRestore(restore) => self.etcd_restore = Some(restore),
                Record::Report(report) => self.reports.entry(report.subject).or_default().push(report),
                _ => {}
            }
        }
        old
    }

    pub fn get(&self, key: &Key) -> Option<Record> {
        match key {
            Key::Volume(id) => self.volumes.get(id).cloned().map(Record::Volume),
            Key::Snapshot(id) => self.snapshots.get(id).cloned().map(Record::Snapshot),
            Key::Queued(id) => self.line.get(id).cloned().map(Record::Queued),
            Key::Node(name) => self.nodes.get(name).cloned().map(Record::Node),
            Key::Schedule(name) => self.schedule(name).cloned().map(Record::Schedule),
            Key::Secret(name) => self.secrets.get(name).cloned().map(Record::Secret),
            Key::Presence(name) => self.presences.get(name).cloned().map(Record::Presence),
            Key::Agent(name) => self.agents.get(name).cloned().map(Record::Agent),
            Key::Declarations(name) => self.declarations.get(name).cloned().map(Record::Declarations),
            Key::EtcdRestore => self.etcd_restore.clone().map(Record::EtcdRestore),
            Key::Report(id, node) => self.report(*id, node).cloned().map(Record::Report),
            _ => None,
        }
    }

    fn remove(&mut self, key: &Key) -> Option<Record> {
        let old = self.get(key)?;
        self.mark(&old, false);
        match key {
            Key::Volume(id) => drop(self.volumes.remove(id)),
            Key::Snapshot(id) => drop(self.snapshots.remove(id)),
            Key::Queued(id) => drop(self.line.remove(id)),
            Key::Node(name) => drop(self.nodes.remove(name)),
            Key::Schedule(name) => drop(self.schedules.remove(name)),
            Key::Secret(name) => drop(self.secrets.remove(name)),
            Key::Presence(name) => drop(self.presences.remove(name)),
            Key::Agent(name) => drop(self.agents.remove(name)),
            Key::Declarations(name) => drop(self.declarations.remove(name)),
            Key::EtcdRestore => self.etcd_restore = None,
            Key::Report(id, node) => {
                let reports = self.reports.get_mut(id)?;
                reports.retain(|report| report.node != *node);
                if reports.is_empty() {
                    self.reports.remove(id);
                }
            }
            _ => {}
        }
        Some(old)
    }

    fn mark(&mut self, record: &Record, present: bool) {
        match record {
            Record::Volume(volume) => self.index.mark_volume(volume, present),
            Record::Snapshot(snapshot) => self.index.mark_snapshot(snapshot, present),
            Record::Queued(queued) => self.index.mark_queued(queued, present),
            _ => {}
        }
    }

    pub fn add_notices(&mut self, notices: &[Notice]) {
        self.notices.extend(notices.iter().cloned());
        self.notices.drain(..self.notices.len().saturating_sub(limits::NOTICES));
    }

    pub fn notice(&self, subject: impl Into<Id>) -> Option<&str> {
        let subject = subject.into();
        self.notices.iter().rev().find(|notice| notice.subject == subject).map(|notice| notice.reason.as_str())
    }

    pub fn volume(&self, id: VolumeId) -> Option<&Arc<Volume>> {
        self.volumes.get(&id)
    }

    pub fn volume_named(&self, name: &VolumeName) -> Option<&Arc<Volume>> {
        self.volume_like(name).filter(|volume| volume.name == *name)
    }

    /// The volume whose name differs from this one in case at most.
    pub fn volume_like(&self, name: &VolumeName) -> Option<&Arc<Volume>> {
        self.volume(self.index.volume_names.get(&name.as_str().to_ascii_lowercase()).next()?)
    }

    /// The volume that a node's container engine calls so. A failed one may linger beside the one that has replaced it.
    pub fn aliased(&self, node: &NodeName, name: &str) -> Option<&Arc<Volume>> {
        let volumes = self.index.aliases.get(&(node.clone(), name.to_owned())).filter_map(|id| self.volume(id));
        volumes.min_by_key(|volume| volume.lifecycle.phase == Phase::Deleting)
    }

    /// A copy of a volume's record, to change and put back.
    pub fn copy_of(&self, name: &VolumeName) -> Option<Volume> {
        self.volume_named(name).map(|volume| Volume::clone(volume))
    }

    /// The volumes that a plugin, any plugin, knows by this id.
    pub fn volumes_with_external_id(&self, id: &ExternalId) -> impl Iterator<Item = &Arc<Volume>> + use<'_> {
        self.index.external_ids.get(id).filter_map(|id| self.volume(id))
    }

    /// The volumes that are created under this name, which does not have our id in it.
    pub fn volumes_with_csi_name(&self, name: &str) -> impl Iterator<Item = &Arc<Volume>> + use<'_> {
        self.index.fixed_csi_names.get(&name.to_owned()).filter_map(|id| self.volume(id))
    }

    pub fn volumes_placed_by_name(&self, name: &str) -> impl Iterator<Item = &Arc<Volume>> + use<'_> {
        self.index.placing_names.get(&name.to_owned()).filter_map(|id| self.volume(id))
    }

    /// A group's members, and whether each can take a claim at all. The least claimed come first, the closed last.
    pub fn group_members<'a>(&'a self, group: &GroupName) -> impl Iterator<Item = (&'a Arc<Volume>, bool)> {
        let members = self.index.groups.from((group.clone(), 0)).take_while(move |((of, _), _)| of == group);
        members.filter_map(|((_, load), id)| Some((self.volume(*id)?, *load != CLOSED)))
    }

    /// A claimed path on `node` that is `path`, holds it or lies in it, and its volume.
    pub fn overlapping_path(&self, node: &NodeName, path: &Path) -> Option<(PathBuf, &Arc<Volume>)> {
        let (claimed, id) = self.index.overlap(node, path)?;
        Some((claimed, self.volume(id)?))
    }

    pub fn volumes_after(&self, name: &str) -> impl Iterator<Item = &Arc<Volume>> + use<'_> {
        self.index.volume_names.after(name.to_ascii_lowercase()).filter_map(|(_, id)| self.volume(*id))
    }

    pub fn volume_count(&self) -> usize {
        self.volumes.len()
    }

    /// Volumes that are claimed on a node or attached to it.
    pub fn volumes_on(&self, node: &NodeName) -> impl Iterator<Item = &Arc<Volume>> + use<'_> {
        self.index.placed.get(node).filter_map(|id| self.volume(id))
    }

    /// How many those are, of one plugin or of all.
    pub fn count_on(&self, node: &NodeName, plugin: Option<&PluginName>) -> usize {
        let counts = self.index.placed_counts.get(node).into_iter().flatten();
        counts.filter(|(name, _)| plugin.is_none_or(|plugin| plugin == *name)).map(|(_, count)| count).sum()
    }

    /// A consumer's claims on every node, in the order it asked for them.
    pub fn claims_of(&self, consumer: &ConsumerName) -> Vec<(&Arc<Volume>, &Claim)> {
        let volumes = self.index.consumers.get(consumer).filter_map(|id| self.volume(id));
        let claims = volumes.flat_map(|volume| volume.claims.iter().map(move |claim| (volume, claim)));
        let mut claims: Vec<_> = claims.filter(|(_, claim)| claim.consumer == *consumer).collect();
        claims.sort_unstable_by_key(|(volume, claim)| (claim.rank, volume.id, claim.serial));
        claims
    }

    pub fn snapshot(&self, id: RecordId) -> Option<&Arc<Snapshot>> {
        self.snapshots.get(&id)
    }

    /// The snapshot with this name, or the group that has a member of this name.
    pub fn snapshot_named(&self, name: &str) -> Option<&Arc<Snapshot>> {
        self.snapshot(self.index.snapshot_names.get(&name.to_owned()).next()?)
    }

    pub fn snapshots_after(&self, name: &str) -> impl Iterator<Item = &Arc<Snapshot>> + use<'_> {
        let named = self.index.snapshot_names.after(name.to_owned());
        named.filter_map(|(name, id)| self.snapshot(*id).filter(|snapshot| snapshot.name.as_str() == name))
    }

    pub fn snapshot_count(&self) -> usize {
        self.snapshots.len()
    }

    pub fn schedule(&self, name: &ScheduleName) -> Option<&Arc<Schedule>> {
        self.schedules.get(name)
    }

    pub fn schedules_after(&self, name: &str) -> impl Iterator<Item = &Arc<Schedule>> + use<'_> {
        let name = name.to_owned();
        self.schedules.values().skip_while(move |schedule| *schedule.name.as_str() <= *name)
    }

    /// Those that a schedule of this name has taken.
    pub fn snapshots_of_schedule(&self, name: &ScheduleName) -> impl Iterator<Item = &Arc<Snapshot>> + use<'_> {
        self.index.scheduled.get(name).filter_map(|id| self.snapshot(id))
    }

    /// Records that are still to be copied or cut from this one, that read it, or that are to replace it.
    pub fn dependents(&self, id: RecordId) -> impl Iterator<Item = RecordId> + use<'_> {
        self.index.dependents.get(&id)
    }

    /// Volumes and snapshots that are in use, or have work left.
    pub fn unfinished(&self) -> impl Iterator<Item = RecordId> + use<'_> {
        self.index.unfinished.iter().copied()
    }

    pub fn lifecycle(&self, id: RecordId) -> Option<&Lifecycle> {
        self.volume(id)
            .map(|volume| &volume.lifecycle)
            .or_else(|| self.snapshot(id).map(|snapshot| &snapshot.lifecycle))
    }

    pub fn title(&self, id: RecordId) -> Title {
        match (self.volume(id), self.snapshot(id)) {
            (Some(volume), _) => Title::Volume(volume.name.clone()),
            (_, Some(snapshot)) => Title::Snapshot(snapshot.name.clone()),
            _ => Title::Gone(id),
        }
    }

    pub fn queued(&self, id: RecordId) -> Option<&Arc<Queued>> {
        self.line.get(&id)
    }

    /// The mount requests that wait, from this position to the last.
    pub fn line(&self, from: u64) -> impl Iterator<Item = &Arc<Queued>> {
        self.index.line.from(from).filter_map(|(_, id)| self.queued(*id))
    }

    pub fn last_in_line(&self) -> u64 {
        self.index.last_in_line()
    }

    pub fn line_length(&self) -> usize {
        self.line.len()
    }

    pub fn queued_for(&self, consumer: &ConsumerName) -> impl Iterator<Item = &Arc<Queued>> + use<'_> {
        self.index.waiting_consumers.get(consumer).filter_map(|id| self.queued(id))
    }

    pub fn node(&self, name: &NodeName) -> Option<&Arc<NodeRecord>> {
        self.nodes.get(name)
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Arc<NodeRecord>> {
        self.nodes.values()
    }

    pub fn standing(&self, name: &NodeName) -> Standing {
        self.node(name).map_or(Standing::Active, |node| node.standing)
    }

    pub fn is_fenced(&self, name: &NodeName) -> bool {
        self.node(name).is_some_and(|node| node.is_fenced())
    }

    pub fn is_shut_out(&self, name: &NodeName) -> bool {
        self.node(name).is_some_and(|node| node.is_shut_out())
    }

    /// A running node that cannot read every request of this release's.
    pub fn outdated_node(&self) -> Option<&NodeName> {
        self.presences().find(|presence| presence.protocol < PROTOCOL).map(|presence| &presence.name)
    }

    pub fn agent(&self, name: &NodeName) -> Option<&Arc<AgentRecord>> {
        self.agents.get(name)
    }

    pub fn agents(&self) -> impl Iterator<Item = &Arc<AgentRecord>> {
        self.agents.values()
    }

    pub fn declarations_of(&self, name: &NodeName) -> Option<&Arc<Declarations>> {
        self.declarations.get(name)
    }

    pub fn declarations(&self) -> impl Iterator<Item = &Arc<Declarations>> {
        self.declarations.values()
    }

    pub fn etcd_restore(&self) -> Option<&Arc<EtcdRestore>> {
        self.etcd_restore.as_ref()
    }

    /// While there is one, the records are not to be acted on.
    pub fn open_restore(&self) -> Option<&Arc<EtcdRestore>> {
        self.etcd_restore().filter(|restore| restore.phase != RestorePhase::Done)
    }

    /// `None` while the node is down.
    pub fn presence(&self, name: &NodeName) -> Option<&Arc<Presence>> {
        self.presences.get(name)
    }

    pub fn presences(&self) -> impl Iterator<Item = &Arc<Presence>> {
        self.presences.values()
    }

    pub fn reports(&self, subject: RecordId) -> &[Arc<Report>] {
        self.reports.get(&subject).map_or(&[], Vec::as_slice)
    }

    pub fn report(&self, subject: RecordId, node: &NodeName) -> Option<&Arc<Report>> {
        self.reports(subject).iter().find(|report| report.node == *node)
    }

    pub fn all_reports(&self) -> impl Iterator<Item = &Arc<Report>> {
        self.reports.values().flatten()
    }

    /// Whether a report is from an agent that still runs.
    pub fn is_current(&self, report: &Report) -> bool {
        self.presence(&report.node).is_some_and(|presence| presence.session == report.session)
    }

    pub fn sealed_secrets(&self) -> Vec<SealedSecret> {
        self.secrets.values().map(|secret| (**secret).clone()).collect()
    }

    /// Every secret that a record refers to.
    pub fn secret_names(&self) -> Vec<SecretName> {
        let of_schedules = self.schedules.values().flat_map(|schedule| schedule.spec.secrets.values()).cloned();
        let names: BTreeSet<SecretName> = self.index.secret_names().into_iter().chain(of_schedules).collect();
        names.into_iter().collect()
    }

    pub fn secret_users(&self, secret: &SecretName) -> Vec<Title> {
        let schedules = self.schedules.values().filter(|it| it.spec.secrets.values().any(|name| name == secret));
        let schedules = schedules.map(|schedule| Title::Schedule(schedule.name.clone()));
        schedules.chain(self.index.secrets.get(secret).map(|id| self.title(id))).collect()
    }
}
