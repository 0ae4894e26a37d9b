//! One run of a command: the values of its parameters, and its way to the agent.

use std::cell::OnceCell;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::ArgMatches;
use protobuf::Message;

use super::Outcome;
use super::output::{self, Progress};
use super::param::Param;
use crate::api::rpc::{Rpc, Timed};
use crate::api::{Client, Connection, Error, Waiting};
use crate::limits;
use crate::model::{Invalid, Map, Name, parse_duration, parse_pair, quoted};
use crate::proto::berth as pb;

pub const JSON: Param = Param::switch("json", "Print the result as JSON").global();
pub const SOCKET: Param =
    Param::value("socket", "PATH", "The agent's socket [default: $BERTH_SOCKET, or berth.sock in the default run_dir]")
        .global();
pub const TIMEOUT: Param =
    Param::value("timeout", "TIME", "How long to wait [default: 5m; 10s for reading records]").global();
pub const NO_WAIT: Param = Param::switch("no-wait", "Return once the request is durable; the agent carries on");

pub struct Invocation<'a> {
    matches: &'a ArgMatches,
    pub json: bool,
    pub socket: PathBuf,
    timeout: Option<Duration>,
    connection: OnceCell<&'static Connection>,
}

/// A parameter that the command does not declare reads as absent, so commands can share the code that reads them.
impl<'a> Invocation<'a> {
    pub fn new(matches: &'a ArgMatches) -> Outcome<Self> {
        let mut this =
            Self { matches, json: false, socket: PathBuf::new(), timeout: None, connection: OnceCell::new() };
        this.json = this.has(&JSON);
        this.timeout = this.parsed(&TIMEOUT, parse_duration)?.pop();
        this.socket = this.path(&SOCKET).map_or_else(Client::default_socket, Into::into);
        if let Some(path) = this.socket.to_str().and_then(|text| text.strip_prefix("unix://")) {
            this.socket = path.into();
        }
        Ok(this)
    }

    pub fn has(&self, switch: &Param) -> bool {
        matches!(self.matches.try_get_one(switch.id), Ok(Some(true)))
    }

    pub fn raw(&self, param: &Param) -> Vec<&'a OsStr> {
        self.matches.try_get_many(param.id).ok().flatten().into_iter().flatten().map(OsString::as_os_str).collect()
    }

    pub fn path(&self, param: &Param) -> Option<&'a Path> {
        self.raw(param).pop().map(Path::new)
    }

    pub fn texts(&self, param: &Param) -> Result<Vec<String>, Invalid> {
        let not_text = || Invalid("it is not UTF-8 text".into()).within(&param.label());
        self.raw(param).into_iter().map(|value| value.to_str().map(str::to_owned).ok_or_else(not_text)).collect()
    }

    pub fn text(&self, param: &Param) -> Result<Option<String>, Invalid> {
        Ok(self.texts(param)?.pop())
    }

    pub fn parsed<T>(&self, param: &Param, parse: fn(&str) -> Result<T, Invalid>) -> Result<Vec<T>, Invalid> {
        self.texts(param)?.iter().map(|text| parse(text).map_err(|invalid| invalid.within(&param.label()))).collect()
    }

    pub fn optional_name(&self, param: &Param) -> Result<Option<String>, Invalid> {
        Ok(self.parsed(param, str::parse::<Name>)?.pop().map(|name| name.to_string()))
    }

    /// Of a parameter that is required.
    pub fn name(&self, param: &Param) -> Result<String, Invalid> {
        Ok(self.optional_name(param)?.unwrap_or_default())
    }

    pub fn name_request(&self, param: &Param) -> Result<pb::NameRequest, Invalid> {
        Ok(pb::NameRequest { name: self.name(param)?, ..Default::default() })
    }

    pub fn pairs(&self, param: &Param) -> Result<Map, Invalid> {
        let mut pairs = Map::new();
        for (key, value) in self.parsed(param, parse_pair)? {
            if pairs.get(&key).is_some_and(|earlier| *earlier != value) {
                return Err(Invalid(format!("the key {} is given two values", quoted(&key))).within(&param.label()));
            }
            pairs.insert(key, value);
        }
        Ok(pairs)
    }

    pub fn read_timeout(&self) -> Duration {
        self.timeout.unwrap_or(limits::READ_TIMEOUT)
    }

    pub fn change_timeout(&self) -> Duration {
        self.timeout.unwrap_or(limits::CHANGE_TIMEOUT)
    }

    /// Made at first use, so that a wrong command line is reported even with no agent.
    pub fn connection(&self) -> Result<&'static Connection, Error> {
        if let Some(connection) = self.connection.get() {
            return Ok(connection);
        }
        let connection = self.new_connection()?;
        Ok(self.connection.get_or_init(|| connection))
    }

    /// It is never dropped: shutting gRPC down takes longer than most commands.
    pub fn new_connection(&self) -> Result<&'static Connection, Error> {
        // No logger is installed, so this drops gRPC's messages. At `Off` it would print them itself.
        log::set_max_level(log::LevelFilter::Error);
        grpcio::redirect_log();
        Ok(Box::leak(Box::new(Connection::open(&self.socket)?)))
    }

    /// Reads the agent's records.
    pub fn get<Q: Timed, R: Message>(&self, rpc: Rpc<Q, R>, mut request: Q) -> Result<R, Error> {
        self.connection()?.get(rpc, &mut request, self.read_timeout())
    }

    /// Puts a question to a plugin, which may have to be waited for.
    pub fn query<Q: Timed, R: Message>(&self, rpc: Rpc<Q, R>, mut request: Q) -> Result<R, Error> {
        self.connection()?.get(rpc, &mut request, self.change_timeout())
    }

    pub fn waiting<'p>(&self, progress: &'p Progress) -> Waiting<'p> {
        let slice = if progress.is_shown() { limits::TERMINAL_SLICE } else { limits::WAIT_SLICE };
        Waiting { timeout: self.change_timeout(), slice, no_wait: self.has(&NO_WAIT), watcher: progress }
    }

    /// Waits as the user asked, and prints nothing but progress.
    pub fn submit<Q: Timed>(&self, rpc: Rpc<Q, pb::Operation>, request: Q) -> Result<pb::Operation, Error> {
        self.waiting(&Progress::new()).change(self.connection()?, rpc, request)
    }

    /// The same, and passes on the agent's notes.
    pub fn change<Q: Timed>(&self, rpc: Rpc<Q, pb::Operation>, request: Q) -> Result<pb::Operation, Error> {
        self.submit(rpc, request).inspect(|operation| operation.notes.iter().for_each(|note| output::note(note)))
    }

    /// A change that has no result but its success.
    pub fn act<Q: Timed>(&self, rpc: Rpc<Q, pb::Operation>, request: Q) -> Outcome {
        self.show(&self.change(rpc, request)?, |_| String::new())
    }

    pub fn show<T: serde::Serialize>(&self, result: &T, plain: fn(&T) -> String) -> Outcome {
        output::print(&if self.json { output::json(result) + "\n" } else { plain(result) })
    }
}
