//! Tells whether etcd has been restored from a backup, by what this node has seen of it before.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::replica::Replica;
use crate::engine::input::Now;
use crate::limits;
use crate::model::{Change, EtcdRestore, HistoryMark, Random, Record, RestorePhase, Unknown};

pub struct History {
    mark: HistoryMark,
    /// When the mark is to be stored, if it differs from the one on the disk.
    store_by: Option<Now>,
    /// This node has seen a later history, and etcd does not say so yet. The mark stands still meanwhile.
    is_alarmed: bool,
}

impl History {
    pub fn new(records: &[Record]) -> Self {
        let stored = records.iter().find_map(|it| if let Record::History(mark) = it { Some(&**mark) } else { None });
        Self { mark: stored.cloned().unwrap_or_default(), store_by: None, is_alarmed: false }
    }

    /// Looks at all records, just read. `has_strays` is whether this node has a volume up that they give it no right to.
    /// True if that raises the alarm.
    pub fn examine(&mut self, replica: &Replica, has_strays: bool) -> bool {
        let (catalog, name) = (replica.catalog(), replica.name());
        let member = replica.cluster().map(|cluster| (cluster, name.clone()));
        // An emptied etcd is a backup from before the beginning, and another node may still have volumes up.
        let was_member = self.mark.member.as_ref().is_some_and(|(_, known_as)| known_as == name);
        let is_emptied = member.is_none() && was_member && self.mark.unfenced.iter().any(|node| node != name);
        if self.mark.member != member && !is_emptied {
            self.mark = HistoryMark { member, ..HistoryMark::default() };
            self.is_alarmed = false;
        }
        let restore = catalog.etcd_restore();
        let is_behind = is_emptied
            || replica.revision() < self.mark.revision
            || catalog.agent(name).map_or(0, |agent| agent.sequence) < self.mark.sequence
            || restore.map_or(0, |restore| restore.number) < self.mark.restores;
        // A node that the backup does not know has no record, and so is known for sure only by its mark.
        let has_lost_volumes = has_strays && !catalog.is_fenced(name) && (is_behind || catalog.node(name).is_some());
        self.is_alarmed = match restore.filter(|restore| restore.number > self.mark.restores) {
            // It was accepted while this node was away, so etcd is behind the mark by the operator's will.
            Some(missed) if missed.phase == RestorePhase::Done => has_lost_volumes && !missed.settled.contains(name),
            _ => self.is_alarmed || is_behind || (has_lost_volumes && catalog.open_restore().is_none()),
        };
        self.is_alarmed
    }

    /// Moves the mark up to the replica.
    pub fn follow(&mut self, replica: &Replica, is_registered: bool, now: Now) {
        let (catalog, name) = (replica.catalog(), replica.name());
        let own = catalog.agent(name);
        let is_recorded = own.is_some_and(|own| own.sequence > self.mark.sequence && own.lost_history.is_some());
        self.is_alarmed &= !(is_recorded && is_registered);
        if self.is_alarmed || replica.revision() == self.mark.revision {
            return;
        }
        self.mark.before_restore = catalog.open_restore().map(|_| self.latest_history());
        self.mark.member = replica.cluster().map(|cluster| (cluster, name.clone()));
        self.mark.revision = replica.revision();
        self.mark.sequence = own.map_or(0, |own| own.sequence);
        self.mark.restores = catalog.etcd_restore().map_or(0, |restore| restore.number);
        let unfenced = || catalog.nodes().filter(|node| !node.is_shut_out()).map(|node| &node.name);
        if !self.mark.unfenced.iter().eq(unfenced()) {
            self.mark.unfenced = unfenced().cloned().collect::<BTreeSet<_>>();
        }
        self.store_by.get_or_insert(now.saturating_add(limits::HISTORY_STORE_PAUSE));
    }

    /// Whether the records must not be acted on.
    pub fn is_in_doubt(&self, replica: &Replica) -> bool {
        self.is_alarmed || replica.catalog().open_restore().is_some()
    }

    pub fn is_alarmed(&self) -> bool {
        self.is_alarmed
    }

    /// The number for this node's next transaction.
    pub fn next_sequence(&self, replica: &Replica) -> u64 {
        let written = replica.catalog().agent(replica.name()).map_or(0, |own| own.sequence);
        written.max(self.mark.sequence).saturating_add(1)
    }

    /// The later history that this node has seen, for as long as the restore is open.
    pub fn lost(&self, replica: &Replica) -> Option<Box<HistoryMark>> {
        if self.is_alarmed {
            return Some(self.latest_history());
        }
        replica.catalog().open_restore()?;
        replica.catalog().agent(replica.name())?.lost_history.clone()
    }

    fn latest_history(&self) -> Box<HistoryMark> {
        self.mark.before_restore.clone().unwrap_or_else(|| Box::new(self.mark.clone()))
    }

    /// The record that stops the whole cluster, unless another node has just written one.
    pub fn alarm(&self, replica: &Replica, random: &mut Random) -> Option<EtcdRestore> {
        let catalog = replica.catalog();
        let is_raised = catalog
            .open_restore()
            .is_some_and(|open| open.number > self.mark.restores && !open.settled.contains(replica.name()));
        let last = catalog.etcd_restore().map_or(0, |restore| restore.number).max(self.mark.restores);
        (self.is_alarmed && !is_raised).then(|| EtcdRestore {
            number: last.saturating_add(1),
            serial: random.id(),
            noticed_by: replica.name().clone(),
            noticed_at: replica.revision(),
            phase: RestorePhase::Noticed,
            settled: BTreeSet::new(),
            unknown: Unknown::new(),
        })
    }

    pub fn store_by(&self) -> Option<Now> {
        self.store_by
    }

    pub fn change(&self) -> Option<Change> {
        self.store_by.map(|_| Change::Put(Record::History(Arc::new(self.mark.clone()))))
    }

    pub fn stored(&mut self) {
        self.store_by = None;
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::Key;

    /// etcd at a revision, with this node's agent record and perhaps a restore.
    fn replica(revision: i64, sequence: u64, restore: Option<(&str, &[&str])>) -> Replica {
        let mut replica = Replica::new("a".parse().unwrap(), Random(1).id());
        let agent = json!({ "name": "a", "session": "1", "boot": "", "sequence": sequence });
        let restore = restore.map(|(phase, settled)| {
            let body = json!({ "number": 1, "serial": "1", "noticed_by": "b", "phase": phase, "settled": settled });
            (Key::EtcdRestore, body)
        });
        for (key, body) in [(Key::Cluster, json!("7")), ("agent/a".parse().unwrap(), agent)].into_iter().chain(restore)
        {
            replica.apply(Change::Put(Record::decode(&key, body.to_string().as_bytes()).unwrap()), revision);
        }
        replica.advance(revision);
        replica
    }

    /// As read from the disk by the next agent.
    fn having_seen(replica: &Replica) -> History {
        let mut history = History::new(&[]);
        history.follow(replica, true, Now::ZERO);
        let Some(Change::Put(stored)) = history.change() else { panic!("nothing to store") };
        History::new(&[stored])
    }

    #[test]
    fn an_earlier_history_is_noticed_even_once_it_has_reached_a_higher_revision() {
        let is_noticed = |found| having_seen(&replica(50, 9, None)).examine(&found, false);
        assert!(is_noticed(replica(40, 9, None)) && is_noticed(replica(900, 8, None)));
        assert!(!is_noticed(replica(50, 9, None)) && !is_noticed(replica(900, 10, None)));
    }

    #[test]
    fn the_alarm_outlasts_further_changes_and_is_raised_once() {
        let mut history = having_seen(&replica(50, 9, None));
        history.examine(&replica(40, 5, None), false);
        history.follow(&replica(60, 5, None), true, Now::ZERO);
        assert_eq!((history.change(), history.next_sequence(&replica(60, 5, None))), (None, 10));
        assert!(history.alarm(&replica(60, 5, None), &mut Random(1)).is_some());
        assert!(history.alarm(&replica(61, 5, Some(("noticed", &[]))), &mut Random(1)).is_none());
    }

    #[test]
    fn a_second_restore_before_the_first_is_accepted_still_finds_what_was_lost_by_the_first() {
        let mut history = having_seen(&replica(50, 9, None));
        history.follow(&replica(41, 10, Some(("noticed", &[]))), true, Now::ZERO);
        assert!(history.examine(&replica(40, 5, None), false));
        assert_eq!(history.lost(&replica(40, 5, None)).map(|lost| lost.revision), Some(50));
    }

    #[test]
    fn a_restore_that_was_accepted_without_this_node_is_reopened_only_for_volumes_that_nobody_knew_of() {
        let is_noticed = |settled, has_strays| {
            having_seen(&replica(50, 9, None)).examine(&replica(45, 5, Some(("done", settled))), has_strays)
        };
        assert_eq!([is_noticed(&["a"], true), is_noticed(&[], false), is_noticed(&[], true)], [false, false, true]);
    }
}
