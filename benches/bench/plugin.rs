//! The plugins that a section can start: the no-op one, or the real one that the options name.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use grpcio::Server;

use crate::process::Process;
use crate::{Bench, Result, noop};

#[derive(Clone, Copy)]
pub enum Kind<'a> {
    Noop,
    Real { command: &'a str },
}

/// Stopped when dropped.
pub struct Plugin {
    pub socket: PathBuf,
    _server: Option<Server>,
    _process: Option<Process>,
}

impl<'a> Kind<'a> {
    /// The real one first, if there is one.
    pub fn available(bench: &'a Bench) -> impl Iterator<Item = Self> {
        bench.plugin_command.as_deref().map(|command| Self::Real { command }).into_iter().chain([Self::Noop])
    }

    pub fn name(self) -> &'a str {
        match self {
            Self::Noop => "the no-op plugin",
            Self::Real { command } => command.split(' ').next().and_then(|path| path.rsplit('/').next()).unwrap_or(""),
        }
    }

    pub fn start(self, bench: &Bench) -> Result<Plugin> {
        let dir = bench.new_dir()?;
        let socket = dir.join("csi.sock");
        let Self::Real { command } = self else {
            return Ok(Plugin { _server: Some(noop::serve(&socket)?), _process: None, socket });
        };
        let mut script = Command::new("sh");
        script.arg(write_script(&dir, command)?).env("CSI_ENDPOINT", format!("unix://{}", socket.display()));
        let mut process = Process::spawn(&mut script, &dir.join("plugin.log"))?;
        process.until_listening(&socket)?;
        Ok(Plugin { socket, _server: None, _process: Some(process) })
    }
}

/// A script that becomes the plugin, with its data beside it.
pub fn write_script(dir: &Path, command: &str) -> Result<PathBuf> {
    let script = dir.join("plugin");
    fs::create_dir(dir.join("data"))?;
    // Nomad gives a task without logs nowhere to write.
    let setup = r#"export DATA_DIR="${0%/*}/data"; exec >>"${0%/*}/plugin.log" 2>&1"#;
    fs::write(&script, format!("#!/bin/sh\n{setup}\nexec {command}\n"))?;
    fs::set_permissions(&script, fs::Permissions::from_mode(0o755))?;
    Ok(script)
}
