//! How a command ends.

use crate::api::Error;

/// Why a command ends with another status than 0, or early.
pub enum Stop {
    Failed(Error),
    /// With nothing more to say.
    Status(u8),
}

impl<E: Into<Error>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

pub type Outcome<T = ()> = Result<T, Stop>;
