//! Answers the clients whose work is done, has failed, or has outlasted their patience.

use super::clients::{Asker, Client, Stage, Tally, Watch};
use super::{Action, Engine};
use crate::limits;
use crate::manager::Progress;
use crate::model::{Accepted, Activity, Answer};

impl Engine {
    /// Comes after the commit, so no answer rests on anything that a power cut could take back.
    pub(super) fn answer_clients(&mut self) -> Vec<Action> {
        self.handle_news();
        self.handle_findings();
        let late = self.clients.timeouts.expire(self.now);
        let has_halted = self.has_halted();
        let mut actions = Vec::new();
        let mut waiting = std::mem::take(&mut self.clients.waiting);
        waiting.retain(|number, client| {
            let Some(answer) = self.answer_for(*number, client, late.contains(number), has_halted) else { return true };
            self.clients.timeouts.cancel(number);
            match (client.asker, answer) {
                (Asker::Api(client), answer) => actions.push(Action::Answer { client, answer }),
                (Asker::Peer(forwarded), Answer::Found(finding)) => self.role.answer_peer(forwarded, Ok(finding)),
                (Asker::Peer(forwarded), Answer::Refused(why) | Answer::Unanswered(why)) => {
                    self.role.answer_peer(forwarded, Err(why));
                }
                _ => {}
            }
            false
        });
        self.clients.waiting = waiting;
        (self.digest.subjects, self.digest.everything) = Default::default();
        actions.extend(has_halted.then_some(Action::Exit));
        actions
    }

    fn answer_for(&mut self, number: u64, client: &mut Client, is_late: bool, has_halted: bool) -> Option<Answer> {
        if let Stage::Submitted(tally) = &mut client.stage
            && tally.outstanding == 0
        {
            let tally = std::mem::take(tally);
            client.stage =
                if client.asker == Asker::Manifests { self.conclude_declared(tally) } else { conclude(tally) };
        }
        let must_answer = is_late || !client.until_done;
        match &mut client.stage {
            Stage::Finished(answer) => Some(std::mem::replace(answer, Answer::Done(Accepted::default()))),
            Stage::Working(watch) => self.check(watch, must_answer),
            Stage::Halting if has_halted => {
                Some(Answer::Done(Accepted { goals: Vec::new(), notes: self.halt_notes() }))
            }
            Stage::Halting => must_answer.then(|| self.halting()),
            _ if !is_late => None,
            stage => {
                self.role.forget(number);
                self.node.forget_question(number);
                Some(Answer::Unanswered(self.delay(stage, client.asker)))
            }
        }
    }

    fn check(&self, watch: &mut Watch, must_answer: bool) -> Option<Answer> {
        let may_have_moved =
            self.digest.everything || watch.subject.is_none_or(|id| self.digest.subjects.contains(&id));
        if !may_have_moved && !must_answer {
            return None;
        }
        while let Some(goal) = watch.accepted.goals.get(watch.reached) {
            match self.role.catalog().progress(goal) {
                Progress::Done => watch.reached += 1,
                Progress::Failed(refusal) => return Some(Answer::Refused(refusal)),
                open if must_answer => return Some(self.pending(std::mem::take(&mut watch.accepted), &open)),
                open => {
                    watch.subject = if let Progress::Pending(id) = open { Some(id) } else { None };
                    return None;
                }
            }
        }
        Some(Answer::Done(std::mem::take(&mut watch.accepted)))
    }

    fn pending(&self, accepted: Accepted, progress: &Progress) -> Answer {
        let Activity { step, retry_status } = self.role.catalog().describe(progress);
        let outage = self.role.outage().map(|outage| format!("waiting for etcd: {}", outage.reason));
        let disk = self.disk_fault.as_ref().map(|fault| format!("waiting for the state disk: {}", fault.reason));
        Answer::Pending { accepted, step: outage.or(disk).or(step).unwrap_or_default(), retry_status }
    }

    /// Without etcd or the state disk nothing can be detached, and the power is about to go anyway.
    fn has_halted(&self) -> bool {
        let disk_is_dead = self.disk_fault.as_ref().is_some_and(|it| it.attempts >= limits::COMMITS_BEFORE_SHUTDOWN);
        self.node.machine().halting
            && self.node.still_up().is_none()
            && (self.role.outage().is_some() || disk_is_dead || self.is_detached())
    }

    fn is_detached(&self) -> bool {
        self.role.catalog().progress(&self.halted()) == Progress::Done
    }

    fn halt_notes(&self) -> Vec<String> {
        let fault = self.disk_fault.as_ref().filter(|_| !self.is_detached());
        Vec::from_iter(fault.map(|fault| format!("the volumes are unmounted, but not detached: {}", fault.reason)))
    }

    fn halting(&self) -> Answer {
        let accepted = Accepted { goals: vec![self.halted()], notes: Vec::new() };
        match self.node.still_up() {
            Some((id, name)) => Answer::Pending {
                accepted,
                step: format!("volume {name} is still up"),
                retry_status: self.node.report(id).and_then(|report| report.retry_status.as_deref().cloned()),
            },
            None => self.pending(accepted, &self.role.catalog().progress(&self.halted())),
        }
    }

    /// What a client that has had no word at all was waiting for.
    fn delay(&self, stage: &Stage, asker: Asker) -> String {
        match (stage, self.role.outage()) {
            (Stage::Routing(query), _) => self.why_unrouted(query, asker),
            (Stage::Asked(_), None) => "the plugin has not answered".into(),
            (_, Some(outage)) => format!("waiting for etcd: {}", outage.reason),
            (Stage::Submitted(_), None) => "waiting for the cluster's leader".into(),
            (_, None) => "waiting for etcd".into(),
        }
    }
}

fn conclude(tally: Tally) -> Stage {
    match tally.mishap {
        Some(answer) => Stage::Finished(answer),
        None if tally.refusals.is_empty() => Stage::working(tally.accepted),
        None => Stage::finished(Answer::Refused(lines(&tally.refusals))),
    }
}

/// The first few reasons, one on a line.
pub fn lines(reasons: &[String]) -> String {
    match reasons.split_at_checked(limits::NAMED_IN_MESSAGE) {
        Some((first, rest)) if !rest.is_empty() => format!("{}\nand {} more", first.join("\n"), rest.len()),
        _ => reasons.join("\n"),
    }
}
