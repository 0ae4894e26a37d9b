//! Names and ids. Each has its own type, so that one cannot be sent in place of another.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use super::words::as_text;
use crate::limits;

/// Why something that a user wrote cannot be used, and what would be right.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Invalid(pub String);

impl fmt::Display for Invalid {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for Invalid {}

/// Foreign text for use in a message: in quotes, escaped, and cut short.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(limits::NAME_BYTES + 17) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// What users call a volume, snapshot, consumer, group, secret, plugin or node. Safe as a file name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(Arc<str>);

impl Name {
    /// The built-in plugin.
    pub fn local() -> Self {
        Self("local".into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Name {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let valid = text.len() <= limits::NAME_BYTES
            && text.starts_with(|first: char| first.is_ascii_alphanumeric())
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte));
        if valid {
            return Ok(Self(text.into()));
        }
        Err(Invalid(format!(
            "{} is not a valid name: use 1 to {} of A-Z a-z 0-9 _ . - and start with a letter or digit",
            quoted(text),
            limits::NAME_BYTES
        )))
    }
}

pub type VolumeName = Name;
pub type SnapshotName = Name;
pub type ConsumerName = Name;
pub type GroupName = Name;
pub type SecretName = Name;
pub type PluginName = Name;
pub type NodeName = Name;

/// A volume, a snapshot or a queued mount request.
pub use Id as RecordId;
pub type VolumeId = Id;
/// Drawn anew for each change of a claim, an attachment or a node expansion.
pub type Serial = Id;
/// One controller operation.
pub type OpId = Id;

/// Our own random id for a record, or for one pending change within a record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub u64);

impl Id {
    pub const MIN: Self = Self(u64::MIN);
    pub const MAX: Self = Self(u64::MAX);
}

impl fmt::Display for Id {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:016x}", self.0)
    }
}

impl FromStr for Id {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        u64::from_str_radix(text, 16).map(Self).map_err(|_| Invalid(format!("{} is not an id", quoted(text))))
    }
}

macro_rules! plugin_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub struct $name(Arc<str>);

        impl FromStr for $name {
            type Err = Invalid;

            fn from_str(text: &str) -> Result<Self, Invalid> {
                match text.len() {
                    1..=limits::EXTERNAL_ID_BYTES => Ok(Self(text.into())),
                    bytes => Err(Invalid(format!("an id has 1 to {} bytes, not {bytes}", limits::EXTERNAL_ID_BYTES))),
                }
            }
        }
    };
}

plugin_id! {
    /// A plugin's id for a volume or snapshot. Opaque, never empty, and unfit for use in a path.
    ExternalId
}

impl ExternalId {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

plugin_id! {
    /// A plugin's id for a node. Never empty: a detach with an empty one detaches from every node.
    CsiNodeId
}

macro_rules! shown_as_is {
    ($($name:ident),+) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
                out.pad(&self.0)
            }
        }

        as_text!($name);
    )+};
}

shown_as_is!(Name, ExternalId, CsiNodeId);
as_text!(Id);

/// SplitMix64: the source of ids and jitter. Seeded, so that a whole run can be replayed.
#[derive(Clone, Debug)]
pub struct Random(pub u64);

impl Random {
    pub fn number(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    pub fn id(&mut self) -> Id {
        Id(self.number())
    }
}
