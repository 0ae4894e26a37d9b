//! How records look in etcd: the key is `PREFIX/KEY`, and the value is the format's number, a space and the body.

use crate::model::{Key, Record, STATE_FORMAT, quoted};

/// Rewritten by every transaction, so that one read tells how far a watch must have come to be current.
const LIVENESS_INTERVAL: &str = "pulse";

pub struct Keyspace {
    /// Ends in a slash.
    root: String,
}

impl Keyspace {
    pub fn new(prefix: &str) -> Result<Self, String> {
        let root = format!("{}/", prefix.trim_end_matches('/'));
        // The leader's key of `a/node` would be a node's record to the cluster at `a`.
        let leader = format!("{root}{}", Key::Leader);
        let mut splits = root.match_indices('/').filter_map(|(at, _)| leader.split_at_checked(at + 1));
        match splits.find(|(outer, rest)| outer.len() > 1 && outer.len() < root.len() && rest.parse::<Key>().is_ok()) {
            None => Ok(Self { root }),
            Some((outer, _)) => Err(format!(
                "the keys of cluster.prefix {} would pass for records of a cluster at {}: choose another prefix",
                quoted(prefix),
                quoted(outer)
            )),
        }
    }

    pub fn key(&self, key: &Key) -> Vec<u8> {
        format!("{}{key}", self.root).into_bytes()
    }

    pub fn liveness_probe(&self) -> Vec<u8> {
        format!("{}{LIVENESS_INTERVAL}", self.root).into_bytes()
    }

    pub fn is_liveness_probe(&self, key: &[u8]) -> bool {
        key.strip_prefix(self.root.as_bytes()) == Some(LIVENESS_INTERVAL.as_bytes())
    }

    /// The first key, and the one after the last.
    pub fn range(&self) -> (Vec<u8>, Vec<u8>) {
        // `0` follows `/` in ASCII.
        (self.root.clone().into_bytes(), format!("{}0", self.root.trim_end_matches('/')).into_bytes())
    }

    /// `None` for the pulse, for a later release's keys, and for those of a cluster whose prefix lies within ours.
    pub fn parse(&self, key: &[u8]) -> Option<Key> {
        let parsed = str::from_utf8(key.strip_prefix(self.root.as_bytes())?).ok()?.parse().ok()?;
        // An id has several spellings, and only the one that we write can be ours.
        (self.key(&parsed) == key).then_some(parsed)
    }
}

pub fn encode(record: &Record) -> Result<Vec<u8>, String> {
    let body = record.encode().map_err(|invalid| invalid.0)?;
    Ok([format!("{STATE_FORMAT} ").as_bytes(), &body].concat())
}

/// The error says why, and what to do.
pub fn decode(key: &Key, value: &[u8]) -> Result<Record, String> {
    const MEND: &str = "put back its last good value with etcdctl, or restore etcd from a backup";
    let mut parts = value.splitn(2, |byte| *byte == b' ');
    let format = parts.next().and_then(|digits| str::from_utf8(digits).ok()?.parse::<u32>().ok());
    match (format, parts.next()) {
        (Some(format), _) if format > STATE_FORMAT => {
            Err(format!("it has format {format}, and this release reads up to {STATE_FORMAT}; upgrade this node"))
        }
        (Some(1..), Some(body)) => Record::decode(key, body).map_err(|invalid| format!("{invalid}; {MEND}")),
        _ => Err(format!("it does not start with a format number; {MEND}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Id, RecordId};

    #[test]
    fn a_prefix_sees_no_key_of_a_longer_one() {
        let outer = Keyspace::new("/berth").unwrap();
        assert_eq!(outer.range(), (b"/berth/".to_vec(), b"/berth0".to_vec()));
        for inner in ["/berth2", "/berth/lab", "/berth/volume", "/berth/report"] {
            let inner = Keyspace::new(inner).unwrap();
            for key in [Key::Leader, Key::Volume(RecordId(7)), Key::Node("leader".parse().unwrap())] {
                assert_eq!(outer.parse(&inner.key(&key)), None);
                assert_eq!(inner.parse(&inner.key(&key)), Some(key));
            }
        }
    }

    #[test]
    fn a_prefix_whose_keys_another_cluster_would_read_is_refused() {
        for prefix in ["/berth/node", "berth/secret/", "/a/b/report/00ff"] {
            assert!(Keyspace::new(prefix).is_err(), "{prefix}");
        }
        assert!(Keyspace::new("/node").is_ok());
    }

    #[test]
    fn a_second_spelling_of_a_key_is_not_ours() {
        assert_eq!(Keyspace::new("b").unwrap().parse(b"b/volume/7"), None);
    }

    #[test]
    fn the_format_is_read_before_the_body() {
        let record = Record::Cluster(Id(7));
        assert_eq!(decode(&Key::Cluster, &encode(&record).unwrap()), Ok(record));
        assert!(decode(&Key::Cluster, b"2 \xff").unwrap_err().contains("upgrade"));
        for damaged in [&b""[..], b"1", b"1 {", b"0 \"7\"", b"\"7\""] {
            assert!(decode(&Key::Cluster, damaged).unwrap_err().contains("etcdctl"));
        }
    }
}
