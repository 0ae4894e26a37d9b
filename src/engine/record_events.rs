//! Puts a change of one record into words, for the log and for `berth events`.

use log::Level;

use crate::manager::{Catalog, status};
use crate::model::{
    Claim, ClaimProgress, Event, Intent, Lifecycle, Phase, Record, Report, Snapshot, Volume, format_size,
};

/// Writes the events of one volume, snapshot, consumer or node.
struct EventWriter<'a> {
    kind: &'static str,
    name: &'a str,
    out: &'a mut Vec<Event>,
}

pub fn describe(catalog: &Catalog, old: Option<&Record>, new: Option<&Record>, out: &mut Vec<Event>) {
    let Some(record) = new.or(old) else { return };
    let (kind, name) = match record {
        Record::Volume(volume) => ("volume", volume.name.as_str()),
        Record::Snapshot(snapshot) => ("snapshot", snapshot.name.as_str()),
        Record::Schedule(schedule) => ("schedule", schedule.name.as_str()),
        Record::Queued(queued) => ("consumer", queued.mount_request.consumer.as_str()),
        Record::Node(node) if catalog.is_clustered() || old.is_some() => ("node", node.name.as_str()),
        Record::Presence(presence) if catalog.is_clustered() => ("node", presence.name.as_str()),
        Record::Report(report) => match catalog.volume(report.subject) {
            Some(volume) => ("volume", volume.name.as_str()),
            None => return,
        },
        _ => return,
    };
    let mut writer = EventWriter { kind, name, out };
    writer.lifecycle(old.and_then(lifecycle), new.and_then(lifecycle));
    match (old, new) {
        (Some(Record::Volume(old)), Some(Record::Volume(new))) => writer.volume(old, new),
        (Some(Record::Report(old)), Some(Record::Report(new))) => writer.mounts(catalog, old, new),
        (Some(Record::Snapshot(old)), Some(Record::Snapshot(new))) => writer.snapshot(old, new),
        (Some(Record::Schedule(old)), Some(Record::Schedule(new))) if old.spec == new.spec => {}
        (_, Some(Record::Schedule(_))) => writer.info("set".into()),
        (Some(Record::Schedule(_)), None) => writer.info("removed".into()),
        (None, Some(Record::Queued(queued))) => writer.info(status::queued_waiting(catalog, queued).to_string()),
        (Some(Record::Node(old)), Some(Record::Node(new))) if old.standing == new.standing => {}
        (_, Some(Record::Node(node))) => writer.info(node.standing.to_string()),
        (Some(Record::Node(_)), None) => writer.info("removed".into()),
        (None, Some(Record::Presence(_))) => writer.info("up".into()),
        (Some(Record::Presence(_)), None) => writer.warn("down".into()),
        _ => {}
    }
}

fn lifecycle(record: &Record) -> Option<&Lifecycle> {
    match record {
        Record::Volume(volume) => Some(&volume.lifecycle),
        Record::Snapshot(snapshot) => Some(&snapshot.lifecycle),
        _ => None,
    }
}

impl EventWriter<'_> {
    fn lifecycle(&mut self, old: Option<&Lifecycle>, new: Option<&Lifecycle>) {
        match (old.map(|lifecycle| lifecycle.phase), new.map(|lifecycle| (lifecycle.phase, &lifecycle.failure))) {
            (Some(_), None) => self.info("removed".into()),
            (old, Some((phase, _))) if old == Some(phase) => {}
            (_, Some((Phase::Failed, Some(retry_status)))) => self.warn(format!("failed: {}", retry_status.failure)),
            (_, Some((phase, _))) => self.info(phase.to_string()),
            (None, None) => {}
        }
    }

    fn snapshot(&mut self, old: &Snapshot, new: &Snapshot) {
        if old.name != new.name {
            self.info(format!("renamed from {}", old.name));
        }
        self.protection(old.protected, new.protected);
    }

    fn protection(&mut self, old: bool, new: bool) {
        if old != new {
            self.info(if new { "protected" } else { "no longer protected" }.into());
        }
    }

    fn volume(&mut self, old: &Volume, new: &Volume) {
        if old.name != new.name {
            self.info(format!("renamed from {}", old.name));
        }
        self.protection(old.spec.is_protected(), new.spec.is_protected());
        if old.restore.is_some() && old.external_id() != new.external_id() {
            self.info("restored from a snapshot".into());
        }
        if old.availability != new.availability {
            self.info(format!("its availability is {}", new.availability));
        }
        if old.provision.is_some() && old.size() != new.size() {
            self.info(format!("expanded to {}", format_size(new.size())));
        }
        if old.spec.mutable_params != new.spec.mutable_params {
            self.info("modified".into());
        }
        self.claims(&old.claims, &new.claims);
    }

    fn claims(&mut self, old: &[Claim], new: &[Claim]) {
        // A volume may have hundreds, of which one has changed.
        let is_same = |(old, new): &(&Claim, &Claim)| old.serial == new.serial;
        let front = old.iter().zip(new).take_while(is_same).count();
        let (old, new) = (&old[front..], &new[front..]);
        let back = old.iter().rev().zip(new.iter().rev()).take_while(is_same).count();
        let (old, new) = (&old[..old.len() - back], &new[..new.len() - back]);

        for claim in new.iter().filter(|claim| old.iter().all(|it| it.serial != claim.serial)) {
            let verb = match claim.intent {
                Intent::Hold => "claimed by",
                Intent::Evict => "evicting",
                Intent::Release => "releasing the claim of",
            };
            self.info(format!("{verb} {} on {}", claim.consumer, claim.node));
        }
        for claim in old {
            if new.iter().all(|it| (&it.consumer, &it.node) != (&claim.consumer, &claim.node)) {
                self.info(format!("unmounted for {} on {}", claim.consumer, claim.node));
            }
        }
    }

    fn mounts(&mut self, catalog: &Catalog, old: &Report, new: &Report) {
        let is_mounted =
            |report: &Report, serial| report.claim(serial).is_some_and(|it| it.progress == ClaimProgress::Mounted);
        let claims = catalog.volume(new.subject).into_iter().flat_map(|volume| &volume.claims);
        for claim in claims.filter(|claim| claim.intent == Intent::Hold) {
            if is_mounted(new, claim.serial) && !is_mounted(old, claim.serial) {
                self.info(format!("mounted for {} on {}", claim.consumer, claim.node));
            }
        }
    }

    fn info(&mut self, message: String) {
        self.out.push(Event { level: Level::Info, kind: self.kind, name: self.name.to_string(), message });
    }

    fn warn(&mut self, message: String) {
        self.out.push(Event { level: Level::Warn, kind: self.kind, name: self.name.to_string(), message });
    }
}
