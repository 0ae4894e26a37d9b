//! What a plugin asks to be given back with later calls.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Map;

/// A map that is only ever passed on whole. Every mounted volume has two, and a [`Map`] of one entry takes 500 bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Map", into = "Map")]
pub struct Context(Arc<[(Box<str>, Box<str>)]>);

impl Context {
    pub fn to_map(&self) -> Map {
        self.0.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
    }
}

impl From<Map> for Context {
    fn from(map: Map) -> Self {
        Self(map.into_iter().map(|(key, value)| (key.into(), value.into())).collect())
    }
}

impl From<Context> for Map {
    fn from(context: Context) -> Self {
        context.to_map()
    }
}
