//! The engine thread: wait for a message or a deadline, take a turn, and carry out what it decided.

use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, never, select};

use super::built_in::BuiltIn;
use super::data_gate::{DataGate, Passed};
use super::etcd::Etcd;
use super::inbox::{Client, Message};
use super::inputs::Inputs;
use super::notify::Notifier;
use super::process;
use super::state::State;
use crate::api::{self, EventLog};
use crate::csi::Plugins;
use crate::engine::{Action, Engine, Input, Now};
use crate::host::{Host, Secrets};
use crate::limits::{RESUME_WAIT, TRIM_AFTER_MESSAGES, TRIM_AFTER_QUIET, TURN_MESSAGES};
use crate::model::{Event, ProblemChange, Task, View, Work};

pub struct Agent {
    pub started: Instant,
    pub engine: Engine,
    pub state: State,
    pub plugins: Plugins,
    pub host: Host,
    pub built_in: BuiltIn,
    /// `None` once the built-in plugin's data has been found in step with the records.
    pub gate: Option<DataGate>,
    pub etcd: Etcd,
    pub inputs: Inputs,
    pub secrets: Arc<Secrets>,
    pub events: Arc<EventLog>,
    pub notifier: Arc<Notifier>,
    pub clients: Clients,
}

/// Those who wait for an answer, by the number that the engine knows them by.
#[derive(Default)]
pub struct Clients {
    waiting: BTreeMap<u64, Client>,
    last: u64,
}

impl Agent {
    /// Returns after a signal to stop or a finished shutdown.
    pub fn run(mut self, messages: &Receiver<Message>, servers: Vec<api::Server>) {
        self.notifier.ready();
        let mut start_up_pages = process::StartUpPages::unmap();
        let mut feeding = self.notifier.feeding_interval.map(|_| Now::ZERO);
        // Loading the state was a burst too.
        let mut since_trim = TRIM_AFTER_MESSAGES;
        let mut first = None;
        let mut passed = self.gate.as_ref().map_or_else(never, |gate| gate.passed.clone());
        loop {
            for message in first.into_iter().chain(messages.try_iter()).take(TURN_MESSAGES) {
                since_trim += 1;
                start_up_pages.count_message();
                self.receive(message);
            }
            if self.turn() {
                self.resume_consumers(messages);
                return self.stop(servers);
            }

            let now = self.started.elapsed();
            if feeding.is_some_and(|due| due <= now) {
                self.notifier.feed_watchdog();
                feeding = self.notifier.feeding_interval.map(|interval| now.saturating_add(interval));
            }
            let trimming = (since_trim >= TRIM_AFTER_MESSAGES).then(|| now + TRIM_AFTER_QUIET);
            let deadline = [self.engine.next_deadline(), feeding, trimming].into_iter().flatten().min();
            first = self.wait(messages, &mut passed, deadline.map_or(Duration::MAX, |at| at.saturating_sub(now)));
            if first.is_none() && trimming.is_some() && deadline == trimming {
                process::trim_memory();
                since_trim = 0;
            }
        }
    }

    /// Gives the next message, if that is what ends the wait.
    fn wait(&mut self, messages: &Receiver<Message>, passed: &mut Receiver<Passed>, most: Duration) -> Option<Message> {
        select! {
            recv(messages) -> message => return message.ok(),
            recv(passed) -> task => match task {
                Ok(task) => self.let_pass(task),
                Err(_the_gate_is_gone) => *passed = never(),
            },
            default(most) => {}
        }
        None
    }

    fn let_pass(&mut self, Passed { task, in_step }: Passed) {
        if let Some((dir, stored)) = in_step {
            self.gate = None;
            self.state.count_in(dir, stored.count);
        }
        self.submit(task);
    }

    fn receive(&mut self, message: Message) {
        match message {
            Message::Input(input) => {
                if matches!(input, Input::SecretsChanged) {
                    self.inputs.secrets_changed();
                }
                self.handle(input);
            }
            Message::Ask(ask, wait_options, client) => {
                self.clients.last += 1;
                self.clients.waiting.insert(self.clients.last, client);
                self.handle(Input::Ask { client: self.clients.last, ask, wait_options });
            }
            Message::Reload(then) => self.inputs.reload(Some(then)),
            Message::Configured(plugins) => {
                self.handle(Input::Configured(Ok(plugins)));
                // The engine has the last word on which plugins there are.
                let accepted: Vec<_> =
                    self.engine.view().plugins().into_iter().map(|(config, _)| config.clone()).collect();
                self.plugins.configure(&accepted);
                self.built_in.configure(&accepted);
            }
            Message::LocalStarted(pool, server, handshake) => {
                self.built_in.started(pool, server);
                self.dispatch(handshake);
            }
            Message::Stop => self.handle(Input::Stop),
        }
    }

    fn handle(&mut self, input: Input) {
        self.engine.handle(self.started.elapsed(), input);
    }

    /// Tells whether a shutdown or a stop is complete.
    fn turn(&mut self) -> bool {
        // The plugin is ready only once it has a marker, so this commit comes before any volume is made there.
        for (pool, marker) in self.built_in.new_markers(self.engine.identity()) {
            self.handle(Input::DataMarker(pool, marker));
        }
        self.handle(Input::WallClock(std::time::UNIX_EPOCH.elapsed().unwrap_or_default()));
        let mut finished = false;
        for action in self.engine.turn(self.started.elapsed(), &mut self.state) {
            match action {
                Action::Run(task) => self.dispatch(task),
                Action::Answer { client, answer } => {
                    if let Some(client) = self.clients.waiting.remove(&client) {
                        (client.respond)(answer, &self.engine.view());
                    }
                }
                Action::Etcd(message) => self.etcd.send(message),
                Action::Watchdog(order) => self.etcd.tell_watchdog(order),
                Action::Tell(event) => self.tell(event, None),
                Action::TellProblem(problem, change) => {
                    self.tell(Event::of_problem(&problem, change), Some((change, problem.advice)));
                }
                Action::Transition(volume, transition) => log::debug!("{volume}: {transition}"),
                Action::SealedSecrets(sealed) => {
                    self.secrets.set_sealed(sealed);
                    self.inputs.secrets_changed();
                }
                Action::CheckSecrets(names) => self.inputs.check_secrets(names),
                Action::Exit => finished = true,
            }
        }
        finished
    }

    fn tell(&self, event: Event, problem: Option<(ProblemChange, String)>) {
        log::log!(event.level, "{} {}: {}", event.kind, event.name, event.message);
        self.events.push(event, problem);
    }

    fn dispatch(&mut self, task: Task) {
        match (&self.gate, self.built_in.dir_for(&task.work)) {
            (Some(gate), Some(dir)) => gate.submit(dir, task),
            _ => self.submit(task),
        }
    }

    fn submit(&mut self, task: Task) {
        match &task.work {
            Work::Handshake(plugin) if self.built_in.must_start_for(plugin) => {
                self.built_in.start(plugin.clone(), self.engine.identity(), task);
            }
            Work::Handshake(_) | Work::Probe(_) | Work::Call(_) => self.plugins.submit(task),
            Work::Host(_) | Work::Hook(_) | Work::Fence(_) => self.host.submit(task),
        }
    }

    /// Nobody knows when the next agent starts, so no consumer is left paused for a snapshot until then.
    fn resume_consumers(&mut self, messages: &Receiver<Message>) {
        let deadline = Instant::now() + RESUME_WAIT;
        self.handle(Input::Stop);
        while self.engine.has_paused_consumers() {
            self.turn();
            match self.engine.has_paused_consumers().then(|| messages.recv_deadline(deadline)) {
                Some(Ok(message)) if Instant::now() < deadline => self.receive(message),
                _ => return,
            }
        }
    }

    /// Touches no mount and waits for no call. Whatever was cut short is in the records, as after a crash.
    fn stop(self, servers: Vec<api::Server>) {
        process::exit_soon();
        self.notifier.stopping();
        log::info!("stopping");
        let _still_at_work = ManuallyDrop::new((self.plugins, self.host, self.engine));
        self.built_in.stop();
        self.state.close();
        drop((self.clients, servers));
        self.etcd.close();
    }
}
