//! One connection, on a thread of its own: read a call, carry it out, answer, and again.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::agent::Caller;
use super::connections::{Activity, Connection};
use super::error::Error;
use super::http::{self, ReadError, Request, Status};
use super::mounts::Mounts;
use super::protocol::{Call, DecodeError, Reply};
use super::volumes::Volumes;
use crate::csi::Scrubber;
use crate::limits;
use crate::model::{clip, printable};

pub struct Session<'a> {
    connection: &'a Connection,
    volumes: &'a Volumes,
    mounts: &'a Mounts,
    /// The name and id of a Mount, from its success until the engine is known to have read the answer.
    unread_mount: Option<(String, String)>,
}

impl<'a> Session<'a> {
    pub fn new(connection: &'a Connection, volumes: &'a Volumes, mounts: &'a Mounts) -> Self {
        Self { connection, volumes, mounts, unread_mount: None }
    }

    pub fn run(mut self) {
        let ending = self.converse();
        // Linux gives the first if the engine had left before the answer, and the second if it left that unread.
        let is_undelivered =
            ending.is_err_and(|it| matches!(it.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset));
        if let Some((name, id)) = self.unread_mount.filter(|_| is_undelivered)
            && let Err(error) = self.mounts.take_back(&name, &id)
        {
            log::warn!("docker: a mount that the engine does not know of is left: {error}");
        }
    }

    fn converse(&mut self) -> io::Result<()> {
        let mut input = BufReader::new(Timed::new(self.connection.stream(), limits::DOCKER_TRANSFER));
        let mut keep_alive = true;
        while !input.fill_buf()?.is_empty() && keep_alive {
            self.unread_mount = None;
            input.get_mut().allow(limits::DOCKER_TRANSFER);
            let request = http::read_request(&mut input);
            keep_alive = request.as_ref().is_ok_and(|request| request.keep_alive);
            let Some((status, reply)) = request.map_or_else(refuse, |request| self.answer(&request)) else { break };
            self.connection.begin(Activity::Writing);
            let bytes = http::reply(status, &serde_json::to_string(&reply)?);
            Timed::new(self.connection.stream(), limits::DOCKER_TRANSFER).write_all(&bytes)?;
            if !keep_alive {
                self.connection.stream().shutdown(std::net::Shutdown::Write)?;
            }
            self.connection.begin(Activity::Reading);
            input.get_mut().allow(limits::DOCKER_IDLE);
        }
        Ok(())
    }

    /// `None` closes the connection without a word.
    fn answer(&mut self, request: &Request) -> Option<(Status, Reply)> {
        let outcome = match Call::decode(&request.path, &request.body) {
            Ok(call) => self.perform(call),
            Err(DecodeError::Invalid(invalid)) => Err(invalid.into()),
            Err(DecodeError::GetWithoutBody) => Err(Error::Unavailable),
            Err(DecodeError::UnknownPath) => {
                return Some((Status::NotFound, Reply::Err("that is not a call of Docker's volume plugins".into())));
            }
        };
        match outcome {
            Ok(reply) => Some((Status::Ok, reply)),
            Err(Error::Unavailable | Error::HungUp) => None,
            Err(error) => {
                let text = printable(&Scrubber::current().sentence(&error.to_string()));
                Some((Status::Failed, Reply::Err(clip(&text, limits::REFUSAL_BYTES))))
            }
        }
    }

    fn perform(&mut self, call: Call) -> Result<Reply, Error> {
        let is_slow = matches!(call, Call::Create { .. } | Call::Mount { .. });
        if !self.connection.begin(if is_slow { Activity::SlowCall } else { Activity::QuickCall }) {
            return Err(if is_slow { Error::TooManyCalls } else { Error::Unavailable });
        }
        let stream = self.connection.stream();
        let caller = Caller { deadline: Instant::now() + limits::DOCKER_CALL, has_hung_up: &|| has_hung_up(stream) };
        match call {
            Call::Activate => Ok(Reply::Implements(["VolumeDriver"])),
            Call::Capabilities => Ok(Reply::Capabilities { scope: "local" }),
            Call::Create { name, options } => self.volumes.create(name, &options, &caller).map(|()| Reply::DONE),
            Call::Get { name } => self.volumes.get(name).map(Reply::Volume),
            Call::List => self.volumes.list().map(Reply::Volumes),
            Call::Path { name } => {
                self.volumes.get(name).map(|it| Reply::Mountpoint(it.mountpoint.unwrap_or_default()))
            }
            Call::Mount { name, id } => {
                let path = self.mounts.mount(&name, &id, &caller)?;
                self.unread_mount = Some((name, id));
                Ok(Reply::Mountpoint(path))
            }
            Call::Unmount { name, id } => self.mounts.unmount(&name, &id).map(|()| Reply::DONE),
            Call::Remove { name } => self.volumes.remove(name, &caller).map(|()| Reply::DONE),
        }
    }
}

fn refuse(error: ReadError) -> Option<(Status, Reply)> {
    let (head, body) = (limits::DOCKER_HEAD_BYTES, limits::DOCKER_BODY_BYTES);
    let (status, text) = match error {
        ReadError::Incomplete => return None,
        ReadError::Malformed => (Status::BadRequest, "the request is not well-formed HTTP/1.1".into()),
        ReadError::NotPost => (Status::BadRequest, "every call is a POST".into()),
        ReadError::TooLarge => {
            (Status::TooLarge, format!("a request's head can have {head} bytes, and its body {body}"))
        }
    };
    Some((status, Reply::Err(text)))
}

/// A client that has closed only its sending half still waits.
fn has_hung_up(stream: &UnixStream) -> bool {
    let mut watched = [PollFd::new(stream, PollFlags::empty())];
    poll(&mut watched, Some(&Timespec::default())).is_ok() && watched[0].revents().contains(PollFlags::HUP)
}

/// One deadline for many reads or writes, so that a trickle cannot put it off.
struct Timed<'a> {
    stream: &'a UnixStream,
    deadline: Instant,
}

impl<'a> Timed<'a> {
    fn new(stream: &'a UnixStream, time: Duration) -> Self {
        Self { stream, deadline: Instant::now() + time }
    }

    fn allow(&mut self, time: Duration) {
        self.deadline = Instant::now() + time;
    }

    fn time_left(&self) -> io::Result<Duration> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        if left.is_zero() { Err(ErrorKind::TimedOut.into()) } else { Ok(left) }
    }
}

impl Read for Timed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            self.stream.set_read_timeout(Some(self.time_left()?))?;
            // With a timeout set, a signal ends the read in spite of SA_RESTART.
            match self.stream.read(buffer) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                outcome => return outcome,
            }
        }
    }
}

impl Write for Timed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.set_write_timeout(Some(self.time_left()?))?;
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
