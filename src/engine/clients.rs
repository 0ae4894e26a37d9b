//! Those who wait for an answer, and the way from what they ask to the requests and goals that it means.

use std::collections::BTreeMap;

use super::digest::News;
use super::{Engine, Now};
use crate::limits;
use crate::model::{Accepted, Answer, Ask, CommitError, Goal, Id, Query, Refusal, Request, WaitOptions};
use crate::timer::Wheel;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Asker {
    /// By the number that it was asked under.
    Api(u64),
    /// Another node, by the id of its forwarded request.
    Peer(Id),
    /// This node's `volumes_dir`.
    Manifests,
    /// The engine itself, which needs no answer.
    Engine,
}

pub struct Client {
    pub asker: Asker,
    pub until_done: bool,
    pub stage: Stage,
}

pub enum Stage {
    /// Its ask is taken up once the catalog is known to be current.
    Behind(Box<Ask>),
    Submitted(Tally),
    Working(Watch),
    /// Its query has no ready plugin to go to yet.
    Routing(Box<Query>),
    /// A plugin, here or on another node, has its query.
    Asked(Box<Query>),
    Halting,
    Finished(Box<Answer>),
}

/// The verdicts on a client's requests.
#[derive(Default)]
pub struct Tally {
    pub outstanding: usize,
    pub accepted: Accepted,
    pub refusals: Vec<Refusal>,
    /// A request was not judged on its merits, so it is worth asking again.
    pub mishap: Option<Box<Answer>>,
}

/// Accepted work, and how far it has come.
pub struct Watch {
    pub accepted: Accepted,
    /// The goals before this one have been reached.
    pub reached: usize,
    /// Only a change of this record can bring the next goal nearer.
    pub subject: Option<Id>,
}

#[derive(Default)]
pub struct Clients {
    pub waiting: BTreeMap<u64, Client>,
    pub timeouts: Wheel<u64>,
    arrivals: Vec<(u64, Asker, bool, Ask)>,
    last: u64,
}

impl Clients {
    pub fn admit(&mut self, client: u64, ask: Ask, wait_options: WaitOptions, now: Now) {
        self.arrive(Asker::Api(client), ask, Some(wait_options), now);
    }

    /// Without patience, it waits for as long as its requests take to be judged.
    pub fn arrive(&mut self, asker: Asker, ask: Ask, wait_options: Option<WaitOptions>, now: Now) {
        self.last += 1;
        if let Some(wait_options) = wait_options {
            self.timeouts.set(self.last, now.saturating_add(wait_options.timeout));
        }
        self.arrivals.push((self.last, asker, wait_options.is_some_and(|wait_options| wait_options.until_done), ask));
    }

    pub fn next_deadline(&self) -> Option<Now> {
        self.timeouts.next_deadline()
    }
}

impl Stage {
    pub fn finished(answer: Answer) -> Self {
        Self::Finished(Box::new(answer))
    }

    pub fn working(accepted: Accepted) -> Self {
        Self::Working(Watch { accepted, reached: 0, subject: None })
    }
}

impl Engine {
    /// Takes up what has been asked since the last turn, in the order it came.
    pub(super) fn serve_clients(&mut self) {
        self.handle_news();
        self.reconcile_manifests();
        for queued in self.queued_commands.take_ended() {
            self.clients.arrive(Asker::Engine, Ask::Change(Request::Dequeue(queued)), None, self.now);
        }
        for (forwarded, query) in std::mem::take(&mut self.digest.questions) {
            let wait_options = WaitOptions { timeout: limits::QUESTION_TIMEOUT, until_done: true };
            self.clients.arrive(Asker::Peer(forwarded), Ask::Query(query), Some(wait_options), self.now);
        }
        for (number, asker, until_done, ask) in std::mem::take(&mut self.clients.arrivals) {
            let stage = match ask {
                // The manager has every record, and the other two need none.
                Ask::Change(_) | Ask::Glance | Ask::Shutdown => self.take_up(number, asker, ask),
                _ => {
                    self.role.catch_up(number, &mut self.digest);
                    Stage::Behind(Box::new(ask))
                }
            };
            self.clients.waiting.insert(number, Client { asker, until_done, stage });
            self.handle_news();
        }
        self.route_queries();
    }

    pub(super) fn handle_news(&mut self) {
        for (number, news) in std::mem::take(&mut self.digest.news) {
            let Some(mut client) = self.clients.waiting.remove(&number) else { continue };
            client.stage = match (client.stage, news) {
                (Stage::Behind(ask), News::CaughtUp) => self.take_up(number, client.asker, *ask),
                (Stage::Asked(_), News::Found(finding)) => {
                    Stage::finished(finding.map_or_else(Answer::Refused, Answer::Found))
                }
                (Stage::Submitted(mut tally), news) => {
                    tally.count(news);
                    Stage::Submitted(tally)
                }
                (stage, _) => stage,
            };
            self.clients.waiting.insert(number, client);
        }
    }

    fn take_up(&mut self, number: u64, asker: Asker, ask: Ask) -> Stage {
        match ask {
            Ask::Change(request) => self.submit(number, vec![request], Tally::default()),
            Ask::Apply { manifest, .. } if asker == Asker::Manifests => self.apply_declared(number, &manifest),
            Ask::Apply { manifest, dry_run } => self.apply(number, &manifest, dry_run),
            Ask::Await(goals) => Stage::working(Accepted { goals, notes: Vec::new() }),
            Ask::Query(query) => Stage::Routing(Box::new(query)),
            Ask::Read | Ask::Glance => Stage::finished(Answer::Done(Accepted::default())),
            Ask::Shutdown => {
                if !self.node.machine().halting {
                    self.tell(log::Level::Info, "shutdown", "taking every volume down".into());
                    self.node.halt();
                    self.role.settle(&mut self.node, &mut self.digest);
                }
                Stage::Halting
            }
        }
    }

    pub(super) fn submit(&mut self, number: u64, requests: Vec<Request>, mut tally: Tally) -> Stage {
        tally.outstanding = requests.len();
        for request in requests {
            self.role.submit(number, request, &mut self.node, &mut self.digest);
        }
        Stage::Submitted(tally)
    }

    pub(super) fn halted(&self) -> Goal {
        Goal::NodeHalted(self.identity.node.clone())
    }
}

impl Tally {
    fn count(&mut self, news: News) {
        match news {
            News::Verdict(Ok(mut accepted)) => {
                self.accepted.goals.append(&mut accepted.goals);
                self.accepted.notes.append(&mut accepted.notes);
            }
            News::Verdict(Err(refusal)) => self.refusals.push(refusal),
            News::Unstored(CommitError { reason, may_be_stored }) => {
                let outcome = match may_be_stored {
                    true => {
                        "the request is dropped, but may still be carried out if the agent is restarted before the \
                             disk works again"
                    }
                    false => "nothing was changed",
                };
                let refusal = format!("{reason}; {outcome}. Free space there or mend the disk, and ask again");
                self.mishap = Some(Box::new(Answer::Refused(refusal)));
            }
            News::Lost => {
                let reason = "the connection to etcd broke before the leader's answer came".into();
                self.mishap = Some(Box::new(Answer::Unanswered(reason)));
            }
            News::CaughtUp | News::Found(_) => return,
        }
        self.outstanding = self.outstanding.saturating_sub(1);
    }
}
