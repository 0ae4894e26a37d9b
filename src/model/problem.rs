//! What `berth status` lists, and what a node tells the others of its own troubles.

use serde::{Deserialize, Serialize};

/// Something that is stuck or wrong.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    /// Such as `volume db` or `etcd`.
    pub subject: String,
    pub reason: String,
    /// What the operator can do about it.
    pub advice: String,
}

impl Problem {
    pub fn new(subject: impl Into<String>, reason: impl Into<String>, advice: impl Into<String>) -> Self {
        Self { subject: subject.into(), reason: reason.into(), advice: advice.into() }
    }
}
