//! What the fields of many records share.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

/// Parameters, contexts, labels and topology segments. Ordered, so that equal maps are stored and shown alike.
pub type Map = BTreeMap<String, String>;

/// Fields that a later release wrote. They go back to disk as they came, since firmware gets rolled back.
///
/// A mounted volume has a dozen of these, nearly always empty, so an empty one takes a single word.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Fields", into = "Fields")]
pub struct Unknown(Option<Box<Fields>>);

type Fields = BTreeMap<String, serde_json::Value>;

impl Unknown {
    pub const fn new() -> Self {
        Self(None)
    }
}

impl From<Fields> for Unknown {
    fn from(fields: Fields) -> Self {
        Self((!fields.is_empty()).then(|| Box::new(fields)))
    }
}

impl From<Unknown> for Fields {
    fn from(unknown: Unknown) -> Self {
        unknown.0.map(|fields| *fields).unwrap_or_default()
    }
}

impl fmt::Debug for Unknown {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_map().entries(self.0.iter().flat_map(|fields| fields.iter())).finish()
    }
}

/// Keeps default values out of records: every byte of a record is written to flash many times.
pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
