//! The turn: events in, one commit, actions out. Pure but for the store that it is lent.
//!
//! The engine joins a [`Node`] to a manager, which is in this process or behind etcd, and to the clients that wait.

mod assignments;
mod clients;
mod health;
mod identity;
mod input;
mod manifests;
#[cfg(feature = "cluster")]
mod member;
mod problem_events;
mod problems;
mod queries;
mod queued_commands;
mod reasons;
mod record_events;
mod role;
mod shared_problems;
mod standalone;
mod state_disk;
mod submission;
mod updates;
mod view;
mod waits;

use log::Level;

use crate::limits;
use crate::manager::Title;
use crate::model::{AgentState, Ask, Identity, Problem, Random, Request, Store, View, WaitOptions, WallClock};
use crate::node::{Machine, Node, WatchdogState};
use clients::{Clients, Parts, Requester};
pub use input::*;
use manifests::Manifests;
use problem_events::ProblemEvents;
use problems::Problems;
use queued_commands::QueuedCommands;
pub use reasons::*;
use role::Role;
use shared_problems::SharedProblems;
use standalone::Standalone;
use state_disk::StateDisk;
use updates::Updates;
use view::EngineView;

pub struct Engine {
    node: Node,
    role: Box<dyn Role>,
    disk: StateDisk,
    clients: Clients,
    manifests: Manifests,
    queued_commands: QueuedCommands,
    problems: Problems,
    shared_problems: SharedProblems,
    is_stopping: bool,
    problem_events: ProblemEvents,
    updates: Updates,
    name_prefix: Option<String>,
    random: Random,
    now: Now,
}

impl Engine {
    pub fn new(mut setup: Setup) -> Result<Self, StartError> {
        let mut random = Random(setup.seed);
        let stored = identity::stored(&setup.records);
        let identity = identity::renew(stored, &setup, &mut random)?;
        // Where nothing is mounted, a path that is still there proves nothing after a reboot.
        if !setup.survey.can_bind && stored.is_some_and(|stored| stored.boot != identity.boot) {
            setup.survey.live.clear();
        }
        let machine = Machine {
            name: identity.node.clone(),
            id: identity.machine,
            session: random.id(),
            boot: identity.boot.clone(),
            can_bind: setup.survey.can_bind,
            claims_dir: std::mem::take(&mut setup.claims_dir),
            synced: false,
            hook_timeout: setup.hook_timeout,
            in_cluster: setup.cluster.is_some(),
            stopping: false,
            halting: false,
            waits_for_containers: true,
            fence: None,
            watchdog: setup
                .cluster
                .as_ref()
                .and_then(|cluster| cluster.watchdog_timeout)
                .map(|_| WatchdogState::Unarmed),
        };
        let identity_is_stored = stored == Some(&identity);
        let mut node = Node::new(machine, setup.health, &setup.records, &setup.survey, random.number());
        node.configure(std::mem::take(&mut setup.plugins));
        let name_prefix = setup.name_prefix.clone();
        let role = new_role(setup, &identity, &mut node, random.number())?;
        let mut queued_commands = QueuedCommands::default();
        queued_commands.reconcile(role.catalog(), role.catalog().line(0).map(|queued| queued.id), &identity.node);
        let mut updates = Updates::default();
        updates.recheck_secrets();
        Ok(Self {
            node,
            role,
            disk: StateDisk::new(identity, identity_is_stored),
            clients: Clients::default(),
            manifests: Manifests::default(),
            queued_commands,
            problems: Problems::default(),
            shared_problems: SharedProblems::default(),
            is_stopping: false,
            problem_events: ProblemEvents::default(),
            updates,
            name_prefix,
            random,
            now: Now::ZERO,
        })
    }

    pub fn identity(&self) -> &Identity {
        self.disk.identity()
    }

    /// Whether a consumer is paused for a snapshot.
    pub fn has_paused_consumers(&self) -> bool {
        self.node.has_paused_consumers()
    }

    pub fn view(&self) -> impl View {
        let Self { role, node, disk, manifests, problems, .. } = self;
        EngineView { role: &**role, node, disk, manifests, problems }
    }

    /// Takes note of an event. Nothing comes of it before the next turn.
    pub fn handle(&mut self, now: Now, input: Input) {
        self.advance(now);
        match &input {
            Input::Work(_) | Input::Etcd(_) | Input::WallClock(_) => {}
            // Whoever has seen a problem in the status finds its event too. At the start, no plugin is ready yet.
            Input::Ask { ask: Ask::Glance, .. } => {
                self.problem_events.review_within(limits::PROBLEM_REVIEW.saturating_sub(now), now)
            }
            _ => self.review_problems_soon(),
        }
        match input {
            Input::Ask { client, ask, wait_options } => {
                self.clients.admit(Requester::Api(client), ask, Some(wait_options), now);
            }
            Input::Work(event) => {
                self.role.handle_work(&event, &mut self.updates);
                self.queued_commands.handle_work(&event);
                self.node.handle(event);
            }
            Input::Etcd(event) => self.role.handle_etcd(event, &self.node, &mut self.updates),
            Input::Configured(Ok(plugins)) => {
                self.problems.set_config_fault(None);
                self.node.configure(plugins);
                self.review_secrets();
            }
            Input::Configured(Err(fault)) => {
                self.updates.log(Level::Error, "config", &fault);
                self.problems.set_config_fault(Some(fault));
            }
            Input::HealthConfigured(config) => self.node.configure_health(config),
            Input::Watchdog(event) => self.role.handle_watchdog(event, &mut self.updates),
            Input::Stop => {
                self.is_stopping = true;
                self.node.stop();
            }
            Input::Declared(manifest) => {
                self.manifests.declare(manifest, &mut self.updates, now);
                self.manifests.movable().into_iter().for_each(|consumers| self.role.declare(consumers));
            }
            Input::WallClock(since_1970) => self.role.set_wall_clock(WallClock { at: now, since_1970 }),
            Input::SecretsChanged => self.review_secrets(),
            Input::SecretsMissing(mut names) => {
                names.truncate(limits::PROBLEMS);
                self.node.set_missing_secrets(names);
            }
            Input::DataMarker(pool, marker) => self.disk.set_data_marker(pool, marker),
        }
    }

    /// Decides all that can be decided, stores it in one commit, and only then gives what is to be done.
    pub fn turn(&mut self, now: Now, store: &mut dyn Store) -> Vec<Action> {
        self.advance(now);
        self.role.settle(&mut self.node, &mut self.updates);
        self.admit_own_clients();
        self.with_clients(Clients::serve);
        self.role.settle(&mut self.node, &mut self.updates);

        let unstored =
            self.disk.commit(store, &mut *self.role, &mut self.node, &mut self.updates, &mut self.random, now);

        // Secrets go first: the calls that follow may need them.
        let mut actions = self.poll_secrets();
        actions.extend(self.node.dispatch(&unstored).into_iter().map(Action::Run));
        self.queued_commands.reconcile(self.role.catalog(), self.updates.changed(), &self.node.machine().name);
        actions.extend(self.queued_commands.poll_check(now, || self.node.task_id()).map(Action::Run));
        if self.node.take_pools_changed() || !self.updates.is_empty() {
            self.review_problems_soon();
        }
        let answers = self.with_clients(Clients::poll_answers);
        let has_stopped = self.is_stopping && self.role.leave(AgentState::Stopped, &self.node);
        self.share_problems();
        actions.extend(self.role.poll_writes(&mut self.node, &mut self.updates));
        actions.extend(self.poll_transitions());
        actions.extend(self.node.take_events().into_iter().chain(self.updates.take_events()).map(Action::Tell));
        actions.extend(self.poll_problem_events());
        actions.extend(answers);
        actions.extend(has_stopped.then_some(Action::Exit));
        actions
    }

    /// When to take a turn although no event has come.
    pub fn next_deadline(&self) -> Option<Now> {
        let deadlines = [
            // Steps that wait for the disk would be put off again at once.
            (self.node.is_unsettled() && self.disk.fault().is_none()).then_some(self.now),
            self.disk.next_deadline(),
            self.node.next_deadline(),
            self.role.next_deadline(),
            self.clients.next_deadline(),
            self.manifests.next_deadline(),
            self.problem_events.next_deadline(),
            self.queued_commands.next_deadline(),
            self.shared_problems.next_deadline(),
        ];
        deadlines.into_iter().flatten().min()
    }

    fn advance(&mut self, now: Now) {
        self.now = now;
        self.node.advance(now);
        self.role.advance(now);
        self.role.set_wall_clock(self.role.wall_clock().advanced_to(now));
    }

    /// What the engine asks for itself, and for other nodes, goes the same way as what a user asks.
    fn admit_own_clients(&mut self) {
        if let Some(manifest) = self.manifests.take_due(self.now) {
            self.clients.admit(Requester::Manifests, Ask::Apply { manifest, dry_run: false }, None, self.now);
        }
        for queued in self.queued_commands.take_ended() {
            self.clients.admit(Requester::Engine, Ask::Change(Request::Dequeue(queued)), None, self.now);
        }
        if self.role.catalog().is_clustered() && self.role.outage().is_none() {
            let here = &self.node.machine().name;
            for request in self.manifests.follow_declarations(self.role.catalog(), here, &mut self.updates, self.now) {
                self.clients.admit(Requester::Engine, Ask::Change(request), None, self.now);
            }
        }
        for (forwarded, query) in self.updates.take_peer_queries() {
            let wait = WaitOptions { timeout: limits::QUESTION_TIMEOUT, until_done: true };
            self.clients.admit(Requester::Peer(forwarded), Ask::Query(query), Some(wait), self.now);
        }
    }

    fn with_clients<T>(&mut self, verb: impl FnOnce(&mut Clients, &mut Parts) -> T) -> T {
        let Self { clients, role, node, updates, manifests, disk, name_prefix, random, now, .. } = self;
        verb(clients, &mut Parts { role: &mut **role, node, updates, manifests, disk, name_prefix, random, now: *now })
    }

    fn share_problems(&mut self) {
        let Self { role, node, disk, manifests, problems, shared_problems, now, .. } = self;
        if !role.catalog().is_clustered() {
            return;
        }
        let own =
            || problems.own(&**role, node, disk, manifests).take(limits::SHARED_PROBLEMS).map(Problem::from).collect();
        if let Some(problems) = shared_problems.poll(*now, own) {
            role.share_problems(problems);
        }
    }

    fn review_secrets(&mut self) {
        self.updates.recheck_secrets();
        self.node.try_everything_again();
    }

    fn poll_secrets(&mut self) -> Vec<Action> {
        let mut actions = Vec::new();
        if self.updates.take_sealed_secrets_changed() {
            actions.push(Action::SealedSecrets(self.role.catalog().sealed_secrets()));
            self.review_secrets();
        }
        if self.updates.take_secret_refs_changed() {
            actions.push(Action::CheckSecrets(self.role.catalog().secret_names()));
        }
        actions
    }

    fn review_problems_soon(&mut self) {
        let thousands = u32::try_from(self.role.catalog().volume_count() / 1000).unwrap_or(u32::MAX);
        self.problem_events.review_within(limits::PROBLEM_REVIEW.saturating_mul(thousands.max(1)), self.now);
    }

    fn poll_problem_events(&mut self) -> Vec<Action> {
        let interval = self.node.health().config().interval;
        if !self.problem_events.is_due(interval, self.now) {
            return Vec::new();
        }
        let problems = self.problems.list(&*self.role, &self.node, &self.disk, &self.manifests).map(Problem::from);
        let told = self.problem_events.review(problems, interval * limits::STEADY_INTERVALS, self.now);
        told.into_iter().map(|(problem, change)| Action::TellProblem(problem, change)).collect()
    }

    fn poll_transitions(&mut self) -> Vec<Action> {
        let mut actions = Vec::new();
        for (id, transition) in self.node.take_transitions() {
            let volume = self.node.name_of(id).cloned().map_or_else(|| self.role.catalog().title(id), Title::Volume);
            self.problems.handle_transition(&volume, transition);
            actions.push(Action::Transition(volume, transition));
        }
        actions
    }
}

fn new_role(setup: Setup, identity: &Identity, node: &mut Node, seed: u64) -> Result<Box<dyn Role>, StartError> {
    match setup.cluster {
        None => Ok(Box::new(Standalone::new(setup.records, setup.name_prefix, node, seed)?)),
        #[cfg(feature = "cluster")]
        Some(cluster) => {
            Ok(Box::new(member::Member::new(cluster, identity, &setup.records, setup.name_prefix, node, seed)))
        }
        #[cfg(not(feature = "cluster"))]
        Some(_) => Err(StartError::BuiltWithoutCluster(identity.node.clone())),
    }
}
