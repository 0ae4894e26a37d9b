//! Where things are: default directories, and the checks on the paths that a config gives.

use std::env;
use std::path::{Component, Path, PathBuf};

use super::syntax::{FileError, Node};
use crate::limits;
use crate::model::is_unprintable;

/// The directories to use where the config names none.
pub struct Defaults {
    /// Holds `berth.toml`, `volumes.d` and `hooks`.
    pub config: PathBuf,
    pub state: PathBuf,
    pub run: PathBuf,
}

impl Defaults {
    pub fn system() -> Self {
        Self { config: "/etc/berth".into(), state: "/var/lib/berth".into(), run: "/run/berth".into() }
    }

    pub fn for_this_user() -> Self {
        if rustix::process::geteuid().is_root() {
            return Self::system();
        }
        Self::xdg(&|name| env::var_os(name).map(PathBuf::from))
    }

    /// A service account may have no home, and then gets the system's directories.
    pub fn xdg(variable: &dyn Fn(&str) -> Option<PathBuf>) -> Self {
        let absolute = |name| variable(name).filter(|path| path.is_absolute());
        let own = |name, in_home| {
            absolute(name).or_else(|| Some(absolute("HOME")?.join(in_home))).map(|base| base.join("berth"))
        };
        let (system, state) = (Self::system(), own("XDG_STATE_HOME", ".local/state"));
        let run = absolute("XDG_RUNTIME_DIR").map(|base| base.join("berth"));
        Self {
            config: own("XDG_CONFIG_HOME", ".config").unwrap_or(system.config),
            run: run.or_else(|| state.as_deref().map(|state| suffixed(state, "-run"))).unwrap_or(system.run),
            state: state.unwrap_or(system.state),
        }
    }
}

/// `/var/lib/berth` and `-data` give `/var/lib/berth-data`.
pub fn suffixed(path: &Path, suffix: &str) -> PathBuf {
    let mut text = path.as_os_str().to_owned();
    text.push(suffix);
    text.into()
}

/// The path as the mount table would show it: without `..` or, as far as it exists, symbolic links.
pub fn resolved(path: &Path) -> PathBuf {
    let mut real = PathBuf::new();
    for part in path.components() {
        if part == Component::ParentDir {
            real.pop();
            continue;
        }
        real.push(part);
        if let Ok(target) = real.canonicalize() {
            real = target;
        }
    }
    real
}

/// A path as written in `node`. A relative one starts at `base`, the config file's directory.
pub fn path_from(node: &Node, text: &str, base: &Path) -> Result<PathBuf, FileError> {
    let text = text.trim();
    let cause = if text.is_empty() {
        "the path is empty; leave the key out for its default".into()
    } else if text.len() > limits::PATH_BYTES || text.split('/').any(|part| part.len() > limits::FILE_NAME_BYTES) {
        format!("a path can have {} bytes, and each part {}", limits::PATH_BYTES, limits::FILE_NAME_BYTES)
    } else if text.contains(is_unprintable) {
        "the path has a control character".into()
    } else if text.starts_with(['~', '$']) {
        "~ and variables are not expanded; write the whole path".into()
    } else {
        return Ok(base.join(text).components().collect());
    };
    Err(node.fault(&cause))
}

pub fn path_in(node: Option<&Node>, base: &Path) -> Result<Option<PathBuf>, FileError> {
    node.map(|node| path_from(node, node.text()?, base)).transpose()
}

/// A directory, and what to call it in a complaint.
pub struct Place {
    pub what: String,
    /// Zero for a default.
    pub line: usize,
    pub path: PathBuf,
}

impl Place {
    pub fn new(what: &str, node: Option<&Node>, path: &Path) -> Self {
        Self { what: what.into(), line: node.map_or(0, |node| node.line), path: resolved(path) }
    }

    pub fn check_outside(&self, other: &Self) -> Result<(), FileError> {
        if !self.path.starts_with(&other.path) {
            return Ok(());
        }
        let [inner, outer] = [self, other].map(|place| format!("{} ({})", place.what, place.path.display()));
        Err(FileError::new(
            self.line.max(other.line),
            format!("{inner} is inside {outer}; give each its own directory"),
        ))
    }

    pub fn check_apart(&self, other: &Self) -> Result<(), FileError> {
        self.check_outside(other).and_then(|()| other.check_outside(self))
    }
}

pub fn check_socket(what: &str, line: usize, path: &Path) -> Result<(), FileError> {
    let (bytes, limit) = (path.as_os_str().len(), limits::SOCKET_PATH_BYTES);
    if bytes <= limit {
        return Ok(());
    }
    let cause = format!("{what}: the socket {} has {bytes} bytes and Linux allows {limit}; shorten it", path.display());
    Err(FileError::new(line, cause))
}
