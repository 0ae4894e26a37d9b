//! The gateway, for threads that may block.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::error::Error;
use crate::api::Gateway;
use crate::limits;
use crate::model::{Answer, Ask, Goal, Request, View, WaitOptions};

/// The engine that waits for an answer.
pub struct Caller<'a> {
    pub deadline: Instant,
    pub has_hung_up: &'a dyn Fn() -> bool,
}

impl Caller<'_> {
    /// Waits this long, whatever the engine does.
    pub fn for_at_most(patience: Duration) -> Self {
        Self { deadline: Instant::now() + patience, has_hung_up: &|| false }
    }

    fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }
}

#[derive(Clone)]
pub struct Agent(pub Arc<dyn Gateway>);

impl Agent {
    /// Looks at what this node knows now. It waits for neither a plugin nor etcd.
    pub fn glance<T: Send + 'static>(&self, look: impl FnOnce(&dyn View) -> T + Send + 'static) -> Result<T, Error> {
        self.look(Ask::Glance, look)
    }

    /// Looks at records that show every change so far, on any node.
    pub fn read<T: Send + 'static>(&self, look: impl FnOnce(&dyn View) -> T + Send + 'static) -> Result<T, Error> {
        self.look(Ask::Read, look)
    }

    /// Returns once the change is durable. Gives what is left to wait for.
    pub fn submit(&self, request: Request, caller: &Caller) -> Result<Vec<Goal>, Error> {
        let wait_options = WaitOptions { timeout: caller.time_left().min(limits::READ_TIMEOUT), until_done: false };
        match self.ask(Ask::Change(request), wait_options)? {
            Answer::Done(_) => Ok(Vec::new()),
            Answer::Pending { accepted, .. } => Ok(accepted.goals),
            answer => Err(error(answer)),
        }
    }

    /// Waits in slices, to notice an engine that has stopped waiting.
    pub fn await_goals(&self, goals: Vec<Goal>, caller: &Caller) -> Result<(), Error> {
        if goals.is_empty() {
            return Ok(());
        }
        loop {
            let timeout = caller.time_left().min(limits::DOCKER_WAIT_SLICE);
            match self.ask(Ask::Await(goals.clone()), WaitOptions { timeout, until_done: true })? {
                Answer::Done(_) => return Ok(()),
                answer @ Answer::Refused(_) => return Err(error(answer)),
                answer if caller.time_left().is_zero() => return Err(error(answer)),
                _ if (caller.has_hung_up)() => return Err(Error::HungUp),
                _ => {}
            }
        }
    }

    fn look<T: Send + 'static>(
        &self,
        how: Ask,
        look: impl FnOnce(&dyn View) -> T + Send + 'static,
    ) -> Result<T, Error> {
        let wait_options = WaitOptions { timeout: limits::READ_TIMEOUT, until_done: true };
        self.call(how, wait_options, |answer, view| match answer {
            Answer::Done(_) => Ok(look(view)),
            answer => Err(error(answer)),
        })?
    }

    fn ask(&self, ask: Ask, wait_options: WaitOptions) -> Result<Answer, Error> {
        self.call(ask, wait_options, |answer, _| answer)
    }

    fn call<T: Send + 'static>(
        &self,
        ask: Ask,
        wait_options: WaitOptions,
        then: impl FnOnce(Answer, &dyn View) -> T + Send + 'static,
    ) -> Result<T, Error> {
        // The channel carries no value, so that its code is not compiled again for each `T`.
        let (responding, responded) = crossbeam_channel::bounded::<()>(0);
        let result = Arc::new(parking_lot::Mutex::new(None));
        let slot = result.clone();
        let respond = move |answer, view: &dyn View| {
            *slot.lock() = Some(then(answer, view));
            drop(responding);
        };
        self.0.submit(ask, wait_options, Box::new(respond)).map_err(|_| Error::Unavailable)?;
        let _disconnected = responded.recv();
        result.lock().take().ok_or(Error::Unavailable)
    }
}

fn error(answer: Answer) -> Error {
    match answer {
        Answer::Refused(reason) => Error::Refused(reason),
        Answer::Pending { step, retry_status: Some(status), .. } => Error::StillWorking(format!("{step}: {status}")),
        Answer::Pending { step, .. } | Answer::Unanswered(step) => Error::StillWorking(step),
        Answer::Done(_) | Answer::Found(_) | Answer::QueryFailed(..) => Error::Unavailable,
    }
}
