//! Sees a change through from a client's side: acceptance first, then slices of waiting.

use std::fmt;
use std::time::{Duration, Instant};

use super::connection::{Connection, Miss, decode};
use super::error::{Error, ErrorKind};
use super::rpc::{self, Bytes, Rpc, Timed};
use crate::limits;
use crate::model::format_duration;
use crate::proto::berth as pb;

pub const WORK_GOES_ON: &str = "The work goes on. Repeat the command to wait for it, or see `berth status`.";

/// How to wait for one change.
pub struct Waiting<'a> {
    pub timeout: Duration,
    /// The longest that one call waits for work to be done.
    pub slice: Duration,
    /// Return once the change is durable.
    pub no_wait: bool,
    pub watcher: &'a dyn Watcher,
}

/// Is told the present step after each slice.
pub trait Watcher {
    fn step(&self, step: &str);
}

impl Watcher for () {
    fn step(&self, _: &str) {}
}

impl Waiting<'_> {
    pub fn change<Q: Timed>(
        &self,
        connection: &Connection,
        rpc: Rpc<Q, pb::Operation>,
        mut request: Q,
    ) -> Result<pb::Operation, Error> {
        self.see_through(connection, rpc.path, &mut |timeout, no_wait| {
            request.allow(timeout, no_wait);
            rpc::encode(&request)
        })
    }

    fn see_through(
        &self,
        connection: &Connection,
        path: &'static str,
        encode: &mut dyn FnMut(Duration, bool) -> Bytes,
    ) -> Result<pb::Operation, Error> {
        let deadline = Instant::now() + self.timeout;
        let left = || deadline.saturating_duration_since(Instant::now());
        // The usual command is done within this one call.
        let mut sent = connection.send(path, &encode(self.slice.min(self.timeout), self.no_wait), self.timeout);
        if let Err(Miss::Unanswered(why)) = &sent
            && !left().is_zero()
        {
            self.watcher.step(why);
            sent = connection.send(path, &encode(left(), true), left());
        }
        let mut operation: pb::Operation = decode(&sent.map_err(|miss| self.unaccepted(miss))?)?;
        while !operation.done && !self.no_wait {
            if left() < Duration::from_millis(1) {
                return Err(self.late(&operation));
            }
            self.watcher.step(&progress(&operation));
            let mut request = pb::AwaitRequest { token: operation.token.clone(), ..Default::default() };
            request.allow(self.slice.min(left()), false);
            match connection.send(rpc::AWAIT_OPERATION.path, &rpc::encode(&request), left()) {
                Ok(reply) => operation = pb::Operation { notes: operation.notes, ..decode(&reply)? },
                Err(Miss::Unanswered(why)) => operation.step = Some(why),
                Err(Miss::Silence) => {}
                // The work is accepted, so only our wait for it was turned away.
                Err(Miss::Overloaded(_)) => std::thread::sleep(limits::OVERLOAD_PAUSE.min(left())),
                Err(Miss::Failed(error)) => return Err(error),
            }
        }
        Ok(operation)
    }

    fn unaccepted(&self, miss: Miss) -> Error {
        let why = match miss {
            Miss::Unanswered(why) => why,
            Miss::Silence => "the agent has said nothing".into(),
            Miss::Overloaded(why) => return Error::refused(why),
            Miss::Failed(error) => return error,
        };
        ErrorKind::TimedOut.because(format!(
            "no answer within {}: {why}\nThe request may or may not have been accepted. Asking again is safe.",
            format_duration(self.timeout)
        ))
    }

    fn late(&self, operation: &pb::Operation) -> Error {
        ErrorKind::TimedOut.because(format!(
            "not done within {}: {}\n{WORK_GOES_ON}",
            format_duration(self.timeout),
            progress(operation)
        ))
    }
}

fn progress(operation: &pb::Operation) -> String {
    let step = operation.step.as_deref().unwrap_or("working");
    match operation.error.as_ref() {
        Some(error) if step.contains(&error.message) && !error.message.is_empty() => step.into(),
        // The error names its call, which may be the step.
        Some(error) => match step.strip_suffix(&error.call) {
            Some(subject) => format!("{subject}{error}"),
            None => format!("{step}: {error}"),
        },
        None => step.into(),
    }
}

impl fmt::Display for pb::Error {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} failed with {}: {}", self.call, self.code, self.message)?;
        if self.attempts > 1 {
            write!(out, " ({} attempts)", self.attempts)?;
        }
        Ok(())
    }
}
