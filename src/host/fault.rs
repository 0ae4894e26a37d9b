//! Why a step on the host failed, and whether waiting can help.

use std::io;
use std::path::Path;

use rustix::io::Errno;

use crate::limits;
use crate::model::{Cause, Code, Failure, Op, clip, printable};

#[derive(Debug, PartialEq, Eq)]
pub enum HostError {
    Passing(String),
    Lasting(String),
    /// The machine contradicts the plugin's OK to this call.
    Belied(Op, String),
    /// The filesystem at the target no longer works.
    Dead(String),
}

pub type Tried<T = ()> = Result<T, HostError>;

impl HostError {
    pub fn io(doing: &str, path: &Path, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        let text = format!("cannot {doing} {}: {error}", path.display());
        match Errno::from_io_error(&error) {
            Some(Errno::PERM | Errno::ACCESS) => {
                Self::Lasting(format!("{text}; berth needs CAP_SYS_ADMIN and the right to write there"))
            }
            Some(Errno::NOTDIR | Errno::LOOP | Errno::NAMETOOLONG) => Self::Lasting(format!("{text}; check the path")),
            Some(Errno::ROFS) => Self::Lasting(format!("{text}; make the directory beforehand, or use another")),
            _ => Self::Passing(text),
        }
    }

    pub fn into_failure(self, op: Op) -> Failure {
        let (op, code, cause, text) = match self {
            Self::Passing(text) => (op, Code::Unavailable, Cause::Local, text),
            Self::Lasting(text) => (op, Code::FailedPrecondition, Cause::Local, text),
            Self::Dead(text) => (Op::CheckMount, Code::Unavailable, Cause::Local, text),
            Self::Belied(call, text) => (call, Code::Internal, Cause::BadReply, text),
        };
        Failure::new(op, code, cause, clip(&printable(&text), limits::MESSAGE_BYTES))
    }
}
