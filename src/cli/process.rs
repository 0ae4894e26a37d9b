//! `berth run`, `check` and `shutdown`: the commands about the program itself.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::apply::{self, FILES};
use super::grammar::{Param, Verb};
use super::invocation::NO_WAIT;
use super::output::{self, Progress};
use super::{Invocation, Outcome};
use crate::api::{Error, ErrorKind, Waiting, Watcher, rpc};
use crate::config::{self, ManifestFile};
use crate::model::Invalid;
use crate::proto::berth as pb;
use crate::{agent, limits};

pub const CONFIG: Param =
    Param::value("config", "FILE", "The config [default: $BERTH_CONFIG, or /etc/berth/berth.toml]");

pub const RUN: Verb = Verb::new("run", "Run the agent in the foreground", run).params(&[&[CONFIG]]).help(
    "\
It logs to standard error; BERTH_LOG=debug says more. SIGHUP reloads plugins and manifests. SIGTERM ends it and
touches no mount.

Examples:
  berth run
  berth run --config /etc/berth/berth.toml",
);

pub const CHECK: Verb = Verb::new("check", "Check the config and state, or manifests, with no agent", check)
    .params(&[&[CONFIG, FILES.required(false)]])
    .help(
        "\
Without files it checks the config, the manifests in its volumes_dir, that this release can read the state, and that
the state is not older than the machine. In a cluster it also looks at the fence command, the watchdog and the
password file, without using them.

Examples:
  berth check --config new.toml
  berth check media.toml reports.hcl",
    );

const FORCE: Param = Param::switch("force", "Do not wait for a container engine to unmount");

pub const SHUTDOWN: Verb =
    Verb::new("shutdown", "Take every volume down and end the agent, before power-off", shutdown)
        .params(&[&[FORCE, NO_WAIT]])
        .help("Claims are kept, and come back at the next start.\n\nExamples:\n  berth shutdown --timeout 80s");

fn run(given: &Invocation) -> Outcome {
    Ok(agent::run(config::load(given.path(&CONFIG))?).map_err(Error::refused)?)
}

/// What `check` has found in order; absent where it did not look.
#[derive(Default, Serialize)]
struct Checked {
    config: Option<String>,
    manifests: Option<String>,
    state: Option<String>,
    /// What each Nomad file means, and what in any file has no effect.
    notes: Vec<String>,
}

fn check(given: &Invocation) -> Outcome {
    let (files, mut checked) = (apply::read_files(given)?, Checked::default());
    if !files.is_empty() {
        checked.manifests = Some(check_manifests(&files, &mut checked.notes)?);
    }
    if files.is_empty() || given.path(&CONFIG).is_some() {
        let config = config::load(given.path(&CONFIG))?;
        checked.config =
            Some(config.file.as_ref().map_or("no file, all defaults".into(), |file| file.display().to_string()));
        if files.is_empty() {
            let declared = config::read_manifest_dir(&config.volumes_dir)?;
            checked.manifests =
                declared.as_deref().map(|files| check_manifests(files, &mut checked.notes)).transpose()?;
            agent::check_cluster(&config).map_err(Invalid)?;
            checked.state = Some(agent::check_state(&config).map_err(Error::refused)?);
        }
    }
    given.show(&checked, |Checked { config, manifests, state, notes }| {
        let line =
            |(what, found): (&str, &Option<String>)| Some(output::lines(&format!("{what} ok: {}", found.as_ref()?)));
        let found = [("config", config), ("manifests", manifests), ("state", state)].into_iter().filter_map(line);
        notes.iter().map(|note| output::lines(note)).chain(found).collect()
    })
}

fn check_manifests(files: &[ManifestFile], notes: &mut Vec<String>) -> Result<String, Invalid> {
    let config::Parsed { manifest, meanings, remarks, .. } = config::parse_manifests(files)?;
    notes.extend(meanings.into_iter().chain(remarks));
    let counted = |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let (volumes, consumers) =
        (counted(manifest.volumes.len(), "volume"), counted(manifest.consumers.len(), "consumer"));
    Ok(format!("{volumes} and {consumers} in {}", counted(files.len(), "file")))
}

/// Tells this agent's socket from that of one which init starts in its place.
fn identity(socket: &Path) -> Option<(u64, i64, i64)> {
    socket.metadata().ok().map(|found| (found.ino(), found.ctime(), found.ctime_nsec()))
}

fn shutdown(given: &Invocation) -> Outcome {
    let (connection, socket) = (given.connection()?, identity(&given.socket));
    let progress = Progress::new();
    // In one call, since an agent that exits between two would look like one that crashed.
    let waiting = Waiting { slice: given.change_timeout(), ..given.waiting(&progress) };
    progress.step("taking volumes down; `berth status` shows what is left");
    let call = if given.has(&FORCE) { rpc::FORCE_SHUTDOWN } else { rpc::SHUTDOWN };
    let operation = waiting.change(connection, call, pb::Wait::new())?;
    drop(progress);
    operation.notes.iter().for_each(|note| output::note(note));
    let deadline = Instant::now() + limits::EXIT_WAIT;
    while operation.done && socket.is_some() && identity(&given.socket) == socket {
        if Instant::now() > deadline {
            return Err(ErrorKind::TimedOut
                .because("every volume is down, but the agent has not exited".into())
                .into());
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    given.show(&operation, |_| String::new())
}
