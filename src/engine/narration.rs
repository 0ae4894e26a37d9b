//! Puts a change of one record into words, for the log and for `berth events`.

use log::Level;

use crate::manager::Catalog;
use crate::model::{ClaimProgress, Event, Intent, Lifecycle, Name, Phase, Record, Report, Volume, format_size};

struct Story<'a> {
    kind: &'static str,
    name: &'a Name,
    out: &'a mut Vec<Event>,
}

pub fn narrate(catalog: &Catalog, old: Option<&Record>, new: Option<&Record>, out: &mut Vec<Event>) {
    let Some(record) = new.or(old) else { return };
    let (kind, name) = match record {
        Record::Volume(volume) => ("volume", &volume.name),
        Record::Snapshot(snapshot) => ("snapshot", &snapshot.name),
        Record::Queued(queued) => ("consumer", &queued.mount_request.consumer),
        Record::Node(node) if catalog.is_clustered() || old.is_some() => ("node", &node.name),
        Record::Presence(presence) if catalog.is_clustered() => ("node", &presence.name),
        Record::Report(report) => match catalog.volume(report.subject) {
            Some(volume) => ("volume", &volume.name),
            None => return,
        },
        _ => return,
    };
    let mut story = Story { kind, name, out };
    story.lifecycle(old.and_then(lifecycle), new.and_then(lifecycle));
    match (old, new) {
        (Some(Record::Volume(old)), Some(Record::Volume(new))) => story.volume(old, new),
        (Some(Record::Report(old)), Some(Record::Report(new))) => story.mounts(catalog, old, new),
        (None, Some(Record::Queued(queued))) => {
            story.say(format!("in line: {}", catalog.why_queued(&queued.mount_request)))
        }
        (Some(Record::Node(old)), Some(Record::Node(new))) if old.standing == new.standing => {}
        (_, Some(Record::Node(node))) => story.say(node.standing.to_string()),
        (Some(Record::Node(_)), None) => story.say("removed".into()),
        (None, Some(Record::Presence(_))) => story.say("up".into()),
        (Some(Record::Presence(_)), None) => story.warn("down".into()),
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

impl Story<'_> {
    fn lifecycle(&mut self, old: Option<&Lifecycle>, new: Option<&Lifecycle>) {
        match (old.map(|lifecycle| lifecycle.phase), new.map(|lifecycle| (lifecycle.phase, &lifecycle.failure))) {
            (Some(_), None) => self.say("removed".into()),
            (old, Some((phase, _))) if old == Some(phase) => {}
            (_, Some((Phase::Failed, Some(retry_status)))) => self.warn(format!("failed: {}", retry_status.failure)),
            (_, Some((phase, _))) => self.say(phase.to_string()),
            (None, None) => {}
        }
    }

    fn volume(&mut self, old: &Volume, new: &Volume) {
        if old.availability != new.availability {
            self.say(format!("its availability is {}", new.availability));
        }
        if old.provision.is_some() && old.size() != new.size() {
            self.say(format!("expanded to {}", format_size(new.size())));
        }
        if old.spec.mutable_params != new.spec.mutable_params {
            self.say("modified".into());
        }
        for claim in new.claims.iter().filter(|claim| old.claims.iter().all(|it| it.serial != claim.serial)) {
            let verb = match claim.intent {
                Intent::Hold => "claimed by",
                Intent::Evict => "evicting",
                Intent::Release => "releasing the claim of",
            };
            self.say(format!("{verb} {} on {}", claim.consumer, claim.node));
        }
        for claim in &old.claims {
            if new.claims_on(&claim.node).all(|it| it.consumer != claim.consumer) {
                self.say(format!("unmounted for {} on {}", claim.consumer, claim.node));
            }
        }
    }

    fn mounts(&mut self, catalog: &Catalog, old: &Report, new: &Report) {
        let is_mounted =
            |report: &Report, serial| report.claim(serial).is_some_and(|it| it.progress == ClaimProgress::Mounted);
        let claims = catalog.volume(new.subject).into_iter().flat_map(|volume| &volume.claims);
        for claim in claims.filter(|claim| claim.intent == Intent::Hold) {
            if is_mounted(new, claim.serial) && !is_mounted(old, claim.serial) {
                self.say(format!("mounted for {} on {}", claim.consumer, claim.node));
            }
        }
    }

    fn say(&mut self, message: String) {
        self.out.push(Event { level: Level::Info, kind: self.kind, name: self.name.to_string(), message });
    }

    fn warn(&mut self, message: String) {
        self.out.push(Event { level: Level::Warn, kind: self.kind, name: self.name.to_string(), message });
    }
}
