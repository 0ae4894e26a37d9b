//! Ids of volumes, snapshots and groups. An id follows from the name, so a repeated create needs no search, and it
//! is always a harmless file name.

use std::fmt;

use crate::limits::LOCAL_ID_BYTES;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id(String);

impl Id {
    /// A plain name is its own id. Any other keeps a readable start and gains a dot and a hash.
    pub fn for_name(name: &str) -> Id {
        const READABLE: usize = 64;
        if let Some(id) = Id::parse(name).filter(|_| !name.contains('.')) {
            return id;
        }
        let readable: String = name.chars().filter(char::is_ascii_alphanumeric).take(READABLE).collect();
        Id(format!("x{readable}.{:032x}", fnv1a(name.as_bytes())))
    }

    /// `None` for text that this plugin never gave out as an id.
    pub fn parse(text: &str) -> Option<Id> {
        let valid = text.len() <= LOCAL_ID_BYTES
            && text.starts_with(|first: char| first.is_ascii_alphanumeric())
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
        valid.then(|| Id(text.to_owned()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Id {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// 128-bit FNV-1a. Records keep the whole name, so a collision is refused and never mistaken for a repeat.
pub fn fnv1a(bytes: &[u8]) -> u128 {
    const BASIS: u128 = 0x6c62_272e_07bb_0142_62b8_2175_6295_c58d;
    const PRIME: u128 = (1 << 88) + 0x13b;
    bytes.iter().fold(BASIS, |hash, &byte| (hash ^ u128::from(byte)).wrapping_mul(PRIME))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_name_gets_its_own_harmless_id() {
        let long = "n".repeat(128);
        let hashed = Id::for_name("a/b").to_string();
        let names = ["db", "..", "../db", "a/b", "a b", "-rf", "données", "a@0", "\n", &long, &hashed];
        let ids: BTreeSet<Id> = names.iter().map(|name| Id::for_name(name)).collect();
        assert_eq!(ids.len(), names.len());
        assert!(ids.iter().all(|id| Id::parse(id.as_str()).is_some()));
        assert_eq!(Id::for_name("db").as_str(), "db");
    }

    #[test]
    fn a_path_is_no_id() {
        for text in ["", ".", "..", "../x", "a/b", "/etc", "a\0"] {
            assert_eq!(Id::parse(text), None, "{text:?}");
        }
    }

    /// Ids are on disk: another hash would lose every volume with an unusual name.
    #[test]
    fn the_hash_is_the_published_one() {
        assert_eq!(fnv1a(b"a"), 0xd228_cb69_6f1a_8caf_7891_2b70_4e4a_8964);
    }
}
