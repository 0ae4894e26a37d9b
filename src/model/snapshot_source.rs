//! A snapshot as the source of a mount.

use serde::{Deserialize, Serialize};

use super::{ConsumerName, Invalid, Random, VolumeName, check_snapshot_name, suffixed_name};

/// CSI mounts only volumes, so a claim reads a snapshot through a volume that is made for it and goes with it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SnapshotSource {
    /// A snapshot, or `GROUP.VOLUME`.
    Existing(String),
    /// A snapshot of this volume, which is taken for the claim and goes with it too.
    NewOf(VolumeName),
}

impl SnapshotSource {
    /// `None` unless `text` is `snapshot:NAME`.
    pub fn parse(text: &str) -> Result<Option<Self>, Invalid> {
        match text.split_once(':') {
            Some((prefix, name)) if prefix.eq_ignore_ascii_case("snapshot") => {
                check_snapshot_name(name.trim()).map(|()| Some(Self::Existing(name.trim().into())))
            }
            _ => Ok(None),
        }
    }

    /// The volume that `consumer` reads it through. The name follows from the two, so a repeated request finds it.
    pub fn reader_for(&self, consumer: &ConsumerName) -> Result<VolumeName, Invalid> {
        let (kind, name) = match self {
            Self::Existing(name) => ("read", name.as_str()),
            Self::NewOf(volume) => ("snapshot", volume.as_str()),
        };
        let both = format!("{name}/{consumer}");
        let hash = both.bytes().fold(0, |hash, byte| Random(hash ^ u64::from(byte)).number());
        suffixed_name(name, &format!(".{kind}-{:012x}", hash >> 16))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reader(source: &str, consumer: &str) -> String {
        SnapshotSource::parse(source).unwrap().unwrap().reader_for(&consumer.parse().unwrap()).unwrap().to_string()
    }

    #[test]
    fn each_consumer_reads_each_snapshot_through_a_volume_of_its_own() {
        assert_eq!(reader("snapshot:monday", "app"), reader("Snapshot: monday", "app"));
        assert_ne!(reader("snapshot:monday", "app"), reader("snapshot:monday", "backup"));
        let group = "g".repeat(63);
        assert_ne!(reader(&format!("snapshot:{group}.db"), "app"), reader(&format!("snapshot:{group}.wal"), "app"));
        assert_eq!(SnapshotSource::parse("group:monday"), Ok(None));
        assert!(SnapshotSource::parse("snapshot:").is_err());
    }
}
