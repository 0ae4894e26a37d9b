//! The agent layer.

use std::path::PathBuf;

use crate::config::Config;

const ABSENT: &str = "this build has no engine";

pub fn run(_: Config) -> Result<(), String> {
    Err(ABSENT.into())
}

pub fn check_state(_: &Config) -> Result<String, String> {
    Err(ABSENT.into())
}

pub fn serve_local(_: PathBuf, _: PathBuf) -> Result<(), String> {
    Err(ABSENT.into())
}
