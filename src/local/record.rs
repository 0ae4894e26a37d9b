//! What is written down beside each volume and snapshot.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::fault::{Context, PluginError, Result, fault};
use super::files;
use super::filesystem::Filesystem;
use super::params::{Ownership, Params};

const FILE: &str = "record.json";
const VERSION: u32 = 1;

/// What holds the data. It never changes, and snapshots and clones inherit it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backing {
    #[default]
    Directory,
    /// An image that we never format.
    Raw,
    Ext4,
    Xfs,
}

impl Backing {
    pub fn filesystem(self) -> Option<Filesystem> {
        match self {
            Backing::Ext4 => Some(Filesystem::Ext4),
            Backing::Xfs => Some(Filesystem::Xfs),
            Backing::Directory | Backing::Raw => None,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Backing::Directory => "directory",
            Backing::Raw => "block",
            Backing::Ext4 => "ext4",
            Backing::Xfs => "xfs",
        }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    pub name: String,
    pub backing: Backing,
    pub size_bytes: u64,
    /// The size that the filesystem was made for or last grown to.
    pub filesystem_bytes: u64,
    pub params: BTreeMap<String, String>,
    /// The `owner` and `mode` that still wait for the first writable mount. A copy inherits the debt.
    pub ownership_owed: Ownership,
    /// The volume that this one was cloned from, or that this snapshot was cut from.
    pub source_volume: Option<String>,
    pub source_snapshot: Option<String>,
    /// The filesystem UUID of the source, if this copy could not be given its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shared_uuid: Option<[u8; 16]>,
    /// This snapshot was cut from a frozen filesystem.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub was_frozen: bool,
    /// This view has a link to its snapshot's data, which nothing may write to.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_link: bool,
    /// Seconds since 1970.
    pub created: u64,
    /// Fields of later firmware, kept through a rollback.
    #[serde(flatten)]
    pub unknown: BTreeMap<String, Value>,
}

#[derive(Deserialize)]
struct Header {
    version: u32,
}

impl Record {
    pub fn new(name: &str) -> Record {
        let created = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        Record { version: VERSION, name: name.to_owned(), created, ..Record::default() }
    }

    /// `None` only if `dir` itself is missing: data without a readable record is never taken for absent.
    pub fn load(dir: &Path) -> Result<Option<Record>> {
        let path = dir.join(FILE);
        match files::read(&path) {
            Ok(bytes) => Record::decode(&bytes).map(Some).map_err(|why| {
                fault!(DATA_LOSS, "{} is unreadable: {why}. The data beside it is untouched", path.display())
            }),
            Err(_) if !files::exists(dir)? => Ok(None),
            Err(error) => Err(PluginError::io("read", &path, &error)),
        }
    }

    fn decode(bytes: &[u8]) -> std::result::Result<Record, String> {
        match serde_json::from_slice::<Header>(bytes).map_err(|error| error.to_string())?.version {
            VERSION => serde_json::from_slice(bytes).map_err(|error| error.to_string()),
            other => Err(format!("its version is {other}, and this berth reads version {VERSION}")),
        }
    }

    pub fn save(&self, dir: &Path) -> Result<()> {
        files::replace(&dir.join(FILE), &serde_json::to_vec(self).context("encode the record of", dir)?)
    }

    pub fn is_thin(&self) -> Result<bool> {
        Ok(Params::parse(&self.params)?.is_thin())
    }

    pub fn is_view(&self) -> Result<bool> {
        Ok(Params::parse(&self.params)?.view)
    }

    pub fn is_copy(&self) -> bool {
        self.source_volume.is_some() || self.source_snapshot.is_some()
    }

    pub fn growth_owed(&self) -> bool {
        self.backing.filesystem().is_some() && self.filesystem_bytes < self.size_bytes
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn fields_of_later_firmware_survive_a_rewrite() {
        let dir = tempfile::tempdir().unwrap();
        let mut later = serde_json::to_value(Record::new("db")).unwrap();
        later["quota"] = 7.into();
        fs::write(dir.path().join(FILE), later.to_string()).unwrap();
        Record::load(dir.path()).unwrap().unwrap().save(dir.path()).unwrap();
        assert_eq!(serde_json::from_slice::<Value>(&fs::read(dir.path().join(FILE)).unwrap()).unwrap(), later);
    }

    #[test]
    fn a_lost_damaged_or_future_record_is_an_error_not_an_absence() {
        let dir = tempfile::tempdir().unwrap();
        assert!(Record::load(&dir.path().join("absent")).unwrap().is_none());
        assert!(Record::load(dir.path()).is_err());
        for (content, reason) in [("", "EOF"), (r#"{"version":2,"name":[]}"#, "version is 2")] {
            fs::write(dir.path().join(FILE), content).unwrap();
            assert!(Record::load(dir.path()).err().unwrap().message.contains(reason));
        }
    }
}
