//! Opens the state for the agent, or reads it for `berth check`. Both refuse the same states.

use std::path::Path;

use super::data_dir::{Expected, Verdict};
use super::data_gate::DataGate;
use super::inbox::Inbox;
use super::staleness::{DATA_WAIT_AT_START, DATA_WAIT_OFFLINE, Evidence, Wording};
use super::state::State;
use crate::config::Config;
use crate::limits::STATE_CHECK_TRIES;
use crate::model::{Record, STATE_FORMAT};
use crate::store::{self, Contents, DirectoryLock, Locked};

/// Tells whether this binary would start on the state, and changes nothing.
pub fn check_state(config: &Config) -> Result<String, String> {
    let dir = config.state_dir.display();
    let contents = read_unless_stale(config)?;
    if !contents.exists() {
        return Ok(format!("{dir} holds no state yet"));
    }
    Ok(format!("{dir}/state.db is sound and readable: format {STATE_FORMAT}, {} records", contents.records.len()))
}

fn read_unless_stale(config: &Config) -> Result<Contents, String> {
    let mut earlier = None;
    for _ in 0..STATE_CHECK_TRIES {
        // In this order, no count is ahead only because an agent is running.
        let evidence = Evidence::gather(config, DATA_WAIT_OFFLINE)?;
        let contents = store::check(&config.state_dir)?;
        let signs = evidence.signs(&contents, &Expected::by(&contents.records, contents.local_count(), config));
        // A mount can be, if that agent has unmounted and forgotten it between the two reads. Its count then moves.
        let has_moved = earlier.replace(contents.count()) != Some(contents.count());
        if signs.is_empty() || !has_moved {
            return Wording::new(config).refuse(&signs, &contents).map(|()| contents);
        }
    }
    Err("the state kept changing while it was checked: try again when the agent is less busy".into())
}

/// The state, open, and the lock on `run_dir`.
pub struct Opened {
    pub state: State,
    pub records: Vec<Record>,
    /// `None` if the data directory needs no further look.
    pub gate: Option<DataGate>,
    pub run_lock: DirectoryLock,
}

pub fn open_unless_stale(config: &Config, inbox: &Inbox) -> Result<Opened, String> {
    let locked = Locked::take(&config.state_dir)?;
    let run_lock = lock_run_dir(&config.run_dir)?;
    let (contents, wording) = (locked.contents(), Wording::new(config));
    let expected = Expected::by(&contents.records, contents.local_count(), config);
    let evidence = Evidence::gather(config, DATA_WAIT_AT_START)?;
    wording.refuse(&evidence.signs(contents, &expected), contents)?;

    let (database, records) = locked.open()?;
    let mut state = State::new(database, &records, config);
    let mut gate = None;
    match evidence.data {
        Some((dir, stored)) if expected.judge(&stored) == Verdict::InStep => state.count_in(dir, stored.count),
        _ if config.cluster.is_some() => {}
        _ => gate = Some(DataGate::new(expected, wording, inbox.clone())),
    }
    Ok(Opened { state, records, gate, run_lock })
}

/// Open to all, since consumers that run as other users find their mounts under it.
pub fn lock_run_dir(run_dir: &Path) -> Result<DirectoryLock, String> {
    let dir = run_dir.display();
    DirectoryLock::take(run_dir, 0o755)
        .map_err(|error| format!("cannot use {dir}: {error}. run_dir must be a directory that this user can write to"))?
        .ok_or_else(|| format!("another berth agent is running in {dir}. Stop that one, or use another run_dir"))
}
