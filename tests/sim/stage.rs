//! A world without random faults, driven one command at a time: for scenarios and benchmarks.

use std::time::Duration;

use crate::model::{Answer, Ask, MountSpec, Random, Request, Source, WaitOptions};
use crate::plan::{Dice, Plan, named};
use crate::user::{PATIENT, mount_request};
use crate::world::World;

pub const SECOND: Duration = Duration::from_secs(1);

pub fn mount(source: &str, consumer: &str, node: &str, queue: bool) -> Request {
    let mount_spec = MountSpec::new(source.parse::<Source>().expect("a valid source"), false, None);
    Request::Mount { mount_request: mount_request(named(consumer), Some(named(node)), vec![mount_spec]), queue }
}

impl World {
    pub fn quiet(plan: Plan) -> Self {
        let mut world = Self::new(plan, Dice(Random(1)));
        world.etcd.long_leases = true;
        world
    }

    /// Waits for the answer.
    pub fn command(&mut self, request: Request, wait_options: WaitOptions) -> Answer {
        let client = self.ask(0, Ask::Change(request), wait_options);
        self.run_until(wait_options.timeout + SECOND, |world| !world.ledger.commands[client].is_open());
        self.ledger.commands[client].answer.clone().unwrap_or_else(|| violated!("a command outlasts its timeout"))
    }

    /// Waits until the work is done.
    pub fn succeed(&mut self, request: Request) {
        let answer = self.command(request, PATIENT);
        require!(matches!(answer, Answer::Done(_)), "a command is not done: {answer:?}");
    }

    /// Waits only until the request is accepted.
    #[cfg(test)]
    pub fn begin(&mut self, request: Request) {
        let answer = self.command(request, WaitOptions { until_done: false, ..PATIENT });
        require!(matches!(answer, Answer::Done(_) | Answer::Pending { .. }), "a command is not accepted: {answer:?}");
    }
}
