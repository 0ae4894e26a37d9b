//! Why a state cannot be read.

use std::io;

use rusqlite::ErrorCode;

use super::files::Files;
use crate::model::{STATE_FORMAT, quoted};

pub enum Flaw {
    Vanished,
    Damaged(String),
    TooNew(u32),
    Unreadable(String),
}

impl Flaw {
    pub fn explain(&self, files: &Files) -> String {
        let path = files.database.display();
        let way_out = format!(
            "Move {path}* aside, put a backup in its place if you have one, and start again. The volumes' data stays \
             with the plugins, where `berth volume register` finds it"
        );
        match self {
            Self::Vanished => format!("{path} is missing, but the files beside it show that there was one. {way_out}"),
            Self::Damaged(how) => format!("{path} is damaged: {how}. It was left untouched. {way_out}"),
            Self::TooNew(format) => format!(
                "{path} holds state format {format}, and this berth reads up to {STATE_FORMAT}. It was left untouched. \
                 Run the newer berth that wrote it, or restore a backup from before the upgrade"
            ),
            Self::Unreadable(why) => format!("cannot read {path}: {why}. Check its disk and its permissions"),
        }
    }
}

impl From<io::Error> for Flaw {
    fn from(error: io::Error) -> Self {
        Self::Unreadable(error.to_string())
    }
}

impl From<rusqlite::Error> for Flaw {
    fn from(error: rusqlite::Error) -> Self {
        use ErrorCode::{CannotOpen, OutOfMemory, PermissionDenied, SystemIoFailure};
        match error.sqlite_error_code() {
            Some(CannotOpen | OutOfMemory | PermissionDenied | SystemIoFailure) => Self::Unreadable(error.to_string()),
            _ => Self::Damaged(quoted(&error.to_string())),
        }
    }
}
