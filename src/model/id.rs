//! Names and ids. Each has its own type, so that one cannot be sent in place of another.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use super::words::as_text;
use super::{Invalid, quoted};
use crate::limits;

/// The rule for every kind of name. It makes a name safe as a file name.
fn checked_name(text: &str) -> Result<Arc<str>, Invalid> {
    let valid = text.len() <= limits::NAME_BYTES
        && text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte));
    if valid {
        return Ok(text.into());
    }
    Err(Invalid(format!(
        "{} is not a valid name: use 1 to {} of A-Z a-z 0-9 _ . - and start with a letter or digit",
        quoted(text),
        limits::NAME_BYTES
    )))
}

fn checked_plugin_id(text: &str) -> Result<Arc<str>, Invalid> {
    match text.len() {
        1..=limits::EXTERNAL_ID_BYTES => Ok(text.into()),
        bytes => Err(Invalid(format!("an id has 1 to {} bytes, not {bytes}", limits::EXTERNAL_ID_BYTES))),
    }
}

/// Makes types of text that has passed `$check`.
macro_rules! text_types {
    ($check:ident: $($(#[$doc:meta])* $name:ident,)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Eq, PartialOrd, Ord)]
        pub struct $name(Arc<str>);

        // Most comparisons are between a record and its copy, which share their text.
        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                Arc::ptr_eq(&self.0, &other.0) || self.0 == other.0
            }
        }

        impl $name {
            #[allow(dead_code, reason = "not every kind is read as text")]
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = Invalid;

            fn from_str(text: &str) -> Result<Self, Invalid> {
                $check(text).map(Self)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
                out.pad(&self.0)
            }
        }

        as_text!($name);
    )+};
}

text_types! { checked_name:
    /// Of no particular kind, for checking text that should be a name.
    Name,
    VolumeName,
    SnapshotName,
    ConsumerName,
    GroupName,
    SecretName,
    PluginName,
    NodeName,
    ScheduleName,
}

text_types! { checked_plugin_id:
    /// A plugin's id for a volume or snapshot. Opaque, never empty, and unfit for use in a path.
    ExternalId,
    /// A plugin's id for a node. Never empty: a detach with an empty one detaches from every node.
    CsiNodeId,
}

impl PluginName {
    /// The built-in plugin.
    pub fn local() -> Self {
        Self("local".into())
    }
}

/// Makes types of random numbers that berth draws itself, written as 16 hex digits.
macro_rules! id_types {
    ($($(#[$doc:meta])* $name:ident,)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub u64);

        impl From<u64> for $name {
            fn from(number: u64) -> Self {
                Self(number)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
                write!(out, "{:016x}", self.0)
            }
        }

        impl FromStr for $name {
            type Err = Invalid;

            fn from_str(text: &str) -> Result<Self, Invalid> {
                u64::from_str_radix(text, 16).map(Self).map_err(|_| Invalid(format!("{} is not an id", quoted(text))))
            }
        }

        as_text!($name);
    )+};
}

id_types! {
    /// A volume, a snapshot or a queued mount request.
    RecordId,
    /// Drawn anew for each change of a claim, an attachment, or a volume's size or parameters.
    Serial,
    /// One controller operation.
    OpId,
    /// Anything else that must be told from its like: a machine, a session, a fence, a leader's term.
    Id,
}

pub type VolumeId = RecordId;

impl From<RecordId> for Id {
    fn from(id: RecordId) -> Self {
        Self(id.0)
    }
}

impl From<Serial> for Id {
    fn from(serial: Serial) -> Self {
        Self(serial.0)
    }
}

impl RecordId {
    pub const MIN: Self = Self(u64::MIN);
    pub const MAX: Self = Self(u64::MAX);
}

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

    pub fn id<T: From<u64>>(&mut self) -> T {
        T::from(self.number())
    }
}
