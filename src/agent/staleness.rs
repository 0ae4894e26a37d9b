//! Notices records that are older than the machine, before anything is done on their word.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::data_dir::{Expected, Stored, Verdict};
use super::live_mounts::LiveMounts;
use crate::config::Config;
use crate::store::{Contents, Copies, Count, Loss};

/// How long a start waits for the data directory. After that, only the built-in plugin waits for it.
pub const DATA_WAIT_AT_START: Duration = Duration::from_secs(1);
/// The same for `check` and `state accept`, which hold nothing up. A sleeping disk spins up within it.
pub const DATA_WAIT_OFFLINE: Duration = Duration::from_secs(15);
/// Paths or ids that one sentence names.
const NAMED: usize = 8;

/// One reason to think that the records are old.
pub enum Sign {
    Lost(Loss),
    /// `run_dir` has seen more changes.
    RunDirAhead,
    UnknownMounts(Vec<PathBuf>),
    DataDir {
        dir: PathBuf,
        unknown: Vec<String>,
        missing: Vec<String>,
    },
}

/// What the machine shows of its own past.
pub struct Evidence {
    pub run_count: Option<Count>,
    pub mounts: LiveMounts,
    /// `None` if there is no data directory to judge by, or it did not answer.
    pub data: Option<(PathBuf, Stored)>,
}

impl Evidence {
    /// In a cluster, etcd knows the volumes and where they are up, so a node may lose its own records.
    pub fn gather(config: &Config, timeout: Duration) -> Result<Self, String> {
        let run_count = Copies::within(&config.run_dir).count();
        if config.cluster.is_some() {
            return Ok(Self { run_count, mounts: LiveMounts::default(), data: None });
        }
        let dir = config.local.as_ref().map(|local| &local.dir);
        let data = dir.and_then(|dir| Some((dir.clone(), Stored::read_within(dir, timeout)?)));
        Ok(Self { run_count, mounts: LiveMounts::read(config)?, data })
    }

    pub fn signs(&self, contents: &Contents, expected: &Expected) -> Vec<Sign> {
        let mut signs = Vec::from_iter(contents.loss.map(Sign::Lost));
        // The count of another state says nothing: a factory reset need not come with a reboot.
        let own = contents.count();
        if self.run_count.is_some_and(|seen| seen.machine == own.machine && seen.changes > own.changes) {
            signs.push(Sign::RunDirAhead);
        }
        let unknown = self.mounts.unknown_to(&contents.records);
        if !unknown.is_empty() {
            signs.push(Sign::UnknownMounts(unknown));
        }
        signs.extend(self.data.as_ref().and_then(|(dir, stored)| Sign::in_data_dir(dir, stored, expected)));
        signs
    }
}

impl Sign {
    pub fn in_data_dir(dir: &Path, stored: &Stored, expected: &Expected) -> Option<Self> {
        matches!(expected.judge(stored), Verdict::Newer | Verdict::Foreign).then(|| Self::DataDir {
            dir: dir.into(),
            unknown: expected.unknown(stored),
            missing: expected.missing(stored),
        })
    }

    pub fn describe(&self) -> String {
        match self {
            Self::Lost(Loss::Behind(_)) => {
                "it lacks commits that state.db.created has counted, so state.db-wal is damaged or lost, or state.db \
                 was replaced"
                    .into()
            }
            Self::Lost(Loss::Uncounted) => {
                "the agent did not stop cleanly and state.db.created is damaged or lost, so commits may be missing"
                    .into()
            }
            Self::RunDirAhead => "an agent has made later changes on this machine".into(),
            Self::UnknownMounts(points) => {
                let points: Vec<_> = points.iter().map(|point| point.display().to_string()).collect();
                format!("it does not know of the mounts at {}", some_of(&points))
            }
            Self::DataDir { dir, unknown, missing } => {
                let mut text = format!("{} was last used with later or other records", dir.display());
                if !unknown.is_empty() {
                    text += &format!(", and holds volumes that these do not know ({})", some_of(unknown));
                }
                if !missing.is_empty() {
                    text += &format!(", and lacks volumes that these have ({})", some_of(missing));
                }
                text
            }
        }
    }
}

/// The words of a refusal that depend on the config.
#[derive(Clone)]
pub struct Wording {
    database: PathBuf,
    accept: String,
}

impl Wording {
    pub fn new(config: &Config) -> Self {
        let flag = config.file.as_ref().map(|file| format!(" --config {}", file.display())).unwrap_or_default();
        Self { database: config.state_dir.join("state.db"), accept: format!("berth state accept{flag}") }
    }

    /// Fails if there is any sign.
    pub fn refuse(&self, signs: &[Sign], contents: &Contents) -> Result<(), String> {
        if signs.is_empty() {
            return Ok(());
        }
        let headline = if contents.records.is_empty() {
            "holds no records, but this machine has been in use"
        } else {
            "is older than this machine"
        };
        Err(format!(
            "{} {headline}: {}. Nothing was touched. If the state's disk is not mounted, or there is a newer backup, \
             put that in place and start again. To go on with the records as they are, run `{}`",
            self.database.display(),
            all_of(signs),
            self.accept
        ))
    }

    /// For a data directory that answered only after the start.
    pub fn hold_plugin(&self, sign: &Sign) -> String {
        format!(
            "{} is older than this machine: {}. No call goes to this plugin. Stop the agent, and put the newer state \
             in place or run `{}`",
            self.database.display(),
            sign.describe(),
            self.accept
        )
    }
}

fn all_of(signs: &[Sign]) -> String {
    signs.iter().map(Sign::describe).collect::<Vec<_>>().join("; ")
}

fn some_of(names: &[String]) -> String {
    let (named, rest) = names.split_at(names.len().min(NAMED));
    let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
    named.join(", ") + &more
}
