//! The words that every layer shares: specs, records, messages and units. No I/O, and no decisions about state.

mod claim;
mod context;
mod controller_op;
mod failure;
mod id;
mod manifest;
mod membership;
mod mount_record;
mod options;
mod plugin;
mod query;
mod record;
mod report;
mod request;
mod snapshot;
mod spec;
mod status;
mod task;
mod text;
mod units;
mod volume;
mod wire;
mod words;

pub use claim::*;
pub use context::*;
pub use controller_op::*;
pub use failure::*;
pub use id::*;
pub use manifest::*;
pub use membership::*;
pub use mount_record::*;
pub use options::*;
pub use plugin::*;
pub use query::*;
pub use record::*;
pub use report::*;
pub use request::*;
pub use snapshot::*;
pub use spec::*;
pub use status::*;
pub use task::*;
pub use text::*;
pub use units::*;
pub use volume::*;
pub use wire::*;

/// Parameters, contexts, labels and topology segments. Ordered, so that equal maps are stored and shown alike.
pub type Map = std::collections::BTreeMap<String, String>;

/// Fields that a later release wrote. They go back to disk as they came, since firmware gets rolled back.
pub type Unknown = std::collections::BTreeMap<String, serde_json::Value>;

/// Keeps default values out of records: every byte of a record is written to flash many times.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
