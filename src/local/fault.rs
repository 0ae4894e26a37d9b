//! Why a call failed, as the gRPC code that CSI gives the case and a sentence for the operator.

use std::io;
use std::path::Path;

use grpcio::RpcStatusCode;
use rustix::io::Errno;

pub type Result<T> = std::result::Result<T, PluginError>;

#[derive(Debug, PartialEq)]
pub struct PluginError {
    pub code: RpcStatusCode,
    pub message: String,
}

/// `fault!(NOT_FOUND, "no volume {id:?}")`
macro_rules! fault {
    ($code:ident, $($text:tt)+) => {
        $crate::local::fault::PluginError { code: grpcio::RpcStatusCode::$code, message: format!($($text)+) }
    };
}
pub(super) use fault;

impl PluginError {
    pub fn io(action: &str, path: &Path, error: &io::Error) -> PluginError {
        let code = match Errno::from_io_error(error) {
            Some(Errno::NOSPC | Errno::DQUOT) => RpcStatusCode::RESOURCE_EXHAUSTED,
            Some(Errno::FBIG) => RpcStatusCode::OUT_OF_RANGE,
            Some(Errno::ACCESS) => RpcStatusCode::FAILED_PRECONDITION,
            _ => RpcStatusCode::INTERNAL,
        };
        PluginError { code, message: format!("cannot {action} {}: {error}", path.display()) }
    }
}

/// Names the action and the path in a system error.
pub trait Context<T> {
    fn context(self, action: &str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn context(self, action: &str, path: &Path) -> Result<T> {
        self.map_err(|error| PluginError::io(action, path, &error.into()))
    }
}

/// A missing file as `None`; every other error stays one.
pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
