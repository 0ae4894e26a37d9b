//! Puts a change of one record into words, for the log and for `berth events`.

use log::Level;

use crate::manager::Catalog;
use crate::model::{ClaimProgress, Happening, Intent, Life, Name, Phase, Record, Report, Volume, format_size};

struct Story<'a> {
    kind: &'static str,
    name: &'a Name,
    out: &'a mut Vec<Happening>,
}

pub fn narrate(catalog: &Catalog, old: Option<&Record>, new: Option<&Record>, out: &mut Vec<Happening>) {
    let Some(record) = new.or(old) else { return };
    let (kind, name) = match record {
        Record::Volume(volume) => ("volume", &volume.name),
        Record::Snapshot(snapshot) => ("snapshot", &snapshot.name),
        Record::Queued(queued) => ("consumer", &queued.demand.consumer),
        Record::Node(node) if catalog.is_clustered() || old.is_some() => ("node", &node.name),
        Record::Presence(presence) if catalog.is_clustered() => ("node", &presence.name),
        Record::Report(report) => match catalog.volume(report.subject) {
            Some(volume) => ("volume", &volume.name),
            None => return,
        },
        _ => return,
    };
    let mut story = Story { kind, name, out };
    story.life(old.and_then(life), new.and_then(life));
    match (old, new) {
        (Some(Record::Volume(old)), Some(Record::Volume(new))) => story.volume(old, new),
        (Some(Record::Report(old)), Some(Record::Report(new))) => story.mounts(catalog, old, new),
        (None, Some(Record::Queued(queued))) => story.say(format!("in line: {}", catalog.why_queued(&queued.demand))),
        (Some(Record::Node(old)), Some(Record::Node(new))) if old.standing == new.standing => {}
        (_, Some(Record::Node(node))) => story.say(node.standing.to_string()),
        (Some(Record::Node(_)), None) => story.say("removed".into()),
        (None, Some(Record::Presence(_))) => story.say("up".into()),
        (Some(Record::Presence(_)), None) => story.warn("down".into()),
        _ => {}
    }
}

fn life(record: &Record) -> Option<&Life> {
    match record {
        Record::Volume(volume) => Some(&volume.life),
        Record::Snapshot(snapshot) => Some(&snapshot.life),
        _ => None,
    }
}

impl Story<'_> {
    fn life(&mut self, old: Option<&Life>, new: Option<&Life>) {
        match (old.map(|life| life.phase), new.map(|life| (life.phase, &life.failure))) {
            (Some(_), None) => self.say("removed".into()),
            (old, Some((phase, _))) if old == Some(phase) => {}
            (_, Some((Phase::Failed, Some(trouble)))) => self.warn(format!("failed: {}", trouble.failure)),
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
        self.out.push(Happening { level: Level::Info, kind: self.kind, name: self.name.to_string(), message });
    }

    fn warn(&mut self, message: String) {
        self.out.push(Happening { level: Level::Warn, kind: self.kind, name: self.name.to_string(), message });
    }
}
