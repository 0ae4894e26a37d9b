//! Those who wait for an answer, and the way from what they ask to the requests, goals and queries that it means.

use std::collections::BTreeMap;
use std::fmt::Display;

use log::Level;

use super::input::{Action, Now};
use super::manifests::{self, Manifests};
use super::queries::{self, Route};
use super::reasons::{Delay, QueryError, RequestError};
use super::role::Role;
use super::state_disk::StateDisk;
use super::submission::Submission;
use super::updates::{Response, Updates};
use super::waits::{self, GoalWait};
use crate::manager::{Conflict, Manager, PlannedChange, Refusal, plan};
use crate::model::{
    Accepted, AgentState, Answer, Ask, Cause, ClaimOwner, DockerRequest, Goal, Id, Outcome, Query, Random, Reply,
    Request, WaitOptions,
};
use crate::node::Node;
use crate::timer::Wheel;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Requester {
    /// By the number that it asked under.
    Api(u64),
    /// Another node, by the id of its forwarded request.
    Peer(Id),
    /// This node's `volumes_dir`.
    Manifests,
    /// The engine itself, which needs no answer.
    Engine,
}

/// The parts of the engine that clients are served with.
pub struct Parts<'a> {
    pub role: &'a mut dyn Role,
    pub node: &'a mut Node,
    pub updates: &'a mut Updates,
    pub manifests: &'a mut Manifests,
    pub disk: &'a StateDisk,
    pub name_prefix: &'a Option<String>,
    pub random: &'a mut Random,
    pub now: Now,
}

#[derive(Default)]
pub struct Clients {
    arrivals: Vec<(u64, Requester, bool, Ask)>,
    waiting: BTreeMap<u64, Client>,
    timeouts: Wheel<u64>,
    last: u64,
}

struct Client {
    number: u64,
    requester: Requester,
    until_done: bool,
    state: State,
}

enum State {
    /// What it asks is begun once the catalog is known to be current.
    CatchingUp(Box<Ask>),
    Submitted(Submission),
    Working(GoalWait),
    /// Its query has no ready plugin to go to yet.
    Routing(Box<Query>),
    /// A plugin, here or on another node, has its query.
    Querying(Box<Query>),
    AwaitingManifests,
    ShuttingDown,
    Finished(Box<Answer>),
}

impl Clients {
    /// Without `wait`, it waits for as long as the manager takes to decide on its requests.
    pub fn admit(&mut self, requester: Requester, ask: Ask, wait: Option<WaitOptions>, now: Now) {
        self.last += 1;
        if let Some(wait) = wait {
            self.timeouts.set(self.last, now.saturating_add(wait.timeout));
        }
        self.arrivals.push((self.last, requester, wait.is_some_and(|wait| wait.until_done), ask));
    }

    pub fn next_deadline(&self) -> Option<Now> {
        self.timeouts.next_deadline()
    }

    /// Begins what has been asked since the last turn, in the order it came.
    pub fn serve(&mut self, parts: &mut Parts) {
        self.handle_responses(parts);
        for (number, requester, until_done, ask) in std::mem::take(&mut self.arrivals) {
            let state = match ask {
                // The manager has every record, and the other two need none.
                Ask::Change(_) | Ask::Glance | Ask::Shutdown | Ask::ForceShutdown => {
                    begin(number, requester, ask, parts)
                }
                _ => {
                    parts.role.catch_up(number, matches!(ask, Ask::Apply { .. }), parts.updates);
                    State::CatchingUp(Box::new(ask))
                }
            };
            self.waiting.insert(number, Client { number, requester, until_done, state });
            self.handle_responses(parts);
        }
        for client in self.waiting.values_mut() {
            client.route_query(parts);
        }
    }

    /// Answers those whose work is done or has failed, or whose time is up. It comes after the commit, so no answer
    /// rests on anything that a power cut could take back.
    pub fn poll_answers(&mut self, parts: &mut Parts) -> Vec<Action> {
        self.handle_responses(parts);
        for (number, outcome) in parts.node.take_answers() {
            self.waiting.entry(number).and_modify(|client| client.handle_plugin_reply(outcome));
        }
        self.waiting.values_mut().for_each(|client| client.conclude_submission(parts));
        let late = self.timeouts.expire(parts.now);
        let has_shut_down = waits::has_shut_down(parts.role, parts.node, parts.disk)
            && parts.role.leave(AgentState::ShutDown, parts.node);
        let mut actions = Vec::new();
        self.waiting.retain(|number, client| {
            let Some(answer) = client.poll_answer(parts, late.contains(number), has_shut_down) else { return true };
            self.timeouts.cancel(number);
            match client.requester {
                Requester::Api(client) => actions.push(Action::Answer { client, answer }),
                Requester::Peer(forwarded) => parts.role.answer_peer(forwarded, answer),
                Requester::Manifests | Requester::Engine => {}
            }
            false
        });
        parts.updates.clear_changed();
        actions.extend(has_shut_down.then_some(Action::Exit));
        actions
    }

    fn handle_responses(&mut self, parts: &mut Parts) {
        for (number, response) in parts.updates.take_responses() {
            let Some(mut client) = self.waiting.remove(&number) else { continue };
            client.state = match (client.state, response) {
                (State::CatchingUp(ask), Response::CaughtUp) => begin(number, client.requester, *ask, parts),
                (State::Querying(_), Response::Answered(answer)) => finished(answer),
                (State::Submitted(mut submission), response) => {
                    submission.handle(response);
                    State::Submitted(submission)
                }
                (state, _) => state,
            };
            self.waiting.insert(number, client);
        }
    }
}

impl Client {
    fn route(&self, query: &Query, parts: &Parts) -> Result<Route, QueryError> {
        Ok(match (queries::route(parts.role.catalog(), parts.node, query)?, self.requester) {
            (Route::Peer(_), Requester::Peer(_)) => Route::Later(Delay::Misrouted(parts.node.machine().name.clone())),
            (route, _) => route,
        })
    }

    fn route_query(&mut self, parts: &mut Parts) {
        let State::Routing(query) = &self.state else { return };
        match self.route(query, parts) {
            Ok(Route::Here(subject, call)) => parts.node.ask(self.number, subject, *call),
            Ok(Route::Peer(peer)) => parts.role.ask_peer(self.number, peer, Query::clone(query)),
            Ok(Route::Later(_)) => return,
            Err(error) => {
                self.state = refused(error);
                return;
            }
        }
        self.state = State::Querying(query.clone());
    }

    fn handle_plugin_reply(&mut self, outcome: Outcome) {
        let State::Querying(query) = &self.state else { return };
        self.state = match outcome {
            Ok(Reply::Found(finding)) => finished(Answer::Found(*finding)),
            Ok(_) => refused(QueryError::UnexpectedReply),
            Err(failure) if failure.cause == Cause::Disconnected => State::Routing(query.clone()),
            Err(failure) if failure.cause == Cause::Status => {
                finished(Answer::QueryFailed(failure.code, failure.to_string()))
            }
            Err(failure) => refused(failure),
        };
    }

    fn conclude_submission(&mut self, parts: &mut Parts) {
        if let State::Submitted(submission) = &mut self.state
            && let Some(outcome) = submission.take_outcome()
        {
            self.state = match outcome {
                outcome if self.requester == Requester::Manifests => {
                    parts.manifests.conclude(outcome, parts.updates, parts.now);
                    finished(Answer::Done(Accepted::default()))
                }
                Ok((accepted, refusals)) if refusals.is_empty() => State::Working(GoalWait::new(accepted)),
                Ok((_, refusals)) => refused(RequestError::Refused(refusals)),
                Err(lost @ RequestError::AnswerLost) => finished(Answer::Unanswered(lost.to_string())),
                Err(error) => refused(error),
            };
        }
    }

    fn poll_answer(&mut self, parts: &mut Parts, is_late: bool, has_shut_down: bool) -> Option<Answer> {
        let must_answer = is_late || !self.until_done;
        match &mut self.state {
            State::Finished(answer) => Some(std::mem::replace(answer, Answer::Done(Accepted::default()))),
            State::Working(wait) => wait.poll(parts.role, parts.disk, parts.updates, must_answer),
            State::AwaitingManifests if parts.manifests.verdict().is_some() => {
                Some(match parts.manifests.verdict()? {
                    [] => Answer::Done(Accepted::default()),
                    refusals => Answer::Refused(RequestError::Refused(refusals.to_vec()).to_string()),
                })
            }
            State::ShuttingDown if has_shut_down => Some(waits::shutdown_done(parts.role, parts.node, parts.disk)),
            State::ShuttingDown => must_answer.then(|| waits::shutdown_pending(parts.role, parts.node, parts.disk)),
            _ if !is_late => None,
            _ => {
                parts.role.forget(self.number);
                parts.node.forget_question(self.number);
                Some(Answer::Unanswered(self.delay(parts).map_or_else(|error| error.to_string(), |it| it.to_string())))
            }
        }
    }

    /// What it was waiting for, if it has had no word at all.
    fn delay(&self, parts: &Parts) -> Result<Delay, QueryError> {
        Ok(match (&self.state, parts.role.outage()) {
            (State::Routing(query), _) => match self.route(query, parts)? {
                Route::Later(delay) => delay,
                Route::Here(..) | Route::Peer(_) => Delay::Plugin,
            },
            (_, Some(outage)) => Delay::Outage(outage),
            (State::Querying(_), None) => Delay::PluginReply,
            (State::Submitted(_), None) => Delay::Leader,
            (_, None) => Delay::Etcd,
        })
    }
}

fn begin(number: u64, requester: Requester, ask: Ask, parts: &mut Parts) -> State {
    let here = &parts.disk.identity().node;
    match ask {
        Ask::Change(request @ Request::AcceptRestore) => submit(
            number,
            vec![request],
            Accepted { goals: vec![Goal::RestoreDone], notes: Vec::new() },
            Vec::new(),
            parts,
        ),
        Ask::Change(Request::RenameVolume { name, .. }) if parts.manifests.declares(&name) => {
            refused(Refusal::Declared(name))
        }
        Ask::Change(request) => submit(number, vec![request], Accepted::default(), Vec::new(), parts),
        Ask::Apply { manifest, .. } if requester == Requester::Manifests => {
            let plan = plan::plan(parts.role.catalog(), &manifest, here, &ClaimOwner::Declared(here.clone()));
            let conflicts = plan.conflicts.iter().map(Conflict::to_string).collect();
            submit(number, plan.requests, Accepted::default(), conflicts, parts)
        }
        Ask::Apply { manifest, dry_run } => {
            let copy = parts.role.catalog().clone();
            let trial = Manager::new(copy, here.clone(), parts.name_prefix.clone(), parts.random.number(), parts.now);
            let plan = match manifests::plan_whole(trial, &manifest, here) {
                Ok(plan) => plan,
                Err(error) => return refused(error),
            };
            let notes = plan.changes.iter().map(PlannedChange::to_string).collect();
            if dry_run {
                return finished(Answer::Done(Accepted { goals: Vec::new(), notes }));
            }
            submit(number, plan.requests, Accepted { goals: plan.goals, notes }, Vec::new(), parts)
        }
        Ask::Await(goals) => State::Working(GoalWait::new(Accepted { goals, notes: Vec::new() })),
        Ask::Query(query) => State::Routing(Box::new(query)),
        Ask::Read | Ask::Glance => finished(Answer::Done(Accepted::default())),
        Ask::Declared => State::AwaitingManifests,
        Ask::ForceShutdown => {
            parts.node.disregard_containers();
            begin(number, requester, Ask::Shutdown, parts)
        }
        Ask::Shutdown => {
            if !parts.node.machine().halting {
                parts.updates.log(Level::Info, "shutdown", "taking every volume down");
                parts.node.halt();
                parts.role.settle(parts.node, parts.updates);
            }
            State::ShuttingDown
        }
    }
}

fn submit(number: u64, requests: Vec<Request>, accepted: Accepted, refusals: Vec<String>, parts: &mut Parts) -> State {
    let submission = Submission::new(requests.len(), accepted, refusals);
    for request in requests {
        if let Request::Docker(DockerRequest::Release { consumer }) = &request {
            parts.node.container_stopped(consumer);
        }
        parts.role.submit(number, request, parts.node, parts.updates);
    }
    State::Submitted(submission)
}

fn finished(answer: Answer) -> State {
    State::Finished(Box::new(answer))
}

fn refused(reason: impl Display) -> State {
    finished(Answer::Refused(reason.to_string()))
}
