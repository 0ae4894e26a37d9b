//! Why an engine's call has failed.

use std::fmt;

use crate::model::{Invalid, SecretName, VolumeName, quoted};

#[derive(Debug, PartialEq, Eq)]
pub enum Error {
    /// The truth cannot be told just now. The connection is closed instead, which an engine takes for "unknown".
    Unavailable,
    /// The engine has closed the connection.
    HungUp,
    /// With what the work waits for.
    StillWorking(String),
    TooManyCalls,
    /// The agent's own words.
    Refused(String),
    Invalid(Invalid),
    NoSuchVolume(String),
    MissingSecrets(Vec<SecretName>),
    Evicted(VolumeName),
    TakenAway(VolumeName),
}

impl From<Invalid> for Error {
    fn from(invalid: Invalid) -> Self {
        Self::Invalid(invalid)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Unavailable => write!(out, "the agent is stopping or overloaded"),
            Self::HungUp => write!(out, "the engine did not wait for the answer"),
            Self::StillWorking(step) => write!(
                out,
                "not done in time: {step}. The work goes on: repeat the command to wait for it, or see `berth status`"
            ),
            Self::TooManyCalls => write!(out, "too many calls are waiting already; see `berth status`, and try again"),
            Self::Refused(reason) => out.write_str(reason),
            Self::Invalid(invalid) => invalid.fmt(out),
            Self::NoSuchVolume(name) => write!(out, "no such volume: {}", quoted(name)),
            Self::MissingSecrets(names) => {
                let names: Vec<_> = names.iter().map(SecretName::as_str).collect();
                write!(out, "missing secrets: {}; store each with `berth secret set NAME`", names.join(", "))
            }
            Self::Evicted(volume) => {
                write!(out, "volume {volume} or this node is being drained; `berth volume inspect {volume}` says which")
            }
            Self::TakenAway(volume) => {
                write!(out, "volume {volume} was taken away while it was being mounted; see `berth events`")
            }
        }
    }
}
