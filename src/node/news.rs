//! Takes outcomes back to the plugin, site, consumer or client that they belong to.

use log::Level;

use super::Node;
use super::dispatch::Flight;
use super::outcomes::Verdict;
use super::pauses::is_news;
use super::step::Step;
use crate::model::{
    Cause, Code, Failure, Happening, Id, Key, Name, Op, Outcome, PluginCall, Reply, Started, Unknown, WorkNews,
};

impl Node {
    pub fn hear(&mut self, news: WorkNews) {
        match news {
            WorkNews::Finished { task, outcome } => match self.flights.remove(&task) {
                Some(Flight::Check(plugin)) => self.hear_of_check(&plugin, task, outcome),
                Some(Flight::Hook { consumer, op, volumes }) => self.hear_of_hook(&consumer, op, volumes, outcome),
                Some(Flight::Step { site, plugin, locks, expansion }) => {
                    self.locked.retain(|id| !locks.contains(id));
                    self.stale_sites.append(&mut self.held_back);
                    if let Some(lane) = self.lane(plugin.as_ref()) {
                        lane.land();
                    }
                    if let (Some(plugin), Err(failure)) = (&plugin, &outcome) {
                        self.judge_plugin(plugin, failure);
                    }
                    self.hear_of_step(site, outcome, expansion);
                }
                None => {}
            },
            WorkNews::Disconnected(plugin) => {
                let failure =
                    Failure::new(Op::Probe, Code::Unavailable, Cause::Disconnected, "it closed the connection");
                self.judge_plugin(&plugin, &failure);
            }
            WorkNews::Suspect(volume) => {
                if let Some(mounts) = self.sites.get_mut(&volume).and_then(|site| site.mounts.as_mut()) {
                    mounts.suspect = true;
                    self.stale_sites.insert(volume);
                }
            }
        }
    }

    fn judge_plugin(&mut self, name: &Name, failure: &Failure) {
        let Some(plugin) = self.plugins.get_mut(name).filter(|plugin| plugin.facts().is_some()) else { return };
        match (failure.cause, failure.code) {
            (Cause::Disconnected, _) => self.lose_plugin(name, failure),
            (Cause::Status, Code::Unimplemented) => plugin.doubt(),
            _ => {}
        }
    }

    fn hear_of_step(&mut self, id: Id, outcome: Outcome, expansion: Option<Id>) {
        let Some(site) = self.sites.get_mut(&id) else { return };
        let Some((step, op)) = site.busy.take() else { return };
        self.stale_sites.insert(id);
        if let Step::Query(client) = step {
            site.queries.retain(|(asker, _)| *asker != client);
            return self.answers.push((client, outcome));
        }
        site.advancing = outcome.is_ok();
        let mut messages = Vec::new();
        match site.finish(&step, outcome, expansion) {
            Verdict::Done => {
                let attempts =
                    site.pauses.remove(&step).and_then(|pause| pause.trouble).map(|trouble| trouble.attempts);
                messages.extend(
                    attempts.map(|failed| (Level::Info, format!("{op} succeeded after {failed} failed attempts"))),
                );
            }
            Verdict::Open => {}
            Verdict::Poll(cap) => site.pauses.renew(step).poll(cap, self.now, &mut self.random),
            Verdict::Failed { step, failure, given_up } => {
                let trouble = site.pauses.renew(step).fail(failure, given_up, self.now, &mut self.random);
                let sequel = if given_up { "not trying again until something changes" } else { "trying again" };
                messages.extend(is_news(trouble).then(|| (Level::Warn, format!("{trouble}; {sequel}"))));
            }
            Verdict::Lost(lost) => {
                messages.extend(
                    lost.iter().map(|(consumer, why)| (Level::Error, format!("{consumer} has lost its mount: {why}"))),
                );
            }
        }
        for (level, message) in messages {
            let (kind, name) = site.title();
            self.happenings.push(Happening { level, kind, name, message });
        }
    }

    fn hear_of_hook(&mut self, name: &Name, op: Op, volumes: Vec<Id>, outcome: Outcome) {
        self.hooks.land();
        let Some(consumer) = self.consumers.get_mut(name) else { return };
        let has_run = outcome == Ok(Reply::Done);
        let boot = Some(self.machine.boot.clone());
        let record = Started { consumer: name.clone(), volumes, boot, unknown: Unknown::new() };
        consumer.finish(op, record, outcome, self.now, &mut self.random);
        let message = match consumer.trouble() {
            Some(trouble) => is_news(trouble).then(|| (Level::Warn, format!("{trouble}; trying again"))),
            None => has_run.then(|| (Level::Info, format!("its {op} has run"))),
        };
        if let Some((level, message)) = message {
            self.happenings.push(Happening { level, kind: "consumer", name: name.to_string(), message });
        }
        self.unsaved.extend(consumer.stored().map(|_| Key::Started(name.clone())));
        self.stale_sites.extend(consumer.volumes());
        self.stale_consumers.insert(name.clone());
    }

    /// Makes a call that changes nothing, in turn with the other calls on `subject`.
    pub fn ask(&mut self, client: u64, subject: Option<Id>, call: PluginCall) {
        let id = subject.unwrap_or_else(|| self.random.id());
        self.site(id).queries.push_back((client, call));
    }

    /// The client has stopped waiting.
    pub fn forget_question(&mut self, client: u64) {
        for site in self.sites.values_mut().filter(|site| !site.queries.is_empty()) {
            site.queries.retain(|(asker, _)| *asker != client);
            self.stale_sites.insert(site.id);
        }
    }

    pub fn take_answers(&mut self) -> Vec<(u64, Outcome)> {
        std::mem::take(&mut self.answers)
    }

    /// `None` unless the volume is published here, and its plugin is ready.
    pub fn stats_call(&self, volume: Id) -> Option<PluginCall> {
        let site = self.sites.get(&volume)?;
        site.stats_call(&self.surroundings(site))
    }
}
